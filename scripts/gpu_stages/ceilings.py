"""What a card can do at best, and the least work that a model asks of it."""

import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass

from .models import weight_bits
from .report import Json
from .stage import Stage

BF16_BYTES = 2


@dataclass
class Ceilings:
    """Bytes or operations a second."""

    copy: float
    product: float
    rated_bandwidth: float


def ceilings(stage: Stage) -> Ceilings:
    """Measured once in a run."""
    path = stage.work / "ceilings.json"
    if not path.exists():
        # In a process of its own, so that PyTorch's context is gone before a server reads the card.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            copy, product, version = pool.submit(measure, stage.simulated).result()
        timed = stage.ask("selftest", "--device", stage.device, "--skip", "checks", "--filter", "^embed$")
        rated = (timed.get("speeds") or {}).get("bandwidth_bytes_per_second", float("nan"))
        path.write_text(json.dumps(asdict(Ceilings(copy, product, rated))))
        text = f"a copy moves {copy / 1e9:.0f} GB/s of a rated {rated / 1e9:.0f}, and a BF16 product runs at"
        stage.report.describe({"Ceilings": f"in PyTorch {version}, {text} {product / 1e12:.1f} TFLOP/s"})
    return Ceilings(**json.loads(path.read_text()))


def measure(simulated: bool) -> tuple[float, float, str]:
    from . import pytorch

    timer = pytorch.Timer(simulated)
    return timer.copy_rate(), timer.product_rate(), pytorch.VERSION


def layer_parameters(config: Json, tokens: int) -> float:
    """Those that a step of this many tokens reads, if routing is even."""
    hidden, heads = config["hidden_size"], config["num_attention_heads"] + config["num_key_value_heads"]
    width = config["intermediate_size"]
    if experts := config.get("num_experts"):
        unread = (1 - config["num_experts_per_tok"] / experts) ** tokens
        width = config["moe_intermediate_size"] * experts * (1 - unread)
    return float(hidden * (2 * heads * config["head_dim"] + 3 * width))


def decoding_bytes(config: Json, sequences: int, context: float) -> float:
    """Of the weights without their scales, and of the cache."""
    weights = layer_parameters(config, sequences) * weight_bits(config) / 8
    cache = sequences * context * 2 * config["num_key_value_heads"] * config["head_dim"] * BF16_BYTES
    head = config["vocab_size"] * config["hidden_size"] * BF16_BYTES
    return float(config["num_hidden_layers"] * (weights + cache) + head)


def prefill_operations(config: Json, length: int) -> float:
    attention = length * (length + 1) * config["num_attention_heads"] * config["head_dim"]
    return float(2 * config["num_hidden_layers"] * (length * layer_parameters(config, 1) + attention))
