"""From tokens to rows that are sorted by expert, and back. Inductor fuses these passes with their neighbours."""

from typing import Any, NamedTuple

import torch
from torch import Tensor


class Routing(NamedTuple):
    """Each token has as many choices. Row `i` is choice `order[i]` of them all, so `order` is a permutation."""

    order: Any = None
    masked_inputs: Any = None  # bool, for each row: whether it is zeros instead of its token
    masked_outputs: Any = None  # and whether its result is
    weights: Any = None  # of each row's result


class Choices:
    """One side of the experts, where rows stand for tokens."""

    def __init__(self, order: Tensor, tokens: int, ends: Tensor, masked: Tensor | None) -> None:
        rows = torch.arange(order.shape[0], device=order.device)  # Inductor would multiply an int32 index in 32 bits.
        self.used = rows < ends[-1] if masked is None else (rows < ends[-1]) & ~masked
        self.index = torch.where(self.used, (order // (order.shape[0] // tokens)).int(), -1)  # each row's token
        self.rows = torch.empty_like(rows).index_put((order,), rows).view(tokens, -1)  # each token's rows

    def of_tokens(self, values: Tensor) -> Tensor:
        """[tokens, choices, ...], with zeros for rows that are not used, which may hold anything."""
        used = self.used[self.rows]
        return torch.where(used if values.ndim == 1 else used[..., None], values[self.rows], 0)

    def summed(self, values: Tensor, weights: Tensor | None = None) -> Tensor:
        """In fp32, and in the order of the choices. Inductor would take a sum of eight or more for a reduction."""
        first, *others = self.of_tokens(values.float() * (1 if weights is None else weights[:, None])).unbind(1)
        return sum(others, first)
