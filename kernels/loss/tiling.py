"""Tile shapes for the loss's GEMMs, by rule: tuning would cost seconds a shape, and could change results."""

from typing import NamedTuple

import torch

from ..gemm.config import GemmConfig, ends_aligned, tma_can_multiply
from ..launch.devices import Device
from ..sizes import round_up
from .spec import Head, Spec

DEEP = 1536  # From this depth on, ping-pong's small tiles lose more by their loads than hiding a plain epilogue gains.


class Configs(NamedTuple):
    forward: GemmConfig
    stored: GemmConfig  # the same where it stores the products, which can wait for their epilogue in 16 bits
    recomputed: GemmConfig  # the same GEMM in the backward
    gradients: GemmConfig  # of `x` and of the weight
    adapter: GemmConfig  # the same for an adapter's thin factors
    pointwise: GemmConfig  # the pass over stored products


def _hopper_forward(device: Device, spec: Spec, columns: int, depth: int) -> GemmConfig:
    """Further statistics of a whole tile would spill. Sums over rows pass through the little shared memory left."""
    strip = 32 if spec.extras.column_sums else 64 if any(spec.extras) else 128
    if depth >= DEEP * (2 if any(spec.extras) else 1):
        return GemmConfig.cooperative(device, strip if any(spec.extras) or spec.transforms else 256)
    config = GemmConfig.ping_pong(device, strip)
    if spec.logits and columns % 4:  # Narrow stores give a thread many rows to address, and a flat tile half as many.
        return config._replace(rows=64, columns=256, block=64, stages=5)
    return config


def _hopper_recomputed(device: Device, depth: int) -> GemmConfig:
    return GemmConfig.cooperative(device, strip=64) if depth >= DEEP else GemmConfig.ping_pong(device, strip=32)


def _hopper_gradients(device: Device, depth: int) -> GemmConfig:
    """These GEMMs have the head's depth for their width. A tall tile is slower, unless it saves a sixth of the work."""
    tall = 6 * round_up(depth, 128) <= 5 * round_up(depth, 256)
    return GemmConfig.cooperative(device, strip=32 if tall else 64, tall=tall)


def configs(device: Device, head: Head, spec: Spec) -> Configs:
    """The other operands are the workspace's, whose layout always suits."""
    weight = head.weight
    pointwise = GemmConfig.pointwise(16, 512, strip=512, warps=8, programs=16 * device.sm_count)
    splits = head.expand is None or ends_aligned(weight)
    if weight.dtype != torch.float32 and device.hopper and tma_can_multiply(weight) and splits:
        columns, depth = weight.shape
        forward = _hopper_forward(device, spec, columns, depth)
        gradients = (_hopper_gradients(device, it) for it in (depth, head.x.shape[-1] - depth))
        stored = GemmConfig.cooperative(device, 32 if spec.extras.column_sums else 64)
        return Configs(forward, stored, _hopper_recomputed(device, depth), next(gradients), next(gradients), pointwise)
    portable = GemmConfig.portable(weight.dtype, device)
    return Configs(portable, portable, portable, portable, portable, pointwise)
