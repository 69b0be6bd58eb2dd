"""Rerun the forward on small matrices, and checkpoint the vectors at the start of each segment of half-steps.

Where matrices stop, the bound may be far above what any takes. The segments then share a ring of slots, and one for
each lap follows it. A lap that was overwritten is run again from there, so the slots grow as the root of the bound.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..steps import State
from ..tiles import Pair
from .forward import advance


class Segments(NamedTuple):
    whole: int  # half-steps between two checkpoints. It is even, so that every segment starts on the same side.
    last: int  # and after the last one


class Tape(NamedTuple):
    scratch: Any
    segments: Any
    ring: Any  # This and the counts of half-steps are read only where matrices stop.
    counts: Any


@triton.constexpr_function
def saved_before(plane: int, log: bool, ranged: bool, per_marginal: bool) -> int:
    """How many of a state's level, factor and ratio, before this one, later steps or their gradients depend on."""
    return sum((log or ranged, not log, per_marginal)[:plane])


@triton.jit
def _checkpoint(
    scratch: tl.tensor, slot: int, PLANE: tl.constexpr, AXIS: tl.constexpr, TILE: tl.constexpr, FORM: tl.constexpr
) -> tl.tensor:
    count: tl.constexpr = TILE.height if AXIS == 2 else TILE.width
    PLANES: tl.constexpr = saved_before(3, FORM.log, FORM.ranged, FORM.per_marginal)
    planes = slot * PLANES + saved_before(PLANE, FORM.log, FORM.ranged, FORM.per_marginal)
    scratch += planes * (TILE.matrices * (TILE.height + TILE.width))
    scratch += 0 if AXIS == 2 else TILE.matrices * TILE.height
    return scratch + tl.arange(0, TILE.matrices)[:, None] * count + tl.arange(0, count)[None, :]


@triton.jit
def _save(
    scratch: tl.tensor, slot: int, state: State, AXIS: tl.constexpr, TILE: tl.constexpr, FORM: tl.constexpr
) -> None:
    if FORM.log or FORM.ranged:
        tl.store(_checkpoint(scratch, slot, 0, AXIS, TILE, FORM), tl.sum(state.level, AXIS))
    if not FORM.log:
        tl.store(_checkpoint(scratch, slot, 1, AXIS, TILE, FORM), tl.sum(state.factor, AXIS))
    if FORM.per_marginal:
        tl.store(_checkpoint(scratch, slot, 2, AXIS, TILE, FORM), tl.sum(state.ratio, AXIS))


@triton.jit
def _load_if(SAVED: tl.constexpr, pointers: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    return tl.expand_dims(tl.load(pointers) if SAVED else tl.zeros(pointers.shape, tl.float32), AXIS)


@triton.jit
def _restore(scratch: tl.tensor, slot: int, AXIS: tl.constexpr, TILE: tl.constexpr, FORM: tl.constexpr) -> State:
    level = _load_if(FORM.log or FORM.ranged, _checkpoint(scratch, slot, 0, AXIS, TILE, FORM), AXIS)
    factor = _load_if(not FORM.log, _checkpoint(scratch, slot, 1, AXIS, TILE, FORM), AXIS)
    ratio = _load_if(FORM.per_marginal, _checkpoint(scratch, slot, 2, AXIS, TILE, FORM), AXIS)
    return State(level, factor, ratio, tl.zeros_like(level), tl.zeros_like(level))


@triton.jit
def _save_both(tape: Tape, slot: int, states: Pair, AXIS: tl.constexpr, TILE: tl.constexpr, FORM: tl.constexpr) -> None:
    _save(tape.scratch, slot, states.first, AXIS, TILE, FORM)
    _save(tape.scratch, slot, states.second, 3 - AXIS, TILE, FORM)


@triton.jit
def _restore_both(tape: Tape, slot: int, AXIS: tl.constexpr, TILE: tl.constexpr, FORM: tl.constexpr) -> Pair:
    return Pair(_restore(tape.scratch, slot, AXIS, TILE, FORM), _restore(tape.scratch, slot, 3 - AXIS, TILE, FORM))


@triton.jit
def _record(
    x: tl.tensor,
    states: Pair,
    constraints: Pair,
    tape: Tape,
    begin: int,
    end: int,
    STEPS: tl.constexpr,
    AXIS: tl.constexpr,
    TILE: tl.constexpr,
    FORM: tl.constexpr,
) -> Pair:
    for segment in range(begin, end):
        slot = segment % tape.ring if FORM.stops else segment
        _save_both(tape, slot, states, AXIS, TILE, FORM)
        if FORM.stops and slot == 0:
            _save_both(tape, tape.ring + segment // tape.ring, states, AXIS, TILE, FORM)
        left = tape.counts - segment * STEPS.whole
        states = advance(x, states, constraints, STEPS.whole // 2, left, False, AXIS, FORM)
    tl.debug_barrier()  # A thread may restore what another one saved.
    return states


@triton.jit
def rerun(
    x: tl.tensor,
    states: Pair,
    constraints: Pair,
    tape: Tape,
    STEPS: tl.constexpr,
    AXIS: tl.constexpr,
    TILE: tl.constexpr,
    FORM: tl.constexpr,
) -> tl.tuple:
    """The states after the whole segments, and at the end."""
    states = _record(x, states, constraints, tape, 0, tape.segments, STEPS, AXIS, TILE, FORM)
    return states, advance(x, states, constraints, STEPS.last // 2, 0, STEPS.last % 2 == 1, AXIS, FORM)


@triton.jit
def states_at(
    x: tl.tensor,
    constraints: Pair,
    tape: Tape,
    segment: int,
    STEPS: tl.constexpr,
    AXIS: tl.constexpr,
    TILE: tl.constexpr,
    FORM: tl.constexpr,
) -> Pair:
    """Those that a segment starts from. Segments must be asked for last first."""
    slot = segment % tape.ring if FORM.stops else segment
    if FORM.stops and (slot == tape.ring - 1) & (segment < tape.segments - 1):
        states = _restore_both(tape, tape.ring + segment // tape.ring, AXIS, TILE, FORM)
        tl.debug_barrier()  # Another thread may still be reading the ring.
        _record(x, states, constraints, tape, segment - slot, segment + 1, STEPS, AXIS, TILE, FORM)
    return _restore_both(tape, slot, AXIS, TILE, FORM)
