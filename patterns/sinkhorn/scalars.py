"""Numbers that may be symbolic, as products in which a symbol cancels: `eps * (x / eps)` is `x` for every `eps`."""

import functools
import math
import operator
from typing import Any

import sympy

from ... import _private
from ..core.candidate import Builder
from ..core.graph import Symbol

Scalar = Any  # a float, or a sympy expression in numbers and `_Factor`s


class _Factor(sympy.Function):  # type: ignore[misc]
    """A symbolic number. Taking it for positive decides how a loop is read, but not what any reading computes."""

    is_positive = True


def _product(expression: Any) -> Scalar:
    if expression.is_number:
        return expression
    if expression.is_Mul:
        return sympy.Mul(*map(_product, expression.args))
    if expression.func is _private.ToFloat:
        return _product(expression.args[0])
    if expression.func in _private.TRUE_DIVISIONS:
        return _product(expression.args[0]) / _product(expression.args[1])
    return _Factor(expression)


def scalar_of(argument: Any) -> Scalar | None:
    """An op's argument, if it is a finite number."""
    if isinstance(argument, Symbol):
        expression = _private.expression_of(argument.number)
        argument = None if expression is None else settled(_product(expression))
        if is_symbolic(argument):
            return argument
    return float(argument) if isinstance(argument, int | float) and math.isfinite(argument) else None


def is_symbolic(scalar: Scalar) -> bool:
    return isinstance(scalar, sympy.Expr)


def settled(scalar: Scalar) -> Scalar:
    """A float, if the symbols have cancelled."""
    return float(scalar) if is_symbolic(scalar) and not scalar.free_symbols else scalar


def rounded(scalar: Scalar) -> str:
    """For comparisons. Constants that cancel, as in `eps * (x / eps)`, do so only nearly."""
    if not is_symbolic(scalar := settled(scalar)):
        return f"{scalar + 0.0:.12g}"
    factor, rest = scalar.as_coeff_Mul()
    return f"{rounded(float(factor))} {rest}"


def computed(graph: Builder, scalar: Scalar) -> Any:
    """A float, or a tensor. PyTorch fixes the value of a symbolic float unless a tensor op takes it as it is."""
    if not is_symbolic(scalar := settled(scalar)):
        return scalar
    if isinstance(scalar, _Factor):
        return graph.scalar(scalar.args[0])
    combine = {sympy.Add: operator.add, sympy.Mul: operator.mul, sympy.Pow: operator.pow}[scalar.func]
    return functools.reduce(combine, (computed(graph, part) for part in scalar.args))
