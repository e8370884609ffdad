#!/usr/bin/env python3
"""What speculation gains or costs: the speed of decoding with it, over the speed without.

Starts $PLIMSOLL, or else target/release/plimsoll, twice. Flags that this script does not know go to both servers.
"""

import argparse
import statistics

from bench_server import round_seconds, serving

TEXT = (
    "The harbour master keeps a book of every ship that calls. Each entry gives the name of the ship, her home port, "
    "her cargo and how deep she lies in the water. A ship that lies below her load line may not sail until some of "
    "the cargo has been put ashore. The rule is old, and owners complained of it for years, but fewer crews have "
    "been lost since it was made. In winter the line is lower, because storms are worse, and in fresh water it is "
    "higher, because a ship will rise when she reaches the sea."
)
OPENINGS = [
    "The history of bread begins",
    "When the train finally stopped,",
    "A good way to learn a language is",
    "Volcanoes form where",
    "Dear Sir, I am writing about",
    "The rules of chess say that",
    "My grandmother always told me",
    "In economics, inflation means",
]


def requests(workload: str, tokens: int, round_: int) -> list[dict[str, object]]:
    """Prose is sampled, since a small model that decodes greedily repeats itself, which flatters n-grams."""
    common: dict[str, object] = {"max_tokens": tokens, "ignore_eos": True}
    if workload == "copy":
        return [{**common, "prompt": f"{TEXT}\n\nThe same text again:\n{TEXT[:40]}", "temperature": 0}]
    seeds = range(round_, round_ + (len(OPENINGS) if workload == "crowd" else 1))
    return [{**common, "prompt": OPENINGS[seed % len(OPENINGS)], "temperature": 0.8, "seed": seed} for seed in seeds]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--speculative-config", default='{"method": "ngram"}')
    parser.add_argument("--tokens", type=int, default=96, help="in each answer")
    parser.add_argument("--rounds", type=int, default=8)
    args, flags = parser.parse_known_args()
    if min(args.rounds, args.tokens - 1) < 1:
        parser.error("--rounds must be at least 1, and --tokens at least 2")
    flags = ["--max-model-len", "1024", "--disable-access-log", *flags, "--speculative-config"]
    with (
        serving(args.model, [*flags, "off"]) as plain,
        serving(args.model, [*flags, args.speculative_config]) as drafting,
    ):
        for workload in "copy", "prose", "crowd":
            ratios = []
            for round_ in range(args.rounds):
                # Each goes first in turn, so that drift in the machine cancels.
                ports = [plain, drafting][:: -1 if round_ % 2 else 1]
                seconds = {port: round_seconds(port, requests(workload, args.tokens, round_)) for port in ports}
                ratios.append(seconds[plain] / seconds[drafting])
            print(f"{workload}: {statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})", flush=True)


if __name__ == "__main__":
    main()
