"""Images through the official clients, with a real model that must see them, and through the terminal chat."""

import base64
import importlib.util
import os
import re
import shlex
import shutil
import struct
import subprocess
import zlib
from collections.abc import Iterator
from pathlib import Path

import anthropic
import openai
import pytest
from conftest import serving
from transformers.utils.chat_template_utils import render_jinja_template

TESTS = Path(__file__).parents[1]
TEMPLATES = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
QUESTION = "What color is this image? Answer in one word."
# No model would guess it, so one run of the real tower is enough.
PURPLE = (140, 20, 200)


def png() -> str:
    """In base64."""

    def chunk(kind: bytes, data: bytes) -> bytes:
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header, rows = struct.pack(">IIBBBBB", 64, 64, 8, 2, 0, 0, 0), (b"\0" + bytes(PURPLE) * 64) * 64
    chunks = chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    return base64.b64encode(b"\x89PNG\r\n\x1a\n" + chunks).decode()


def tiny(name: str, folder: Path) -> Path:
    shutil.copytree(TESTS / "towers" / name, folder)
    for file in (TESTS / "towers").glob("tokenizer*.json"):
        shutil.copy(file, folder)
    return folder


@pytest.fixture(scope="module")
def client() -> Iterator[openai.OpenAI]:
    flags = ["--served-model-name", "m", "--mm-processor-kwargs", '{"do_image_splitting": false}']
    with serving(*flags, model="HuggingFaceTB/SmolVLM-256M-Instruct", context=512) as client:
        yield client


def test_each_api_sees_the_image_and_only_the_first_runs_the_tower(client: openai.OpenAI) -> None:
    url, text = f"data:image/png;base64,{png()}", {"type": "text", "text": QUESTION}
    messages = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}, text]}]
    chat = client.chat.completions.create(model="m", messages=messages, max_tokens=4, temperature=0)
    answer = chat.choices[0].message.content
    assert "purple" in answer.lower()

    parts = [{"type": "input_image", "image_url": url, "detail": "auto"}, {"type": "input_text", "text": QUESTION}]
    asked = {"input": [{"role": "user", "content": parts}], "max_output_tokens": 4, "temperature": 0}
    response = client.responses.create(model="m", **asked)
    assert response.output_text == answer
    assert response.usage.input_tokens_details.cached_tokens >= 64

    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": png()}}
    asked = {"model": "m", "messages": [{"role": "user", "content": [image, text]}]}
    address, direct = str(client.base_url).removesuffix("/v1/"), anthropic.DefaultHttpxClient(trust_env=False)
    with anthropic.Anthropic(base_url=address, api_key="unused", http_client=direct) as other:
        with other.messages.stream(**asked, max_tokens=4, extra_body={"temperature": 0}) as stream:
            assert stream.get_final_text() == answer
        assert other.messages.count_tokens(**asked).input_tokens == chat.usage.prompt_tokens


def test_a_cut_image_is_refused_before_a_stream_starts(client: openai.OpenAI) -> None:
    part = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{png()[:80]}"}}
    with pytest.raises(openai.BadRequestError, match="cut short") as refusal:
        client.chat.completions.create(model="m", messages=[{"role": "user", "content": [part]}], stream=True)
    assert refusal.value.param == "messages[0].content[0]"


@pytest.mark.parametrize(
    ("name", "model", "markers"),
    [
        ("qwen3_vl", "qwen3_vl", "<image>"),
        ("qwen3_5_think", "qwen3_5", "<image>"),
        ("gemma4_v10", "gemma4-clipped", "<boi><image><eoi>"),
        ("gemma3", "gemma3", "\n\n<boi><image><eoi>\n\n"),
    ],
)
def test_a_family_s_template_puts_images_where_transformers_does(
    name: str, model: str, markers: str, tmp_path: Path
) -> None:
    """The templates are given the tiny models' names for the tokens of an image."""
    source, placeholder = (TEMPLATES / f"{name}.jinja").read_text(), "<boi>" if model == "gemma3" else "<image>"
    source = re.sub(r"<\|image(_pad)?\|>|<start_of_image>", placeholder, source)

    def conversation(image: dict[str, str]) -> list[dict[str, object]]:
        before, after = ({"type": "text", "text": text} for text in ["Is this ", " red?"])
        call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": {}}}
        result = [
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "1", "content": [before, image]},
        ]
        return [{"role": "user", "content": [image, before, image, after]}, *(result if model != "gemma3" else [])]

    variables = {"add_generation_prompt": True, "bos_token": "<start>", "eos_token": "<end>"}
    expected = render_jinja_template([conversation({"type": "image"})], chat_template=source, **variables)[0][0]
    sent = conversation({"type": "image_url", "image_url": f"data:image/png;base64,{png()}"})
    with serving("--chat-template", source, model=str(tiny(model, tmp_path / "model")), context=None) as client:
        root = client.with_options(base_url=client.base_url.join("/"))
        body = {"messages": sent, "mm_processor_kwargs": {"max_pixels": 64}}
        tokens = root.post("tokenize", body=body, cast_to=object)["tokens"]
        prompt = root.post("detokenize", body={"tokens": tokens}, cast_to=object)["prompt"]
    assert re.sub("(<image>)+", "<image>", prompt) == expected.replace(placeholder, markers)


def test_the_terminal_chat_takes_files_by_flag_and_by_command(tmp_path: Path) -> None:
    shutil.copy(tiny("idefics3", tmp_path / "model") / "0.png", tmp_path / "my picture.png")

    def chat(*flags: str, typed: str = "") -> subprocess.CompletedProcess[bytes]:
        command = [*shlex.split(os.environ["PLIMSOLL"]), "chat", "model", "--temperature", "0", "--max-tokens", "12"]
        command += flags
        return subprocess.run(command, input=typed.encode(), capture_output=True, cwd=tmp_path, timeout=60, check=False)

    flagged = chat("--image", "my picture.png", "-p", "Well?")
    assert flagged.returncode == 0 and flagged.stdout != chat("-p", "Well?").stdout
    # The second turn has one image too many, so the first is forgotten.
    twice = chat("--limit-mm-per-prompt", '{"image": 1}', typed="/image my\\ picture.png\nWell?\n" * 2)
    assert twice.stdout == flagged.stdout * 2
    refused = chat("--image", "model/config.json", "-p", "Well?")
    assert refused.returncode == 2 and b"send PNG, JPEG, WebP or GIF" in refused.stderr
