"""The work of a loss: stock's from the passes that Inductor makes, and the op's from its plans."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch

from ...kernels.formula.programs import operations_in
from ...kernels.gemm.config import Product
from ...kernels.launch.plan import Plan, TensorMeta, make_plan
from ...kernels.launch.steps import Launch
from ...kernels.loss import plan as planners
from ...kernels.loss.epilogues import Statistics
from ...kernels.loss.gradients import Products
from ...kernels.loss.spec import STATISTICS, Gradients, Head, Known, Results, Spec, Trained
from ...kernels.loss.sums import spec as sums
from ...kernels.sizes import ceil_div, round_up
from ...ops._loss.scaled import scales_in_place
from ..core import work
from ..core.cards import Card
from ..core.work import Kernel, Work

# Stock's passes over the logits are bound by arithmetic on a card with fast memory. These are the fp32 FLOPs that
# take as long, for each logit: in the forward and in the backward, and what adds to those.
REDUCE, GRADIENT = 75.0, 40.0
FOR_TRANSFORM, FOR_EXTRA, FOR_DENSE, FOR_RAGGED = 30.0, 16.0, 24.0, 49.0
SCATTERED, RETURNED = 1.7, 0.82  # the traffic for the dense gradient of an index, and of returned logits, by its size

# An epilogue, as the depth whose products take as long.
STATISTICS_DEPTH, STEP_DEPTH, EXTRA_DEPTH = 61.0, 20.0, 60.0  # each step of the transform, and each extra statistic
GRADIENT_DEPTH, SUM_DEPTH = 120.0, 50.0
STORE_STALLS, LOGITS_STALLS, SUM_STALLS = 0.27, 0.54, 0.56
READ_STALLS = 0.22
WIDE_SUM = 2.5  # how much more an fp32 sum of the weight's gradient stalls than its size says
OUTSIDE = 1.37  # passes over the weight in each direction, for a sum of logits that is taken outside the op
PASS = 1.7  # the pass over stored products, as a multiple of its traffic

OtherKernels = Callable[[dict[str, Any], int], list[Kernel] | None]


class Sums(NamedTuple):
    """What a table of reductions adds to a `Loss`."""

    spec: sums.Spec
    trained: sums.Trained
    counts: sums.Counts
    second_depth: int
    tiles: tuple[torch.dtype, ...]
    slots: int
    transposed: sums.Spec | None = None  # of a call before it, in which the operands change places


class Loss(NamedTuple):
    """All that the estimates depend on, but for the number of rows."""

    columns: int
    depth: int
    dtype: torch.dtype
    spec: Spec
    trained: Trained
    bias: bool = False
    scalars: int = 0
    by_row: int = 0
    by_column: int = 0
    terms: int = 0
    aligned: bool = True
    dense: bool = False  # whether a statistic's gradient is more than a multiple of the softmax and one entry
    scattered: int = 0  # the element size of the logits that an index picks from, other than in `nll_loss`
    returned: bool = False
    checkpointed: bool = False
    sums_outside: bool = False
    rank: int = 0  # of the head's adapters
    frozen_x: bool = False  # whether only they need its gradient, which the op computes all the same
    sums: Sums | None = None

    def logits_bytes(self, rows: int) -> int:
        return rows * self.columns * self.dtype.itemsize


def products(card: Card, loss: Loss, rows: int) -> Work:
    """Stock's GEMMs."""
    gemm, columns, depth = functools.partial(work.cublas, card, loss.dtype), loss.columns, loss.depth
    kernels = [gemm(rows, columns, depth)] * (1 + (loss.checkpointed and any(loss.trained)))
    kernels += [gemm(rows, depth, columns)] * (loss.trained.x and not loss.frozen_x)
    kernels += [gemm(columns, depth, rows)] * loss.trained.weight
    if loss.rank:  # The thin product is written and added, and its gradient is scaled and read twice.
        kernels += [gemm(rows, columns, loss.rank), Kernel(loss.logits_bytes(rows))] * (1 + 2 * loss.trained.expand)
    return Work.of_inductor(*kernels, peak_bytes=loss.logits_bytes(rows))


def stock(card: Card, loss: Loss, rows: int) -> Work:
    logits, (columns, _, dtype, spec, trained, *_) = loss.logits_bytes(rows), loss
    more = FOR_TRANSFORM * spec.transforms + FOR_RAGGED * (columns * dtype.itemsize % 16 != 0)
    flops = rows * columns * (REDUCE + more + FOR_EXTRA * (sum(spec.extras) + loss.sums_outside))
    kernels = [Kernel(logits, flops, "fp32"), Kernel(0)]
    if not any(trained):
        return products(card, loss, rows).then(Work.of_inductor(*kernels))
    scattered, flops = (
        logits * loss.scattered // dtype.itemsize,
        rows * columns * (GRADIENT + more + FOR_DENSE * loss.dense),
    )
    kernels = [*kernels * (1 + loss.checkpointed), Kernel(2 * logits, flops, "fp32")]
    kernels.append(Kernel(logits * (trained.bias + RETURNED * loss.returned) + SCATTERED * scattered))
    peak = logits * (3 if loss.returned else 1) + scattered
    return products(card, loss, rows).then(Work.of_inductor(*kernels, peak_bytes=peak))


def meta(dtype: torch.dtype, *shape: int) -> TensorMeta:
    return TensorMeta(shape, (*shape[1:], 1), dtype, torch.device("meta"), 0)


def _planned(plan: Any, tensors: Any, spec: Spec, budget: int) -> Any:
    head, rest = Head(*tensors[: len(Head._fields)]), tensors[len(Head._fields) :]
    return (
        planners.backward(plan, head, Known(*rest), spec, budget)
        if rest
        else planners.forward(plan, head, spec, budget)
    )


@functools.lru_cache(64)
def plans(card: Card, loss: Loss, rows: int, budget: int) -> tuple[Plan, Plan | None]:
    """The forward's, and the backward's if that calls an op."""
    spec, fp32 = loss.spec, functools.partial(meta, torch.float32)
    head: Any = (
        meta(loss.dtype, rows, loss.depth + loss.rank),
        meta(loss.dtype, loss.columns, loss.depth)._replace(misalignment=0 if loss.aligned else loss.dtype.itemsize),
        fp32(loss.columns) if loss.bias else None,
        fp32(loss.scalars) if loss.scalars else None,
        meta(loss.dtype, loss.columns, loss.rank) if loss.rank else None,
        *(meta(torch.bool, rows), meta(torch.int64, rows), None),
        fp32(loss.by_row, rows) if loss.by_row else None,
        fp32(loss.by_column, loss.columns) if loss.by_column else None,
    )
    forward = make_plan(_planned, card.device, (*head, fp32(loss.terms, rows) if loss.terms else None), spec, budget)
    if not any(loss.trained) or spec.keeps.input_gradient or (spec.objective and not spec.metrics):
        return forward, None
    results, table = Results(*forward.results[: len(Results._fields)]), fp32(len(STATISTICS), rows)
    kept = [at and meta(forward.buffers[at].dtype, *forward.buffers[at].shape) for at in results[-2:]]
    spec = spec._replace(objective="", trained=loss.trained)
    return forward, make_plan(_planned, card.device, (*head, None, table, table, *kept), spec, budget)


def _slowness(card: Card, loss: Loss, *sides: int) -> float:
    """Without TMA, a side that does not end on a whole vector also splits the loads."""
    return 1 if loss.aligned and (card.device.hopper or all(side % 16 == 0 for side in sides)) else work.UNALIGNED


def _logit_tiles(card: Card, loss: Loss, product: Product, active: int) -> Iterator[Kernel]:
    """The first GEMM, in the forward or again, or the pass over its products. The chunk has so many active rows."""
    (config, given, all_rows), size = product, loss.dtype.itemsize
    columns, is_forward = given.columns, isinstance(given, Statistics)
    rows, logits = (all_rows or active, given.logits) if is_forward else (active, None)
    if not is_forward and not given.ws:
        yield Kernel(2 * PASS * active * columns * size)
        return
    depth = work.effective_depth(config, given.depth + loss.rank * bool(given.addends)) * _slowness(
        card, loss, given.depth
    )
    depth += (STATISTICS_DEPTH if is_forward else GRADIENT_DEPTH) + EXTRA_DEPTH * sum(loss.spec.extras)
    depth += STEP_DEPTH * (len(operations_in(given.TRANSFORM)) + loss.bias)
    stored = active * columns * size * (not is_forward or any(given.STORES))
    shown = 0 if logits is None else rows * columns * logits.itemsize * (2 if columns % 8 else 1)
    traffic = columns * given.depth * size * bool(rows) + stored + shown
    stalls = (STORE_STALLS * stored + LOGITS_STALLS * shown) / max(traffic, 1)
    yield work.fused(card, loss.dtype, config, work.in_waves(card, config.tiles(rows, columns)), depth, traffic, stalls)


def _gradient_products(card: Card, loss: Loss, product: Product, active: int) -> Iterator[Kernel]:
    (config, given, columns), size, depth = product, loss.dtype.itemsize, product.given.depth
    slowness = _slowness(card, loss, depth, loss.columns)
    if given.grad is not None and active:
        traffic = (active + depth) * columns * size
        yield work.fused(
            card, loss.dtype, config, config.tiles(active, depth), columns * slowness, traffic, READ_STALLS
        )
        yield Kernel(12 * active * depth, waits=-work.LAUNCH)  # Its parts are summed within the same launch.
    if given.out is not None and (active or not given.earlier):
        wide = given.SUM_DTYPE.primitive_bitwidth // 8
        read, written = active * columns * size, columns * depth * wide * (1 + bool(given.earlier))
        stalled = READ_STALLS * read + SUM_STALLS * written * (WIDE_SUM if wide > size else 1)
        tiles, summed = work.in_waves(card, config.tiles(columns, depth)), round_up(active, config.depth)
        yield work.fused(
            card, loss.dtype, config, tiles, summed * slowness + SUM_DEPTH, read + written, stalled / (read + written)
        )


def _of_weight(plan: Plan) -> int | None:
    """The buffer of its gradient."""
    return Gradients(*plan.results[-len(Gradients._fields) :]).weight  # type: ignore[no-any-return]


def kernels_of(
    card: Card, loss: Loss, plan: Plan, counts: Iterable[int], others: OtherKernels = lambda *_: None
) -> list[Kernel]:
    """`counts` has the active rows of each pass over the chunks. `others` gets a launch's arguments and its rows."""
    kernels, remaining, found = [], iter(counts), 0
    for step in plan.steps:
        given, product = (step.named, Product.of(step)) if isinstance(step, Launch) else ({}, None)
        given = given if product is None else product.given._asdict()
        found = next(remaining) if "found" in given else found
        active = min(max(found - given["chunk"].start, 0), given["chunk"].height) if "chunk" in given else 0
        if product is not None:
            estimate = _gradient_products if isinstance(product.given, Products) else _logit_tiles
            kernels += list(estimate(card, loss, product, active)) or [Kernel(0)]
        else:  # Those for each row are bound by latency. The bias's gradient is a pass.
            width = loss.columns if "grad" in given else 4 * loss.depth + ceil_div(loss.columns, 16)
            kernels += others(given, active) or [Kernel(active * width * loss.dtype.itemsize)]
    return kernels


def work_of(plan: Plan, kernels: list[Kernel], gradient_bytes: int) -> Work:
    """Stock holds the weights' gradients too. Five allocations take the host as long as a step."""
    held = sum(torch.Size(shape).numel() * dtype.itemsize for shape, dtype in plan.buffers.values())
    host = work.HOST_OP + work.HOST_STEP * (len(plan.steps) + len(plan.buffers) / 5)
    return Work(tuple(kernels), host, held - gradient_bytes)


def _work(card: Card, loss: Loss, plan: Plan, counts: list[int]) -> Work:
    gradient = loss.columns * loss.depth * loss.dtype.itemsize * (_of_weight(plan) is not None)
    return work_of(plan, kernels_of(card, loss, plan, counts), gradient)


def weight_gradient_passes(count: int, stored: torch.dtype, dtype: torch.dtype, early: bool, scaled: bool) -> Work:
    """A weight's gradient of so many entries is rounded if it is fp32, and scaled if the forward computed it."""
    total, size = Work(), dtype.itemsize
    if stored != dtype and not (early and dtype == torch.float16):
        total, stored = Work.of_inductor(Kernel(count * (stored.itemsize + size))), dtype
    if early and scales_in_place(count, stored, dtype):
        return total.then(Work.of_op(Kernel(2 * count * size * scaled)))
    return total.then(Work.of_inductor(*[Kernel(count * (stored.itemsize + size))] * early))


def fused(card: Card, loss: Loss, rows: int, active: int, budget: int, scaled: bool = True) -> Work:
    """The loss is `scaled` outside the graph, as where gradients are accumulated, or else its own gradient is 1."""
    (forward, backward), spec, size = plans(card, loss, rows, budget), loss.spec, loss.dtype.itemsize
    weight = loss.columns * loss.depth
    total = _work(card, loss, forward, [active]).then(Work.of_inductor(Kernel(0), Kernel(0), Kernel(0)))
    total = total.then(*[total] * (loss.checkpointed and any(loss.trained)))
    total = total.then(
        Work.of_inductor(*[Kernel(OUTSIDE * weight * size)] * loss.sums_outside * (1 + loss.trained.weight))
    )
    if backward is not None:
        at = Results(*forward.results[: len(Results._fields)]).exponentials
        kept = 0 if at is None else forward.buffers[at].shape[0]
        counts = [min(active, kept), max(active - kept, 0)] if kept else [0 if spec.objective else active]
        second = _work(card, loss, backward, counts)
        second = second._replace(
            peak_bytes=second.peak_bytes + loss.logits_bytes(kept) + loss.logits_bytes(rows) * bool(spec.logits)
        )
        total = total.then(second, Work.of_inductor(Kernel(0)))
    for plan in filter(None, (forward, backward)):
        if (at := _of_weight(plan)) is not None:
            total = total.then(
                weight_gradient_passes(weight, plan.buffers[at].dtype, loss.dtype, plan is forward, scaled)
            )
    return total.then(Work.of_inductor(*[Kernel(rows * loss.depth * (4 + size))] * spec.trained.x))
