"""The tensors that the ops take for a layer's adapters."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...ops._mlp.adapters import Adapter
from ..core.candidate import Builder
from ..core.low_rank import LowRank


def joined(graph: Builder, layers: Sequence[Sequence[LowRank]]) -> Adapter:
    """One for all adapters of one or two layers of an input. Each layer has zeros for the other's ranks."""
    adapters = sorted((it for layer in layers for it in layer), key=lambda it: it.reduce is None)
    if not adapters:
        return Adapter()
    dtype = max((it.expand.dtype for it in adapters), key=lambda dtype: dtype.itemsize)

    def side_by_side(parts: list[Tensor], dim: int) -> Tensor | None:
        parts = [part.to(dtype) for part in parts]
        return torch.cat(parts, dim) if len(parts) > 1 else next(iter(parts), None)

    weights = {it: it.expansion(graph) for it in adapters}
    blocks: list[Any] = [
        side_by_side([weight if it in layer else torch.zeros_like(weight) for it, weight in weights.items()], 1)
        for layer in layers
    ]
    return Adapter(
        reduce=side_by_side([it.reduce.parameters(graph)[0] for it in adapters if it.reduce], 0),
        given=side_by_side([it.given(graph) for it in adapters if not it.reduce], 1),
        expand=side_by_side(blocks, 0),
    )
