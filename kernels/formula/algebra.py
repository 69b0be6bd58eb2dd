"""Every change that is made to a formula. Each rule says why it is safe in floating point."""

import functools
import math
import operator
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy

from . import expr as e
from .expr import ONE, ZERO, Expr, Kind

Powers = tuple[int, ...]
Polynomial = dict[Powers, Expr]

ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
}
_HALF, _TWO = e.constant(0.5), e.constant(2.0)


def in_fp32(op: Callable[..., Any], *numbers: float) -> float:
    with numpy.errstate(all="ignore"):
        return float(op(*map(numpy.float32, numbers)))


def _fold(y: Expr) -> Expr:
    if y.kind != Kind.FLOAT or y.op not in ARITHMETIC:
        return y
    a, b = y.args[0], y.args[-1]
    if a.value is not None and b.value is not None:
        return e.constant(in_fp32(ARITHMETIC[y.op], *(given.value for given in y.args)))
    if y.op in ("mul", "div") and b == ONE:
        return a
    if y.op == "mul" and a == ONE:
        return b
    return a.args[0] if y.op == a.op == "neg" else y


def folded(y: Expr) -> Expr:
    """Do arithmetic among constants, in fp32, and drop factors of 1 and double negations. No bit changes."""
    return e.rewritten(y, _fold)


def _constant_factor(y: Expr) -> tuple[Expr, float]:
    """`y` as a formula times a number."""
    if y.op == "div" and y.args[1].value:
        return y.args[0], 1 / y.args[1].value
    for a, b in (y.args, y.args[::-1]) if y.op == "mul" else ():
        if b.value is not None:
            return a, b.value
    return (y.args[0], -1.0) if y.op == "neg" else (y, 1.0)


def _rounds_to_one(number: float) -> bool:
    return abs(number - 1) <= 2**-24


def _without_cancellation(y: Expr) -> Expr:
    """`1 + tanh(a)` is `2 * sigmoid(2 * a)`, and `1 + erf(a)` is `2 * ndtr(sqrt(2) * a)`; so for `c ± c * f`.

    The new forms are at least as accurate everywhere, and cheaper. The factor on `a` joins one that is there already,
    which saves a rounding.
    """
    if y.op not in ("add", "sub") or y.kind != Kind.FLOAT:
        return y
    signed = list(zip(y.args, (1, 1 if y.op == "add" else -1), strict=True))
    for (number, number_sign), (other, other_sign) in (signed, signed[::-1]):
        f, factor = _constant_factor(other)
        if f.op in ("erf", "tanh") and number.value is not None and 1e-30 < abs(number.value) == abs(factor) < 1e30:
            a, scale = _constant_factor(f.args[0])
            scale *= (number.value * number_sign) / (factor * other_sign) * (math.sqrt(2) if f.op == "erf" else 2)
            if 1e-30 < abs(scale) < 1e30:
                cdf = (e.ndtr if f.op == "erf" else e.sigmoid)(a if _rounds_to_one(scale) else a * scale)
                return _fold(2 * number.value * number_sign * cdf)
    return y


def _without_factor(y: Expr, factor: Expr) -> Expr | None:
    if y == factor:
        return ONE
    for at, given in enumerate(y.args if y.op == "mul" else ()):
        if (rest := _without_factor(given, factor)) is not None:
            return _fold(y.func(*y.args[:at], rest, *y.args[at + 1 :]))
    return None


def _halves_cancelled(y: Expr) -> Expr:
    """A 2 and a 1/2 in one product cancel. Both are exact, but for the last binade at each end of fp32's range."""
    product = y.args[0] * _HALF if y.op == "div" and y.args[1] == _TWO else y
    rest = _without_factor(product, _HALF) if product.op == "mul" else None
    return (rest and _without_factor(rest, _TWO)) or y


def _as_softcap(y: Expr) -> Expr:
    """`tanh(a / cap) * cap` is one function. Its value is computed as before, and its slope without `cap / cap`."""
    for t, cap in (y.args, y.args[::-1]) if y.op == "mul" else ():
        if t.op == "tanh":
            (inner,) = t.args
            if inner.op == "div" and inner.args[1] == cap:
                return e.apply("softcap", *inner.args)
            a, scale = _constant_factor(inner)
            if cap.value is not None and _rounds_to_one(scale * cap.value):
                return e.apply("softcap", a, cap)
    return y


def simplified(y: Expr) -> Expr:
    """The rules above, which are applied to every formula before it becomes a program."""
    return e.rewritten(y, lambda node: _as_softcap(_halves_cancelled(_without_cancellation(_fold(node)))))


def without_detach(y: Expr) -> Expr:
    """The same value, with every gradient passing."""
    return e.rewritten(y, lambda node: node.args[0] if node.op == "detach" else node)


def addends(y: Expr) -> Counter[Expr]:
    """How often each term is added, less how often it is subtracted. A term that cancels is listed with 0.

    Regrouping a sum is safe only among terms of like size. The caller must know that of the terms that it gets.
    """
    if y.op not in ("add", "sub", "neg"):
        return Counter([] if y == ZERO else [y])
    counts = Counter() if y.op == "neg" else addends(y.args[0])
    (counts.update if y.op == "add" else counts.subtract)(addends(y.args[-1]))
    return counts


def sum_of(counts: Mapping[Expr, int]) -> Expr:
    terms = [-term if count == -1 else _fold(term * count) for term, count in counts.items() if count]
    return functools.reduce(operator.add, terms) if terms else ZERO


def _collected(terms: Sequence[tuple[Powers, Expr]]) -> Polynomial | None:
    polynomial: Polynomial = {}
    for powers, coefficient in terms:
        if powers in polynomial and not (coefficient.variables and polynomial[powers].variables):
            return None
        polynomial[powers] = polynomial[powers] + coefficient if powers in polynomial else _fold(coefficient)
    return polynomial


def as_polynomial(y: Expr, of: Sequence[Expr]) -> Polynomial | None:
    """The coefficient of each product of powers of the variables, or None. Parts without them stay as they are.

    Multiplying out moves roundings but loses no term. Collecting may: in `(a + 1e9) - 1e9` the numbers would cancel,
    where the program wipes out `a`. So a number is never added to another coefficient.
    """
    if y in of or not y.has(*of):
        return {tuple(int(y == variable) for variable in of): ONE if y in of else y}
    if y.op not in ARITHMETIC or y.kind != Kind.FLOAT or (y.op == "div" and y.args[1].has(*of)):
        return None
    first = as_polynomial(y.args[0], of)
    last = first if y.op == "neg" else as_polynomial(y.args[1], of)
    if first is None or last is None:
        return None
    if y.op in ("mul", "div"):
        pairs = ((p, a, q, b) for p, a in first.items() for q, b in last.items())
        return _collected([(tuple(map(operator.add, p, q)), y.func(a, b)) for p, a, q, b in pairs])
    signed = [(powers, b if y.op == "add" else -b) for powers, b in last.items()]
    return _collected(signed if y.op == "neg" else [*first.items(), *signed])
