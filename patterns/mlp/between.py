"""What may stand between an activation and its down projection: dropout, and then a concatenation."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from ...kernels.mlp.spec import WORD
from ...ops._mlp.projection import Layer
from ..core.calls import call_of
from ..core.candidate import Builder
from ..core.graph import aten, fake, is_visible
from ..core.region import Region


class Between(NamedTuple):
    result: fx.Node
    region: Region
    dropout: float = 0
    before: tuple[fx.Node, ...] = ()  # the concatenation's other parts
    after: tuple[fx.Node, ...] = ()

    @property
    def others(self) -> tuple[fx.Node, ...]:
        return *self.before, *self.after

    def kept(self, graph: Builder, hidden: fx.Node) -> Tensor | None:
        """A bit for each entry. The program's own call draws them, so that a seed gives what it would have."""
        if not self.dropout:
            return None
        shape = graph.numbers(fake(hidden).shape)
        kept = graph.call(F.dropout, graph.full(shape, 1.0).to(fake(hidden).dtype), self.dropout) != 0
        words = graph.call(F.pad, kept.reshape(-1, shape[-1]).int(), (0, -shape[-1] % WORD)).unflatten(1, (-1, WORD))
        places = graph.call(torch.arange, WORD, dtype=torch.int32, device=fake(hidden).device)
        return (words << places).sum(2, dtype=torch.int32)  # type: ignore[no-any-return]

    def split(self, graph: Builder, layer: Layer, width: Any) -> Layer:
        """The other parts meet their columns of the weight in a product of their own."""
        if not self.others:
            return layer
        start = graph.number(sum(fake(node).shape[-1] for node in self.before))
        end, weight = start + graph.number(width), layer.weight
        xs = [graph.tensor(node).reshape(-1, graph.number(fake(node).shape[-1])) for node in self.others]
        weights = [weight[:, :start]] * bool(self.before) + [weight[:, end:]] * bool(self.after)
        other_x, other_weight = (torch.cat(parts, 1) if len(parts) > 1 else parts[0] for parts in (xs, weights))
        return layer._replace(weight=weight[:, start:end], other_x=other_x, other_weight=other_weight)


def _rate(call: fx.Node) -> Any:
    """Of a dropout that is on, and not in place."""
    if call.target not in (F.dropout, torch.dropout):
        return None
    given = dict(zip(("input", "p", "training", "inplace"), call.args, strict=False)) | dict(call.kwargs)
    is_on = given.get("training", given.get("train", True)) is True and not given.get("inplace")
    return given.get("p", 0.5) if is_on else None


def between(hidden: fx.Node) -> Between:
    found, calls = Between(hidden, Region()), {call_of(user) for user in hidden.users}
    if len(calls) == 1 and isinstance(rate := _rate((call := calls.pop()).node), float) and 0 < rate < 1:
        result = next(filter(is_visible, call.aten), None)
        found = found if result is None else Between(result, Region(set(call.aten)), rate)
    (joined, *others), last = found.result.users or [hidden], found.result
    if others or joined.target is not aten.cat.default:
        return found
    parts: Any = joined.args[0]
    alike = all((fake(it).dtype, fake(it).ndim) == (fake(last).dtype, fake(last).ndim) for it in parts)
    if not alike or parts.count(last) > 1 or joined.args[1] not in (-1, fake(last).ndim - 1):
        return found
    at = parts.index(last)
    return Between(joined, found.region | Region({joined}), found.dropout, tuple(parts[:at]), tuple(parts[at + 1 :]))
