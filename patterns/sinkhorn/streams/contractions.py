"""A product of a token's few coefficients with its wide rows, as `einsum`, `matmul` or broadcasting spell it."""

import math
from collections.abc import Container, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ...core.candidate import Builder
from ...core.graph import aten, fake, is_visible, known_equal, size_hint, source_of
from ...core.steps import Axes, Span
from ...core.view import View, view_of
from .layouts import STREAM, TOKEN, WIDTH, role

Sizes = dict[int, Any]  # of a tensor's long axes, in order, by their labels


class Factor(NamedTuple):
    node: fx.Node
    labels: list[int]  # of its axes

    @property
    def sizes(self) -> Sizes:
        pairs = zip(self.labels, fake(self.node).shape, strict=True)
        return {label: size for label, size in pairs if not known_equal(size, 1)}


class Operand(NamedTuple):
    """A factor, as a view of a value that the program has."""

    view: View
    sizes: Sizes
    groups: list[list[int]]  # the labels that make up each axis of the op's operand

    def tensor(self, graph: Builder) -> Tensor:
        tensor = self.view.apply(graph, graph.tensor(self.view.base)).reshape(graph.numbers([*self.sizes.values()]))
        tensor = tensor.permute([list(self.sizes).index(label) for group in self.groups for label in group])
        return tensor.reshape(graph.numbers([math.prod(map(self.sizes.__getitem__, it)) for it in self.groups]))


def visible_sources(node: fx.Node, claimed: Container[fx.Node]) -> list[fx.Node]:
    """Back through views and casts, the nearest first."""
    view = view_of(node, claimed.__contains__)
    return [it for it in (*reversed(view.nodes), view.base) if is_visible(it)]


class Contraction(NamedTuple):
    nodes: tuple[fx.Node, ...]  # the result last
    thin: Factor
    wide: Factor
    labels: list[int | None]  # of the result's axes

    @property
    def tokens(self) -> list[int]:
        return [label for label in self.labels if label in self.thin.sizes and label in self.wide.sizes]

    @property
    def summed(self) -> list[int]:
        return [label for label in self.wide.sizes if label not in self.labels]

    @property
    def outputs(self) -> list[int]:
        return [label for label in self.thin.sizes if label not in self.wide.sizes]

    @property
    def width(self) -> list[int]:
        return [label for label in self.wide.sizes if label not in self.thin.sizes]

    def size_of(self, labels: list[int]) -> Any:
        return math.prod(map((self.thin.sizes | self.wide.sizes).__getitem__, labels))

    @property
    def roles(self) -> Axes:
        """Of the result's axes."""
        spans: dict[int | None, tuple[Span, ...]] = {}
        for axis, labels in ((TOKEN, self.tokens), (STREAM, self.outputs), (WIDTH, self.width)):
            for at, label in enumerate(labels):
                spans[label] = role(axis, self.size_of([label]), self.size_of(labels[at + 1 :]))
        return tuple(spans.get(label, ()) for label in self.labels)

    def coefficients(self, claimed: Container[fx.Node]) -> Operand | None:
        """[tokens, outputs, streams], or without the streams if nothing is summed. The op takes them in fp32."""
        sources = sorted(visible_sources(self.thin.node, claimed), key=lambda it: fake(it).dtype != torch.float32)
        return _operand(self.thin, sources, [self.tokens, self.outputs, *filter(None, [self.summed])])

    def rows(self, claimed: Container[fx.Node]) -> Operand | None:
        """[tokens, width], from before any cast to fp32."""
        sources = sorted(visible_sources(self.wide.node, claimed), key=lambda it: fake(it).itemsize)
        return _operand(self.wide, sources, [self.tokens, self.width])


def _operand(factor: Factor, sources: list[fx.Node], groups: list[list[int]]) -> Operand | None:
    if not sources or not fake(sources[0]).is_floating_point():
        return None
    return Operand(view_of(factor.node, lambda it: it is sources[0]), factor.sizes, groups)


def _broadcast_factors(product: fx.Node) -> list[Factor]:
    if product.target is not aten.mul.Tensor or len(product.all_input_nodes) != 2:
        return []
    return [
        Factor(it, [*range(fake(product).ndim - fake(it).ndim, fake(product).ndim)]) for it in product.all_input_nodes
    ]


def contractions_at(node: fx.Node) -> Iterator[Contraction]:
    """Each way to read a batched product, a product that broadcasts, or the sum of one."""
    arguments: Any = node.args
    nodes: tuple[fx.Node, ...] = (node,)
    if node.target is aten.bmm.default:
        factors, labels = [Factor(arguments[0], [0, 1, 3]), Factor(arguments[1], [0, 3, 2])], [0, 1, 2]
    elif node.target is aten.sum.dim_IntList and arguments[1]:
        product = view_of(source_of(node), lambda it: False)
        if product.steps or any(len(it.users) > 1 for it in (product.base, *product.nodes)):
            return
        factors, rank = _broadcast_factors(product.base), fake(product.base).ndim
        summed, nodes = {dim % max(rank, 1) for dim in arguments[1]}, (product.base, *product.nodes, node)
        labels = [None if dim in summed else dim for dim in range(rank) if arguments[2] or dim not in summed]  # type: ignore[misc]
    else:
        factors, labels = _broadcast_factors(node), [*range(fake(node).ndim)]
    for thin, wide in (factors, factors[::-1]) if factors else ():
        found = Contraction(nodes, thin, wide, list(labels))
        outputs, width = (size_hint(found.size_of(it)) for it in (found.outputs, found.width))
        if outputs and width and outputs < width and all(label in labels for label in (*found.outputs, *found.width)):
            yield found
