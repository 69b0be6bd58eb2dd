"""`inductor_ext::gate` and its backward."""

from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from ...kernels.formula.activations import NAMED, formula_of
from ...kernels.mlp import gate as kernel
from ...kernels.version import stamped, unstamped
from .._checks import check_device, check_floating, check_numbers, check_same_dtype, check_shape, check_tensors
from .._define import prepare_compiler
from .._once import refuse_forward_mode

# With these, Inductor's passes treat the ops as they treat the pointwise ops that they replace.
_TAGS = (torch.Tag.pointwise, torch.Tag.flexible_layout)


def _check_name(activation: str) -> None:
    if not isinstance(activation, str) or activation not in NAMED:
        raise ValueError(f"gate: activation must be one of {', '.join(NAMED)}, not {activation!r}")


def formula_for(activation: str, negative_slope: float) -> str:
    """In place of a name, a rewrite passes the whole gate as an expression in `a` and `b`, in parentheses."""
    if (activation := unstamped(activation)).startswith("("):
        return activation
    _check_name(activation)
    return formula_of(activation, negative_slope)


def _check(a: Tensor, numbers: Tensor | None, **others: Tensor) -> None:
    check_floating("gate", a=a)
    check_same_dtype("gate", a=a, **others)
    check_device("gate", a=a, numbers=numbers, **others)
    for name, tensor in others.items():
        check_shape("gate", name, tensor, a.shape)
    if numbers is not None:
        check_shape("gate", "numbers", numbers, (numbers.numel(),))


def _stamp_traced_call() -> None:
    """A program may call the operator itself, with a bare name."""
    from ... import _private  # Only a compiler runs this. On import, it would load Dynamo for everyone.

    node, op = _private.node_being_traced(), torch.ops.inductor_ext.gate
    if node is not None and node.target in (op, op.default):
        node.args, node.kwargs = map_aggregate((node.args, node.kwargs), lambda x: stamped(x) if type(x) is str else x)


@torch.library.custom_op("inductor_ext::gate", mutates_args=(), tags=_TAGS)
def _forward(a: Tensor, b: Tensor, activation: str, negative_slope: float, numbers: Tensor | None = None) -> Tensor:
    """`numbers` are a formula's n0, n1, ..., which may change from call to call."""
    refuse_forward_mode(a)
    _check(a, numbers, b=b)
    return kernel.forward(a, b, formula_for(activation, negative_slope), numbers)


@_forward.register_fake
def _(a: Tensor, b: Tensor, activation: str, negative_slope: float, numbers: Tensor | None = None) -> Tensor:
    _check(a, numbers, b=b)
    prepare_compiler()
    _stamp_traced_call()
    return a.new_empty(a.shape)


@torch.library.custom_op("inductor_ext::gate_backward", mutates_args=(), tags=_TAGS)
def _backward(
    grad: Tensor, a: Tensor, b: Tensor, activation: str, negative_slope: float, numbers: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    refuse_forward_mode(grad)
    _check(a, numbers, b=b, grad=grad)
    grad_a, grad_b = kernel.backward(grad, a, b, formula_for(activation, negative_slope), numbers)
    return grad_a, grad_b


@_backward.register_fake
def _(grad: Tensor, a: Tensor, b: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    prepare_compiler()
    return a.new_empty(a.shape), b.new_empty(b.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2], inputs[4])
    ctx.options = inputs[2:4]


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    a, b, numbers = ctx.saved_tensors
    return *_backward(grad, a, b, *ctx.options, numbers), *[None] * (len(ctx.needs_input_grad) - 2)


_forward.register_autograd(_differentiate, setup_context=_save)


def gate(a: Tensor, b: Tensor, activation: str = "gelu", *, negative_slope: float = 0.01) -> Tensor:
    """`activation(a) * b`, for tensors of one shape and dtype.

    Args:
        activation: "gelu", "gelu_tanh", "silu", "relu", "squared_relu" or "leaky_relu".
        negative_slope: for "leaky_relu".
    """
    check_tensors("gate", a=a, b=b)
    check_numbers("gate", negative_slope=negative_slope)
    _check_name(activation)
    result: Tensor = torch.ops.inductor_ext.gate.default(a, b, stamped(activation), negative_slope)
    return result
