"""One Sinkhorn half-step, forward and backward, as every kernel takes it.

The matrix never changes. A half-step sums its lines, weighted by the other side's vector, and renews its own side's:

    log       f = m - damping * logsumexp(x + g)
    linear    u = m / guard(x @ v) ** damping
    carried   u = u * m / guard(u * (x @ v)), which is to normalise the matrix u * x * v

A side's adjoint is the gradient with respect to `f`, or to `log(u)`.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..numerics import exp, finite_or_zero, log, power, reciprocal
from .spec import Operands, Spec


class Form(NamedTuple):
    """The kernels' flags."""

    log: bool
    carried: bool
    ranged: bool  # Levels are in use. A carried `u` can outgrow fp32 although no entry of u * x * v does.
    absolute: bool  # The sums are of magnitudes.
    adds_eps: bool  # on either side
    clamps: bool
    marginal: bool  # A side's `m` is not neutral.
    per_marginal: bool  # Adjoints are kept divided by `m`, so that a marginal of 0 gets its gradient.
    matrix: bool  # This and the next four are the spec's.
    softmax: bool
    softmax_rows: bool
    exp: bool
    logits: bool
    damped: bool = False  # on either side
    stops: bool = False
    padded: bool = True  # Some lines are padding.
    checked: bool = False  # The caller discards the result if `range_check` is large, so nothing need guard the range.
    transposed: bool = False  # The rows are adjacent in memory.

    @staticmethod
    def of(spec: Spec, operands: Operands, gradients: Operands | None) -> "Form":
        """One that is right for any input."""
        constant = all(side.constant == spec.neutral for side in spec.sides)
        learnt = gradients is not None and any(vector is not None for _, vector in gradients.vectors)
        return Form(
            log=spec.log,
            carried=spec.carried,
            ranged=spec.carried,
            absolute=spec.absolute,
            adds_eps=any(side.adds_eps for side in spec.sides),
            clamps=any(side.clamps for side in spec.sides),
            marginal=not constant or spec.damped or operands.first is not None or operands.second is not None,
            per_marginal=learnt and not spec.log,
            matrix=spec.matrix,
            softmax=spec.softmax != 0,
            softmax_rows=spec.softmax == -1,
            exp=spec.exp,
            logits=spec.logits,
            damped=spec.damped,
            stops=spec.stops,
        )


class State(NamedTuple):
    """A side's vector. In the log domain `f` is the level. Otherwise `u` is `4**level * factor`."""

    level: Any
    factor: Any
    ratio: Any  # the factor before the marginal
    total: Any  # the sums, as the guard saw them
    range_check: Any  # the sum of all magnitudes so far


class Constraint(NamedTuple):
    """What a side's half-step applies."""

    marginal: Any
    eps: Any
    floor: Any
    damping: Any
    real: Any  # false on padding


class Sums(NamedTuple):
    """In the log domain, the total is in units of `exp(finite_or_zero(peak))`."""

    peak: Any
    total: Any


class Scaling(NamedTuple):
    """What a sum reads of the other side: its `State`'s first two fields, or its `StepGradient`'s."""

    level: Any
    factor: Any


class StepGradient(NamedTuple):
    level: Any
    factor: Any  # the gradient of the sums, for `weights` at this level
    carry: Any  # a part of the adjoint of the state before


@triton.jit
def magnitude(x: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    return tl.abs(x) if FORM.absolute else x


@triton.jit
def sign(x: tl.tensor) -> tl.tensor:
    return tl.where(x > 0, 1.0, tl.where(x < 0, -1.0, 0.0))


@triton.jit
def exponent(x: tl.tensor) -> tl.tensor:
    return (x.to(tl.int32, bitcast=True) >> 23) & 255


@triton.jit
def rescale(x: tl.tensor, level: tl.tensor) -> tl.tensor:
    """`x * 4**level`, exactly. Each half of the power is finite, so that 0 stays 0."""
    half = tl.exp2(tl.minimum(level, 127.0))
    return x * half * half


@triton.jit
def initial(start: tl.tensor, FORM: tl.constexpr) -> State:
    zero = tl.zeros_like(start)
    level, factor = (start, zero + 1) if FORM.log else (zero, start)
    return State(level, factor, zero + 1, zero, zero)


@triton.jit
def weights(x: tl.tensor, level: tl.tensor, other_level: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    """The matrix that factors multiply."""
    if FORM.log:
        x = exp(x + level + other_level)
    elif FORM.ranged:
        x = rescale(x, level + other_level)
    return magnitude(x, FORM)


@triton.jit
def raised(factor: tl.tensor, level: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    """A factor that makes up for `weights` taken `level` too low."""
    return factor * exp(level) if FORM.log else rescale(factor, level)


@triton.jit
def line_sums(x: tl.tensor, level: tl.tensor, other: Scaling, AXIS: tl.constexpr, FORM: tl.constexpr) -> Sums:
    if FORM.log:
        x += other.level
        peak = tl.max(x, AXIS, keep_dims=True)
        total = tl.sum(exp(x - finite_or_zero(peak)), AXIS, keep_dims=True)
    else:
        total = tl.sum(weights(x, level, other.level, FORM) * magnitude(other.factor, FORM), AXIS, keep_dims=True)
        peak = tl.zeros_like(total)
    return Sums(peak, total)


@triton.jit
def more_sums(
    sums: Sums, x: tl.tensor, level: tl.tensor, other: Scaling, AXIS: tl.constexpr, FORM: tl.constexpr
) -> Sums:
    """`line_sums` of further entries, added to `sums`."""
    if FORM.log:
        x += other.level
        peak = tl.maximum(sums.peak, tl.max(x, AXIS, keep_dims=True))
        total = sums.total * exp(sums.peak - finite_or_zero(peak)) + tl.sum(
            exp(x - finite_or_zero(peak)), AXIS, keep_dims=True
        )
    else:
        peak, total = sums.peak, sums.total + line_sums(x, level, other, AXIS, FORM).total
    return Sums(peak, total)


@triton.jit
def merged(sums: Sums, AXIS: tl.constexpr, LOG: tl.constexpr) -> Sums:
    """The `line_sums` of whole lines, from those of their parts."""
    peak, total = tl.max(sums.peak, AXIS, keep_dims=True), sums.total
    if LOG:
        total *= exp(sums.peak - finite_or_zero(peak))
    return Sums(peak, tl.sum(total, AXIS, keep_dims=True))


@triton.jit
def guard(total: tl.tensor, side: Constraint, FORM: tl.constexpr) -> tl.tensor:
    if FORM.adds_eps:
        total += side.eps
    if FORM.clamps:
        total = tl.where(total < side.floor, side.floor, total)
    return total


@triton.jit
def unpadded(x: tl.tensor, side: Constraint, FORM: tl.constexpr) -> tl.tensor:
    return tl.where(side.real, x, 0.0) if FORM.padded else x


@triton.jit
def next_state(sums: Sums, before: State, side: Constraint, FORM: tl.constexpr) -> State:
    level, factor, ratio, _, range_check = before
    if FORM.log:
        total = unpadded(finite_or_zero(sums.peak) + log(sums.total), side, FORM)
        level = side.marginal - (side.damping * total if FORM.damped else total)
    else:
        total = sums.total * magnitude(factor, FORM) if FORM.carried else sums.total
        divisor = guard(total, side, FORM)
        if FORM.ranged:
            shift = tl.maximum((exponent(factor) - exponent(divisor)) >> 1, -126).to(tl.float32)
            ratio = factor / rescale(divisor, shift)
            level = unpadded(level + shift, side, FORM)
        elif FORM.carried:
            ratio = factor * reciprocal(divisor)
        elif FORM.damped:
            ratio = exp(-side.damping * log(divisor)) if FORM.checked else power(divisor, -side.damping)
            # The ratio hides a small sum if the damping is small, and may underflow beside the marginal if it is large.
            range_check += unpadded(reciprocal(divisor) + side.marginal, side, FORM)
        else:
            ratio = reciprocal(divisor) if FORM.checked else 1 / divisor
        ratio = unpadded(ratio, side, FORM)
        factor = ratio
        if FORM.marginal:
            exact: tl.constexpr = not FORM.carried and not FORM.checked and not FORM.damped
            factor = unpadded(side.marginal / divisor, side, FORM) if exact else ratio * side.marginal
        range_check += tl.abs(factor) + tl.abs(sums.total if FORM.carried else ratio)
    return State(level, factor, ratio, total, range_check)


@triton.jit
def squared_excess(before: State, after: State, side: Constraint, FORM: tl.constexpr) -> tl.tensor:
    """Of each line's sum over its marginal, as the half-step from `before` to `after` found the normalised matrix."""
    if FORM.log:
        excess = exp(side.marginal) * (exp(after.total - before.total) - 1)
    else:
        excess = (after.total if FORM.carried else after.total * before.factor) - side.marginal
    return unpadded(excess * excess, side, FORM)


@triton.jit
def to_adjoint(state: State, FORM: tl.constexpr) -> tl.tensor:
    """What turns the gradient of a state's factor, as `line_sums` reads it, into an adjoint."""
    if FORM.log:
        result = tl.full(state.level.shape, 1.0, tl.float32)
    elif FORM.per_marginal:
        result = state.ratio * sign(state.factor) if FORM.absolute else state.ratio
    else:
        result = magnitude(state.factor, FORM)
    return result


@triton.jit
def step_backward(
    adjoint: tl.tensor, before: State, after: State, side: Constraint, FORM: tl.constexpr
) -> StepGradient:
    """`adjoint` is that of the state `after` the half-step."""
    carry, total = tl.zeros_like(adjoint), after.total
    if FORM.damped:
        adjoint *= side.damping
    if FORM.log:
        level, grad_sums = -total, -adjoint
    else:
        level = before.level
        grad_sums = -adjoint * side.marginal if FORM.per_marginal else -adjoint
        divisor = guard(total, side, FORM)
        inverse = reciprocal(divisor) if FORM.checked else 1 / divisor
        grad_sums *= inverse
        if FORM.carried:  # Without a guard, `before` cancels.
            grad_sums *= magnitude(before.factor, FORM)
            if FORM.adds_eps:
                carry = adjoint * (side.eps * inverse)
        if FORM.clamps:
            grad_sums = tl.where(total < side.floor, 0.0, grad_sums)
            if FORM.carried:
                carry = tl.where(total < side.floor, adjoint, carry)
    return StepGradient(level, unpadded(grad_sums, side, FORM), unpadded(carry, side, FORM))


@triton.jit
def factor_gradient(
    x: tl.tensor, level: tl.tensor, grad: StepGradient, AXIS: tl.constexpr, FORM: tl.constexpr
) -> tl.tensor:
    """The gradient that a half-step gives the factors that it read."""
    return tl.sum(weights(x, level, grad.level, FORM) * grad.factor, AXIS, keep_dims=True)


@triton.jit
def matrix_gradient(x: tl.tensor, read: State, grad: StepGradient, FORM: tl.constexpr) -> tl.tensor:
    """The gradient that it gives the matrix, or its magnitudes. `read` is the state that it read."""
    if FORM.log:
        result = weights(x, read.level, grad.level, FORM) * grad.factor
    else:
        result = grad.factor * magnitude(read.factor, FORM)
        if FORM.ranged:
            result = rescale(result, read.level + grad.level)
    return result
