"""An MLP with weights for each expert, together with as much of the routing as can be proved."""

import functools
import operator
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx

from ....kernels.formula.activations import in_words
from ....kernels.mlp.experts.spec import Up
from ....ops._mlp.experts.mlp import Down, Options, experts
from ....ops._mlp.experts.routing import Routing
from ...core.calls import call_of
from ...core.candidate import Builder, Candidate, Replacement
from ...core.graph import aten, bytes_in, fake, is_visible, size_hint, summary
from ...core.judge import Judge
from ...core.rule import NoMatch, RulePass, Search
from ..match import Mlp, hidden_values, lone_gates
from . import cost
from .layers import ANCHORS, Grouped, GroupedProjections
from .loops import python_loop
from .permutations import Permutations
from .routing import Combination, Dispatch, combination_of, dispatch_of

EXPERTS = RulePass("experts", family="gate")


@dataclass
class Experts(Mlp):
    after: Combination  # It is taken in only if it `sums`.
    sums: bool = False
    before: Dispatch | None = None

    @property
    def linears(self) -> list[Grouped]:
        return [layer.linear for layer in self.layers if isinstance(layer.linear, Grouped)]

    def routed(self, before: Dispatch | None, sums: bool) -> "Experts":
        after, region, output, (x, *inputs) = self.after, self.region, self.output, self.inputs
        masks = [it.mask.node for it in (before, after if sums else None) if it is not None and it.mask is not None]
        if before is not None:
            x, inputs, region = before.tokens, [*inputs, before.order], region | before.region
        if sums:
            inputs += [*filter(None, [after.order, *(after.bias or ())]), *(it.node for it in after.weights)]
            region, output = region | after.region, after.node
        given = (*filter(None, [after.addend if sums else None]), x, *inputs, *masks)
        return replace(self, output=output, inputs=given, region=region, before=before, sums=sums)

    def unsupported(self) -> str | None:
        *ups, down = self.linears
        if not all(up.mask.is_like(self.after.mask) for up in ups if up.mask is not None):
            return "rows are masked within the experts, and not in their results"
        if len({up.bias_rows for up in ups if up.bias is not None}) > 1:
            return "the up projections' biases are picked by different indices"
        if any(fake(node).requires_grad for node in self.hidden.vectors) and self.needs_grad:
            return "the experts' activation has a learned parameter"
        if self.sums and self.dtype == torch.float16:
            return "in float16 a gradient could overflow before its routing weight scales it"
        return self.lossy_cast(down.dtype)

    def unprofitable(self, judge: Judge) -> str | None:
        if self.follows_slower:  # With less of the routing it costs as much, and saves less.
            return self.passed_over
        return cost.reason_to_decline(judge, self, self.before is not None, self.sums)

    def _routing(self, graph: Builder) -> Routing:
        before, after = self.before, self.after if self.sums else None
        if (side := before or after) is None or side.order is None:
            return Routing()
        order, masks = graph.tensor(side.order), [it and it.mask and it.mask.zeroed(graph) for it in (before, after)]
        weights = [(graph.tensor(node).float().reshape(-1), done) for node, done in (after.weights if after else ())]
        factors = [weight if is_sorted else weight[order] for weight, is_sorted in weights]
        return Routing(order, *masks, functools.reduce(operator.mul, factors) if factors else None)  # type: ignore[call-arg]

    def replace(self, graph: Builder) -> Replacement:
        (*ups, down), rows, after = self.linears, self.up.rows, self.after
        down = down.with_bias(after.bias) if self.sums and after.bias else down
        weights, biases = zip(*(up.parameters(graph) for up in ups), *[(None, None)] * (2 - len(ups)), strict=True)
        biased = next((up for up in ups if up.bias is not None), ups[0])
        up = Up(down.ends_of(graph, rows), *weights, *biases, biased.bias_rows_of(graph, rows), self.stacked(graph))  # type: ignore[call-arg]
        x = replace(ups[0], x=self.before.tokens if self.before else ups[0].x).input(graph)
        last = Down(*down.parameters(graph), down.bias_rows_of(graph, rows))
        tokens: Any = graph.number(after.tokens) if self.sums else 0
        options = Options(self.before is not None, tokens, self.settings.recompute_mlp)
        result: Tensor = experts(x, up, last, self._routing(graph), options, self.spec)
        if self.sums and after.addend is not None:
            result = result + graph.tensor(after.addend)
        return Replacement({self.output: result})

    @property
    def saved_inputs(self) -> list[fx.Node]:
        """Stock saves the gathered rows, and not the tokens."""
        reads = self.settings.recompute_mlp or any(fake(up.linear.weight).requires_grad for up in self.ups)
        saved = [*super().saved_inputs, *([self.before.tokens] if self.before and reads else [])]
        return [*saved, self.after.bias.table] if self.sums and self.after.bias else saved

    def saved_bytes(self) -> int:
        """Also the gathered rows, and the results that the routing weights' gradient reads."""
        assert self.down is not None
        gathered = (size_hint(self.up.rows * fake(self.up.linear.x).shape[-1]) or 0) * self.dtype.itemsize
        weighted = self.sums and self.needs_grad and any(fake(it.node).requires_grad for it in self.after.weights)
        return super().saved_bytes() + gathered * (self.before is not None) + bytes_in(self.down.product) * weighted

    @property
    def absorbs_writes(self) -> bool:
        return bool(call_of(self.output).writes)

    def describe(self) -> str:
        parts = ["the tokens' gather"] * (self.before is not None) + ["their weighted sum"] * self.sums
        gemms = f"the GEMMs of {self.linears[0].count} experts"
        return f"{in_words(self.formula)} on {summary(self.last, self.dtype)}, with {' and '.join([gemms, *parts])}"


def _with_routing(core: Experts, permutations: Permutations) -> Iterator[Experts]:
    """The most of it first."""
    before, after = dispatch_of(core.up.linear.x, permutations), core.after
    if before is not None and (core.region | before.region).is_read_before(core.output):
        before = None
    can_sum = after.tokens is not None and is_visible(after.node) and not (after.bias and core.linears[-1].bias)
    if can_sum and before is not None and before.order is after.order:
        yield core.routed(before, sums=True)
    if can_sum:
        yield core.routed(None, sums=True)
    if before is not None:
        yield core.routed(before, sums=False)
    yield core


@EXPERTS.rule(*ANCHORS)
def find(search: Search, product: fx.Node) -> Iterator[Candidate]:
    """The anchor is the last up projection."""
    projections = search.once(GroupedProjections, search.graph)
    for alone in hidden_values(search, projections, product):
        if joined := next(iter(alone.with_downs(search, projections, alone.between)), None):
            permutations = search.once(Permutations, search.graph)
            parts = joined.output, joined.inputs, joined.region, joined.settings, joined.last, joined.hidden
            core = Experts(*parts, joined.down, joined.between, combination_of(joined.output, permutations))
            yield from _with_routing(core, permutations)
            yield from lone_gates(alone.hidden)
            return


@EXPERTS.rule(aten.topk.default)
def find_loop(search: Search, topk: fx.Node) -> Iterator[NoMatch]:
    yield from python_loop(topk)
