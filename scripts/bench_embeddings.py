#!/usr/bin/env python3
"""Texts embedded in a second, over HTTP, beside sentence-transformers on PyTorch and the same model on ONNX Runtime.

It needs sentence-transformers and onnxruntime. The peers run inside this process, so they pay nothing for HTTP.
Starts $PLIMSOLL, or else target/release/plimsoll. Flags that this script does not know go to the server.
"""

import argparse
import base64
import contextlib
import http.client
import json
import os
import random
import re
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import onnxruntime
import torch
from bench_server import ROOT, serving
from huggingface_hub import hf_hub_download
from sentence_transformers import SentenceTransformer

MODEL, EXPORT = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
# For each workload: calls, the texts in a call, and the fewest and most words in a text.
WORKLOADS = {"short": (1, 512, 5, 25), "long": (1, 64, 80, 170), "query": (200, 1, 4, 10)}
# That of sentence-transformers, which also sorts texts by length, so that a batch has little padding.
BATCH = 32
# An idle thread pool spins for a while, and would slow the next engine.
SETTLE_SECONDS = 0.3

# It gives a row of length 1 for each text.
Embedder = Callable[[list[str]], Any]


def plimsoll(port: int) -> Embedder:
    def embed(texts: list[str]) -> Any:
        body = json.dumps({"input": texts, "encoding_format": "base64", "truncate_prompt_tokens": -1})
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            connection.request("POST", "/v1/embeddings", body.encode(), {"Content-Type": "application/json"})
            reply = json.load(connection.getresponse())
        if "error" in reply:
            sys.exit(f"the request failed: {reply['error']['message']}")
        return np.stack([np.frombuffer(base64.b64decode(it["embedding"]), "<f4") for it in reply["data"]])

    return embed


def onnx(model: Any, file: str) -> Embedder:
    """The steps of sentence-transformers' ONNX back end, with less Python around them."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(hf_hub_download(EXPORT, file), options)

    def embed(texts: list[str]) -> Any:
        order, rows = np.argsort([len(text) for text in texts]), []
        for first in range(0, len(texts), BATCH):
            batch = [texts[index] for index in order[first : first + BATCH]]
            inputs = model.tokenizer(batch, padding=True, truncation=True, return_tensors="np")
            hidden = session.run(None, {it.name: inputs[it.name] for it in session.get_inputs()})[0]
            sums = (inputs["attention_mask"][:, None].astype(np.float32) @ hidden)[:, 0]
            rows.append(sums / np.linalg.norm(sums, axis=1, keepdims=True))
        return np.concatenate(rows)[np.argsort(order)]

    return embed


def calls_of(workload: str) -> list[list[str]]:
    """Stretches of the licence, which is prose that does not change."""
    words = re.findall(r"\b[A-Za-z]+\b[,.]?", (ROOT / "LICENSE").read_text())
    (calls, texts, fewest, most), rng = WORKLOADS[workload], random.Random(workload)

    def text() -> str:
        first = rng.randrange(len(words) - most)
        return " ".join(words[first : first + rng.randint(fewest, most)])

    return [[text() for _ in range(texts)] for _ in range(calls)]


def compare(workload: str, engines: dict[str, Embedder], exact: Embedder, rounds: int) -> None:
    calls, seconds, least = calls_of(workload), dict.fromkeys(engines, float("inf")), {}
    expected = np.concatenate([exact(texts) for texts in calls])
    for _ in range(rounds):
        for name, embed in engines.items():
            time.sleep(SETTLE_SECONDS)
            start = time.perf_counter()
            rows = [embed(texts) for texts in calls]
            seconds[name] = min(seconds[name], time.perf_counter() - start)
            least[name] = (np.concatenate(rows) * expected).sum(axis=1).min()
    rates = ", ".join(f"{name} {len(expected) / seconds[name]:.0f} (cosine {least[name]:.5f})" for name in engines)
    ours, *peers = seconds.values()
    print(f"{workload}: {min(peers) / ours:.2f}x the fastest peer; texts/s: {rates}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--int8", action="store_true", help="8-bit weights and activations, beside ONNX Runtime's")
    parser.add_argument("--rounds", type=int, default=5, help="the best counts")
    args, flags = parser.parse_known_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    model = SentenceTransformer(MODEL, device="cpu")
    peers = {"ONNX Runtime": onnx(model, "onnx/model_quantized.onnx" if args.int8 else "onnx/model.onnx")}
    if args.int8:
        flags += ["--quantization", "int8"]
    else:
        peers["PyTorch"] = model.encode
    with serving(MODEL, ["--device", "cpu", "--disable-access-log", *flags]) as port:
        for workload in WORKLOADS:
            compare(workload, {"Plimsoll": plimsoll(port), **peers}, model.encode, args.rounds)


if __name__ == "__main__":
    main()
