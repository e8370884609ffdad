"""The stage that compares logprobs with those of transformers, at the widths of real models."""

import math
import shutil
import statistics
from dataclasses import dataclass

from . import models
from .report import Json
from .server import Server, line, random_prompts, serving
from .stage import Skip, Stage

GIB = 1 << 30
# Where rounding turns a close choice of experts, one token's logprob can move this far.
OTHER_EXPERT_ERROR = 4.0

TWO_LAYERS = {"num_hidden_layers": 2}
DENSE = models.LLAMA_8B | TWO_LAYERS
MOE = models.QWEN_30B_A3B | TWO_LAYERS
# The experts' gate and up matrices make one weight of 5 GiB.
WIDE_MOE = MOE | {"num_hidden_layers": 1, "hidden_size": 4096, "moe_intermediate_size": 2048, "num_experts": 160}


@dataclass
class Scored:
    """A prompt with the server's answer, and its logprob for each token after the first."""

    tokens: list[int]
    prompt_tokens: int
    logprobs: list[float]


def real_widths(stage: Stage) -> None:
    from . import reference

    stage.report.describe({"transformers": reference.VERSION})
    lengths = stage.size([37, 500, 4099, 32768], [37, 70])
    for name, config, longest in [
        ("8B widths", DENSE, None),
        ("128 experts", MOE, None),
        ("128 FP8 experts", MOE | models.FP8, 3),
        ("128 int4 experts", MOE | models.INT4, 3),
        ("5 GiB of experts in one weight", WIDE_MOE, 2),
    ]:
        with stage.part(name):
            if config is WIDE_MOE and (stage.simulated or reference.card_bytes() < 30 * GIB):
                raise Skip("its reference needs a card of 32 GB")
            compare(stage, name, config, lengths[:longest])
        shutil.rmtree(stage.folder("models"))


def compare(stage: Stage, name: str, config: Json, lengths: list[int]) -> None:
    from . import reference

    is_dense, config, device = config is DENSE, stage.size(config, models.tiny(config)), stage.size("cuda", "cpu")
    served = stage.folder("models/served")
    plain = stage.folder("models/plain") if "quantization_config" in config else served
    reference.write(config, served, plain, device)
    models.write(served, config)
    prompts, answer_tokens = random_prompts(lengths, config["vocab_size"]), stage.size(32, 12)
    flags = [f"--max-model-len={max(lengths) + answer_tokens}", "--max-num-seqs=4"]
    runs = {}
    with stage.part(f"{name}, with graphs"), serving(stage, served, *flags) as server:
        runs["with graphs"] = score(server, prompts, answer_tokens)
    if is_dense:
        cache_bytes = stage.size(5 * GIB, 1 << 20)
        eager = [*flags, "--enforce-eager", f"--kv-cache-memory-bytes={cache_bytes}"]
        with stage.part(f"{name}, eager"), serving(stage, served, *eager) as server:
            fill_cache(server, stage.size(4 * GIB, 100 << 10), max(lengths))
            runs["eager, past 4 GiB of cache"] = score(server, prompts, answer_tokens)
        with stage.part(f"{name}, lossless"), serving(stage, served, *flags, "--quantization=lossless") as server:
            runs["lossless"] = score(server, prompts[:2], answer_tokens)
        wrong = [*flags, '--hf-overrides={"rope_theta": 1000}']
        with stage.part(f"{name}, control"), serving(stage, served, *wrong) as server:
            runs["control"] = score(server, prompts[:2], answer_tokens)
    texts = [scored.tokens for run in runs.values() for scored in run]
    exact, rounded = (iter(reference.logprobs(plain, texts, dtype, device)) for dtype in ("float32", "bfloat16"))
    for mode, run in runs.items():
        results = [judge(scored, next(exact), next(rounded), has_experts=not is_dense) for scored in run]
        holds, text = all(holds for holds, _ in results), "; ".join(text for _, text in results)
        if mode == "control":
            stage.judge(f"{name}: a wrong RoPE base is noticed", not holds, text)
        else:
            stage.judge(f"{name}, {mode}", holds, text)


def judge(scored: Scored, exact: list[float], rounded: list[float], has_experts: bool) -> tuple[bool, str]:
    """Errors are from transformers in F32, and the yardstick is its own error in BF16."""
    ours, theirs = differences(scored.logprobs, exact), differences(rounded, exact)
    # An answer has too few tokens for a steady quartile.
    prompt, decoded = quartile(ours[: scored.prompt_tokens - 1]), statistics.median(ours[scored.prompt_tokens - 1 :])
    most = OTHER_EXPERT_ERROR if has_experts else 4 * max(theirs)
    holds = max(prompt, decoded) <= 2.5 * quartile(theirs) < math.inf and max(ours) <= most
    return holds, (
        f"{scored.prompt_tokens} tokens: prompt {prompt:.3f}, decoded {decoded:.3f}, worst {max(ours):.2f} "
        f"(transformers in BF16: {quartile(theirs):.3f}, worst {max(theirs):.2f})"
    )


def fill_cache(server: Server, size: int, length: int) -> None:
    """The prefix cache keeps these prompts' blocks, so later ones lie beyond them."""
    ledger = server.memory()
    kept_bytes = length // 16 * 16 * line(ledger, "kv_cache") / ledger["kv_tokens"]
    server.complete(random_prompts([length] * (math.ceil(size / kept_bytes) + 1), 100, seed=1), max_tokens=1)


def score(server: Server, prompts: list[list[int]], answer_tokens: int, model: str = "model") -> list[Scored]:
    fields = {
        "model": model,
        "temperature": 1,
        "seed": 1,
        "logprobs": 0,
        "prompt_logprobs": 0,
        "return_token_ids": True,
    }
    scored = []
    for prompt, choice in zip(prompts, server.complete(prompts, max_tokens=answer_tokens, **fields), strict=True):
        given = zip(prompt[1:], choice["prompt_logprobs"][1:], strict=True)
        logprobs = [entry[str(token)]["logprob"] for token, entry in given] + choice["logprobs"]["token_logprobs"]
        scored.append(Scored(prompt + choice["token_ids"], len(prompt), logprobs))
    return scored


def differences(got: list[float], expected: list[float]) -> list[float]:
    """JSON has null for NaN, and neither may pass for a small error."""
    errors = (math.nan if one is None else abs(one - other) for one, other in zip(got, expected, strict=True))
    return [math.inf if math.isnan(error) else error for error in errors]


def quartile(errors: list[float]) -> float:
    return sorted(errors)[len(errors) * 3 // 4]
