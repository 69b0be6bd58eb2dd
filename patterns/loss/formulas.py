"""Follow a product through any formula and any reduction over its columns, each of which joins a table."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from ... import _private
from ...kernels.formula.algebra import without_detach
from ...kernels.formula.expr import ZERO, Expr, Kind, apply, cast, detach, exp
from ...kernels.loss.spec import PRODUCT
from ...kernels.loss.sums.spec import MOST_PICKS, log_softmax
from ..core import pointwise
from ..core.calls import call_of
from ..core.candidate import Builder
from ..core.graph import aten, fake, is_visible, known_equal, source_of
from ..core.lift import Lifted
from .descendants import Descendants
from .labels import Labels
from .logits import PEAK, Group, Logits, Rows, Unsupported, Varies
from .matrices import Matrices
from .reductions import REDUCTIONS, covers_all, summed_over
from .table import Table


class Formulas(Descendants):
    """Logits stay formulas in the product, the operands and the table's results. A group is one choice of columns."""

    def __init__(self, *arguments: Any, second_head: torch.dtype | None) -> None:
        """A second head that computes in that dtype is taken in."""
        self.table, self._second_head = Table(self.passes_gradient), second_head
        self.slots: dict[Expr, int] = {}  # of each term that picks columns
        self.reductions = _REDUCTIONS
        super().__init__(*arguments)

    @functools.cached_property
    def operands(self) -> Matrices:
        return Matrices(self, self.table, self._second_head)

    def is_learned(self, variable: Expr) -> bool:
        if variable in self.operands.found:
            return any(fake(node).requires_grad for node in self.operands.found[variable].sources)
        return not variable.label.startswith("top") and super().is_learned(variable)

    def is_normalised(self, node: fx.Node) -> bool:
        return fake(node).is_floating_point()

    def is_a_loss(self, formula: Expr) -> bool:
        return self.passes_gradient(formula)

    def normalise(self, logits: Logits, width: Any = None) -> Logits:
        key = logits.columns.key
        if logits.picks is None and key not in self.groups:
            self.groups[key] = Group(logits.columns, PRODUCT, width)
        return replace(logits, group=self.groups[key])

    def check_gradients(self, variables: Iterable[Expr]) -> None:
        for variable in filter(self.is_learned, variables):
            is_tile = variable in self.operands.found and self.operands.found[variable].linear is None
            if is_tile or self.terms.varies(variable) in (Varies.COLUMN, Varies.PICK):
                raise Unsupported("the logits meet a tensor that differs by column and requires a gradient")

    def reduce(self, kind: str, logits: Logits, formula: Expr | None = None) -> tuple[Expr, Expr]:
        return self.table.reduce(
            kind, self.operands.checked(logits.formula if formula is None else formula), logits.picks
        )

    def at_index(self, logits: Logits, labels: Labels) -> Expr:
        if logits.picks is not None:
            raise Unsupported("columns are picked from those that were picked")
        self.slots[labels.term] = 1
        return self.reduce("sum", replace(logits, picks=labels.term))[1]

    def smoothed(self, logits: Logits, class_weight: Expr | None, term: Callable[[str], Expr]) -> Expr:
        weighted = logits.formula if class_weight is None else class_weight * logits.formula
        return term("weighted") * self.reduce("sum", logits, weighted)[1]

    def soft_loss(self, node: fx.Node, logits: Logits, reduction: str, smoothing: float) -> Rows:
        arguments: Any = node.args
        (target, weight), shape = arguments[1:3], fake(source_of(node)).shape
        targets = self._operand(target, logits, shape)
        if smoothing:
            targets = targets * (1 - smoothing) + smoothing / self.number(shape[logits.axis])
        if isinstance(weight, fx.Node):
            targets = targets * self.class_weight(weight)
        formula = logits.formula * targets
        rows = self.rows(
            logits, -self.reduce("sum", logits, formula if call_of(node).modes.grad else detach(formula))[1]
        )
        rows = replace(rows, differentiable=self.passes_gradient(rows.formula))
        if reduction == "mean":
            rows = replace(rows, formula=rows.formula / self.number(math.prod(shape) // shape[logits.axis]))
        return rows if reduction == "none" else self.whole_total(rows)

    def _by_pick(self, node: fx.Node, logits: Logits, shape: Any, make: Callable[[Tensor], Tensor], key: Any) -> Expr:
        """A term of the shape [rows, slots]."""
        visible = self.independent(node)

        def spread(graph: Builder) -> Tensor:
            tensor = make(graph.tensor(visible)).reshape(graph.numbers(fake(node).shape)).expand(graph.numbers(shape))
            return logits.layout.rows_to_rows(
                graph, tensor.movedim(logits.axis, -1).reshape(-1, graph.number(shape[logits.axis]))
            )

        return self.terms.symbol((node, key, repr(logits.layout)), spread, visible, varies=Varies.PICK)

    def gathered(self, node: fx.Node, logits: Logits) -> Logits:
        """Several columns in each row."""
        logits, _ = self.along(node, logits, node.args[1])
        index: Any = node.args[2]
        whole, shape = fake(source_of(node)).shape, fake(node).shape
        others = ([size for at, size in enumerate(sizes) if at != logits.axis] for sizes in (whole, shape))
        if logits.picks is not None or not known_equal(*others):
            raise Unsupported("the index does not pick columns in every row of the logits")
        if (count := self.region.fixed(shape[logits.axis])) is None or count > MOST_PICKS:
            raise Unsupported(f"the index picks more than {MOST_PICKS} columns in a row, or data decides how many")
        picks = self._by_pick(index, logits, shape, lambda tensor: tensor.long(), "columns")
        self.slots[picks] = int(count)
        return replace(logits, picks=picks, group=None)

    def _operand(self, given: fx.Node, logits: Logits, shape: Any) -> Expr:
        sizes = [1] * (len(shape) - fake(given).ndim) + list(fake(given).shape)
        if (operand := self.values.get(given)) is None:
            if logits.picks is None or known_equal(sizes[logits.axis], 1):
                return self.operands.meeting(given, logits, shape)
            if not is_visible(self.independent(given)) and (lifted := self._lifter(given)) is not None:
                if not pointwise.rule_of(given):
                    raise Unsupported("picked logits meet a tensor that exists only within another call")
                return self._substituted(lifted, lambda it: self._operand(it, logits, shape))
            return self._by_pick(given, logits, shape, lambda tensor: tensor.float(), logits.picks)
        if isinstance(operand, Rows):
            fits = known_equal(sizes, [1 if dim == logits.axis else size for dim, size in enumerate(shape)])
            fits = fits and operand.group.columns.key == logits.columns.key and not operand.layout.summed
        else:
            fits = known_equal(sizes, shape) and operand.columns.key == logits.columns.key
            fits = fits and (operand.axis, operand.picks) == (logits.axis, logits.picks)
        if not fits or not operand.layout.matches(logits.layout):
            raise Unsupported("two tensors that come from the logits in different ways are combined")
        return operand.formula  # type: ignore[no-any-return]

    def _pointwise_logits(
        self, node: fx.Node, lifted: Lifted, logits: Logits, operands: Mapping[fx.Node, Any]
    ) -> Logits:
        return replace(
            logits, formula=self._substituted(lifted, lambda it: self._operand(it, logits, fake(node).shape))
        )

    def _value(self, node: fx.Node) -> Any:
        arguments: Any = node.args
        if node.target is aten.stack.default and all(fake(it).is_floating_point() for it in arguments[0]):
            logits = next((it for it in map(self.values.get, arguments[0]) if isinstance(it, Logits)), None)
            if logits is not None and all(it.target is aten.logsumexp.default for it in node.users):
                return tuple(replace(logits, formula=self._operand(it, logits, fake(it).shape)) for it in arguments[0])
        if node.target is aten.logsumexp.default and (stack := arguments[0]).target is aten.stack.default:
            parts, ndim = self.values[stack], fake(stack).ndim
            if isinstance(parts, tuple):
                if [dim % ndim for dim in arguments[1]] != [stack.args[1] % ndim] or arguments[2]:
                    raise Unsupported("logits are stacked, and not reduced along the new axis")
                mixture = functools.reduce(functools.partial(apply, "logaddexp"), (part.formula for part in parts))
                passes = call_of(node).modes.grad and call_of(stack).modes.grad
                return self._with_gradient(node, replace(parts[0], formula=mixture), passes)
        return super()._value(node)

    def _with_gradient(self, node: fx.Node, result: Logits | Rows, passes: bool) -> Logits | Rows:
        if isinstance(result, Rows):
            return super()._with_gradient(
                node, replace(result, differentiable=self.passes_gradient(result.formula)), passes
            )
        formula = result.formula
        if not passes and self.passes_gradient(formula):
            formula = detach(without_detach(formula).replaced({PEAK: ZERO}))
        return replace(result, formula=formula, differentiable=self.passes_gradient(formula))

    def is_output(self, node: fx.Node) -> bool:
        """Picks that the program goes on with in a way of its own."""
        value = self.values[node]
        is_picks = isinstance(value, Logits) and value.picks is not None and not value.formula.has(PEAK)
        is_plain = is_picks and is_visible(node) and fake(node).is_floating_point() and not call_of(node).writes
        return is_plain and any(user not in self.values for user in node.users)

    def as_rows(self, node: fx.Node) -> Rows:
        """An output, which if it has picks is as many values for each row."""
        if isinstance(value := self.values[node], Rows):
            return value
        return self.rows(self.normalise(value), self.table.reduce("each", value.formula, value.picks)[1])

    def summed(self, node: fx.Node, logits: Logits, formula: Expr) -> Rows:
        """What is the same in all columns stays outside the sum, where a mask is seen as one."""
        varying = [at for at, given in enumerate(formula.args) if not self.terms.are_of_rows(given.variables)]
        is_factor = formula.op in ("mul", "neg") or (formula.op == "div" and varying == [0])
        is_choice = formula.op == "where" and varying in ([1], [2]) and formula.args[3 - varying[0]] == ZERO
        if len(varying) != 1 or not (is_factor or is_choice) or formula.kind != Kind.FLOAT:
            return self.rows(logits, self.reduce("sum", logits, formula)[1])
        inner = self.summed(node, logits, formula.args[varying[0]])
        arguments = (inner.formula if [at] == varying else given for at, given in enumerate(formula.args))
        rows = replace(inner, formula=formula.func(*arguments))
        others = (it for at, given in enumerate(formula.args) if [at] != varying for it in given.variables)
        return self._masked(node, rows) if Varies.ROW in map(self.terms.varies, others) else rows


def _logsumexp(context: Formulas, node: fx.Node, logits: Logits) -> Rows:
    logits, _ = context.along(node, logits, node.args[1])
    top, log_sum = context.reduce("logsumexp", logits)
    return context.rows(logits, top + log_sum)


def _log_softmax(context: Formulas, node: fx.Node, logits: Logits, dim: Any = None) -> Logits:
    logits, _ = context.along(node, logits, node.args[1] if dim is None else dim)
    return replace(logits, formula=log_softmax(logits.formula, *context.reduce("logsumexp", logits)), group=None)


def _softmax(context: Formulas, node: fx.Node, logits: Logits) -> Logits:
    logits = _log_softmax(context, node, logits)
    return replace(logits, formula=exp(logits.formula))


def _largest(context: Formulas, node: fx.Node, logits: Logits) -> tuple[Rows, Rows]:
    logits, _ = context.along(node, logits, node.args[1])
    if logits.picks is not None:
        raise Unsupported("the largest is taken of some picked columns")
    top, column = context.reduce("max", logits, detach(logits.formula))
    passes = logits.differentiable and call_of(node).modes.grad
    value = context.rows(replace(logits, differentiable=passes), top + PEAK if passes else top)
    return value, context.rows(replace(logits, differentiable=False), cast(column, Kind.INTEGER))


def _sum(context: Formulas, node: fx.Node, logits: Logits) -> Rows:
    logits, _ = context.along(node, logits, summed_over(node, logits))
    rows, shape = context.summed(node, logits, logits.formula), fake(source_of(node)).shape
    if node.target in (aten.mean.dim, aten.mean.default):
        count = math.prod(shape) if covers_all(node) else shape[logits.axis]
        rows = replace(rows, formula=rows.formula / context.number(count))
    return context.whole_total(rows) if covers_all(node) else rows


def _gather(context: Formulas, node: fx.Node, logits: Logits) -> Logits | Rows:
    if known_equal(fake(node).shape[logits.axis], 1):
        return REDUCTIONS[aten.gather.default](context, node, logits)  # type: ignore[no-any-return]
    return context.gathered(node, logits)


_REDUCTIONS: dict[Any, Any] = REDUCTIONS | {
    aten.logsumexp.default: _logsumexp,
    _private.LOG_SOFTMAX: _log_softmax,
    _private.SOFTMAX: _softmax,
    aten.amax.default: lambda *arguments: _largest(*arguments)[0],
    aten.argmax.default: lambda *arguments: _largest(*arguments)[1],
    aten.max.dim: _largest,
    **dict.fromkeys((aten.sum.dim_IntList, aten.sum.default, aten.mean.dim, aten.mean.default), _sum),
    aten.gather.default: _gather,
}  # type: ignore[operator]
