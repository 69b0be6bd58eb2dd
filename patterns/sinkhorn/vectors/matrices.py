"""A loop's matrix as a formula of one earlier matrix. Two spellings of it are then known to be the same."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any

from torch import fx

from ....kernels.formula.expr import Expr, variable
from ....kernels.sinkhorn.tiled.spec import T
from ...core import pointwise
from ...core.calls import call_of
from ...core.graph import aten, fake, is_cast, is_visible, known_equal, source_of
from ...core.region import Region
from ...core.steps import Axes, own_axes
from ..axes import Views, may_be_view, order_of, through
from .algebra import is_lone
from .forms import Term

_DEEPEST = 24


@dataclass(frozen=True)
class Matrix:
    root: fx.Node
    axes: Axes  # in the root's labels, none of them merged
    formula: Expr = T  # in the root's entry
    region: Region = field(default_factory=Region)  # the nodes after the root
    tensors: dict[Expr, fx.Node] = field(default_factory=dict)  # variables that stand for tensors with one entry
    detached: bool = False  # whether the gradient is cut on the way, which the formula does not show

    @property
    def labels(self) -> list[int | None]:
        return [spans[0].axis if spans else None for spans in self.axes]


def _cuts(node: fx.Node) -> bool:
    return node.target is aten.detach.default or not call_of(node).modes.grad


class Matrices:
    """Remembers each node of one graph."""

    def __init__(self, views: Views) -> None:
        self._views = views
        self._matrices: dict[fx.Node, Matrix] = {}

    def of(self, node: fx.Node, depth: int = 0) -> Matrix:
        if node not in self._matrices:
            found = self._read(node, depth + 1) if depth < _DEEPEST and node.op == "call_function" else None
            self._matrices[node] = found or Matrix(node, own_axes(fake(node).shape))
        return self._matrices[node]

    def key(self, node: fx.Node) -> Hashable:
        """Equal for a matrix, its transpose, and either computed again."""
        matrix = self.of(node)
        return self._views.key(matrix.root), matrix.formula, matrix.detached

    def frame(self, term: Term) -> Axes:
        """A whole term's axes, in its root's labels."""
        labels = dict(enumerate(self.of(term.node).labels))
        return tuple(tuple(span._replace(axis=labels.get(span.axis)) for span in spans) for spans in term.axes)  # type: ignore[arg-type]

    def _read(self, node: fx.Node, depth: int) -> Matrix | None:
        if may_be_view(node) or node.target is aten.detach.default:
            inner = self.of(source_of(node), depth)
            axes = inner.axes if node.target is aten.detach.default else through(node, inner.axes)
            if axes is None or None in order_of(axes) or any(len(spans) > 1 for spans in axes):
                return None
            return replace(
                inner, axes=axes, region=inner.region | Region({node}), detached=inner.detached or _cuts(node)
            )
        return self._pointwise(node, depth) if pointwise.rule_of(node) and not is_cast(node) else None

    def _pointwise(self, node: fx.Node, depth: int) -> Matrix | None:
        region, formulas, tensors = Region({node}), dict[fx.Node, Any](), dict[Expr, fx.Node]()
        parts = []
        for given in node.all_input_nodes:
            if (constant := pointwise.constant(given)) is not None:
                formulas[given] = constant
            elif is_lone(given) and is_visible(given) and fake(given).is_floating_point():
                formulas[given] = name = variable(f"tensor {self._views.key(given)} {fake(given).requires_grad}")
                tensors[name] = given
            elif known_equal(fake(given).shape, fake(node).shape):
                parts.append(part := self.of(given, depth))
                formulas[given], region, tensors = part.formula, region | part.region, tensors | part.tensors
            else:
                return None
        if len({(part.root, tuple(part.labels), part.detached) for part in parts}) != 1:
            return None
        formula = pointwise.formula_of(node, formulas, region.variable)
        detached = parts[0].detached or _cuts(node)
        return None if formula is None else Matrix(parts[0].root, parts[0].axes, formula, region, tensors, detached)
