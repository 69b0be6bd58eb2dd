"""One step of a gate's arithmetic, and the traffic around a gate."""

from collections.abc import Callable
from operator import getitem

from torch import fx

from ... import _private
from ...kernels.formula.expr import Expr
from . import pointwise
from .candidate import Region
from .graph import aten, source_of
from .linear import PRODUCTS

_PRODUCTS = (*PRODUCTS, aten.convolution.default, _private.GROUPED_MM)


def operands_of(node: fx.Node) -> list[fx.Node]:
    """The tensors that an elementwise node computes with. Any other node has none."""
    if not pointwise.rule_of(node):
        return []
    return [given for given in node.all_input_nodes if pointwise.constant(given) is None]


def lift(region: Region, node: fx.Node, tensor: Callable[[fx.Node], Expr]) -> Expr | None:
    """Add an elementwise node, its constants and its symbolic numbers to `region`."""
    region.nodes.add(node)
    for constant in set(node.all_input_nodes) - set(operands_of(node)):
        region.nodes.add(region.skip(constant, lambda given: given.target is aten.detach.default))
    return pointwise.formula_of(node, tensor, region.variable)


def is_view(node: fx.Node) -> bool:
    return node.target in (getitem, _private.UNSAFE_VIEW) or getattr(node.target, "is_view", False)


def comes_from_memory(node: fx.Node) -> bool:
    """Whether stock Inductor, too, has to write this value out."""
    while is_view(node):
        node = source_of(node)
    return node.op == "placeholder" or node.target in _PRODUCTS


def goes_to_memory(node: fx.Node) -> bool:
    return all(
        goes_to_memory(user) if is_view(user) else user.op == "output" or user.target in _PRODUCTS
        for user in node.users
    )
