"""The groups and terms of one product, and the few things in which the two ops' reductions differ."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from ... import _private
from ...kernels.formula.expr import ONE, Expr, constant
from ...kernels.loss.spec import PRODUCT
from ..core.candidate import Builder
from ..core.graph import fake, is_cast, is_visible, known_equal, source_of
from ..core.region import Region
from ..core.view import keeps_order
from .labels import Labels, agree
from .layouts import Layout
from .logits import (
    ENTRY,
    LOG_P,
    LOG_SOFTMAX,
    LOG_SUM,
    PICKED,
    TOP,
    WEIGHTED,
    Group,
    Logits,
    Rows,
    Terms,
    Unsupported,
    Varies,
    only_where,
)
from .table import reached


class Context:
    reductions: dict[Any, Any]  # by an op, what it makes of logits

    def __init__(self, products: Sequence[fx.Node], region: Region) -> None:
        """Several products are pieces of one."""
        self.product, self.products, self.region, self.terms = min(products), products, region, Terms()
        self.groups: dict[Hashable, Group] = {}
        self._before_or_beside: set[fx.Node] = set()

    def independent(self, node: Any) -> fx.Node:
        """The visible tensor behind `node`, which the op can read because it does not depend on the product."""
        while not is_visible(node) and (is_cast(node) or keeps_order(node)):
            node = source_of(node)
        pending, seen = [node], {node}
        while pending:
            if (ancestor := pending.pop()) in self.products:
                raise Unsupported("a tensor that the op would need depends on the logits")
            later = {given for given in ancestor.all_input_nodes if given >= self.product} - seen
            pending += later - self._before_or_beside
            seen |= later
        self._before_or_beside |= seen
        return node  # type: ignore[no-any-return]

    def number(self, number: Any) -> Expr:
        """A symbolic number is read at run time, so that changing it does not recompile."""
        if (known := _private.constant_value(number)) is not None:
            return constant(known)
        return self.terms.symbol(repr(number), lambda graph: graph.scalar(number), varies=Varies.NOT)

    def scalar(self, node: fx.Node) -> Expr:
        visible = self.independent(node)
        return self.terms.symbol(
            visible, lambda graph: graph.tensor(visible).float().reshape(()), visible, varies=Varies.NOT
        )

    def per_row(self, node: fx.Node, shape: Sequence[Any], layout: Layout) -> Expr:
        """`node`, broadcast to the `shape` of a tensor of rows."""
        if known_equal(fake(node).numel(), 1):
            return self.scalar(node)
        visible, own = self.independent(node), fake(node).shape

        def make(graph: Builder) -> Tensor:
            tensor = graph.tensor(visible).float().reshape(graph.numbers(own))
            return layout.to_rows(graph, tensor.expand(graph.numbers(shape)).reshape(-1))

        return self.terms.symbol((node, repr(shape), repr(layout)), make, visible)

    def membership(self, layout: Layout) -> Expr:
        """1 for the rows that a layout has, else 0."""
        if not layout.drops_rows:
            return ONE

        def make(graph: Builder) -> Tensor:
            # Inductor would fold a slice of ones to a constant whose symbolic size is read from that constant.
            count, device = graph.number(math.prod(layout.steps[0].before)), fake(self.product).device
            numbers = graph.call(torch.arange, count, dtype=torch.float32, device=device)
            return layout.to_rows(graph, layout.from_rows(graph, numbers + 1).sign())

        return self.terms.symbol(repr(layout), make)

    def total(self, rows: Rows) -> Rows:
        formula = only_where(self.membership(rows.layout), rows.formula) if rows.layout.drops_rows else rows.formula
        return replace(rows, formula=formula, layout=Layout(total=True))

    def normalise(self, logits: Logits, width: Any = None) -> Logits:
        """Express logits by the statistics of the group that has them as its transform."""
        if logits.group is not None:
            return logits
        key = logits.columns.key, logits.formula
        if key not in self.groups:
            if width is None or not logits.formula.has(PRODUCT):
                raise Unsupported("the logits are combined with the statistics of other logits")
            self.groups[key] = Group(logits.columns, logits.formula, width)
        return replace(logits, formula=ENTRY, group=self.groups[key])

    def along(self, node: fx.Node, logits: Logits, dims: Any) -> tuple[Logits, Group]:
        """Check that `node` reduces over the columns and nothing else."""
        shape = fake(source_of(node)).shape
        dims = range(len(shape)) if dims is None or dims == [] else [dims] if isinstance(dims, int) else dims
        if [dim % len(shape) for dim in dims] != [logits.axis]:
            raise Unsupported("the reduction does not run over the columns of the product")
        if not fake(source_of(node)).is_floating_point():
            raise Unsupported("what is reduced is not a float")
        logits = self.normalise(logits, shape[logits.axis])
        assert logits.group is not None
        return logits, logits.group

    def rows(self, logits: Logits, formula: Expr, need: Expr | None = None) -> Rows:
        assert logits.group is not None
        needs = frozenset({self.membership(logits.layout) if need is None else need})
        return Rows(formula, logits.layout, logits.group, logits.differentiable, needs)

    @property
    def zero(self) -> Expr:
        return self.terms.symbol("zero", lambda graph: graph.full((), 0.0), varies=Varies.NOT)

    def whole_total(self, rows: Rows) -> Rows:
        """A sum over all rows, with its value."""
        return replace(self.total(rows), offset=self.zero)

    def is_learned(self, variable: Expr) -> bool:
        return self.terms.varies(variable) is None or any(fake(it).requires_grad for it in self.terms[variable].sources)

    def passes_gradient(self, formula: Expr) -> bool:
        return any(map(self.is_learned, reached(formula)))

    def class_weight(self, node: fx.Node) -> Expr:
        visible = self.independent(node)
        key = visible, "classes"
        return self.terms.symbol(key, lambda graph: graph.tensor(visible).float(), visible, varies=Varies.COLUMN)

    def at_index(self, logits: Logits, labels: Labels) -> Expr:
        assert logits.group is not None
        if not all(agree(labels, other) for other in logits.group.labels):
            raise Unsupported("two uses of the same logits differ in their targets")
        if all(labels.term != other.term for other in logits.group.labels):
            logits.group.labels.append(labels)
        return logits.formula.replaced({ENTRY: PICKED, LOG_SOFTMAX: LOG_P})

    def smoothed(self, logits: Logits, class_weight: Expr | None, term: Callable[[str], Expr]) -> Expr:
        """What label smoothing adds to a row's loss. `term` gives the fields of a `CrossEntropy`."""
        assert logits.group is not None
        logits.group.share("class_weight", class_weight)
        return term("logsumexp") * (TOP + LOG_SUM) + term("weighted") * WEIGHTED

    def soft_loss(self, node: fx.Node, logits: Logits, reduction: str, smoothing: float) -> Rows:
        raise Unsupported("the targets are probabilities")
