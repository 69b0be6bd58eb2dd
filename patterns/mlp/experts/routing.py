"""Follow the experts' rows back to the tokens that they were gathered from, and on to their sum for each token."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import fx

from ...core.calls import call_of
from ...core.graph import aten, fake, is_cast, is_spare, is_visible, known_equal, source_of
from ...core.linear import visible_source
from ...core.region import Region
from ...core.view import keeps_order
from .permutations import Permutations, repeated, written_rows
from .rows import Bias, Mask, Step, picked_rows, row_index

_SHAPED_LIKE = aten.empty_like.default, aten.zeros_like.default, aten.new_empty.default, aten.new_zeros.default


class Dispatch(NamedTuple):
    tokens: fx.Node
    order: fx.Node
    mask: Mask | None
    region: Region


def _passes(node: fx.Node) -> bool:
    return is_cast(node) or keeps_order(node)


def dispatch_of(rows: fx.Node, permutations: Permutations) -> Dispatch | None:
    region, columns, mask = Region(), fake(rows).shape[-1], None
    node = region.skip(rows, _passes)
    for matrix in node.all_input_nodes:
        if (step := Step.of(node, matrix, columns)) and (mask := step.mask()):
            region |= step.lifted.region
            node = region.skip(matrix, _passes)
            break
    if (picked := picked_rows(node)) is None or not known_equal(fake(node).shape[1:], [columns]):
        return None
    (table, index), region = picked, region | Region({node})
    if (tokens := repeated(table, region)) is table:
        order = permutations.behind_tokens(index, fake(table).shape[0], region)
    else:
        order = permutations.order(index) if known_equal(fake(table).shape, fake(node).shape) else None
    return None if order is None else Dispatch(tokens, order, mask, region)


class Weights(NamedTuple):
    node: fx.Node
    are_sorted: bool


@dataclass
class Combination:
    """What has become of the down projection's result."""

    node: fx.Node
    region: Region = field(default_factory=Region)
    bias: Bias | None = None
    mask: Mask | None = None
    weights: tuple[Weights, ...] = ()
    order: fx.Node | None = None  # once the rows are back in the tokens' order
    tokens: Any = None  # once they are summed
    addend: fx.Node | None = None  # to which they are

    def then(self, node: fx.Node, region: Region, **changes: Any) -> "Combination":
        return replace(self, node=node, region=self.region | region | Region({node}), **changes)


def _pointwise(state: Combination, node: fx.Node, columns: Any) -> Combination | None:
    if (step := Step.of(node, state.node, columns)) is None:
        return None
    region, is_sorted = step.lifted.region | Region(), state.order is None
    if weights := step.weights():
        return state.then(node, region, weights=(*state.weights, Weights(weights, is_sorted)))
    if is_sorted and state.mask is None and (mask := step.mask()):
        return state.then(node, region, mask=mask)
    if is_sorted and not (state.bias or state.mask or state.weights) and (bias := step.bias(region, None)):
        return state.then(node, region, bias=bias)
    return None


def _is_blank(node: fx.Node) -> bool:
    """Whether it is new, so that nothing else sees what is written to it."""
    maker = call_of(node)
    return len(node.users) == 1 and (
        maker.node.target in (torch.empty, torch.zeros) or maker.aten[0].target in _SHAPED_LIKE
    )


def _back_to_tokens(state: Combination, node: fx.Node, permutations: Permutations) -> Combination | None:
    """Of sorted rows."""
    arguments: Any = node.args
    if (picked := picked_rows(node)) is not None:
        fits = picked[0] is state.node and known_equal(fake(node).shape, fake(state.node).shape)
        order = permutations.inverted_by(picked[1]) if fits else None
        return state.then(node, Region(), order=order) if order else None
    if (written := written_rows(node)) is not None:
        order = permutations.order(written[0]) if written[1] is state.node and _is_blank(source_of(node)) else None
        return state.then(node, Region(), order=order) if order else None
    if node.target is aten.index_put.default:
        adds = arguments[3] and arguments[2] is state.node
    else:
        adds = node.target in (aten.index_add.default, aten.scatter_add.default) and arguments[3] is state.node
    if not adds or node.kwargs.get("alpha", 1) != 1 or (index := row_index(node)) is None:
        return None
    (tokens, *columns), region, addend = fake(node).shape, Region(), source_of(node)
    fits = addend is not state.node and known_equal([*fake(index).shape, *columns], fake(state.node).shape)
    order = permutations.behind_tokens(index, tokens, region) if fits else None
    return state.then(node, region, order=order, tokens=tokens, addend=addend) if order else None


def _over_choices(state: Combination, node: fx.Node) -> Combination | None:
    arguments: Any = node.args
    shape, region = fake(state.node).shape, Region()
    if node.target is aten.sum.dim_IntList and [dim % len(shape) for dim in arguments[1] or ()] == [len(shape) - 2]:
        return state.then(node, region, tokens=math.prod(shape[:-2]))
    if node.target is aten.bmm.default and arguments[0] is not state.node and known_equal(fake(node).shape[1], 1):
        weights = Weights(visible_source(region, arguments[0]), are_sorted=False)
        return state.then(node, region, weights=(*state.weights, weights), tokens=shape[0])
    return None


def _next(state: Combination, columns: Any, permutations: Permutations) -> Combination | None:
    readers = [user for user in state.node.users if not is_spare(user) and user.target not in _SHAPED_LIKE]
    if len(readers) != 1:
        return None
    (node,), shape = readers, fake(state.node).shape
    if _passes(node):
        return state.then(node, Region())
    if state.tokens is not None or not known_equal(shape[-1:], [columns]):
        return None
    if state.order is not None:
        return _pointwise(state, node, columns) or _over_choices(state, node)
    return _pointwise(state, node, columns) or (_back_to_tokens(state, node, permutations) if len(shape) == 2 else None)


def combination_of(result: fx.Node, permutations: Permutations) -> Combination:
    """As far as it can be followed."""
    state, columns = Combination(result), fake(result).shape[-1]
    while state.tokens is None or not is_visible(state.node):
        if (following := _next(state, columns, permutations)) is None:
            break
        state = following
    return state
