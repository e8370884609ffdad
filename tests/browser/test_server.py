"""The page against real servers: a conversation, the ledger, keys and addresses."""

import json
import re
import subprocess
import time
from pathlib import Path

from harness import HOST_NAME, Server, ask, button, configure, free_port, send, serving
from playwright.sync_api import Locator, Page, expect
from scripted import Proxy

SHORT = ["--device", "cpu", "--override-generation-config", '{"max_new_tokens": 4}']


def tile(page: Page, name: str) -> Locator:
    return page.locator(".tiles p", has_text=name).locator("b")


def test_a_conversation_with_a_real_model(page: Page) -> None:
    with serving("HuggingFaceTB/SmolLM2-135M-Instruct", "--device", "cpu", "--max-model-len", "2048") as server:
        page.goto(server.url())
        configure(page, {"Temperature": "0", "Max tokens": "12"})
        expect(ask(page, "What is the capital of France?")).to_contain_text(re.compile(r"Paris.*\d tokens/s"))
        expect(ask(page, "And of Italy?")).to_contain_text("Rome")

        configure(page, {"Max tokens": ""})
        turn = send(page, "Write a very long story about a ship, in twenty chapters.")
        expect(tile(page, "running")).to_have_text("1")
        expect(page.locator(".fact", has_text="Blocks")).to_contain_text(re.compile(r"Blocks[1-9]"))
        button(page, "Stop").click()
        expect(turn).to_contain_text("Stopped.")
        expect(tile(page, "running")).to_have_text("0")
        assert "/memory" not in server.log.read_text() and "/page/" not in server.log.read_text()


def test_a_full_context_is_cured_by_leaving_out_old_messages(page: Page, tiny: Server) -> None:
    page.goto(tiny.url("localhost"))
    configure(page, {"Temperature": "0", "Max tokens": "2"})
    expect(ask(page, "q" * 300)).to_contain_text("limit on an answer's tokens")
    turn = ask(page, "z" * 300)
    expect(turn.locator(".problem")).to_contain_text("maximum context length is 512")
    button(turn, "Leave out the oldest messages and retry").click()
    expect(turn.locator(".figures")).to_contain_text("2 tokens")
    expect(page.locator(".left-out .question")).to_have_text(["q" * 300])


def test_the_ledger_shows_the_ranks_and_the_process_against_the_limit(page: Page, proxy: Proxy) -> None:
    ledger = proxy.real("/memory")
    page.goto(proxy.url)
    expect(page.locator(".headline")).to_have_text(f"{ledger['total'] / 2**20:.1f} MiB planned of 256.0 MiB")
    expect(page.locator("caption")).to_contain_text(["Each of ranks 0–1", "Process"])
    widths = page.locator(".bar i").evaluate_all("all => all.map(part => parseFloat(part.style.width))")
    assert abs(sum(widths) - 100 * ledger["total"] / ledger["memory_limit"]) < 0.2
    expect(page.locator(".models")).to_be_hidden()

    model = {"weights_bytes": 3 << 30, "kv_bytes_used": 1 << 20, "generates": True}
    ledger["models"] = [model | {"name": "<i>a", "resident": True}, model | {"name": "b", "resident": False}]
    ledger["measured"] |= {"device_bytes": 5 << 20, "model_swaps": 2, "requests_waiting": 1500}
    proxy.documents["/memory"] = ledger
    expect(page.locator("#plan .fact")).to_contain_text(["GPU 0", "GPU 1", "fullest5.0 MiB"])
    expect(page.locator(".models li")).to_have_text(
        ["<i>aResident: 3.00 GiB of weights and 1.0 MiB of cache", "bNot loaded: 3.00 GiB of weights"]
    )
    expect(page.get_by_text("2 swaps")).to_be_visible()
    expect(tile(page, "waiting")).to_have_text("1,500")
    ledger["measured"]["sleeping"] = True
    ledger["memory_limit"] *= 100
    expect(page.get_by_text("asleep")).to_be_visible()
    expect(page.locator(".bar.broken")).to_have_count(2)


def test_a_hidden_tab_does_not_poll(page: Page, proxy: Proxy) -> None:
    page.add_init_script("Object.defineProperty(document, 'hidden', {get: () => window.isHidden})")
    page.clock.install()
    page.goto(proxy.url)
    expect(page.locator(".headline")).to_be_visible()
    count_calls = "() => { const real = fetch; calls = 0; fetch = (...all) => (calls++, real(...all)) }"
    page.evaluate(f"window.isHidden = true; ({count_calls})()")
    for _ in range(5):
        page.clock.run_for(10_000)
        time.sleep(0.02)
    assert page.evaluate("calls") == 0
    with page.expect_request("**/memory"):
        page.evaluate("window.isHidden = false; document.dispatchEvent(new Event('visibilitychange'))")


def test_it_asks_for_the_key_and_keeps_it_only_for_the_tab(page: Page, tiny_model: Path) -> None:
    with serving(tiny_model, *SHORT, "--api-key", "clé-€") as server:
        page.goto(server.url())
        expect(page.get_by_label("API key")).to_be_focused()
        page.keyboard.type("wrong\n")
        expect(page.get_by_text("That key was refused.")).to_be_visible()
        page.keyboard.type("clé-€\n")
        expect(ask(page, "Hello").locator(".figures")).to_contain_text("token")
        page.reload()
        expect(page.locator(".headline")).to_be_visible()
        assert "clé" not in page.evaluate("JSON.stringify(localStorage)") + page.content()


def test_at_a_host_name_it_names_the_flag_that_then_cures_it(page: Page, tiny_model: Path) -> None:
    port = free_port()
    origin = f"http://{HOST_NAME}:{port}"
    page.clock.install()
    with serving(tiny_model, *SHORT, port=port):
        page.goto(origin)
        expect(page.locator("#connection code")).to_have_text(f"--allowed-origins {origin}")
        flag = page.locator("#connection code").inner_text().split()
    page.clock.fast_forward(5000)
    expect(page.locator("#connection")).to_contain_text("The server does not answer.")
    with serving(tiny_model, *SHORT, *flag, port=port):
        page.clock.fast_forward(5000)
        expect(ask(page, "Hello").locator(".figures")).to_contain_text("token")
        expect(page.locator("#connection")).to_be_hidden()
        # Plain HTTP has another way to the clipboard.
        button(page, "New chat").click()
        page.get_by_text("Call it from a program").click()
        button(page, "Copy").click()
        page.get_by_label("Message").press("ControlOrMeta+v")
        expect(page.get_by_label("Message")).to_have_value(re.compile(f"^curl '{origin}/v1/chat/completions'"))


def test_a_model_that_pools_gets_a_command_that_works(page: Page) -> None:
    folder = Path(__file__).parents[1] / "pooling/bert"
    with serving(folder, "--device", "cpu", "--served-model-name", "it's $(here)") as server:
        page.goto(server.url())
        expect(page.get_by_text("gives embeddings, and does not chat")).to_be_visible()
        expect(page.get_by_label("Message")).to_be_hidden()
        expect(tile(page, "running")).to_have_text("0")
        expect(page.get_by_text("KV cache")).to_have_count(0)
        command = page.locator("#usage pre").inner_text()
        reply = subprocess.run(f"{command} -s --noproxy '*'", shell=True, capture_output=True, check=True)
        assert json.loads(reply.stdout)["data"][0]["embedding"]
