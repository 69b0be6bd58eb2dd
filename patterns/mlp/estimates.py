"""The work of an MLP, as stock runs it and with the gate in its GEMMs."""

import functools
from typing import NamedTuple

import torch

from ...kernels.formula.activations import programs_of
from ...kernels.formula.programs import operations_in
from ...kernels.mlp import tiling
from ...kernels.sizes import round_up
from ..core import work
from ..core.cards import Card
from ..core.judge import Estimate
from ..core.work import Kernel, Work
from . import adapter_estimates
from .adapter_estimates import Rank, steps_for

MANY_ROWS = 8  # times the width. From there, a copy of two weights into one is lost in the GEMMs' time.
SMALL_WEIGHT = 1 << 22  # Up to so many entries, the GEMM for one weight's gradient has too few tiles to fill the GPU.
GRAIN = 32  # Sides that are multiples of this are read and written in whole sectors.

# About how many instructions a step of a 16-bit program takes, if not one.
INSTRUCTIONS = {"abs": 0, "neg": 0, "exp": 2, "exp2": 2, "tanh": 2, "sqrt": 3, "div": 3, "sigmoid": 5, "expm1": 12}
INSTRUCTIONS |= {"erfc": 20, "log": 25, "log2": 25, "erf": 25, "log1p": 32, "pow": 32, "atan": 32, "asinh": 45}
INSTRUCTIONS |= {"sin": 60, "cos": 60}

PASS, PACKED_PASS, BIAS_PASS = 0.97, 1.6, 0.78  # stock's pointwise kernels, as multiples of their traffic
# An epilogue, as the depth whose products take as long: for storing, and for each instruction.
FORWARD_DEPTH, BACKWARD_DEPTH, INSTRUCTION_DEPTH = 13.0, 50.0, 3.6
FORWARD_STALLS, BACKWARD_STALLS = 0.12, 0.71
DRAW = 150.0  # the fp32 FLOPs that take as long as one of Inductor's random numbers
WITHOUT_TMA, RAGGED = 1.2, 1.05  # how much longer a product then takes


class Mlp(NamedTuple):
    """All that the estimates depend on, but for the number of rows."""

    depth: int
    width: int
    result: int  # the down projection's width, or 0 if it is not joined
    dtype: torch.dtype
    operands: int
    weights: int  # of the up projections
    formula: str
    vectors: int
    trains: bool
    trained_x: bool
    trained_up: bool
    trained_down: bool
    biased: bool
    aligned: bool
    fuses_onward: bool  # whether stock would fuse the gate into what reads it
    checkpointed: bool
    saved_ups: int  # by that checkpoint's policy
    dropout: bool
    beside: int  # columns that are concatenated to the down projection's input
    up_ranks: tuple[Rank, ...]
    down_ranks: tuple[Rank, ...]

    @property
    def needs_hidden(self) -> bool:
        """In the backward."""
        return self.trained_down or any(it.reduces for it in self.down_ranks)


def joins_weights(rows: int, width: int, depth: int) -> bool:
    """In the backward. A copy of small ones costs the GPU less than a call of `sum_of_products` costs the host."""
    return rows >= MANY_ROWS * width or width * depth <= SMALL_WEIGHT


@functools.cache
def _instructions(formula: str, operands: int, vectors: int) -> tuple[int, ...]:
    """Of the forward, and of the backward."""
    programs = programs_of(formula, True, operands, vectors)
    return tuple(
        sum(INSTRUCTIONS.get(name, 1) for name in operations_in(it)) for it in (programs.forward, programs.backward)
    )


def epilogue_depths(mlp: Mlp) -> tuple[float, float]:
    """Of the forward's formula, and of all the backward's epilogue."""
    forward, backward = (INSTRUCTION_DEPTH * it for it in _instructions(mlp.formula, mlp.operands, mlp.vectors))
    return forward / mlp.operands, BACKWARD_DEPTH + backward


def _fused(card: Card, mlp: Mlp, rows: int) -> tuple[Kernel, Kernel]:
    """The forward's kernel and the backward's."""
    x = torch.empty((8, round_up(mlp.depth, 8)), dtype=mlp.dtype, device="meta")
    one, count = rows * mlp.width * mlp.dtype.itemsize, mlp.operands
    whole = card.device.hopper or mlp.width % 16 == mlp.depth % 16 == 0  # Without TMA, a mask splits the loads.
    slow = (1 if mlp.aligned and whole else work.UNALIGNED) * (RAGGED if mlp.width % GRAIN or mlp.depth % GRAIN else 1)
    forward, backward = epilogue_depths(mlp)

    config = tiling.forward(card.device, x, [x] * count)
    factor = slow * (WITHOUT_TMA if count == 2 and config.cluster == 1 else 1)
    depth = work.effective_depth(config, mlp.depth + steps_for(mlp.up_ranks)) * factor + FORWARD_DEPTH + forward
    traffic = one * (1 + count * mlp.trains) + (rows + count * mlp.width) * mlp.depth * mlp.dtype.itemsize
    tiles = work.in_waves(card, config.tiles(rows, count * mlp.width))
    first = work.fused(card, mlp.dtype, config, tiles, depth, traffic, FORWARD_STALLS)

    traffic = one * (2 * count + mlp.needs_hidden) + (rows + mlp.width) * mlp.result * mlp.dtype.itemsize
    if not mlp.result:
        return first, Kernel(PACKED_PASS * (traffic + one))
    grad = x.new_empty((8, round_up(mlp.result, 8)))
    config = tiling.backward(card.device, grad, grad, [grad], mlp.biased)
    depth = work.effective_depth(config, mlp.result + steps_for(mlp.down_ranks, True)) * slow + backward
    tiles = work.in_waves(card, config.tiles(rows, mlp.width))
    return first, work.fused(card, mlp.dtype, config, tiles, depth, traffic, BACKWARD_STALLS)


@functools.lru_cache(256)
def estimate(card: Card, mlp: Mlp, rows: int) -> Estimate:
    gemm, size = functools.partial(work.cublas, card, mlp.dtype), mlp.dtype.itemsize
    one, count, each = rows * mlp.width * size, mlp.operands, mlp.operands * mlp.width // mlp.weights
    first, second = _fused(card, mlp, rows)
    down = [gemm(rows, mlp.result, mlp.width + mlp.beside)] * bool(mlp.result)
    down += [Kernel(2 * rows * mlp.beside * size)] * bool(mlp.beside)
    ups, gate = [gemm(rows, each, mlp.depth)] * mlp.weights, Kernel(PASS * one * (count + 1 - 2 * mlp.fuses_onward))
    summed = functools.partial(adapter_estimates.summed, card, mlp.dtype, rows, aligned=mlp.aligned)
    before = adapter_estimates.in_stock(card, mlp.up_ranks, rows, mlp.depth, each, mlp.trained_x)
    after = adapter_estimates.in_stock(card, mlp.down_ranks, rows, mlp.width, mlp.result, True)
    thin_up = adapter_estimates.when_folded(card, mlp.dtype, mlp.up_ranks, rows, mlp.depth, count * mlp.width)
    thin_down = adapter_estimates.when_folded(card, mlp.dtype, mlp.down_ranks, rows, mlp.width, mlp.result)
    ups += before.forward
    draws = [Kernel(0, DRAW * rows * mlp.width, "fp32")] * mlp.dropout
    gate = draws[0]._replace(bytes=gate.bytes + rows * mlp.width) if draws else gate
    stock = Work.of_inductor(*ups, gate, *down, *after.forward)
    ours = Work.of_op(first).then(Work.of_inductor(*draws, *thin_up.forward, *thin_down.forward))
    if mlp.result:
        ours = ours.then(summed(mlp.result, [mlp.width, mlp.beside, steps_for(mlp.down_ranks)]))
    held = count * one, 0
    if mlp.trains:
        if mlp.checkpointed:
            again = mlp.saved_ups < mlp.weights
            stock = stock.then(Work.of_inductor(*ups[mlp.saved_ups :] * again, *draws))
            ours = ours.then(*[Work.of_op(first), Work.of_inductor(*draws)] * again)
        common = [gemm(mlp.result, mlp.width, rows)] * mlp.trained_down
        common += [gemm(each, mlp.depth, rows)] * (mlp.weights * mlp.trained_up)
        apart = [
            *[gemm(rows, mlp.depth, each)] * mlp.weights,
            *[Kernel(3 * rows * mlp.depth * size)] * (mlp.weights - 1),
        ]
        depths = [count * mlp.width] if joins_weights(rows, mlp.width, mlp.depth) else [each] * mlp.weights
        passes = (2 * count + 1 - 2 * mlp.fuses_onward) * (PACKED_PASS if count > mlp.weights else PASS)
        passes += BIAS_PASS * count * mlp.biased + (mlp.checkpointed and mlp.needs_hidden)
        hidden = [gemm(rows, mlp.width, mlp.result)] * bool(mlp.result)
        stock = stock.then(Work.of_inductor(*hidden, Kernel(passes * one), *common, *apart * mlp.trained_x))
        stock = stock.then(Work.of_inductor(*after.backward, *before.backward))
        ours = ours.then(Work.of_op(second), Work.of_inductor(*common, *thin_down.backward, *thin_up.backward))
        if mlp.beside:  # The weight's gradient is put together from two.
            ours = ours.then(Work.of_op(Kernel(2 * mlp.result * (mlp.width + mlp.beside) * size * mlp.trained_down)))
        if mlp.trained_x:
            ours = ours.then(summed(mlp.depth, [*depths, steps_for(mlp.up_ranks, True)]))
        held = (count + mlp.needs_hidden) * one, count * one
    ours = ours._replace(peak_bytes=held[1])
    return Estimate(stock._replace(peak_bytes=held[0]), ours, ours, mlp.trains)
