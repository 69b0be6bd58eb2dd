"""Plans for a gate that is fused into the GEMMs around it. `spec.py` says what the arguments mean."""

import torch
from torch import Tensor

from ..gemm.config import TRITON_DTYPES, ends_aligned, tma_can_multiply
from ..gemm.operands import operands_of
from ..launch.plan import PlanBuilder
from . import reference, tiling
from .epilogues import Backward, Forward, Gate, gate_gradient_tiles, gate_tiles
from .spec import Down, Gradients, Results, Spec, Terms, Up, gradient_buffers, result_buffers, sum_buffers

PLAIN = Spec("single", "a")


def _aligned(plan: PlanBuilder, matrix: Tensor) -> Tensor:
    """cuBLAS too copies an operand that is broadcast or stepped, such as the gradient of a sum."""
    return matrix if tma_can_multiply(matrix) or not ends_aligned(matrix) else plan.copy(matrix)


def gate_of(spec: Spec, dtype: torch.dtype, width: int, vectors: Tensor | None = None, backward: bool = False) -> Gate:
    program = spec.programs(dtype, vectors)[backward]
    return Gate(program, TRITON_DTYPES[dtype], width, 0 if vectors is None else len(vectors), spec.interleaved)


def forward(plan: PlanBuilder, up: Up, spec: Spec, save: bool) -> Results:
    results, (rows, depth) = Results(*plan.allocate(result_buffers(up, spec, save))), up.x.shape
    if not (plan.device.runs_triton and results.hidden.numel()):
        plan.call(reference.forward, up, spec, results)
        return results
    up = up._replace(x=_aligned(plan, up.x), bias=plan.contiguous(up.bias), other_bias=plan.contiguous(up.other_bias))
    weights, biases = up.parts(spec)
    config = tiling.forward(plan.device, up.x, weights)
    outputs = results.hidden, *(results.saved.tensor_split(spec.operands, 1) if save else ())
    expands = () if up.expand is None else spec.unpack(up.expand, 0)
    x, rights, addends = operands_of(plan, config, (up.x, weights), (up.low, expands))
    given = Forward(
        x=x,
        weights=rights,
        outputs=tuple(map(config.in_strips, outputs)),
        biases=tuple(biases),
        vectors=plan.contiguous(up.vectors),
        depth=depth,
        addends=addends,
        kept=plan.contiguous(up.kept),
        GATE=gate_of(spec, up.x.dtype, spec.width(up.weight), up.vectors),
    )
    config.launch(plan, gate_tiles, given, rows)
    return results


def sum_of_products(plan: PlanBuilder, terms: Terms) -> tuple[Tensor, ...]:
    """The forward's kernel, with no formula."""
    (result,), (rows, depth) = plan.allocate(sum_buffers(terms)), terms.x.shape
    terms = terms._replace(x=_aligned(plan, terms.x), bias=plan.contiguous(terms.bias))
    if not (plan.device.runs_triton and (config := tiling.sum_of_products(plan.device, terms))):
        plan.call(reference.sum_of_products, terms, result)
        return (result,)
    x, weights, addends = operands_of(plan, config, *((left, [right]) for left, right in terms.pairs))
    gate = gate_of(PLAIN, result.dtype, len(terms.weight))
    given = Forward(x, weights, (config.in_strips(result),), (terms.bias,), None, depth, addends, gate)
    config.launch(plan, gate_tiles, given, rows)
    return (result,)


def backward(plan: PlanBuilder, down: Down, spec: Spec, hidden: bool, sums: bool) -> Gradients:
    results, (rows, depth) = Gradients(*plan.allocate(gradient_buffers(down, spec, hidden, sums))), down.grad.shape
    if not (plan.device.runs_triton and results.packed.numel()):
        plan.call(reference.backward, down, spec, results)
        return results
    grad, saved = _aligned(plan, down.grad), plan.contiguous(down.saved).tensor_split(spec.operands, 1)
    config = tiling.backward(plan.device, grad, down.weight, saved, sums)
    outputs = [results.packed] * 2 if spec.interleaved else spec.unpack(results.packed, 1)
    weights, reduces = ([] if it is None else [it.T] for it in (down.weight, down.reduce))
    left, rights, addends = operands_of(plan, config, (grad, weights), (down.low, reduces))
    given = Backward(
        grad=left,
        weights=rights,
        saved=tuple(map(config.in_strips, saved)),
        outputs=tuple(map(config.in_strips, [*outputs, *[results.hidden] * hidden])),
        sums=results.sums,
        vectors=plan.contiguous(down.vectors),
        depth=depth,
        addends=addends,
        kept=plan.contiguous(down.kept),
        GATE=gate_of(spec, grad.dtype, down.width, down.vectors, backward=True),
    )
    config.launch(plan, gate_gradient_tiles, given, rows)
    return results
