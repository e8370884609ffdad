"""The report, as JSON and as Markdown. Each change is written at once, so a run that is cut short loses nothing."""

import contextlib
import json
import threading
from collections import Counter
from collections.abc import Iterator
from enum import Enum
from pathlib import Path
from typing import Any

Json = dict[str, Any]


class Verdict(Enum):
    PASSED = "passed"
    FAILED = "FAILED"
    # Right, but slower than its target.
    MISSED = "MISSED"
    SKIPPED = "skipped"
    # A figure that has no target.
    MEASURED = "measured"


class Report:
    """A stage's process and its supervisor take turns, so the file is read again before each change."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.log, self.lock = folder, folder / "log.txt", threading.Lock()

    def read(self) -> Json:
        path = self.folder / "report.json"
        document: Json = json.loads(path.read_text()) if path.exists() else {"passed": False, "about": {}, "stages": {}}
        return document

    @contextlib.contextmanager
    def changing(self) -> Iterator[Json]:
        with self.lock:
            yield (document := self.read())
            counts = count(document)
            ended = all("seconds" in stage for stage in document["stages"].values())
            document["passed"] = ended and not counts[Verdict.FAILED] and not counts[Verdict.MISSED]
            for name, text in ("report.json", json.dumps(document, indent=1)), ("report.md", markdown(document)):
                draft = self.folder / f"{name}.new"
                draft.write_text(text + "\n", encoding="utf-8")
                draft.replace(self.folder / name)

    def begin(self, stage: str) -> None:
        with self.changing() as document:
            document["stages"][stage] = {"results": []}

    def end(self, stage: str, seconds: float) -> None:
        with self.changing() as document:
            document["stages"][stage]["seconds"] = round(seconds, 1)

    def add(self, stage: str, name: str, verdict: Verdict, text: str, data: object = None) -> None:
        with self.changing() as document:
            result = {"name": name, "verdict": verdict.value, "text": text, "data": data}
            document["stages"][stage]["results"].append(result)
        print(f"  {verdict.value:<9}{name}: {text}", flush=True)

    def describe(self, facts: dict[str, str]) -> None:
        with self.changing() as document:
            document["about"] |= facts

    def summary(self) -> str:
        return summary(self.read())


def count(document: Json) -> Counter[Verdict]:
    return Counter(Verdict(result["verdict"]) for stage in document["stages"].values() for result in stage["results"])


def summary(document: Json) -> str:
    counts = count(document)
    figures = ", ".join(f"{counts[verdict]} {verdict.value.lower()}" for verdict in Verdict)
    return f"{'Nothing failed' if document['passed'] else 'NOT PASSED'}: {figures}."


def markdown(document: Json) -> str:
    lines = ["# Plimsoll on a GPU", "", summary(document), ""]
    lines += [f"- {name}: {fact}" for name, fact in document["about"].items()]
    for name, stage in document["stages"].items():
        took = f"{stage['seconds']:.0f} s" if "seconds" in stage else "unfinished"
        lines += ["", f"## {name} ({took})", "", "| Verdict | What | Result |", "|---|---|---|"]
        for result in stage["results"]:
            cells = (" ".join(result[key].replace("|", "\\|").split()) for key in ("verdict", "name", "text"))
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)
