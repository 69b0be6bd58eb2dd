"""The work of a Sinkhorn loop, stock's and the op's, and whether that pays."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from ...kernels.sinkhorn.large.plan import WIDEST, is_better_transposed
from ...kernels.sinkhorn.spec import Spec, fits_on_chip
from ...kernels.sizes import ceil_div, next_power_of_2
from ..core.cards import Card
from ..core.graph import size_hint, size_or_one
from ..core.judge import Estimate, Judge, Size
from ..core.region import Region
from ..core.work import Kernel, Work


class Times(NamedTuple):
    forward: float
    training: float


STOCK_LAUNCHES = Times(1, 2)  # for a half-step
# Inductor splits the sums of long columns if an SM would have few. Potentials then take twice the launches.
SPLIT_ROWS, SPLIT_COLUMNS = 1024, 64
BARRIER = Times(2.5e-6, 5e-6)  # seconds for a half-step on large matrices, however few entries they have
OP_LAUNCHES_SMALL, OP_LAUNCHES_LARGE = Times(1, 3), Times(6, 14)  # with Inductor's kernels around the op

# For each entry, the bytes of traffic that take as long. Stock's are the least seen for each form.
STOCK_LOG, STOCK_LINEAR, STOCK_VECTORS = Times(10.9, 26.5), Times(6.7, 18.9), Times(4.2, 10.5)
STOCK_POTENTIALS = Times(9.0, 11.9)  # on a large matrix, whose lines stock reads twice
SMALL_ENDS, SMALL_STEP, SMALL_STEP_ACROSS_WARPS = Times(10.5, 38), Times(0.63, 2.9), Times(1.9, 8)
LARGE_ENDS_LOG, LARGE_ENDS_LINEAR, LARGE_ENDS_VECTORS = Times(34, 100), Times(17, 50), Times(0, 10.5)
LARGE_STEP, LARGE_STEP_CARRIED = Times(2, 4.4), Times(3.6, 7.6)
NOT_ON_AMD = "the kernels have not been run on AMD GPUs. Backend(force=True) takes it"
UNTRIED = 2  # how much slower the kernels are assumed to be on a card other than Hopper


def is_small(region: Region, rows: Any, columns: Any) -> bool:
    """Whether a matrix fits on the chip. Sizes for which the answer differs will recompile."""
    fits = fits_on_chip(rows, columns)
    return region.assume(fits) or not region.assume(torch.sym_not(fits))


def saved_bytes(entries: Any, sides: Sequence[Any], half_steps: int) -> int:
    """In training stock holds each half-step's sums, and some matrices too. The op does so only for a large matrix."""
    lines = [size_or_one(side) for side in sides]
    sums = sum((size_hint(entries) or 0) // lines[at % 2] * 4 for at in range(half_steps))
    return sums if fits_on_chip(*lines) else 0


def fused(card: Card, spec: Spec, batch: int, rows: int, columns: int, trains: bool) -> Work:
    steps, waits = spec.half_steps, 0.0
    if fits_on_chip(rows, columns):
        padded, launches = next_power_of_2(rows) * next_power_of_2(columns), OP_LAUNCHES_SMALL
        step = SMALL_STEP if padded <= 4096 else SMALL_STEP_ACROSS_WARPS
        traffic = batch * padded * (SMALL_ENDS[trains] + steps * step[trains])
    else:
        if is_better_transposed(rows, columns):
            rows, columns = columns, rows
        width = 2 * columns if columns > WIDEST else next_power_of_2(columns) + 16  # A row's own numbers count too.
        ends = LARGE_ENDS_VECTORS if not spec.matrix else LARGE_ENDS_LOG if spec.log else LARGE_ENDS_LINEAR
        step, launches = LARGE_STEP_CARRIED if spec.carried else LARGE_STEP, OP_LAUNCHES_LARGE
        traffic = batch * rows * (columns * ends[trains] + steps * width * step[trains])
        waits = steps * ceil_div(batch, card.device.sm_count) * BARRIER[trains]
    others = int(launches[trains]) - 1
    if waits and not card.device.cooperative:
        others += steps * (1 + trains)
    main = Kernel(traffic * (1 if card.device.hopper else UNTRIED), waits=waits)
    return Work.of_op(main, *[Kernel(0)] * others).then(*[Work.of_op()] * trains)


def stock(card: Card, spec: Spec, batch: int, rows: int, columns: int, trains: bool) -> Work:
    potentials = spec.log and not spec.matrix and not fits_on_chip(rows, columns)
    on_vectors = STOCK_POTENTIALS if potentials else STOCK_VECTORS
    step = on_vectors if not spec.matrix else STOCK_LOG if spec.log else STOCK_LINEAR
    launches, entries = int(STOCK_LAUNCHES[trains]), batch * rows * columns
    kernels = [Kernel(entries * step[trains] / launches)] * (launches * spec.half_steps)
    work = Work.of_inductor(*kernels, peak_bytes=4 * entries)
    splits = potentials and rows >= SPLIT_ROWS and batch * columns < SPLIT_COLUMNS * card.device.sm_count
    return work._replace(host=2 * work.host) if splits else work


def estimate(card: Card, spec: Spec, rows: int, columns: int, trains: bool, batch: int) -> Estimate:
    theirs = stock(card, spec, batch, rows, columns, trains)
    ours = fused(card, spec, batch, rows, columns, trains)._replace(peak_bytes=theirs.peak_bytes)
    return Estimate(theirs, ours, ours, trains)


def reason_to_decline(
    judge: Judge, region: Region, spec: Spec, entries: Any, rows: int, columns: int, trains: bool
) -> str | None:
    """`entries` counts the whole batch's. Matrices whose sides change are judged as if their number did."""
    batch = (size_hint(entries) or rows * columns) // (rows * columns)
    estimator = partial(estimate, judge.card, spec, rows, columns, trains)
    if judge.card.device.amd:
        return NOT_ON_AMD
    longer = (spec._replace(half_steps=spec.half_steps * factor) for factor in (2, 4, 8))
    changes = {
        f"with {it.half_steps} half-steps": partial(estimate, judge.card, it, rows, columns, trains) for it in longer
    }
    cause = f"{spec.half_steps} half-steps do not make up for the op's call, padding and fixed passes"
    return judge.reason_to_decline(region, Size(batch, "matrices", entries), estimator, cause, changes)
