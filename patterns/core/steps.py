"""The four things that a view can do. However a program spells a view, it is read as these.

A step also says where each axis goes, and can be taken again, or undone, on a replacement's tensors.
"""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from .candidate import Builder
from .graph import known_equal

MIXED = -2  # in the place of an axis, where a reshape has mixed several beyond telling


class Span(NamedTuple):
    """`size` entries, `step` apart along an axis of the base."""

    axis: int | None  # None for an expansion
    size: Any
    step: Any = 1


Axes = tuple[tuple[Span, ...], ...]  # For each axis, the spans that it merges, outermost first. Size 1 has none.


def own_axes(shape: Sequence[Any]) -> Axes:
    return tuple(() if known_equal(size, 1) else (Span(axis, size),) for axis, size in enumerate(shape))


def coalesced(spans: Sequence[Span]) -> list[Span]:
    """Neighbours that an axis was split into are one again."""
    result: list[Span] = []
    for span in spans:
        alike = result and result[-1].axis == span.axis != MIXED
        if alike and (span.axis is None or known_equal(result[-1].step, span.size * span.step)):
            span = span._replace(size=result.pop().size * span.size)
        result.append(span)
    return result


def _without(items: Sequence[Any], at: int) -> tuple[Any, ...]:
    return *items[:at], *items[at + 1 :]


@dataclass(frozen=True, eq=False)  # Comparing symbolic sizes would add guards.
class Step(ABC):
    before: Sequence[Any]  # shape
    after: Sequence[Any]

    @abstractmethod
    def moved(self, axes: Axes) -> Axes: ...

    @abstractmethod
    def apply(self, graph: Builder, tensor: Tensor) -> Tensor: ...

    def place_of(self, axis: int) -> int | None:
        """Where an axis is afterwards, if it stays whole and by itself. Any of size 1 can stand for another."""
        own = own_axes(self.before)
        moved = [list(map(id, spans)) for spans in self.moved(own)]
        return next((at for at in reversed(range(len(moved))) if moved[at] == list(map(id, own[axis]))), None)


def moved(axes: Axes, steps: Iterable[Step]) -> Axes:
    return functools.reduce(lambda axes, step: step.moved(axes), steps, axes)


def size_of(spans: Iterable[Span]) -> Any:
    return math.prod(span.size for span in spans)


def _take(spans: list[Span], sizes: list[Any]) -> list[tuple[Span, ...]]:
    """Remove the last of a reshape's `sizes`, or as many as come out even with the spans. Returns their axes."""
    for count in range(len(spans) + 1):
        if known_equal(size_of(taken := spans[len(spans) - count :]), sizes[-1]):
            del spans[len(spans) - count :], sizes[-1]
            return [tuple(taken)]
    if spans and isinstance(size := sizes[-1], int) and size and known_equal(spans[-1].size % size, 0):
        axis, whole, step = spans.pop()
        spans.append(Span(axis, whole // size, step * size))
        return [(Span(axis, sizes.pop(), step),)]
    # Both sides have as many elements in all, so where their starts agree, so do the rests.
    cuts = ((i, j) for j in reversed(range(len(sizes))) for i in reversed(range(len(spans))))
    i, j = next(((i, j) for i, j in cuts if known_equal(size_of(spans[:i]), math.prod(sizes[:j]))), (0, 0))
    taken, parts = spans[i:], sizes[j:]
    del spans[i:], sizes[j:]
    if len(parts) == 1:
        return [tuple(taken)]
    (axis, _, step), *others = coalesced(taken) or [Span(None, 1)]
    split = (Span(MIXED if others else axis, size, step * math.prod(parts[at + 1 :])) for at, size in enumerate(parts))
    return [() if known_equal(span.size, 1) else (span,) for span in split]


class Reshape(Step):
    """Whatever keeps all elements in their order."""

    def moved(self, axes: Axes) -> Axes:
        spans, sizes = [span for spans in axes for span in spans], list(self.after)
        result: list[tuple[Span, ...]] = []
        while sizes:
            result[:0] = _take(spans, sizes)
        return tuple(result)

    def apply(self, graph: Builder, tensor: Tensor) -> Tensor:
        return tensor.reshape(graph.numbers(self.after))


class Expand(Step):
    def moved(self, axes: Axes) -> Axes:
        padded = zip(((),) * (len(self.after) - len(axes)) + axes, self.after, strict=True)
        return tuple(spans or (() if known_equal(size, 1) else (Span(None, size),)) for spans, size in padded)

    def apply(self, graph: Builder, tensor: Tensor) -> Tensor:
        return tensor.expand(graph.numbers(self.after))


@dataclass(frozen=True, eq=False)
class Permute(Step):
    order: tuple[int, ...]

    @staticmethod
    def of(before: Sequence[Any], order: Sequence[int]) -> "Permute | Reshape":
        long, after = [dim for dim in order if not known_equal(before[dim], 1)], tuple(before[dim] for dim in order)
        return Reshape(tuple(before), after) if long == sorted(long) else Permute(tuple(before), after, tuple(order))

    def moved(self, axes: Axes) -> Axes:
        return tuple(axes[dim] for dim in self.order)

    def apply(self, graph: Builder, tensor: Tensor) -> Tensor:
        return tensor.permute(self.order)

    def undo(self, graph: Builder, tensor: Tensor) -> Tensor:
        return tensor.permute([self.order.index(dim) for dim in range(len(self.order))])

    def without(self, axis: int) -> "Permute | Reshape":
        """The same, for a tensor that lacks an axis."""
        return Permute.of(_without(self.before, axis), [dim - (dim > axis) for dim in self.order if dim != axis])


@dataclass(frozen=True, eq=False)
class Slice(Step):
    dim: int
    bounds: tuple[Any, Any, Any]  # start, stop and step, as in Python

    @staticmethod
    def of(before: Sequence[Any], dim: int, size: Any, *bounds: Any) -> "Slice":
        """`size` is that of the result."""
        if all(isinstance(number, int | None) for number in (before[dim], *bounds)):
            start, _, step = slice(*bounds).indices(before[dim])
            bounds = start, start + (size - 1) * step + 1 if size else start, step
        return Slice(tuple(before), (*before[:dim], size, *before[dim + 1 :]), dim, bounds)

    def moved(self, axes: Axes) -> Axes:
        size, (span, *others) = self.after[self.dim], coalesced(axes[self.dim]) or [Span(None, 1)]
        span = Span(MIXED, size) if others else Span(span.axis, size, span.step * self.bounds[2])
        return *axes[: self.dim], () if known_equal(size, 1) else (span,), *axes[self.dim + 1 :]

    def index(self, graph: Builder) -> slice:
        return slice(*(None if bound is None else graph.number(bound) for bound in self.bounds))

    def apply(self, graph: Builder, tensor: Tensor) -> Tensor:
        return tensor[(slice(None),) * self.dim + (self.index(graph),)]

    def undo(self, graph: Builder, tensor: Tensor) -> Tensor:
        """What was left out is zero."""
        index = self.index(graph)
        return tensor.new_zeros(graph.numbers(self.before)).slice_scatter(
            tensor, self.dim, index.start, index.stop, index.step
        )

    def without(self, axis: int) -> "Slice":
        """The same, for a tensor that lacks another axis."""
        return Slice(_without(self.before, axis), _without(self.after, axis), self.dim - (self.dim > axis), self.bounds)
