"""One product with a loss along its rows and another along its columns, as CLIP has, in four GEMMs and not six.

A first call takes the columns' statistics. Those give their loss's gradient at every entry, which a second call adds to
that of the rows' loss.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from ...kernels.formula.expr import ONE, Expr
from ...kernels.formula.gradient import gradients
from ...kernels.loss.spec import Head, Trained
from ...kernels.loss.sums import spec as sums
from ...ops._copy import stacked
from ...ops._loss.sums import linear_row_sums
from ..core.calls import call_of
from ..core.candidate import Builder, Replacement
from ..core.graph import aten, fake, is_visible
from .call import LossCall
from .logits import LOG_P, LOG_SUM, PICKED, TOP, WEIGHTED, Varies
from .op_call import OpCall, text
from .uses import Objective, users_of


def _statistics(top: Any, log_sum: Any, picked: Any) -> dict[Expr, Any]:
    """Of formulas, or of tensors."""
    return {TOP: top, LOG_SUM: log_sum, PICKED: picked, LOG_P: picked - top - log_sum}


def _is_plain(call: LossCall) -> bool:
    columns, has_vectors = call.group.columns, call.terms_that(Varies.ROW) or call.terms_that(Varies.COLUMN)
    has_more = call.extras or call.uses(WEIGHTED) or call.returned or call.rank or call.has_metrics
    return not (has_more or has_vectors or columns.bias or columns.slices or call.linear.dtype == torch.float16)


def _receivers(node: fx.Node) -> list[fx.Node]:
    return [user for user in users_of(node) if user.target is not aten.detach.default]


@dataclass(frozen=True)
class BothWays(OpCall):
    rows: LossCall = field(kw_only=True)
    columns: LossCall = field(kw_only=True)

    @staticmethod
    def of(rows: LossCall, columns: LossCall) -> "BothWays | None":
        """If the two are of the same logits, and are added."""
        if rows.objective is None or columns.objective is None or not (_is_plain(rows) and _is_plain(columns)):
            return None
        scalars = [[call.descendants.terms.key_of(it) for it in call.scalars] for call in (rows, columns)]
        ends = _receivers(rows.objective.node)
        if (
            rows.transform != columns.transform
            or scalars[0] != scalars[1]
            or ends != _receivers(columns.objective.node)
        ):
            return None
        total, call = ends[0], call_of(ends[0])
        if len(ends) > 1 or total.target is not aten.add.Tensor or total.kwargs.get("alpha", 1) != 1 or call.writes:
            return None
        if not (is_visible(total) and fake(total).requires_grad):
            return None
        objective, outputs = Objective(total, rows.objective.formula, set()), [*rows.outputs, *columns.outputs]
        arguments = rows.layer, rows.descendants, rows.group, outputs, None, rows.settings, objective
        return BothWays(*arguments, rows=rows, columns=columns)

    @property
    def transforms(self) -> list[Expr]:
        return self.rows.transforms

    @property
    def key(self) -> Hashable:
        return "both ways"

    @property
    def needs(self) -> set[Expr]:
        return {ONE}

    @property
    def trained(self) -> Trained:
        return self.rows.trained

    @property
    def inputs(self) -> tuple[fx.Node, ...]:
        return tuple(dict.fromkeys([*self.rows.inputs, *self.columns.inputs]))

    @property
    def saved_inputs(self) -> list[fx.Node]:
        return []

    def unsupported(self) -> str | None:
        return None

    def notes(self) -> list[str]:
        return ["along the rows and the columns", *self.rows.notes()]

    @property
    def first_spec(self) -> sums.Spec:
        return sums.Spec(f"logsumexp: {self.rows.transform} | sum 0 1: {self.rows.transform}")

    @property
    def counts(self) -> sums.Counts:
        return sums.Counts(scalars=len(self.scalars), by_row=1, by_column=5, terms=len(self.rows.vectors))

    @property
    def spec(self) -> sums.Spec:
        """r0 is the row's number. A column has its two statistics, its softmax's and its target's factor, and that."""
        assert self.objective is not None
        z, statistics = f"({self.rows.transform})", _statistics(*sums.results_of(0), sums.results_of(1)[1])
        of_columns = f"where(c2, c2 * exp({z} - c0 - c1), 0) + where(eq(r0, c4), c3 * {z}, 0)"
        objective = text(self.objective.formula.replaced(statistics) + sums.results_of(2)[1], self.rows.vectors, "t")
        return sums.Spec(f"{self.first_spec.table} | sum: {of_columns}", objective, sums.Trained(*self.trained))

    def _inputs(self, graph: Builder, call: LossCall, head: Head) -> sums.Inputs:
        picks = graph.full(graph.numbers(call.sizes[:1]), 0.0).long() if head.pick is None else head.pick
        return sums.Inputs(head.x, head.weight, scalars=head.scalars, picks=picks[:, None])

    def replacement(self, graph: Builder) -> Replacement:
        rows, columns = self.rows, self.columns
        assert columns.objective is not None
        given = self._inputs(graph, columns, columns.head(graph))
        given = sums.Inputs._make(None if it is None else it.detach() for it in given)
        table = linear_row_sums(given, self.first_spec, self.budget).table
        of_columns = _statistics(table[0], table[1], table[3])
        by_log_sum, by_picked, by_log_p = (
            columns.evaluated(graph, slope, of_columns).detach()
            for slope in gradients(columns.objective.formula, [LOG_SUM, PICKED, LOG_P])
        )
        vectors = table[0], table[1], by_log_sum - by_log_p, by_picked + by_log_p, given.picks[:, 0]  # type: ignore[index]
        numbers = graph.call(torch.arange, graph.number(rows.sizes[0]), device=fake(self.descendants.product).device)
        given = self._inputs(graph, rows, head := rows.head(graph))._replace(
            by_row=stacked([numbers.float()]),
            by_column=columns.table_of_rows(graph, vectors),
            terms=rows.table_of_rows(graph, [rows.descendants.terms[it].make(graph).detach() for it in rows.vectors]),
        )
        results = linear_row_sums(given, self.spec, self.budget)
        of_rows = _statistics(*(results.table[at] for at in (0, 1, 3)))
        values = {
            node: call.value(graph, call.descendants.values[node], known)
            for call, known in ((rows, of_rows), (columns, of_columns))
            for node in call.outputs
        }
        return self.replacement_of(graph, values, head, results)
