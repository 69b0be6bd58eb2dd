"""The vectors of every half-step on a large matrix, and their gradients: all that its backward keeps.

A book is fp32 [matrices, slots, planes, rows + columns], each side padded to a multiple of 16. Turn k of the loop takes
the rows from slot k to k + 1, and then the columns. If the columns go first, the rows skip turn 0 and start in slot 1.

The first plane ends with one more number: the turn from which the history is calm, as `sinkhorn_sweeps` uses the word.

The history's planes are a state's level, factor, ratio and total, as far as FORM has them. The book of pulls has what
`retreat` gives for the half-step that led to a slot, and then the slot's adjoint.

In a kernel a book is (pointer to one matrix's, slots, length of a plane), and `lines` is (place in a plane, real).
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...launch import plan as tape
from ...numerics import INF
from .. import steps
from ..spec import Recipe
from ..steps import has
from ..tiles import guards_of, load_vector

PULL_PLANES = tl.constexpr(4)
ADJOINT = 3


def padded(lines: int) -> int:
    return (lines + 15) // 16 * 16


def history_shape(matrices: int, rows: int, columns: int, recipe: Recipe, keep: bool) -> tuple[int, ...]:
    """Without `keep`, two slots take turns."""
    length = padded(rows) + padded(columns) + padded(1)
    return matrices, recipe.half_steps // 2 + 2 if keep else 2, 2 if recipe.log else 4, length


class Turns(NamedTuple):
    lead: int  # 1 if the columns go first
    rows: int  # each side's last slot
    columns: int

    @staticmethod
    def of(recipe: Recipe) -> "Turns":
        lead = int(recipe.first_dim == -2)
        return Turns(lead, (recipe.half_steps + lead + 1) // 2, (recipe.half_steps + lead) // 2)


def new_pulls(history: Tensor) -> Tensor:
    matrices, slots, _, length = history.shape
    return tape.allocate(history, (matrices, slots + 1, PULL_PLANES.value, length), torch.float32)


def book_operand(book: Tensor) -> tuple[object, ...]:
    return book, book.shape[1], book.shape[3], tl.constexpr(book.shape[2])


@triton.jit
def open_book(operand: tl.tuple, matrix: tl.tensor) -> tl.tuple:
    return operand[0] + matrix.to(tl.int64) * operand[1] * operand[3] * operand[2], operand[1], operand[2]


@triton.jit
def calm_from(history: tl.tuple) -> tl.tensor:
    return history[0] + history[2] - 1


@triton.jit
def lines_of(line: tl.tensor, sizes: tl.tuple, SIDE: tl.constexpr) -> tl.tuple:
    """SIDE is 0 for the rows and 1 for the columns."""
    return line + SIDE * tl.cdiv(sizes[0], 16) * 16, line < sizes[SIDE]


@triton.jit
def entry(book: tl.tuple, slot: int, plane: tl.constexpr, PLANES: tl.constexpr, lines: tl.tuple) -> tl.tensor:
    return book[0] + (tl.cast(slot % book[1], tl.int64) * PLANES + plane) * book[2] + lines[0]


@triton.jit
def look_up(
    book: tl.tuple, slot: int, plane: tl.constexpr, PLANES: tl.constexpr, lines: tl.tuple, AXIS: tl.constexpr
) -> tl.tensor:
    """Past the L1 cache, since another program may have written it."""
    return tl.expand_dims(tl.load(entry(book, slot, plane, PLANES, lines), lines[1], 0.0, cache_modifier=".cg"), AXIS)


@triton.jit
def note(
    book: tl.tuple, slot: int, plane: tl.constexpr, PLANES: tl.constexpr, lines: tl.tuple, values: tl.tensor
) -> None:
    tl.store(entry(book, slot, plane, PLANES, lines), values.reshape(lines[0].shape), lines[1])


@triton.jit
def recall(history: tl.tuple, slot: int, lines: tl.tuple, AXIS: tl.constexpr, FORM: tl.constexpr) -> tl.tuple:
    """A state, with a new axis. Planes that nothing reads are not loaded."""
    if has(FORM, "log"):
        level, total = look_up(history, slot, 0, 2, lines, AXIS), look_up(history, slot, 1, 2, lines, AXIS)
        factor, ratio = tl.full(level.shape, 1.0, tl.float32), tl.full(level.shape, 1.0, tl.float32)
    else:
        level, factor = look_up(history, slot, 0, 4, lines, AXIS), look_up(history, slot, 1, 4, lines, AXIS)
        ratio, total = look_up(history, slot, 2, 4, lines, AXIS), look_up(history, slot, 3, 4, lines, AXIS)
    return level, factor, ratio, total, tl.zeros_like(level)


@triton.jit
def remember(history: tl.tuple, slot: int, lines: tl.tuple, state: tl.tuple, FORM: tl.constexpr) -> None:
    if has(FORM, "log"):
        note(history, slot, 0, 2, lines, state[0])
        note(history, slot, 1, 2, lines, state[3])
    else:
        for plane in tl.static_range(4):
            note(history, slot, plane, 4, lines, state[plane])


@triton.jit
def recall_pull(pulls: tl.tuple, slot: int, lines: tl.tuple, AXIS: tl.constexpr) -> tl.tuple:
    level, pull = look_up(pulls, slot, 0, PULL_PLANES, lines, AXIS), look_up(pulls, slot, 1, PULL_PLANES, lines, AXIS)
    return level, pull, look_up(pulls, slot, 2, PULL_PLANES, lines, AXIS)


@triton.jit
def remember_pull(pulls: tl.tuple, slot: int, lines: tl.tuple, pulled: tl.tuple, adjoint: tl.tensor) -> None:
    for plane in tl.static_range(3):
        note(pulls, slot, plane, PULL_PLANES, lines, pulled[plane])
    note(pulls, slot, 3, PULL_PLANES, lines, adjoint)


@triton.jit
def rule_of(
    side: tl.tuple, matrix: int, inner: int, line: tl.tensor, real: tl.tensor, AXIS: tl.constexpr, FORM: tl.constexpr
) -> tl.tuple:
    marginal = tl.zeros(line.shape, tl.float32) + side[1]
    if side[0] is not None:
        given = load_vector(side[0], matrix, inner, line, real)
        marginal = marginal + given if has(FORM, "log") else marginal * given
    addend, floor = guards_of(side)
    return tl.expand_dims(marginal, AXIS), addend, floor, tl.expand_dims(real, AXIS)


@triton.jit(do_not_specialize=["turns"])
def sinkhorn_begin(
    books: tl.tuple,
    vectors: tl.tuple,
    arrivals: tl.tensor,
    inner: int,
    sizes: tl.tuple,
    turns: tl.tuple,
    blocks: int,
    BLOCK: tl.constexpr,
    BACKWARD: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    """Write the first states, given each side's start or None. Or write the last pulls, given each side's gradient."""
    matrix = tl.program_id(0) // blocks
    line = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    history = open_book(books[0], matrix)
    tl.store(arrivals + matrix, 0)
    if not BACKWARD:
        tl.store(calm_from(history), turns[0] + 1.0)
    for side in tl.static_range(2):
        lines = lines_of(line, sizes, side)
        values = tl.full((BLOCK,), 0.0 if has(FORM, "log") else 1.0, tl.float32)
        if vectors[side] is not None:
            values = load_vector(vectors[side], matrix, inner, line, lines[1])
        if BACKWARD:
            last = turns[1 + side]
            if not has(FORM, "log"):
                values *= recall(history, last, lines, 0, FORM)[2 if has(FORM, "per_marginal") else 1].reshape(BLOCK)
            nothing = tl.zeros_like(values)  # A half-step after the last hands on the gradient, and pulls at nothing.
            remember_pull(open_book(books[1], matrix), last + 1, lines, (nothing - INF, nothing, values), nothing)
        else:
            for slot in tl.static_range(2):
                remember(history, slot, lines, steps.initial(values, FORM), FORM)


@triton.jit(do_not_specialize=["place", "length", "blocks", "begin", "end"])
def sinkhorn_read_out(
    book: tl.tuple,
    out: tl.tensor,
    place: int,
    length: int,
    blocks: int,
    begin: int,
    end: int,
    scale: float,
    PLANE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Add up one side's PLANE over some slots."""
    matrix = tl.program_id(0) // blocks
    line = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    total = tl.full((BLOCK,), 0.0, tl.float32)
    for slot in range(begin, end):
        pointers = entry(open_book(book, matrix), tl.cast(slot, tl.int32), PLANE, book[3], (place + line, None))
        total += tl.load(pointers, line < length)
    tl.store(out + matrix.to(tl.int64) * length + line, total * scale, line < length)
