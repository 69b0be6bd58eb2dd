"""The warps of a specialised program that load, by TMA."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .jobs import Job, Piece, defers, piece_of, turns_of
from .ptx import dynamic_memory, load, multicast, tensor_map
from .rings import LINE, input_offset, input_ring, operand_ring, stage_offsets, start_filling
from .staging import Mapped


@gluon.jit
def _own_piece(job: Job, turn: gl.tensor, turns: gl.tensor, rank: gl.tensor, FORM: gl.constexpr) -> Piece:
    """It has at least one step, if only of the zeros before the matrices. So has each that follows the last."""
    piece = piece_of(job, gl.minimum(turn, turns - 1), rank, FORM)
    is_idle = (turn >= turns) | (piece.steps == 0)
    first, steps = gl.where(is_idle, -1, piece.first), gl.where(is_idle, 1, piece.steps)
    return Piece(piece.row, piece.column, first, steps, piece.real, piece.cut)


@gluon.jit
def loaded_piece(job: Job, turn: gl.tensor, turns: gl.tensor, rank: gl.tensor, FORM: gl.constexpr) -> Piece:
    """With the addends' steps."""
    piece = _own_piece(job, turn, turns, rank, FORM)
    steps = piece.steps
    for i in gl.static_range(len(job.addends)):
        steps += gl.cdiv(job.addends[i].depth, FORM.depth) * (turn < turns)
    return Piece(piece.row, piece.column, piece.first, steps, piece.real, piece.cut)


@gluon.jit
def _load_half(matrix: Mapped, where: gl.tuple, ROWS: gl.constexpr, LOAD: gl.constexpr, FORM: gl.constexpr) -> None:
    row, depth, address, full = where
    if matrix.transposed:
        for i in gl.static_range(ROWS // 64):
            LOAD(tensor_map(matrix.parameter, FORM), depth, row + 64 * i, address + 64 * i * LINE, full)
    else:
        LOAD(tensor_map(matrix.parameter, FORM), row, depth, address, full)


@gluon.jit
def _load_block(matrices: gl.tuple, where: gl.tuple, shared: gl.tensor, ROWS: gl.constexpr, FORM: gl.constexpr) -> None:
    """Its halves are rows of one matrix, or the same rows of two. If `shared`, each program loads one for both."""
    row, depth, offset, full = where
    for i in gl.static_range(2):
        half = row + i * ROWS // 2 * (len(matrices) == 1), depth, dynamic_memory() + offset + i * ROWS // 2 * LINE, full
        if not shared:
            _load_half(matrices[i % len(matrices)], half, ROWS // 2, load, FORM)
        elif gl.program_id(0) % 2 == i:
            _load_half(matrices[i % len(matrices)], half, ROWS // 2, multicast, FORM)


@gluon.jit
def _load_steps(
    a: Mapped, bs: gl.tuple, work: gl.tuple, barriers: gl.tensor, count: gl.tensor, FORM: gl.constexpr
) -> gl.tensor:
    piece, other, start, end = work
    for depth in range(start, end, FORM.depth):
        left, right = stage_offsets(count, FORM)
        full = start_filling(operand_ring(barriers, FORM), count, (FORM.rows + FORM.columns) * LINE)
        _load_block(bs, (piece.column, depth, right, full), piece.column == other.column, FORM.columns, FORM)
        _load_block((a,), (piece.row, depth, left, full), piece.row == other.row, FORM.rows, FORM)
        count += 1
    return count


@gluon.jit
def load_operands(job: Job, barriers: gl.tensor, count: gl.tensor, FORM: gl.constexpr) -> gl.tensor:
    """`count` is how often the stages have been used."""
    turns, rank = turns_of(job, FORM), gl.program_id(0) % 2
    for turn in range(turns + (turns > 0) * defers(job.epilogue.rounding, FORM.rows, FORM.block)):
        piece, other = _own_piece(job, turn, turns, rank, FORM), _own_piece(job, turn, turns, 1 - rank, FORM)
        work = piece, other, piece.first * FORM.depth, (piece.first + piece.steps) * FORM.depth
        count = _load_steps(job.a, job.bs, work, barriers, count, FORM)
        for i in gl.static_range(len(job.addends)):
            work = piece, other, 0, job.addends[i].depth * (turn < turns)
            count = _load_steps(job.addends[i].a, job.addends[i].bs, work, barriers, count, FORM)
    return count


@gluon.jit
def load_inputs(job: Job, barriers: gl.tensor, CONSUMER: gl.constexpr, FORM: gl.constexpr) -> None:
    """Of a consumer's half of each tile, a strip ahead of its epilogue."""
    count = 0
    for turn in range(turns_of(job, FORM)):
        piece = piece_of(job, turn, gl.program_id(0) % 2, FORM)
        for column in range(piece.column, piece.column + FORM.columns * piece.real, job.epilogue.strip):
            size = len(job.inputs) * FORM.block * FORM.buffer_bytes
            full = start_filling(input_ring(barriers, CONSUMER, FORM), count, size)
            for j in gl.static_range(len(job.inputs)):
                address = dynamic_memory() + input_offset(CONSUMER, count, j, len(job.inputs), FORM)
                load(
                    tensor_map(job.inputs[j].parameter, FORM), piece.row + CONSUMER * FORM.block, column, address, full
                )
            count += 1
