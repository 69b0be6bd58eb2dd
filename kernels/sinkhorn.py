"""Choose the Sinkhorn kernels for a call, and give them its tensors as [outer, inner, ...]."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from . import runtime, sinkhorn_plain, sinkhorn_resident, sinkhorn_streamed, tape
from .sinkhorn_history import history_shape
from .sinkhorn_problem import Operands, Recipe, balanced, fits_on_chip

Layout = tuple[Sequence[int], torch.dtype]


def _is_streamed(x: Tensor, recipe: Recipe) -> bool:
    return recipe.factored and (recipe.matrix or not fits_on_chip(*x.shape[-2:]))


def vector_shape(x: Tensor, recipe: Recipe, side: int) -> tuple[int, ...]:
    return *x.shape[:-2], x.shape[-3 - recipe.dim(side)]


def result_layouts(x: Tensor, recipe: Recipe, keep: bool) -> list[Layout]:
    """The matrix. Or both sides' vectors, then their levels if they are carried, then a history if one is kept."""
    if not recipe.factored:
        return [(x.shape, recipe.torch_dtype)]
    shapes = [vector_shape(x, recipe, side) for side in range(4 if recipe.carried else 2)]
    if keep and _is_streamed(x, recipe):
        shapes.append(history_shape(math.prod(x.shape[:-2]), x.shape[-2], x.shape[-1], recipe, keep))
    return [(shape, torch.float32) for shape in shapes]


def gradient_layouts(operands: Operands, recipe: Recipe, vectors: bool) -> list[Layout]:
    """Of `x * scale + bias`. With `vectors`, also of those among the marginals and the start that are given."""
    x, affine = operands.x, operands.scale is not None or operands.bias is not None
    sides = [side for side, vector in zip((0, 1, 1), operands[1:4], strict=True) if vectors and vector is not None]
    others = [(vector_shape(x, recipe, side), torch.float32) for side in sides]
    return [(x.shape, torch.float32 if affine else x.dtype), *others]


def _expanded(operands: Operands, recipe: Recipe) -> Operands:
    x, first, second, start, scale, bias = operands
    first, second, start = (
        None if vector is None else vector.expand(vector_shape(x, recipe, side))
        for side, vector in zip((0, 1, 1), (first, second, start), strict=True)
    )
    return Operands(x, first, second, start, scale, None if bias is None else bias.expand(x.shape))


def _merges(tensor: Tensor, dims: range) -> bool:
    long = [dim for dim in dims if tensor.shape[dim] > 1]
    return all(tensor.stride(a) == tensor.stride(b) * tensor.shape[b] for a, b in zip(long, long[1:], strict=False))


def _batched(operands: Operands, grads: Sequence[Tensor] = ()) -> tuple[Operands, list[Tensor]]:
    """Views, unless the leading axes would need three strides."""
    batch = operands.x.shape[:-2]
    tensors = [tensor for tensor in (*operands[:4], operands.bias, *grads) if tensor is not None]
    rank = len(batch)
    splits = (
        at for at in range(rank, 0, -1) if all(_merges(t, range(at)) and _merges(t, range(at, rank)) for t in tensors)
    )
    at = next(splits, rank)

    def regroup(tensor: Tensor) -> Tensor:
        return tensor.reshape(math.prod(batch[:at]), math.prod(batch[at:]), *tensor.shape[rank:])

    named = {name: regroup(t) for name, t in operands._asdict().items() if t is not None and name != "scale"}
    return operands._replace(**named), list(map(regroup, grads))


def _fitted(results: Sequence[Tensor | None], layouts: list[Layout]) -> list[Tensor]:
    given = (tensor for tensor in results if tensor is not None)
    return [
        tensor.to(dtype, memory_format=torch.contiguous_format, copy=True).view(shape)
        for tensor, (shape, dtype) in zip(given, layouts, strict=False)
    ]


def forward(operands: Operands, recipe: Recipe, keep: bool) -> list[Tensor]:
    """As `result_layouts` says."""
    x, layouts = operands.x, result_layouts(operands.x, recipe, keep)
    operands = _expanded(operands, recipe)
    if x.numel() == 0 or not runtime.runs_triton(x.device):
        results = _fitted(sinkhorn_plain.forward(operands, balanced(recipe, operands)), layouts) if x.numel() else []
        return results + [x.new_zeros(shape, dtype=dtype) for shape, dtype in layouts[len(results) :]]
    operands, recipe = _batched(operands)[0], balanced(recipe, operands)
    if _is_streamed(x, recipe):
        vectors, history = sinkhorn_streamed.forward(operands, recipe, keep)
        return _fitted(vectors, layouts) + [history] * keep
    launched = tape.run(lambda: sinkhorn_resident.forward(operands, recipe), ("sinkhorn", recipe), operands, x.device)
    return _shaped(launched, layouts)


def _shaped(results: Sequence[Tensor | None], layouts: list[Layout]) -> list[Tensor]:
    given = (tensor for tensor in results if tensor is not None)
    return [tensor.view(shape) for tensor, (shape, _) in zip(given, layouts, strict=True)]


def backward(
    grads: list[Tensor], operands: Operands, recipe: Recipe, history: Tensor | None, vectors: bool
) -> list[Tensor]:
    """As `gradient_layouts` says."""
    x, layouts = operands.x, gradient_layouts(operands, recipe, vectors)
    if x.numel() == 0:
        return [x.new_zeros(shape, dtype=dtype) for shape, dtype in layouts]
    operands = _expanded(operands, recipe)
    recipe = balanced(recipe, operands)
    if not runtime.runs_triton(x.device):
        return _fitted(sinkhorn_plain.backward(grads, operands, recipe), layouts)
    operands, grads = _batched(operands, grads)
    if _is_streamed(x, recipe):
        if history is None:
            history = sinkhorn_streamed.forward(operands, recipe, True)[1]
        dx, others = sinkhorn_streamed.backward(grads, operands, recipe, history, vectors)
        return [dx.view(x.shape), *_fitted(others, layouts[1:])]
    key = "sinkhorn backward", recipe, vectors
    launched = tape.run(
        lambda: sinkhorn_resident.backward(grads, operands, recipe, vectors), key, (*operands, *grads), x.device
    )
    return _shaped(launched, layouts)
