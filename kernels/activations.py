"""Gates as formulas in `a` and `b`, and the activations that have a name. At a kink, each follows PyTorch."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import sympy

from . import expressions as e
from .expressions import Expr
from .programs import Program, flatten, with_gradients

OPERANDS = A, B = sympy.symbols("a b")


def gelu(a: Expr, approximate: str = "none") -> Expr:
    if approximate == "tanh":
        return a * e.sigmoid(2 * math.sqrt(2 / math.pi) * (a + 0.044715 * a**3))
    return a * e.ndtr(a)


def silu(a: Expr) -> Expr:
    return a * e.sigmoid(a)


def relu(a: Expr) -> Expr:
    return e.where(e.less_equal(a, 0), 0, a)


def leaky_relu(a: Expr, slope: Expr) -> Expr:
    return e.where(e.less(0, a), a, a * slope)


NAMED: dict[str, Callable[[Expr], Expr]] = {  # given the negative slope
    "gelu": lambda slope: gelu(A),
    "gelu_tanh": lambda slope: gelu(A, "tanh"),
    "silu": lambda slope: silu(A),
    "relu": lambda slope: relu(A),
    "squared_relu": lambda slope: relu(A) ** 2,
    "leaky_relu": lambda slope: leaky_relu(A, slope),
}


@functools.cache
def formula_of(activation: str, negative_slope: float) -> str:
    """The gate with a named activation."""
    return e.text(NAMED[activation](e.number(negative_slope)) * B)


def _rounded(formula: Expr) -> Expr:
    return formula.xreplace({number: e.number(float(f"{number:.5g}")) for number in formula.atoms(sympy.Float)})


@functools.cache
def in_words(formula: Expr) -> str:
    """For the report."""
    formula = _rounded(formula)
    for name, activation in NAMED.items():
        known = _rounded(activation(e.number(0.01)))
        forms = {known: f"{name}(a)", known * B: f"{name}(a) * b", A * known.xreplace({A: B}): f"a * {name}(b)"}
        if formula in forms:
            return forms[formula]
    text = e.text(formula)
    return text if len(text) <= 60 else f"{text[:57]}..."


class Programs(NamedTuple):
    forward: Program
    backward: Program


@functools.cache
def programs_of(formula: str, half: bool, operands: int = 2, vectors: int = 0) -> Programs:
    """The variables are `a`, then `b` if there are two operands, then v0, v1, ..."""
    expression, variables = e.parse(formula), [*OPERANDS[:operands], *e.numbered("v", vectors)]
    return Programs(flatten([expression], variables, half), with_gradients(expression, variables, half))
