"""List the blocks of a boolean mask that are partly and wholly allowed, in the form that `flex_attention` takes."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..launch.plan import Buffer, PlanBuilder
from ..sizes import ceil_div

BLOCK = 128  # queries, and keys
_PARTIAL, _FULL = tl.constexpr(1), tl.constexpr(2)  # An empty block is 0.


class Mask(NamedTuple):
    allowed: Tensor  # [batch, heads, queries, keys]


class Listed(NamedTuple):
    """For each line of blocks, how many are of one kind, and their numbers in order. The others' follow."""

    counts: Tensor
    numbers: Tensor


def result_buffers(mask: Mask) -> list[Buffer]:
    """A `Listed` for the partial and one for the full blocks of each row, and then of each column.

    There is a spare line each way, so that no size is ever 1, for which a graph would be compiled again.
    """
    *leading, queries, keys = mask.allowed.shape
    rows, columns = ceil_div(queries, BLOCK) + 1, ceil_div(keys, BLOCK) + 1
    shapes = [(rows,), (rows, columns)] * 2 + [(columns,), (columns, rows)] * 2
    return [Buffer((*leading, *shape), torch.int32) for shape in shapes]


@triton.jit(do_not_specialize=["heads", "rows", "columns"])
def classify_blocks(
    allowed: tl.tensor,
    strides: tl.tuple,
    kinds: tl.tensor,
    heads: int,
    rows: int,
    columns: int,
    queries: int,
    keys: int,
    BLOCK: tl.constexpr,
) -> None:
    """A block that reaches past the end is not full."""
    program = tl.program_id(0).to(tl.int64)
    matrix = program // columns // rows
    query = program // columns % rows * BLOCK + tl.arange(0, BLOCK)[:, None]
    key = program % columns * BLOCK + tl.arange(0, BLOCK)[None, :]
    batch_stride, head_stride, query_stride, key_stride = strides
    allowed += matrix // heads * batch_stride + matrix % heads * head_stride
    block = tl.load(allowed + query * query_stride + key * key_stride, (query < queries) & (key < keys), other=0)
    count = tl.sum((block != 0).to(tl.int32))
    tl.store(kinds + program, tl.where(count == BLOCK * BLOCK, _FULL, tl.where(count > 0, _PARTIAL, 0)))


@triton.jit
def _list(kinds: tl.tensor, step: int, length: int, listed: tl.tuple, line: int, KIND: tl.constexpr) -> None:
    count = 0
    for start in range(0, length, 64):
        number = start + tl.arange(0, 64)
        chosen = (tl.load(kinds + number * step, number < length, other=0) == KIND).to(tl.int32)
        before = count + tl.cumsum(chosen) - chosen
        place = tl.where(chosen == 1, before, length - 1 - (number - before))
        tl.store(listed.numbers + line * length + place, number, number < length)
        count += tl.sum(chosen)
    tl.store(listed.counts + line, count)


@triton.jit(do_not_specialize=["rows", "columns"])
def list_blocks(kinds: tl.tensor, by_row: tl.tuple, by_column: tl.tuple, rows: int, columns: int) -> None:
    """A program for each row of blocks, and for each column."""
    program = tl.program_id(0).to(tl.int64)
    matrix, line = program // (rows + columns), program % (rows + columns)
    kinds += matrix * rows * columns
    for at in tl.static_range(2):
        if line < rows:
            _list(kinds + line * columns, 1, columns, by_row[at], matrix * rows + line, _PARTIAL + at)
        else:
            _list(kinds + line - rows, columns, rows, by_column[at], matrix * columns + line - rows, _PARTIAL + at)


def _reference(allowed: Tensor, lists: tuple[Listed, ...]) -> None:
    *leading, rows, columns = lists[0].numbers.shape
    padding = 0, columns * BLOCK - allowed.shape[-1], 0, rows * BLOCK - allowed.shape[-2]
    counts = torch.nn.functional.pad(allowed, padding).reshape(*leading, rows, BLOCK, columns, BLOCK).sum((-3, -1))
    partial, full = (counts > 0) & (counts < BLOCK * BLOCK), counts == BLOCK * BLOCK
    for listed, chosen in zip(lists, (partial, full, partial.mT, full.mT), strict=True):
        listed.counts.copy_(chosen.sum(-1))
        listed.numbers.copy_(chosen.int().argsort(dim=-1, descending=True, stable=True))


def find(plan: PlanBuilder, mask: Mask) -> tuple[Tensor, ...]:
    results, (batch, heads, queries, keys) = plan.allocate(result_buffers(mask)), mask.allowed.shape
    lists = tuple(map(Listed, results[::2], results[1::2]))
    if not plan.device.runs_triton:
        plan.call(_reference, mask.allowed, lists)
        return results
    kinds = plan.empty(lists[0].numbers.shape, torch.int8)
    rows, columns = kinds.shape[-2:]
    sizes = heads, rows, columns, queries, keys
    plan.launch(classify_blocks, kinds.numel(), mask.allowed, mask.allowed.stride(), kinds, *sizes, BLOCK=BLOCK)
    plan.launch(list_blocks, batch * heads * (rows + columns), kinds, lists[:2], lists[2:], rows, columns, num_warps=1)
    return results
