import shutil
from collections.abc import Iterator
from pathlib import Path

import pytest
from harness import Server, chromium, serving
from playwright.sync_api import Browser, Page
from scripted import Proxy, proxying

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """It has random weights, a context of 512 tokens, and no sampling defaults."""
    folder = tmp_path_factory.mktemp("model") / "tiny"
    shutil.copytree(FIXTURES / "llama", folder)
    for file in FIXTURES.glob("tokenizer*.json"):
        shutil.copy(file, folder)
    return folder


@pytest.fixture(scope="session")
def tiny(tiny_model: Path) -> Iterator[Server]:
    with serving(tiny_model, "--device", "cpu", "-tp", "2", "--memory-limit", "256MiB") as server:
        yield server


@pytest.fixture
def proxy(tiny: Server) -> Iterator[Proxy]:
    with proxying(tiny.port) as proxy:
        yield proxy


@pytest.fixture(scope="session")
def browser() -> Iterator[Browser]:
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser: Browser) -> Iterator[Page]:
    """Its test fails if a script throws, or if the page breaks its own content policy."""
    faults: list[str] = []
    with browser.new_context(viewport={"width": 1200, "height": 800}) as context:
        context.on("weberror", lambda error: faults.append(str(error.error)))
        context.on("console", lambda line: faults.append(line.text) if "Security Policy" in line.text else None)
        yield context.new_page()
    assert not faults
