"""Takes the README's picture of the page, in the middle of a real conversation.

PLIMSOLL=target/release/plimsoll python tests/browser/picture.py
"""

import io
import re
from pathlib import Path

from harness import ask, chromium, send, serving
from PIL import Image
from playwright.sync_api import expect

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
FLAGS = ["--memory-limit", "2GiB", "--quantization", "int4", "--max-model-len", "2048", "--seed", "1"]
PICTURE = Path(__file__).parents[2] / "docs/images/page.png"


def main() -> None:
    with serving(MODEL, *FLAGS) as server, chromium() as browser:
        expect.set_options(timeout=300_000)
        page = browser.new_page(viewport={"width": 1180, "height": 680}, device_scale_factor=1.5)
        page.goto(server.url())
        ask(page, "Why does a ship float? Answer in two sentences.")
        turn = send(page, "List three things that change how deep it sits, with a short line on each.")
        expect(turn.locator("li").nth(2)).to_contain_text(re.compile(r".{50}"))
        picture = Image.open(io.BytesIO(page.screenshot()))
    picture.quantize(method=Image.Quantize.FASTOCTREE).save(PICTURE, optimize=True)


if __name__ == "__main__":
    main()
