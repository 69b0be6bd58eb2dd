"""Tile shapes for the loss's GEMMs, by rule: tuning would cost seconds a shape, and could change results."""

from typing import NamedTuple

import torch

from ..formula.programs import operations_in
from ..gemm import Plan, tma_can_multiply
from ..launch import devices
from .spec import Head, Recipe, programs
from .workspace import round_up

SHALLOW = 1536  # the depth up to which a fourth stage is worth more than wide stores
# The depths up to which hiding the epilogue gains more than a narrow tile's loads cost: if it is light, and otherwise.
IN_TURNS_IF_LIGHT, IN_TURNS = 640, 1024
# Operations in a transform's program, derivative included, up to which the registers hold a whole tile's epilogue:
# if it stores the exponentials, and if not.
LINEAR, SOFTCAP = 1, 7


class Plans(NamedTuple):
    forward: Plan
    recomputed: Plan  # the same GEMM in the backward
    grad_x: Plan
    grad_weight: Plan
    pointwise: Plan  # the pass over stored products


def _hopper_forward(wide: Plan, head: Head, recipe: Recipe) -> Plan:
    depth, plain = head.weight.shape[1], head.bias is None and head.scalars is None
    if recipe.logits or recipe.extras:  # They pass through shared memory too.
        return wide._replace(store_bytes=128) if depth <= SHALLOW and not recipe.extras else wide._replace(stages=3)
    # Two programs share a processor, so one's epilogue runs under the other's product.
    in_turns = Plan((128, 128, 64), 4, 3, 2 * wide.programs, tma=True, store_bytes=128)
    if plain and len(operations_in(programs(head, recipe).transform)) <= (LINEAR if recipe.objective else SOFTCAP):
        whole = wide._replace(stages=3, store_bytes=512, strip=256)
        return in_turns if depth <= (IN_TURNS if recipe.objective else IN_TURNS_IF_LIGHT) else whole
    return in_turns if depth <= IN_TURNS and not recipe.objective else wide


def _hopper_gradients(wide: Plan, depth: int) -> tuple[Plan, Plan]:
    """These GEMMs have the head's depth for their width. A tall tile is slower, unless it saves a sixth of the work."""
    if 6 * round_up(depth, 128) <= 5 * round_up(depth, 256):
        tall = wide._replace(tile=(256, 128, 64), store_bytes=128)
        return tall, tall
    return wide._replace(stages=3), wide


def precision(operand: torch.Tensor) -> str:
    # This attribute reflects `torch.set_float32_matmul_precision` as well, and unlike its getter never raises.
    allowed = operand.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return "tf32" if allowed and devices.actual(operand.device).type == "cuda" else "ieee"


def plans(head: Head, recipe: Recipe) -> Plans:
    """The other operands are the workspace's, whose layout always suits."""
    weight, device = head.weight, devices.hardware(head.weight.device)
    pointwise = Plan((16, 512, 1), 8, 1, 16 * device.processors, tma=False, strip=512)
    if weight.dtype == torch.float32:
        plan = Plan((64, 64, 32), 4, 3, 4 * device.processors, False, precision(weight), strip=64)
    elif device.hopper and tma_can_multiply(weight):
        wide = Plan((128, 256, 64), 8, 4, device.processors, tma=True, store_bytes=256)
        return Plans(_hopper_forward(wide, head, recipe), wide, *_hopper_gradients(wide, weight.shape[1]), pointwise)
    else:
        plan = Plan((128, 128, 32), 8, 3, 2 * device.processors, tma=False)
    return Plans(plan, plan, plan, plan, pointwise)
