"""Bring a tile of small matrices into registers, ready for its half-steps, and write results back.

`where` is (the tile's first matrix, the batch's size, its inner size, (rows, columns)). A side is named by the AXIS
that its half-step sums over. Of a pair, the first is the side that goes first.
"""

import triton
import triton.language as tl

from ...numerics import INF, finite_or_zero, less_maximum
from ..steps import has
from ..tiles import addresses, folded, guards_of, load_vector, places, store_tile


@triton.jit
def entries(operand: tl.tuple, where: tl.tuple, TILE: tl.constexpr, FORM: tl.constexpr) -> tl.tuple:
    """Pointers, and which of them are no padding. A tile past the batch's end repeats the last matrix."""
    first, batch, inner, sizes = where
    matrix, row, column = places(TILE)
    real = (row < sizes[0]) & (column < sizes[1]) if has(FORM, "padded") else tl.full((1,), True, tl.int1)
    pointers = addresses(operand, (tl.minimum(first + matrix, batch - 1), row, column), inner)
    return pointers, real, first + matrix < batch


@triton.jit
def read(operand: tl.tuple, where: tl.tuple, TILE: tl.constexpr, FORM: tl.constexpr) -> tl.tensor:
    pointers, real, _ = entries(operand, where, TILE, FORM)
    return folded(tl.load(pointers, real, 0.0).to(tl.float32), TILE)


@triton.jit
def write(operand: tl.tuple, values: tl.tensor, where: tl.tuple, TILE: tl.constexpr, FORM: tl.constexpr) -> None:
    pointers, real, present = entries(operand, where, TILE, FORM)
    store_tile(pointers, values, real & present, TILE)


@triton.jit
def lines(where: tl.tuple, AXIS: tl.constexpr, TILE: tl.constexpr) -> tl.tuple:
    """(matrix, line, real) of the side that sums over AXIS, without that axis."""
    count: tl.constexpr = TILE[1] * TILE[3] if AXIS == 2 else TILE[2] * TILE[4] * TILE[5]
    line = tl.broadcast_to(tl.arange(0, count)[None, :], (TILE[0], count))
    return where[0] + tl.arange(0, TILE[0])[:, None], line, line < where[3][2 - AXIS]


@triton.jit
def read_vector(
    operand: "tl.tuple | None", absent: tl.constexpr, where: tl.tuple, AXIS: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    matrix, line, real = lines(where, AXIS, TILE)
    if operand is None:
        values = tl.full(line.shape, absent, tl.float32)
    else:
        values = load_vector(operand, tl.minimum(matrix, where[1] - 1), where[2], line, real)
    return tl.expand_dims(values, AXIS)


@triton.jit
def write_vector(
    out: "tl.tensor | None", values: tl.tensor, where: tl.tuple, AXIS: tl.constexpr, TILE: tl.constexpr
) -> None:
    if out is not None:
        matrix, line, real = lines(where, AXIS, TILE)
        pointers = out + matrix.to(tl.int64) * where[3][2 - AXIS] + line
        tl.store(pointers, tl.sum(values, AXIS), real & (matrix < where[1]))


@triton.jit
def rule_of(side: tl.tuple, where: tl.tuple, AXIS: tl.constexpr, TILE: tl.constexpr, FORM: tl.constexpr) -> tl.tuple:
    marginal = read_vector(side[0], 0.0 if has(FORM, "log") else 1.0, where, AXIS, TILE)
    if has(FORM, "marginal"):
        marginal = marginal + side[1] if has(FORM, "log") else marginal * side[1]
    addend, floor = guards_of(side)
    return marginal, addend, floor, tl.expand_dims(lines(where, AXIS, TILE)[2], AXIS)


@triton.jit
def padded_with(x: tl.tensor, padding: tl.constexpr, rules: tl.tuple, FORM: tl.constexpr) -> tl.tensor:
    return tl.where(rules[0][3] & rules[1][3], x, padding) if has(FORM, "padded") else x


@triton.jit
def logits(given: tl.tuple, rules: tl.tuple, where: tl.tuple, TILE: tl.constexpr, FORM: tl.constexpr) -> tl.tensor:
    """`x * scale + bias`, and its softmax or exponential if there is one."""
    x = read(given[0], where, TILE, FORM)
    if given[1] is not None:
        x *= tl.load(given[1]).to(tl.float32)
    if given[2] is not None:
        x += read(given[2], where, TILE, FORM)
    if has(FORM, "softmax"):
        axis: tl.constexpr = 2 if has(FORM, "softmax_rows") else 1
        x = padded_with(x, -INF, rules, FORM)
        x = tl.exp(less_maximum(x, tl.max(x, axis, keep_dims=True)))
        x *= 1 / tl.sum(x, axis, keep_dims=True)
    elif has(FORM, "logits"):
        x = tl.exp(x)
    return x


@triton.jit
def prepare(
    x: tl.tensor, offset: float, start: tl.tensor, rules: tl.tuple, AXIS: tl.constexpr, FORM: tl.constexpr
) -> tl.tuple:
    """The matrix, the start that goes with it, and each side's shift. Shifted logits peak at 0 in every line."""
    x = padded_with(x + offset if has(FORM, "softmax") else x, -INF if has(FORM, "log") else 0.0, rules, FORM)
    shifts = 0.0, 0.0
    if has(FORM, "log"):
        first = finite_or_zero(tl.max(x + start, AXIS, keep_dims=True))
        x = less_maximum(x, first)
        second = finite_or_zero(tl.max(x, 3 - AXIS, keep_dims=True))
        x, start, shifts = x - second, start + second, (first, second)
    return x, start, shifts
