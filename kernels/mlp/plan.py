"""Plans for a gate that is fused into the GEMMs around it. `spec.py` says what the arguments mean."""

from torch import Tensor

from ..gemm.config import TRITON_DTYPES, tma_can_multiply
from ..launch.arguments import ALIGNMENT
from ..launch.plan import PlanBuilder
from . import reference, tiling
from .epilogues import Backward, Forward, Gate, gate_gradient_tiles, gate_tiles
from .spec import Down, Gradients, Results, Spec, Up, gradient_buffers, result_buffers


def _aligned(plan: PlanBuilder, matrix: Tensor) -> Tensor:
    """cuBLAS too copies an operand that is broadcast or stepped, such as the gradient of a sum."""
    return matrix if tma_can_multiply(matrix) or matrix.shape[1] * matrix.itemsize % ALIGNMENT else plan.copy(matrix)


def _gate(program: str, spec: Spec, like: Tensor, width: int, vectors: Tensor | None) -> Gate:
    return Gate(program, TRITON_DTYPES[like.dtype], width, 0 if vectors is None else len(vectors), spec.interleaved)


def forward(plan: PlanBuilder, up: Up, spec: Spec, save: bool) -> Results:
    results, (rows, depth) = Results(*plan.allocate(result_buffers(up, spec, save))), up.x.shape
    if not (plan.device.runs_triton and results.hidden.numel()):
        plan.call(reference.forward, up, spec, results)
        return results
    up = up._replace(x=_aligned(plan, up.x), bias=plan.contiguous(up.bias), other_bias=plan.contiguous(up.other_bias))
    weights, biases = up.parts(spec)
    config = tiling.forward(plan.device, up.x, weights)
    outputs = results.hidden, *(results.saved.tensor_split(spec.operands, 1) if save else ())
    given = Forward(
        x=config.left(up.x),
        weights=tuple(map(config.right, weights)),
        outputs=tuple(map(config.in_strips, outputs)),
        biases=tuple(biases),
        vectors=plan.contiguous(up.vectors),
        depth=depth,
        GATE=_gate(spec.programs(up.x.dtype, up.vectors).forward, spec, up.x, spec.width(up.weight), up.vectors),
    )
    config.launch(plan, gate_tiles, given, rows)
    return results


def backward(plan: PlanBuilder, down: Down, spec: Spec, hidden: bool, sums: bool) -> Gradients:
    results, (rows, depth) = Gradients(*plan.allocate(gradient_buffers(down, spec, hidden, sums))), down.grad.shape
    if not (plan.device.runs_triton and results.packed.numel()):
        plan.call(reference.backward, down, spec, results)
        return results
    grad, saved = _aligned(plan, down.grad), plan.contiguous(down.saved).tensor_split(spec.operands, 1)
    config = tiling.backward(plan.device, grad, down.weight, saved)
    outputs = [results.packed] * 2 if spec.interleaved else spec.unpack(results.packed, 1)
    given = Backward(
        grad=config.left(grad),
        weights=() if down.weight is None else (config.right(down.weight.T),),
        saved=tuple(map(config.in_strips, saved)),
        outputs=tuple(map(config.in_strips, [*outputs, *[results.hidden] * hidden])),
        sums=results.sums,
        vectors=plan.contiguous(down.vectors),
        depth=depth,
        GATE=_gate(spec.programs(grad.dtype, down.vectors).backward, spec, grad, down.width, down.vectors),
    )
    config.launch(plan, gate_gradient_tiles, given, rows)
    return results
