"""Gates as formulas in `a` and `b`, and the activations that have a name. At a kink, each follows PyTorch."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import sympy

from . import expr as e
from .algebra import ARITHMETIC, simplified
from .expr import Expr
from .functions import expanded
from .programs import Program, value_of, with_gradients
from .syntax import parse, text

OPERANDS = A, B = e.variable("a"), e.variable("b")


def relu(a: Expr) -> Expr:
    return e.where(e.less_equal(a, 0), 0, a)


def leaky_relu(a: Expr, slope: e.Operand) -> Expr:
    return e.where(e.less(0, a), a, a * slope)


NAMED: dict[str, Callable[[float], Expr]] = {  # given the negative slope
    "gelu": lambda slope: e.apply("gelu", A),
    "gelu_tanh": lambda slope: e.apply("gelu_tanh", A),
    "silu": lambda slope: e.apply("silu", A),
    "relu": lambda slope: relu(A),
    "squared_relu": lambda slope: relu(A) ** 2,
    "leaky_relu": lambda slope: leaky_relu(A, slope),
}


@functools.cache
def formula_of(activation: str, negative_slope: float) -> str:
    """The gate with a named activation."""
    return text(NAMED[activation](negative_slope) * B)


def _on_paper(formula: Expr) -> Any:
    """As mathematics, to five digits. That tells what a formula is called, and is never computed."""
    known: dict[Expr, Any] = {}
    for y in e.postorder([formula := expanded(simplified(formula), half=False)]):
        args = [known[given] for given in y.args]
        if y.op in ARITHMETIC:
            known[y] = ARITHMETIC[y.op](*args)
        elif args:
            known[y] = sympy.Function(f"_{y.op}")(*map(_to_five_digits, args))
        else:
            known[y] = sympy.Symbol(y.label) if y.value is None else sympy.Float(float(y.value))
    return _to_five_digits(known[formula])


def _to_five_digits(y: Any) -> Any:
    y = sympy.expand_mul(y, deep=False)
    return y.xreplace({number: sympy.Rational(f"{float(number):.5g}") for number in y.atoms(sympy.Float)})


@functools.cache
def _names() -> dict[Any, str]:
    names: dict[Expr, str] = {}
    for name, activation in NAMED.items():
        f = activation(0.01)
        names |= {f: f"{name}(a)", f * B: f"{name}(a) * b", A * f.replaced({A: B}): f"a * {name}(b)"}
    return {_on_paper(formula): name for formula, name in names.items()}


@functools.cache
def in_words(formula: Expr) -> str:
    """For the report."""
    if formula.size <= 16 and (name := _names().get(_on_paper(formula))):
        return name
    numbers = [y for y in e.postorder([formula]) if isinstance(y.value, float)]
    words = text(formula.replaced({y: e.constant(float(f"{y.value:.5g}")) for y in numbers}))
    return words if len(words) <= 60 else f"{words[:57]}..."


class Programs(NamedTuple):
    forward: Program
    backward: Program


@functools.cache
def programs_of(formula: str, half: bool, operands: int = 2, vectors: int = 0, numbers: int = 0) -> Programs:
    """The variables are `a`, `b` if there are two operands, v0, v1, ..., and n0, n1, ..., which get no gradient."""
    y, variables = parse(formula), [*OPERANDS[:operands], *e.numbered("v", vectors)]
    rest = e.numbered("n", numbers)
    return Programs(value_of(y, [*variables, *rest], half), with_gradients(y, variables, half, rest))
