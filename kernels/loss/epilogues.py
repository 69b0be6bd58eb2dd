"""The kernels that work on tiles of logits: two epilogues for the GEMM of `x @ weight.T`."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..formula.evaluation import in_triton, operand_count
from ..gemm.blocks import along_rows, columns_in, per_column, rows_in, spread, store_block, total_of
from ..gemm.entry import Kernel, run
from ..gemm.jobs import Epilogue, Extent, Job, Place, unchanged
from ..gemm.staging import Outputs
from ..numerics import INF, INTERPRETED, LOG2_E, finite_or_zero, less_maximum, narrow, scalar
from .table import (
    ENTROPY,
    GRAD,
    INDEX,
    LOG_SUM,
    PICKED,
    ROWS,
    SHIFT,
    TOP,
    WEIGHTED,
    Planes,
    Stores,
    Table,
    Vectors,
    active_rows,
    entries_of,
    padded,
    slot_of,
    softmax_and_target_factors,
    statistics_gradients,
)


class Statistics(NamedTuple):
    x: Any
    w: Any
    outputs: Any  # the returned logits and the chunk's, or those of them that are stored
    chunk: Table
    columns: Any
    depth: Any
    vectors: Vectors
    partials: Any  # None if the products are only stored
    column_sums: Any
    logits: Any
    TRANSFORM: str
    LOGITS: str | None
    VECTOR: int  # how many returned logits of a row are sure to be aligned together
    STORES: Stores
    PLANES: Planes
    DTYPE: Any
    GUARDED: bool
    RAGGED: bool
    addends: Any


class LogitGradient(NamedTuple):
    x: Any  # or, without `ws`, the products
    ws: Any
    out: Any
    chunk: Table
    columns: Any
    depth: Any
    vectors: Vectors
    scalar_sums: Any
    TRANSFORM: str
    PLANES: Planes
    DTYPE: Any
    GUARDED: bool
    addends: Any


@triton.constexpr_function
def scalar_count(transform: str) -> int:
    return int(operand_count(transform, -1)) - 2


@triton.jit
def transform(
    PROGRAM: tl.constexpr,
    u: tl.tensor,
    scalars: "tl.tensor | None",
    SCALARS: tl.constexpr,
    others: tl.tuple,
    HALF: tl.constexpr,
) -> tl.tuple:
    """`others` are the values of the rows and of the columns."""
    variables = (u,)
    for i in tl.static_range(SCALARS):
        variables += (tl.load(scalars + i),)  # type: ignore[assignment]
    return in_triton(PROGRAM, variables + others, HALF)


@triton.jit
def transform_at(
    PROGRAM: tl.constexpr, u: tl.tensor, vectors: Vectors, row: tl.tensor, column: tl.tensor, HALF: tl.constexpr
) -> tl.tuple:
    """Of one entry in each of some rows, which have their original numbers."""
    others = entries_of(vectors.by_row, row) + entries_of(vectors.by_column, column)
    return transform(PROGRAM, u, vectors.scalars, scalar_count(PROGRAM), others, HALF)


@triton.jit
def _row_values(rows: tl.tensor, active: tl.tensor, given: "Statistics | LogitGradient") -> tl.tuple:
    """Rows past the count repeat the last one."""
    values = ()
    if len(given.vectors.by_row) > 0:
        values = entries_of(
            given.vectors.by_row, tl.load(given.chunk.order + tl.minimum(rows, tl.maximum(active - 1, 0)))
        )
    return values


@triton.jit
def _transform_strip(
    u: tl.tensor, prepared: tl.tuple, first: int, end: int, given: "Statistics | LogitGradient"
) -> tl.tuple:
    """The rows' values are the last that were `prepared`."""
    others = ()
    for i in tl.static_range(len(prepared) - len(given.vectors.by_row), len(prepared)):
        others += (prepared[i][:, None],)  # type: ignore[assignment]
    for i in tl.static_range(len(given.vectors.by_column)):
        others += (per_column(given.vectors.by_column[i], first, end, u),)  # type: ignore[assignment]
    SCALARS: tl.constexpr = scalar_count(given.TRANSFORM)
    return transform(given.TRANSFORM, u, given.vectors.scalars, SCALARS, others, tl.float32 != given.DTYPE)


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
def _write_logits(u: tl.tensor, outputs: Outputs, place: Place, given: Statistics) -> None:
    """The rows are scattered, which rules out TMA."""
    DTYPE: tl.constexpr = given.DTYPE
    SHOWN: tl.constexpr = given.logits.dtype.element_ty
    SCALARS: tl.constexpr = scalar_count(given.TRANSFORM)
    columns = given.columns // given.VECTOR * given.VECTOR  # Triton itself notices only multiples of 16.
    if SHOWN == DTYPE:
        u = transform(given.LOGITS, u, given.vectors.scalars, SCALARS, (), tl.float32 != DTYPE)[0]
    parts = along_rows(
        outputs, 0, narrow(u, DTYPE), given.VECTOR
    )  # Rounded as in eager, even if it is stored in 32 bits.
    row = place.row + rows_in(parts[0])
    original = tl.load(given.chunk.order + row, row < place.sizes[1], other=-1)[:, None]
    for i in tl.static_range(len(parts)):
        shown, column = parts[i], place.column + i * parts[i].shape[1] + columns_in(parts[i])[None, :]
        if SHOWN != DTYPE:
            shown = transform(given.LOGITS, shown.to(tl.float32), given.vectors.scalars, SCALARS, (), True)[0]
        at = given.logits + original.to(tl.int64) * columns + column
        tl.store(at, narrow(shown, SHOWN), (original >= 0) & (column < columns))


@triton.jit
def _with_bias(u: tl.tensor, bias: "tl.tensor | None", first_column: int, columns: int) -> tl.tensor:
    if bias is not None:
        u += per_column(bias, first_column, columns, u)
    return u


@triton.jit
def _reduce_strip(u: tl.tensor, outputs: Outputs, place: Place, given: Statistics) -> None:
    active, _, strip_count = place.sizes
    _, _, _, _, table, pitch = given.chunk
    first_row, first_column, row_shift = place.row, place.column, place.prepared[0]
    columns, row, lane = given.columns, first_row + rows_in(u), columns_in(u)[None, :]
    HALF: tl.constexpr = tl.float32 != given.DTYPE
    real = lane < columns - first_column if given.RAGGED else scalar(True, tl.int1)
    slot, plane = slot_of(given.partials, row, first_column // u.shape[1], strip_count, given.PLANES), ROWS

    values = _transform_strip(u, place.prepared, first_column, columns, given)
    z, slope = values[0], values[1]
    if not HALF:  # Under a large common offset, a logit that was summed in another order would spoil the gradient.
        index = tl.load(table + INDEX * pitch + row).to(tl.int32, bitcast=True) - first_column
        picked = tl.sum(tl.where(lane == index[:, None], z, 0.0), 1)
        tl.store(table + PICKED * pitch + row, picked, (index >= 0) & (index < u.shape[1]))
    if given.column_sums is not None:
        sums, which = tl.sum(tl.where(row[:, None] < active, z, 0.0), 0), first_column + columns_in(u)
        tl.store(given.column_sums + (first_row // u.shape[0]).to(tl.int64) * columns + which, sums, which < columns)
    if given.PLANES.weighted:
        weights = per_column(given.vectors.class_weight, first_column, columns, u)
        tl.store(slot + given.PLANES.weighted * plane, tl.sum(tl.where(real, z * weights, 0.0), 1))
    if given.PLANES.steepest:
        tl.store(slot + given.PLANES.steepest * plane, tl.max(tl.where(real, spread(tl.abs(slope), z), 0.0), 1))

    z = tl.where(real, z, -INF)
    top = tl.max(z, 1)
    own = finite_or_zero(top)
    shift = own
    if given.STORES.exponentials:
        shift = tl.where(is_near(top, row_shift), row_shift, own)
        own = tl.where(top == -INF, row_shift, own)
    e = exponential(z, shift[:, None])
    if given.STORES.exponentials:
        store_block(outputs, len(given.outputs) - 1, first_row, first_column, e * slope)
    # An exact division by the maximum's own term keeps the sum at 1 or more, so that no loss is negative.
    unit = exponential(own, shift)
    total = tl.div_rn(tl.sum(e, 1), unit)
    tl.store(slot, top)
    tl.store(slot + plane, total)
    if given.PLANES.entropy:
        moment = tl.sum(tl.where(z != -INF if given.GUARDED else real, e * less_maximum(z, own[:, None]), 0.0), 1)
        tl.store(slot + given.PLANES.entropy * plane, moment / unit)
    if given.PLANES.argmax:  # As in eager, a NaN counts as the largest value, and the first of equals wins.
        best = tl.where((total == total)[:, None], z == top[:, None], z != z)
        tl.store(slot + given.PLANES.argmax * plane, tl.min(tl.where(best, lane, u.shape[1] - 1), 1).to(tl.float32))


@triton.jit
def _row_shifts(rows: tl.tensor, sizes: tl.tuple, given: Statistics) -> tl.tuple:
    return (tl.load(given.chunk.data + SHIFT * given.chunk.pitch + rows),) + _row_values(rows, sizes[0], given)  # noqa: RUF005


@triton.jit
def _biased(products: tl.tuple, place: Place, given: Statistics) -> tl.tuple:
    return (_with_bias(products[0], given.vectors.bias, place.column, given.columns),)


@triton.constexpr_function
def _rounding(stores_products: bool, dtype: Any) -> Any:
    """The gradient is computed from a stored product, so the statistics must be too."""
    return dtype if stores_products else tl.float32


@triton.jit
def _statistics(products: tl.tuple, _: tl.tuple, outputs: Outputs, place: Place, given: Statistics) -> None:
    u = products[0]
    if given.logits is not None:
        _write_logits(u, outputs, place, given)
    if given.logits is None or place.piece.row < place.sizes[0]:
        if given.STORES.products:
            store_block(outputs, len(given.outputs) - 1, place.row, place.column, u)
        if given.partials is not None:
            _reduce_strip(u, outputs, place, given)


@Kernel
def statistics_tiles(given: Statistics, all_rows: int, _: None, FORM: tl.constexpr) -> None:
    """Reduce each strip's rows. The returned logits are written for `all_rows`, active or not."""
    active, strip_count = active_rows(given.chunk), tl.cdiv(given.columns, FORM.columns) * (FORM.columns // FORM.strip)
    extent = Extent(active if given.logits is None else all_rows, given.columns, given.depth)
    sizes = active, extent.rows, strip_count
    run(
        Job(
            given.x,
            (given.w,),
            extent,
            Epilogue(_row_shifts, _biased, _rounding(given.STORES.products, given.DTYPE), _statistics, FORM.strip),
            given,
            sizes,
            inputs=(),
            outputs=given.outputs,
            addends=given.addends,
        ),
        FORM,
    )


@triton.jit
def _row_factors(rows: tl.tensor, sizes: tl.tuple, given: LogitGradient) -> tl.tuple:
    active, offset, _ = sizes
    of, pitch = given.chunk.data + rows, given.chunk.pitch
    top, log_sum, index = tl.load(of + TOP * pitch), tl.load(of + LOG_SUM * pitch), tl.load(of + INDEX * pitch)
    soft, hard = softmax_and_target_factors(statistics_gradients(of, pitch))
    factors = finite_or_zero(top), log_sum, soft, hard, index.to(tl.int32, bitcast=True) - offset
    return factors + _row_values(rows, active, given)


@triton.jit
def _logit_gradient(products: tl.tuple, _: tl.tuple, outputs: Outputs, place: Place, given: LogitGradient) -> None:
    active, offset, strip_count = place.sizes
    top, log_sum, soft, hard, index = place.prepared[:5]
    bias, class_weight = given.vectors.bias, given.vectors.class_weight
    SCALARS: tl.constexpr = scalar_count(given.TRANSFORM)
    u, first, pitch = products[0], place.column, given.chunk.pitch
    row, lane = place.row + rows_in(u), columns_in(u)[None, :]
    of, live, log_sum = given.chunk.data + row, (row < active)[:, None], log_sum[:, None]
    if len(given.ws) > 0:
        u = _with_bias(u, bias, offset + first, offset + given.columns)
    values = _transform_strip(u, place.prepared, offset + first, offset + given.columns, given)
    shifted, factor = less_maximum(values[0], top[:, None]), soft[:, None]
    if given.PLANES.entropy:  # An entropy that is only logged may be NaN, which must not reach the gradient.
        by_entropy, entropy = tl.load(of + (GRAD + ENTROPY) * pitch)[:, None], tl.load(of + ENTROPY * pitch)[:, None]
        is_flat = (by_entropy == 0) | (shifted == -INF) if given.GUARDED else by_entropy == 0
        factor -= tl.where(is_flat, 0.0, by_entropy * (shifted - log_sum + entropy))
    at_target = tl.where(lane == (index[:, None] - first), hard[:, None], 0.0)
    grad = tl.exp2(shifted * LOG2_E - log_sum * LOG2_E) * factor + at_target
    if given.PLANES.weighted:
        weights = per_column(class_weight, offset + first, offset + given.columns, u)
        grad += tl.load(of + (GRAD + WEIGHTED) * pitch)[:, None] * weights
    if given.scalar_sums is not None:
        real, strip = live & (lane < given.columns - first), place.row // u.shape[0] * strip_count + first // u.shape[1]
        for j in tl.static_range(SCALARS):
            tl.store(given.scalar_sums + strip * SCALARS + j, total_of(tl.where(real, grad * values[2 + j], 0.0)))
    grad *= values[1]
    if len(given.ws) == 0:  # With a product, the rows past the count repeat the last one and have no gradient.
        grad = tl.where(live, grad, 0.0)
    store_block(outputs, 0, place.row, first, grad)


@Kernel
def gradient_tiles(given: LogitGradient, offset: int, _: None, FORM: tl.constexpr) -> None:
    """Store the product's gradient for the columns from `offset`."""
    active, strip_count = active_rows(given.chunk), tl.cdiv(given.columns, FORM.columns) * (FORM.columns // FORM.strip)
    extent = Extent(padded(active), given.columns, given.depth)
    sizes = active, offset, strip_count
    run(
        Job(
            given.x,
            given.ws,
            extent,
            Epilogue(_row_factors, unchanged, tl.float32, _logit_gradient, FORM.strip),
            given,
            sizes,
            inputs=(),
            outputs=(given.out,),
            addends=given.addends,
        ),
        FORM,
    )
