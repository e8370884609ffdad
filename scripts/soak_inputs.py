"""Schemas, regexes, grammars and chat templates for the soak, made from a seed. Some are modest, and some are costly."""

import random
from typing import Any

Json = dict[str, Any]

TEMPLATE_PARTS = 8


def schema(rng: random.Random, depth: int = 0) -> Json:
    leaves: list[Json] = [
        {"type": "string", "maxLength": rng.randint(1, 40)},
        {"type": "string", "format": rng.choice(["date", "uuid", "ipv4"])},
        {"type": "integer", "minimum": -rng.randrange(10**6), "maximum": rng.randrange(10**6)},
        {"type": "boolean"},
        {"enum": [f"value {index}" for index in range(rng.randint(1, 30))]},
    ]
    kind = rng.randrange(4) if depth < 3 else 0
    if kind == 1:
        return {"type": "array", "items": schema(rng, depth + 1), "minItems": rng.randrange(9)}
    if kind == 2:
        return {"anyOf": [schema(rng, depth + 1) for _ in range(rng.randint(1, 3))]}
    if kind == 3:
        fields = {f"field_{index}": schema(rng, depth + 1) for index in range(rng.randint(1, 5))}
        return {"type": "object", "properties": fields, "required": rng.sample(list(fields), 1)}
    return rng.choice(leaves)


def regex(rng: random.Random, depth: int = 0) -> str:
    if depth == 3 or rng.random() < 0.3:
        return rng.choice(["[a-z]", r"\d", "ship", "[ ,.]", "é"])
    left, right = regex(rng, depth + 1), regex(rng, depth + 1)
    return rng.choice([f"{left}{right}", f"({left}|{right})", f"({left})+", f"({left}){{1,{rng.randint(1, 9)}}}"])


def grammar(rng: random.Random) -> str:
    """Each rule names only later ones, so all of them end."""
    count = rng.randint(1, 8)
    rules = [
        f'r{index} ::= "{rng.choice("([{")}" r{rng.randint(index + 1, count)}+ | [a-f] r{index + 1}?'
        for index in range(count)
    ]
    return "\n".join(["root ::= r0", *rules, f"r{count} ::= [0-9]"])


def modest_constraint(rng: random.Random) -> Json:
    choices = [f"choice {rng.randrange(10**6)}" for _ in range(rng.choice([2, 50, 2000]))]
    return rng.choice([{"json": schema(rng)}, {"regex": regex(rng)}, {"grammar": grammar(rng)}, {"choice": choices}])


def costly_constraint(rng: random.Random) -> Json:
    """Each kind grows with `size`, from harmless to more than any machine has."""
    size = rng.choice([2, 5, 9, 20, 60])
    nested: Json = {"type": "string"}
    for _ in range(min(size, 20)):
        nested = {"additionalProperties": nested, "allOf": [{"properties": {name: {} for name in "abcdefgh"}}]}
    fields = {f"k{index}": {"type": "string"} for index in range(5 * size)}
    pairs = [{"anyOf": [{"required": [f"a{index}"]}, {"required": [f"b{index}"]}]} for index in range(size)]
    doubling = "".join(f"A{index}: A{index + 1} A{index + 1}\n" for index in range(size))
    chain = "".join(f"a{index}: a{index + 1}\n" for index in range(150 * size))
    constraints: list[Json] = [
        {"json": nested},
        {"json": {"properties": fields, "minProperties": 1, "additionalProperties": False}},
        {"json": {"type": "object", "allOf": pairs}},
        {"regex": f"[a-z ]*a[a-z ]{{{size}}}b"},
        {"regex": r"\pL" * 40 * size},
        {"grammar": f'start: A0\n{doubling}A{size}: "x"'},
        {"grammar": f'start: a0\n{chain}a{150 * size}: "x"'},
        {"grammar": f'start: p::0x0\np::_: "z"\n  | p::incr([0:{size}]) "a"\n'},
        {"grammar": f"start: s\ns: s s | s s s | /[a-z ]/ # {size}"},
    ]
    return rng.choice(constraints)


def template(rng: random.Random) -> str:
    """A request chooses one of its parts with the variable `part`, and that part's cost with `size`."""

    def part() -> str:
        loops = rng.randint(1, 4)
        return rng.choice(
            [
                "{% for _ in range(size) %}{% set it.text = it.text ~ it.text %}{% endfor %}",
                "{% for _ in range(size) %}{% set it.list = it.list + [it.list | string] %}{% endfor %}",
                "{% for _ in range(size) %}{% set it.list = [it.list, it.list] %}{% endfor %}{{ it.list | tojson | length }}",
                "{% for _ in range(size * size) %}" * loops + "{% endfor %}" * loops,
                f"{{{{ tree(size * {loops}) | length }}}}",
            ]
        )

    return (
        "{% macro tree(n) %}{% if n %}{{ tree(n - 1) }}{{ tree(n - 1) }}{% else %}leaf{% endif %}{% endmacro %}"
        "{% set it = namespace(text=messages[-1].content, list=[]) %}"
        + "".join(f"{{% if part == {index} %}}{part()}{{% endif %}}" for index in range(TEMPLATE_PARTS))
        + "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}assistant:"
    )


def template_variables(rng: random.Random) -> Json:
    return {"part": rng.randrange(TEMPLATE_PARTS), "size": rng.choice([1, 4, 12, 25, 60])}
