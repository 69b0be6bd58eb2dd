"""A linear layer with adapters that no MLP has taken in, such as attention's."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from ...ops._mlp.projection import projection
from ..core.candidate import Builder, Candidate, Replacement
from ..core.graph import PRODUCTS, summary
from ..core.judge import Judge
from ..core.low_rank import depth_of
from ..core.region import Region
from ..core.rule import RulePass, Search
from . import cost
from .operands import Operand
from .projections import Projections

ADAPTED = RulePass("adapter", family="adapter")


@dataclass
class Adapted(Candidate):
    absorbs_writes = True

    layer: Operand

    def unsupported(self) -> str | None:
        return self.layer.unsupported() or self.lossy_cast(self.dtype)

    def unprofitable(self, judge: Judge) -> str | None:
        return cost.reason_to_leave_adapters(judge, self, self.layer)

    def replace(self, graph: Builder) -> Replacement:
        x = self.layer.linear.input(graph)
        return Replacement({self.output: projection(x, self.layer.layer(graph))})

    @property
    def saved_inputs(self) -> list[fx.Node]:
        return [node for adapter in self.layer.adapters for node in adapter.saved_inputs]

    @property
    def saved_ops(self) -> set[Any]:
        return self.layer.saved_ops

    @property
    def dtype(self) -> torch.dtype:
        return self.layer.linear.dtype

    def describe(self) -> str:
        rank = sum(depth_of(adapter.expand) for adapter in self.layer.adapters)
        return f"a rank of {rank} in the GEMM for {summary(self.output)}"


@ADAPTED.rule(*PRODUCTS)
def find(search: Search, product: fx.Node) -> Iterator[Candidate]:
    """The anchor is the layer's own product."""
    projections = search.once(Projections, search.graph)
    if (base := projections.values.get(product)) is None:
        return
    for node, derived in projections.layers_of(base.first.linear.x):
        layer, region = derived.first, derived.region | Region()
        is_free = search.claimed.isdisjoint(region.nodes) and not region.is_read_before(node)
        if layer.product is product and layer.adapters and is_free:
            yield Adapted(node, (layer.linear.x, *layer.inputs), region, layer)
            return
