"""The Sinkhorn op in plain PyTorch, for devices without Triton. It is also the kernels' specification."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from .spec import Operands, Recipe


def _small_numbers(operands: Operands, recipe: Recipe) -> Sequence[Any]:
    return recipe.small_numbers if operands.numbers is None else operands.numbers  # type: ignore[return-value]


def _guard(total: Tensor, operands: Operands, recipe: Recipe, step: int) -> Tensor:
    numbers, at = _small_numbers(operands, recipe), step % 2 * 2
    return total.clamp_min(numbers[at + 1]) if recipe.sides[step % 2].guard == "clamp" else total + numbers[at]  # type: ignore[no-any-return]


def _marginal(operands: Operands, recipe: Recipe, step: int) -> Tensor | float:
    given, constant = operands[1 + step % 2], recipe.sides[step % 2].constant
    if given is None:
        return constant
    vector: Tensor = torch.atleast_1d(given.float()).unsqueeze(recipe.dim(step))
    return vector + constant if recipe.log else vector * constant


def _sum(x: Tensor, recipe: Recipe, step: int) -> Tensor:
    return (x.abs() if recipe.absolute else x).sum(recipe.dim(step), keepdim=True)


def rescale(x: Tensor, level: Tensor) -> Tensor:
    """`x * 4**level`, exactly. Each half of the power is finite, so that 0 stays 0."""
    half = level.clamp_max(127.0).exp2()
    return x * half * half


def _logits(operands: Operands) -> Tensor:
    x = operands.x.float() if operands.scale is None else operands.x.float() * operands.scale
    return x if operands.bias is None else x + operands.bias


def half_step(x: Tensor, operands: Operands, recipe: Recipe, step: int) -> Tensor:
    marginal = _marginal(operands, recipe, step)
    if recipe.log:
        return x.log_softmax(recipe.dim(step)) + marginal
    return x / _guard(_sum(x, recipe, step), operands, recipe, step) * marginal


def matrix(operands: Operands, recipe: Recipe) -> Tensor:
    x = _logits(operands)
    if recipe.softmax:
        x = x.softmax(recipe.softmax) + _small_numbers(operands, recipe)[-1]
    elif recipe.logits:
        x = x.exp()
    for step in range(recipe.half_steps):
        x = half_step(x, operands, recipe, step)
    return (x.exp() if recipe.exp else x).to(recipe.torch_dtype)


def _vectors(operands: Operands, recipe: Recipe) -> list[Tensor]:
    x = operands.x.float()
    vectors = [torch.full_like(x.narrow(recipe.dim(side), 0, 1), recipe.neutral) for side in (0, 1)]
    levels = [torch.zeros_like(vector) for vector in vectors]
    if operands.start is not None:
        vectors[1] = operands.start.float().unsqueeze(recipe.dim(1))
    for step in range(recipe.half_steps):
        own, marginal = step % 2, _marginal(operands, recipe, step)
        if recipe.log:
            vectors[own] = marginal - (x + vectors[1 - own]).logsumexp(recipe.dim(step), keepdim=True)
        elif recipe.carried:
            total = _sum(rescale(x, levels[0] + levels[1]) * vectors[0] * vectors[1], recipe, step)
            divisor = _guard(total, operands, recipe, step)
            shift = ((vectors[own].frexp().exponent - divisor.frexp().exponent) // 2).float()
            vectors[own], levels[own] = vectors[own] / rescale(divisor, shift) * marginal, levels[own] + shift
        else:
            vectors[own] = marginal / _guard(_sum(x * vectors[1 - own], recipe, step), operands, recipe, step)
    return [vector.squeeze(recipe.dim(at)) for at, vector in enumerate(vectors + levels * recipe.carried)]


def forward(operands: Operands, recipe: Recipe) -> list[Tensor]:
    return _vectors(operands, recipe) if recipe.factored else [matrix(operands, recipe)]


def backward(grads: list[Tensor], operands: Operands, recipe: Recipe) -> list[Tensor | None]:
    """The gradients of `x * scale + bias`, the marginals and the start."""
    given = _logits(operands), *operands[1:4]

    def differentiate() -> list[Tensor | None]:
        leaves = [None if tensor is None else tensor.detach().float().requires_grad_() for tensor in given]
        results = forward(Operands(*leaves)._replace(numbers=operands.numbers), recipe)  # type: ignore[arg-type]
        torch.autograd.backward(results[: len(grads)], grads)
        return [None if leaf is None else leaf.grad for leaf in leaves]

    with ThreadPoolExecutor(1) as thread:  # Within an op, autograd is switched off for the calling thread.
        return thread.submit(differentiate).result()
