"""The work on a hyper-connection's streams, stock's and the ops', and whether that pays.

Its passes are judged together, since they share the kernel that writes the streams' gradient. Traffic is counted in
reads and writes of the streams' size.
"""

import dataclasses
from functools import partial

import torch

from ....kernels.sinkhorn.streams import tiling
from ...core import work
from ...core.cards import Card
from ...core.graph import aten, fake, size_or_one
from ...core.judge import Estimate, Judge, Size
from ...core.region import Region
from ...core.work import Kernel, Work
from ..cost import NOT_ON_AMD, UNTRIED, Times
from .combinations import Combination
from .projections import Projection
from .sites import Site

STOCK_NORM = Times(1, 4)  # the least traffic around stock's projection
STOCK_BATCHED = 20  # for each entry of the streams, the bytes that take as long as one of cuBLAS's batched products
STOCK_LAUNCHES = Times(1, 4)  # for a projection or a combination, besides its products
WITH_PRODUCTS = 1.6  # how much longer than its traffic a kernel takes that also projects, at the least
FEATURES = 32  # with more, it takes its traffic's time for each so many, or half as many if the streams are not bf16
HOST_OP = 100e-6  # with its launches. These ops skip `custom_op`, and so take less than others.
LONG_LOOP = 32  # half-steps. Fusing so many spares the host more than these ops cost it.


def _features(projection: Projection) -> int:
    return sum(size_or_one(layer.features) for layer in projection.layers)


def _traffic(site: Site, it: Combination) -> tuple[float, float, float]:
    """Of the forward, of the other operands' gradients, and of the result."""
    result, branch = (size / size_or_one(site.layout.streams) for size in (size_or_one(it.outputs), bool(it.addend)))
    return 1 + result + branch, 1 + result + 2 * branch, result


def _stock(card: Card, site: Site, trains: bool, tokens: int) -> Work:
    streams, width = size_or_one(site.layout.streams), size_or_one(site.layout.width)
    entries, products, traffic = tokens * streams * width, list[Kernel](), list[float]()
    if site.projection:
        layer = site.projection.layers[0]
        rows, depth = (tokens, streams * width) if layer.norm.rows.joint else (tokens * streams, width)
        products.append(work.cublas(card, fake(layer.result.base).dtype, rows, _features(site.projection), depth))
        traffic.append(STOCK_NORM[trains] * site.projection.is_normalised)
    for it in site.combinations:
        forward, dots, result = _traffic(site, it)
        if result >= 1 and it.contraction.target is aten.bmm.default:
            products.append(Kernel(entries * STOCK_BATCHED, by_cublas=True))
        traffic.append(forward + trains * (dots + result + 1))
    launches = int(STOCK_LAUNCHES[trains])
    others = [Kernel(it * entries * fake(site.x).itemsize / launches) for it in traffic] * launches
    return Work.of_inductor(*products * (1 + 2 * trains), *others, peak_bytes=saved_bytes(site) * trains)


def _fused(card: Card, site: Site, trains: bool, tokens: int) -> Work:
    width, dtype, projects = size_or_one(site.layout.width), fake(site.x).dtype, site.projection is not None
    traffic, gradient, products = list[float](), 1.0 + projects, 1.0
    if site.projection:
        features = tiling.padded(_features(site.projection)) * (1 if dtype == torch.bfloat16 else 2)
        traffic.append(products := max(features / FEATURES, WITH_PRODUCTS))
    for forward, dots, result in (_traffic(site, it) for it in site.combinations):
        traffic += [forward, *[dots] * trains]
        gradient += result
    slower = (1 if card.device.hopper else UNTRIED) * (1 if tiling.is_aligned(width) else work.UNALIGNED)
    size = tokens * size_or_one(site.layout.streams) * width * dtype.itemsize
    kernels = [Kernel(it * size * slower) for it in (*traffic, *[gradient * products] * trains)]
    return Work((*kernels, *[Kernel(0)] * (projects * (1 + trains) + trains)), HOST_OP * len(kernels))


def estimate(card: Card, site: Site, trains: bool, tokens: int) -> Estimate:
    """Beside a long loop the layer beats stock on any host. The ops may then cost that what they save the GPU."""
    stock, ours = _stock(card, site, trains, tokens), _fused(card, site, trains, tokens)
    saved = stock.seconds(card.profile) - ours.seconds(card.profile)
    if site.half_steps >= LONG_LOOP and saved >= ours.host - stock.host:
        ours = ours._replace(host=min(ours.host, stock.host))
    return Estimate(stock, ours, ours, trains)


def saved_bytes(site: Site) -> int:
    """For a weight's gradient, stock saves the normalised streams."""
    layers = site.projection.layers if site.projection else []
    sizes = [fake(it.output).itemsize for it in layers if it.norm.squares and fake(it.weight.base).requires_grad]
    return size_or_one(fake(site.x).numel()) * max(sizes, default=0)


def reason_to_decline(judge: Judge, region: Region, site: Site, trains: bool) -> str | None:
    if judge.card.device.amd:
        return NOT_ON_AMD
    passes = len(site.combinations) + bool(site.projection)
    judge = dataclasses.replace(judge, occurrences=max(judge.occurrences // passes, 1))
    size = Size(size_or_one(site.layout.tokens), "tokens", fake(site.x).numel())
    is_aligned = tiling.is_aligned(size_or_one(site.layout.width))
    cause = "stock reads these streams hardly more often" if is_aligned else "16 does not divide the width"
    return judge.reason_to_decline(region, size, partial(estimate, judge.card, site, trains), cause, {})
