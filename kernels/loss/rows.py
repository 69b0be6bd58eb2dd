"""The kernel after the loss's first GEMM, which does a little work for each row."""

import triton
import triton.language as tl

from ..formula.evaluation import in_triton
from ..numerics import INF, finite_or_zero, less_maximum, narrow
from .epilogues import exponential, is_near, transform_at
from .table import (
    GRAD,
    INDEX,
    LOG_P,
    LOG_SUM,
    NEEDS_RESCALE,
    PICKED,
    ROW_PADDING,
    ROWS,
    SCALE,
    SHIFT,
    SLOPE,
    STEEPEST,
    TOP,
    Pitched,
    RowResults,
    Table,
    Vectors,
    active_rows,
    padded,
    softmax_and_target_factors,
    statistics_gradients,
)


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
    chunk_logits: Pitched,
    chunk: Table,
    active: tl.tensor,
    vectors: Vectors,
    terms: "tl.tensor | None",
    results: RowResults,
    rows: tl.tensor,
    tiles: int,
    TRANSFORM: tl.constexpr,
    OBJECTIVE: tl.constexpr,
    TERMS: tl.constexpr,
    STORES: tl.constexpr,
    PLANES: tl.constexpr,
    HALF: tl.constexpr,
    WIDTH: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    """Reduce the tiles' statistics in a fixed order, and differentiate the objective by the results."""
    _, _, height, order, table, pitch = chunk
    statistics, argmax, _, _ = results
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    inside, of, plane = row < active, table + row, tiles * height
    row_shift, target = tl.load(of + SHIFT * pitch), tl.load(of + INDEX * pitch).to(tl.int32, bitcast=True)

    top, zeros = tl.full((ROWS,), -INF, tl.float32), tl.zeros((ROWS,), tl.float32)
    total, weighted, moment, far_strips, steepest = zeros, zeros, zeros, zeros, zeros
    best, first_nan = tl.zeros((ROWS,), tl.int32), tl.full((ROWS,), 2**31 - 1, tl.int32)
    for first in range(0, tiles, TILES):
        tile = first + tl.arange(0, TILES)[:, None]
        slot, real = partials + tile * height + row[None, :], (tile < tiles) & inside[None, :]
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
        if STORES.exponentials:
            far_strips += tl.sum(tl.where(is_near(tops, row_shift[None, :]), 0.0, 1.0), 0)
        total = total * old + tl.sum(totals * new, 0)
        top = new_top

    source = tl.load(order + row, inside, other=0)
    if not STORES.products:
        slot = partials + target // WIDTH * height + row
        picked = tl.load(of + PICKED * pitch)
        if HALF:
            picked = _agree_with_tile(picked, tl.load(slot, inside), tl.load(slot + plane, inside))
    else:
        u = tl.load(chunk_logits.data + row.to(tl.int64) * chunk_logits.pitch + target, inside).to(tl.float32)
        picked = transform_at(TRANSFORM, u, vectors, source, target, HALF)[0]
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
        tl.store(of + STEEPEST * pitch, steepest)
    if STORES.exponentials:
        tl.store(of + NEEDS_RESCALE * pitch, far_strips)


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
    active: tl.tensor,
    factors: "tl.tensor | None",
    sizes: tl.tuple,
    WIDTH: tl.constexpr,
    TILES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Make a row of exponentials the product's gradient but for a factor, which goes to the table and the row of `x`.

    That takes one store, at the index. Only a row with a strip that could not use the row's shift is rewritten. With
    `factors`, the gradient is not known yet: the row is then the softmax's, and its entry at the index is 0.
    """
    _, _, height, order, table, pitch = chunk
    columns, depth = sizes
    dtype: tl.constexpr = chunk_logits.data.dtype.element_ty
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    of, line, live = table + row, chunk_logits.data + row.to(tl.int64) * chunk_logits.pitch, row < active
    top, log_sum, row_shift = tl.load(of + TOP * pitch), tl.load(of + LOG_SUM * pitch), tl.load(of + SHIFT * pitch)
    if factors is None:
        soft, hard = softmax_and_target_factors(statistics_gradients(of, pitch))
        at_index = (soft * tl.exp(tl.load(of + LOG_P * pitch)) + hard) * tl.load(of + SLOPE * pitch)
    else:
        soft, at_index = tl.full((ROWS,), 1.0, tl.float32), tl.zeros((ROWS,), tl.float32)
    scale = soft * tl.exp(-log_sum) / exponential(top, row_shift)
    folds = live & (tl.load(of + NEEDS_RESCALE * pitch) == 0) & ((at_index == 0) | (tl.abs(at_index / scale) < 1e25))
    rewritten = live & ~folds
    if tl.max(rewritten.to(tl.int32)) == 1:
        for first in range(0, tl.cdiv(columns, WIDTH), TILES):
            tile = first + tl.arange(0, TILES)[None, :]
            tops = tl.load(partials + tile * height + row[:, None], (tile * WIDTH < columns) & live[:, None], other=0.0)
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
    if (
        factors is not None
    ):  # Only a row whose softmax is NaN could have a factor of 0, which would mark it as not kept.
        tl.store(factors + tl.load(order + row, live), tl.where(scale == 0, 1.0, scale), live)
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
    vectors: Vectors,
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
    STRIPS: tl.constexpr,
) -> None:
    """All that follows the first GEMM, row by row. A strip is `WIDTH` columns, and `STRIPS` are merged at a time."""
    active, first = active_rows(chunk), tl.program_id(0) * ROWS
    if first < active:
        _merge(
            partials,
            chunk_logits,
            chunk,
            active,
            vectors,
            terms,
            results,
            rows,
            strips,
            TRANSFORM,
            OBJECTIVE,
            TERMS,
            STORES,
            PLANES,
            HALF,
            WIDTH,
            STRIPS,
        )
    if STORES.exponentials:
        columns, _ = sizes
        if active < padded(active):
            _clear_padding(chunk_logits, active, columns)
        tl.debug_barrier()  # Other threads wrote these rows of the table.
        if first < padded(active):
            _fold(chunk_logits, gathered, partials, chunk, active, results.factors, sizes, WIDTH, 1024 // WIDTH, 512)
