"""Where a specialised program's buffers lie, and the barriers by which its warps hand them to each other.

Shared memory has the stages of the operands, and then each consumer's buffers for strips: of outputs, and of inputs.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .ptx import arrive, expect, initialise, publish_barriers, wait
from .staging import SHARED_BYTES

LINE = gl.constexpr(128)  # bytes: a row of an operand's block, which is one step deep


class Ring(NamedTuple):
    """Buffers that one side fills and the other empties, in turn. Each has a barrier for either state."""

    barriers: Any
    size: Any


@gluon.jit
def _lap_and_index(count: gl.tensor, size: gl.tensor) -> gl.tuple:
    """Of a ring's `count`-th use. Unsigned, they need no corrections."""
    count, size = gl.cast(count, gl.uint32), gl.cast(size, gl.uint32)
    return (count // size).to(gl.int32), (count % size).to(gl.int32)


@gluon.jit
def _full(ring: Ring, count: gl.tensor) -> gl.tensor:
    return ring.barriers + _lap_and_index(count, ring.size)[1] * 16


@gluon.jit
def empty(ring: Ring, count: gl.tensor) -> gl.tensor:
    """The barrier at which readers arrive once they have done."""
    return _full(ring, count) + 8


@gluon.jit
def wait_until_empty(ring: Ring, count: gl.tensor) -> gl.tensor:
    """Returns the barrier at which writers arrive."""
    wait(empty(ring, count), (_lap_and_index(count, ring.size)[0] + 1) & 1)
    return _full(ring, count)


@gluon.jit
def start_filling(ring: Ring, count: gl.tensor, size: gl.tensor) -> gl.tensor:
    """Returns the barrier for loads of so many bytes."""
    expect(wait_until_empty(ring, count), size)
    return _full(ring, count)


@gluon.jit
def wait_until_full(ring: Ring, count: gl.tensor) -> None:
    wait(_full(ring, count), _lap_and_index(count, ring.size)[0] & 1)


@gluon.jit
def operand_ring(barriers: gl.tensor, FORM: gl.constexpr) -> Ring:
    return Ring(barriers + 16, FORM.stages)


@gluon.jit
def input_ring(barriers: gl.tensor, consumer: gl.tensor, FORM: gl.constexpr) -> Ring:
    return Ring(barriers + 16 * (1 + FORM.stages + consumer * FORM.input_stages), FORM.input_stages)


@gluon.jit
def wait_for_turn(barriers: gl.tensor, turn: gl.tensor) -> None:
    """Until the product before has been started to its end."""
    wait(barriers + 8 * (turn & 1), ((turn + 1) // 2 + 1) & 1)


@gluon.jit
def end_turn(barriers: gl.tensor, turn: gl.tensor) -> None:
    arrive(barriers + 8 * ((turn + 1) & 1))


@gluon.jit
def initialise_barriers(barriers: gl.tensor, FORM: gl.constexpr) -> None:
    """Each warp that reads a buffer arrives: for the operands, those of both programs."""
    STAGES: gl.constexpr = FORM.stages
    INPUT_STAGES: gl.constexpr = FORM.input_stages
    for i in gl.static_range(STAGES):
        initialise(_full(operand_ring(barriers, FORM), i), 1 + 32 * FORM.gatherers)
        initialise(empty(operand_ring(barriers, FORM), i), 8 * FORM.rows // FORM.block)
    for i in gl.static_range(2):
        initialise(barriers + 8 * i, 4)
        for j in gl.static_range(INPUT_STAGES):
            initialise(_full(input_ring(barriers, i, FORM), j), 1)
            initialise(empty(input_ring(barriers, i, FORM), j), 4)
    publish_barriers()


@gluon.jit
def stage_offsets(count: gl.tensor, FORM: gl.constexpr) -> gl.tuple:
    """Of `a`'s block and of `b`'s. The larger ones come first, so that each is aligned to its size."""
    stage = _lap_and_index(count, FORM.stages)[1]
    a = stage * FORM.rows + FORM.stages * FORM.columns * (FORM.rows < FORM.columns)
    b = stage * FORM.columns + FORM.stages * FORM.rows * (FORM.rows >= FORM.columns)
    return a * LINE, b * LINE


@gluon.jit
def buffer_offset(consumer: gl.tensor, buffer: gl.tensor, INPUTS: gl.constexpr, FORM: gl.constexpr) -> gl.tensor:
    STAGES: gl.constexpr = FORM.stages * (FORM.rows + FORM.columns) * LINE
    BUFFERS: gl.constexpr = FORM.buffers + INPUTS * FORM.input_stages
    gl.static_assert(STAGES + 2 * BUFFERS * FORM.block * FORM.buffer_bytes <= SHARED_BYTES)
    return STAGES + (consumer * BUFFERS + buffer) * FORM.block * FORM.buffer_bytes


@gluon.jit
def input_offset(
    consumer: gl.tensor, count: gl.tensor, WHICH: gl.constexpr, INPUTS: gl.constexpr, FORM: gl.constexpr
) -> gl.tensor:
    """At the ring's `count`-th use."""
    stage = _lap_and_index(count, FORM.input_stages)[1]
    return buffer_offset(consumer, FORM.buffers + stage * INPUTS + WHICH, INPUTS, FORM)
