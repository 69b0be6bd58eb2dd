"""The tiled Sinkhorn op in plain PyTorch, for devices without Triton. It is also the kernels' specification."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...formula.evaluation import in_torch
from .spec import Operands, Spec, Upstream, gradient_program, value_program


def _variables(operands: Operands, spec: Spec) -> list[Tensor]:
    """`t` and the numbers."""
    x, y = operands.x, operands.y
    if y is None:
        t = x.float()
    elif spec.source == "distance":
        t = x.new_zeros(operands.sizes)
        for a, b in zip(x.unbind(2), y.unbind(2), strict=True):
            t += (a[:, :, None] - b[:, None, :]).square()
    else:
        t = x @ y.mT
        for terms, dim in ((operands.row_terms, 2), (operands.column_terms, 1)):
            t = t if terms is None else t + terms.unsqueeze(dim)
    return [t, *(() if operands.numbers is None else operands.numbers)]


def _matrix(variables: Sequence[Tensor], spec: Spec) -> Tensor:
    t = variables[0]
    return in_torch(value_program(spec, len(variables) - 1), variables, t)[0].expand_as(t)


def _vector(operands: Operands, spec: Spec, sums: Sequence[Tensor], step: int) -> Tensor:
    """What half-step `step` makes. The start counts as that of half-step -1."""
    if step < 0:
        neutral = operands.steps.new_full(operands.sizes[::2], spec.neutral)
        return neutral if operands.start is None else operands.start
    total, marginals = sums[step % 2][:, step // 2], operands.marginals[step % 2]
    marginal = spec.neutral if marginals is None else marginals[:, step // 2]
    _, power, addend, floor = operands.steps[step]
    return marginal - power * total if spec.log else marginal / (total + addend).clamp_min(floor) ** power


def _facing(matrix: Tensor, step: int) -> Tensor:
    return matrix.mT if step % 2 else matrix


def forward(operands: Operands, spec: Spec, sums: Sequence[Tensor]) -> None:
    with torch.autocast(operands.x.device.type, enabled=False):
        matrix = _matrix(_variables(operands, spec), spec)
    for step in range(spec.half_steps):
        k, v = _facing(matrix, step), _vector(operands, spec, sums, step - 1)[:, None]
        total = (operands.steps[step, 0] * k + v).logsumexp(2) if spec.log else (k * v).sum(2)
        sums[step % 2][:, step // 2] = total


def _through_vector(operands: Operands, spec: Spec, sums: Sequence[Tensor], step: int, grad: Tensor) -> list[Tensor]:
    """From the gradient of a half-step's vector, those of its sums and its marginal."""
    _, power, addend, floor = operands.steps[step]
    if spec.log:
        return [-power * grad, grad]
    total = sums[step % 2][:, step // 2] + addend
    through = -power * grad * (_vector(operands, spec, sums, step) / total)
    return [through.masked_fill(total < floor, 0.0), grad / total.clamp_min(floor) ** power]


def _of_source(operands: Operands, spec: Spec, grad: Tensor) -> list[Tensor | None]:
    """From the gradient of `t`, those of the points and the terms."""
    x, y = operands.x, operands.y
    if y is None:
        return [grad, None, None, None]
    if spec.source == "product":
        return [grad @ y, grad.mT @ x, grad.sum(2), grad.sum(1)]
    dx, dy = torch.empty_like(x), torch.empty_like(y)
    for at in range(x.shape[2]):
        pulls = 2 * grad * (x[:, :, None, at] - y[:, None, :, at])
        dx[..., at], dy[..., at] = pulls.sum(2), -pulls.sum(1)
    return [dx, dy, None, None]


def _gradients(operands: Operands, upstream: Upstream, spec: Spec) -> list[Any]:
    sums, grads, variables = upstream[:2], upstream[2:], _variables(operands, spec)
    matrix = _matrix(variables, spec)
    of_matrix, of_marginals, of_vector = torch.zeros_like(matrix), [torch.zeros_like(it) for it in sums], None
    for step in reversed(range(spec.half_steps)):
        side, at, scale = step % 2, step // 2, operands.steps[step, 0]
        k, v, weight = _facing(matrix, step), _vector(operands, spec, sums, step - 1)[:, None], grads[side][:, at]
        if of_vector is not None:
            through, of_marginals[side][:, at] = _through_vector(operands, spec, sums, step, of_vector)
            weight = weight + through
        if spec.log:
            total = sums[side][:, at, :, None]
            shares = weight[:, :, None] * (scale * k + v - total.masked_fill(total == -math.inf, 0.0)).exp()
            of_vector, part = shares.sum(1), scale * shares
        else:
            of_vector, part = (weight[:, :, None] * k).sum(1), weight[:, :, None] * v
        of_matrix += _facing(part, step)
    _, of_t = in_torch(gradient_program(spec, operands.number_count), [*variables, of_matrix], of_matrix)
    return [*_of_source(operands, spec, of_t.expand_as(matrix)), of_vector, *of_marginals]


def backward(operands: Operands, upstream: Upstream, spec: Spec, out: Sequence[Tensor | None]) -> None:
    with torch.autocast(operands.x.device.type, enabled=False):
        for tensor, grad in zip(out, _gradients(operands, upstream, spec), strict=True):
            if tensor is not None:
                tensor.copy_(grad)
