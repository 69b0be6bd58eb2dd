"""Scalar formulas that keep the program's order of operations.

sympy provides the tree, but no node evaluates itself: `(a + c) - c` stays as it is written. Only the rules of `algebra`
change a formula.
"""

import enum
import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import sympy


class Kind(enum.IntEnum):
    """A value's type, in the order of promotion. Floats are computed in fp32, and integers in int64."""

    BOOL = 0
    INTEGER = 1
    FLOAT = 2


class Expr(sympy.Basic):  # type: ignore[misc]
    """A variable, a constant, or one of `SIGNATURES` applied to `args`. Equal formulas are one object."""

    op: str
    kind: Kind
    label: str  # a variable's name, or a constant as text
    args: tuple["Expr", ...]
    value: Any  # a constant's, else None
    variables: frozenset["Expr"]
    size: int  # operations, counting shared ones again
    depth: int

    def _hashable_content(self) -> tuple[Any, ...]:
        return self.op, self.kind, self.label, *self.args

    @property
    def func(self) -> Callable[..., "Expr"]:
        """How sympy rebuilds a node."""
        return functools.partial(apply, self.op)

    def has(self, *variables: "Expr") -> bool:
        return not self.variables.isdisjoint(variables)

    def replaced(self, replacements: dict["Expr", "Expr"]) -> "Expr":
        return self.xreplace(replacements)  # type: ignore[no-any-return]

    def __repr__(self) -> str:
        return self.label or f"{self.op}({', '.join(map(repr, self.args))})"

    __str__ = __repr__

    def __add__(self, other: "Operand") -> "Expr":
        return apply("add", self, other)

    def __radd__(self, other: "Operand") -> "Expr":
        return apply("add", other, self)

    def __sub__(self, other: "Operand") -> "Expr":
        return apply("sub", self, other)

    def __rsub__(self, other: "Operand") -> "Expr":
        return apply("sub", other, self)

    def __mul__(self, other: "Operand") -> "Expr":
        return apply("mul", self, other)

    def __rmul__(self, other: "Operand") -> "Expr":
        return apply("mul", other, self)

    def __truediv__(self, other: "Operand") -> "Expr":
        return apply("div", self, other)

    def __rtruediv__(self, other: "Operand") -> "Expr":
        return apply("div", other, self)

    def __pow__(self, other: "Operand") -> "Expr":
        return apply("pow", self, other)

    def __neg__(self) -> "Expr":
        return apply("neg", self)


Operand = Expr | bool | int | float
Signature = tuple[int, Kind, Kind | None]  # arity, the least kind of the operands, and the result's if it is not theirs

NARROW_INTEGERS = ("uint8", "int8", "int16", "int32")  # Each wraps an integer around to that dtype's range.
_UNARY = "exp exp2 expm1 log log2 log1p sqrt tanh sigmoid erf erfc ndtr atan asinh sin cos silu gelu gelu_tanh mish"
_UNARY += " log_sigmoid"
SIGNATURES: dict[str, Signature] = {
    **dict.fromkeys(_UNARY.split(), (1, Kind.FLOAT, None)),
    **dict.fromkeys(("div", "pow", "softcap", "glu", "xlogy", "logaddexp"), (2, Kind.FLOAT, None)),
    **dict.fromkeys(("clamp_min", "clamp_max"), (3, Kind.FLOAT, None)),  # The third is the slope at the bound: 0 or 1.
    "nan_to_num": (4, Kind.FLOAT, None),  # The others stand for NaN, infinity and minus infinity.
    **dict.fromkeys(("neg", "abs", *NARROW_INTEGERS), (1, Kind.INTEGER, None)),
    **dict.fromkeys(("add", "sub", "mul", "maximum", "minimum"), (2, Kind.INTEGER, None)),
    **dict.fromkeys(("lt", "le", "eq", "ne"), (2, Kind.INTEGER, Kind.BOOL)),
    **dict.fromkeys(("logical_and", "logical_or"), (2, Kind.BOOL, None)),
    "logical_not": (1, Kind.BOOL, None),
    "detach": (1, Kind.BOOL, None),
    "where": (3, Kind.BOOL, None),
    "int64": (1, Kind.BOOL, Kind.INTEGER),
    "float32": (1, Kind.BOOL, Kind.FLOAT),
}
_TYPES: dict[Kind, type] = {Kind.BOOL: bool, Kind.INTEGER: int, Kind.FLOAT: float}
_interned: weakref.WeakValueDictionary[tuple[Any, ...], Expr] = weakref.WeakValueDictionary()


def _node(op: str, kind: Kind, *args: Expr, label: str = "", value: Any = None) -> Expr:
    if (node := _interned.get(key := (op, kind, label, *args))) is None:
        node = Expr(*args)
        node.op, node.kind, node.label, node.value = op, kind, label, value
        node.variables = frozenset([node] if op == "variable" else []).union(*(given.variables for given in args))
        node.size = bool(args) + sum(given.size for given in args)
        node.depth = max((given.depth + 1 for given in args), default=0)
        _interned[key] = node
    return node


def variable(name: str, kind: Kind = Kind.FLOAT) -> Expr:
    return _node("variable", kind, label=name)


def numbered(prefix: str, count: int) -> list[Expr]:
    return [variable(f"{prefix}{at}") for at in range(count)]


def constant(value: bool | int | float) -> Expr:
    """Of the kind that its Python type says."""
    kind = next(kind for kind, python_type in _TYPES.items() if isinstance(value, python_type))
    value = _TYPES[kind](value)
    return _node("constant", kind, label=repr(value), value=value)


ZERO, ONE = constant(0.0), constant(1.0)


def _as_expr(operand: Operand) -> Expr:
    return operand if isinstance(operand, Expr) else constant(operand)


def cast(operand: Operand, kind: Kind) -> Expr:
    a = _as_expr(operand)
    if a.kind == kind:
        return a
    if a.value is not None and kind > a.kind:
        return constant(_TYPES[kind](a.value))
    return apply("ne", a, 0) if kind == Kind.BOOL else apply("int64" if kind == Kind.INTEGER else "float32", a)


def apply(op: str, *operands: Operand) -> Expr:
    """The operands are promoted to one kind, as in PyTorch."""
    arity, least, result = SIGNATURES[op]
    if len(operands) != arity:
        raise ValueError(f"{op} takes {arity} arguments, not {len(operands)}")
    conditions = arity if op.startswith("logical_") else int(op == "where")
    args = [cast(operand, Kind.BOOL) if at < conditions else _as_expr(operand) for at, operand in enumerate(operands)]
    kind = Kind.INTEGER if op in NARROW_INTEGERS else max(least, *(given.kind for given in args))
    args[conditions:] = [cast(given, kind) for given in args[conditions:]]
    return _node(op, kind if result is None else result, *args)


def function(op: str) -> Callable[..., Expr]:
    return functools.partial(apply, op)


exp, exp2, expm1, log, log1p, sqrt = map(function, ("exp", "exp2", "expm1", "log", "log1p", "sqrt"))
tanh, sigmoid, erf, ndtr, sin, cos = map(function, ("tanh", "sigmoid", "erf", "ndtr", "sin", "cos"))  # normal CDF
less, less_equal, equal, where = map(function, ("lt", "le", "eq", "where"))
absolute, detach = map(function, ("abs", "detach"))


def sign(a: Expr) -> Expr:
    return where(less(0, a), cast(1, a.kind), where(less(a, 0), cast(-1, a.kind), 0))


def postorder(roots: Iterable[Expr]) -> list[Expr]:
    """Each node once, after its arguments. sympy's traversals repeat what is shared, which a gradient is full of."""
    order: dict[Expr, None] = {}
    stack = list(roots)[::-1]
    while stack:
        if pending := [given for given in stack[-1].args if given not in order]:
            stack += pending[::-1]
        else:
            order[stack.pop()] = None
    return list(order)


def rewritten(y: Expr, rule: Callable[[Expr], Expr]) -> Expr:
    """Apply `rule` to every node, from the leaves up."""
    new: dict[Expr, Expr] = {}
    for node in postorder([y]):
        args = tuple(new[given] for given in node.args)
        new[node] = rule(node if args == node.args else node.func(*args))
    return new[y]
