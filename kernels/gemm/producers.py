"""The warps of a specialised program that load, by TMA."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .gathering import gather, is_gathered, look_up
from .groups import Group
from .jobs import Job, Piece, defers, piece_of, start_of, turns_of
from .ptx import dynamic_memory, load, tensor_map
from .rings import LINE, input_offset, input_ring, operand_ring, stage_offsets, start_filling
from .staging import Mapped, coordinates


@gluon.jit
def _own_piece(job: Job, turn: gl.tensor, turns: gl.tensor, rank: gl.tensor, FORM: gl.constexpr) -> Piece:
    """It has at least one step, if only of the zeros before the matrices. So has each that follows the last."""
    piece = piece_of(job, gl.minimum(turn, turns - 1), rank, FORM)
    is_idle, group = (turn >= turns) | (piece.steps == 0), piece.group
    first, steps = gl.where(is_idle, -1, piece.first), gl.where(is_idle, 1, piece.steps)
    if len(group) > 0:
        group = Group(group.number, group.start, gl.where(is_idle, -FORM.depth, group.end))
    return Piece(piece.row, piece.column, first, steps, piece.real, piece.cut, group)


@gluon.jit
def loaded_piece(job: Job, turn: gl.tensor, turns: gl.tensor, rank: gl.tensor, FORM: gl.constexpr) -> Piece:
    """With the addends' steps."""
    piece = _own_piece(job, turn, turns, rank, FORM)
    steps = piece.steps
    for i in gl.static_range(len(job.addends)):
        steps += gl.cdiv(job.addends[i].depth, FORM.depth) * (turn < turns)
    return Piece(piece.row, piece.column, piece.first, steps, piece.real, piece.cut, piece.group)


@gluon.jit
def _load_half(matrix: Mapped, where: gl.tuple, ROWS: gl.constexpr, BOTH: gl.constexpr, FORM: gl.constexpr) -> None:
    group, row, depth, address, full = where
    source = tensor_map(matrix.parameter, FORM)
    if matrix.transposed:
        for i in gl.static_range(ROWS // 64):
            load(source, coordinates(matrix, group, depth, row + 64 * i), address + 64 * i * LINE, full, BOTH)
    else:
        load(source, coordinates(matrix, group, row, depth), address, full, BOTH)


@gluon.jit
def _load_block(matrices: gl.tuple, where: gl.tuple, shared: gl.tensor, ROWS: gl.constexpr, FORM: gl.constexpr) -> None:
    """Its halves are rows of one matrix, or the same rows of two. If `shared`, each program loads one for both."""
    group, row, depth, offset, full = where
    for i in gl.static_range(0 if is_gathered(matrices[0].type) else 2):
        first, address = row + i * ROWS // 2 * (len(matrices) == 1), dynamic_memory() + offset + i * ROWS // 2 * LINE
        if not shared:
            _load_half(matrices[i % len(matrices)], (group, first, depth, address, full), ROWS // 2, False, FORM)
        elif gl.program_id(0) % 2 == i:
            _load_half(matrices[i % len(matrices)], (group, first, depth, address, full), ROWS // 2, True, FORM)


@gluon.jit
def _load_steps(
    a: gl.tuple, bs: gl.tuple, work: gl.tuple, barriers: gl.tensor, WARP: gl.constexpr, FORM: gl.constexpr
) -> gl.tensor:
    piece, other, start, end, count = work
    BY_TMA: gl.constexpr = FORM.rows * (not is_gathered(a.type)) + FORM.columns * (not is_gathered(bs[0].type))
    same_rows, same_columns = piece.row == other.row, piece.column == other.column
    if len(piece.group) > 0:
        same_columns &= piece.group.number == other.group.number
    if is_gathered(a.type):
        sources = look_up(a, piece.group, piece.row, start, FORM.rows // FORM.gatherers, WARP)
    elif is_gathered(bs[0].type):
        sources = look_up(bs[0], piece.group, piece.column, start, FORM.columns // FORM.gatherers, WARP)
    for depth in range(start, end, FORM.depth):
        left, right = stage_offsets(count, FORM)
        if WARP == 0:
            full = start_filling(operand_ring(barriers, FORM), count, BY_TMA * LINE)
            _load_block(bs, (piece.group, piece.column, depth, right, full), same_columns, FORM.columns, FORM)
            _load_block((a,), (piece.group, piece.row, depth, left, full), same_rows, FORM.rows, FORM)
        if is_gathered(a.type):
            sources = gather(
                a, piece.group, sources, (piece.row, depth, left, count), operand_ring(barriers, FORM), WARP
            )
        elif is_gathered(bs[0].type):
            sources = gather(
                bs[0], piece.group, sources, (piece.column, depth, right, count), operand_ring(barriers, FORM), WARP
            )
        count += 1
    return count


@gluon.jit
def load_operands(job: Job, barriers: gl.tensor, count: gl.tensor, WARP: gl.constexpr, FORM: gl.constexpr) -> gl.tensor:
    """`count` is how often the stages have been used."""
    turns, rank = turns_of(job, FORM), gl.program_id(0) % 2
    for turn in range(turns + (turns > 0) * defers(job.epilogue.rounding, FORM.rows, FORM.block)):
        piece, other = _own_piece(job, turn, turns, rank, FORM), _own_piece(job, turn, turns, 1 - rank, FORM)
        start = start_of(job, piece, FORM)
        work = piece, other, start, start + piece.steps * FORM.depth, count
        count = _load_steps(job.a, job.bs, work, barriers, WARP, FORM)
        for i in gl.static_range(len(job.addends)):
            work = piece, other, 0, job.addends[i].depth * (turn < turns), count
            count = _load_steps(job.addends[i].a, job.addends[i].bs, work, barriers, WARP, FORM)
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
                at = coordinates(job.inputs[j], piece.group, piece.row + CONSUMER * FORM.block, column)
                load(tensor_map(job.inputs[j].parameter, FORM), at, address, full)
            count += 1
