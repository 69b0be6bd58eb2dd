"""Measure the rates of a GPU that the cost model needs."""

import contextlib
import math
from collections.abc import Callable, Iterator

import torch

from .. import ops
from ..patterns.core.profiles import Profile
from .measure import seconds
from .progress import progress

SUSTAINED = (
    2.0  # seconds. A card slows down as it heats, so each load runs this long before it is timed, and as long again.
)
ELEMENTS = 1 << 27  # of a copy: far more than any cache holds
ROWS, DEPTH, COLUMNS = 4096, 8192, 16384  # deep enough that the epilogues hardly count


def _rate(task: str, step: Callable[[], object], amount: float, device: torch.device) -> float:
    def repeated() -> None:
        for _ in range(repeats):
            step()

    with progress(task):
        step()
        repeats = math.ceil(SUSTAINED / seconds(step, device))
        seconds(repeated, device)
        return amount * repeats / seconds(repeated, device)


@contextlib.contextmanager
def _precision(name: str) -> Iterator[None]:
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, name
    try:
        yield
    finally:
        matmul.fp32_precision = before


def _gemms(name: str, dtype: torch.dtype, device: torch.device) -> tuple[float, float]:
    """A head's three products in training, by cuBLAS and within the fused loss."""
    rows, columns = (size * 2 // dtype.itemsize for size in (ROWS, COLUMNS))
    x, weight = (torch.randn(size, DEPTH, dtype=dtype, device=device) for size in (rows, columns))
    weight, target, flops = (
        weight / DEPTH**0.5,
        torch.randint(columns, (rows,), device=device),
        6 * rows * columns * DEPTH,
    )
    left, right = (factor.detach().requires_grad_() for factor in (x, weight))
    with _precision("tf32" if name == "tf32" else "ieee"):
        return (
            _rate(f"cuBLAS in {name}", lambda: ((z := x @ weight.T) @ weight, z.T @ x), flops, device),
            _rate(f"the fused GEMMs in {name}", lambda: ops.linear_cross_entropy(left, right, target), flops, device),
        )


def _bandwidth(device: torch.device) -> float:
    source, copy = torch.rand(2, ELEMENTS, device=device)
    return _rate("memory", lambda: copy.copy_(source), 2 * source.nbytes, device)


def measure(device: torch.device) -> Profile:
    kinds = {"bf16": torch.bfloat16, "tf32": torch.float32, "fp32": torch.float32}
    cublas, fused = zip(*(_gemms(name, dtype, device) for name, dtype in kinds.items()), strict=True)
    return Profile(_bandwidth(device), *cublas, *fused)


def in_words(profile: Profile) -> str:
    pairs = zip(("16 bits", "tf32", "fp32"), profile[1:4], profile[4:], strict=True)
    lines = [f"{name}: cuBLAS {theirs / 1e12:.1f} TFLOP/s, fused {ours / 1e12:.1f}" for name, theirs, ours in pairs]
    return "\n".join([f"memory: {profile.bandwidth / 1e9:.0f} GB/s", *lines])
