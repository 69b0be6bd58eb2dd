"""Which tensor a view's rows come from, so that the pieces of one tensor are known as such."""

from collections.abc import Hashable
from typing import NamedTuple

from torch import Tensor, fx

from ... import _private
from ..core.calls import call_of
from ..core.candidate import Builder
from ..core.graph import aten, fake, is_visible, source_of
from ..core.steps import Expand, Reshape, Slice
from ..core.view import View, steps_of
from .layouts import Layout


def is_unwritten(node: fx.Node) -> bool:
    """The trace does not show a write through another view."""
    return not is_visible(node) or not _private.was_ever_written(fake(node))


def still_requires_grad(node: fx.Node) -> bool:
    """What is made under `no_grad` requires a gradient if it is a view of a tensor that does, or that tensor itself."""
    return is_visible(node) and not call_of(node).modes.grad and fake(node).requires_grad


def origin(node: fx.Node) -> View:
    """The node as a view of the furthest tensor that the program has, which gives it its values and its gradient."""
    found, passed = View(node), list[fx.Node]()
    while (steps := steps_of(node)) is not None and not any(isinstance(step, Expand) for step in steps):
        passed.insert(0, node)
        node = source_of(node)
        is_copy = any(it.target is aten.clone.default for it in passed)
        if (is_copy and not all(map(is_unwritten, [node, *passed]))) or _is_cut_off(passed[0]):
            break
        if is_visible(node):
            found = View(node).then([step for it in passed for step in steps_of(it) or ()], *passed)
    return found


def _is_cut_off(view: fx.Node) -> bool:
    return not call_of(view).modes.grad and fake(source_of(view)).requires_grad


def rows_of_vector(view: View) -> Layout:
    layout = Layout()
    for step in view.steps:
        layout = layout.then(step)  # type: ignore[arg-type]
    return layout


def rows_of_matrix(view: View) -> Layout | None:
    """If the last axis stays the last, and whole."""
    layout = Layout()
    for step in view.steps:
        last = len(step.before) - 1
        if isinstance(step, Slice) and step.dim == last:
            return None
        if not isinstance(step, Slice) and (last < 0 or step.place_of(last) != len(step.after) - 1):
            return None
        layout = layout if isinstance(step, Reshape) else layout.then(step.without(last))  # type: ignore[attr-defined]
    return layout


class Alignment(NamedTuple):
    """How another tensor's rows meet the product's: after these steps of each, they are the same rows."""

    own: Layout
    product: Layout

    @staticmethod
    def of(own: Layout, product: Layout) -> "Alignment":
        """Steps that both take last are left out. Chunks that are cut alike then have one alignment."""
        mine, its = list(own.steps), list(product.steps)
        while mine and its and repr(mine[-1]) == repr(its[-1]):
            del mine[-1], its[-1]
        return Alignment(Layout(tuple(mine)), Layout(tuple(its)))

    @property
    def key(self) -> Hashable:
        return repr(self)

    @property
    def is_identity(self) -> bool:
        return not (self.own.steps or self.product.steps)

    def apply(self, graph: Builder, vector: Tensor) -> Tensor:
        """For each row of the product, its entry or zero."""
        return self.product.to_rows(graph, self.own.from_rows(graph, vector))
