"""Refuse a second derivative of gradients that the forward computed. PyTorch would take it for zero."""

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


class _Tie(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, grad: Tensor, *inputs: Tensor) -> Tensor:
        return grad.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> None:
        raise RuntimeError("inductor_ext's fused loss does not support a second derivative")


def tied(grads: Sequence[Tensor | None], inputs: Sequence[Tensor]) -> list[Tensor | None]:
    """Gradients that raise if they are differentiated by `inputs`, or by anything before those."""
    return [None if grad is None else _Tie.apply(grad, *inputs) for grad in grads]


@torch.compiler.disable  # The backward may be called from a compiled function.
def _tied(inputs: Sequence[weakref.ref[Tensor]], grads: Sequence[Tensor | None]) -> tuple[Any, ...]:
    return tuple(tied(grads, [tensor for reference in inputs if (tensor := reference()) is not None]))


def _tie(inputs: Sequence[weakref.ref[Tensor]], grads: Sequence[Tensor | None]) -> tuple[Any, ...] | None:
    """AOTAutograd refuses a second derivative if its backward reads what requires a gradient. Else it gives zero."""
    return _tied(inputs, grads) if torch.is_grad_enabled() else None


def _differentiable(values: Sequence[Any]) -> list[Tensor]:
    return [value for value in values if isinstance(value, Tensor) and value.requires_grad]


def refuse_second_derivative(arguments: Sequence[Any], results: Sequence[Any]) -> None:
    """After each call of a compiled graph that saves such gradients, in the place of the inputs that stock saves."""
    hook = functools.partial(_tie, list(map(weakref.ref, _differentiable(arguments))))
    for node in filter(None, {result.grad_fn for result in _differentiable(results)}):
        node.register_prehook(hook)
