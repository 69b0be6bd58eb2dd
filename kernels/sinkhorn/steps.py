"""One Sinkhorn half-step, forward and backward, as every kernel takes it.

The matrix never changes. A half-step sums its lines, weighted by the other side's vector, and renews its own side's:

    log       f = m - logsumexp(x + g)
    linear    u = m / guard(x @ v)
    carried   u = u * m / guard(u * (x @ v)), which is to normalise the matrix u * x * v

A side's state is (level, factor, ratio, total, strain). The log domain has `f` as its level. Otherwise `u` is
`4**level * factor`, `ratio` is the factor before the marginal, and `total` is what the guard sees.
A side's rule is (m, addend, floor, real), where `real` is false on padding.

FORM is a list of words:

    log, carried   as above
    ranged         levels are in use. A carried `u` can outgrow fp32 although no entry of u * x * v does.
    checked        the caller discards the result if `strain` is large, so nothing need guard the range
    absolute       the sums are of magnitudes
    add, clamp     a side has this guard
    marginal       a side's `m` is not neutral
    padded         some lines are padding
    per_marginal   adjoints are kept divided by `m`, so that a marginal of 0 gets its gradient

An adjoint is otherwise the gradient with respect to `f`, or to `log(u)`.
"""

import triton
import triton.language as tl

from ..numerics import LOG2_E, finite_or_zero, log, reciprocal


@triton.constexpr_function
def has(form: str, word: str) -> bool:
    return word in form.split()


@triton.jit
def magnitude(x: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    return tl.abs(x) if has(FORM, "absolute") else x


@triton.jit
def sign(x: tl.tensor) -> tl.tensor:
    return tl.where(x > 0, 1.0, tl.where(x < 0, -1.0, 0.0))


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    """Flushes denormal results, which saves three instructions."""
    return tl.exp2(x * LOG2_E)


@triton.jit
def exponent(x: tl.tensor) -> tl.tensor:
    return (x.to(tl.int32, bitcast=True) >> 23) & 255


@triton.jit
def rescale(x: tl.tensor, level: tl.tensor) -> tl.tensor:
    """`x * 4**level`, exactly. Each half of the power is finite, so that 0 stays 0."""
    half = tl.exp2(tl.minimum(level, 127.0))
    return x * half * half


@triton.jit
def initial(start: tl.tensor, FORM: tl.constexpr) -> tl.tuple:
    zero = tl.zeros_like(start)
    level, factor = (start, zero + 1) if has(FORM, "log") else (zero, start)
    return level, factor, zero + 1, zero, zero


@triton.jit
def weights(x: tl.tensor, level: tl.tensor, other_level: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    """The matrix that factors multiply."""
    if has(FORM, "log"):
        x = exp(x + level + other_level)
    elif has(FORM, "ranged"):
        x = rescale(x, level + other_level)
    return magnitude(x, FORM)


@triton.jit
def raised(factor: tl.tensor, level: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    """A factor that makes up for `weights` taken `level` too low."""
    return factor * exp(level) if has(FORM, "log") else rescale(factor, level)


@triton.jit
def line_sums(x: tl.tensor, level: tl.tensor, other: tl.tuple, AXIS: tl.constexpr, FORM: tl.constexpr) -> tl.tuple:
    """(peak, sum). In the log domain the sum is in units of `exp(finite_or_zero(peak))`."""
    if has(FORM, "log"):
        x += other[0]
        peak = tl.max(x, AXIS, keep_dims=True)
        total = tl.sum(exp(x - finite_or_zero(peak)), AXIS, keep_dims=True)
    else:
        total = tl.sum(weights(x, level, other[0], FORM) * magnitude(other[1], FORM), AXIS, keep_dims=True)
        peak = tl.zeros_like(total)
    return peak, total


@triton.jit
def more_sums(
    sums: tl.tuple, x: tl.tensor, level: tl.tensor, other: tl.tuple, AXIS: tl.constexpr, FORM: tl.constexpr
) -> tl.tuple:
    """`line_sums` of further entries, added to `sums`."""
    if has(FORM, "log"):
        x += other[0]
        peak = tl.maximum(sums[0], tl.max(x, AXIS, keep_dims=True))
        total = sums[1] * exp(sums[0] - finite_or_zero(peak)) + tl.sum(
            exp(x - finite_or_zero(peak)), AXIS, keep_dims=True
        )
    else:
        peak, total = sums[0], sums[1] + line_sums(x, level, other, AXIS, FORM)[1]
    return peak, total


@triton.jit
def merged(sums: tl.tuple, AXIS: tl.constexpr, FORM: tl.constexpr) -> tl.tuple:
    """The `line_sums` of whole lines, from those of their parts."""
    peak, total = tl.max(sums[0], AXIS, keep_dims=True), sums[1]
    if has(FORM, "log"):
        total *= exp(sums[0] - finite_or_zero(peak))
    return peak, tl.sum(total, AXIS, keep_dims=True)


@triton.jit
def guard(total: tl.tensor, rule: tl.tuple, FORM: tl.constexpr) -> tl.tensor:
    if has(FORM, "add"):
        total += rule[1]
    if has(FORM, "clamp"):
        total = tl.where(total < rule[2], rule[2], total)
    return total


@triton.jit
def unpadded(x: tl.tensor, rule: tl.tuple, FORM: tl.constexpr) -> tl.tensor:
    return tl.where(rule[3], x, 0.0) if has(FORM, "padded") else x


@triton.jit
def settle(sums: tl.tuple, before: tl.tuple, rule: tl.tuple, FORM: tl.constexpr) -> tl.tuple:
    """A side's next state."""
    level, factor, ratio, _, strain = before
    if has(FORM, "log"):
        total = unpadded(finite_or_zero(sums[0]) + log(sums[1]), rule, FORM)
        level = rule[0] - total
    else:
        total = sums[1] * magnitude(factor, FORM) if has(FORM, "carried") else sums[1]
        divisor = guard(total, rule, FORM)
        if has(FORM, "ranged"):
            shift = tl.maximum((exponent(factor) - exponent(divisor)) >> 1, -126).to(tl.float32)
            ratio = factor / rescale(divisor, shift)
            level = unpadded(level + shift, rule, FORM)
        elif has(FORM, "carried"):
            ratio = factor * reciprocal(divisor)
        else:
            ratio = reciprocal(divisor) if has(FORM, "checked") else 1 / divisor
        ratio = unpadded(ratio, rule, FORM)
        factor = ratio
        if has(FORM, "marginal"):
            exact: tl.constexpr = not has(FORM, "carried") and not has(FORM, "checked")
            factor = unpadded(rule[0] / divisor, rule, FORM) if exact else ratio * rule[0]
        strain += tl.abs(factor) + tl.abs(sums[1] if has(FORM, "carried") else ratio)
    return level, factor, ratio, total, strain


@triton.jit
def gain(state: tl.tuple, FORM: tl.constexpr) -> tl.tensor:
    """What turns the gradient of a state's factor, as `line_sums` reads it, into an adjoint."""
    if has(FORM, "log"):
        result = tl.full(state[0].shape, 1.0, tl.float32)
    elif has(FORM, "per_marginal"):
        result = state[2] * sign(state[1]) if has(FORM, "absolute") else state[2]
    else:
        result = magnitude(state[1], FORM)
    return result


@triton.jit
def retreat(adjoint: tl.tensor, before: tl.tuple, after: tl.tuple, rule: tl.tuple, FORM: tl.constexpr) -> tl.tuple:
    """(level, pull, carry) of a half-step, given the adjoint of its result.

    The sums' gradient is `pull`, for `weights` at this `level`. `carry` is a part of the adjoint of `before`.
    """
    carry, total = tl.zeros_like(adjoint), after[3]
    if has(FORM, "log"):
        level, pull = -total, -adjoint
    else:
        level = before[0]
        pull = -adjoint * rule[0] if has(FORM, "per_marginal") else -adjoint
        divisor = guard(total, rule, FORM)
        inverse = reciprocal(divisor) if has(FORM, "checked") else 1 / divisor
        pull *= inverse
        if has(FORM, "carried"):  # Without a guard, `before` cancels.
            pull *= magnitude(before[1], FORM)
            if has(FORM, "add"):
                carry = adjoint * (rule[1] * inverse)
        if has(FORM, "clamp"):
            pull = tl.where(total < rule[2], 0.0, pull)
            if has(FORM, "carried"):
                carry = tl.where(total < rule[2], adjoint, carry)
    return level, unpadded(pull, rule, FORM), unpadded(carry, rule, FORM)


@triton.jit
def pulled_sums(x: tl.tensor, level: tl.tensor, pulled: tl.tuple, AXIS: tl.constexpr, FORM: tl.constexpr) -> tl.tensor:
    """The gradient that a half-step, `pulled` back by `retreat`, gives the factors that it read."""
    return tl.sum(weights(x, level, pulled[0], FORM) * pulled[1], AXIS, keep_dims=True)


@triton.jit
def pulled_entries(x: tl.tensor, read: tl.tuple, pulled: tl.tuple, FORM: tl.constexpr) -> tl.tensor:
    """The gradient that it gives the matrix, or its magnitudes. `read` is the state that it read."""
    if has(FORM, "log"):
        result = weights(x, read[0], pulled[0], FORM) * pulled[1]
    else:
        result = pulled[1] * magnitude(read[1], FORM)
        if has(FORM, "ranged"):
            result = rescale(result, read[0] + pulled[0])
    return result
