"""The launch that lays out a side's points, and fills its table as far as that is known."""

import triton
import triton.language as tl

from ...numerics import INF
from ..strided import Strided, address
from .halves import split, units_of
from .sides import READ, TERM, TOTAL, UNIT, WEIGHT, Chain, Loop, Side, as_read, next_vector, scale_of, slot


@triton.jit
def _features(points: Strided, loop: Loop, where: tl.tuple, features: tl.tensor) -> tl.tensor:
    matrix, lines, real = where
    return tl.load(address(points, matrix, lines, features), real & (features < loop.features), 0.0)


@triton.jit
def _lay_out(side: Side, points: Strided, loop: Loop, where: tl.tuple, FORM: tl.constexpr) -> None:
    matrix, lines, _ = where
    WIDTH: tl.constexpr = FORM.depth if FORM.source == "halves" else 4
    features = tl.arange(0, WIDTH)[None, :]
    if FORM.source == "halves":
        peak = tl.full(lines.shape, 0.0, tl.float32)
        for first in range(0, loop.features, WIDTH):
            peak = tl.maximum(peak, tl.max(tl.abs(_features(points, loop, where, first + features)), 1, keep_dims=True))
        unit, inverse = units_of(peak)
        tl.store(slot(side, matrix, UNIT, 0) + lines, unit)
    for first in range(0, loop.features, WIDTH):
        values = _features(points, loop, where, first + features)
        if FORM.source == "halves":
            halves = split(values * inverse, tl.constexpr(FORM.halves))
            for half in tl.static_range(tl.constexpr(FORM.halves)):
                tl.store(address(side.points, matrix, half, lines) + first + features, halves[half])
        else:
            tl.store(address(side.points, matrix, first + features, lines), values, first + features < loop.features)


@triton.jit
def _recall(side: Side, chain: Chain, grads: Strided, loop: Loop, where: tl.tuple, FORM: tl.constexpr) -> None:
    """For the backward: a half-step's sums and their upstream gradient, and the vector that the next one read."""
    matrix, step, lines, real = where
    total = tl.load(address(chain.sums, matrix, step // 2, lines), real, -INF)
    terms = tl.load(slot(side, matrix, TERM, 0) + lines)
    if step + 1 < loop.half_steps:
        vector = as_read(next_vector(total, chain, loop, where, FORM), terms, scale_of(loop, step + 1), real, FORM)
        tl.store(slot(side, matrix, READ, step + 1) + lines, vector)
    elif chain.marginal_grads is not None:
        tl.store(address(chain.marginal_grads, matrix, step // 2, lines), 0.0, real)
    level = tl.fma(terms, -scale_of(loop, step), total) if FORM.folded else total
    tl.store(slot(side, matrix, TOTAL, step) + lines, tl.where(total == -INF, INF, level))  # No entry has a share.
    weight = tl.load(address(grads, matrix, step // 2, lines), real, 0.0)
    tl.store(slot(side, matrix, WEIGHT, step) + lines, weight)


@triton.jit(do_not_specialize=["first_step"])
def sinkhorn_prepare(
    side: Side,
    points: Strided | None,
    terms: Strided | None,
    start: Strided | None,
    chain: Chain | None,
    grads: Strided | None,
    loop: Loop,
    first_step: int,
    BLOCK: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    side, chain = side, chain  # Else Triton 3.6 loses the constants in nested tuples.
    blocks = side.padded // BLOCK
    matrix, lines = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    real = lines < side.size
    if points is not None:
        _lay_out(side, points, loop, (matrix, lines[:, None], real[:, None]), FORM)
    term, vector = tl.full((BLOCK,), 0.0, tl.float32), tl.full((BLOCK,), 0.0 if FORM.log else 1.0, tl.float32)
    if terms is not None:
        term = tl.load(address(terms, matrix, 0, lines), real, 0.0)
    if start is not None:
        vector = tl.load(address(start, matrix, 0, lines), real, 0.0)
    tl.store(slot(side, matrix, TERM, 0) + lines, term)
    tl.store(slot(side, matrix, READ, 0) + lines, as_read(vector, term, scale_of(loop, 0), real, FORM))
    if grads is not None:
        tl.debug_barrier()
        for step in range(first_step, loop.half_steps, 2):
            _recall(side, chain, grads, loop, (matrix, step, lines, real), FORM)
