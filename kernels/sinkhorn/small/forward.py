"""Sinkhorn on matrices that stay in registers from the first half-step to the last.

A program first takes the steps in the QUICK form: in the linear domain, one multiply-add an entry, with nothing to
guard the range. If a vector is so far out of range that this could be inexact, it takes them again in FORM.

A matrix that has stopped keeps its states while the others of its tile go on.
"""

import triton
import triton.language as tl

from ...numerics import exp, log
from .. import steps
from ..steps import Constraint, State
from ..tiles import Pair, Sizes, Stop, Vectors, number_of, offset_of
from .io import (
    Batch,
    Logits,
    constraints_of,
    logits,
    prepare,
    read_vector,
    with_marginal,
    write,
    write_counts,
    write_vector,
)

# exp(x) is at most 1, and lost below 2**-126. Times vectors of 2**40, what is lost stays far below rounding.
LOG_RANGE = tl.constexpr(2.0**40)
LINEAR_RANGE = tl.constexpr(2.0**60)  # The product of two stays finite.


@triton.jit
def beginning(start: tl.tensor, constraints: Pair, FORM: tl.constexpr) -> Pair:
    neutral = tl.full(constraints.first.marginal.shape, 0.0 if FORM.log else 1.0, tl.float32)
    return Pair(steps.initial(neutral, FORM), steps.initial(start, FORM))


@triton.jit
def _exponentiated(side: Constraint) -> Constraint:
    return with_marginal(side, exp(side.marginal))


@triton.jit
def quick_problem(x: tl.tensor, start: tl.tensor, constraints: Pair, FORM: tl.constexpr) -> tl.tuple:
    if FORM.log:
        x, start = exp(x), exp(start)
        constraints = Pair(_exponentiated(constraints.first), _exponentiated(constraints.second))
    return x, start, constraints


@triton.jit
def out_of_range(states: Pair, FORM: tl.constexpr) -> tl.tensor:
    limit: tl.constexpr = LOG_RANGE if FORM.log else LINEAR_RANGE
    range_check = tl.sum(tl.sum(states.first.range_check, 2), 1) + tl.sum(tl.sum(states.second.range_check, 2), 1)
    return tl.max(tl.where(range_check < limit, 0, 1), 0) > 0


@triton.jit
def _potential(state: State, side: Constraint, FORM: tl.constexpr) -> State:
    total = log(state.total)
    level = steps.unpadded(side.marginal - (side.damping * total if FORM.damped else total), side, FORM)
    return State(level, tl.zeros_like(level) + 1, state.ratio, total, state.range_check)


@triton.jit
def in_form(states: Pair, constraints: Pair, FORM: tl.constexpr) -> Pair:
    """States of the quick form as those of FORM."""
    if FORM.log:
        first = _potential(states.first, constraints.first, FORM)
        states = Pair(first, _potential(states.second, constraints.second, FORM))
    return states


@triton.jit
def half_step(
    x: tl.tensor, own: State, other: State, side: Constraint, AXIS: tl.constexpr, FORM: tl.constexpr
) -> State:
    return steps.next_state(steps.line_sums(x, own.level, other, AXIS, FORM), own, side, FORM)


@triton.jit
def if_taken(taken: tl.tensor, after: State, before: State, FORM: tl.constexpr) -> State:
    if FORM.stops:
        after = State(
            tl.where(taken, after.level, before.level),
            tl.where(taken, after.factor, before.factor),
            tl.where(taken, after.ratio, before.ratio),
            tl.where(taken, after.total, before.total),
            tl.where(taken, after.range_check, before.range_check),
        )
    return after


@triton.jit
def advance(
    x: tl.tensor,
    states: Pair,
    constraints: Pair,
    pairs: int,
    left: tl.tensor,
    ODD: tl.constexpr,
    AXIS: tl.constexpr,
    FORM: tl.constexpr,
) -> Pair:
    """Where matrices stop, each has `left` half-steps to take."""
    own, other = states
    for pair in range(pairs):
        own = if_taken(2 * pair < left, half_step(x, own, other, constraints.first, AXIS, FORM), own, FORM)
        other = if_taken(2 * pair < left, half_step(x, other, own, constraints.second, 3 - AXIS, FORM), other, FORM)
    if ODD:
        own = half_step(x, own, other, constraints.first, AXIS, FORM)
    return Pair(own, other)


@triton.jit
def converge(
    x: tl.tensor, states: Pair, constraints: Pair, pairs: int, tolerance: float, AXIS: tl.constexpr, FORM: tl.constexpr
) -> tl.tuple:
    """The last states, and the counts. The sums that show an iteration to be the last are those of the next one."""
    own, other = states
    counts, pair = tl.zeros((x.shape[0], 1, 1), tl.int32), 0
    while pair < pairs:
        ahead = half_step(x, own, other, constraints.first, AXIS, FORM)
        violation = tl.sqrt(tl.sum(steps.squared_excess(own, ahead, constraints.first, FORM), 3 - AXIS, keep_dims=True))
        # After a NaN the quick form's result is discarded.
        goes_on = violation > tolerance if FORM.checked else ~(violation <= tolerance)
        taken = (counts == 0) | ((counts == 2 * pair) & goes_on)
        own = if_taken(taken, ahead, own, FORM)
        other = if_taken(taken, half_step(x, other, own, constraints.second, 3 - AXIS, FORM), other, FORM)
        counts += tl.where(taken, 2, 0)
        pair = tl.where(tl.max(tl.sum(tl.sum(counts, 2), 1), 0) > 2 * pair, pair + 1, pairs)
    return Pair(own, other), counts


@triton.jit
def solve(
    x: tl.tensor,
    start: tl.tensor,
    constraints: Pair,
    pairs: int,
    tolerance: float,
    ODD: tl.constexpr,
    AXIS: tl.constexpr,
    FORM: tl.constexpr,
) -> tl.tuple:
    states = beginning(start, constraints, FORM)
    if FORM.stops:
        states, counts = converge(x, states, constraints, pairs, tolerance, AXIS, FORM)
    else:
        states, counts = advance(x, states, constraints, pairs, 0, ODD, AXIS, FORM), 0
    return states, counts


@triton.jit
def scaled(x: tl.tensor, states: Pair, FORM: tl.constexpr) -> tl.tensor:
    """The normalised matrix."""
    if FORM.log:
        x = x + states.first.level + states.second.level
        if FORM.exp:
            x = tl.exp(x)
    else:
        if FORM.ranged:
            x = steps.rescale(x, states.first.level + states.second.level)
        x = x * states.first.factor * states.second.factor
    return x


@triton.jit(do_not_specialize=["batch", "pairs"])
def sinkhorn_forward(
    given: Logits,
    sides: Pair,
    start: "Vectors | None",
    out: Pair,
    stop: "Stop | None",
    batch: int,
    inner: int,
    sizes: Sizes,
    pairs: int,
    offset: float,
    ODD: tl.constexpr,
    AXIS: tl.constexpr,
    TILE: tl.constexpr,
    FORM: tl.constexpr,
    QUICK: tl.constexpr,
) -> None:
    given, sides, out = given, sides, out  # Else Triton 3.6 loses the constants in nested tuples that it passes on.
    where = Batch(tl.program_id(0) * TILE.matrices, batch, inner, sizes.rows, sizes.columns * TILE.run)
    constraints = constraints_of(sides, where, AXIS, TILE, FORM)
    begun = read_vector(start, 0.0 if FORM.log else 1.0, where, 3 - AXIS, TILE)
    x, begun, constraints, shifts = prepare(
        logits(given, constraints, where, TILE, FORM), offset_of(sides, offset), begun, constraints, AXIS, FORM
    )
    quick_x, quick_start, quick_constraints = quick_problem(x, begun, constraints, FORM)
    tolerance = number_of(stop.tolerance, sides.first) if stop is not None else 0.0
    states, counts = solve(quick_x, quick_start, quick_constraints, pairs, tolerance, ODD, AXIS, QUICK)
    if QUICK.checked and out_of_range(states, FORM):
        states, counts = solve(x, begun, constraints, pairs, tolerance, ODD, AXIS, FORM)
        finish(out, x, states, shifts, where, AXIS, TILE, FORM, FORM)
    else:
        states = in_form(states, constraints, FORM)
        finish(out, x, states, shifts, where, AXIS, TILE, FORM, FORM if FORM.log else QUICK)
    if stop is not None:
        write_counts(stop.counts, counts, where, TILE)


@triton.jit
def finish(
    out: Pair,
    x: tl.tensor,
    states: Pair,
    shifts: Pair,
    where: Batch,
    AXIS: tl.constexpr,
    TILE: tl.constexpr,
    FORM: tl.constexpr,
    STATES: tl.constexpr,
) -> None:
    """`out` has the matrix and nothing else, or both sides' sums."""
    if FORM.matrix:
        write(out.first, scaled(x, states, STATES), where, TILE, FORM)
    else:
        write_vector(out.first, states.first.total + shifts.first, where, AXIS, TILE)
        write_vector(out.second, states.second.total + shifts.second, where, 3 - AXIS, TILE)
