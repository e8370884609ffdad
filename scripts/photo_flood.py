#!/usr/bin/env python3
"""Many clients each send a photo at once. Each must be served or told to retry, inside the server's --memory-limit.

It needs Linux and Pillow. Starts $PLIMSOLL, or else target/release/plimsoll. Flags that this script does not know go to
the server.
"""

import argparse
import base64
import collections
import contextlib
import http.client
import io
import json
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from bench_server import serving
from PIL import Image

MIB = 1 << 20
ROUTE = "/v1/chat/completions"
HEAD = b'{"max_tokens": 4, "messages": [{"role": "user", "content": [{"image_url": "data:image/jpeg;base64,'
TAIL = b'"}, "What is this?"]}]}'


def photo(megapixels: float) -> bytes:
    """It has a phone's shape and about its file's size. The length is whole letters of base64."""
    height = round((megapixels * 1e6 * 3 / 4) ** 0.5)
    width, file = height * 4 // 3, io.BytesIO()
    small = (width // 5, height // 5)
    noise = Image.frombytes("RGB", small, random.Random(0).randbytes(3 * small[0] * small[1]))
    noise.resize((width, height)).save(file, "JPEG", quality=75)
    return file.getvalue() + bytes(-file.tell() % 3)


def call(port: int, route: str, pieces: list[bytes] | None = None) -> tuple[http.client.HTTPResponse, Any]:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        headers = {"Content-Length": str(sum(map(len, pieces)))} if pieces else {}
        connection.request("POST" if pieces else "GET", route, pieces, headers)
        response = connection.getresponse()
        return response, json.load(response)


def send(port: int, encoded: bytes, client: int) -> str:
    """Bytes after a JPEG's end make it another file, so that no cache helps."""
    try:
        response, reply = call(port, ROUTE, [HEAD, encoded, base64.b64encode(client.to_bytes(6)), TAIL])
    except OSError as error:
        return f"failed: {error}"
    if response.status == http.HTTPStatus.TOO_MANY_REQUESTS and response.getheader("Retry-After"):
        return "told to retry"
    return "served" if response.status == http.HTTPStatus.OK else f"failed: {reply['error']['message']}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--memory-limit", required=True)
    parser.add_argument("--clients", type=int, default=200)
    parser.add_argument("--megapixels", type=float, default=12)
    options, flags = parser.parse_known_args()
    jpeg = photo(options.megapixels)
    encoded = base64.b64encode(jpeg)
    flags += ["--memory-limit", options.memory_limit, "--log-level", "warning"]
    with serving(options.model, flags) as port, ThreadPoolExecutor(options.clients) as pool:
        start, text_seconds = time.monotonic(), 0.0
        clients = [pool.submit(send, port, encoded, client) for client in range(options.clients)]
        while not all(client.done() for client in clients):
            asked = time.monotonic()
            response, reply = call(port, "/tokenize", [b'{"messages": [{"role": "user", "content": "Hello"}]}'])
            if response.status != http.HTTPStatus.OK:
                sys.exit(f"a request of text failed: {reply}")
            text_seconds = max(text_seconds, time.monotonic() - asked)
            time.sleep(0.1)
        seconds, (_, ledger) = time.monotonic() - start, call(port, "/memory")
    outcomes = collections.Counter(client.result() for client in clients)
    peak, limit = ledger["measured"]["peak_bytes"], ledger["memory_limit"]
    print(f"{options.clients} photos of {len(jpeg) / MIB:.1f} MiB in {seconds:.0f} s: {dict(outcomes)}")
    print(f"peak {peak / MIB:.0f} MiB, planned {ledger['total'] / MIB:.0f} MiB, limit {limit / MIB:.0f} MiB")
    print(f"the slowest template for text meanwhile took {text_seconds:.2f} s")
    sys.exit(peak > limit or not outcomes["served"] or any(outcome.startswith("failed") for outcome in outcomes))


if __name__ == "__main__":
    main()
