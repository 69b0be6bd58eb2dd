"""What a piece of a graph costs, from its FLOPs, bytes and launches. `docs/costs.md` says how this was fitted."""

from typing import Literal, NamedTuple

import torch

from ...kernels.gemm.config import GemmConfig
from ...kernels.sizes import round_up
from .cards import Card
from .profiles import Profile

Unit = Literal["half", "tf32", "fp32", "fused_half", "fused_tf32", "fused_fp32"]  # a field of a `Profile`

LAUNCH = 5.7e-6  # seconds for which even an empty kernel holds the GPU
FUSED = 0.91  # how much longer a fused product takes than the profile's, which includes a loss's other kernels
SPECIALISED = 0.94  # and how much longer again in Hopper's form
CUBLAS_STALLS = 0.027  # see `Kernel.stalls`
DEEP = 0.016  # how much longer it takes at a depth of 4096, where its operands begin to outgrow the L2 cache
UNALIGNED = 4.0  # how much longer a fused GEMM takes if it must load its operands an element at a time

# The seconds of a slow host. They are set above what a fit gives, since hosts differ twofold and more.
HOST_GRAPH, HOST_BACKWARD = 100e-6, 1300e-6  # to enter a compiled graph, and its backward
HOST_KERNEL = 12e-6  # for a launch by Inductor's code
HOST_OP, HOST_STEP = 110e-6, 45e-6  # for a call of one of the ops, and for each step of its plan


class Kernel(NamedTuple):
    bytes: float
    flops: float = 0  # with the padding of tiles, and an epilogue as the products that would take as long
    unit: Unit = "half"
    stalls: float = 0  # the share of the traffic that the arithmetic does not hide
    waits: float = 0  # seconds, as at barriers
    by_cublas: bool = False

    def seconds(self, profile: Profile) -> float:
        traffic, rate = self.bytes / profile.bandwidth, float(getattr(profile, self.unit))
        return max(self.flops / rate + self.stalls * traffic, traffic) + self.waits + LAUNCH


class Work(NamedTuple):
    kernels: tuple[Kernel, ...] = ()
    host: float = 0  # seconds
    peak_bytes: int = 0  # besides what every implementation holds

    @staticmethod
    def of_inductor(*kernels: Kernel, peak_bytes: int = 0) -> "Work":
        return Work(kernels, HOST_KERNEL * len(kernels), peak_bytes)

    @staticmethod
    def of_op(*kernels: Kernel, peak_bytes: int = 0) -> "Work":
        return Work(kernels, HOST_OP + HOST_STEP * len(kernels), peak_bytes)

    def then(self, *others: "Work") -> "Work":
        kernels, hosts, peaks = zip(self, *others, strict=True)
        return Work(sum(kernels, ()), sum(hosts), max(peaks))

    def seconds(self, profile: Profile) -> float:
        """On the GPU."""
        return sum(kernel.seconds(profile) for kernel in self.kernels)


def overlapped(host: float, gpu: float) -> float:
    """The longer of the two. Where they are close, each sometimes waits for the other."""
    return float((host**6 + gpu**6) ** (1 / 6))


def _unit(card: Card, dtype: torch.dtype, fused: bool) -> Unit:
    if dtype != torch.float32:
        return "fused_half" if fused else "half"
    if card.device.tf32:
        return "fused_tf32" if fused else "tf32"
    return "fused_fp32" if fused else "fp32"


def cublas(card: Card, dtype: torch.dtype, rows: int, columns: int, depth: int) -> Kernel:
    traffic = (rows * depth + columns * depth + rows * columns) * dtype.itemsize
    return Kernel(
        traffic,
        2 * round_up(rows, 64) * round_up(columns, 64) * depth,
        _unit(card, dtype, False),
        CUBLAS_STALLS,
        by_cublas=True,
    )


def fused(
    card: Card, dtype: torch.dtype, config: GemmConfig, tiles: float, depth: float, traffic: float, stalls: float
) -> Kernel:
    """`depth` includes the epilogue's worth."""
    flops = 2 * tiles * config.rows * config.columns * depth * FUSED * (SPECIALISED if config.cluster > 1 else 1)
    return Kernel(traffic, flops, _unit(card, dtype, True), stalls)


def effective_depth(config: GemmConfig, depth: int) -> float:
    """Of a product whose tiles sweep wide matrices."""
    return round_up(depth, config.depth) * (1 + DEEP * min(depth / 4096, 2) ** 2)


def in_waves(card: Card, tiles: int) -> int:
    """The tiles that would take as long, with every SM busy to the end."""
    return round_up(tiles, card.device.sm_count)
