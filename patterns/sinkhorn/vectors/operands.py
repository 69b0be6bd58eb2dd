"""A loop's tensors as the ops take them, and its outputs from their results."""

import functools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import fx

from ...core.candidate import Builder
from ...core.graph import fake
from ..axes import arranged
from ..scalars import Scalar, computed, is_negative, is_symbolic, lone_entry, rounded
from .algebra import is_lone
from .forms import Placed
from .half_steps import Hidden
from .loops import Loop, Output

_MASKED = -1e30  # the potential of a masked line. Unlike -inf, it leaves no NaN where all lines are masked.


def sizes_of(placed: Iterable[Placed]) -> dict[int, Any]:
    """By label."""
    return {label: fake(it.node).shape[own] for it in placed for own, label in it.labels}


class Assembler:
    """Each tensor comes with the axes that are asked for by their labels, in a shape that broadcasts to them."""

    def __init__(self, graph: Builder, loop: Loop) -> None:
        self.graph, self._loop, self._first = graph, loop, loop.steps[0]
        self.neutral = float(not loop.log)

    def tensor(self, placed: Placed, labels: Sequence[int]) -> Any:
        """Without its weight."""
        if is_lone(placed.node) and fake(placed.node).dtype != torch.bool:
            return lone_entry(self.graph, placed.node)
        met = dict(placed.labels)
        return arranged(self.graph.tensor(placed.node), [met.get(own) for own in range(fake(placed.node).ndim)], labels)

    def combined(self, parts: Iterable[tuple[Any, Scalar]], constant: Scalar, log: bool | None = None) -> Any:
        """A form's value, from tensors and their weights. None if it is neutral."""
        log = self._loop.log if log is None else log
        values, divisors = [], []
        for tensor, weight in parts:
            if rounded(weight) == "1":
                values.append(tensor.float())
            elif rounded(weight) == "-1" and not log:
                divisors.append(tensor.float())
            else:
                values.append((operator.mul if log else operator.pow)(tensor.float(), computed(self.graph, weight)))
        if is_symbolic(constant) or constant != float(not log) or (divisors and not values):
            values.append(self.graph.full((), 1.0) * computed(self.graph, constant))
        result = functools.reduce(operator.add if log else operator.mul, values) if values else None
        return functools.reduce(operator.truediv, divisors, result)

    def of(self, terms: Iterable[Placed], constant: Scalar, labels: Sequence[int], log: bool | None = None) -> Any:
        return self.combined([(self.tensor(term, labels), term.weight) for term in terms], constant, log)

    def _hidden(self, masks: Iterable[Hidden], labels: Sequence[int]) -> Any:
        tensors = [
            (self.tensor(it.mask, labels).bool(), it.inverted) for it in sorted(masks, key=lambda it: it.mask.node)
        ]
        return functools.reduce(operator.or_, [~tensor if inverted else tensor for tensor, inverted in tensors])

    def _masked_lines(self, side: int, labels: Sequence[int]) -> Any:
        """Those that the other side does not read, as a column or a row of the matrix. None if there are no masks."""
        own, other = self._loop.steps[side], self._loop.steps[1 - side]
        found = [it for it in other.hidden if not it.mask.varies_along(own.axis)]
        parts = [self._hidden(found, labels)] if found else []
        if own.hidden:
            shape = self.graph.numbers([sizes_of([own.matrix])[label] for label in labels])
            parts.append(self._hidden(own.hidden, labels).expand(shape).all(labels.index(own.axis), keepdim=True))
        return functools.reduce(operator.or_, parts) if parts else None

    @property
    def _is_masked(self) -> bool:
        return any(step.hidden for step in self._loop.steps)

    def matrix(self, labels: Sequence[int], scaled: bool) -> Any:
        """Unless it is `scaled`, in units of the first half-step's scale.

        A masked line's entries are neutral, so that its sums are finite and its marginal decides its vector.
        """
        first, unit = self._first, 1.0 if scaled else self._first.matrix.weight
        terms = [it._replace(weight=it.weight / unit) for it in (first.matrix, *first.addends(self._loop.sides[0]))]
        if len(terms) == 1 and rounded(terms[0].weight) == "1":
            matrix = self.tensor(first.matrix, labels)
        else:
            matrix = self.of(terms, self.neutral, labels)
        if not self._is_masked:
            return matrix
        if entries := [it for it in first.hidden if all(map(it.mask.varies_along, self._loop.sides))]:
            sign = -1 if is_negative(unit) else 1
            matrix = matrix.masked_fill(self._hidden(entries, labels), -math.inf * sign if self._loop.log else 0.0)
        for lines in (self._masked_lines(side, labels) for side in (0, 1)):
            matrix = matrix if lines is None else matrix.masked_fill(lines, self.neutral)
        return matrix

    def vector(self, at: int, batch: Sequence[int], constant: Scalar | None = None) -> Any:
        """What half-step `at` reads beside the sums before it: the start, or a marginal. None if it is neutral."""
        step, kept = self._loop.steps[at], self._loop.sides[at % 2]
        vector = self.of(step.marginal(kept), step.constant if constant is None else constant, [*batch, step.axis])
        lines = self._masked_lines(1 - at % 2, [*batch, step.axis, kept]) if self._is_masked else None
        if lines is None:
            return vector
        vector = self.graph.full((), self.neutral) if vector is None else vector
        lines = (lines | self.graph.full((1, 1), 0.0).bool()).squeeze(-1)
        return torch.where(lines, _MASKED if self._loop.log else 0.0, vector)

    def _output(self, output: Output, sums: dict[fx.Node, tuple[Any, list[int]]]) -> Any:
        parts = [(self.tensor(term, output.labels), term.weight) for term in output.tensors]
        for term in sorted(output.sums, key=lambda term: term.node):
            tensor = arranged(*sums[term.node], output.labels)
            if term.guard.op:
                tensor = getattr(tensor, term.guard.op)(computed(self.graph, term.guard.eps))
            parts.append((tensor, term.weight))
        return self.combined(parts, output.constant)

    def outputs(self, results: Sequence[Any], batch: Sequence[int]) -> dict[fx.Node, Any]:
        """`results` are each side's last sums."""
        steps, sides = self._loop.steps, self._loop.sides
        last = range(max(len(steps) - 2, 0), len(steps))
        sums = {steps[at].reduction.node: (results[at % 2], [*batch, sides[at % 2]]) for at in last}
        return {node: self._output(output, sums) for node, output in self._loop.outputs.items()}
