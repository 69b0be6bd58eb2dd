"""Lower the gate ops to Inductor's pointwise IR. An opaque kernel could not fuse with its neighbours."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from .._private import Pointwise, inductor_ops, register_lowering
from ..kernels.activations import ACTIVATIONS


def _emit(name: str, *operands: "_Value | float") -> "_Value":
    values = (v.ir if isinstance(v, _Value) else inductor_ops.constant(float(v), torch.float32) for v in operands)
    return _Value(getattr(inductor_ops, name)(*values))


class _Value:
    """An fp32 value in Inductor's IR that mixes with Python floats. The class is also the formulas' namespace."""

    def __init__(self, ir: Any) -> None:
        self.ir = ir

    def _operator(self, name: str, other: "_Value | float") -> "_Value":
        return _emit(name, self, other)

    def __rsub__(self, other: float) -> "_Value":
        return _emit("sub", other, self)

    __add__ = __radd__ = functools.partialmethod(_operator, "add")
    __mul__ = __rmul__ = functools.partialmethod(_operator, "mul")
    __le__ = functools.partialmethod(_operator, "le")
    __gt__ = functools.partialmethod(_operator, "gt")
    erf, exp, sigmoid, where = (staticmethod(functools.partial(_emit, f)) for f in ("erf", "exp", "sigmoid", "where"))


def _pointwise(formula: Callable[..., _Value], *inputs: Any) -> Any:
    loaders, dtype = [tensor.make_loader() for tensor in inputs], inputs[0].get_dtype()

    def compute(index: Any) -> Any:
        values = (_Value(inductor_ops.to_dtype(load(index), torch.float32)) for load in loaders)
        return inductor_ops.to_dtype(formula(*values).ir, dtype)

    return Pointwise.create(device=inputs[0].get_device(), dtype=dtype, inner_fn=compute, ranges=inputs[0].get_size())


@register_lowering(torch.ops.inductor_ext.gate.default, type_promotion_kind=None)
def _forward(a: Any, b: Any, activation: str, slope: float) -> Any:
    value = ACTIVATIONS[activation].value
    return _pointwise(lambda a, b: value(_Value, a, slope) * b, a, b)


@register_lowering(torch.ops.inductor_ext.gate_backward.default, type_promotion_kind=None)
def _backward(grad: Any, a: Any, b: Any, activation: str, slope: float) -> Any:
    value, pull_back = ACTIVATIONS[activation]
    return (
        _pointwise(lambda grad, a, b: pull_back(_Value, a, slope, grad * b), grad, a, b),
        _pointwise(lambda grad, a: grad * value(_Value, a, slope), grad, a),
    )
