"""Prove that indices put the tokens' choices in another order, and back. A sort's indices are a permutation."""

from collections import Counter
from operator import getitem
from typing import Any

import torch
from torch import fx

from .... import _private
from ...core.calls import call_of, opaque
from ...core.graph import aten, fake, is_visible, known_equal, plain, source_of, storage_of
from ...core.region import Region
from ...core.view import keeps_order, spans_of, view_of
from .rows import picked_rows, row_index

_SORTS = aten.sort.default, aten.sort.stable
_WRITES = aten.index_put.default, aten.index_copy.default, aten.scatter.src


def _sorted_by(node: fx.Node) -> fx.Node | None:
    """If it is a vector's `argsort`."""
    is_indices = node.target is getitem and node.args[1] == 1 and source_of(node).target in _SORTS
    return source_of(source_of(node)) if is_indices and fake(node).ndim == 1 else None


def _is_same_integers(node: fx.Node) -> bool:
    is_conversion = node.target is _private.TO_COPY and fake(node).device == fake(source_of(node)).device
    return keeps_order(node) or (is_conversion and fake(node).dtype in (torch.int32, torch.int64))


def written_rows(node: fx.Node) -> tuple[fx.Node, fx.Node] | None:
    """The index and the values, if as many rows are written as there are."""
    if node.target not in _WRITES or (index := row_index(node)) is None:
        return None
    arguments: Any = node.args
    values, adds = arguments[2:] if node.target is aten.index_put.default else (arguments[3], False)
    fits = known_equal(fake(values).shape, fake(node).shape) and known_equal(fake(index).shape, fake(node).shape[:1])
    return (index, values) if fits and not adds else None


def repeated(node: fx.Node, region: Region) -> fx.Node:
    """The tensor whose rows this has, each several times in a row. Or else itself."""
    shape = fake(node).shape

    def has_fewer_rows(given: fx.Node) -> bool:
        other = fake(given).shape
        return len(other) == len(shape) and known_equal(other[1:], shape[1:]) and not known_equal(other[0], shape[0])

    view = view_of(node, has_fewer_rows)
    own, spans = spans_of(view.base), view.entries and view.entries.spans
    if not (has_fewer_rows(view.base) and spans and len(spans) == len(shape) + 1 and spans[1].axis is None):
        return node
    if not known_equal([spans[0], *spans[2:]], own):
        return node
    region.nodes.update(view.nodes)
    return view.base


class Permutations:
    """Indices are not part of a pattern's region, so none may be edited after it is made."""

    def __init__(self, graph: fx.Graph) -> None:
        calls = {call_of(node) for node in graph.nodes}
        self._writes = Counter(storage for call in calls for storage in call.writes | call.may_write)

    def _source(self, node: fx.Node) -> fx.Node | None:
        """Before any casts and reshapes."""
        source = (passed := Region()).skip(node, _is_same_integers)
        own = {storage_of(fake(source)): bool(call_of(source).writes)}
        storages = {storage_of(fake(given)) for given in (source, *passed.nodes)}
        return source if all(self._writes[it] == own.get(it, 0) for it in (*storages, None)) else None

    def order(self, node: fx.Node) -> fx.Node | None:
        """The sort's own indices, if it has them."""
        source = self._source(node)
        return source if source is not None and _sorted_by(source) is not None and is_visible(source) else None

    def _counts(self, node: fx.Node) -> bool:
        """From 0."""
        if (source := self._source(node)) is None or source.target is not opaque:
            return False
        maker, is_whole = call_of(source).node, fake(source).dtype in (torch.int32, torch.int64)
        from_zero = len(maker.args) == 1 or (len(maker.args) == 2 and maker.args[0] == 0)
        return (
            maker.target is torch.arange and is_whole and bool(from_zero) and not {"step", "end"} & maker.kwargs.keys()
        )

    def inverted_by(self, node: fx.Node) -> fx.Node | None:
        if (source := self._source(node)) is None:
            return None
        if (keys := _sorted_by(source)) is not None:
            return self.order(keys)
        written = written_rows(source)
        return self.order(written[0]) if written is not None and self._counts(written[1]) else None

    def behind_tokens(self, node: fx.Node, tokens: Any, region: Region) -> fx.Node | None:
        """The order, if `node` has each row's token, and all `tokens` have as many choices."""
        if (source := self._source(node)) is None:
            return None
        rows, rounds = fake(source).numel(), source.kwargs.get("rounding_mode") is not None
        if source.target is aten.floor_divide.default or (source.target is aten.div.Tensor_mode and rounds):
            choices = plain(source.args[1])
            fits = isinstance(choices, int | torch.SymInt) and region.assume(rows == tokens * choices)
            return self.order(source_of(source)) if fits else None
        if (picked := picked_rows(source)) is not None:
            table = self._source(picked[0]) and repeated(picked[0], Region())
            sizes = table and (fake(table).shape, fake(picked[0]).shape)
            return (
                self.order(picked[1])
                if table and self._counts(table) and known_equal(sizes, ([tokens], [rows]))
                else None
            )
        return self.order(source) if known_equal(rows, tokens) else None
