"""Find every half-step that normalises a matrix, in one pass.

A half-step starts where a matrix's lines are summed. What happens to the sums next is followed as a formula,

    constant * product(factor ** power) * guard(sum) ** weight,   or in the log domain
    constant + sum(factor * power) + logsumexp * weight,

until it no longer has that form. Once the weight is -1 and the formula has been multiplied with (or added to) the
matrix that was summed, it normalises that matrix.
"""

from dataclasses import dataclass, field, replace
from typing import Any

from torch import fx

from .... import _private
from ...core.calls import call_of
from ...core.graph import Symbol, aten, call, fake, is_visible, known_equal, named, source_of
from ...core.lift import follow
from ...core.region import Region
from ...core.steps import Axes
from ...core.view import View
from ..axes import Views, aligned, is_identity, may_be_view, order_of, through, without_dim
from ..operations import operation_of
from ..scalars import LARGEST_ADDEND, Scalar, is_symbolic, scalar_of, settled

LONGEST = 24  # nodes of one half-step
UNIT = -1  # the label of a side of length 1

_X, _DIM, _KEEP = named("x"), [named("dim")], named("keep")
_REDUCTIONS: dict[Any, _private.PatternExpr] = {
    aten.sum.dim_IntList: call(aten.sum.dim_IntList, _X, _DIM, _KEEP, dtype=named("dtype")),
    aten.mean.dim: call(aten.mean.dim, _X, _DIM, _KEEP, dtype=named("dtype")),
    aten.linalg_vector_norm.default: call(aten.linalg_vector_norm.default, _X, 1, _DIM, _KEEP, dtype=named("dtype")),
    aten.logsumexp.default: call(aten.logsumexp.default, _X, _DIM, _KEEP),
    _private.LOG_SOFTMAX: call(_private.LOG_SOFTMAX, _X, named("dim"), named("widens")),
}
# With which power each operand enters a product, or with which sign a sum.
_MULTIPLICATIVE, _ADDITIVE = {"mul": (1, 1), "div": (1, -1)}, {"add": (1, 1), "sub": (1, -1)}


@dataclass(frozen=True)
class Factor:
    """A tensor that does not vary along the lines, or a symbolic number."""

    view: View | None
    labels: tuple[tuple[int, int], ...]  # (its base's axis, the matrix's)
    power: Scalar
    number: Scalar = None


@dataclass(eq=False)
class Sums:
    """A reduction of a matrix."""

    anchor: fx.Node
    matrix: View
    axis: int  # of the matrix's base, as all labels here are
    log: bool
    absolute: bool = False
    previous: "Formula | None" = None  # the half-step that made the matrix
    stops: list["Formula"] = field(default_factory=list)  # where the half-step could be said to end


@dataclass(frozen=True, eq=False)
class Formula:
    sums: Sums
    nodes: tuple[fx.Node, ...]  # The last has this value.
    axes: Axes
    constant: Scalar
    weight: Scalar = 1.0
    guard: str = ""  # "add" or "clamp_min"
    eps: Scalar = 0.0
    factors: tuple[Factor, ...] = ()
    applied: View | None = None  # the matrix, as it was multiplied

    @property
    def node(self) -> fx.Node:
        return self.nodes[-1]

    @property
    def unit(self) -> "Formula":
        """With a symbolic constant as a factor, as the op takes it."""
        if not is_symbolic(self.constant):
            return self
        return replace(self, constant=0.0, factors=(*self.factors, Factor(None, (), 1.0, self.constant)))

    def to_the(self, power: Scalar) -> "Formula":
        """In the log domain, times `power`."""
        factors = tuple(replace(factor, power=settled(factor.power * power)) for factor in self.factors)
        constant = self.constant * power if self.sums.log else self.constant**power
        return replace(self, constant=settled(constant), weight=settled(self.weight * power), factors=factors)


def _operands(node: fx.Node, log: bool) -> list[tuple[Any, int]]:
    """Of a product, or in the log domain a sum; each with its power."""
    op, operands = operation_of(node)
    return list(zip(operands, (_ADDITIVE if log else _MULTIPLICATIVE).get(op, ()), strict=False))


def _multiple(node: fx.Node) -> tuple[fx.Node, Scalar] | None:
    """If a node is a multiple of another: that one, and the number."""
    operands = _operands(node, False)
    if operands and (number := scalar_of(operands[1][0])):
        return source_of(node), number ** operands[1][1]
    return None


def _line(axes: Axes, dim: int) -> int | None:
    """The label that a sum over `dim` runs along, if `axes` are a matrix's."""
    if len(axes) < 2 or None in order_of(axes) or len(axes[dim]) > 1:
        return None
    return axes[dim][0].axis if axes[dim] else UNIT


def _position(formula: Formula) -> int:
    return call_of(formula.sums.anchor).position


class HalfSteps:
    def __init__(self, graph: fx.Graph, views: Views) -> None:
        self.views = views
        self.sums: list[Sums] = []  # in the graph's order
        self._formulas: dict[fx.Node, list[Formula]] = {}
        follow((node for op in _REDUCTIONS for node in graph.find_nodes(op="call_function", target=op)), self._visit)

    def _visit(self, node: fx.Node) -> bool:
        known = [(at, f) for at in node.all_input_nodes for f in self._formulas.get(at, ()) if len(f.nodes) < LONGEST]
        found = [replace(f, nodes=(*f.nodes, node)) for at, old in known if (f := self._next(old, at, node))]
        if node.target in _REDUCTIONS and (begun := self._reduction(node)):
            self.sums.append(begun.sums)
            found.append(begun)
        self._formulas[node] = found
        for formula in found:
            if formula.applied is not None and is_visible(node) and None not in order_of(formula.axes):
                formula.sums.stops.append(formula)
        return bool(found)

    def _reduction(self, node: fx.Node) -> Formula | None:
        given = Region().take(_REDUCTIONS[node.target], node)
        if given is None or not fake(given["x"]).is_floating_point() or fake(given["x"]).ndim < 2:
            return None
        view, dim = self.views.of(given["x"]), given["dim"] % fake(given["x"]).ndim
        log = node.target in (aten.logsumexp.default, _private.LOG_SOFTMAX)
        absolute = node.target is aten.linalg_vector_norm.default
        nodes: tuple[fx.Node, ...] = (node,)
        if node.target is aten.sum.dim_IntList and given["x"].target is aten.abs.default:
            view, absolute, nodes = self.views.of(source_of(given["x"])), True, (given["x"], node)
        if (axis := _line(view.axes, dim)) is None:
            return None
        steps = [f for f in self._formulas.get(view.base, ()) if f.applied is not None]
        sums = Sums(node, view, axis, log, absolute, max(steps, key=_position, default=None))
        if node.target is _private.LOG_SOFTMAX:
            return Formula(sums, nodes, view.axes, 0.0, -1.0, applied=view)
        formula = Formula(sums, nodes, without_dim(view.axes, dim, given["keep"]), float(not log))
        if node.target is aten.mean.dim:
            size = fake(given["x"]).shape[dim]
            return self._times(formula, size if isinstance(size, int) else Symbol(size), -1)
        return formula

    def _next(self, formula: Formula, at: fx.Node, node: fx.Node) -> Formula | None:
        """`node` as a formula, given that it reads one at `at`."""
        log = formula.sums.log
        if may_be_view(node):
            axes = through(node, formula.axes)
            return None if axes is None else replace(formula, axes=axes)
        if formula.applied is None and (unary := self._unary(formula, node)):
            return unary
        operands = _operands(node, log)
        if len(operands) != 2 or operands[0][0] is operands[1][0]:
            return None
        (_, mine), (other, power) = operands if operands[0][0] is at else operands[::-1]
        if mine < 0:
            if formula.applied is not None:
                return None
            formula = formula.to_the(-1)
        formula = replace(formula, axes=((),) * (fake(node).ndim - len(formula.axes)) + formula.axes)
        if formula.applied is None and formula.weight == -1 and power == 1:
            applied = self._applied(formula, other, 2)
            if applied is not None:
                return applied
        return self._times(formula, other, power) if known_equal(fake(node).numel(), fake(at).numel()) else None

    def _unary(self, formula: Formula, node: fx.Node) -> Formula | None:
        if formula.sums.log:
            multiple = _multiple(node)
            return multiple and formula.to_the(multiple[1])
        op, operands = operation_of(node)
        if op not in ("pow", "add", "clamp_min") or (number := scalar_of(operands[1])) is None:
            return None
        if op == "pow":
            return formula.to_the(-1) if number == -1 else None
        bare = formula.weight == 1 and formula.constant > 0 and not formula.guard and not formula.factors
        return replace(formula, guard=op, eps=number / formula.constant) if bare else None

    def _applied(self, formula: Formula, other: Any, depth: int) -> Formula | None:
        """The formula times `other`, if that is its matrix, or its matrix times factors."""
        if not isinstance(other, fx.Node):
            return None
        view = self.views.of(other)
        if view.base is formula.sums.matrix.base:
            fits = is_identity(aligned(formula.axes, view.axes)) and len(view.axes) == len(formula.axes)
            spread = (mine for mine, its in zip(formula.axes, view.axes, strict=False) if mine and not its)
            return replace(formula, axes=view.axes, applied=view) if fits and not any(spread) else None
        operands = _operands(other, formula.sums.log) if depth else []
        for (inner, sign), (factor, power) in (operands, operands[::-1]) if operands else ():
            if (
                sign == 1
                and (found := self._applied(formula, inner, depth - 1))
                and known_equal(fake(inner).shape, fake(other).shape)
            ):
                return self._times(replace(found, nodes=(other, *found.nodes)), factor, power)
        return None

    def _times(self, formula: Formula, other: Any, power: int) -> Formula | None:
        if isinstance(other, fx.Node):
            view = self.views.of(other)
            labels = aligned(view.axes, formula.axes)
            if labels is None or formula.sums.axis in labels.values() or not is_visible(view.base):
                return None
            if any(factor.view and factor.view.base is view.base for factor in formula.factors) and formula.sums.log:
                return None  # It might cancel here, after it has rounded the rest in the program.
            factor = Factor(view, tuple(sorted(labels.items())), power)
        elif (number := scalar_of(other)) is None:
            return None
        elif is_symbolic(number):
            factor = Factor(None, (), power, number)
        elif formula.sums.log:
            constant = formula.constant + number * power
            return replace(formula, constant=constant) if abs(number) <= LARGEST_ADDEND else None
        else:
            constant = formula.constant * number**power if 1e-30 < abs(number) < 1e30 else 0.0
            return replace(formula, constant=constant) if 1e-30 < abs(constant) < 1e30 else None
        return replace(formula, factors=(*formula.factors, factor))
