"""The gradient of Sinkhorn on small matrices, for which nothing but the inputs is saved.

A program reruns the forward, checkpoints the vectors every few half-steps, and replays a segment at a time, last first.

Where the results are sums, the last state is not among them. The forward is then rerun one half-step short, and both
results are sums of the states that it ends with.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...numerics import reciprocal
from .. import steps
from ..steps import Constraint, State, StepGradient
from ..tiles import Pair, Sizes, Vectors, offset_of
from .checkpoints import Tape, rerun, saved_before, states_at
from .forward import beginning, half_step, if_taken, in_form, out_of_range, quick_problem, scaled
from .io import (
    Batch,
    Logits,
    constraints_of,
    logits,
    padded_with,
    prepare,
    read,
    read_counts,
    read_vector,
    write,
    write_vector,
)


class Adjoints(NamedTuple):
    current: Any  # of a side's state
    total: Any  # the sum of the later ones, which is the marginal's


class Gradients(NamedTuple):
    x: Any
    first: Any
    second: Any
    start: Any


@triton.jit
def segment_backward(
    x: tl.tensor,
    states: Pair,
    constraints: Pair,
    dx: tl.tensor,
    adjoints: Pair,
    left: tl.tensor,
    STEPS: tl.constexpr,
    AXIS: tl.constexpr,
    FORM: tl.constexpr,
) -> tl.tuple:
    """From STEPS half-steps after `states` back to them. Where matrices stop, each took only `left` of them."""
    if STEPS > 0:
        own, other = states
        after = half_step(x, own, other, constraints.first, AXIS, FORM)
        turned, swapped = Pair(constraints.second, constraints.first), Pair(adjoints.second, adjoints.first)
        later = Pair(other, if_taken(left > 0, after, own, FORM))
        dx, swapped = segment_backward(x, later, turned, dx, swapped, left - 1, STEPS - 1, 3 - AXIS, FORM)
        theirs, mine = swapped
        grad = steps.step_backward(mine.current, own, after, constraints.first, FORM)
        used = mine.current
        if FORM.stops:  # A half-step that was not taken hands on the adjoint, and adds nothing.
            grad = StepGradient(grad.level, tl.where(left > 0, grad.factor, 0.0), tl.where(left > 0, grad.carry, used))
            used = tl.where(left > 0, used, 0.0)
        dx += steps.matrix_gradient(x, other, grad, FORM)
        gathered = steps.to_adjoint(other, FORM) * steps.factor_gradient(x, other.level, grad, 3 - AXIS, FORM)
        adjoints = Pair(Adjoints(grad.carry, mine.total + used), Adjoints(theirs.current + gathered, theirs.total))
    return dx, adjoints


@triton.jit
def unwind(
    x: tl.tensor,
    states: Pair,
    constraints: Pair,
    seeds: tl.tuple,
    tape: Tape,
    STEPS: tl.constexpr,
    AXIS: tl.constexpr,
    TILE: tl.constexpr,
    FORM: tl.constexpr,
) -> tl.tuple:
    """The gradient of the matrix through the half-steps, and the sides' adjoints at the start."""
    dx, first, second = seeds
    adjoints = Pair(Adjoints(first, tl.zeros_like(first)), Adjoints(second, tl.zeros_like(second)))
    dx, adjoints = segment_backward(x, states, constraints, dx, adjoints, 0, STEPS.last, AXIS, FORM)
    for done in range(tape.segments):
        segment = tape.segments - 1 - done
        saved = states_at(x, constraints, tape, segment, STEPS, AXIS, TILE, FORM)
        left = tape.counts - segment * STEPS.whole
        dx, adjoints = segment_backward(x, saved, constraints, dx, adjoints, left, STEPS.whole, AXIS, FORM)
    return dx * steps.sign(x) if FORM.absolute else dx, adjoints


@triton.jit
def with_sums(x: tl.tensor, last: Pair, constraints: Pair, AXIS: tl.constexpr, FORM: tl.constexpr) -> Pair:
    """The states that hold the results: `last`, or those that each side would take next."""
    if not FORM.matrix:
        first = half_step(x, last.first, last.second, constraints.first, AXIS, FORM)
        last = Pair(first, half_step(x, last.second, last.first, constraints.second, 3 - AXIS, FORM))
    return last


@triton.jit
def _through_sums(
    grad: tl.tensor,
    x: tl.tensor,
    summed: State,
    other: State,
    side: Constraint,
    AXIS: tl.constexpr,
    FORM: tl.constexpr,
) -> tl.tuple:
    """From the gradient of a side's sums to the matrix's, and to the other side's adjoint."""
    if FORM.checked:  # The result is their logarithm.
        grad = steps.unpadded(grad * reciprocal(summed.total), side, FORM)
    step = StepGradient(-summed.total if FORM.log else summed.level, grad, grad)
    adjoint = steps.to_adjoint(other, FORM) * steps.factor_gradient(x, other.level, step, 3 - AXIS, FORM)
    return steps.matrix_gradient(x, other, step, FORM), adjoint


@triton.jit
def seeds_of_sums(
    upstream: Pair,
    x: tl.tensor,
    last: Pair,
    summed: Pair,
    constraints: Pair,
    where: Batch,
    AXIS: tl.constexpr,
    TILE: tl.constexpr,
    FORM: tl.constexpr,
) -> tl.tuple:
    """The matrix's gradient so far, and the adjoints of the last states."""
    grad = read_vector(upstream.first, 0.0, where, AXIS, TILE)
    dx, second = _through_sums(grad, x, summed.first, last.second, constraints.first, AXIS, FORM)
    grad = read_vector(upstream.second, 0.0, where, 3 - AXIS, TILE)
    more, first = _through_sums(grad, x, summed.second, last.first, constraints.second, 3 - AXIS, FORM)
    return dx + more, first, second


@triton.jit
def seeds_of_matrix(
    upstream: Pair,
    x: tl.tensor,
    last: Pair,
    where: Batch,
    AXIS: tl.constexpr,
    TILE: tl.constexpr,
    FORM: tl.constexpr,
) -> tl.tuple:
    """The same. The `direct_gradient` is added last."""
    if FORM.log:
        g = direct_gradient(upstream, x, last, where, TILE, FORM)
        first, second = tl.sum(g, AXIS, keep_dims=True), tl.sum(g, 3 - AXIS, keep_dims=True)
    else:
        if FORM.ranged:
            x = steps.rescale(x, last.first.level + last.second.level)
        g = read(upstream.first, where, TILE, FORM) * x
        first, second = (
            tl.sum(g * last.second.factor, AXIS, keep_dims=True),
            tl.sum(g * last.first.factor, 3 - AXIS, keep_dims=True),
        )
        first *= last.first.ratio if FORM.per_marginal else last.first.factor
        second *= last.second.ratio if FORM.per_marginal else last.second.factor
    return tl.zeros_like(x), first, second


@triton.jit
def direct_gradient(
    upstream: Pair, x: tl.tensor, last: Pair, where: Batch, TILE: tl.constexpr, FORM: tl.constexpr
) -> tl.tensor:
    """The gradient of the matrix if the last states are held still."""
    g = read(upstream.first, where, TILE, FORM)
    if FORM.exp:
        g *= scaled(x, last, FORM)
    elif not FORM.log:
        g = scaled(g, last, FORM)
    return g


@triton.jit
def write_gradients(
    out: Gradients,
    dx: tl.tensor,
    adjoints: Pair,
    upstream: Pair,
    last: Pair,
    problem: tl.tuple,
    where: Batch,
    AXIS: tl.constexpr,
    TILE: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    """Write the gradients. The matrix is read again, to leave its registers to the loop."""
    given, sides, constraints, shifts = problem
    p = logits(given, constraints, where, TILE, FORM)
    if FORM.matrix:
        dx += direct_gradient(upstream, p - shifts.first - shifts.second, last, where, TILE, FORM)
    if FORM.softmax:
        axis: tl.constexpr = 2 if FORM.softmax_rows else 1
        dx = p * (dx - tl.sum(padded_with(dx * p, 0.0, constraints, FORM), axis, keep_dims=True))
    elif FORM.logits:
        dx *= p
    write(out.x, dx, where, TILE, FORM)
    write_vector(out.first, adjoints.first.total * (1.0 if FORM.log else sides.first.constant), where, AXIS, TILE)
    write_vector(
        out.second, adjoints.second.total * (1.0 if FORM.log else sides.second.constant), where, 3 - AXIS, TILE
    )
    write_vector(out.start, adjoints.second.current, where, 3 - AXIS, TILE)


@triton.jit(do_not_specialize=["batch", "pairs", "slots", "ring"])
def sinkhorn_backward(
    given: Logits,
    sides: Pair,
    start: "Vectors | None",
    upstream: Pair,
    out: Gradients,
    counts: "tl.tensor | None",
    scratch: tl.tensor,
    slots: int,
    ring: int,
    batch: int,
    inner: int,
    sizes: Sizes,
    pairs: int,
    offset: float,
    STEPS: tl.constexpr,
    AXIS: tl.constexpr,
    TILE: tl.constexpr,
    FORM: tl.constexpr,
    QUICK: tl.constexpr,
) -> None:
    """Persistent, so that the scratch does not grow with the batch."""
    given, sides, upstream, out = given, sides, upstream, out  # as in the forward
    PLANES: tl.constexpr = saved_before(3, FORM.log, FORM.ranged, FORM.per_marginal)
    scratch += tl.program_id(0).to(tl.int64) * slots * (PLANES * TILE.matrices * (TILE.height + TILE.width))
    for block in range(tl.program_id(0), tl.cdiv(batch, TILE.matrices), tl.num_programs(0)):
        where = Batch(tl.cast(block, tl.int32) * TILE.matrices, batch, inner, sizes.rows, sizes.columns * TILE.run)
        constraints = constraints_of(sides, where, AXIS, TILE, FORM)
        begun = read_vector(start, 0.0 if FORM.log else 1.0, where, 3 - AXIS, TILE)
        x, begun, constraints, shifts = prepare(
            logits(given, constraints, where, TILE, FORM), offset_of(sides, offset), begun, constraints, AXIS, FORM
        )
        if FORM.stops:
            taken = read_counts(counts, where, TILE)
            tape = Tape(scratch, tl.cdiv(tl.max(tl.sum(tl.sum(taken, 2), 1), 0), STEPS.whole), ring, taken)
        else:
            tape = Tape(scratch, pairs // (STEPS.whole // 2), ring, 0)
        problem = given, sides, constraints, shifts
        quick_x, quick_start, quick_constraints = quick_problem(x, begun, constraints, FORM)
        states = beginning(quick_start, constraints, QUICK)
        states, last = rerun(quick_x, states, quick_constraints, tape, STEPS, AXIS, TILE, QUICK)
        summed = with_sums(quick_x, last, quick_constraints, AXIS, QUICK)
        if QUICK.checked and out_of_range(summed, FORM):
            states, last = rerun(x, beginning(begun, constraints, FORM), constraints, tape, STEPS, AXIS, TILE, FORM)
            if FORM.matrix:
                seeds = seeds_of_matrix(upstream, x, last, where, AXIS, TILE, FORM)
            else:
                summed = with_sums(x, last, constraints, AXIS, FORM)
                seeds = seeds_of_sums(upstream, x, last, summed, constraints, where, AXIS, TILE, FORM)
            dx, adjoints = unwind(x, states, constraints, seeds, tape, STEPS, AXIS, TILE, FORM)
            write_gradients(out, dx, adjoints, upstream, last, problem, where, AXIS, TILE, FORM)
        else:
            if FORM.matrix:
                last = in_form(last, constraints, FORM)
                seeds = seeds_of_matrix(upstream, x, last, where, AXIS, TILE, FORM if FORM.log else QUICK)
            else:
                seeds = seeds_of_sums(upstream, quick_x, last, summed, quick_constraints, where, AXIS, TILE, QUICK)
            dx, adjoints = unwind(quick_x, states, quick_constraints, seeds, tape, STEPS, AXIS, TILE, QUICK)
            if FORM.log:
                dx *= quick_x
            write_gradients(out, dx, adjoints, upstream, last, problem, where, AXIS, TILE, FORM if FORM.log else QUICK)
        tl.debug_barrier()
