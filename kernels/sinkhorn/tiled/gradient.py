"""The gradient of one side's points and terms, or of a stored matrix, in one pass over all the half-steps."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...formula.evaluation import in_triton
from ...gemm.portable import multiply_add
from ...numerics import exp, narrow
from ..strided import Strided, address
from .entries import Held, completed, formula, hold, load_halves, load_lines, pairs, share
from .factors import BELOW, STEPS
from .halves import multiply, split, units_of
from .sides import BASE, UNIT, Loop, Side, scale_of, slot
from .sums import part_of


class Factors(NamedTuple):
    """As `factors` describes them."""

    own: Strided
    other: Strided
    first_near: Any


@triton.jit
def _near_steps(factors: Factors, loop: Loop, held: Held, at: tl.tuple, FORM: tl.constexpr) -> tl.tensor:
    near, columns = at
    grad = tl.full((held.rows.shape[0], columns.shape[1]), 0.0, tl.float32)
    for chunk in tl.range(near // STEPS, tl.cdiv(loop.half_steps, STEPS), num_stages=1):
        step = chunk * STEPS + tl.arange(0, STEPS)
        left = tl.where(
            step[None, :] >= near, tl.load(address(factors.own, held.matrix, held.rows, step[None, :])), 0.0
        )
        right = tl.load(address(factors.other, held.matrix, columns, step[:, None]))
        grad = multiply_add(left, right, grad, tl.constexpr(FORM.precision))
    return grad


@triton.jit
def _add_far_steps(
    grad: tl.tensor, entries: tl.tensor, summed: Side, read: Side, loop: Loop, at: tl.tuple
) -> tl.tensor:
    """Those that sum one side, one at a time."""
    matrix, first_step, near, summed_lines, read_lines = at
    for step in range(first_step, near, 2):
        sums, scale = load_lines(summed, matrix, summed_lines, step, True), scale_of(loop, step)
        vector = load_lines(read, matrix, read_lines, step, False).levels
        grad += sums.weights * scale * share(entries * scale + vector, sums.levels)
    return grad


@triton.jit
def _of_source(
    own: Side,
    other: Side,
    loop: Loop,
    factors: Factors,
    held: Held,
    at: tl.tuple,
    PULLBACK: tl.constexpr,
    FORM: tl.constexpr,
) -> tl.tensor:
    """A tile of the gradient of `t`."""
    side, near, columns = at
    matrix, rows = held.matrix, held.rows
    grad = _near_steps(factors, loop, held, (near, columns), FORM)
    mine, theirs = load_lines(own, matrix, rows, 0, False), load_lines(other, matrix, columns, 0, False)
    t = completed(pairs(own, other, loop, held, columns, FORM), mine, theirs, 1.0, FORM)
    if FORM.log:
        entries = formula(t, held.numbers, FORM)
        exponent = entries * scale_of(loop, loop.half_steps) + tl.load(slot(other, matrix, BASE, 0) + columns)
        exponent += tl.load(slot(own, matrix, BASE, 0) + rows)
        grad *= exp(tl.minimum(exponent, 2 * BELOW))  # Beyond that, one of the factors is 0.
        grad = _add_far_steps(grad, entries, own, other, loop, (matrix, side, near, rows, columns))
        grad = _add_far_steps(grad, entries, other, own, loop, (matrix, 1 - side, near, columns, rows))
    grad = in_triton(PULLBACK, (t,) + held.numbers + (grad,), False)[1]  # noqa: RUF005
    return tl.where(columns < other.size, grad, tl.zeros_like(t))


@triton.jit
def _times_halves(grad: tl.tensor, other: Side, matrix: tl.tensor, at: tl.tuple, FORM: tl.constexpr) -> tl.tensor:
    columns, features = at
    grad *= tl.load(slot(other, matrix, UNIT, 0) + columns[None, :])
    unit, inverse = units_of(tl.max(tl.abs(grad), 1, keep_dims=True))
    points = load_halves(other, matrix, columns[:, None], features, FORM)
    return multiply(split(grad * inverse, tl.constexpr(FORM.halves)), points) * unit


@triton.jit
def _times_points(grad: tl.tensor, own: Side, other: Side, held: Held, at: tl.tuple, FORM: tl.constexpr) -> tl.tensor:
    columns, features, begin, end = at
    result = tl.full((grad.shape[0], features.shape[1]), 0.0, tl.float32)
    for feature in range(begin, end):
        slope = tl.load(address(other.points, held.matrix, feature, columns))
        if FORM.source == "distance":
            pulls = grad * (tl.load(address(own.points, held.matrix, feature, held.rows)) - slope)
        else:
            pulls = grad * slope
        result = tl.where(features == feature, tl.sum(pulls, 1, keep_dims=True), result)
    return result * 2 if FORM.source == "distance" else result


@triton.jit(do_not_specialize=["side", "parts", "chunks"])
def sinkhorn_source_gradient(
    own: Side,
    other: Side,
    loop: Loop,
    factors: Factors,
    out: Strided | None,
    term_grads: Strided | None,
    side: int,
    parts: int,
    chunks: int,
    CHUNK: tl.constexpr,
    PULLBACK: tl.constexpr,
    TILE: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    """A program takes a `CHUNK` of the features. But for a stored matrix's, the results are [batch * parts, ...]."""
    own, other, factors = own, other, factors  # Else Triton 3.6 loses the constants in nested tuples.
    program, chunk = tl.program_id(0) // chunks, tl.program_id(0) % chunks
    matrix, row, begin, end = part_of(own, other, parts, program, TILE)
    rows, near = row + tl.arange(0, TILE.rows)[:, None], tl.load(factors.first_near + matrix)
    held, real = hold(own, loop, matrix, rows, FORM), rows < own.size
    features = chunk * CHUNK + tl.arange(0, CHUNK)[None, :]
    of_points, of_terms = tl.full((TILE.rows, CHUNK), 0.0, tl.float32), tl.full((TILE.rows, 1), 0.0, tl.float32)
    for tile in range(begin, end):
        lines = tile * TILE.columns + tl.arange(0, TILE.columns)
        columns = lines[None, :]
        grad = _of_source(own, other, loop, factors, held, (side, near, columns), PULLBACK, FORM)
        if term_grads is not None:
            of_terms += tl.sum(grad, 1, keep_dims=True)
        if FORM.source == "stored":
            inside = real & (columns < other.size)
            tl.store(address(out, matrix, rows, columns), narrow(grad, out.base.dtype.element_ty), inside)  # type: ignore[union-attr]
        elif out is not None:
            if FORM.source == "halves":
                of_points += _times_halves(grad, other, matrix, (lines, features), FORM)
            else:
                span = columns, features, chunk * CHUNK, tl.minimum(chunk * CHUNK + CHUNK, loop.features)
                of_points += _times_points(grad, own, other, held, span, FORM)
    place = matrix * parts + program % parts
    if FORM.source != "stored" and out is not None:
        tl.store(address(out, place, rows, features), of_points, real & (features < loop.features))
    if term_grads is not None:
        tl.store(address(term_grads, place, 0, rows), of_terms, rows < tl.where(chunk == 0, own.size, 0))
