"""What is done to a matrix row by row: picking rows, and masking, weighting or adding to each."""

import math
from typing import Any, NamedTuple

from torch import Tensor, fx

from ...core.candidate import Builder
from ...core.graph import aten, fake, is_alias, is_visible, known_equal, source_of
from ...core.lift import Lifted, Lifter
from ...core.region import Region
from ...core.steps import Span
from ...core.view import View, keeps_order, spans_of, view_of


def is_per_row(view: View, columns: Any) -> bool:
    """Whether it repeats each entry of its base along a row."""
    return view.entries is not None and known_equal(view.entries.spans, [*spans_of(view.base), Span(None, columns)])


def row_index(node: fx.Node) -> fx.Node | None:
    """The vector by which a node reads or writes whole rows of its first argument."""
    arguments: Any = node.args
    index = None
    if node.target in (aten.index.Tensor, aten.index_put.default) and len(arguments[1]) == 1:
        (index,) = arguments[1]
    elif node.target in (aten.index_select.default, aten.index_copy.default, aten.index_add.default):
        index = arguments[2] if arguments[1] == 0 else None
    elif node.target in (aten.gather.default, aten.scatter.src, aten.scatter_add.default) and arguments[1] == 0:
        view, others = view_of(arguments[2], lambda given: fake(given).ndim == 1), fake(arguments[0]).shape[1:]
        fits = view.keeps_order if not others else len(others) == 1 and is_per_row(view, others[0])
        index = view.base if fits and known_equal(fake(arguments[2]).shape[1:], others) else None
    is_vector = index is not None and fake(index).ndim == 1 and fake(index).dtype.itemsize >= 4  # and so no mask
    return index if is_vector else None


def picked_rows(node: fx.Node) -> tuple[fx.Node, fx.Node] | None:
    """The table and the index."""
    reads = node.target in (aten.index.Tensor, aten.index_select.default, aten.gather.default)
    index = row_index(node) if reads else None
    return None if index is None else (source_of(node), index)


class Mask(NamedTuple):
    """It zeroes whole rows."""

    node: fx.Node
    keeps: bool  # whether a row that is true stays

    def is_like(self, other: "Mask | None") -> bool:
        def origin(mask: Mask) -> fx.Node:
            return Region().skip(mask.node, lambda node: is_alias(node) and keeps_order(node))

        return other is not None and self.keeps == other.keeps and origin(self) is origin(other)

    def zeroed(self, graph: Builder) -> Tensor:
        mask = graph.tensor(self.node).reshape(-1)
        return ~mask if self.keeps else mask


class Bias(NamedTuple):
    table: fx.Node
    rows: fx.Node | None  # without these, each product of a batch has its own row of the table


class Step(NamedTuple):
    """One pointwise op on a matrix of `columns`, which is `matrix` in another shape at most."""

    lifted: Lifted
    matrix: fx.Node
    columns: Any

    @staticmethod
    def of(node: fx.Node, matrix: fx.Node, columns: Any) -> "Step | None":
        lifted = Lifter(lambda given: given is matrix or is_visible(given))(node)
        return None if lifted is None else Step(lifted, matrix, columns)

    def _other(self, op: str) -> View | None:
        """If the formula is `op` of the matrix and one more tensor."""
        formula, leaves = self.lifted.formula, self.lifted.leaves
        if formula.op != op or len(leaves) != 2 or self.lifted.detached:
            return None
        own, other = sorted(leaves.values(), key=lambda view: view.base is not self.matrix)
        variables = {part for part in formula.args if op != "where" or part.value != 0}
        fits = own.base is self.matrix and other.base is not self.matrix and own.keeps_order
        return other if fits and variables == leaves.keys() else None

    def mask(self) -> Mask | None:
        if (view := self._other("where")) is None or not is_per_row(view, self.columns):
            return None
        condition, chosen, other = self.lifted.formula.args
        is_zeroing = self.lifted.leaves.get(condition) is view and 0 in (chosen.value, other.value)
        return Mask(view.base, chosen.value is None) if is_zeroing else None

    def weights(self) -> fx.Node | None:
        view = self._other("mul")
        return view.base if view and is_per_row(view, self.columns) and fake(view.base).is_floating_point() else None

    def bias(self, region: Region, batch: tuple[Any, Any] | None) -> Bias | None:
        """`batch` has the number of products and each one's rows, if they are equal."""
        if (view := self._other("add")) is None or fake(view.base).dtype != fake(self.matrix).dtype:
            return None
        if batch is not None and is_per_product(view, *batch, self.columns):
            return Bias(view.base, None)
        picked = picked_rows(view.base) if view.keeps_order else None
        if picked is None or not known_equal(fake(picked[0]).shape[1:], [self.columns]):
            return None
        region.nodes.add(view.base)
        return Bias(*picked)


def is_per_product(view: View, count: Any, rows: Any, columns: Any) -> bool:
    """Whether it repeats a table's rows, one for each product of a batch."""
    own, shape = spans_of(view.base), fake(view.base).shape
    fits = known_equal(math.prod(shape), count * columns) and known_equal(shape[-1:], [columns])
    return fits and view.entries is not None and known_equal(view.entries.spans, [*own[:-1], Span(None, rows), own[-1]])
