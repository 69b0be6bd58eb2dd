"""How a half-step's sums are added up and stored.

A program takes a block of its own side's lines along a part of the other side. Of those that share a block, the last to
arrive adds up the parts in their order, and writes the results. `ONLINE` sums are of exponentials, and stand for
`total * exp(top)`. The own side is the one that a half-step sums, or for its `ADJOINT` the one whose vector it read.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...numerics import INF, exp, finite_or_zero, rounded_product
from ..strided import Strided, address
from .sides import READ, TERM, WEIGHT, Chain, Loop, Side, as_read, next_vector, scale_of, slot, through_vector

MERGED = tl.constexpr(8)  # parts at once


class Outlet(NamedTuple):
    """Where the sums go."""

    chain: Chain
    start_grad: Strided | None
    arrivals: Any  # int32 for each block, 0 between launches
    partials: Any  # fp32 [programs, 2, rows]


@triton.jit
def part_of(own: Side, other: Side, parts: tl.tensor, program: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    """A program's matrix, its first row, its first tile and the one after its last."""
    WIDTH: tl.constexpr = TILE.columns * TILE.strips
    blocks, tiles = tl.cdiv(own.size, TILE.rows), tl.cdiv(other.size, WIDTH)
    begin = program % parts * tl.cdiv(tiles, parts)
    end = tl.minimum(begin + tl.cdiv(tiles, parts), tiles)
    return (program // parts // blocks).to(tl.int64), program // parts % blocks * TILE.rows, begin, end


@triton.jit
def add(top: tl.tensor, total: tl.tensor, strips: tl.tuple, ONLINE: tl.constexpr) -> tl.tuple:
    """There is a sum along the last axis of the strips, or one for each entry, which takes no other thread's help."""
    LAST: tl.constexpr = len(total.shape) - 1
    ALONG: tl.constexpr = total.shape[LAST] == 1
    if ONLINE:
        peak = top
        for i in tl.static_range(len(strips)):
            peak = tl.maximum(peak, tl.max(strips[i], LAST, keep_dims=True) if ALONG else strips[i])
        level = finite_or_zero(peak)
        top, total = peak, total * exp(top - level)
    for i in tl.static_range(len(strips)):
        values = exp(strips[i] - level) if ONLINE else strips[i]
        total += tl.sum(values, LAST, keep_dims=True) if ALONG else values
    return top, total


@triton.jit
def across(top: tl.tensor, total: tl.tensor, ONLINE: tl.constexpr) -> tl.tuple:
    """Join the sums along axis 1."""
    peak = tl.max(top, 1, keep_dims=True)
    if ONLINE:
        total = rounded_product(total, exp(top - finite_or_zero(peak)))
    return peak, tl.sum(total, 1, keep_dims=True)


@triton.jit
def _meet(sums: tl.tuple, outlet: Outlet, parts: tl.tensor, indices: tl.tuple, ONLINE: tl.constexpr) -> tl.tuple:
    """Whether this program is the last of its block, and if so the block's sums."""
    top, total = sums
    rows, merged = indices
    ROWS: tl.constexpr = total.shape[0]
    program, places = tl.program_id(0).to(tl.int64), outlet.partials + rows % ROWS
    is_last = parts == 1
    if parts > 1:
        tl.store(places + program * 2 * ROWS, top)
        tl.store(places + program * 2 * ROWS + ROWS, total)
        tl.debug_barrier()
        is_last = tl.atomic_add(outlet.arrivals + program // parts, 1, sem="acq_rel") == parts - 1
        if is_last:
            tl.store(outlet.arrivals + program // parts, 0)
            for first in range(0, parts, MERGED):
                at, real = places + (program // parts * parts + first + merged) * 2 * ROWS, first + merged < parts
                tops = tl.load(at, real, -INF, cache_modifier=".cg")
                tops, totals = across(tops, tl.load(at + ROWS, real, 0.0, cache_modifier=".cg"), ONLINE)
                top, total = tl.where(first == 0, -INF, top), tl.where(first == 0, 0.0, total)
                if ONLINE:
                    peak = tl.maximum(top, tops)
                    total *= exp(top - finite_or_zero(peak))
                    top, totals = peak, totals * exp(tops - finite_or_zero(peak))
                total += totals
    return is_last, top, total


@triton.jit
def finish(
    sums: tl.tuple, own: Side, loop: Loop, outlet: Outlet, at: tl.tuple, ADJOINT: tl.constexpr, FORM: tl.constexpr
) -> None:
    """`sums` and `rows` are columns, and `merged` is a row that counts to `MERGED`."""
    matrix, step, parts, rows, merged = at
    is_last, top, total = _meet(sums, outlet, parts, (rows, merged), FORM.log and not ADJOINT)
    real = rows < own.size
    if is_last:
        if not ADJOINT:
            terms = tl.load(slot(own, matrix, TERM, 0) + rows)
            if FORM.log:
                level = finite_or_zero(top)
                total = tl.log(total) + (level + terms * scale_of(loop, step) if FORM.folded else level)
            tl.store(address(outlet.chain.sums, matrix, step // 2, rows), total, real)
            vector = next_vector(total, outlet.chain, loop, (matrix, step, rows, real), FORM)
            tl.store(slot(own, matrix, READ, 0) + rows, as_read(vector, terms, scale_of(loop, step + 1), real, FORM))
        elif step > 0:
            weights = slot(own, matrix, WEIGHT, step - 1) + rows
            weight = tl.load(weights) + through_vector(total, outlet.chain, loop, (matrix, step - 1, rows, real), FORM)
            tl.debug_barrier()  # Several threads may have to read a weight.
            tl.store(weights, weight, real)
        elif outlet.start_grad is not None:
            tl.store(address(outlet.start_grad, matrix, 0, rows), total, real)
