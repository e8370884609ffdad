"""The stages of `gpu_check.py`. Only `pytorch` and `reference` import PyTorch."""
