"""The conversation, with scripted answers. The page is under a prefix throughout."""

import json
from threading import Event

import pytest
from harness import ask, button, configure, send
from playwright.sync_api import Error, Page, expect
from scripted import DONE, PREFIX, Proxy, Reply, chunk, says

STORE = f"plimsoll:{PREFIX}/:"


def test_an_answer_streams_as_markdown_with_its_reasoning_folded(page: Page, proxy: Proxy) -> None:
    thought, rest = Event(), Event()
    end = chunk("int(1 < 2)\n```\n\n3. a\n4. b\n\n| x |\n|--:|\n| é |", end="stop", tokens=30)
    proxy.replies = [
        [chunk(reasoning="Let me *see*."), thought, chunk("**Yes** &amp;\n\n```py\npr"), end[:20], rest, end[20:], DONE]
    ]
    page.goto(proxy.url)
    turn = send(page, "Well?")
    expect(turn.get_by_text("Thinking…")).to_be_visible()
    thought.set()
    expect(turn.locator("pre")).to_have_text("pr")
    page.get_by_text("Yes").select_text()
    rest.set()
    expect(turn.locator("pre")).to_have_text("print(1 < 2)")
    assert page.evaluate("getSelection().toString()") == "Yes"
    expect(turn.locator(".answer > p")).to_have_text("Yes &")
    expect(turn.locator("ol[start='3'] > li")).to_have_text(["a", "b"])
    expect(turn.locator("td")).to_have_css("text-align", "right")
    expect(turn.locator(".figures span")).to_contain_text(["tiny", "30 tokens", "tokens/s", "first in"])
    expect(turn.get_by_text("Let me see.")).to_be_hidden()
    turn.get_by_text("Reasoning").click()
    expect(turn.locator(".reasoning em")).to_be_visible()

    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    button(turn.locator("figure"), "Copy").click()
    expect(button(turn, "Copied")).to_be_visible()
    assert page.evaluate("navigator.clipboard.readText()") == "print(1 < 2)"
    assert all(path.startswith(PREFIX) for path in proxy.paths)


def test_markup_from_a_model_or_a_user_stays_text(page: Page, proxy: Proxy) -> None:
    beacon = f"{proxy.url}beacon"
    inert = [
        "<script>window.ran = 1</script>",
        "<img src=beacon onerror='window.ran = 1'>",
        "<style>body { display: none }</style><iframe src=beacon></iframe>",
        "[a](javascript:window.ran=1)",
        "[b](JaVaScRiPt:window.ran=1)",
        "<vbscript:x>",
        "[c](data:text/html,x)",
        "![d](data:image/png;base64,AAAA)",
        "[e](/memory)",
    ]
    others = ["[f](&#106;avascript:x)", "[g]()", "![h]()", "```<b>\n</code><b>\n```"]
    links = [f"![chart]({beacon})", f'[site]({beacon} "\\" onclick=x")', "[mail](mailto:a@example.com)"]
    text = "\n\n".join(inert + others + links)
    proxy.replies = [[chunk(reasoning=text), chunk(text, end="stop"), DONE]]
    page.goto(proxy.url)
    turn = ask(page, inert[1])
    turn.get_by_text("Reasoning").click()
    expect(turn.locator(".question")).to_have_text(inert[1])
    for part in [turn.locator(".answer"), turn.locator(".reasoning")]:
        expect(part.locator("p")).to_contain_text(inert)
        expect(part.locator("a")).to_have_text(["Image: chart", "site", "mail"])
        expect(part.locator("a[rel='noopener noreferrer'][target=_blank]")).to_have_count(3)
    expect(turn.locator("script, img, style, iframe, b, [onclick]")).to_have_count(0)
    assert page.evaluate("window.ran") is None
    assert not any("beacon" in path for path in proxy.paths)
    with pytest.raises(Error, match="TrustedHTML"):
        page.evaluate("document.body.innerHTML = '<b>'")


def test_endless_nesting_is_flattened_and_loses_no_word(page: Page, proxy: Proxy) -> None:
    proxy.replies = [says("*a **b " * 200 + "c" + " d** e*" * 200)]
    page.goto(proxy.url)
    answer = ask(page, "Q").locator(".answer")
    expect(answer).to_have_text("a b " * 200 + "c" + " d e" * 200)
    expect(answer.locator("em, strong")).to_have_count(32)


def test_stop_keeps_what_was_said_and_retry_and_edit_replace_it(page: Page, proxy: Proxy) -> None:
    proxy.replies = [[chunk("Once upon"), Event()], says("A tale."), says("A poem.")]
    page.goto(proxy.url)
    turn = send(page, "Tell a tale")
    expect(turn).to_contain_text("Once upon")
    page.keyboard.press("Escape")
    expect(turn).to_contain_text("Once upon\nStopped.", use_inner_text=True)
    button(turn, "Retry").click()
    expect(page.locator(".answer")).to_have_text(["A tale."])
    assert proxy.contents() == ["Tell a tale"]
    button(turn, "Edit").click()
    page.keyboard.press("Shift+Enter")
    page.keyboard.type("in verse\n")
    expect(page.locator(".answer")).to_have_text(["A poem."])
    assert proxy.contents() == ["Tell a tale\nin verse"]


def test_a_retry_that_fails_keeps_the_answer(page: Page, proxy: Proxy) -> None:
    proxy.replies = [says("A tale."), 503, 429]
    page.goto(proxy.url)
    turn = ask(page, "Tell a tale")
    for words in ["(503)", "The server is busy."]:
        button(turn, "Retry").click()
        expect(turn.locator(".problem")).to_contain_text(words)
    page.reload()
    expect(page.locator(".answer")).to_have_text(["A tale."])


def test_each_failure_is_explained_and_can_be_retried(page: Page, proxy: Proxy) -> None:
    failure = f"data: {json.dumps({'error': {'message': 'the engine has stopped'}})}\n\n"
    cases: list[tuple[Reply, str]] = [
        (429, "The server is busy."),
        (502, "The server failed (502)."),
        ([chunk("Half")], "The answer was cut off."),
        ([chunk("Half"), failure, DONE], "The engine has stopped."),
        (503, "(503)"),
    ]
    proxy.replies = [reply for reply, _ in cases] + [says("At last.")]
    page.goto(proxy.url)
    turn = send(page, "One")
    for _, words in cases[:-1]:
        expect(turn.locator(".problem")).to_contain_text(words)
        button(turn, "Retry").click()
    expect(turn.locator(".problem")).to_contain_text(cases[-1][1])
    expect(ask(page, "Two")).to_contain_text("At last.")
    assert proxy.contents() == ["One\n\nTwo"]


def test_the_chat_the_settings_and_a_draft_survive_a_reload(page: Page, proxy: Proxy) -> None:
    proxy.replies = [says("A1"), [chunk("A2, in part"), Event()], says("A3")]
    page.goto(proxy.url)
    configure(page, {"System prompt": "Be brief.", "Temperature": "0", "Max tokens": "9"})
    ask(page, "Q1")
    expect(send(page, "Q2")).to_contain_text("in part")
    page.keyboard.type("Q3")
    page.reload()
    expect(page.locator(".answer")).to_have_text(["A1", "A2, in part"])
    expect(page.locator(".turn").last.locator(".ending, .problem")).to_be_visible()
    expect(page.get_by_label("Message")).to_have_value("Q3")
    ask(page, "Q3")
    assert proxy.contents() == ["Be brief.", "Q1", "A1", "Q2", "A2, in part", "Q3"]
    assert (proxy.requests[-1]["temperature"], proxy.requests[-1]["max_tokens"]) == (0, 9)


def test_a_new_chat_keeps_the_old_one_until_it_is_deleted(page: Page, proxy: Proxy) -> None:
    proxy.replies = [says("A1"), says("A2")]
    page.goto(proxy.url)
    ask(page, "First")
    button(page, "New chat").click()
    ask(page, "Second")
    assert proxy.contents() == ["Second"]
    button(page, "Chats").click()
    page.on("dialog", lambda question: question.accept())
    button(page.locator("li", has_text="Second"), "Delete").click()
    button(page, "First").click()
    expect(page.locator(".answer")).to_have_text(["A1"])
    assert page.evaluate("localStorage.length") == 1


def test_two_tabs_that_go_on_from_one_chat_lose_nothing(page: Page, proxy: Proxy) -> None:
    rest = Event()
    proxy.replies = [[chunk("Slow"), rest, chunk(" answer", end="stop"), DONE], says("Quick answer")]
    page.goto(proxy.url)
    expect(send(page, "Q1")).to_contain_text("Slow")
    other = page.context.new_page()
    other.goto(proxy.url)
    expect(other.locator(".question")).to_have_text(["Q1"])
    ask(other, "Q2")
    rest.set()
    expect(button(page, "Retry")).to_be_visible()
    for tab, answer in [(page, "Slow answer"), (other, "Quick answer")]:
        tab.reload()
        expect(tab.locator(".answer").last).to_have_text(answer)


def test_what_this_version_cannot_read_is_left_as_it_is(page: Page, proxy: Proxy) -> None:
    later = json.dumps({"version": 2, "turns": []})
    records = {"settings": later, "chat:later": later, "chat:torn": '{"vers', "chat:odd": '{"version":1,"turns":[7]}'}
    records = {STORE + name: text for name, text in records.items()}
    proxy.replies = [says("A")]
    page.goto(proxy.url)
    page.evaluate("records => { Object.assign(localStorage, records) }", records)
    page.reload()
    configure(page, {"Temperature": "1"})
    expect(page.get_by_text("did not save")).to_be_visible()
    ask(page, "Q")
    button(page, "Chats").click()
    expect(page.get_by_text("cannot read 3 saved chats")).to_be_visible()
    assert records.items() < page.evaluate("({...localStorage})").items()


def test_only_a_model_with_no_temperature_of_its_own_gets_a_low_one(page: Page, proxy: Proxy) -> None:
    plain = proxy.real("/v1/models")["data"][0]
    tuned = plain | {"id": "<b>tuned", "parent": "base", "default_sampling": {"temperature": 0.6}}
    embedder = plain | {"id": "embedder", "routes": ["/v1/embeddings"]}
    proxy.documents["/v1/models"] = {"data": [embedder, plain, tuned]}
    proxy.replies = [says("A"), says("B")]
    page.goto(proxy.url)
    ask(page, "Q")
    page.get_by_label("Model").select_option(label="<b>tuned (adapter of base)")
    page.reload()
    ask(page, "Q")
    assert [(it["model"], it.get("temperature")) for it in proxy.requests] == [(plain["id"], 0.2), ("<b>tuned", None)]
    page.get_by_label("Model").select_option("embedder")
    expect(page.get_by_text("does not chat")).to_be_visible()


def test_it_fits_a_phone(page: Page, proxy: Proxy) -> None:
    proxy.replies = [says(f"{'w' * 200}\n\n```\n{'x' * 200}\n```\n\n{'| wide ' * 30}\n{'|-' * 30}")]
    page.set_viewport_size({"width": 340, "height": 640})
    page.goto(proxy.url)
    expect(ask(page, "q" * 200).locator("table")).to_be_visible()
    for part in ["html", "#scroller"]:
        assert page.locator(part).evaluate("node => node.scrollWidth <= node.clientWidth"), part
    expect(page.locator(".headline")).to_be_hidden()
    button(page, "Memory").click()
    expect(page.locator(".headline")).to_be_in_viewport()
