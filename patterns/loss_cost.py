"""When the fused loss pays. `docs/patterns.md` gives the reasons, and `python -m benchmarks sweep` the evidence."""

import functools
import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..kernels import runtime, workspace
from .base import Region
from .nodes import estimate, same

CROWDED = 4  # Stock holds up to three tensors of the logits' size, so a quarter of the card's memory is too much.
MAX_DEPTH = 4096
MAX_SECOND_PASS_DEPTH = 1024
UNREPEATED = 3  # how much more the host takes where `kernels/tape.py` cannot repeat its work


class Limits(NamedTuple):
    """The least at which the op repays its cost to the host, and the passes over `x` and the weight that it adds."""

    traffic: int  # Stock's time goes as `logits * (depth + traffic)`, which is called the work.
    work: int
    logits: int
    side: int
    rows: int  # for each 1024 of depth
    columns: int  # likewise


FORWARD = Limits(512, 5 << 37, 1 << 28, 1024, 512, 8192)
TRAINING = Limits(256, 3 << 38, 1 << 29, 2048, 2048, 16384)


class Work(NamedTuple):
    weight: Tensor  # or its transpose
    dtype: torch.dtype
    sizes: tuple[Any, Any, Any]  # rows, columns, depth
    trained: list[str]
    recomputes: str | None  # why the backward would recompute the logits
    dense: bool  # whether their gradient is more than a multiple of the softmax and one entry
    writes_logits: bool
    budget: int | None


def crowds_memory(work: Work) -> Any:
    """Whether the logits are too large to hold, whatever avoiding that costs. The answer may be symbolic."""
    limit, (rows, columns, _) = runtime.hardware(work.weight.device).memory // CROWDED, work.sizes
    saves = bool(work.trained) or not work.writes_logits
    return saves and rows * columns * work.dtype.itemsize > min(limit, work.budget or limit)


def _conditions(work: Work) -> dict[str, Any]:
    """Each must hold, or its key is why the op may be slower."""
    (rows, columns, depth), limits = work.sizes, TRAINING if work.trained else FORWARD
    *pitches, step = sorted(work.weight.stride(), key=lambda stride: same(stride, 1))
    irregular = bool(work.trained) and (work.dtype == torch.float16 or "scalars" in work.trained)
    margin = UNREPEATED if irregular or not isinstance(rows, int) else 1
    chunk_rows = workspace.checked(work.budget) // (columns * work.dtype.itemsize)
    few_chunks = 8 * rows <= 7 * workspace.NARROW_CHUNKS * chunk_rows  # An eighth is left for the other buffers.
    logits = f"{estimate(rows)} x {estimate(columns)} logits"
    return {
        f"the backward would recompute the logits, which is one GEMM more than stock's: {work.recomputes}": (
            work.recomputes is None
        ),
        "without a backward, writing the logits leaves nothing to save": bool(work.trained) or not work.writes_logits,
        "the kernels are known to keep up with cuBLAS only in 16-bit dtypes on Hopper GPUs": (
            work.dtype != torch.float32 and runtime.hardware(work.weight.device).hopper
        ),
        "the weight's rows are not contiguous and 16-byte aligned": (
            same(step, 1) & _all([pitch % 8 == 0 for pitch in (*pitches, work.weight.storage_offset())])
        ),
        f"at a depth of {estimate(depth)} the GEMMs dominate, and cuBLAS may be ahead": (
            depth <= (MAX_SECOND_PASS_DEPTH if irregular or work.dense else MAX_DEPTH)
        ),
        f"{logits} may be too few to repay the cost of calling the op": (
            (rows * columns >= limits.logits) & (rows * columns * (depth + limits.traffic) >= limits.work * margin)
        ),
        f"{logits} are so narrow that the passes over x and the weight may cost too much": (
            _all([rows >= limits.side, rows * 1024 >= limits.rows * depth])
            & _all([columns >= limits.side, columns * 1024 >= limits.columns * depth])
        ),
        f"{logits} take so many chunks that summing the weight's gradient in fp32 may cost too much": (
            "weight" not in work.trained or few_chunks | (depth <= chunk_rows)
        ),
    }


def _all(conditions: list[Any]) -> Any:
    return functools.reduce(operator.and_, conditions)


def objection(work: Work, region: Region, sharing: str | None, frees_memory: bool) -> str | None:
    """One guard covers the verdict, so that dynamic shapes recompile only when it changes."""
    if None in map(estimate, work.sizes):
        return "the logits' size depends on data"
    conditions = {f"{sharing}, so their GEMM would run twice": sharing is None} | _conditions(work)
    if region.assume(_all(list(conditions.values())) | (frees_memory and crowds_memory(work))):
        return None
    return next(reason for reason, holds in conditions.items() if not Region().assume(holds))
