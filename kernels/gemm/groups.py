"""Products in groups, as of experts. Each group has a run of rows, whose end is read on the GPU.

| the rows are | `a` | `b` | the result |
| --- | --- | --- | --- |
| the product's own | ragged | stacked | ragged |
| its depth, as for a weight's gradient | ragged | ragged | stacked |

A stacked tensor has a matrix for each group. A ragged one has their rows, and may gather them by an index.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor


class Ragged(NamedTuple):
    """As a planner gives it."""

    matrix: Tensor
    indices: Tensor | None = None  # int32. A negative one stands for a row of zeros.
    transposed: bool = False  # whether the operand is the transpose of this


class Groups(NamedTuple):
    ends: Any
    count: Any


class Group(NamedTuple):
    number: Any
    start: Any
    end: Any


TILE_FIELDS = 4
_FIELDS = tl.constexpr(TILE_FIELDS)


@triton.jit
def group_at(groups: Groups, number: tl.tensor, rows: int) -> Group:
    """Whatever the ends are, it lies within the rows."""
    start = tl.load(groups.ends + number - 1, (number > 0) & (number < groups.count), other=0)
    end = tl.load(groups.ends + number, number < groups.count, other=0)
    start, end = tl.minimum(tl.maximum(start, 0), rows), tl.minimum(end, rows)
    return Group(number, start, tl.maximum(start, end))


@triton.jit(do_not_specialize=["rows", "room"])
def list_tiles(
    groups: Groups, tiles: tl.tensor, rows: int, room: int, HEIGHT: tl.constexpr, COUNT: tl.constexpr
) -> None:
    """Each group has a program, and starts a new row of tiles. The first entry counts those, and each has one."""
    every, own = group_at(groups, tl.arange(0, COUNT), rows), group_at(groups, tl.program_id(0), rows)
    first = tl.sum(tl.where(every.number < own.number, tl.cdiv(every.end - every.start, HEIGHT), 0))
    end = tl.minimum(first + tl.cdiv(own.end - own.start, HEIGHT), room)
    tl.store(tiles, end, own.number == groups.count - 1)
    for start in range(first, end, 32):
        slot = start + tl.arange(0, 32)
        fields = own.number, own.start, own.end, first
        for i in tl.static_range(_FIELDS):
            tl.store(tiles + (1 + slot) * _FIELDS + i, fields[i], slot < end)


@triton.jit
def listed(tiles: tl.tensor, slot: tl.tensor) -> tl.tuple:
    """The group of a row of tiles, and its first."""
    entry = tiles + (1 + slot) * _FIELDS
    return Group(tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)), tl.load(entry + 3)
