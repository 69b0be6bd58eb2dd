"""What the kernels know of the rows, or of the columns. The same kernels serve both, as their own side and the other.

A side's table is fp32 [batch, slots, padded lines]. It starts with three slots that hold for the whole loop, and goes
on with three for each iteration. The forward has one iteration's, which it overwrites. Padding adds nothing to a sum.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...numerics import INF, power
from ..strided import Strided, address

UNIT, TERM, BASE = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)  # `halves` and `factors` explain two of them.
# The vector that a half-step reads from this side; the sums that one makes of it; and their gradient.
READ, TOTAL, WEIGHT = tl.constexpr(3), tl.constexpr(4), tl.constexpr(5)
ITERATION = tl.constexpr(3)  # slots


class Form(NamedTuple):
    log: bool
    source: str  # a spec's, or "halves" for a product on the tensor cores
    program: str
    numbers: int
    terms: bool  # They are added to each entry.
    folded: bool  # They are in `READ` and `TOTAL` instead, times the half-step's scale.
    halves: int  # of each number, 1 for TF32
    depth: int  # the features that are taken at once
    deep: bool  # There are more than that.
    precision: str  # of a product of fp32 factors


class Side(NamedTuple):
    size: int  # lines
    padded: int
    points: Strided  # fp32 [batch, features, padded], fp16 [batch, halves, padded, features], or the stored matrix
    table: Any
    slots: int


class Loop(NamedTuple):
    steps: Any
    numbers: Any
    half_steps: int
    features: int


class Chain(NamedTuple):
    """A side's operands and results that have an entry for each of its half-steps."""

    sums: Strided
    marginals: Strided | None
    marginal_grads: Strided | None = None


@triton.jit
def slot(side: Side, matrix: tl.tensor, first: tl.tensor, step: tl.tensor) -> tl.tensor:
    return side.table + (matrix * side.slots + first + step // 2 * ITERATION) * side.padded


@triton.jit
def scale_of(loop: Loop, step: tl.tensor) -> tl.tensor:
    return tl.load(loop.steps + 4 * tl.minimum(step, loop.half_steps - 1))


@triton.jit
def _divisor(total: tl.tensor, loop: Loop, step: tl.tensor) -> tl.tensor:
    exponent, floor = tl.load(loop.steps + 4 * step + 1), tl.load(loop.steps + 4 * step + 3)
    guarded = tl.maximum(total + tl.load(loop.steps + 4 * step + 2), floor, propagate_nan=tl.PropagateNan.ALL)
    return tl.where(exponent == 1, guarded, power(guarded, tl.broadcast(exponent, guarded)[0]))


@triton.jit
def next_vector(total: tl.tensor, chain: Chain, loop: Loop, where: tl.tuple, FORM: tl.constexpr) -> tl.tensor:
    matrix, step, lines, real = where
    if chain.marginals is None:
        marginal = tl.where(real, 0.0 if FORM.log else 1.0, 0.0)
    else:
        marginal = tl.load(address(chain.marginals, matrix, step // 2, lines), real, 0.0)
    if FORM.log:
        vector = marginal - total * tl.load(loop.steps + 4 * step + 1)
    else:
        vector = tl.div_rn(marginal, _divisor(total, loop, step))
    return vector


@triton.jit
def through_vector(grad: tl.tensor, chain: Chain, loop: Loop, where: tl.tuple, FORM: tl.constexpr) -> tl.tensor:
    """From the gradient of a half-step's vector, store that of its marginal and return that of its sums."""
    matrix, step, lines, real = where
    through = grad * -tl.load(loop.steps + 4 * step + 1)
    if not FORM.log:
        total = tl.load(address(chain.sums, matrix, step // 2, lines), real, 1.0)
        added = total + tl.load(loop.steps + 4 * step + 2)
        through *= tl.div_rn(next_vector(total, chain, loop, where, FORM), added)
        through = tl.where(added < tl.load(loop.steps + 4 * step + 3), 0.0, through)
        grad = tl.div_rn(grad, _divisor(total, loop, step))
    if chain.marginal_grads is not None:
        tl.store(address(chain.marginal_grads, matrix, step // 2, lines), grad, real)
    return through


@triton.jit
def as_read(vector: tl.tensor, terms: tl.tensor, scale: tl.tensor, real: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    """For the slot `READ` of a half-step with this scale."""
    return tl.where(real, vector + terms * scale if FORM.folded else vector, -INF if FORM.log else 0.0)
