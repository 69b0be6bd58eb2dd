"""Choose the Sinkhorn kernels for a call, and give them its tensors as [outer, inner, ...]."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..launch.plan import PlanBuilder, Tensors
from . import reference
from .large import plan as large
from .large.backward import backward as large_backward
from .small import plan as small
from .spec import Operands, Results, Spec, Upstream, balanced, gradient_buffers, is_large, result_buffers, vector_shape


def _expanded(operands: Operands, spec: Spec) -> Operands:
    x, bias = operands.x, operands.bias
    first, second, start = (
        None if v is None else v.expand(vector_shape(x, spec, side)) for side, v in operands.vectors
    )
    return operands._replace(
        first=first, second=second, start=start, bias=None if bias is None else bias.expand(x.shape)
    )


def _merges(tensor: Tensor, dims: range) -> bool:
    long = [dim for dim in dims if tensor.shape[dim] > 1]
    return all(tensor.stride(a) == tensor.stride(b) * tensor.shape[b] for a, b in itertools.pairwise(long))


def _batched(plan: PlanBuilder, operands: Operands, more: Tensors) -> tuple[Operands, list[Any]]:
    """Views, unless the leading axes would need three strides."""
    batch, batched = operands.x.shape[:-2], operands._replace(scale=None, numbers=None)
    tensors, rank = [tensor for tensor in (*batched, *more) if tensor is not None], len(batch)
    splits = (
        at for at in range(rank, 0, -1) if all(_merges(t, range(at)) and _merges(t, range(at, rank)) for t in tensors)
    )
    at = next(splits, rank)

    def regroup(tensors: Sequence[Any]) -> list[Any]:
        leading = math.prod(batch[:at]), math.prod(batch[at:])
        return [None if tensor is None else plan.reshape(tensor, *leading, *tensor.shape[rank:]) for tensor in tensors]

    return Operands(*regroup(batched))._replace(scale=operands.scale, numbers=operands.numbers), regroup(more)


def forward(plan: PlanBuilder, operands: Operands, spec: Spec, keep: bool) -> Tensors:
    x, results = operands.x, plan.allocate(result_buffers(operands, spec, keep))
    vectors, counts, history = Results.of(results, x, spec, keep)
    if x.numel() == 0:
        plan.zero(*results)
        return results
    if not spec.stops:  # A history has places that no step writes or reads. That of a generous bound is mostly such.
        plan.zero(history)
    operands = _expanded(operands, spec)
    spec = balanced(spec, operands)
    if not plan.device.runs_triton:
        plan.call(reference.forward, operands, spec, tuple(vectors), counts)
    elif is_large(x, spec):
        large.forward(plan, *_batched(plan, operands, vectors), spec, history, counts)
    else:
        small.forward(plan, *_batched(plan, operands, vectors), spec, counts)
    return results


def backward(plan: PlanBuilder, operands: Operands, upstream: Upstream, spec: Spec, vectors: bool) -> Tensors:
    x, results = operands.x, plan.allocate(gradient_buffers(operands, upstream, spec, vectors))
    if x.numel() == 0:
        plan.zero(*results)
        return results
    operands, grads = _expanded(operands, spec), upstream[: 1 + spec.factored]
    spec, counts = balanced(spec, operands), plan.contiguous(upstream.counts)
    if not plan.device.runs_triton:
        plan.call(reference.backward, operands, grads, spec, results, counts)
        return results
    operands, tensors = _batched(plan, operands, [*grads, *results])
    given, out = tensors[: len(grads)], Operands(*tensors[len(grads) :])
    if is_large(x, spec):
        large_backward(plan, operands, given, spec, out, plan.contiguous(upstream.history), counts)
    else:
        small.backward(plan, operands, given, spec, out, counts)
    return results
