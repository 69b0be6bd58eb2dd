"""What `linear_statistics` saves for its backward, and how that gets the gradients from it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...kernels.loss.spec import STATISTICS, Gradients, Head, Results, Spec, Trained
from ...kernels.specs import decode, encode
from .._copy import opaque_copy
from .scaled import donor_in_eager, scaled

_RESULTS = len(Results._fields)
_LOG_SUM, _PICKED, _LOG_P, _WEIGHTED = map(STATISTICS.index, ("log_sum", "picked", "log_p", "weighted"))

Grads = Sequence[Tensor | None]


class _Saved(NamedTuple):
    """Each has None for what the backward does not read."""

    head: Head
    results: Results
    early: Gradients


def _only(group: Any, *names: str) -> list[Any]:
    return [value if name in names else None for name, value in zip(group._fields, group, strict=True)]


def _is_saved_input(factor: Tensor) -> bool:
    """Whether it is a traced graph's input, whose `grad_fn` leads nowhere, and a product would read it in place."""
    is_input = factor.grad_fn is None or not factor.grad_fn.next_functions
    return is_input and (factor.ndim <= 2 or factor.is_contiguous())


def claimed_factors(x: Tensor, weight: Tensor, result: Tensor) -> list[Tensor]:
    """AOTAutograd refuses a second derivative only if the backward reads an input that requires a gradient.

    Stock's reads each factor for the other's gradient, so a traced backward claims to as well.
    """
    traced = type(result) is not Tensor and x.requires_grad and weight.requires_grad
    return [factor for factor in (x, weight) if traced and _is_saved_input(factor)]


def save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    *tensors, text, ctx.workspace = inputs
    head, results, spec = Head(*tensors), Results(*output[:_RESULTS]), decode(Spec, text)
    ctx.spec, ctx.dtypes = spec, [None if tensor is None else tensor.dtype for tensor in head[: len(Trained._fields)]]
    ctx.set_materialize_grads(False)
    names = ["gradient_carrier"] * bool(spec.objective) + ["statistics"] * (spec.metrics or not spec.objective)
    differentiable = [getattr(results, name) for name in names]
    ctx.mark_non_differentiable(*(tensor for tensor in output if all(tensor is not it for it in differentiable)))
    read = Head._fields[:-1] if "statistics" in names else ()
    ctx.save_for_backward(
        *_only(head, *(("weight", "expand", "active", "pick") if spec.keeps.input_gradient else read)),
        *_only(results, *names, *["factors"] * any(spec.keeps), *["exponentials"] * spec.keeps.exponentials),
        *(grad if wanted else None for grad, wanted in zip(output[_RESULTS:], spec.trained, strict=True)),
    )
    ctx.claimed = claimed_factors(head.x, head.weight, differentiable[0])


def once(grads: Grads, *sources: Tensor) -> Grads:
    """Gradients that were computed from `sources` outside autograd."""
    if not torch.is_grad_enabled():
        return grads
    from .second_derivative import tied  # It imports Dynamo, which importing the package must not.

    return tied(grads, sources)


def scaled_gradients(
    ctx: Any, early: Sequence[Any], carrier: Tensor, upstream: Tensor, needed: Sequence[bool]
) -> Grads:
    """The gradients that the forward computed, times the objective's own."""
    with torch.no_grad():
        scale = functools.reduce(opaque_copy, ctx.claimed, upstream).view(1)
        grads = [
            scaled(grad, scale, dtype, donor_in_eager(grad, dtype)) if wanted else None
            for grad, wanted, dtype in zip(early, needed, ctx.dtypes, strict=True)
        ]
    return once(grads, carrier, upstream)


def _from_input_gradient(ctx: Any, saved: _Saved, grad: Tensor) -> Grads:
    """The forward left out each row's factor and its target."""
    head, statistics, others = saved.head, saved.results.statistics, saved.early.x
    active, pick = head.active, head.pick
    with torch.no_grad():
        soft, hard = grad[_LOG_SUM] - grad[_LOG_P], grad[_PICKED] + grad[_LOG_P]
        at_target = (soft * statistics[_LOG_P].exp() + hard) * saved.results.factors[1]
        targets = pick if pick is None or active is None else pick.where(active, 0)
        parts = [
            weight[:1].sum(0) if targets is None else weight.index_select(0, targets) for weight, _ in head.weights
        ]
        rows = torch.cat(parts, -1)
        grad_x = soft[:, None] * others.view(soft.shape[0], others.shape[-1]) + at_target[:, None] * rows
        grad_x = grad_x if active is None else grad_x.where(active[:, None], 0.0)
    return once([grad_x.view(others.shape).to(ctx.dtypes[0]), None, None, None, None], statistics, grad)


def _from_logits(ctx: Any, op: Callable[..., Grads], saved: _Saved, grad: Tensor, needed: Trained) -> Grads:
    """Rows that were not kept are recomputed, unless their gradient is zero."""
    head, results, spec = saved.head, saved.results, ctx.spec._replace(objective="", trained=needed)
    moved, factors = (grad[1:] != 0).any(0), results.factors
    moved = moved if head.active is None else moved & head.active
    if factors is not None:
        if spec.metrics:  # What was kept is no use for these, and two GEMMs on top of three would be too many.
            factors = factors.where(~((grad[_WEIGHTED:] != 0).any(0) & moved).any(), 0.0)
        moved = moved & (factors[0] == 0)
    *given, _ = head._replace(active=moved)
    grads = op(*given, results.statistics, grad, results.exponentials, factors, encode(spec), ctx.workspace)
    return [it.to(dtype) if wanted else None for it, wanted, dtype in zip(grads, needed, ctx.dtypes, strict=True)]  # type: ignore[union-attr]


def differentiate(op: Callable[..., Grads], ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
    """`op` is the backward's."""
    given, needed, spec = (
        Results(*upstream[:_RESULTS]),
        Trained(*ctx.needs_input_grad[: len(Trained._fields)]),
        ctx.spec,
    )
    possible = (
        spec.trained if any(spec.trained) or spec.objective else Trained(True, True, True, not any(spec.keeps), True)
    )
    if any(wanted > can for wanted, can in zip(needed, possible, strict=True)):
        raise RuntimeError("linear_statistics: an input requires a gradient that the spec does not provide for")
    if any(ctx.needs_input_grad[Head._fields.index(name)] for name in ("by_row", "by_column")):
        raise RuntimeError("linear_statistics: the values of rows and columns cannot have a gradient")
    tensors = iter(ctx.saved_tensors)
    saved = _Saved._make(kind._make(next(tensors) for _ in kind._fields) for kind in (Head, Results, Gradients))
    parts = []
    if spec.objective and given.gradient_carrier is not None:
        parts.append(scaled_gradients(ctx, saved.early, saved.results.gradient_carrier, given.gradient_carrier, needed))
    if given.statistics is not None and spec.keeps.input_gradient:
        parts.append(_from_input_gradient(ctx, saved, given.statistics))
    elif given.statistics is not None and saved.results.statistics is not None:
        parts.append(_from_logits(ctx, op, saved, given.statistics, needed))
    grads = [None if terms[0] is None else functools.reduce(torch.add, terms) for terms in zip(*parts, strict=True)]  # type: ignore[arg-type]
    return *grads, *[None] * (len(ctx.needs_input_grad) - len(grads))
