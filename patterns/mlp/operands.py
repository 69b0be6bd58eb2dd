"""A linear layer's result, and a formula in one or two of them."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import fx

from ...kernels.formula.expr import Expr
from ...ops._mlp.projection import Layer
from ..core.calls import SAVED
from ..core.candidate import Builder
from ..core.graph import ALL_PRODUCTS, fake, known_equal
from ..core.linear import Linear
from ..core.low_rank import LowRank
from ..core.region import Region
from .adapters import joined


class Operand(NamedTuple):
    """A linear layer's result, or every other column of it, or half of them."""

    product: fx.Node
    linear: Linear
    packing: str | None = None
    part: int = 0
    adapters: tuple[LowRank, ...] = ()

    @property
    def inputs(self) -> list[fx.Node]:
        """But for `x`."""
        return [*self.linear.inputs, *(node for adapter in self.adapters for node in adapter.inputs)]

    @property
    def is_saved(self) -> bool:
        """By a checkpoint's policy."""
        return bool(self.product.meta.get(SAVED))

    @property
    def saved_ops(self) -> set[Any]:
        """As a down projection, or by itself."""
        ours = torch.ops.inductor_ext.sum_of_products.default, torch.ops.inductor_ext.grouped_products.default
        return {*ALL_PRODUCTS, *ours} if self.is_saved else set()

    def unsupported(self) -> str | None:
        return next(filter(None, (adapter.unsupported(self.linear.dtype) for adapter in self.adapters)), None)

    def layer(self, graph: Builder) -> Layer:
        return Layer(*self.linear.parameters(graph), *joined(graph, [self.adapters]))

    @property
    def columns(self) -> Any:
        return fake(self.product).shape[-1]

    @property
    def width(self) -> Any:
        return self.columns // 2 if self.packing else self.columns

    @property
    def rows(self) -> Any:
        return math.prod(fake(self.product).shape[:-1])

    def pairs_with(self, other: "Operand") -> bool:
        if self.packing or other.packing:
            return self == other._replace(part=1 - other.part)
        alike = (self.linear.x, self.linear.dtype) == (other.linear.x, other.linear.dtype)
        alike = alike and self.linear.shares_rows_with(other.linear)
        return alike and self.product is not other.product and known_equal(self.width, other.width)


@dataclass(frozen=True)
class Derived:
    """A tensor with an entry for each of its operands', in their order."""

    formula: Expr
    operands: dict[Operand, Expr]
    vectors: dict[fx.Node, Expr]  # tensors with one value for each column, or one in all
    region: Region

    @property
    def first(self) -> Operand:
        return next(iter(self.operands))

    @property
    def is_bare(self) -> bool:
        """Whether it is a linear layer's result and no more."""
        return list(self.operands.values()) == [self.formula] and not self.first.packing and not self.vectors
