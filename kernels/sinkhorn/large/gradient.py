"""The gradient of a large matrix, from the history and the pulls of all its half-steps.

Each half-step adds `slope(x, row level + column level) * row factor * column factor`. Levels change little from step to
step, so the slope at the last ones is taken out, and what is left is a matrix product over the steps. Where levels are
too large for that to be exact, or too far above the last, the steps are added one at a time.
"""

import triton
import triton.language as tl

from ...numerics import AMD, LOG2_E, narrow
from .. import steps
from ..steps import has
from ..tiles import batch_offset
from . import history as books

FAR = tl.constexpr(40.0)  # in powers of two; the reason is that of LOG_STRAIN
COARSE = tl.constexpr(128.0)  # Larger potentials round by 1e-5, which cancels only if each step's are added as it did.


@triton.jit
def term(both_books: tl.tuple, step: tl.tensor, lines: tl.tuple, SIDE: tl.constexpr, FORM: tl.constexpr) -> tl.tuple:
    """A side's level and factor in half-steps, counted from the rows' turn 0: its pull, or the state that was read."""
    history, pulls = both_books
    planes: tl.constexpr = 2 if has(FORM, "log") else 4
    own = step % 2 == SIDE
    pulled = books.entry(pulls, step // 2 + 1, 0, books.PULL_PLANES, lines)
    read = books.entry(history, step // 2 + 1 - SIDE, 0, planes, lines)
    if AMD:  # Its compiler cannot choose between pointers into two tensors.
        pointers = tl.where(own, pulled.to(tl.int64), read.to(tl.int64)).to(read.dtype)
    else:
        pointers = tl.where(own, pulled, read)
    level = tl.load(pointers, lines[1], 0.0)
    factor = tl.load(pointers + history[2], lines[1], 0.0)
    return level, tl.where(
        own, factor, tl.where(lines[1], 1.0, 0.0) if has(FORM, "log") else steps.magnitude(factor, FORM)
    )


@triton.jit
def slopes(
    x: tl.tensor, values: tl.tensor, row: tl.tensor, column: tl.tensor, rows_step: tl.tensor, FORM: tl.constexpr
) -> tl.tensor:
    """`values` times the slopes at these levels, added in the order in which the half-step added them."""
    if has(FORM, "log"):
        values *= steps.exp(x + tl.where(rows_step, column, row) + tl.where(rows_step, row, column))
    elif has(FORM, "ranged"):
        values = steps.rescale(values, row + column)
    return values


@triton.jit(do_not_specialize=["begin", "end"])
def sinkhorn_gradient(
    matrices: tl.tuple,
    out: tl.tuple,
    both_books: tl.tuple,
    inner: int,
    sizes: tl.tuple,
    begin: int,
    end: int,
    BLOCK: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    """BLOCK is (rows, columns, half-steps)."""
    across = tl.cdiv(sizes[1], BLOCK[1])
    blocks = tl.cdiv(sizes[0], BLOCK[0]) * across
    matrix, block = tl.program_id(0) // blocks, tl.program_id(0) % blocks
    row = block // across * BLOCK[0] + tl.arange(0, BLOCK[0])[:, None]
    column = block % across * BLOCK[1] + tl.arange(0, BLOCK[1])[None, :]
    rows, columns = books.lines_of(row, sizes, 0), books.lines_of(column, sizes, 1)
    both_books = books.open_book(both_books[0], matrix), books.open_book(both_books[1], matrix)
    last_row = term(both_books, end - 1, rows, 0, FORM)[0]
    last_column = term(both_books, end - 1, columns, 1, FORM)[0]
    anchor = books.lines_of(block % across * BLOCK[1] + tl.arange(0, 1), sizes, 1)
    last_anchor = term(both_books, end - 1, anchor, 1, FORM)[0]
    unit: tl.constexpr = LOG2_E if has(FORM, "log") else 2.0
    product = tl.full((BLOCK[0], BLOCK[1]), 0, tl.float32)
    far_rows, far_columns = tl.full((BLOCK[0], BLOCK[2]), 0, tl.int1), tl.full((BLOCK[2], BLOCK[1]), 0, tl.int1)
    for first in range(begin, end, BLOCK[2]):
        step = first + tl.arange(0, BLOCK[2])
        row_level, left = term(both_books, step[None, :], (rows[0], rows[1] & (step < end)[None, :]), 0, FORM)
        column_level, right = term(both_books, step[:, None], (columns[0], columns[1] & (step < end)[:, None]), 1, FORM)
        if has(FORM, "log") or has(FORM, "ranged"):
            # Levels that drift, up on one side and down on the other, are measured against one column's.
            drift = term(both_books, tl.minimum(step, end - 1), anchor, 1, FORM)[0] - last_anchor
            row_level = tl.where((step < end)[None, :], (row_level - last_row + drift[None, :]) * unit, 0.0)
            column_level = tl.where((step < end)[:, None], (column_level - last_column - drift[:, None]) * unit, 0.0)
            row_level, column_level = tl.where(rows[1], row_level, 0.0), tl.where(columns[1], column_level, 0.0)
            far_rows |= ~(row_level < FAR)
            far_columns |= ~(column_level < FAR)
            left, right = left * tl.exp2(row_level), right * tl.exp2(column_level)
        product = tl.dot(left, right, product, input_precision="ieee")
    inside = rows[1] & columns[1]
    at = batch_offset(matrices, matrix, inner) + row.to(tl.int64) * matrices[3] + column.to(tl.int64) * matrices[4]
    x = tl.load(matrices[0] + at, inside, 0.0).to(tl.float32)
    if has(FORM, "log"):
        far_rows |= tl.abs(last_row) > COARSE
        far_columns |= tl.abs(last_column) > COARSE
    if tl.max(far_rows.to(tl.int32)) + tl.max(far_columns.to(tl.int32)) > 0:
        dx = tl.zeros_like(x)
        for one in range(begin, end):
            left_one = term(both_books, tl.cast(one, tl.int32), rows, 0, FORM)
            right_one = term(both_books, tl.cast(one, tl.int32), columns, 1, FORM)
            dx += slopes(x, left_one[1] * right_one[1], left_one[0], right_one[0], one % 2 == 0, FORM)
    else:
        dx = slopes(x, product, last_row, last_column, end % 2 == 1, FORM)
    if has(FORM, "absolute"):
        dx *= steps.sign(x)
    at = batch_offset(out, matrix, inner) + row.to(tl.int64) * out[3] + column.to(tl.int64) * out[4]
    tl.store(out[0] + at, narrow(dx, out[0].dtype.element_ty), inside)
