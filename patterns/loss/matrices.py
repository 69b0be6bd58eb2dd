"""Operands of the logits' size: a second head, its softmax, and tensors in memory."""

import math
from collections.abc import Hashable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ... import _private
from ...kernels.formula.expr import Expr, detach, exp, variable
from ...kernels.loss.sums.spec import MOST_TILES
from ..core.calls import call_of
from ..core.candidate import Builder
from ..core.graph import fake, is_visible, known_equal, source_of
from ..core.linear import Linear, match_linear
from ..core.region import Region
from ..core.steps import Slice
from ..core.view import View
from . import sharding
from .chunks import parameters_key
from .context import Context
from .layouts import Layout
from .logits import Columns, Logits, Unsupported, viewed
from .operands import Entries, Operands
from .origins import Alignment, origin, rows_of_matrix
from .paths import is_product
from .table import Table


class Matrix(NamedTuple):
    """A tensor in memory, or with `linear` its product."""

    node: fx.Node
    axis: int  # of its columns
    slices: tuple[Slice, ...]  # of those
    alignment: Alignment
    linear: Linear | None = None

    @property
    def sources(self) -> list[fx.Node]:
        return [self.node, *([] if self.linear is None else self.linear.inputs)]

    def row_numbers(self, graph: Builder) -> Tensor:
        """For each row of the first head."""
        shape, device = fake(self.node).shape, fake(self.node).device
        count = graph.number(math.prod(size for at, size in enumerate(shape) if at != self.axis))
        return self.alignment.apply(graph, graph.call(torch.arange, count, device=device))

    def flattened(self, graph: Builder) -> Tensor:
        return (
            graph.tensor(self.node).movedim(self.axis, -1).reshape(-1, graph.number(fake(self.node).shape[self.axis]))
        )


def _followed(entries: Entries, axis: int) -> Logits:
    """Where the base's rows and columns go."""
    logits = Logits(variable("matrix"), Layout(), axis, Columns(None))
    for step in entries.view.steps:
        logits = viewed(logits, step, lambda formula: True)
    if logits.axis != entries.axis:
        raise Unsupported("the logits meet a tensor whose columns lie along another axis")
    return logits


class Matrices(Operands):
    def __init__(self, context: Context, table: Table, dtype: torch.dtype | None) -> None:
        """A second head must compute in `dtype`. With None, its logits are left to the graph."""
        super().__init__(context)
        self._table, self._dtype = table, dtype
        self.found: dict[Expr, Matrix] = {}
        self.products: set[fx.Node] = set()  # that were met, whether or not they were taken
        self._symbols: dict[Hashable, Expr] = {}

    def _symbol(self, key: Hashable, matrix: Matrix) -> Expr:
        key = key, matrix.node, matrix.axis, repr([it.bounds for it in matrix.slices]), matrix.alignment.key
        symbol = self._symbols.setdefault(key, variable(f"matrix{len(self._symbols):04}"))
        self.found.setdefault(symbol, matrix)
        return symbol

    def used_in(self, *formulas: Expr) -> tuple[list[Expr], list[Expr]]:
        """The heads, and the tiles."""
        used = [symbol for symbol in self.found if any(it.has(symbol) for it in self._table.behind(*formulas))]
        return [it for it in used if self.found[it].linear], [it for it in used if not self.found[it].linear]

    def checked(self, *formulas: Expr) -> Expr:
        heads, tiles = self.used_in(*formulas)
        if len(heads) > 1 or len(tiles) > MOST_TILES:
            raise Unsupported(f"the loss reads more than two heads, or more than {MOST_TILES} tensors of their size")
        return super().checked(formulas[0])

    def _head(self, entries: Entries) -> Expr:
        product, region = entries.view.base, Region()
        self.products.add(product)
        linear = match_linear(region, product)
        if isinstance(linear, str) or linear.dtype != self._dtype or sharding.placements_of(linear.weight):
            raise Unsupported("the logits meet another product")
        end, x = _followed(entries, fake(product).ndim - 1), origin(linear.x)
        if (layout := rows_of_matrix(x)) is None:
            x, layout = View(linear.x), Layout()
        alignment = Alignment.of(Layout(layout.steps + end.layout.steps), entries.layout)
        matrix = Matrix(x.base, fake(x.base).ndim - 1, end.columns.slices, alignment, replace(linear, x=x.base))
        for node in matrix.sources:
            self.context.independent(node)
        self.context.region.nodes |= region.nodes
        symbol = self._symbol(parameters_key(linear), matrix)
        return symbol if call_of(product).modes.grad else detach(symbol)

    def not_pointwise(self, entries: Entries) -> Expr:
        node = entries.view.base
        if is_product(node):
            return self._head(entries)
        if node.target not in (_private.LOG_SOFTMAX, _private.SOFTMAX):
            return super().not_pointwise(entries)
        dim: Any = node.args[1]
        if _followed(entries, dim % fake(node).ndim).columns.slices:
            raise Unsupported("some columns are taken from logits that are already normalised")
        logits = self.formula(entries.of(View(source_of(node))))
        formula = self._table.log_softmax(logits if call_of(node).modes.grad else detach(logits))
        return exp(formula) if node.target is _private.SOFTMAX else formula

    def in_memory(self, entries: Entries, why: Unsupported) -> Expr:
        node, spans = entries.view.base, entries.view.axes[entries.axis]
        if not is_visible(node) or spans[0].axis is None or spans[0].axis < 0 or known_equal(fake(node).numel(), 0):
            raise why
        end = _followed(entries, spans[0].axis)
        alignment = Alignment.of(end.layout, entries.layout)
        return self._symbol(None, Matrix(self.context.independent(node), spans[0].axis, end.columns.slices, alignment))
