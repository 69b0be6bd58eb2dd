"""Whether a fused loss pays, and what stands in the way if not."""

import math
from functools import partial
from typing import Any

import torch

from ..._settings import DEFAULT_WORKSPACE
from ...kernels.formula.expr import ONE
from ...kernels.loss import workspace
from ...kernels.loss.spec import Keeps, Spec
from ..core import cards, work
from ..core.cards import Card
from ..core.cost import is_aligned, rows_of
from ..core.graph import aten, fake, size_hint, size_or_one, source_of
from ..core.judge import CROWDED, Estimate, Judge, Size
from ..core.low_rank import depth_of
from ..core.region import Region
from ..core.work import Kernel, Work
from . import estimates, sharding, sum_estimates
from .both_ways import BothWays
from .call import LossCall
from .estimates import Loss, Sums
from .logits import Logits, Varies
from .op_call import OpCall
from .sums_call import SumsCall

PLANNING = 2e-3  # seconds for a new number of rows. If data decides it, the GPU has nothing to do meanwhile.
USUAL = 0.6  # the share of the rows that is active, where some may not be


def _of_statistics(call: LossCall, loss: Loss) -> Loss:
    values = call.descendants.values
    picks = [node for node in values if node.target in (aten.gather.default, aten.index.Tensor)]
    return loss._replace(
        spec=call.spec,
        terms=len(call.vectors) if call.objective else 0,
        dense=bool(call.dense_outputs),
        scattered=max((fake(source_of(node)).itemsize for node in picks if values[node].differentiable), default=0),
        sums_outside=call.sums_outside,
    )


def _of_sums(call: SumsCall, loss: Loss) -> Loss:
    spec, second = call.spec, call.second.linear if call.second else None
    sums = Sums(
        spec,
        call.all_trained,
        call.counts,
        0 if second is None else depth_of(second),
        tuple(fake(tile.node).dtype for tile in call.tiles),
        sum(map(len, call.slots.values())),
    )
    aligned = loss.aligned and (second is None or is_aligned(fake(second.weight)))
    own = Spec(logits=spec.logits, logits_dtype=spec.logits_dtype, objective=spec.objective)
    return loss._replace(spec=own, sums=sums, aligned=aligned)


def _of_both_ways(call: BothWays, loss: Loss) -> Loss:
    sums = Sums(call.spec, call.spec.trained, call.counts, 0, (), 1, call.first_spec)
    return loss._replace(spec=Spec(objective=call.spec.objective), sums=sums)


def _described(call: OpCall) -> tuple[Loss, int]:
    """One rank's share, and its rows. It is the same on all, for they must come to one verdict."""
    (rows, columns, depth), linear = call.sizes, call.linear
    loss = Loss(
        size_or_one(columns) // max(call.ranks, 1),
        size_or_one(depth),
        linear.dtype,
        Spec(),
        call.trained,
        bias=call.group.columns.bias is not None,
        scalars=len(call.scalars),
        by_row=len(call.terms_that(Varies.ROW)),
        by_column=len(call.terms_that(Varies.COLUMN)),
        aligned=is_aligned(fake(linear.x if call.flipped else linear.weight)),
        returned=call.returned is not None and fake(call.returned).requires_grad,
        checkpointed=call.is_checkpointed,
        rank=call.rank,
        frozen_x=bool(call.rank) and not fake(linear.x).requires_grad,
    )
    described: Any = {LossCall: _of_statistics, SumsCall: _of_sums, BothWays: _of_both_ways}[type(call)]
    return described(call, loss), size_hint(rows) or rows_of(linear.x)


def _gathered_from(call: OpCall) -> int:
    """How many ranks' logits stock holds on each."""
    logits = (node for node, lifted in call.descendants.values.items() if isinstance(lifted, Logits))
    return call.ranks if call.ranks and any(map(sharding.is_whole, logits)) else 1


def _estimate(card: Card, call: OpCall, loss: Loss, repeats: int, stays: bool, rows: int) -> Estimate:
    """`repeats` ops do what stock does with one product. If the logits `stay`, it is still computed."""
    model = estimates if loss.sums is None else sum_estimates
    budget, stock = call.budget, model.stock(card, loss, rows)
    usual = rows if ONE in call.needs else math.ceil(USUAL * rows)
    ours = [model.fused(card, loss, rows, rows, budget), model.fused(card, loss, rows, usual, budget, False)]
    if stays:
        ours = [it.then(estimates.products(card, loss, rows)) for it in ours]
    if size_hint(call.sizes[0]) is None:
        ours = [it.then(Work((Kernel(0, waits=PLANNING),))) for it in ours]
    ours = [it.then(*[it] * (repeats - 1)) for it in ours]
    if (ranks := _gathered_from(call)) > 1:  # The links between them are slower still.
        stock = stock.then(Work.of_inductor(Kernel(3 * (logits := ranks * loss.logits_bytes(rows))), peak_bytes=logits))
    return Estimate(stock, ours[0], ours[1], call.trains)


def _crowded(card: Card, call: OpCall, loss: Loss, stays: bool) -> float:
    """The rows beyond which the logits are too large to hold, if the rewrite does without them."""
    if stays or loss.spec.keeps.all_rows or (loss.spec.logits and not any(loss.trained)):
        return math.inf
    budget = call.budget
    return (budget if budget < DEFAULT_WORKSPACE else card.memory // CROWDED) // loss.logits_bytes(_gathered_from(call))


def _cause(loss: Loss, defers: str | None, repeated: str | None) -> str | None:
    trains, spec = any(loss.trained), loss.spec
    causes = {
        f"{repeated}, so their GEMM would run twice": repeated is not None,
        "the fused GEMMs are slower than cuBLAS in fp32": loss.dtype == torch.float32,
        "the weight's rows are not contiguous and 16-byte aligned": not loss.aligned,
        "without a backward, writing the logits leaves nothing to save": not trains and bool(spec.logits),
        f"the backward would recompute logits, one GEMM more than stock's: {defers}": (
            trains and not spec.objective and not any(spec.keeps)
        ),
        "in fp16 the gradients need a second pass and fp32 sums": trains and loss.dtype == torch.float16,
    }
    return next((cause for cause, holds in causes.items() if holds), None)


def reason_to_decline(
    judge: Judge, call: OpCall, region: Region, defers: str | None, repeated: str | None, stays: bool
) -> str | None:
    (loss, rows), card, repeats = _described(call), judge.card, 2 if repeated and not stays else 1
    estimator = partial(_estimate, card, call)
    changes = {}
    if repeated:
        changes["with no other use of the logits" if stays else "with one reduction"] = partial(
            estimator, loss, 1, False
        )
    if loss.dtype != torch.bfloat16:
        changes["in bfloat16"] = partial(estimator, loss._replace(dtype=torch.bfloat16), repeats, stays)
    if not loss.aligned:
        changes["with sides that are multiples of 8"] = partial(estimator, loss._replace(aligned=True), repeats, stays)
    if loss.spec.logits:
        dropped = loss._replace(spec=loss.spec._replace(logits="", logits_dtype=""))
        changes["with Backend(drop_logits=True)"] = partial(estimator, dropped, repeats, stays)
    size = Size(rows, "tokens", math.prod(call.sizes), _crowded(card, call, loss, stays))
    cause = _cause(loss, defers, repeated)
    own, can_keep_all = (
        partial(estimator, loss, repeats, stays),
        call.budget >= DEFAULT_WORKSPACE,
    )
    reason = judge.reason_to_decline(region, size, own, cause, changes)
    has_choice = call.keeps == Keeps(exponentials=True) and can_keep_all and rows <= size.crowded
    if reason is None and has_choice and not judge.stands_at_any_greater_size(size, own):
        return "at greater lengths most rows would be recomputed"  # Keeping all spares compiling again then.
    return reason


def defers_better(card: Card | None, late: OpCall) -> bool:
    """Whether to keep the exponentials though there is an objective, which spares a scaled loss a pass.

    That takes no more memory if all rows are one chunk anyway. A weight that is cast has such a pass in any case.
    The backward then calls an op too, so the host must be well ahead.
    """
    if card is None or late.keeps != Keeps(exponentials=True) or not all(isinstance(it, int) for it in late.sizes):
        return False
    (loss, rows), budget = _described(late), late.budget
    room = min(max(workspace.AMPLE, loss.logits_bytes(loss.depth)), budget - workspace.beside_kept(budget))
    if loss.logits_bytes(rows) > room or fake(late.linear.weight).dtype != loss.dtype:
        return False
    deferred = estimates.fused(card, loss, rows, math.ceil(USUAL * rows), budget)
    return 2 * (work.HOST_BACKWARD + deferred.host) < deferred.seconds(card.profile)


def saved_bytes(call: OpCall) -> int:
    """It hardly depends on the card."""
    loss, rows = _described(call)
    stock, ours, *_ = _estimate(cards.named("h100"), call, loss, 1, False, rows)
    return max(stock.peak_bytes - ours.peak_bytes, 0)
