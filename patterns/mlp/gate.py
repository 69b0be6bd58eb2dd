"""A gate on its own: `f(a) * g(b)`, for chains of elementwise ops of which one at least is not linear."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ... import _private
from ..._settings import Settings
from ...kernels.formula.activations import A, B, in_words
from ...kernels.formula.expr import Expr, Kind, apply, numbered, postorder, variable
from ...kernels.formula.gradient import gradients, is_curved
from ...kernels.formula.programs import UPSTREAM, steps_of
from ...kernels.formula.syntax import text
from ...kernels.mlp import gate as kernel
from ...kernels.specs import stamped
from ..core import pointwise
from ..core.candidate import Builder, Match, Region, Replacement
from ..core.exposure import is_exposed
from ..core.graph import TRANSPOSES, aten, axes_order, is_held, keeps_order, plain, same, source_of, summary, value
from ..core.lift import comes_from_memory, goes_to_memory, lift, operands_of

_LONGEST = 64  # nodes in a chain
_INLINED = 20  # steps of a program. Inductor writes out a value of over 30 ops, with its loads, casts and neighbours.
_PARTS = (aten.slice.Tensor, aten.select.int)


def _stand_in(source: fx.Node) -> Expr:
    """`A`, if the tensor holds floats."""
    return variable(A.label, pointwise.kind_of(value(source).dtype))


class _Chain(NamedTuple):
    """A factor of the product, as a function of what stands for `source`."""

    source: fx.Node
    formula: Expr
    region: Region
    views: tuple[fx.Node, ...] = ()  # on the way. They commute with elementwise ops, and so can be taken of `source`.

    def behind_a_view(self) -> "_Chain | None":
        """Not one that is shared, as a table of positions is."""
        view = self.source
        if len(view.users) > 1 or len(self.region.nodes) >= _LONGEST:
            return None
        if not (view.target in (*TRANSPOSES, *_PARTS) or keeps_order(view)):
            return None
        region = Region({view})
        region.merge(self.region)
        return _Chain(source_of(view), self.formula, region, (view, *self.views))

    def longer(self) -> "_Chain | None":
        """From the nearest earlier tensor that `source` depends on alone."""
        frontier: set[fx.Node] = {self.source}
        passed: list[fx.Node] = []
        while len(frontier) > 1 or not passed:
            passed.append(node := max(frontier))
            operands = operands_of(node)
            if not operands or len(passed) + len(self.region.nodes) > _LONGEST:
                return None
            if not all(same(value(given).shape, value(node).shape) for given in operands):
                return None
            frontier = frontier - {node} | set(operands)
        (source,), region = frontier, Region()
        formulas = {source: _stand_in(source)}
        for node in reversed(passed):
            if (formula := lift(region, node, formulas.__getitem__)) is None:
                return None
            formulas[node] = formula
        region.merge(self.region)
        formula = self.formula.replaced({_stand_in(self.source): formulas[self.source]})
        return _Chain(source, formula, region, self.views) if pointwise.is_usable(formula) else None

    def longest(self, product: fx.Node) -> "_Chain":
        """As far back as nothing else needs what is taken in, ending on a tensor that the op can read."""
        best = chain = self
        while (longer := chain.longer()) is not None:
            inside = longer.region.nodes | {product}
            if any(not node.users.keys() <= inside for node in longer.region.nodes - self.region.nodes):
                break
            chain = longer
            if is_held(chain.source) and value(chain.source).dtype == value(product).dtype:
                best = chain
        return best


def _activation(factor: fx.Node, through_views: bool) -> _Chain | None:
    """The shortest chain that is not linear."""
    chain: _Chain | None = _Chain(factor, _stand_in(factor), Region())
    while chain is not None and not (is_held(chain.source) and is_curved(chain.formula, [A])):
        chain = chain.longer() or (chain.behind_a_view() if through_views else None)
    return chain


def _viewed(graph: Builder, tensor: Tensor, view: fx.Node) -> Tensor:
    """The same view of another tensor, whose strides may differ."""
    if view.target in TRANSPOSES:
        return tensor.permute(axes_order(view))
    if view.target not in _PARTS:
        return tensor.reshape(graph.numbers(value(view).shape))
    target: Any = view.target
    part: Tensor = graph.call(target, tensor, *(it if it is None else graph.number(plain(it)) for it in view.args[1:]))
    return part


@dataclass
class Gate(Match):
    family = "gate"

    formula: Expr
    halves: int | None = None  # the axis along which the one input is cut into `a` and `b`
    views: tuple[fx.Node, ...] = ()  # that lead from the first input to `a`
    shortest: "Gate | None" = None
    unjoined: str = "a and b are not projections of one input that it alone reads"  # why it has no GEMM

    @classmethod
    def find(cls, graph: fx.Graph, settings: Settings) -> Iterator[Match]:
        gates: list[Gate] = []
        taken: set[fx.Node] = set()
        for node in reversed(graph.nodes):  # An activation that is written out has products of its own.
            if node not in taken and (gate := cls.at(node)):
                gates.append(gate)
                taken |= gate.region.nodes
        return reversed(gates)

    @classmethod
    def at(cls, node: fx.Node) -> "Gate | None":
        if node.target is aten.glu.default:
            whole, dim = node.args
            return cls(node, (whole,), Region({node}), apply("glu", A, B), dim)  # type: ignore[arg-type]
        if node.target is not aten.mul.Tensor or len(factors := operands_of(node)) != 2:
            return None
        for views, (activated, other) in itertools.product((False, True), (factors, factors[::-1])):
            if same(value(activated).shape, value(node).shape) and (f := _activation(activated, views)):
                g = _Chain(other, _stand_in(other), Region())
                shortest, gate = cls._of(node, f, g), cls._of(node, f.longest(node), g.longest(node))
                gate.shortest = None if gate.inputs == shortest.inputs else shortest
                return gate
        return None

    @classmethod
    def _of(cls, product: fx.Node, f: _Chain, g: _Chain) -> "Gate":
        region = Region({product})
        region.merge(f.region)
        region.merge(g.region)
        formula = f.formula * g.formula.replaced({_stand_in(g.source): B})
        formula = formula.replaced(dict(zip(region.numbers, numbered("n", len(region.numbers)), strict=True)))
        return cls(product, (f.source, g.source), region, formula, views=f.views)

    def simpler(self, objection: str) -> Match | None:
        return None if self.shortest is None else replace(self.shortest, unjoined=self.unjoined)

    def unsupported(self) -> str | None:
        a, b = self.inputs[0], self.inputs[-1]
        if not same(value(viewed := (a, *self.views)[-1]).shape, value(b).shape):
            return f"the operands are broadcast: {summary(viewed)} and {summary(b)}"
        if not value(a).dtype == value(b).dtype == value(self.output).dtype:
            return f"the dtypes differ: {summary(a)} and {summary(b)} give {summary(self.output)}"
        return self.lossy_cast(value(a).dtype)

    @property
    def _argument(self) -> str:
        """The formula as the op takes it."""
        return stamped(f"({text(self.formula)})")

    def _steps(self) -> int:
        programs = kernel.programs(self._argument, value(self.output).dtype, len(self.region.numbers))
        return len(steps_of(programs.forward))

    @property
    def saved_inputs(self) -> list[fx.Node]:
        """Stock saves an operand if the backward computes with it, or with a function of it. A mask is smaller."""
        operands = dict(zip((A, B), (self.inputs[0], self.inputs[-1]), strict=True))
        trained = [operand for operand, node in operands.items() if value(node).requires_grad]
        forward = {y for y in postorder([self.formula]) if y.kind == Kind.FLOAT}
        backward = (y for y in postorder(gradients(self.formula, trained, UPSTREAM)) if y.kind == Kind.FLOAT)
        read = {given for y in backward if y not in forward for given in y.args if given in forward}
        read |= {given for y in read for given in y.args}
        return [node for operand, node in operands.items() if operand not in read]

    def unprofitable(self) -> str | None:
        """A gate is bound by memory traffic, so the op is level with stock unless it adds some."""
        if self.shares_intermediates():
            return "the activation is used elsewhere too"
        if not self.needs_grad:
            level = goes_to_memory(self.output) or self._steps() <= _INLINED
            return None if level else "the op is too long for Inductor to compute within what reads it"
        # Inductor's partitioner recomputes pointwise chains in the backward, but never through a custom op.
        if not all(map(comes_from_memory, self.inputs)) or not goes_to_memory(self.output):
            return "stock Inductor can recompute the ops around this gate, where the fused op would have to save them"
        if any(map(is_exposed, self.saved_inputs)):
            return "the fused op would have to save a copy of an input, where stock Inductor saves less"
        if not _private.known_contiguous(value(self.output)):
            return "the gradients would be written in another layout than the operands have"
        return None

    def replace(self, graph: Builder) -> Replacement:
        operands = [graph.tensor(node) for node in self.inputs]
        for view in self.views:
            operands[0] = _viewed(graph, operands[0], view)
        if self.halves is not None:
            both = operands[0].chunk(2, self.halves)
            operands = [both[0], both[1]]
        numbers = [torch.stack(list(map(graph.scalar, self.region.numbers.values())))] if self.region.numbers else []
        return Replacement({self.output: torch.ops.inductor_ext.gate.default(*operands, self._argument, 0.0, *numbers)})

    def describe(self) -> str:
        return f"{in_words(self.formula)} on {summary(self.output)}, on its own: {self.unjoined}"
