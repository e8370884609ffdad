"""Write the tiny drafters of tests/drafters for models of tests/fixtures, and their references' logprobs in float32.

    python scripts/make_drafters.py [NAME...]

It needs what make_fixtures.py does, and speculators. The tests need only the files that it writes.

Each expected.json has a prompt and the tokens that follow it. For each of those, it has the drafter's logprobs for the
next, with the drafter's own output as its features after the first. `model` names the fixture that it drafts for, unless
the folder has the model too.
"""

import json
import re
import shutil
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from make_fixtures import FIXTURES, SHAPE, VOCAB, overlay, randomise
from safetensors.torch import load_file, save_file
from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig
from transformers.modeling_layers import MtpModel

DRAFTERS = FIXTURES.parent / "drafters"
PROMPT_TOKENS, DEPTH = 45, 3
HIDDEN = 24
# With some seeds, two of a model's experts nearly tie for a token of the prompt, and rounding then picks the other.
SEED = 3

Tensors = dict[str, Any]
# It fills a folder, and gives the logits at each depth for these tokens.
Writer = Callable[[Path, Any], list[Any]]


def load(folder: Path) -> Any:
    multimodal = "text_config" in json.loads((folder / "config.json").read_text())
    kind = transformers.AutoModelForImageTextToText if multimodal else transformers.AutoModelForCausalLM
    return kind.from_pretrained(folder, dtype=torch.float32, experts_implementation="eager")


def save(folder: Path, config: dict[str, Any], tensors: Tensors) -> None:
    stored = {name: it.bfloat16() if it.is_floating_point() else it for name, it in tensors.items()}
    save_file(stored, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config, indent=1) + "\n")


def random(*shape: int) -> Any:
    values = 1 + torch.empty(shape).uniform_(-0.4, 0.4) if len(shape) == 1 else torch.randn(shape) * shape[-1] ** -0.5
    return values.bfloat16().float()


def layer_like(tensors: Tensors, prefix: str, attention_layer: int, other_layer: int) -> Tensors:
    """A random layer, with the attention of one of the model's layers and the rest of another."""
    layer = {}
    for name, tensor in tensors.items():
        if match := re.fullmatch(r"model\.(?:\w+\.)?layers\.(\d+)\.(.*)", name):
            is_attention = match[2].startswith(("self_attn.", "linear_attn.", "attn."))
            if int(match[1]) == (attention_layer if is_attention else other_layer):
                layer[prefix + match[2]] = random(*tensor.shape)
    return layer


def around_layer(prefix: str, norms: list[str], projection: str) -> Tensors:
    tensors = {f"{prefix}{norm}.weight": random(HIDDEN) for norm in norms}
    return tensors | {f"{prefix}{projection}.weight": random(HIDDEN, 2 * HIDDEN)}


def read_fixture(name: str) -> tuple[dict[str, Any], Tensors]:
    return json.loads((FIXTURES / name / "config.json").read_text()), load_file(FIXTURES / name / "model.safetensors")


def mtp_logits(model: Any, tokens: Any, prepare: Callable[[], None] = lambda: None) -> list[Any]:
    """The library has a layer for each depth, so here its first runs again over the longer sequence."""
    features = model.get_decoder()(tokens[:, :PROMPT_TOKENS]).last_hidden_state
    prepare()
    mtp, logits = MtpModel.from_pretrained(model), []
    for end in range(PROMPT_TOKENS + 1, PROMPT_TOKENS + 1 + DEPTH):
        # Inkling's embedding has a norm. vLLM applies it here too, and transformers alone would not.
        embedded = model.get_input_embeddings()(tokens[:, 1:end])
        # As in vLLM, a row has its hidden state's position. The library's own cache adds one, which Inkling's scaling sees.
        positions, cache = torch.arange(end - 1)[None], transformers.DynamicCache(config=mtp.config)
        hidden = mtp.forward_layer(0, features, positions, cache, inputs_embeds=embedded)[:, -1:]
        features = torch.cat([features, hidden], dim=1)
        logits.append(mtp._project_to_logits(hidden)[0, 0])
    return logits


def qwen_mtp(fixture: str, folder: Path, tokens: Any) -> list[Any]:
    config, tensors = read_fixture(fixture)
    drafting = layer_like(tensors, "mtp.layers.0.", 1, 0)
    drafting |= around_layer("mtp.", ["pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"], "fc")
    # This family adds one to its norms' weights.
    drafting = {name: tensor - 1 if "norm" in name else tensor for name, tensor in drafting.items()}
    save(folder, config, tensors | drafting)
    model = load(folder)

    def prepare() -> None:
        """transformers reads these names, but does not set this family up for MTP."""
        text = model.config.get_text_config()
        text.num_mtp_layers, text.mtp_layer_types = 1, ["full_attention"]
        model._keys_to_ignore_on_load_unexpected = ["^mtp"]
        # It takes the class of its norms from the last layer, which in a real model has attention.
        del model.get_decoder().layers[-1]

    return mtp_logits(model, tokens, prepare)


def deepseek_mtp(fixture: str, folder: Path, tokens: Any) -> list[Any]:
    (config, tensors), prefix = read_fixture(fixture), "model.layers.2."
    drafting = layer_like(tensors, prefix, 1, 1) | around_layer(
        prefix, ["enorm", "hnorm", "shared_head.norm"], "eh_proj"
    )
    save(folder, config, tensors | drafting)
    model = load(folder)
    # It expects the published model's count of layers.
    model._keys_to_ignore_on_load_unexpected = [re.escape(prefix)]
    return mtp_logits(model, tokens)


def inkling_mtp(is_local: bool, folder: Path, tokens: Any) -> list[Any]:
    """The local one has its keys as transformers saves them. The other has the release's, two layers and a last norm."""
    config, tensors = read_fixture("inkling")
    keys = {"num_mtp_layers": 1, "mtp_local_layer_ids": [0], "chain_hidden_post_norm": False}
    overlay(config, {"text_config": keys if is_local else dict.fromkeys(keys)})
    if not is_local:
        config["mtp_config"] = {"num_nextn_predict_layers": 2, "local_layer_ids": [1], "chain_hidden_post_norm": True}
        tensors["model.mtp.chain_norm.weight"] = random(HIDDEN)
    for depth, attention_layer in enumerate([0] if is_local else [1, 0]):
        prefix = f"model.mtp.layers.{depth}."
        tensors |= layer_like(tensors, prefix + "transformer_block.", attention_layer, 0)
        tensors |= around_layer(prefix, ["embed_norm", "hidden_norm"], "input_proj")
    save(folder, config, tensors)
    return mtp_logits(load(folder), tokens)


def assistant(fixture: str, folder: Path, tokens: Any) -> list[Any]:
    config, _ = read_fixture(fixture)
    text = config.get("text_config", config)
    narrow = {"hidden_size": 16, "intermediate_size": 20, "num_attention_heads": 4, "num_kv_shared_layers": 4}
    lacking = ["hidden_size_per_layer_input", "vocab_size_per_layer_input"]
    plain = {"enable_moe_block": False, "use_double_wide_mlp": False, "final_logit_softcapping": None}
    fields = {"backbone_hidden_size": HIDDEN, "text_config": text | narrow | dict.fromkeys(lacking, 0) | plain}
    drafter = transformers.Gemma4AssistantForCausalLM(transformers.Gemma4AssistantConfig(**fields))
    randomise(drafter)
    for layer in drafter.model.layers:
        # Gemma 4 does not scale its scores, and so sharp an attention would magnify all rounding.
        layer.self_attn.q_norm.weight /= 4
    drafter.bfloat16().save_pretrained(folder)
    (folder / "generation_config.json").unlink(missing_ok=True)
    drafter = transformers.Gemma4AssistantForCausalLM.from_pretrained(folder, dtype=torch.float32)

    model, logits = load(FIXTURES / fixture), []
    outputs = model(tokens[:, :PROMPT_TOKENS], output_hidden_states=True, return_shared_kv_states=True)
    hidden, shared = outputs.hidden_states[-1][:, -1:], dict(outputs.shared_kv_states)
    # As while it decodes, when the cache has only a window of them.
    shared["sliding_attention"] = tuple(it[:, :, -text["sliding_window"] :] for it in shared["sliding_attention"])
    for token in tokens[0, PROMPT_TOKENS:]:
        inputs = torch.cat([model.get_input_embeddings()(token.view(1, 1)), hidden], dim=-1)
        outputs = drafter(inputs_embeds=inputs, position_ids=torch.tensor([[PROMPT_TOKENS]]), shared_kv_states=shared)
        hidden = outputs.last_hidden_state
        logits.append(outputs.logits[0, 0])
    return logits


def eagle3(fixture: str, layers: dict[str, Any], keys: dict[str, Any], folder: Path, tokens: Any) -> list[Any]:
    """With `embed_requires_grad` in its keys it is saved as speculators does, and otherwise as SafeAILab does."""
    model = load(FIXTURES / fixture)
    config = Eagle3SpeculatorConfig(transformer_layer_config=SHAPE | layers, **keys)
    config.transformer_layer_config._attn_implementation = "eager"
    drafter = Eagle3DraftModel(config)
    for parameter in drafter.parameters():
        parameter.copy_(random(*parameter.shape))
    if drafter.use_draft_vocab:
        kept = torch.randperm(VOCAB)[: config.draft_vocab_size].sort().values
        drafter.d2t, drafter.t2d[kept] = kept - torch.arange(len(kept)), True
    tensors = {name: tensor for name, tensor in drafter.state_dict().items() if not name.startswith("verifier_")}
    if "embed_requires_grad" in keys:
        save(folder, json.loads(config.to_json_string()), tensors)
    else:
        if layers["num_hidden_layers"] == 1:
            drafter.embed_tokens.weight.copy_(model.get_input_embeddings().weight)
            tensors = {
                name.replace("layers.0.", "midlayer."): it for name, it in tensors.items() if "embed" not in name
            }
        save(folder, {"architectures": ["LlamaForCausalLM"]} | SHAPE | layers | keys, tensors)

    decoder, inputs, logits = model.get_decoder(), [], []
    for module in [*decoder.layers, decoder.norm]:
        module.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0]))
    decoder(tokens[:, :-1])
    count = len(decoder.layers)
    taps = torch.cat(
        [inputs[it] for it in config.eagle_aux_hidden_state_layer_ids or [2, count // 2, count - 3]], dim=-1
    )
    drafter.lm_head.register_forward_hook(lambda _, __, output: logits.append(output[0, PROMPT_TOKENS - 1]))
    with torch.compiler.set_stance("force_eager"):
        drafter(taps, tokens[:, 1:], torch.zeros_like(tokens[:, 1:]), ttt_steps=DEPTH)
    return logits


def all_drafters() -> dict[str, tuple[str | None, Writer]]:
    llama, qwen = {"model_type": "llama", "num_hidden_layers": 1}, {"model_type": "qwen3", "num_hidden_layers": 2}
    taps = "eagle_aux_hidden_state_layer_ids"
    nested = {"draft_vocab_size": 100, taps: [0, 2, 1], "norm_before_residual": True, "norm_before_fc": True}
    deep = {"draft_vocab_size": VOCAB, taps: [1, 2], "fc_norm": True, "norm_output": True}
    return {
        "mtp-qwen3_5_text": (None, partial(qwen_mtp, "qwen3_5_text")),
        "mtp-qwen3_5_moe": (None, partial(qwen_mtp, "qwen3_5_moe")),
        "mtp-qwen3_next": (None, partial(qwen_mtp, "qwen3_next")),
        "mtp-deepseek_v3": (None, partial(deepseek_mtp, "deepseek_v3")),
        "mtp-glm4_moe": (None, partial(deepseek_mtp, "glm4_moe")),
        "mtp-inkling": (None, partial(inkling_mtp, False)),
        "mtp-inkling-local": (None, partial(inkling_mtp, True)),
        "assistant-gemma4": ("gemma4", partial(assistant, "gemma4")),
        "assistant-gemma4_text": ("gemma4_text", partial(assistant, "gemma4_text")),
        "eagle3-midlayer": ("gemma4_text", partial(eagle3, "gemma4_text", llama, {"draft_vocab_size": 100})),
        "eagle3-speculators": ("llama", partial(eagle3, "llama", llama, nested | {"embed_requires_grad": True})),
        "eagle3-two-layers": ("qwen3_5_text", partial(eagle3, "qwen3_5_text", qwen, deep)),
    }


def write(name: str, model: str | None, writer: Writer) -> None:
    folder = DRAFTERS / name
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    torch.manual_seed(SEED + sum(name.encode()))
    tokens = torch.randint(2, 258, (1, PROMPT_TOKENS + DEPTH))
    logprobs = [[round(it, 3) for it in logits.log_softmax(-1).tolist()] for logits in writer(folder, tokens)]
    expected = {"model": model, "tokens": tokens[0].tolist(), "logprobs": logprobs}
    (folder / "expected.json").write_text(json.dumps(expected, separators=(",", ":")) + "\n")


def main(names: list[str]) -> None:
    drafters = all_drafters()
    with torch.no_grad():
        for name in names or drafters:
            write(name, *drafters[name])


if __name__ == "__main__":
    main(sys.argv[1:])
