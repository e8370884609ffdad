#!/usr/bin/env python3
"""What adapters cost: the throughput of clients that are spread over several, over that of the model alone.

Starts $PLIMSOLL, or else target/release/plimsoll, twice. Flags that this script does not know go to both servers. The
adapters are random, and change all seven projections of a model that is laid out as Llama is.
"""

import argparse
import json
import random
import statistics
import struct
import tempfile
import time
from pathlib import Path

from bench_server import round_seconds, serving

PROMPT_TOKENS = 32


def write_adapter(folder: Path, sizes: argparse.Namespace, seed: int) -> None:
    hidden, keys, width = sizes.hidden_size, sizes.key_size, sizes.intermediate_size
    modules = {
        "self_attn.q_proj": (hidden, hidden),
        "self_attn.k_proj": (hidden, keys),
        "self_attn.v_proj": (hidden, keys),
        "self_attn.o_proj": (hidden, hidden),
        "mlp.gate_proj": (hidden, width),
        "mlp.up_proj": (hidden, width),
        "mlp.down_proj": (width, hidden),
    }
    header, count = {}, 0
    for layer in range(sizes.layers):
        for module, (inputs, outputs) in modules.items():
            for role, shape in ("A", [sizes.rank, inputs]), ("B", [outputs, sizes.rank]):
                start, count = count, count + shape[0] * shape[1]
                entry = {"dtype": "BF16", "shape": shape, "data_offsets": [2 * start, 2 * count]}
                header[f"base_model.model.model.layers.{layer}.{module}.lora_{role}.weight"] = entry
    # Each value's upper byte keeps only its sign, which leaves a size between 0.002 and 0.008.
    values = bytearray(random.Random(seed).randbytes(2 * count))
    values[1::2] = values[1::2].translate(bytes(byte & 0x80 | 0x3B for byte in range(256)))
    text = json.dumps(header).encode()
    folder.mkdir()
    (folder / "adapter_model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + values)
    config = {"peft_type": "LORA", "r": sizes.rank, "lora_alpha": sizes.rank, "target_modules": list(modules)}
    (folder / "adapter_config.json").write_text(json.dumps(config))


def seconds(port: int, models: list[str], clients: int, tokens: int, round_: int) -> float:
    """Until the last answer ends. Prompts are new in each round, so none is in the prefix cache."""
    rng = random.Random(round_)
    requests: list[dict[str, object]] = [
        {
            "model": models[client % len(models)],
            "prompt": [rng.randrange(100, 10_000) for _ in range(PROMPT_TOKENS)],
            "max_tokens": tokens,
            "ignore_eos": True,
            "seed": client,
        }
        for client in range(clients)
    ]
    start = time.perf_counter()
    round_seconds(port, requests)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--layers", type=int, default=30, help="of the model, as are the next three")
    parser.add_argument("--hidden-size", type=int, default=576)
    parser.add_argument("--key-size", type=int, default=192, help="the KV heads times the size of one")
    parser.add_argument("--intermediate-size", type=int, default=1536)
    parser.add_argument("--adapters", type=int, default=4)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=96, help="in each answer")
    parser.add_argument("--rounds", type=int, default=8)
    args, flags = parser.parse_known_args()
    if min(args.adapters, args.rank, args.clients, args.rounds, args.tokens - 1) < 1:
        parser.error("every count must be at least 1, and --tokens at least 2")
    flags = ["--max-model-len", "1024", "--disable-access-log", *flags]
    names = [f"adapter-{index}" for index in range(args.adapters)]
    with tempfile.TemporaryDirectory() as scratch:
        lora = ["--enable-lora", "--max-loras", str(args.adapters), "--max-lora-rank", str(args.rank), "--lora-modules"]
        for seed, name in enumerate(names):
            write_adapter(Path(scratch) / name, args, seed)
            lora.append(f"{name}={Path(scratch) / name}")
        with serving(args.model, flags) as plain, serving(args.model, [*flags, *lora]) as adapted:
            models, ratios = {plain: [args.model], adapted: names}, []
            # The first round fills the slots, and does not count.
            for round_ in range(args.rounds + 1):
                # Each goes first in turn, so that drift in the machine cancels.
                ports = [plain, adapted][:: -1 if round_ % 2 else 1]
                taken = {port: seconds(port, models[port], args.clients, args.tokens, round_) for port in ports}
                if round_ > 0:
                    ratios.append(taken[plain] / taken[adapted])
                    speeds = [args.clients * args.tokens / taken[port] for port in (plain, adapted)]
                    print(f"{speeds[0]:.0f} tokens/s alone, {speeds[1]:.0f} with adapters", flush=True)
    print(f"adapters keep {statistics.median(ratios):.0%} ({min(ratios):.0%} to {max(ratios):.0%})")


if __name__ == "__main__":
    main()
