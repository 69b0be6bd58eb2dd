"""What a program wants of a table of reductions, and the call of `linear_row_sums` that provides it."""

import functools
import itertools
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from ...kernels.formula.expr import Expr, detach, numbered
from ...kernels.loss import spec as single
from ...kernels.loss.sums.spec import (
    MOST_PICKS,
    PRODUCTS,
    Counts,
    Inputs,
    Reduction,
    Spec,
    Trained,
    results_of,
    table_text,
)
from ...ops._copy import stacked
from ...ops._loss.sums import linear_row_sums
from ..core.calls import call_of
from ..core.candidate import Builder, Replacement
from ..core.graph import fake
from .formulas import Formulas
from .logits import Logits, Rows, Unsupported, Varies, only_where
from .matrices import Matrix
from .op_call import OpCall, text
from .origins import origin
from .table import Entry


@dataclass(frozen=True)
class SumsCall(OpCall):
    descendants: Formulas

    @functools.cached_property
    def rows(self) -> dict[fx.Node, Rows]:
        """A row that one output drops may be active for another, and there its terms are zeros."""
        found = {node: self.descendants.as_rows(node) for node in self.outputs}
        return {
            node: replace(rows, formula=only_where(self.descendants.membership(rows.layout), rows.formula))
            if rows.layout.drops_rows
            else rows
            for node, rows in found.items()
        }

    @functools.cached_property
    def entries(self) -> dict[int, Entry]:
        """By their numbers in the whole table, which may have more."""
        table = self.descendants.table
        return {at: table.entries[at] for at in table.needed_by(*(it.formula for it in self.rows.values()))}

    @property
    def transforms(self) -> list[Expr]:
        return [entry.formula for entry in self.entries.values()]

    @property
    def key(self) -> Hashable:
        return self.flipped, "sums"

    @functools.cached_property
    def _matrices(self) -> tuple[list[Expr], list[Expr]]:
        return self.descendants.operands.used_in(*self.transforms)

    @property
    def second(self) -> Matrix | None:
        return next((self.descendants.operands.found[it] for it in self._matrices[0]), None)

    @property
    def tiles(self) -> list[Matrix]:
        return [self.descendants.operands.found[it] for it in self._matrices[1]]

    @functools.cached_property
    def slots(self) -> dict[Expr, range]:
        picks = list(dict.fromkeys(entry.picks for entry in self.entries.values() if entry.picks is not None))
        ends = [0, *itertools.accumulate(self.descendants.slots[it] for it in picks)]
        return dict(zip(picks, itertools.starmap(range, itertools.pairwise(ends)), strict=True))

    def unsupported(self) -> str | None:
        returned = [entry.picks for entry in self.entries.values() if entry.kind == "each"]
        if len(returned) > len(set(returned)):
            return "the program goes on with two formulas of the same picked columns"
        if sum(map(len, self.slots.values())) > MOST_PICKS:
            return f"more than {MOST_PICKS} columns are picked in a row"
        try:
            self.descendants.operands.checked(*self.transforms)
            self.descendants.check_gradients(self._learned)
        except Unsupported as error:
            return str(error)
        return None

    @functools.cached_property
    def _learned(self) -> set[Expr]:
        outputs = (rows.formula for node, rows in self.rows.items() if fake(node).requires_grad)
        return set(filter(self.descendants.is_learned, self.descendants.table.reached_from(*outputs)))

    @functools.cached_property
    def all_trained(self) -> Trained:
        first = self.trained_operands if single.PRODUCT in self._learned else single.Trained()
        linear = self.second.linear if self.second and self._matrices[0][0] in self._learned else None
        second = [linear.x, linear.weight, linear.bias] if linear else [None] * 3
        scalars, by_row = (not self._learned.isdisjoint(self.terms_that(it)) for it in (Varies.NOT, Varies.ROW))
        flags = (node is not None and fake(node).requires_grad for node in second)
        return Trained._make([*first._replace(scalars=scalars), *flags, by_row])

    @property
    def trained(self) -> single.Trained:
        return self.all_trained.heads[0]

    @property
    def trains(self) -> bool:
        return any(self.all_trained)

    @property
    def has_metrics(self) -> bool:
        return self.objective is not None and self.objective.has_metrics

    @property
    def vectors(self) -> list[Expr]:
        return [] if self.objective is None else self.descendants.terms.used_in(self.objective.formula)

    @property
    def counts(self) -> Counts:
        tables = (*map(self.terms_that, (Varies.NOT, Varies.ROW, Varies.COLUMN, Varies.PICK)), self.vectors)
        return Counts(1 + len(self._matrices[0]), len(self.tiles), *map(len, tables))

    @functools.cached_property
    def _results(self) -> dict[Expr, Expr]:
        pairs = (zip(results_of(old), results_of(new), strict=True) for new, old in enumerate(self.entries))
        return dict(itertools.chain(*pairs))

    @functools.cached_property
    def spec(self) -> Spec:
        names = self._results | dict.fromkeys(self._matrices[0], PRODUCTS[1])
        names |= zip(self._matrices[1], numbered("m", len(self.tiles)), strict=True)
        for prefix, varies in zip("srcp", (Varies.NOT, Varies.ROW, Varies.COLUMN, Varies.PICK), strict=True):
            for term, name in zip(terms := self.terms_that(varies), numbered(prefix, len(terms)), strict=True):
                names[term] = name if term in self._learned else detach(name)
        reductions = [
            Reduction(kind, formula.replaced(names), None if picks is None else self.slots[picks])
            for kind, formula, picks in self.entries.values()
        ]
        spec = Spec(table_text(reductions), metrics=self.has_metrics, **self.shown)
        if self.objective is None:
            return spec
        objective = text(self.objective.formula.replaced(self._results), self.vectors, "t")
        return spec._replace(objective=objective, trained=self.all_trained)

    @property
    def needs(self) -> set[Expr]:
        return {need for rows in self.rows.values() for need in rows.needs}

    @property
    def inputs(self) -> tuple[fx.Node, ...]:
        matrices = (node for matrix in (*self.tiles, *filter(None, [self.second])) for node in matrix.sources)
        return tuple(dict.fromkeys([*self.inputs_with(*self.slots), *matrices]))

    @property
    def saved_inputs(self) -> list[fx.Node]:
        """Of a frozen second head, stock saves nothing. Tiles and parameters are too large to copy."""
        saved = self.saved_operands(recomputes := self.trains and (self.objective is None or self.has_metrics))
        second = self.second.sources if self.second and recomputes else []
        return saved + [node for node in second if not isinstance(fake(origin(node).base), torch.nn.Parameter)]

    @property
    def place(self) -> fx.Node:
        """A loss on the hard labels may precede the teacher. The op then waits until that loss is read."""
        first = min(self.outputs)
        needed = max((it.node for it in (*self.tiles, *filter(None, [self.second]))), default=first)
        earlier = [node for node in self.outputs if node < needed]
        latest = min(
            [*(node for node in self.outputs if node >= needed), *(it for node in earlier for it in node.users)]
        )
        can_wait = call_of(latest).position > call_of(needed).position and not any(call_of(it).writes for it in earlier)
        return latest if earlier and can_wait else first

    def notes(self) -> list[str]:
        kinds = [entry.kind if entry.picks is None else f"{entry.kind} of picks" for entry in self.entries.values()]
        notes = [f"{len(self.tiles)} more of their size in memory"] * bool(self.tiles)
        return [*notes, f"reductions: {', '.join(kinds)}"]

    def _second_head(self, graph: Builder) -> dict[str, Tensor | None]:
        if (second := self.second) is None or second.linear is None:
            return {}
        x = second.linear.cast(second.node, second.flattened(graph))
        x = x if second.alignment.is_identity else x.index_select(0, second.row_numbers(graph))
        weight, bias = second.linear.parameters(graph)
        for part in (step.index(graph) for step in second.slices):
            weight, bias = weight[part], None if bias is None else bias[part]
        return {"second_x": x, "second_weight": weight, "second_bias": bias}

    def _tiles(self, graph: Builder) -> dict[str, Tensor]:
        tensors = {}
        for name, matrix in zip(("tile", "second_tile"), self.tiles, strict=False):
            parts = (step.index(graph) for step in matrix.slices)
            tensors[name] = functools.reduce(lambda tile, part: tile[:, part], parts, matrix.flattened(graph))
        return tensors | ({"tile_rows": stacked([it.row_numbers(graph) for it in self.tiles])} if tensors else {})

    def _picks(self, graph: Builder) -> dict[str, Tensor]:
        terms, count = self.descendants.terms, sum(map(len, self.slots.values()))
        if not count:
            return {}
        columns = [terms[picks].make(graph).reshape(-1, len(slots)) for picks, slots in self.slots.items()]
        by_pick = []
        for term in self.terms_that(Varies.PICK):
            slots = next(self.slots[it.picks] for it in self.entries.values() if it.picks and it.formula.has(term))
            by_pick.append(F.pad(terms[term].make(graph), (slots.start, count - slots.stop)))
        return {"picks": torch.cat(columns, 1)} | ({"by_pick": stacked(by_pick)} if by_pick else {})

    def _picked(self, graph: Builder, logits: Logits, picked: Tensor, shape: Any) -> Tensor:
        slots = self.slots[logits.picks]  # type: ignore[index]
        values = logits.layout.rows_from_rows(graph, picked[:, slots.start : slots.stop])
        others = [size for at, size in enumerate(shape) if at != logits.axis]
        return values.reshape([*graph.numbers(others), len(slots)]).movedim(-1, logits.axis).clone()

    def replacement(self, graph: Builder) -> Replacement:
        head, wanted = self.head(graph), self.all_trained._asdict()
        tensors: dict[str, Any] = {name: it for name, it in head._asdict().items() if name in Inputs._fields}
        tensors |= self._second_head(graph) | self._tiles(graph) | self._picks(graph)
        tensors["terms"] = self.table_of_rows(
            graph, [self.descendants.terms[it].make(graph).detach() for it in self.vectors]
        )
        given = Inputs(**{name: it if it is None or wanted.get(name) else it.detach() for name, it in tensors.items()})
        results = linear_row_sums(given, self.spec, self.budget)
        known = {
            old: results.table[at] if at % 2 else results.table[at].detach() for at, old in enumerate(self._results)
        }
        values = {
            node: self.value(graph, self.rows[node], known)
            if isinstance(value := self.descendants.values[node], Rows)
            else self._picked(graph, value, results.picked, fake(node).shape)
            for node in self.outputs
        }
        return self.replacement_of(graph, values, head, results)
