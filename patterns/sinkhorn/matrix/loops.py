"""Chain half-steps into loops: runs in which two kinds take turns, and nothing else sees what lies between."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

from torch import fx

from ..axes import Views, order_of
from ..scalars import rounded
from .half_steps import UNIT, Factor, Formula, HalfSteps, Sums


@dataclass(frozen=True)
class Step:
    formula: Formula
    labels: dict[int, int]  # the loop's for each of the formula's
    kind: Hashable  # equal for half-steps that do the same

    @property
    def sums(self) -> Sums:
        return self.formula.sums

    @property
    def axis(self) -> int:
        return self.labels[self.sums.axis]

    @property
    def matrix_views(self) -> set[fx.Node]:
        return {*self.sums.matrix.nodes, *(self.formula.applied.nodes if self.formula.applied else ())}


def _step(formula: Formula, labels: dict[int, int], views: Views) -> Step:
    def describe(factor: Factor) -> Hashable:
        source = views.key(factor.view.base) if factor.view else rounded(factor.number)
        return source, tuple((own, labels[label]) for own, label in factor.labels), rounded(factor.power)

    unit, sums = formula.unit, formula.sums
    marginal = rounded(unit.constant), tuple(map(describe, unit.factors))
    return Step(formula, labels, (labels[sums.axis], sums.log, sums.absolute, formula.guard, formula.eps, marginal))


def _is_private(nodes: set[fx.Node], readers: set[fx.Node]) -> bool:
    return all(readers.issuperset(node.users) for node in nodes)


def _chains(found: HalfSteps) -> list[list[Sums]]:
    """Each of a chain's half-steps reads the one before."""
    chains: list[list[Sums]] = []
    ending_in: dict[Sums, list[Sums]] = {}
    for sums in found.sums:
        if sums.stops:
            chain = ending_in.pop(sums.previous.sums, None) if sums.previous else None
            if chain is None:
                chains.append(chain := [])
            chain.append(sums)
            ending_in[sums] = chain
    return [chain for chain in chains if len(chain) > 1]


class _Cutter:
    def __init__(self, chain: Sequence[Sums], views: Views) -> None:
        self._chain, self._views = chain, views

    def _labels(self, loop: Sequence[Step], sums: Sums) -> dict[int, int]:
        if loop:  # Its matrix is the last result, whose axes may be in another order.
            axes, known = loop[-1].formula.axes, loop[-1].labels
            pairs = [
                (at, known[label.axis]) for at, labels in enumerate(axes) for label in labels if label.axis is not None
            ]
            return dict([*pairs, (UNIT, UNIT)])
        return {label: label for label in (*order_of(sums.matrix.axes), UNIT) if label is not None}

    def _may_follow(self, loop: Sequence[Step], step: Step) -> bool:
        first, last, sums, own = loop[0].sums, loop[-1], step.sums, set(step.formula.nodes)
        if step.axis == last.axis or (sums.log, sums.absolute) != (first.log, first.absolute):
            return False
        if len(loop) > 1 and step.kind != loop[-2].kind:
            return False
        whole = all(len(labels) < 2 for labels in last.formula.axes)
        return whole and _is_private({last.formula.node, *step.matrix_views}, own | step.matrix_views)

    def _ending(self, loop: Sequence[Step], sums: Sums, like: Step | None = None) -> Step | None:
        """The earliest stop at which a half-step can end a loop. With `like`, one that has that step's value."""
        for formula in sums.stops:
            step = _step(formula, like.labels if like else self._labels(loop, sums), self._views)
            fits = (
                (step.kind == like.kind and formula.node in like.formula.nodes)
                if like
                else self._may_follow(loop, step)
            )
            if fits and _is_private(set(formula.nodes[:-1]), set(formula.nodes)):
                return step
        return None

    def _loop_from(self, start: int) -> list[Step]:
        loop: list[Step] = []
        for at in range(start, len(self._chain)):
            sums, read = self._chain[at], self._chain[at + 1].previous if at + 1 < len(self._chain) else None
            step = read and _step(read, self._labels(loop, sums), self._views)
            if step and (not loop or self._may_follow(loop, step)) and self._ending(loop, sums, step):
                loop.append(step)
                continue
            if loop and (step := self._ending(loop, sums)):
                loop.append(step)
            break
        return loop[:-1] + [self._ending(loop, step.sums, step) or step for step in loop[-1:]]

    def loops(self) -> Iterator[list[Step]]:
        at = 0
        while at + 1 < len(self._chain):
            loop = self._loop_from(at)
            if len(loop) == 2 and len(later := self._loop_from(at + 1)) > 2:  # An odd first step is left out.
                at, loop = at + 1, later
            if len(loop) > 1:
                yield loop
            at += max(len(loop), 1)


def loops(found: HalfSteps) -> list[list[Step]]:
    return [loop for chain in _chains(found) for loop in _Cutter(chain, found.views).loops()]
