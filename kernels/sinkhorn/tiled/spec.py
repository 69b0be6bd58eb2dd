"""What the tiled Sinkhorn op computes, and the tensors that it computes it from.

The matrix is `K = formula(t)`. Half-step 0 sums each row and reads `start`. The sides then take turns, and each
half-step reads the vector `v` that the one before has made:

    log:     T[i] = logsumexp_j(scale * K[i, j] + v[j])    next v = marginal - power * T
    linear:  T[i] = sum_j K[i, j] * v[j]                   next v = marginal * max(T + addend, floor) ** -power

The results are every half-step's `T`.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...formula import programs, syntax
from ...formula.expr import Expr, numbered, variable
from ...launch.plan import Buffer

SOURCES = ("stored", "product", "distance")
STEP_NUMBERS = ("scale", "power", "addend", "floor")  # the columns of `steps`
T = variable("t")


class Spec(NamedTuple):
    half_steps: int
    log: bool
    source: str  # of `t`: `x[i, j]`, `x[i] @ y[j] + row_terms[i] + column_terms[j]`, or `((x[i] - y[j]) ** 2).sum()`
    formula: str = ""  # from `formula_text`

    @property
    def neutral(self) -> float:
        return 0.0 if self.log else 1.0

    def steps_of(self, side: int) -> int:
        """How many half-steps sum the rows, which are side 0, or the columns."""
        return (self.half_steps + 1 - side) // 2


class Operands(NamedTuple):
    """All but a stored matrix are fp32, and all may have any strides. The gradients come in this form too."""

    x: Tensor  # [batch, rows, features], or the stored [batch, rows, columns]
    y: Tensor | None  # [batch, columns, features]
    row_terms: Tensor | None  # [batch, rows]
    column_terms: Tensor | None  # [batch, columns]
    start: Tensor | None  # [batch, columns]
    row_marginals: Tensor | None  # [batch, the rows' half-steps, rows]. The last half-step's is not read.
    column_marginals: Tensor | None  # [batch, the columns' half-steps, columns]
    steps: Tensor  # [half_steps, 4], as in `STEP_NUMBERS`. It gets no gradient.
    numbers: Tensor | None = None  # [count], the formula's n0, n1, ... They get no gradient.

    @property
    def sizes(self) -> tuple[Any, Any, Any]:
        """The batch, the rows and the columns."""
        return self.x.shape[0], self.x.shape[1], self.x.shape[2] if self.y is None else self.y.shape[1]

    @property
    def marginals(self) -> tuple[Tensor | None, Tensor | None]:
        return self.row_marginals, self.column_marginals

    @property
    def number_count(self) -> int:
        return 0 if self.numbers is None else int(self.numbers.shape[0])


class Upstream(NamedTuple):
    """What else the backward takes."""

    row_sums: Tensor
    column_sums: Tensor
    row_grads: Tensor
    column_grads: Tensor


class Wanted(NamedTuple):
    """The operands whose gradients are computed."""

    x: bool = False
    y: bool = False
    row_terms: bool = False
    column_terms: bool = False
    start: bool = False
    row_marginals: bool = False
    column_marginals: bool = False


def formula_text(formula: Expr, t: Expr = T, numbers: Sequence[Expr] = ()) -> str:
    """For a spec. `t` and `numbers` are the formula's variables, the latter in the order of the operand `numbers`."""
    renamed = formula.replaced({t: T, **dict(zip(numbers, numbered("n", len(numbers)), strict=True))})
    return "" if renamed == T else syntax.text(renamed)


def formula_of(spec: Spec) -> Expr:
    return syntax.parse(spec.formula) if spec.formula else T


@functools.lru_cache(256)
def value_program(spec: Spec, numbers: int) -> programs.Program:
    """Takes `t` and the numbers."""
    return programs.value_of(formula_of(spec), [T, *numbered("n", numbers)])


@functools.lru_cache(256)
def gradient_program(spec: Spec, numbers: int) -> programs.Program:
    """Takes `t`, the numbers and the matrix's gradient. Returns the matrix and the gradient of `t`."""
    return programs.with_gradients(formula_of(spec), [T], numbers=numbered("n", numbers))


def result_buffers(operands: Operands, spec: Spec) -> list[Buffer]:
    batch, *lines = operands.sizes
    return [Buffer((batch, spec.steps_of(side), lines[side]), torch.float32) for side in (0, 1)]


def gradient_buffers(operands: Operands, upstream: Upstream, spec: Spec, wanted: Wanted) -> list[Buffer | None]:
    pairs = zip(operands, wanted, strict=False)
    return [Buffer(like.shape, like.dtype) if want and like is not None else None for like, want in pairs]
