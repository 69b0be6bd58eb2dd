"""A gate or an activation together with the linear layers around it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx

from ..._settings import Settings
from ...kernels.formula.activations import OPERANDS, in_words
from ...kernels.formula.expr import Expr, numbered
from ...kernels.formula.gradient import is_curved
from ...kernels.formula.syntax import text
from ...kernels.mlp.spec import Spec, Up
from ...ops._copy import stacked
from ...ops._mlp.mlp import mlp
from ...ops._mlp.projection import Layer
from ..core.calls import call_of
from ..core.candidate import Builder, Candidate, Replacement
from ..core.cost import goes_to_memory
from ..core.graph import PRODUCTS, bytes_in, fake, is_visible, size_hint, summary
from ..core.judge import Judge
from ..core.low_rank import depth_of
from ..core.region import Region
from ..core.rule import RulePass, Search
from . import adapters, cost
from .between import Between, between
from .estimates import joins_weights
from .gate import gates_at
from .operands import Derived, Operand
from .projections import Projections

MLP = RulePass("mlp", family="gate")


def _is_whole(hidden: Derived) -> bool:
    """A packed projection's other half would still have to be computed."""
    return len(hidden.operands) == 2 or not hidden.first.packing


@dataclass
class Mlp(Candidate):
    settings: Settings
    last: fx.Node  # of the elementwise part
    hidden: Derived  # its value
    down: Operand | None
    between: Between

    def with_downs(self, search: Search, projections: Projections, through: Between) -> list["Mlp"]:
        """Joined to each layer that could be its down projection."""
        downs = (it for it in projections.layers_of(through.result) if search.claimed.isdisjoint(it[1].region.nodes))
        return list(filter(None, (self._joined_to(*down, through) for down in downs)))

    def _joined_to(self, result: fx.Node, projected: Derived, through: Between) -> "Mlp | None":
        if not self.up.linear.shares_rows_with(projected.first.linear):
            return None
        down, region = projected.first, projected.region | self.region | through.region
        inputs = *down.inputs, *through.others
        fits = down.linear.dtype == self.dtype and region.assume(fake(self.last).shape[-1] == self.up.width)
        fits = fits and not (through.others and (down.adapters or fake(self.last).dtype != self.dtype))
        if not fits or region.is_read_before(result) or not region.nodes.isdisjoint(inputs):
            return None
        return replace(self, output=result, inputs=(*self.inputs, *inputs), region=region, down=down, between=through)

    @property
    def operands(self) -> list[Operand]:
        """`a` and `b`."""
        return sorted(self.hidden.operands, key=lambda operand: (operand.product, operand.part))

    @property
    def up(self) -> Operand:
        return self.operands[0]

    @property
    def is_gated(self) -> bool:
        return len(self.operands) == 2

    @property
    def ups(self) -> list[Operand]:
        """One for each up projection."""
        return [operand for operand in self.operands if not operand.part]

    @property
    def layers(self) -> list[Operand]:
        return self.ups if self.down is None else [*self.ups, self.down]

    @property
    def vectors(self) -> list[Expr]:
        """The variables with a value for each column. A symbolic number has the same in all."""
        return [*self.hidden.vectors.values(), *self.hidden.region.numbers]

    @property
    def formula(self) -> Expr:
        names = dict(zip(map(self.hidden.operands.__getitem__, self.operands), OPERANDS, strict=False))
        names |= zip(self.vectors, numbered("v", len(self.vectors)), strict=True)
        return self.hidden.formula.replaced(names)

    @property
    def spec(self) -> Spec:
        formula = self.formula * (1 / (1 - self.between.dropout)) if self.between.dropout else self.formula
        return Spec(self.up.packing or ("separate" if self.is_gated else "single"), text(formula))

    @property
    def for_estimates(self) -> cost.Layers:
        formula = self.spec.formula, len(self.vectors)
        return cost.Layers(self.ups, len(self.operands), self.down, self.last, *formula, self.between)

    def unsupported(self) -> str | None:
        dtype = self.up.linear.dtype
        if fake(self.output).dtype != dtype:
            return f"the dtypes differ: {summary(self.up.product)} gives {summary(self.output)}"
        return next(filter(None, map(Operand.unsupported, self.layers)), self.lossy_cast(dtype))

    def unprofitable(self, judge: Judge) -> str | None:
        if self.follows_slower:  # Without the down projection it costs as much, and saves less.
            return self.passed_over
        return cost.reason_to_decline(judge, self, self.for_estimates)

    def stacked(self, graph: Builder) -> Tensor | None:
        """The formula's vectors."""
        if not self.vectors:
            return None
        vectors = [graph.tensor(node).float() for node in self.hidden.vectors]
        vectors += map(graph.scalar, self.hidden.region.numbers.values())
        return stacked([vector.reshape(-1).expand(graph.number(self.up.width)) for vector in vectors])

    def replace(self, graph: Builder) -> Replacement:
        first = self.up.linear
        parameters: list[Any] = [tensor for up in self.ups for tensor in up.linear.parameters(graph)]
        up = Up(first.input(graph), *parameters)._replace(
            vectors=self.stacked(graph), kept=self.between.kept(graph, self.last)
        )
        adapter = adapters.joined(graph, [operand.adapters for operand in self.ups])
        down = Layer() if self.down is None else self.between.split(graph, self.down.layer(graph), self.up.width)
        joined = joins_weights(size_hint(self.up.rows) or 0, size_hint(self.up.width) or 0, depth_of(first))
        result = mlp(up, adapter, down, self.spec, recompute=self.settings.recompute_mlp, joined=joined)
        return Replacement({self.output: result})

    @property
    def saved_inputs(self) -> list[fx.Node]:
        saved = [
            *self.hidden.vectors,
            *(node for it in self.layers for low in it.adapters for node in low.saved_inputs),
        ]
        for linear in (up.linear for up in self.ups if self.settings.recompute_mlp):
            saved += [*linear.unsaved_factors, *filter(None, [linear.bias])]
        return saved

    @property
    def saved_ops(self) -> set[Any]:
        ops, saves = torch.ops.inductor_ext, all(up.is_saved for up in self.ups)
        ups = {ops.mlp_up.default, ops.experts_up.default} if saves else set()
        return ups if self.down is None else ups | self.down.saved_ops

    def saved_bytes(self) -> int:
        """A forward never writes the operands. In training, stock holds them, and the result for the down weight."""
        one = bytes_in(self.up.product) // (2 if self.up.packing else 1)
        if not self.needs_grad:  # Stock can put the result in the place of an operand that has a buffer of its own.
            return one * (len(self.operands) - (not self.up.packing))
        if self.down is None:
            return 0
        return one * (cost.holds_input(self.down) + len(self.operands) * self.settings.recompute_mlp)

    @property
    def absorbs_writes(self) -> bool:
        """As in `result += adapter(x)`. Writes within the formula can stay where they are, unread."""
        return self.down is not None and bool(call_of(self.output).writes)

    @property
    def dtype(self) -> torch.dtype:
        return self.up.linear.dtype

    @property
    def subject(self) -> fx.Node:
        return self.last

    def describe(self) -> str:
        gemms = "the up projection" + "s" * (len(self.ups) - 1) + (" and the down projection" if self.down else "")
        count = sum(len(layer.adapters) for layer in self.layers)
        gemms = f"{count} adapter{'s' * (count > 1)}, {gemms}" if count else gemms
        passed = "dropout, " * bool(self.between.dropout) + "a concatenation, " * bool(self.between.others)
        return f"{in_words(self.formula)} on {summary(self.last, self.dtype)}, with {passed}{gemms}"


def hidden_values(search: Search, projections: Projections, product: fx.Node) -> Iterator[Mlp]:
    """The formulas that could be an MLP's, each without a down projection. The last comes first."""
    for node in reversed(projections.after[product]):
        hidden = projections.values[node]
        if not is_visible(node) or search.claimed & hidden.region.nodes or hidden.region.is_read_before(node):
            continue
        if _is_whole(hidden) and is_curved(hidden.formula, list(hidden.operands.values())):
            inputs = hidden.first.linear.x, *(given for operand in hidden.operands for given in operand.inputs)
            region, nothing = hidden.region | Region(), Between(node, Region())
            yield Mlp(node, (*inputs, *hidden.vectors), region, search.settings, node, hidden, None, nothing)


def lone_gates(hidden: Derived) -> Sequence[Candidate]:
    gates = (gates_at(part, projected=True) for part in sorted(hidden.region.nodes, reverse=True))
    return next(filter(None, gates), ())


@MLP.rule(*PRODUCTS)
def find(search: Search, product: fx.Node) -> Iterator[Candidate]:
    """The anchor is the last up projection. In a deeper network, a layer thus joins the activation after it."""
    projections = search.once(Projections, search.graph)
    for alone in hidden_values(search, projections, product):
        through = between(alone.last)
        joined = alone.with_downs(search, projections, through)
        if joined or (fake(alone.last).dtype == alone.dtype and (alone.is_gated or goes_to_memory(through.result))):
            yield from (*joined, alone, *lone_gates(alone.hidden))
            return
