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
from ..core.candidate import Builder, Match, NearMiss, Region, Replacement
from ..core.graph import aten, same, source_of, summary, value
from ..core.lift import is_view
from ..core.linear import Linear, match_linear
from . import cost, sharding
from .emit import Demand, text
from .logits import LOG_P, PICKED, Group, Logits
from .paths import NORMALISERS, is_product, paths_to
from .uses import Objective, Uses, ancestors, normalised
from .values import Lifting, still_requires_grad

_ANCHORS = (*NORMALISERS, _private.SOFTMAX, aten.amax.default, aten.max.dim)  # These too, for sums written by hand.


def _head_of(product: fx.Node) -> Linear | str:
    linear = match_linear(Region(), product)
    return linear if isinstance(linear, str) else sharding.objection(linear) or linear


def _liftings(product: fx.Node, linear: Linear) -> list[Lifting]:
    """Along the columns, and where the operands can change places also along the rows."""
    along_columns = Lifting(product, value(product).ndim - 1, linear.bias)
    # A reshape of a 1 x 1 product does not tell its axes apart, so both would claim the same reductions.
    swaps = product.target is aten.mm.default and not same(value(product).numel(), 1) and not sharding.ranks(linear)
    return [along_columns, *([Lifting(product, 0, None)] if swaps else [])]


def _can_write(lifting: Lifting, group: Group, node: fx.Node) -> bool:
    logits: Logits = lifting.values[node]
    whole = not (logits.layout.steps or logits.columns.spans) and logits.axis == value(node).ndim - 1
    plain = logits.group is None and logits.formula.has(PRODUCT) and value(node).dtype in devices.DTYPES
    plain = plain and not still_requires_grad(node)
    return whole and plain and logits.columns.key == group.columns.key and _private.known_contiguous(value(node))


def _is_cut_off(node: fx.Node) -> bool:
    """A view that was taken under `no_grad` says that it requires a gradient, and passes none on."""
    if still_requires_grad(node) and not call_of(node).writes:
        return True
    return is_view(node) and _is_cut_off(source_of(node))


def _cannot_link(linear: Linear, group: Group) -> str | None:
    """Returned logits are linked to autograd outside the graph, which has to return their operands for that."""
    if _private.may_be_restored():
        return "a precompiled graph has to compute the gradient of the logits that it returns"
    if any(map(_is_cut_off, filter(None, [linear.x, linear.weight, group.columns.bias]))):
        return "the returned logits come from a view that was taken under no_grad"
    return None


def _obstacle(liftings: list[Lifting], path: list[fx.Node]) -> str:
    """Why the normaliser at the end of `path` has no match."""
    lifting = max(liftings, key=lambda lifting: sum(node in lifting.values for node in path))
    refusals = lifting.refusals
    refused = [node for node in path if node in refusals] or sorted(node for node in refusals if node > path[-1])
    return refusals[refused[0]] if refused else "nothing that is used reduces these logits to their rows"


@dataclass
class LinearLogsumexp(Match):
    """One group of statistics, which one op computes."""

    family = "logsumexp"
    follows_grad_mode = True

    demand: Demand
    recomputes: str | None  # why there is no objective
    sharing: str | None  # why the product is computed more than once
    stays: bool  # whether the graph still holds the logits

    @classmethod
    def find(cls, graph: fx.Graph, settings: Settings) -> Iterator[Match | NearMiss]:
        anchors: dict[fx.Node, list[list[fx.Node]]] = {}
        for anchor in (node for node in graph.nodes if node.target in _ANCHORS):
            for path in paths_to(source_of(anchor), is_product):
                anchors.setdefault(path[0], []).append([*path, anchor])
        misses: dict[fx.Node, str] = {}
        explained: set[fx.Node] = set()
        for product, paths in anchors.items():
            normalisers = [path for path in paths if path[-1].target in NORMALISERS]
            if isinstance(linear := _head_of(product), str):
                misses |= {path[-1]: linear for path in normalisers}
                continue
            liftings = _liftings(product, linear)
            misses |= {path[-1]: _obstacle(liftings, path) for path in normalisers}
            for match in cls._matches(linear, liftings, settings):
                explained |= match.region.nodes
                yield match
        yield from (NearMiss(anchor, reason) for anchor, reason in misses.items() if anchor not in explained)

    @classmethod
    def _matches(cls, linear: Linear, liftings: list[Lifting], settings: Settings) -> Iterator["LinearLogsumexp"]:
        uses, product = Uses(liftings), liftings[0].product
        returned = None if sharding.ranks(linear) else uses.only_returned(liftings[0])
        writers = [key for key in uses.exits if returned and key[0] is liftings[0] and _can_write(*key, returned)]
        needs_link = returned and writers and value(returned).requires_grad
        unlinked = _cannot_link(linear, writers[0][1]) if needs_link else None
        uses.settle(returned if writers and not unlinked else None)
        stays = uses.stays(product)
        sharing = unlinked or ("the logits are used elsewhere too" if stays else None)
        if not stays and len(uses.exits) > 1:
            sharing = "the logits are reduced along both axes or under several transforms"
        for (lifting, group), exits in uses.exits.items():
            own = returned if [(lifting, group)] == writers[:1] and not stays else None
            demand, budget = (
                Demand(linear, lifting, group, exits, None, own, settings),
                workspace_bytes(settings.workspace),
            )
            found: Objective | str | None
            if not any(demand.trained):
                found = None
            elif demand.ranks:
                found = "the vocabulary is sharded, so no rank knows a row's sum in the forward"
            elif stays or not product.graph.output_node().meta[FINAL]:
                found = sharing if stays else "the loss is checkpointed"
            elif not lifting.region.assume(workspace.rows_can_be_kept(group.width, linear.dtype.itemsize, budget)):
                found = "the workspace is too small for a chunk of whole rows"
            else:
                found = uses.objective(lifting, exits)
            if found is None or isinstance(found, str):
                yield cls._of(demand, found, sharing, stays)
            else:
                yield cls._of(replace(demand, objective=found), None, sharing, stays)

    @classmethod
    def _of(cls, demand: Demand, recomputes: str | None, sharing: str | None, stays: bool) -> "LinearLogsumexp":
        region, lifting = Region(), demand.lifting
        match_linear(region, lifting.product)
        region.merge(lifting.region)
        tail = () if demand.objective is None else demand.objective.tail
        region.nodes |= ancestors(lifting, [*demand.exits, *filter(None, [demand.returned]), *tail])
        return cls(normalised(lifting, demand.exits)[0], demand.inputs, region, demand, recomputes, sharing, stays)

    def simpler(self, objection: str) -> Match | None:
        if self.demand.objective is None:
            return None
        return self._of(replace(self.demand, objective=None), objection, self.sharing, self.stays)

    @property
    def outputs(self) -> Sequence[fx.Node]:
        return self.demand.exits

    @property
    def needs_grad(self) -> bool:
        returned = self.demand.returned
        return super().needs_grad or (returned is not None and value(returned).requires_grad)

    @property
    def saved_inputs(self) -> Sequence[fx.Node]:
        return self.demand.saved_inputs

    @property
    def takes_dtensors(self) -> bool:
        return bool(self.demand.ranks)

    def unsupported(self) -> str | None:
        if self.demand.ranks and self.demand.group.columns.spans:
            return "a sharded vocabulary is sliced"
        dtype = self.demand.linear.dtype
        return self.lossy_cast(dtype) if dtype in devices.DTYPES else f"{dtype} is left to stock Inductor"

    def unprofitable(self) -> str | None:
        return cost.objection(self.demand, self.region, self.recomputes, self.sharing, not self.stays)

    def replace(self, graph: Builder) -> Replacement:
        return self.demand.replacement(graph)

    def saved_bytes(self) -> int:
        return 0 if self.stays else cost.saved_bytes(self.demand)

    @property
    def subject(self) -> fx.Node:
        return self.demand.lifting.product

    def describe(self) -> str:
        demand, linear, group = self.demand, self.demand.linear, self.demand.group
        what = "cross-entropy" if demand.uses(LOG_P, PICKED) else "logsumexp"
        notes = [f"{what} of {summary(linear.x)} @ {summary(linear.weight)}" + ("" if linear.transposed else ".T")]
        notes += ["over the rows"] * demand.flipped + ["bias"] * (group.columns.bias is not None)
        notes += [f"sharded over {demand.ranks} ranks"] * bool(demand.ranks)
        if group.transform != PRODUCT:
            notes.append(f"z = {text(group.transform, demand.scalars, 's')}")
        notes += map(str, demand.extras)
        if demand.returned:
            notes.append("logits written" if demand.writes_logits else "logits dropped")
        if any(demand.trained):
            recomputed = f"logits recomputed in the backward: {self.recomputes}"
            notes.append("gradients in the forward" if demand.objective else recomputed)
        return ", ".join(notes)
