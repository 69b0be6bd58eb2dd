"""The reductions that a loss takes of each row, whatever their formulas."""

from collections.abc import Callable
from typing import NamedTuple

from ...kernels.formula.algebra import without_detach
from ...kernels.formula.expr import Expr, Kind, detach
from ...kernels.loss.sums.spec import log_softmax, results_of
from .logits import PEAK, Unsupported


class Entry(NamedTuple):
    """As a `Reduction`, before the picks have their slots."""

    kind: str
    formula: Expr
    picks: Expr | None = None  # the term that has their columns


def reached(formula: Expr) -> set[Expr]:
    """The variables that a gradient could arrive at."""
    found, pending = set(), [formula]
    while pending:
        if (node := pending.pop()) not in found and node.kind == Kind.FLOAT and node.op != "detach":
            found.add(node)
            pending += node.args
    return {node for node in found if node.op == "variable"}


class Table:
    def __init__(self, passes_gradient: Callable[[Expr], bool]) -> None:
        self.entries: list[Entry] = []
        self._passes_gradient = passes_gradient

    def reduce(self, kind: str, formula: Expr, picks: Expr | None = None) -> tuple[Expr, Expr]:
        """Its two results. One that passes no gradient shares the entry of the same that does."""
        if formula.has(PEAK):
            raise Unsupported("the gradient of the largest logit is needed")
        passes = self._passes_gradient(formula)
        if (entry := Entry(kind, formula if passes else without_detach(formula), picks)) not in self.entries:
            self.entries.append(entry)
        top, result = results_of(self.entries.index(entry))
        return top, result if passes and kind != "max" else detach(result)

    def log_softmax(self, formula: Expr, picks: Expr | None = None) -> Expr:
        return log_softmax(formula, *self.reduce("logsumexp", formula, picks))

    def needed_by(self, *formulas: Expr) -> list[int]:
        variables, needed = set[Expr]().union(*(formula.variables for formula in formulas)), []
        for at, entry in reversed(list(enumerate(self.entries))):
            if not variables.isdisjoint(results_of(at)):
                needed.append(at)
                variables |= entry.formula.variables
        return needed[::-1]

    def behind(self, *formulas: Expr) -> list[Expr]:
        """The formulas, and those of the reductions that they read."""
        return [*formulas, *(self.entries[at].formula for at in self.needed_by(*formulas))]

    def reached_from(self, *formulas: Expr) -> set[Expr]:
        """By a gradient, through the reductions."""
        found = set[Expr]().union(*map(reached, formulas))
        for at, entry in reversed(list(enumerate(self.entries))):
            if results_of(at)[1] in found:
                found |= reached(entry.formula)
        return found
