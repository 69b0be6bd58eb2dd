"""The MLP's two steps in plain PyTorch, for tensors that Triton cannot reach."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..formula.evaluation import in_torch
from .spec import Down, Recipe, Up, new_gradients, new_results


def _vectors(vectors: Tensor | None) -> tuple[Tensor, ...]:
    return () if vectors is None else vectors.unbind()


def forward(up: Up, recipe: Recipe, save: bool) -> tuple[Tensor, Tensor]:
    hidden, saved = new_results(up, recipe, save)
    with torch.autocast(up.x.device.type, enabled=False):
        operands = [F.linear(up.x, *part).float() for part in zip(*up.parts(recipe), strict=True)]
    program = recipe.programs(up.x.dtype, up.vectors).forward
    hidden.copy_(in_torch(program, [*operands, *_vectors(up.vectors)], operands[0])[0])
    if save:
        saved.zero_()[: len(hidden), : len(operands) * hidden.shape[1]] = torch.cat(operands, 1)
    return hidden, saved


def backward(down: Down, recipe: Recipe, hidden: bool, sums: bool) -> tuple[Tensor, Tensor, Tensor]:
    packed, again, partial = new_gradients(down, recipe, hidden, sums)
    with torch.autocast(down.grad.device.type, enabled=False):
        grad = (down.grad if down.weight is None else down.grad @ down.weight).float()
    operands = down.saved[: len(packed), : packed.shape[1]].float().tensor_split(recipe.operands, 1)
    program = recipe.programs(packed.dtype, down.vectors).backward
    value, *grads = (t.expand_as(grad) for t in in_torch(program, [*operands, *_vectors(down.vectors), grad], grad))
    packed.copy_(recipe.pack(torch.stack(grads[: recipe.operands], 1), 1))
    if hidden:
        again.copy_(value)
    if sums:
        partial.zero_()[:1] = torch.stack([part.sum(0) for part in grads])
    return packed, again, partial
