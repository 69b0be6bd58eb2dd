"""What is known of a tensor's entries over a part of the plane of queries and keys, and of formulas in such."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ...kernels.formula.algebra import ARITHMETIC, in_fp32
from ...kernels.formula.expr import NARROW_INTEGERS, Expr, Kind, postorder
from ..core.graph import known_equal, size_hint

_MOST_VALUES = 8
_STEEPEST, _LARGEST = 1 << 8, 1 << 30  # Within these, no index of a square that fits in memory overflows an int32.


@dataclass(frozen=True, eq=False)  # Comparing symbolic sizes would add guards.
class Affine:
    """An integer, as a function of the query's index and the key's."""

    constant: Any  # may be symbolic
    query: int = 0
    key: int = 0

    def __add__(self, other: "Affine") -> "Affine":
        return Affine(self.constant + other.constant, self.query + other.query, self.key + other.key)

    def __sub__(self, other: "Affine") -> "Affine":
        return self + other * -1

    def __mul__(self, factor: int) -> "Affine":
        return Affine(self.constant * factor, self.query * factor, self.key * factor)

    @property
    def number(self) -> int | None:
        return self.constant if isinstance(self.constant, int) and not self.query and not self.key else None

    def same_as(self, other: "Affine") -> bool:
        return (self.query, self.key) == (other.query, other.key) and known_equal(self.constant, other.constant)

    def is_multiple_of(self, other: "Affine") -> bool:
        """And so 0 where that is."""
        factor = self.query // other.query if other.query else self.key // other.key if other.key else 0
        return self.same_as(other * factor)

    def bounded(self) -> "Affine | None":
        """None if it might overflow."""
        hint, slope = size_hint(self.constant), abs(self.query) + abs(self.key)
        return self if hint is not None and abs(hint) <= _LARGEST and slope <= _STEEPEST else None


QUERY, KEY, ONE = Affine(0, query=1), Affine(0, key=1), Affine(1)
EITHER = frozenset({False, True})
Value = Affine | frozenset[Any] | None  # A set has the numbers that may occur. None is anything.


class Area(NamedTuple):
    """A convex polygon. An inequality between affine functions holds in all of it if it holds at its corners."""

    corners: tuple[tuple[Any, Any], ...]  # query and key
    for_all_sizes: bool = True  # or only for those of the call that is being compiled
    inputs_are_positions: bool = False  # a guess: that the graph's integer inputs count up along their last axis

    def is_never_negative(self, a: Affine) -> bool:
        values = (a.constant + a.query * query + a.key * key for query, key in self.corners)
        if self.for_all_sizes:
            return all(statically_known_true(value >= 0) for value in values)
        return all(hint is not None and hint >= 0 for hint in map(size_hint, values))

    def at_most(self, a: Value, b: Value) -> frozenset[bool]:
        if not (isinstance(a, Affine) and isinstance(b, Affine)):
            return EITHER
        if self.is_never_negative(b - a):
            return frozenset({True})
        return frozenset({False}) if self.is_never_negative(a - b - ONE) else EITHER


def of_number(number: Any, kind: Kind) -> Value:
    return Affine(number).bounded() if kind == Kind.INTEGER else frozenset({number})


def only(value: Value) -> Any:
    """The one number that it can be, or None."""
    if isinstance(value, Affine):
        return value.number
    return next(iter(value)) if value is not None and len(value) == 1 else None


def either(values: Iterable[Value]) -> Value:
    first, *others = values
    if isinstance(first, Affine):
        return first if all(isinstance(other, Affine) and first.same_as(other) for other in others) else None
    if first is None or not all(isinstance(other, frozenset) for other in others):
        return None
    return union if len(union := first.union(*others)) <= _MOST_VALUES else None  # type: ignore[arg-type]


def _as_set(value: Value) -> frozenset[Any] | None:
    if isinstance(value, Affine):
        return None if value.number is None else frozenset({value.number})
    return value


def _each(function: Callable[..., Any], *operands: Value) -> Value:
    sets = [it for it in map(_as_set, operands) if it is not None]
    if len(sets) < len(operands):
        return None
    return either(frozenset({function(*numbers)}) for numbers in itertools.product(*sets))


_LOGIC: dict[str, Callable[..., bool]] = {
    **{name: getattr(operator, name) for name in ("lt", "le", "eq", "ne")},
    "logical_and": operator.and_,
    "logical_or": operator.or_,
    "logical_not": operator.not_,
}
_FLOATS: dict[str, Callable[..., Any]] = ARITHMETIC | {"float32": float, "log": numpy.log, "tanh": numpy.tanh}


def _compared(op: str, area: Area, a: Affine, b: Affine) -> Value:
    if op in ("lt", "le"):
        return area.at_most(a + ONE if op == "lt" else a, b)
    equal = _each(operator.and_, area.at_most(a, b), area.at_most(b, a))
    return equal if op == "eq" else _each(operator.not_, equal)


def _is_logical(value: Value) -> bool:
    numbers = _as_set(value)
    return numbers is not None and numbers <= {0, 1}


def _affine(op: str, area: Area, a: Affine, b: Affine = ONE) -> Value:
    if op in ("add", "sub"):
        return (a + b if op == "add" else a - b).bounded()
    if op == "mul":
        factor, other = (b.number, a) if a.number is None else (a.number, b)
        return None if factor is None else (other * factor).bounded()
    if op == "int32" or (op == "abs" and area.is_never_negative(a)):
        return a
    return a * -1 if op == "neg" or (op == "abs" and area.is_never_negative(a * -1)) else None


def _step(y: Expr, operands: list[Any], area: Area) -> Value:
    are_affine = all(isinstance(operand, Affine) for operand in operands)
    if y.op == "where":
        condition, *branches = operands
        return either(branches if (taken := only(condition)) is None else [branches[not taken]])
    if y.op in _LOGIC:
        return _compared(y.op, area, *operands) if are_affine else _each(_LOGIC[y.op], *operands)
    if y.op in ("int64", *NARROW_INTEGERS) and _is_logical(operands[0]):
        return frozenset({0, 1}) if (number := only(operands[0])) is None else Affine(int(number))
    if y.kind == Kind.INTEGER:
        if not are_affine and y.op in ARITHMETIC:
            return _each(ARITHMETIC[y.op], *operands)
        return _affine(y.op, area, *operands) if are_affine else None
    if y.op == "div" and 0 in (operands[1] or ()):  # A set does not tell 0 from -0.
        return None
    return _each(functools.partial(in_fp32, _FLOATS[y.op]), *operands) if y.op in _FLOATS else None


def evaluate(formula: Expr, variables: Mapping[Expr, Value], area: Area) -> Value:
    values: dict[Expr, Value] = {}
    for y in postorder([formula]):
        if y.op in ("variable", "constant"):
            value = variables.get(y) if y.value is None else of_number(y.value, y.kind)
        else:
            value = _step(y, [values[given] for given in y.args], area)
        values[y] = EITHER if value is None and y.kind == Kind.BOOL else value
    return values[formula]
