"""Tile shapes for the MLP's GEMMs. They follow from the weights alone, so a new sequence length compiles nothing."""

import torch
from torch import Tensor

from ..gemm.config import GemmConfig, tma_can_multiply, tma_can_read
from ..launch.devices import Device


def _suits_tma(device: Device, *matrices: Tensor) -> bool:
    return device.hopper and matrices[0].dtype != torch.float32 and all(map(tma_can_multiply, matrices))


def forward(device: Device, x: Tensor, weights: list[Tensor]) -> GemmConfig:
    if not _suits_tma(device, x, *weights) or len(set(map(tma_can_read, weights))) > 1:
        return GemmConfig.portable(x.dtype, device, len(weights))._replace(strip=32)
    return GemmConfig.cooperative(device, strip=32)


def backward(device: Device, grad: Tensor, weight: Tensor | None, saved: list[Tensor]) -> GemmConfig:
    if weight is None:
        return GemmConfig.pointwise(64, 128, strip=32, warps=4, programs=4 * device.sm_count)
    if not _suits_tma(device, grad, weight) or not all(map(tma_can_read, saved)):
        return GemmConfig.portable(grad.dtype, device)._replace(strip=32)
    return GemmConfig.cooperative(device, strip=32, inputs=2)
