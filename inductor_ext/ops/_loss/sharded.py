"""The row statistics of a head that is a DTensor, sharded over the vocabulary. AOTAutograd traces through these.

Each rank runs the op on its own columns, and one all-gather of a few numbers a row joins the results. Plain tensors are
the same on every rank, and so are their gradients.
"""

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from ..._private import ASSERT_ON_DEVICE
from ...kernels.loss.spec import Head, Spec
from ...kernels.specs import decode
from .statistics import linear_statistics


def _replicated(tensor: Tensor, mesh: DeviceMesh) -> DTensor:
    return DTensor.from_local(tensor, mesh, [Replicate()], run_check=False)


def replicated_beside(weight: DTensor, tensor: Tensor) -> Tensor:
    return _replicated(tensor, weight.device_mesh)


def _own_columns(vector: Tensor, mesh: DeviceMesh) -> Tensor:
    return _replicated(vector, mesh).redistribute(mesh, [Shard(0)]).to_local()


def _whole(tensor: DTensor) -> Tensor:
    """Every rank adds its columns' part to the gradient."""
    if not tensor.placements[0].is_replicate():
        tensor = tensor.redistribute(tensor.device_mesh, [Replicate()])
    return tensor.to_local(grad_placements=[Partial()])


def _of_every_rank(tensor: Tensor, mesh: DeviceMesh) -> Tensor:
    return DTensor.from_local(tensor[None], mesh, [Shard(0)], run_check=False).full_tensor()


def sharded_statistics(x: DTensor, weight: DTensor, *rest: Tensor | None, spec: str, workspace: int) -> list[Tensor]:
    """`STATISTICS` and the argmax, from the tensors of a `Head`."""
    head, mesh, local = Head(x, weight, *rest), weight.device_mesh, weight.to_local()
    vocabulary, width = weight.shape[0], local.shape[0]
    full_width = (vocabulary + mesh.size() - 1) // mesh.size()
    start = mesh.get_local_rank() * full_width
    bias, class_weight = (None if v is None else _own_columns(v, mesh) for v in (head.bias, head.class_weight))
    scalars = None if head.scalars is None else _whole(_replicated(head.scalars, mesh))
    pick = None
    if head.pick is not None:  # A target outside the vocabulary stays outside, so that every rank raises.
        own = torch.where((head.pick >= start) & (head.pick < start + width), head.pick - start, 0)
        pick = torch.where((head.pick >= 0) & (head.pick < vocabulary), own, head.pick)
    part = Head(_whole(x), local, bias, scalars, None, head.active, pick, class_weight)
    outputs = linear_statistics(part, decoded := decode(Spec, spec), workspace)

    rows = outputs.statistics[0]
    asked = torch.zeros_like(rows) if head.pick is None else head.pick.float()
    asked = asked if head.active is None else asked.where(head.active, -1.0)
    table = _of_every_rank(torch.stack([*outputs.statistics, asked]), mesh)
    tops, log_sums, picks, log_ps, weighted, entropies, questions = table.unbind(1)
    message = "inductor_ext: ranks that share a head's vocabulary must have the same labels and masks"
    ASSERT_ON_DEVICE((questions == asked).all(), message)

    top, leader = tops.detach().max(0)
    masses = tops.detach() - top.where(~top.isinf(), 0.0) + log_sums
    log_sum = masses.logsumexp(0)
    log_shares = masses - log_sum  # of each rank in a row's probability
    picked = log_p = entropy = argmax = torch.zeros_like(rows)
    if head.pick is not None:
        owns = head.pick // full_width == torch.arange(mesh.size(), device=rows.device)[:, None]
        picked, log_p = picks.where(owns, 0.0).sum(0), (log_ps + log_shares).where(owns, 0.0).sum(0)
    if decoded.extras.entropy:
        entropy = (log_shares.exp() * (entropies - log_shares)).sum(0)
    if decoded.extras.argmax:
        argmax = _of_every_rank(outputs.argmax + start, mesh).gather(0, leader[None])[0]
    return [top, log_sum, picked, log_p, weighted.sum(0), entropy, argmax]
