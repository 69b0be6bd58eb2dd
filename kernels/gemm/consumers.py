"""The two groups of four warps in a specialised program that multiply, and run the epilogue.

| schedule | a consumer takes | its epilogue hides under |
| --- | --- | --- |
| deferred | half of each tile's rows | the next product, between whose steps it takes strips that wait in 16 bits |
| ping-pong | every other tile, of half the size | the other consumer's product |
| cooperative | half of each tile's rows | nothing, which suits a very deep product |
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_init,
    warpgroup_mma_wait,
)

from .blocks import strips
from .jobs import Job, Place, defers, place_of, tile_width, turns_of
from .producers import loaded_piece
from .ptx import arrive, arrive_in_cluster, pack, unpack
from .rings import (
    LINE,
    buffer_offset,
    empty,
    end_turn,
    input_offset,
    input_ring,
    operand_ring,
    stage_offsets,
    wait_for_turn,
    wait_until_full,
)
from .staging import Mapped, Outputs, block_at


class Consumer(NamedTuple):
    memory: Any
    barriers: Any
    INDEX: Any
    ABOVE: Any  # a tile's rows before its own


@gluon.constexpr_function
def _accumulator_layout(columns: int = 16) -> Any:
    """All strips are given the narrowest, so that what was prepared for a row fits each."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.jit
def _operand(
    me: Consumer, matrix: Mapped, offset: gl.tensor, ROWS: gl.constexpr, TRANSPOSE: gl.constexpr
) -> gl.shared_memory_descriptor:
    if matrix.transposed:
        block = block_at(me.memory, offset, LINE // 2, ROWS, matrix.dtype)
    else:
        block = block_at(me.memory, offset, ROWS, LINE // 2, matrix.dtype)
    return block.permute((1, 0)) if matrix.transposed != TRANSPOSE else block


@gluon.jit
def _step(
    job: Job, me: Consumer, total: gl.tensor, count: gl.tensor, ADDS: gl.constexpr, FORM: gl.constexpr
) -> gl.tensor:
    """Start the product of what the stages hold at their `count`-th use."""
    a, b = stage_offsets(count, FORM)
    left, right = (
        _operand(me, job.a, a + me.ABOVE * LINE, FORM.block, False),
        _operand(me, job.bs[0], b, FORM.columns, True),
    )
    wait_until_full(operand_ring(me.barriers, FORM), count)
    return warpgroup_mma(left, right, total, use_acc=ADDS, is_async=True)


@gluon.jit
def _begin(job: Job, me: Consumer, count: gl.tensor, FORM: gl.constexpr) -> gl.tensor:
    """Were this step in a loop that might not run, the assembler would wait for every instruction of the product."""
    unread = gl.full((FORM.block, FORM.columns), 0.0, gl.float32, _accumulator_layout(FORM.columns))
    return _step(job, me, unread, count, False, FORM)


@gluon.jit
def _go_on(job: Job, me: Consumer, total: gl.tensor, first: gl.tensor, end: gl.tensor, FORM: gl.constexpr) -> gl.tensor:
    """The last step is left running."""
    for count in range(first, end):
        total = warpgroup_mma_init(warpgroup_mma_wait(1, (_step(job, me, total, count, True, FORM),)))
        arrive_in_cluster(empty(operand_ring(me.barriers, FORM), count - 1))
    return total


@gluon.jit
def _complete(me: Consumer, total: gl.tensor, end: gl.tensor, FORM: gl.constexpr) -> gl.tensor:
    total = warpgroup_mma_wait(0, (total,))
    arrive_in_cluster(empty(operand_ring(me.barriers, FORM), end - 1))
    return total


@gluon.jit
def _prepare(job: Job, me: Consumer, row: gl.tensor, FORM: gl.constexpr) -> gl.tuple:
    rows = row + me.ABOVE + gl.arange(0, FORM.block, gl.SliceLayout(1, _accumulator_layout()))
    return job.epilogue.prepare(rows, job.sizes, job.given)


@gluon.jit
def _rounded(job: Job, total: gl.tensor, block: Place) -> gl.tuple:
    """For each strip, a tensor for each `b`. If it has 16 bits it is packed, since each value would take a register."""
    parts, results = strips(total, job.epilogue.strip), ()
    COUNT: gl.constexpr = len(parts) // len(job.bs)
    for i in gl.static_range(COUNT):
        products, words = (), ()
        for j in gl.static_range(len(job.bs)):
            products += (gl.convert_layout(parts[j * COUNT + i], _accumulator_layout(), assert_trivial=True),)  # type: ignore[assignment]
        products = job.epilogue.adjust(products, place_of(block, i * job.epilogue.strip), job.given)
        for j in gl.static_range(len(job.bs)):
            words += (pack(products[j], job.epilogue.rounding),)  # type: ignore[assignment]
        results += (words,)  # type: ignore[assignment]
    return results


@gluon.jit
def _finish(
    job: Job, me: Consumer, words: gl.tuple, block: Place, turn: gl.tensor, at: gl.tensor, FORM: gl.constexpr
) -> None:
    """The `at`-th strip of a block."""
    WIDTH: gl.constexpr = tile_width(FORM.columns, len(job.bs))
    INPUTS: gl.constexpr = len(job.inputs)
    products, inputs = (), ()
    for j in gl.static_range(len(words)):
        values = unpack(words[j], job.epilogue.rounding)
        products += (gl.convert_layout(values, _accumulator_layout(), assert_trivial=True),)  # type: ignore[assignment]
    if INPUTS > 0:
        ring, count = input_ring(me.barriers, me.INDEX, FORM), turn * (WIDTH // job.epilogue.strip) + at
        wait_until_full(ring, count)
        for j in gl.static_range(INPUTS):
            offset = input_offset(me.INDEX, count, j, INPUTS, FORM)
            buffer = block_at(me.memory, offset, FORM.block, job.epilogue.strip, job.inputs[j].dtype)
            inputs += (buffer.load(_accumulator_layout()).to(gl.float32),)  # type: ignore[assignment]
        fence_async_shared()
        arrive(empty(ring, count))
    gl.static_assert(
        WIDTH // FORM.buffer_columns * len(job.outputs) % FORM.buffers == 0
    )  # Each tile starts at the first.
    start, place = buffer_offset(me.INDEX, 0, INPUTS, FORM), place_of(block, at * job.epilogue.strip)
    job.epilogue.finish(
        products, inputs, Outputs(job.outputs, block.piece.group, me.memory, start, at, FORM), place, job.given
    )


@gluon.jit
def _consume_at_once(job: Job, me: Consumer, count: gl.tensor, turns: gl.tensor, FORM: gl.constexpr) -> gl.tensor:
    PING_PONG: gl.constexpr = FORM.block == FORM.rows
    for turn in range(turns):
        piece = loaded_piece(job, turn, turns, gl.program_id(0) % 2, FORM)
        first, count = count, count + piece.steps
        if not PING_PONG or turn % 2 == me.INDEX:
            block = Place(piece.row + me.ABOVE, piece.column, piece, job.sizes, _prepare(job, me, piece.row, FORM))
            if PING_PONG:
                wait_for_turn(me.barriers, turn)
            total = _go_on(job, me, _begin(job, me, first, FORM), first + 1, count, FORM)
            if PING_PONG:
                end_turn(me.barriers, turn)
            rounded = _rounded(job, _complete(me, total, count, FORM), block)
            if piece.real:
                for i in gl.static_range(len(rounded)):
                    _finish(job, me, rounded[i], block, turn, i, FORM)
    return count


@gluon.jit
def _moved_up(rounded: gl.tuple) -> gl.tuple:
    """Registers cannot be indexed, so each strip comes to the front in its turn."""
    moved = ()
    for i in gl.static_range(len(rounded)):
        moved += (rounded[i + (i + 1 < len(rounded))],)  # type: ignore[assignment]
    return moved


@gluon.jit
def _consume_deferring(job: Job, me: Consumer, count: gl.tensor, turns: gl.tensor, FORM: gl.constexpr) -> gl.tensor:
    rank = gl.program_id(0) % 2
    piece, following = loaded_piece(job, 0, turns, rank, FORM), loaded_piece(job, 1, turns, rank, FORM)
    prepared, first, count = _prepare(job, me, piece.row, FORM), count, count + piece.steps
    result = _complete(me, _go_on(job, me, _begin(job, me, first, FORM), first + 1, count, FORM), count, FORM)
    for turn in range(turns):
        block = Place(piece.row + me.ABOVE, piece.column, piece, job.sizes, prepared)
        rounded, total, done = _rounded(job, result, block), _begin(job, me, count, FORM), count + 1
        for i in range(len(rounded)):  # Unrolled, a long formula would outgrow the instruction cache.
            # The two consumers' strips alternate, so that one of them always multiplies.
            until = count + 1 + (2 * i + me.INDEX) * following.steps // (2 * len(rounded))
            total, done = _go_on(job, me, total, done, until, FORM), until
            if piece.real:
                _finish(job, me, rounded[0], block, turn, i, FORM)
            rounded = _moved_up(rounded)
        count += following.steps
        piece, prepared = following, _prepare(job, me, following.row, FORM)
        following = loaded_piece(job, turn + 2, turns, rank, FORM)  # Here a product hides its divisions.
        result = _complete(me, _go_on(job, me, total, done, count, FORM), count, FORM)
    return count


@gluon.jit
def consume(job: Job, me: Consumer, count: gl.tensor, FORM: gl.constexpr) -> gl.tensor:
    """`count` is how often the stages have been used."""
    turns = turns_of(job, FORM)
    if not defers(job.epilogue.rounding, FORM.rows, FORM.block):
        count = _consume_at_once(job, me, count, turns, FORM)
    elif turns > 0:
        count = _consume_deferring(job, me, count, turns, FORM)
    return count
