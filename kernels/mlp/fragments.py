"""Save an accumulator's blocks and read them back, with nothing passing between threads.

On Hopper a warp holds 16 rows. Of each 16 x 16 square of them, a thread has two neighbours in each of the four
quarters. The operands are saved square by square, in the order of the threads, so a thread writes and reads its eight
entries in one access. With any other layout the compiler makes up the difference.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..numerics import narrow
from .spec import PADDING

_PADDING = tl.constexpr(PADDING)


class Shape(NamedTuple):
    width: int  # of one operand
    operands: int
    warps: int  # of the program


@triton.jit
def _offsets(
    place: tl.tuple, SHAPE: tl.constexpr, ROWS: tl.constexpr, STRIP: tl.constexpr, SIZE: tl.constexpr
) -> tl.tuple:
    """Where a block starts, and where its elements are from there, if a square has `SIZE` of them."""
    row, column, operand = place
    WIDTH: tl.constexpr = SHAPE.width
    OPERANDS: tl.constexpr = SHAPE.operands
    WARPS: tl.constexpr = SHAPE.warps
    PITCH: tl.constexpr = (WIDTH + _PADDING - 1) // _PADDING * _PADDING // 16 * OPERANDS * SIZE
    i = tl.arange(0, ROWS * STRIP // 256 * SIZE)
    square = i // SIZE
    down, across = square // (WARPS * STRIP // 16) * WARPS + square % WARPS, square // WARPS % (STRIP // 16)
    start = (row // 16).to(tl.int64) * PITCH + (column // 16 * OPERANDS + operand) * SIZE
    return start, down * PITCH + across * (OPERANDS * SIZE) + i % SIZE


@triton.jit
def save(saved: tl.tensor, place: tl.tuple, block: tl.tensor, SHAPE: tl.constexpr) -> None:
    """`place` is a row, a column and an operand."""
    ROWS: tl.constexpr = block.shape[0]
    STRIP: tl.constexpr = block.shape[1]
    squares = narrow(block, saved.dtype.element_ty).reshape(
        ROWS // (16 * SHAPE.warps), SHAPE.warps, 2, 8, STRIP // 16, 2, 4, 2
    )
    start, offsets = _offsets(place, SHAPE, ROWS, STRIP, 256)
    _, column, _ = place
    inside = column + tl.zeros_like(offsets) < (SHAPE.width + _PADDING - 1) // _PADDING * _PADDING
    tl.store(saved + start + offsets, squares.permute(0, 4, 1, 3, 6, 5, 2, 7).reshape(ROWS * STRIP), inside)


@triton.jit
def fetch(saved: tl.tensor, place: tl.tuple, ROWS: tl.constexpr, STRIP: tl.constexpr, SHAPE: tl.constexpr) -> tl.tensor:
    """A saved block, in 32-bit words: 16-bit values that wait for a product would take a register each."""
    row, column, operand = place
    place = row, tl.minimum(column, (SHAPE.width - 1) // STRIP * STRIP), operand  # A wide tile may pass the padding.
    start, offsets = _offsets(place, SHAPE, ROWS, STRIP, 8 * saved.dtype.element_ty.primitive_bitwidth)
    return tl.load(saved.to(tl.pointer_type(tl.int32)) + start + offsets)


@triton.jit
def restore(
    words: tl.tensor, DTYPE: tl.constexpr, ROWS: tl.constexpr, STRIP: tl.constexpr, WARPS: tl.constexpr
) -> tl.tensor:
    """What `fetch` read, as an fp32 block."""
    if tl.float32 == DTYPE:
        values = words.to(tl.float32, bitcast=True)
    elif tl.bfloat16 == DTYPE:
        values = tl.join(words << 16, words >> 16 << 16).to(tl.float32, bitcast=True)
    else:
        values = tl.join(words.to(tl.int16), (words >> 16).to(tl.int16)).to(DTYPE, bitcast=True).to(tl.float32)
    squares = values.reshape(ROWS // (16 * WARPS), STRIP // 16, WARPS, 8, 4, 2, 2, 2)
    return squares.permute(0, 2, 6, 3, 1, 5, 4, 7).reshape(ROWS, STRIP)
