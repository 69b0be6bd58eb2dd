"""Which axes of a tensor are tokens, streams and width. A `Span`'s axis is one of these roles here."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ...core.candidate import Builder
from ...core.graph import fake, known_equal, size_hint
from ...core.steps import Axes, Permute, Reshape, Span, Step, coalesced, moved, size_of
from ...core.view import View

TOKEN, STREAM, WIDTH = range(3)


def joined(axes: Iterable[Sequence[Span]]) -> list[Span]:
    return coalesced([span for spans in axes for span in spans])


def role(axis: int, size: Any, step: Any = 1) -> tuple[Span, ...]:
    return () if known_equal(size, 1) else (Span(axis, size, step),)


def rearranges(steps: Iterable[Step]) -> bool:
    """Whether a view has each entry once."""
    return all(isinstance(step, Reshape | Permute) for step in steps)


class Layout(NamedTuple):
    """A tensor's entries in their order, whatever its shape. A token is a pair of outer and inner."""

    outer: Any
    streams: Any
    inner: Any
    width: Any

    @property
    def tokens(self) -> Any:
        return self.outer * self.inner

    @staticmethod
    def of(axes: Iterable[Sequence[Span]]) -> "Layout | None":
        """Of axes with roles. None if the width is not last, or a role's own entries are out of order."""
        spans = joined(axes)
        tokens, streams, width = ([span for span in spans if span.axis == it] for it in (TOKEN, STREAM, WIDTH))
        if len(tokens + streams + width) < len(spans) or max(map(len, (coalesced(tokens), streams, width))) > 1:
            return None
        if width and spans[-1].axis != WIDTH:
            return None
        at = next((at for at, span in enumerate(spans) if span.axis == STREAM), len(tokens))
        return Layout(size_of(tokens[:at]), size_of(streams), size_of(tokens[at:]), size_of(width))

    @staticmethod
    def of_base(tokens: list[Span], streams: list[Span], width: list[Span]) -> "Layout | None":
        """Of the tensor behind a view that rearranges it. The spans are the view's, along the axes of that tensor."""
        spans = [*tokens, *streams, *width]
        if len(streams) != 1 or any(it.axis is None or it.axis < 0 or size_hint(it.size) is None for it in spans):
            return None

        def place(span: Span) -> Any:
            return span.axis, -(size_hint(span.step) or 0)

        outer, inner = ([it for it in tokens if (place(it) < place(streams[0])) == side] for side in (True, False))
        if any(list(map(place, it)) != sorted(map(place, it)) for it in (tokens, [*outer, *streams, *inner, *width])):
            return None
        return Layout(*map(size_of, (outer, streams, inner, width)))

    def roles_in(self, view: View) -> Axes:
        """For a view of a tensor in this layout."""
        outer, inner = role(TOKEN, self.outer, self.inner), role(TOKEN, self.inner)
        axes = outer, role(STREAM, self.streams), inner, role(WIDTH, self.width)
        return moved(axes, View(view.base, (Reshape(self, fake(view.base).shape),)).then(view.steps).steps)

    def orders_like(self, other: "Layout") -> bool:
        return known_equal(self.streams, 1) or known_equal(self.inner, other.inner)

    def arranged(self, graph: Builder, by_token: Tensor) -> Tensor:
        """From the order [tokens, streams, anything]."""
        return by_token.reshape(graph.numbers([self.outer, self.inner, self.streams, -1])).transpose(1, 2)
