"""A loop's matrices and vectors, as views that keep each axis of their base whole."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import fx

from ... import _private
from ..core.calls import call_of
from ..core.graph import Symbol, fake, is_cast, is_visible, known_equal, source_of
from ..core.steps import Axes, Slice, Span, moved
from ..core.view import View, steps_of

_DEEPEST_KEY = 8


def order_of(axes: Axes) -> list[int | None]:
    return [label.axis for labels in axes for label in labels]


def is_constant_along(labels: Sequence[Span]) -> bool:
    return all(label.axis is None for label in labels)


def _real_spans(axes: Axes) -> set[int]:
    return {id(span) for spans in axes for span in spans if span.axis is not None}


def through(node: fx.Node, axes: Axes) -> Axes | None:
    """A view's or a cast's axes, given its source's. None if an axis of the base is split or sliced."""
    if is_cast(node):  # A narrowing that the user asks for is not to be skipped.
        return axes if not is_visible(node) or fake(node).dtype == torch.float32 else None
    steps = steps_of(node) or ()
    if any(isinstance(step, Slice) for step in steps):
        return None
    after = moved(axes, steps)
    return after if _real_spans(after) == _real_spans(axes) else None


def may_be_view(node: fx.Node) -> bool:
    return is_cast(node) or steps_of(node) is not None


def aligned(axes: Axes, onto: Axes) -> dict[int, int] | None:
    """Which of `onto`'s labels each of `axes`' meets in a broadcast. None unless they pair up."""
    pairs: dict[int, int] = {}
    for at, labels in enumerate(reversed(axes), 1):
        if is_constant_along(labels):
            continue
        others = onto[-at] if at <= len(onto) else ()
        if len(labels) != len(others):
            return None
        for mine, other in zip(labels, others, strict=True):
            if mine.axis is not None:
                if other.axis is None or not known_equal(mine.size, other.size):
                    return None
                pairs[mine.axis] = other.axis
    return pairs


def without_dim(axes: Axes, dim: int, keep: bool) -> Axes:
    """Those of a reduction's result."""
    return *axes[:dim], *([()] if keep else []), *axes[dim + 1 :]


def is_identity(pairs: dict[int, int] | None) -> bool:
    return pairs is not None and all(a == b for a, b in pairs.items())


class Views:
    """Remembers what it has worked out about one graph."""

    def __init__(self) -> None:
        self._views: dict[fx.Node, View] = {}
        self._keys: dict[tuple[fx.Node, int], tuple[int, tuple[fx.Node, ...]]] = {}
        self._numbers: dict[Hashable, int] = {}

    def of(self, node: fx.Node) -> View:
        pending = [node]
        while pending[-1] not in self._views and may_be_view(pending[-1]):
            pending.append(source_of(pending[-1]))
        inner = self._views.setdefault(pending[-1], View(pending[-1]))
        for outer in reversed(pending[:-1]):
            passes = (is_visible(inner.base) or not is_visible(outer)) and through(outer, inner.axes) is not None
            inner = inner.then(steps_of(outer) or (), outer) if passes else View(outer)
            self._views[outer] = inner
        return inner

    def key(self, node: fx.Node) -> int:
        """Equal for nodes that are computed alike, as a loop's `mu.log()` is each time round."""
        return self._derivation(node, _DEEPEST_KEY)[0]

    def repeats(self, node: fx.Node, first: fx.Node) -> set[fx.Node]:
        """The nodes that must see the same memory and modes for two of one key to be equal."""
        if node is first:
            return set()
        return set(self._derivation(node, _DEEPEST_KEY)[1]) ^ set(self._derivation(first, _DEEPEST_KEY)[1])

    def _derivation(self, node: fx.Node, depth: int) -> tuple[int, tuple[fx.Node, ...]]:
        if (node, depth) in self._keys:
            return self._keys[node, depth]
        tags, made = getattr(node.target, "tags", ()), [node]

        def describe(argument: Any) -> Hashable:
            if isinstance(argument, fx.Node):
                number, nodes = self._derivation(argument, depth - 1)
                made.extend(nodes)
                return fx.Node, number
            if isinstance(argument, list | tuple):
                return tuple(map(describe, argument))
            return repr(_private.expression_of(argument.number) if isinstance(argument, Symbol) else argument)

        if depth and call_of(node).pure and torch.Tag.nondeterministic_seeded not in tags:
            text: Hashable = node.target, describe(node.args), describe(list(node.kwargs.items()))
        else:
            text, made = node, []
        found = self._keys[node, depth] = self._numbers.setdefault(text, len(self._numbers)), tuple(dict.fromkeys(made))
        return found


def arranged(tensor: Any, have: Sequence[int | None], want: Sequence[int]) -> Any:
    """A proxy with the axes `want`. In `have`, None is an axis of size 1; wanted axes that it lacks get that size."""
    if None in have:
        tensor = tensor.squeeze([at for at, label in enumerate(have) if label is None])
    long = [label for label in have if label is not None]
    order = [long.index(label) for label in want if label in long]
    if order != sorted(order):
        tensor = tensor.permute(order)
    missing = [at for at, label in enumerate(want) if label not in long]
    leading = next((at for at, label in enumerate(want) if label in long), len(want))
    for at in missing[leading:]:  # Broadcasting supplies the leading ones.
        tensor = tensor.unsqueeze(at - leading)
    return tensor
