"""A tile of the matrix. Its rows are lines of the program's own side, and its columns lines of the other."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...formula.evaluation import in_triton
from ...numerics import LOG2_E
from .halves import multiply
from .sides import TERM, UNIT, Loop, Side, address, slot


class Tile(NamedTuple):
    rows: int
    columns: int
    strips: int = 1  # so many tiles are taken at once
    warps: int = 4
    stages: int = 1
    resident: int = 4  # programs on an SM
    variant: int = 0

    @property
    def width(self) -> int:
        return self.columns * self.strips


class Held(NamedTuple):
    """What a program reads once."""

    matrix: Any
    rows: Any  # [rows, 1]
    points: Any  # each feature or each half, unless they are `deep`
    units: Any
    terms: Any
    numbers: Any


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    """One instruction fewer or two than `tl.exp`, as a denormal result is 0."""
    return tl.exp2(x * LOG2_E)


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
def hold(own: Side, loop: Loop, matrix: tl.tensor, rows: tl.tensor, FORM: tl.constexpr, V: tl.constexpr) -> Held:
    points, numbers = (), ()
    if FORM.source == "halves" and not FORM.deep:
        halves = load_halves(own, matrix, rows, tl.arange(0, FORM.depth)[None, :], FORM)
        for half in tl.static_range(
            tl.constexpr(FORM.halves)
        ):  # Triton keeps a factor in registers only if it is computed.
            if V & 1:
                points += (halves[half],)
            else:
                points += (tl.where(rows < own.count, halves[half], 0.0),)  # type: ignore[assignment]
    elif not FORM.deep:
        for feature in tl.static_range(tl.constexpr(FORM.depth)):
            points += (tl.load(address(own.points, matrix, feature, rows)),)  # type: ignore[assignment]
    for at in tl.static_range(tl.constexpr(FORM.numbers)):
        numbers += (tl.load(loop.numbers + at),)  # type: ignore[assignment]
    units, terms = tl.load(slot(own, matrix, UNIT, 0) + rows), tl.load(slot(own, matrix, TERM, 0) + rows)
    return Held(matrix, rows, points, units, terms, numbers)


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
def source_tile(
    own: Side, other: Side, loop: Loop, held: Held, columns: tl.tensor, factor: tl.tensor, FORM: tl.constexpr
) -> tl.tensor:
    """`t`. If the terms are `folded`, the product times `factor`."""
    matrix, rows = held.matrix, held.rows
    if FORM.source == "stored":
        inside = (rows < own.count) & (columns < other.count)
        t = tl.load(address(own.points, matrix, rows, columns), inside, 0.0).to(tl.float32)
    elif FORM.source == "halves":
        t = _products(own, other, loop, held, columns, FORM) * (held.units * factor if FORM.folded else held.units)
        t *= tl.load(slot(other, matrix, UNIT, 0) + columns)
    else:
        t = tl.full((rows.shape[0], columns.shape[1]), 0.0, tl.float32)
        if FORM.deep:
            for at in range(loop.features):
                a, b = (
                    tl.load(address(own.points, matrix, at, rows)),
                    tl.load(address(other.points, matrix, at, columns)),
                )
                t = _add_feature(t, a, b, FORM)
        else:
            for at in tl.static_range(tl.constexpr(FORM.depth)):
                t = _add_feature(t, held.points[at], tl.load(address(other.points, matrix, at, columns)), FORM)
    if FORM.terms:  # The sum of two is the same from either side.
        t += held.terms + tl.load(slot(other, matrix, TERM, 0) + columns)
    return t


@triton.jit
def formula(t: tl.tensor, held: Held, FORM: tl.constexpr) -> tl.tensor:
    return in_triton(tl.constexpr(FORM.program), (t,) + held.numbers, False)[0]  # noqa: RUF005
