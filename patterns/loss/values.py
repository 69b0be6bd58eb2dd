"""Follow a product forward through views, pointwise ops and reductions, and express each result."""

import heapq
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from operator import getitem
from typing import Any

from torch import fx

from ...kernels.formula.expr import Expr, variable
from ...kernels.formula.gradient import is_curved
from ...kernels.loss.spec import PRODUCT
from ..core import pointwise
from ..core.calls import call_of
from ..core.candidate import Region
from ..core.graph import TRANSPOSES, aten, axes_order, is_cast, is_held, keeps_order, plain, same, source_of, value
from ..core.linear import is_row_vector
from .layouts import Layout
from .logits import PEAK, STATISTICS, Columns, Logits, Rows, Unsupported, detached, with_peak_cancelled, without_detach
from .reductions import REDUCTIONS, Context

Value = Logits | Rows


def _without(sizes: Sequence[Any], axis: int | None) -> list[Any]:
    return [size for dim, size in enumerate(sizes) if dim != axis]


def still_requires_grad(node: fx.Node) -> bool:
    """What is made under `no_grad` requires a gradient if it is a view of a tensor that does, or that tensor itself."""
    return is_held(node) and not call_of(node).modes.grad and value(node).requires_grad


class Lifting(Context):
    """The values of the nodes after one product, whose columns lie along `axis`."""

    def __init__(self, product: fx.Node, axis: int, bias: fx.Node | None) -> None:
        super().__init__(product, Region())
        first = Logits(PRODUCT, Layout(), axis, Columns(bias), live=call_of(product).modes.grad)
        self.values: dict[fx.Node, Any] = {product: first}
        self.refusals: dict[fx.Node, str] = {}
        queue, seen = sorted(product.users), set(product.users)
        while queue:
            node = heapq.heappop(queue)
            try:
                self.values[node] = self._lift(node)
            except Unsupported as error:
                self.refusals[node] = str(error)
                continue
            for user in node.users.keys() - seen:
                seen.add(user)
                heapq.heappush(queue, user)

    def _lift(self, node: fx.Node) -> Any:
        first = self.values.get(node.args[0]) if node.args and isinstance(node.args[0], fx.Node) else None
        if call_of(node).writes and still_requires_grad(node):
            raise Unsupported("the logits are edited in place under no_grad, which their gradient ignores")
        if call_of(node).modes.grad and any(map(still_requires_grad, self.values.keys() & node.all_input_nodes)):
            raise Unsupported("a view that was taken under no_grad is differentiated")
        if node.target is getitem and isinstance(first, tuple):
            if (result := first[node.args[1]]) is None:  # type: ignore[index]
                raise Unsupported("a loss's total weight is used")
        elif pointwise.rule_of(node) and not is_cast(node):
            result = self._pointwise(node)
        elif not isinstance(first, Logits | Rows):
            raise Unsupported(f"the logits pass through {node.target}, which the kernel does not cover")
        elif is_cast(node) or node.target is aten.detach.default:
            result = first
        elif keeps_order(node):
            result = self._reshaped(node, first)
        elif node.target in TRANSPOSES:
            result = self._transposed(node, first)
        elif node.target in (aten.slice.Tensor, aten.select.int):
            result = self._sliced(node, first)
        elif isinstance(first, Logits) and node.target in REDUCTIONS:
            result = REDUCTIONS[node.target](self, node, first)
        elif isinstance(first, Rows) and getattr(node.target, "overloadpacket", None) in (aten.sum, aten.mean):
            result = self._summed(node, first)
        else:
            raise Unsupported(f"the logits pass through {node.target}, which the kernel does not cover")
        return result if isinstance(result, tuple) else _with_gradient(node, result)

    def _reshaped(self, node: fx.Node, source: Value) -> Value:
        if isinstance(source, Rows):
            return source
        before, after = value(source_of(node)).shape[source.axis :], value(node).shape
        for axis in reversed(range(len(after))):
            if same(after[axis], before[0]) and same(math.prod(after[axis + 1 :]), math.prod(before[1:])):
                return replace(source, axis=axis)
        raise Unsupported("the reduction does not run over the columns of the product")

    def _transposed(self, node: fx.Node, source: Value) -> Value:
        sizes, order = value(source_of(node)).shape, axes_order(node)
        if isinstance(source, Rows):
            return replace(source, layout=source.layout.permuted(sizes, order))
        others = [dim - (dim > source.axis) for dim in order if dim != source.axis]
        layout = source.layout.permuted(_without(sizes, source.axis), others)
        return replace(source, layout=layout, axis=order.index(source.axis))

    def _sliced(self, node: fx.Node, source: Value) -> Value:
        sizes, (dim, *span) = value(source_of(node)).shape, map(plain, node.args[1:])
        dim, selects = dim % len(sizes), node.target is aten.select.int
        if selects:
            if not isinstance(span[0], int):
                raise Unsupported("the logits are indexed by a symbolic number")
            span = [span[0], span[0] + 1 or None, 1]
        if isinstance(source, Rows):
            return replace(source, layout=source.layout.sliced(sizes, dim, *span))
        if dim != source.axis:
            layout = source.layout.sliced(_without(sizes, source.axis), dim - (dim > source.axis), *span)
            return replace(source, layout=layout, axis=source.axis - (selects and dim < source.axis))
        if selects or source.group is not None:
            raise Unsupported("some columns are taken from logits that are already normalised")
        return replace(source, columns=replace(source.columns, spans=(*source.columns.spans, tuple(span))))

    def _summed(self, node: fx.Node, source: Rows) -> Rows:
        sizes = value(source_of(node)).shape
        given: Any = node.args[1] if len(node.args) > 1 else None
        dims = [dim % max(len(sizes), 1) for dim in given] if given else list(range(len(sizes)))
        if node.target.overloadpacket is aten.mean:  # type: ignore[union-attr]
            source = replace(source, formula=source.formula / self.number(math.prod(sizes[dim] for dim in dims)))
        if same(value(node).numel(), 1):
            return self.total(source)
        return replace(source, layout=source.layout.summed_over(sizes, dims))

    def _pointwise(self, node: fx.Node) -> Value:
        operands = {given: self.values[given] for given in node.all_input_nodes if given in self.values}
        if logits := next((operand for operand in operands.values() if isinstance(operand, Logits)), None):
            return self._with_bias(node, logits, operands) or self._pointwise_logits(node, logits, operands)
        return self._pointwise_rows(node, operands)

    def _apply(self, node: fx.Node, tensor: Callable[[fx.Node], Expr]) -> Expr:
        if (formula := pointwise.formula_of(node, tensor, self.number)) is None:
            raise Unsupported(f"the logits pass through a form of {node.target} that the kernel does not cover")
        return formula

    def _with_bias(self, node: fx.Node, logits: Logits, operands: dict[fx.Node, Value]) -> Logits | None:
        bare = logits.formula == PRODUCT and logits.columns.bias is None and not logits.columns.spans and logits.live
        if not bare or node.target is not aten.add.Tensor or node.kwargs["alpha"] != 1 or len(operands) > 1:
            return None
        (z,) = operands
        shape, bias = value(z).shape, node.args[node.args[0] is z]
        if logits.axis != len(shape) - 1 or not is_row_vector(bias, shape[-1]) or not same(value(node).shape, shape):
            return None
        return replace(logits, columns=Columns(self.independent(bias)))

    def _pointwise_logits(self, node: fx.Node, logits: Logits, operands: dict[fx.Node, Value]) -> Logits:
        shape, differentiable = value(node).shape, call_of(node).modes.grad
        group = next((operand.group for operand in operands.values() if operand.group), None)
        live = differentiable and logits.live

        def tensor(given: fx.Node) -> Expr:
            operand, sizes = operands.get(given), value(given).shape
            if operand is None:
                if not same(value(given).numel(), 1) or len(sizes) > len(shape) or group is not None:
                    raise Unsupported(f"the logits pass through {node.target} with a tensor that is not a scalar")
                if differentiable and not live and value(given).requires_grad:
                    raise Unsupported("detached logits meet a learned scalar")
                return self.scalar(given)
            if isinstance(operand, Rows):
                broadcast = [1] * (len(shape) - len(sizes)) + list(sizes)
                fits = same(broadcast, [1 if dim == logits.axis else size for dim, size in enumerate(shape)])
                fits &= operand.formula.variables <= {*STATISTICS, PEAK} and not (
                    differentiable and operand.live > live
                )
            else:
                fits = same(sizes, shape) and (operand.axis, operand.columns.key) == (logits.axis, logits.columns.key)
                fits &= not differentiable or operand.live == logits.live
            if group is not None and operand.group is None and isinstance(operand, Logits):
                operand = self.normalise(operand)
            if not fits or operand.group is not group or not operand.layout.matches(logits.layout):
                raise Unsupported(f"the operands of {node.target} come from the logits in different ways")
            return operand.formula if live or group is None else without_detach(operand.formula)

        return replace(logits, formula=self._apply(node, tensor), group=group)

    def _pointwise_rows(self, node: fx.Node, operands: dict[fx.Node, Any]) -> Rows:
        first, shape = next(iter(operands.values())), value(node).shape
        for given, operand in operands.items():
            alike = operand.group is first.group and operand.layout.matches(first.layout)
            if not alike or not same(value(given).numel(), value(node).numel()):
                raise Unsupported(f"the operands of {node.target} come from the logits in different ways")
        stand_ins = {given: variable(given.name, operand.formula.kind) for given, operand in operands.items()}
        replaced = any(operand.formula.has(PEAK) for operand in operands.values())

        def tensor(given: fx.Node) -> Expr:
            if given not in operands and replaced:
                raise Unsupported("the gradient of the largest logit is needed")
            return stand_ins[given] if given in operands else self.per_row(given, shape, first.layout)

        formula = self._apply(node, tensor)
        if first.layout.summed and (is_curved(formula, [*stand_ins.values()]) or not value(node).is_floating_point()):
            raise Unsupported("a sum over rows goes through a function that is not linear")
        formula = formula.replaced({stand_ins[given]: operand.formula for given, operand in operands.items()})
        if not pointwise.is_usable(formula):
            raise Unsupported("the loss is too long a formula")
        needs = frozenset().union(*(operand.needs for operand in operands.values()))
        return Rows(formula, first.layout, first.group, any(operand.live for operand in operands.values()), needs)


def _with_gradient(node: fx.Node, result: Value) -> Value:
    passes = call_of(node).modes.grad and node.target is not aten.detach.default
    if isinstance(result, Rows):  # Logits without a gradient may still meet a learned scalar.
        passes &= value(node).requires_grad if is_held(node) else value(node).is_floating_point()
    if passes and result.live:
        return replace(result, formula=with_peak_cancelled(result.formula)) if isinstance(result, Rows) else result
    if isinstance(result, Rows):
        return replace(result, formula=detached(result.formula), live=False)
    return replace(result, formula=without_detach(result.formula), live=False)
