"""What the experts' ops compute. Rows are sorted by expert, and `ends` is where each one's stop, in int32.

With indices, also int32, the rows are gathered from a matrix, and a negative one gives zeros. Rows after the last end
are not read, and not written. Weights are [experts, columns, depth], with any strides.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...launch.plan import Buffer
from ...sizes import ceil_div
from ..spec import Results, Spec, saved_shape

DOTTED = 32  # columns, for which the backward leaves one sum


class Rows(NamedTuple):
    matrix: Tensor
    indices: Tensor | None

    @property
    def length(self) -> Any:
        return (self.matrix if self.indices is None else self.indices).shape[0]


class Up(NamedTuple):
    ends: Tensor
    weight: Tensor
    other_weight: Tensor | None = None
    bias: Tensor | None = None  # a table, with the weight's columns
    other_bias: Tensor | None = None
    bias_rows: Tensor | None = None  # int32: for each row, its own of the tables
    vectors: Tensor | None = None

    @property
    def weights(self) -> list[Tensor]:
        return [self.weight] if self.other_weight is None else [self.weight, self.other_weight]


class Down(NamedTuple):
    """The rows are the gradient of `(scale * hidden) @ weight.T`."""

    ends: Tensor
    weight: Tensor
    saved: Tensor
    vectors: Tensor | None
    scale: Tensor | None  # fp32, for each row


class Wanted(NamedTuple):
    hidden: bool
    dots: bool
    zeros: bool  # for the operands' gradients, after the last end


class Gradients(NamedTuple):
    packed: Any  # of the operands
    hidden: Any  # computed again, and scaled
    dots: Any  # partial sums of the scale's gradient


class Terms(NamedTuple):
    """Of `x @ weight.T + other_x @ other_weight.T`."""

    x: Tensor
    ends: Tensor
    weight: Tensor
    other_x: Tensor | None = None
    other_weight: Tensor | None = None

    @property
    def pairs(self) -> list[tuple[Tensor, Tensor]]:
        both = self.other_x is not None and self.other_weight is not None
        return [(self.x, self.weight), *[(self.other_x, self.other_weight)] * both]  # type: ignore[list-item]


class Factors(NamedTuple):
    """Of `left.T @ right` for each expert. At most one is gathered."""

    left: Tensor
    left_index: Tensor | None
    right: Tensor
    right_index: Tensor | None
    ends: Tensor

    @property
    def sides(self) -> tuple[Rows, Rows]:
        return Rows(*self[:2]), Rows(*self[2:4])


def result_buffers(x: Rows, up: Up, spec: Spec, save: bool) -> Results:
    width, dtype = spec.width(up.weight), x.matrix.dtype
    return Results(
        Buffer((x.length, width), dtype), Buffer(saved_shape(x.length, width, spec), dtype) if save else None
    )


def gradient_buffers(grad: Rows, down: Down, spec: Spec, wanted: Wanted) -> Gradients:
    width, dtype = down.weight.shape[2], down.saved.dtype
    return Gradients(
        Buffer(down.saved.shape, dtype),
        Buffer((grad.length, width), dtype) if wanted.hidden else None,
        Buffer((ceil_div(width, DOTTED), grad.length), torch.float32) if wanted.dots else None,
    )


def sum_buffers(terms: Terms) -> list[Buffer]:
    return [Buffer((terms.x.shape[0], terms.weight.shape[1]), terms.x.dtype)]


def weight_buffers(factors: Factors) -> list[Buffer]:
    return [Buffer((factors.ends.shape[0], factors.left.shape[1], factors.right.shape[1]), factors.left.dtype)]
