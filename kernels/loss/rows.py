"""The kernels around the loss's GEMMs, which do a little work for each row."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..formula.evaluation import in_triton
from ..gemm import widen
from ..numerics import INF, finite_or_zero, less_maximum, narrow
from .epilogues import exponential, is_near, scalar_count, transform
from .spec import Known
from .table import (
    GRAD,
    INDEX,
    LOG_P,
    LOG_SUM,
    NEEDS_RESCALE,
    PICKED,
    ROW_PADDING,
    SCALE,
    SHIFT,
    SLOPE,
    STEEPEST,
    TOP,
    Pitched,
    Table,
    Vectors,
    padded,
    softmax_and_target_factors,
    statistics_gradients,
)

ROWS = tl.constexpr(8)  # for each program
COUNT_PITCH = tl.constexpr(4)  # keeps each chunk's count 16-byte aligned, so that one compiled kernel serves them all


class Strided(NamedTuple):
    data: Any
    row_stride: Any
    column_stride: Any


class RowResults(NamedTuple):
    """The results that have something for each row. Any may be None."""

    statistics: Any
    argmax: Any
    grad_x: Any


@triton.jit(do_not_specialize=["rows", "chunk_rows"])
def order_rows(
    active: "tl.tensor | None",
    order: tl.tensor,
    counts: tl.tensor,
    zero: "tl.tensor | None",
    rows: int,
    chunk_rows: int,
    BLOCK: tl.constexpr,
) -> None:
    """List the active rows, in order, and then the others. Count the active ones in each chunk of that list."""
    if zero is not None:  # This saves a launch.
        tl.store(zero, 0.0)
    found = 0
    for first in range(0, rows, BLOCK):
        row = first + tl.arange(0, BLOCK)
        chosen = row < rows
        if active is not None:
            chosen &= tl.load(active + row, row < rows, other=0) != 0
        before = found + tl.cumsum(chosen.to(tl.int32), 0) - chosen.to(tl.int32)
        tl.store(order + tl.where(chosen, before, rows - 1 - (row - before)), row, row < rows)
        found += tl.sum(chosen.to(tl.int32))
    for chunk in range(tl.cdiv(rows, chunk_rows)):
        tl.store(counts + chunk * COUNT_PITCH, tl.minimum(tl.maximum(found - chunk * chunk_rows, 0), chunk_rows))


@triton.jit
def _clear_inactive(
    results: RowResults, source: tl.tensor, inactive: tl.tensor, rows: tl.tensor, depth: int, BLOCK: tl.constexpr
) -> None:
    if results.statistics is not None:
        for i in tl.static_range(GRAD):
            tl.store(results.statistics + i * rows.to(tl.int64) + source, 0.0, inactive)
    if results.argmax is not None:
        tl.store(results.argmax + source, 0, inactive)
    if results.grad_x is not None:
        for first in range(0, depth, BLOCK):
            at = first + tl.arange(0, BLOCK)[None, :]
            tl.store(results.grad_x + source[:, None] * depth + at, 0.0, inactive[:, None] & (at < depth))


@triton.jit(do_not_specialize=["chunk_rows", "rows"], debug=True)  # `debug` keeps the assertion.
def gather_rows(
    x: Strided,
    w: Strided,
    gathered: Pitched,
    chunk: Table,
    chunk_rows: int,
    sizes: tl.tuple,
    vectors: Vectors,
    index: "tl.tensor | None",
    known: "Known | None",
    results: RowResults,
    rows: tl.tensor,
    EVERY_ROW: tl.constexpr,
    TRANSFORM: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Copy the active rows of `x`, or `EVERY_ROW`, and write zeros to the others' `results`.

    The table gets the rows' indexed logits, or in the backward what is `known` of them.
    """
    count, order, table, pitch = chunk
    columns, depth = sizes
    active, row = tl.load(count), tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    if (tl.program_id(0) + 1) * ROWS > active:
        inactive = (row >= active) & (row < chunk_rows)
        _clear_inactive(results, tl.load(order + row, inactive).to(tl.int64), inactive, rows, depth, BLOCK)
    copied = chunk_rows if EVERY_ROW else active
    if tl.program_id(0) * ROWS >= padded(copied):
        return
    of, source = table + row, tl.load(order + tl.minimum(row, copied - 1)).to(tl.int64)
    target = tl.zeros((ROWS,), tl.int64)
    if index is not None:
        target = tl.load(index + source, row < active, other=0)
        tl.device_assert((target >= 0) & (target < columns), "inductor_ext: a target is outside the vocabulary")
        target = tl.minimum(tl.maximum(target, 0), columns - 1)
    tl.store(of + INDEX * pitch, target.to(tl.int32).to(tl.float32, bitcast=True))
    u = tl.zeros((ROWS,), tl.float32)
    for first in range(0, depth, BLOCK):
        at = first + tl.arange(0, BLOCK)[None, :]
        values = tl.load(
            x.data + source[:, None] * x.row_stride + at.to(tl.int64) * x.column_stride, at < depth, other=0.0
        )
        tl.store(gathered.data + row.to(tl.int64)[:, None] * gathered.pitch + at, values, at < depth)
        if known is None:
            weights = tl.load(
                w.data + target[:, None] * w.row_stride + at.to(tl.int64) * w.column_stride, at < depth, other=0.0
            )
            u += tl.sum(widen(values, PRECISION) * widen(weights, PRECISION), 1)
    if known is None:
        if vectors.bias is not None:
            u += tl.load(vectors.bias + target).to(tl.float32)
        HALF: tl.constexpr = x.data.dtype.element_ty != tl.float32
        z, slope = transform(TRANSFORM, u, vectors.scalars, scalar_count(TRANSFORM), HALF)[:2]
        tl.store(of + PICKED * pitch, z)
        tl.store(of + SHIFT * pitch, tl.where(tl.abs(z) < 1e6, z, 0.0))
        tl.store(of + SLOPE * pitch, slope)
    else:
        for i in tl.static_range(GRAD):
            slot = i * rows.to(tl.int64) + source
            tl.store(of + i * pitch, tl.load(known.statistics + slot))
            tl.store(of + (GRAD + i) * pitch, tl.load(known.grads + slot, row < active, other=0.0))


@triton.jit
def _agree_with_tile(picked: tl.tensor, top: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Take the tile's own value for a picked logit that dominates it.

    `gather_rows` sums in another order than the GEMM. With 16-bit inputs, that matters only where the target's
    probability is near 1. In fp32 the tile always provides the logit.
    """
    slack = 0.4 + tl.abs(finite_or_zero(top)) * 1e-4
    return tl.where((picked > top) | (picked - top > tl.log(total) - slack), top, picked)


@triton.jit
def _merge(
    partials: tl.tensor,
    chunk_logits: "Pitched | None",
    chunk: Table,
    scalars: "tl.tensor | None",
    terms: "tl.tensor | None",
    results: RowResults,
    rows: tl.tensor,
    tiles: int,
    TRANSFORM: tl.constexpr,
    OBJECTIVE: tl.constexpr,
    TERMS: tl.constexpr,
    PLANES: tl.constexpr,
    HALF: tl.constexpr,
    WIDTH: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    """Reduce the tiles' statistics in a fixed order, and differentiate the objective by the results."""
    active, order, table, pitch = chunk
    statistics, argmax, _ = results
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    inside, of, plane = row < active, table + row, tiles * pitch
    row_shift, target = tl.load(of + SHIFT * pitch), tl.load(of + INDEX * pitch).to(tl.int32, bitcast=True)

    top, zeros = tl.full((ROWS,), -INF, tl.float32), tl.zeros((ROWS,), tl.float32)
    total, weighted, moment, far_strips, steepest = zeros, zeros, zeros, zeros, zeros
    best, first_nan = tl.zeros((ROWS,), tl.int32), tl.full((ROWS,), 2**31 - 1, tl.int32)
    for first in range(0, tiles, TILES):
        tile = first + tl.arange(0, TILES)[:, None]
        slot, real = partials + tile * pitch + row[None, :], (tile < tiles) & inside[None, :]
        tops, totals = tl.load(slot, real, other=-INF), tl.load(slot + plane, real, other=0.0)
        new_top = tl.maximum(top, tl.max(tops, 0))
        shift = finite_or_zero(new_top)
        old, new = tl.exp(top - shift), tl.exp(tops - shift[None, :])
        if PLANES.weighted:
            weighted += tl.sum(tl.load(slot + PLANES.weighted * plane, real, other=0.0), 0)
        if PLANES.entropy:  # the sum of `exp(z - top) * (z - top)`
            moments = tl.load(slot + PLANES.entropy * plane, real, other=0.0) * new
            moments += tl.where(tops > -INF, (tops - shift[None, :]) * (totals * new), 0.0)
            moment = moment * old + (finite_or_zero(top) - shift) * (total * old) + tl.sum(moments, 0)
        if PLANES.argmax:
            columns = tile * WIDTH + tl.load(slot + PLANES.argmax * plane, real, other=0.0).to(tl.int32)
            best = tl.where(new_top > top, tl.min(tl.where(tops == new_top[None, :], columns, 2**31 - 1), 0), best)
            first_nan = tl.minimum(first_nan, tl.min(tl.where(totals != totals, columns, 2**31 - 1), 0))
        if PLANES.steepest:
            steepest = tl.maximum(steepest, tl.max(tl.load(slot + PLANES.steepest * plane, real, other=0.0), 0))
        if OBJECTIVE is not None:
            far_strips += tl.sum(tl.where(is_near(tops, row_shift[None, :]), 0.0, 1.0), 0)
        total = total * old + tl.sum(totals * new, 0)
        top = new_top

    if chunk_logits is None:
        slot = partials + target // WIDTH * pitch + row
        picked = tl.load(of + PICKED * pitch)
        if HALF:
            picked = _agree_with_tile(picked, tl.load(slot, inside), tl.load(slot + plane, inside))
    else:
        u = tl.load(chunk_logits.data + row.to(tl.int64) * chunk_logits.pitch + target, inside).to(tl.float32)
        picked = transform(TRANSFORM, u, scalars, scalar_count(TRANSFORM), HALF)[0]
    tl.debug_barrier()  # Several warps hold each row, and all must have read the table before one writes it.
    top, log_sum = tl.where(total == total, top, total), tl.log(total)
    values = (
        top,
        log_sum,
        picked,
        less_maximum(picked, top) - log_sum,
        weighted,
        log_sum - moment / total if PLANES.entropy else zeros,
    )
    source = tl.load(order + row, inside)
    for i in tl.static_range(GRAD):
        tl.store(statistics + i * rows.to(tl.int64) + source, values[i], inside)
        tl.store(of + i * pitch, values[i])
    if PLANES.argmax:
        tl.store(argmax + source, tl.where(total == total, best, first_nan), inside)
    if OBJECTIVE is not None:
        for i in tl.static_range(TERMS):
            values += (tl.load(terms + i * rows.to(tl.int64) + source, inside),)  # type: ignore[assignment]
        slopes = in_triton(OBJECTIVE, values, False)
        for i in tl.static_range(GRAD):
            tl.store(of + (GRAD + i) * pitch, slopes[i])
        tl.store(of + NEEDS_RESCALE * pitch, far_strips)
        tl.store(of + STEEPEST * pitch, steepest)


@triton.jit
def _clear_padding(chunk_logits: Pitched, active: tl.tensor, columns: int) -> None:
    """Zero the rows past the count. All programs take part, as one alone would keep the GPU waiting."""
    WIDTH: tl.constexpr = 128
    row = active + tl.arange(0, ROW_PADDING)[:, None]
    for first in range(tl.program_id(0) * WIDTH, columns, tl.num_programs(0) * WIDTH):
        column = first + tl.arange(0, WIDTH)[None, :]
        tl.store(
            chunk_logits.data + row.to(tl.int64) * chunk_logits.pitch + column,
            0.0,
            (row < padded(active)) & (column < columns),
        )


@triton.jit
def _fold(
    chunk_logits: Pitched,
    gathered: "Pitched | None",
    partials: tl.tensor,
    chunk: Table,
    sizes: tl.tuple,
    WIDTH: tl.constexpr,
    TILES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Make a row of exponentials the product's gradient but for a factor, which goes to the table and the row of `x`.

    That takes one store, at the index. Only a row with a strip that could not use the row's shift is rewritten.
    """
    active, _, table, pitch = chunk
    columns, depth = sizes
    dtype: tl.constexpr = chunk_logits.data.dtype.element_ty
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    of, line, live = table + row, chunk_logits.data + row.to(tl.int64) * chunk_logits.pitch, row < active
    top, log_sum, row_shift = tl.load(of + TOP * pitch), tl.load(of + LOG_SUM * pitch), tl.load(of + SHIFT * pitch)
    soft, hard = softmax_and_target_factors(statistics_gradients(of, pitch))
    at_index = (soft * tl.exp(tl.load(of + LOG_P * pitch)) + hard) * tl.load(of + SLOPE * pitch)
    scale = soft * tl.exp(-log_sum) / exponential(top, row_shift)
    folds = live & (tl.load(of + NEEDS_RESCALE * pitch) == 0) & ((at_index == 0) | (tl.abs(at_index / scale) < 1e25))
    rewritten = live & ~folds
    if tl.max(rewritten.to(tl.int32)) == 1:
        for first in range(0, tl.cdiv(columns, WIDTH), TILES):
            tile = first + tl.arange(0, TILES)[None, :]
            tops = tl.load(partials + tile * pitch + row[:, None], (tile * WIDTH < columns) & live[:, None], other=0.0)
            unit = exponential(tops, tl.where(is_near(tops, row_shift[:, None]), row_shift[:, None], tops))
            factor = soft[:, None] / unit * tl.exp(tops - top[:, None] - log_sum[:, None])
            factor = tl.where(tops != -INF, factor, 0.0)
            column = tile[:, :, None] * WIDTH + tl.arange(0, WIDTH)[None, None, :]
            at, wanted = line[:, None, None] + column, (column < columns) & rewritten[:, None, None]
            values = tl.load(at, wanted, other=0.0).to(tl.float32)
            tl.store(at, narrow(values * factor[:, :, None], dtype), wanted)
        tl.debug_barrier()
    scale = tl.where(folds, scale, 1.0)
    entry = narrow(tl.where(at_index == 0, 0.0, at_index / scale), dtype)
    tl.store(line + tl.load(of + INDEX * pitch).to(tl.int32, bitcast=True), entry, live)
    # This entry weighs as much as all the others, so they take its rounding error.
    scale = tl.where(tl.abs(entry.to(tl.float32)) > 1e-30, at_index / entry.to(tl.float32), scale)
    scale = tl.where(live, scale, 0.0)
    tl.store(of + SCALE * pitch, scale)
    if gathered is not None:
        for first in range(0, depth, BLOCK):
            lane = first + tl.arange(0, BLOCK)[None, :]
            pointers = gathered.data + row.to(tl.int64)[:, None] * gathered.pitch + lane
            scaled = tl.load(pointers, (lane < depth) & live[:, None], other=0.0).to(tl.float32) * scale[:, None]
            tl.store(pointers, narrow(scaled, dtype), lane < depth)


@triton.jit(do_not_specialize=["rows", "strips"])
def finish_rows(
    partials: tl.tensor,
    chunk_logits: "Pitched | None",
    gathered: "Pitched | None",
    chunk: Table,
    sizes: tl.tuple,
    scalars: "tl.tensor | None",
    terms: "tl.tensor | None",
    results: RowResults,
    rows: tl.tensor,
    strips: int,
    TRANSFORM: tl.constexpr,
    OBJECTIVE: tl.constexpr,
    TERMS: tl.constexpr,
    STORES: tl.constexpr,
    PLANES: tl.constexpr,
    HALF: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """All that follows the first GEMM, row by row. A strip is `WIDTH` columns."""
    active, first = tl.load(chunk.active), tl.program_id(0) * ROWS
    counted = Table(active, chunk.order, chunk.data, chunk.pitch)
    if first < active:
        products = chunk_logits if STORES.products else None
        _merge(
            partials,
            products,
            counted,
            scalars,
            terms,
            results,
            rows,
            strips,
            TRANSFORM,
            OBJECTIVE,
            TERMS,
            PLANES,
            HALF,
            WIDTH,
            256,
        )
    if STORES.exponentials:
        columns, _ = sizes
        if active < padded(active):
            _clear_padding(chunk_logits, active, columns)
        tl.debug_barrier()  # Other threads wrote these rows of the table.
        if first < padded(active):
            _fold(chunk_logits, gathered, partials, counted, sizes, WIDTH, 1024 // WIDTH, 512)
