#!/usr/bin/env python3
"""Writes tests/images: small files in every form that we decode, and what Pillow and transformers make of them.

It needs numpy, Pillow, torch and transformers.
"""

import json
import random
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import transformers
from PIL import Image, ImageDraw, ImageOps

FOLDER = Path(__file__).parents[1] / "tests" / "images"
ORIENTATION = 0x112
BYTES = {"do_rescale": False, "do_normalize": False, "return_tensors": "np"}

Config = dict[str, Any]


def scene(width: int, height: int) -> Image.Image:
    """No rotation or mirroring leaves it as it is, and it has both slopes and hard edges."""
    x, y = np.tile(np.linspace(0, 255, width), (height, 1)), np.tile(np.linspace(0, 255, height), (width, 1)).T
    image = Image.fromarray(np.stack([x, y, 255 - (x + y) / 2], axis=-1).astype(np.uint8))
    draw = ImageDraw.Draw(image)
    draw.rectangle((width // 8, height // 8, width // 3, height // 3), fill="white")
    draw.line((width // 2, height - 1, width - 1, height // 2), fill="black", width=2)
    return image


def write_forms() -> None:
    """`forms.png` has the first frame of each file, upright and on white, in squares under one another."""
    folder, rgb = FOLDER / "forms", scene(27, 18)
    folder.mkdir(parents=True, exist_ok=True)
    clear = rgb.convert("RGBA")
    clear.putalpha(rgb.getchannel("G"))
    frames = {"save_all": True, "append_images": [ImageOps.invert(rgb)]}
    forms: dict[str, tuple[Image.Image, Config]] = {
        "plain.png": (rgb, {}),
        "clear.png": (clear, {}),
        "grey.png": (rgb.convert("L"), {}),
        "grey-clear.png": (clear.convert("LA"), {}),
        "grey-16-bits.png": (Image.fromarray(np.asarray(rgb.convert("L")).astype(np.uint16) * 257), {}),
        "one-bit.png": (rgb.convert("1"), {}),
        "palette-clear.png": (rgb.quantize(8), {"transparency": 2}),
        "animated.png": (rgb, frames),
        "plain.jpg": (rgb, {}),
        "full-colour.jpg": (rgb, {"subsampling": 0}),
        "progressive.jpg": (rgb, {"progressive": True}),
        "grey.jpg": (rgb.convert("L"), {}),
        "cmyk.jpg": (rgb.convert("CMYK"), {}),
        "cmyk-progressive.jpg": (rgb.convert("CMYK"), {"progressive": True}),
        "two-pictures.jpg": (rgb, {"format": "MPO", **frames}),
        "lossy.webp": (rgb, {}),
        "clear.webp": (clear, {"lossless": True}),
        "animated.webp": (rgb, {"lossless": True, **frames}),
        "animated.gif": (rgb, frames),
        "clear.gif": (rgb.quantize(8), {"transparency": 2}),
    }
    for number, ending in [*((number, "jpg") for number in range(2, 9)), (6, "png"), (8, "webp")]:
        exif = Image.Exif()
        exif[ORIENTATION] = number
        forms[f"turned-{number}.{ending}"] = (rgb, {"exif": exif})
    sheet, names = Image.new("RGB", (27, 27 * len(forms)), "white"), sorted(forms)
    listed = []
    for index, name in enumerate(names):
        image, options = forms[name]
        image.save(folder / name, **options)
        # Pillow clips 16 bits where it should scale them.
        shown = rgb.convert("L") if "16-bits" in name else ImageOps.exif_transpose(Image.open(folder / name))
        sheet.paste(shown.convert("RGBA"), (0, 27 * index), shown.convert("RGBA"))
        listed.append([name, *shown.size])
    sheet.save(FOLDER / "forms.png")
    (FOLDER / "forms.json").write_text(json.dumps(listed) + "\n")


def write_large() -> None:
    """Their pixels outweigh a decoder's tables, and yet they are small files."""
    folder, image = FOLDER / "large", Image.new("RGB", (1280, 960), "teal")
    folder.mkdir(exist_ok=True)
    image.paste("white", (160, 160, 480, 320))
    image.save(folder / "baseline.jpg", optimize=True)
    image.save(folder / "progressive.jpg", progressive=True)
    image.convert("CMYK").save(folder / "cmyk.jpg", progressive=True)


def config(model_type: str, vision: Config, saved: Config, **keys: Any) -> Config:
    return {"model_type": model_type, "vision_config": vision, "image_processor": saved, **keys}


def idefics3(patch: int, tile: int, factor: int, edge: int, **saved: Any) -> Config:
    saved |= {"max_image_size": {"longest_edge": tile}, "size": {"longest_edge": edge}}
    return config("idefics3", {"patch_size": patch, "image_size": tile}, saved, scale_factor=factor)


def qwen(patch: int, least: int, most: int) -> Config:
    saved = {"patch_size": patch, "size": {"shortest_edge": least, "longest_edge": most}}
    return config("qwen3_vl", {"patch_size": patch}, saved)


def gemma4(patch: int, tokens: int) -> Config:
    return config("gemma4", {"patch_size": patch}, {"patch_size": patch, "max_soft_tokens": tokens})


def gemma3(patch: int, side: int) -> Config:
    saved = {"size": {"height": side, "width": side}}
    return config("gemma3", {"patch_size": patch, "image_size": side}, saved, mm_tokens_per_image=4)


def process(model: Config, image: Image.Image) -> tuple[list[Any], str | None]:
    """The crops, as arrays of rows, and for Idefics3 the text around them with one token for each."""
    saved, patch = model["image_processor"], model["vision_config"]["patch_size"]
    match model["model_type"]:
        case "idefics3":
            out = transformers.Idefics3ImageProcessorPil(**saved)([[image]], return_row_col_info=True, **BYTES)
            names = {"fake_image_token": "<fake_token_around_image>", "global_image_tag": "<global-img>"}
            processor = SimpleNamespace(image_token="<image>", image_seq_len=1, **names)
            text = transformers.Idefics3Processor.replace_image_token(processor, out, 0)
            return list(out["pixel_values"][0].transpose(0, 2, 3, 1)), text
        case "qwen3_vl":
            out = transformers.Qwen2VLImageProcessorPil(**saved)([image], **BYTES)
            _, rows, columns = out["image_grid_thw"][0]
            blocks = out["pixel_values"].reshape(rows // 2, columns // 2, 2, 2, 3, 2, patch, patch)[:, :, :, :, :, 0]
            return [blocks.transpose(0, 2, 5, 1, 3, 6, 4).reshape(rows * patch, columns * patch, 3)], None
        case "gemma4":
            out = transformers.Gemma4ImageProcessorPil(**saved)([image], **BYTES)
            columns, rows = out["image_position_ids"][0].max(axis=0) + 1
            patches = out["pixel_values"][0][: rows * columns].reshape(rows, columns, patch, patch, 3)
            return [patches.transpose(0, 2, 1, 3, 4).reshape(rows * patch, columns * patch, 3)], None
        case _:
            out = transformers.Gemma3ImageProcessorPil(**saved)([image], **BYTES)
            return [out["pixel_values"][0].transpose(1, 2, 0)], None


def write_sizes() -> None:
    """With the published checkpoints' settings."""
    rng = random.Random(0)
    sizes = [(1, 1), (48, 80), (80, 112), (512, 512), (513, 511), (1920, 1080), (3024, 4032), (4000, 20), (25, 4999)]
    sizes += [(round(2 ** rng.uniform(4, 11)), round(2 ** rng.uniform(4, 11))) for _ in range(16)]
    models = [
        idefics3(16, 512, 4, 2048),
        idefics3(14, 364, 2, 1000),
        idefics3(16, 512, 4, 2048, do_image_splitting=False),
    ]
    models += [qwen(16, 65536, 16777216), qwen(16, 3136, 1003520), gemma4(16, 280), gemma4(16, 70)]
    lines = []
    for model in models:
        cases, texts = [], {}
        for size in sizes:
            crops, text = process(model, Image.new("RGB", size))
            cases.append([*size, len(crops), crops[0].shape[1], crops[0].shape[0]])
            if text and len(crops) <= 7:
                texts[f"{size[0]}x{size[1]}"] = text
        lines.append(json.dumps({"config": model, "cases": cases, "texts": dict(list(texts.items())[:3])}))
    (FOLDER / "sizes.jsonl").write_text("\n".join(lines) + "\n")


def write_resized() -> None:
    """`resized/N.png` has the crops of `scene.png`, one under another, for the Nth config."""
    folder, image = FOLDER / "resized", scene(75, 46)
    folder.mkdir(exist_ok=True)
    image.save(FOLDER / "scene.png")
    models = [idefics3(4, 16, 2, 44), idefics3(4, 32, 2, 96), qwen(4, 64, 1500), qwen(4, 5000, 9000)]
    models += [gemma4(2, 70), gemma3(4, 24), gemma3(4, 56)]
    for index, model in enumerate(models):
        crops, _ = process(model, image)
        Image.fromarray(np.concatenate(crops).astype(np.uint8)).save(folder / f"{index}.png")
    (FOLDER / "resized.json").write_text(json.dumps(models) + "\n")


if __name__ == "__main__":
    write_forms()
    write_large()
    write_sizes()
    write_resized()
