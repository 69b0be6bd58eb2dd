"""Flatten expressions, and their gradients, into straight-line programs."""

import functools
from collections.abc import Sequence
from typing import Any

import sympy

from . import expressions as e
from .expressions import ATOMS, Expr

# Text, since Triton cannot take nested tuples as constants: "const 0.5;mul 0 1;tanh 2;return 3". Each step but the last
# appends a value to a list that starts with the variables. An operand is a position in that list.
Program = str

# log2 of the normal CDF at -t, by powers of t. The CDF is then off by at most 2.1e-5 of its value, plus the 3e-8 that
# `0.5 + 0.5 * erf` loses in fp32.
_LOG2_TAIL = (-1.0, -1.1507425308, -0.4605448544, -0.0510997623, 0.0067559043, -0.0004250875)


def _normal_cdf(a: Expr, half: bool) -> Expr:
    if not half:
        return 0.5 + 0.5 * e.erf(a * 0.5**0.5)
    tail = e.exp2(functools.reduce(lambda higher, c: higher * e.absolute(a) + c, reversed(_LOG2_TAIL)))
    return e.where(e.less(0, a), 1 - tail, tail)


class _Steps:
    """A program being written. It computes shared subexpressions once."""

    def __init__(self, variables: Sequence[Expr], half: bool) -> None:
        self._variables, self._half = list(variables), half
        self._steps: dict[tuple[Any, ...], int] = {}
        self._known = {variable: at for at, variable in enumerate(variables)}

    def emit(self, *step: Any) -> int:
        return self._steps.setdefault(step, len(self._variables) + len(self._steps))

    def _chain(self, name: str, operands: Sequence[int]) -> int:
        return functools.reduce(functools.partial(self.emit, name), operands)

    def product(self, factors: Sequence[Expr], *first: int) -> int:
        # `cap * (1 / cap)` leaves a factor that is 1 but for its last bit.
        kept = (factor for factor in factors if not (factor.is_Number and abs(float(factor) - 1) < 1e-12))
        # Variables last: `a * b` may overflow where `sigmoid(a) * a * b` is 0.
        return self._chain("mul", [*first, *map(self.value, sorted(kept, key=lambda factor: factor.is_Symbol))])

    def value(self, expression: Expr) -> int:
        if expression not in self._known:
            self._known[expression] = self._compute(expression)
        return self._known[expression]

    def _compute(self, f: Expr) -> int:
        if f.is_Number:
            return self.emit("const", float(f))
        if f.is_Add:
            return self._chain("add", [self.value(term) for term in f.args])
        if f.is_Mul:
            return self.product(f.args)
        if f.is_Pow and f.exp.is_Integer:
            if f.exp < 0:
                return self.emit("reciprocal", self.value(f.base**-f.exp))
            root = self.value(f.base ** (f.exp // 2))
            return self._chain("mul", [root, root] + [self.value(f.base)] * int(f.exp % 2))
        if f.func is e.ndtr:
            return self.value(_normal_cdf(f.args[0], self._half))
        if ATOMS.get(type(f).__name__) is type(f):
            return self.emit(type(f).__name__, *map(self.value, f.args))
        raise ValueError(f"{f} is neither a known function nor one of the variables {self._variables}")

    def pulled_back(self, f: Expr, at: int, grad: int) -> int | None:
        """What argument `at` of `f` gets of its gradient."""
        if f.func is ATOMS["where"]:  # Selected, not multiplied: a branch that is not taken gets 0 even of a NaN.
            zero = self.value(sympy.S.Zero)
            return (
                self.emit("where", self.value(f.args[0]), *((grad, zero) if at == 1 else (zero, grad))) if at else None
            )
        if f.is_Mul:
            return self.product(f.args[:at] + f.args[at + 1 :], grad)
        if f.is_Pow and f.exp < 0:  # A higher power of the base could leave fp32's range.
            return self.product([f.exp, f, 1 / f.base], grad)
        alone = sympy.Symbol("argument")
        slope = f.func(*f.args[:at], alone, *f.args[at + 1 :]).diff(alone).xreplace({alone: f.args[at]})
        return None if slope == 0 else self.product(sympy.Mul.make_args(slope), grad)

    def program(self, results: Sequence[int]) -> Program:
        return ";".join(" ".join(map(str, step)) for step in (*self._steps, ("return", *results)))


def flatten(expressions: Sequence[Expr], variables: Sequence[Expr], half: bool = False) -> Program:
    """`half` says that the results will be rounded to 16 bits."""
    steps = _Steps(variables, half)
    return steps.program([steps.value(expression) for expression in expressions])


def with_gradients(expression: Expr, variables: Sequence[Expr], half: bool = False) -> Program:
    """Takes the variables and the expression's gradient. Returns the expression and each variable's gradient.

    The chain rule runs from the result back, as in autograd. So `sqrt(relu(a))` has a finite gradient below 0, where
    the product of its slopes is infinity times 0.
    """
    steps = _Steps([*variables, sympy.Symbol("upstream")], half)
    value, grads = steps.value(expression), {expression: len(variables)}
    for f in reversed(dict.fromkeys(sympy.postorder_traversal(expression))):
        for at, argument in enumerate(f.args if f in grads else ()):
            if argument.free_symbols and (grad := steps.pulled_back(f, at, grads[f])) is not None:
                grads[argument] = steps.emit("add", grads[argument], grad) if argument in grads else grad
    return steps.program([value, *(grads[v] if v in grads else steps.value(sympy.S.Zero) for v in variables)])
