"""Images on the page, with a tiny model that takes them."""

import base64
import json
import shutil
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

import pytest
from harness import Server, ask, button, serving
from playwright.sync_api import Page, expect
from scripted import PREFIX, Proxy, proxying, says

TESTS = Path(__file__).parents[1]
FORMS = TESTS / "images" / "forms"
STORE = f"plimsoll:{PREFIX}/:"
TRANSFER = """([kind, name, type, bytes]) => {
    const data = new DataTransfer();
    data.items.add(new File([new Uint8Array(bytes)], name, { type }));
    const options = { clipboardData: data, dataTransfer: data, bubbles: true, cancelable: true };
    document.getElementById("question").dispatchEvent(new (kind === "paste" ? ClipboardEvent : DragEvent)(kind, options));
}"""
STORED_FILES = f"""() => new Promise((resolve) => {{
    indexedDB.open("{STORE}images").onsuccess = ({{ target }}) => {{
        target.result.transaction("files").objectStore("files").count().onsuccess = (it) => resolve(it.target.result);
    }};
}})"""
FILL = """() => {
    for (let size = 1 << 22, count = 0; size > 0; count++) {
        try { localStorage.setItem(`filler ${count}`, "x".repeat(size)); } catch { size >>= 1; }
    }
}"""


@pytest.fixture(scope="module")
def seeing(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Server]:
    folder = shutil.copytree(TESTS / "towers" / "idefics3", tmp_path_factory.mktemp("model") / "seeing")
    for file in (TESTS / "towers").glob("tokenizer*.json"):
        shutil.copy(file, folder)
    flags = ["--limit-mm-per-prompt", '{"image": 3}', "--override-generation-config", '{"max_new_tokens": 4}']
    with serving(folder, "--device", "cpu", *flags) as server:
        yield server


@pytest.fixture
def scripted(seeing: Server) -> Iterator[Proxy]:
    with proxying(seeing.port) as proxy:
        yield proxy


def pick(page: Page, name: str) -> None:
    with page.expect_file_chooser() as chooser:
        button(page, "Add an image").click()
    chooser.value.set_files(FORMS / name)
    expect(button(page, f"Remove {name}")).to_be_visible()


def transfer(page: Page, kind: str, name: str, media_type: str) -> None:
    page.evaluate(TRANSFER, [kind, name, media_type, list((FORMS / name).read_bytes())])


def files_in(message: Any) -> list[bytes]:
    return [base64.b64decode(part["image_url"]["url"].split(",")[1]) for part in message["content"][:-1]]


def test_images_are_picked_pasted_and_dropped_and_kept_with_their_chat(page: Page, scripted: Proxy) -> None:
    scripted.replies = [says("Two."), says("Still two.")]
    page.goto(scripted.url)
    pick(page, "plain.png")
    for kind, name, media_type in [("paste", "turned-6.jpg", "image/jpeg"), ("drop", "lossy.webp", "image/webp")]:
        transfer(page, kind, name, media_type)
        expect(button(page, f"Remove {name}")).to_be_visible()
    transfer(page, "drop", "clear.gif", "image/gif")
    expect(page.get_by_text("This model takes 3 images at most.")).to_be_visible()
    button(page, "Remove plain.png").click()
    transfer(page, "drop", "../forms.json", "image/png")
    expect(page.get_by_text("is not a PNG, JPEG, WebP or GIF")).to_be_visible()
    page.reload()
    ask(page, "How many?")

    page.reload()
    expect(page.locator(".turn").get_by_alt_text("turned-6.jpg")).to_have_js_property("naturalHeight", 27)
    ask(page, "And now?")
    sent = [(FORMS / name).read_bytes() for name in ["turned-6.jpg", "lossy.webp"]]
    assert [files_in(request["messages"][0]) for request in scripted.requests] == [sent, sent]
    assert scripted.contents()[1:] == ["Two.", "And now?"]
    assert page.evaluate(STORED_FILES) == 2

    page.on("dialog", lambda dialog: dialog.accept())
    button(page, "Chats").click()
    button(page, "Delete").click()
    expect(page.locator("#chat-list > li")).to_have_count(0)
    assert page.evaluate(STORED_FILES) == 0


def test_a_chat_from_before_images_opens_whole_and_a_full_store_loses_nothing(page: Page, scripted: Proxy) -> None:
    turn = {"question": "Old?", "answer": "Yes.", "reasoning": "", "model": "m", "end": "stop"}
    record = json.dumps({"id": "old", "start": 0, "turns": [turn], "updated": 1, "version": 1})
    scripted.replies = [says("A picture."), says("The same.")]
    page.goto(scripted.url)
    page.evaluate("([key, record]) => localStorage.setItem(key, record)", [f"{STORE}chat:old", record])
    page.evaluate(f"sessionStorage.clear(), ({FILL})()")
    page.reload()
    pick(page, "plain.png")
    ask(page, "New?")
    expect(page.get_by_text("The browser did not save this.")).to_be_visible()
    assert scripted.contents()[:2] == ["Old?", "Yes."]
    assert page.evaluate("(key) => localStorage.getItem(key)", f"{STORE}chat:old") == record

    page.evaluate("localStorage.removeItem('filler 0')")
    ask(page, "Again?")
    page.reload()
    expect(page.locator(".answer")).to_have_text(["Yes.", "A picture.", "The same."])
    expect(page.get_by_alt_text("plain.png")).to_have_js_property("naturalWidth", 27)


def test_the_server_reads_an_image_that_is_sent_alone(page: Page, seeing: Server) -> None:
    page.goto(seeing.url())
    pick(page, "progressive.jpg")
    expect(ask(page, "").locator(".figures")).to_contain_text("token")
    button(page, "Edit").click()
    # Old images that no chat has are deleted as the page opens, but not those of its draft.
    page.clock.set_fixed_time(datetime.now(UTC) + timedelta(days=8))
    for _ in range(2):
        page.reload()
        expect(page.locator("#attached img")).to_have_js_property("naturalWidth", 27)


def test_a_model_of_text_offers_no_images(page: Page, proxy: Proxy) -> None:
    page.goto(proxy.url)
    expect(button(page, "Send")).to_be_enabled()
    expect(button(page, "Add an image")).to_be_hidden()
    transfer(page, "drop", "plain.png", "image/png")
    expect(page.get_by_text("This model takes no images.")).to_be_visible()
