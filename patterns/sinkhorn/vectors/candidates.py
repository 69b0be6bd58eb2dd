"""A loop as a candidate, and the loop on a stored matrix that one eps serves."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import fx

from ....kernels.sinkhorn.spec import Operands, Side, Spec
from ....ops._sinkhorn.stored import run
from ...core.calls import call_of
from ...core.candidate import Builder, Candidate, Replacement
from ...core.graph import fake, size_hint, size_or_one, summary
from ...core.judge import Judge
from .. import cost
from ..scalars import is_learnt, is_symbolic, rounded, with_run_time_numbers
from .loops import Loop
from .operands import Assembler, sizes_of


@dataclass
class VectorLoop(Candidate):
    follows_grad_mode = True
    takes_any_scalars = True

    loop: Loop

    @property
    def outputs(self) -> Sequence[fx.Node]:
        return list(self.loop.outputs)

    @property
    def subject(self) -> fx.Node:
        return self.loop.steps[0].matrix.node

    @property
    def saved_inputs(self) -> Sequence[fx.Node]:
        """Stock reads the matrix in its backward too."""
        return [node for node in self.inputs if node is not self.subject]

    def sizes(self, labels: Sequence[int]) -> list[Any]:
        sizes = sizes_of([self.loop.steps[0].matrix])
        return [sizes[label] for label in labels]

    def unsupported(self) -> str | None:
        loop = self.loop
        if None in map(size_hint, self.sizes(loop.sides)):
            return "the size of the matrices depends on data"
        if self.needs_grad and not all(call_of(node).modes.grad for node in loop.region.nodes):
            return "the grad mode changes within the pattern"
        if self.needs_grad and any(is_learnt(step.damping) for step in loop.steps):
            return "the damping is learned, and the op gives it no gradient"
        return None

    def describe(self) -> str:
        steps = self.loop.steps
        traits = {
            "damping": any(rounded(step.damping) != "1" for step in steps) and self.loop.is_uniform,
            "a schedule": not self.loop.is_uniform,
            "masks": any(step.hidden for step in steps),
        }
        form, having = "potentials" if self.loop.log else "scaling vectors", [it for it, has in traits.items() if has]
        count = f"{len(steps)} half-step{'s' * (len(steps) > 1)}"
        return f"{count} of {form} on {summary(self.subject)}" + f" with {' and '.join(having)}" * bool(having)


@dataclass
class StoredLoop(VectorLoop):
    @classmethod
    def of(cls, loop: Loop) -> "StoredLoop":
        return cls(max(loop.outputs), loop.inputs, loop.region, loop)

    @property
    def _order(self) -> list[int]:
        """The op's axes. The matrix's own two come last, and each group is in the order of memory."""
        matrix = self.loop.steps[0].matrix
        strides = {label: size_hint(fake(matrix.node).stride(own)) or 0 for own, label in matrix.labels}
        return sorted(strides, key=lambda label: (label in self.loop.sides, -strides[label]))

    def _side(self, at: int) -> Side:
        """What half-step `at` makes of its sums is what the next one reads."""
        neutral = float(not self.loop.log)
        if at + 1 >= len(self.loop.steps):
            return Side(neutral)
        step = self.loop.steps[at + 1]
        constant, (op, eps) = neutral if is_symbolic(step.constant) else step.constant, step.guard
        return Side(
            constant, eps, op == "add", op == "clamp_min", 1.0 if rounded(step.damping) == "1" else step.damping
        )

    @property
    def spec(self) -> Spec:
        first_dim = -1 if self._order[-1] == self.loop.sides[1] else -2
        sides = self._side(0), self._side(1)
        return Spec(len(self.loop.steps), first_dim, self.loop.log, *sides, matrix=False, factored=True)

    def unprofitable(self, judge: Judge) -> str | None:
        rows, columns = (size_or_one(size) for size in self.sizes(self._order[-2:]))
        entries = fake(self.subject).numel()
        return cost.reason_to_decline(judge, self.region, self.spec, entries, rows, columns, self.needs_grad)

    def replace(self, graph: Builder) -> Replacement:
        cost.is_small(self.region, *self.sizes(self.loop.sides))  # The op's results differ with the answer.
        parts, steps, batch = Assembler(graph, self.loop), self.loop.steps, self._order[:-2]
        marginals = [
            parts.vector(at, batch, step.constant if is_symbolic(step.constant) else parts.neutral)
            for at, step in enumerate(steps[1:3], 1)
        ]
        first, second, *_ = *marginals, None
        operands = Operands(parts.matrix(self._order, scaled=True), first, second, parts.vector(0, batch))
        results = run(*with_run_time_numbers(graph, operands, self.spec), self.needs_grad)
        return Replacement(parts.outputs(results, batch))

    def saved_bytes(self) -> int:
        entries = math.prod(self.sizes(self._order))
        return cost.saved_bytes(entries, self.sizes(self.loop.sides[::-1]), len(self.loop.steps)) * self.needs_grad
