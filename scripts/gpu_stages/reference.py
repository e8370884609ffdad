"""Random checkpoints that transformers writes, and the logprobs that it gives them."""

from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file

from .models import GROUP, weight_bits
from .report import Json

VERSION: str = transformers.__version__
CHUNK_TOKENS = 1024
transformers.logging.disable_progress_bar()


def card_bytes() -> int:
    return int(torch.cuda.get_device_properties(0).total_memory)


def write(config: Json, served: Path, plain: Path, device: str) -> None:
    """`plain` gets the same weights in BF16, and is `served` itself unless the config is quantised."""
    fields = {key: value for key, value in config.items() if key != "quantization_config"}
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**fields))
    for name, tensor in model.state_dict().items():
        if tensor.ndim == 1:
            tensor.uniform_(0.6, 1.4)
        else:
            tensor.normal_(0, tensor.shape[-1] ** -0.5)
        # Flat attention would average a long context away, and hide a wrong key in it.
        if "q_proj" in name or "q_norm" in name:
            tensor *= 3
    model.to(torch.bfloat16).save_pretrained(plain)
    del model
    if plain != served:
        quantise(plain, served, weight_bits(config), device)
    torch.cuda.empty_cache()


def quantise(plain: Path, served: Path, bits: int, device: str) -> None:
    stored: dict[str, torch.Tensor] = {}
    for path in plain.glob("*.safetensors"):
        tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
        for name, tensor in tensors.items():
            if name.endswith("_proj.weight"):
                pieces, values = (to_fp8 if bits == 8 else to_int4)(tensor.to(device).float())
                stored |= {name + ending: piece.cpu() for ending, piece in pieces.items()}
                tensor.copy_(values)
            else:
                stored[name] = tensor
        save_file(tensors, path, metadata={"format": "pt"})
    save_file(stored, served / "model.safetensors")


def scales_for(largest: torch.Tensor, top_code: int) -> torch.Tensor:
    """They differ, so that a wrong one shows. With four bits each, a scale times a code is exact in BF16."""
    return torch.exp2(torch.log2(largest / top_code).ceil()) * torch.randint_like(largest, 8, 16) / 8


def to_fp8(matrix: torch.Tensor) -> tuple[dict[str, torch.Tensor], torch.Tensor]:
    """The tensors by the endings of their names, and the matrix that they stand for."""
    blocks = matrix.view(len(matrix) // GROUP, GROUP, -1, GROUP)
    scales = scales_for(blocks.abs().amax((1, 3), keepdim=True), 448)
    codes = (blocks / scales).to(torch.float8_e4m3fn)
    pieces = {"": codes.view(matrix.shape), "_scale_inv": scales[:, 0, :, 0].contiguous()}
    return pieces, (codes.float() * scales).view(matrix.shape)


def to_int4(matrix: torch.Tensor) -> tuple[dict[str, torch.Tensor], torch.Tensor]:
    groups = matrix.view(len(matrix), -1, GROUP)
    # Twice the top code, so that rounding the scales up still leaves every code in use.
    scales = scales_for(groups.abs().amax(2, keepdim=True), 14)
    codes = (groups / scales).round().clamp(-8, 7)
    nibbles = (codes + 8).to(torch.uint8).view(matrix.shape)
    packed = (nibbles[:, 0::2] | nibbles[:, 1::2] << 4).view(torch.int32)
    pieces = {"_packed": packed, "_scale": scales[..., 0].bfloat16(), "_shape": torch.tensor(matrix.shape)}
    return pieces, (codes * scales).view(matrix.shape)


def logprobs(plain: Path, texts: list[list[int]], dtype: str, device: str) -> list[list[float]]:
    """Of each token after the first."""
    options = {"dtype": getattr(torch, dtype), "experts_implementation": "eager"}
    model = transformers.AutoModelForCausalLM.from_pretrained(plain, **options).to(device)
    with torch.no_grad():
        scores = [score(model, torch.tensor([text], device=device)) for text in texts]
    del model
    torch.cuda.empty_cache()
    return scores


def score(model: Any, text: torch.Tensor) -> list[float]:
    """In chunks, because neither the logits nor the attention of a long text fit at once."""
    cache, scores = None, []
    for tokens, following in zip(text[:, :-1].split(CHUNK_TOKENS, 1), text[0, 1:].split(CHUNK_TOKENS), strict=True):
        output = model(tokens, past_key_values=cache, use_cache=True)
        cache = output.past_key_values
        scores += output.logits[0].float().log_softmax(-1).gather(1, following[:, None])[:, 0].tolist()
    return scores
