"""Takes the README's picture of the page, in the middle of a real conversation.

PLIMSOLL=target/release/plimsoll python tests/browser/picture.py
"""

import re
from pathlib import Path

from harness import ask, chromium, send, serving
from playwright.sync_api import expect

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
FLAGS = ["--memory-limit", "2GiB", "--quantization", "int4", "--max-model-len", "2048", "--seed", "1"]
PICTURE = Path(__file__).parents[2] / "docs/images/page.png"


def main() -> None:
    with serving(MODEL, *FLAGS) as server, chromium() as browser:
        page = browser.new_page(viewport={"width": 1180, "height": 750}, device_scale_factor=1.25)
        page.goto(server.url())
        ask(page, "Why does a ship float? Answer in two sentences.")
        turn = send(page, "Write a short Python function that tells whether a hull floats.")
        expect(turn.locator("pre")).to_contain_text(re.compile(r"return .*\n|return .{25}"))
        page.screenshot(path=PICTURE)


if __name__ == "__main__":
    main()
