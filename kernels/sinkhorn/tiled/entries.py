"""A tile of the matrix. Its rows are lines of the program's own side, and its columns lines of the other."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...formula.evaluation import in_triton
from ...numerics import exp
from ..strided import address
from .halves import multiply
from .sides import READ, TERM, TOTAL, UNIT, WEIGHT, Loop, Side, slot


class Tile(NamedTuple):
    rows: int
    columns: int
    strips: int = 1  # so many tiles are taken at once
    warps: int = 4
    stages: int = 1
    resident: int = 4  # programs on an SM
    specialised: bool = False  # for Hopper's tensor cores
    registers: int = 0  # the most for a thread, or 0 for no limit

    @property
    def width(self) -> int:
        return self.columns * self.strips


class Lines(NamedTuple):
    """A table's entries for a half-step, as a column or a row. Those that nothing reads are not loaded."""

    units: Any
    terms: Any
    levels: Any  # `READ` or `TOTAL`
    weights: Any


class Held(NamedTuple):
    """What a program reads once."""

    matrix: Any
    rows: Any  # [rows, 1]
    points: Any  # each feature or each half, unless they are `deep`
    numbers: Any


@triton.jit
def share(exponent: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Of a logsumexp. Were it not held to 1, a rounding of a huge exponent could make it infinite."""
    return exp(tl.minimum(exponent - total, 0.0, propagate_nan=tl.PropagateNan.ALL))


@triton.jit
def load_halves(side: Side, matrix: tl.tensor, lines: tl.tensor, features: tl.tensor, FORM: tl.constexpr) -> tl.tuple:
    halves = ()
    for half in tl.static_range(tl.constexpr(FORM.halves)):
        halves += (tl.load(address(side.points, matrix, half, lines) + features),)  # type: ignore[assignment]
    return halves


@triton.jit
def load_lines(side: Side, matrix: tl.tensor, lines: tl.tensor, step: tl.tensor, SUMMED: tl.constexpr) -> Lines:
    units, terms = tl.load(slot(side, matrix, UNIT, 0) + lines), tl.load(slot(side, matrix, TERM, 0) + lines)
    levels = tl.load(slot(side, matrix, TOTAL if SUMMED else READ, step) + lines)
    return Lines(units, terms, levels, tl.load(slot(side, matrix, WEIGHT, step) + lines))


@triton.jit
def load_numbers(loop: Loop, FORM: tl.constexpr) -> tl.tuple:
    numbers = ()
    for at in tl.static_range(tl.constexpr(FORM.numbers)):
        numbers += (tl.load(loop.numbers + at),)  # type: ignore[assignment]
    return numbers


@triton.jit
def hold(own: Side, loop: Loop, matrix: tl.tensor, rows: tl.tensor, FORM: tl.constexpr) -> Held:
    points = ()
    if FORM.source == "halves" and not FORM.deep:
        points = load_halves(own, matrix, rows, tl.arange(0, FORM.depth)[None, :], FORM)
    elif not FORM.deep:
        for feature in tl.static_range(tl.constexpr(FORM.depth)):
            points += (tl.load(address(own.points, matrix, feature, rows)),)  # type: ignore[assignment]
    return Held(matrix, rows, points, load_numbers(loop, FORM))


@triton.jit
def _products(own: Side, other: Side, loop: Loop, held: Held, columns: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    """In the points' units."""
    features = tl.arange(0, FORM.depth)
    if FORM.deep:
        total = tl.full((held.rows.shape[0], columns.shape[1]), 0.0, tl.float32)
        for first in range(0, loop.features, FORM.depth):
            left = load_halves(own, held.matrix, held.rows, first + features[None, :], FORM)
            total += multiply(left, load_halves(other, held.matrix, columns, first + features[:, None], FORM))
    else:
        total = multiply(held.points, load_halves(other, held.matrix, columns, features[:, None], FORM))
    return total


@triton.jit
def _add_feature(t: tl.tensor, a: tl.tensor, b: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    return t + (a - b) * (a - b) if FORM.source == "distance" else t + a * b


@triton.jit
def pairs(own: Side, other: Side, loop: Loop, held: Held, columns: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    """`t`, but for the units and the terms."""
    matrix, rows = held.matrix, held.rows
    if FORM.source == "stored":
        inside = (rows < own.size) & (columns < other.size)
        t = tl.load(address(own.points, matrix, rows, columns), inside, 0.0).to(tl.float32)
    elif FORM.source == "halves":
        t = _products(own, other, loop, held, columns, FORM)
    else:
        t = tl.full((rows.shape[0], columns.shape[1]), 0.0, tl.float32)
        if FORM.deep:
            for at in range(loop.features):
                mine = tl.load(address(own.points, matrix, at, rows))
                t = _add_feature(t, mine, tl.load(address(other.points, matrix, at, columns)), FORM)
        else:
            for at in tl.static_range(tl.constexpr(FORM.depth)):
                t = _add_feature(t, held.points[at], tl.load(address(other.points, matrix, at, columns)), FORM)
    return t


@triton.jit
def completed(t: tl.tensor, own: Lines, other: Lines, scale: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    """`t` from its `pairs`. If the terms are `folded`, the product times `scale`."""
    if FORM.source == "halves":
        t = t * (own.units * scale if FORM.folded else own.units) * other.units
    if FORM.terms:  # The sum of two is the same from either side.
        t += own.terms + other.terms
    return t


@triton.jit
def formula(t: tl.tensor, numbers: tl.tuple, FORM: tl.constexpr) -> tl.tensor:
    return in_triton(tl.constexpr(FORM.program), (t,) + numbers, False)[0]  # noqa: RUF005


@triton.jit
def summands(
    t: tl.tensor, own: Lines, other: Lines, at: tl.tuple, ADJOINT: tl.constexpr, FORM: tl.constexpr
) -> tl.tensor:
    """From a tile's `pairs`, what a half-step or its adjoint sums. In the log domain's forward, its logarithm."""
    scale, numbers = at
    values = formula(completed(t, own, other, scale, FORM), numbers, FORM)
    if FORM.log:
        values = (values if FORM.folded else values * scale) + (own.levels if ADJOINT else other.levels)
    if ADJOINT:
        values = (share(values, other.levels) if FORM.log else values) * other.weights
    elif not FORM.log:
        values *= other.levels
    return values
