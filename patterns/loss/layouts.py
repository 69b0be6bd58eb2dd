"""Where a tensor's elements come from, among the rows of a product: the slices, transpositions and sums on the way.

Elements are counted in logical order, so reshapes leave no trace.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor

from ..core.candidate import Builder
from ..core.graph import same


@dataclass(frozen=True, eq=False)
class Step:
    kind: Literal["slice", "permute", "sum"]
    sizes: Sequence[Any]  # before the step
    how: tuple[Any, ...]  # (dim, start, stop, step); the order of the dims; or the summed dims

    def _index(self, graph: Builder) -> tuple[slice, ...]:
        return *[slice(None)] * self.how[0], slice(*(None if n is None else graph.number(n) for n in self.how[1:]))

    def apply(self, graph: Builder, vector: Tensor) -> Tensor:
        tensor = vector.reshape(graph.numbers(self.sizes))
        if self.kind == "slice":
            return tensor[self._index(graph)].reshape(-1)
        return (tensor.permute(self.how) if self.kind == "permute" else tensor.sum(self.how)).reshape(-1)

    def undo(self, graph: Builder, vector: Tensor) -> Tensor:
        """Give each element the value of the one that it goes to, or zero."""
        sizes = graph.numbers(self.sizes)
        if self.kind == "slice":
            dim, span = self.how[0], self._index(graph)[-1]
            part = vector.reshape([*sizes[:dim], -1, *sizes[dim + 1 :]])
            tensor = vector.new_zeros(sizes).slice_scatter(part, dim, span.start, span.stop, span.step)
        elif self.kind == "permute":
            tensor = vector.reshape([sizes[dim] for dim in self.how])
            tensor = tensor.permute([self.how.index(dim) for dim in range(len(sizes))])
        else:
            tensor = vector.reshape([1 if dim in self.how else size for dim, size in enumerate(sizes)]).expand(sizes)
        return tensor.reshape(-1)


@dataclass(frozen=True, eq=False)
class Layout:
    steps: tuple[Step, ...] = ()
    total: bool = False  # all rows are summed into one element

    def matches(self, other: "Layout") -> bool:
        return repr(self) == repr(other)  # Comparing symbolic sizes would add guards.

    @property
    def summed(self) -> bool:
        return self.total or any(step.kind == "sum" for step in self.steps)

    @property
    def drops_rows(self) -> bool:
        return any(step.kind == "slice" for step in self.steps)

    def sliced(self, sizes: Sequence[Any], dim: int, *span: Any) -> "Layout":
        merged = math.prod(sizes[:dim]), sizes[dim], math.prod(sizes[dim + 1 :])
        return Layout((*self.steps, Step("slice", merged, (1, *span))))

    def permuted(self, sizes: Sequence[Any], order: Sequence[int]) -> "Layout":
        long = [dim for dim in order if not same(sizes[dim], 1)]
        return self if long == sorted(long) else Layout((*self.steps, Step("permute", tuple(sizes), tuple(order))))

    def summed_over(self, sizes: Sequence[Any], dims: Sequence[int]) -> "Layout":
        return Layout((*self.steps, Step("sum", tuple(sizes), tuple(dims))))

    def from_rows(self, graph: Builder, vector: Tensor) -> Tensor:
        for step in self.steps:
            vector = step.apply(graph, vector)
        return vector.sum() if self.total else vector

    def to_rows(self, graph: Builder, vector: Tensor) -> Tensor:
        for step in reversed(self.steps):
            vector = step.undo(graph, vector)
        return vector
