"""Find attention under a mask: a call of `scaled_dot_product_attention`, or `softmax(scores) @ value` written out."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import torch.nn.functional as F
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_symbols

from ... import _private
from ...kernels.formula.algebra import folded
from ...kernels.formula.expr import Expr, Kind, constant, variable, where
from ..core.calls import call_of
from ..core.candidate import Candidate
from ..core.graph import aten, fake, is_cast, is_visible, known_equal, source_of
from ..core.lift import Lifter, operands_of
from ..core.pointwise import kind_of
from ..core.region import Region
from ..core.rule import NoMatch, RulePass, Search
from ..core.view import View, broadcast, steps_of, view_of
from .calls import Dense, Found, Sparse, shares_heads
from .operands import Operand, four_axes, is_in_order, reshaped, shape_of
from .scores import PRODUCT, Scores, follows_the_product, without_factors

ATTENTION = RulePass("attention", family="attention")

_LONGEST = 32  # nodes from the product to the softmax


def _table(number: int, kind: Kind) -> Expr:
    return variable(f"table{number}", kind)


def _candidates(search: Search, found: Found) -> Iterator[Candidate | NoMatch]:
    """With the keys and values from before their repetition, and then with them as they are given."""
    scores, given = found.scores, [it.view for it in (found.key, found.value)]
    shared: list[Any] = [it.without_repeats() for it in (found.key, found.value)]
    alike = None not in shared and known_equal(shape_of(shared[0])[1], shape_of(shared[1])[1])
    is_chosen = call_of(found.output).modes.attention_is_chosen
    if is_chosen and scores.is_fused:
        yield from [NoMatch("its kernel was chosen, as with `sdpa_kernel`")] * bool(scores.tables)
        return
    if any(fake(view.base).requires_grad for view in scores.tables.values()):
        yield NoMatch("a learned bias is added to the scores, or multiplies them")
        return
    if not is_chosen and (plain := scores.without_mask()) is not None:
        is_causal, scale = plain
        if alike and shares_heads(found, shared):
            yield Dense.of(found, shared, is_causal or found.is_causal, scale)
        if scores.tables:
            yield Dense.of(found, given, is_causal, scale)
    if scores.tables:
        yield from (Sparse.of(found, views, search.card_of(found.output)) for views in [shared] * alike + [given])


@ATTENTION.rule(F.scaled_dot_product_attention)
def find_call(search: Search, node: fx.Node) -> Iterator[Candidate | NoMatch]:
    arguments: Any = node.args
    *tensors, mask, dropout, is_causal, scale, enable_gqa = arguments
    if not all(_private.is_plain(fake(tensor)) for tensor in node.all_input_nodes):
        yield from [NoMatch("only plain dense tensors are supported")] * (mask is not None)
        return
    query, key, value = (Operand(tensor, four_axes(fake(tensor).shape)) for tensor in tensors)
    ranks, heads = {fake(tensor).ndim for tensor in tensors}, 1 if enable_gqa is True else 2
    alike = known_equal(query.shape[:heads], key.shape[:heads]) and known_equal(key.shape[:2], value.shape[:2])
    if not alike or ranks not in ([{4}] if enable_gqa else [{2}, {3}, {4}]) or (mask is not None and is_causal):
        yield from [NoMatch("the queries and keys differ in their batch or heads, or have more axes")] * bool(mask)
        return
    region, shape = Region({node}), (*fake(tensors[0]).shape[:-1], key.shape[2])
    if scale is None and (width := region.fixed(query.shape[-1])):
        scale = width**-0.5
    scale, dropout = region.number(scale), region.number(dropout)
    if scale is None or dropout is None or not isinstance(is_causal, bool):
        return
    formula, tables = PRODUCT, {}
    if mask is not None:
        name = _table(0, kind_of(fake(mask).dtype))
        formula = where(name, PRODUCT, -math.inf) if name.kind == Kind.BOOL else PRODUCT + name
        tables = {name: reshaped(View(mask).then(broadcast(fake(mask).shape, shape)), four_axes(shape))}
    scores = Scores(formula, tables, four_axes(shape), scale, True, fake(node).dtype, call_of(node).stale)
    yield from _candidates(search, Found(node, region, query, key, value, scores, dropout, is_causal))


def _product_before(softmax: fx.Node) -> tuple[fx.Node, set[fx.Node]] | None:
    """The batched product that the scores are a function of, and the nodes between."""

    @functools.cache
    def product(node: fx.Node, steps: int) -> fx.Node | None:
        if node.target is aten.bmm.default or not steps:
            return node if steps else None
        operands = [source_of(node)] if steps_of(node) is not None else operands_of(node)
        whole = (it for it in operands if known_equal(fake(it).numel(), fake(node).numel()))
        if found := next(filter(None, (product(it, steps - 1) for it in whole)), None):
            between.add(node)
        return found

    between: set[fx.Node] = set()
    first = product(source_of(softmax), _LONGEST)
    return None if first is None else (first, between)


def _product_after(softmax: fx.Node, region: Region) -> fx.Node | None:
    """The batched product whose first factor the weights are, if nothing else reads them."""
    node = softmax
    while len(node.users) == 1:
        region.nodes.add(user := next(iter(node.users)))
        if not is_cast(user) and steps_of(user) is None:
            is_first = user.target is aten.bmm.default and user.args[0] is node is not user.args[1]
            return user if is_first and is_in_order(view_of(node, lambda it: it is softmax)) else None
        node = user
    return None


def _scores(softmax: fx.Node, region: Region) -> tuple[fx.Node, Scores, list[tuple[str, Any]]] | None:
    if (before := _product_before(softmax)) is None:
        return None
    (first, between), shape = before, fake(softmax).shape
    lifted = Lifter(lambda node: node not in between)(source_of(softmax))
    if lifted is None or lifted.detached or not known_equal(shape[-2:], fake(first).shape[1:]):
        return None
    names: dict[Expr, Expr] = {}
    tables: dict[Expr, View] = {}
    for leaf, view in lifted.leaves.items():
        names[leaf] = PRODUCT if view.base is first and is_in_order(view) else _table(len(tables), leaf.kind)
        if names[leaf] != PRODUCT:
            tables[names[leaf]] = reshaped(view, four_axes(shape))
    if any(view.base is first for view in tables.values()):
        return None
    of_the_width = set(free_symbols(fake(source_of(first)).shape[-1]))  # The kernels fix it in any case.
    for name, number in lifted.region.numbers.items():
        if set(free_symbols(number)) <= of_the_width and (fixed := region.fixed(number)) is not None:
            names[name] = constant(float(fixed))
    region.nodes |= lifted.region.nodes | {first}
    formula, factors = without_factors(folded(lifted.formula.replaced(names)), lifted.region.numbers)
    is_stale = any(call_of(node).stale for node in region.nodes)
    return first, Scores(formula, tables, four_axes(shape), 1.0, False, fake(first).dtype, is_stale), factors


@ATTENTION.rule(_private.SOFTMAX)
def find_written_out(search: Search, softmax: fx.Node) -> Iterator[Candidate | NoMatch]:
    region, rank = Region({softmax}), fake(softmax).ndim
    if rank not in (3, 4) or softmax.args[1] not in (-1, rank - 1) or not (before := _scores(softmax, region)):
        return
    first, scores, factors = before
    if not scores.tables or not follows_the_product(scores.formula):
        return
    second = output = _product_after(softmax, region)
    while output is not None and not is_visible(output) and len(output.users) == 1:
        region.nodes.add(output := next(iter(output.users)))
        if steps_of(output) is None:
            return
    if second is None or output is None or region.is_read_before(output):
        yield NoMatch("the scores or the weights are used for more than a product with the values, as by dropout")
    elif scores.formula.variables - {PRODUCT, *scores.tables}:
        yield NoMatch("its scores read a number that may change, other than as a factor of the products")
    elif fake(second).dtype != scores.dtype or not known_equal(fake(source_of(second)).shape, fake(first).shape):
        yield NoMatch("its two products differ in their dtype or their batch")
    else:
        operands: Any = *first.args, second.args[1]
        query, key, value = (Operand(it, (*scores.shape[:2], *fake(it).shape[1:])) for it in operands)
        key, after = key._replace(transposed=True), view_of(output, lambda node: node is second)
        yield from _candidates(search, Found(output, region, query, key, value, scores, after=after, factors=factors))
