"""One op for some uses of a product, in each of the ways that it could get its gradients."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import fx

from ... import _private
from ..._settings import DEFAULT_WORKSPACE, Settings
from ...kernels.formula.expr import ONE
from ...kernels.launch import devices
from ...kernels.loss import workspace
from ...kernels.loss.spec import PRODUCT, Keeps, Trained
from ..core.calls import call_of
from ..core.candidate import Builder, Candidate, Replacement
from ..core.cards import Card
from ..core.graph import fake, is_alias, size_hint, source_of, summary
from ..core.judge import Judge
from ..core.linear import Linear
from . import cost, sharding
from .both_ways import BothWays
from .call import LossCall
from .descendants import Descendants
from .formulas import Formulas
from .heads import Layer
from .logits import LOG_P, PICKED, Group, Logits, Varies, without_detach
from .op_call import OpCall
from .origins import still_requires_grad
from .sums_call import SumsCall
from .uses import Objective, Uses, ancestors, normalised


def _can_write(descendants: Descendants, group: Group, node: fx.Node) -> bool:
    logits: Logits = descendants.values[node]
    whole = not (logits.layout.steps or logits.columns.slices) and logits.axis == fake(node).ndim - 1
    plain = logits.group is None and logits.formula.has(PRODUCT) and fake(node).dtype in devices.DTYPES
    others = logits.formula.variables - {PRODUCT}
    plain = plain and all(descendants.terms.varies(it) == Varies.NOT for it in others) and logits.picks is None
    plain = plain and logits.columns.scale == 1 and not still_requires_grad(node)
    plain = plain and (not fake(node).requires_grad or logits.formula == without_detach(logits.formula))
    return whole and plain and logits.columns.key == group.columns.key and _private.known_contiguous(fake(node))


def is_cut_off(node: fx.Node) -> bool:
    """A view that was taken under `no_grad` says that it requires a gradient, and passes none on."""
    if still_requires_grad(node) and not call_of(node).writes:
        return True
    return is_alias(node) and is_cut_off(source_of(node))


def _cannot_link(layer: Layer, group: Group) -> str | None:
    """Returned logits are linked to autograd outside the graph, which has to return their operands for that."""
    if _private.may_be_restored():
        return "a precompiled graph has to compute the gradient of the logits that it returns"
    if any(map(is_cut_off, filter(None, [*layer.lefts, *layer.rights, group.columns.bias]))):
        return "the returned logits come from a view that was taken under no_grad"
    return None


def _objectives(call: OpCall, uses: Uses, stays: str | None) -> list[Objective] | str:
    """Or why the forward cannot compute all gradients."""
    descendants, budget = call.descendants, call.budget
    if call.ranks:
        return "the vocabulary is sharded, so no rank knows a row's sum in the forward"
    if stays or call.is_checkpointed:
        return stays or "the loss is checkpointed"
    if isinstance(call, SumsCall) and call.linear.dtype == torch.float16:
        return "in fp16 the loss scale must be known first"
    if not descendants.region.assume(
        workspace.rows_can_be_stored(call.group.width, call.linear.dtype.itemsize, budget)
    ):
        return "the workspace is too small for a chunk of whole rows"
    found = uses.objectives(descendants, call.outputs)
    beside = uses.objective_beside_metrics(descendants, call.outputs) if isinstance(found, str) else None
    return found if beside is None else [beside]


def _keeping(call: OpCall, uses: Uses) -> list[Keeps]:
    """What the forward could leave for the backward, least memory first."""
    if not isinstance(call, LossCall):
        return [Keeps()]
    dense, budget = call.dense_outputs, call.budget
    fits = workspace.rows_can_be_stored(call.group.width, call.linear.dtype.itemsize, budget)
    if call.linear.dtype == torch.float16 or call.trained.scalars or not call.descendants.region.assume(fits):
        return [Keeps()]
    if dense and not uses.are_metrics(call.descendants, dense, call.outputs):
        return [Keeps()]
    if call.trained == Trained(x=True) and not dense and not call.is_checkpointed:
        return [Keeps(input_gradient=True)]
    return [Keeps(exponentials=True), *[Keeps(exponentials=True, all_rows=True)] * (budget >= DEFAULT_WORKSPACE)]


def _ways(card: Card | None, call: OpCall, uses: Uses, stays: str | None) -> list[tuple[OpCall, str | None]]:
    """To get the gradients, best first. Each comes with the reason, if any, why there is no objective."""
    if not call.trains:
        return [(call, None)]
    found = _objectives(call, uses, stays)
    later = [(replace(call, keeps=keeps), found if isinstance(found, str) else None) for keeps in _keeping(call, uses)]
    if isinstance(found, str):
        return later
    early: list[tuple[OpCall, str | None]] = [(replace(call, objective=it), None) for it in found]
    if cost.defers_better(card, later[0][0]):
        return [(later[0][0], "all rows are one chunk, and that spares scaling the gradients"), *early]
    return [*early, *later]


def in_words(linear: Linear) -> str:
    x, weight = (summary(factor, linear.dtype) for factor in (linear.x, linear.weight))
    return f"{x} @ {weight}" + ("" if linear.transposed else ".T")


@dataclass
class LinearLogsumexp(Candidate):
    """One group of statistics, or a table of reductions, which one op computes."""

    follows_grad_mode = True

    call: OpCall
    defers: str | None  # why there is no objective
    repeated: str | None  # why the product is computed more than once
    stays: bool  # whether the graph still holds the logits

    @classmethod
    def of_product(
        cls, layer: Layer, readings: list[Descendants], settings: Settings, card: Card | None
    ) -> Iterator["LinearLogsumexp"]:
        """A table is proposed only if it leaves no logits in the graph."""
        uses, linear = Uses(readings), layer.linear
        returned = None if sharding.ranks(linear) else uses.only_returned(readings[0])
        writers = [key for key in uses.outputs if returned and key[0] is readings[0] and _can_write(*key, returned)]
        needs_link = returned and writers and fake(returned).requires_grad
        unlinked = _cannot_link(layer, writers[0][1]) if needs_link else None
        uses.settle(returned if writers and not unlinked else None)
        stays = any(map(uses.stays, readings[0].products))
        if isinstance(readings[0], Formulas) and (stays or len(uses.outputs) > 1):
            return
        repeated = unlinked or ("the logits are used elsewhere too" if stays else None)
        if not stays and len(uses.outputs) > 1:
            repeated = "the logits are reduced along both axes or under several transforms"
        for (descendants, group), outputs in uses.outputs.items():
            own = returned if [(descendants, group)] == writers[:1] and not stays else None
            arguments = group, outputs, own, settings
            call = (
                SumsCall(layer, descendants, *arguments)
                if isinstance(descendants, Formulas)
                else LossCall(layer, descendants, *arguments)
            )
            for way, defers in _ways(card, call, uses, repeated if stays else None):
                yield cls._of(way, defers, repeated, stays)

    @classmethod
    def _of(cls, call: OpCall, defers: str | None, repeated: str | None, stays: bool) -> "LinearLogsumexp":
        descendants = call.descendants
        region = call.layer.region | descendants.region
        tail = () if call.objective is None else call.objective.tail
        region.nodes |= ancestors(descendants, [*call.outputs, *filter(None, [call.returned]), *tail])
        return cls(normalised(descendants, call.outputs)[0], call.inputs, region, call, defers, repeated, stays)

    @classmethod
    def both_ways(cls, candidates: Sequence["LinearLogsumexp"]) -> list["LinearLogsumexp"]:
        """One for a product's two ops, if they reduce it along its two axes."""
        if len({it.call.key for it in candidates}) != 2 or any(it.stays for it in candidates):
            return []
        for rows, columns in itertools.permutations(candidates, 2):
            if (
                isinstance(rows.call, LossCall)
                and isinstance(columns.call, LossCall)
                and rows.call.flipped < columns.call.flipped
            ):
                call, region = BothWays.of(rows.call, columns.call), rows.region | columns.region
                if call is not None:
                    return [cls(min(rows.output, columns.output), call.inputs, region, call, None, None, False)]
        return []

    @property
    def outputs(self) -> Sequence[fx.Node]:
        return self.call.outputs

    @property
    def place(self) -> fx.Node:
        return self.call.place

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
        if reason := self.call.unsupported():
            return reason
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
        if isinstance(call, LossCall):
            notes = [f"{'cross-entropy' if call.uses(LOG_P, PICKED) else 'logsumexp'} of {in_words(linear)}"]
        else:
            second = call.second.linear if isinstance(call, SumsCall) and call.second else None
            notes = [f"row sums of {' and '.join(map(in_words, filter(None, [linear, second])))}"]
        notes += [f"{len(call.layer.pieces)} chunks joined"] if call.layer.pieces else []
        notes += ["over the rows"] * call.flipped + ["bias"] * (group.columns.bias is not None)
        notes += [f"an adapter of rank {call.rank}"] * bool(call.rank)
        notes += [f"sharded over {call.ranks} ranks"] * bool(call.ranks)
        notes += call.notes()
        if call.returned:
            notes.append("logits written" if call.writes_logits else "logits dropped")
        notes += ["masked rows skipped"] * (call.descendants.applies_masks and ONE not in call.needs)
        if call.objective or call.keeps.input_gradient:
            notes.append("gradients in the forward")
        elif call.trains:
            kept = "exponentials kept for the backward" + " within the workspace" * (not call.keeps.all_rows)
            way = kept if call.keeps.exponentials else "logits recomputed in the backward"
            why = "gradients in the forward would be slower" if self.follows_slower else self.passed_over
            notes.append(f"{way}: {self.defers or why}")
        return ", ".join(notes)
