#!/usr/bin/env python3
"""The time to the first token about one picture, over HTTP, beside transformers in F32 and in BF16.

It needs torch, transformers and Pillow. The peer runs inside this process, so it pays nothing for HTTP. Each engine
starts from a JPEG's bytes, and each round has a new picture, so that no cache helps.
Starts $PLIMSOLL, or else target/release/plimsoll. Flags that this script does not know go to the server.
"""

import argparse
import base64
import contextlib
import http.client
import io
import json
import os
import random
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from bench_server import serving
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "What do you see in this picture?"
# An idle thread pool spins for a while, and would slow the next engine.
SETTLE_SECONDS = 0.3
# Without instructions for it, BF16 is many times slower than F32. A peer that is this far behind gets no more rounds.
HOPELESS = 2.0

# It answers with one token, and gives the length of its prompt.
Engine = Callable[[bytes], int]


def plimsoll(port: int) -> Engine:
    def ask(jpeg: bytes) -> int:
        url = "data:image/jpeg;base64," + base64.b64encode(jpeg).decode()
        content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": QUESTION}]
        body = json.dumps({"messages": [{"role": "user", "content": content}], "max_tokens": 1, "temperature": 0})
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            connection.request("POST", "/v1/chat/completions", body.encode(), {"Content-Type": "application/json"})
            reply = json.load(connection.getresponse())
        if "error" in reply:
            sys.exit(f"the request failed: {reply['error']['message']}")
        return int(reply["usage"]["prompt_tokens"])

    return ask


def transformers(processor: Any, dtype: torch.dtype) -> Engine:
    model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=dtype)

    def ask(jpeg: bytes) -> int:
        content = [{"type": "image"}, {"type": "text", "text": QUESTION}]
        prompt = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
        inputs = processor(text=prompt, images=[Image.open(io.BytesIO(jpeg))], return_tensors="pt").to(dtype)
        with torch.inference_mode():
            model.generate(**inputs, max_new_tokens=1, do_sample=False)
        return int(inputs["input_ids"].shape[1])

    return ask


def picture(seed: int, width: int, height: int) -> bytes:
    """Coloured discs."""
    rng, image, file = random.Random(seed), Image.new("RGB", (width, height), "white"), io.BytesIO()
    for _ in range(40):
        centre, colour = (rng.randrange(width), rng.randrange(height)), tuple(rng.randbytes(3))
        ImageDraw.Draw(image).circle(centre, rng.uniform(0.02, 0.2) * width, colour)
    image.save(file, "JPEG", quality=90)
    return file.getvalue()


def compare(engines: dict[str, Engine], size: list[int], rounds: int) -> None:
    best, lengths = dict.fromkeys(engines, float("inf")), set()
    ours, *peers = engines
    for seed in range(rounds):
        jpeg, times = picture(seed, *size), {}
        for name in [ours, *peers]:
            time.sleep(SETTLE_SECONDS)
            start = time.perf_counter()
            lengths.add(engines[name](jpeg))
            times[name] = time.perf_counter() - start
            best[name] = min(best[name], times[name])
        print(f"round {seed + 1}: " + ", ".join(f"{name} {it:.2f} s" for name, it in times.items()), flush=True)
        if len(lengths) > 1:
            sys.exit(f"the prompts differ in length, so the engines do different work: {sorted(lengths)}")
        fastest = min(best[name] for name in peers)
        peers = [name for name in peers if best[name] < HOPELESS * fastest]
    seconds = ", ".join(f"{name} {it:.2f} s" for name, it in best.items())
    print(f"{lengths.pop()} prompt tokens: {fastest / best[ours]:.2f}x the fastest peer; first token: {seconds}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--size", type=int, nargs=2, default=[1600, 1200], metavar=("WIDTH", "HEIGHT"))
    parser.add_argument("--rounds", type=int, default=3, help="the best counts")
    args, flags = parser.parse_known_args()
    if min(args.rounds, *args.size) < 1:
        parser.error("--rounds and --size must be at least 1")
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    processor = AutoProcessor.from_pretrained(MODEL)
    peers = {
        f"transformers in {name}": transformers(processor, dtype)
        for name, dtype in [("F32", torch.float32), ("BF16", torch.bfloat16)]
    }
    with serving(MODEL, ["--device", "cpu", "--disable-access-log", *flags]) as port:
        compare({"Plimsoll": plimsoll(port), **peers}, args.size, args.rounds)


if __name__ == "__main__":
    main()
