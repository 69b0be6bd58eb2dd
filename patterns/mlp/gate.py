"""A gate on its own: `f(a) * g(b)`, for chains of elementwise ops of which one at least is not linear."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import fx

from ... import _private
from ...kernels.formula.activations import A, B, in_words
from ...kernels.formula.expr import Expr, Kind, apply, numbered, postorder
from ...kernels.formula.gradient import gradients, is_curved
from ...kernels.formula.programs import UPSTREAM
from ...kernels.formula.syntax import text
from ...kernels.mlp import gate as kernel
from ...kernels.specs import stamped
from ..core.candidate import Builder, Candidate, Replacement
from ..core.cost import comes_from_memory, goes_to_memory
from ..core.exposure import is_exposed
from ..core.graph import aten, fake, is_spare, is_visible, known_equal, source_of, summary
from ..core.judge import Judge
from ..core.lift import Lifted, leaf_of, lift, operands_of
from ..core.region import Region
from ..core.rule import RulePass, Search
from ..core.steps import Expand
from ..core.view import View, steps_of

GATE = RulePass("gate", family="gate")

_LONGEST = 64  # nodes in a chain
_INLINED = 20  # steps of a program. Inductor writes out a value of over 30 ops, with its loads, casts and neighbours.


class _Chain(NamedTuple):
    """A factor of the product, as a function of one tensor."""

    variable: Expr
    view: View
    lifted: Lifted

    @staticmethod
    def of(factor: fx.Node, source: fx.Node) -> "_Chain | None":
        lifted = leaf_of(factor) if source is factor else lift(factor, lambda node: node is source)
        if lifted is None or [view.base for view in lifted.leaves.values()] != [source]:
            return None
        return _Chain(*next(iter(lifted.leaves.items())), lifted)


def _reads(node: fx.Node, through_views: bool) -> list[fx.Node]:
    """The tensors that a chain goes on to. Not behind a view that is shared, as a table of positions is."""
    if (steps := steps_of(node)) is not None:
        shared = sum(not is_spare(user) for user in node.users) > 1
        passes = through_views and not shared and not any(isinstance(step, Expand) for step in steps)
        return [source_of(node)] if passes else []
    operands = operands_of(node)
    return operands if all(known_equal(fake(given).shape, fake(node).shape) for given in operands) else []


def _chains(factor: fx.Node, start: fx.Node, through_views: bool) -> Iterator[_Chain]:
    """From each tensor before `start` on which the factor depends alone, nearest first."""
    frontier = {start}
    for _ in range(_LONGEST):
        if not (reads := _reads(node := max(frontier), through_views and len(frontier) == 1)):
            return
        if len(frontier := frontier - {node} | set(reads)) == 1:
            if (chain := _Chain.of(factor, *frontier)) is None:
                return
            yield chain


def _activation(factor: fx.Node, through_views: bool) -> _Chain | None:
    """The shortest chain that is not linear."""
    visible = (chain for chain in _chains(factor, factor, through_views) if is_visible(chain.view.base))
    return next((chain for chain in visible if is_curved(chain.lifted.formula, [chain.variable])), None)


def _longest(factor: fx.Node, shortest: _Chain, product: fx.Node) -> _Chain:
    """As far back as nothing else needs what is taken in, ending on a tensor that the op can read."""
    best = shortest
    for chain in _chains(factor, shortest.view.base, through_views=False):
        inside, source = chain.lifted.region.nodes, chain.view.base
        readers = {user for node in inside - shortest.lifted.region.nodes for user in node.users}
        if not readers <= inside | {product}:
            break
        if is_visible(source) and fake(source).dtype == fake(product).dtype:
            best = chain
    return best


@dataclass
class Gate(Candidate):
    formula: Expr
    view: View  # `a`, of the first input
    projected: bool  # whether it was first tried with its GEMMs
    halves: int | None = None  # the axis along which the one input is cut into `a` and `b`

    @staticmethod
    def of(product: fx.Node, f: _Chain, g: _Chain, projected: bool) -> "Gate":
        region = Region({product}) | f.lifted.region | g.lifted.region
        formula = f.lifted.formula.replaced({f.variable: A}) * g.lifted.formula.replaced({g.variable: B})
        formula = formula.replaced(dict(zip(region.numbers, numbered("n", len(region.numbers)), strict=True)))
        return Gate(product, (f.view.base, g.view.base), region, formula, f.view, projected)

    def unsupported(self) -> str | None:
        a, b = self.inputs[0], self.inputs[-1]
        if self.halves is None and not known_equal(fake(self.output).shape, fake(b).shape):
            return f"the operands are broadcast: {summary(self.output)} and {summary(b)}"
        if not fake(a).dtype == fake(b).dtype == fake(self.output).dtype:
            return f"the dtypes differ: {summary(a)} and {summary(b)} give {summary(self.output)}"
        return self.lossy_cast(fake(a).dtype)

    @property
    def _argument(self) -> str:
        """The formula as the op takes it."""
        return stamped(f"({text(self.formula)})")

    def _steps(self) -> int:
        programs = kernel.programs(self._argument, fake(self.output).dtype, len(self.region.numbers))
        return programs.forward.count(";") + 1

    @property
    def saved_inputs(self) -> list[fx.Node]:
        """Stock saves an operand if the backward computes with it, or with a function of it. A mask is smaller."""
        operands = dict(zip((A, B), (self.inputs[0], self.inputs[-1]), strict=True))
        trained = [operand for operand, node in operands.items() if fake(node).requires_grad]
        forward = {y for y in postorder([self.formula]) if y.kind == Kind.FLOAT}
        backward = (y for y in postorder(gradients(self.formula, trained, UPSTREAM)) if y.kind == Kind.FLOAT)
        read = {given for y in backward if y not in forward for given in y.args if given in forward}
        read |= {given for y in read for given in y.args}
        return [node for operand, node in operands.items() if operand not in read]

    def unprofitable(self, judge: Judge) -> str | None:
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
        if not _private.known_contiguous(fake(self.output)):
            return "the gradients would be written in another layout than the operands have"
        return None

    @property
    def is_worth_mentioning(self) -> bool:
        """At best it ties with stock."""
        return False

    def replace(self, graph: Builder) -> Replacement:
        operands = [graph.tensor(node) for node in self.inputs]
        operands[0] = self.view.apply(graph, operands[0])
        if self.halves is not None:
            both = operands[0].chunk(2, self.halves)
            operands = [both[0], both[1]]
        numbers = [torch.stack(list(map(graph.scalar, self.region.numbers.values())))] if self.region.numbers else []
        return Replacement({self.output: torch.ops.inductor_ext.gate.default(*operands, self._argument, 0.0, *numbers)})

    def describe(self) -> str:
        why = self.passed_over if self.projected else "a and b are not projections of one input that it alone reads"
        return f"{in_words(self.formula)} on {summary(self.output)}, on its own: {why}"


def gates_at(node: fx.Node, projected: bool = False) -> list[Gate]:
    """With the longest chains, and then with the shortest."""
    if node.target is aten.glu.default:
        whole = source_of(node)
        return [Gate(node, (whole,), Region({node}), apply("glu", A, B), View(whole), projected, node.args[1])]  # type: ignore[arg-type]
    if node.target is not aten.mul.Tensor or len(factors := operands_of(node)) != 2:
        return []
    for views, (activated, other) in itertools.product((False, True), (factors, factors[::-1])):
        fills = known_equal(fake(activated).shape, fake(node).shape)
        if fills and (f := _activation(activated, views)) and (g := _Chain.of(other, other)):
            longest = Gate.of(node, _longest(activated, f, node), _longest(other, g, node), projected)
            shortest = Gate.of(node, f, g, projected)
            return [longest] if longest.inputs == shortest.inputs else [longest, shortest]
    return []


@GATE.rule(aten.mul.Tensor, aten.glu.default)
def find(search: Search, node: fx.Node) -> Iterator[Candidate]:
    """An activation that is written out has products of its own, which the gate after it has claimed by now."""
    yield from () if node in search.claimed else gates_at(node)
