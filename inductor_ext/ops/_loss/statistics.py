"""`inductor_ext::linear_statistics` and its backward. `kernels/loss/spec.py` says what the arguments mean.

Without an objective, the statistics are differentiable and the backward recomputes the logits. With one, they are
constants. The forward then computes the objective's gradients, and `gradient_carrier`, a zero, stands for the objective
in the autograd graph: added to the loss, it passes them on, scaled by the loss's own gradient.
"""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from ...kernels.loss import plan
from ...kernels.loss.spec import (
    STATISTICS,
    Gradients,
    Head,
    Known,
    Results,
    Spec,
    Trained,
    gradient_buffers,
    result_buffers,
)
from ...kernels.specs import decode, encode
from .._checks import check_projection, check_shape
from .._copy import opaque_copy
from .._kernel import Kernel

_NAME = "linear_statistics"
_RESULTS = len(Results._fields)


def _check(head: Head, *constants: Any) -> None:
    check_projection(_NAME, head.x, head.weight, head.bias)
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


def _check_backward(head: Head, known: Known, *constants: Any) -> None:
    _check(head)
    for table in known:
        check_shape(_NAME, "a table of statistics", table, (len(STATISTICS), math.prod(head.x.shape[:-1])))


def _check_index_on_host(head: Head) -> None:
    """On a GPU the kernel asserts, which needs no host sync."""
    if head.pick is not None and head.pick.is_cpu:
        _check(head)
        index, vocabulary = head.pick if head.active is None else head.pick[head.active], len(head.weight)
        if len(outside := index[(index < 0) | (index >= vocabulary)]):
            raise IndexError(f"target {int(outside[0])} is out of bounds for a vocabulary of {vocabulary}")


FORWARD = Kernel(
    _NAME,
    [Head],
    _check,
    lambda head, spec, _: (*result_buffers(head, spec), *gradient_buffers(head, spec)),
    plan.forward,
)
BACKWARD = Kernel(
    _NAME, [Head, Known], _check_backward, lambda head, known, spec, _: gradient_buffers(head, spec), plan.backward
)


def _narrowed(grads: Gradients, head: Head, spec: Spec) -> Gradients:
    """By now the workspace is free, so an fp32 sum and its rounded copy do not add to the peak."""
    if not spec.trained.weight or grads.weight.dtype == head.x.dtype:
        return grads
    return grads._replace(weight=grads.weight.to(gradient_buffers(head, spec).weight.dtype))


@torch.library.custom_op(f"inductor_ext::{_NAME}", mutates_args=())
def _forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    scalars: Tensor | None,
    active: Tensor | None,
    pick: Tensor | None,
    class_weight: Tensor | None,
    terms: Tensor | None,
    spec: str,
    workspace: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The `Results`, and the `Gradients` of the objective."""
    head, decoded = Head(x, weight, bias, scalars, active, pick, class_weight, terms), decode(Spec, spec)
    _check_index_on_host(head)
    results = FORWARD.run(head, decoded, workspace)
    return *results[:_RESULTS], *_narrowed(Gradients(*results[_RESULTS:]), head, decoded)


@_forward.register_fake
def _(*arguments: Any) -> tuple[Tensor, ...]:
    *head, spec, workspace = arguments
    return FORWARD.fake(head, decode(Spec, spec), workspace)


@torch.library.custom_op(f"inductor_ext::{_NAME}_backward", mutates_args=())
def _backward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    scalars: Tensor | None,
    active: Tensor | None,
    pick: Tensor | None,
    class_weight: Tensor | None,
    statistics: Tensor,
    grad: Tensor,
    spec: str,
    workspace: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    head, decoded = Head(x, weight, bias, scalars, active, pick, class_weight), decode(Spec, spec)
    return tuple(_narrowed(Gradients(*BACKWARD.run((*head, statistics, grad), decoded, workspace)), head, decoded))


@_backward.register_fake
def _(*arguments: Any) -> tuple[Tensor, ...]:
    *head, statistics, grad, spec, workspace = arguments
    return BACKWARD.fake((*Head(*head), statistics, grad), decode(Spec, spec), workspace)


def _is_saved_input(factor: Tensor) -> bool:
    """Whether it is a traced graph's input, whose `grad_fn` leads nowhere, and a product would read it in place."""
    is_input = factor.grad_fn is None or not factor.grad_fn.next_functions
    return is_input and (factor.ndim <= 2 or factor.is_contiguous())


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    *tensors, spec, ctx.workspace = inputs
    head, results, ctx.spec = Head(*tensors), Results(*output[:_RESULTS]), decode(Spec, spec)
    ctx.dtypes = [None if tensor is None else tensor.dtype for tensor in head[: len(Trained._fields)]]
    ctx.set_materialize_grads(False)
    differentiable = results.gradient_carrier if ctx.spec.objective else results.statistics
    ctx.mark_non_differentiable(*(tensor for tensor in output if tensor is not differentiable))
    ctx.save_for_backward(differentiable, *(output[_RESULTS:] if ctx.spec.objective else head._replace(terms=None)))
    # AOTAutograd refuses a second derivative only if the backward reads an input that requires a gradient. Stock's
    # reads each factor for the other's gradient, so a traced backward claims to as well.
    traced = type(differentiable) is not Tensor and all(factor.requires_grad for factor in (head.x, head.weight))
    ctx.claimed = [factor for factor in (head.x, head.weight) if traced and _is_saved_input(factor)]


def _scaled(ctx: Any, upstream: Tensor, needed: Trained) -> list[Tensor | None]:
    """The gradients that the forward computed, times the objective's own."""
    carrier, *early = ctx.saved_tensors
    with torch.no_grad():
        scale = functools.reduce(opaque_copy, ctx.claimed, upstream).view(1)
        # With `out`, the product is taken in fp32 and no fp32 tensor is made.
        grads = [
            torch.mul(grad, scale, out=torch.empty_like(grad, dtype=dtype)) if wanted else None
            for grad, wanted, dtype in zip(early, needed, ctx.dtypes, strict=True)
        ]
    if not torch.is_grad_enabled():
        return grads
    from .second_derivative import tied  # It imports Dynamo, which importing the package must not.

    return tied(grads, [carrier, upstream])


def _recomputed(ctx: Any, grad: Tensor, needed: Trained) -> list[Tensor | None]:
    statistics, *tensors = ctx.saved_tensors
    head, moved = Head(*tensors), (grad[1:] != 0).any(0)  # A row that a mask multiplies by zero costs nothing either.
    *given, _ = head._replace(active=moved if head.active is None else moved & head.active)
    grads = _backward(*given, statistics, grad, encode(ctx.spec._replace(trained=needed)), ctx.workspace)
    return [
        tensor.to(dtype) if wanted else None for tensor, wanted, dtype in zip(grads, needed, ctx.dtypes, strict=True)
    ]


def _differentiate(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
    given, needed = Results(*upstream[:_RESULTS]), Trained(*ctx.needs_input_grad[: len(Trained._fields)])
    grad = given.gradient_carrier if ctx.spec.objective else given.statistics
    if ctx.spec.objective and any(wanted > computed for wanted, computed in zip(needed, ctx.spec.trained, strict=True)):
        raise RuntimeError(f"{_NAME}: an input requires a gradient that the spec does not list")
    grads = [] if grad is None else (_scaled if ctx.spec.objective else _recomputed)(ctx, grad, needed)
    return *grads, *[None] * (len(ctx.needs_input_grad) - len(grads))


_forward.register_autograd(_differentiate, setup_context=_save)


def linear_statistics(head: Head, spec: Spec, workspace: int) -> Results:
    """Call the op. The statistics come as a list. This also runs on FX proxies."""
    outputs = torch.ops.inductor_ext.linear_statistics.default(*head, encode(spec), workspace)
    table, *others = [outputs[at] for at in range(_RESULTS)]
    return Results([table[0].detach(), *[table[at] for at in range(1, len(STATISTICS))]], *others)
