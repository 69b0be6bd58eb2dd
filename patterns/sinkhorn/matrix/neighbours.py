"""What the kernel for small matrices takes in around a loop: `softmax(x * scale + bias) + eps`, or an `exp`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import fx

from .... import _private
from ...core.graph import aten, call, fake, is_hidden_cast, is_visible, known_equal, named, size_hint, source_of
from ...core.region import Region
from ..operations import operation_of
from ..scalars import Scalar, scalar_of

_SOFTMAX = call(_private.SOFTMAX, named("x"), named("dim"), named("widens"))
_SOFTMAXES = call(aten.add.Tensor, _SOFTMAX, named("offset"), alpha=1), _SOFTMAX


def _absorb(region: Region, found: Region, x: fx.Node) -> fx.Node | None:
    """Add `found` to the region, unless it is needed anyway. Returns what it reads."""
    x = found.skip(x, is_hidden_cast)
    inside = region.nodes | found.nodes
    if not is_visible(x) or not fake(x).is_floating_point() or any(not inside.issuperset(n.users) for n in found.nodes):
        return None
    region.nodes |= found.nodes
    return x


def _smaller_operand(region: Region, op: str, node: fx.Node, most: int) -> tuple[fx.Node, Any]:
    """(x, other) if `node` combines the matrices with a tensor of at most `most` entries, or else (node, None)."""
    found, operation = Region({node}), operation_of(node)
    pair = [
        operand
        for operand in operation.operands
        if operation.op == op and isinstance(operand, fx.Node) and is_visible(operand)
    ]
    for x, other in (pair, pair[::-1]) if len(pair) == 2 else ():
        small = fake(other).is_floating_point() and (size_hint(fake(other).numel()) or most + 1) <= most
        whole = known_equal(fake(x).shape, fake(node).shape) and fake(other).device == fake(x).device
        if small and whole and _absorb(region, found, x):
            return x, other
    return node, None


@dataclass(frozen=True)
class Neighbours:
    x: fx.Node
    scale: fx.Node | None = None
    bias: fx.Node | None = None
    logits: bool = False  # `exp` stands in place of the softmax
    softmax: int | None = None  # its axis
    offset: Scalar = 0.0
    exp: fx.Node | None = None

    @staticmethod
    def around(region: Region, first: fx.Node, last: fx.Node, dims: Sequence[int], log: bool) -> "Neighbours":
        """Of the loop from `first` to `last`, which sums over `dims`. Adds their nodes to its region."""
        neighbours = Neighbours(first) if log else Neighbours._positive(region, first, dims)
        if log or neighbours.logits or neighbours.softmax is not None:
            entries = size_hint(fake(first).shape[dims[0]] * fake(first).shape[dims[1]]) or 0
            x, bias = _smaller_operand(region, "add", neighbours.x, entries)
            x, scale = _smaller_operand(region, "mul", x, 1)
            neighbours = replace(neighbours, x=x, scale=scale, bias=bias)
        user = next(iter(last.users)) if len(last.users) == 1 else None
        if log and user is not None and user.target is aten.exp.default and is_visible(user):
            region.nodes.add(user)
            neighbours = replace(neighbours, exp=user)
        return neighbours

    @staticmethod
    def _positive(region: Region, node: fx.Node, dims: Sequence[int]) -> "Neighbours":
        if node.target is aten.exp.default and (x := _absorb(region, Region({node}), source_of(node))):
            return Neighbours(x, logits=True)
        for pattern in _SOFTMAXES:
            found = Region()
            if (given := found.take(pattern, node)) is None:
                continue
            dim, offset = given["dim"] % fake(node).ndim, scalar_of(given.get("offset", 0.0))
            if dim in dims and offset is not None and (x := _absorb(region, found, given["x"])):
                return Neighbours(x, softmax=dim, offset=offset)
        return Neighbours(node)

    @property
    def inputs(self) -> list[fx.Node]:
        return [node for node in (self.x, self.scale, self.bias) if node is not None]

    def describe(self) -> str:
        parts = [name for name in ("scale", "bias", "softmax", "exp") if getattr(self, name) is not None]
        parts += ["exp"] * self.logits
        return f"with {', '.join(parts)}" if parts else ""
