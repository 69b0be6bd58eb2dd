"""What the kernel for small matrices takes in at a loop's ends: `softmax(x * scale + bias) + eps`, or an `exp`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import fx

from ... import _private
from ..core.candidate import Region
from ..core.graph import aten, call, estimate, is_held, is_hidden_cast, named, same, source_of, value
from .scalars import Scalar, scalar_of

_SOFTMAX = call(_private.SOFTMAX, named("x"), named("dim"), named("widens"))
_SOFTMAXES = call(aten.add.Tensor, _SOFTMAX, named("offset"), alpha=1), _SOFTMAX
_BIASED = call(aten.add.Tensor, named("x"), named("other"), alpha=1)
_SCALED = call(aten.mul.Tensor, named("x"), named("other"))


def _absorb(region: Region, found: Region, x: fx.Node) -> fx.Node | None:
    """Add `found` to the region, unless it is needed anyway. Returns what it reads."""
    x = found.skip(x, is_hidden_cast)
    inside = region.nodes | found.nodes
    if not is_held(x) or not value(x).is_floating_point() or any(not inside.issuperset(n.users) for n in found.nodes):
        return None
    region.merge(found)
    return x


def _smaller_operand(region: Region, pattern: _private.PatternExpr, node: fx.Node, most: int) -> tuple[fx.Node, Any]:
    """(x, other) if `node` combines the matrices with a tensor of at most `most` entries, or else (node, None)."""
    found = Region()
    given = found.take(pattern, node) or {}
    pair = [operand for operand in given.values() if isinstance(operand, fx.Node) and is_held(operand)]
    for x, other in (pair, pair[::-1]) if len(pair) == 2 else ():
        small = value(other).is_floating_point() and (estimate(value(other).numel()) or most + 1) <= most
        whole = same(value(x).shape, value(node).shape) and value(other).device == value(x).device
        if small and whole and _absorb(region, found, x):
            return x, other
    return node, None


@dataclass(frozen=True)
class Ends:
    x: fx.Node
    scale: fx.Node | None = None
    bias: fx.Node | None = None
    logits: bool = False  # `exp` stands in place of the softmax
    softmax: int | None = None  # its axis
    offset: Scalar = 0.0
    exp: fx.Node | None = None

    @staticmethod
    def around(region: Region, first: fx.Node, last: fx.Node, dims: Sequence[int], log: bool) -> "Ends":
        """Of the loop from `first` to `last`, which sums over `dims`. Adds their nodes to its region."""
        ends = Ends(first) if log else Ends._positive(region, first, dims)
        if log or ends.logits or ends.softmax is not None:
            entries = estimate(value(first).shape[dims[0]] * value(first).shape[dims[1]]) or 0
            x, bias = _smaller_operand(region, _BIASED, ends.x, entries)
            x, scale = _smaller_operand(region, _SCALED, x, 1)
            ends = replace(ends, x=x, scale=scale, bias=bias)
        user = next(iter(last.users)) if len(last.users) == 1 else None
        if log and user is not None and user.target is aten.exp.default and is_held(user):
            region.nodes.add(user)
            ends = replace(ends, exp=user)
        return ends

    @staticmethod
    def _positive(region: Region, node: fx.Node, dims: Sequence[int]) -> "Ends":
        if node.target is aten.exp.default and (x := _absorb(region, Region({node}), source_of(node))):
            return Ends(x, logits=True)
        for pattern in _SOFTMAXES:
            found = Region()
            if (given := found.take(pattern, node)) is None:
                continue
            dim, offset = given["dim"] % value(node).ndim, scalar_of(given.get("offset", 0.0))
            if dim in dims and offset is not None and (x := _absorb(region, found, given["x"])):
                return Ends(x, softmax=dim, offset=offset)
        return Ends(node)

    @property
    def inputs(self) -> list[fx.Node]:
        return [node for node in (self.x, self.scale, self.bias) if node is not None]

    def describe(self) -> str:
        parts = [name for name in ("scale", "bias", "softmax", "exp") if getattr(self, name) is not None]
        parts += ["exp"] * self.logits
        return f"with {', '.join(parts)}" if parts else ""
