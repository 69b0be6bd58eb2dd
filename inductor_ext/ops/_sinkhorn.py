"""`inductor_ext::sinkhorn` and its backward."""

from typing import Any

import torch
from torch import Tensor

from ..kernels import sinkhorn as kernel
from ._checks import check_device, check_floating, check_shape


def _check(x: Tensor, steps: kernel.Steps) -> None:
    check_floating("sinkhorn", x=x)
    check_device("sinkhorn", x=x)
    if x.ndim < 2:
        raise ValueError(f"sinkhorn: x must have at least two dimensions, not shape {list(x.shape)}")
    if steps.total < 0:
        raise ValueError(f"sinkhorn: half_steps must not be negative, but is {steps.total}")
    if steps.first_dim not in (-1, -2):
        raise ValueError(f"sinkhorn: first_dim must be -1 or -2, not {steps.first_dim}")
    if steps.log and steps.eps != 0:
        raise ValueError("sinkhorn: eps guards a division, and the log domain has none")


def _as_batch(x: Tensor) -> Tensor:
    return x.reshape(-1, *x.shape[-2:])


@torch.library.custom_op("inductor_ext::sinkhorn", mutates_args=())
def _forward(x: Tensor, half_steps: int, first_dim: int, log: bool, eps: float) -> Tensor:
    steps = kernel.Steps(half_steps, first_dim, log, eps)
    _check(x, steps)
    out = x.new_empty(x.shape)
    if x.numel():
        kernel.forward(_as_batch(x), steps, _as_batch(out))
    return out


@_forward.register_fake
def _(x: Tensor, half_steps: int, first_dim: int, log: bool, eps: float) -> Tensor:
    _check(x, kernel.Steps(half_steps, first_dim, log, eps))
    return x.new_empty(x.shape)


@torch.library.custom_op("inductor_ext::sinkhorn_backward", mutates_args=())
def _backward(grad: Tensor, x: Tensor, half_steps: int, first_dim: int, log: bool, eps: float) -> Tensor:
    steps = kernel.Steps(half_steps, first_dim, log, eps)
    _check(x, steps)
    check_shape("sinkhorn", "grad", grad, x.shape)
    out = x.new_empty(x.shape)
    if x.numel():
        kernel.backward(_as_batch(grad), _as_batch(x), steps, _as_batch(out))
    return out


@_backward.register_fake
def _(grad: Tensor, x: Tensor, half_steps: int, first_dim: int, log: bool, eps: float) -> Tensor:
    return x.new_empty(x.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[0])
    ctx.options = inputs[1:]


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return _backward(grad, *ctx.saved_tensors, *ctx.options), None, None, None, None


_forward.register_autograd(_differentiate, setup_context=_save)


def sinkhorn(x: Tensor, half_steps: int, *, first_dim: int = -1, log: bool = False, eps: float = 0.0) -> Tensor:
    """Normalise `x` along its last two axes in turn. The gradient is that of the steps taken.

    Args:
        half_steps: the number of normalisations; an iteration is two.
        first_dim: the axis that the first one sums over, -1 or -2.
        log: each step is `x.log_softmax(dim)`. Otherwise it is `x / (x.sum(dim, keepdim=True) + eps)`.
    """
    result: Tensor = torch.ops.inductor_ext.sinkhorn.default(x, half_steps, first_dim, log, eps)
    return result
