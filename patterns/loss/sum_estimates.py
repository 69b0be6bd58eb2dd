"""The work of a table of reductions. Stock and the op both sweep the logits, so both are read from its schedule."""

import functools
import itertools
from typing import Any

import torch

from ...kernels.formula.programs import operations_in
from ...kernels.launch.plan import Plan, make_plan
from ...kernels.loss.sums import plan as planner
from ...kernels.loss.sums.schedule import Stage, schedule_of
from ...kernels.loss.sums.spec import Counts, Gradients, Inputs, Spec
from ...ops._loss.sums import linear_in_results
from ..core.cards import Card
from ..core.work import LAUNCH, Kernel, Work
from . import estimates
from .estimates import Loss, Sums, meta

# The fp32 FLOPs that take as long as a sweep's arithmetic, for each entry: to begin with, for each reduction, and for
# each step of the formulas.
SWEEP, REDUCTION, STEP = 12.0, {"sum": 4.0, "logsumexp": 22.0, "max": 24.0}, 3.0
DEAR_STEPS = {"exp": 12.0, "sigmoid": 20.0, "tanh": 12.0, "div": 6.0, "log": 50.0, "log1p": 80.0, "pow": 70.0}
TRAFFIC = 1.1  # a sweep's, as a multiple of its bytes
ACROSS = 3.0  # passes over the logits that a loss along their columns adds to stock's
ROWS_IN_FLIGHT = 4  # for each SM, to use the memory's bandwidth. A program has one, if they are long.


def _sums(loss: Loss) -> Sums:
    assert loss.sums is not None
    return loss.sums


def _sweep(loss: Loss, stage: Stage, rows: int, written: int) -> Kernel:
    tiles = {f"m{at}": dtype.itemsize for at, dtype in enumerate(_sums(loss).tiles)}
    size = sum(tiles.get(matrix.label, loss.dtype.itemsize) for matrix in stage.reads)
    size += stage.writes * written * loss.dtype.itemsize
    flops = SWEEP + sum(REDUCTION[kind] for kind in stage.kinds)
    flops += sum(DEAR_STEPS.get(name, STEP) for name in operations_in(stage.program))
    return Kernel(TRAFFIC * rows * loss.columns * size, rows * loss.columns * flops, "fp32")


def _sweeps(loss: Loss, spec: Spec, counts: Counts, rows: int, by_gemms: bool = True) -> list[Kernel]:
    stages, written = schedule_of(spec, counts, by_gemms).stages, sum(map(any, spec.trained.heads))
    return [_sweep(loss, stage, rows, written) for stage in stages if not stage.over_picks]


def _backward(sums: Sums) -> tuple[Spec, Counts]:
    spec, shown = linear_in_results(sums.spec, sums.counts.by_pick, sums.trained), bool(sums.slots)
    return spec, sums.counts._replace(terms=len(spec.reductions), by_pick=sums.counts.by_pick + shown)


def _heads(loss: Loss) -> list[Loss]:
    sums = _sums(loss)
    second = Loss(loss.columns, sums.second_depth, loss.dtype, loss.spec, sums.trained.heads[1])
    return [loss, *[second] * bool(sums.second_depth)]


def stock(card: Card, loss: Loss, rows: int) -> Work:
    """Its backward sums the gradient of each log-softmax, and makes that of the picks dense."""
    sums, logits, heads = _sums(loss), loss.logits_bytes(rows), _heads(loss)
    kernels = _sweeps(loss, Spec(sums.spec.table), sums.counts, rows, by_gemms=False)
    if trains := any(sums.trained):
        last = _sweeps(loss, *_backward(sums), rows)[-1:]
        normalises = any(it.kind == "logsumexp" and it.slots is None for it in sums.spec.reductions)
        summing = [it._replace(bytes=it.bytes - TRAFFIC * logits, flops=it.flops / 2) for it in last] * normalises
        others = logits * (loss.trained.bias + estimates.RETURNED * loss.returned)
        others += estimates.SCATTERED * 4 * rows * loss.columns * (sums.slots > 1)
        others += logits * ACROSS * (sums.transposed is not None)
        kernels = [*kernels * (1 + loss.checkpointed), *summing, *last, Kernel(others)]
    peak = logits * (len(heads) + 2 * (loss.returned + (trains and sums.slots > 1)))
    products = (estimates.products(card, head, rows) for head in heads)
    return Work.of_inductor(*kernels, Kernel(0), peak_bytes=peak).then(*products)


def _planned(plan: Any, tensors: Any, spec: Spec, budget: int) -> Any:
    return planner.forward(plan, Inputs(*tensors), spec, budget)


@functools.lru_cache(64)
def _plan(card: Card, loss: Loss, spec: Spec, counts: Counts, rows: int, budget: int) -> Plan:
    sums, (columns, depth, dtype) = _sums(loss), loss[:3]

    def table(count: int, *shape: int) -> Any:
        return meta(torch.float32, count, *shape) if count else None

    misalignment = 0 if loss.aligned else dtype.itemsize
    tensors: dict[str, Any] = {
        "x": meta(dtype, rows, depth + loss.rank),
        "weight": meta(dtype, columns, depth)._replace(misalignment=misalignment),
        "bias": table(columns * loss.bias),
        "scalars": table(counts.scalars),
        "expand": meta(dtype, columns, loss.rank) if loss.rank else None,
        "by_row": table(counts.by_row, rows),
        "by_column": table(counts.by_column, columns),
        "active": meta(torch.bool, rows),
        "terms": table(counts.terms, rows),
    }
    if sums.second_depth:
        tensors |= {
            "second_x": meta(dtype, rows, sums.second_depth),
            "second_weight": meta(dtype, columns, sums.second_depth),
        }
    if sums.tiles:
        tensors |= zip(("tile", "second_tile"), (meta(it, rows, columns) for it in sums.tiles), strict=False)
        tensors["tile_rows"] = meta(torch.int64, len(sums.tiles), rows)
    if sums.slots:
        tensors |= {"picks": meta(torch.int64, rows, sums.slots), "by_pick": table(counts.by_pick, rows, sums.slots)}
    return make_plan(_planned, card.device, tuple(Inputs(**tensors)), spec, budget)


def _work(
    card: Card, loss: Loss, call: tuple[Spec, Counts], rows: int, active: int, budget: int, scaled: bool | None
) -> Work:
    """Of one call of the op. `scaled` is None for the backward's."""
    plan = _plan(card, loss, *call, rows, budget)

    def sweeps(given: dict[str, Any], own: int) -> list[Kernel] | None:
        if "STAGES" not in given:
            return None
        least = ROWS_IN_FLIGHT * card.device.sm_count * given["ROWS"] * bool(own)
        kernels = _sweeps(loss, *call, max(own, least))
        return [Kernel(0), *(kernel._replace(waits=-LAUNCH) for kernel in kernels)]

    gradients, size = Gradients(*plan.results[-len(Gradients._fields) :]), loss.dtype.itemsize
    weights = [plan.buffers[at] for at in (gradients.weight, gradients.second_weight) if at is not None]
    counts = [torch.Size(shape).numel() for shape, _ in weights]
    total = estimates.work_of(
        plan, estimates.kernels_of(card, loss, plan, itertools.repeat(active), sweeps), sum(counts) * size
    )
    for count, (_, dtype) in zip(counts, weights, strict=True):
        total = total.then(estimates.weight_gradient_passes(count, dtype, loss.dtype, scaled is not None, bool(scaled)))
    return total.then(Work.of_inductor(Kernel(0), Kernel(0), Kernel(2 * rows * loss.depth * size * call[0].trained.x)))


def fused(card: Card, loss: Loss, rows: int, active: int, budget: int, scaled: bool = True) -> Work:
    sums = _sums(loss)
    spec = sums.spec._replace(logits=loss.spec.logits, logits_dtype=loss.spec.logits_dtype)
    total = _work(card, loss, (spec, sums.counts), rows, active, budget, scaled)
    if any(sums.trained) and (spec.metrics or not spec.objective):
        total = total.then(_work(card, loss, _backward(sums), rows, 0 if spec.objective else active, budget, None))
    if sums.transposed is not None:
        call = sums.transposed, Counts(scalars=sums.counts.scalars)
        total = total.then(_work(card, loss._replace(columns=rows), call, loss.columns, loss.columns, budget, scaled))
    return total
