"""Whether fused experts pay: their work, as stock runs them and with the gate and the routing in their GEMMs."""

import functools
from typing import NamedTuple

import torch

from ....kernels.gemm.config import GemmConfig
from ....kernels.mlp.tiling import suits_tma
from ....kernels.sizes import ceil_div, round_up
from ...core import work
from ...core.cards import Card
from ...core.cost import is_aligned
from ...core.graph import fake, size_or_one
from ...core.judge import Estimate, Judge
from ...core.work import Kernel, Work
from .. import cost, estimates, match
from ..estimates import Mlp
from .layers import Grouped

GROUPED_DEPTH = 230.0  # The epilogue of PyTorch's grouped product takes as long as so much more depth.
GATHERED = 1.08  # how much longer a fused product takes with a gathered operand
SCATTER = 4.0  # stock's gradient of a gather, which adds atomically, as a multiple of reading the rows


class Experts(NamedTuple):
    mlp: Mlp
    number: int
    batched: bool  # whether all have as many rows, so that stock's products are cuBLAS's
    gathers: bool
    sums: bool


def _products(card: Card, experts: Experts, rows: int, columns: int, depth: int, deep: bool) -> tuple[Kernel, Kernel]:
    """Stock's and the fused one. If it is `deep`, it is the gradient of that product's weight."""
    dtype, busy = experts.mlp.dtype, min(experts.number, rows)
    hopper = suits_tma(card.device, torch.empty((8, 8), dtype=dtype, device="meta")) and experts.mlp.aligned
    config = GemmConfig.cooperative(card.device, 32) if hopper else GemmConfig.portable(dtype, card.device)
    unit = config.depth if deep else config.rows
    # On average, an uneven group leaves half of its last tile empty.
    padded = (
        busy * round_up(ceil_div(rows, busy), unit) if experts.batched else max(rows + busy * unit // 2, busy * unit)
    )
    traffic = (rows * (columns + depth) + (experts.number if deep else busy) * columns * depth) * dtype.itemsize
    if deep:
        tiles, steps = experts.number * config.tiles(columns, depth), padded // experts.number
    else:
        tiles, steps = config.tiles(padded, columns), depth
    stock = work.cublas(card, dtype, rows if experts.batched else padded, columns, depth)
    stock = stock._replace(
        bytes=traffic, flops=stock.flops * (1 if experts.batched else 1 + GROUPED_DEPTH / max(steps, 1))
    )
    length = steps * (1 if experts.mlp.aligned else work.UNALIGNED) + estimates.FORWARD_DEPTH
    return stock, work.fused(card, dtype, config, work.in_waves(card, tiles), length, traffic, estimates.FORWARD_STALLS)


def _with(kernel: Kernel, gathers: bool, traffic: float = 0, epilogue: float = 0) -> Work:
    """`epilogue` is a share of the product. Each op also lists its tiles."""
    flops = kernel.flops * (1 + epilogue) * (GATHERED if gathers else 1)
    return Work.of_op(Kernel(0), kernel._replace(bytes=kernel.bytes + traffic, flops=flops))


@functools.lru_cache(256)
def estimate(card: Card, experts: Experts, rows: int) -> Estimate:
    mlp, gathers, sums = experts.mlp, experts.gathers, experts.sums
    one, inputs, results = (rows * side * mlp.dtype.itemsize for side in (mlp.width, mlp.depth, mlp.result))
    count, products = mlp.operands, functools.partial(_products, card, experts, rows)
    forward, backward = estimates.epilogue_depths(mlp)
    up, down = products(count * mlp.width, mlp.depth, False), products(mlp.result, mlp.width, False)
    before = Work.of_inductor(*[Kernel(inputs)] * gathers, up[0], Kernel(estimates.PASS * one * (count + 1)))
    first = _with(up[1], gathers, one * (1 - count * (not mlp.trains)), forward / mlp.depth)
    stock, ours = before.then(Work.of_inductor(down[0])), first.then(_with(down[1], False))
    if mlp.trains:
        if mlp.checkpointed and mlp.saved_ups < mlp.weights:
            stock, ours = stock.then(*[before] * (not mlp.saved_ups)), ours.then(first)
        hidden = products(mlp.width, mlp.result, False)
        passes = [Kernel((2 * count + 1) * one * (estimates.PACKED_PASS if count > mlp.weights else estimates.PASS))]
        stock = stock.then(Work.of_inductor(*[Kernel(2 * results)] * sums, hidden[0], *passes))
        second = hidden[1]._replace(stalls=estimates.BACKWARD_STALLS)
        ours = ours.then(_with(second, sums, one * (2 * count - 1 + mlp.trained_down), backward / mlp.result))
        for wanted, gathered, (theirs, own) in [
            (mlp.trained_x, False, products(mlp.depth, count * mlp.width, False)),
            (mlp.trained_up, gathers, products(count * mlp.width, mlp.depth, True)),
            (mlp.trained_down, sums, products(mlp.result, mlp.width, True)),
        ]:
            if wanted:
                stock, ours = stock.then(Work.of_inductor(theirs)), ours.then(_with(own, gathered))
        if gathers and mlp.trained_x:
            stock, ours = (
                stock.then(Work.of_inductor(Kernel(SCATTER * inputs))),
                ours.then(Work.of_inductor(Kernel(inputs))),
            )
    held = (count + 1) * one + inputs * gathers + results * sums
    ours = ours._replace(peak_bytes=count * one)
    return Estimate(stock._replace(peak_bytes=held), ours, ours, mlp.trains)


def reason_to_decline(judge: Judge, candidate: match.Mlp, gathers: bool, sums: bool) -> str | None:
    if candidate.needs_grad and judge.settings.recompute_mlp:
        return None
    mlp, linear = cost.described(candidate.for_estimates, candidate.needs_grad), candidate.up.linear
    assert isinstance(linear, Grouped)
    mlp = mlp._replace(aligned=all(is_aligned(fake(layer.linear.weight)) for layer in candidate.layers))
    experts = Experts(mlp, size_or_one(linear.count), linear.ends is None, gathers, sums)
    estimator = functools.partial(estimate, judge.card, experts)
    size = cost.size_of(candidate.up)._replace(noun="rows")
    return judge.reason_to_decline(candidate.region, size, estimator, cost.cause_of(mlp), {})
