#!/usr/bin/env python3
"""Tokens a second beside llama.cpp: beside_llama_cpp.py LLAMA_SERVER GGUF MODEL [FLAGS OF SERVE]

The two servers take turns under `plimsoll bench`, and the best round counts. $PLIMSOLL names the binary.
"""

import argparse
import contextlib
import json
import os
import socket
import subprocess
import time
from collections.abc import Iterator

# Clients, and the tokens in and out of each.
WORKLOADS = {"decode": (1, 8, 128), "prefill": (1, 1024, 1), "batch": (16, 128, 64), "long": (4, 2048, 128)}
PLIMSOLL = os.environ.get("PLIMSOLL", "target/release/plimsoll")


def bench(port: int, clients: int, prompt: int, output: int) -> float | None:
    """The seconds for one request from each client, or None if any failed."""
    flags = f"--url http://127.0.0.1:{port} --max-concurrency {clients} --num-prompts {clients} --num-warmups 0"
    lengths = f"--random-input-len {prompt} --random-output-len {output} --json"
    done = subprocess.run([PLIMSOLL, "bench", *flags.split(), *lengths.split()], capture_output=True, check=False)
    return float(json.loads(done.stdout)["duration_seconds"]) if done.returncode == 0 else None


@contextlib.contextmanager
def serving(name: str, command: list[str]) -> Iterator[int]:
    """Gives the port, and prints the time from launch to the first token."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    start = time.monotonic()
    quiet = subprocess.DEVNULL
    with subprocess.Popen([*command, "--port", str(port)], stdout=quiet, stderr=quiet) as server:
        try:
            while bench(port, 1, 8, 1) is None:
                if server.poll() is not None:
                    raise SystemExit(f"{name} did not start; run it by itself to see why: {command}")
                time.sleep(0.01)
            print(f"{name}: first token {time.monotonic() - start:.2f} s after launch")
            yield port
        finally:
            server.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    for name in ("llama_server", "gguf", "model"):
        parser.add_argument(name)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    options, more = parser.parse_known_args()
    peer_flags = f"--offline -t {len(os.sched_getaffinity(0))} -np 16 -c 36864 -fa on --cache-ram 0"
    theirs = [options.llama_server, "-m", options.gguf, *peer_flags.split()]
    ours = [PLIMSOLL, "serve", options.model, "--device", "cpu", "--max-model-len", "4096", "--max-num-seqs", "16"]
    ours += ["--speculative-config", "off"]
    with serving("Plimsoll", ours + more) as our_port, serving("llama.cpp", theirs) as their_port:
        for name in options.workloads:
            clients, prompt, output = WORKLOADS[name]
            best = {our_port: float("inf"), their_port: float("inf")}
            for port in [our_port, their_port] * options.rounds:
                seconds = bench(port, clients, prompt, output)
                if seconds is None:
                    raise SystemExit(f"a request of the workload {name} failed")
                best[port] = min(best[port], seconds)
            our, their = (clients * (prompt if output == 1 else output) / seconds for seconds in best.values())
            print(f"{name}: {our:.1f} tokens/s, llama.cpp {their:.1f}, {our / their:.2f}x", flush=True)


if __name__ == "__main__":
    main()
