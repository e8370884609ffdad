"""Servers and a browser. $PLIMSOLL is the command that runs the binary, and Chromium is the one on PATH."""

import contextlib
import os
import shlex
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from playwright.sync_api import Browser, Locator, Page, expect, sync_playwright

START_SECONDS = 600  # The first start downloads the model.
WAIT_MS = 60_000
HOST_NAME = "gpu-box"  # The browser alone knows it, as 127.0.0.1.


@dataclass
class Server:
    port: int
    log: Path
    process: subprocess.Popen[bytes]

    def url(self, host: str = "127.0.0.1") -> str:
        return f"http://{host}:{self.port}/"


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


@contextlib.contextmanager
def serving(model: str | Path, *flags: str, port: int | None = None) -> Iterator[Server]:
    port = port or free_port()
    command = [*shlex.split(os.environ["PLIMSOLL"]), "serve", str(model), "--port", str(port), *flags]
    with tempfile.NamedTemporaryFile() as file, subprocess.Popen(command, stderr=file) as process:
        try:
            log, deadline = Path(file.name), time.monotonic() + START_SECONDS
            while "serving at" not in log.read_text():
                assert process.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.05)
            yield Server(port, log, process)
        finally:
            process.kill()


@contextlib.contextmanager
def chromium() -> Iterator[Browser]:
    path = shutil.which("chromium")
    assert path, "put chromium on PATH"
    flags = [f"--host-resolver-rules=MAP {HOST_NAME} 127.0.0.1", "--no-proxy-server", "--disable-gpu", "--disable-quic"]
    expect.set_options(timeout=WAIT_MS)
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=path, args=flags) as browser:
        yield browser


def button(within: Page | Locator, name: str) -> Locator:
    return within.get_by_role("button", name=name, exact=True)


def send(page: Page, question: str) -> Locator:
    """Types a question, and returns its turn at once."""
    expect(button(page, "Send")).to_be_enabled()
    turn = page.locator(".turn").nth(page.locator(".turn").count())
    page.get_by_label("Message").fill(question)
    page.keyboard.press("Enter")
    return turn


def ask(page: Page, question: str) -> Locator:
    """Returns the turn once it has ended."""
    turn = send(page, question)
    expect(turn).to_have_attribute("aria-busy", "false")
    return turn


def configure(page: Page, fields: dict[str, str]) -> None:
    button(page, "Settings").click()
    for label, value in fields.items():
        page.get_by_label(label).fill(value)
    button(page, "Done").click()
