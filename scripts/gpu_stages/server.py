"""A running `plimsoll serve`, and a watch on its memory."""

import contextlib
import http.client
import json
import random
import re
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from .report import Json
from .stage import Broken, Stage, log


@dataclass
class Peaks:
    """The highest readings while a load ran."""

    device_bytes: int = 0
    running: int = 0


@dataclass
class Server:
    stage: Stage
    port: int
    start_seconds: float
    start_warnings: list[str]

    def request(self, path: str, body: Json | None = None) -> str:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request("GET" if body is None else "POST", path, None if body is None else json.dumps(body))
            reply = connection.getresponse()
            text = reply.read().decode()
        if reply.status != 200:
            raise Broken(f"{path} gave status {reply.status}: {text}")
        return text

    def memory(self) -> Json:
        ledger: Json = json.loads(self.request("/memory"))
        return ledger

    def complete(self, prompts: list[list[int]], **fields: object) -> list[Json]:
        """Sends a request for each prompt, all at once, and gives their choices."""

        def send(prompt: list[int]) -> Json:
            reply = json.loads(self.request("/v1/completions", {"prompt": prompt, "ignore_eos": True, **fields}))
            choice: Json = reply["choices"][0]
            return choice

        with ThreadPoolExecutor(len(prompts)) as pool:
            return list(pool.map(send, prompts))

    def bench(self, clients: int, lengths: tuple[int, int], *flags: str, rounds: int = 1) -> Json:
        load = f"--max-concurrency {clients} --num-prompts {rounds * clients} --num-warmups 0"
        sizes = f"--random-input-len {lengths[0]} --random-output-len {lengths[1]}"
        summary = self.stage.ask("bench", f"--url=http://127.0.0.1:{self.port}", *f"{load} {sizes}".split(), *flags)
        if summary["failed"]:
            raise Broken(f"{summary['failed']} requests failed: {summary['failures'][0]['why']}")
        return summary

    @contextlib.contextmanager
    def watched(self) -> Iterator[Peaks]:
        peaks, done = Peaks(), threading.Event()

        def read() -> None:
            peaks.device_bytes = max(peaks.device_bytes, self.memory()["measured"]["device_bytes"])
            running = re.findall(r"^vllm:num_requests_running\S* (\d+)", self.request("/metrics"), re.MULTILINE)
            peaks.running = max(peaks.running, *map(int, running))

        def watch() -> None:
            while not done.wait(0.1):
                read()

        with ThreadPoolExecutor(1) as pool:
            watching = pool.submit(watch)
            try:
                yield peaks
            finally:
                done.set()
        watching.result()
        read()


@contextlib.contextmanager
def serving(stage: Stage, folder: Path | list[Path], *flags: str, checks: bool = False) -> Iterator[Server]:
    """A single model is named `model`, and several by their folders."""
    named = map(str, folder) if isinstance(folder, list) else [str(folder), "--served-model-name=model"]
    fixed = f"--device {stage.device} --port 0 --disable-access-log"
    command = [stage.binary, "serve", *named, *fixed.split(), *flags, *([] if checks else ["--skip-gpu-checks"])]
    log(command, {})
    start, said = time.monotonic(), []
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    try:
        assert process.stdout is not None
        for line in process.stdout:
            sys.stderr.write(line)
            said.append(line)
            if found := re.search(r"serving at http://127\.0\.0\.1:(\d+)", line):
                break
        else:
            raise Broken(f"the server did not start: {''.join(said)[-800:]}")
        threading.Thread(target=sys.stderr.writelines, args=[process.stdout], daemon=True).start()
        yield Server(stage, int(found[1]), time.monotonic() - start, re.findall(r" WARN (.+)", "".join(said)))
        process.terminate()
        if status := process.wait():
            raise Broken(f"the server ended with status {status}; see log.txt")
    finally:
        process.kill()
        process.wait()


def line(ledger: Json, name: str) -> int:
    return sum(it["bytes"] for it in ledger["ranks"][0]["lines"] if it["name"] == name)


def random_prompts(lengths: list[int], vocab: int, seed: int = 0) -> list[list[int]]:
    rng = random.Random(seed)
    return [rng.choices(range(vocab), k=length) for length in lengths]
