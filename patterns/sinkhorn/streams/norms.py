"""What an RMS norm makes of the streams: their product with a factor for each row and a gain for each column."""

import functools
import operator
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ....kernels.formula import expr, programs
from ....kernels.formula.evaluation import in_torch
from ....kernels.formula.expr import Expr
from ...core.candidate import Builder
from ...core.graph import aten, fake, is_visible, known_equal, source_of
from ...core.lift import Lifted, leaf_of, lift
from ...core.region import Region
from ...core.steps import Axes, Span, moved, size_of
from ...core.view import View, spans_of
from .layouts import Layout, joined, rearranges

_REDUCTIONS = aten.mean.dim, aten.sum.dim_IntList, aten.linalg_vector_norm.default
_OPERATIONS = {"variable", "constant", "add", "sub", "mul", "div", "neg", "pow", "sqrt", "clamp_min", "maximum"}


class Rows(NamedTuple):
    """The streams as a matrix."""

    layout: Layout  # of the rows, which have one stream if they are joint
    joint: bool  # whether a row has all of a token's streams

    @staticmethod
    def of(rows: Axes, columns: Axes, streams: Layout) -> "Rows | None":
        layout, across = Layout.of(rows), Layout.of(columns)
        if layout is None or across is None or not known_equal((across.tokens, across.width), (1, streams.width)):
            return None
        joint = known_equal(across.streams, streams.streams)
        return Rows(layout, joint) if joint or known_equal(across.streams, 1) else None


class Squares(NamedTuple):
    """A sum or a mean of each row's squares, or its length."""

    node: fx.Node
    rows: Rows
    roles: Axes  # of the result
    columns: Any
    region: Region

    def value(self, graph: Builder, sums: Tensor) -> Tensor:
        if self.node.target is aten.linalg_vector_norm.default:  # Its gradient at 0 is 0.
            return sums.masked_fill(sums == 0, 1).sqrt().masked_fill(sums == 0, 0)
        return sums / graph.number(self.columns) if self.node.target is aten.mean.dim else sums


def squares_at(node: fx.Node, x: fx.Node, layout: Layout) -> Squares | None:
    if node.target not in _REDUCTIONS:
        return None
    arguments: Any = node.args
    is_length, (dims, keep) = node.target is aten.linalg_vector_norm.default, arguments[-2:]
    lifted = leaf_of(x) if source_of(node) is x else lift(source_of(node), lambda it: it is x)
    if not lifted or lifted.detached or len(lifted.leaves) != 1 or not dims or (is_length and arguments[1] != 2):
        return None
    ((entry, view),) = lifted.leaves.items()
    if view.base is not x or lifted.formula not in ([entry] if is_length else [entry**2, entry * entry]):
        return None
    roles = layout.roles_in(view)
    summed = sorted(dim % len(roles) for dim in dims)
    kept = tuple(() if dim in summed else spans for dim, spans in enumerate(roles) if keep or dim not in summed)
    rows = Rows.of(kept, columns := tuple(roles[dim] for dim in summed), layout) if rearranges(view.steps) else None
    return rows and Squares(node, rows, kept, size_of(joined(columns)), lifted.region | Region({node}))


def _factors(formula: Expr, divides: bool = False) -> Iterator[tuple[Expr, bool]]:
    if formula.op in ("mul", "div"):
        yield from _factors(formula.args[0], divides)
        yield from _factors(formula.args[1], divides != (formula.op == "div"))
    else:
        yield formula, divides


def _product(factors: list[tuple[Expr, bool]]) -> Expr | None:
    terms: list[Any] = [1 / it if divides else it for it, divides in factors]
    return functools.reduce(operator.mul, terms) if terms else None


def _is_repeated(spans: list[Span]) -> bool:
    return all(span.axis is None for span in spans)


def _is_gain(view: View, layout: Layout) -> bool:
    """Of a matrix's view: the same in each row, and the whole of a tensor for each column or each stream's."""
    rows, columns = joined(view.axes[:-1]), joined(view.axes[-1:])
    own = columns[1:] if _is_repeated(columns[:1]) else columns
    fits = any(known_equal(size_of(own), size) for size in (1, layout.width, layout.streams * layout.width))
    is_whole = known_equal(own, spans_of(view.base)) and fake(view.base).is_floating_point()
    return _is_repeated(rows) and fits and is_whole and is_visible(view.base)


class Norm(NamedTuple):
    """Either factor may be missing."""

    rows: Rows
    width: Any
    by_row: Expr | None
    by_column: Expr | None
    squares: dict[Expr, Squares]
    gains: dict[Expr, fx.Node]  # with scalars
    region: Region

    @staticmethod
    def of(lifted: Lifted, x: fx.Node, layout: Layout, known: Mapping[fx.Node, Squares]) -> "Norm | None":
        """Of a product's operand, whose last axis is summed."""
        entries = [(leaf, view) for leaf, view in lifted.leaves.items() if view.base is x]
        if len(entries) != 1 or lifted.detached or not rearranges(entries[0][1].steps):
            return None
        roles, factors = layout.roles_in(entries[0][1]), list(_factors(lifted.formula))
        if (rows := Rows.of(roles[:-1], roles[-1:], layout)) is None or (entries[0][0], False) not in factors:
            return None
        factors.remove((entries[0][0], False))
        squares, gains, region = {}, {}, lifted.region
        for leaf, view in lifted.leaves.items():
            if found := known.get(view.base):
                own = moved(found.roles, view.steps)
                if found.rows.joint != rows.joint or not known_equal(joined(own[:-1]), joined(roles[:-1])):
                    return None
                squares[leaf], region = found, region | found.region
            elif _is_gain(view, layout):
                gains[leaf] = view.base
            elif view.base is not x:
                return None
        wide = [leaf for leaf, node in gains.items() if not known_equal(fake(node).numel(), 1)]
        by_row, by_column = ([it for it in factors if it[0].has(*wide) == side] for side in (False, True))
        if any(it.has(entries[0][0]) for it, _ in factors) or any(it.has(*squares) for it, _ in by_column):
            return None
        if any(part.op not in _OPERATIONS for part in expr.postorder([lifted.formula])):
            return None
        return Norm(rows, layout.width, _product(by_row), _product(by_column), squares, gains, region)

    def _computed(self, graph: Builder, formula: Expr, values: dict[Expr, Tensor], like: Tensor) -> Tensor:
        for leaf, node in self.gains.items():
            if formula.has(leaf):
                width = 1 if known_equal(fake(node).numel(), 1) else graph.number(self.width)
                values[leaf] = graph.tensor(node).to(torch.float32).reshape(-1, 1, width)
        values |= {leaf: graph.scalar(number) for leaf, number in self.region.numbers.items() if formula.has(leaf)}
        return in_torch(programs.value_of(formula, list(values)), list(values.values()), like)[0]

    def with_gain(self, graph: Builder, weight: Tensor) -> Tensor:
        """`weight` is [streams or 1, features, width]."""
        return weight if self.by_column is None else weight * self._computed(graph, self.by_column, {}, weight)

    def applied(self, graph: Builder, products: Tensor, sums: Tensor) -> Tensor:
        """To the products of the rows as they were before the norm, given their sums of squares."""
        if self.by_row is None:
            return products
        values = {leaf: squares.value(graph, sums.unsqueeze(-1)) for leaf, squares in self.squares.items()}
        return products * self._computed(graph, self.by_row, values, products)
