"""Row statistics of `transform(x @ W.T + bias)`, and the losses built from them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from torch import fx

from ... import _private
from ..._settings import Settings, workspace_bytes
from ...kernels.launch import devices
from ...kernels.loss import workspace
from ...kernels.loss.spec import PRODUCT
from ..core.calls import FINAL, call_of
from ..core.candidate import Builder, Candidate, Replacement
from ..core.graph import aten, fake, is_alias, known_equal, source_of, summary
from ..core.linear import Linear, match_linear
from ..core.region import Region
from ..core.rule import NoMatch, RulePass, Search
from . import cost, sharding
from .across_graphs import remember_products, separated_loss
from .call import LossCall, text
from .descendants import Descendants, still_requires_grad
from .logits import LOG_P, PICKED, Group, Logits
from .paths import NORMALISERS, is_product, paths_to
from .uses import Objective, Uses, ancestors, normalised

LOSS = RulePass("loss", family="logsumexp", afterwards=remember_products)


def _head_of(product: fx.Node) -> Linear | str:
    linear = match_linear(Region(), product)
    return linear if isinstance(linear, str) else sharding.unsupported(linear) or linear


def _readings(product: fx.Node, linear: Linear) -> list[Descendants]:
    """Along the columns, and where the operands can change places also along the rows."""
    along_columns = Descendants(product, fake(product).ndim - 1, linear.bias)
    # A reshape of a 1 x 1 product does not tell its axes apart, so both would claim the same reductions.
    swaps = product.target is aten.mm.default and not (known_equal(fake(product).numel(), 1) or sharding.ranks(linear))
    return [along_columns, *([Descendants(product, 0, None)] if swaps else [])]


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


def _cannot_link(linear: Linear, group: Group) -> str | None:
    """Returned logits are linked to autograd outside the graph, which has to return their operands for that."""
    if _private.may_be_restored():
        return "a precompiled graph has to compute the gradient of the logits that it returns"
    if any(map(_is_cut_off, filter(None, [linear.x, linear.weight, group.columns.bias]))):
        return "the returned logits come from a view that was taken under no_grad"
    return None


def _obstacle(readings: list[Descendants], path: list[fx.Node]) -> str:
    """Why the normaliser at the end of `path` has no match."""
    descendants = max(readings, key=lambda descendants: sum(node in descendants.values for node in path))
    refusals = descendants.refusals
    refused = [node for node in path if node in refusals] or sorted(node for node in refusals if node > path[-1])
    return refusals[refused[0]] if refused else "nothing that is used reduces these logits to their rows"


@dataclass
class LinearLogsumexp(Candidate):
    """One group of statistics, which one op computes."""

    follows_grad_mode = True

    call: LossCall
    recomputes: str | None  # why there is no objective
    repeated: str | None  # why the product is computed more than once
    stays: bool  # whether the graph still holds the logits

    @classmethod
    def of_product(cls, linear: Linear, readings: list[Descendants], settings: Settings) -> Iterator["LinearLogsumexp"]:
        uses, product, budget = Uses(readings), readings[0].product, workspace_bytes(settings.workspace)
        returned = None if sharding.ranks(linear) else uses.only_returned(readings[0])
        writers = [key for key in uses.outputs if returned and key[0] is readings[0] and _can_write(*key, returned)]
        needs_link = returned and writers and fake(returned).requires_grad
        unlinked = _cannot_link(linear, writers[0][1]) if needs_link else None
        uses.settle(returned if writers and not unlinked else None)
        stays = uses.stays(product)
        repeated = unlinked or ("the logits are used elsewhere too" if stays else None)
        if not stays and len(uses.outputs) > 1:
            repeated = "the logits are reduced along both axes or under several transforms"
        for (descendants, group), outputs in uses.outputs.items():
            own = returned if [(descendants, group)] == writers[:1] and not stays else None
            call = LossCall(linear, descendants, group, outputs, None, own, settings)
            found: Objective | str | None
            if not any(call.trained):
                found = None
            elif call.ranks:
                found = "the vocabulary is sharded, so no rank knows a row's sum in the forward"
            elif stays or not product.graph.output_node().meta[FINAL]:
                found = repeated if stays else "the loss is checkpointed"
            elif not descendants.region.assume(workspace.rows_can_be_kept(group.width, linear.dtype.itemsize, budget)):
                found = "the workspace is too small for a chunk of whole rows"
            else:
                found = uses.objective(descendants, outputs)
            if found is None or isinstance(found, str):
                yield cls._of(call, found, repeated, stays)
            else:
                yield cls._of(replace(call, objective=found), None, repeated, stays)

    @classmethod
    def _of(cls, call: LossCall, recomputes: str | None, repeated: str | None, stays: bool) -> "LinearLogsumexp":
        region, descendants = Region(), call.descendants
        match_linear(region, descendants.product)
        region |= descendants.region
        tail = () if call.objective is None else call.objective.tail
        region.nodes |= ancestors(descendants, [*call.outputs, *filter(None, [call.returned]), *tail])
        return cls(normalised(descendants, call.outputs)[0], call.inputs, region, call, recomputes, repeated, stays)

    def recomputing(self) -> "LinearLogsumexp":
        return self._of(replace(self.call, objective=None), None, self.repeated, self.stays)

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

    def unprofitable(self) -> str | None:
        recomputes = self.recomputes or self.passed_over
        return cost.reason_to_decline(self.call, self.region, recomputes, self.repeated, not self.stays)

    def replace(self, graph: Builder) -> Replacement:
        return self.call.replacement(graph)

    def saved_bytes(self) -> int:
        return 0 if self.stays else cost.saved_bytes(self.call)

    @property
    def subject(self) -> fx.Node:
        return self.call.descendants.product

    def describe(self) -> str:
        call, linear, group = self.call, self.call.linear, self.call.group
        what = "cross-entropy" if call.uses(LOG_P, PICKED) else "logsumexp"
        notes = [f"{what} of {summary(linear.x)} @ {summary(linear.weight)}" + ("" if linear.transposed else ".T")]
        notes += ["over the rows"] * call.flipped + ["bias"] * (group.columns.bias is not None)
        notes += [f"sharded over {call.ranks} ranks"] * bool(call.ranks)
        if group.transform != PRODUCT:
            notes.append(f"z = {text(group.transform, call.scalars, 's')}")
        notes += map(str, call.extras)
        if call.returned:
            notes.append("logits written" if call.writes_logits else "logits dropped")
        if any(call.trained):
            recomputed = f"logits recomputed in the backward: {self.recomputes or self.passed_over}"
            notes.append("gradients in the forward" if call.objective else recomputed)
        return ", ".join(notes)


def _analysis(product: fx.Node, settings: Settings) -> tuple[list[Descendants], list[LinearLogsumexp]] | str:
    if isinstance(linear := _head_of(product), str):
        return linear
    readings = _readings(product, linear)
    return readings, list(LinearLogsumexp.of_product(linear, readings, settings))


@LOSS.rule(*NORMALISERS, _private.SOFTMAX, aten.amax.default, aten.max.dim)  # The last are for sums written by hand.
def find(search: Search, anchor: fx.Node) -> Iterator[Candidate | NoMatch]:
    reason = None
    for path in paths_to(source_of(anchor), is_product):
        if isinstance(found := search.once(_analysis, path[0], search.settings), str):
            reason = reason or found
            continue
        readings, candidates = found
        for best in (candidate for candidate in candidates if anchor in candidate.region.nodes):
            yield best
            if best.call.objective is not None:
                yield best.recomputing()
            return
        reason = reason or _obstacle(readings, [*path, anchor])
    if reason is not None and anchor.target in NORMALISERS:
        yield NoMatch(reason)


LOSS.rule(*NORMALISERS)(separated_loss)
