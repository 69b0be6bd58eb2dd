"""Pointwise ATen ops as formulas, in PyTorch's order of operations. At a kink, each has PyTorch's derivative."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch

from .. import _private
from ..kernels.formula import activations
from ..kernels.formula import expr as e
from ..kernels.formula.algebra import folded
from ..kernels.formula.expr import Expr, Kind, Operand, function, less, less_equal, where
from .nodes import Symbol, aten, is_held, source_of, value


@functools.cache
def _slope_at_a_bound(tensor: bool) -> float:
    """A clamp's. PyTorch 2.11 has 1; 2.14 has 0 at a number and 1/2 at a tensor."""
    with _private.really(), torch.inference_mode(False), torch.enable_grad():
        a = torch.zeros((), device="cpu", requires_grad=True)
        clamped = a.clamp_min(a.detach()) if tensor else a.clamp_min(0)
        return float(torch.autograd.grad(clamped, a)[0])


def _bounded(a: Expr, bound: Expr, extreme: str, slope: float) -> Expr:
    """`extreme` is "maximum" or "minimum", whose slope at a tie is 1/2."""
    low, high = (a, bound) if extreme == "maximum" else (bound, a)
    if slope == 0.5:
        return e.apply(extreme, a, bound)
    if slope and bound.value is None:  # A bound that is NaN spreads.
        return where(less_equal(high, low), a, e.apply(extreme, a, bound))
    return where((less if slope else less_equal)(low, high), bound, a)


def _clamp(a: Expr, low: Expr | None = None, high: Expr | None = None, *, tensor: bool = False) -> Expr:
    for bound, extreme in ((low, "maximum"), (high, "minimum")):
        a = a if bound is None else _bounded(a, bound, extreme, _slope_at_a_bound(tensor))
    return a


def _hardtanh(a: Expr, low: Operand, high: Operand) -> Expr:
    return where(less_equal(a, low), low, where(less_equal(high, a), high, a))


def _times(a: Expr, alpha: Operand) -> Expr:
    return a if getattr(alpha, "value", alpha) == 1 else a * alpha


def _lerp(a: Expr, b: Expr, weight: Expr) -> Expr:
    """From the nearer end, so that a weight of 1 gives `b`."""
    from_a, from_b = a + weight * (b - a), b - (b - a) * (1 - weight)
    if weight.value is None:
        return where(less(e.absolute(weight), 0.5), from_a, from_b)
    return from_a if abs(weight.value) < 0.5 else from_b


# A branch that is not taken is given a harmless argument, or its gradient of 0 could be multiplied by infinity.
def _softplus(a: Expr, beta: Expr, threshold: Expr) -> Expr:
    linear = less(threshold, a * beta)
    return where(linear, a, e.log1p(e.exp(where(linear, 0, a * beta))) / beta)


def _elu(a: Expr, alpha: Expr, scale: Operand, inner: Expr) -> Expr:
    return where(less(0, a), a * scale, e.expm1(where(less(0, a), 0, a * inner)) * (alpha * scale))


_COMPARISONS: dict[Any, Callable[..., Expr]] = {
    aten.lt: less,
    aten.le: less_equal,
    aten.gt: lambda a, b: less(b, a),
    aten.ge: lambda a, b: less_equal(b, a),
    aten.eq: e.equal,
    aten.ne: function("ne"),
}
_SAME_NAME = (
    "neg abs pow sqrt exp exp2 expm1 log log2 log1p tanh sigmoid erf erfc atan asinh sin cos silu mish maximum minimum "
    "where logical_and logical_or logical_not"
)


def _of_booleans(op: str) -> Callable[..., Expr | None]:
    return lambda *operands: e.apply(op, *operands) if all(given.kind == Kind.BOOL for given in operands) else None


# By op or overload. A rule gets the op's arguments, and returns None for those that it does not cover.
RULES: dict[Any, Callable[..., Expr | None]] = {
    **{getattr(aten, name): function(name) for name in _SAME_NAME.split()},
    **{getattr(aten, f"bitwise_{name}"): _of_booleans(f"logical_{name}") for name in ("and", "or", "not")},
    aten.add: lambda a, b, alpha=1: a + _times(b, alpha),
    aten.sub: lambda a, b, alpha=1: a - _times(b, alpha),
    aten.rsub: lambda a, b, alpha=1: b - _times(a, alpha),
    aten.mul: operator.mul,
    aten.div: lambda a, b, rounding_mode=None: None if rounding_mode else a / b,
    aten.addcmul: lambda a, b, c, value=1: a + _times(b, value) * c,
    aten.lerp: _lerp,
    aten.reciprocal: lambda a: 1 / a,
    aten.rsqrt: lambda a: a**-0.5,
    aten.sign: e.sign,
    aten.relu: activations.relu,
    aten.leaky_relu: activations.leaky_relu,
    _private.PRELU: activations.leaky_relu,
    aten.threshold: lambda a, bound, fill: where(less_equal(a, bound), fill, a),
    aten.elu: _elu,
    aten.celu: lambda a, alpha: _elu(a, alpha, 1, 1 / alpha),
    aten.gelu: lambda a, approximate: e.apply("gelu_tanh" if approximate == "tanh" else "gelu", a),
    aten.softplus: _softplus,
    aten.hardsigmoid: lambda a: _hardtanh(a + 3, 0, 6) / 6,
    aten.hardswish: lambda a: a * _hardtanh(a + 3, 0, 6) / 6,
    aten.hardshrink: lambda a, bound: where(less_equal(e.absolute(a), bound), 0, a),
    aten.softshrink: lambda a, bound: where(less_equal(e.absolute(a), bound), 0, a - bound * e.sign(a)),
    aten.clamp: _clamp,
    aten.clamp_min: _clamp,
    aten.clamp_max: lambda a, high: _clamp(a, None, high),
    aten.clamp.Tensor: functools.partial(_clamp, tensor=True),
    aten.clamp_min.Tensor: functools.partial(_clamp, tensor=True),
    aten.clamp_max.Tensor: lambda a, high: _clamp(a, None, high, tensor=True),
    aten.hardtanh: _hardtanh,
    aten.masked_fill: lambda a, mask, fill: where(mask, fill, a),
    **_COMPARISONS,
}
_FILLED: dict[Any, Any] = {aten.zeros_like.default: 0, aten.ones_like.default: 1}
LARGEST, DEEPEST = 300, 100  # operations in a formula, counting shared ones again; and within one another


def kind_of(dtype: torch.dtype) -> Kind:
    return Kind.BOOL if dtype == torch.bool else Kind.FLOAT if dtype.is_floating_point else Kind.INTEGER


@functools.lru_cache(1024, typed=True)
def _stored(number: float, dtype: torch.dtype) -> Any:
    """What a tensor of `dtype` holds of a number."""
    with _private.really():
        wide = torch.float64 if isinstance(number, float) else torch.int64
        return torch.tensor(number, dtype=wide, device="cpu").to(dtype).item()


def reads_only_the_shape(node: torch.fx.Node) -> bool:
    return node.target in (*_FILLED, aten.full_like.default)


def constant(node: torch.fx.Node) -> Expr | None:
    """The value that fills a tensor, if the graph says so."""
    maker = node
    while maker.target is aten.detach.default:  # A trace has one after each factory.
        maker = source_of(maker)
    fill = _FILLED.get(maker.target)
    if maker.target in (aten.full_like.default, aten.scalar_tensor.default):
        fill = maker.args[-1]
    if not isinstance(fill, int | float) or value(node).is_complex():
        return None
    # A buffer that a loop fills is a tensor like any other. Where that cannot be told, the legality rules decline.
    is_buffer = is_held(node) and not value(node).is_inference() and _private.was_ever_written(value(node))
    return None if is_buffer else e.constant(_stored(fill, value(node).dtype))


def _is_conversion(node: torch.fx.Node) -> bool:
    if node.target is not _private.TO_COPY:
        return False
    before, after = value(source_of(node)), value(node)
    return (before.device, before.layout) == (after.device, after.layout)


def rule_of(node: torch.fx.Node) -> Callable[..., Expr | None] | None:
    op = node.target
    if not isinstance(op, _private.OpOverload) or "out" in node.kwargs:
        return None
    if value(node) is None or value(node).is_complex():
        return None
    if _is_conversion(node):
        return lambda a, **options: a
    return RULES.get(op) or RULES.get(op.overloadpacket)


def is_usable(formula: Expr) -> bool:
    return formula.size <= LARGEST and formula.depth <= DEEPEST


def _compared(node: torch.fx.Node, a: Expr, b: Expr) -> Expr | None:
    """Eager rounds a number to the tensor's dtype first. Here a value may be the number as written, or as rounded.

    `a.clamp(max=0.1) == 0.1` has the first and a loaded 0.1 the second, so both count as equal, and what lies between.
    """
    op, dtype = node.target.overloadpacket, value(source_of(node)).dtype  # type: ignore[union-attr]
    if b.value is None or isinstance(node.args[1], torch.fx.Node) or b.kind > kind_of(dtype):
        return _COMPARISONS[op](a, b)
    low, high = sorted([b.value, _stored(b.value, dtype)])
    if dtype == torch.float32 or not low < high:
        return _COMPARISONS[op](a, b)
    if not dtype.is_floating_point:  # The number is outside the dtype's range.
        return None
    if op not in (aten.eq, aten.ne):
        return _COMPARISONS[op](a, low if op in (aten.lt, aten.ge) else high)
    within = e.apply("logical_and", less_equal(low, a), less_equal(a, high))
    return within if op is aten.eq else e.apply("logical_not", within)


def _holds_floats(argument: Any) -> bool:
    if isinstance(argument, torch.fx.Node):
        return value(argument).is_floating_point()
    return isinstance(argument.number if isinstance(argument, Symbol) else argument, float | torch.SymFloat)


def _with_dtype(formula: Expr, dtype: torch.dtype) -> Expr:
    formula, name = e.cast(formula, kind_of(dtype)), str(dtype).removeprefix("torch.")
    return e.apply(name, formula) if name in e.NARROW_INTEGERS else formula


def formula_of(
    node: torch.fx.Node, tensor: Callable[[torch.fx.Node], Expr], number: Callable[[Any], Expr]
) -> Expr | None:
    """A node with a rule, given what stands for its tensors and its symbolic numbers. None if it is not covered.

    A float may stand for an integer, but then cannot enter integer arithmetic, as it lacks digits.
    """

    def convert(argument: Any) -> Any:
        if isinstance(argument, torch.fx.Node):
            formula = constant(argument) or tensor(argument)
            return e.cast(formula, Kind.BOOL) if value(argument).dtype == torch.bool else formula
        if isinstance(argument, Symbol):
            return number(argument.number)
        return e.constant(argument) if isinstance(argument, int | float) else argument

    rule, dtype = rule_of(node), value(node).dtype
    assert rule is not None
    if any(isinstance(given, complex) for given in node.args) or dtype in (torch.uint16, torch.uint32, torch.uint64):
        return None
    args = list(map(convert, node.args))
    if node.target.overloadpacket in _COMPARISONS:  # type: ignore[union-attr]
        formula = _compared(node, *args)
    else:
        formula = rule(*args, **{name: convert(given) for name, given in node.kwargs.items()})
    if formula is None:
        return None
    if not dtype.is_floating_point:
        in_floats = any(isinstance(part, Expr) and part.kind == Kind.FLOAT for part in (formula, *args))
        if in_floats and not any(map(_holds_floats, node.args)):
            return None
    formula = folded(_with_dtype(formula, dtype))
    return formula if is_usable(formula) else None
