"""What an epilogue does with a block, in either form of the body. Gluon wants a layout wherever a tensor is made."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.experimental.gluon import language as gl

from ..numerics import narrow, scalar
from .staging import Mapped, Outputs, rearranged, skip_buffers, store_staged


class Strided(NamedTuple):
    """A matrix that is reached by pointer."""

    data: Any
    rows: Any
    columns: Any
    row_stride: Any
    column_stride: Any


class InGroups(NamedTuple):
    """The same for a job with groups. The last three are constant. With a None in it, Triton could not count these."""

    whole: Strided  # or the first group's matrix
    step: Any  # to the next group's
    index: Any
    stacked: Any
    gathered: Any
    transposed: Any  # whether it is ragged by its columns


@triton.constexpr_function
def has_layout(block_type: Any) -> bool:
    return hasattr(block_type, "layout")


@triton.constexpr_function
def _is_mapped(matrix_type: Any) -> bool:
    return tuple(matrix_type.fields) == Mapped._fields


@triton.jit
def _indices(block: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    if has_layout(block.type):
        indices = gl.arange(0, block.shape[AXIS], gl.SliceLayout(1 - AXIS, block.type.layout))
    else:
        indices = tl.arange(0, block.shape[AXIS])
    return indices


@triton.jit
def rows_in(block: tl.tensor) -> tl.tensor:
    return _indices(block, 0)


@triton.jit
def columns_in(block: tl.tensor) -> tl.tensor:
    return _indices(block, 1)


@triton.jit
def spread(value: tl.tensor, like: tl.tensor) -> tl.tensor:
    return tl.broadcast(value, like)[0]


@triton.jit
def total_of(block: tl.tensor) -> tl.tensor:
    """Gluon sums one axis at a time, on which Triton 3.6 fails for Blackwell."""
    if has_layout(block.type):  # noqa: SIM108, as only a statement leaves the other branch uncompiled
        total = tl.sum(tl.sum(block, 1), 0)
    else:
        total = tl.sum(block)
    return total


@triton.jit
def strips(block: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    """A block's columns, `WIDTH` at a time."""
    if block.shape[1] > WIDTH:
        left, right = block.reshape(block.shape[0], 2, block.shape[1] // 2).permute(0, 2, 1).split()
        return strips(left, WIDTH) + strips(right, WIDTH)
    else:
        return (block,)


@triton.jit
def per_column(
    vector: "tl.tensor | None", first: tl.tensor, end: int, like: tl.tensor, STEP: tl.constexpr = 1
) -> tl.tensor:
    """A strip's part of a vector, where None stands for ones."""
    if vector is None:
        values = scalar(1.0, tl.float32)
    else:  # Loaded in two dimensions, it would make the compiler move the whole strip to the load's layout.
        column = first + columns_in(like)
        values = tl.load(vector + column * STEP, column < end, other=0.0).to(tl.float32)[None, :]
    return values


@triton.jit
def _rows_of_group(matrix: InGroups, group: tl.tuple, at: tl.tensor) -> tl.tuple:
    """Where they lie in memory, and whether they are there."""
    inside = at < group.end
    if matrix.gathered:
        at = tl.load(matrix.index + at, inside, other=-1)
        inside = at >= 0
    return at, inside


@triton.jit
def _entries(matrix: Strided, i: tl.tensor, j: tl.tensor) -> tl.tuple:
    at = matrix.data + i.to(tl.int64) * matrix.row_stride + j.to(tl.int64) * matrix.column_stride
    return at, (i < matrix.rows) & (j < matrix.columns)


@triton.jit
def _addresses(matrix: tl.tuple, group: tl.tuple, i: tl.tensor, j: tl.tensor) -> tl.tuple:
    if len(group) == 0:
        at, inside = _entries(matrix, i, j)
    elif matrix.stacked:
        at, inside = _entries(matrix.whole, i, j)
        at += group.number.to(tl.int64) * matrix.step
    else:
        if matrix.transposed:
            j, is_its = _rows_of_group(matrix, group, j)
        else:
            i, is_its = _rows_of_group(matrix, group, i)
        at, inside = _entries(matrix.whole, i, j)
        inside &= is_its
    return at, inside


@triton.jit
def load_entries(matrix: "Strided | InGroups", group: tl.tuple, i: tl.tensor, j: tl.tensor) -> tl.tensor:
    """With zeros beyond the matrix's edges, and the group's."""
    at, inside = _addresses(matrix, group, i, j)
    return tl.load(at, inside, other=0.0)


@triton.jit
def load_block(
    matrix: "Strided | InGroups", group: tl.tuple, row: int, column: int, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    return load_entries(matrix, group, (row + tl.arange(0, ROWS))[:, None], (column + tl.arange(0, COLUMNS))[None, :])


@triton.jit
def _store_strided(
    matrix: "Strided | InGroups", group: tl.tuple, row: int, column: int, block: tl.tensor, add: "tl.tensor | None"
) -> None:
    at, inside = _addresses(matrix, group, (row + rows_in(block))[:, None], (column + columns_in(block))[None, :])
    if add is not None and add:
        tl.store(at, narrow(block + tl.load(at, inside).to(tl.float32), at.dtype.element_ty), inside)
    else:
        tl.store(at, narrow(block, at.dtype.element_ty), inside)


@triton.jit
def store_block(
    outputs: Outputs, WHICH: tl.constexpr, row: int, column: int, block: tl.tensor, add: "tl.tensor | None" = None
) -> None:
    """Write or add a strip to an output. Each entry has one writer in a launch, so the order of the sums is fixed."""
    if not has_layout(block.type):
        _store_strided(outputs.matrices[WHICH], outputs.group, row, column, block, add)
    elif not _is_mapped(outputs.matrices[WHICH].type):
        _store_strided(outputs.matrices[WHICH], outputs.group, row, column, block, add)
        skip_buffers(block.shape[1] // outputs.FORM.buffer_columns)
    else:
        WIDTH: tl.constexpr = outputs.FORM.buffer_columns
        store_staged(outputs, WHICH, row, column, strips(block.to(outputs.matrices[WHICH].dtype), WIDTH), add)


@triton.jit
def along_rows(outputs: Outputs, WHICH: tl.constexpr, block: tl.tensor, VECTOR: tl.constexpr) -> tl.tuple:
    """Narrow strips of a 16-bit block, in which neighbouring threads have neighbouring vectors of a row.

    This takes the place of `store_block`, for an epilogue that addresses the output itself.
    """
    if has_layout(block.type):
        parts = rearranged(outputs, WHICH, strips(block, outputs.FORM.buffer_columns), VECTOR)
    else:  # A wider one would give a thread more rows than it can address.
        parts = strips(block, 64 if VECTOR >= 4 else 32)
    return parts
