"""The matrix's gradient as a product over the half-steps, which spares an exponential for each entry and half-step.

A linear half-step adds `weight[i] * vector[j]`. One in the log domain also has `exp(scale * K + vector[j] - total[i])`.
With each line's last sum taken out as its `BASE`, that is `exp(scale * K + base[i] + base[j])` times a factor of each
line. This holds from the first half-step on after which the scale stays, and the levels are near their bases.
"""

import triton
import triton.language as tl

from ...numerics import exp
from ..strided import Strided, address
from .sides import BASE, READ, TOTAL, WEIGHT, Loop, Side, scale_of, slot

STEPS = tl.constexpr(32)  # at once
BELOW, ABOVE = tl.constexpr(32.0), tl.constexpr(20.0)  # how far a level may be from its base, within fp32's range
MASKED, COARSE = tl.constexpr(1e6), tl.constexpr(1e4)  # A level so far below has no share, if no base is this large.


@triton.jit(do_not_specialize=["first_step"])
def sinkhorn_factors(
    side: Side,
    loop: Loop,
    factors: Strided,
    first_near: tl.tensor,
    first_step: int,
    BLOCK: tl.constexpr,
    LOG: tl.constexpr,
) -> None:
    """`factors` is [batch, padded lines, padded half-steps]. `first_near` has an int32 for each matrix, at first 0."""
    side = side  # Else Triton 3.6 loses the constants in nested tuples.
    blocks = side.padded // BLOCK
    matrix = (tl.program_id(0) // blocks).to(tl.int64)
    lines = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)[:, None]
    if LOG:
        last = loop.half_steps - 1 - (loop.half_steps + 1 + first_step) % 2
        has_sum = lines < tl.where(last >= 0, side.size, 0)
        base = -tl.load(slot(side, matrix, TOTAL, tl.maximum(last, 0)) + lines, has_sum, 0.0)
        tl.store(slot(side, matrix, BASE, 0) + lines, base)
    for first in range(0, loop.half_steps, STEPS):
        step = first + tl.arange(0, STEPS)[None, :]
        real, summed = (lines < side.size) & (step < loop.half_steps), step % 2 == first_step
        level = tl.load(slot(side, matrix, tl.where(summed, TOTAL, READ), step) + lines, real, 0.0)
        weight = tl.load(slot(side, matrix, WEIGHT, step) + lines, real & summed, 0.0)
        if LOG:
            level, scale = tl.where(summed, -level, level) - base, scale_of(loop, step)
            near = (level < ABOVE) & ((level > -BELOW) | (level < -MASKED)) & (tl.abs(base) < COARSE)
            near &= scale == scale_of(loop, loop.half_steps)
            tl.atomic_max(first_near + matrix, tl.max(tl.where(real & ~near, step + 1, 0)), sem="relaxed")
            factor = tl.where(real & near, tl.where(summed, weight * scale, 1.0) * exp(level), 0.0)
        else:
            factor = tl.where(summed, weight, level)
        tl.store(address(factors, matrix, lines, step), factor)
