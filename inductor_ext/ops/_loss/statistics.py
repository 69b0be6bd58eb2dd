"""`inductor_ext::linear_statistics` and its backward. `kernels/head.py` says what the arguments mean.

Without an objective, the statistics are differentiable and the backward recomputes the logits. With one, they are
constants. The forward then computes the objective's gradients, and `anchor`, a zero, stands for the objective in the
autograd graph: added to the loss, it passes them on, scaled by the loss's own gradient.
"""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...kernels.launch import devices
from ...kernels.loss import plan as logsumexp
from ...kernels.loss import reference
from ...kernels.loss.spec import STATISTICS, Head, Recipe, decode, early_dtype, new_gradients, new_results
from .._checks import check_device, check_projection, check_shape
from .._copy import opaque_copy
from .._define import define
from .._once import tied

_NAME = "linear_statistics"


def _checked(head: Head) -> Head:
    """With `x` as a matrix, and dense vectors."""
    check_projection(_NAME, *head[:3])
    check_device(_NAME, **head._asdict())
    rows = math.prod(head.x.shape[:-1])
    for name, dtype, leading, trailing in (
        ("scalars", torch.float32, 1, ()),
        ("active", torch.bool, 0, (rows,)),
        ("pick", torch.int64, 0, (rows,)),
        ("class_weight", torch.float32, 0, head.weight.shape[:1]),
        ("terms", torch.float32, 1, (rows,)),
    ):
        if (tensor := getattr(head, name)) is not None:
            if tensor.dtype != dtype:
                raise TypeError(f"{_NAME}: {name} must be {dtype}, not {tensor.dtype}")
            check_shape(_NAME, name, tensor, (*tensor.shape[:leading], *trailing))
    vectors = (None if vector is None else vector.contiguous() for vector in head[2:])
    return Head(head.x.reshape(rows, head.x.shape[-1]), head.weight, *vectors)


def _check_index_on_host(head: Head) -> None:
    """On a GPU the kernel asserts, which needs no host sync."""
    if head.pick is not None and head.pick.is_cpu:
        index, vocabulary = head.pick if head.active is None else head.pick[head.active], len(head.weight)
        if len(outside := index[(index < 0) | (index >= vocabulary)]):
            raise IndexError(f"target {int(outside[0])} is out of bounds for a vocabulary of {vocabulary}")


def _implementation(head: Head) -> Any:
    return logsumexp if devices.runs_triton(head.x.device) and head.x.numel() and head.weight.numel() else reference


def _filled(tensors: Any, x: Tensor) -> Any:
    """An op cannot return None."""
    return tuple(x.new_empty(0) if tensor is None else tensor for tensor in tensors)


def _shaped(grads: Any, x: Tensor) -> Any:
    return _filled([None if grads[0] is None else grads[0].view(x.shape), *grads[1:]], x)


def _run_forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    scalars: Tensor | None,
    active: Tensor | None,
    pick: Tensor | None,
    class_weight: Tensor | None,
    terms: Tensor | None,
    recipe: str,
    workspace: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The four `Results`, the anchor, and the four `Gradients` of the objective. What is not wanted is empty."""
    head = _checked(Head(x, weight, bias, scalars, active, pick, class_weight, terms))
    _check_index_on_host(head)
    results, grads = _implementation(head).forward(head, decode(recipe), workspace)
    anchor = x.new_zeros((), dtype=torch.float32) if decode(recipe).objective else None
    return *_filled([*results, anchor], x), *_shaped(grads, x)  # type: ignore[return-value]


def _fake_forward(*arguments: Any) -> tuple[Tensor, ...]:
    x, head, recipe = arguments[0], _checked(Head(*arguments[:8])), decode(arguments[8])
    anchor = x.new_empty((), dtype=torch.float32) if recipe.objective else None
    grads = new_gradients(head, recipe.needed, early_dtype(x.dtype), early_dtype(x.dtype))
    return *_filled([*new_results(head, recipe), anchor], x), *_shaped(grads, x)


def _run_backward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    scalars: Tensor | None,
    active: Tensor | None,
    pick: Tensor | None,
    class_weight: Tensor | None,
    statistics: Tensor,
    grad: Tensor,
    recipe: str,
    needed: list[bool],
    workspace: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    head = _checked(Head(x, weight, bias, scalars, active, pick, class_weight))
    for table in (statistics, grad):
        check_shape(_NAME, "a table of statistics", table, (len(STATISTICS), len(head.x)))
    known = statistics.contiguous(), grad.contiguous()
    return _shaped(_implementation(head).backward(head, decode(recipe), known, needed, workspace), x)  # type: ignore[no-any-return]


def _fake_backward(*arguments: Any) -> tuple[Tensor, ...]:
    x = arguments[0]
    return tuple(_shaped(new_gradients(_checked(Head(*arguments[:7])), arguments[10], x.dtype, x.dtype), x))


_forward = define(_NAME, _run_forward, _fake_forward)
_backward = define(f"{_NAME}_backward", _run_backward, _fake_backward)


def _is_saved_input(factor: Tensor) -> bool:
    """Whether it is a traced graph's input, whose `grad_fn` leads nowhere, and a product would read it in place."""
    is_input = factor.grad_fn is None or not factor.grad_fn.next_functions
    return is_input and (factor.ndim <= 2 or factor.is_contiguous())


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.recipe, ctx.workspace = inputs[8:]
    ctx.dtypes = [None if tensor is None else tensor.dtype for tensor in inputs[:4]]
    ctx.set_materialize_grads(False)
    recipe = decode(ctx.recipe)
    ctx.mark_non_differentiable(*(t for at, t in enumerate(output) if at != (4 if recipe.objective else 0)))
    ctx.save_for_backward(*(output[4:] if recipe.objective else (*inputs[:7], output[0])))
    # AOTAutograd refuses a second derivative only if the backward reads an input that requires a gradient. Stock's
    # reads each factor for the other's gradient, so a traced backward claims to as well.
    traced = type(output[0]) is not Tensor and all(factor.requires_grad for factor in inputs[:2])
    ctx.claimed = [factor for factor in inputs[:2] if traced and _is_saved_input(factor)]


def _scaled(ctx: Any, upstream: Tensor, needed: list[bool]) -> list[Tensor | None]:
    """The gradients that the forward computed, times the objective's own."""
    anchor, *early = ctx.saved_tensors
    with torch.no_grad():
        scale = functools.reduce(opaque_copy, ctx.claimed, upstream).view(1)
        # With `out`, the product is taken in fp32 and no fp32 tensor is made.
        grads = [
            torch.mul(grad, scale, out=torch.empty_like(grad, dtype=dtype)) if wanted else None
            for grad, wanted, dtype in zip(early, needed, ctx.dtypes, strict=True)
        ]
    return tied(grads, [anchor, upstream]) if torch.is_grad_enabled() else grads


def _differentiate(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
    recipe, needed = decode(ctx.recipe), list(ctx.needs_input_grad[:4])
    grad = upstream[4 if recipe.objective else 0]
    if grad is None:
        return (None,) * 10
    if recipe.objective:
        if any(wanted and not computed for wanted, computed in zip(needed, recipe.needed, strict=True)):
            raise RuntimeError(f"{_NAME}: an input requires a gradient that the recipe does not list")
        grads = _scaled(ctx, grad, needed)
    else:
        x, weight, bias, scalars, active, *rest = ctx.saved_tensors
        moved = (grad[1:] != 0).any(0)  # A row that a mask multiplies by zero costs nothing either.
        arguments = moved if active is None else moved & active, *rest, grad, ctx.recipe, needed, ctx.workspace
        late = zip(_backward(x, weight, bias, scalars, *arguments), needed, ctx.dtypes, strict=True)
        grads = [tensor.to(dtype) if wanted else None for tensor, wanted, dtype in late]
    return *grads, *[None] * 6


_forward.register_autograd(_differentiate, setup_context=_save)


class Outputs(NamedTuple):
    statistics: list[Tensor]  # as in `STATISTICS`
    argmax: Tensor
    column_sums: Tensor
    logits: Tensor
    anchor: Tensor


def linear_statistics(head: Head, recipe: Recipe, workspace: int) -> Outputs:
    """Call the op. This also runs on FX proxies."""
    outputs = torch.ops.inductor_ext.linear_statistics.default(*head, recipe.encode(), workspace)
    table = outputs[0]
    statistics = [table[0].detach(), *[table[at] for at in range(1, len(STATISTICS))]]
    return Outputs(statistics, outputs[1], outputs[2], outputs[3], outputs[4])
