"""The thin products of a low-rank adapter. They stay cuBLAS's: only those with a wide result are folded."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

_BFLOAT16_BITS = -1 << 16  # of an fp32 number


def _in_bfloat16(matrix: Tensor) -> Tensor:
    """Three matrices side by side, whose sum is the fp32 one. Inductor would skip a cast there and back."""
    parts = []
    for _ in range(3):
        parts.append((matrix.view(torch.int32) & _BFLOAT16_BITS).view(torch.float32))
        matrix = torch.where(matrix.isfinite(), matrix - parts[-1], 0.0)
    return torch.cat(parts, 1).bfloat16()


def thin_product(wide: Tensor, thin: Tensor) -> Tensor:
    """In the dtype of `thin`. If that is fp32 and the other's is bf16, the wide one is still read as it is."""
    if wide.dtype == thin.dtype:
        return wide @ thin
    parts = _in_bfloat16(thin)
    products = torch.mm(wide, parts, out_dtype=thin.dtype) if wide.is_cuda else wide.float() @ parts.float()
    return products.view(wide.shape[0], 3, thin.shape[1]).sum(1)


class Adapter(NamedTuple):
    """It adds `cat([x @ reduce.T, given], 1) @ expand.T` to a projection of `x`. All three have one dtype."""

    reduce: Any = None  # LoRA's A
    given: Any = None  # [rows, rank], of another input than `x`, as after dropout
    expand: Any = None  # LoRA's B, with its scale. Without it there is no adapter.

    def low(self, x: Tensor) -> Tensor | None:
        if self.reduce is None:
            return self.given  # type: ignore[no-any-return]
        own = thin_product(x, self.reduce.t())
        return own if self.given is None else torch.cat([own, self.given], 1)

    def addend(self, low: Tensor | None, dtype: torch.dtype) -> tuple[Any, Any]:
        """Of the projection."""
        return (None, None) if low is None else (low.to(dtype), self.expand.to(dtype))


class AdapterGradient:
    """For a gradient of the projection. What is not read of it, AOTAutograd removes."""

    def __init__(self, adapter: Adapter, grad: Tensor) -> None:
        self._adapter, self._grad, self._own, self._given = adapter, grad, None, None
        if adapter.expand is not None:
            rank, low = 0 if adapter.reduce is None else adapter.reduce.shape[0], thin_product(grad, adapter.expand)
            self._own, self._given = low[:, :rank] if rank else None, low[:, rank:]

    @property
    def addend(self) -> tuple[Any, Any]:
        """`left @ right` is the adapter's share of the gradient of `x`."""
        dtype = self._grad.dtype
        return (None, None) if self._own is None else (self._own.to(dtype), self._adapter.reduce.to(dtype))

    def of_factors(self, x: Tensor, low: Any, needed: Adapter) -> Adapter:
        reduce = None
        if needed.reduce and self._own is not None:
            reduce = self._own.t() @ x if self._own.dtype == x.dtype else thin_product(x.t(), self._own).t()
        expand = thin_product(self._grad.t(), low) if needed.expand else None
        return Adapter(reduce, self._given if needed.given else None, expand)
