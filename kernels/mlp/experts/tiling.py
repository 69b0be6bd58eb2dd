"""Tile shapes for the experts' GEMMs."""

from torch import Tensor

from ...gemm.config import GemmConfig, ends_aligned, tma_can_read
from ...launch.arguments import WINDOWED_BYTES
from ...launch.devices import Device
from ..tiling import suits_tma
from .spec import DOTTED, Rows


def _suits(device: Device, by_rows: list[Tensor], weights: list[Tensor]) -> bool:
    """A ragged matrix must lie by rows, and so does a result."""
    whole = all(tma_can_read(matrix) and ends_aligned(matrix) for matrix in by_rows)
    return whole and suits_tma(device, *by_rows, *weights) and len(set(map(tma_can_read, weights))) <= 1


def _is_too_small(rows: Rows) -> bool:
    return rows.indices is None and rows.matrix.nbytes < WINDOWED_BYTES


def _gathering(config: GemmConfig, warps: int, *operands: Rows) -> GemmConfig:
    return config._replace(gatherers=warps) if any(rows.indices is not None for rows in operands) else config


def forward(device: Device, x: Rows, weights: list[Tensor], outputs: list[Tensor], paired: bool) -> GemmConfig:
    if not _suits(device, [x.matrix, *outputs], weights):
        return GemmConfig.portable(x.matrix.dtype, device, len(weights))._replace(strip=32)
    config = GemmConfig.cooperative(device, strip=32)
    return _gathering(config._replace(strip=64) if paired else config, 4, x)


def backward(device: Device, grad: Rows, weight: Tensor, saved: list[Tensor]) -> GemmConfig:
    if not _suits(device, [grad.matrix, *saved], [weight]):
        return GemmConfig.portable(weight.dtype, device)._replace(strip=DOTTED)
    config = GemmConfig.cooperative(device, strip=DOTTED, inputs=2)
    return _gathering(config, 2, grad)  # The other two warps load the saved operands.


def sum_of_products(device: Device, by_rows: list[Tensor], weights: list[Tensor]) -> GemmConfig:
    if not _suits(device, by_rows, weights):
        return GemmConfig.portable(weights[0].dtype, device)._replace(strip=32)
    return GemmConfig.cooperative(device, strip=64)


def weight_gradient(device: Device, left: Rows, right: Rows) -> GemmConfig:
    """A gathered operand gets a tile's shorter side, since a cluster cannot share it."""
    if not _suits(device, [left.matrix, right.matrix], []) or any(map(_is_too_small, (left, right))):
        return GemmConfig.portable(left.matrix.dtype, device)._replace(strip=32)
    tall = right.indices is not None
    return _gathering(GemmConfig.cooperative(device, strip=32 if tall else 64, tall=tall), 4, left, right)
