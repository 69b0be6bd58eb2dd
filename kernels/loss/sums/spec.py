"""What the op for any loss computes: a table of reductions over each row, and the gradients of a function of them."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...formula.expr import Expr, exp, variable
from ...formula.syntax import parse, text
from ...launch.plan import Buffer
from .. import spec as single
from ..spec import PRODUCT, Head, count_in

PRODUCTS = PRODUCT, variable("u1")  # each with its bias, and rounded to its operands' dtype
MOST_TILES, MOST_PICKS = 2, 1024


class Inputs(NamedTuple):
    """The op's tensors. Those up to `by_row` can have a gradient. `Head` describes the ones that it has too."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None = None
    scalars: Tensor | None = None
    expand: Tensor | None = None
    second_x: Tensor | None = None  # of a head with the same rows and columns, and any depth
    second_weight: Tensor | None = None
    second_bias: Tensor | None = None
    by_row: Tensor | None = None
    by_column: Tensor | None = None
    tile: Tensor | None = None  # [any, vocabulary], of any dtype: m0
    second_tile: Tensor | None = None  # m1
    tile_rows: Tensor | None = None  # int64, [tiles, rows]: which of a tile's rows belongs to each of the product's
    picks: Tensor | None = None  # int64, [rows, slots]: columns, which may repeat
    by_pick: Tensor | None = None  # fp32, [count, rows, slots]: p0, p1, ...
    active: Tensor | None = None
    terms: Tensor | None = None

    @property
    def rows(self) -> Any:
        return math.prod(self.x.shape[:-1])

    @property
    def heads(self) -> list[Head]:
        first = Head(*self[:5], self.active, by_row=self.by_row, by_column=self.by_column)
        if self.second_x is None or self.second_weight is None:
            return [first]
        return [first, first._replace(x=self.second_x, weight=self.second_weight, bias=self.second_bias, expand=None)]

    @property
    def tiles(self) -> list[Tensor]:
        return [tile for tile in (self.tile, self.second_tile) if tile is not None]

    @property
    def counts(self) -> "Counts":
        tables = self.scalars, self.by_row, self.by_column, self.by_pick, self.terms
        return Counts(len(self.heads), len(self.tiles), *map(count_in, tables))


class Counts(NamedTuple):
    """Of each kind of variable."""

    heads: int = 1
    tiles: int = 0
    scalars: int = 0
    by_row: int = 0
    by_column: int = 0
    by_pick: int = 0
    terms: int = 0


class Reduction(NamedTuple):
    """The `k`-th has two results for each row: `top{k}`, which counts as a constant, and `q{k}`.

    | kind | `top` | `q` |
    | --- | --- | --- |
    | sum | 0 | the sum |
    | logsumexp | the maximum | the logsumexp less that, which keeps a small loss under large logits |
    | max | the maximum | its first column |
    | each | 0 | 0. The formula's value at each slot is a result of its own. |
    """

    kind: str
    formula: Expr  # in the products, the operands and the results of earlier reductions
    slots: range | None = None  # of the picks that it runs over, or None for all columns


KINDS = ("sum", "logsumexp", "max", "each")


def results_of(at: int) -> tuple[Expr, Expr]:
    return variable(f"top{at}"), variable(f"q{at}")


def log_softmax(formula: Expr, top: Expr, log_sum: Expr) -> Expr:
    return formula - top - log_sum


def softmax(formula: Expr, top: Expr, log_sum: Expr) -> Expr:
    return exp(log_softmax(formula, top, log_sum))


def table_text(reductions: Sequence[Reduction]) -> str:
    """As in "logsumexp: u / 2 | sum 0 8: p0 * (u / 2 - top0 - q0)"."""
    heads = ([kind] if slots is None else [kind, slots.start, slots.stop] for kind, _, slots in reductions)
    return " | ".join(
        f"{' '.join(map(str, head))}: {text(it.formula)}" for head, it in zip(heads, reductions, strict=True)
    )


@functools.cache
def parse_table(table: str) -> tuple[Reduction, ...]:
    reductions = []
    for head, _, formula in (entry.partition(":") for entry in table.split("|")):
        kind, *slots = head.split()
        if kind not in KINDS:
            raise ValueError(f"a reduction is one of {', '.join(KINDS)}, not {kind!r}")
        reductions.append(Reduction(kind, parse(formula), range(*map(int, slots)) if slots else None))
    return tuple(reductions)


class Trained(NamedTuple):
    """The first of the `Inputs`."""

    x: bool = False
    weight: bool = False
    bias: bool = False
    scalars: bool = False
    expand: bool = False
    second_x: bool = False
    second_weight: bool = False
    second_bias: bool = False
    by_row: bool = False

    @property
    def heads(self) -> tuple[single.Trained, single.Trained]:
        return single.Trained(*self[:3], expand=self.expand), single.Trained(*self[5:8])


class Spec(NamedTuple):
    table: str = ""  # of reductions
    objective: str = ""  # a function of one row's results and terms. The op differentiates its sum.
    trained: Trained = Trained()
    logits: str = ""  # as for a single head, of the first
    logits_dtype: str = ""
    metrics: bool = False  # whether the results are differentiable beside an objective

    @property
    def reductions(self) -> tuple[Reduction, ...]:
        return parse_table(self.table)


class Results(NamedTuple):
    table: Any  # fp32, [2 * reductions, rows]
    picked: Any  # fp32, [rows, slots]
    logits: Any
    gradient_carrier: Any


class Gradients(NamedTuple):
    x: Any
    weight: Any
    bias: Any
    scalars: Any  # [count, rows]: each row's part
    expand: Any
    second_x: Any
    second_weight: Any
    second_bias: Any
    by_row: Any


def result_buffers(given: Inputs, spec: Spec) -> Results:
    shown = any(reduction.kind == "each" for reduction in spec.reductions)
    return Results(
        Buffer((2 * len(spec.reductions), given.rows), torch.float32),
        Buffer(given.picks.shape, torch.float32) if shown and given.picks is not None else None,
        Buffer((given.rows, given.weight.shape[0]), getattr(torch, spec.logits_dtype)) if spec.logits else None,
        Buffer((), torch.float32) if spec.objective else None,
    )


def gradient_buffers(given: Inputs, spec: Spec) -> Gradients:
    def buffer(name: str) -> Buffer | None:
        if (tensor := getattr(given, name)) is None or not getattr(spec.trained, name):
            return None
        shape = (*tensor.shape, given.rows) if name == "scalars" else tensor.shape
        return Buffer(shape, tensor.dtype if name.endswith(("x", "weight")) else torch.float32)

    return Gradients._make(map(buffer, Gradients._fields))
