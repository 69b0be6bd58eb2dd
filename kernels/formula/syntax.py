"""Formulas as text, which is how they travel in an op's arguments. Python's precedence keeps their order."""

import ast
import math

from . import expr as e
from .expr import Expr, Kind

_OPERATORS: dict[str, type[ast.operator]] = {
    "add": ast.Add,
    "sub": ast.Sub,
    "mul": ast.Mult,
    "div": ast.Div,
    "pow": ast.Pow,
}
_NAMES = {operator: name for name, operator in _OPERATORS.items()}


def _literal(value: float, kind: Kind) -> ast.expr:
    """A bare number is a float."""
    if kind != Kind.FLOAT:
        return ast.Constant(value) if kind == Kind.BOOL else ast.Call(ast.Name("int64"), [ast.Constant(value)], [])
    if math.copysign(1, value) < 0:
        return ast.UnaryOp(ast.USub(), _literal(-value, kind))
    if not math.isfinite(value):
        return ast.Name(repr(value))
    return ast.Constant(int(value) if value.is_integer() and value < 1e6 else value)


def _tree(y: Expr) -> ast.expr:
    if not y.args:
        return ast.Name(y.label) if y.value is None else _literal(y.value, y.kind)
    args = list(map(_tree, y.args))
    if y.op in _OPERATORS:
        return ast.BinOp(args[0], _OPERATORS[y.op](), args[1])
    return ast.UnaryOp(ast.USub(), args[0]) if y.op == "neg" else ast.Call(ast.Name(y.op), args, [])


def text(y: Expr) -> str:
    return ast.unparse(_tree(y))


def _formula(node: ast.expr) -> Expr:
    match node:
        case ast.Constant(int() | float() as value):
            return e.constant(value if isinstance(value, bool) else float(value))
        case ast.Call(ast.Name("int64"), [ast.Constant(int() as value)], []):
            return e.constant(int(value))
        case ast.Call(ast.Name("int64"), [ast.UnaryOp(ast.USub(), ast.Constant(int() as value))], []):
            return e.constant(-value)
        case ast.Name(name):
            return e.constant(float(name)) if name in ("inf", "nan") else e.variable(name)
        case ast.UnaryOp(ast.USub(), operand):
            a = _formula(operand)
            return -a if a.value is None else e.constant(-a.value)
        case ast.BinOp(left, op, right) if type(op) in _NAMES:
            return e.apply(_NAMES[type(op)], _formula(left), _formula(right))
        case ast.Call(ast.Name(name), arguments, []) if name in e.SIGNATURES:
            return e.apply(name, *map(_formula, arguments))
    raise ValueError(f"{ast.unparse(node)!r} is not allowed in an expression")


def parse(source: str) -> Expr:
    """The inverse of `text`. The string reaches an op from outside, so it is never evaluated as Python."""
    try:
        return _formula(ast.parse(source.strip(), mode="eval").body)
    except SyntaxError:
        raise ValueError(f"{source!r} is not an expression") from None
