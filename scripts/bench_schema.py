#!/usr/bin/env python3
"""What a JSON schema costs: the time of a decoded token with one, over the time without.

Starts $PLIMSOLL, or else target/release/plimsoll. Flags that this script does not know go to `serve`.
"""

import argparse
import statistics
import sys

from bench_server import round_seconds, serving

COST_MAX = 0.10
PROMPT = "Here are forty cities in JSON, each with its name, population, coast and a note:\n"
CITY = {
    "name": {"type": "string"},
    "population": {"type": "integer", "minimum": 0, "maximum": 99_999_999},
    "coastal": {"type": "boolean"},
    "note": {"type": "string"},
}
# Long enough that `max_tokens` ends every answer.
SCHEMA = {
    "type": "array",
    "minItems": 1000,
    "items": {"type": "object", "properties": CITY, "required": list(CITY), "additionalProperties": False},
}


def compare(port: int, clients: int, tokens: int, rounds: int) -> float:
    """Prints a line, and returns the cost. The two kinds take turns, so that drift in the machine cancels."""
    common = [{"prompt": PROMPT, "temperature": 1, "max_tokens": tokens, "seed": seed} for seed in range(clients)]
    free = [{**fields, "ignore_eos": True} for fields in common]
    held = [{**fields, "structured_outputs": {"json": SCHEMA}} for fields in common]
    round_seconds(port, held)
    pairs = [(round_seconds(port, free), round_seconds(port, held)) for _ in range(rounds)]
    free_ms, held_ms = (1000 * statistics.median(times) for times in zip(*pairs, strict=True))
    costs = [with_schema / without - 1 for without, with_schema in pairs]
    cost = statistics.median(costs)
    spread = f"{min(costs):+.1%} to {max(costs):+.1%}"
    print(f"{clients} at once: {free_ms:.2f} ms a token, {held_ms:.2f} with the schema: {cost:+.1%} ({spread})")
    return cost


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 8], help="streams at once")
    parser.add_argument("--tokens", type=int, default=200, help="in each answer")
    parser.add_argument("--rounds", type=int, default=5)
    args, flags = parser.parse_known_args()
    if min(*args.clients, args.rounds, args.tokens - 1) < 1:
        parser.error("--clients and --rounds must be at least 1, and --tokens at least 2")
    with serving(args.model, ["--max-model-len", "4096", "--speculative-config", "off", *flags]) as port:
        worst = max(compare(port, clients, args.tokens, args.rounds) for clients in args.clients)
    print(f"{'under' if worst < COST_MAX else 'not under'} the target of {COST_MAX:.0%}")
    return int(worst >= COST_MAX)


if __name__ == "__main__":
    sys.exit(main())
