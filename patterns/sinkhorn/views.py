"""Follow a tensor's axes through views, so that a match need not care how they were spelt."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ... import _private
from ..core.calls import call_of
from ..core.graph import TRANSPOSES, Symbol, aten, axes_order, is_cast, is_held, keeps_order, same, source_of, value

_DEEPEST_KEY = 8


class Label(NamedTuple):
    axis: int | None  # of the base; None for an expansion
    size: Any


Axes = tuple[tuple[Label, ...], ...]  # For each axis, those that it merges. An axis of size 1 has none.


def own_axes(node: fx.Node) -> Axes:
    return tuple(() if same(size, 1) else (Label(axis, size),) for axis, size in enumerate(value(node).shape))


def order_of(axes: Axes) -> list[int | None]:
    return [label.axis for labels in axes for label in labels]


def is_constant_along(labels: Sequence[Label]) -> bool:
    return all(label.axis is None for label in labels)


def _regrouped(axes: Axes, shape: Sequence[Any]) -> Axes | None:
    left, groups = [label for labels in axes for label in labels], []
    for size in shape:
        counts = (n for n in range(len(left) + 1) if same(math.prod(label.size for label in left[:n]), size))
        if (count := next(counts, None)) is None:
            return None
        groups.append(tuple(left[:count]))
        del left[:count]
    return tuple(groups)


def through(node: fx.Node, axes: Axes) -> Axes | None:
    """A view's axes, given its source's. None for any other node, or if an axis of the base is split."""
    shape = value(node).shape
    if node.target in TRANSPOSES:
        return tuple(axes[axis] for axis in axes_order(node))
    if node.target is aten.expand.default:
        padded = ((),) * (len(shape) - len(axes)) + axes
        return tuple(
            labels or (() if same(n, 1) else (Label(None, n),)) for labels, n in zip(padded, shape, strict=True)
        )
    if is_cast(node):  # A narrowing that the user asks for is not to be skipped.
        return axes if not is_held(node) or value(node).dtype == torch.float32 else None
    return _regrouped(axes, shape) if keeps_order(node) else None


def may_be_view(node: fx.Node) -> bool:
    plain = len(node.all_input_nodes) == 1 and isinstance(value(source_of(node)), Tensor)
    return (
        plain
        and isinstance(value(node), Tensor)
        and (node.target is aten.expand.default or node.target in TRANSPOSES or is_cast(node) or keeps_order(node))
    )


@dataclass(frozen=True)
class View:
    base: fx.Node
    axes: Axes
    nodes: tuple[fx.Node, ...] = ()  # from the base on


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
                if other.axis is None or not same(mine.size, other.size):
                    return None
                pairs[mine.axis] = other.axis
    return pairs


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
        inner = self._views.setdefault(pending[-1], View(pending[-1], own_axes(pending[-1])))
        for outer in reversed(pending[:-1]):
            axes = through(outer, inner.axes) if is_held(inner.base) or not is_held(outer) else None
            inner = View(outer, own_axes(outer)) if axes is None else View(inner.base, axes, (*inner.nodes, outer))
            self._views[outer] = inner
        return inner

    def key(self, node: fx.Node) -> int:
        """Equal for nodes that are computed alike, as a loop's `mu.log()` is each time round."""
        return self._recipe(node, _DEEPEST_KEY)[0]

    def repeats(self, node: fx.Node, first: fx.Node) -> set[fx.Node]:
        """The nodes that must see the same memory and modes for two of one key to be equal."""
        if node is first:
            return set()
        return set(self._recipe(node, _DEEPEST_KEY)[1]) ^ set(self._recipe(first, _DEEPEST_KEY)[1])

    def _recipe(self, node: fx.Node, depth: int) -> tuple[int, tuple[fx.Node, ...]]:
        if (node, depth) in self._keys:
            return self._keys[node, depth]
        tags, made = getattr(node.target, "tags", ()), [node]

        def describe(argument: Any) -> Hashable:
            if isinstance(argument, fx.Node):
                number, nodes = self._recipe(argument, depth - 1)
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
