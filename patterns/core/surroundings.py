"""The rest of a graph, which hides a pattern's cost to the host or adds to it. It is known by its products."""

import math
from typing import Any

import torch.nn.functional as F
from torch import fx

from ... import _private
from . import work
from .calls import call_of
from .cards import Card
from .graph import ALL_PRODUCTS, fake, is_alias, is_hidden_cast, is_visible, size_hint, source_of
from .work import Kernel

# With the kernels around it, a product takes a slow host so many seconds, and the GPU so many times its own time.
HOST_PER_PRODUCT, GPU_PER_PRODUCT = 90e-6, 1.4
ATTENTION = 2.0  # how much longer its products take than cuBLAS's, with a mask
ATTENTION_BACKWARD = 2.5  # times the forward's products


def _is_trained(node: fx.Node) -> bool:
    """Only a value that the program has says so."""
    while not is_visible(node) and node.all_input_nodes:
        node = source_of(node)
    return bool(getattr(fake(node), "requires_grad", False))


def _is_cast(node: fx.Node) -> bool:
    while is_alias(node):
        node = source_of(node)
    return is_hidden_cast(node)


def _attention(node: fx.Node) -> list[Kernel]:
    """The trace keeps the call whole."""
    arguments: Any = node.args
    query, key, _, _, _, is_causal, *_ = arguments
    *rows, depth, columns = (size_hint(size) or 0 for size in (*fake(query).shape, fake(key).shape[-2]))
    flops = 4 * math.prod(rows) * columns * depth * ATTENTION / (2 if is_causal is True else 1)
    trains = call_of(node).modes.grad and fake(query).requires_grad
    return [Kernel(0, flops), *[Kernel(0, ATTENTION_BACKWARD * flops)] * trains]


def products_in(card: Card, graph: fx.Graph) -> list[Kernel]:
    """With their gradients and autocast's casts of their weights, in the call that is being compiled."""
    attention = graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention)
    kernels = [kernel for node in attention for kernel in _attention(node)]
    for node in (node for target in ALL_PRODUCTS for node in graph.find_nodes(op="call_function", target=target)):
        factors: Any = node.args[:2] if node.target is _private.GROUPED_MM else node.args[-2:]
        left, right = map(fake, factors)
        *rows, depth, columns = (size_hint(size) or 0 for size in (*left.shape, right.shape[-1]))
        passes = 1 + call_of(node).modes.grad * sum(map(_is_trained, factors))
        kernels += [work.cublas(card, left.dtype, math.prod(rows), columns, depth)] * passes
        if passes > 1 and _is_cast(factors[1]):
            kernels.append(Kernel(12 * columns * depth))  # from fp32, and its gradient back
    return kernels
