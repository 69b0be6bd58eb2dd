"""Tiles of shape [matrices, rows, columns], dealt to threads as the launcher chooses.

Triton deals a load out to threads along its contiguous axis, and then along the others in order. With three axes that
leaves each line in many threads, and a sum costs more in shuffles than in arithmetic. So a tile is loaded with six,
those that are meant for threads first, and reshaped, which moves no data.

The launcher must leave Triton no other choice. Triton 3.6 sums wrongly along an axis whose threads are not neighbours.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..launch import devices
from ..numerics import narrow
from .spec import Operands, Recipe, numbers

# The order in which Triton deals out axes that are not contiguous.
LAST_FIRST = tl.constexpr(not triton.__version__.startswith("3.6."))


class Tile(NamedTuple):
    matrices: int  # These three are spread over threads,
    thread_rows: int
    thread_columns: int
    rows: int  # and these three lie within a thread.
    runs: int
    run: int  # adjacent columns, read at once

    def warps(self, device: torch.device) -> int:
        return self.matrices * self.thread_rows * self.thread_columns // devices.hardware(device).lanes

    @property
    def height(self) -> int:
        return self.thread_rows * self.rows

    @property
    def width(self) -> int:
        return self.thread_columns * self.runs * self.run


def longest_run(x: Tensor) -> int:
    """How many adjacent columns one aligned load can read."""
    if x.stride(-1) != 1 or x.data_ptr() % 16:
        return 1
    steps = [x.shape[-1], *(stride for size, stride in zip(x.shape, x.stride()[:-1], strict=False) if size > 1)]
    return next(run for run in (4, 2, 1) if all(step % run == 0 for step in steps))


def matrix_operand(x: Tensor | None, tile: Tile) -> tuple[object, ...] | None:
    """For [outer, inner, rows, columns].

    Triton only knows of multiples of 16, so the strides come divided by the run. Where whole runs cannot be read, they
    come negated: Triton would deal out the tile along a stride of 1.
    """
    if x is None:
        return None
    *strides, along = x.stride()
    if longest_run(x) >= tile.run > 1:
        return x, *(stride // tile.run for stride in strides), along, tl.constexpr(tile.run), tl.constexpr(1)
    # A stride of 1 may show where threads do lie along it, unless Triton could also prove the rows aligned.
    sign = 1 if tile.run == 1 < min(tile.thread_columns, tile.height) and strides[-1] % 16 else -1
    return x, *(-stride for stride in strides), sign * along, tl.constexpr(-1), tl.constexpr(sign)


def vector_operand(x: Tensor | None) -> tuple[object, ...] | None:
    """For [outer, inner, lines]."""
    return None if x is None else (x, *x.stride())


def side_operands(operands: Operands, recipe: Recipe) -> tuple[tuple[object, ...], ...]:
    """(marginal, constant, addend, floor, where the last two are loaded from) of the first side and of the second."""
    given = (None, None) if operands.numbers is None else (operands.numbers, operands.numbers[2:])
    sides = zip(operands[1:3], recipe.sides, given, strict=True)
    return tuple((vector_operand(marginal), *numbers(side), guards) for marginal, side, guards in sides)


@triton.jit
def guards_of(side: tl.tuple) -> tl.tuple:
    return (side[2], side[3]) if side[4] is None else (tl.load(side[4]), tl.load(side[4] + 1))


@triton.jit
def offset_of(sides: tl.tuple, offset: float) -> tl.tensor:
    return offset if sides[0][4] is None else tl.load(sides[0][4] + 4)


@triton.jit
def batch_offset(operand: tl.tuple, matrix: tl.tensor, inner: int) -> tl.tensor:
    return (matrix // inner).to(tl.int64) * operand[1] + (matrix % inner).to(tl.int64) * operand[2]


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
    run = along(TILE[4], 4) * TILE[2] + along(TILE[2], 0)
    return along(TILE[0], 2), along(TILE[3], 3) * TILE[1] + along(TILE[1], 1), run * TILE[5] + along(TILE[5], 5)


@triton.jit
def addresses(operand: tl.tuple, at: tl.tuple, inner: int) -> tl.tensor:
    line = (batch_offset(operand, at[0], inner) + at[1].to(tl.int64) * operand[3]) * operand[5]
    return operand[0] + line + at[2].to(tl.int64) * operand[4] * operand[6]


@triton.jit
def folded(values: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """From six axes to three."""
    values = values.permute(2, 1, 3, 0, 4, 5) if LAST_FIRST else values.permute(2, 3, 1, 4, 0, 5)
    return values.reshape(TILE[0], TILE[3] * TILE[1], TILE[4] * TILE[2] * TILE[5])


@triton.jit
def store_tile(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor, TILE: tl.constexpr) -> None:
    values = values.reshape(TILE[0], TILE[3], TILE[1], TILE[4], TILE[2], TILE[5])
    values = values.permute(3, 1, 0, 2, 4, 5) if LAST_FIRST else values.permute(4, 2, 0, 1, 3, 5)
    tl.store(pointers, narrow(values, pointers.dtype.element_ty), mask)


@triton.jit
def load_vector(operand: tl.tuple, matrix: tl.tensor, inner: int, line: tl.tensor, real: tl.tensor) -> tl.tensor:
    pointers = operand[0] + batch_offset(operand, matrix, inner) + line.to(tl.int64) * operand[3]
    return tl.load(pointers, real, 0.0).to(tl.float32)
