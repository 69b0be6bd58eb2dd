"""Read a node as a `Form` in the sums of a loop's half-steps and in other tensors."""

import enum
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import fx

from ...core import pointwise
from ...core.calls import call_of
from ...core.graph import aten, fake, is_visible, known_equal, source_of
from ...core.steps import moved, own_axes
from ...core.view import broadcast
from ..axes import Views, may_be_view, through
from ..operations import operation_of
from ..scalars import LARGEST_ADDEND, Scalar, TensorFactor, scalar_of, settled
from .forms import Form, Guard, Mask, Term

_DEEPEST = 32  # nodes between a value and its terms


class Reach(enum.IntEnum):
    """How far the tensors that half-steps share are taken apart. The less, the more of their rounding is kept."""

    VIEWS = 0
    MULTIPLES = 1  # such as `-cost / eps`, where eps changes
    ALL = 2  # such as a kernel with one side's marginal folded in


def is_lone(node: fx.Node) -> bool:
    return fake(node) is not None and known_equal(fake(node).numel(), 1)


class Algebra:
    """Remembers each node. `age` gives the number of the last half-step that a node depends on, or -1.

    Half-steps before `first` belong to another loop, and their results are tensors like any other.
    """

    def __init__(
        self, views: Views, log: bool, grad: bool, reach: Reach, age: Callable[[fx.Node], int], first: int
    ) -> None:
        self.views, self.log, self._grad, self._reach, self._age, self._first = views, log, grad, reach, age, first
        self.forms: dict[fx.Node, Form] = {}
        self.expanded: set[fx.Node] = set()  # Each is described by its inputs.
        self.twins: dict[fx.Node, fx.Node] = {}  # for a tensor that is computed again, the first of its kind
        self.now: fx.Node | None = None  # What is read after this node is shared.
        self._firsts: dict[tuple[int, bool], fx.Node] = {}
        self._factors: dict[fx.Node, TensorFactor] = {}

    def depends(self, node: fx.Node) -> bool:
        return self._age(node) >= self._first

    def _first_like(self, node: fx.Node) -> fx.Node:
        if not is_visible(node):
            return node
        first = self._firsts.setdefault((self.views.key(node), fake(node).requires_grad), node)
        if first is not node:
            self.twins[node] = first
        return first

    def _term(self, node: fx.Node) -> Term:
        return Term(self._first_like(node), own_axes(fake(node).shape))

    def _may_expand(self, node: fx.Node, depth: int) -> bool:
        return depth < _DEEPEST and node.op == "call_function" and call_of(node).modes.grad == self._grad

    def scalar(self, operand: Any, depth: int = 0) -> Scalar | None:
        """A number, or a tensor with one entry that the loop does not change, as a product of factors."""
        if not isinstance(operand, fx.Node):
            return scalar_of(operand)
        if not is_lone(operand) or self.depends(operand) or not fake(operand).is_floating_point():
            return None
        if self._may_expand(operand, depth):
            op, operands = ("view", [source_of(operand)]) if may_be_view(operand) else operation_of(operand)
            parts = [self.scalar(it, depth + 1) for it in operands] if op in ("mul", "div", "view") else [None]
            if all(parts):
                self.expanded.add(operand)
                return settled(parts[0] / parts[1] if op == "div" else math.prod(parts))  # type: ignore[operator]
        if not is_visible(operand):
            return None
        first = self._first_like(operand)
        return self._factors.setdefault(first, TensorFactor.of(first))

    def form(self, node: fx.Node, shared: bool = False, depth: int = 0) -> Form:
        if node not in self.forms:
            shared = not self.depends(node) and (shared or (self.now is not None and max(node.users) > self.now))
            found = self._expand(node, shared, depth + 1) if self._may_expand(node, depth) else None
            hidden = found and any(not (is_visible(it.node) or self.depends(it.node)) for it in found.tensors)
            if found is None or (hidden and is_visible(node)):
                found = Form.of(self.log, self._term(node))
            else:
                self.expanded.add(node)
            self.forms[node] = found
        return self.forms[node]

    def _operand(self, operand: Any, node: fx.Node, shared: bool, depth: int) -> Form | None:
        if isinstance(operand, fx.Node):
            steps = broadcast(fake(operand).shape, fake(node).shape)
            return self.form(operand, shared, depth).viewed(lambda axes: moved(axes, steps))
        number = scalar_of(operand)
        if number is None or (isinstance(number, float) and (abs(number) > LARGEST_ADDEND if self.log else not number)):
            return None
        return Form(self.log, number)

    def _expand(self, node: fx.Node, shared: bool, depth: int) -> Form | None:
        if fake(node) is None:
            return None
        if may_be_view(node):
            return self.form(source_of(node), shared, depth).viewed(lambda axes: through(node, axes))
        if not fake(node).is_floating_point() or node.target is aten.detach.default:
            return None
        op, operands = operation_of(node)
        if op == "sqrt":
            op, operands = "pow", (*operands, 0.5)
        if op == "where":
            return self._masked(node, operands, depth) if self._age(node) >= 0 and not shared else None
        if op in (("mul", "div") if self.log else ("pow",)):
            return (
                None if shared and self._reach < Reach.MULTIPLES else self._multiple(node, op, operands, shared, depth)
            )
        if shared and self._reach < Reach.ALL:
            return None
        if op in (("add", "sub") if self.log else ("mul", "div")):
            a, b = (self._operand(operand, node, shared, depth) for operand in operands)
            b = b and (b.times(-1.0) if op in ("sub", "div") else b)
            return a and b and a.plus(b)
        return self._guarded(node, op, operands, depth) if op in ("add", "clamp_min") else None

    def _multiple(self, node: fx.Node, op: str, operands: tuple[Any, ...], shared: bool, depth: int) -> Form | None:
        for tensor, given in (operands, operands[::-1]) if op == "mul" else (operands,):
            if isinstance(tensor, fx.Node) and (number := self.scalar(given)):
                form = self._operand(tensor, node, shared, depth)
                return form and form.times(1 / number if op == "div" else number)
        return None

    def _guarded(self, node: fx.Node, op: str, operands: tuple[Any, ...], depth: int) -> Form | None:
        eps = scalar_of(operands[1])
        if self.log or eps is None or not isinstance(operands[0], fx.Node):
            return None
        form = self._operand(operands[0], node, False, depth)
        if form is None or form.masks or len(form.terms) != 1 or not form.sums or not form.constant > 0:
            return None
        (sums,) = form.terms
        guarded = replace(sums, guard=Guard(op, settled(eps / form.constant)))
        return replace(form, terms=(guarded,)) if sums.weight == 1 and not sums.guard.op else None

    def _masked(self, node: fx.Node, operands: tuple[Any, ...], depth: int) -> Form | None:
        condition, if_true, if_false = operands
        for inverted, (given, tensor) in enumerate(((if_true, if_false), (if_false, if_true))):
            fill = getattr(pointwise.constant(given), "value", None) if isinstance(given, fx.Node) else given
            if not isinstance(fill, float | int) or not (self.log or fill == 0) or not isinstance(tensor, fx.Node):
                continue
            form, mask = (self._operand(it, node, False, depth) for it in (tensor, condition))
            if form is None or mask is None or len(mask.terms) != 1 or self.depends(mask.terms[0].node):
                return None
            hides = Mask(mask.terms[0], bool(inverted), float(fill) if self.log else -math.inf)
            return replace(form, masks=(*form.masks, hides))
        return None
