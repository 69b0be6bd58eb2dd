"""Plans for a gate that is fused into the GEMMs around it. `spec.py` says what the arguments mean."""

import torch
from torch import Tensor

from ..gemm import NO_MATRIX, GemmConfig, by_pointer, stacking, tma_can_multiply, tma_can_read
from ..launch.arguments import ALIGNMENT
from ..launch.devices import Device
from ..launch.plan import PlanBuilder
from . import reference, tiling
from .epilogues import gate_gradient_tiles, gate_tiles
from .fragments import Shape
from .spec import Down, Gradients, Results, Spec, Up, gradient_buffers, result_buffers


def _aligned(plan: PlanBuilder, matrix: Tensor) -> Tensor:
    """cuBLAS too copies an operand that is broadcast or stepped, such as the gradient of a sum."""
    return matrix if tma_can_multiply(matrix) or matrix.shape[1] * matrix.itemsize % ALIGNMENT else plan.copy(matrix)


def _weights(
    device: Device, x: Tensor, weights: list[Tensor], order: int
) -> tuple[GemmConfig, tuple[object, ...], int]:
    """A configuration, the kernel's `w` and `other`, and whether `b`'s weight lies first in a stack."""
    alike = order and weights[0].stride() == weights[1].stride() and all(map(tma_can_read, weights))
    if alike and tiling.suits_tma(device, x):
        config = tiling.forward(device, x, weights, stacked=True)
        return config, (*config.stack(*weights[::order]), *NO_MATRIX), int(order < 0)
    config = tiling.forward(device, x, weights, stacked=False)
    first, *other = (config.operand(weight, config.tile.columns // len(weights)) for weight in weights)
    return config, (*first, *(other[0] if other else NO_MATRIX)), 0


def _constants(config: GemmConfig, spec: Spec, like: Tensor, width: int, vectors: Tensor | None) -> dict[str, object]:
    return {
        "HALF": like.dtype != torch.float32,
        "SHAPE": Shape(width, spec.operands, config.warps),
        "VECTORS": 0 if vectors is None else len(vectors),
        "STRIP": config.strip,
    }


def _uses_triton(plan: PlanBuilder, rows: int, width: int) -> bool:
    """The forward and the backward must agree, as the reference saves the operands in another layout."""
    return plan.device.runs_triton and rows * width > 0


def forward(plan: PlanBuilder, up: Up, spec: Spec, save: bool, order: int) -> Results:
    """`order` is the `stacking` of two separate weights."""
    results, (rows, depth) = Results(*plan.allocate(result_buffers(up, spec, save))), up.x.shape
    if not _uses_triton(plan, rows, width := spec.width(up.weight)):
        plan.call(reference.forward, up, spec, results)
        return results
    up = up._replace(x=_aligned(plan, up.x), bias=plan.contiguous(up.bias), other_bias=plan.contiguous(up.other_bias))
    weights, biases = up.parts(spec)
    config, sources, swapped = _weights(plan.device, up.x, weights, stacking(*weights) if spec.packed else order)
    config.launch(
        plan,
        gate_tiles,
        *config.operand(up.x, config.tile.rows),
        *sources,
        *config.result(results.hidden),
        saved=results.saved,
        biases=tuple(biases),
        vectors=plan.contiguous(up.vectors),
        rows=rows,
        depth=depth,
        PROGRAM=spec.programs(up.x.dtype, up.vectors).forward,
        BIAS_STEP=2 if spec.interleaved else 1,
        SWAPPED=swapped,
        **_constants(config, spec, up.x, width, up.vectors),
    )
    return results


def backward(plan: PlanBuilder, down: Down, spec: Spec, hidden: bool, sums: bool) -> Gradients:
    outputs, (rows, depth) = Gradients(*plan.allocate(gradient_buffers(down, spec, hidden, sums))), down.grad.shape
    if not _uses_triton(plan, rows, down.width):
        plan.call(reference.backward, down, spec, outputs)
        return outputs
    grad = _aligned(plan, down.grad)
    config, ahead = tiling.backward(plan.device, grad, down.weight, sums)
    # Each program reads ahead for its first tile, so each must have one.
    config._replace(programs=min(config.programs, config.tiles(rows, down.width))).launch(
        plan,
        gate_gradient_tiles,
        *((*by_pointer(grad), *NO_MATRIX) if down.weight is None else config.operands(grad, down.weight.T)),
        saved=plan.contiguous(down.saved),
        vectors=plan.contiguous(down.vectors),
        outputs=outputs,
        rows=rows,
        depth=depth,
        PROGRAM=spec.programs(grad.dtype, down.vectors).backward,
        INTERLEAVED=spec.interleaved,
        AHEAD=ahead,
        **_constants(config, spec, grad, down.width, down.vectors),
    )
    return outputs
