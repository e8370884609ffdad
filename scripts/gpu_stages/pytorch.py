"""PyTorch's own speed, timed as `selftest` times a kernel: the best of several runs, each with a cold cache."""

import time
from collections.abc import Callable

import torch
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import linear, scaled_dot_product_attention

VERSION: str = torch.__version__
HEAD_DIM = 128
RUNS = 10


class Timer:
    """Beside a simulated card it uses the CPU."""

    def __init__(self, simulated: bool) -> None:
        self.device, self.side = ("cpu", 64) if simulated else ("cuda", 8192)
        self.ballast = self.random(2 * self.side, self.side)

    def random(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device=self.device)

    def seconds(self, work: Callable[[], object]) -> float:
        return min(self.once(work) for _ in range(RUNS))

    def once(self, work: Callable[[], object]) -> float:
        self.ballast.sum()
        if self.device == "cpu":
            start = time.perf_counter()
            work()
            return time.perf_counter() - start
        before, after = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        before.record()
        work()
        after.record()
        after.synchronize()
        return float(before.elapsed_time(after)) / 1000

    def copy_rate(self) -> float:
        """It counts the bytes that are read and those that are written."""
        source, target = (self.random(8 * self.side, self.side) for _ in range(2))
        return 2 * int(source.nbytes) / self.seconds(lambda: target.copy_(source))

    def product_rate(self) -> float:
        operations, seconds = self.product(self.side, self.side, self.side)
        return operations / seconds

    def product(self, rows: int, inputs: int, outputs: int) -> tuple[int, float]:
        """Its operations and its seconds."""
        x, weight = self.random(rows, inputs), self.random(outputs, inputs)
        return 2 * rows * inputs * outputs, self.seconds(lambda: linear(x, weight))

    def attention(self, sequences: int, length: int, rows: int, heads: tuple[int, int]) -> tuple[int, float]:
        """For the last `rows` tokens of each sequence. Both layouts avoid grouped heads, which not every kernel takes."""
        queries, kv = heads
        if rows == 1:
            query, mask = self.random(sequences, kv, queries // kv, HEAD_DIM), None
        else:
            query, mask = self.random(sequences, queries, rows, HEAD_DIM), causal_lower_right(rows, length)
        key, value = (self.random(sequences, query.shape[1], length, HEAD_DIM) for _ in range(2))
        pairs = sequences * sum(range(length - rows + 1, length + 1))
        return 4 * pairs * queries * HEAD_DIM, self.seconds(
            lambda: scaled_dot_product_attention(query, key, value, mask)
        )
