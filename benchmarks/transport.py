"""Optimal transport as its users write it, in fp32: potentials that carry eps, on points or on a cost."""

import math

import torch
from torch import Tensor

from .workload import Function, Workload, installed, normal

EPS, ITERATIONS = 0.1, 10
FORMS = ("plain", "differences", "annealed", "unbalanced", "masked")


def _dual(cost: Tensor, form: str, hidden: Tensor | None = None) -> Tensor:
    if form not in FORMS:
        raise ValueError(f"the form of a transport problem must be one of {', '.join(FORMS)}, not {form!r}")

    def softmin(potential: Tensor, dim: int, eps: float) -> Tensor:
        logits = (potential.unsqueeze(-3 - dim) - cost) / eps - math.log(cost.shape[dim])
        logits = logits if hidden is None else logits.masked_fill(hidden, -1e9)
        return -eps * (1 / (1 + eps) if form == "unbalanced" else 1) * logits.logsumexp(dim)

    g = cost.new_zeros(cost[..., 0, :].shape)
    for left in reversed(range(ITERATIONS)):
        eps = EPS * (1.5**left if form == "annealed" else 1)
        f = softmin(g, -1, eps)
        g = softmin(f, -2, eps)
    return f.mean() + g.mean()


def _flash(tf32: bool) -> Function:
    """Its cost is the same, and its gradient is that of the fixed point."""
    from flash_sinkhorn import SamplesLoss

    options = {"use_epsilon_scaling": False, "debias": False, "normalize": False}
    return SamplesLoss(backend="alternating", eps=EPS, n_iters=ITERATIONS, allow_tf32=tf32, **options)


def clouds(points: int, features: int, form: str = "plain") -> Workload:
    """The first cloud is trained."""

    def plain(x: Tensor, y: Tensor) -> Tensor:
        return _dual((x[:, None] - y).square().sum(-1) if form == "differences" else torch.cdist(x, y).square(), form)

    x, y = (normal(points, features, std=features**-0.5, dtype=torch.float32, grad=grad) for grad in (True, False))
    usable = installed("flash_sinkhorn") and form != "annealed"
    return Workload(plain, (x, y), peers={"flash": _flash(False), "flash-tf32": _flash(True)} if usable else {})


def costs(batch: int, rows: int, columns: int, form: str = "plain") -> Workload:
    hidden = torch.rand(rows, columns) < 0.3 if form == "masked" else None
    return Workload(lambda cost: _dual(cost, form, hidden), (torch.rand(batch, rows, columns).requires_grad_(),))
