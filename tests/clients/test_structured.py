"""Structured outputs, through the official OpenAI client."""

import json
import re
from typing import Literal

import openai
import pydantic
import pytest
from conftest import MODEL, QUESTION, serving


class City(pydantic.BaseModel):
    name: Literal["Paris", "서울"]
    big: bool
    districts: int = pydantic.Field(ge=1, le=99)


class Answer(pydantic.BaseModel):
    capital: City
    rival: City | None


def say(client, n=1, **fields):
    reply = client.chat.completions.create(
        model=MODEL, messages=QUESTION, n=n, seed=1, temperature=1, max_tokens=60, extra_body=fields
    )
    assert {choice.finish_reason for choice in reply.choices} == {"stop"}
    return [choice.message.content for choice in reply.choices]


def test_every_choice_parses_as_the_pydantic_model(client):
    reply = client.chat.completions.parse(
        model=MODEL, messages=QUESTION, response_format=Answer, n=3, seed=1, temperature=1, max_tokens=300
    )
    assert [type(choice.message.parsed) for choice in reply.choices] == [Answer] * 3


def test_a_stream_adds_up_to_the_pydantic_model(client):
    with client.chat.completions.stream(
        model=MODEL, messages=QUESTION, response_format=City, temperature=0, max_tokens=300
    ) as stream:
        assert isinstance(stream.get_final_completion().choices[0].message.parsed, City)


def test_json_object_mode_gives_an_object(client):
    messages = [{"role": "user", "content": 'Repeat exactly: {"ok": true}'}]
    reply = client.chat.completions.create(
        model=MODEL, messages=messages, response_format={"type": "json_object"}, temperature=0, max_tokens=100
    )
    assert isinstance(json.loads(reply.choices[0].message.content), dict)


@pytest.mark.parametrize(
    ("kind", "constraint", "pattern"),
    [
        ("json", '{"enum": [1, null]}', "1|null"),
        ("regex", r"\d{3}-[a-c]{2}", r"\d{3}-[a-c]{2}"),
        ("choice", ["예", "아니요"], "예|아니요"),
        ("grammar", 'start: "It is " CITY "."\nCITY: "Rome" | "Oslo"', r"It is (Rome|Oslo)\."),
        ("grammar", 'root ::= "(" root ")" | [x-z]', r"\(*[x-z]\)*"),
    ],
)
def test_vllms_fields_old_and_new_are_obeyed(client, kind, constraint, pattern):
    answers = say(client, n=2, structured_outputs={kind: constraint})
    assert all(re.fullmatch(pattern, answer) for answer in answers)
    assert say(client, n=2, **{f"guided_{kind}": constraint}) == answers


def test_each_prompt_of_a_completion_is_held(client):
    reply = client.completions.create(
        model=MODEL, prompt=["Up or", "Left or"], extra_body={"guided_regex": " [A-Z]{3}"}
    )
    assert [bool(re.fullmatch(" [A-Z]{3}", choice.text)) for choice in reply.choices] == [True, True]


def test_each_rank_masks_its_own_shard():
    with serving("--tensor-parallel-size", "2") as client:
        for answer in say(client, n=4, structured_outputs={"regex": "( [a-z]{5,9}){3}"}):
            assert re.fullmatch("( [a-z]{5,9}){3}", answer)


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"guided_regex": "(a"}, "guided_regex", "unclosed group"),
        ({"guided_choice": []}, "guided_choice", "at least one choice"),
        ({"response_format": {"type": "json_schema"}}, "response_format", "needs a `schema`"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "structured_outputs", "structural_tag"),
        ({"structured_outputs": {"regex": "a"}, "guided_json": {}}, "guided_json", "only one"),
        ({"guided_regex": "a", "min_tokens": 2}, "guided_regex", "min_tokens"),
    ],
)
def test_a_bad_constraint_is_a_400_that_names_its_field(client, fields, param, words):
    with pytest.raises(openai.BadRequestError, match=words) as refusal:
        say(client, **fields)
    assert refusal.value.param == param
