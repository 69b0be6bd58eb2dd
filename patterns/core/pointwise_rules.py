"""Pointwise ATen ops as formulas, in PyTorch's order of operations. At a kink, each has PyTorch's derivative."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from ... import _private
from ...kernels.formula import activations
from ...kernels.formula import expr as e
from ...kernels.formula.expr import Expr, Kind, Operand, function, less, less_equal, where
from .graph import aten


@functools.cache
def _slope_at_a_bound(tensor: bool) -> float:
    """A clamp's. PyTorch 2.11 has 1; 2.14 has 0 at a number and 1/2 at a tensor."""
    with _private.really(), torch.inference_mode(False), torch.enable_grad():
        a = torch.zeros((), device="cpu", requires_grad=True)
        clamped = a.clamp_min(a.detach()) if tensor else a.clamp_min(0)
        return float(torch.autograd.grad(clamped, a)[0])


def _bounded(a: Expr, low: Operand | None, high: Operand | None, slope: float) -> Expr:
    """With a slope of 1/2 at the bound, PyTorch differentiates a clamp as it does `maximum` and `minimum`."""
    for bound, clamp, extreme in ((low, "clamp_min", "maximum"), (high, "clamp_max", "minimum")):
        if bound is not None:
            extremum = e.apply(extreme, a, bound)
            a = extremum if slope == 0.5 or extremum.kind != Kind.FLOAT else e.apply(clamp, a, bound, slope)
    return a


def _clamp(a: Expr, low: Expr | None = None, high: Expr | None = None, *, tensor: bool = False) -> Expr:
    return _bounded(a, low, high, _slope_at_a_bound(tensor))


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


COMPARISONS: dict[Any, Callable[..., Expr]] = {
    aten.lt: less,
    aten.le: less_equal,
    aten.gt: lambda a, b: less(b, a),
    aten.ge: lambda a, b: less_equal(b, a),
    aten.eq: e.equal,
    aten.ne: function("ne"),
}
_SAME_NAME = (
    "neg abs pow sqrt exp exp2 expm1 log log2 log1p tanh sigmoid erf erfc atan asinh sin cos silu mish maximum minimum "
    "where logical_and logical_or logical_not log_sigmoid logaddexp xlogy nan_to_num"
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
    aten.isnan: lambda a: e.apply("ne", a, a),
    aten.isinf: lambda a: e.equal(e.absolute(a), math.inf),
    aten.sign: e.sign,
    aten.relu: activations.relu,
    aten.leaky_relu: activations.leaky_relu,
    _private.PRELU: activations.leaky_relu,
    aten.threshold: lambda a, bound, fill: where(less_equal(a, bound), fill, a),
    aten.elu: _elu,
    aten.celu: lambda a, alpha: _elu(a, alpha, 1, 1 / alpha),
    aten.gelu: lambda a, approximate: e.apply("gelu_tanh" if approximate == "tanh" else "gelu", a),
    aten.softplus: _softplus,
    aten.hardsigmoid: lambda a: _bounded(a + 3, 0, 6, slope=0) / 6,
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
    **COMPARISONS,
}
