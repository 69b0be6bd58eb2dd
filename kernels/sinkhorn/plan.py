"""Choose the Sinkhorn kernels for a call, and give them its tensors as [outer, inner, ...]."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..launch import devices
from ..launch import plan as tape
from . import reference
from .large import plan as streamed
from .large.history import history_shape
from .small import plan as resident
from .spec import Operands, Recipe, balanced, fits_on_chip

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
    x, first, second, start, scale, bias, numbers = operands
    first, second, start = (
        None if vector is None else vector.expand(vector_shape(x, recipe, side))
        for side, vector in zip((0, 1, 1), (first, second, start), strict=True)
    )
    return Operands(x, first, second, start, scale, None if bias is None else bias.expand(x.shape), numbers)


def _merges(tensor: Tensor, dims: range) -> bool:
    long = [dim for dim in dims if tensor.shape[dim] > 1]
    return all(tensor.stride(a) == tensor.stride(b) * tensor.shape[b] for a, b in itertools.pairwise(long))


def _batched(operands: Operands, more: Sequence[Tensor]) -> tuple[Operands, list[Tensor]]:
    """Views, unless the leading axes would need three strides."""
    batch = operands.x.shape[:-2]
    tensors = [tensor for tensor in (*operands[:4], operands.bias, *more) if tensor is not None]
    rank = len(batch)
    splits = (
        at for at in range(rank, 0, -1) if all(_merges(t, range(at)) and _merges(t, range(at, rank)) for t in tensors)
    )
    at = next(splits, rank)

    def regroup(tensor: Tensor) -> Tensor:
        return tensor.reshape(math.prod(batch[:at]), math.prod(batch[at:]), *tensor.shape[rank:])

    given = operands._replace(scale=None, numbers=None)._asdict()
    named = {name: regroup(t) for name, t in given.items() if t is not None}
    return operands._replace(**named), list(map(regroup, more))


def _fitted(results: Sequence[Tensor | None], layouts: list[Layout]) -> list[Tensor]:
    given = (tensor for tensor in results if tensor is not None)
    return [
        tensor.to(dtype, memory_format=torch.contiguous_format, copy=True).view(shape)
        for tensor, (shape, dtype) in zip(given, layouts, strict=False)
    ]


def forward(operands: Operands, recipe: Recipe, keep: bool) -> list[Tensor]:
    """As `result_layouts` says. Fit for a tape."""
    x, layouts = operands.x, result_layouts(operands.x, recipe, keep)
    operands = _expanded(operands, recipe)
    recipe = balanced(recipe, operands)
    if x.numel() == 0 or not devices.runs_triton(x.device):
        tape.spoil()
        results = _fitted(reference.forward(operands, recipe), layouts) if x.numel() else []
        return results + [x.new_zeros(shape, dtype=dtype) for shape, dtype in layouts[len(results) :]]
    kept = keep and _is_streamed(x, recipe)
    results = [tape.allocate(x, *layout) for layout in layouts[: len(layouts) - kept]]
    operands, out = _batched(operands, results)
    if not _is_streamed(x, recipe):
        resident.forward(operands, recipe, out)
        return results
    history = streamed.forward(operands, recipe, out, keep)
    return [*results, history] if keep else results


def backward(
    grads: list[Tensor], operands: Operands, recipe: Recipe, history: Tensor | None, vectors: bool
) -> list[Tensor]:
    """As `gradient_layouts` says. Fit for a tape."""
    x, layouts = operands.x, gradient_layouts(operands, recipe, vectors)
    if x.numel() == 0:
        return [tape.allocate(x, *layout, zeroed=True) for layout in layouts]
    operands = _expanded(operands, recipe)
    recipe = balanced(recipe, operands)
    if not devices.runs_triton(x.device):
        return _fitted(reference.backward(grads, operands, recipe), layouts)
    results = [tape.allocate(x, *layout) for layout in layouts]
    operands, tensors = _batched(operands, [*grads, *results])
    grads, (dx, *others) = tensors[: len(grads)], tensors[len(grads) :]
    out = Operands(dx, *(others.pop(0) if vectors and vector is not None else None for vector in operands[1:4]))
    if not _is_streamed(x, recipe):
        resident.backward(grads, operands, recipe, out)
    else:
        history = streamed.forward(operands, recipe, [], True) if history is None else history.contiguous()
        streamed.backward(grads, operands, recipe, history, out)
    return results
