"""The weight, for logits whose loss is taken piece by piece. Autograd would sum all their gradients in 16 bits."""

from typing import Any

import torch
from torch import Tensor

from ...kernels.loss.workspace import NARROW_CHUNKS


class _Sum(torch.autograd.Function):
    """An fp32 tensor without memory, whose gradient is the weight's."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor) -> Tensor:
        return weight.new_empty((), dtype=torch.float32).expand(weight.shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


class _Term(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, total: Tensor, values: Tensor) -> Tensor:
        return values.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


class Pieces:
    """The first few go the short way, which needs no fp32 gradient. The others also share one cast."""

    def __init__(self) -> None:
        self._count = 0
        self._shared: tuple[Tensor, Tensor, Tensor] | None = None  # the weight, its sum and its cast

    def cast(self, weight: Tensor, dtype: torch.dtype) -> Tensor:
        trained = torch.is_grad_enabled() and weight.requires_grad
        if torch.compiler.is_dynamo_compiling() or not trained or dtype == torch.float32:
            return weight.to(dtype)
        self._count += 1
        if self._count < (NARROW_CHUNKS if weight.dtype == dtype else 2):
            return weight.to(dtype)
        if self._shared is None or self._shared[0] is not weight:
            self._shared = weight, _Sum.apply(weight), weight.detach().to(dtype)
        return _Term.apply(*self._shared[1:])  # type: ignore[no-any-return]
