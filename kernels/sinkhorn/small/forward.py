"""Sinkhorn on matrices that stay in registers from the first half-step to the last.

A program first takes the steps in the QUICK form: in the linear domain, one multiply-add an entry, with nothing to
guard the range. If a vector has strayed so far that this could be inexact, it takes them again in FORM.
"""

import triton
import triton.language as tl

from ...numerics import log
from .. import steps
from ..steps import has
from ..tiles import offset_of
from .io import logits, prepare, read_vector, rule_of, write, write_vector

# exp(x) is at most 1, and lost below 2**-126. Times vectors of 2**40, what is lost stays far below rounding.
LOG_STRAIN = tl.constexpr(2.0**40)
LINEAR_STRAIN = tl.constexpr(2.0**60)  # The product of two stays finite.


@triton.jit
def beginning(start: tl.tensor, rules: tl.tuple, FORM: tl.constexpr) -> tl.tuple:
    neutral = tl.full(rules[0][0].shape, 0.0 if has(FORM, "log") else 1.0, tl.float32)
    return steps.initial(neutral, FORM), steps.initial(start, FORM)


@triton.jit
def quick_problem(x: tl.tensor, start: tl.tensor, rules: tl.tuple, FORM: tl.constexpr) -> tl.tuple:
    if has(FORM, "log"):
        x, start = steps.exp(x), steps.exp(start)
        rules = (
            (steps.exp(rules[0][0]), rules[0][1], rules[0][2], rules[0][3]),
            (steps.exp(rules[1][0]), rules[1][1], rules[1][2], rules[1][3]),
        )
    return x, start, rules


@triton.jit
def strayed(states: tl.tuple, FORM: tl.constexpr) -> tl.tensor:
    limit: tl.constexpr = LOG_STRAIN if has(FORM, "log") else LINEAR_STRAIN
    strain = tl.sum(tl.sum(states[0][4], 2), 1) + tl.sum(tl.sum(states[1][4], 2), 1)
    return tl.max(tl.where(strain < limit, 0, 1), 0) > 0


@triton.jit
def in_form(state: tl.tuple, rule: tl.tuple, FORM: tl.constexpr) -> tl.tuple:
    """A state of the quick form as one of FORM."""
    if has(FORM, "log"):
        state = steps.initial(steps.unpadded(rule[0] - log(state[3]), rule, FORM), FORM)
    return state


@triton.jit
def half_step(
    x: tl.tensor, own: tl.tuple, other: tl.tuple, rule: tl.tuple, AXIS: tl.constexpr, FORM: tl.constexpr
) -> tl.tuple:
    return steps.settle(steps.line_sums(x, own[0], other, AXIS, FORM), own, rule, FORM)


@triton.jit
def advance(
    x: tl.tensor,
    states: tl.tuple,
    rules: tl.tuple,
    pairs: int,
    ODD: tl.constexpr,
    AXIS: tl.constexpr,
    FORM: tl.constexpr,
) -> tl.tuple:
    own, other = states
    for _pair in range(pairs):
        own = half_step(x, own, other, rules[0], AXIS, FORM)
        other = half_step(x, other, own, rules[1], 3 - AXIS, FORM)
    if ODD:
        own = half_step(x, own, other, rules[0], AXIS, FORM)
    return own, other


@triton.jit
def scaled(x: tl.tensor, states: tl.tuple, FORM: tl.constexpr) -> tl.tensor:
    """The normalised matrix."""
    if has(FORM, "log"):
        x = x + states[0][0] + states[1][0]
        if has(FORM, "exp"):
            x = tl.exp(x)
    else:
        if has(FORM, "ranged"):
            x = steps.rescale(x, states[0][0] + states[1][0])
        x = x * states[0][1] * states[1][1]
    return x


@triton.jit(do_not_specialize=["batch", "pairs"])
def sinkhorn_forward(
    given: tl.tuple,
    sides: tl.tuple,
    start: "tl.tuple | None",
    out: tl.tuple,
    batch: int,
    inner: int,
    sizes: tl.tuple,
    pairs: int,
    offset: float,
    ODD: tl.constexpr,
    AXIS: tl.constexpr,
    TILE: tl.constexpr,
    FORM: tl.constexpr,
    QUICK: tl.constexpr,
) -> None:
    given, sides, out = (
        given,
        sides,
        out,
    )  # Else Triton 3.6 loses the constants in nested tuples when it passes them on.
    where = tl.program_id(0) * TILE[0], batch, inner, (sizes[0], sizes[1] * TILE[5])
    rules = rule_of(sides[0], where, AXIS, TILE, FORM), rule_of(sides[1], where, 3 - AXIS, TILE, FORM)
    begun = read_vector(start, 0.0 if has(FORM, "log") else 1.0, where, 3 - AXIS, TILE)
    x, begun, shifts = prepare(
        logits(given, rules, where, TILE, FORM), offset_of(sides, offset), begun, rules, AXIS, FORM
    )
    quick_x, quick_start, quick_rules = quick_problem(x, begun, rules, FORM)
    states = advance(quick_x, beginning(quick_start, rules, QUICK), quick_rules, pairs, ODD, AXIS, QUICK)
    if has(QUICK, "checked") and strayed(states, FORM):
        states = advance(x, beginning(begun, rules, FORM), rules, pairs, ODD, AXIS, FORM)
        finish(out, x, states, shifts, where, AXIS, TILE, FORM, FORM)
    else:
        states = in_form(states[0], rules[0], FORM), in_form(states[1], rules[1], FORM)
        finish(out, x, states, shifts, where, AXIS, TILE, FORM, FORM if has(FORM, "log") else QUICK)


@triton.jit
def finish(
    out: tl.tuple,
    x: tl.tensor,
    states: tl.tuple,
    shifts: tl.tuple,
    where: tl.tuple,
    AXIS: tl.constexpr,
    TILE: tl.constexpr,
    FORM: tl.constexpr,
    STATES: tl.constexpr,
) -> None:
    if has(FORM, "matrix"):
        write(out[0], scaled(x, states, STATES), where, TILE, FORM)
    else:
        plane: tl.constexpr = 0 if has(FORM, "log") else 1
        write_vector(out[0], states[0][plane] - shifts[0], where, AXIS, TILE)
        write_vector(out[1], states[1][plane] - shifts[1], where, 3 - AXIS, TILE)
