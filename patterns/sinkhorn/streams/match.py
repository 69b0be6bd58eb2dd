"""A candidate for each pass over a hyper-connection's streams. Any of them can be taken without the others."""

import functools
import itertools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from ....kernels.sinkhorn.streams.spec import Combined, Spec
from ....ops._sinkhorn.streams import autograd, passes
from ...core.calls import SAVED
from ...core.candidate import Builder, Candidate, Replacement
from ...core.graph import ALL_PRODUCTS, aten, fake, is_cast, is_visible, name_of_dtype, size_hint, summary
from ...core.judge import Judge
from ...core.region import Region
from ...core.rule import RulePass, Search
from ...core.view import view_of
from . import combinations, cost, projections
from .combinations import Combination
from .layouts import Layout
from .projections import Projection
from .sites import Site, sites_in

STREAMS = RulePass("streams", family="streams")


def _with_gaps(graph: Builder, result: Tensor, like: Tensor) -> Tensor:
    """If `like` is a slice of a larger tensor, give `result` its strides, as the splice does for dense ones."""
    extent = 1 + sum((size - 1) * stride for size, stride in zip(like.shape, like.stride(), strict=True))
    if size_hint(extent) == size_hint(like.numel()):
        return result
    shape, strides = graph.numbers(like.shape), graph.numbers(like.stride())
    return result.new_empty_strided(shape, strides).copy_(result.reshape(shape))


@dataclass
class _Pass(Candidate):
    site: Site

    def unsupported(self) -> str | None:
        products = (node for node in self.region.nodes if node.target in ALL_PRODUCTS)
        kept = {torch.float32, *(fake(node).dtype for node in (self.site.x, *self.outputs, *products))}
        others = {fake(node).dtype for node in self.region.nodes if is_cast(node) and is_visible(node)} - kept
        return f"the pattern casts from {self.dtype} to {min(map(str, others))} on the way" if others else None

    def unprofitable(self, judge: Judge) -> str | None:
        return cost.reason_to_decline(judge, self.region, self.site, self.needs_grad)

    @property
    def subject(self) -> fx.Node:
        return self.site.x

    @property
    def saved_inputs(self) -> Sequence[fx.Node]:
        """Where the program copies the streams, stock may save that copy in their place."""
        copies = (node for node in self.region.nodes if node.target is aten.clone.default and is_visible(node))
        return [self.site.x] * any(view_of(node, lambda it: it is self.site.x).base is self.site.x for node in copies)

    def _streams(self, graph: Builder) -> Tensor:
        return graph.tensor(self.site.x).reshape(graph.numbers(self.site.layout))

    def _source(self, graph: Builder, first: int, weight: Tensor | None, spec: Spec) -> Any:
        """With carriers for the combinations from `first` on."""
        carried = self.site.combinations[first : first + autograd.CARRIED] if self._carries else []
        results = [(size_hint(it.outputs) or 0, name_of_dtype(fake(it.node).dtype)) for it in carried]
        return autograd.source(self._streams(graph), weight, results, spec)

    @property
    def _carries(self) -> bool:
        return self.needs_grad and fake(self.site.x).requires_grad

    def _saved(self, op: Any) -> set[Any]:
        return {op} if any(node.meta.get(SAVED) for node in self.region.nodes) else set()


@dataclass
class Project(_Pass):
    projection: Projection

    @staticmethod
    def of(site: Site, projection: Projection) -> "Project":
        layers, squares = projection
        region = functools.reduce(operator.or_, [it.region for it in layers] + [it.region for it in squares], Region())
        output = min([layer.output for layer in layers] + [it.node for it in squares])
        return Project(output, (site.x, *(it for layer in layers for it in layer.inputs)), region, site, projection)

    @property
    def outputs(self) -> Sequence[fx.Node]:
        return [layer.output for layer in self.projection.layers] + [it.node for it in self.projection.squares]

    @property
    def saved_inputs(self) -> Sequence[fx.Node]:
        """Stock saves a weight only for the streams' gradient."""
        return [*super().saved_inputs, *(() if self._carries else self.inputs[1:])]

    def replace(self, graph: Builder) -> Replacement:
        layers, weights = self.projection.layers, [layer.scaled_weight(graph) for layer in self.projection.layers]
        exact = any(fake(node).dtype == torch.float32 for node in self.outputs)
        spec = Spec(joint=layers[0].norm.rows.joint, exact=exact)
        weight = weights[0] if len(weights) == 1 else graph.call(torch.cat, weights, 1)
        (products, squares), carriers = self._source(graph, 0, weight, spec)
        if carriers:
            graph.shared((self.site, 0), lambda: carriers)
        values = {it.node: it.rows.layout.arranged(graph, it.value(graph, squares)) for it in self.projection.squares}
        for layer, start in zip(layers, itertools.accumulate([0, *(it.features for it in layers)]), strict=False):
            own = products.narrow(2, graph.number(start), graph.number(layer.features))
            values[layer.output] = layer.value(graph, own, squares)
        return Replacement(values)

    @property
    def saved_ops(self) -> set[Any]:
        return self._saved(passes.streams_project)

    def saved_bytes(self) -> int:
        return cost.saved_bytes(self.site) * self.needs_grad

    def describe(self) -> str:
        features = sum(size_hint(layer.features) or 0 for layer in self.projection.layers)
        what = "norm and projection" if self.projection.is_normalised else "projection"
        return f"{what} of {summary(self.site.x)} to {features} features"


@dataclass
class Combine(_Pass):
    index: int  # among the site's

    @staticmethod
    def of(site: Site, index: int) -> "Combine":
        region = Region(set((found := site.combinations[index]).nodes))
        for size in (site.layout.streams, found.outputs):
            region.fixed(size)
        return Combine(found.node, tuple(found.inputs), region, site, index)

    @property
    def _found(self) -> Combination:
        return self.site.combinations[self.index]

    def _carriers(self, graph: Builder) -> Any:
        if not self._carries:
            return None, None
        first = self.index - (own := self.index % autograd.CARRIED)
        return graph.shared((self.site, first), lambda: self._source(graph, first, None, Spec())[1])[own]

    def replace(self, graph: Builder) -> Replacement:
        found, like = self._found, fake(self.output)
        given = Combined(self._streams(graph), found.coefficients.tensor(graph).to(torch.float32))
        if found.first_output is not None:
            given = given._replace(coefficients=given[1].narrow(1, found.first_output, graph.number(found.outputs)))
        if found.addend:
            branch, gates = (it.tensor(graph) for it in found.addend)
            given = given._replace(branch=branch, gates=gates.to(torch.float32))
        result = autograd.combination(given, self._carriers(graph), Spec(name_of_dtype(like.dtype)))
        if (layout := Layout.of(found.roles)) and not layout.orders_like(self.site.layout):
            result = layout.arranged(graph, result.transpose(1, 2))
        return Replacement({self.output: _with_gaps(graph, result, like)})

    @property
    def saved_ops(self) -> set[Any]:
        return self._saved(passes.streams_combine)

    def describe(self) -> str:
        what = "collapse" if size_hint(self._found.outputs) == 1 else "mixing"
        return f"{what} of {summary(self.site.x)}" + " with a branch" * bool(self._found.addend)


class _Passes:
    """A graph's candidates by their anchors. They are found once, before this pass has claimed anything."""

    def __init__(self) -> None:
        self._found: dict[fx.Node, Candidate] | None = None

    def at(self, search: Search, anchor: fx.Node) -> Candidate | None:
        if self._found is None:
            self._found = {}
            for site in sites_in(search.graph, search.claimed):
                self._found |= {it.anchor: Combine.of(site, index) for index, it in enumerate(site.combinations)}
                if site.projection:
                    self._found[site.projection.layers[0].result.base] = Project.of(site, site.projection)
        return self._found.get(anchor)


@STREAMS.rule(*dict.fromkeys([*combinations.ANCHORS, *projections.ANCHORS]))
def find(search: Search, anchor: fx.Node) -> Iterator[Candidate]:
    if candidate := search.once(_Passes).at(search, anchor):
        yield candidate
