"""A low-rank adapter in the trace, and the tensors that the ops take for it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx

from ...ops._mlp.adapters import Adapter
from ..core.candidate import Builder
from ..core.graph import fake, name_of_dtype, size_hint
from ..core.linear import Linear

Scale = tuple[Any, ...]  # factors, which may be symbolic


def depth_of(linear: Linear) -> int:
    return size_hint(fake(linear.x).shape[-1]) or 0


@dataclass(frozen=True, eq=False)
class LowRank:
    expand: Linear  # LoRA's B
    scale: Scale
    reduce: Linear | None = None  # LoRA's A, if it reads the base's own input, and nothing else reads its result

    def times(self, scale: Scale) -> "LowRank":
        return replace(self, scale=(*self.scale, *scale))

    @property
    def inputs(self) -> list[fx.Node]:
        return [self.expand.weight, self.expand.x if self.reduce is None else self.reduce.weight]

    @property
    def saved_inputs(self) -> list[fx.Node]:
        """Adapters share their products, so what one of them needs is read of all."""
        return [node for node in self.expand.unsaved_factors if node in self.inputs]

    def unsupported(self, base: torch.dtype) -> str | None:
        dtype = self.expand.dtype
        if self.expand.bias is not None:
            return "an adapter has a bias of its own"
        if dtype != base and (dtype, base) != (torch.float32, torch.bfloat16):
            return f"an adapter computes in {name_of_dtype(dtype)}, and its layer in {name_of_dtype(base)}"
        if dtype == torch.float16 and not all(isinstance(it, int | float) and abs(it) >= 1 for it in self.scale):
            return "an adapter's scale may be below 1, and in float16 its gradient could overflow before it is scaled"
        return None

    def expansion(self, graph: Builder) -> Tensor:
        weight, _ = self.expand.parameters(graph)
        for factor in self.scale:
            weight = weight * (factor if isinstance(factor, int | float) else graph.scalar(factor))
        return weight

    def given(self, graph: Builder) -> Tensor:
        return self.expand.input(graph).reshape(-1, graph.number(fake(self.expand.x).shape[-1]))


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
