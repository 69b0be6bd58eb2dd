"""Operands for the tiled Sinkhorn op, and the loop that it stands for."""

import math

import torch

from inductor_ext.kernels.sinkhorn.tiled.spec import Operands, Spec, Wanted
from inductor_ext.ops._sinkhorn.tiled import run

from . import DEVICE

FORMULAS = {
    "": lambda t, n: t,
    "clamp_min(t, 0, 1)": lambda t, n: t.clamp_min(0),
    "sqrt(t + n1)": lambda t, n: (t + n[1]).sqrt(),
    "exp(-t / n0)": lambda t, n: (-t / n[0]).exp(),
}


def operands_for(spec, batch, rows, columns, features=3, wanted=Wanted._fields, scale=-10.0, device=DEVICE):
    """Squared distances between clouds of about unit size. Only the `wanted` operands require a gradient."""
    x, y = (torch.randn(batch, lines, features, device=device) / features**0.5 for lines in (rows, columns))
    if spec.source == "stored":
        source = torch.cdist(x, y).square(), None, None, None
    elif spec.source == "product":
        source = -2 * x, y, x.square().sum(2), y.square().sum(2)
    else:
        source = x, y, None, None
    shapes = (batch, columns), (batch, spec.steps_of(0), rows), (batch, spec.steps_of(1), columns)
    masses = [(torch.rand(shape, device=device) + 0.5) / shape[-1] for shape in shapes]
    steps = torch.tensor([[scale, 1.0, 0.0, -math.inf]] * spec.half_steps, device=device)
    numbers = torch.tensor([0.5, 0.01], device=device)
    operands = Operands(*source, *(mass.log() if spec.log else mass for mass in masses), steps, numbers)
    unread = ("row_marginals", "column_marginals")[spec.half_steps - 1 :]
    for name in wanted:
        if name not in unread and (tensor := getattr(operands, name)) is not None:
            tensor.requires_grad_()
    return operands


def _matrix(operands, spec):
    x, y = operands.x, operands.y
    if spec.source == "stored":
        t = x.to(operands.steps.dtype)
    elif spec.source == "distance":
        t = (x[:, :, None] - y[:, None]).square().sum(3)
    else:
        t = x @ y.mT
        t = t if operands.row_terms is None else t + operands.row_terms[:, :, None]
        t = t if operands.column_terms is None else t + operands.column_terms[:, None]
    return FORMULAS[spec.formula](t, operands.numbers)


def written_out(spec: Spec):
    """The loop, in the operands' dtype."""

    def loop(*given):
        operands, sums = Operands(*given), ([], [])
        matrix, vector = _matrix(operands, spec), operands.start
        vector = matrix.new_full(operands.sizes[::2], spec.neutral) if vector is None else vector
        for step, (scale, power, addend, floor) in enumerate(operands.steps):
            total = (scale * matrix + vector[:, None]).logsumexp(2) if spec.log else (matrix * vector[:, None]).sum(2)
            sums[step % 2].append(total)
            marginals, matrix = operands.marginals[step % 2], matrix.mT
            marginal = spec.neutral if marginals is None else marginals[:, step // 2]
            vector = marginal - power * total if spec.log else marginal / (total + addend).clamp_min(floor) ** power
        return [torch.stack(side, 1) for side in sums if side]

    return loop


def fused(spec: Spec):
    return lambda *given: run(Operands(*given), spec)[: spec.half_steps]
