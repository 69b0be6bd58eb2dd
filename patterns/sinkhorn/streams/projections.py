"""The thin linear layers that read the streams, with the norm before or after them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ....kernels.sinkhorn.streams.spec import MOST_FEATURES
from ...core.candidate import Builder
from ...core.graph import PRODUCTS, aten, fake, is_cast, is_visible, size_hint
from ...core.lift import Lifter, follow, leaf_of
from ...core.linear import is_row_vector
from ...core.pointwise import rule_of
from ...core.region import Region
from ...core.steps import Permute
from ...core.view import View, steps_of, view_of
from .layouts import Layout, joined
from .norms import Norm, Squares, squares_at

ANCHORS = *PRODUCTS, aten.mv.default


class Layer(NamedTuple):
    result: View  # of the product, as far as a value that the program has
    norm: Norm
    weight: View  # [..., columns, features], or [columns]
    bias: View | None
    transposed: bool  # whether the streams are the right operand
    features: Any

    @property
    def output(self) -> fx.Node:
        return (self.result.base, *self.result.nodes)[-1]

    @property
    def inputs(self) -> list[fx.Node]:
        return [*(view.base for view in (self.weight, self.bias) if view), *self.norm.gains.values()]

    @property
    def region(self) -> Region:
        nodes = (node for view in (self.result, self.weight, self.bias) if view for node in view.nodes)
        return self.norm.region | Region({self.result.base, *nodes})

    def scaled_weight(self, graph: Builder) -> Tensor:
        """As the op takes it."""
        weight = self.weight.apply(graph, graph.tensor(self.weight.base)).to(torch.float32)
        if self.result.base.target is aten.bmm.default:
            weight = weight[0]
        return self.norm.with_gain(graph, weight.reshape(graph.numbers([-1, self.norm.width, self.features])).mT)

    def value(self, graph: Builder, products: Tensor, squares: Tensor) -> Tensor:
        result, shape = self.norm.applied(graph, products, squares), list(fake(self.result.base).shape)
        if self.bias:
            result = result + graph.tensor(self.bias.base).reshape(-1)
        result = self.norm.rows.layout.arranged(graph, result)
        if self.transposed:
            return self.result.apply(graph, result.reshape(graph.numbers([*shape[:-2], shape[-1], shape[-2]])).mT)
        return self.result.apply(graph, result.reshape(graph.numbers(shape)))


def _visible_result(product: fx.Node) -> View | None:
    node = product
    while not is_visible(node):
        if len(node.users) != 1 or not (is_cast(node := next(iter(node.users))) or steps_of(node) is not None):
            return None
    return view_of(node, lambda it: it is product)


def _transposition(node: fx.Node) -> list[Any]:
    rank = fake(node).ndim
    return [Permute.of(fake(node).shape, [*range(rank - 2), rank - 1, rank - 2])]


class Projection(NamedTuple):
    layers: list[Layer]
    squares: list[Squares]  # of norms that follow a layer

    @property
    def is_normalised(self) -> bool:
        return bool(self.squares) or any(layer.norm.squares for layer in self.layers)


class _Readers:
    """What follows the streams through pointwise ops, views and sums of their squares."""

    def __init__(self, x: fx.Node, layout: Layout) -> None:
        self._x, self._layout, self._reached = x, layout, set[fx.Node]()
        self.squares: dict[fx.Node, Squares] = {}
        self.products: list[fx.Node] = []
        follow([x], self._visit)
        self._lift = Lifter(lambda node: node is x or (is_visible(node) and node not in self._reached))

    def _visit(self, node: fx.Node) -> bool:
        if node is not self._x and node.target in ANCHORS:
            self.products.append(node)
        elif node is not self._x and (squares := squares_at(node, self._x, self._layout)):
            self.squares[node] = squares
        if goes_on := node is self._x or node in self.squares or steps_of(node) is not None or bool(rule_of(node)):
            self._reached.add(node)
        return goes_on

    def layer(self, product: fx.Node) -> Layer | None:
        arguments: Any = product.args
        *added, left, right = arguments
        transposed, bias = left not in self._reached, view_of(added[0], is_visible) if added else None
        if transposed and (bias or product.target is aten.mv.default):
            return None
        rows, weight = (right, left) if transposed else (left, right)
        lifted, view = leaf_of(rows) if rows is self._x else self._lift(rows), view_of(weight, is_visible)
        if lifted and transposed:
            lifted, view = lifted.viewed(_transposition(rows)), view.then(_transposition(weight))
        features = 1 if product.target is aten.mv.default else fake(weight).shape[-2 if transposed else -1]
        if not lifted or not is_visible(view.base) or any(span.axis is not None for span in joined(view.axes[:-2])):
            return None
        if bias and not (bias.keeps_order and is_row_vector(added[0], features) and is_visible(bias.base)):
            return None
        if any(factor != 1 for factor in product.kwargs.values()):
            return None
        norm, result = Norm.of(lifted, self._x, self._layout, self.squares), _visible_result(product)
        return Layer(result, norm, view, bias, transposed, features) if norm and result else None


def projection_of(x: fx.Node, layout: Layout) -> Projection | None:
    """Those layers that fit in one pass with the first."""
    readers, layers, room = _Readers(x, layout), list[Layer](), MOST_FEATURES
    for layer in filter(None, map(readers.layer, readers.products)):
        features = size_hint(layer.features) or room + 1
        if features <= room and all(layer.norm.rows.joint == other.norm.rows.joint for other in layers):
            layers.append(layer)
            room -= features
    if not layers:
        return None
    used = {squares.node for layer in layers for squares in layer.norm.squares.values()}
    others = (it for it in readers.squares.values() if it.node not in used and is_visible(it.node))
    return Projection(layers, [it for it in others if it.rows.joint == layers[0].norm.rows.joint])
