"""A half-step, and its adjoint. A program takes a block of its own side's lines along a part of the other side.

Of the programs that share a block, the last to arrive adds up the parts in their order, and writes the results.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...numerics import INF, finite_or_zero
from .entries import Held, exp, formula, hold, share, source_tile
from .sides import (
    READ,
    TOTAL,
    WEIGHT,
    Chain,
    Loop,
    Side,
    Strided,
    address,
    as_read,
    next_vector,
    scale_of,
    slot,
    through_vector,
)

MERGED = tl.constexpr(8)  # parts at once


class Meeting(NamedTuple):
    arrivals: Any  # int32 for each block, 0 between launches
    partials: Any  # fp32 [programs, 2, rows]


@triton.jit
def part_of(own: Side, other: Side, parts: tl.tensor, program: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    """A program's matrix, its rows, and its first tile and the one after its last."""
    WIDTH: tl.constexpr = TILE.columns * TILE.strips
    blocks, tiles, part = tl.cdiv(own.count, TILE.rows), tl.cdiv(other.count, WIDTH), program % parts
    rows = program // parts % blocks * TILE.rows + tl.arange(0, TILE.rows)[:, None]
    begin = part * tl.cdiv(tiles, parts)
    end = tl.minimum(begin + tl.cdiv(tiles, parts), tiles)
    return (program // parts // blocks).to(tl.int64), rows, begin, end


@triton.jit
def _values(
    own: Side, other: Side, loop: Loop, held: Held, at: tl.tuple, ADJOINT: tl.constexpr, FORM: tl.constexpr
) -> tl.tensor:
    """What is summed. In the log domain's forward, its logarithm."""
    step, scale, own_vector, columns = at
    values = formula(source_tile(own, other, loop, held, columns, scale, FORM), held, FORM)
    if FORM.log:
        vector = own_vector if ADJOINT else tl.load(slot(other, held.matrix, READ, 0) + columns)
        values = values + vector if FORM.folded else tl.fma(values, scale, vector)
        if ADJOINT:
            values = share(values, tl.load(slot(other, held.matrix, TOTAL, step) + columns))
    if ADJOINT:
        values *= tl.load(slot(other, held.matrix, WEIGHT, step) + columns)
    elif not FORM.log:
        values *= tl.load(slot(other, held.matrix, READ, 0) + columns)
    return values


@triton.jit
def _add(top: tl.tensor, total: tl.tensor, strips: tl.tuple, ONLINE: tl.constexpr) -> tl.tuple:
    """The sums are either one for each row, or one for each entry of a strip, which takes no other thread's help.

    If `ONLINE`, they are of exponentials, and stand for `total * exp(top)`.
    """
    ACROSS: tl.constexpr = total.shape[1] == 1
    if ONLINE:
        peak = top
        for i in tl.static_range(len(strips)):
            peak = tl.maximum(peak, tl.max(strips[i], 1, keep_dims=True) if ACROSS else strips[i])
        level = finite_or_zero(peak)
        top, total = peak, total * exp(top - level)
    for i in tl.static_range(len(strips)):
        values = exp(strips[i] - level) if ONLINE else strips[i]
        total += tl.sum(values, 1, keep_dims=True) if ACROSS else values
    return top, total


@triton.jit
def _across(top: tl.tensor, total: tl.tensor, ONLINE: tl.constexpr) -> tl.tuple:
    peak = tl.max(top, 1, keep_dims=True)
    return peak, tl.sum(total * exp(top - finite_or_zero(peak)) if ONLINE else total, 1, keep_dims=True)


@triton.jit
def _sum_part(
    own: Side,
    other: Side,
    loop: Loop,
    held: Held,
    span: tl.tuple,
    ADJOINT: tl.constexpr,
    RAGGED: tl.constexpr,
    TILE: tl.constexpr,
    FORM: tl.constexpr,
) -> tl.tuple:
    ONLINE: tl.constexpr = FORM.log and not ADJOINT
    SUMS: tl.constexpr = 1 if FORM.source == "halves" else TILE.columns
    step, begin, end = span
    scale, own_vector = scale_of(loop, step), tl.load(slot(own, held.matrix, READ, step if ADJOINT else 0) + held.rows)
    top, total = tl.full((TILE.rows, SUMS), -INF, tl.float32), tl.full((TILE.rows, SUMS), 0.0, tl.float32)
    for tile in tl.range(begin, end, num_stages=TILE.stages if TILE.variant & 2 else None):
        strips = ()
        for i in tl.static_range(tl.constexpr(TILE.strips)):
            columns = (tile * TILE.strips + i) * TILE.columns + tl.arange(0, TILE.columns)[None, :]
            values = _values(own, other, loop, held, (step, scale, own_vector, columns), ADJOINT, FORM)
            if RAGGED:
                values = tl.where(columns < other.count, values, -INF if ONLINE else 0.0)
            strips += (values,)  # type: ignore[assignment]
        top, total = _add(top, total, strips, ONLINE)
    return _across(top, total, ONLINE)  # type: ignore[no-any-return]


@triton.jit
def _meet(top: tl.tensor, total: tl.tensor, meeting: Meeting, parts: tl.tensor, ONLINE: tl.constexpr) -> tl.tuple:
    """Whether this program is the last of its block, and if so the block's sums."""
    ROWS: tl.constexpr = total.shape[0]
    program, places = tl.program_id(0).to(tl.int64), meeting.partials + tl.arange(0, ROWS)[:, None]
    is_last = parts == 1
    if parts > 1:
        tl.store(places + program * 2 * ROWS, top)
        tl.store(places + program * 2 * ROWS + ROWS, total)
        tl.debug_barrier()
        is_last = tl.atomic_add(meeting.arrivals + program // parts, 1, sem="acq_rel") == parts - 1
        if is_last:
            tl.store(meeting.arrivals + program // parts, 0)
            tops, totals = tl.full((ROWS, MERGED), -INF, tl.float32), tl.full((ROWS, MERGED), 0.0, tl.float32)
            for first in range(0, parts, MERGED):
                part = first + tl.arange(0, MERGED)[None, :]
                at = places + (program // parts * parts + part) * 2 * ROWS
                more = tl.load(at + ROWS, part < parts, 0.0, cache_modifier=".cg")
                if ONLINE:
                    levels = tl.load(at, part < parts, -INF, cache_modifier=".cg")
                    peak = tl.maximum(tops, levels)
                    totals *= exp(tops - finite_or_zero(peak))
                    tops, more = peak, more * exp(levels - finite_or_zero(peak))
                totals += more
            top, total = _across(tops, totals, ONLINE)
    return is_last, top, total


@triton.jit(do_not_specialize=["step", "parts"])
def sinkhorn_half_step(
    own: Side,
    other: Side,
    loop: Loop,
    chain: Chain,
    start_grad: Strided | None,
    meeting: Meeting,
    step: int,
    parts: int,
    ADJOINT: tl.constexpr,
    RAGGED: tl.constexpr,
    TILE: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    """The own side is the one that the half-step sums, or for the `ADJOINT` the one whose vector it read."""
    own, other, chain = own, other, chain  # Else Triton 3.6 loses the constants in nested tuples.
    matrix, rows, begin, end = part_of(own, other, parts, tl.program_id(0), TILE)
    held, real = hold(own, loop, matrix, rows, FORM, tl.constexpr(TILE.variant)), rows < own.count
    top, total = _sum_part(own, other, loop, held, (step, begin, end), ADJOINT, RAGGED, TILE, FORM)
    is_last, top, total = _meet(top, total, meeting, parts, FORM.log and not ADJOINT)
    if is_last:
        if not ADJOINT:
            if FORM.log:
                level = finite_or_zero(top)
                total = tl.log(total) + (tl.fma(held.terms, scale_of(loop, step), level) if FORM.folded else level)
            tl.store(address(chain.sums, matrix, step // 2, rows), total, real)
            vector = next_vector(total, chain, loop, (matrix, step, rows, real), FORM)
            vector = as_read(vector, held.terms, scale_of(loop, step + 1), real, FORM)
            tl.store(slot(own, matrix, READ, 0) + rows, vector)
        elif step > 0:
            weights = slot(own, matrix, WEIGHT, step - 1) + rows
            weight = tl.load(weights) + through_vector(total, chain, loop, (matrix, step - 1, rows, real), FORM)
            tl.debug_barrier()  # Several threads may have to read a weight.
            tl.store(weights, weight, real)
        elif start_grad is not None:
            tl.store(address(start_grad, matrix, 0, rows), total, real)
