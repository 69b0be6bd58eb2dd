"""How a head's DTensors lie on their mesh."""

from typing import Any

from torch import fx

from ... import _private
from ..core.graph import fake, size_hint
from ..core.linear import Linear


def placements_of(node: fx.Node) -> tuple[Any, ...]:
    """Empty for a plain tensor."""
    tensor: Any = fake(node)
    return tuple(tensor.placements) if _private.is_dtensor(tensor) else ()


def is_whole(node: fx.Node) -> bool:
    """Whether every rank holds all of a tensor."""
    return all(placement.is_replicate() for placement in placements_of(node))


def ranks(linear: Linear) -> int:
    """How many share the weight, or 0 if it is a plain tensor."""
    weight: Any = fake(linear.weight)
    return int(weight.device_mesh.size()) if placements_of(linear.weight) else 0


def unsupported(linear: Linear) -> str | None:
    """Why the op cannot take these operands."""
    of_x, of_weight = placements_of(linear.x), placements_of(linear.weight)
    if not (of_x or of_weight):
        return None
    from torch.distributed.tensor import Shard

    axis = int(linear.transposed)
    if not (len(of_x) == len(of_weight) == 1 and type(of_weight[0]) is Shard and of_weight[0].dim % 2 == axis):
        return f"a DTensor head must be sharded over the vocabulary on a mesh of one axis, not placed as {of_weight}"
    vocabulary, sharers = size_hint(fake(linear.weight).shape[axis]) or 0, ranks(linear)
    return "a rank has no part of the vocabulary" if -(-vocabulary // sharers) * (sharers - 1) >= vocabulary else None
