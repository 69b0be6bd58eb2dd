"""Refuse the derivatives that the ops do not have. PyTorch would take them for zero."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

NO_FORWARD_MODE = "inductor_ext's ops do not support forward-mode AD, as in torch.func.jvp or a dual_level"


def refuse_forward_mode(real: Tensor) -> None:
    """An op cannot see the tangents of outer transforms, so it refuses to run wherever there may be any."""
    if unpack_dual(real).primal is not real:
        raise RuntimeError(NO_FORWARD_MODE)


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
