"""From a table of reductions to the fewest sweeps over a row that give their results and the products' gradients.

The gradient is taken in reverse mode through the table. Where one reduction reads another's result, that result's
gradient is itself a sum over the row, and joins the table.
"""

import functools
import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ...formula.algebra import as_polynomial, folded, simplified, without_detach
from ...formula.expr import (
    ZERO,
    Expr,
    absolute,
    apply,
    constant,
    equal,
    exp,
    less,
    less_equal,
    numbered,
    variable,
    where,
)
from ...formula.gradient import gradients
from ...formula.programs import Program, flatten
from ...formula.syntax import parse, text
from ..spec import PRODUCT
from .spec import PRODUCTS, Counts, Reduction, Spec, log_softmax, results_of, softmax

SLOT = variable("slot")
_SOFTMAX = variable("softmax")


class Stage(NamedTuple):
    """A program of a row's entries and of all that is known of the row. Each reduction makes two more values known."""

    over_picks: bool
    kinds: tuple[str, ...]  # of the reductions, whose formulas are the program's first results
    program: Program
    reads: frozenset[Expr]  # the products and tiles
    writes: bool = False  # whether the program's last results are the gradients of the heads that are trained


class Schedule(NamedTuple):
    # For each head, a formula whose logsumexp its GEMM takes, or None. These follow the operands among what is known.
    transforms: tuple[str | None, ...]
    stages: tuple[Stage, ...]
    # Of the picks: what is returned of them; then for each trained head the gradient that its column has as any
    # other, and the one that the slot adds.
    picks: Program | None
    row: Program  # the table of results, and then the gradients of the scalars and row values, if they are trained


def _within(slots: range | None, formula: Expr, otherwise: float = 0.0) -> Expr:
    if slots is None:
        return formula
    return where(apply("logical_and", less_equal(slots.start, SLOT), less(SLOT, slots.stop)), formula, otherwise)


def _total(terms: Iterable[Expr]) -> Expr:
    terms = [term for term in terms if term != ZERO]
    return folded(functools.reduce(operator.add, terms)) if terms else ZERO


def _unless_zero(seed: Expr, gradient: Expr) -> Expr:
    """A reduction may be NaN in rows that make no use of it."""
    return gradient if seed.value is not None or gradient == ZERO else where(equal(seed, 0), 0, gradient)


def _divergence(log_p: Expr, log_q: Expr) -> Expr:
    """`p * log(p / q) + q - p`, whose last two terms sum to 0 over a row.

    Between nearly equal heads it is of second order in each entry. So nothing cancels in the sum, and the rounding of
    the two logsumexps, which may be larger than the divergence, does not enter it.
    """
    p, d = exp(log_p), log_p - log_q
    series = d * d * (1 / 2 - d * (1 / 6 - d * (1 / 24 - d * (1 / 120 - d * (1 / 720)))))
    return where(less(absolute(d), 0.25), p * series, p * d + (exp(log_q) - p))


class _Table:
    def __init__(self, reductions: Sequence[Reduction], entries: Sequence[Expr]) -> None:
        self.reductions, self._entries = [it._replace(formula=simplified(it.formula)) for it in reductions], entries

    def _of_a_softmax(self, formula: Expr, slots: range | None) -> Expr | None:
        """A softmax sums to 1, which spares the commonest gradients a sweep."""
        for at, (kind, inner, own) in enumerate(self.reductions):
            if kind == "logsumexp" and own == slots:
                short = formula.replaced({softmax(without_detach(inner), *results_of(at)): _SOFTMAX})
                polynomial = as_polynomial(short, [_SOFTMAX]) or {}
                if polynomial.keys() == {(1,)} and not polynomial[1,].has(*self._entries):
                    return polynomial[1,]
        return None

    def sum(self, formula: Expr, slots: range | None) -> Expr:
        if (formula := without_detach(formula)) == ZERO:
            return ZERO
        if (known := self._of_a_softmax(formula, slots)) is not None:
            return known
        plain = [it._replace(formula=without_detach(it.formula)) for it in self.reductions]
        if (wanted := Reduction("sum", formula, slots)) not in plain:
            self.reductions.append(wanted)
        return results_of([*plain, wanted].index(wanted))[1]

    def differentiate(
        self, objective: Expr, products: Sequence[Expr], values: Sequence[Expr]
    ) -> tuple[dict[Expr, list[Expr]], dict[Expr, list[Expr]]]:
        """The terms of each gradient: at every column or for the whole row, and what a pick adds at its own."""
        results = [results_of(at)[1] for at in range(len(self.reductions))]
        dense, sparse = defaultdict[Expr, list[Expr]](list), defaultdict[Expr, list[Expr]](list)
        for result, seed in zip(results, gradients(objective, results), strict=True):
            dense[result].append(seed)
        for at, (kind, formula, slots) in reversed(list(enumerate(self.reductions))):
            if (seed := _total(dense[results[at]])) == ZERO or kind not in ("sum", "logsumexp"):
                continue
            weight = softmax(without_detach(formula), *results_of(at)) if kind == "logsumexp" else constant(1.0)
            for product, grad in zip(products, gradients(formula, products, folded(seed * weight)), strict=True):
                if grad != ZERO:
                    (dense if slots is None else sparse)[product].append(_within(slots, _unless_zero(seed, grad)))
            read = [*results[:at], *values]
            for value, slope in zip(read, gradients(formula, read, weight), strict=True):
                if slope != ZERO:  # The seed stays outside the sum, which then need not wait for it.
                    dense[value].append(_unless_zero(seed, folded(seed * self.sum(slope, slots))))
        return dense, sparse

    def accurate(self, at: int) -> Expr:
        """The formula to reduce. That of a KL divergence is another with the same sum."""
        kind, formula, slots = self.reductions[at]
        own = enumerate(self.reductions[:at]) if kind == "sum" else ()
        logs = [
            log_softmax(without_detach(it.formula), *results_of(n)) for n, it in own if it[::2] == ("logsumexp", slots)
        ]
        for log_p, log_q in itertools.permutations(logs, 2):
            p, ratio = exp(log_p), log_p - log_q
            if without_detach(formula) in (p * ratio, ratio * p):
                return _divergence(log_p, log_q)
            if without_detach(formula) == apply("xlogy", p, p) - p * log_q:
                return where(equal(p, 0), exp(log_q) - p * log_q, _divergence(log_p, log_q))
        return formula

    def needs(self, *formulas: Expr) -> set[int]:
        """The reductions that they read, directly or not."""
        variables, found = set().union(*(formula.variables for formula in formulas)), set()
        for at, reduction in reversed(list(enumerate(self.reductions))):
            if not variables.isdisjoint(results_of(at)):
                found.add(at)
                variables |= reduction.formula.variables
        return found


def _taken_by_gemm(table: _Table, product: Expr, vectors: Sequence[Expr]) -> int | None:
    for at, (kind, formula, slots) in enumerate(table.reductions):
        if kind == "logsumexp" and slots is None and formula.has(product) and formula.variables <= {product, *vectors}:
            return at
    return None


def _sweeps(table: _Table, free: set[int], written: Sequence[Expr]) -> tuple[dict[int, int], int]:
    """After which sweep each reduction is known, and how many there are.

    One that nothing waits for joins the last sweep, which reads the most anyway.
    """
    after: dict[int, int] = {}
    for at, (_, formula, slots) in enumerate(table.reductions):
        ready = max((after[it] for it in table.needs(formula)), default=0)
        after[at] = 0 if at in free else ready + (slots is None)
    count = max([*after.values(), *(after[it] + 1 for it in table.needs(*written)), int(bool(written))])
    awaited = table.needs(*written, *(it.formula for it in table.reductions))
    late = [at for at, it in enumerate(table.reductions) if it.slots is None and at not in awaited | free]
    return after | dict.fromkeys(late, count), count


@functools.cache
def schedule_of(spec: Spec, counts: Counts, by_gemms: bool = True) -> Schedule:
    """Without `by_gemms`, every logsumexp takes a sweep."""
    products, matrices = PRODUCTS[: counts.heads], [*PRODUCTS[: counts.heads], *numbered("m", counts.tiles)]
    scalars, by_row, by_column = map(numbered, "src", (counts.scalars, counts.by_row, counts.by_column))
    at_columns = [*matrices, *by_column]
    at_picks = [*at_columns, *numbered("p", counts.by_pick), SLOT]
    table = _Table(spec.reductions, at_picks)
    trained = [product for product, wanted in zip(products, spec.trained.heads, strict=False) if any(wanted)]
    values = [*scalars * spec.trained.scalars, *by_row * spec.trained.by_row]
    dense, sparse = table.differentiate(simplified(parse(spec.objective or "0")), trained, values)
    written = [_total(dense[product]) for product in trained]

    free = [
        _taken_by_gemm(table, product, [*scalars, *by_row, *by_column]) if by_gemms else None for product in products
    ]
    after, sweeps = _sweeps(table, {at for at in free if at is not None}, written)
    known = [*scalars, *by_row, *numbered("t", counts.terms)]
    known += [result for at in free if at is not None for result in results_of(at)]
    stages = []

    def program(formulas: Iterable[Expr], entries: Sequence[Expr]) -> Program:
        return flatten(list(map(without_detach, formulas)), [*entries, *known])

    def add(ats: Sequence[int], over_picks: bool, gradients: Sequence[Expr] = ()) -> None:
        own = [table.reductions[at]._replace(formula=table.accurate(at)) for at in ats]
        formulas = [
            *(_within(it.slots, it.formula, 0 if it.kind == "sum" else -math.inf) for it in own),
            *gradients,
        ]
        reads = frozenset(matrix for matrix in matrices if any(formula.has(matrix) for formula in formulas))
        steps = program(formulas, at_picks if over_picks else at_columns)
        stages.append(Stage(over_picks, tuple(it.kind for it in own), steps, reads, bool(gradients)))
        known.extend(result for at in ats for result in results_of(at))

    for sweep in range(sweeps + 1):
        due = [at for at, it in enumerate(table.reductions) if after[at] == sweep and it.kind != "each"]
        if sweep:
            add([at for at in due if table.reductions[at].slots is None], False, written * (sweep == sweeps))
        for at in (at for at in due if table.reductions[at].slots is not None):
            add([at], True)

    picks = None
    if any(it.slots is not None for it in table.reductions):
        shown = _total(_within(it.slots, it.formula) for it in table.reductions if it.kind == "each")
        parts = [
            part for product, grad in zip(trained, written, strict=True) for part in (grad, _total(sparse[product]))
        ]
        picks = program([shown, *parts], at_picks)
    results = [it if it in known else ZERO for at in range(len(spec.reductions)) for it in results_of(at)]
    transforms = (
        None if at is None else text(without_detach(spec.reductions[at].formula).replaced({product: PRODUCT}))
        for at, product in zip(free, products, strict=True)
    )
    return Schedule(
        tuple(transforms), tuple(stages), picks, program([*results, *(_total(dense[it]) for it in values)], [])
    )
