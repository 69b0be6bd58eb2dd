"""Bring a tile of small matrices into registers, ready for its half-steps, and write results back.

A side is named by the AXIS that its half-step sums over.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...numerics import INF, finite_or_zero, less_maximum
from ..steps import Constraint
from ..tiles import (
    Matrices,
    Pair,
    SideArguments,
    Vectors,
    addresses,
    folded,
    guards_of,
    load_vector,
    number_of,
    places,
    store_tile,
)


class Batch(NamedTuple):
    first: Any  # the tile's first matrix
    size: Any
    inner: Any
    rows: Any
    columns: Any


class Logits(NamedTuple):
    """`x * scale + bias`."""

    x: Any
    scale: Any
    bias: Any


@triton.jit
def entries(operand: Matrices, where: Batch, TILE: tl.constexpr, FORM: tl.constexpr) -> tl.tuple:
    """Pointers, and which of them are no padding. A tile past the batch's end repeats the last matrix."""
    first, batch, inner, rows, columns = where
    matrix, row, column = places(TILE)
    real = (row < rows) & (column < columns) if FORM.padded else tl.full((1,), True, tl.int1)
    pointers = addresses(operand, tl.minimum(first + matrix, batch - 1), row, column, inner)
    return pointers, real, first + matrix < batch


@triton.jit
def read(operand: Matrices, where: Batch, TILE: tl.constexpr, FORM: tl.constexpr) -> tl.tensor:
    pointers, real, _ = entries(operand, where, TILE, FORM)
    return folded(tl.load(pointers, real, 0.0).to(tl.float32), TILE)


@triton.jit
def write(operand: Matrices, values: tl.tensor, where: Batch, TILE: tl.constexpr, FORM: tl.constexpr) -> None:
    pointers, real, present = entries(operand, where, TILE, FORM)
    store_tile(pointers, values, real & present, TILE)


@triton.jit
def lines(where: Batch, AXIS: tl.constexpr, TILE: tl.constexpr) -> tl.tuple:
    """(matrix, line, real) of the side that sums over AXIS, without that axis."""
    count: tl.constexpr = TILE.height if AXIS == 2 else TILE.width
    line = tl.broadcast_to(tl.arange(0, count)[None, :], (TILE.matrices, count))
    return where.first + tl.arange(0, TILE.matrices)[:, None], line, line < (where.rows if AXIS == 2 else where.columns)


@triton.jit
def read_vector(
    operand: "Vectors | None", absent: tl.constexpr, where: Batch, AXIS: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    matrix, line, real = lines(where, AXIS, TILE)
    if operand is None:
        values = tl.full(line.shape, absent, tl.float32)
    else:
        values = load_vector(operand, tl.minimum(matrix, where.size - 1), where.inner, line, real)
    return tl.expand_dims(values, AXIS)


@triton.jit
def write_vector(
    out: "tl.tensor | None", values: tl.tensor, where: Batch, AXIS: tl.constexpr, TILE: tl.constexpr
) -> None:
    if out is not None:
        matrix, line, real = lines(where, AXIS, TILE)
        pointers = out + matrix.to(tl.int64) * (where.rows if AXIS == 2 else where.columns) + line
        tl.store(pointers, tl.sum(values, AXIS), real & (matrix < where.size))


@triton.jit
def read_counts(counts: tl.tensor, where: Batch, TILE: tl.constexpr) -> tl.tensor:
    return tl.load(counts + tl.minimum(where.first + tl.arange(0, TILE.matrices), where.size - 1))[:, None, None]


@triton.jit
def write_counts(counts: tl.tensor, values: tl.tensor, where: Batch, TILE: tl.constexpr) -> None:
    matrix = where.first + tl.arange(0, TILE.matrices)
    tl.store(counts + matrix, tl.sum(tl.sum(values, 2), 1), matrix < where.size)


@triton.jit
def constraint_of(
    side: SideArguments, where: Batch, AXIS: tl.constexpr, TILE: tl.constexpr, FORM: tl.constexpr
) -> Constraint:
    marginal = read_vector(side.marginal, 0.0 if FORM.log else 1.0, where, AXIS, TILE)
    if FORM.marginal:
        marginal = marginal + side.constant if FORM.log else marginal * side.constant
    eps, floor = guards_of(side)
    _, _, real = lines(where, AXIS, TILE)
    return Constraint(marginal, eps, floor, number_of(side.damping, side), tl.expand_dims(real, AXIS))


@triton.jit
def constraints_of(sides: Pair, where: Batch, AXIS: tl.constexpr, TILE: tl.constexpr, FORM: tl.constexpr) -> Pair:
    first = constraint_of(sides.first, where, AXIS, TILE, FORM)
    return Pair(first, constraint_of(sides.second, where, 3 - AXIS, TILE, FORM))


@triton.jit
def padded_with(x: tl.tensor, padding: tl.constexpr, constraints: Pair, FORM: tl.constexpr) -> tl.tensor:
    return tl.where(constraints.first.real & constraints.second.real, x, padding) if FORM.padded else x


@triton.jit
def logits(given: Logits, constraints: Pair, where: Batch, TILE: tl.constexpr, FORM: tl.constexpr) -> tl.tensor:
    """`x * scale + bias`, and its softmax or exponential if there is one."""
    x = read(given.x, where, TILE, FORM)
    if given.scale is not None:
        x *= tl.load(given.scale).to(tl.float32)
    if given.bias is not None:
        x += read(given.bias, where, TILE, FORM)
    if FORM.softmax:
        axis: tl.constexpr = 2 if FORM.softmax_rows else 1
        x = padded_with(x, -INF, constraints, FORM)
        x = tl.exp(less_maximum(x, tl.max(x, axis, keep_dims=True)))
        x *= 1 / tl.sum(x, axis, keep_dims=True)
    elif FORM.logits:
        x = tl.exp(x)
    return x


@triton.jit
def with_marginal(side: Constraint, marginal: tl.tensor) -> Constraint:
    return Constraint(marginal, side.eps, side.floor, side.damping, side.real)


@triton.jit
def _shifted(side: Constraint, shift: tl.tensor) -> Constraint:
    """A potential has to rise by what its line was lowered. Damped, the sums give it only a part of that."""
    return with_marginal(side, side.marginal + (1 - side.damping) * shift)


@triton.jit
def prepare(
    x: tl.tensor, offset: float, start: tl.tensor, constraints: Pair, AXIS: tl.constexpr, FORM: tl.constexpr
) -> tl.tuple:
    """The matrix, the start and constraints that go with it, and the shifts, which leave every line's peak at 0."""
    x = padded_with(x + offset if FORM.softmax else x, -INF if FORM.log else 0.0, constraints, FORM)
    first, second = 0.0, 0.0
    if FORM.log:
        first = finite_or_zero(tl.max(x + start, AXIS, keep_dims=True))
        x = less_maximum(x, first)
        second = finite_or_zero(tl.max(x, 3 - AXIS, keep_dims=True))
        x, start = x - second, start + second
        if FORM.damped:
            constraints = Pair(_shifted(constraints.first, first), _shifted(constraints.second, second))
    return x, start, constraints, Pair(first, second)
