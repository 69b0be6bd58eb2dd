"""Which product or input a tensor comes from. This passes ops that no formula covers, so that a miss is reported."""

from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import fx

from ... import _private
from ..core import pointwise
from ..core.graph import PRODUCTS, aten, fake, is_alias, known_equal, size_hint

NORMALISERS = (aten.logsumexp.default, _private.LOG_SOFTMAX, F.cross_entropy)
_REDUCTIONS = (*NORMALISERS, aten.sum.dim_IntList, aten.mean.dim, aten.amax.default, aten.nll_loss_forward.default)
_LONGEST = 64


def _is_simple(node: fx.Node) -> bool:
    is_pointwise = pointwise.rule_of(node) is not None or torch.Tag.pointwise in getattr(node.target, "tags", ())
    return is_pointwise or is_alias(node) or node.target in (aten.clone.default, aten.gather.default)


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
            inputs = [given for given in node.all_input_nodes if fake(given) is not None]
            inputs = inputs[:1] if node.target is aten.gather.default else inputs
            whole = [given for given in inputs if len(inputs) == 1 or known_equal(fake(given).shape, fake(node).shape)]
            paths += [[given, *path] for given in whole]


def path_through_anything(end: fx.Node) -> tuple[fx.Node | None, fx.Node | None]:
    """The product that the largest inputs lead back to, and the first op after it that `paths_to` would not pass."""
    node, obstacle = end, None
    for _ in range(_LONGEST // 4):
        if is_product(node):
            return node, obstacle
        inputs = [given for given in node.all_input_nodes if fake(given) is None or fake(given).is_floating_point()]
        if not inputs or node.target in _REDUCTIONS:
            break
        obstacle = obstacle if _is_simple(node) else node
        node = max(inputs, key=lambda given: 0 if fake(given) is None else size_hint(fake(given).numel()) or 0)
    return None, None
