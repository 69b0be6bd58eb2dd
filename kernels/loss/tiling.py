"""Tile shapes for the loss's GEMMs, by rule: tuning would cost seconds a shape, and could change results."""

from typing import NamedTuple

import torch

from ..formula.programs import operations_in
from ..gemm import GemmConfig, Tile, tma_can_multiply
from ..launch.devices import Device
from ..sizes import round_up
from .spec import Head, Spec, programs

SHALLOW = 1536  # the depth up to which a fourth stage is worth more than wide stores
# The depths up to which hiding the epilogue gains more than a narrow tile's loads cost: if it is light, and otherwise.
IN_TURNS_IF_LIGHT, IN_TURNS = 640, 1024
# Operations in a transform's program, derivative included, up to which the registers hold a whole tile's epilogue:
# if it stores the exponentials, and if not.
LINEAR, SOFTCAP = 1, 7


class Configs(NamedTuple):
    forward: GemmConfig
    recomputed: GemmConfig  # the same GEMM in the backward
    gradients: GemmConfig  # of `x` and of the weight
    pointwise: GemmConfig  # the pass over stored products


def _hopper_forward(wide: GemmConfig, head: Head, spec: Spec) -> GemmConfig:
    depth, plain, extras = head.weight.shape[1], head.bias is None and head.scalars is None, any(spec.extras)
    if spec.logits or extras:  # They pass through shared memory too.
        return wide._replace(store_bytes=128) if depth <= SHALLOW and not extras else wide._replace(stages=3)
    # Two programs share an SM, so one's epilogue runs under the other's product.
    in_turns = wide._replace(tile=Tile(128, 128, 64), warps=4, stages=3, programs=2 * wide.programs, store_bytes=128)
    if plain and len(operations_in(programs(head, spec).transform)) <= (LINEAR if spec.stores else SOFTCAP):
        whole = wide._replace(stages=3, store_bytes=512, strip=256)
        return in_turns if depth <= (IN_TURNS if spec.stores else IN_TURNS_IF_LIGHT) else whole
    return in_turns if depth <= IN_TURNS and not spec.stores else wide


def _hopper_gradients(wide: GemmConfig, depth: int) -> GemmConfig:
    """These GEMMs have the head's depth for their width. A tall tile is slower, unless it saves a sixth of the work."""
    tall = 6 * round_up(depth, 128) <= 5 * round_up(depth, 256)
    return wide._replace(tile=Tile(256, 128, 64), store_bytes=128) if tall else wide


def configs(device: Device, head: Head, spec: Spec) -> Configs:
    """The other operands are the workspace's, whose layout always suits."""
    weight = head.weight
    pointwise = GemmConfig(Tile(16, 512, 1), warps=8, stages=1, programs=16 * device.sm_count, tma=False, strip=512)
    if weight.dtype != torch.float32 and device.hopper and tma_can_multiply(weight):
        wide = GemmConfig.wide(device)
        return Configs(_hopper_forward(wide, head, spec), wide, _hopper_gradients(wide, weight.shape[1]), pointwise)
    portable = GemmConfig.portable(weight.dtype, device)
    return Configs(portable, portable, portable, pointwise)
