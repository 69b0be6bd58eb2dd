"""Which entries of a base tensor a view holds, and where."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ... import _private
from .candidate import Builder
from .graph import aten, fake, is_cast, known_equal, plain, source_of
from .steps import MIXED, Axes, Expand, Permute, Reshape, Slice, Span, Step, coalesced, moved, own_axes

_STEPS = "steps"  # key in `node.meta`
# The trace has the parts of a `chunk`, `split` or `unbind` as slices and selections.
_VIEWS = {
    *(aten.view.default, _private.UNSAFE_VIEW, aten.alias.default, aten.clone.default, aten.expand.default),
    *(aten.unsqueeze.default, aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims),
    *(aten.t.default, aten.transpose.int, aten.permute.default, aten.slice.Tensor, aten.select.int),
}


def broadcast(before: Sequence[Any], after: Sequence[Any]) -> tuple[Step, ...]:
    if known_equal(before, after):
        return ()
    repeats = not known_equal(math.prod(before), math.prod(after))
    return ((Expand if repeats else Reshape)(before, after),)


def _read(node: fx.Node) -> tuple[Step, ...] | None:
    before, after, args = tuple(fake(source_of(node)).shape), tuple(fake(node).shape), list(map(plain, node.args[1:]))
    if node.target is aten.expand.default:
        return broadcast(before, after)
    if node.target is aten.permute.default:
        return (Permute.of(before, [dim % len(before) for dim in args[0]]),)
    if node.target in (aten.t.default, aten.transpose.int) and len(before) > 1:
        order, (i, j) = list(range(len(before))), args or (0, 1)
        order[i], order[j] = order[j], order[i]
        return (Permute.of(before, order),)
    if node.target is aten.slice.Tensor and not known_equal(before, after):
        return (Slice.of(before, dim := args[0] % len(before), after[dim], *args[1:]),)
    if node.target is aten.select.int and not known_equal(before[args[0]], 1):
        dim, index = args
        if not (isinstance(index, int) or statically_known_true(index >= 0)):
            return None
        stop = None if known_equal(index, -1) else index + 1
        part = Slice.of(before, dim % len(before), 1, index, stop, 1)
        return part, Reshape(part.after, after)
    return (Reshape(before, after),)


def steps_of(node: fx.Node) -> tuple[Step, ...] | None:
    """From a view's source to the view. None for any other node."""
    if node.target not in _VIEWS:
        return None
    if _STEPS not in node.meta:
        node.meta[_STEPS] = _read(node)
    return node.meta[_STEPS]  # type: ignore[no-any-return]


def keeps_order(node: fx.Node) -> bool:
    """Whether a node has its source's elements, all of them, in the same order."""
    steps = steps_of(node)
    return steps is not None and all(isinstance(step, Reshape) for step in steps)


def spans_of(node: fx.Node) -> list[Span]:
    """Of all its entries, in order."""
    return [span for spans in own_axes(fake(node).shape) for span in spans]


class Entries(NamedTuple):
    """A view's entries in their order, whatever its shape."""

    spans: list[Span]
    starts: list[Any]  # along each axis of the base


@dataclass(frozen=True, eq=False)
class View:
    base: fx.Node
    steps: tuple[Step, ...] = ()
    nodes: tuple[fx.Node, ...] = ()  # from the base on, where the program itself takes this view

    def then(self, steps: Sequence[Step], *nodes: fx.Node) -> "View":
        joined = list(self.steps)
        for step in steps:
            both = joined and isinstance(step, Reshape) and isinstance(joined[-1], Reshape)
            joined.append(Reshape(joined.pop().before, step.after) if both else step)
        return View(self.base, tuple(joined), (*self.nodes, *nodes)) if steps or nodes else self

    @property
    def keeps_order(self) -> bool:
        return all(isinstance(step, Reshape) for step in self.steps)

    @functools.cached_property
    def axes(self) -> Axes:
        return moved(own_axes(fake(self.base).shape), self.steps)

    @functools.cached_property
    def entries(self) -> Entries | None:
        """None if they cannot be told."""
        axes, starts = own_axes(fake(self.base).shape), [0] * fake(self.base).ndim
        for step in self.steps[:-1] if self.steps and isinstance(self.steps[-1], Reshape) else self.steps:
            if isinstance(step, Slice):
                spans, start = coalesced(axes[step.dim]), 0 if step.bounds[0] is None else step.bounds[0]
                if statically_known_true(start < 0):
                    start = torch.sym_max(step.before[step.dim] + start, 0)
                if len(spans) != 1 or spans[0].axis == MIXED or not statically_known_true(start >= 0):
                    return None
                if spans[0].axis is not None:
                    starts[spans[0].axis] += start * spans[0].step
            axes = step.moved(axes)
        spans = coalesced([span for spans in axes for span in spans])
        return None if any(span.axis == MIXED for span in spans) else Entries(spans, starts)

    @functools.cached_property
    def key(self) -> Hashable:
        """Equal only for views with the same entries in the same order. It is text, since comparing symbols guards."""
        steps = [(type(step), vars(step)) for step in self.steps]
        return self.base, "" if self.keeps_order else repr(self.entries or steps)

    def apply(self, graph: Builder, tensor: torch.Tensor) -> torch.Tensor:
        """The same view of another tensor, whose strides may differ."""
        return functools.reduce(lambda tensor, step: step.apply(graph, tensor), self.steps, tensor)


def view_of(node: fx.Node, stop: Callable[[fx.Node], bool]) -> View:
    """Of the nearest tensor, back through views and casts, at which `stop` holds. Or else of the furthest."""
    passed = []
    while not stop(node) and (is_cast(node) or steps_of(node) is not None):
        passed.append(node)
        node = source_of(node)
    return functools.reduce(lambda view, node: view.then(steps_of(node) or (), node), reversed(passed), View(node))
