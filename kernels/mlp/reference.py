"""The MLP's two steps in plain PyTorch, for tensors that Triton cannot reach."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..formula.evaluation import in_torch
from .spec import WORD, Down, Gradients, Results, Spec, Terms, Up


def _vectors(vectors: Tensor | None) -> tuple[Tensor, ...]:
    return () if vectors is None else vectors.unbind()


def _factors(kept: Tensor | None, like: Tensor) -> Tensor | int:
    columns = torch.arange(like.shape[1], device=like.device)
    return 1 if kept is None else (kept[:, columns // WORD] >> columns % WORD) & 1


def sum_of_products(terms: Terms, out: Tensor) -> None:
    (x, weight), *others = terms.pairs
    torch.mm(x, weight.T, out=out) if terms.bias is None else torch.addmm(terms.bias, x, weight.T, out=out)
    for left, right in others:
        out.addmm_(left, right.T)


def gate(operands: list[Tensor], vectors: Tensor | None, spec: Spec, results: Results) -> None:
    program, operands = spec.programs(operands[0].dtype, vectors).forward, [operand.float() for operand in operands]
    results.hidden.copy_(in_torch(program, [*operands, *_vectors(vectors)], operands[0])[0])
    if results.saved is not None:
        results.saved.copy_(torch.cat(operands, 1))


def forward(up: Up, spec: Spec, results: Results) -> None:
    with torch.autocast(up.x.device.type, enabled=False):
        operands = [F.linear(up.x, *part) for part in zip(*up.parts(spec), strict=True)]
    if up.low is not None and up.expand is not None:
        for operand, expand in zip(operands, spec.unpack(up.expand, 0), strict=True):
            operand.addmm_(up.low, expand.T)
    gate(operands, up.vectors, spec, results)
    results.hidden.mul_(_factors(up.kept, results.hidden))


def backward(down: Down, spec: Spec, outputs: Gradients) -> None:
    packed, hidden, sums = outputs
    with torch.autocast(down.grad.device.type, enabled=False):
        grad = down.grad if down.weight is None else down.grad @ down.weight
    if down.low is not None and down.reduce is not None:
        grad.addmm_(down.low, down.reduce)
    grad = grad.float() * (factors := _factors(down.kept, grad))
    operands = down.saved.float().tensor_split(spec.operands, 1)
    program = spec.programs(packed.dtype, down.vectors).backward
    value, *grads = (t.expand_as(grad) for t in in_torch(program, [*operands, *_vectors(down.vectors), grad], grad))
    if hidden is not None:
        hidden.copy_(value * factors)
    if sums is not None:
        sums.zero_()[:1] = torch.stack([part.sum(0) for part in grads])
    packed.copy_(spec.pack(torch.stack(grads[: spec.operands], 1), 1))  # Last, as it may lie where the operands do.
