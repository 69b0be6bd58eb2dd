"""The work on a hyper-connection's streams, stock's and the ops', and whether that pays.

Its passes are judged together, since they share the kernel that writes the streams' gradient.
"""

import dataclasses
from functools import partial
from typing import Any

import torch

from ....kernels.sinkhorn.streams import tiling
from ...core.cards import Card
from ...core.graph import fake, size_hint
from ...core.judge import Estimate, Judge, Size
from ...core.region import Region
from ...core.work import UNALIGNED, Kernel, Work
from ..cost import UNTRIED, Times
from .sites import Site

# For each entry of the streams, the bytes of traffic that take stock as long, and its launches.
STOCK_PROJECTION, STOCK_COLLAPSE, STOCK_MIXING = Times(14, 50), Times(3, 8), Times(10, 40)
PROJECTION_LAUNCHES, COLLAPSE_LAUNCHES, MIXING_LAUNCHES = Times(3, 8), Times(1, 3), Times(3, 8)
WITH_PRODUCTS = 1.6  # how much longer than its traffic a kernel takes that also projects
HIDDEN_FEATURES = 32  # and it takes its traffic's time for each so many features of bf16 streams, if that is more
HOST_OP = 50e-6


def _hint(size: Any) -> int:
    return size_hint(size) or 1


def _in_stock(entries: int, traffic: float, launches: float) -> Work:
    return Work.of_inductor(*[Kernel(entries * traffic / launches)] * int(launches))


def estimate(card: Card, site: Site, trains: bool, tokens: int) -> Estimate:
    streams, width, dtype = _hint(site.layout.streams), _hint(site.layout.width), fake(site.x).dtype
    entries = tokens * streams * width
    stock, passes, gradient, products = Work(), list[float](), 1.0, 1.0  # in reads and writes of the streams' size
    if site.projection:
        stock = _in_stock(entries, STOCK_PROJECTION[trains], PROJECTION_LAUNCHES[trains])
        features = tiling.padded(sum(_hint(layer.features) for layer in site.projection.layers))
        products = max(features / HIDDEN_FEATURES * (1 if dtype == torch.bfloat16 else 2), WITH_PRODUCTS)
        passes, gradient = [products], 2.0
    for it in site.combinations:
        result, branch = _hint(it.outputs) / streams, bool(it.addend) / streams
        traffic, launches = (STOCK_MIXING, MIXING_LAUNCHES) if result >= 1 else (STOCK_COLLAPSE, COLLAPSE_LAUNCHES)
        stock = stock.then(_in_stock(entries, traffic[trains], launches[trains]))
        passes += [1 + result + branch, *[1 + result + 2 * branch] * trains]
        gradient += result
    slower = (1 if card.device.hopper else UNTRIED) * (1 if tiling.is_aligned(width) else UNALIGNED)
    kernels = [Kernel(it * entries * dtype.itemsize * slower) for it in (*passes, *[gradient * products] * trains)]
    small = [Kernel(0)] * (bool(site.projection) * (1 + trains) + trains)
    ours = Work((*kernels, *small), HOST_OP * len(kernels))
    return Estimate(stock._replace(peak_bytes=4 * entries), ours, ours, trains)


def saved_bytes(site: Site) -> int:
    """Stock saves the normalised streams."""
    layers = site.projection.layers if site.projection else []
    sizes = [fake(it.output).itemsize for it in layers if it.norm.squares and fake(it.weight.base).requires_grad]
    return _hint(fake(site.x).numel()) * max(sizes, default=0)


def reason_to_decline(judge: Judge, region: Region, site: Site, trains: bool) -> str | None:
    if judge.card.device.amd:
        return "the kernels have not been run on AMD GPUs. Backend(force=True) takes it"
    passes = len(site.combinations) + bool(site.projection)
    judge = dataclasses.replace(judge, occurrences=max(judge.occurrences // passes, 1))
    size = Size(_hint(site.layout.tokens), "tokens", fake(site.x).numel())
    cause = "the streams are too small to make up for the ops' launches"
    return judge.reason_to_decline(region, size, partial(estimate, judge.card, site, trains), cause, {})
