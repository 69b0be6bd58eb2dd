"""Tile shapes for the MLP's GEMMs. They follow from the weights alone, so a new sequence length compiles nothing."""

import torch
from torch import Tensor

from ..gemm import GemmConfig, Tile, tma_can_multiply
from ..launch.devices import Device

SHALLOW = 1024  # the depth up to which an epilogue, but for a stack's, needs another program's product to hide under
VERY_SHALLOW = 640  # the depth up to which the backward is bound by memory


def suits_tma(device: Device, *matrices: Tensor) -> bool:
    return device.hopper and matrices[0].dtype != torch.float32 and all(map(tma_can_multiply, matrices))


def _two_to_an_sm(device: Device) -> GemmConfig:
    return GemmConfig(Tile(128, 128, 64), 8, 3, 2 * device.sm_count, tma=True, store_bytes=128, strip=64, registers=128)


def forward(device: Device, x: Tensor, weights: list[Tensor], stacked: bool) -> GemmConfig:
    if not suits_tma(device, x, *weights):
        return GemmConfig.portable(x.dtype, device, len(weights))._replace(strip=32)
    if len(weights) == 2 and not stacked:  # Flattened, a loop with two accumulators waits for every product.
        return _two_to_an_sm(device)._replace(warps=4, flatten=False, registers=None)
    return _two_to_an_sm(device) if x.shape[1] <= SHALLOW and not stacked else GemmConfig.wide(device)


def backward(device: Device, grad: Tensor, weight: Tensor | None, sums: bool) -> tuple[GemmConfig, int]:
    """Also how many strips of the saved operands to read ahead."""
    if weight is None:
        return GemmConfig(Tile(64, 128, 1), warps=4, stages=1, programs=4 * device.sm_count, tma=False, strip=32), 1
    if not suits_tma(device, grad, weight):
        return GemmConfig.portable(grad.dtype, device)._replace(strip=32), 1
    if grad.shape[1] <= VERY_SHALLOW:
        return GemmConfig(Tile(64, 128, 64), warps=4, stages=4, programs=2 * device.sm_count, tma=True, strip=32), 3
    if grad.shape[1] <= SHALLOW:  # Narrow strips spill less, but the warps wait for each other at each strip's sums.
        return _two_to_an_sm(device)._replace(strip=32 if sums else 16), 1
    return GemmConfig.wide(device)._replace(strip=32), 2
