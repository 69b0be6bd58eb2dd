"""The Sinkhorn op in plain PyTorch, for devices without Triton. It is also the kernels' specification."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from .spec import DAMPINGS, OFFSET, Operands, Spec


def _small_numbers(operands: Operands, spec: Spec) -> Sequence[Any]:
    return spec.small_numbers if operands.numbers is None else operands.numbers  # type: ignore[return-value]


def _guard(total: Tensor, operands: Operands, spec: Spec, step: int) -> Tensor:
    numbers, at = _small_numbers(operands, spec), step % 2 * 2
    return total.clamp_min(numbers[at + 1]) if spec.sides[step % 2].clamps else total + numbers[at]  # type: ignore[no-any-return]


def _marginal(operands: Operands, spec: Spec, step: int) -> Tensor | float:
    given, constant = operands.second if step % 2 else operands.first, spec.sides[step % 2].constant
    if given is None:
        return constant
    vector: Tensor = torch.atleast_1d(given.float()).unsqueeze(spec.dim(step))
    return vector + constant if spec.log else vector * constant


def _sum(x: Tensor, spec: Spec, step: int) -> Tensor:
    return (x.abs() if spec.absolute else x).sum(spec.dim(step), keepdim=True)


def rescale(x: Tensor, level: Tensor) -> Tensor:
    """`x * 4**level`, exactly. Each half of the power is finite, so that 0 stays 0."""
    half = level.clamp_max(127.0).exp2()
    return x * half * half


def _logits(operands: Operands) -> Tensor:
    x = operands.x.float() if operands.scale is None else operands.x.float() * operands.scale
    return x if operands.bias is None else x + operands.bias


def half_step(x: Tensor, operands: Operands, spec: Spec, step: int) -> Tensor:
    marginal = _marginal(operands, spec, step)
    if spec.log:
        return x.log_softmax(spec.dim(step)) + marginal
    return x / _guard(_sum(x, spec, step), operands, spec, step) * marginal


def matrix(operands: Operands, spec: Spec) -> Tensor:
    x = _logits(operands)
    if spec.softmax:
        x = x.softmax(spec.softmax) + _small_numbers(operands, spec)[OFFSET]
    elif spec.logits:
        x = x.exp()
    for step in range(spec.half_steps):
        x = half_step(x, operands, spec, step)
    return (x.exp() if spec.exp else x).to(spec.torch_dtype)


def _vectors(operands: Operands, spec: Spec) -> list[Tensor]:
    x = operands.x.float()
    vectors = [torch.full_like(x.narrow(spec.dim(side), 0, 1), spec.neutral) for side in (0, 1)]
    levels, sums = [torch.zeros_like(vector) for vector in vectors], list(vectors)
    if operands.start is not None:
        vectors[1] = operands.start.float().unsqueeze(spec.dim(1))
    for step in range(spec.half_steps):
        own, marginal = step % 2, _marginal(operands, spec, step)
        damping = _small_numbers(operands, spec)[DAMPINGS + own] if spec.damped else 1.0
        if spec.log:
            sums[own] = (x + vectors[1 - own]).logsumexp(spec.dim(step), keepdim=True)
            vectors[own] = marginal - damping * sums[own]
        elif spec.carried:
            total = _sum(rescale(x, levels[0] + levels[1]) * vectors[0] * vectors[1], spec, step)
            divisor = _guard(total, operands, spec, step)
            shift = ((vectors[own].frexp().exponent - divisor.frexp().exponent) // 2).float()
            vectors[own], levels[own] = vectors[own] / rescale(divisor, shift) * marginal, levels[own] + shift
        else:
            sums[own] = _sum(x * vectors[1 - own], spec, step)
            vectors[own] = marginal / _guard(sums[own], operands, spec, step) ** damping
    results = vectors + levels * spec.carried if spec.matrix else sums
    return [vector.squeeze(spec.dim(at)) for at, vector in enumerate(results)]


def _results(operands: Operands, spec: Spec) -> list[Tensor]:
    return _vectors(operands, spec) if spec.factored else [matrix(operands, spec)]


def forward(operands: Operands, spec: Spec, out: Sequence[Tensor]) -> None:
    for tensor, result in zip(out, _results(operands, spec), strict=False):
        tensor.copy_(result)


def backward(operands: Operands, grads: Sequence[Tensor], spec: Spec, out: Sequence[Tensor | None]) -> None:
    """The gradients of `x * scale + bias`, the marginals and the start."""
    given = _logits(operands), operands.first, operands.second, operands.start

    def differentiate() -> list[Any]:
        leaves: list[Any] = [None if tensor is None else tensor.detach().float().requires_grad_() for tensor in given]
        results = _results(Operands(*leaves)._replace(numbers=operands.numbers), spec)
        torch.autograd.backward(results[: len(grads)], grads)
        return leaves

    with ThreadPoolExecutor(1) as thread:  # Within an op, autograd is switched off for the calling thread.
        for tensor, leaf in zip(out, thread.submit(differentiate).result(), strict=True):
            if tensor is not None:
                tensor.copy_(0.0 if leaf.grad is None else leaf.grad)  # The last sums do not read the last marginal.
