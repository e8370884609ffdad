"""Every reply and event passes the official clients' types, which the clients themselves do not enforce.

A grammar makes the model say a text that has reasoning, content and a call of each kind of tool.
"""

import json
from collections.abc import Iterator
from typing import Any

import anthropic
import openai
import pydantic
import pytest
from conftest import MODEL, QUESTION, serving
from test_tools import anthropic_client

CALLS = {
    "look_up": {"city": "Paris"},
    "note": {"input": 'a "b"'},
    "shell": {"commands": ["ls"]},
    "local_shell": {"command": ["ls"]},
    "apply_patch": {"type": "delete_file", "path": "a"},
}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}


@pytest.fixture(scope="module")
def client() -> Iterator[openai.OpenAI]:
    with serving("--reasoning-parser", "qwen3") as client:
        yield client


def saying(*names: str) -> dict[str, Any]:
    calls = [f"<tool_call>{json.dumps({'name': name, 'arguments': CALLS[name]})}</tool_call>" for name in names]
    text = "<think>Hm.</think>So." + "".join(calls)
    return {"model": MODEL, "extra_body": {"structured_outputs": {"choice": [text]}, "temperature": 0}}


def check(kind: Any, replies: list[Any]) -> None:
    adapter = pydantic.TypeAdapter(kind)
    for reply in replies:
        adapter.validate_json(reply.to_json(warnings=False), strict=True)


def test_a_chat(client: openai.OpenAI) -> None:
    tools = [{"type": "function", "function": {"name": "look_up", "parameters": SCHEMA}}]
    fields = {"messages": QUESTION, "tools": tools, "logprobs": True, **saying("look_up")}
    whole, chunks = (
        client.chat.completions.create(**fields),
        list(client.chat.completions.create(stream=True, **fields)),
    )
    check(openai.types.chat.ChatCompletion, [whole])
    check(openai.types.chat.ChatCompletionChunk, chunks)
    parts = [call.function.arguments for chunk in chunks for call in chunk.choices[0].delta.tool_calls or []]
    assert len(parts) > 1
    assert "".join(parts) == whole.choices[0].message.tool_calls[0].function.arguments == '{"city": "Paris"}'


def test_a_response(client: openai.OpenAI) -> None:
    tools = [{"type": "function", "name": "look_up", "parameters": SCHEMA}, {"type": "custom", "name": "note"}]
    tools += [{"type": kind} for kind in ("shell", "local_shell", "apply_patch")]
    fields = {"tools": tools, **saying(*CALLS)}
    with client.responses.stream(input=QUESTION, **fields) as stream:
        assert stream.get_final_response().output_text == "So."
    events = list(client.responses.create(input=QUESTION, stream=True, **fields))
    check(openai.types.responses.ResponseStreamEvent, events)
    kinds = ["function_call", "custom_tool_call", "shell_call", "local_shell_call", "apply_patch_call"]
    assert [item.type for item in events[-1].response.output] == ["reasoning", "message", *kinds]


def test_a_message(client: openai.OpenAI) -> None:
    tools = [{"name": "look_up", "input_schema": SCHEMA}]
    fields = {"messages": QUESTION, "tools": tools, "max_tokens": 200, **saying("look_up")}
    with anthropic_client(client) as claude:
        whole, events = claude.messages.create(**fields), list(claude.messages.create(stream=True, **fields))
    check(anthropic.types.Message, [whole])
    check(anthropic.types.RawMessageStreamEvent, events)
    assert [block.type for block in whole.content] == ["thinking", "text", "tool_use"]
