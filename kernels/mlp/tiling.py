"""Tile shapes for the MLP's GEMMs. They follow from the weights alone, so a new sequence length compiles nothing."""

import torch
from torch import Tensor

from ..gemm import Plan, tma_can_multiply
from ..launch import devices
from ..loss.tiling import precision

SHALLOW = 1024  # the depth up to which an epilogue, but for a stack's, needs another program's product to hide under
VERY_SHALLOW = 640  # the depth up to which the backward is bound by memory


def _portable(like: Tensor, processors: int) -> Plan:
    if like.dtype == torch.float32:
        return Plan((64, 64, 32), 4, 3, 4 * processors, False, precision(like), strip=32)
    return Plan((128, 128, 32), 8, 3, 2 * processors, tma=False, strip=32)


def suits_tma(*matrices: Tensor) -> bool:
    hopper = devices.hardware(matrices[0].device).hopper
    return hopper and matrices[0].dtype != torch.float32 and all(map(tma_can_multiply, matrices))


def forward(x: Tensor, weights: list[Tensor], stacked: bool) -> Plan:
    processors = devices.hardware(x.device).processors
    if not suits_tma(x, *weights):
        return _portable(x, processors)
    in_turns = Plan((128, 128, 64), 8, 3, 2 * processors, tma=True, store_bytes=128, strip=64, registers=128)
    if len(weights) == 2 and not stacked:  # Flattened, a loop with two accumulators waits for every product.
        return in_turns._replace(warps=4, flatten=False, registers=None)
    if x.shape[1] <= SHALLOW and not stacked:
        return in_turns
    return Plan((128, 256, 64), 8, 4, processors, tma=True, store_bytes=256)


def backward(grad: Tensor, weight: Tensor | None, sums: bool) -> tuple[Plan, int]:
    """Also how many strips of the saved operands to read ahead."""
    processors = devices.hardware(grad.device).processors
    if weight is None:
        return Plan((64, 128, 1), 4, 1, 4 * processors, tma=False, strip=32), 1
    if not suits_tma(grad, weight):
        return _portable(grad, processors), 1
    if grad.shape[1] <= VERY_SHALLOW:
        return Plan((64, 128, 64), 4, 4, 2 * processors, tma=True, strip=32), 3
    if grad.shape[1] <= SHALLOW:  # Narrow strips spill less, but the warps meet for each strip's sums.
        return Plan((128, 128, 64), 8, 3, 2 * processors, tma=True, strip=32 if sums else 16, registers=128), 1
    return Plan((128, 256, 64), 8, 4, processors, tma=True, strip=32), 2
