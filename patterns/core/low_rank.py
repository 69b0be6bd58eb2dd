"""A low-rank adapter in the trace: a thin product that is scaled, and added to a linear layer's."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx

from ...kernels.formula.expr import Expr
from .candidate import Builder
from .graph import fake, name_of_dtype, size_hint
from .linear import Linear

HIGHEST_RANK = 512  # A deeper product hides the writing of its result.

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


def is_thin(term: Linear, base: Linear, columns: Any) -> bool:
    return 0 < depth_of(term) <= min(HIGHEST_RANK, depth_of(base) // 2, (size_hint(columns) or 0) - 1)


def scales_in(formula: Expr, numbers: Mapping[Expr, Any]) -> dict[Expr, Scale] | None:
    """If a formula is a sum of distinct variables, each times some numbers."""
    if formula.op == "variable":
        return None if formula in numbers else {formula: ()}
    if formula.op in ("add", "sub"):
        left, right = (scales_in(part, numbers) for part in formula.args)
        if left is None or right is None or left.keys() & right.keys():
            return None
        return left | {name: (*scale, *[-1] * (formula.op == "sub")) for name, scale in right.items()}
    factor: Any = None
    if formula.op == "neg":
        factor, term = -1, formula.args[0]
    elif formula.op == "div" and formula.args[1].value:
        factor, term = 1 / formula.args[1].value, formula.args[0]
    elif formula.op == "mul":
        number, term = sorted(formula.args, key=lambda part: part.value is None and part not in numbers)
        factor = numbers.get(number, number.value)
    terms = None if factor is None else scales_in(term, numbers)
    return terms and {name: (*scale, factor) for name, scale in terms.items()}
