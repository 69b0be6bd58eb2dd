"""What a program wants of one group of statistics, and the op call and arithmetic that provide it."""

import functools
import math
import operator
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from ... import _private
from ..._settings import Settings, workspace_bytes
from ...kernels.formula import evaluation, syntax
from ...kernels.formula.algebra import as_polynomial
from ...kernels.formula.expr import ONE, ZERO, Expr, Kind, cast, numbered
from ...kernels.formula.gradient import gradients
from ...kernels.formula.programs import value_of
from ...kernels.loss.spec import PRODUCT, Extras, Head, Keeps, Spec, Trained
from ...kernels.specs import encode
from ...ops._copy import stacked
from ...ops._loss.second_derivative import refuse_second_derivative
from ...ops._loss.statistics import linear_statistics
from ..core.calls import FINAL
from ..core.candidate import Builder, OutputWrapper, Replacement
from ..core.graph import fake
from ..core.linear import Linear
from ..core.low_rank import depth_of
from . import sharding
from .descendants import Descendants
from .heads import Layer
from .logits import ARGMAX, ENTROPY, LOG_P, LOG_SUM, PICKED, STATISTICS, WEIGHTED, Group, Rows
from .returned import output_wrapper
from .uses import Objective


def text(formula: Expr, variables: Sequence[Expr], prefix: str) -> str:
    return syntax.text(formula.replaced(dict(zip(variables, numbered(prefix, len(variables)), strict=True))))


@dataclass(frozen=True)
class LossCall:
    layer: Layer
    descendants: Descendants
    group: Group
    outputs: list[fx.Node]
    returned: fx.Node | None
    settings: Settings
    objective: Objective | None = None
    keeps: Keeps = Keeps()  # noqa: RUF009

    @property
    def linear(self) -> Linear:
        return self.layer.linear

    @property
    def rank(self) -> int:
        """Of all adapters."""
        return sum(depth_of(adapter.expand) for adapter in self.layer.adapters)

    def uses(self, *symbols: Expr) -> bool:
        return any(self.descendants.values[node].formula.has(*symbols) for node in self.outputs)

    @property
    def flipped(self) -> bool:
        """Whether the reduction runs over the rows of `x`, so that the operands change places."""
        return bool(self.descendants.values[self.descendants.product].axis != fake(self.descendants.product).ndim - 1)

    @property
    def key(self) -> Hashable:
        """Equal for the ways to compute the same statistics."""
        return self.flipped, self.group.columns.key, self.spec.transform

    @property
    def is_checkpointed(self) -> bool:
        return not self.descendants.product.graph.output_node().meta[FINAL]

    @property
    def ranks(self) -> int:
        return sharding.ranks(self.linear)

    @property
    def sizes(self) -> tuple[Any, Any, Any]:
        """The op's rows, columns and depth."""
        shape = fake(self.descendants.product).shape
        return shape[-1] if self.flipped else math.prod(shape[:-1]), self.group.width, fake(self.linear.x).shape[-1]

    @property
    def scalars(self) -> list[Expr]:
        shown = [self.descendants.values[self.returned].formula] if self.returned else []
        return self.descendants.terms.used_in(self.group.transform, *shown)

    @property
    def writes_logits(self) -> bool:
        """Whatever restores a precompiled graph would not wrap its outputs."""
        drops = self.settings.drop_logits and not _private.may_be_restored() and not _private.feeds_a_later_split()
        return self.returned is not None and not drops

    @property
    def _scale(self) -> float | None:
        """The number that the transform multiplies by, if that is all that it does."""
        polynomial = as_polynomial(self.group.transform, [PRODUCT]) or {}
        return polynomial[1,].value if polynomial.keys() == {(1,)} else None

    @property
    def extras(self) -> list[Expr]:
        """The statistics that cost the kernel more. The sum of logits that are affine in `x` is cheaper outside it."""
        affine = self._scale is not None and not self.ranks and not self.rank
        return [symbol for symbol in (*[WEIGHTED] * (not affine), ENTROPY, ARGMAX) if self.uses(symbol)]

    @property
    def dense_outputs(self) -> list[fx.Node]:
        """Those whose gradient is more than a multiple of the softmax and one entry."""
        values, extras = self.descendants.values, [symbol for symbol in self.extras if symbol != ARGMAX]
        return [node for node in self.outputs if any(it != ZERO for it in gradients(values[node].formula, extras))]

    @property
    def has_metrics(self) -> bool:
        return self.objective.has_metrics if self.objective else any(self.keeps) and bool(self.dense_outputs)

    @property
    def needs(self) -> set[Expr]:
        """Each is true for rows that the op must compute."""
        computed = [symbol for symbol in (*STATISTICS, ARGMAX) if symbol != WEIGHTED or symbol in self.extras]
        rows = (self.descendants.values[node] for node in self.outputs)
        return {need for row in rows if row.formula.has(*computed) for need in row.needs}

    @property
    def spec(self) -> Spec:
        extras = Extras(**{symbol.label: True for symbol in self.extras})
        spec = Spec(text(self.group.transform, self.scalars, "s"), extras, keeps=self.keeps, metrics=self.has_metrics)
        if self.objective is not None:
            spec = spec._replace(objective=text(self.objective.formula, self.vectors, "t"))
        if self.objective is not None or self.keeps.input_gradient:
            spec = spec._replace(trained=self.trained)
        if self.returned is not None and self.writes_logits:
            spec = spec._replace(logits=text(self.descendants.values[self.returned].formula, self.scalars, "s"))
            spec = spec._replace(logits_dtype=str(fake(self.returned).dtype).removeprefix("torch."))
        return spec

    @property
    def sums_outside(self) -> bool:
        return self.uses(WEIGHTED) and WEIGHTED not in self.extras

    @property
    def vectors(self) -> list[Expr]:
        """What the objective reads besides the op's statistics."""
        assert self.objective is not None
        return [*[WEIGHTED] * self.sums_outside, *self.descendants.terms.used_in(self.objective.formula)]

    def _sources(self, terms: Sequence[Expr]) -> list[fx.Node]:
        return [source for term in terms for source in self.descendants.terms[term].sources]

    @property
    def trained(self) -> Trained:
        operands = [self.layer.lefts, [self.linear.weight]][:: -1 if self.flipped else 1]
        tensors = (
            *operands,
            [*filter(None, [self.group.columns.bias])],
            self._sources(self.scalars),
            self.layer.rights[1:],
        )
        wanted = any(fake(node).requires_grad for node in self.outputs)
        return Trained(*(wanted and any(fake(node).requires_grad for node in nodes) for nodes in tensors))

    @property
    def inputs(self) -> tuple[fx.Node, ...]:
        rows = [self.descendants.values[node] for node in self.outputs]
        formulas = [*(row.formula for row in rows), *(need for row in rows for need in row.needs)]
        formulas += filter(None, [*self.group.shared.values(), self.objective and self.objective.formula])
        sources = self._sources([*self.scalars, *self.descendants.terms.used_in(*formulas)])
        operands = *self.layer.lefts, *self.layer.rights, self.group.columns.bias
        return tuple(dict.fromkeys(filter(None, [*operands, *sources])))

    @property
    def saved_inputs(self) -> list[fx.Node]:
        """To compute the logits again takes every operand. Stock saves a factor only for the other's gradient."""
        link = self.returned if self.returned and self.writes_logits and fake(self.returned).requires_grad else None
        slopes = gradients(self.descendants.values[link].formula, [PRODUCT, *self.scalars]) if link else []
        early = self.keeps.input_gradient or (self.objective is not None and not self.has_metrics)
        recomputes, saved = any(self.trained) and not early, []
        if link or recomputes:
            saved += [*self._sources(self.scalars), *self.linear.copied_factors]
        if recomputes or any(slope.has(PRODUCT) for slope in slopes):
            saved += [*self.linear.unsaved_factors, *filter(None, [self.group.columns.bias])]
        return saved

    def _head(self, graph: Builder) -> Head:
        terms, columns = self.descendants.terms, self.group.columns
        x, weight = self.linear.operands(graph.operand(self.linear.x), graph.operand(self.linear.weight))
        if self.flipped:
            x, weight = weight, x.reshape(graph.numbers([fake(self.descendants.product).shape[0], self.sizes[2]]))
        (x, expand), bias = self.layer.widened(graph, x), None
        if columns.bias is not None:
            bias = graph.tensor(columns.bias)
            bias = bias if fake(columns.bias).ndim == 1 else bias.reshape(-1)
        for part in (step.index(graph) for step in columns.slices):
            weight, bias, expand = weight[part], *(None if it is None else it[part] for it in (bias, expand))
        scalars = stacked([terms[term].make(graph) for term in self.scalars]) if self.scalars else None
        needs = [] if ONE in self.needs else sorted(self.needs, key=repr)
        masks = [self._evaluated(graph, cast(need, Kind.BOOL), {}) for need in needs]
        wanted = {"pick": self.uses(PICKED, LOG_P), "class_weight": self.uses(WEIGHTED)}
        shared = {name: terms[term].make(graph) for name, term in self.group.shared.items() if term and wanted[name]}
        return Head(
            x, weight, bias, scalars, expand, functools.reduce(operator.or_, masks) if masks else None, **shared
        )

    def _weighted_outside(self, graph: Builder, head: Head) -> Tensor:
        """`WEIGHTED` from the weighted sum of the weight's rows. Inductor fuses its gradient with the op's."""
        ones = graph.full(graph.numbers([self.group.width]), 1.0)
        weights = ones if head.class_weight is None else head.class_weight
        total = (head.x.float() * (head.weight.float() * weights[:, None]).sum(0)).sum(-1).reshape(-1)
        if head.bias is not None:
            total = total + (head.bias.float() * weights).sum()
        assert self._scale is not None
        return total * self._scale

    def _evaluated(self, graph: Builder, formula: Expr, statistics: dict[Expr, Tensor]) -> Tensor:
        terms = self.descendants.terms
        known = statistics | {term: terms[term].make(graph) for term in terms.used_in(formula)}
        return evaluation.in_torch(value_of(formula, list(known)), list(known.values()), next(iter(known.values())))[0]

    def _value(self, graph: Builder, rows: Rows, statistics: dict[Expr, Tensor]) -> Tensor:
        terms, result = self.descendants.terms, self._evaluated(graph, rows.formula, statistics)
        if not rows.formula.has(*statistics):  # As the sum of a softmax is. It still requires a gradient, of zero.
            result = result.where(result.new_ones((), dtype=torch.bool), statistics[LOG_SUM])
        result = rows.layout.from_rows(graph, result)
        # The program may write to the result, which must then not be a view of the statistics.
        return result.clone() if rows.offset is None else result + terms[rows.offset].make(graph)

    def _wrapper(self, graph: Builder, returned: fx.Node, head: Head, logits: Tensor) -> OutputWrapper:
        transform = text(self.descendants.values[returned].formula, self.scalars, "s")
        written = logits if self.writes_logits else workspace_bytes(self.settings.workspace)
        return output_wrapper(graph, returned, self.linear, self.group.columns.bias, head, transform, written)

    def _sharded(self, graph: Builder, head: Head, spec: Spec, budget: int) -> Replacement:
        from ...ops._loss.sharded import (  # Not every build has `torch.distributed`.
            replicated_beside,
            sharded_statistics,
        )

        table = graph.call(sharded_statistics, *head, spec=encode(spec), workspace=budget)
        statistics = {symbol: table[at] for at, symbol in enumerate([*STATISTICS, ARGMAX])}
        values = {node: self._value(graph, self.descendants.values[node], statistics) for node in self.outputs}
        for node in filter(sharding.placements_of, self.outputs):
            values[node] = graph.call(replicated_beside, head.weight, values[node])
        return Replacement(values, after_call=refuse_second_derivative if any(spec.trained) else None)

    def replacement(self, graph: Builder) -> Replacement:
        head, terms, spec = self._head(graph), self.descendants.terms, self.spec
        budget = workspace_bytes(self.settings.workspace)
        if self.ranks:
            return self._sharded(graph, head, spec, budget)
        outside = {WEIGHTED: self._weighted_outside(graph, head)} if self.sums_outside else {}
        if self.objective is not None:
            vectors = [outside[term] if term in outside else terms[term].make(graph) for term in self.vectors]
            rows = [vector.detach().float().expand(graph.numbers(self.sizes[:1])) for vector in vectors]
            head = head._replace(terms=stacked(rows) if rows else None)
        results = linear_statistics(head, spec, budget)
        statistics = dict(zip(STATISTICS, results.statistics, strict=True)) | {ARGMAX: results.argmax} | outside
        return Replacement(
            {node: self._value(graph, self.descendants.values[node], statistics) for node in self.outputs},
            {} if self.objective is None else {self.objective.node: results.gradient_carrier},
            {node: self._wrapper(graph, node, head, results.logits) for node in filter(None, [self.returned])},
            refuse_second_derivative if any(spec.trained) else None,
            self.objective is not None and self.objective.has_metrics,
        )
