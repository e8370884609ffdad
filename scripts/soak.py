#!/usr/bin/env python3
"""Load a server with good, bad, costly, cancelled and slow requests, and check that it keeps its promises.

    PLIMSOLL=target/release/plimsoll scripts/soak.py MODEL --seconds 1800 [SERVE FLAGS]

A burst of clients comes first, and then rounds of mixed traffic, in which the helper processes are killed at random.
Meanwhile a plain request must never wait long, and a structured one must always get the same answer. After each round
the server must hold no KV block and no request. The peak of all its processes must stay inside its plan, and its memory
at rest must not grow. It needs Linux.
"""

import argparse
import asyncio
import contextlib
import json
import os
import random
import re
import resource
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from pathlib import Path

import soak_inputs
from soak_inputs import Json

MIB = 1 << 20
CONTEXT = 512
ROUNDS = 12
# The heap's high-water mark still creeps up when a rare mix of requests first occurs.
GROWTH_BYTES = 2 * MIB
PATIENCE_SECONDS = 600
COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"

Connection = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class Broken(Exception):
    """A promise that the server did not keep."""


def require(holds: bool, promise: str) -> None:
    if not holds:
        raise Broken(promise)


@dataclass
class Reply:
    status: int
    headers: dict[str, str]
    body: bytes


def encode(path: str, body: Json | bytes | None = None) -> bytes:
    data = json.dumps(body).encode() if isinstance(body, dict) else body or b""
    method = "GET" if body is None else "POST"
    return f"{method} {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n".encode() + data


async def receive(reader: asyncio.StreamReader, pause_seconds: float = 0) -> Reply:
    status, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().lower().strip().split("\r\n")
    headers = dict(line.split(": ", 1) for line in lines)
    await asyncio.sleep(pause_seconds)
    pieces = [await reader.readexactly(int(headers.get("content-length", 0)))]
    while "transfer-encoding" in headers and pieces[-1:] != [b"\r\n"]:
        pieces.append(await reader.readexactly(int(await reader.readline(), 16) + 2))
    reply = Reply(int(status.split()[1]), headers, b"".join(piece[:-2] for piece in pieces[1:]) or pieces[0])
    require(reply.status != 429 or "retry-after" in headers, "a 429 has Retry-After")
    return reply


def check_served(reply: Reply, body: Json) -> None:
    require(reply.status in (200, 429), f"{body} is served or told to wait, but got {reply}")
    if reply.status == 200 and body.get("stream"):
        require(reply.body.endswith(b"data: [DONE]\n\n") and b'data: {"error' not in reply.body, f"{body} streams")
    elif reply.status == 200:
        tokens = json.loads(reply.body)["usage"]["completion_tokens"]
        require(tokens == body["max_tokens"] * body.get("n", 1), f"{body} gets all its tokens, but got {tokens}")


def valid(rng: random.Random) -> Json:
    shared = list(range(10, 10 + rng.choice([0, 16, 100])))
    ids = shared + rng.choices(range(10, 250), k=rng.choice([1, 20, 300]))
    text = " ".join(rng.choices(["ship", "line", "선", "a,b", "42"], k=rng.randint(1, 40)))
    extras: list[Json] = [
        {"stream": True},
        {"n": 3},
        {"logprobs": 20, "echo": True},
        {"top_k": 40, "top_p": 0.9, "repetition_penalty": 1.1},
        {"cache_salt": str(rng.randrange(3))},
        {"stop": ["never to be said"]},
    ]
    body = {"prompt": rng.choice([ids, text]), "max_tokens": rng.randint(1, 32), "ignore_eos": True}
    for extra in rng.sample(extras, rng.randint(0, 3)):
        body |= extra
    return body


def invalid(rng: random.Random) -> Json | bytes:
    good = json.dumps(valid(rng)).encode()
    bodies: list[Json | bytes] = [
        good[: rng.randrange(len(good))],
        rng.randbytes(200),
        b'{"prompt": ' + b"[" * 1000,
        {"prompt": "far too long, " * rng.choice([600, 6000, 60000])},
        {"prompt": "\x01" * 100_000},
        {"prompt": [1 << 30]},
        {"prompt": "a", rng.choice(["n", "logprobs", "max_tokens", "top_p"]): rng.choice([-2, 10**9, "x"])},
    ]
    return rng.choice(bodies)


class Processes:
    """The server and its helpers, as the kernel sees them."""

    def __init__(self, server: int) -> None:
        self.server, self.peak_bytes, self.summed_peak_bytes = server, 0, 0
        threading.Thread(target=self.watch, daemon=True).start()

    def helpers(self) -> list[int]:
        """Until a child has its own name, it is a view of its parent's memory."""
        found = []
        for path in Path(f"/proc/{self.server}/task").glob("*/children"):
            with contextlib.suppress(OSError):
                children = map(int, path.read_text().split())
                found += [it for it in children if Path(f"/proc/{it}/cmdline").read_text().startswith("plimsoll-")]
        return found

    def watch(self) -> None:
        """The plan counts the program's pages once. A watchdog that adds up resident sizes counts them three times."""
        while True:
            with contextlib.suppress(OSError):
                server, helpers = status(self.server, "VmHWM"), self.helpers()
                self.peak_bytes = max(self.peak_bytes, server + sum(status(it, "RssAnon") for it in helpers))
                summed = server + sum(status(it, "VmHWM") for it in helpers)
                self.summed_peak_bytes = max(self.summed_peak_bytes, summed)
            time.sleep(0.005)


def status(process: int, key: str) -> int:
    found = re.search(rf"{key}:\s+(\d+) kB", Path(f"/proc/{process}/status").read_text())
    return 1024 * int(found[1]) if found else 0


class Soak:
    def __init__(self, port: int, processes: Processes) -> None:
        self.port, self.processes, self.longest_wait_seconds = port, processes, 0.0
        self.counts: Counter[str] = Counter()

    @contextlib.asynccontextmanager
    async def connect(self) -> AsyncIterator[Connection]:
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        with contextlib.closing(writer):
            async with asyncio.timeout(PATIENCE_SECONDS):
                yield reader, writer

    async def ask(self, path: str, body: Json | bytes | None = None) -> Reply:
        async with self.connect() as (reader, writer):
            writer.write(encode(path, body))
            return await receive(reader)

    async def burst(self, clients: int) -> float:
        """All connect, then all send, and none hangs up before the last has its answer. Gives the slowest health check."""
        body = {"prompt": [11, 12, 13], "max_tokens": 16, "ignore_eos": True}
        async with contextlib.AsyncExitStack() as stack:
            connections = [await stack.enter_async_context(self.connect()) for _ in range(clients)]
            for _, writer in connections:
                writer.write(encode(COMPLETIONS, body))
            replies, slowest = asyncio.gather(*(receive(reader) for reader, _ in connections)), 0.0
            while not replies.done():
                start = time.monotonic()
                require((await self.ask("/health")).status == 200, "a full server is healthy")
                slowest = max(slowest, time.monotonic() - start)
                await asyncio.sleep(0.05)
            for reply in await replies:
                check_served(reply, body)
                require(reply.status == 200, "a burst of short requests waits, and is served")
        print(f"burst: {dict(Counter(reply.status for reply in await replies))}; slowest /health {slowest:.2f} s")
        return slowest

    async def client(self, rng: random.Random, until: float) -> None:
        acts = [self.polite, self.mistaken, self.cancelled, self.slow, self.structured, self.costly, self.templated]
        while time.monotonic() < until:
            (act,) = rng.choices(acts, [20, 8, 8, 4, 8, 1, 1])
            async with self.connect() as connection:
                await act(rng, *connection)
            self.counts[act.__name__] += 1

    async def polite(self, rng: random.Random, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        for body in [valid(rng) for _ in range(rng.randint(1, 3))]:
            writer.write(encode(COMPLETIONS, body))
            check_served(reply := await receive(reader), body)
            if reply.headers.get("connection") == "close":
                return

    async def mistaken(self, rng: random.Random, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        writer.write(encode(COMPLETIONS, invalid(rng)))
        reply = await receive(reader)
        require(reply.status in (400, 413, 429) and "error" in json.loads(reply.body), f"a mistake is a 4xx: {reply}")

    async def cancelled(self, rng: random.Random, _: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        request = encode(COMPLETIONS, valid(rng) | {"max_tokens": 100})
        writer.write(request[: rng.choice([len(request), len(request), rng.randrange(len(request))])])
        await asyncio.sleep(rng.uniform(0, 0.1))

    async def slow(self, rng: random.Random, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        body = valid(rng) | {"logprobs": 20, "echo": True}
        request, cut = encode(COMPLETIONS, body), rng.randrange(100)
        writer.write(request[:cut])
        await asyncio.sleep(rng.uniform(0, 0.5))
        writer.write(request[cut:])
        check_served(await receive(reader, rng.uniform(0, 1)), body)

    async def structured(self, rng: random.Random, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        constraint = soak_inputs.modest_constraint(rng)
        body = {"prompt": "a", "max_tokens": 32, "n": rng.choice([1, 1, 4]), "structured_outputs": constraint}
        writer.write(encode(COMPLETIONS, body))
        reply = await receive(reader)
        require(reply.status == 200, f"{body} is served, but got {reply}")

    async def costly(self, rng: random.Random, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        body = {"prompt": "a", "max_tokens": 24, "structured_outputs": soak_inputs.costly_constraint(rng)}
        writer.write(encode(COMPLETIONS, body))
        self.check_costly(await receive(reader))

    async def templated(self, rng: random.Random, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        messages, variables = [{"role": "user", "content": "Hello"}], soak_inputs.template_variables(rng)
        writer.write(encode(CHAT, {"messages": messages, "max_tokens": 4, "chat_template_kwargs": variables}))
        self.check_costly(await receive(reader))

    def check_costly(self, reply: Reply) -> None:
        require(reply.status in (200, 400, 429), f"a costly request is served or gets a 4xx, but got {reply}")
        self.counts["fenced"] += b"--fence-" in reply.body

    async def plain_requests(self, until: float) -> None:
        body = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}
        while (start := time.monotonic()) < until:
            reply = await self.ask(CHAT, body)
            require(reply.status == 200, f"a plain request is served, but got {reply}")
            self.longest_wait_seconds = max(self.longest_wait_seconds, time.monotonic() - start)
            await asyncio.sleep(0.1)

    async def seeded_answer(self) -> str:
        shape = {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 99}, "minItems": 99}
        body = {"prompt": "a", "max_tokens": 48, "seed": 1, "structured_outputs": {"json": shape}}
        reply = await self.ask(COMPLETIONS, body)
        require(reply.status == 200, f"a structured request is served, but got {reply}")
        return str(json.loads(reply.body)["choices"][0]["text"])

    async def same_answers(self, expected: str, until: float) -> None:
        while time.monotonic() < until:
            require(await self.seeded_answer() == expected, "a structured answer does not depend on its company")

    async def kill_helpers(self, rng: random.Random, until: float) -> None:
        while (left := until - time.monotonic()) > 0:
            await asyncio.sleep(min(left, rng.uniform(0, 4)))
            with contextlib.suppress(IndexError, ProcessLookupError):
                os.kill(rng.choice(self.processes.helpers()), signal.SIGKILL)
                self.counts["kills"] += 1

    async def at_rest(self) -> Json:
        """The ledger, once the server has let go of everything."""
        for _ in range(600):
            metrics = (await self.ask("/metrics")).body.decode()
            gauges = re.findall(
                r"^(?:vllm:num_requests_(?:running|waiting)|plimsoll:open_requests)\{.*\} (\S+)$", metrics, re.MULTILINE
            )
            ledger: Json = json.loads((await self.ask("/memory")).body)
            if [float(gauge) for gauge in gauges] == [0, 0, 0] and ledger["measured"]["kv_blocks_used"] == 0:
                return ledger
            await asyncio.sleep(0.1)
        raise Broken(f"an idle server holds no request and no block, but it has {gauges} and {ledger['measured']}")

    async def run(self, options: argparse.Namespace) -> None:
        slowest_seconds, resting = await self.burst(options.clients), []
        expected, killer = await self.seeded_answer(), random.Random(options.seed)
        for number in range(ROUNDS):
            until = time.monotonic() + options.seconds / ROUNDS
            seeds = (f"{options.seed} {number} {index}" for index in range(options.workers))
            clients = (self.client(random.Random(seed), until) for seed in seeds)
            checks = self.plain_requests(until), self.same_answers(expected, until), self.kill_helpers(killer, until)
            await asyncio.gather(*clients, *checks)
            ledger = await self.at_rest()
            peak, planned = (
                self.processes.peak_bytes,
                sum(it["total"] for it in [ledger["host"], *ledger["ranks"]]),
            )
            resting.append(status(self.processes.server, "RssAnon"))
            figures = f"at rest {resting[-1] / MIB:.1f} MiB, peak {peak / MIB:.1f} of {planned / MIB:.1f} planned"
            wait = f"longest plain wait {self.longest_wait_seconds:.2f} s"
            print(f"round {number + 1}: {figures}, {wait}; {dict(self.counts)}", flush=True)
            require(peak <= planned <= options.limit_mib * MIB, "the peak is inside the plan, and that in the limit")
            require(self.processes.summed_peak_bytes <= options.limit_mib * MIB, "the sum of the peaks is in the limit")
        growth = min(resting[-ROUNDS // 4 :]) - max(resting[: ROUNDS // 2])
        require(growth <= GROWTH_BYTES, f"memory is flat, but it grew by {growth} bytes")
        require(self.longest_wait_seconds <= options.wait_seconds, "a plain request never waits long")
        require(self.counts["fenced"] > 0 and self.counts["kills"] > 0, "the soak is long enough to reach the fence")
        require(slowest_seconds <= options.health_seconds, "/health answers in time under a burst")


@contextlib.contextmanager
def serving(arguments: list[str]) -> Iterator[Soak]:
    """Afterwards the server must stop cleanly when it is asked to."""
    program = shlex.split(os.environ.get("PLIMSOLL", "target/release/plimsoll"))
    with tempfile.NamedTemporaryFile() as log:
        server = subprocess.Popen([*program, "serve", *arguments], stderr=log)
        try:
            while not (found := re.search(r"serving at http://127\.0\.0\.1:(\d+)", Path(log.name).read_text())):
                require(server.poll() is None, "the server starts")
                time.sleep(0.1)
            yield Soak(int(found[1]), Processes(server.pid))
            server.terminate()
            require(server.wait(60) == 0, "SIGTERM ends the server cleanly")
        except Exception:
            print(Path(log.name).read_text()[-2000:], file=sys.stderr)
            raise
        finally:
            server.kill()
            server.wait()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("model", help=f"one with a context of at least {CONTEXT} tokens")
    parser.add_argument("--seconds", type=float, default=60, help="of mixed traffic")
    parser.add_argument("--seed", type=int, default=0, help="fixes each client's requests, though not their timing")
    parser.add_argument("--clients", type=int, default=1000, help="in the burst")
    parser.add_argument("--workers", type=int, default=16, help="clients in the mixed traffic")
    parser.add_argument("--limit-mib", type=int, default=640, help="the server's --memory-limit")
    parser.add_argument("--health-seconds", type=float, default=1, help="the longest that /health may take")
    parser.add_argument("--wait-seconds", type=float, default=10, help="the longest that a plain request may take")
    options, more = parser.parse_known_args()
    files, files_max = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(files, options.clients + options.workers + 64), files_max))
    flags = (
        f"--port 0 --memory-limit {options.limit_mib}MiB --preallocate --max-model-len {CONTEXT} --disable-access-log"
    )
    try:
        template = soak_inputs.template(random.Random(options.seed))
        with serving([options.model, *flags.split(), "--chat-template", template, *more]) as soak:
            asyncio.run(soak.run(options))
    except (Broken, OSError, EOFError) as error:
        sys.exit(f"FAILED with seed {options.seed}: {error!r}")
    print("passed")


if __name__ == "__main__":
    main()
