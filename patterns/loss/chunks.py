"""A head that is applied to its hidden states a piece at a time, to save memory, as one product."""

import itertools
import math
from collections.abc import Hashable
from dataclasses import replace

from torch import fx

from ..core.calls import call_of
from ..core.graph import PRODUCTS, fake, known_equal, size_hint
from ..core.linear import Linear
from ..core.region import Region
from . import sharding
from .heads import Layer, layer_at
from .layouts import Layout
from .origins import origin, rows_of_matrix


def parameters_key(linear: Linear) -> Hashable:
    """Equal for layers with the same weight and bias, though each may take its own view of them."""
    return linear.transposed, linear.dtype, *((origin(it).key, repr(fake(it).shape)) for it in linear.inputs)


def _piece(layer: Layer | str) -> tuple[Hashable, Layout] | None:
    """What it must share with the others, and its rows."""
    if isinstance(layer, str) or layer.adapters or sharding.ranks(layer.linear):
        return None
    x, product = origin(layer.linear.x), layer.result
    if (layout := rows_of_matrix(x)) is None or not layout.drops_rows:
        return None
    return (x.base, parameters_key(layer.linear), call_of(product).modes, repr(product.kwargs)), layout


def joined(layer: Layer) -> tuple[fx.Node, ...]:
    """The products that share out all rows of one tensor, if this layer's is one of them."""
    if (own := _piece(layer)) is None:
        return ()
    graph = layer.result.graph
    products = sorted(node for target in PRODUCTS for node in graph.find_nodes(op="call_function", target=target))
    pieces = {node: piece[1] for node in products if (piece := _piece(layer_at(node))) and piece[0] == own[0]}
    rows = sum(math.prod(fake(node).shape[:-1]) for node in pieces)
    whole = math.prod(fake(origin(layer.linear.x).base).shape[:-1])
    covers = known_equal(rows, whole) or size_hint(rows) == (size_hint(whole) or -1)
    apart = all(a.is_apart_from(b) for a, b in itertools.combinations(pieces.values(), 2))
    return tuple(pieces) if len(pieces) > 1 and covers and apart else ()


def joined_layer(products: tuple[fx.Node, ...]) -> Layer:
    layers = [layer for layer in map(layer_at, products) if isinstance(layer, Layer)]
    region, pieces = Region(), {}
    for layer in layers:
        x = origin(layer.linear.x)
        region, pieces[layer.result] = region | layer.region | Region(set(x.nodes)), rows_of_matrix(x) or Layout()
    return Layer(products[0], replace(layers[0].linear, x=x.base), (), region, pieces)
