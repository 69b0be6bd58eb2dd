"""The gradient of a large matrix, from the states and gradients of all its half-steps.

Each half-step adds `slope(x, row level + column level) * row factor * column factor`. Levels change little from step to
step, so the slope at the last ones is taken out, and what is left is a matrix product over the steps. Where levels are
too large for that to be exact, or too far above the last, the steps are added one at a time.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ...numerics import AMD, LOG2_E, exp, narrow
from .. import steps
from ..steps import Scaling
from ..tiles import Matrices, Sizes, batch_offset
from .history import COLUMNS, LEVEL, ROWS, Histories, Lines, entry, lines_of, of_matrix

FAR = tl.constexpr(40.0)  # in powers of two; the reason is that of `small.forward.LOG_RANGE`
COARSE = tl.constexpr(128.0)  # Larger potentials round by 1e-5, which cancels only if each step's are added as it did.


class Block(NamedTuple):
    rows: int
    columns: int
    steps: int


@triton.jit
def term(histories: Histories, step: tl.tensor, lines: Lines, SIDE: tl.constexpr, FORM: tl.constexpr) -> Scaling:
    """A side's part in half-steps, counted from the rows' iteration 0: its gradient, or the state that was read."""
    own = step % 2 == SIDE
    grad = entry(histories.gradients, step // 2 + 1, LEVEL, lines.place)
    read = entry(histories.states, step // 2 + 1 - SIDE, LEVEL, lines.place)
    # AMD's compiler cannot choose between pointers into two tensors.
    pointers = tl.where(own, grad.to(tl.int64), read.to(tl.int64)).to(read.dtype) if AMD else tl.where(own, grad, read)
    level = tl.load(pointers, lines.real, 0.0)
    factor = tl.load(pointers + histories.states.length, lines.real, 0.0)
    return Scaling(
        level, tl.where(own, factor, tl.where(lines.real, 1.0, 0.0) if FORM.log else steps.magnitude(factor, FORM))
    )


@triton.jit
def slopes(
    x: tl.tensor, values: tl.tensor, row: tl.tensor, column: tl.tensor, rows_step: tl.tensor, FORM: tl.constexpr
) -> tl.tensor:
    """`values` times the slopes at these levels, added in the order in which the half-step added them."""
    if FORM.log:
        values *= exp(x + tl.where(rows_step, column, row) + tl.where(rows_step, row, column))
    elif FORM.ranged:
        values = steps.rescale(values, row + column)
    return values


@triton.jit(do_not_specialize=["begin", "end"])
def sinkhorn_gradient(
    matrices: Matrices,
    out: Matrices,
    histories: Histories,
    counts: "tl.tensor | None",
    inner: int,
    sizes: Sizes,
    begin: int,
    end: int,
    BLOCK: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    across = tl.cdiv(sizes.columns, BLOCK.columns)
    blocks = tl.cdiv(sizes.rows, BLOCK.rows) * across
    matrix, block = tl.program_id(0) // blocks, tl.program_id(0) % blocks
    if FORM.stops:
        end = begin + tl.load(counts + matrix)
    row = block // across * BLOCK.rows + tl.arange(0, BLOCK.rows)[:, None]
    column = block % across * BLOCK.columns + tl.arange(0, BLOCK.columns)[None, :]
    rows, columns = lines_of(row, sizes, ROWS), lines_of(column, sizes, COLUMNS)
    histories = Histories(of_matrix(histories.states, matrix), of_matrix(histories.gradients, matrix))
    last_row = term(histories, end - 1, rows, ROWS, FORM).level
    last_column = term(histories, end - 1, columns, COLUMNS, FORM).level
    pivot = lines_of(block % across * BLOCK.columns + tl.arange(0, 1), sizes, COLUMNS)
    last_pivot = term(histories, end - 1, pivot, COLUMNS, FORM).level
    unit: tl.constexpr = LOG2_E if FORM.log else 2.0
    product = tl.full((BLOCK.rows, BLOCK.columns), 0, tl.float32)
    far_rows, far_columns = (
        tl.full((BLOCK.rows, BLOCK.steps), 0, tl.int1),
        tl.full((BLOCK.steps, BLOCK.columns), 0, tl.int1),
    )
    for first in range(begin, end, BLOCK.steps):
        step = first + tl.arange(0, BLOCK.steps)
        row_level, left = term(
            histories, step[None, :], Lines(rows.place, rows.real & (step < end)[None, :]), ROWS, FORM
        )
        column_level, right = term(
            histories, step[:, None], Lines(columns.place, columns.real & (step < end)[:, None]), COLUMNS, FORM
        )
        if FORM.log or FORM.ranged:
            # Levels that drift, up on one side and down on the other, are measured against one column's.
            drift = term(histories, tl.minimum(step, end - 1), pivot, COLUMNS, FORM).level - last_pivot
            row_level = tl.where((step < end)[None, :], (row_level - last_row + drift[None, :]) * unit, 0.0)
            column_level = tl.where((step < end)[:, None], (column_level - last_column - drift[:, None]) * unit, 0.0)
            row_level, column_level = tl.where(rows.real, row_level, 0.0), tl.where(columns.real, column_level, 0.0)
            far_rows |= ~(row_level < FAR)
            far_columns |= ~(column_level < FAR)
            left, right = left * tl.exp2(row_level), right * tl.exp2(column_level)
        product = tl.dot(left, right, product, input_precision="ieee")
    inside = rows.real & columns.real
    at = batch_offset(matrices, matrix, inner) + row.to(tl.int64) * matrices.row + column.to(tl.int64) * matrices.column
    x = tl.load(matrices.data + at, inside, 0.0).to(tl.float32)
    if FORM.log:
        far_rows |= tl.abs(last_row) > COARSE
        far_columns |= tl.abs(last_column) > COARSE
    if tl.max(far_rows.to(tl.int32)) + tl.max(far_columns.to(tl.int32)) > 0:
        dx = tl.zeros_like(x)
        for one in range(begin, end):
            left_one = term(histories, tl.cast(one, tl.int32), rows, ROWS, FORM)
            right_one = term(histories, tl.cast(one, tl.int32), columns, COLUMNS, FORM)
            dx += slopes(x, left_one.factor * right_one.factor, left_one.level, right_one.level, one % 2 == 0, FORM)
    else:
        dx = slopes(x, product, last_row, last_column, end % 2 == 1, FORM)
    if FORM.absolute:
        dx *= steps.sign(x)
    at = batch_offset(out, matrix, inner) + row.to(tl.int64) * out.row + column.to(tl.int64) * out.column
    tl.store(out.data + at, narrow(dx, out.data.dtype.element_ty), inside)
