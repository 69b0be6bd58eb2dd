"""Tensors that meet the logits in a pointwise op, as formulas in scalars and in values for each row or each column."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ...kernels.formula.algebra import folded
from ...kernels.formula.expr import Expr, Kind, apply, cast, detach, equal
from ..core import pointwise
from ..core.calls import call_of, opaque
from ..core.candidate import Builder
from ..core.graph import aten, fake, is_visible, known_equal, size_hint
from ..core.lift import Lifter
from ..core.pointwise_rules import COMPARISONS
from ..core.steps import MIXED, Expand
from ..core.view import View, broadcast
from .context import Context
from .layouts import Layout
from .logits import Logits, Unsupported, Varies
from .origins import Alignment, origin, rows_of_vector, still_requires_grad

EXACT = 24  # bits of an integer that fp32 holds


class Entries(NamedTuple):
    """A tensor of the logits' shape that does not depend on them."""

    view: View
    shape: Sequence[Any]
    axis: int  # of the columns
    layout: Layout  # of the logits' rows

    def of(self, view: View) -> "Entries":
        """For an operand of the base, in the base's shape."""
        return self._replace(view=View(view.base).then([*view.steps, *self.view.steps]))

    def varies(self, base_axis: int | None = None) -> tuple[bool, bool]:
        """With the row, and with the column: in all, or along one axis of the base."""
        moves = [
            any(span.axis is not None and (base_axis is None or span.axis in (base_axis, MIXED)) for span in spans)
            for spans in self.view.axes
        ]
        return any(moves[: self.axis] + moves[self.axis + 1 :]), moves[self.axis]


def _is_counter(node: fx.Node) -> bool:
    """Whether it is an `arange` that fp32 holds."""
    maker = call_of(node := origin(node).base).node
    numbers = [given.meta["example_value"] if isinstance(given, fx.Node) else given for given in maker.args]
    is_arange = node.target is opaque and maker.target is torch.arange and not maker.kwargs.keys() & {"start", "end"}
    return is_arange and all(
        isinstance(it, int | torch.SymInt) and abs(size_hint(it) or 0) < 1 << EXACT - 2 for it in numbers
    )


def _digits(at: int, tensor: Tensor) -> Tensor:
    return (tensor.long() >> EXACT * at) & (1 << EXACT) - 1


class Operands:
    def __init__(self, context: Context) -> None:
        self.context = context
        self._lifter = Lifter(lambda node: True, lambda node: Kind.FLOAT)
        self._known: dict[Any, Expr] = {}

    def meeting(self, node: fx.Node, logits: Logits, shape: Sequence[Any]) -> Expr:
        """`node`, broadcast to the `shape` of the logits."""
        visible, sizes = self.context.independent(node), fake(node).shape
        if known_equal(fake(node).numel(), 1):
            return self.context.scalar(node)
        entries = Entries(View(node).then(broadcast(sizes, shape)), shape, logits.axis, logits.layout)
        if entries.varies() != (True, False) or not known_equal(
            math.prod(sizes) * shape[logits.axis], math.prod(shape)
        ):
            return self.formula(entries)
        view = origin(visible)
        alignment = Alignment.of(rows_of_vector(view), logits.layout)

        def make(graph: Builder) -> Tensor:
            return alignment.apply(graph, graph.tensor(view.base).float().reshape(-1))

        return self.context.terms.symbol((view.base, alignment.key), make, view.base)

    def vector(
        self, entries: Entries, make: Callable[[Builder], Tensor], key: Any, by_row: bool, *sources: fx.Node
    ) -> Expr:
        """`make` gives a tensor of the base's shape."""
        view, shape, axis, layout = entries

        steps = list(view.steps)
        if steps and isinstance(last := steps[-1], Expand):  # One line of it is enough.
            sizes = enumerate(zip(shape, [1] * (len(shape) - len(last.before)) + list(last.before), strict=True))
            steps[-1] = Expand(last.before, [size if (at == axis) != by_row else own for at, (size, own) in sizes])

        def line(graph: Builder) -> Tensor:
            whole = View(view.base, tuple(steps)).apply(graph, make(graph).float()).movedim(axis, -1)
            return layout.to_rows(graph, whole[..., 0].reshape(-1)) if by_row else whole[(0,) * (len(shape) - 1)]

        is_whole = all(isinstance(step, Expand) or View(view.base, (step,)).keeps_order for step in view.steps)
        is_whole = is_whole and known_equal(fake(view.base).numel(), shape[axis])
        key = key, view.base, (repr((view.steps, axis, layout)) if by_row or not is_whole else "all columns")
        return self.context.terms.symbol(key, line, *sources, varies=Varies.ROW if by_row else Varies.COLUMN)

    def _of_vector(self, entries: Entries, digits: int | None = None) -> Expr:
        base = entries.view.base
        visible = self.context.independent(base)
        if not is_visible(visible):
            raise Unsupported("the logits meet a tensor that exists only within another call")

        def make(graph: Builder) -> Tensor:
            tensor = graph.tensor(visible).reshape(graph.numbers(fake(base).shape))
            return tensor if digits is None else _digits(digits, tensor)

        return self.vector(entries, make, digits, not entries.varies()[1], visible)

    def _identity(self, entries: Entries) -> Expr:
        """`torch.eye`."""
        shape, device = fake(entries.view.base).shape, fake(entries.view.base).device

        def index(at: int) -> Expr:
            def make(graph: Builder) -> Tensor:
                counter: Tensor = graph.call(torch.arange, graph.number(shape[at]), device=device)
                counter = counter[None] if at else counter[:, None]
                return counter.expand(graph.numbers(shape)) if entries.view.steps else counter

            if all(entries.varies(at)):
                raise Unsupported("an identity matrix is reshaped")
            return self.vector(entries, make, ("index", at), not entries.varies(at)[1])

        return cast(equal(index(0), index(1)), Kind.FLOAT)

    def _comparison(self, entries: Entries) -> Expr | None:
        """Of integers. fp32 orders any of them rightly against a small one. Else they are compared digit by digit."""
        node = entries.view.base
        op, given = getattr(node.target, "overloadpacket", None), node.args[:2]
        if op not in COMPARISONS or not all(
            isinstance(it, fx.Node) and not fake(it).is_floating_point() for it in given
        ):
            return None
        operands: Any = given
        sides = [entries.of(View(it).then(broadcast(fake(it).shape, fake(node).shape))) for it in operands]
        if any(all(side.varies()) for side in sides):
            return None
        if any(map(_is_counter, operands)):
            self.context.region.nodes.update(origin(it).base for it in filter(_is_counter, operands))
            return COMPARISONS[op](*map(self._of_vector, sides))
        if op not in (aten.eq, aten.ne):
            return None
        equals = (equal(*(self._of_vector(side, at) for side in sides)) for at in range(3))
        same = functools.reduce(functools.partial(apply, "logical_and"), equals)
        return same if op is aten.eq else apply("logical_not", same)

    def _computed(self, entries: Entries) -> Expr:
        """From what the base is computed from."""
        node = entries.view.base
        if still_requires_grad(node):
            raise Unsupported("the logits meet a tensor that was edited or viewed under no_grad")
        if node.target is opaque and call_of(node).node.target is torch.eye:
            return self._identity(entries)
        if (compared := self._comparison(entries)) is not None:
            return cast(compared, Kind.FLOAT)
        if (lifted := self._lifter(node)) is None:
            return self.not_pointwise(entries)
        meanings = {leaf: self.formula(entries.of(view)) for leaf, view in lifted.leaves.items()}
        meanings |= {variable: self.context.number(number) for variable, number in lifted.region.numbers.items()}
        formula = cast(folded(lifted.formula.replaced(meanings)), Kind.FLOAT)
        self.context.region.nodes |= lifted.region.nodes
        return formula if lifted.differentiable or not self.context.passes_gradient(formula) else detach(formula)

    def formula(self, entries: Entries) -> Expr:
        view = entries.view
        if known_equal(fake(view.base).numel(), 1):
            return self.context.scalar(view.base)
        is_hidden = not is_visible(self.context.independent(view.base)) and pointwise.rule_of(view.base) is not None
        if not all(entries.varies()) and not is_hidden:
            return self._of_vector(entries)
        if (key := (view.base, repr((view.steps, entries.axis, entries.layout)))) not in self._known:
            nodes = set(self.context.region.nodes)
            try:
                self._known[key] = self.checked(self._computed(entries))
                self.context.region.nodes.add(view.base)
            except Unsupported as error:
                self.context.region.nodes = nodes
                self._known[key] = self.in_memory(entries, error)
        return self._known[key]

    def checked(self, formula: Expr) -> Expr:
        if not pointwise.is_usable(formula):
            raise Unsupported("the loss is too long a formula")
        return formula

    def not_pointwise(self, entries: Entries) -> Expr:
        raise Unsupported("the logits meet another tensor of their size")

    def in_memory(self, entries: Entries, why: Unsupported) -> Expr:
        """For a base that no formula gives."""
        raise why
