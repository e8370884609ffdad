"""Write the tiny checkpoints of tests/quantised with each format's own library, and their logprobs in float32 once
that library has dequantised them.

    python scripts/make_quantised.py [NAME...]

Beside what make_fixtures.py needs, it needs accelerate, auto-round, autoawq, compressed-tensors and nvidia-modelopt.
"""

import copy
import importlib
import importlib.util
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from make_fixtures import FIXTURES, INKLING, NEMOTRON, PIXTRAL, PROMPT_TOKENS, SHAPE, SHARPENED, randomise
from safetensors.torch import load_file, save_file

FOLDER = FIXTURES.parent / "quantised"
WEIGHTS = "model.safetensors"
# Two ranks cut the MLP inside a group of 32.
WIDE = SHAPE | {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "head_dim": 16}
WIDE |= {"tie_word_embeddings": True}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "mlp_only_layers": [0]}

Tensors = dict[str, torch.Tensor]
# From a matrix's name and values to the tensors that stand for it, and the values that they come to.
Packer = Callable[[str, torch.Tensor], tuple[Tensors, torch.Tensor]]
# Writes a checkpoint to the folder, and gives its dequantised model.
Maker = Callable[[Path], Any]


def random_model(family: str, **changes: Any) -> Any:
    is_multimodal = "text_config" in changes
    kind = transformers.AutoModelForImageTextToText if is_multimodal else transformers.AutoModelForCausalLM
    fields = copy.deepcopy(changes if is_multimodal else WIDE | changes)
    model = kind.from_config(transformers.AutoConfig.for_model(family, **fields))
    randomise(model)
    # Neighbouring rows and groups get very different scales, so that taking the wrong one shows.
    for name, tensor in model.named_parameters():
        if "layers." in name and tensor.ndim > 1 and tensor.shape[-1] % 16 == 0:
            groups = tensor.view(*tensor.shape[:-1], -1, 16)
            groups *= torch.empty_like(groups[..., :1]).uniform_(0.2, 1.4)
    return model.bfloat16().eval()


def load(folder: Path, **options: Any) -> Any:
    is_multimodal = "text_config" in json.loads((folder / "config.json").read_text())
    kind = transformers.AutoModelForImageTextToText if is_multimodal else transformers.AutoModelForCausalLM
    return kind.from_pretrained(folder, dtype=torch.float32, experts_implementation="eager", **options)


def load_with(model: Any, tensors: Tensors) -> Any:
    """An unquantised model of the same shape, from a checkpoint's tensors."""
    with tempfile.TemporaryDirectory() as folder:
        model.config.save_pretrained(folder)
        save_file({name: tensor.float().contiguous() for name, tensor in tensors.items()}, Path(folder) / WEIGHTS)
        return load(Path(folder))


def by_tensor(folder: Path, model: Any, is_chosen: Callable[[str], bool], pack: Packer, settings: Any) -> Any:
    """For libraries whose whole-model path needs a GPU, or an older transformers."""
    model.save_pretrained(folder)
    plain = {name: tensor.clone() for name, tensor in load_file(folder / WEIGHTS).items()}
    stored: Tensors = {}
    for name, tensor in list(plain.items()):
        tensors, plain[name] = pack(name, tensor) if is_chosen(name) else ({name: tensor}, tensor)
        stored |= tensors
    save_file({name: tensor.contiguous() for name, tensor in stored.items()}, folder / WEIGHTS)
    if "quantization" in settings:
        (folder / "hf_quant_config.json").write_text(json.dumps(settings, indent=1) + "\n")
    else:
        config = json.loads((folder / "config.json").read_text()) | {"quantization_config": settings}
        (folder / "config.json").write_text(json.dumps(config))
    return load_with(model, plain)


def fp8(family: str, changes: dict[str, Any], block: tuple[int, int] | None, folder: Path) -> Any:
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    kept = "model.layers.0.self_attn.o_proj"
    settings = transformers.FineGrainedFP8Config(weight_block_size=block, modules_to_not_convert=[kept])
    owner = SimpleNamespace(quantization_config=settings)

    def pack(name: str, tensor: torch.Tensor) -> tuple[Tensors, torch.Tensor]:
        stored = Fp8Quantize(owner).convert({name: tensor})
        return stored, Fp8Dequantize(owner)._dequantize_one(*stored.values(), output_dtype=torch.float32)

    def is_chosen(name: str) -> bool:
        return name.endswith(("_proj.weight", "_mqa.weight")) and kept not in name

    return by_tensor(
        folder, random_model(family, **changes), is_chosen, pack, json.loads(settings.to_json_string(False))
    )


def mistral_fp8(text: dict[str, Any], folder: Path) -> Any:
    """As Mistral publishes it: a scale for each matrix, even where experts share a tensor."""

    def pack(name: str, tensor: torch.Tensor) -> tuple[Tensors, torch.Tensor]:
        scales = tensor.float().abs().amax((-2, -1), keepdim=tensor.ndim == 3) / 448
        codes = (tensor / scales).to(torch.float8_e4m3fn)
        inputs = name.replace("weight", "activation_scale") if tensor.ndim == 2 else f"{name}_activation_scale"
        return {name: codes, f"{name}_scale_inv": scales, inputs: torch.ones(())}, codes.float() * scales

    def is_chosen(name: str) -> bool:
        return "language_model" in name and name.endswith(("_proj.weight", "_mqa.weight", "_proj"))

    text = WIDE | text | {"rope_parameters": SHARPENED, "tie_word_embeddings": False}
    model = random_model("mistral3", text_config=text, **PIXTRAL)
    kept = ["model.vision_tower", "model.multi_modal_projector", "lm_head"]
    settings = {"quant_method": "fp8", "activation_scheme": "static", "modules_to_not_convert": kept}
    return by_tensor(folder, model, is_chosen, pack, settings | {"weight_block_size": None})


def awq(folder: Path) -> Any:
    # The package's first lines import model classes that transformers 5 no longer has.
    for package in ["awq", "awq.modules.linear"]:
        spec = importlib.util.find_spec(package)
        assert spec
        sys.modules[package] = importlib.util.module_from_spec(spec)
    gemm = importlib.import_module("awq.modules.linear.gemm")

    def pack(name: str, tensor: torch.Tensor) -> tuple[Tensors, torch.Tensor]:
        groups = tensor.float().view(len(tensor), -1, 32)
        scales = ((groups.amax(-1) - groups.amin(-1)) / 15).half().float()
        zeros = (-groups.amin(-1) / scales).round().clamp(0, 15)
        linear = torch.nn.Linear(tensor.shape[1], len(tensor), bias=False)
        least, most = ((code - zeros) * scales for code in (0, 15))
        linear.weight.data = groups.clamp(least[..., None], most[..., None]).view_as(tensor)
        packed = gemm.WQLinear_GEMM.from_linear(linear, 4, 32, scales=scales.T.contiguous(), zeros=zeros.T.contiguous())
        stored = {name.replace("weight", key): value for key, value in packed.state_dict().items()}
        return stored, gemm.dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, 32).T

    settings = {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True, "version": "gemm"}
    return by_tensor(folder, random_model("qwen3_moe", **EXPERTS), lambda name: "_proj.w" in name, pack, settings)


def mxfp4(folder: Path) -> Any:
    from modelopt.torch.quantization.qtensor import MXFP4QTensor
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    def pack(name: str, tensor: torch.Tensor) -> tuple[Tensors, torch.Tensor]:
        rows = tensor.transpose(1, 2).contiguous()
        codes, scales = MXFP4QTensor.quantize(rows.float(), 32)
        blocks, scales = codes._quantized_data.view(*rows.shape[:2], -1, 16), scales.view(*rows.shape[:2], -1)
        values = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        return {f"{name}_blocks": blocks, f"{name}_scales": scales}, values

    model = random_model("gpt_oss", num_local_experts=3, num_experts_per_tok=2, sliding_window=20)
    kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    settings = {"quant_method": "mxfp4", "modules_to_not_convert": kept}
    return by_tensor(folder, model, lambda name: name.endswith("_proj"), pack, settings)


def widen_nvfp4(codes: torch.Tensor, scales: torch.Tensor, factor: torch.Tensor) -> Any:
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    matrix = NVFP4QTensor(torch.Size([len(codes), 2 * codes.shape[1]]), torch.float32, codes)
    return matrix.dequantize(scale=scales, double_scale=factor, block_sizes={-1: 16})


def inkling(folder: Path) -> Any:
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    def pack(name: str, tensor: torch.Tensor) -> tuple[Tensors, torch.Tensor]:
        experts = [NVFP4QTensor.quantize(expert.float(), 16) for expert in tensor]
        experts = [(codes._quantized_data, scales, factor) for codes, scales, factor in experts]
        stacks = map(torch.stack, zip(*experts, strict=True))
        stored = dict(zip([name, f"{name}.scale", f"{name}.scale2"], stacks, strict=True))
        stored |= {f"{name}.input_amax": torch.ones(1), f"{name}.original_shape": torch.tensor(tensor.shape)}
        return stored, torch.stack([widen_nvfp4(*expert) for expert in experts])

    text = WIDE | INKLING | {"moe_intermediate_size": 32, "n_routed_experts": 3, "n_shared_experts": 1}
    text |= {"num_hidden_layers": 2, "local_layer_ids": [0], "tie_word_embeddings": False}
    vision = {"hidden_size": 4, "num_hidden_layers": 4, "num_attention_heads": 1}
    audio = {"n_mel_bins": 2, "mel_vocab_size": 2}
    model = random_model("inkling_mm_model", text_config=text, vision_config=vision, audio_config=audio)
    kept = ["0.attn", "0.mlp.w13_dn", "0.mlp.w2_md", "1.attn", "1.mlp.gate", "1.mlp.shared_experts"]
    kept = ["model.llm.unembed", *(f"model.llm.layers.{module}" for module in kept)]
    settings = {"quantization": {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": kept}}
    reference = by_tensor(folder, model, lambda name: ".mlp.experts." in name, pack, settings)
    stored = {name: tensor.clone() for name, tensor in load_file(folder / WEIGHTS).items() if ".visual." not in name}
    save_file(stored, folder / WEIGHTS)
    return reference


def modelopt(recipe: str, folder: Path) -> Any:
    from modelopt.torch import export, quantization

    model = random_model("llama", tie_word_embeddings=False)
    model.config.architectures = [type(model).__name__]
    plain = copy.deepcopy(model)
    quantization.quantize(model, getattr(quantization, recipe), lambda model: model(torch.arange(64)[None]))
    export.export_hf_checkpoint(model, export_dir=folder)
    stored = load_file(folder / WEIGHTS)
    tensors = {name: stored[name] for name in plain.state_dict()}
    for name, codes in tensors.items():
        if f"{name}_scale_2" in stored:
            tensors[name] = widen_nvfp4(codes, stored[f"{name}_scale"], stored[f"{name}_scale_2"])
        elif f"{name}_scale" in stored:
            matrix = quantization.qtensor.FP8QTensor(codes.shape, torch.float32, codes)
            tensors[name] = matrix.dequantize(scale=stored[f"{name}_scale"])
    return load_with(plain, tensors)


def compressed(preset: str, changes: dict[str, Any], ignore: list[str], folder: Path) -> Any:
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model = random_model("qwen2", tie_word_embeddings="lm_head" in ignore)
    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    args = scheme.weights = quantization.QuantizationArgs(**scheme.weights.model_dump() | changes)
    quantization.apply_quantization_config(
        model, quantization.QuantizationConfig(config_groups={"group_0": scheme}, ignore=ignore)
    )
    # The smallest and the largest value of each group, as llm-compressor's plainest observer takes them.
    for module in (module for module in model.modules() if hasattr(module, "weight_scale")):
        weight, factor = module.weight.float(), None
        rows, columns = (*module.weight_scale.shape, 1)[:2]
        groups = weight.view(rows, len(weight) // rows, columns, -1)
        if hasattr(module, "weight_global_scale"):
            factor = module.weight_global_scale.copy_(generate_gparam(weight.min(), weight.max()))
        scales, zeros = calculate_qparams(groups.amin((1, 3)), groups.amax((1, 3)), args, global_scale=factor)
        module.weight_scale.copy_(scales.view_as(module.weight_scale))
        if hasattr(module, "weight_zero_point"):
            module.weight_zero_point.copy_(zeros.view_as(module.weight_zero_point))
        for name in ["input_scale", "input_global_scale"]:
            getattr(module, name, torch.ones(1)).fill_(1)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(str(folder))
    reference = load(folder, quantization_config=transformers.CompressedTensorsConfig(run_compressed=False))
    reference.apply(quantization.disable_quantization)
    return reference.float()


def auto_round(export: str, options: dict[str, Any], folder: Path) -> Any:
    os.environ["AR_ALLOW_W8_ASYM"] = "1"
    from auto_round import AutoRound

    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(FIXTURES / "tokenizer.json"))
    with tempfile.TemporaryDirectory() as scratch:
        random_model("llama").save_pretrained(scratch)
        tokenizer.save_pretrained(scratch)
        rounder = AutoRound(
            scratch, iters=0, disable_opt_rtn=True, device_map="cpu", low_cpu_mem_usage=False, **options
        )
        model, _ = rounder.quantize()
        reference = copy.deepcopy(model).float()
        rounder.save_quantized(f"{scratch}/out", format=export)
        (saved,) = Path(scratch, "out").rglob(WEIGHTS)
        shutil.copytree(saved.parent, folder)
    return reference


def all_makers() -> dict[str, Maker]:
    latent = {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 16, "v_head_dim": 16}
    latent |= {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 2, "topk_group": 1, "num_key_value_heads": 4}
    latent |= {"moe_intermediate_size": 32, "first_k_dense_replace": 1}
    mamba = {"hybrid_override_pattern": "ME*", "mamba_head_dim": 16, "mamba_num_heads": 8, "tie_word_embeddings": False}
    mamba |= {"moe_intermediate_size": 32, "moe_shared_expert_intermediate_size": 32, "ssm_state_size": 22}
    mixed = {"model.layers.0.mlp.down_proj": {"bits": 8}, "model.layers.1.self_attn.k_proj": {"bits": 16}}
    head, groups = ["lm_head"], {"group_size": 32}
    return {
        "fp8-tensor": partial(fp8, "llama", {}, None),
        "fp8-block": partial(fp8, "deepseek_v3", latent, (16, 32)),
        "fp8-block-nemotron": partial(fp8, "nemotron_h", NEMOTRON | mamba, (16, 32)),
        "fp8-ministral3": partial(mistral_fp8, {"model_type": "ministral3"}),
        "fp8-mistral4": partial(mistral_fp8, latent | {"model_type": "mistral4", "n_group": 1, "head_dim": 32}),
        "awq": awq,
        "gptq-4": partial(auto_round, "auto_gptq", groups | {"bits": 4, "sym": True}),
        "gptq-8-zeros": partial(auto_round, "auto_gptq", groups | {"bits": 8, "sym": False}),
        "auto-round-mixed": partial(auto_round, "auto_round", groups | {"bits": 4, "layer_config": mixed}),
        "auto-round-zeros": partial(auto_round, "auto_round:gptqmodel", groups | {"bits": 4, "sym": False}),
        "compressed-w4a16": partial(compressed, "W4A16", groups, [*head, "re:.*0.mlp.down_proj"]),
        "compressed-w4a16-zeros": partial(compressed, "W4A16_ASYM", groups, []),
        "compressed-w8a16": partial(compressed, "W8A16", groups | {"strategy": "group"}, head),
        "compressed-w8a8": partial(compressed, "W8A8", {}, head),
        "compressed-fp8-channel": partial(compressed, "FP8_DYNAMIC", {}, head),
        "compressed-nvfp4": partial(compressed, "NVFP4", {}, head),
        "modelopt-fp8": partial(modelopt, "FP8_DEFAULT_CFG"),
        "modelopt-nvfp4": partial(modelopt, "NVFP4_DEFAULT_CFG"),
        "inkling-nvfp4": inkling,
        "gpt-oss-mxfp4": mxfp4,
    }


def write(name: str, make: Maker) -> None:
    folder = FOLDER / name
    shutil.rmtree(folder, ignore_errors=True)
    torch.manual_seed(sum(name.encode()))
    reference = make(folder)
    for path in folder.iterdir():
        if path.name not in [WEIGHTS, "config.json", "hf_quant_config.json"]:
            path.unlink()
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()), indent=1) + "\n")
    prompt = torch.randint(2, 258, (1, PROMPT_TOKENS))
    logprobs = reference(prompt).logits[0, :-1].log_softmax(-1)
    scores = [round(score, 4) for score in logprobs.gather(1, prompt[0, 1:, None])[:, 0].tolist()]
    (folder / "expected.json").write_text(json.dumps({"prompt": prompt[0].tolist(), "logprobs": scores}) + "\n")


def main(names: list[str]) -> None:
    makers = all_makers()
    with torch.no_grad():
        for name in names or makers:
            write(name, makers[name])


if __name__ == "__main__":
    main(sys.argv[1:])
