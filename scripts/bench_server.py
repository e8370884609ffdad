"""What the benchmarks share: starting $PLIMSOLL, or else target/release/plimsoll, and timing its streams."""

import contextlib
import http.client
import json
import os
import shlex
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
START_SECONDS = 600  # The first start downloads the model.


def is_ready(port: int) -> bool:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=2)) as connection:
        try:
            connection.request("GET", "/health")
            return connection.getresponse().status == http.HTTPStatus.OK
        except OSError:
            return False


@contextlib.contextmanager
def serving(model: str, flags: list[str]) -> Iterator[int]:
    """The port of a new server."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port: int = probe.getsockname()[1]
    binary = shlex.split(os.environ.get("PLIMSOLL", "")) or [str(ROOT / "target/release/plimsoll")]
    command = [*binary, "serve", model, "--port", str(port), "--disable-log-stats", *flags]
    try:
        server = subprocess.Popen(command, stdout=sys.stderr)
    except OSError as error:
        sys.exit(f"cannot run {binary[0]}: {error.strerror}; run `cargo build --release`, or set $PLIMSOLL")
    with server:
        try:
            deadline = time.monotonic() + START_SECONDS
            while not is_ready(port):
                if server.poll() is not None or time.monotonic() > deadline:
                    sys.exit("the server did not start")
                time.sleep(0.1)
            yield port
        finally:
            server.terminate()


def token_seconds(port: int, fields: dict[str, object]) -> float:
    """The mean time between the tokens of one stream, which leaves out compiling and the prompt."""
    options = {"include_usage": True, "continuous_usage_stats": True}
    body = json.dumps({"stream": True, "stream_options": options, **fields})
    arrivals: list[tuple[float, int]] = []
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", "/v1/completions", body, {"Content-Type": "application/json"})
        for line in connection.getresponse():
            if line.startswith((b"{", b"data: {")):
                event = json.loads(line.removeprefix(b"data: "))
                if "error" in event:
                    sys.exit(f"the request failed: {event['error']['message']}")
                if event["choices"]:
                    arrivals.append((time.perf_counter(), event["usage"]["completion_tokens"]))
    (start, first), (end, last) = arrivals[0], arrivals[-1]
    return (end - start) / (last - first)


def round_seconds(port: int, requests: list[dict[str, object]]) -> float:
    """The mean over streams that run at once."""
    with ThreadPoolExecutor(len(requests)) as pool:
        return statistics.mean(pool.map(lambda fields: token_seconds(port, fields), requests))
