"""The stages that run `plimsoll selftest`: its checks, its timings beside PyTorch's, and variants of the kernels."""

import math
import re
import subprocess

from . import models
from .report import Json, Verdict
from .server import serving
from .stage import Broken, Stage

# The steps that `selftest` times on a card and on the simulator: sequences, their length, and the rows of each.
STEPS = {
    "one_token": ((1, 4096, 1), (1, 40, 1)),
    "small_batch": ((32, 4096, 1), (2, 40, 1)),
    "large_batch": ((256, 1024, 1), (3, 20, 1)),
    "many_tokens": ((1, 4096, 2048), (1, 40, 20)),
}
ATTENTION = r"^(RoPE \+ attention|attention on an FP8 cache)$"
DENSE_PRODUCTS = r"^(linear|linear \+ residual|lossless)$"
TILED_PRODUCTS = "^(FP8 blocks|4-bit groups with zeros|128 (FP8 |4-bit )?experts)$"
# Each set of defines, with the cases that it changes. A value must compile for every size of head, though only heads of
# 128 are timed.
VARIANTS = {
    "TILE_STAGES=2": ATTENTION,
    "TILE_STAGES=4 TILE_BLOCKS=(DIM<=96?2:1)": ATTENTION,
    "TILE_STAGES=4 TILE_HELD_SLABS=(DIM<128?SLABS:SLABS/2)": ATTENTION,
    "TOP_SLACK=0.0f": ATTENTION,
    "BAND_GROUPS=2u": TILED_PRODUCTS,
    "BAND_GROUPS=32u": TILED_PRODUCTS,
    "LAUNCH_OWN_ROWS=0": DENSE_PRODUCTS,
    "LAUNCH_OWN_ROWS=16": DENSE_PRODUCTS,
}
HOT_CASES = r"^(RoPE \+ attention|gated delta rule|FP8 blocks|4-bit groups with zeros|128 (FP8|4-bit) experts)$"
FRESH_STARTS = 5


def run(stage: Stage, skip: str, pattern: str = "", defines: str = "") -> Json:
    environment = {"PLIMSOLL_CUDA_DEFINES": defines} if defines else {}
    flags = "--device", stage.device, "--skip", skip, f"--filter={pattern}"
    return stage.ask("selftest", *flags, environment=environment)


def rows_of(document: Json) -> list[Json]:
    rows: list[Json] = document.get("checks") or (document.get("speeds") or {}).get("kernels") or []
    if not rows:
        raise Broken(f"selftest could not run: {document['error']}")
    return rows


def name_of(row: Json) -> str:
    name: str = row.get("name") or row["kernel"]
    return name


def fault_of(row: Json) -> str | None:
    """Why a check or a timing could not finish."""
    return row.get("error") if "kernel" in row else row.get("remark") if row["error"] is None else None


def past_faults(stage: Stage, skip: str, document: Json) -> list[Json]:
    """A fault in a kernel fails every later call of its process, so the cases that followed one get a new process."""
    rows = latest = rows_of(document)
    for _ in range(FRESH_STARTS):
        if not (later := [name_of(row) for row in latest if fault_of(row)][1:]):
            break
        latest = rows_of(run(stage, skip, f"^({'|'.join(map(re.escape, later))})$"))
        again = {(name_of(row), row.get("gpu")): row for row in latest}
        rows = [again.get((name_of(row), row.get("gpu")), row) for row in rows]
    return rows


def selftest(stage: Stage) -> None:
    with stage.part("selftest"):
        document = run(stage, "timings")
        version = subprocess.check_output([stage.binary, "--version"], text=True).strip()
        cards = ", ".join(document.get("gpus", [])) or "none"
        stage.report.describe({"Binary": version, "GPUs": cards, "Libraries": document.get("libraries", "none")})
        checks = past_faults(stage, "timings", document)
        for check in checks:
            if not check["passed"] or "remark" in check or check["name"] == "NCCL":
                error = "" if fault_of(check) else f"error {check['error']}, of {check['tolerance']:.3g} allowed. "
                stage.judge(check["name"], check["passed"], error + check.get("remark", ""))
        if all(check["name"] != "NCCL" for check in checks):
            stage.add("NCCL", Verdict.SKIPPED, "it is not installed")
        passed = sum(check["passed"] for check in checks)
        stage.judge("selftest", document["passed"], f"{passed} of {len(checks)} checks passed", checks)
    # The other stages skip these checks, so that one wrong kernel does not hide all else.
    folder = models.write(stage.folder("model"), models.tiny(models.QWEN_30B_A3B | models.INT4))
    with (
        stage.part("a start with the quick checks"),
        serving(stage, folder, "--load-format=dummy", "--max-num-seqs=2", checks=True) as server,
    ):
        stage.add("a start with the quick checks", Verdict.PASSED, f"it took {server.start_seconds:.1f} s")


def timings(stage: Stage) -> None:
    rows = past_faults(stage, "checks", run(stage, "checks"))
    for row in rows:
        if fault := fault_of(row):
            stage.add(row["kernel"], Verdict.FAILED, fault)
        else:
            stage.add(row["kernel"], Verdict.MEASURED, "; ".join(speed(stage, row, step) for step in STEPS), row)
    beside_pytorch(stage, {row["kernel"]: row for row in rows if not fault_of(row)})


def title(stage: Stage, step: str) -> str:
    sequences, _, rows = stage.size(*STEPS[step])
    return f"batch {sequences}" if rows == 1 else f"prefill of {rows}"


def speed(stage: Stage, row: Json, step: str) -> str:
    timed = row[step]
    share, ceiling = max((timed["share_of_bandwidth"], "bandwidth"), (timed["share_of_peak"], "peak"))
    return f"{title(stage, step)}: {timed['seconds'] * 1e6:.0f} us, {share:.0%} of the {ceiling}"


def beside_pytorch(stage: Stage, ours: dict[str, Json]) -> None:
    from .pytorch import Timer

    timer = Timer(stage.simulated)
    hidden, width, heads = stage.size((3584, 18944, (28, 4)), (64, 128, (2, 1)))
    products = dict.fromkeys(["linear", "8-bit rows"], (hidden, 2 * width))
    products |= dict.fromkeys(["linear + residual", "FP8 blocks", "4-bit groups with zeros"], (width, hidden))
    for case in [name for name in [*products, "RoPE + attention"] if name in ours]:
        with stage.part(f"{case}, beside PyTorch"):
            texts, theirs = [], {}
            for step, sizes in STEPS.items():
                (sequences, length, rows), timed = stage.size(*sizes), ours[case][step]
                if case in products:
                    operations, theirs[step] = timer.product(sequences * rows, *products[case])
                else:
                    operations, theirs[step] = timer.attention(sequences, length, rows, heads)
                if not math.isclose(operations, timed["operations_per_second"] * timed["seconds"], rel_tol=0.01):
                    raise Broken("selftest timed other sizes than this script expects; use the binary's own release")
                ratio = theirs[step] / timed["seconds"]
                texts.append(f"{title(stage, step)}: {ratio:.2f} times its speed ({theirs[step] * 1e6:.0f} us)")
            stage.add(f"{case}, beside PyTorch in BF16", Verdict.MEASURED, "; ".join(texts), theirs)


def variants(stage: Stage) -> None:
    """The simulator's kernels are compiled with the binary, so there a variant only runs this function."""
    listed = dict.fromkeys(stage.variants, HOT_CASES) if stage.variants else VARIANTS
    plain: dict[str, list[Json]] = {}
    for defines, cases in list(listed.items())[: stage.size(None, 1)]:
        with stage.part(defines):
            if cases not in plain:
                plain[cases] = rows_of(run(stage, "checks", cases))
            for before, after in zip(plain[cases], rows_of(run(stage, "checks", cases, defines)), strict=True):
                name = f"{defines}: {after['kernel']}"
                if fault := fault_of(before) or fault_of(after):
                    stage.add(name, Verdict.FAILED, fault)
                    continue
                gains = (f"{title(stage, it)}: {before[it]['seconds'] / after[it]['seconds']:.2f}" for it in STEPS)
                stage.add(name, Verdict.MEASURED, f"times the default's speed; {'; '.join(gains)}", after)
