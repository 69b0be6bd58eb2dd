"""When the fused loss pays."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..kernels import runtime
from .base import Region

CROWDED = 4  # Logits that take this fraction of the card's memory: stock holds up to three tensors of their size.


class Work(NamedTuple):
    weight: Tensor
    dtype: torch.dtype
    sizes: tuple[Any, Any, Any]  # rows, columns, depth
    gradients: int | None  # GEMMs in the backward, or None without one
    recomputes: str | None  # why the backward recomputes the logits
    second_pass: bool
    curved: bool
    writes_logits: bool
    returned: bool


def crowds_memory(work: Work, budget: int | None, region: Region) -> bool:
    limit = runtime.hardware(work.weight.device).memory // CROWDED
    rows, columns, _ = work.sizes
    return region.assume(rows * columns * work.dtype.itemsize > min(limit, budget or limit))


def slower_than_stock(work: Work, region: Region) -> str | None:
    return None
