"""Write the tiny checkpoints of tests/towers, and what transformers makes of a chat with two pictures, in float32.

    python scripts/make_towers.py [NAME...]

It needs torch, transformers 5, scipy and Pillow. The tests need only the files that it writes. Beside a checkpoint are:

    0.png, 1.png    the pictures, in sizes that the processor keeps
    pixels.bin      the RGB bytes of each crop that the processor makes of them
    media.bin       the tower's output in float16, with a row for each image token
    expected.json   the prompt, its crops, the logprob of each of its tokens, and a greedy answer
"""

import copy
import itertools
import json
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers
from make_fixtures import DELTA_NET, GEMMA, GEMMA4, GEMMA4_EXPERTS, GEMMA4_SHARING, SHAPE, SHARED_EXPERT, randomise
from PIL import Image
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

TOWERS = Path(__file__).resolve().parent.parent / "tests" / "towers"
ENDS = ["<start>", "<end>"]
TILES = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
MARKERS = ["<image>", "<boi>", "<eoi>", "<pad>", "<fake_token_around_image>", "<global-img>", *TILES]
IMAGE, BEGIN, END, PAD = range(258, 262)
TEXTS = ["Compare ", " with ", " and tell me which of the two is the brighter one."]
ANSWER_TOKENS = 5
# Between the likeliest token of the answer and the next, so that rounding cannot change the answer.
LEAST_MARGIN = 0.15
PATCH = 2
FP8_SCALE = 2.0**-7

TOWER = {"hidden_size": 24, "intermediate_size": 20, "patch_size": PATCH}
SIGLIP = TOWER | {"num_hidden_layers": 2, "num_attention_heads": 3}
QWEN_TOWER = TOWER | {"depth": 2, "num_heads": 3, "out_hidden_size": 24, "num_position_embeddings": 25}
DEEP_TOWER = QWEN_TOWER | {"hidden_size": 16, "num_heads": 2, "depth": 3, "deepstack_visual_indexes": [0, 1]}
GEMMA4_TOWER = SIGLIP | {"num_key_value_heads": 3, "head_dim": 8, "position_embedding_size": 32}
QWEN_TOKENS = {"image_token_id": IMAGE, "vision_start_token_id": BEGIN, "vision_end_token_id": END}
GEMMA4_TOKENS = {"image_token_id": IMAGE, "boi_token_id": BEGIN, "eoi_token_id": END}
MROPE = {"rope_type": "default", "rope_theta": 8.0, "mrope_section": [2, 1, 1], "mrope_interleaved": True}
HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}


@dataclass
class Crop:
    """Its grid is in tokens."""

    pixels: torch.Tensor
    rows: int
    columns: int


@dataclass
class Processed:
    """What the model takes beside its tokens, and for each picture its text in the prompt."""

    inputs: dict[str, torch.Tensor]
    crops: list[Crop]
    texts: list[str]


@dataclass
class Kind:
    """What the families differ in outside the model. `placeholder` is what their template gives for a picture."""

    processor: str
    settings: dict[str, Any]
    sizes: list[tuple[int, int]]
    placeholder: str
    process: Callable[[Any, list[Image.Image]], Processed]
    types_key: str | None


@dataclass
class Fixture:
    model_type: str
    kind: Kind
    config: dict[str, Any]
    save: dict[str, Any] = field(default_factory=dict)
    in_fp8: bool = False


def as_bytes(processor: Any, planes: torch.Tensor) -> torch.Tensor:
    mean, deviation = torch.tensor(processor.image_mean), torch.tensor(processor.image_std)
    return ((planes.permute(1, 2, 0) * deviation + mean) * 255).round().to(torch.uint8)


def whole(picture: Image.Image, token_side: int) -> Crop:
    pixels = torch.frombuffer(bytearray(picture.tobytes()), dtype=torch.uint8)
    return Crop(pixels, picture.height // token_side, picture.width // token_side)


def process_idefics3(processor: Any, pictures: list[Image.Image]) -> Processed:
    inputs = dict(processor([pictures], return_row_col_info=True, return_tensors="pt"))
    texts, image = [], "<image>" * 9
    for rows, columns in zip(inputs.pop("rows")[0], inputs.pop("cols")[0], strict=True):
        text = ""
        for row in range(1, rows + 1):
            text += "".join(f"<fake_token_around_image><row_{row}_col_{it + 1}>{image}" for it in range(columns)) + "\n"
        texts.append(f"{text}\n<fake_token_around_image><global-img>{image}<fake_token_around_image>")
    return Processed(inputs, [Crop(as_bytes(processor, tile), 3, 3) for tile in inputs["pixel_values"][0]], texts)


def process_qwen(processor: Any, pictures: list[Image.Image]) -> Processed:
    crops = [whole(picture, 2 * PATCH) for picture in pictures]
    texts = [f"<boi>{'<image>' * crop.rows * crop.columns}<eoi>" for crop in crops]
    return Processed(dict(processor(pictures, return_tensors="pt")), crops, texts)


def process_gemma4(processor: Any, pictures: list[Image.Image]) -> Processed:
    inputs, crops = dict(processor(pictures, return_tensors="pt")), [whole(it, 3 * PATCH) for it in pictures]
    texts = [f"<boi>{'<image>' * int(tokens)}<eoi>" for tokens in inputs.pop("num_soft_tokens_per_image")]
    return Processed(inputs, crops, texts)


def process_gemma3(processor: Any, pictures: list[Image.Image]) -> Processed:
    inputs = {"pixel_values": processor(pictures, return_tensors="pt")["pixel_values"]}
    return Processed(inputs, [whole(it, 2 * PATCH) for it in pictures], [f"\n\n<boi>{'<image>' * 25}<eoi>\n\n"] * 2)


def all_fixtures() -> dict[str, Fixture]:
    tiles = {"size": {"longest_edge": 24}, "max_image_size": {"longest_edge": 12}}
    # Unlike any published one, so that a tower that ignores them fails.
    uneven = {"image_mean": [0.6, 0.4, 0.5], "image_std": [0.25, 0.5, 0.35]}
    areas = {"size": {"shortest_edge": 16, "longest_edge": 4096}, "patch_size": PATCH, "merge_size": 2}
    budget = {"patch_size": PATCH, "max_soft_tokens": 70}
    square = {"size": {"height": 20, "width": 20}}
    idefics3 = Kind("Idefics3", tiles | uneven, [(24, 12), (12, 24)], "<image>", process_idefics3, None)
    qwen = Kind("Qwen2VL", areas | HALVES, [(28, 12), (8, 20)], "<boi><image><eoi>", process_qwen, "mm_token_type_ids")
    gemma4 = Kind("Gemma4", budget, [(60, 42), (42, 60)], "<image>", process_gemma4, "mm_token_type_ids")
    gemma3 = Kind("Gemma3", square | HALVES, [(20, 20)] * 2, "<boi>", process_gemma3, "token_type_ids")
    hybrid = SHAPE | DELTA_NET | {"rope_parameters": MROPE | {"partial_rotary_factor": 0.5}}
    deep = SHAPE | {"num_hidden_layers": 3, "rope_parameters": MROPE}
    experts = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 10}
    gemma4_text = SHAPE | GEMMA4 | {"pad_token_id": PAD}
    short = gemma4_text | {"num_hidden_layers": 1, "layer_types": ["full_attention"], "hidden_size_per_layer_input": 0}
    fused = {"save_original_format": False}

    def both(text: dict[str, Any], vision: dict[str, Any], others: dict[str, Any]) -> dict[str, Any]:
        return {"text_config": text, "vision_config": vision} | others

    return {
        "idefics3": Fixture(
            "idefics3",
            idefics3,
            both(SHAPE, SIGLIP | {"image_size": 12}, {"image_token_id": IMAGE, "pad_token_id": PAD}),
        ),
        "qwen3_5": Fixture("qwen3_5", qwen, both(hybrid, QWEN_TOWER, QWEN_TOKENS)),
        "qwen3_5_moe": Fixture(
            "qwen3_5_moe", qwen, both(hybrid | SHARED_EXPERT | experts, QWEN_TOWER, QWEN_TOKENS), fused
        ),
        "qwen3_vl": Fixture("qwen3_vl", qwen, both(deep, DEEP_TOWER, QWEN_TOKENS | {"tie_word_embeddings": True})),
        "qwen3_vl_moe": Fixture("qwen3_vl_moe", qwen, both(deep | experts, DEEP_TOWER, QWEN_TOKENS), fused),
        "gemma4-clipped": Fixture(
            "gemma4",
            gemma4,
            both(gemma4_text | GEMMA4_SHARING, GEMMA4_TOWER | {"use_clipped_linears": True}, GEMMA4_TOKENS),
        ),
        "gemma4-standardised": Fixture(
            "gemma4",
            gemma4,
            both(
                gemma4_text | GEMMA4_EXPERTS | {"top_k_experts": 4, "use_bidirectional_attention": "vision"},
                GEMMA4_TOWER | {"standardize": True},
                GEMMA4_TOKENS,
            ),
        ),
        "gemma4-fp8": Fixture("gemma4", gemma4, both(short, GEMMA4_TOWER, GEMMA4_TOKENS), in_fp8=True),
        "gemma3": Fixture(
            "gemma3",
            gemma3,
            both(
                SHAPE | GEMMA,
                SIGLIP | {"image_size": 20, "vision_use_head": False},
                {
                    "mm_tokens_per_image": 25,
                    "image_token_index": IMAGE,
                    "boi_token_index": BEGIN,
                    "eoi_token_index": END,
                },
            ),
        ),
    }


def randomise_tower(model: Any) -> None:
    """Each part gets values that are large enough to matter. They are exact in BF16."""
    for name, tensor in model.state_dict().items():
        if tensor.ndim == 0:
            tensor.uniform_(0.8, 1.6).mul_(-1 if name.endswith("min") else 1)
        elif tensor.ndim > 3:
            tensor.normal_(0, 1.5 * tensor[0].numel() ** -0.5)
        elif "position_embedding" in name or "pos_embed" in name:
            tensor.normal_(0, 0.6)
        elif name.endswith("std_bias"):
            tensor.normal_(0, 4)
        elif name.endswith("std_scale"):
            tensor.uniform_(0.1, 0.5)
        tensor.copy_(tensor.bfloat16())


def linear_weights(model: Any) -> dict[str, torch.Tensor]:
    modules = model.model.named_modules(prefix="model")
    return {f"{name}.weight": module.weight for name, module in modules if isinstance(module, torch.nn.Linear)}


def store_in_fp8(model: Any, folder: Path) -> None:
    """The tower too. No value changes."""
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    for name, weight in linear_weights(model).items():
        tensors |= {name: (weight / FP8_SCALE).to(torch.float8_e4m3fn), f"{name}_scale": torch.tensor(FP8_SCALE)}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "activation_scheme": "dynamic"}
    (folder / "config.json").write_text(json.dumps(config, indent=1) + "\n")


def save(fixture: Fixture, folder: Path) -> None:
    config = transformers.AutoConfig.for_model(fixture.model_type, **copy.deepcopy(fixture.config))
    model = transformers.AutoModelForImageTextToText.from_config(config)
    randomise(model)
    randomise_tower(model)
    for weight in linear_weights(model).values() if fixture.in_fp8 else []:
        weight.copy_((weight / FP8_SCALE).to(torch.float8_e4m3fn).float() * FP8_SCALE)
    model.to(torch.bfloat16).save_pretrained(folder, **fixture.save)
    (folder / "generation_config.json").unlink(missing_ok=True)
    if fixture.model_type == "qwen3_vl_moe":
        # As the experts are published.
        tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
        tensors |= {name: tensor.mT.contiguous() for name, tensor in tensors.items() if ".experts." in name}
        save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def picture(size: tuple[int, int]) -> Image.Image:
    """Blotches under noise, in few levels so that the file is small."""
    width, height = size
    blotches = torch.nn.functional.interpolate(torch.rand(1, 3, 4, 4), (height, width))[0].permute(1, 2, 0)
    levels = (blotches * 5).floor() * 40 + torch.randint(2, (height, width, 3)) * 90
    return Image.fromarray(levels.to(torch.uint8).numpy())


def media_rows(model: Any, inputs: dict[str, torch.Tensor]) -> torch.Tensor:
    output = model.model.get_image_features(**inputs, return_dict=True)
    features = [output.pooler_output, *(getattr(output, "deepstack_features", None) or [])]
    return torch.cat([torch.cat(list(pieces)) for pieces in features], dim=-1)


def answer(model: Any, kind: Kind, prompt: list[int], inputs: dict[str, torch.Tensor]) -> dict[str, Any] | None:
    """None if two tokens nearly tie in the answer, or it has a special one."""
    tokens = list(prompt)
    for _ in range(ANSWER_TOKENS):
        ids = torch.tensor([tokens])
        types = {kind.types_key: (ids == IMAGE).long()} if kind.types_key else {}
        logprobs = model(input_ids=ids, use_cache=False, **types, **inputs).logits[0].log_softmax(-1)
        best = logprobs[-1].topk(2)
        if best.values[0] - best.values[1] < LEAST_MARGIN or not len(ENDS) <= best.indices[0] < IMAGE:
            return None
        tokens.append(int(best.indices[0]))
    scores = [round(float(row[token]), 4) for row, token in zip(logprobs, tokens[1:], strict=True)]
    return {"tokens": tokens, "prompt_tokens": len(prompt), "logprobs": scores}


def write(name: str, fixture: Fixture, tokenizer: Tokenizer) -> None:
    folder, kind = TOWERS / name, fixture.kind
    shutil.rmtree(folder, ignore_errors=True)
    torch.manual_seed(sum(name.encode()))
    save(fixture, folder)
    processor = getattr(transformers, f"{kind.processor}ImageProcessorPil")(**kind.settings)
    processor.save_pretrained(folder)
    part = f"{{{{ '{kind.placeholder}' if part.type == 'image' else part.text }}}}"
    content = "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}" + part
    template = "{% for m in messages %}{{ m.role }}: " + content + "{% endfor %}{% endif %}|{% endfor %}assistant:"
    (folder / "chat_template.jinja").write_text(template)
    model = transformers.AutoModelForImageTextToText.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager"
    )
    expected = None
    while expected is None:
        pictures = [picture(size) for size in kind.sizes]
        processed = kind.process(processor, pictures)
        content = "".join(itertools.chain(*zip(TEXTS, [*processed.texts, ""], strict=True)))
        prompt = tokenizer.encode(f"user: {content}|assistant:").ids
        expected = answer(model, kind, prompt, processed.inputs)
    starts = [index for index, token in enumerate(prompt) if token == IMAGE != prompt[index - 1]]
    crops = [[start, crop.rows, crop.columns] for start, crop in zip(starts, processed.crops, strict=True)]
    (folder / "expected.json").write_text(json.dumps({"texts": TEXTS, "crops": crops} | expected) + "\n")
    (folder / "pixels.bin").write_bytes(b"".join(crop.pixels.numpy().tobytes() for crop in processed.crops))
    (folder / "media.bin").write_bytes(media_rows(model, processed.inputs).half().numpy().tobytes())
    for index, each in enumerate(pictures):
        each.save(folder / f"{index}.png", optimize=True)
    if fixture.in_fp8:
        store_in_fp8(model, folder)


def write_tokenizer() -> Tokenizer:
    """One token for each byte, and then the markers of all the families."""
    tokens = ENDS + sorted(pre_tokenizers.ByteLevel.alphabet()) + MARKERS
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(ENDS + MARKERS)
    TOWERS.mkdir(exist_ok=True)
    tokenizer.save(str(TOWERS / "tokenizer.json"), pretty=False)
    settings = {"bos_token": ENDS[0], "eos_token": ENDS[1]}
    (TOWERS / "tokenizer_config.json").write_text(json.dumps(settings, indent=1) + "\n")
    return tokenizer


def main(names: list[str]) -> None:
    fixtures, tokenizer = all_fixtures(), write_tokenizer()
    with torch.no_grad():
        for name in names or fixtures:
            write(name, fixtures[name], tokenizer)


if __name__ == "__main__":
    main(sys.argv[1:])
