"""What a program wants of one group of statistics, and the call of `linear_statistics` that provides it."""

from collections.abc import Hashable
from dataclasses import dataclass

from torch import Tensor, fx

from ...kernels.formula.algebra import as_polynomial
from ...kernels.formula.expr import ZERO, Expr
from ...kernels.formula.gradient import gradients
from ...kernels.loss.spec import PRODUCT, Extras, Head, Spec, Trained
from ...kernels.specs import encode
from ...ops._loss.second_derivative import refuse_second_derivative
from ...ops._loss.statistics import linear_statistics
from ..core.candidate import Builder, Replacement
from ..core.graph import fake
from . import labels, sharding
from .logits import ARGMAX, ENTROPY, LOG_P, PICKED, STATISTICS, WEIGHTED, Varies
from .op_call import OpCall, renamed, text


@dataclass(frozen=True)
class LossCall(OpCall):
    def uses(self, *symbols: Expr) -> bool:
        return any(self.descendants.values[node].formula.has(*symbols) for node in self.outputs)

    @property
    def transforms(self) -> list[Expr]:
        return [self.group.transform]

    @property
    def transform(self) -> str:
        formula = renamed(self.group.transform, self.terms_that(Varies.ROW), "r")
        return text(renamed(formula, self.terms_that(Varies.COLUMN), "c"), self.scalars, "s")

    @property
    def key(self) -> Hashable:
        return self.flipped, self.group.columns.key, self.transform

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
        computed = [symbol for symbol in (*STATISTICS, ARGMAX) if symbol != WEIGHTED or symbol in self.extras]
        rows = (self.descendants.values[node] for node in self.outputs)
        return {need for row in rows if row.formula.has(*computed) for need in row.needs}

    @property
    def spec(self) -> Spec:
        extras, guarded = Extras(**{symbol.label: True for symbol in self.extras}), bool(self.group.shared.get("guard"))
        spec = Spec(self.transform, extras, keeps=self.keeps, metrics=self.has_metrics, guarded=guarded, **self.shown)
        if self.objective is not None:
            spec = spec._replace(objective=text(self.objective.formula, self.vectors, "t"))
        if self.objective is not None or self.keeps.input_gradient:
            spec = spec._replace(trained=self.trained)
        return spec

    @property
    def sums_outside(self) -> bool:
        return self.uses(WEIGHTED) and WEIGHTED not in self.extras

    @property
    def vectors(self) -> list[Expr]:
        """What the objective reads besides the op's statistics."""
        assert self.objective is not None
        return [*[WEIGHTED] * self.sums_outside, *self.descendants.terms.used_in(self.objective.formula)]

    @property
    def trained(self) -> Trained:
        return self.trained_operands if any(fake(node).requires_grad for node in self.outputs) else Trained()

    @property
    def inputs(self) -> tuple[fx.Node, ...]:
        return self.inputs_with(*(it.term for it in self.group.labels), *filter(None, self.group.shared.values()))

    @property
    def saved_inputs(self) -> list[fx.Node]:
        early = self.keeps.input_gradient or (self.objective is not None and not self.has_metrics)
        return [*self.saved_operands(self.trains and not early), *self.linear.copied_factors * self.sums_outside]

    def unsupported(self) -> str | None:
        if self.ranks and self.group.columns.slices:
            return "a sharded vocabulary is sliced"
        if self.ranks and (self.terms_that(Varies.ROW) or self.terms_that(Varies.COLUMN) or self.spec.guarded):
            return "on a sharded vocabulary, the logits meet more than scalars, or an entropy is guarded"
        return None

    def notes(self) -> list[str]:
        return [*[f"z = {self.transform}"] * (self.group.transform != PRODUCT), *map(str, self.extras)]

    def head(self, graph: Builder) -> Head:
        terms, head, class_weight = self.descendants.terms, super().head(graph), self.group.shared.get("class_weight")
        if self.uses(PICKED, LOG_P):
            head = head._replace(pick=labels.merged([terms[it.term].make(graph) for it in self.group.labels]))
        if class_weight and self.uses(WEIGHTED):
            head = head._replace(class_weight=terms[class_weight].make(graph))
        vectors = {name: getattr(head, name) for name in ("by_row", "by_column")}
        return head._replace(**{name: it.detach() for name, it in vectors.items() if it is not None})

    def _weighted_outside(self, graph: Builder, head: Head) -> Tensor:
        """`WEIGHTED` from the weighted sum of the weight's rows. Inductor fuses its gradient with the op's."""
        ones = graph.full(graph.numbers([self.group.width]), 1.0)
        weights = ones if head.class_weight is None else head.class_weight
        total = (head.x.float() * (head.weight.float() * weights[:, None]).sum(0)).sum(-1).reshape(-1)
        if head.bias is not None:
            total = total + (head.bias.float() * weights).sum()
        assert self._scale is not None
        return total * self._scale

    def _sharded(self, graph: Builder, head: Head) -> Replacement:
        from ...ops._loss.sharded import (  # Not every build has `torch.distributed`.
            replicated_beside,
            sharded_statistics,
        )

        table = graph.call(sharded_statistics, *head, spec=encode(self.spec), workspace=self.budget)
        statistics = {symbol: table[at] for at, symbol in enumerate([*STATISTICS, ARGMAX])}
        values = {node: self.value(graph, self.descendants.values[node], statistics) for node in self.outputs}
        for node in filter(sharding.placements_of, self.outputs):
            values[node] = graph.call(replicated_beside, head.weight, values[node])
        return Replacement(values, after_call=refuse_second_derivative if any(self.spec.trained) else None)

    def replacement(self, graph: Builder) -> Replacement:
        head, terms = self.head(graph), self.descendants.terms
        if self.ranks:
            return self._sharded(graph, head)
        outside = {WEIGHTED: self._weighted_outside(graph, head)} if self.sums_outside else {}
        if self.objective is not None:
            vectors = [outside[term] if term in outside else terms[term].make(graph) for term in self.vectors]
            head = head._replace(terms=self.table_of_rows(graph, [vector.detach() for vector in vectors]))
        results = linear_statistics(head, self.spec, self.budget)
        statistics = dict(zip(STATISTICS, results.statistics, strict=True)) | {ARGMAX: results.argmax} | outside
        values = {node: self.value(graph, self.descendants.values[node], statistics) for node in self.outputs}
        return self.replacement_of(graph, values, head, results)
