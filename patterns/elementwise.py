"""One step of a gate's arithmetic, and the traffic around a gate."""

import functools
from collections.abc import Callable
from operator import getitem

import torch
from torch import fx

from .. import _private
from ..kernels import expressions
from ..kernels.expressions import Expr
from . import pointwise
from .base import Region
from .linear import PRODUCTS
from .nodes import aten, is_cast, source_of, value

_PRODUCTS = (*PRODUCTS, aten.convolution.default, _private.GROUPED_MM)


def _converts(node: fx.Node) -> bool:
    """A cast, or a comparison's result as numbers."""
    if node.target is _private.TO_COPY and value(source_of(node)).dtype == torch.bool:
        return value(node).is_floating_point() and value(node).device == value(source_of(node)).device
    return is_cast(node)


def operands_of(node: fx.Node) -> list[fx.Node]:
    """The tensors that an elementwise node computes with. Any other node has none."""
    if not (pointwise.rule_of(node) or _converts(node)):
        return []
    return [given for given in node.all_input_nodes if pointwise.constant(given) is None]


def lift(region: Region, node: fx.Node, tensor: Callable[[fx.Node], Expr]) -> Expr | None:
    """Add an elementwise node and its constants to `region`. Its numbers become part of the formula."""
    region.nodes.add(node)
    for constant in set(node.all_input_nodes) - set(operands_of(node)):
        region.nodes.add(region.skip(constant, lambda given: given.target is aten.detach.default))
    if _converts(node):
        return tensor(source_of(node))

    def number(argument: object) -> Expr:
        known = region.number(argument)
        return expressions.number(float("nan") if known is None else known)  # A formula with a NaN is not used.

    return pointwise.formula_of(node, tensor, number)


@functools.lru_cache(1024)
def _is_curved(formula: Expr, variables: tuple[Expr, ...]) -> bool:
    return any(formula.diff(variable).has(*variables) for variable in variables)


def is_curved(formula: Expr, *variables: Expr) -> bool:
    renamed = tuple(expressions.numbered("x", len(variables)))  # so that layers share the answer
    return _is_curved(formula.xreplace(dict(zip(variables, renamed, strict=True))), renamed)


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
