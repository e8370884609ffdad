"""What a stage works with: the binary, a scratch folder and its place in the report."""

import contextlib
import json
import os
import shlex
import subprocess
import sys
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from .report import Json, Report, Verdict

T = TypeVar("T")


class Skip(Exception):
    """This machine lacks what a part needs."""


class Broken(Exception):
    """A part could not get as far as a verdict."""


@dataclass
class Stage:
    name: str
    binary: str
    device: str
    variants: list[str] | None
    # Shared by the stages of one run.
    work: Path
    report: Report

    @property
    def simulated(self) -> bool:
        return self.device == "cuda-sim"

    def size(self, real: T, tiny: T) -> T:
        return tiny if self.simulated else real

    def folder(self, name: str) -> Path:
        path = self.work / self.name / name
        path.mkdir(parents=True, exist_ok=True)
        return path

    def add(self, name: str, verdict: Verdict, text: str, data: object = None) -> None:
        self.report.add(self.name, name, verdict, text, data)

    def judge(self, name: str, holds: bool, text: str, data: object = None) -> None:
        self.add(name, Verdict.PASSED if holds else Verdict.FAILED, text, data)

    @contextlib.contextmanager
    def part(self, name: str) -> Iterator[None]:
        """Whatever goes wrong inside becomes a result, and the stage goes on."""
        try:
            yield
        except Skip as reason:
            self.add(name, Verdict.SKIPPED, str(reason))
        except Exception as error:  # noqa: BLE001
            traceback.print_exc()
            self.add(name, Verdict.FAILED, (str(error) if isinstance(error, Broken) else repr(error))[:1000])

    def ask(self, *arguments: object, under: Sequence[str] = (), environment: dict[str, str] | None = None) -> Json:
        """The document that a command of the binary prints, whatever its exit status."""
        command = [*under, self.binary, *map(str, arguments), "--json"]
        # NVIDIA's libraries would log to standard output, which is for the document.
        logs = {"CUBLASLT_LOG_LEVEL": "1", "CUBLASLT_LOG_FILE": str(self.work / "cublaslt.log")}
        environment = environment or {}
        log(command, environment)
        ran = subprocess.run(
            command, stdout=subprocess.PIPE, text=True, env=os.environ | logs | environment, check=False
        )
        with contextlib.suppress(FileNotFoundError):
            print((library_log := self.work / "cublaslt.log").read_text()[:20_000], file=sys.stderr)
            library_log.unlink()
        start = ("\n" + ran.stdout).find("\n{\n")
        if start < 0:
            raise Broken(f"{arguments[0]} printed no document, and ended with status {ran.returncode}; see log.txt")
        print(ran.stdout[:start], end="", file=sys.stderr)
        document: Json = json.JSONDecoder().raw_decode(ran.stdout, start)[0]
        return document


def log(command: Sequence[str], environment: dict[str, str]) -> None:
    print("$", *(f"{name}={shlex.quote(it)}" for name, it in environment.items()), shlex.join(command), file=sys.stderr)
