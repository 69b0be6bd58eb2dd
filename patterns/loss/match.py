"""Losses over `x @ W.T`: which of the two ops takes a product's uses, or why neither can."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from torch import fx

from ... import _private
from ..._settings import Settings
from ...kernels.formula.expr import ONE
from ..core.candidate import Candidate
from ..core.cards import Card
from ..core.graph import aten, fake, known_equal, size_hint, source_of
from ..core.low_rank import depth_of
from ..core.rule import NoMatch, RulePass, Search
from . import chunks, sharding
from .across_graphs import remember_products, separated_loss
from .candidate import LinearLogsumexp
from .descendants import Descendants
from .formulas import Formulas
from .heads import Layer, layer_at, sum_after
from .logits import named
from .paths import NORMALISERS, is_product, path_through_anything, paths_to
from .uses import users_of

LOSS = RulePass("loss", family="logsumexp", afterwards=remember_products)


class Analysis(NamedTuple):
    readings: list[Descendants]
    candidates: list[LinearLogsumexp]
    others: frozenset[fx.Node] = frozenset()  # products whose logits meet these, and which may lead a better op

    @property
    def is_one_op(self) -> bool:
        """Whether one op takes all uses of the logits."""
        return bool(self.candidates) and not any(candidate.repeated for candidate in self.candidates)


def _read(layer: Layer, kind: Callable[..., Descendants], settings: Settings, card: Card | None) -> Analysis:
    """Along the columns, and where the operands can change places also along the rows."""
    product, linear = layer.result, layer.linear
    # A reshape of a 1 x 1 product does not tell its axes apart, so both would claim the same reductions.
    swaps = product.target is aten.mm.default and not (known_equal(fake(product).numel(), 1) or sharding.ranks(linear))
    axes = [(fake(product).ndim - 1, linear.bias), *[(0, None)] * (swaps and not layer.pieces)]

    def candidates(applies_masks: bool) -> tuple[list[Descendants], list[LinearLogsumexp]]:
        readings = [kind(product, axis, bias, applies_masks, layer.pieces) for axis, bias in axes]
        together = [[it] for it in readings] if isinstance(readings[0], Formulas) else [readings]
        return readings, [it for own in together for it in LinearLogsumexp.of_product(layer, own, settings, card)]

    readings, plain = candidates(False)
    masking = candidates(True)[1] if any(descendants.masks for descendants in readings) else []
    skipping = [it for it in masking if ONE not in it.call.needs and it.call.descendants.masks & {*it.outputs}]
    return Analysis(readings, [*skipping, *plain])


def _is_read_elsewhere(product: fx.Node, inside: set[fx.Node], formulas: Formulas) -> bool:
    """Whether the graph would still compute a second head's logits."""
    pending = [product]
    while pending:
        for user in users_of(pending.pop()):
            if user not in inside:
                return True
            pending += [user] * (user not in formulas.values)
    return False


def _as_table(layer: Layer, settings: Settings, card: Card | None) -> Analysis:
    found = _read(layer, partial(Formulas, second_head=layer.linear.dtype), settings, card)
    formulas = found.candidates[0].call.descendants if found.candidates else found.readings[0]
    assert isinstance(formulas, Formulas)
    others = frozenset(formulas.operands.products)
    if not others:
        return found
    if found.candidates and not found.candidates[0].call.unsupported():
        inside = found.candidates[0].region.nodes
        if not any(_is_read_elsewhere(it, inside, formulas) for it in others & inside):
            is_teacher = (call := found.candidates[0].call).trains and not any(call.trained)
            return found._replace(others=others if is_teacher else others - inside)
    return _read(layer, partial(Formulas, second_head=None), settings, card)._replace(others=others)


def _of_layer(layer: Layer, settings: Settings, card: Card | None) -> Analysis:
    """The six statistics are the faster op, wherever they are enough."""
    statistics = _read(layer, Descendants, settings, card)
    if statistics.is_one_op or sharding.ranks(layer.linear):
        return statistics
    if both_ways := LinearLogsumexp.both_ways(statistics.candidates):
        return statistics._replace(candidates=[*both_ways, *statistics.candidates])
    table = _as_table(layer, settings, card)
    return Analysis(table.readings, [*table.candidates, *statistics.candidates], table.others)


def _of_pieces(products: tuple[fx.Node, ...], settings: Settings, card: Card | None) -> Analysis:
    found = _of_layer(chunks.joined_layer(products), settings, card)
    return found._replace(candidates=[candidate for candidate in found.candidates if not candidate.repeated])


def _of_result(result: fx.Node, settings: Settings, card: Card | None) -> Analysis | str:
    return layer if isinstance(layer := layer_at(result), str) else _of_layer(layer, settings, card)


def _analysis(search: Search, product: fx.Node) -> Analysis | str:
    arguments = search.settings, search.card_of(product)
    layer = search.once(layer_at, result := search.once(sum_after, product))
    if isinstance(layer, Layer) and (pieces := chunks.joined(layer)):
        joined = search.once(_of_pieces, pieces, *arguments)
        if joined.candidates:
            return joined
    return search.once(_of_result, result, *arguments)


def _taking(anchor: fx.Node, analysis: Analysis | str) -> list[LinearLogsumexp]:
    """The ways of the best op that replaces the anchor, and after another kind's those of the statistics."""
    own = [] if isinstance(analysis, str) else [it for it in analysis.candidates if anchor in it.region.nodes]
    keys = {type(it.call): it.call.key for it in reversed(own)}
    return [candidate for candidate in own if candidate.call.key == keys[type(candidate.call)]]


def _obstacle(readings: list[Descendants], path: list[fx.Node]) -> str:
    """Why the normaliser at the end of `path` has no match."""
    descendants = max(readings, key=lambda descendants: sum(node in descendants.values for node in path))
    refusals = descendants.refusals
    refused = [node for node in path if node in refusals] or sorted(node for node in refusals if node > path[-1])
    refused = refused or sorted(refusals)
    return refusals[refused[0]] if refused else "nothing that is used reduces these logits to their rows"


def _is_a_head(product: fx.Node) -> bool:
    """A router's logits, or attention's, are no loss that anyone misses."""
    layer = layer_at(product)
    return isinstance(layer, Layer) and (size_hint(fake(product).shape[-1]) or 0) > depth_of(layer.linear)


# The maxima are for sums written by hand.
@LOSS.rule(*NORMALISERS, _private.SOFTMAX, aten.log_sigmoid.default, aten.amax.default, aten.max.dim)
def find(search: Search, anchor: fx.Node) -> Iterator[Candidate | NoMatch]:
    reason = None
    for path in paths_to(source_of(anchor), is_product):
        found = _analysis(search, path[0])
        # A teacher's logits are best taken in by the student's op, which has the other uses.
        partners = [] if isinstance(found, str) else [_analysis(search, it) for it in sorted(found.others)]
        whole = (_taking(anchor, it) for it in partners if not isinstance(it, str) and not it.others)
        if own := next(filter(None, whole), None) or _taking(anchor, found):
            yield from own
            return
        if anchor.target in NORMALISERS or (anchor.target is _private.SOFTMAX and _is_a_head(path[0])):
            reason = reason or (found if isinstance(found, str) else _obstacle(found.readings, [*path, anchor]))
    if reason is None and anchor.target in (*NORMALISERS, _private.SOFTMAX):
        product, obstacle = path_through_anything(source_of(anchor))
        if product is not None and obstacle is not None and _is_a_head(product):
            reason = f"the logits pass through {named(obstacle)}, which the kernel does not cover"
    if reason is not None:
        yield NoMatch(reason)


LOSS.rule(*NORMALISERS)(separated_loss)
