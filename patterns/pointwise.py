"""Pointwise ATen ops as scalar expressions. At a kink, each has PyTorch's derivative."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import sympy
import torch

from .. import _private
from ..kernels import activations
from ..kernels import expressions as e
from ..kernels.expressions import Expr, less, less_equal, where
from .nodes import Symbol, aten, is_held, source_of, value


@functools.cache
def _slope_at_a_bound(tensor: bool) -> Expr:
    """A clamp's. PyTorch 2.11 has 1; 2.14 has 0 at a number and 1/2 at a tensor."""
    with _private.really(), torch.inference_mode(False), torch.enable_grad():
        a = torch.zeros((), device="cpu", requires_grad=True)
        clamped = a.clamp_min(a.detach()) if tensor else a.clamp_min(0)
        return e.number(float(torch.autograd.grad(clamped, a)[0]))


def _clamp(a: Expr, low: Expr = None, high: Expr = None, *, tensor: bool = False) -> Expr:
    slope = _slope_at_a_bound(tensor)
    if low is not None:
        a = where(less(a, low), low, where(e.equal(a, low), slope * a + (1 - slope) * low, a))
    if high is not None:
        a = where(less(high, a), high, where(e.equal(a, high), slope * a + (1 - slope) * high, a))
    return a


def _hardtanh(a: Expr, low: Expr, high: Expr) -> Expr:
    return where(less_equal(a, low), low, where(less_equal(high, a), high, a))


def _larger(a: Expr, b: Expr, if_less: Expr, if_more: Expr) -> Expr:
    """A tie shares the gradient, and a NaN spreads."""
    return where(less(a, b), if_less, where(less(b, a), if_more, (a + b) / 2))


def _power(a: Expr, n: Expr) -> Expr | None:
    if a.is_Number:
        return e.exp(n * math.log(a)) if a > 0 else None
    if not n.is_Number:
        return None
    return a**n if n.is_Integer else e.sqrt(a) if n == 0.5 else e.power(a, n)


# A branch that is not taken is given a harmless argument, or its gradient of 0 could be multiplied by infinity.
def _softplus(a: Expr, beta: Expr, threshold: Expr) -> Expr:
    linear = less(threshold, a * beta)
    return where(linear, a, e.log1p(e.exp(where(linear, 0, a * beta))) / beta)


def _mish(a: Expr) -> Expr:
    """`tanh(softplus(a))` needs no logarithm. From 20 on it is 1 in fp32."""
    power = e.exp(where(less(20, a), 20, a))
    return a * power * (power + 2) / (power * (power + 2) + 2)


def _elu(a: Expr, alpha: Expr, scale: Expr, inner: Expr) -> Expr:
    return scale * where(less(0, a), a, alpha * e.expm1(where(less(0, a), 0, a * inner)))


def _asinh(a: Expr) -> Expr:
    def of_positive(b: Expr) -> Expr:
        return e.log1p(b + b**2 / (1 + e.sqrt(1 + b**2)))

    return where(less(a, 0), -of_positive(where(less(a, 0), -a, 0)), of_positive(where(less(a, 0), 0, a)))


def _shrink(a: Expr, bound: Expr, by: Expr) -> Expr:
    return where(less_equal(e.absolute(a), bound), 0, a - by * e.sign(a))


_COMPARISONS: dict[Any, Callable[..., Expr]] = {
    aten.lt: less,
    aten.le: less_equal,
    aten.gt: lambda a, b: less(b, a),
    aten.ge: lambda a, b: less_equal(b, a),
    aten.eq: e.equal,
    aten.ne: lambda a, b: 1 - e.equal(a, b),
}
# By op or overload. A rule gets the op's arguments, and returns None for those that it does not cover.
RULES: dict[Any, Callable[..., Expr | None]] = {
    aten.add: lambda a, b, alpha=1: a + alpha * b,
    aten.sub: lambda a, b, alpha=1: a - alpha * b,
    aten.rsub: lambda a, b, alpha=1: b - alpha * a,
    aten.mul: operator.mul,
    aten.div: lambda a, b, rounding_mode=None: None if rounding_mode or b == 0 else a / b,
    aten.addcmul: lambda a, b, c, value=1: a + value * b * c,
    aten.lerp: lambda a, b, weight: a + weight * (b - a),
    aten.neg: operator.neg,
    aten.reciprocal: lambda a: 1 / a,
    aten.pow: _power,
    aten.sqrt: e.sqrt,
    aten.rsqrt: lambda a: 1 / e.sqrt(a),
    aten.exp: e.exp,
    aten.exp2: lambda a: e.exp(a * math.log(2)),
    aten.expm1: e.expm1,
    aten.log: e.log,
    aten.log2: lambda a: e.log(a) / math.log(2),
    aten.log1p: e.log1p,
    aten.tanh: e.tanh,
    aten.sigmoid: e.sigmoid,
    aten.erf: e.erf,
    aten.erfc: lambda a: 2 * e.ndtr(-math.sqrt(2) * a),
    aten.atan: e.atan,
    aten.asinh: _asinh,
    aten.sin: e.sin,
    aten.cos: e.cos,
    aten.abs: e.absolute,
    aten.sign: e.sign,
    aten.relu: activations.relu,
    aten.leaky_relu: activations.leaky_relu,
    _private.PRELU: activations.leaky_relu,
    aten.threshold: lambda a, bound, fill: where(less_equal(a, bound), fill, a),
    aten.elu: _elu,
    aten.celu: lambda a, alpha: _elu(a, alpha, 1, 1 / alpha),
    aten.silu: activations.silu,
    aten.gelu: activations.gelu,
    aten.softplus: _softplus,
    aten.mish: _mish,
    aten.hardsigmoid: lambda a: _hardtanh(a + 3, 0, 6) / 6,
    aten.hardswish: lambda a: a * _hardtanh(a + 3, 0, 6) / 6,
    aten.hardshrink: lambda a, bound: _shrink(a, bound, 0),
    aten.softshrink: lambda a, bound: _shrink(a, bound, bound),
    aten.clamp: _clamp,
    aten.clamp_min: _clamp,
    aten.clamp_max: lambda a, high: _clamp(a, None, high),
    aten.clamp.Tensor: functools.partial(_clamp, tensor=True),
    aten.clamp_min.Tensor: functools.partial(_clamp, tensor=True),
    aten.clamp_max.Tensor: lambda a, high: _clamp(a, None, high, tensor=True),
    aten.hardtanh: _hardtanh,
    aten.maximum: lambda a, b: _larger(a, b, b, a),
    aten.minimum: lambda a, b: _larger(a, b, a, b),
    aten.where: where,
    aten.masked_fill: lambda a, mask, fill: where(mask, fill, a),
    **_COMPARISONS,
}
_FILLED: dict[Any, Any] = {aten.zeros_like.default: 0, aten.ones_like.default: 1}
LARGEST = 300  # operations in an expression, counting shared ones again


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
    if not isinstance(fill, int | float):
        return None
    # A buffer that a loop fills is a tensor like any other. Where that cannot be told, the legality rules decline.
    is_buffer = is_held(node) and not value(node).is_inference() and _private.was_ever_written(value(node))
    return None if is_buffer else e.number(fill)


def rule_of(node: torch.fx.Node) -> Callable[..., Expr | None] | None:
    op = node.target
    return RULES.get(op) or RULES.get(op.overloadpacket) if isinstance(op, _private.OpOverload) else None


def is_real_arithmetic(node: torch.fx.Node) -> bool:
    """Among booleans, for one, 1 + 1 is 1."""
    return value(node).is_floating_point() or getattr(node.target, "overloadpacket", None) in _COMPARISONS


def is_usable(expression: Expr) -> bool:
    return sympy.count_ops(expression) <= LARGEST and not expression.has(sympy.zoo, sympy.nan, sympy.I)


def formula_of(
    node: torch.fx.Node, tensor: Callable[[torch.fx.Node], Expr], number: Callable[[Any], Expr]
) -> Expr | None:
    """A node with a rule, given what stands for its tensors and its numbers. None for a form that is not covered."""

    def convert(argument: Any) -> Any:
        if isinstance(argument, torch.fx.Node):
            fill = constant(argument)
            return tensor(argument) if fill is None else fill
        return number(argument) if isinstance(argument, int | float | Symbol) else argument

    rule = rule_of(node)
    assert rule is not None
    formula = rule(*map(convert, node.args), **{name: convert(given) for name, given in node.kwargs.items()})
    return formula if formula is not None and is_usable(formula) and is_real_arithmetic(node) else None
