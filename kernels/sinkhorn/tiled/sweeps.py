"""A half-step or its adjoint, for any source and any GPU."""

import triton
import triton.language as tl

from ...numerics import INF
from .entries import hold, load_lines, pairs, summands
from .sides import Loop, Side, scale_of
from .sums import MERGED, Outlet, across, add, finish, part_of


@triton.jit(do_not_specialize=["step", "parts"])
def sinkhorn_half_step(
    own: Side,
    other: Side,
    loop: Loop,
    outlet: Outlet,
    step: int,
    parts: int,
    ADJOINT: tl.constexpr,
    RAGGED: tl.constexpr,
    TILE: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    own, other, outlet = own, other, outlet  # Else Triton 3.6 loses the constants in nested tuples.
    ONLINE: tl.constexpr = FORM.log and not ADJOINT
    SUMS: tl.constexpr = 1 if TILE.strips == 1 else TILE.columns  # for a row
    matrix, row, begin, end = part_of(own, other, parts, tl.program_id(0), TILE)
    rows, kept, scale = row + tl.arange(0, TILE.rows)[:, None], step if ADJOINT else 0, scale_of(loop, step)
    held, mine = hold(own, loop, matrix, rows, FORM), load_lines(own, matrix, rows, kept, False)
    top, total = tl.full((TILE.rows, SUMS), -INF, tl.float32), tl.full((TILE.rows, SUMS), 0.0, tl.float32)
    for tile in range(begin, end):
        strips = ()
        for i in tl.static_range(tl.constexpr(TILE.strips)):
            columns = (tile * TILE.strips + i) * TILE.columns + tl.arange(0, TILE.columns)[None, :]
            t, theirs = pairs(own, other, loop, held, columns, FORM), load_lines(other, matrix, columns, kept, ADJOINT)
            values = summands(t, mine, theirs, (scale, held.numbers), ADJOINT, FORM)
            if RAGGED:
                values = tl.where(columns < other.size, values, -INF if ONLINE else 0.0)
            strips += (values,)  # type: ignore[assignment]
        top, total = add(top, total, strips, ONLINE)
    at = matrix, step, parts, rows, tl.arange(0, MERGED)[None, :]
    finish(across(top, total, ONLINE), own, loop, outlet, at, ADJOINT, FORM)
