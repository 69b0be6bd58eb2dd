"""Lift a node to a formula in views of earlier tensors, through pointwise ops, views, casts and constants."""

import heapq
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import fx

from ...kernels.formula.expr import Expr, Kind, apply, variable
from . import pointwise
from .calls import call_of
from .graph import aten, fake, source_of
from .region import Region
from .steps import Slice, Step
from .view import View, broadcast, steps_of


@dataclass(frozen=True)
class Lifted:
    formula: Expr  # of each entry
    leaves: dict[Expr, View]  # the variables that stand for tensors. Each view has the shape of the lifted node.
    region: Region  # the nodes after the leaves, and the variables that stand for symbolic numbers
    detached: bool = False  # whether there is a `detach` on the way, which the formula does not show
    without_grad: bool = False  # likewise, a node under `no_grad`

    @property
    def differentiable(self) -> bool:
        return not (self.detached or self.without_grad)

    def viewed(self, steps: Iterable[Step]) -> "Lifted":
        """A view commutes with pointwise ops, so it is taken of the leaves."""
        steps = tuple(steps)
        return replace(self, leaves={leaf: view.then(steps) for leaf, view in self.leaves.items()}) if steps else self


def operands_of(node: fx.Node) -> list[fx.Node]:
    """The tensors that a pointwise node computes with, but for constants. Any other node has none."""
    if not pointwise.rule_of(node):
        return []
    return [given for given in node.all_input_nodes if pointwise.constant(given) is None]


def _is_same(a: View, b: View) -> bool:
    return a is b or (a.base is b.base and a.key == b.key)


def _merged(parts: Sequence[Lifted], node: fx.Node) -> tuple[list[Expr], Lifted]:
    """The parts' formulas, with one variable for each distinct view; and all else that they have."""
    formulas, leaves, region = [], dict[Expr, View](), Region({node})
    for part in parts:
        names: dict[Expr, Expr] = {}
        for leaf, view in part.leaves.items():
            unused = variable(f"{leaf} {node} {len(leaves)}", leaf.kind) if leaf in leaves else leaf
            names[leaf] = next((name for name, other in leaves.items() if _is_same(other, view)), unused)
            leaves.setdefault(names[leaf], view)
        formulas.append(part.formula.replaced({old: new for old, new in names.items() if old != new}))
        region |= part.region
    detached = node.target is aten.detach.default or any(part.detached for part in parts)
    without_grad = not call_of(node).modes.grad or any(part.without_grad for part in parts)
    return formulas, Lifted(formulas[0], leaves, region, detached, without_grad)


def _kind_of(node: fx.Node) -> Kind:
    return pointwise.kind_of(fake(node).dtype)


def leaf_of(node: fx.Node, kind: Callable[[fx.Node], Kind] = _kind_of) -> Lifted:
    name = variable(node.name, kind(node))
    return Lifted(name, {name: View(node)}, Region())


class Lifter:
    """Remembers each node, so that lifting all of a graph takes time linear in it.

    Args:
        stop: whether an operand is to be a leaf. One that cannot be lifted is a leaf in any case.
        kind: of a leaf's variable.
        constants: whether a tensor that is filled with one number counts as that number, whatever `stop` says.
    """

    def __init__(
        self, stop: Callable[[fx.Node], bool], kind: Callable[[fx.Node], Kind] = _kind_of, constants: bool = True
    ) -> None:
        self._stop, self._kind, self._constants = stop, kind, constants
        self._lifted: dict[fx.Node, Lifted | None] = {}

    def __call__(self, node: fx.Node) -> Lifted | None:
        """None if the node itself is of no kind that a formula covers."""
        if node not in self._lifted:
            self._lifted[node] = self._lift(node)
        return self._lifted[node]

    def _operand(self, node: fx.Node) -> Lifted:
        if self._constants and (constant := pointwise.constant(node)) is not None:
            region = Region()
            region.nodes.add(region.skip(node, lambda given: given.target is aten.detach.default))
            return Lifted(constant, {}, region)
        return (None if self._stop(node) else self(node)) or leaf_of(node, self._kind)

    def _lift(self, node: fx.Node) -> Lifted | None:
        steps = () if node.target is aten.detach.default else steps_of(node)
        if steps is not None:
            return _merged([self._operand(source_of(node)).viewed(steps)], node)[1]
        if node.target is aten.glu.default:
            return self._glu(node)
        if not pointwise.rule_of(node):
            return None
        shape, operands = fake(node).shape, node.all_input_nodes
        parts = [self._operand(it).viewed(broadcast(fake(it).shape, shape)) for it in operands]
        formulas, lifted = _merged(parts, node)
        formula = pointwise.formula_of(node, dict(zip(operands, formulas, strict=True)), lifted.region.variable)
        return None if formula is None else replace(lifted, formula=formula)

    def _glu(self, node: fx.Node) -> Lifted:
        whole, shape = self._operand(source_of(node)), fake(source_of(node)).shape
        dim: Any = node.args[1] % len(shape)  # type: ignore[operator]
        half = fake(node).shape[dim]
        halves = [whole.viewed([Slice.of(shape, dim, half, start, start + half, 1)]) for start in (0, half)]
        formulas, lifted = _merged(halves, node)
        return replace(lifted, formula=apply("glu", *formulas))


def lift(node: fx.Node, stop: Callable[[fx.Node], bool] = lambda node: False) -> Lifted | None:
    return Lifter(stop)(node)


def follow(sources: Iterable[fx.Node], visit: Callable[[fx.Node], bool]) -> None:
    """Visit the sources in the graph's order, and the users of each node for which `visit` is true."""
    queue = sorted(seen := set(sources))
    while queue:
        if visit(node := heapq.heappop(queue)):
            for user in node.users.keys() - seen:
                seen.add(user)
                heapq.heappush(queue, user)
