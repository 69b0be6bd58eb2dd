"""What the calls of the two ops share: the head's operands, the rows that count, and the arithmetic after the op."""

import functools
import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from ... import _private
from ..._settings import Settings, workspace_bytes
from ...kernels.formula import evaluation, syntax
from ...kernels.formula.algebra import without_detach
from ...kernels.formula.expr import ONE, Expr, Kind, cast, numbered
from ...kernels.formula.gradient import gradients
from ...kernels.formula.programs import value_of
from ...kernels.loss.spec import PRODUCT, Head, Keeps, Trained
from ...ops._copy import stacked
from ...ops._loss.second_derivative import refuse_second_derivative
from ..core.calls import FINAL
from ..core.candidate import Builder, OutputWrapper, Replacement
from ..core.graph import fake, name_of_dtype
from ..core.linear import Linear
from ..core.low_rank import depth_of
from . import sharding
from .descendants import Descendants
from .heads import Layer
from .logits import Group, Rows, Varies
from .returned import output_wrapper
from .uses import Objective


def renamed(formula: Expr, variables: Sequence[Expr], prefix: str) -> Expr:
    return formula.replaced(dict(zip(variables, numbered(prefix, len(variables)), strict=True)))


def text(formula: Expr, variables: Sequence[Expr], prefix: str) -> str:
    return syntax.text(renamed(formula, variables, prefix))


@dataclass(frozen=True)
class OpCall(ABC):
    layer: Layer
    descendants: Descendants
    group: Group
    outputs: list[fx.Node]
    returned: fx.Node | None
    settings: Settings
    objective: Objective | None = None
    keeps: Keeps = Keeps()  # noqa: RUF009

    @property
    @abstractmethod
    def transforms(self) -> list[Expr]:
        """What the op computes of each entry."""

    @property
    @abstractmethod
    def key(self) -> Hashable:
        """Equal for the ways to compute the same results."""

    @property
    @abstractmethod
    def needs(self) -> set[Expr]:
        """Each is true for rows that the op must compute."""

    @property
    @abstractmethod
    def trained(self) -> Trained: ...

    @property
    @abstractmethod
    def inputs(self) -> tuple[fx.Node, ...]: ...

    @property
    @abstractmethod
    def saved_inputs(self) -> list[fx.Node]: ...

    @abstractmethod
    def unsupported(self) -> str | None: ...

    @abstractmethod
    def notes(self) -> list[str]:
        """For the report."""

    @abstractmethod
    def replacement(self, graph: Builder) -> Replacement: ...

    @property
    def trains(self) -> bool:
        return any(self.trained)

    @property
    def place(self) -> fx.Node:
        return min(self.outputs)

    @property
    def linear(self) -> Linear:
        return self.layer.linear

    @property
    def budget(self) -> int:
        return workspace_bytes(self.settings.workspace)

    @property
    def rank(self) -> int:
        """Of all adapters."""
        return sum(depth_of(adapter.expand) for adapter in self.layer.adapters)

    @property
    def flipped(self) -> bool:
        """Whether the reduction runs over the rows of `x`, so that the operands change places."""
        return bool(self.descendants.values[self.descendants.product].axis != fake(self.descendants.product).ndim - 1)

    @property
    def is_checkpointed(self) -> bool:
        return not self.descendants.product.graph.output_node().meta[FINAL]

    @property
    def ranks(self) -> int:
        return sharding.ranks(self.linear)

    @property
    def sizes(self) -> tuple[Any, Any, Any]:
        """The op's rows, columns and depth."""
        shape = fake(self.linear.x if self.layer.pieces else self.descendants.product).shape
        return shape[-1] if self.flipped else math.prod(shape[:-1]), self.group.width, fake(self.linear.x).shape[-1]

    @property
    def _shown(self) -> Expr:
        return without_detach(self.descendants.values[self.returned].formula) if self.returned else PRODUCT

    def terms_that(self, varies: Varies) -> list[Expr]:
        """Of those that the op reads for each entry."""
        terms = self.descendants.terms
        return [term for term in terms.used_in(*self.transforms, self._shown) if terms.varies(term) == varies]

    @property
    def scalars(self) -> list[Expr]:
        return self.terms_that(Varies.NOT)

    @property
    def writes_logits(self) -> bool:
        """Whatever restores a precompiled graph would not wrap its outputs."""
        drops = self.settings.drop_logits and not _private.may_be_restored() and not _private.feeds_a_later_split()
        return self.returned is not None and not drops

    @property
    def shown(self) -> dict[str, Any]:
        """The fields of a spec that have the op write the returned logits."""
        if self.returned is None or not self.writes_logits:
            return {}
        return {
            "logits": text(self._shown, self.scalars, "s"),
            "logits_dtype": name_of_dtype(fake(self.returned).dtype),
        }

    def sources(self, terms: Sequence[Expr]) -> list[fx.Node]:
        return [source for term in terms for source in self.descendants.terms[term].sources]

    @property
    def trained_operands(self) -> Trained:
        """Those that require a gradient."""
        operands = [self.layer.lefts, [self.linear.weight]][:: -1 if self.flipped else 1]
        tensors = (
            *operands,
            [*filter(None, [self.group.columns.bias])],
            self.sources(self.scalars),
            self.layer.rights[1:],
        )
        return Trained(*(any(fake(node).requires_grad for node in nodes) for nodes in tensors))

    def inputs_with(self, *terms: Expr) -> tuple[fx.Node, ...]:
        rows = [self.descendants.as_rows(node) for node in self.outputs]
        formulas = [*(row.formula for row in rows), *(need for row in rows for need in row.needs), *terms]
        formulas += [*self.transforms, self._shown, *([self.objective.formula] if self.objective else [])]
        operands = *self.layer.lefts, *self.layer.rights, self.group.columns.bias
        return tuple(dict.fromkeys(filter(None, [*operands, *self.sources(self.descendants.terms.used_in(*formulas))])))

    def saved_operands(self, recomputes: bool) -> list[fx.Node]:
        """To compute the logits again takes every operand. Stock saves a factor only for the other's gradient."""
        link = self.returned if self.returned and self.writes_logits and fake(self.returned).requires_grad else None
        slopes, saved = gradients(self._shown, [PRODUCT, *self.scalars]) if link else [], []
        if link or recomputes:
            saved += [*self.sources(self.scalars), *self.linear.copied_factors]
        if recomputes or any(slope.has(PRODUCT) for slope in slopes):
            saved += [*self.linear.unsaved_factors, *filter(None, [self.group.columns.bias])]
        return saved

    def table_of_rows(self, graph: Builder, vectors: Sequence[Tensor]) -> Tensor | None:
        return stacked([it.float().expand(graph.numbers(self.sizes[:1])) for it in vectors]) if vectors else None

    def head(self, graph: Builder) -> Head:
        terms, columns = self.descendants.terms, self.group.columns
        x, weight = self.linear.operands(graph.operand(self.linear.x), graph.operand(self.linear.weight))
        if self.flipped:
            x, weight = weight, x.reshape(graph.numbers([fake(self.descendants.product).shape[0], self.sizes[2]]))
        (x, expand), bias = self.layer.widened(graph, x), None
        if columns.bias is not None:
            bias = graph.tensor(columns.bias)
            bias = bias if fake(columns.bias).ndim == 1 else bias.reshape(-1)
            bias = bias if columns.scale == 1 else bias.float() * columns.scale
        for part in (step.index(graph) for step in columns.slices):
            weight, bias, expand = weight[part], *(None if it is None else it[part] for it in (bias, expand))
        scalars, by_row, by_column = (
            stacked([terms[term].make(graph) for term in own]) if (own := self.terms_that(varies)) else None
            for varies in (Varies.NOT, Varies.ROW, Varies.COLUMN)
        )
        needs = [] if ONE in self.needs else sorted(self.needs, key=repr)
        masks = [self.evaluated(graph, cast(need, Kind.BOOL), {}) for need in needs]
        active = functools.reduce(operator.or_, masks) if masks else None
        return Head(x, weight, bias, scalars, expand, active, by_row=by_row, by_column=by_column)

    def evaluated(self, graph: Builder, formula: Expr, results: dict[Expr, Tensor]) -> Tensor:
        terms = self.descendants.terms
        known = results | {term: terms[term].make(graph) for term in terms.used_in(formula)}
        # Were the constants made like a result, a checkpoint would call the op again for their sake.
        like = graph.full((), 0.0) if results else next(iter(known.values()))
        return evaluation.in_torch(value_of(formula, list(known)), list(known.values()), like)[0]

    def value(self, graph: Builder, rows: Rows, results: dict[Expr, Tensor]) -> Tensor:
        """The second of `results` is differentiable."""
        terms, result = self.descendants.terms, self.evaluated(graph, rows.formula, results)
        if not rows.formula.has(*results):  # As the sum of a softmax is. It still requires a gradient, of zero.
            result = result.where(result.new_ones((), dtype=torch.bool), list(results.values())[1])
        result = rows.layout.from_rows(graph, result)
        # The program may write to the result, which must then not be a view of the op's.
        return result.clone() if rows.offset is None else result + terms[rows.offset].make(graph)

    def _wrapper(self, graph: Builder, returned: fx.Node, head: Head, logits: Tensor) -> OutputWrapper:
        transform, written = text(self._shown, self.scalars, "s"), logits if self.writes_logits else self.budget
        return output_wrapper(graph, returned, self.linear, self.group.columns.bias, head, transform, written)

    def replacement_of(self, graph: Builder, values: dict[fx.Node, Tensor], head: Head, results: Any) -> Replacement:
        """`results` are the op's."""
        early = self.objective is not None or self.keeps.input_gradient
        return Replacement(
            values,
            {} if self.objective is None else {self.objective.node: results.gradient_carrier},
            {node: self._wrapper(graph, node, head, results.logits) for node in filter(None, [self.returned])},
            refuse_second_derivative if early and self.trains else None,
            self.objective is not None and self.objective.has_metrics,
        )
