"""What is known of the tensors that follow from a product: expressions in its entries and its rows' statistics."""

import enum
import functools
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor, fx

from ...kernels.formula.algebra import addends
from ...kernels.formula.expr import ONE, ZERO, Expr, Kind, apply, cast, detach, rewritten, variable, where
from ...kernels.formula.gradient import gradients
from ...kernels.loss import spec
from ..core.calls import call_of, name_of
from ..core.candidate import Builder
from ..core.graph import known_equal
from ..core.steps import Permute, Reshape, Slice, Step
from .labels import Labels
from .layouts import Layout

STATISTICS = TOP, LOG_SUM, PICKED, LOG_P, WEIGHTED, ENTROPY = tuple(map(variable, spec.STATISTICS))
ARGMAX = variable("argmax", Kind.INTEGER)
ENTRY, LOG_SOFTMAX = variable("entry"), variable("log_softmax")  # The first is the second plus `TOP + LOG_SUM`.
# Zero, with the gradient of a row's maximum. The op has no such gradient, so this must cancel, as it does in a
# logsumexp that is written out by hand.
PEAK = variable("peak")
_TERM = "term"  # what the names of terms begin with


class Unsupported(Exception):
    """Why a node cannot be expressed."""


def named(node: fx.Node) -> str:
    """The call that the user wrote."""
    return f"`{name_of(call_of(node).node)}`"


class Varies(enum.Enum):
    """What a term has a value for."""

    NOT = enum.auto()
    ROW = enum.auto()  # of the product
    COLUMN = enum.auto()
    PICK = enum.auto()


@dataclass(frozen=True, eq=False)
class Term:
    """A tensor that does not depend on the product."""

    make: Callable[[Builder], Tensor]
    sources: tuple[fx.Node, ...]
    varies: Varies


class Terms:
    """The symbols that stand for terms."""

    def __init__(self) -> None:
        self._symbols: dict[Hashable, Expr] = {}
        self._terms: dict[Expr, Term] = {}

    def symbol(
        self, key: Hashable, make: Callable[[Builder], Tensor], *sources: fx.Node, varies: Varies = Varies.ROW
    ) -> Expr:
        if key not in self._symbols:
            self._symbols[key] = variable(f"{_TERM}{len(self._symbols):04}")
            self._terms[self._symbols[key]] = Term(functools.cache(make), sources, varies)
        return self._symbols[key]

    def __getitem__(self, symbol: Expr) -> Term:
        return self._terms[symbol]

    def varies(self, variable: Expr) -> Varies | None:
        """None if it is no term."""
        return self._terms[variable].varies if variable in self._terms else None

    def key_of(self, symbol: Expr) -> Hashable:
        """What it was asked for by."""
        return next(key for key, known in self._symbols.items() if known == symbol)

    def are_of_rows(self, variables: Iterable[Expr]) -> bool:
        """Whether all are terms that are the same in every column."""
        return all(self.varies(variable) in (Varies.NOT, Varies.ROW) for variable in variables)

    def used_in(self, *formulas: Expr) -> list[Expr]:
        return [symbol for symbol in self._terms if any(formula.has(symbol) for formula in formulas)]


@dataclass(frozen=True, eq=False)
class Columns:
    """What has been done to the product's columns."""

    bias: fx.Node | None
    slices: tuple[Slice, ...] = ()  # one after another
    scale: float = 1  # of the bias

    @property
    def key(self) -> Hashable:
        return self.bias, self.scale, repr([step.bounds for step in self.slices])


@dataclass(eq=False)
class Group:
    """The statistics of one transform of a product, which one op computes."""

    columns: Columns
    transform: Expr
    width: Any  # how many columns
    shared: dict[str, Expr | None] = field(default_factory=dict)  # the op's one "class_weight" and "guard"
    labels: list[Labels] = field(default_factory=list)  # which share the op's one target a row

    def share(self, name: str, term: Expr | None) -> None:
        if self.shared.setdefault(name, term) != term:
            what = "guards of the entropy" if name == "guard" else "class weights"
            raise Unsupported(f"two uses of the same logits differ in their {what}")


@dataclass(frozen=True, eq=False)
class Logits:
    """A tensor with an element for each entry of the product."""

    formula: Expr  # in the product and terms; or, with a group, in `ENTRY`, `LOG_SOFTMAX` and the statistics
    layout: Layout  # of the other axes
    axis: int  # of the columns
    columns: Columns
    group: Group | None = None
    differentiable: bool = True  # whether a gradient passes
    picks: Expr | None = None  # the term that has its columns' numbers, if it has only some of each row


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


def viewed(source: Any, step: Step, can_be_sliced: Callable[[Expr], bool]) -> Any:
    """`Logits` or `Rows`. Columns are taken only from a formula that does not depend on which there are."""
    if not isinstance(step, Reshape | Permute | Slice):
        raise Unsupported("the logits are repeated along a new axis")
    if isinstance(source, Rows):
        if source.layout.total and not isinstance(step, Reshape):
            raise Unsupported("losses are concatenated, and then not summed")
        return replace(source, layout=source.layout.then(step))
    if isinstance(step, Slice) and step.dim == source.axis:
        is_plain = source.group is None and source.picks is None and can_be_sliced(source.formula)
        if not is_plain or known_equal(step.after[step.dim], 1):
            raise Unsupported(
                "some columns are taken from logits that are already normalised or masked, or a single one"
            )
        return replace(source, columns=replace(source.columns, slices=(*source.columns.slices, step)))
    if (axis := source.axis if isinstance(step, Slice) else step.place_of(source.axis)) is None:
        raise Unsupported("the reduction does not run over the columns of the product")
    layout = source.layout if isinstance(step, Reshape) else source.layout.then(step.without(source.axis))
    return replace(source, layout=layout, axis=axis)


def without_detach(formula: Expr) -> Expr:
    return rewritten(formula, lambda y: y.args[0] if y.op == "detach" else ZERO if y == PEAK else y)


def results_in(formula: Expr) -> list[Expr]:
    """The variables of a formula for a row that an op provides."""
    return [it for it in formula.variables if not it.label.startswith(_TERM)]


def _differentiable_results(formula: Expr) -> list[Expr]:
    return [it for it in results_in(formula) if it not in (ARGMAX, PEAK) and not it.label.startswith(TOP.label)]


def detached(formula: Expr) -> Expr:
    formula = without_detach(formula)
    return detach(formula) if _differentiable_results(formula) else formula


def only_where(mask: Expr, formula: Expr) -> Expr:
    """0 in the other rows, and so is the gradient, even if the formula's slope is not finite there."""
    return where(
        mask,
        formula.replaced({statistic: where(mask, statistic, 0) for statistic in _differentiable_results(formula)}),
        0,
    )


def masked(rows: Rows) -> Rows | None:
    """The same with fewer needs, if its last step is a product with terms or a choice by them.

    The statistics of a row that is not needed are zeros. A product must not turn what follows from those into NaN.
    """
    formula = rows.formula
    free = [not results_in(given) for given in formula.args]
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
