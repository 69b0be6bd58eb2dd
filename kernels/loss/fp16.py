"""An fp16 forward computes gradients before the loss scale is known, so it scales each chunk's for itself."""

import triton
import triton.language as tl

from ..numerics import finite_or_zero
from .table import ENTROPY, GRAD, SCALE, STEEPEST, WEIGHTED, Table, active_rows

LARGEST = tl.constexpr(2.0**14)


@triton.jit
def fit_fp16(
    chunk: Table, class_weight: "tl.tensor | None", columns: int, undo: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """Scale the table's gradients so that the product's gradient fills fp16's range, and write what undoes that."""
    active, pitch, lane, heaviest = active_rows(chunk), chunk.pitch, tl.arange(0, BLOCK), 1.0
    if class_weight is not None:
        weights = tl.zeros((BLOCK,), tl.float32)
        for first in range(0, columns, BLOCK):
            weights = tl.maximum(weights, tl.abs(tl.load(class_weight + first + lane, first + lane < columns, other=0)))
        heaviest = tl.max(weights)
    bounds = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, active, BLOCK):
        of, live, total = chunk.data + first + lane, first + lane < active, tl.zeros((BLOCK,), tl.float32)
        for i in tl.static_range(GRAD):
            size = tl.abs(tl.load(of + (GRAD + i) * pitch, live, other=0.0))
            if i == WEIGHTED:
                size *= heaviest
            if i == ENTROPY:
                entropy = tl.load(of + ENTROPY * pitch, live, other=0.0)
                size *= 1 + tl.where(entropy == entropy, entropy, 0.0)
            total += size
        total *= tl.load(of + STEEPEST * pitch, live, other=0.0)
        bounds = tl.maximum(bounds, finite_or_zero(tl.where(total == total, total, 0.0)))
    factor = tl.maximum(tl.max(bounds) / LARGEST, 1e-30)
    tl.store(undo, factor)
    for first in range(0, active, BLOCK):
        of, live = chunk.data + first + lane, first + lane < active
        for i in tl.static_range(GRAD):
            tl.store(of + (GRAD + i) * pitch, tl.load(of + (GRAD + i) * pitch, live) / factor, live)
        tl.store(of + SCALE * pitch, factor, live)
