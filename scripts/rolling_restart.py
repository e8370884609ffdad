#!/usr/bin/env python3
"""Restarts two replicas in turn behind nginx, under load, and counts the requests that are lost.

It runs $PLIMSOLL, or else target/release/plimsoll, behind a default upstream block and behind packaging/nginx.conf.
"""

import argparse
import contextlib
import http.client
import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bench_server import ROOT, START_SECONDS, is_ready

CLIENTS = 8
TOKENS = 24
# The recipe's own, which are replaced by free ones.
PORTS = (8080, 8001, 8002)
DEFAULT_SITE = """
upstream plimsoll { server 127.0.0.1:8001; server 127.0.0.1:8002; }
server { listen 127.0.0.1:8080; location / { proxy_pass http://plimsoll; } }
"""
# The default `fail_timeout` is 10 s, which nginx counts in whole seconds.
SHUNNED_SECONDS = 11


class Replica:
    def __init__(self, model: str, port: int, folder: Path) -> None:
        binary = shlex.split(os.environ.get("PLIMSOLL", "")) or [str(ROOT / "target/release/plimsoll")]
        self.command = [*binary, "serve", model, "--port", str(port), "--device", "cpu", "--threads", "1"]
        self.port, self.log = port, folder / f"{port}.log"
        self.process = self.spawn()

    def spawn(self) -> subprocess.Popen[bytes]:
        with self.log.open("a") as log:
            return subprocess.Popen(self.command, stderr=log)

    def restart(self) -> None:
        self.process.terminate()
        if self.process.wait() != 0:
            sys.exit(f"a replica did not stop cleanly:\n{self.log.read_text()[-2000:]}")
        self.process = self.spawn()
        wait_for(self.port, self.process, self.log)

    def drained_requests(self) -> int:
        """Those that ended after a SIGTERM."""
        drains = re.findall(r"shutting down(.*?)serving at", self.log.read_text(), re.DOTALL)
        return sum(drain.count('method="POST"') for drain in drains)

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()


def wait_for(port: int, process: subprocess.Popen[bytes], log: Path) -> None:
    deadline = time.monotonic() + START_SECONDS
    while not is_ready(port):
        if process.poll() is not None or time.monotonic() > deadline:
            sys.exit(f"nothing came to serve on port {port}:\n{log.read_text()[-2000:]}")
        time.sleep(0.05)


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@contextlib.contextmanager
def proxying(site: str, ports: list[int], folder: Path) -> Iterator[None]:
    nginx = shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin") or sys.exit("install nginx first")
    free = dict(zip(PORTS, ports, strict=True))
    site = re.sub(r"(?<=127\.0\.0\.1:)\d+", lambda port: str(free[int(port[0])]), site)
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    paths = "".join(f"{kind}_temp_path {kind};\n" for kind in kinds)
    config, log = folder / "nginx.conf", folder / "nginx.log"
    main = "daemon off; master_process off; pid nginx.pid; events {}"
    config.write_text(f"{main}\nhttp {{\naccess_log off;\n{paths}{site}}}\n")
    with subprocess.Popen([nginx, "-p", folder, "-c", config, "-e", log]) as process:
        try:
            wait_for(ports[0], process, log)
            yield
        finally:
            process.terminate()


def ask(port: int, number: int) -> str:
    """Every other request is streamed. Returns "whole" if all of its tokens came, and otherwise what did."""
    stream = number % 2 == 1
    fields = {"prompt": f"{number}", "max_tokens": TOKENS, "ignore_eos": True, "stream": stream}
    body = json.dumps(fields | ({"stream_options": {"include_usage": True}} if stream else {}))
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
        try:
            connection.request("POST", "/v1/completions", body, {"Content-Type": "application/json"})
            reply = connection.getresponse()
            text = reply.read().decode()
        except (OSError, http.client.HTTPException) as error:
            return type(error).__name__
    if reply.status != http.HTTPStatus.OK:
        return f"status {reply.status}"
    is_whole = re.search(rf'"completion_tokens":{TOKENS}\b', text) and (not stream or text.endswith("[DONE]\n\n"))
    return "whole" if is_whole else "cut short"


def restart_under_load(replica: Replica, port: int, requests: range) -> Counter[str]:
    """The signal comes after the first quarter of the requests. The last quarter waits until the replica is back."""
    quarter = len(requests) // 4
    with ThreadPoolExecutor(CLIENTS) as clients:
        asked = [clients.submit(ask, port, number) for number in requests[:-quarter]]
        asked[quarter].result()
        replica.restart()
        asked += [clients.submit(ask, port, number) for number in requests[-quarter:]]
    return Counter(request.result() for request in asked)


def roll(model: str, name: str, requests: int) -> bool:
    site = DEFAULT_SITE if name == "default" else (ROOT / "packaging/nginx.conf").read_text()
    with contextlib.ExitStack() as stack:
        folder, ports = Path(stack.enter_context(tempfile.TemporaryDirectory())), free_ports(len(PORTS))
        replicas = []
        for port in ports[1:]:
            replicas.append(replica := Replica(model, port, folder))
            stack.callback(replica.stop)
            wait_for(port, replica.process, replica.log)
        stack.enter_context(proxying(site, ports, folder))
        outcomes = restart_under_load(replicas[0], ports[0], range(requests // 2))
        time.sleep(SHUNNED_SECONDS if name == "default" else 0)
        outcomes += restart_under_load(replicas[1], ports[0], range(requests // 2, requests))
        drained = sum(replica.drained_requests() for replica in replicas)
        lost = requests - outcomes.pop("whole", 0)
        print(f"{name}: {lost} of {requests} lost; {drained} were served by a draining replica", *outcomes.items())
        if lost:
            print((folder / "nginx.log").read_text()[-2000:], file=sys.stderr)
    return lost == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a small model, with a context of at least 32 tokens")
    parser.add_argument("--requests", type=int, default=300, help="for each upstream block; at least 8")
    parser.add_argument("--upstream", choices=["default", "recipe"], help="only this one")
    options = parser.parse_args()
    if options.requests < CLIENTS:
        parser.error(f"--requests must be at least {CLIENTS}")
    names = [options.upstream] if options.upstream else ["default", "recipe"]
    held = [roll(options.model, name, options.requests) for name in names]
    sys.exit(0 if all(held) else 1)


if __name__ == "__main__":
    main()
