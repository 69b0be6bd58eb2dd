"""Walk back from a tensor through views and pointwise ops, to the product or the input that it comes from."""

from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import fx

from ... import _private
from ..core import pointwise
from ..core.graph import aten, is_cast, keeps_order, same, value
from ..core.linear import PRODUCTS

NORMALISERS = (aten.logsumexp.default, _private.LOG_SOFTMAX, F.cross_entropy)
_LONGEST = 64


def _is_simple(node: fx.Node) -> bool:
    is_pointwise = pointwise.rule_of(node) is not None or torch.Tag.pointwise in getattr(node.target, "tags", ())
    return is_pointwise or is_cast(node) or keeps_order(node) or getattr(node.target, "is_view", False)


def is_product(node: fx.Node) -> bool:
    return node.target in PRODUCTS


def paths_to(end: fx.Node, starts: Callable[[fx.Node], bool]) -> Iterator[list[fx.Node]]:
    """The chains, nearest first."""
    paths: list[list[fx.Node]] = [[end]]
    seen: set[fx.Node] = set()
    while paths and len(seen) < _LONGEST:
        node = (path := paths.pop(0))[0]
        if starts(node):
            yield path
        elif node not in seen and _is_simple(node):
            seen.add(node)
            inputs = [given for given in node.all_input_nodes if value(given) is not None]
            whole = [given for given in inputs if len(inputs) == 1 or same(value(given).shape, value(node).shape)]
            paths += [[given, *path] for given in whole]
