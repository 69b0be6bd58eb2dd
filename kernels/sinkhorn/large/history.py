"""The vectors of every half-step on a large matrix, and their gradients: all that its backward keeps.

A history is fp32 [matrices, slots, planes, rows + columns], each side padded to `LINE_PADDING`. Iteration k takes the
rows from slot k to k + 1, and then the columns. If the columns go first, the rows skip iteration 0 and start in slot 1.

The planes of the states' history are a `State`'s level, factor, ratio and total, as far as the form has them. Its first
plane ends with one more number: the iteration from which sums can skip their maximum. The gradients' history has the
`StepGradient` of the half-step that led to a slot, and then the slot's adjoint. The upstream gradient is the carry of
the slot after the last: a part of the last adjoint or, where the results are sums, of their gradient.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ...numerics import INF
from .. import steps
from ..spec import LINE_PADDING, Spec
from ..steps import Constraint, State, StepGradient
from ..tiles import SideArguments, Sizes, guards_of, load_vector, number_of

PADDING = tl.constexpr(LINE_PADDING)
ROWS, COLUMNS = map(tl.constexpr, range(2))  # the sides
LEVEL, FACTOR, CARRY, ADJOINT, GRADIENT_PLANES = map(tl.constexpr, range(5))


class History(NamedTuple):
    data: Any
    slots: Any
    length: Any  # of a plane
    planes: Any

    @staticmethod
    def of(tensor: Tensor) -> "History":
        _, slots, planes, length = tensor.shape
        return History(tensor, slots, length, tl.constexpr(planes))


class Histories(NamedTuple):
    states: Any
    gradients: Any  # In the forward, it is the states' again.


class Lines(NamedTuple):
    place: Any  # in a plane
    real: Any


class Iterations(NamedTuple):
    lead: Any  # 1 if the columns go first
    last_row: Any  # slot
    last_column: Any

    @staticmethod
    def of(spec: Spec) -> "Iterations":
        lead = int(spec.first_dim == -2)
        return Iterations(lead, (spec.half_steps + lead + 1) // 2, (spec.half_steps + lead) // 2)


class Reading(NamedTuple):
    """One side's plane, added up over some slots and scaled. Where a matrix stops, they end with its last."""

    out: Any
    plane: Any
    place: Any
    lines: Any
    begin: Any
    end: Any
    scale: Any
    ahead: Any  # After `count` half-steps, the side is in slot `(count + ahead) // 2`.


@triton.jit
def iterations_of(count: tl.tensor, lead: int) -> Iterations:
    """As `Iterations.of`, for a matrix that stopped."""
    return Iterations(lead, (count + lead + 1) // 2, (count + lead) // 2)


@triton.jit
def of_matrix(history: History, matrix: tl.tensor) -> History:
    data = history.data + matrix.to(tl.int64) * history.slots * history.planes * history.length
    return History(data, history.slots, history.length, history.planes)


@triton.jit
def skips_max_from(states: History) -> tl.tensor:
    return states.data + states.length - 1


@triton.jit
def lines_of(line: tl.tensor, sizes: Sizes, SIDE: tl.constexpr) -> Lines:
    return Lines(line + SIDE * tl.cdiv(sizes.rows, PADDING) * PADDING, line < sizes[SIDE])


@triton.jit
def entry(history: History, slot: int, plane: int, place: tl.tensor) -> tl.tensor:
    return history.data + (tl.cast(slot % history.slots, tl.int64) * history.planes + plane) * history.length + place


@triton.jit
def _load(history: History, slot: int, PLANE: tl.constexpr, lines: Lines, AXIS: tl.constexpr) -> tl.tensor:
    """Past the L1 cache, since another program may have written it."""
    return tl.expand_dims(
        tl.load(entry(history, slot, PLANE, lines.place), lines.real, 0.0, cache_modifier=".cg"), AXIS
    )


@triton.jit
def _store(history: History, slot: int, PLANE: tl.constexpr, lines: Lines, values: tl.tensor) -> None:
    tl.store(entry(history, slot, PLANE, lines.place), values.reshape(lines.place.shape), lines.real)


@triton.jit
def load_state(states: History, slot: int, lines: Lines, AXIS: tl.constexpr, FORM: tl.constexpr) -> State:
    """With a new axis. Planes that nothing reads are not loaded."""
    if FORM.log:
        level, total = _load(states, slot, 0, lines, AXIS), _load(states, slot, 1, lines, AXIS)
        factor, ratio = tl.full(level.shape, 1.0, tl.float32), tl.full(level.shape, 1.0, tl.float32)
    else:
        level, factor = _load(states, slot, 0, lines, AXIS), _load(states, slot, 1, lines, AXIS)
        ratio, total = _load(states, slot, 2, lines, AXIS), _load(states, slot, 3, lines, AXIS)
    return State(level, factor, ratio, total, tl.zeros_like(level))


@triton.jit
def store_state(states: History, slot: int, lines: Lines, state: State, FORM: tl.constexpr) -> None:
    if FORM.log:
        _store(states, slot, 0, lines, state.level)
        _store(states, slot, 1, lines, state.total)
    else:
        for plane in tl.static_range(4):
            _store(states, slot, plane, lines, state[plane])


@triton.jit
def load_gradient(gradients: History, slot: int, lines: Lines, AXIS: tl.constexpr) -> StepGradient:
    level, factor = _load(gradients, slot, LEVEL, lines, AXIS), _load(gradients, slot, FACTOR, lines, AXIS)
    return StepGradient(level, factor, _load(gradients, slot, CARRY, lines, AXIS))


@triton.jit
def store_gradient(gradients: History, slot: int, lines: Lines, grad: StepGradient, adjoint: tl.tensor) -> None:
    for plane in tl.static_range(ADJOINT):
        _store(gradients, slot, plane, lines, grad[plane])
    _store(gradients, slot, ADJOINT, lines, adjoint)


@triton.jit
def constraint_of(
    side: SideArguments,
    matrix: int,
    inner: int,
    line: tl.tensor,
    real: tl.tensor,
    AXIS: tl.constexpr,
    FORM: tl.constexpr,
) -> Constraint:
    marginal = tl.zeros(line.shape, tl.float32) + side.constant
    if side.marginal is not None:
        given = load_vector(side.marginal, matrix, inner, line, real)
        marginal = marginal + given if FORM.log else marginal * given
    eps, floor = guards_of(side)
    return Constraint(
        tl.expand_dims(marginal, AXIS), eps, floor, number_of(side.damping, side), tl.expand_dims(real, AXIS)
    )


@triton.jit(do_not_specialize=["iterations"])
def sinkhorn_begin(
    histories: Histories,
    vectors: tl.tuple,
    arrivals: tl.tensor,
    counts: "tl.tensor | None",
    inner: int,
    sizes: Sizes,
    iterations: Iterations,
    blocks: int,
    BLOCK: tl.constexpr,
    BACKWARD: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    """Write the first states, given each side's start or None. Or the last gradients, given each side's upstream."""
    matrix = tl.program_id(0) // blocks
    line = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    states = of_matrix(histories.states, matrix)
    tl.store(arrivals + matrix, 0)
    if not BACKWARD:
        tl.store(skips_max_from(states), iterations.lead + 1.0)
        if counts is not None:
            tl.store(counts + matrix, iterations.last_row + iterations.last_column - iterations.lead)
    elif FORM.stops:
        iterations = iterations_of(tl.load(counts + matrix), iterations.lead)
    for side in tl.static_range(2):
        lines = lines_of(line, sizes, side)
        values = tl.full((BLOCK,), 0.0 if FORM.log else 1.0, tl.float32)
        if vectors[side] is not None:
            values = load_vector(vectors[side], matrix, inner, line, lines.real)
        if BACKWARD:
            last = iterations.last_row if side == ROWS else iterations.last_column
            if FORM.carried:
                state = load_state(states, last, lines, 0, FORM)
                values *= (state.ratio if FORM.per_marginal else state.factor).reshape(BLOCK)
            zeros = tl.zeros_like(values)  # A half-step after the last hands on the gradient, and adds nothing.
            store_gradient(
                of_matrix(histories.gradients, matrix), last + 1, lines, StepGradient(zeros - INF, zeros, values), zeros
            )
        else:
            for slot in tl.static_range(2):
                store_state(states, slot, lines, steps.initial(values, FORM), FORM)


@triton.jit(do_not_specialize=["readings", "blocks"])
def sinkhorn_read_out(
    history: History,
    readings: tl.tuple,
    counts: "tl.tensor | None",
    blocks: int,
    BLOCK: tl.constexpr,
    LAST: tl.constexpr,
) -> None:
    """With LAST, each reading is of its side's last slot."""
    matrix = tl.program_id(0) // blocks
    line = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    own = of_matrix(history, matrix)
    for i in tl.static_range(len(readings)):
        out, plane, place, lines, begin, end, scale, ahead = readings[i]
        if counts is not None:
            end = tl.minimum(end, (tl.load(counts + matrix) + ahead) // 2 + 1)
            if LAST:
                begin = end - 1
        total = tl.full((BLOCK,), 0.0, tl.float32)
        for slot in range(begin, end):
            total += tl.load(entry(own, tl.cast(slot, tl.int32), plane, place + line), line < lines)
        tl.store(out + matrix.to(tl.int64) * lines + line, total * scale, line < lines)
