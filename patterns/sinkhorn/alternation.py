"""Reductions that take turns on a matrix's rows and columns, each reading the last through pointwise ops and views.

Every Sinkhorn loop is such a chain, however it is spelt. What is left of one when the matchers are done is reported.
"""

from collections.abc import Iterable
from typing import NamedTuple

from torch import fx

from ... import _private
from ..core import pointwise
from ..core.graph import aten, fake, known_equal, source_of
from ..core.lift import follow
from ..core.steps import Axes, Span, moved, own_axes
from ..core.view import broadcast, steps_of
from .axes import is_constant_along, without_dim

PRODUCTS = aten.mv.default, aten.mm.default, aten.bmm.default
_SOFTMAXES = _private.SOFTMAX, _private.LOG_SOFTMAX
ANCHORS = aten.sum.dim_IntList, aten.mean.dim, aten.logsumexp.default, aten.linalg_vector_norm.default
ANCHORS += (*_SOFTMAXES, *PRODUCTS)  # type: ignore[assignment]
_REMEMBERED = 4  # reductions for each node: both sides', and some that make marginals


class Reduction(NamedTuple):
    """Of a matrix along one axis. In a product, a vector weights it."""

    node: fx.Node
    matrix: fx.Node
    dim: int
    vector: fx.Node | None = None

    def spread(self, axes: Axes) -> Axes:
        """From the vector's axes to those that it has when it is broadcast to the matrix."""
        assert self.vector is not None
        shape = tuple(fake(self.vector).shape)
        if self.node.target is not aten.mv.default:
            axes, shape = (*axes[:-2], axes[-1], axes[-2]), (*shape[:-2], shape[-1], shape[-2])
        return moved(axes, broadcast(shape, fake(self.matrix).shape))

    def left(self, axes: Axes) -> Axes:
        """From the matrix's axes to the result's."""
        return without_dim(axes, self.dim, fake(self.node).ndim == len(axes))


def reduction_at(node: fx.Node) -> Reduction | None:
    if node.target not in ANCHORS or not fake(first := source_of(node)).is_floating_point() or fake(first).ndim < 2:
        return None
    rank, last = fake(first).ndim, node.all_input_nodes[-1]
    if node.target in PRODUCTS:
        if node.target is aten.mv.default or known_equal(fake(last).shape[-1], 1):
            return Reduction(node, first, rank - 1, last)
        return Reduction(node, last, rank - 2, first) if known_equal(fake(first).shape[-2], 1) else None
    given = node.args[2 if node.target is aten.linalg_vector_norm.default else 1]
    dims = given if isinstance(given, list | tuple) else [given]
    return Reduction(node, first, dims[0] % rank) if len(dims) == 1 and isinstance(dims[0], int) else None


class _Influence(NamedTuple):
    reduction: Reduction
    axes: Axes  # along which its sums vary


def _latest(influences: Iterable[_Influence]) -> list[_Influence]:
    distinct = {influence.reduction.node: influence for influence in influences}
    return [distinct[node] for node in sorted(distinct, reverse=True)[:_REMEMBERED]]


class _Finder:
    def __init__(self, graph: fx.Graph) -> None:
        self.chains: list[list[Reduction]] = []
        self._ending_in: dict[fx.Node, list[Reduction]] = {}
        self._influences: dict[fx.Node, list[_Influence]] = {}
        follow((node for op in ANCHORS for node in graph.find_nodes(op="call_function", target=op)), self._visit)

    def _visit(self, node: fx.Node) -> bool:
        found = []
        if reduction := reduction_at(node):
            found = [self._link(reduction)]
        elif (steps := steps_of(node)) is not None or node.target is aten.detach.default or pointwise.rule_of(node):
            for given in node.all_input_nodes:
                for earlier, axes in self._influences.get(given, ()):
                    way = broadcast(fake(given).shape, fake(node).shape) if steps is None else steps
                    found.append(_Influence(earlier, moved(axes, way)))
        self._influences[node] = _latest(found)
        return bool(found)

    def _link(self, reduction: Reduction) -> _Influence:
        node, matrix, dim, vector = reduction
        read = self._influences.get(vector or matrix, [])
        for earlier, axes in ((it, reduction.spread(axes) if vector else axes) for it, axes in read):
            is_vector = any(span.axis is None for spans in axes for span in spans)
            alike = known_equal(fake(earlier.matrix).numel(), fake(matrix).numel())
            if alike and is_vector and not is_constant_along(axes[dim]):
                chain = self._ending_in.pop(earlier.node, [])
                break
        else:
            chain = []
        if not chain:
            self.chains.append(chain)
        chain.append(reduction)
        self._ending_in[node] = chain
        own = list(own_axes(fake(node).shape))
        if node.target in _SOFTMAXES:
            own[dim] = tuple(Span(None, span.size) for span in own[dim])
        return _Influence(reduction, tuple(own))


def alternations(graph: fx.Graph) -> list[list[Reduction]]:
    return [chain for chain in _Finder(graph).chains if len(chain) > 1]
