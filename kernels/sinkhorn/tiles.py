"""Tiles of shape [matrices, rows, columns], dealt to threads as the planner chooses.

Triton deals a load out to threads along its contiguous axis, and then along the others in order. With three axes that
leaves each line in many threads, and a sum costs more in shuffles than in arithmetic. So a tile is loaded with six,
those that are meant for threads first, and reshaped, which moves no data.

The planner must leave Triton no other choice. Triton 3.6 sums wrongly along an axis whose threads are not neighbours.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..launch.arguments import ALIGNMENT
from ..numerics import narrow
from .spec import DAMPINGS, OFFSET, TOLERANCE, Operands, Spec

# The order in which Triton deals out axes that are not contiguous.
LAST_FIRST = tl.constexpr(not triton.__version__.startswith("3.6."))
OFFSET_PLACE = tl.constexpr(OFFSET)


class Tile(NamedTuple):
    matrices: int  # These three are spread over threads,
    thread_rows: int
    thread_columns: int
    rows: int  # and these three lie within a thread.
    runs: int
    run: int  # adjacent columns, read at once
    height: int
    width: int

    @staticmethod
    def of(matrices: int, thread_rows: int, thread_columns: int, rows: int, runs: int, run: int) -> "Tile":
        """A kernel cannot read a property, so the sides are fields."""
        return Tile(
            matrices, thread_rows, thread_columns, rows, runs, run, thread_rows * rows, thread_columns * runs * run
        )

    @property
    def threads(self) -> int:
        return self.matrices * self.thread_rows * self.thread_columns


class Vectors(NamedTuple):
    """[outer, inner, lines], with its strides."""

    data: Any
    outer: Any
    inner: Any
    line: Any


class Matrices(NamedTuple):
    """[outer, inner, rows, columns]. The first three strides lack `unit`, and the last lacks `sign`."""

    data: Any
    outer: Any
    inner: Any
    row: Any
    column: Any
    unit: Any = 1
    sign: Any = 1


class SideArguments(NamedTuple):
    marginal: Any
    constant: Any
    eps: Any
    floor: Any
    numbers: Any  # where the last two are loaded from instead
    damping: Any  # With `numbers`, where it is loaded from.


class Stop(NamedTuple):
    counts: Any  # of each matrix's half-steps
    tolerance: Any  # a `small_number`


class Sizes(NamedTuple):
    rows: Any
    columns: Any


class Pair(NamedTuple):
    """Of the side that goes next, and of the other."""

    first: Any
    second: Any


def longest_run(x: Tensor) -> int:
    """How many adjacent columns one aligned load can read."""
    if x.stride(-1) != 1 or x.data_ptr() % ALIGNMENT:
        return 1
    steps = [x.shape[-1], *(stride for size, stride in zip(x.shape, x.stride()[:-1], strict=False) if size > 1)]
    return next(run for run in (4, 2, 1) if all(step % run == 0 for step in steps))


def matrix_operand(x: Tensor | None, tile: Tile) -> Matrices | None:
    """Triton only knows of multiples of 16, so the strides come divided by the run.

    Where whole runs cannot be read, they come negated: Triton would deal out the tile along a stride of 1.
    """
    if x is None:
        return None
    outer, inner, row, column = x.stride()
    if longest_run(x) >= tile.run > 1:
        run = tile.run
        return Matrices(x, outer // run, inner // run, row // run, column, tl.constexpr(run), tl.constexpr(1))
    # A stride of 1 may show where threads do lie along it, unless Triton could also prove the rows aligned.
    sign = 1 if tile.run == 1 < min(tile.thread_columns, tile.height) and row % 16 else -1
    return Matrices(x, -outer, -inner, -row, sign * column, tl.constexpr(-1), tl.constexpr(sign))


def vector_operand(x: Tensor | None) -> Vectors | None:
    return None if x is None else Vectors(x, *x.stride())


def small_number(operands: Operands, spec: Spec, place: int) -> Tensor | float:
    return spec.small_numbers[place] if operands.numbers is None else operands.numbers[place:]


def side_operands(operands: Operands, spec: Spec) -> Pair:
    def arguments(at: int, marginal: Tensor | None) -> SideArguments:
        side, numbers = spec.sides[at], None if operands.numbers is None else operands.numbers[2 * at :]
        damping = small_number(operands, spec, DAMPINGS + at)
        return SideArguments(vector_operand(marginal), side.constant, *side.guards, numbers, damping)

    return Pair(arguments(0, operands.first), arguments(1, operands.second))


def stop_operand(operands: Operands, spec: Spec, counts: Tensor | None) -> Stop | None:
    return None if counts is None else Stop(counts, small_number(operands, spec, TOLERANCE))


@triton.jit
def number_of(number: "tl.tensor | float", side: SideArguments) -> tl.tensor:
    """The value of a `small_number`."""
    return number if side.numbers is None else tl.load(number)


@triton.jit
def guards_of(side: SideArguments) -> tl.tuple:
    return (side.eps, side.floor) if side.numbers is None else (tl.load(side.numbers), tl.load(side.numbers + 1))


@triton.jit
def offset_of(sides: Pair, offset: float) -> tl.tensor:
    return offset if sides.first.numbers is None else tl.load(sides.first.numbers + OFFSET_PLACE)


@triton.jit
def batch_offset(operand: "Matrices | Vectors", matrix: tl.tensor, inner: int) -> tl.tensor:
    return (matrix // inner).to(tl.int64) * operand.outer + (matrix % inner).to(tl.int64) * operand.inner


@triton.jit
def along(COUNT: tl.constexpr, AXIS: tl.constexpr) -> tl.tensor:
    """An index of the AXIS-th axis to be dealt out. That of a run, 5, is always the last."""
    place: tl.constexpr = 4 - AXIS if LAST_FIRST and AXIS < 5 else AXIS
    index = tl.arange(0, COUNT)
    for other in tl.static_range(6):
        if other != place:
            index = tl.expand_dims(index, other)
    return index


@triton.jit
def places(TILE: tl.constexpr) -> tl.tuple:
    """(matrix, row, column) of each entry, with six axes."""
    run = along(TILE.runs, 4) * TILE.thread_columns + along(TILE.thread_columns, 0)
    return (
        along(TILE.matrices, 2),
        along(TILE.rows, 3) * TILE.thread_rows + along(TILE.thread_rows, 1),
        run * TILE.run + along(TILE.run, 5),
    )


@triton.jit
def addresses(operand: Matrices, matrix: tl.tensor, row: tl.tensor, column: tl.tensor, inner: int) -> tl.tensor:
    line = (batch_offset(operand, matrix, inner) + row.to(tl.int64) * operand.row) * operand.unit
    return operand.data + line + column.to(tl.int64) * operand.column * operand.sign


@triton.jit
def folded(values: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """From six axes to three."""
    values = values.permute(2, 1, 3, 0, 4, 5) if LAST_FIRST else values.permute(2, 3, 1, 4, 0, 5)
    return values.reshape(TILE.matrices, TILE.height, TILE.width)


@triton.jit
def store_tile(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor, TILE: tl.constexpr) -> None:
    values = values.reshape(TILE.matrices, TILE.rows, TILE.thread_rows, TILE.runs, TILE.thread_columns, TILE.run)
    values = values.permute(3, 1, 0, 2, 4, 5) if LAST_FIRST else values.permute(4, 2, 0, 1, 3, 5)
    tl.store(pointers, narrow(values, pointers.dtype.element_ty), mask)


@triton.jit
def load_vector(operand: Vectors, matrix: tl.tensor, inner: int, line: tl.tensor, real: tl.tensor) -> tl.tensor:
    pointers = operand.data + batch_offset(operand, matrix, inner) + line.to(tl.int64) * operand.line
    return tl.load(pointers, real, 0.0).to(tl.float32)
