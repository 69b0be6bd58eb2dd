"""`inductor_ext::linear_logsumexp`, its backward, and the losses built from its row statistics."""

import math
from typing import Any

import torch
from torch import Tensor

from ..kernels import logsumexp as kernel
from ._checks import check_device, check_floating, check_same_dtype, check_shape

_NAME = "linear_logsumexp"


def _check(head: kernel.Head) -> None:
    x, weight, bias, index, softcap = head
    check_floating(_NAME, x=x)
    check_same_dtype(_NAME, x=x, weight=weight)
    check_device(_NAME, x=x, weight=weight, bias=bias, target=index)
    if x.ndim < 1 or weight.ndim != 2 or x.shape[-1] != weight.shape[1]:
        shapes = f"{list(x.shape)} and {list(weight.shape)}"
        raise ValueError(f"{_NAME}: x must be [..., hidden] and weight [vocabulary, hidden], not {shapes}")
    if bias is not None:
        check_floating(_NAME, bias=bias)
        check_shape(_NAME, "bias", bias, weight.shape[:1])
    if index is not None:
        if index.dtype != torch.int64:
            raise TypeError(f"{_NAME}: the index must be int64, not {index.dtype}")
        check_shape(_NAME, "the flattened target", index, (math.prod(x.shape[:-1]),))
    if softcap is not None and not 0 < softcap < math.inf:
        raise ValueError(f"{_NAME}: softcap must be positive and finite, not {softcap}")


def _flattened(head: kernel.Head) -> kernel.Head:
    _check(head)
    return head._replace(x=head.x.reshape(math.prod(head.x.shape[:-1]), head.x.shape[-1]))


@torch.library.custom_op("inductor_ext::linear_logsumexp", mutates_args=())
def _forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, index: Tensor | None, softcap: float | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The flat vectors of `kernel.Statistics`. `top` counts as a constant, so `log_sum` has logsumexp's gradient."""
    top, log_sum, picked = kernel.forward(_flattened(kernel.Head(x, weight, bias, index, softcap)))
    return top, log_sum, picked


@_forward.register_fake
def _(
    x: Tensor, weight: Tensor, bias: Tensor | None, index: Tensor | None, softcap: float | None
) -> tuple[Tensor, ...]:
    _check(kernel.Head(x, weight, bias, index, softcap))
    return tuple(x.new_empty(math.prod(x.shape[:-1]), dtype=torch.float32) for _ in range(3))


@torch.library.custom_op("inductor_ext::linear_logsumexp_backward", mutates_args=())
def _backward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    index: Tensor | None,
    softcap: float | None,
    per_row: list[Tensor],
    needed: list[bool],
) -> list[Tensor]:
    """Those gradients of (x, weight, bias) that are `needed`. `per_row` is as `kernel.backward` takes it."""
    head = _flattened(kernel.Head(x, weight, bias, index, softcap))
    for vector in per_row:
        check_shape(_NAME, "each of per_row", vector, head.x.shape[:1])
    grad_x, *others = kernel.backward(head, per_row, needed)
    return [grad for grad in (None if grad_x is None else grad_x.view(x.shape), *others) if grad is not None]


@_backward.register_fake
def _(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    index: Tensor | None,
    softcap: float | None,
    per_row: list[Tensor],
    needed: list[bool],
) -> list[Tensor]:
    inputs = zip((x, weight, bias), needed, strict=True)
    return [tensor.new_empty(tensor.shape) for tensor, wanted in inputs if wanted and tensor is not None]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    top, log_sum, _ = output
    ctx.mark_non_differentiable(top)
    ctx.save_for_backward(*inputs[:4], top, log_sum)
    ctx.softcap = inputs[4]


def _differentiate(ctx: Any, _: Tensor, grad_log_sum: Tensor, grad_picked: Tensor) -> tuple[Tensor | None, ...]:
    *head, top, log_sum = ctx.saved_tensors
    needed = list(ctx.needs_input_grad[:3])
    grads = iter(_backward(*head, ctx.softcap, [top, log_sum, grad_log_sum, grad_picked], needed))
    return *(next(grads) if wanted else None for wanted in needed), None, None


_forward.register_autograd(_differentiate, setup_context=_save)


def flat_logsumexp(x: Tensor, weight: Tensor, bias: Tensor | None, softcap: float | None) -> Tensor:
    """One value for each row of `x`, in a vector. This and `flat_cross_entropy` also run on FX proxies."""
    statistics = torch.ops.inductor_ext.linear_logsumexp.default(x, weight, bias, None, softcap)
    result: Tensor = statistics[0] + statistics[1]
    return result


def flat_cross_entropy(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    softcap: float | None,
    target: Tensor,
    class_weight: Tensor | None,
    ignore_index: int,
    reduction: str,
) -> Tensor:
    target = target.reshape(-1).long()
    counted = target != ignore_index
    index = torch.where(counted, target, 0)
    statistics = torch.ops.inductor_ext.linear_logsumexp.default(x, weight, bias, index, softcap)
    losses = statistics[1] + (statistics[0] - statistics[2])
    if class_weight is not None:
        weights = torch.where(counted, class_weight.float().index_select(0, index), 0.0)
        losses = losses * weights
    losses = torch.where(counted, losses, 0.0)
    if reduction == "none":
        return losses
    return losses.sum() if reduction == "sum" else losses.sum() / (counted if class_weight is None else weights).sum()


def _under_autocast(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Cast as autocast does for `F.linear`."""
    if x.device.type in ("cuda", "cpu") and torch.is_autocast_enabled(x.device.type):
        check_floating(_NAME, x=x, weight=weight)
        dtype = torch.get_autocast_dtype(x.device.type)
        return x.to(dtype), weight.to(dtype)
    return x, weight


def linear_logsumexp(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, softcap: float | None = None) -> Tensor:
    """`F.linear(x, weight, bias).logsumexp(-1)` in fp32, without storing the logits.

    Args:
        softcap: replace the logits `z` by `softcap * tanh(z / softcap)`.
    """
    return flat_logsumexp(*_under_autocast(x, weight), bias, softcap).view(x.shape[:-1])


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    softcap: float | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Tensor:
    """The cross-entropy of the logits `F.linear(x, weight, bias)` in fp32, without storing them.

    Args:
        target: class indices, shaped as `x` without its last axis.
        softcap: replace the logits `z` by `softcap * tanh(z / softcap)`.
        ignore_index, reduction: as in `F.cross_entropy`. With "none", the result has the shape of `target`.
    """
    if reduction not in ("none", "mean", "sum"):
        raise ValueError(f"linear_cross_entropy: reduction must be 'none', 'mean' or 'sum', not {reduction!r}")
    if target.is_floating_point() or target.is_complex() or target.dtype == torch.bool:
        raise TypeError(f"linear_cross_entropy: target must hold integer class indices, not {target.dtype}")
    check_shape("linear_cross_entropy", "target", target, x.shape[:-1])
    loss = flat_cross_entropy(*_under_autocast(x, weight), bias, softcap, target, None, ignore_index, reduction)
    return loss.view(target.shape) if reduction == "none" else loss
