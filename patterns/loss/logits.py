"""What is known of the tensors that follow from a product: expressions in its entries and its rows' statistics."""

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor, fx

from ...kernels.formula.algebra import addends
from ...kernels.formula.expr import ONE, ZERO, Expr, Kind, apply, cast, detach, rewritten, variable, where
from ...kernels.formula.gradient import gradients
from ...kernels.loss import spec
from ..core.candidate import Builder
from ..core.steps import Slice
from .layouts import Layout

STATISTICS = TOP, LOG_SUM, PICKED, LOG_P, WEIGHTED, ENTROPY = tuple(map(variable, spec.STATISTICS))
ARGMAX = variable("argmax", Kind.INTEGER)
ENTRY, LOG_SOFTMAX = variable("entry"), variable("log_softmax")  # The first is the second plus `TOP + LOG_SUM`.
# Zero, with the gradient of a row's maximum. The op has no such gradient, so this must cancel, as it does in a
# logsumexp that is written out by hand.
PEAK = variable("peak")


class Unsupported(Exception):
    """Why a node cannot be expressed."""


@dataclass(frozen=True, eq=False)
class Term:
    """A tensor that does not depend on the product: one value for each of its rows, or a single one."""

    make: Callable[[Builder], Tensor]
    sources: tuple[fx.Node, ...] = ()


class Terms:
    """The symbols that stand for terms."""

    def __init__(self) -> None:
        self._symbols: dict[Hashable, Expr] = {}
        self._terms: dict[Expr, Term] = {}

    def symbol(self, key: Hashable, make: Callable[[Builder], Tensor], *sources: fx.Node) -> Expr:
        if key not in self._symbols:
            self._symbols[key] = variable(f"term{len(self._symbols):04}")
            self._terms[self._symbols[key]] = Term(functools.cache(make), sources)
        return self._symbols[key]

    def __getitem__(self, symbol: Expr) -> Term:
        return self._terms[symbol]

    def used_in(self, *formulas: Expr) -> list[Expr]:
        return [symbol for symbol in self._terms if any(formula.has(symbol) for formula in formulas)]


@dataclass(frozen=True, eq=False)
class Columns:
    """What has been done to the product's columns."""

    bias: fx.Node | None
    slices: tuple[Slice, ...] = ()  # one after another

    @property
    def key(self) -> Hashable:
        return self.bias, repr([step.bounds for step in self.slices])


@dataclass(eq=False)
class Group:
    """The statistics of one transform of a product, which one op computes."""

    columns: Columns
    transform: Expr
    width: Any  # how many columns
    shared: dict[str, Expr | None] = field(default_factory=dict)  # the op's one "pick" and "class_weight"

    def share(self, name: str, term: Expr | None) -> None:
        if self.shared.setdefault(name, term) != term:
            what = "targets" if name == "pick" else "class weights"
            raise Unsupported(f"two uses of the same logits differ in their {what}")


@dataclass(frozen=True, eq=False)
class Logits:
    """A tensor with an element for each entry of the product."""

    formula: Expr  # in the product and scalar terms; or, with a group, in `ENTRY`, `LOG_SOFTMAX` and the statistics
    layout: Layout  # of the other axes
    axis: int  # of the columns
    columns: Columns
    group: Group | None = None
    differentiable: bool = True  # whether a gradient passes


@dataclass(frozen=True, eq=False)
class Rows:
    """A tensor with an element for each row of the product, or for a sum of rows.

    Once rows are summed, the formula has the right gradient but may lack a constant.
    """

    formula: Expr  # in the statistics and terms
    layout: Layout
    group: Group
    differentiable: bool
    needs: frozenset[Expr]  # formulas in terms, true for the rows whose statistics it reads; `ONE` is all of them
    offset: Expr | None = None  # a term to add after the sum

    @property
    def is_whole(self) -> bool:
        """Whether the formula gives the tensor's value and gradient."""
        return not self.formula.has(PEAK) and (self.offset is not None or not self.layout.summed)


def without_detach(formula: Expr) -> Expr:
    return rewritten(formula, lambda y: y.args[0] if y.op == "detach" else ZERO if y == PEAK else y)


def detached(formula: Expr) -> Expr:
    formula = without_detach(formula)
    return detach(formula) if formula.has(*STATISTICS[1:]) else formula


def only_where(mask: Expr, formula: Expr) -> Expr:
    """0 in the other rows, and so is the gradient, even if the formula's slope is not finite there."""
    return where(mask, formula.replaced({statistic: where(mask, statistic, 0) for statistic in STATISTICS[1:]}), 0)


def masked(rows: Rows) -> Rows | None:
    """The same with fewer needs, if its last step is a product with terms or a choice by them.

    The statistics of a row that is not needed are zeros. A product must not turn what follows from those into NaN.
    """
    formula = rows.formula
    free = [not given.has(*STATISTICS, ARGMAX, PEAK) for given in formula.args]
    if formula.op == "mul" and formula.kind == Kind.FLOAT and sum(free) == 1:
        formula = only_where(condition := cast(formula.args[free.index(True)], Kind.BOOL), formula)
    elif formula.op == "where" and free[0] and sum(free) == 2:
        condition = formula.args[0] if free[2] else apply("logical_not", formula.args[0])
    else:
        return None
    needs = frozenset(condition if need == ONE else apply("logical_and", need, condition) for need in rows.needs)
    return replace(rows, formula=formula, needs=needs)


def with_peak_cancelled(formula: Expr) -> Expr:
    """Finish a logsumexp that is written by hand.

    `log(exp(LOG_SUM))` is `LOG_SUM`, which lies between 0 and the logarithm of the width, so `exp` cannot have left
    fp32's range. `PEAK` is zero, so where its gradient is zero too it changes nothing.
    """
    if not formula.has(PEAK):
        return formula
    if formula.op == "log" and formula.args[0].op == "exp":
        (inner,) = formula.args[0].args
        formula = inner if dict(addends(inner)) == {LOG_SUM: 1, PEAK: -1} else formula
    return formula.replaced({PEAK: ZERO}) if gradients(formula, [PEAK])[0].value == 0 else formula
