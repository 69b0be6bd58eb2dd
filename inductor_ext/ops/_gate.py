"""`inductor_ext::gate` and its backward."""

from typing import Any

import torch
from torch import Tensor

from ..kernels import gate as kernel
from ..kernels.activations import NAMED, formula_of
from ._checks import check_device, check_floating, check_same_dtype, check_shape

# With these, Inductor's passes treat the ops as they treat the pointwise ops that they replace.
_TAGS = (torch.Tag.pointwise, torch.Tag.flexible_layout)


def _check_name(activation: str) -> None:
    if activation not in NAMED:
        raise ValueError(f"gate: activation must be one of {', '.join(NAMED)}, not {activation!r}")


def formula_for(activation: str, negative_slope: float) -> str:
    """In place of a name, a rewrite passes the whole gate as an expression in `a` and `b`, in parentheses."""
    if activation.startswith("("):
        return activation
    _check_name(activation)
    return formula_of(activation, negative_slope)


def _check(a: Tensor, **others: Tensor) -> None:
    check_floating("gate", a=a)
    check_same_dtype("gate", a=a, **others)
    check_device("gate", a=a, **others)
    for name, tensor in others.items():
        check_shape("gate", name, tensor, a.shape)


def _register_lowerings() -> None:
    """Every compiler runs an op on fake tensors first. Doing this on import would load Inductor for everyone."""
    from . import _gate_lowering  # noqa: F401


@torch.library.custom_op("inductor_ext::gate", mutates_args=(), tags=_TAGS)
def _forward(a: Tensor, b: Tensor, activation: str, negative_slope: float) -> Tensor:
    _check(a, b=b)
    return kernel.forward(a, b, formula_for(activation, negative_slope))


@_forward.register_fake
def _(a: Tensor, b: Tensor, activation: str, negative_slope: float) -> Tensor:
    _check(a, b=b)
    _register_lowerings()
    return a.new_empty(a.shape)


@torch.library.custom_op("inductor_ext::gate_backward", mutates_args=(), tags=_TAGS)
def _backward(grad: Tensor, a: Tensor, b: Tensor, activation: str, negative_slope: float) -> tuple[Tensor, Tensor]:
    _check(a, b=b, grad=grad)
    grad_a, grad_b = kernel.backward(grad, a, b, formula_for(activation, negative_slope))
    return grad_a, grad_b


@_backward.register_fake
def _(grad: Tensor, a: Tensor, b: Tensor, activation: str, negative_slope: float) -> tuple[Tensor, Tensor]:
    _register_lowerings()
    return a.new_empty(a.shape), b.new_empty(b.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.options = inputs[2:]


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return *_backward(grad, *ctx.saved_tensors, *ctx.options), None, None


_forward.register_autograd(_differentiate, setup_context=_save)


def gate(a: Tensor, b: Tensor, activation: str = "gelu", *, negative_slope: float = 0.01) -> Tensor:
    """`activation(a) * b`, for tensors of one shape and dtype.

    Args:
        activation: "gelu", "gelu_tanh", "silu", "relu", "squared_relu" or "leaky_relu".
        negative_slope: for "leaky_relu".
    """
    _check_name(activation)
    result: Tensor = torch.ops.inductor_ext.gate.default(a, b, activation, negative_slope)
    return result
