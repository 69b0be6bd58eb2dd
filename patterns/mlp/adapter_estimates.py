"""The work of a layer's adapters, as stock runs them and within the layer's GEMMs."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ...kernels.mlp import tiling
from ...kernels.mlp.spec import Terms
from ...kernels.sizes import round_up
from ..core import work
from ..core.cards import Card
from ..core.judge import Estimate
from ..core.work import Kernel, Work


class Rank(NamedTuple):
    """An adapter."""

    rank: int
    dtype: torch.dtype
    reduces: bool  # whether its first product is taken in too


class Passes(NamedTuple):
    forward: list[Kernel]
    backward: list[Kernel]


def steps_for(ranks: Sequence[Rank], backward: bool = False) -> int:
    """The depth that they add to a product."""
    return round_up(sum(it.rank for it in ranks if it.reduces or not backward), 64)


def in_stock(card: Card, ranks: Sequence[Rank], rows: int, depth: int, columns: int, trained_x: bool) -> Passes:
    """Each wide result is written, and read by the kernel that adds it. The gradient is written again, scaled."""
    forward, backward = [], []
    for rank, dtype, reduces in ranks:
        gemm, result = functools.partial(work.cublas, card, dtype), Kernel(rows * columns * dtype.itemsize)
        forward += [*[gemm(rows, rank, depth)] * reduces, gemm(rows, columns, rank), result]
        backward += [result, gemm(rows, rank, columns), gemm(columns, rank, rows), *[gemm(rank, depth, rows)] * reduces]
        backward += [gemm(rows, depth, rank), Kernel(rows * depth * dtype.itemsize)] * (reduces and trained_x)
    return Passes(forward, backward)


def when_folded(card: Card, dtype: torch.dtype, ranks: Sequence[Rank], rows: int, depth: int, columns: int) -> Passes:
    """The thin products that remain."""
    gemm, rank = functools.partial(work.cublas, card, dtype), sum(it.rank for it in ranks)
    reduces = any(it.reduces for it in ranks)
    backward = [gemm(rows, rank, columns), gemm(columns, rank, rows)] * bool(ranks)
    return Passes([gemm(rows, rank, depth)] * reduces, backward + [gemm(rank, depth, rows)] * reduces)


def summed(card: Card, dtype: torch.dtype, rows: int, columns: int, depths: Sequence[int], aligned: bool) -> Work:
    """`sum_of_products`. A depth of 0 is no product."""
    depths, size = [depth for depth in depths if depth], dtype.itemsize
    products = [work.cublas(card, dtype, rows, columns, depth) for depth in depths]
    if len(depths) == 1:
        return Work.of_inductor(*products)
    sides = ((side, round_up(depth, 8)) for depth in depths for side in (rows, columns))
    config = tiling.sum_of_products(card.device, Terms(*(torch.empty(it, dtype=dtype, device="meta") for it in sides)))
    if config is None or not aligned:
        return Work.of_op(products[0], *(it._replace(bytes=it.bytes + rows * columns * size) for it in products[1:]))
    whole = work.cublas(card, dtype, rows, columns, sum(depths))  # With no epilogue, the kernel is as fast as cuBLAS's.
    flops = 2 * work.in_waves(card, config.tiles(rows, columns)) * config.rows * config.columns * sum(depths)
    return Work.of_op(whole._replace(flops=max(whole.flops, flops / tiling.CUBLAS_WASTE), by_cublas=False))


class Projection(NamedTuple):
    """All that a lone layer's estimates depend on, but for the number of rows."""

    depth: int
    columns: int
    dtype: torch.dtype
    ranks: tuple[Rank, ...]
    aligned: bool
    trains: bool
    trained_x: bool
    recomputed: bool


@functools.lru_cache(256)
def estimate(card: Card, layer: Projection, rows: int) -> Estimate:
    depth, columns, dtype, ranks = layer[:4]
    theirs, thin = (
        in_stock(card, ranks, rows, depth, columns, layer.trained_x),
        when_folded(card, dtype, ranks, rows, depth, columns),
    )
    stock = Work.of_inductor(work.cublas(card, dtype, rows, columns, depth), *theirs.forward)
    ours = Work.of_inductor(*thin.forward).then(
        summed(card, dtype, rows, columns, [depth, steps_for(ranks)], layer.aligned)
    )
    if layer.trains:
        if layer.recomputed:
            stock, ours = stock.then(stock), ours.then(ours)
        of_x = [work.cublas(card, dtype, rows, depth, columns)] * layer.trained_x
        stock, ours = stock.then(Work.of_inductor(*of_x, *theirs.backward)), ours.then(Work.of_inductor(*thin.backward))
        if layer.trained_x:
            ours = ours.then(summed(card, dtype, rows, depth, [columns, steps_for(ranks, True)], layer.aligned))
    return Estimate(stock, ours, ours, layer.trains)
