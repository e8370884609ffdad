"""Configs with the shapes of published models, and a tokenizer for any of them."""

import json
from pathlib import Path
from string import ascii_lowercase

from .report import Json


def decoder(model_type: str, *, vocab: int, hidden: int, width: int, layers: int, heads: tuple[int, int]) -> Json:
    return {
        "model_type": model_type,
        "dtype": "bfloat16",
        "vocab_size": vocab,
        "hidden_size": hidden,
        "intermediate_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads[0],
        "num_key_value_heads": heads[1],
        "head_dim": 128,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": False,
        "bos_token_id": 0,
        "eos_token_id": 0,
    }


LLAMA_8B = decoder("llama", vocab=128_256, hidden=4096, width=14336, layers=32, heads=(32, 8)) | {
    "max_position_embeddings": 131_072,
    "rope_theta": 5e5,
}
QWEN_7B = decoder("qwen2", vocab=152_064, hidden=3584, width=18944, layers=28, heads=(28, 4)) | {
    "max_position_embeddings": 32768,
    "rope_theta": 1e6,
}
QWEN_30B_A3B = decoder("qwen3_moe", vocab=151_936, hidden=2048, width=6144, layers=48, heads=(32, 4)) | {
    "max_position_embeddings": 40960,
    "rope_theta": 1e6,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}
# One layer of each kind: dense and local, experts and local, experts and global.
INKLING_LAYERS = decoder("inkling_text", vocab=201_024, hidden=6144, width=24576, layers=3, heads=(64, 8)) | {
    "max_position_embeddings": 131_072,
    "local_layer_ids": [0, 1],
    "dense_mlp_idx": 1,
    "swa_num_attention_heads": 64,
    "swa_num_key_value_heads": 16,
    "n_routed_experts": 256,
    "n_shared_experts": 2,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 3072,
}

GROUP = 128
FP8 = {
    "quantization_config": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [GROUP, GROUP]}
}
INT4_WEIGHTS = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": GROUP, "symmetric": True}
INT4 = {
    "quantization_config": {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": INT4_WEIGHTS}},
        "ignore": ["lm_head", "re:.*mlp.gate$"],
    }
}

# The most that the simulated device gets.
TINY = {
    "vocab_size": 704,
    "hidden_size": GROUP,
    "intermediate_size": GROUP,
    "moe_intermediate_size": GROUP,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "swa_num_attention_heads": 2,
    "swa_num_key_value_heads": 1,
    "num_experts": 4,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "max_position_embeddings": 128,
}


def tiny(config: Json) -> Json:
    layers = config["num_hidden_layers"]
    smaller = {key: most for key, most in TINY.items() if key in config}
    return config | smaller | {"num_hidden_layers": layers if layers <= 3 else 1}


def weight_bits(config: Json) -> int:
    return {"fp8": 8, "compressed-tensors": 4}.get(config.get("quantization_config", {}).get("quant_method"), 16)


def write(folder: Path, config: Json) -> Path:
    (folder / "config.json").write_text(json.dumps(config))
    write_tokenizer(folder, config["vocab_size"])
    return folder


def write_tokenizer(folder: Path, vocab: int) -> None:
    """A word's first two letters are its token, so each of `bench`'s words is one. Every token has text to stream."""
    words = ["<end>", *(f"Ġ{first}{second}" for first in ascii_lowercase for second in ascii_lowercase)]
    words += [f"Ġ{token}" for token in range(len(words), vocab)]
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    split = {"type": "Split", "pattern": {"Regex": " [a-z]{2}"}, "behavior": "Removed", "invert": True}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, byte_level]},
        "decoder": byte_level,
        "model": {"type": "WordLevel", "vocab": dict(zip(words, range(vocab), strict=False)), "unk_token": "<end>"},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
