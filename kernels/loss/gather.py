"""The kernels before the loss's GEMMs, which move the active rows to the front."""

import triton
import triton.language as tl

from ..gemm.blocks import Strided, load_entries
from ..gemm.portable import widen
from ..numerics import narrow
from .epilogues import transform_at
from .spec import Known
from .table import (
    GRAD,
    INDEX,
    LOG_P,
    LOG_SUM,
    PICKED,
    ROWS,
    SCALE,
    SHIFT,
    SLOPE,
    Pitched,
    RowResults,
    Table,
    Vectors,
    active_rows,
    padded,
    softmax_and_target_factors,
)

# A kept row's gradient must be a multiple of the row, so the softmax gets at least this share of the target's factor.
LEAST_SOFTMAX = tl.constexpr(1e-9)


@triton.jit(do_not_specialize=["rows", "programs"])
def order_rows(
    active: "tl.tensor | None",
    order: tl.tensor,
    found: tl.tensor,
    arrivals: tl.tensor,
    zero: "tl.tensor | None",
    rows: int,
    programs: int,
    BLOCK: tl.constexpr,
) -> None:
    """List the active rows, in order, and then the others. Clearing `arrivals` and `zero` here saves two launches."""
    if zero is not None:
        tl.store(zero, 0.0)
    for first in range(0, programs, BLOCK):
        tl.store(arrivals + first + tl.arange(0, BLOCK), 0, first + tl.arange(0, BLOCK) < programs)
    count = 0
    for first in range(0, rows, BLOCK):
        row = first + tl.arange(0, BLOCK)
        chosen = row < rows
        if active is not None:
            chosen &= tl.load(active + row, row < rows, other=0) != 0
        before = count + tl.cumsum(chosen.to(tl.int32), 0) - chosen.to(tl.int32)
        tl.store(order + tl.where(chosen, before, rows - 1 - (row - before)), row, row < rows)
        count += tl.sum(chosen.to(tl.int32))
    tl.store(found, count)


@triton.jit
def _clear_inactive(
    results: RowResults, source: tl.tensor, inactive: tl.tensor, rows: tl.tensor, depth: int, BLOCK: tl.constexpr
) -> None:
    if results.statistics is not None:
        for i in tl.static_range(GRAD):
            tl.store(results.statistics + i * rows.to(tl.int64) + source, 0.0, inactive)
    if results.argmax is not None:
        tl.store(results.argmax + source, 0, inactive)
    if results.factors is not None:
        for i in tl.static_range(2):
            tl.store(results.factors + i * rows.to(tl.int64) + source, 0.0, inactive)
    if results.grad_x is not None:
        for first in range(0, depth, BLOCK):
            at = first + tl.arange(0, BLOCK)[None, :]
            tl.store(results.grad_x + source[:, None] * depth + at, 0.0, inactive[:, None] & (at < depth))


@triton.jit
def _resume(kept: Pitched, known: Known, place: tl.tuple, rows: tl.tensor) -> tl.tensor:
    """Make kept rows the product's gradient but for a factor, which is returned. That takes one store a row."""
    row, source, target, live = place
    plane, grads = rows.to(tl.int64), known.grads + source
    soft, hard = softmax_and_target_factors(
        (tl.load(grads + LOG_SUM * plane), tl.load(grads + PICKED * plane), tl.load(grads + LOG_P * plane))
    )
    unit, slope = tl.load(known.factors + source), tl.load(known.factors + plane + source)
    lopsided = tl.abs(soft) <= tl.abs(hard) * LEAST_SOFTMAX
    ratio = tl.where(lopsided, 1 / LEAST_SOFTMAX, tl.div_rn(hard, soft))  # No underflow of a tiny gradient upsets this.
    exact = (tl.exp(tl.load(known.statistics + LOG_P * plane + source)) + ratio) * slope / unit
    entry = narrow(exact, kept.data.dtype.element_ty)
    tl.store(kept.data + row.to(tl.int64) * kept.pitch + target, entry, live)
    scale = tl.where(lopsided, hard * LEAST_SOFTMAX, soft) * unit
    # This entry weighs as much as all the others, so they take its rounding error.
    scale *= tl.where(tl.abs(exact) > 1e-30, exact / entry.to(tl.float32), 1.0)
    return tl.where(live, scale, 0.0)


@triton.jit(do_not_specialize=["chunk_rows", "rows"], debug=True)  # `debug` keeps the assertion.
def gather_rows(
    x: Strided,
    ws: tl.tuple,
    gathered: "Pitched | None",
    chunk: Table,
    chunk_rows: int,
    vectors: Vectors,
    index: "tl.tensor | None",
    known: Known,
    kept: "Pitched | None",
    results: RowResults,
    rows: tl.tensor,
    EVERY_ROW: tl.constexpr,
    TRANSFORM: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Copy the active rows of `x`, or `EVERY_ROW`, and write zeros to the `results` of the other `chunk_rows`.

    The table gets the rows' indexed logits, or in the backward what is `known` of them. Where their exponentials were
    `kept`, it and the copy get the factor that those lack.
    """
    _, _, _, order, table, pitch = chunk
    columns, depth = ws[0].rows, x.columns
    active, row = active_rows(chunk), tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    if (tl.program_id(0) + 1) * ROWS > active:
        inactive = (row >= active) & (row < chunk_rows)
        _clear_inactive(results, tl.load(order + row, inactive).to(tl.int64), inactive, rows, depth, BLOCK)
    copied = chunk_rows if EVERY_ROW else active
    if tl.program_id(0) * ROWS >= padded(copied):
        return
    of, source, live = table + row, tl.load(order + tl.minimum(row, copied - 1)).to(tl.int64), row < active
    target = tl.zeros((ROWS,), tl.int64)
    if index is not None:
        target = tl.load(index + source, live, other=0)
        tl.device_assert((target >= 0) & (target < columns), "inductor_ext: a target is outside the vocabulary")
        target = tl.minimum(tl.maximum(target, 0), columns - 1)
    tl.store(of + INDEX * pitch, target.to(tl.int32).to(tl.float32, bitcast=True))
    if kept is not None:
        scale = _resume(kept, known, (row, source, target, live), rows)
        tl.store(of + SCALE * pitch, scale)
    u = tl.zeros((ROWS,), tl.float32)
    if gathered is not None:
        for first in range(0, depth, BLOCK):
            at = first + tl.arange(0, BLOCK)[None, :]
            values = tl.load(
                x.data + source[:, None] * x.row_stride + at.to(tl.int64) * x.column_stride, at < depth, other=0.0
            )
            if kept is not None:
                values = narrow(tl.where(live[:, None], values.to(tl.float32) * scale[:, None], 0.0), values.dtype)
            tl.store(gathered.data + row.to(tl.int64)[:, None] * gathered.pitch + at, values, at < depth)
            if known.grads is None:
                weights = load_entries(ws[0], (), target[:, None], at)
                if len(ws) > 1:
                    further = load_entries(ws[1], (), target[:, None], tl.maximum(at - ws[0].columns, 0))
                    weights = tl.where(at < ws[0].columns, weights, further)
                u += tl.sum(widen(values, PRECISION) * widen(weights, PRECISION), 1)
    if known.grads is None:
        if vectors.bias is not None:
            u += tl.load(vectors.bias + target).to(tl.float32)
        HALF: tl.constexpr = x.data.dtype.element_ty != tl.float32
        z, slope = transform_at(TRANSFORM, u, vectors, source, target, HALF)[:2]
        tl.store(of + PICKED * pitch, z)
        tl.store(of + SHIFT * pitch, tl.where(tl.abs(z) < 1e6, z, 0.0))
        tl.store(of + SLOPE * pitch, slope)
        if results.factors is not None:
            tl.store(results.factors + source, 0.0, live)
            tl.store(results.factors + rows + source, slope, live)
    elif kept is None:
        for i in tl.static_range(GRAD):
            slot = i * rows.to(tl.int64) + source
            tl.store(of + i * pitch, tl.load(known.statistics + slot))
            tl.store(of + (GRAD + i) * pitch, tl.load(known.grads + slot, live, other=0.0))
