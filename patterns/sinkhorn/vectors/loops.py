"""Cut a chain of reductions into loops: half-steps on one matrix, of which only the last two are read outside."""

import heapq
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import fx

from ...core.calls import call_of
from ...core.graph import fake, is_spare, is_visible
from ...core.lift import follow
from ...core.region import Region
from ..alternation import Reduction
from ..axes import Views, aligned, is_identity, order_of
from ..scalars import Scalar, rounded
from .algebra import Algebra, Reach
from .forms import Form, Placed, Term
from .half_steps import HalfStep, is_log, read_half_step
from .matrices import Matrices
from .points import Points, read_points

_TAIL = 48  # calls after the last reduction that may still be a part of the loop
_LONG_STAGE = 8  # half-steps with one eps. From here on, a loop for each stage is faster than one for all.


class Output(NamedTuple):
    """A value that the rest of the graph reads."""

    labels: list[int]  # of its entries, in order
    constant: Scalar
    sums: list[Term]
    tensors: list[Placed]


class Ending(NamedTuple):
    outputs: dict[fx.Node, Output]
    nodes: set[fx.Node]  # that depend on the loop's sums


@dataclass(frozen=True)
class Loop:
    log: bool
    steps: list[HalfStep]
    sides: tuple[int, int]  # the labels of the lines that the first half-step and the second make sums for
    outputs: dict[fx.Node, Output]
    region: Region
    inputs: tuple[fx.Node, ...]
    points: Points | None

    @property
    def batch(self) -> list[int]:
        return [label for label in self.steps[0].labels if label not in self.sides]

    @property
    def is_uniform(self) -> bool:
        return _stage(self.steps, self.sides) == len(self.steps)


def _sides(steps: Sequence[HalfStep]) -> tuple[int, int]:
    first = steps[0]
    if len(steps) > 1:
        return steps[1].axis, first.axis
    others = [label for label in first.labels if label != first.axis]
    return next((label for label in reversed(others) if not first.addends(label)), others[-1]), first.axis


def _stage(steps: Sequence[HalfStep], sides: tuple[int, int]) -> int:
    """How many of the half-steps have one scale, and for each side one marginal, damping and guard."""
    for at, step in enumerate(steps):
        kept = sides[at % 2]
        changes = at > 2 and step.kind(kept) != steps[at - 2].kind(kept)
        if changes or rounded(step.matrix.weight) != rounded(steps[0].matrix.weight):
            return at
    return len(steps)


class Cutter:
    def __init__(self, chain: Sequence[Reduction], views: Views, matrices: Matrices) -> None:
        self._chain, self._views, self._matrices = chain, views, matrices
        self._ages = {reduction.node: at for at, reduction in enumerate(chain)}
        self._horizon = call_of(chain[-1].node).position + _TAIL
        follow(list(self._ages), self._date)
        within = self._ancestors([chain[-1].node], 0, set())
        self._seen = {self._ages[node] for node in within - {chain[-1].node} if self._readers(node, within)}

    def _date(self, node: fx.Node) -> bool:
        self._ages[node] = max(self._ages.get(given, -1) for given in (node, *node.all_input_nodes))
        return call_of(node).position < self._horizon

    def _age(self, node: fx.Node) -> int:
        return self._ages.get(node, -1 if call_of(node).position < self._horizon else len(self._chain))

    def _ancestors(self, nodes: Sequence[fx.Node], first: int, known: set[fx.Node]) -> set[fx.Node]:
        """These, and those of their ancestors that depend on half-steps from `first` on. None of `known`."""
        found, pending = set(), list(nodes)
        while pending:
            if (node := pending.pop()) not in found and node not in known and self._age(node) >= first:
                found.add(node)
                pending += node.all_input_nodes
        return found

    @staticmethod
    def _readers(node: fx.Node, within: set[fx.Node]) -> list[fx.Node]:
        return [user for user in node.users if user not in within and not is_spare(user)]

    def _matrix_key(self, step: HalfStep, kept: int) -> Hashable:
        addends = frozenset(term.key(step.matrix.weight) for term in step.addends(kept))
        return self._matrices.key(step.matrix.node), addends

    def _may_follow(self, steps: Sequence[HalfStep], step: HalfStep) -> bool:
        last = steps[-1]
        if step.previous is None or step.previous.node is not last.reduction.node or step.axis == last.axis:
            return False
        if self._matrix_key(step, last.axis) != self._matrix_key(last, step.axis):
            return False
        if len(steps) > 1:
            return step.axis == steps[-2].axis and step.hidden == steps[-2].hidden
        pairs = (step, last), (last, step)  # A mask that is not a mask of whole lines is the matrix's.
        return all(it in b.hidden for a, b in pairs for it in a.hidden if it.mask.varies_along(b.axis))

    def _grown(self, first: int, reach: Reach) -> tuple[Algebra, list[HalfStep]]:
        start = self._chain[first]
        algebra = Algebra(self._views, is_log(start), call_of(start.node).modes.grad, reach, self._age, first)
        seen = min((age for age in self._seen if age >= first), default=len(self._chain))
        steps: list[HalfStep] = []
        for reduction in self._chain[first : seen + 3]:
            same_mode = call_of(reduction.node).modes.grad == call_of(start.node).modes.grad
            step = read_half_step(algebra, self._matrices, reduction) if same_mode else None
            if step is None or (steps and not self._may_follow(steps, step)):
                break
            steps.append(step)
        return algebra, steps

    def _output(self, algebra: Algebra, form: Form, steps: Sequence[HalfStep]) -> Output | None:
        """A vector in one side's last sums, or in the log domain a matrix in both sides'."""
        last = [step.reduction.node for step in steps[-2:]]
        if form.masks or not form.sums or any(term.node not in last for term in form.sums):
            return None
        if any(algebra.depends(term.node) or not is_visible(term.node) for term in form.tensors):
            return None
        if len(form.sums) == 1 and form.sums[0].is_whole:
            frame = form.sums[0].axes
        elif form.log and (matrix := next((it for it in form.tensors if it.node is steps[0].matrix.node), None)):
            frame = self._matrices.frame(matrix)
        else:
            return None
        tensors = [placed for term in form.tensors if (placed := Placed.of(term, frame))]
        fits = all(is_identity(aligned(term.axes, frame)) for term in form.sums) and None not in order_of(frame)
        labels = [label for label in order_of(frame) if label is not None]
        return Output(labels, form.constant, form.sums, tensors) if fits and len(tensors) == len(form.tensors) else None

    def _ending(self, algebra: Algebra, first: int, steps: Sequence[HalfStep]) -> Ending | None:
        """Each output is the earliest node on its way that can be computed from the op's results."""
        nodes, outputs = self._ancestors([steps[-1].result], first, set()), {}
        pending = sorted(nodes)
        while pending:
            if not (readers := self._readers(node := heapq.heappop(pending), nodes)):
                continue
            if is_visible(node) and (output := self._output(algebra, algebra.form(node), steps)):
                outputs[node] = output
                continue
            for reader in readers:
                if self._age(reader) >= first + len(steps) or fake(reader) is None:
                    return None
                algebra.form(reader)
                if reader not in algebra.expanded:
                    return None
            for added in self._ancestors(readers, first, nodes):
                nodes.add(added)
                heapq.heappush(pending, added)
        # What the last readers took in may have been all that read an earlier node.
        outputs = {node: output for node, output in outputs.items() if self._readers(node, nodes)}
        return Ending(outputs, nodes) if outputs else None

    def _ended(self, algebra: Algebra, first: int, steps: list[HalfStep]) -> tuple[list[HalfStep], Ending] | None:
        """The op does not give a masked line's sums. Two half-steps then stay as they are, and read only the others."""
        masked = any(step.hidden for step in steps)
        for count in range(len(steps), max(len(steps) - 3, 3 * masked), -1):
            if masked:
                within = self._ancestors([steps[count - 2].result], first, set())
                if any(self._readers(node, within) for node in within if self._age(node) < first + count - 2):
                    continue
            if ending := self._ending(algebra, first, kept := steps[: count - 2 * masked]):
                return kept, ending
        return None

    def _surroundings(
        self, algebra: Algebra, steps: Sequence[HalfStep], ending: Ending
    ) -> tuple[Region, list[fx.Node]]:
        """All that the loop stands for, and the tensors that it reads."""
        region, inputs, pending = Region(set(ending.nodes)), dict[fx.Node, None](), sorted(ending.nodes)
        while pending:
            for given in pending.pop().all_input_nodes:
                if given in algebra.expanded and given not in region.nodes:
                    region.nodes.add(given)
                    pending.append(given)
                elif given not in region.nodes and is_visible(given):
                    inputs[first := algebra.twins.get(given, given)] = None
                    region.nodes |= self._views.repeats(given, first)
        for node in {step.matrix.node for step in steps} - {steps[0].matrix.node}:
            one, other = self._matrices.of(steps[0].matrix.node), self._matrices.of(node)
            region.nodes |= (one.region.nodes ^ other.region.nodes) | self._views.repeats(other.root, one.root)
            inputs.pop(node, None)
        return region, list(inputs)

    def _loop_from(self, first: int, reach: Reach) -> Loop | None:
        algebra, steps = self._grown(first, reach)
        if not steps:
            return None
        sides, plain = _sides(steps), not any(step.hidden for step in steps)
        plain = plain and not steps[0].addends(sides[0])
        points = read_points(self._views, self._matrices, steps[0].matrix.node, sides) if plain else None
        if points is None and (stage := _stage(steps, sides)) >= _LONG_STAGE:
            steps = steps[:stage]
        if (ended := self._ended(algebra, first, steps)) is None or (len(ended[0]) < 2 and points is None):
            return None
        region, inputs = self._surroundings(algebra, *ended)
        return Loop(algebra.log, ended[0], sides, ended[1].outputs, region, tuple(inputs), points)

    def _longest_from(self, first: int) -> Loop | None:
        best = None
        for reach in Reach:
            if _length(best) < min(4, len(self._chain) - first):
                best = max(best, self._loop_from(first, reach), key=_length)
        return best

    def loops(self) -> Iterator[Loop]:
        at = 0
        while at < len(self._chain):
            loop = self._longest_from(at)
            if _length(loop) == 2 and _length(later := self._longest_from(at + 1)) > 2:  # An odd first step stays.
                at, loop = at + 1, later
            if loop:
                yield loop
            at += max(_length(loop), 1)


def _length(loop: Loop | None) -> int:
    return len(loop.steps) if loop else 0
