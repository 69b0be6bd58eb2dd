"""What the families' estimates read from a graph."""

import math

from torch import Tensor, fx

from .graph import ALL_PRODUCTS, aten, fake, is_alias, size_hint, source_of

_LIBRARY_CALLS = (*ALL_PRODUCTS, aten.convolution.default)


def comes_from_memory(node: fx.Node) -> bool:
    """Whether stock Inductor, too, has to write this value out."""
    while is_alias(node):
        node = source_of(node)
    return node.op == "placeholder" or node.target in _LIBRARY_CALLS


def goes_to_memory(node: fx.Node) -> bool:
    return all(
        goes_to_memory(user) if is_alias(user) else user.op == "output" or user.target in _LIBRARY_CALLS
        for user in node.users
    )


def is_aligned(weight: Tensor) -> bool:
    """Whether its rows or its columns are dense and start on 16 bytes, in the call that is being compiled."""
    *pitches, step = sorted((size_hint(stride) or 0 for stride in weight.stride()), key=lambda stride: stride == 1)
    return step == 1 and all(
        it * weight.itemsize % 16 == 0 for it in (*pitches, size_hint(weight.storage_offset()) or 0)
    )


def rows_of(x: fx.Node) -> int:
    """Of a tensor with features along its last axis. If data chooses them, half of those that it chooses from."""
    share = 1
    while (rows := size_hint(math.prod(fake(x).shape[:-1]))) is None:
        sources = [node for node in x.all_input_nodes if fake(node) is not None and fake(node).is_floating_point()]
        if not sources:
            return 1
        x, share = max(sources, key=lambda node: fake(node).ndim), 2
    return max(rows // share, 1)
