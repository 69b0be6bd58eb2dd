"""The experts' ops in plain PyTorch, for tensors that Triton cannot reach."""

import itertools

import torch
from torch import Tensor

from .. import reference as dense
from .. import spec as of_dense
from ..spec import Results, Spec
from .spec import Down, Factors, Gradients, Rows, Terms, Up


def _gathered(rows: Rows) -> Tensor:
    return rows.matrix if rows.indices is None else rows.matrix[rows.indices].masked_fill(rows.indices[:, None] < 0, 0)


def _groups(ends: Tensor) -> list[slice]:
    return list(itertools.starmap(slice, itertools.pairwise([0, *ends.tolist()])))


def _product(x: Tensor, ends: Tensor, weight: Tensor) -> Tensor:
    result = x.new_zeros(len(x), weight.shape[1])
    for rows, own in zip(_groups(ends), weight, strict=True):
        torch.mm(x[rows], own.T, out=result[rows])
    return result


def forward(x: Rows, up: Up, spec: Spec, results: Results) -> None:
    rows = _gathered(x)
    operands = [_product(rows, up.ends, weight) for weight in up.weights]
    for operand, bias in zip(operands, (up.bias, up.other_bias), strict=False):
        if bias is not None:
            operand += bias[up.bias_rows]
    dense.gate(list(spec.unpack(operands[0], 1)) if spec.packed else operands, up.vectors, spec, results)


def backward(grad: Rows, down: Down, spec: Spec, results: Gradients) -> None:
    upstream = _product(_gathered(grad), down.ends, down.weight.mT).float()
    scale, hidden = 1 if down.scale is None else down.scale[:, None], torch.empty_like(upstream)
    given = of_dense.Down(upstream * scale, None, down.saved, down.vectors)
    dense.backward(given, spec, of_dense.Gradients(results.packed, hidden, None))
    results.packed[down.ends[-1] :] = 0
    if results.hidden is not None:
        results.hidden.copy_(hidden * scale)
    if results.dots is not None:
        results.dots.zero_()[:1] = (upstream * hidden).sum(1)


def sum_of_products(terms: Terms, out: Tensor) -> None:
    out[...] = sum(_product(x, terms.ends, weight) for x, weight in terms.pairs)


def weight_gradient(factors: Factors, out: Tensor) -> None:
    left, right = map(_gathered, factors.sides)
    for rows, own in zip(_groups(factors.ends), out, strict=True):
        torch.mm(left[rows].T, right[rows], out=own)
