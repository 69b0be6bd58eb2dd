"""What the loss's op computes: row statistics of `z = transform(x @ weight.T + bias)`, and their gradients."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from ..formula.algebra import simplified
from ..formula.expr import ZERO, numbered, variable
from ..formula.gradient import gradients
from ..formula.programs import Program, flatten, value_of, with_slopes
from ..formula.syntax import parse
from ..launch.plan import allocate
from ..version import stamped, unstamped

# The rows of the statistics' table. A row's logsumexp is `top + log_sum`: adding the two first would round at the size
# of the logits, and so lose a small loss. `top` counts as a constant, so `log_sum` has logsumexp's gradient.
STATISTICS = (
    "top",  # the largest logit
    "log_sum",  # log(sum(exp(z - top)))
    "picked",  # z[pick]
    "log_p",  # log_softmax(z)[pick]
    "weighted",  # sum(class_weight * z)
    "entropy",  # of softmax(z)
)
DIFFERENTIABLE = ("x", "weight", "bias", "scalars")
PRODUCT = variable("u")  # `x @ weight.T + bias` in a transform, whose other variables are s0, s1, ...


class Head(NamedTuple):
    """The op's tensors."""

    x: Tensor  # [rows, depth]
    weight: Tensor  # [vocabulary, depth]
    bias: Tensor | None = None
    scalars: Tensor | None = None  # fp32: the transform's s0, s1, ...
    active: Tensor | None = None  # bool, [rows]. The other rows cost nothing, and their results are zeros.
    pick: Tensor | None = None  # int64, [rows]: a column of each
    class_weight: Tensor | None = None  # fp32, [vocabulary]; None stands for ones
    terms: Tensor | None = None  # fp32, [terms, rows]: the objective's t0, t1, ...


class Recipe(NamedTuple):
    """The op's constants. An op's argument cannot be a record, so they travel as one string."""

    transform: str = "u"
    extras: str = ""  # which of `weighted`, `entropy`, `argmax` and `column_sums` to compute
    logits: str = ""  # a transform whose values are returned for every row, active or not
    logits_dtype: str = ""
    objective: str = ""  # a function of one row's statistics and terms. The forward differentiates its sum,
    gradients: str = ""  # by these of `DIFFERENTIABLE`.

    def encode(self) -> str:
        return stamped("; ".join([f"{name}={value}" for name, value in zip(self._fields, self, strict=True) if value]))

    @property
    def needed(self) -> list[bool]:
        return [name in self.gradients.split() for name in DIFFERENTIABLE]


@functools.cache
def decode(text: str) -> Recipe:
    fields = dict(part.strip().partition("=")[::2] for part in unstamped(text).split(";"))
    if unknown := fields.keys() - set(Recipe._fields):
        raise ValueError(f"a recipe has no field {min(unknown)!r}")
    return Recipe(**fields)


class Programs(NamedTuple):
    transform: Program  # the logit, then its derivatives by the product and by each scalar
    logits: Program | None
    objective: Program | None  # the derivative by each statistic
    dense: bool  # whether the objective's gradient is more than a multiple of the softmax and one entry


@functools.cache
def _programs(recipe: Recipe, scalars: int, terms: int) -> Programs:
    variables = [PRODUCT, *numbered("s", scalars)]
    transform = with_slopes(parse(recipe.transform), variables)
    logits = value_of(parse(recipe.logits), variables) if recipe.logits else None
    if not recipe.objective:
        return Programs(transform, logits, None, False)
    statistics = list(map(variable, STATISTICS))
    slopes = [ZERO, *gradients(simplified(parse(recipe.objective)), statistics[1:])]
    objective = flatten(slopes, [*statistics, *numbered("t", terms)])
    return Programs(transform, logits, objective, any(slope != ZERO for slope in slopes[-2:]))


def programs(head: Head, recipe: Recipe) -> Programs:
    return _programs(recipe, *(0 if tensor is None else len(tensor) for tensor in (head.scalars, head.terms)))


class Gradients(NamedTuple):
    x: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    scalars: Tensor | None


class Results(NamedTuple):
    statistics: Tensor  # fp32, [len(STATISTICS), rows]
    argmax: Tensor | None
    column_sums: Tensor | None  # fp32: of the active rows' logits
    logits: Tensor | None


def new_results(head: Head, recipe: Recipe) -> Results:
    x, rows, vocabulary = head.x, head.x.shape[0], head.weight.shape[0]
    return Results(
        allocate(x, (len(STATISTICS), rows), torch.float32, zeroed=True),
        allocate(x, [rows], torch.int64, zeroed=True) if "argmax" in recipe.extras else None,
        allocate(x, [vocabulary], torch.float32, zeroed=True) if "column_sums" in recipe.extras else None,
        allocate(x, (rows, vocabulary), getattr(torch, recipe.logits_dtype)) if recipe.logits else None,
    )


def new_gradients(head: Head, needed: list[bool], x_dtype: torch.dtype, weight_dtype: torch.dtype) -> Gradients:
    """Zeros, but for the weight's, which the first chunk writes."""
    grads = [
        allocate(tensor, tensor.shape, dtype, zeroed=name != "weight") if wanted and tensor is not None else None
        for name, tensor, wanted, dtype in zip(
            DIFFERENTIABLE, head[:4], needed, (x_dtype, weight_dtype, torch.float32, torch.float32), strict=True
        )
    ]
    return Gradients(*grads)


def early_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of a gradient that the forward computes. In fp16 it would underflow before the loss scale is known."""
    return torch.float32 if dtype == torch.float16 else dtype
