"""The loss in plain PyTorch, a few rows at a time: what `plan.py` computes, for the CPU. It keeps no exponentials."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..formula.evaluation import in_torch
from .spec import Gradients, Head, Results, Spec, programs

TEMPORARIES = 16  # fp32 tensors of a chunk's size that may be alive at once
STRETCH = 512  # of the vocabulary, in one product. With few rows, BLAS adds in one chain, and its error grows.


class _Rows(NamedTuple):
    which: Tensor
    x: Tensor
    z: Tensor
    slopes: list[Tensor]  # of z, by the product and by each scalar


def variables(head: Head, x: Tensor, weight: Tensor) -> list[Tensor]:
    u = x @ weight.T
    return [u if head.bias is None else u.add_(head.bias), *(() if head.scalars is None else head.scalars)]


def _split(head: Head, which: Tensor, budget: int) -> tuple[Tensor, ...]:
    fitting = budget // (4 * TEMPORARIES * max(len(head.weight), 1))
    return torch.split(which, max(min(fitting, len(which) // 4), 1))


def active_chunks(head: Head, budget: int) -> tuple[Tensor, ...]:
    every = torch.arange(len(head.x), device=head.x.device)
    return _split(head, every if head.active is None else every[head.active], budget)


def _active_rows(head: Head, spec: Spec, weight: Tensor, budget: int) -> Iterator[_Rows]:
    for which in active_chunks(head, budget):
        x = head.x[which].float()
        by_row = () if head.by_row is None else head.by_row[:, which, None]
        operands = [*variables(head, x, weight), *by_row, *(() if head.by_column is None else head.by_column)]
        z, *slopes = in_torch(programs(head, spec).transform, operands, x)
        yield _Rows(which, x, z, slopes)


def _guarded(spec: Spec, log_p: Tensor) -> Tensor:
    return log_p.where(log_p != -torch.inf, 0.0) if spec.guarded else log_p


def _statistics(head: Head, spec: Spec, rows: _Rows) -> Tensor:
    z = rows.z
    top = z.amax(1) if z.shape[1] else z.new_full((len(z),), -torch.inf)
    shifted = z - top.where(~top.isinf(), 0.0)[:, None]
    log_sum, zeros = shifted.exp().sum(1).log(), torch.zeros_like(top)
    picked, log_p, weighted, entropy = zeros, zeros, zeros, zeros
    if head.pick is not None:
        picked = z.gather(1, head.pick[rows.which, None])[:, 0]
        log_p = picked - top - log_sum
    if spec.extras.weighted:
        weighted = z.sum(1) if head.class_weight is None else z @ head.class_weight
    if spec.extras.entropy:
        log_softmax = shifted - log_sum[:, None]
        entropy = -(log_softmax.exp() * _guarded(spec, log_softmax)).sum(1)
    return torch.stack([top, log_sum, picked, log_p, weighted, entropy])


class Sums:
    def __init__(self, head: Head, spec: Spec, out: Gradients) -> None:
        self.head, self.spec, self._out = head, spec, out
        self.weight = head.weight.float() if head.expand is None else torch.cat([head.weight, head.expand], 1).float()
        pairs: Any = zip(out, head, strict=False)
        self.sums = Gradients(
            *(None if grad is None else like.new_zeros(like.shape, dtype=torch.float32) for grad, like in pairs)
        )

    def add(self, rows: _Rows, statistics: Tensor, grads: Tensor) -> None:
        head = self.head
        top, log_sum, *_, entropy = statistics[..., None]
        _, by_log_sum, by_picked, by_log_p, by_weighted, by_entropy = grads[..., None]
        log_p, soft = rows.z - top.where(~top.isinf(), 0.0) - log_sum, by_log_sum - by_log_p
        if self.spec.extras.entropy:
            soft = soft - (by_entropy * (_guarded(self.spec, log_p) + entropy)).where(by_entropy != 0, 0.0)
        grad = log_p.exp() * soft
        if head.pick is not None:
            grad.scatter_add_(1, head.pick[rows.which, None], by_picked + by_log_p)
        if self.spec.extras.weighted:
            grad += by_weighted if head.class_weight is None else by_weighted * head.class_weight
        self.propagate(rows, grad)

    def propagate(self, rows: _Rows, grad: Tensor) -> None:
        """From the logits' gradient."""
        sums = self.sums
        if sums.scalars is not None:
            sums.scalars.add_(torch.stack([(grad * slope).sum() for slope in rows.slopes[1:]]))
        self.add_product(rows.which, rows.x, grad.mul_(rows.slopes[0]))

    def add_product(self, which: Tensor, x: Tensor, grad: Tensor) -> None:
        """From the product's."""
        sums = self.sums
        if sums.x is not None:
            parts = zip(grad.split(STRETCH, 1), self.weight.split(STRETCH), strict=True)
            sums.x[which] = torch.stack([left @ right for left, right in parts]).sum(0)
        for total, (_, columns) in zip((sums.weight, sums.expand), self.head.weights, strict=False):
            if total is not None:
                total.addmm_(grad.T, x[:, columns])
        if sums.bias is not None:
            sums.bias.add_(grad.sum(0))

    def write_logits(self, program: Any, logits: Tensor, budget: int) -> None:
        head = self.head
        for which in _split(head, torch.arange(len(head.x), device=head.x.device), budget):
            operands = variables(head, head.x[which].float(), self.weight)
            logits[which] = in_torch(program, operands, self.weight)[0].to(logits.dtype)

    def finish(self) -> None:
        for grad, total in zip(self._out, self.sums, strict=True):
            if grad is not None:
                grad.copy_(total.reshape(grad.shape))


def flattened(head: Head) -> Head:
    return head._replace(x=head.x.reshape(math.prod(head.x.shape[:-1]), head.x.shape[-1]))


@torch.autocast("cpu", enabled=False)
def forward(head: Head, spec: Spec, budget: int, results: Results, gradients: Gradients) -> None:
    sums, (_, shown, objective, _) = Sums(head := flattened(head), spec, gradients), programs(head, spec)
    for result in results._replace(logits=None, exponentials=None):
        if result is not None:
            result.zero_()
    for rows in _active_rows(head, spec, sums.weight, budget):
        results.statistics[:, rows.which] = statistics = _statistics(head, spec, rows)
        if results.argmax is not None:
            results.argmax[rows.which] = rows.z.argmax(1)
        if results.column_sums is not None:
            results.column_sums.add_(rows.z.sum(0))
        if objective is not None:
            variables = [*statistics, *(() if head.terms is None else head.terms[:, rows.which])]
            slopes = in_torch(objective, variables, statistics)
            sums.add(rows, statistics, torch.stack([slope.expand(len(rows.x)) for slope in slopes]))
        elif spec.keeps.input_gradient:
            softmax = rows.z.softmax(1)
            if head.pick is not None:
                softmax.scatter_(1, pick := head.pick[rows.which, None], 0.0)
                results.factors[1, rows.which] = rows.slopes[0].expand_as(softmax).gather(1, pick)[:, 0]
            sums.propagate(rows, softmax)
    if results.logits is not None:
        sums.write_logits(shown, results.logits, budget)
    sums.finish()


@torch.autocast("cpu", enabled=False)
def backward(head: Head, grads: Tensor, spec: Spec, budget: int, gradients: Gradients) -> None:
    """The statistics are taken anew: with other rows in a product, BLAS may round the logits differently."""
    sums = Sums(head := flattened(head), spec, gradients)
    for rows in _active_rows(head, spec, sums.weight, budget):
        sums.add(rows, _statistics(head, spec, rows), grads[:, rows.which])
    sums.finish()
