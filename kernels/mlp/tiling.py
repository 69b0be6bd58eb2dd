"""Tile shapes for the MLP's GEMMs. They follow from the weights alone, so a new sequence length compiles nothing."""

import torch
from torch import Tensor

from ..gemm.config import GemmConfig, tma_can_multiply, tma_can_read
from ..launch.devices import Device
from ..sizes import round_up
from .spec import Terms

ADDING_DEPTH = 430  # A product of this depth takes as long as reading its result and writing it again.
CUBLAS_WASTE = 1.06  # Its last wave of tiles is partial too.
SHALLOW = 2048  # Up to this depth, a product is too short to hide an epilogue that also sums over rows.


def suits_tma(device: Device, *matrices: Tensor) -> bool:
    return device.hopper and matrices[0].dtype != torch.float32 and all(map(tma_can_multiply, matrices))


def forward(device: Device, x: Tensor, weights: list[Tensor]) -> GemmConfig:
    if not suits_tma(device, x, *weights) or len(set(map(tma_can_read, weights))) > 1:
        return GemmConfig.portable(x.dtype, device, len(weights))._replace(strip=32)
    return GemmConfig.cooperative(device, strip=32)


def sum_of_products(device: Device, terms: Terms) -> GemmConfig | None:
    """None where cuBLAS is faster, with its tiles of many shapes, though it adds each product to the result."""
    pairs, (rows, columns) = terms.pairs, (len(terms.x), len(terms.weight))
    if not suits_tma(device, terms.x, terms.weight) or not rows * columns:
        return None
    config, depth = GemmConfig.cooperative(device, strip=64), sum(left.shape[1] for left, _ in pairs)
    computed = round_up(config.tiles(rows, columns), config.programs) * config.rows * config.columns
    by_cublas = rows * columns * (depth * CUBLAS_WASTE + ADDING_DEPTH * (len(pairs) - 1))
    return config if computed * depth <= by_cublas else None


def backward(device: Device, grad: Tensor, weight: Tensor | None, saved: list[Tensor], sums: bool) -> GemmConfig:
    if weight is None:
        return GemmConfig.pointwise(64, 128, strip=32, warps=4, programs=4 * device.sm_count)
    if not suits_tma(device, grad, weight) or not all(map(tma_can_read, saved)):
        return GemmConfig.portable(grad.dtype, device)._replace(strip=32)
    config = GemmConfig.cooperative(device, strip=32, inputs=2)
    return config._replace(stages=3, buffers=4, input_stages=3) if sums and grad.shape[1] <= SHALLOW else config
