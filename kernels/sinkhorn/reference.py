"""The Sinkhorn op in plain PyTorch, for devices without Triton. It is also the kernels' specification."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from .spec import DAMPINGS, OFFSET, TOLERANCE, Operands, Spec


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


def _beginning(operands: Operands, spec: Spec) -> Tensor:
    x = _logits(operands)
    if spec.softmax:
        x = x.softmax(spec.softmax) + _small_numbers(operands, spec)[OFFSET]
    return x.exp() if spec.logits and not spec.softmax else x


def _counts(operands: Operands, spec: Spec) -> Tensor:
    """The half-steps that each matrix takes before it stops."""
    x, tolerance = _beginning(operands, spec), _small_numbers(operands, spec)[TOLERANCE]
    if operands.start is not None:
        start = operands.start.float().unsqueeze(spec.dim(1))
        x = x + start if spec.log else x * start
    marginal = torch.as_tensor(_marginal(operands, spec, 0))
    counts = torch.full(x.shape[:-2], spec.half_steps, dtype=torch.int32, device=x.device)
    for taken in range(2, spec.half_steps, 2):
        x = half_step(half_step(x, operands, spec, 0), operands, spec, 1)
        excess = _sum(x.exp(), spec, 0) - marginal.exp() if spec.log else _sum(x, spec, 0) - marginal
        within = torch.linalg.vector_norm(excess, dim=(-2, -1)) <= tolerance
        counts = counts.where(~within, counts.clamp_max(taken - spec.half_steps % 2))
        if x.is_cpu and (counts < spec.half_steps).all():
            break
    return counts


def _steps(spec: Spec, counts: Tensor | None) -> range:
    """Only the CPU can skip what no matrix takes without waiting."""
    return range(int(counts.max()) if counts is not None and counts.is_cpu else spec.half_steps)


def _if_taken(step: int, counts: Tensor | None, after: Tensor, before: Tensor) -> Tensor:
    return after if counts is None else after.where(step < counts[..., None, None], before)


def matrix(operands: Operands, spec: Spec, counts: Tensor | None = None) -> Tensor:
    x = _beginning(operands, spec)
    for step in _steps(spec, counts):
        x = _if_taken(step, counts, half_step(x, operands, spec, step), x)
    return (x.exp() if spec.exp else x).to(spec.torch_dtype)


def _vectors(operands: Operands, spec: Spec, counts: Tensor | None) -> list[Tensor]:
    x = operands.x.float()
    vectors = [torch.full_like(x.narrow(spec.dim(side), 0, 1), spec.neutral) for side in (0, 1)]
    levels, sums = [torch.zeros_like(vector) for vector in vectors], list(vectors)
    if operands.start is not None:
        vectors[1] = operands.start.float().unsqueeze(spec.dim(1))
    for step in _steps(spec, counts):
        own, marginal = step % 2, _marginal(operands, spec, step)
        damping = _small_numbers(operands, spec)[DAMPINGS + own] if spec.damped else 1.0
        if spec.log:
            sums[own] = (x + vectors[1 - own]).logsumexp(spec.dim(step), keepdim=True)
            vectors[own] = _if_taken(step, counts, marginal - damping * sums[own], vectors[own])
        elif spec.carried:
            total = _sum(rescale(x, levels[0] + levels[1]) * vectors[0] * vectors[1], spec, step)
            divisor = _guard(total, operands, spec, step)
            shift = ((vectors[own].frexp().exponent - divisor.frexp().exponent) // 2).float()
            vectors[own] = _if_taken(step, counts, vectors[own] / rescale(divisor, shift) * marginal, vectors[own])
            levels[own] = _if_taken(step, counts, levels[own] + shift, levels[own])
        else:
            sums[own] = _sum(x * vectors[1 - own], spec, step)
            vectors[own] = marginal / _guard(sums[own], operands, spec, step) ** damping
    results = vectors + levels * spec.carried if spec.matrix else sums
    return [vector.squeeze(spec.dim(at)) for at, vector in enumerate(results)]


def _results(operands: Operands, spec: Spec, counts: Tensor | None) -> list[Tensor]:
    return _vectors(operands, spec, counts) if spec.factored else [matrix(operands, spec, counts)]


def forward(operands: Operands, spec: Spec, out: Sequence[Tensor], counts: Tensor | None) -> None:
    if counts is not None:
        counts.copy_(_counts(operands, spec))
    for tensor, result in zip(out, _results(operands, spec, counts), strict=False):
        tensor.copy_(result)


def backward(
    operands: Operands, grads: Sequence[Tensor], spec: Spec, out: Sequence[Tensor | None], counts: Tensor | None
) -> None:
    """The gradients of `x * scale + bias`, the marginals and the start."""
    given = _logits(operands), operands.first, operands.second, operands.start

    def differentiate() -> list[Any]:
        leaves: list[Any] = [None if tensor is None else tensor.detach().float().requires_grad_() for tensor in given]
        results = _results(Operands(*leaves)._replace(numbers=operands.numbers), spec, counts)
        torch.autograd.backward(results[: len(grads)], grads)
        return leaves

    with ThreadPoolExecutor(1) as thread:  # Within an op, autograd is switched off for the calling thread.
        for tensor, leaf in zip(out, thread.submit(differentiate).result(), strict=True):
            if tensor is not None:
                tensor.copy_(torch.zeros(()) if leaf.grad is None else leaf.grad)  # A last marginal has no reader.
