"""The tensors and constants of the four kernels on residual streams.

Streams are [outer, streams, inner, width], with any strides, and a token is a pair of outer and inner. That covers
streams beside the width, folded into the batch, and before it. What a token has few of is fp32, and [tokens, ...].
"""

from typing import Any, NamedTuple

import torch

from ...launch.plan import Buffer

MOST_STREAMS = 8
MOST_FEATURES = 128  # of the projection


class Spec(NamedTuple):
    dtype: str = ""  # of a combination
    joint: bool = False  # whether a projection and a norm take a token's streams as one row
    exact: bool = False  # whether the program's own projection is in fp32


class Projected(NamedTuple):
    x: Any
    weight: Any  # fp32 [streams, features, width], or [1, features, width] if the streams share it


class Combined(NamedTuple):
    """`out[t] = sum(coefficients[t, s] * x[s] for s in streams) + gates[t] * branch`, for each token."""

    x: Any
    coefficients: Any  # [tokens, outputs, streams]
    branch: Any = None  # [tokens, width]
    gates: Any = None  # [tokens, outputs]


class Upstream(NamedTuple):
    """The gradient of a combination, and the operands that the wanted gradients need."""

    grad: Any
    x: Any = None
    branch: Any = None
    gates: Any = None


class Sources(NamedTuple):
    """All that the streams' gradient comes from: a projection with its sums of squares, and two combinations."""

    x: Any
    weight: Any = None
    grad_products: Any = None  # [tokens, streams, features], or [tokens, 1, features] if they were summed
    grad_squares: Any = None  # likewise, without the features
    first_grad: Any = None
    first_coefficients: Any = None
    second_grad: Any = None
    second_coefficients: Any = None

    @property
    def combinations(self) -> list[tuple[Any, Any]]:
        pairs = (self.first_grad, self.first_coefficients), (self.second_grad, self.second_coefficients)
        return [pair for pair in pairs if pair[0] is not None]


def tokens_in(x: Any) -> Any:
    return x.shape[0] * x.shape[2]


def projection_buffers(given: Projected, spec: Spec) -> list[Buffer]:
    """Each stream's products and its sum of squares."""
    rows = tokens_in(given.x), given.x.shape[1]
    return [Buffer((*rows, given.weight.shape[1]), torch.float32), Buffer(rows, torch.float32)]


def combination_buffers(given: Combined, spec: Spec) -> list[Buffer]:
    outer, _, inner, width = given.x.shape
    return [Buffer((outer, given.coefficients.shape[1], inner, width), getattr(torch, spec.dtype))]


def operand_buffers(given: Upstream, spec: Spec) -> list[Buffer | None]:
    """The gradients of the coefficients, the branch and the gates."""
    tokens, (_, outputs, _, width) = tokens_in(given.grad), given.grad.shape
    return [
        None if given.x is None else Buffer((tokens, outputs, given.x.shape[1]), torch.float32),
        None if given.branch is None else Buffer((tokens, width), given.branch.dtype),
        None if given.branch is None else Buffer((tokens, outputs), torch.float32),
    ]


def gradient_buffers(given: Sources, spec: Spec, of_x: bool, of_weight: bool) -> list[Buffer | None]:
    """The weight's has its features first, as a linear layer's weight does."""
    return [
        Buffer(given.x.shape, given.x.dtype) if of_x else None,
        Buffer((given.weight.shape[1], given.weight.shape[0], given.x.shape[3]), torch.float32) if of_weight else None,
    ]
