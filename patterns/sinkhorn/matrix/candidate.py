"""A loop as a candidate, and the op call that replaces it."""

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from ....kernels.sinkhorn.spec import Operands, Side, Spec
from ....ops._sinkhorn.stored import normalised
from ...core.candidate import Builder, Candidate, Replacement
from ...core.graph import fake, is_visible, size_hint, size_or_one, summary
from ...core.judge import Judge
from ...core.region import Region
from ...core.steps import Axes, own_axes
from .. import cost
from ..axes import Views, arranged, order_of
from ..scalars import computed, with_run_time_numbers
from .half_steps import UNIT, Factor
from .loops import Step
from .neighbours import Neighbours


def _entrance(step: Step, views: Views) -> fx.Node:
    """The first half-step's matrix, as late in its views as the program has it whole."""
    matrix, applied = step.sums.matrix, step.formula.applied
    shared = [node for node in matrix.nodes if applied is not None and node in applied.nodes and is_visible(node)]
    whole = (node for node in reversed(shared) if all(len(labels) < 2 for labels in views.of(node).axes))
    return next((node for node in whole if None not in order_of(views.of(node).axes)), matrix.base)


def _labels(axes: Axes) -> list[int | None]:
    return [labels[0].axis if labels else None for labels in axes]


@dataclass
class MatrixLoop(Candidate):
    absorbs_writes = True

    steps: list[Step]
    views: Views
    entrance: fx.Node
    neighbours: Neighbours

    @classmethod
    def of(cls, steps: list[Step], views: Views, with_neighbours: bool) -> "MatrixLoop":
        region, first, entrance = Region(), steps[0].sums, _entrance(steps[0], views)
        factors = [factor for step in steps[:2] for factor in step.formula.factors]
        inputs = [factor.view.base for factor in factors if factor.view]
        for at, step in enumerate(steps):
            region.nodes.update(step.formula.nodes, step.matrix_views)
            for factor, model in zip(step.formula.factors, steps[at % 2].formula.factors, strict=True):
                if factor.view and model.view:
                    region.nodes.update(factor.view.nodes, views.repeats(factor.view.base, model.view.base))
        region.nodes -= set(views.of(entrance).nodes)
        match = cls(steps[-1].formula.node, (entrance, *inputs), region, steps, views, entrance, Neighbours(entrance))
        plain = UNIT not in (steps[0].axis, steps[1].axis)
        if with_neighbours and plain and None not in map(size_hint, match._sides) and match._is_small():
            dims = [_labels(views.of(entrance).axes).index(step.axis) for step in steps[:2]]
            match.neighbours = neighbours = Neighbours.around(region, entrance, match.output, dims, first.log)
            match.output, match.inputs = neighbours.exp or match.output, (*neighbours.inputs, *inputs)
        return match

    @property
    def _sides(self) -> list[Any]:
        shape = fake(self.steps[0].sums.matrix.base).shape
        return [1 if step.axis == UNIT else shape[step.axis] for step in self.steps[:2]]

    def _is_small(self) -> bool:
        return cost.is_small(self.region, *self._sides)

    @property
    def _order(self) -> list[int]:
        """The op's axes. The matrix's own two come last, and each group is in the order of memory."""
        labels, strides = _labels(self.views.of(self.entrance).axes), fake(self.neighbours.x).stride()
        pairs = [
            (label, size_hint(stride) or 0) for label, stride in zip(labels, strides, strict=True) if label is not None
        ]
        own = [step.axis for step in self.steps[:2]]
        pairs.sort(key=lambda pair: (pair[0] in own, -pair[1]))
        return [label for label, _ in pairs] + [UNIT] * (UNIT in own)

    def unsupported(self) -> str | None:
        if None in map(size_hint, self._sides):
            return "the size of the matrices depends on data"
        return None

    def unprofitable(self, judge: Judge) -> str | None:
        spec, sides = self._spec(), [size_or_one(side) for side in self._sides]
        columns, rows = sides if spec.first_dim == -1 else sides[::-1]
        entries = fake(self.entrance).numel()
        return cost.reason_to_decline(judge, self.region, spec, entries, rows, columns, self.needs_grad)

    def _vector(self, graph: Builder, factors: Sequence[Factor], step: Step) -> Any:
        """Factors as one tensor, with the axes that a half-step's sums have."""
        log, terms = step.sums.log, []
        for factor in factors:
            if factor.view is None:
                term = computed(graph, factor.number)
            else:
                met, base = dict(factor.labels), factor.view.base
                have = [step.labels[met[axis]] if axis in met else None for axis in range(fake(base).ndim)]
                term = arranged(graph.tensor(base), have, [label for label in self._order if label != step.axis])
                if len(factors) > 1 or factor.power != 1 or not fake(base).is_floating_point():
                    term = term.float()
            if factor.power != 1:
                term = term * computed(graph, factor.power) if log else 1 / term
            terms.append(term)
        return functools.reduce(operator.add if log else operator.mul, terms) if terms else None

    def _spec(self) -> Spec:
        sums, order = self.steps[0].sums, self._order
        units = [step.formula.unit for step in self.steps[:2]]
        first, second = (
            Side(unit.constant, unit.eps, unit.guard == "add", unit.guard == "clamp_min") for unit in units
        )
        first_dim = -1 if order[-1] == self.steps[0].axis else -2
        spec = Spec(len(self.steps), first_dim, sums.log, first, second, True, not self._is_small(), sums.absolute)
        spec = spec._replace(
            exp=self.neighbours.exp is not None,
            logits=self.neighbours.logits,
            dtype=str(fake(self.output).dtype).removeprefix("torch."),
        )
        if self.neighbours.softmax is None:
            return spec
        softmax = -1 if _labels(self.views.of(self.entrance).axes)[self.neighbours.softmax] == order[-1] else -2
        return spec._replace(softmax=softmax, offset=self.neighbours.offset)

    def _operands(self, graph: Builder, spec: Spec) -> Operands:
        neighbours, order = self.neighbours, self._order
        labels = _labels(self.views.of(self.entrance).axes)
        x = arranged(graph.tensor(neighbours.x), labels, order)
        if spec.factored and fake(neighbours.x).dtype != fake(self.output).dtype == torch.float32:
            x = x.float()
        first, second = (self._vector(graph, s.formula.unit.factors, s) for s in self.steps[:2])
        scale = None if neighbours.scale is None else graph.tensor(neighbours.scale).reshape(())
        bias = None
        if neighbours.bias is not None:
            long = [bool(axis) for axis in own_axes(fake(neighbours.bias).shape)]
            have = [
                label if is_long else None
                for label, is_long in zip(labels[len(labels) - len(long) :], long, strict=True)
            ]
            bias = arranged(graph.tensor(neighbours.bias), have, order)
        return Operands(x, first, second, None, scale, bias)

    def replace(self, graph: Builder) -> Replacement:
        spec, last = self._spec(), self.steps[-1]
        operands, spec = with_run_time_numbers(graph, self._operands(graph, spec), spec)
        learnt = self.needs_grad and any(fake(node).requires_grad for node in self.inputs[1:])
        result = normalised(operands, spec, self.needs_grad, learnt)
        have = [None if label == UNIT else label for label in self._order]
        want = [last.labels[label] for label in order_of(last.formula.axes) if label is not None]
        return Replacement({self.output: arranged(result, have, want)})

    @property
    def saved_inputs(self) -> Sequence[fx.Node]:
        """Autograd saves the result of an `exp` or a softmax, and not its input."""
        exponentiates = self.steps[0].sums.log or self.neighbours.x is not self.entrance
        return [node for node in self.inputs[0 if exponentiates else 1 :] if node is not self.neighbours.scale]

    def saved_bytes(self) -> int:
        return cost.saved_bytes(fake(self.entrance).numel(), self._sides, len(self.steps)) * self.needs_grad

    @property
    def subject(self) -> fx.Node:
        return self.entrance

    def describe(self) -> str:
        form = "in the log domain" * self.steps[0].sums.log
        words = [f"{len(self.steps)} half-steps", form, f"on {summary(self.entrance)}", self.neighbours.describe()]
        return " ".join(filter(None, words))
