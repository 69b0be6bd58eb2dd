"""The linear layer that makes the logits, with the adapters that are added to it."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, fx

from ..core.calls import call_of
from ..core.candidate import Builder
from ..core.graph import fake, is_visible, known_equal
from ..core.lift import Lifted, Lifter
from ..core.linear import Linear, is_row_vector, match_linear
from ..core.low_rank import LowRank, depth_of, is_thin, scales_in
from ..core.region import Region
from ..core.view import View
from . import sharding
from .layouts import Layout
from .paths import is_product


class Layer(NamedTuple):
    result: fx.Node  # the product, or its sum with the adapters'
    linear: Linear
    adapters: tuple[LowRank, ...]
    region: Region
    pieces: dict[fx.Node, Layout] | None = None  # the products that share out the rows of `x`, if there are several

    @property
    def lefts(self) -> list[fx.Node]:
        return [self.linear.x, *(it.expand.x for it in self.adapters)]

    @property
    def rights(self) -> list[fx.Node]:
        return [self.linear.weight, *(it.expand.weight for it in self.adapters)]

    def widened(self, graph: Builder, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """`x` beside the adapters' thin tensors, and their further columns of the weight."""
        if not self.adapters:
            return x, None
        lows = [it.given(graph).to(self.linear.dtype) for it in self.adapters]
        expand = torch.cat([it.expansion(graph).to(self.linear.dtype) for it in self.adapters], 1)
        return torch.cat([x.reshape(-1, graph.number(fake(self.linear.x).shape[-1])), *lows], 1), expand


def _lifted(node: fx.Node) -> Lifted | None:
    """Back to products, and to vectors."""
    return Lifter(lambda given: is_product(given) or (is_visible(given) and fake(given).ndim == 1))(node)


def _is_bias(view: View, result: fx.Node) -> bool:
    columns, spans = fake(result).shape[-1], view.entries and view.entries.spans
    return (
        fake(view.base).ndim == 1
        and is_row_vector(view.base, columns)
        and known_equal(spans and spans[1:], [(0, columns, 1)])
    )


def _adapted(node: fx.Node) -> Layer | None:
    lifted = _lifted(node)
    if lifted is None or lifted.detached or not is_visible(node) or len(lifted.leaves) < 2:
        return None
    views, scales, region = lifted.leaves, scales_in(lifted.formula, lifted.region.numbers), lifted.region | Region()
    columns, terms = fake(node).shape[-1], []
    if not scales or scales.keys() != views.keys():
        return None
    biases = [leaf for leaf, view in views.items() if not scales[leaf] and _is_bias(view, node)][:1]
    for leaf, view in ((leaf, view) for leaf, view in views.items() if leaf not in biases):
        fits = is_product(view.base) and view.keeps_order and known_equal(fake(view.base).shape[-1], columns)
        if not fits or isinstance(linear := match_linear(region, view.base), str) or sharding.ranks(linear):
            return None
        terms.append(LowRank(linear, scales[leaf]))
    base, *adapters = sorted(terms, key=lambda term: -depth_of(term.expand))
    linear = replace(base.expand, bias=views[biases[0]].base) if biases else base.expand
    fits = all(is_thin(it.expand, linear, columns) and not it.unsupported(linear.dtype) for it in adapters)
    fits = fits and len({call_of(it).modes.grad for it in region.nodes}) == 1
    if not (adapters and fits) or base.scale or (biases and base.expand.bias) or region.is_read_before(node):
        return None
    return Layer(node, linear, tuple(adapters), Region(region.nodes, region.assumptions))


def sum_after(product: fx.Node) -> fx.Node:
    """The last node that is an adapted layer's result, whether the product is the layer's or an adapter's."""
    node, result, is_linear = product, product, True
    while len(node.users) == 1 and is_linear:
        (node,) = node.users
        lifted = _lifted(node)
        is_linear = lifted is not None and scales_in(lifted.formula, lifted.region.numbers) is not None
        if is_linear and len(node.all_input_nodes) > 1 and _adapted(node) is not None:
            result = node
    return result


def layer_at(result: fx.Node) -> Layer | str:
    """Or why it is none."""
    if not is_product(result):
        return _adapted(result) or "the logits are no linear layer's"
    linear = match_linear(region := Region(), result, scaled=True)
    return linear if isinstance(linear, str) else sharding.unsupported(linear) or Layer(result, linear, (), region)
