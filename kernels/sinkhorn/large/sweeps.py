"""Sinkhorn on matrices too large for one program's registers: one launch, and one read of the matrix an iteration.

A group of programs shares a matrix, a strip of rows to each. In an iteration, a program takes the half-step of its rows
and, while each tile is still in registers, adds it to its part of the column sums. After a barrier each finishes the
half-step of some columns, and a second barrier follows. The backward has the same shape, last iteration first.

Iterations go over a strip in opposite directions. The tile that one ends with stays in registers for the next, and
those before it are the likeliest to be in the L2 cache. Rows too WIDE for a tile are read twice, a chunk at a time.

With SKIP_MAX a sum takes one exponential an entry, at the levels that it finds. In the log domain no half-step moves a
potential further than the one before it did, so that is safe from the first iteration that follows small moves. With
a damping of at most 1 that still holds. A line's mass is then not its marginal, and may yet drift by one such move.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...numerics import INF
from .. import steps
from ..steps import Scaling, State, StepGradient, Sums
from ..tiles import Matrices, Sizes, addresses, folded, places
from . import history, stop
from .history import COLUMNS, PADDING, ROWS, Histories, Iterations

# With moves and log marginals below these, what underflows without a maximum is below 1e-11 of a sum.
SMALL_MOVE = tl.constexpr(12.0)
SMALL_MARGINAL = tl.constexpr(18.0)


class Shape(NamedTuple):
    """Of a tile. TILE says how it is loaded."""

    thread_rows: int  # rows over threads
    rows: int  # within a thread
    columns: int
    run: int  # adjacent rows within a thread


class Parts(NamedTuple):
    """A block of the programs' parts of the column sums."""

    members: int
    columns: int


class Problem(NamedTuple):
    matrices: Any
    sides: Any  # the rows' and the columns'
    states: Any
    gradients: Any
    matrix: Any
    inner: Any
    sizes: Any


class Strip(NamedTuple):
    """A program's tiles."""

    begin: Any
    end: Any


class Context(NamedTuple):
    """All that `finish_step` needs beside the sums, so that it can be loaded while they are taken."""

    lines: Any
    side: Any
    before: Any
    after: Any  # In the forward, it is `before` again.
    carry: Any


@triton.jit
def read(
    problem: Problem, tile: int, chunk: int, SHAPE: tl.constexpr, TILE: tl.constexpr, FORM: tl.constexpr
) -> tl.tensor:
    sizes = problem.sizes
    group, major, minor = places(TILE)
    first_row, first_column = tile * SHAPE.thread_rows * SHAPE.rows, chunk * SHAPE.columns
    if FORM.transposed:
        major, minor = first_column + major, first_row + minor
        inside = (major < sizes.columns) & (minor < sizes.rows)
    else:
        major, minor = first_row + major * SHAPE.thread_rows + group, first_column + minor
        inside = (major < sizes.rows) & (minor < sizes.columns)
    padding: tl.constexpr = -INF if FORM.log else 0.0
    values = folded(
        tl.load(addresses(problem.matrices, problem.matrix, major, minor, problem.inner), inside, padding), TILE
    )
    if FORM.transposed:
        values = values.reshape(SHAPE.columns, TILE.runs, SHAPE.thread_rows, TILE.run).permute(2, 1, 3, 0)
        values = values.reshape(SHAPE.thread_rows, SHAPE.rows, SHAPE.columns)
    return values


@triton.jit
def rows_of(tile: int, SHAPE: tl.constexpr) -> tl.tensor:
    group, row = tl.arange(0, SHAPE.thread_rows)[:, None], tl.arange(0, SHAPE.rows)[None, :]
    return (
        tile * SHAPE.thread_rows * SHAPE.rows
        + (row // SHAPE.run * SHAPE.thread_rows + group) * SHAPE.run
        + row % SHAPE.run
    )


@triton.jit
def columns_of(chunk: int, WIDTH: tl.constexpr) -> tl.tensor:
    return chunk * WIDTH + tl.arange(0, WIDTH)


@triton.jit
def scaling_of(
    problem: Problem, slot: int, line: tl.tensor, SIDE: tl.constexpr, BACKWARD: tl.constexpr, FORM: tl.constexpr
) -> Scaling:
    """What the other side's sums read of a slot: its state, or in the backward its gradient."""
    lines = history.lines_of(line, problem.sizes, SIDE)
    axis: tl.constexpr = 2 if SIDE == ROWS else (0, 1)
    if BACKWARD:
        level, factor, _ = history.load_gradient(problem.gradients, slot, lines, axis)
    else:
        level, factor, _, _, _ = history.load_state(problem.states, slot, lines, axis, FORM)
    return Scaling(level, factor)


@triton.jit
def level_of(problem: Problem, slot: int, line: tl.tensor, SIDE: tl.constexpr, FORM: tl.constexpr) -> tl.tensor:
    return scaling_of(problem, slot, line, SIDE, False, FORM).level


@triton.jit
def no_sums(A: tl.constexpr, B: tl.constexpr, C: tl.constexpr) -> Sums:
    return Sums(tl.full((A, B, C), -INF, tl.float32), tl.zeros((A, B, C), tl.float32))


@triton.jit
def more_sums(
    sums: Sums,
    x: tl.tensor,
    level: tl.tensor,
    other: Scaling,
    AXIS: tl.constexpr,
    BACKWARD: tl.constexpr,
    FORM: tl.constexpr,
) -> Sums:
    if BACKWARD:
        sums = Sums(sums.peak, sums.total + steps.factor_gradient(x, level, other, AXIS, FORM))
    else:
        sums = steps.more_sums(sums, x, level, other, AXIS, FORM)
    return sums


@triton.jit
def load_context(
    problem: Problem, slot: int, line: tl.tensor, SIDE: tl.constexpr, BACKWARD: tl.constexpr, FORM: tl.constexpr
) -> Context:
    _, sides, states, gradients, matrix, inner, sizes = problem
    lines = history.lines_of(line, sizes, SIDE)
    axis: tl.constexpr = 2 if SIDE == ROWS else 0
    side = history.constraint_of(sides[SIDE], matrix, inner, line, lines.real, axis, FORM)
    before = history.load_state(states, tl.maximum(slot - 1, 0), lines, axis, FORM)
    after, carry = before, before.level
    if BACKWARD:
        after = history.load_state(states, slot, lines, axis, FORM)
        carry = history.load_gradient(gradients, slot + 1, lines, axis).carry
    return Context(lines, side, before, after, carry)


@triton.jit
def postpone_skipping(problem: Problem, slot: int, state: State, context: Context, FORM: tl.constexpr) -> None:
    """Unless the half-step that led to `state` allows SKIP_MAX."""
    side = context.side
    if FORM.damped:
        small = tl.abs(state.level + state.total) < tl.where(side.damping <= 1, SMALL_MARGINAL, 0.0)
    else:
        small = tl.abs(side.marginal) < SMALL_MARGINAL
    if len(context.lines.place.shape) == 1:  # The columns move last.
        small &= tl.abs(state.level - context.before.level) < (SMALL_MOVE / 2 if FORM.damped else SMALL_MOVE)
    tl.store(history.skips_max_from(problem.states) + tl.zeros(small.shape, tl.int32), slot + 1.0, side.real & ~small)


@triton.jit
def finish_step(
    problem: Problem,
    slot: int,
    sums: Sums,
    context: Context,
    BACKWARD: tl.constexpr,
    FORM: tl.constexpr,
    SKIP_MAX: tl.constexpr = False,
) -> Scaling:
    """Fill a slot from its lines' whole sums. Returns what the other side reads of it."""
    lines, side, before, after, carry = context
    if BACKWARD:
        adjoint = steps.to_adjoint(after, FORM) * sums.total
        if FORM.matrix:
            adjoint += carry
        grad = steps.step_backward(adjoint, before, after, side, FORM)
        if not FORM.matrix:
            grad = StepGradient(grad.level, grad.factor + carry, grad.carry)
        history.store_gradient(problem.gradients, slot, lines, grad, adjoint)
        scaling = Scaling(grad.level, grad.factor)
    else:
        state = steps.next_state(sums, before, side, FORM)
        history.store_state(problem.states, slot, lines, state, FORM)
        scaling = Scaling(state.level, state.factor)
        if FORM.log and not SKIP_MAX:  # Others of the group may have yet to read that they skip.
            postpone_skipping(problem, slot, state, context, FORM)
    return scaling


@triton.jit
def wide_rows(
    problem: Problem,
    iteration: int,
    strip: Strip,
    SHAPE: tl.constexpr,
    TILE: tl.constexpr,
    BACKWARD: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    for tile in range(strip.begin, strip.end):
        context = load_context(problem, iteration + 1, rows_of(tile, SHAPE), ROWS, BACKWARD, FORM)
        sums = no_sums(SHAPE.thread_rows, SHAPE.rows, 1)
        for chunk in range(tl.cdiv(problem.sizes.columns, SHAPE.columns)):
            columns = scaling_of(
                problem, iteration + BACKWARD, columns_of(chunk, SHAPE.columns), COLUMNS, BACKWARD, FORM
            )
            x = read(problem, tile, chunk, SHAPE, TILE, FORM).to(tl.float32)
            sums = more_sums(sums, x, context.after.level, columns, 2, BACKWARD, FORM)
        finish_step(problem, iteration + 1, sums, context, BACKWARD, FORM)
    tl.debug_barrier()


@triton.jit
def tile_without_max(
    problem: Problem,
    x: tl.tensor,
    iteration: int,
    context: Context,
    level: tl.tensor,
    factor: tl.tensor,
    BACKWARD: tl.constexpr,
    FORM: tl.constexpr,
) -> tl.tensor:
    """The rows' half-step, and what they add to the column sums, given the columns' level and factor."""
    before, after = context.before, context.after
    taken_at = -after.total if FORM.log else before.level
    x = steps.weights(x, level, taken_at, FORM)
    total = tl.sum(x * factor, 2, keep_dims=True)
    if BACKWARD:
        total = steps.raised(total, after.level - taken_at, FORM)
        factor = finish_step(problem, iteration + 1, Sums(total, total), context, BACKWARD, FORM).factor
    else:
        level, factor = finish_step(problem, iteration + 1, Sums(-taken_at, total), context, BACKWARD, FORM, True)
        factor = steps.raised(steps.magnitude(factor, FORM), level - taken_at, FORM)
    return tl.sum(x * factor, 1, keep_dims=True)


@triton.jit
def sweep(
    problem: Problem,
    x: tl.tensor,
    iteration: int,
    with_rows: tl.tensor,
    strip: Strip,
    chunk: int,
    parts: tl.tensor,
    SKIP_MAX: tl.constexpr,
    SHAPE: tl.constexpr,
    TILE: tl.constexpr,
    BACKWARD: tl.constexpr,
    FORM: tl.constexpr,
) -> tl.tensor:
    """Write a strip's part of the column sums, after the rows' half-step if `with_rows`. From first tile to last."""
    column = columns_of(chunk, SHAPE.columns)
    columns, level = (
        scaling_of(problem, iteration + BACKWARD, column, COLUMNS, BACKWARD, FORM),
        level_of(problem, iteration, column, COLUMNS, FORM),
    )
    factor = (
        steps.raised(columns.factor, columns.level - level, FORM) if BACKWARD else steps.magnitude(columns.factor, FORM)
    )
    sums = no_sums(SHAPE.thread_rows, 1, SHAPE.columns)
    direction = 1 - iteration % 2 * 2
    for done in range(strip.end - strip.begin):
        tile = first_tile(iteration, strip) + done * direction
        row, here = rows_of(tile, SHAPE), x.to(tl.float32)
        context = load_context(problem, iteration + 1, row, ROWS, BACKWARD, FORM)
        if done + 1 < strip.end - strip.begin:
            x = read(problem, tile + direction, chunk, SHAPE, TILE, FORM)
        if SKIP_MAX:
            sums = Sums(
                sums.peak,
                sums.total + tile_without_max(problem, here, iteration, context, level, factor, BACKWARD, FORM),
            )
        else:
            if with_rows:
                whole = more_sums(
                    no_sums(SHAPE.thread_rows, SHAPE.rows, 1), here, context.after.level, columns, 2, BACKWARD, FORM
                )
                rows = finish_step(problem, iteration + 1, whole, context, BACKWARD, FORM)
            else:
                rows = scaling_of(problem, iteration + 1, row, ROWS, BACKWARD, FORM)
            sums = more_sums(sums, here, level, rows, 1, BACKWARD, FORM)
    peak, total = steps.merged(sums, 0, FORM.log and not BACKWARD and not SKIP_MAX)
    length = tl.cdiv(problem.sizes.columns, PADDING) * PADDING
    tl.store(parts + column, total.reshape(SHAPE.columns), column < length)
    if FORM.log and not BACKWARD:
        tl.store(parts + length + column, (-level if SKIP_MAX else peak).reshape(SHAPE.columns), column < length)
    return x


@triton.jit
def first_tile(iteration: int, strip: Strip) -> tl.tensor:
    return tl.where(iteration % 2 == 0, strip.begin, strip.end - 1)


@triton.jit
def combine(
    problem: Problem,
    slot: int,
    parts: tl.tensor,
    count: int,
    skipped_max: tl.tensor,
    member: int,
    group: int,
    PARTS: tl.constexpr,
    BACKWARD: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    """Finish the half-step of one member's columns, from `count` parts of their sums."""
    length = tl.cdiv(problem.sizes.columns, PADDING) * PADDING
    part = tl.arange(0, PARTS.members)[:, None]
    for chunk in range(member, tl.cdiv(length, PARTS.columns), group):
        column = columns_of(chunk, PARTS.columns)
        context = load_context(problem, slot, column, COLUMNS, BACKWARD, FORM)
        pointers, inside = parts + part * 2 * length + column[None, :], (part < count) & (column[None, :] < length)
        total = tl.load(pointers, inside, 0.0, cache_modifier=".cg")
        if FORM.log and not BACKWARD and not skipped_max:
            peak, whole = steps.merged(
                Sums(tl.load(pointers + length, inside, -INF, cache_modifier=".cg"), total), 0, True
            )
        else:  # All parts have one peak, or none.
            peak, whole = -context.before.level, tl.sum(total, 0, keep_dims=True)
        finish_step(problem, slot, Sums(peak, whole), context, BACKWARD, FORM)


@triton.jit
def barrier(arrivals: tl.tensor, number: int, group: int) -> None:
    """Wait for the group, which the launch must have made resident."""
    tl.debug_barrier()
    if group > 1:
        arrived = tl.atomic_add(arrivals, 1, sem="acq_rel") + 1
        while arrived < number * group:
            arrived = tl.atomic_add(arrivals, 0, sem="acquire")
        tl.debug_barrier()


@triton.jit(do_not_specialize=["iterations", "group", "tiles", "begin", "end"])
def sinkhorn_sweeps(
    matrices: Matrices,
    sides: tl.tuple,
    histories: Histories,
    parts: tl.tensor,
    arrivals: tl.tensor,
    check: stop.Check,
    inner: int,
    sizes: Sizes,
    iterations: Iterations,
    group: int,
    tiles: int,
    begin: int,
    end: int,
    SWEEP: tl.constexpr,
    COMBINE: tl.constexpr,
    SHAPE: tl.constexpr,
    TILE: tl.constexpr,
    WIDE: tl.constexpr,
    PARTS: tl.constexpr,
    BACKWARD: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    """Iterations `begin` to `end`, in the order of the pass. With only SWEEP or COMBINE, there is no barrier.

    With neither, all that is left is to see whether the matrix stops.
    """
    matrix, member = tl.program_id(0) // group, tl.program_id(0) % group
    states, gradients = history.of_matrix(histories.states, matrix), history.of_matrix(histories.gradients, matrix)
    sizes = Sizes(
        sizes.rows * (TILE.run if FORM.transposed else 1), sizes.columns * (1 if FORM.transposed else TILE.run)
    )
    problem = Problem(matrices, sides, states, gradients, matrix, inner, sizes)
    strip = Strip(member * tiles, tl.minimum((member + 1) * tiles, tl.cdiv(sizes.rows, SHAPE.thread_rows * SHAPE.rows)))
    part = 2 * tl.cdiv(sizes.columns, PADDING) * PADDING
    parts += matrix.to(tl.int64) * group * part
    lead, last_row, last_column = iterations
    CHECKS: tl.constexpr = check.parts is not None
    if FORM.stops:
        _, last_row, last_column = history.iterations_of(tl.load(check.counts + matrix), lead)
        end = tl.minimum(end, last_column + 1 if BACKWARD else last_row)
    start = tl.minimum(last_column - begin, last_row - 1) if BACKWARD else begin
    x = read(problem, first_tile(start, strip), 0, SHAPE, TILE, FORM)
    skip_from, skips_max = tl.load(history.skips_max_from(states), cache_modifier=".cg"), False
    taken = begin
    while taken < end:
        iteration = last_column - taken if BACKWARD else taken
        with_rows = (iteration >= lead) | BACKWARD
        if SWEEP and iteration < last_row:
            mine = parts + member * part
            if WIDE:
                if with_rows:
                    wide_rows(problem, iteration, strip, SHAPE, TILE, BACKWARD, FORM)
                for chunk in range(tl.cdiv(sizes.columns, SHAPE.columns)):
                    x = read(problem, first_tile(iteration, strip), chunk, SHAPE, TILE, FORM)
                    sweep(problem, x, iteration, False, strip, chunk, mine, False, SHAPE, TILE, BACKWARD, FORM)
            else:
                if FORM.log and not BACKWARD and not skips_max:
                    skip_from = tl.load(history.skips_max_from(states), cache_modifier=".cg")
                skips_max = skip_from <= iteration
                if (FORM.log or FORM.ranged) and skips_max:
                    x = sweep(problem, x, iteration, with_rows, strip, 0, mine, True, SHAPE, TILE, BACKWARD, FORM)
                else:
                    x = sweep(problem, x, iteration, with_rows, strip, 0, mine, False, SHAPE, TILE, BACKWARD, FORM)
        if SWEEP and COMBINE:
            barrier(arrivals + matrix, 2 * (taken - begin) + 1, group)
        if COMBINE and (BACKWARD or iteration < last_column):
            count = tl.where(iteration < last_row, group, 0)
            combine(problem, iteration + 1 - BACKWARD, parts, count, skips_max, member, group, PARTS, BACKWARD, FORM)
        if CHECKS and COMBINE and stop.is_checked(iteration, iterations):
            stop.measure(problem, check, iteration, member, group, PARTS, FORM)
        if SWEEP and COMBINE:
            barrier(arrivals + matrix, 2 * (taken - begin) + 2, group)
        taken += 1
        if CHECKS and SWEEP == COMBINE and stop.is_checked(iteration, iterations):
            taken = tl.where(stop.has_converged(problem, check, iteration, iterations, group, PARTS), end, taken)
