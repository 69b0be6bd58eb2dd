"""Where a tensor's elements come from, among the rows of a product: the slices, transpositions and sums on the way.

Elements are counted in logical order, so reshapes leave no trace.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..core.candidate import Builder
from ..core.graph import known_equal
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


def _ends_before(a: Slice, b: Slice) -> bool:
    stop, start = a.bounds[1], b.bounds[0]
    return stop is not None and start is not None and all(map(statically_known_true, (stop >= 0, stop <= start)))


@dataclass(frozen=True, eq=False)
class Layout:
    steps: tuple[Permute | Slice | Sum, ...] = ()
    total: bool = False  # all rows are summed into one element, or stand in several that only a sum may read

    def matches(self, other: "Layout") -> bool:
        return repr(self) == repr(other)  # Comparing symbolic sizes would add guards.

    @property
    def summed(self) -> bool:
        return self.total or any(isinstance(step, Sum) for step in self.steps)

    @property
    def drops_rows(self) -> bool:
        return any(isinstance(step, Slice) for step in self.steps)

    def is_apart_from(self, other: "Layout") -> bool:
        """Whether they are sure to have no row in common."""
        a, b = next(((a, b) for a, b in zip(self.steps, other.steps, strict=False) if repr(a) != repr(b)), (None, None))
        if not (isinstance(a, Slice) and isinstance(b, Slice) and known_equal(a.before, b.before)):
            return False
        return _ends_before(a, b) or _ends_before(b, a)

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

    def _numbers(self, graph: Builder, count: Any, like: Tensor) -> Tensor:
        return graph.call(torch.arange, graph.number(count), device=graph.example(like).device)  # type: ignore[no-any-return]

    def rows_from_rows(self, graph: Builder, matrix: Tensor) -> Tensor:
        """`from_rows`, with several values a row."""
        if not self.steps:
            return matrix
        return matrix[self.from_rows(graph, self._numbers(graph, graph.example(matrix).shape[0], matrix))]

    def rows_to_rows(self, graph: Builder, matrix: Tensor) -> Tensor:
        """Likewise `to_rows`, but a row that goes nowhere gets the first element's values."""
        if not self.steps:
            return matrix
        return matrix[self.to_rows(graph, self._numbers(graph, graph.example(matrix).shape[0], matrix))]
