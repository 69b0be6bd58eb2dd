"""What the MLP's ops compute: `hidden = formula(a, b, v0, ...)`, where `a` and `b` are projections of `x`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..formula.activations import Programs, programs_of
from ..launch.plan import Buffer
from ..sizes import ceil_div

# Where `a` and `b` come from: there is only `a`, each has a weight, or they share one's rows.
PACKINGS = ("single", "separate", "halves", "interleaved")
SUMMED_ROWS = 16  # A warp has so many. The backward leaves their sum, for the gradients of biases and vectors.
WORD = 32  # columns whose bits of a dropout's mask share an int32. A strip has as many.


class Spec(NamedTuple):
    packing: str
    formula: str

    @property
    def operands(self) -> int:
        return 1 if self.packing == "single" else 2

    @property
    def packed(self) -> bool:
        return self.packing in ("halves", "interleaved")

    @property
    def interleaved(self) -> bool:
        return self.packing == "interleaved"

    def width(self, weight: Tensor) -> Any:
        """Of `a`."""
        return weight.shape[-2] // 2 if self.packed else weight.shape[-2]

    def unpack(self, both: Tensor, dim: int) -> tuple[Tensor, ...]:
        """The parts of a tensor that has all operands along `dim`: side by side, unless they are interleaved."""
        if self.interleaved:
            return both.unflatten(dim, (both.shape[dim] // 2, 2)).unbind(dim + 1)  # type: ignore[no-any-return]
        return both.tensor_split(self.operands, dim)

    def pack(self, parts: Tensor, dim: int) -> Tensor:
        """The inverse of `unpack`, for parts that are stacked along `dim`."""
        return (parts.transpose(dim, dim + 1) if self.interleaved else parts).flatten(dim, dim + 1)

    def programs(self, dtype: torch.dtype, vectors: Tensor | None) -> Programs:
        return programs_of(self.formula, dtype != torch.float32, self.operands, 0 if vectors is None else len(vectors))


class Up(NamedTuple):
    """The forward's tensors."""

    x: Tensor  # [rows, depth]
    weight: Tensor  # [width, depth], or twice the rows if it is packed
    bias: Tensor | None = None
    other_weight: Tensor | None = None  # `b`'s, if it is separate
    other_bias: Tensor | None = None
    vectors: Tensor | None = None  # fp32, [vectors, width]: the formula's v0, v1, ... for each column
    kept: Tensor | None = None  # [rows, words]: the entries of `hidden` that a dropout keeps, lowest bit first
    low: Tensor | None = None  # [rows, rank]: `low @ expand.T` is added to the projections
    expand: Tensor | None = None  # a row for each of the weights'

    def parts(self, spec: Spec) -> tuple[list[Tensor], list[Tensor | None]]:
        """A weight and a bias for each operand."""
        if spec.packed:
            biases = [None, None] if self.bias is None else spec.unpack(self.bias, 0)
            return list(spec.unpack(self.weight, 0)), list(biases)
        if self.other_weight is None:
            return [self.weight], [self.bias]
        return [self.weight, self.other_weight], [self.bias, self.other_bias]


class Down(NamedTuple):
    """The backward's tensors."""

    grad: Tensor  # of the down projection's result, or without a weight of `hidden`
    weight: Tensor | None  # [outputs, width]
    saved: Tensor
    vectors: Tensor | None
    kept: Tensor | None = None
    low: Tensor | None = None  # [rows, rank]: `low @ reduce` is added to `grad @ weight`
    reduce: Tensor | None = None

    @property
    def width(self) -> Any:
        return (self.grad if self.weight is None else self.weight).shape[1]


class Terms(NamedTuple):
    """Of `x @ weight.T + other_x @ other_weight.T + low @ expand.T + bias`."""

    x: Tensor
    weight: Tensor
    other_x: Tensor | None = None
    other_weight: Tensor | None = None
    low: Tensor | None = None
    expand: Tensor | None = None
    bias: Tensor | None = None

    @property
    def pairs(self) -> list[tuple[Tensor, Tensor]]:
        return [(left, right) for left, right in (self[:2], self[2:4], self[4:6]) if left is not None]  # type: ignore[misc]


class Results(NamedTuple):
    hidden: Any
    saved: Any  # the operands, side by side


class Gradients(NamedTuple):
    packed: Any  # of the operands
    hidden: Any  # computed again
    sums: Any  # partial ones, of every variable's gradient


def saved_shape(rows: Any, width: Any, spec: Spec) -> tuple[Any, Any]:
    return rows, spec.operands * width


def result_buffers(up: Up, spec: Spec, save: bool) -> Results:
    rows, width, dtype = up.x.shape[0], spec.width(up.weight), up.x.dtype
    return Results(Buffer((rows, width), dtype), Buffer(saved_shape(rows, width, spec), dtype) if save else None)


def sum_buffers(terms: Terms) -> list[Buffer]:
    return [Buffer((terms.x.shape[0], terms.weight.shape[0]), terms.x.dtype)]


def gradient_buffers(down: Down, spec: Spec, hidden: bool, sums: bool) -> Gradients:
    rows, width, dtype = down.grad.shape[0], down.width, down.saved.dtype
    variables = spec.operands + (0 if down.vectors is None else down.vectors.shape[0])
    return Gradients(
        Buffer((rows, spec.operands * width), dtype),
        Buffer((rows, width), dtype) if hidden else None,
        Buffer((ceil_div(rows, SUMMED_ROWS), variables, width), torch.float32) if sums else None,
    )
