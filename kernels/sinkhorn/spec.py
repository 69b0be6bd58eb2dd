"""What the Sinkhorn ops compute, and the tensors that they compute it from."""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from ..version import stamped

ON_CHIP = 1 << 14  # entries of a matrix, with both sides rounded up to powers of two
LONGEST_ON_CHIP = 1 << 9  # A thin matrix's vectors take as many registers as its entries.
_FLAGS = "log", "matrix", "factored", "absolute", "exp", "logits"


class Side(NamedTuple):
    """Every other half-step."""

    constant: float  # multiplies the marginal, or in the log domain is added to it
    guard: str = ""  # "add" or "clamp"
    eps: float = 0.0


class Recipe(NamedTuple):
    half_steps: int
    first_dim: int  # the axis that the first half-step sums over, -1 or -2
    log: bool
    first: Side
    second: Side
    matrix: bool = True  # The half-steps normalise the matrix. Otherwise they renew potentials or scaling vectors.
    factored: bool = False  # The results are the vectors, and not the matrix. They have to be without `matrix`.
    absolute: bool = False  # The sums are of magnitudes.
    exp: bool = False  # The result is exponentiated. This and the rest apply only if it is not `factored`.
    logits: bool = False  # The matrix is exponentiated first.
    softmax: int = 0  # if not 0, the axis of a softmax that comes first
    offset: float = 0.0  # added to that softmax
    dtype: str = "float32"  # of a resulting matrix

    @property
    def sides(self) -> tuple[Side, Side]:
        return self.first, self.second

    @property
    def carried(self) -> bool:
        return self.matrix and not self.log

    @property
    def neutral(self) -> float:
        return 0.0 if self.log else 1.0

    @property
    def torch_dtype(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self.dtype)
        return dtype

    @property
    def small_numbers(self) -> list[float]:
        """Each side's addend and floor, and the offset. These may come in a tensor instead, and then change freely."""
        return [*numbers(self.first)[1:], *numbers(self.second)[1:], self.offset]

    def without_small_numbers(self) -> "Recipe":
        return self._replace(first=self.first._replace(eps=0.0), second=self.second._replace(eps=0.0), offset=0.0)

    def dim(self, step: int) -> int:
        return self.first_dim if step % 2 == 0 else -3 - self.first_dim

    def text(self) -> str:
        """As an op's argument. Written without `json`, which Dynamo cannot trace."""
        sides = [f"{_spelt(side.constant)}:{side.guard}:{_spelt(side.eps)}" for side in self.sides]
        counts = [_spelt(self.half_steps), _spelt(self.first_dim)]
        flags = [name for name in _FLAGS if getattr(self, name)]
        return stamped(" ".join([*counts, *sides, _spelt(self.softmax), _spelt(self.offset), self.dtype, *flags]))


def _spelt(number: float) -> str:
    """With dynamic shapes a number may be a symbol."""
    return str(guard_scalar(number) if torch.compiler.is_compiling() else number)


@functools.lru_cache(maxsize=256)
def parse(text: str) -> Recipe:
    half_steps, first_dim, *sides, softmax, offset, dtype = text.split()[:7]
    first, second = (Side(float(c), guard, float(eps)) for c, guard, eps in (side.split(":") for side in sides))
    flags: dict[str, Any] = {name: name in text.split()[7:] for name in _FLAGS}
    flags |= {"softmax": int(softmax), "offset": float(offset), "dtype": dtype}
    return Recipe(int(half_steps), int(first_dim), first=first, second=second, **flags)


class Operands(NamedTuple):
    """All but `scale` and `numbers` have the same leading axes. The gradients come in this form too."""

    x: Tensor
    first: Tensor | None = None  # the marginal of the first half-step
    second: Tensor | None = None
    start: Tensor | None = None  # the second side's vector, which the first half-step reads
    scale: Tensor | None = None  # one number. The matrix is `x * scale + bias`.
    bias: Tensor | None = None
    numbers: Tensor | None = None  # fp32, in the place of the recipe's `small_numbers`


def fits_on_chip(rows: Any, columns: Any) -> Any:
    """One inequality. For symbolic sizes, PyTorch takes exponential time to guard on a list of alternatives."""
    most: Any = max if torch.compiler.is_dynamo_compiling() else torch.sym_max  # Dynamo rejects the second on ints.
    least: Any = min if torch.compiler.is_dynamo_compiling() else torch.sym_min
    excess, height = most(rows, columns), LONGEST_ON_CHIP
    while ON_CHIP // height <= LONGEST_ON_CHIP:
        excess, height = least(excess, most(rows - height, columns - ON_CHIP // height)), height // 2
    return excess <= 0


def balanced(recipe: Recipe, operands: Operands) -> Recipe:
    """Unless both sides ask for the same total, one vector grows with every iteration, and the other shrinks.

    A normalised matrix does not depend on the constant of the side that goes last but one, so that is made to fit.
    """
    free = recipe.matrix and not any(side.guard for side in recipe.sides)
    if not free or operands.first is not None or operands.second is not None:
        return recipe
    last = (recipe.half_steps - 1) % 2
    kept, changed = recipe.sides[last].constant, recipe.sides[1 - last].constant
    if not (math.isfinite(changed) and (recipe.log or changed > 0 < kept)):
        return recipe
    share = operands.x.shape[recipe.dim(1 - last)] / operands.x.shape[recipe.dim(last)]
    side = Side(kept + math.log(share) if recipe.log else kept * share)
    return recipe._replace(first=side) if last else recipe._replace(second=side)


def form(recipe: Recipe, operands: Operands, **more: bool) -> str:
    """The FORM of `steps` that is right for any input."""
    constant = all(side.constant == recipe.neutral for side in recipe.sides)
    words = {
        "log": recipe.log,
        "carried": recipe.carried,
        "ranged": recipe.carried,
        "absolute": recipe.absolute,
        "marginal": not constant or operands.first is not None or operands.second is not None,
        **{side.guard: True for side in recipe.sides if side.guard},
    }
    return " ".join(word for word, holds in (words | more).items() if holds)


def per_marginal(recipe: Recipe, gradients: Operands) -> bool:
    return not recipe.log and any(vector is not None for vector in gradients[1:4])


def numbers(side: Side) -> tuple[float, float, float]:
    """(constant, addend, floor)"""
    return (
        float(side.constant),
        side.eps if side.guard == "add" else 0.0,
        side.eps if side.guard == "clamp" else -math.inf,
    )
