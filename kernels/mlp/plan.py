"""A gate fused into the GEMMs around it. `problem.py` says what the arguments mean."""

import torch
from torch import Tensor

from ..gemm import Plan, by_pointer, stacking, tma_can_multiply, tma_can_read
from ..launch import plan as tape
from . import tiling
from .epilogues import gate_gradient_tiles, gate_tiles
from .spec import Down, Recipe, Up, new_gradients, new_results


def _dense(tensor: Tensor | None) -> Tensor | None:
    if tensor is None or tensor.is_contiguous():
        return tensor
    tape.spoil()
    return tensor.contiguous()


def _aligned(matrix: Tensor) -> Tensor:
    """cuBLAS too copies an operand that is broadcast or stepped, such as the gradient of a sum."""
    if tma_can_multiply(matrix) or matrix.shape[1] * matrix.element_size() % 16:
        return matrix
    tape.spoil()
    return matrix.clone(memory_format=torch.contiguous_format)


def _weights(x: Tensor, weights: list[Tensor]) -> tuple[Plan, tuple[object, ...], bool]:
    """A plan, the kernel's `w` and `other`, and whether `b`'s weight lies first in a stack."""
    alike = len(weights) == 2 and weights[0].stride() == weights[1].stride() and all(map(tma_can_read, weights))
    if alike and tiling.suits_tma(x) and (order := stacking(*weights)):
        plan = tiling.forward(x, weights, stacked=True)
        return plan, (*plan.stack(*weights[::order]), None, ()), order < 0
    plan = tiling.forward(x, weights, stacked=False)
    first, *other = (plan.operand(weight, plan.tile[1] // len(weights)) for weight in weights)
    return plan, (*first, *(other[0] if other else (None, ()))), False


def _constants(plan: Plan, recipe: Recipe, like: Tensor, width: int, vectors: Tensor | None) -> dict[str, object]:
    return {
        "HALF": like.dtype != torch.float32,
        "SHAPE": (width, recipe.operands, plan.warps),
        "VECTORS": 0 if vectors is None else len(vectors),
        "STRIP": plan.strip,
    }


def forward(up: Up, recipe: Recipe, save: bool) -> tuple[Tensor, Tensor]:
    hidden, saved = new_results(up, recipe, save)
    up = up._replace(x=_aligned(up.x), bias=_dense(up.bias), other_bias=_dense(up.other_bias))
    weights, biases = up.parts(recipe)
    plan, sources, swapped = _weights(up.x, weights)
    plan.launch(
        gate_tiles,
        up.x.device,
        *plan.operand(up.x, plan.tile[0]),
        *sources,
        *plan.result(hidden),
        saved if save else None,
        tuple(biases),
        _dense(up.vectors),
        *up.x.shape,
        PROGRAM=recipe.programs(up.x.dtype, up.vectors).forward,
        BIAS_STEP=2 if recipe.packing == "interleaved" else 1,
        SWAPPED=int(swapped),
        **_constants(plan, recipe, up.x, hidden.shape[1], up.vectors),
    )
    return hidden, saved


def backward(down: Down, recipe: Recipe, hidden: bool, sums: bool) -> tuple[Tensor, Tensor, Tensor]:
    packed, again, partial = new_gradients(down, recipe, hidden, sums)
    down = down._replace(grad=_aligned(down.grad))
    plan, ahead = tiling.backward(down.grad, down.weight, sums)
    # Each program reads ahead for its first tile, so each must have one.
    plan._replace(programs=min(plan.programs, plan.tiles(len(packed), down.width))).launch(
        gate_gradient_tiles,
        packed.device,
        *((*by_pointer(down.grad), None, ()) if down.weight is None else plan.operands(down.grad, down.weight.T)),
        _dense(down.saved),
        _dense(down.vectors),
        (packed, again if hidden else None, partial if sums else None),
        *down.grad.shape,
        PROGRAM=recipe.programs(packed.dtype, down.vectors).backward,
        INTERLEAVED=recipe.packing == "interleaved",
        AHEAD=ahead,
        **_constants(plan, recipe, packed, down.width, down.vectors),
    )
    return packed, again, partial
