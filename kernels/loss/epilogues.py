"""The kernels that work on tiles of logits: two epilogues for the GEMM of `x @ weight.T`."""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from ..formula.evaluation import in_triton, operand_count
from ..gemm import load_block, per_column, product, store_block, strips, tile_origin
from ..numerics import INF, INTERPRETED, LOG2_E, finite_or_zero, less_maximum, narrow
from .table import (
    ENTROPY,
    GRAD,
    INDEX,
    LOG_SUM,
    PICKED,
    SHIFT,
    TOP,
    WEIGHTED,
    Table,
    Vectors,
    active_rows,
    padded,
    softmax_and_target_factors,
    statistics_gradients,
)


class Access(NamedTuple):
    """How returned logits are stored."""

    vector: int  # how many of a row are sure to be aligned together
    strip: int  # A wider one would take a stage's shared memory, or give a thread more rows than it can address.

    @staticmethod
    def of(columns: int) -> "Access":
        vector = math.gcd(columns, 8)
        return Access(vector, 64 if vector >= 4 else 32)


@triton.constexpr_function
def scalar_count(transform: str) -> int:
    return int(operand_count(transform, -1)) - 2


@triton.jit
def transform(
    PROGRAM: tl.constexpr, u: tl.tensor, scalars: "tl.tensor | None", SCALARS: tl.constexpr, HALF: tl.constexpr
) -> tl.tuple:
    variables = (u,)
    for i in tl.static_range(SCALARS):
        variables += (tl.load(scalars + i),)  # type: ignore[assignment]
    return in_triton(PROGRAM, variables, HALF)


@triton.jit
def is_near(top: tl.tensor, row_shift: tl.tensor) -> tl.tensor:
    """Whether `exp(z - row_shift)` neither overflows nor loses what matters, in a tile whose largest logit is `top`."""
    return ((top - row_shift < 30) & (top - row_shift > -60)) | (top == -INF)


@triton.jit
def exponential(z: tl.tensor, shift: tl.tensor) -> tl.tensor:
    """`exp(z - shift)` times a factor that depends on `shift` alone, in one fused multiply-add and one `exp2`."""
    # The factor is the rounding of `shift * scale`. Where that would be too large, neighbouring floats are 32 or more
    # apart: only ties with the maximum count, under any scale near 1.
    scale = tl.where(tl.abs(shift) < 5e8, LOG2_E, 1.0)
    # The interpreter's `fma` rounds the product, at the size of the logits.
    return tl.exp2((z - shift) * scale if INTERPRETED else tl.fma(z, scale, -(shift * scale)))


@triton.jit
def _original_rows(order: tl.tensor, first_row: int, rows: int, ROWS: tl.constexpr) -> tl.tensor:
    """Negative past the last one."""
    row = first_row + tl.arange(0, ROWS)
    return tl.load(order + row, row < rows, other=-1)


@triton.jit
def _write_logits(
    u: tl.tensor,
    place: tl.tuple,
    scalars: "tl.tensor | None",
    logits: tl.tensor,
    PROGRAM: tl.constexpr,
    SCALARS: tl.constexpr,
    DTYPE: tl.constexpr,
    ACCESS: tl.constexpr,
) -> None:
    """The rows are scattered, which rules out TMA."""
    original, first_column, columns = place
    VECTOR: tl.constexpr = ACCESS.vector
    STRIP: tl.constexpr = ACCESS.strip
    columns = columns // VECTOR * VECTOR  # Triton itself notices only multiples of 16.
    parts = strips(u, STRIP)
    for i in tl.static_range(len(parts)):
        # Rounded as in eager. The strip then crosses shared memory in 16 bits, even if it is stored in 32.
        rounded = narrow(parts[i], DTYPE).to(tl.float32) if logits.dtype.element_ty != DTYPE else parts[i]
        shown = narrow(transform(PROGRAM, rounded, scalars, SCALARS, tl.float32 != DTYPE)[0], logits.dtype.element_ty)
        column = first_column + i * STRIP + tl.arange(0, STRIP)[None, :]
        at = logits + original.to(tl.int64)[:, None] * columns + column
        tl.store(at, shown, (original >= 0)[:, None] & (column < columns))


@triton.jit
def _with_bias(u: tl.tensor, bias: "tl.tensor | None", first_column: int, columns: int) -> tl.tensor:
    if bias is not None:
        u += per_column(bias, first_column, columns, u.shape[1])
    return u


@triton.jit
def _reduce_strip(
    u: tl.tensor,
    place: tl.tuple,
    chunk_logits: tl.tuple,
    chunk: Table,
    vectors: Vectors,
    outputs: tl.tuple,
    TRANSFORM: tl.constexpr,
    STORES: tl.constexpr,
    PLANES: tl.constexpr,
    DTYPE: tl.constexpr,
    RAGGED: tl.constexpr,
) -> None:
    first_row, first_column, columns, strip_count, active, row_shift = place
    _, _, height, _, table, pitch = chunk
    _, scalars, class_weight = vectors
    partials, column_sums = outputs
    HALF: tl.constexpr = tl.float32 != DTYPE
    row, lane = first_row + tl.arange(0, u.shape[0]), tl.arange(0, u.shape[1])[None, :]
    real = lane < columns - first_column if RAGGED else tl.full((), 1, tl.int1)
    slot, plane = partials + first_column // u.shape[1] * height + row, strip_count * height

    if STORES.products:  # The gradient is computed from the rounded product, so the statistics must be too.
        store_block(chunk_logits, first_row, first_column, u, False)
        u = narrow(u, DTYPE).to(tl.float32)
    values = transform(TRANSFORM, u, scalars, scalar_count(TRANSFORM), HALF)
    z, slope = values[0], values[1]
    if not HALF:  # Under a large common offset, a logit that was summed in another order would spoil the gradient.
        index = tl.load(table + INDEX * pitch + row).to(tl.int32, bitcast=True) - first_column
        picked = tl.sum(tl.where(lane == index[:, None], z, 0.0), 1)
        tl.store(table + PICKED * pitch + row, picked, (index >= 0) & (index < u.shape[1]))
    if column_sums is not None:
        sums, which = tl.sum(tl.where(row[:, None] < active, z, 0.0), 0), first_column + tl.arange(0, u.shape[1])
        tl.store(column_sums + (first_row // u.shape[0]).to(tl.int64) * columns + which, sums, which < columns)
    if PLANES.weighted:
        weights = per_column(class_weight, first_column, columns, u.shape[1])
        tl.store(slot + PLANES.weighted * plane, tl.sum(tl.where(real, z * weights, 0.0), 1))
    if PLANES.steepest:
        tl.store(slot + PLANES.steepest * plane, tl.max(tl.where(real, tl.abs(slope), tl.zeros_like(z)), 1))

    z = tl.where(real, z, -INF)
    top = tl.max(z, 1)
    own = finite_or_zero(top)
    shift = own
    if STORES.exponentials:
        shift = tl.where(is_near(top, row_shift), row_shift, own)
        own = tl.where(top == -INF, row_shift, own)
    e = exponential(z, shift[:, None])
    if STORES.exponentials:
        store_block(chunk_logits, first_row, first_column, e * slope, False)
    # An exact division by the maximum's own term keeps the sum at 1 or more, so that no loss is negative.
    unit = exponential(own, shift)
    total = tl.div_rn(tl.sum(e, 1), unit)
    tl.store(slot, top)
    tl.store(slot + plane, total)
    if PLANES.entropy:
        moment = tl.sum(tl.where(real, e * less_maximum(z, own[:, None]), 0.0), 1)
        tl.store(slot + PLANES.entropy * plane, moment / unit)
    if PLANES.argmax:  # As in eager, a NaN counts as the largest value, and the first of equals wins.
        best = tl.where((total == total)[:, None], z == top[:, None], z != z)
        tl.store(slot + PLANES.argmax * plane, tl.min(tl.where(best, lane, u.shape[1] - 1), 1).to(tl.float32))


@triton.jit(do_not_specialize=["all_rows"])
def statistics_tiles(
    x: tl.tensor,
    x_layout: tl.tuple,
    w: tl.tensor,
    w_layout: tl.tuple,
    chunk_logits: "tl.tensor | None",
    chunk_layout: tl.tuple,
    chunk: Table,
    all_rows: "int | None",
    sizes: tl.tuple,
    vectors: Vectors,
    outputs: tl.tuple,
    logits: "tl.tensor | None",
    TRANSFORM: tl.constexpr,
    LOGITS: tl.constexpr,
    ACCESS: tl.constexpr,
    STORES: tl.constexpr,
    PLANES: tl.constexpr,
    DTYPE: tl.constexpr,
    RAGGED: tl.constexpr,
    STRIP: tl.constexpr,
    TILE: tl.constexpr,
    PRECISION: tl.constexpr,
    FLATTEN: tl.constexpr,
) -> None:
    """Reduce each strip's rows. The returned `logits` are written for `all_rows`, active or not."""
    _, _, _, order, table, pitch = chunk
    columns, depth = sizes
    SCALARS: tl.constexpr = scalar_count(TRANSFORM)
    # What is loaded before the product has a copy for each stage, and narrow stores give a thread many rows.
    EARLY: tl.constexpr = ACCESS.vector == 8
    active, across, steps = active_rows(chunk), tl.cdiv(columns, TILE.columns), tl.cdiv(depth, TILE.depth)
    me, programs, tiles = tl.program_id(0), tl.num_programs(0), tl.cdiv(active, TILE.rows) * across
    for tile in tl.range(me, tiles, programs, flatten=FLATTEN):
        row, left = tile_origin(tile, active, columns, TILE)
        row_shift = tl.load(table + SHIFT * pitch + row + tl.arange(0, TILE.rows))  # The product hides these waits.
        original = _original_rows(order, row, all_rows, TILE.rows) if logits is not None and EARLY else None
        parts = strips(product((x, x_layout), (w, w_layout), row, left, 0, steps, TILE, PRECISION), STRIP)
        if logits is not None and not EARLY:
            original = _original_rows(order, row, all_rows, TILE.rows)
        for i in tl.static_range(len(parts)):
            column = left + i * STRIP
            u = _with_bias(parts[i], vectors.bias, column, columns)
            if logits is not None:
                _write_logits(u, (original, column, columns), vectors.scalars, logits, LOGITS, SCALARS, DTYPE, ACCESS)
            place = row, column, columns, across * len(parts), active, row_shift
            _reduce_strip(
                u,
                place,
                (chunk_logits, chunk_layout),
                chunk,
                vectors,
                outputs,
                TRANSFORM,
                STORES,
                PLANES,
                DTYPE,
                RAGGED,
            )
    if logits is not None:  # Triton cannot flatten a loop with a branch, so tiles with no active row have their own.
        done = tl.cdiv(active, TILE.rows) * TILE.rows
        for tile in tl.range(
            programs - 1 - me, tl.cdiv(all_rows, TILE.rows) * across - tiles, programs, flatten=FLATTEN
        ):
            row, left = tile_origin(tile, all_rows - done, columns, TILE)
            original = _original_rows(order, done + row, all_rows, TILE.rows) if EARLY else None
            parts = strips(product((x, x_layout), (w, w_layout), done + row, left, 0, steps, TILE, PRECISION), STRIP)
            if not EARLY:
                original = _original_rows(order, done + row, all_rows, TILE.rows)
            for i in tl.static_range(len(parts)):
                u = _with_bias(parts[i], vectors.bias, left + i * STRIP, columns)
                _write_logits(
                    u, (original, left + i * STRIP, columns), vectors.scalars, logits, LOGITS, SCALARS, DTYPE, ACCESS
                )


@triton.jit(do_not_specialize=["offset"])
def gradient_tiles(
    x: "tl.tensor | None",
    x_layout: tl.tuple,
    w: "tl.tensor | None",
    w_layout: tl.tuple,
    chunk_logits: tl.tensor,
    chunk_layout: tl.tuple,
    chunk: Table,
    offset: int,
    sizes: tl.tuple,
    vectors: Vectors,
    scalar_sums: "tl.tensor | None",
    TRANSFORM: tl.constexpr,
    PLANES: tl.constexpr,
    DTYPE: tl.constexpr,
    STRIP: tl.constexpr,
    TILE: tl.constexpr,
    PRECISION: tl.constexpr,
    FLATTEN: tl.constexpr,
) -> None:
    """Store the product's gradient for the columns from `offset`. Without `x`, the products are there already."""
    table, pitch = chunk.data, chunk.pitch
    columns, depth = sizes
    bias, scalars, class_weight = vectors
    SCALARS: tl.constexpr = scalar_count(TRANSFORM)
    active = active_rows(chunk)
    rows = padded(active)
    tiles = tl.cdiv(rows, TILE.rows) * tl.cdiv(columns, TILE.columns)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=FLATTEN):
        first_row, left = tile_origin(tile, rows, columns, TILE)
        row, lane = first_row + tl.arange(0, TILE.rows), tl.arange(0, STRIP)[None, :]
        of = table + row  # Loaded early, so that the product hides the wait.
        top, log_sum, index = tl.load(of + TOP * pitch), tl.load(of + LOG_SUM * pitch), tl.load(of + INDEX * pitch)
        factors = statistics_gradients(of, pitch)
        if x is None:
            block = load_block((chunk_logits, chunk_layout), first_row, left, TILE.rows, TILE.columns).to(tl.float32)
        else:
            block = product(
                (x, x_layout), (w, w_layout), first_row, left, 0, tl.cdiv(depth, TILE.depth), TILE, PRECISION
            )
        top, log_sum, live = finite_or_zero(top)[:, None], log_sum[:, None], (row < active)[:, None]
        soft, hard = softmax_and_target_factors(factors)
        soft, hard, index = soft[:, None], hard[:, None], index.to(tl.int32, bitcast=True)[:, None] - offset
        parts = strips(block, STRIP)
        for i in tl.static_range(len(parts)):
            u, first = parts[i], left + i * STRIP
            if x is not None:
                u = _with_bias(u, bias, offset + first, offset + columns)
            values = transform(TRANSFORM, u, scalars, SCALARS, tl.float32 != DTYPE)
            shifted, factor = less_maximum(values[0], top), soft
            if PLANES.entropy:  # An entropy that is only logged may be NaN, which must not reach the gradient.
                by_entropy, entropy = (
                    tl.load(of + (GRAD + ENTROPY) * pitch)[:, None],
                    tl.load(of + ENTROPY * pitch)[:, None],
                )
                factor -= tl.where(by_entropy == 0, 0.0, by_entropy * (shifted - log_sum + entropy))
            grad = tl.exp2(shifted * LOG2_E - log_sum * LOG2_E) * factor + tl.where(lane == (index - first), hard, 0.0)
            if PLANES.weighted:
                weights = per_column(class_weight, offset + first, offset + columns, STRIP)
                grad += tl.load(of + (GRAD + WEIGHTED) * pitch)[:, None] * weights
            if scalar_sums is not None:
                real = live & (lane < columns - first)
                for j in tl.static_range(SCALARS):
                    total = tl.sum(tl.where(real, grad * values[2 + j], 0.0))
                    tl.store(scalar_sums + (tile * len(parts) + i) * SCALARS + j, total)
            grad *= values[1]
            if x is None:  # With `x`, the rows past the count repeat the last one and have no gradient.
                grad = tl.where(live, grad, 0.0)
            store_block((chunk_logits, chunk_layout), first_row, first, grad, False)
