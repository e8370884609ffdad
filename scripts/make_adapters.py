"""Write the LoRA adapters of tests/adapters with PEFT, and what it makes of them in float32.

    python scripts/make_adapters.py [NAME...]

It needs torch, transformers 5 and peft. The models are those of tests/fixtures. The tests need only the files that it
writes.
"""

import json
import shutil
import sys
from dataclasses import dataclass
from typing import Any

import peft
import torch
import transformers
from make_fixtures import FIXTURES

ADAPTERS = FIXTURES.parent / "adapters"
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
MLP = ["gate_proj", "up_proj", "down_proj"]


@dataclass
class Adapter:
    base: str
    config: dict[str, Any]
    dtype: torch.dtype = torch.float32


def all_adapters() -> dict[str, Adapter]:
    return {
        "llama-all": Adapter("llama", {"target_modules": "all-linear", "r": 4, "lora_alpha": 6}),
        "llama-patterns": Adapter(
            "llama",
            {
                "target_modules": r".*\.(self_attn\.[qvo]|mlp\.(up|down))_proj",
                "r": 3,
                "use_rslora": True,
                "lora_alpha": 2,
                "rank_pattern": {"up_proj": 18, r"^model\.layers\.1\.self_attn\.v_proj": 1},
                "alpha_pattern": {r"layers\.0\..*_proj": 3, "mlp.down_proj": 0.5, "proj": 99},
            },
            torch.float16,
        ),
        "llama-first-layer": Adapter(
            "llama", {"target_modules": ["v_proj", "gate_proj"], "layers_to_transform": [0]}, torch.bfloat16
        ),
        "llama-tables": Adapter("llama", {"target_modules": ["embed_tokens", "lm_head"], "r": 2, "lora_alpha": 2}),
        "phi3": Adapter("phi3", {"target_modules": "all-linear", "r": 2, "lora_alpha": 3}),
        "gemma3": Adapter("gemma3", {"target_modules": [*ATTENTION, "embed_tokens"], "r": 2, "lora_alpha": 2}),
        "gemma4_text": Adapter(
            "gemma4_text",
            {"target_modules": r".*(self_attn\.._proj|mlp\.(gate|up|down)_proj|per_layer_(input_gate|.*projection))"}
            | {"r": 2, "lora_alpha": 2},
        ),
        "granite": Adapter("granite", {"target_modules": ["down_proj", "lm_head"], "r": 2, "lora_alpha": 2}),
        "qwen3_5_text": Adapter("qwen3_5_text", {"target_modules": "all-linear", "r": 2, "lora_alpha": 2}),
        # PEFT takes the bare names of an MLP's modules for those of the routed experts too.
        "qwen3_next": Adapter(
            "qwen3_next",
            {"target_modules": [*ATTENTION, "in_proj_qkvz", "in_proj_ba", "out_proj", "shared_expert_gate"]}
            | {"r": 2, "lora_alpha": 2},
        ),
        "deepseek_v3": Adapter(
            "deepseek_v3",
            {"target_modules": ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", *(f"shared_experts.{it}" for it in MLP)]}
            | {"r": 2, "lora_alpha": 2},
        ),
        "inkling": Adapter("inkling", {"target_modules": r".*language_model.*\.[qkvro]_proj", "r": 2, "lora_alpha": 2}),
    }


def load(base: str) -> Any:
    multimodal = "text_config" in json.loads((FIXTURES / base / "config.json").read_text())
    kind = transformers.AutoModelForImageTextToText if multimodal else transformers.AutoModelForCausalLM
    return kind.from_pretrained(FIXTURES / base, dtype=torch.float32, experts_implementation="eager")


def write(name: str, adapter: Adapter) -> None:
    folder = ADAPTERS / name
    shutil.rmtree(folder, ignore_errors=True)
    torch.manual_seed(sum(name.encode()))
    model = peft.get_peft_model(load(adapter.base), peft.LoraConfig(**adapter.config))
    for key, tensor in model.named_parameters():
        if "lora_" in key:
            # B starts at zero, which would hide a server that ignores the adapter.
            tensor.normal_(0, 0.7 if "embedding_A" in key else 0.6 * tensor.shape[-1] ** -0.5)
            tensor.copy_(tensor.bfloat16().half())
    model.peft_config["default"].base_model_name_or_path = None
    model.to(adapter.dtype).save_pretrained(folder)
    (folder / "README.md").unlink()

    prompt = torch.tensor([json.loads((FIXTURES / adapter.base / "expected.json").read_text())["prompt"]])
    logprobs = peft.PeftModel.from_pretrained(load(adapter.base), folder)(prompt).logits[0, :-1].log_softmax(-1)
    scores = [round(score, 4) for score in logprobs.gather(1, prompt[0, 1:, None])[:, 0].tolist()]
    (folder / "expected.json").write_text(json.dumps({"base": adapter.base, "logprobs": scores}) + "\n")


def main(names: list[str]) -> None:
    adapters = all_adapters()
    with torch.no_grad():
        for name in names or adapters:
            write(name, adapters[name])


if __name__ == "__main__":
    main(sys.argv[1:])
