"""Row statistics of `transform(x @ W.T + bias)`, and the losses built from them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import fx

from ... import _private
from ..._settings import DEFAULT_WORKSPACE, Settings, workspace_bytes
from ...kernels.formula.expr import ONE
from ...kernels.launch import devices
from ...kernels.loss import workspace
from ...kernels.loss.spec import PRODUCT, Keeps, Trained
from ..core.calls import call_of
from ..core.candidate import Builder, Candidate, Replacement
from ..core.cards import Card
from ..core.graph import aten, fake, is_alias, known_equal, size_hint, source_of, summary
from ..core.judge import Judge
from ..core.linear import Linear
from ..core.rule import NoMatch, RulePass, Search
from . import cost, sharding
from .across_graphs import remember_products, separated_loss
from .call import LossCall, text
from .descendants import Descendants, still_requires_grad
from .heads import Layer, layer_at, sum_after
from .logits import LOG_P, PICKED, Group, Logits
from .paths import NORMALISERS, is_product, paths_to
from .uses import Objective, Uses, ancestors, normalised

LOSS = RulePass("loss", family="logsumexp", afterwards=remember_products)


def _readings(product: fx.Node, linear: Linear, applies_masks: bool) -> list[Descendants]:
    """Along the columns, and where the operands can change places also along the rows."""
    along_columns = Descendants(product, fake(product).ndim - 1, linear.bias, applies_masks)
    # A reshape of a 1 x 1 product does not tell its axes apart, so both would claim the same reductions.
    swaps = product.target is aten.mm.default and not (known_equal(fake(product).numel(), 1) or sharding.ranks(linear))
    return [along_columns, *([Descendants(product, 0, None, applies_masks)] if swaps else [])]


def _can_write(descendants: Descendants, group: Group, node: fx.Node) -> bool:
    logits: Logits = descendants.values[node]
    whole = not (logits.layout.steps or logits.columns.slices) and logits.axis == fake(node).ndim - 1
    plain = logits.group is None and logits.formula.has(PRODUCT) and fake(node).dtype in devices.DTYPES
    plain = plain and not still_requires_grad(node)
    return whole and plain and logits.columns.key == group.columns.key and _private.known_contiguous(fake(node))


def _is_cut_off(node: fx.Node) -> bool:
    """A view that was taken under `no_grad` says that it requires a gradient, and passes none on."""
    if still_requires_grad(node) and not call_of(node).writes:
        return True
    return is_alias(node) and _is_cut_off(source_of(node))


def _cannot_link(layer: Layer, group: Group) -> str | None:
    """Returned logits are linked to autograd outside the graph, which has to return their operands for that."""
    if _private.may_be_restored():
        return "a precompiled graph has to compute the gradient of the logits that it returns"
    if any(map(_is_cut_off, filter(None, [*layer.lefts, *layer.rights, group.columns.bias]))):
        return "the returned logits come from a view that was taken under no_grad"
    return None


def _obstacle(readings: list[Descendants], path: list[fx.Node]) -> str:
    """Why the normaliser at the end of `path` has no match."""
    descendants = max(readings, key=lambda descendants: sum(node in descendants.values for node in path))
    refusals = descendants.refusals
    refused = [node for node in path if node in refusals] or sorted(node for node in refusals if node > path[-1])
    return refusals[refused[0]] if refused else "nothing that is used reduces these logits to their rows"


def _objective(call: LossCall, uses: Uses, stays: str | None) -> Objective | str:
    """Or why the forward cannot compute all gradients."""
    descendants, budget = call.descendants, workspace_bytes(call.settings.workspace)
    if call.ranks:
        return "the vocabulary is sharded, so no rank knows a row's sum in the forward"
    if stays or call.is_checkpointed:
        return stays or "the loss is checkpointed"
    if not descendants.region.assume(
        workspace.rows_can_be_stored(call.group.width, call.linear.dtype.itemsize, budget)
    ):
        return "the workspace is too small for a chunk of whole rows"
    found = uses.objective(descendants, call.outputs)
    return (isinstance(found, str) and uses.objective_beside_metrics(descendants, call.outputs)) or found


def _keeping(call: LossCall, uses: Uses) -> list[Keeps]:
    """What the forward could leave for the backward, least memory first."""
    dense, budget = call.dense_outputs, workspace_bytes(call.settings.workspace)
    fits = workspace.rows_can_be_stored(call.group.width, call.linear.dtype.itemsize, budget)
    if call.linear.dtype == torch.float16 or call.trained.scalars or not call.descendants.region.assume(fits):
        return [Keeps()]
    if dense and not uses.are_metrics(call.descendants, dense, call.outputs):
        return [Keeps()]
    if call.trained == Trained(x=True) and not dense and not call.is_checkpointed:
        return [Keeps(input_gradient=True)]
    return [Keeps(exponentials=True), *[Keeps(exponentials=True, all_rows=True)] * (budget >= DEFAULT_WORKSPACE)]


def _ways(card: Card | None, call: LossCall, uses: Uses, stays: str | None) -> list[tuple[LossCall, str | None]]:
    """To get the gradients, best first. Each comes with the reason, if any, why there is no objective."""
    if not any(call.trained):
        return [(call, None)]
    found = _objective(call, uses, stays)
    later = [(replace(call, keeps=keeps), found if isinstance(found, str) else None) for keeps in _keeping(call, uses)]
    if isinstance(found, str):
        return later
    early = replace(call, objective=found)
    if cost.defers_better(card, later[0][0]):
        return [(later[0][0], "all rows are one chunk, and that spares scaling the gradients"), (early, None)]
    return [(early, None), *later]


@dataclass
class LinearLogsumexp(Candidate):
    """One group of statistics, which one op computes."""

    follows_grad_mode = True

    call: LossCall
    defers: str | None  # why there is no objective
    repeated: str | None  # why the product is computed more than once
    stays: bool  # whether the graph still holds the logits

    @classmethod
    def of_product(
        cls, layer: Layer, readings: list[Descendants], settings: Settings, card: Card | None
    ) -> Iterator["LinearLogsumexp"]:
        uses, product, linear = Uses(readings), layer.result, layer.linear
        returned = None if sharding.ranks(linear) else uses.only_returned(readings[0])
        writers = [key for key in uses.outputs if returned and key[0] is readings[0] and _can_write(*key, returned)]
        needs_link = returned and writers and fake(returned).requires_grad
        unlinked = _cannot_link(layer, writers[0][1]) if needs_link else None
        uses.settle(returned if writers and not unlinked else None)
        stays = uses.stays(product)
        repeated = unlinked or ("the logits are used elsewhere too" if stays else None)
        if not stays and len(uses.outputs) > 1:
            repeated = "the logits are reduced along both axes or under several transforms"
        for (descendants, group), outputs in uses.outputs.items():
            own = returned if [(descendants, group)] == writers[:1] and not stays else None
            call = LossCall(layer, descendants, group, outputs, own, settings)
            for way, defers in _ways(card, call, uses, repeated if stays else None):
                yield cls._of(way, defers, repeated, stays)

    @classmethod
    def _of(cls, call: LossCall, defers: str | None, repeated: str | None, stays: bool) -> "LinearLogsumexp":
        descendants = call.descendants
        region = call.layer.region | descendants.region
        tail = () if call.objective is None else call.objective.tail
        region.nodes |= ancestors(descendants, [*call.outputs, *filter(None, [call.returned]), *tail])
        return cls(normalised(descendants, call.outputs)[0], call.inputs, region, call, defers, repeated, stays)

    @property
    def outputs(self) -> Sequence[fx.Node]:
        return self.call.outputs

    @property
    def needs_grad(self) -> bool:
        returned = self.call.returned
        return super().needs_grad or (returned is not None and fake(returned).requires_grad)

    @property
    def saved_inputs(self) -> Sequence[fx.Node]:
        return self.call.saved_inputs

    @property
    def takes_dtensors(self) -> bool:
        return bool(self.call.ranks)

    def unsupported(self) -> str | None:
        if self.call.ranks and self.call.group.columns.slices:
            return "a sharded vocabulary is sliced"
        dtype = self.call.linear.dtype
        return self.lossy_cast(dtype) if dtype in devices.DTYPES else f"{dtype} is left to stock Inductor"

    def unprofitable(self, judge: Judge) -> str | None:
        return cost.reason_to_decline(judge, self.call, self.region, self.defers, self.repeated, self.stays)

    def replace(self, graph: Builder) -> Replacement:
        return self.call.replacement(graph)

    def saved_bytes(self) -> int:
        return 0 if self.stays else cost.saved_bytes(self.call)

    @property
    def is_worth_mentioning(self) -> bool:
        """A router's or a classifier's logits are smaller than what they are computed from."""
        _, columns, depth = (size_hint(size) or 0 for size in self.call.sizes)
        return columns > depth

    @property
    def dtype(self) -> torch.dtype:
        return self.call.linear.dtype

    @property
    def subject(self) -> fx.Node:
        return self.call.descendants.product

    def describe(self) -> str:
        call, linear, group = self.call, self.call.linear, self.call.group
        x, weight = (summary(factor, linear.dtype) for factor in (linear.x, linear.weight))
        what = "cross-entropy" if call.uses(LOG_P, PICKED) else "logsumexp"
        notes = [f"{what} of {x} @ {weight}" + ("" if linear.transposed else ".T")]
        notes += ["over the rows"] * call.flipped + ["bias"] * (group.columns.bias is not None)
        notes += [f"an adapter of rank {call.rank}"] * bool(call.rank)
        notes += [f"sharded over {call.ranks} ranks"] * bool(call.ranks)
        if group.transform != PRODUCT:
            notes.append(f"z = {text(group.transform, call.scalars, 's')}")
        notes += map(str, call.extras)
        if call.returned:
            notes.append("logits written" if call.writes_logits else "logits dropped")
        notes += ["masked rows skipped"] * (call.descendants.applies_masks and ONE not in call.needs)
        if call.objective or call.keeps.input_gradient:
            notes.append("gradients in the forward")
        elif any(call.trained):
            kept = "exponentials kept for the backward" + " within the workspace" * (not call.keeps.all_rows)
            way = kept if call.keeps.exponentials else "logits recomputed in the backward"
            why = "gradients in the forward would be slower" if self.follows_slower else self.passed_over
            notes.append(f"{way}: {self.defers or why}")
        return ", ".join(notes)


def _analysis(
    product: fx.Node, settings: Settings, card: Card | None
) -> tuple[list[Descendants], list[LinearLogsumexp]] | str:
    if isinstance(layer := layer_at(product), str):
        return layer
    linear = layer.linear
    readings, masking = _readings(product, linear, applies_masks=False), []
    if any(descendants.masks for descendants in readings):
        masking = list(
            LinearLogsumexp.of_product(layer, _readings(product, linear, applies_masks=True), settings, card)
        )
    skipping = [it for it in masking if ONE not in it.call.needs and it.call.descendants.masks & {*it.outputs}]
    return readings, [*skipping, *LinearLogsumexp.of_product(layer, readings, settings, card)]


@LOSS.rule(*NORMALISERS, _private.SOFTMAX, aten.amax.default, aten.max.dim)  # The last are for sums written by hand.
def find(search: Search, anchor: fx.Node) -> Iterator[Candidate | NoMatch]:
    reason = None
    for path in paths_to(source_of(anchor), is_product):
        logits = search.once(sum_after, path[0])
        if isinstance(found := search.once(_analysis, logits, search.settings, search.card_of(path[0])), str):
            reason = reason or found
            continue
        readings, candidates = found
        if own := [candidate for candidate in candidates if anchor in candidate.region.nodes]:
            yield from (candidate for candidate in own if candidate.call.key == own[0].call.key)
            return
        reason = reason or _obstacle(readings, [*path, anchor])
    if reason is not None and anchor.target in NORMALISERS:
        yield NoMatch(reason)


LOSS.rule(*NORMALISERS)(separated_loss)
