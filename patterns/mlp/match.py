"""A gate or an activation together with the linear layers around it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx

from ..._settings import Settings
from ...kernels.formula.activations import OPERANDS, in_words
from ...kernels.formula.expr import Expr, numbered
from ...kernels.formula.gradient import is_curved
from ...kernels.formula.syntax import text
from ...kernels.mlp.spec import Spec, Up
from ...ops._mlp.mlp import mlp
from ..core.candidate import Builder, Match, Replacement
from ..core.graph import bytes_in, estimate, is_held, summary, value
from ..core.lift import goes_to_memory
from ..core.linear import Linear
from . import cost
from .gate import Gate
from .projections import Derived, Operand, Projections


def _is_whole(hidden: Derived) -> bool:
    """A packed projection's other half would still have to be computed."""
    return len(hidden.operands) == 2 or not hidden.first.packing


def _results(values: dict[fx.Node, Derived]) -> dict[fx.Node, fx.Node]:
    """For the input of a linear layer, the layer's result as the program has it."""
    results: dict[fx.Node, fx.Node] = {}
    for node, derived in values.items():
        if derived.is_bare and is_held(node):
            results.setdefault(derived.first.linear.x, node)
    return results


@dataclass
class Mlp(Match):
    family = "gate"

    settings: Settings
    last: fx.Node  # of the elementwise part
    hidden: Derived  # its value
    down: Linear | None
    surrounding_work: int = 0  # the graph's products, shared out among its MLPs

    @classmethod
    def find(cls, graph: fx.Graph, settings: Settings) -> Iterator[Match]:
        values = Projections(graph).values
        results, matches = _results(values), []
        taken: set[fx.Node] = set()
        # From the end: in a deeper network, a layer is better joined to the activation after it than to that before.
        for node, hidden in reversed(values.items()):
            if not is_held(node) or taken & hidden.region.nodes or hidden.region.is_read_before(node):
                continue
            if not (_is_whole(hidden) and is_curved(hidden.formula, list(hidden.operands.values()))):
                continue
            match = cls._of(settings, node, hidden)
            if (result := results.get(node)) is not None and result not in taken and len(node.users) == 1:
                match = match._joined_to(result, values[result])
            fits = value(node).dtype == hidden.first.linear.dtype
            if match.down is not None or (fits and (match.is_gated or goes_to_memory(node))):
                matches.append(match)
                taken |= match.region.nodes
        work = cost.work_in(graph) // len(matches) if matches else 0
        return (replace(match, surrounding_work=work) for match in reversed(matches))

    @classmethod
    def _of(cls, settings: Settings, last: fx.Node, hidden: Derived) -> "Mlp":
        linears = [operand.linear for operand in hidden.operands]
        inputs = (node for linear in linears for node in (linear.x, linear.weight, linear.bias) if node is not None)
        return cls(last, (*inputs, *hidden.vectors), hidden.through().region, settings, last, hidden, None)

    def _joined_to(self, result: fx.Node, projected: Derived) -> "Mlp":
        down, region = projected.first.linear, projected.through().region
        region.merge(self.region)
        fits = down.dtype == self.up.linear.dtype and region.assume(value(self.last).shape[-1] == self.up.width)
        if not fits or value(result).dtype != down.dtype or region.is_read_before(result):
            return self
        inputs = *self.inputs, down.weight, *([] if down.bias is None else [down.bias])
        return Mlp(result, inputs, region, self.settings, self.last, self.hidden, down)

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
    def linears(self) -> list[Linear]:
        """The up projections."""
        return [operand.linear for operand in self.operands if not operand.part]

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
        return Spec(self.up.packing or ("separate" if self.is_gated else "single"), text(self.formula))

    def simpler(self, objection: str) -> Match | None:
        if self.down is not None:
            return replace(self._of(self.settings, self.last, self.hidden), surrounding_work=self.surrounding_work)
        return self.lesser(objection)

    def lesser(self, objection: str) -> Match | None:
        gate = next(filter(None, map(Gate.at, sorted(self.hidden.region.nodes, reverse=True))), None)
        return None if gate is None else replace(gate, unjoined=objection)

    def unsupported(self) -> str | None:
        dtype = self.up.linear.dtype
        if value(self.output).dtype != dtype:
            return f"the dtypes differ: {summary(self.up.product)} gives {summary(self.output)}"
        return self.lossy_cast(dtype)

    def unprofitable(self) -> str | None:
        return cost.objection(self)

    def replace(self, graph: Builder) -> Replacement:
        first, rows, width = self.up.linear, estimate(self.up.rows), estimate(self.up.width)
        parameters: list[Any] = [tensor for linear in self.linears for tensor in linear.parameters(graph)]
        up = Up(first.cast(first.x, graph.tensor(first.x)), *parameters)
        if self.vectors:
            vectors = [graph.tensor(node).float() for node in self.hidden.vectors]
            vectors += map(graph.scalar, self.hidden.region.numbers.values())
            columns = graph.number(self.up.width)
            up = up._replace(vectors=torch.stack([vector.reshape(-1).expand(columns) for vector in vectors]))
        down, bias = (None, None) if self.down is None else self.down.parameters(graph)
        joined = rows is not None and width is not None and rows >= cost.MANY_ROWS * width
        result = mlp(up, down, bias, self.spec, recompute=self.settings.recompute_mlp, joined=joined)
        return Replacement({self.output: result})

    @property
    def saved_inputs(self) -> list[fx.Node]:
        saved = list(self.hidden.vectors)
        for linear in self.linears if self.settings.recompute_mlp else ():
            saved += [*linear.unsaved_factors, *filter(None, [linear.bias])]
        return saved

    def saved_bytes(self) -> int:
        """A forward never writes the operands. In training, stock holds them, and the result for the down weight."""
        one = bytes_in(self.up.product) // (2 if self.up.packing else 1)
        if not self.needs_grad:  # Stock can put the result in the place of an operand that has a buffer of its own.
            return one * (len(self.operands) - (not self.up.packing))
        if self.down is None:
            return 0
        return one * (value(self.down.weight).requires_grad + len(self.operands) * self.settings.recompute_mlp)

    @property
    def subject(self) -> fx.Node:
        return self.last

    def describe(self) -> str:
        gemms = "the up projection" + "s" * (len(self.linears) - 1) + (" and the down projection" if self.down else "")
        return f"{in_words(self.formula)} on {summary(self.last)}, with {gemms}"
