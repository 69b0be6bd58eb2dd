"""Where a tensor's elements come from, among the rows of a product: the slices, transpositions and sums on the way.

Elements are counted in logical order, so reshapes leave no trace.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..core.candidate import Builder
from ..core.steps import Permute, Reshape, Slice


@dataclass(frozen=True, eq=False)
class Sum:
    before: Sequence[Any]
    dims: tuple[int, ...]

    @property
    def after(self) -> list[Any]:
        return [1 if dim in self.dims else size for dim, size in enumerate(self.before)]

    def apply(self, graph: Builder, tensor: Tensor) -> Tensor:
        return tensor.sum(self.dims)

    def undo(self, graph: Builder, tensor: Tensor) -> Tensor:
        return tensor.expand(graph.numbers(self.before))


@dataclass(frozen=True, eq=False)
class Layout:
    steps: tuple[Permute | Slice | Sum, ...] = ()
    total: bool = False  # all rows are summed into one element

    def matches(self, other: "Layout") -> bool:
        return repr(self) == repr(other)  # Comparing symbolic sizes would add guards.

    @property
    def summed(self) -> bool:
        return self.total or any(isinstance(step, Sum) for step in self.steps)

    @property
    def drops_rows(self) -> bool:
        return any(isinstance(step, Slice) for step in self.steps)

    def then(self, step: Reshape | Permute | Slice | Sum) -> "Layout":
        if isinstance(step, Slice):  # How the other axes are grouped makes no difference.
            outer, inner = math.prod(step.before[: step.dim]), math.prod(step.before[step.dim + 1 :])
            step = Slice((outer, step.before[step.dim], inner), (outer, -1, inner), 1, step.bounds)
        return self if isinstance(step, Reshape) else Layout((*self.steps, step))

    def from_rows(self, graph: Builder, vector: Tensor) -> Tensor:
        for step in self.steps:
            vector = step.apply(graph, vector.reshape(graph.numbers(step.before))).reshape(-1)
        return vector.sum() if self.total else vector

    def to_rows(self, graph: Builder, vector: Tensor) -> Tensor:
        """Give each row the value of the element that it goes to, or zero."""
        for step in reversed(self.steps):
            vector = step.undo(graph, vector.reshape(graph.numbers(step.after))).reshape(-1)
        return vector
