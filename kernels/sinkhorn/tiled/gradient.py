"""The gradient of one side's points and terms, or of a stored matrix, in one pass over all the half-steps."""

import triton
import triton.language as tl

from ...formula.evaluation import in_triton
from ...numerics import narrow
from .entries import Held, formula, hold, load_halves, share, source_tile
from .halves import multiply, split, units_of
from .sides import READ, TOTAL, UNIT, WEIGHT, Loop, Side, Strided, address, scale_of, slot
from .sweeps import part_of


@triton.jit
def _add_steps(
    grad: tl.tensor, entries: tl.tensor, summed: Side, read: Side, loop: Loop, where: tl.tuple, FORM: tl.constexpr
) -> tl.tensor:
    """Add the matrix's gradient from the half-steps that sum one side."""
    matrix, first_step, summed_lines, read_lines = where
    for step in range(first_step, loop.half_steps, 2):
        weight = tl.load(slot(summed, matrix, WEIGHT, step) + summed_lines)
        vector = tl.load(slot(read, matrix, READ, step) + read_lines)
        if FORM.log:
            scale, total = scale_of(loop, step), tl.load(slot(summed, matrix, TOTAL, step) + summed_lines)
            grad += weight * scale * share(tl.fma(entries, scale, vector), total)
        else:
            grad += weight * vector
    return grad


@triton.jit
def _of_source(
    own: Side, other: Side, loop: Loop, held: Held, at: tl.tuple, PULLBACK: tl.constexpr, FORM: tl.constexpr
) -> tl.tensor:
    """A tile of the gradient of `t`."""
    side, columns = at
    t = source_tile(own, other, loop, held, columns, 1.0, FORM)
    entries = formula(t, held, FORM)
    grad = _add_steps(tl.zeros_like(t), entries, own, other, loop, (held.matrix, side, held.rows, columns), FORM)
    grad = _add_steps(grad, entries, other, own, loop, (held.matrix, 1 - side, columns, held.rows), FORM)
    grad = in_triton(PULLBACK, (t,) + held.numbers + (grad,), False)[1]  # noqa: RUF005
    return tl.where(columns < other.count, grad, tl.zeros_like(t))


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
    own, other = own, other  # Else Triton 3.6 loses the constants in nested tuples.
    program, chunk = tl.program_id(0) // chunks, tl.program_id(0) % chunks
    matrix, rows, begin, end = part_of(own, other, parts, program, TILE)
    held, real = hold(own, loop, matrix, rows, FORM, tl.constexpr(TILE.variant)), rows < own.count
    features = chunk * CHUNK + tl.arange(0, CHUNK)[None, :]
    of_points, of_terms = tl.full((TILE.rows, CHUNK), 0.0, tl.float32), tl.full((TILE.rows, 1), 0.0, tl.float32)
    for tile in range(begin, end):
        lines = tile * TILE.columns + tl.arange(0, TILE.columns)
        columns = lines[None, :]
        grad = _of_source(own, other, loop, held, (side, columns), PULLBACK, FORM)
        if term_grads is not None:
            of_terms += tl.sum(grad, 1, keep_dims=True)
        if FORM.source == "stored":
            inside = real & (columns < other.count)
            tl.store(address(out, matrix, rows, columns), narrow(grad, out.data.dtype.element_ty), inside)  # type: ignore[union-attr]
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
        tl.store(address(term_grads, place, 0, rows), of_terms, real & (chunk == 0))
