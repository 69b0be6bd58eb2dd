"""`inductor_ext::gate` and its backward."""

from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from ...kernels.mlp.gate import Operands, check_name, evaluate, formula_for, result_buffers
from ...kernels.specs import stamped
from .._checks import check_floating, check_numbers, check_same_dtype, check_shape, check_tensors
from .._kernel import Kernel

# With these, Inductor's passes treat the ops as they treat the pointwise ops that they replace.
_TAGS = (torch.Tag.pointwise, torch.Tag.flexible_layout)


def _check(operands: Operands, formula: str) -> None:
    a, b, numbers, grad = operands
    others = {"b": b} if grad is None else {"b": b, "grad": grad}
    check_floating("gate", a=a)
    check_same_dtype("gate", a=a, **others)
    for name, tensor in others.items():
        check_shape("gate", name, tensor, a.shape)
    if numbers is not None:
        check_shape("gate", "numbers", numbers, (numbers.numel(),))


GATE = Kernel("gate", [Operands], _check, result_buffers, evaluate)


def _fake(operands: Operands) -> tuple[Tensor, ...]:
    """Only a compiler runs this. On import, the lowering would load Inductor for everyone."""
    from . import gate_lowering  # noqa: F401

    return GATE.fake(operands, "", launched=False)


def _stamp_traced_call() -> None:
    """A program may call the operator itself, with a bare name."""
    from ... import _private

    node, op = _private.node_being_traced(), torch.ops.inductor_ext.gate
    if node is not None and node.target in (op, op.default):
        node.args, node.kwargs = map_aggregate((node.args, node.kwargs), lambda x: stamped(x) if type(x) is str else x)


@torch.library.custom_op("inductor_ext::gate", mutates_args=(), tags=_TAGS)
def _forward(a: Tensor, b: Tensor, activation: str, negative_slope: float, numbers: Tensor | None = None) -> Tensor:
    return GATE.run(Operands(a, b, numbers), formula_for(activation, negative_slope))[0]  # type: ignore[no-any-return]


@_forward.register_fake
def _(a: Tensor, b: Tensor, activation: str, negative_slope: float, numbers: Tensor | None = None) -> Tensor:
    _stamp_traced_call()
    return _fake(Operands(a, b, numbers))[0]


@torch.library.custom_op("inductor_ext::gate_backward", mutates_args=(), tags=_TAGS)
def _backward(
    grad: Tensor, a: Tensor, b: Tensor, activation: str, negative_slope: float, numbers: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    return GATE.run(Operands(a, b, numbers, grad), formula_for(activation, negative_slope))  # type: ignore[no-any-return]


@_backward.register_fake
def _(grad: Tensor, a: Tensor, b: Tensor, *options: Any) -> tuple[Tensor, ...]:
    return _fake(Operands(a, b, grad=grad))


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
    check_name(activation)
    result: Tensor = torch.ops.inductor_ext.gate.default(a, b, stamped(activation), negative_slope)
    return result
