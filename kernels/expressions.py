"""Scalar expressions: sympy in the compiler, and text in an op's arguments.

sympy sees sums, products and integer powers. Every other function is an opaque atom with PyTorch's derivative, so that
no identity that fails in floating point, such as `exp(log(a)) = a`, is ever applied.
"""

import ast
import math
import operator
from collections.abc import Callable
from typing import Any

import sympy
from sympy.printing.str import StrPrinter

Expr = Any  # sympy has no annotations
ATOMS: dict[str, Any] = {}


def _atom(name: str, arity: int, derivative: Callable[..., Expr]) -> Any:
    """`derivative` takes the atom, a function that differentiates, and the atom's arguments."""

    def differentiate(self: Expr, by: Expr) -> Expr:
        return derivative(self, lambda argument: argument.diff(by), *self.args)

    # Without `_eval_evalf`, sympy would evaluate an atom with mpmath's function of the same name.
    members = {"nargs": arity, "_eval_derivative": differentiate, "_eval_evalf": lambda self, precision: None}
    ATOMS[name] = type(name, (sympy.Function,), members)
    return ATOMS[name]


def _smooth(name: str, slope: Callable[[Expr, Expr], Expr]) -> Any:
    return _atom(name, 1, lambda f, d, a: slope(f, a) * d(a))


def _flat(name: str, arity: int) -> Any:
    return _atom(name, arity, lambda *_: sympy.S.Zero)


exp = _smooth("exp", lambda f, a: f)
exp2 = _smooth("exp2", lambda f, a: math.log(2) * f)
expm1 = _smooth("expm1", lambda f, a: f + 1)
log = _smooth("log", lambda f, a: 1 / a)
log1p = _smooth("log1p", lambda f, a: 1 / (1 + a))
sqrt = _smooth("sqrt", lambda f, a: 0.5 / f)
tanh = _smooth("tanh", lambda f, a: 1 - f**2)
sigmoid = _smooth("sigmoid", lambda f, a: f * (1 - f))
erf = _smooth("erf", lambda f, a: 2 / math.sqrt(math.pi) * exp(-(a**2)))
ndtr = _smooth("ndtr", lambda f, a: exp2(-0.5 / math.log(2) * a**2) / math.sqrt(2 * math.pi))  # the normal CDF
atan = _smooth("atan", lambda f, a: 1 / (1 + a**2))
sin = _smooth("sin", lambda f, a: cos(a))
cos: Any = _smooth("cos", lambda f, a: -sin(a))
absolute = _smooth("abs", lambda f, a: sign(a))
power: Any = _atom("pow", 2, lambda f, d, a, n: n * power(a, n - 1) * d(a))  # `n` is constant, and not an integer
less, less_equal, equal = (_flat(name, 2) for name in ("lt", "le", "eq"))  # 1 where true, else 0
detach = _flat("detach", 1)
_where = _atom("where", 3, lambda f, d, condition, a, b: where(condition, d(a), d(b)))


def where(condition: Expr, a: Expr, b: Expr) -> Expr:
    return sympy.sympify(a, strict=True) if a == b else _where(condition, a, b)


def sign(a: Expr) -> Expr:
    return less(0, a) - less(a, 0)


def number(value: float) -> Expr:
    return sympy.Integer(int(value)) if float(value).is_integer() and abs(value) < 2**24 else sympy.Float(value)


def numbered(prefix: str, count: int) -> list[Expr]:
    return [sympy.Symbol(f"{prefix}{at}") for at in range(count)]


def without_cancellation(expression: Expr) -> Expr:
    """`1 + erf` and `1 + tanh` lose their digits in the left tail. These equal forms do not, and cost less."""

    def whole(total: Expr) -> Expr:
        constant, rest = total.as_coeff_Add()
        factor, f = rest.as_coeff_Mul()
        if abs(factor) != abs(constant) or f.func not in (erf, tanh):
            return total
        a = f.args[0] if factor == constant else -f.args[0]
        return 2 * constant * (ndtr(math.sqrt(2) * a) if f.func is erf else sigmoid(2 * a))

    return expression.replace(lambda part: part.is_Add, whole)


class _Printer(StrPrinter):  # type: ignore[misc]
    def _print_Float(self, value: Expr) -> str:
        return repr(float(value))


def text(expression: Expr) -> str:
    return str(_Printer().doprint(expression))


_OPERATORS: dict[type, Callable[..., Expr]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
}
_CONSTANTS = {"oo": sympy.oo, "inf": sympy.oo, "nan": sympy.nan}


def parse(source: str) -> Expr:
    """The inverse of `text`. The string reaches an op from outside, so it is never evaluated as Python."""

    def build(node: ast.expr) -> Expr:
        match node:
            case ast.Constant(int() | float() as value):
                return number(value)
            case ast.Name(name):
                return _CONSTANTS.get(name, sympy.Symbol(name))
            case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](build(operand))
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](build(left), build(right))
            case ast.Call(ast.Name(name), arguments, []) if name in ATOMS:
                return ATOMS[name](*map(build, arguments))
        raise ValueError(f"{ast.unparse(node)!r} is not allowed in an expression")

    try:
        return build(ast.parse(source.strip(), mode="eval").body)
    except SyntaxError:
        raise ValueError(f"{source!r} is not an expression") from None
