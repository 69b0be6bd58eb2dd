"""`inductor_ext::linear_statistics` and its backward. `kernels/loss/spec.py` says what the arguments mean.

Without an objective, the statistics are differentiable, and the backward works from what the forward kept or else
recomputes the logits. With one, the forward computes the objective's gradients, and `gradient_carrier`, a zero, stands
for the objective in the autograd graph: added to the loss, it passes them on, scaled by the loss's own gradient.
"""

import math
from functools import partial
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
from .._checks import check_optional, check_projection, check_shape
from .._kernel import Kernel
from . import autograd

_NAME = "linear_statistics"
_RESULTS = len(Results._fields)


def check_head(op: str, head: Head) -> None:
    if head.expand is None:
        check_projection(op, head.x, head.weight, head.bias)
    else:
        for weight, columns in head.weights:
            check_projection(op, head.x[..., columns], weight, head.bias)
        check_shape(op, "expand", head.expand, (head.weight.shape[0], head.expand.shape[1]))
    rows = math.prod(head.x.shape[:-1])
    check_optional(op, "scalars", head.scalars, torch.float32, leading=1)
    check_optional(op, "active", head.active, torch.bool, rows)
    check_optional(op, "pick", head.pick, torch.int64, rows)
    check_optional(op, "class_weight", head.class_weight, torch.float32, head.weight.shape[0])
    check_optional(op, "by_row", head.by_row, torch.float32, rows, leading=1)
    check_optional(op, "by_column", head.by_column, torch.float32, head.weight.shape[0], leading=1)
    check_optional(op, "terms", head.terms, torch.float32, rows, leading=1)


def _check_forward(head: Head, spec: Spec, budget: int) -> None:
    check_head(_NAME, head)
    if any(spec.keeps) and (spec.objective or head.x.dtype == torch.float16):
        raise ValueError(f"{_NAME}: nothing can be kept beside an objective, or in fp16")
    if not spec.objective and spec.trained != Trained(x=spec.keeps.input_gradient):
        raise ValueError(f"{_NAME}: without an objective, the forward computes only a kept gradient of x")


def _check_backward(head: Head, known: Known, *constants: Any) -> None:
    check_head(_NAME, head)
    for table in (known.statistics, known.grads):
        check_shape(_NAME, "a table of statistics", table, (len(STATISTICS), math.prod(head.x.shape[:-1])))


def check_indices_on_host(picks: Tensor | None, active: Tensor | None, vocabulary: int) -> None:
    """On a GPU the kernel asserts, which needs no host sync. Shapes that do not fit are the plan's to refuse."""
    if picks is not None and picks.is_cpu and (active is None or active.shape == picks.shape[:1]):
        index = picks if active is None else picks[active.bool()]
        if len(outside := index[(index < 0) | (index >= vocabulary)]):
            raise IndexError(f"target {int(outside[0])} is out of bounds for a vocabulary of {vocabulary}")


FORWARD = Kernel(
    _NAME,
    [Head],
    _check_forward,
    lambda head, spec, budget: (*result_buffers(head, spec, budget), *gradient_buffers(head, spec)),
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
    expand: Tensor | None,
    active: Tensor | None,
    pick: Tensor | None,
    class_weight: Tensor | None,
    by_row: Tensor | None,
    by_column: Tensor | None,
    terms: Tensor | None,
    spec: str,
    workspace: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The `Results`, and the `Gradients` that the forward computes."""
    head, decoded = (
        Head(x, weight, bias, scalars, expand, active, pick, class_weight, by_row, by_column, terms),
        decode(Spec, spec),
    )
    check_indices_on_host(pick, active, len(weight))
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
    expand: Tensor | None,
    active: Tensor | None,
    pick: Tensor | None,
    class_weight: Tensor | None,
    by_row: Tensor | None,
    by_column: Tensor | None,
    statistics: Tensor,
    grad: Tensor,
    exponentials: Tensor | None,
    factors: Tensor | None,
    spec: str,
    workspace: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    head, decoded = (
        Head(x, weight, bias, scalars, expand, active, pick, class_weight, by_row, by_column),
        decode(Spec, spec),
    )
    grads = Gradients(*BACKWARD.run((*head, statistics, grad, exponentials, factors), decoded, workspace))
    return tuple(_narrowed(grads, head, decoded))


@_backward.register_fake
def _(*arguments: Any) -> tuple[Tensor, ...]:
    *head, statistics, grad, exponentials, factors, spec, workspace = arguments
    return BACKWARD.fake((*Head(*head), statistics, grad, exponentials, factors), decode(Spec, spec), workspace)


_forward.register_autograd(partial(autograd.differentiate, _backward), setup_context=autograd.save)


def linear_statistics(head: Head, spec: Spec, workspace: int) -> Results:
    """Call the op. The statistics come as a list. This also runs on FX proxies."""
    outputs = torch.ops.inductor_ext.linear_statistics.default(*head, encode(spec), workspace)
    table, *others = [outputs[at] for at in range(_RESULTS)]
    constants = ("top", "weighted", "entropy") if any(spec.keeps) and not spec.metrics else ("top",)
    return Results(
        [table[at].detach() if name in constants else table[at] for at, name in enumerate(STATISTICS)], *others
    )
