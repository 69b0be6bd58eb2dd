"""Queries, keys and values as views with four axes, and keys and values from before their heads were repeated."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import fx

from ..core.graph import fake, is_visible, known_equal
from ..core.steps import Expand, Permute, Reshape, Slice, coalesced, own_axes
from ..core.view import Entries, View, view_of


def four_axes(shape: Sequence[Any]) -> tuple[Any, ...]:
    """Batch, heads and the last two."""
    return *shape[:-2], *[1] * (4 - len(shape)), *shape[-2:]


def shape_of(view: View) -> tuple[Any, ...]:
    return tuple(view.steps[-1].after if view.steps else fake(view.base).shape)


def reshaped(view: View, shape: Sequence[Any]) -> View:
    return view if known_equal(shape_of(view), shape) else view.then([Reshape(shape_of(view), tuple(shape))])


def is_in_order(view: View) -> bool:
    """Whether it has all of its base's entries in their order, though perhaps by permutations that cancel."""
    whole = View(view.base).entries
    return view.keeps_order or (view.entries is not None and whole is not None and _alike(view.entries, whole))


def _alike(a: Entries, b: Entries) -> bool:
    return known_equal(a.spans, b.spans) and known_equal(a.starts, b.starts)


def has_adjacent_features(view: View) -> bool:
    """In its base, so that no copy has to make them so."""
    spans = coalesced(view.axes[-1])
    if len(spans) != 1 or spans[0].axis is None or spans[0].axis < 0:
        return False
    return known_equal(fake(view.base).stride(spans[0].axis) * spans[0].step, 1)


class Operand(NamedTuple):
    """A node of the trace, read with four axes."""

    node: fx.Node
    shape: tuple[Any, ...]
    transposed: bool = False  # whether the result has the last two the other way round

    def _of(self, base: fx.Node | None) -> View:
        view = reshaped(view_of(self.node, lambda node: node is base if base else is_visible(node)), self.shape)
        return view.then([Permute.of(self.shape, (0, 1, 3, 2))]) if self.transposed else view

    @property
    def view(self) -> View:
        """Of the nearest tensor that the program has."""
        return self._of(None)

    def _earlier(self) -> Iterator[View]:
        furthest = view_of(self.node, lambda node: False)
        return map(self._of, filter(is_visible, reversed([furthest.base, *furthest.nodes])))

    def without_repeats(self) -> View | None:
        """If each head is repeated in a row, as `enable_gqa` would have it."""
        return next(filter(None, map(_without_repeats, self._earlier())), None)


def _without_repeats(view: View) -> View | None:
    at = next((at for at, step in enumerate(view.steps) if isinstance(step, Expand)), None)
    if at is None or any(isinstance(step, Slice) for step in view.steps[at:]):
        return None
    before, shape = view.steps[at].before, shape_of(view)
    axes = list(map(coalesced, functools.reduce(lambda it, step: step.moved(it), view.steps[at:], own_axes(before))))
    if not axes[1] or (repeats := axes[1].pop()).axis is not None:
        return None
    spans = [span for spans in axes for span in spans]
    if any(span.axis is None or span.axis < 0 or not known_equal(span.size, before[span.axis]) for span in spans):
        return None
    order = [span.axis for span in spans if span.axis is not None]
    moved = Permute.of(before, order + [axis for axis in range(len(before)) if axis not in order])
    shared = View(view.base, view.steps[:at], view.nodes).then([moved])
    return reshaped(shared, (shape[0], shape[1] // repeats.size, *shape[2:]))
