"""Follow a product forward through views, pointwise ops and reductions, and express each result."""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from operator import getitem
from typing import Any

from torch import fx

from ...kernels.formula.algebra import as_polynomial, folded
from ...kernels.formula.expr import Expr, Kind
from ...kernels.formula.gradient import is_curved
from ...kernels.loss.spec import PRODUCT
from ..core import pointwise
from ..core.calls import call_of
from ..core.graph import aten, fake, is_visible, known_equal, source_of
from ..core.lift import Lifted, Lifter, follow
from ..core.linear import is_row_vector
from ..core.region import Region
from ..core.steps import Step
from .context import Context
from .layouts import Layout, Sum
from .logits import (
    ENTROPY,
    LOG_P,
    LOG_SUM,
    PEAK,
    PICKED,
    STATISTICS,
    Columns,
    Logits,
    Rows,
    Unsupported,
    Varies,
    detached,
    masked,
    named,
    viewed,
    with_peak_cancelled,
    without_detach,
)
from .operands import Operands
from .origins import still_requires_grad
from .reductions import REDUCTIONS
from .table import reached

Value = Logits | Rows


class Descendants(Context):
    """The values of the nodes after one product, whose columns lie along `axis`."""

    reductions = REDUCTIONS

    def __init__(
        self,
        product: fx.Node,
        axis: int,
        bias: fx.Node | None,
        applies_masks: bool,
        pieces: Mapping[fx.Node, Layout] | None = None,
    ) -> None:
        """`pieces` are the products that share out the rows, if the first does not have them all."""
        pieces = pieces or {product: Layout()}
        super().__init__(list(pieces), Region())
        self.applies_masks = applies_masks
        self.masks: set[fx.Node] = set()  # nodes that do not need all the rows that their operands have
        self.values: dict[fx.Node, Any] = {}
        self.refusals: dict[fx.Node, str] = {}
        self._lifter = Lifter(lambda node: True, self._kind_of)  # Each node has a value of its own to go on from.
        coefficients = product.kwargs if product.target is aten.addmm.default else {}
        alpha, beta = (self.region.number(coefficients.get(name, 1)) or 0 for name in ("alpha", "beta"))
        for node, layout in pieces.items():
            own = axis if node is product else fake(node).ndim - 1
            first = Logits(folded(PRODUCT * float(alpha)), layout, own, Columns(bias, scale=beta / alpha))
            self.values[node] = self._with_gradient(node, first, call_of(node).modes.grad)
        follow([user for node in pieces for user in node.users], self._visit)

    @functools.cached_property
    def operands(self) -> Operands:
        return Operands(self)

    def is_normalised(self, node: fx.Node) -> bool:
        """Whether an output is worth an op: here, whether it needs the sum of exponentials."""
        return bool(self.values[node].formula.has(LOG_SUM, LOG_P, ENTROPY))

    def is_a_loss(self, formula: Expr) -> bool:
        return formula.has(LOG_P, PICKED)

    def is_output(self, node: fx.Node) -> bool:
        """Whether the op could provide a node that is not a tensor of rows."""
        return False

    def as_rows(self, node: fx.Node) -> Rows:
        rows: Rows = self.values[node]
        return rows

    def _viewed(self, source: Value, step: Step) -> Value:
        result: Value = viewed(source, step, lambda formula: self.terms.are_of_rows(formula.variables - {PRODUCT}))
        return result

    def _with_gradient(self, node: fx.Node, result: Value, passes: bool) -> Value:
        if isinstance(result, Rows):  # Logits without a gradient may still meet a learned scalar.
            passes &= fake(node).requires_grad if is_visible(node) else fake(node).is_floating_point()
        if passes and result.differentiable:
            return replace(result, formula=with_peak_cancelled(result.formula)) if isinstance(result, Rows) else result
        if isinstance(result, Rows):
            return replace(result, formula=detached(result.formula), differentiable=False)
        return replace(result, formula=without_detach(result.formula), differentiable=False)

    def _kind_of(self, node: fx.Node) -> Kind:
        """The op takes all other tensors as floats."""
        return self.values[node].formula.kind if node in self.values else Kind.FLOAT  # type: ignore[no-any-return]

    def _visit(self, node: fx.Node) -> bool:
        try:
            self.values[node] = self._value(node)
        except Unsupported as error:
            self.refusals[node] = str(error)
        return node in self.values

    def _value(self, node: fx.Node) -> Any:
        first = self.values.get(node.args[0]) if node.args and isinstance(node.args[0], fx.Node) else None
        if call_of(node).writes and still_requires_grad(node):
            raise Unsupported("the logits are edited in place under no_grad, which their gradient ignores")
        if call_of(node).modes.grad and any(map(still_requires_grad, self.values.keys() & node.all_input_nodes)):
            raise Unsupported("a view that was taken under no_grad is differentiated")
        if (lifted := self._lifter(node)) is not None and any(
            view.base in self.values for view in lifted.leaves.values()
        ):
            view = lifted.leaves.get(lifted.formula)
            result = (
                self._pointwise(node, lifted)
                if view is None
                else functools.reduce(self._viewed, view.steps, self.values[view.base])
            )
        elif node.target is getitem and isinstance(first, tuple):
            if (result := first[node.args[1]]) is None:  # type: ignore[index]
                raise Unsupported("a loss's total weight is used")
        elif isinstance(first, Logits) and node.target in self.reductions:
            result = self.reductions[node.target](self, node, first)
        elif isinstance(first, Rows) and getattr(node.target, "overloadpacket", None) in (aten.sum, aten.mean):
            result = self._summed(node, first)
        elif node.target in (aten.cat.default, aten.stack.default) and self._are_all_rows(node.all_input_nodes):
            result = self._concatenated(node.args[0])
        elif node.op == "output":
            raise Unsupported("a tensor of the logits' size is returned, such as their softmax")
        else:
            what = f"a form of {named(node)} that" if pointwise.rule_of(node) else f"{named(node)}, which"
            raise Unsupported(f"the logits pass through {what} the kernel does not cover")
        passes = call_of(node).modes.grad if lifted is None else lifted.differentiable
        return result if isinstance(result, tuple) else self._with_gradient(node, result, passes)

    def _are_all_rows(self, nodes: Sequence[fx.Node]) -> bool:
        parts: Any = [self.values.get(node) for node in nodes]
        alike = all(isinstance(part, Rows) and part.group is parts[0].group for part in parts)
        return alike and all(fake(node).is_floating_point() for node in nodes)

    def _concatenated(self, nodes: Any) -> Rows:
        """Only their sum is known."""
        parts = [self.total(self.values[node]) for node in nodes]
        if not pointwise.is_usable(formula := functools.reduce(operator.add, (part.formula for part in parts))):
            raise Unsupported("the loss is too long a formula")
        needs, passes = frozenset().union(*(it.needs for it in parts)), any(it.differentiable for it in parts)
        return Rows(formula, Layout(total=True), parts[0].group, passes, needs)

    def _summed(self, node: fx.Node, source: Rows) -> Rows:
        sizes = fake(source_of(node)).shape
        given: Any = node.args[1] if len(node.args) > 1 else None
        dims = [dim % max(len(sizes), 1) for dim in given] if given else list(range(len(sizes)))
        if node.target.overloadpacket is aten.mean:  # type: ignore[union-attr]
            source = replace(source, formula=source.formula / self.number(math.prod(sizes[dim] for dim in dims)))
        if known_equal(fake(node).numel(), 1):
            return self.total(source)
        if source.layout.total:
            raise Unsupported("losses are concatenated, and then not summed")
        return replace(source, layout=source.layout.then(Sum(tuple(sizes), tuple(dims))))

    def _pointwise(self, node: fx.Node, lifted: Lifted) -> Value:
        operands = {view.base: self.values[view.base] for view in lifted.leaves.values() if view.base in self.values}
        if logits := next((operand for operand in operands.values() if isinstance(operand, Logits)), None):
            return self._with_bias(node, lifted, logits) or self._pointwise_logits(node, lifted, logits, operands)
        return self._pointwise_rows(node, lifted, operands)

    def _substituted(self, lifted: Lifted, tensor: Callable[[fx.Node], Expr]) -> Expr:
        meanings = {leaf: tensor(view.base) for leaf, view in lifted.leaves.items()}
        meanings |= {variable: self.number(number) for variable, number in lifted.region.numbers.items()}
        if not pointwise.is_usable(formula := folded(lifted.formula.replaced(meanings))):
            raise Unsupported("the loss is too long a formula")
        return formula

    def _with_bias(self, node: fx.Node, lifted: Lifted, logits: Logits) -> Logits | None:
        bare = logits.formula == PRODUCT and logits.columns.bias is None and not logits.columns.slices
        if (
            not bare
            or lifted.formula.op != "add"
            or list(lifted.formula.args) not in (leaves := list(lifted.leaves), leaves[::-1])
        ):
            return None
        z, bias = sorted((view.base for view in lifted.leaves.values()), key=lambda given: given not in self.values)
        shape, learned = fake(z).shape, lifted.differentiable and fake(bias).requires_grad
        fits = bias not in self.values and logits.axis == len(shape) - 1 and is_row_vector(bias, shape[-1])
        if not fits or not known_equal(fake(node).shape, shape) or (learned and not logits.differentiable):
            return None
        return replace(logits, columns=Columns(self.independent(bias)))

    def _pointwise_logits(
        self, node: fx.Node, lifted: Lifted, logits: Logits, operands: Mapping[fx.Node, Any]
    ) -> Logits:
        shape, with_grad = fake(node).shape, lifted.differentiable
        group = next((operand.group for operand in operands.values() if operand.group), None)
        passes = with_grad and logits.differentiable

        def tensor(given: fx.Node) -> Expr:
            operand, sizes = operands.get(given), fake(given).shape
            if operand is None:
                if len(sizes) > len(shape) or group is not None:
                    raise Unsupported(f"normalised logits meet another tensor in {named(node)}")
                formula = self.operands.meeting(given, logits, shape)
                learned = [it for it in reached(formula) if with_grad and self.is_learned(it)]
                if learned and (not passes or any(self.terms.varies(it) != Varies.NOT for it in learned)):
                    raise Unsupported("the logits meet a learned vector, or are detached and meet a learned scalar")
                return formula
            if isinstance(operand, Rows):
                broadcast = [1] * (len(shape) - len(sizes)) + list(sizes)
                fits = known_equal(broadcast, [1 if dim == logits.axis else size for dim, size in enumerate(shape)])
                fits &= operand.formula.variables <= {*STATISTICS, PEAK}
                fits &= passes or not (with_grad and operand.differentiable)
            else:
                fits = known_equal(sizes, shape) and (operand.axis, operand.columns.key) == (
                    logits.axis,
                    logits.columns.key,
                )
                fits &= not with_grad or operand.differentiable == logits.differentiable
            if group is not None and operand.group is None and isinstance(operand, Logits):
                operand = self.normalise(operand)
            if not fits or operand.group is not group or not operand.layout.matches(logits.layout):
                raise Unsupported(f"the operands of {named(node)} come from the logits in different ways")
            return operand.formula if passes or group is None else without_detach(operand.formula)

        return replace(logits, formula=self._substituted(lifted, tensor), group=group)

    def _pointwise_rows(self, node: fx.Node, lifted: Lifted, operands: dict[fx.Node, Any]) -> Rows:
        first, shape = next(iter(operands.values())), fake(node).shape
        for given, operand in operands.items():
            alike = operand.group is first.group and operand.layout.matches(first.layout)
            if not alike or not known_equal(fake(given).numel(), fake(node).numel()):
                raise Unsupported(f"the operands of {named(node)} come from the logits in different ways")
        own = [leaf for leaf, view in lifted.leaves.items() if view.base in operands]
        if first.layout.summed and (is_curved(lifted.formula, own) or not fake(node).is_floating_point()):
            raise Unsupported("a sum over rows goes through a function that is not linear")
        others = [view.base for leaf, view in lifted.leaves.items() if leaf not in own]
        if first.layout.total and not all(known_equal(fake(it).numel(), 1) for it in others):
            raise Unsupported("losses are concatenated, and then not summed")
        if others and any(operand.formula.has(PEAK) for operand in operands.values()):
            raise Unsupported("the gradient of the largest logit is needed")
        formula = self._substituted(
            lifted,
            lambda given: operands[given].formula if given in operands else self.per_row(given, shape, first.layout),
        )
        needs = frozenset().union(*(operand.needs for operand in operands.values()))
        passes = any(operand.differentiable for operand in operands.values())
        # A call such as `kl_div` goes on to scale its sum, and the program has only that result.
        is_scaled = not is_visible(next(iter(operands))) and (as_polynomial(lifted.formula, own) or {}).keys() == {(1,)}
        offset = first.offset if is_scaled and first.offset == self.zero else None
        rows = Rows(formula, first.layout, first.group, passes, needs, offset)
        return self._masked(node, rows) if any(not known_equal(fake(it).numel(), 1) for it in others) else rows

    def _masked(self, node: fx.Node, rows: Rows) -> Rows:
        """A learned term would need the statistics of every row for its gradient."""
        sources = (source for term in self.terms.used_in(rows.formula) for source in self.terms[term].sources)
        result = masked(rows) if rows.is_whole and not any(fake(it).requires_grad for it in sources) else None
        if result is None or rows.layout.summed or not pointwise.is_usable(result.formula):
            return rows
        self.masks.add(node)
        return result if self.applies_masks else rows
