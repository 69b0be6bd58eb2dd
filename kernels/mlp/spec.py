"""What the MLP's ops compute: `hidden = formula(a, b, v0, ...)`, where `a` and `b` are projections of `x`."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..formula.activations import Programs, programs_of
from ..launch.plan import allocate
from ..version import stamped, unstamped

# Where `a` and `b` come from: there is only `a`, each has a weight, or they share one's rows.
PACKINGS = ("single", "separate", "halves", "interleaved")
PADDING = 128  # What is saved has whole tiles, so that no access to it needs a mask.
SUMMED_ROWS = 64  # The backward leaves a sum over each so many rows, for the gradients of biases and vectors.


class Recipe(NamedTuple):
    """The ops' constants. An op's argument cannot be a record, so they travel as one string."""

    packing: str
    formula: str

    def encode(self) -> str:
        return stamped(f"{self.packing}: {self.formula}")

    @property
    def operands(self) -> int:
        return 1 if self.packing == "single" else 2

    @property
    def packed(self) -> bool:
        return self.packing in ("halves", "interleaved")

    def width(self, weight: Tensor) -> Any:
        """Of `a`."""
        return weight.shape[0] // 2 if self.packed else weight.shape[0]

    def unpack(self, both: Tensor, dim: int) -> tuple[Tensor, ...]:
        """The parts of a tensor that has all operands along `dim`: side by side, unless they are interleaved."""
        if self.packing == "interleaved":
            return both.unflatten(dim, (both.shape[dim] // 2, 2)).unbind(dim + 1)  # type: ignore[no-any-return]
        return both.tensor_split(self.operands, dim)

    def pack(self, parts: Tensor, dim: int) -> Tensor:
        """The inverse of `unpack`, for parts that are stacked along `dim`."""
        return (parts.transpose(dim, dim + 1) if self.packing == "interleaved" else parts).flatten(dim, dim + 1)

    def programs(self, dtype: torch.dtype, vectors: Tensor | None) -> Programs:
        return programs_of(self.formula, dtype != torch.float32, self.operands, 0 if vectors is None else len(vectors))


@functools.cache
def decode(text: str) -> Recipe:
    packing, _, formula = unstamped(text).partition(": ")
    if packing not in PACKINGS:
        raise ValueError(f"a recipe begins with one of {', '.join(PACKINGS)}, not {packing!r}")
    return Recipe(packing, formula)


class Up(NamedTuple):
    """The forward's tensors."""

    x: Tensor  # [rows, depth]
    weight: Tensor  # [width, depth], or twice the rows if it is packed
    bias: Tensor | None = None
    other_weight: Tensor | None = None  # `b`'s, if it is separate
    other_bias: Tensor | None = None
    vectors: Tensor | None = None  # fp32, [vectors, width]: the formula's v0, v1, ... for each column

    def parts(self, recipe: Recipe) -> tuple[list[Tensor], list[Tensor | None]]:
        """A weight and a bias for each operand."""
        if recipe.packed:
            biases = [None, None] if self.bias is None else recipe.unpack(self.bias, 0)
            return list(recipe.unpack(self.weight, 0)), list(biases)
        if self.other_weight is None:
            return [self.weight], [self.bias]
        return [self.weight, self.other_weight], [self.bias, self.other_bias]


class Down(NamedTuple):
    """The backward's tensors."""

    grad: Tensor  # of the down projection's result, or without a weight of `hidden`
    weight: Tensor | None  # [outputs, width]
    saved: Tensor
    vectors: Tensor | None

    @property
    def width(self) -> Any:
        return (self.grad if self.weight is None else self.weight).shape[1]


def padded(size: Any) -> Any:
    return (size + PADDING - 1) // PADDING * PADDING


def new_results(up: Up, recipe: Recipe, save: bool) -> tuple[Tensor, Tensor]:
    """`hidden`, and the operands in a layout that only the backward knows. What is not wanted is empty."""
    rows, width = up.x.shape[0], recipe.width(up.weight)
    saved = (padded(rows), recipe.operands * padded(width)) if save else (0,)
    return allocate(up.x, (rows, width), up.x.dtype), allocate(up.x, saved, up.x.dtype)


def new_gradients(down: Down, recipe: Recipe, hidden: bool, sums: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The operands' gradients, packed; `hidden` again; and partial sums of every variable's gradient."""
    rows, width, like = down.grad.shape[0], down.width, down.saved
    variables = recipe.operands + (0 if down.vectors is None else down.vectors.shape[0])
    return (
        allocate(like, (rows, recipe.operands * width), like.dtype),
        allocate(like, (rows, width) if hidden else (0,), like.dtype),
        allocate(like, ((rows + SUMMED_ROWS - 1) // SUMMED_ROWS, variables, width) if sums else (0,), torch.float32),
    )
