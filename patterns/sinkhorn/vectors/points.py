"""A matrix as a formula of two clouds of points: of their products, or of their squared distances."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import fx

from .... import _private
from ....kernels.formula import expr as e
from ....kernels.formula.expr import Expr
from ....kernels.sinkhorn.tiled.spec import T
from ....kernels.sinkhorn.tiled.tiling import FEW_FEATURES
from ...core.calls import call_of
from ...core.graph import aten, fake, is_visible, source_of
from ...core.region import Region
from ...core.steps import Axes, Span, own_axes
from ..alternation import reduction_at
from ..axes import Views, aligned
from ..operations import operation_of
from ..scalars import Scalar, is_symbolic, scalar_of
from .algebra import Algebra, Reach
from .forms import Form, Placed, Term
from .matrices import Matrices, Matrix

FEATURE = -3  # the label of the points' coordinates
_AT_ZERO = e.less_equal(T, 0)
_ROOT = e.where(_AT_ZERO, 0, e.sqrt(e.where(_AT_ZERO, 1, T)))  # with the gradient of 0 that PyTorch's distances have


class Pairing(NamedTuple):
    """What a node makes of each pair of points."""

    source: str  # as in the op's spec
    clouds: tuple[Placed, Placed]
    nodes: set[fx.Node]
    formula: Expr = T
    expanded: bool = False  # Squared distances are computed from the product and the squared norms.


@dataclass(frozen=True)
class Points:
    """The matrix is `formula(t)`, where `t` is `scale` times the pairing, plus the terms and the constant."""

    pairing: Pairing  # with the first side's cloud first
    formula: Expr
    region: Region
    tensors: dict[Expr, fx.Node]  # as in a `Matrix`
    scale: float = 1.0
    constant: Scalar = 0.0
    terms: tuple[Placed, ...] = ()

    @property
    def inputs(self) -> list[fx.Node]:
        return [*(it.node for it in (*self.pairing.clouds, *self.terms)), *self.tensors.values()]


def _labelled(shape: Sequence[int], labels: Sequence[int]) -> Axes:
    return tuple(
        (Span(label, size),) if spans else () for label, size, spans in zip(labels, shape, own_axes(shape), strict=True)
    )


def _paired(views: Views, source: str, node: fx.Node, frames: Sequence[tuple[fx.Node, Axes]]) -> Pairing | None:
    clouds, nodes = [], {node}
    for operand, frame in frames:
        view = views.of(operand)
        placed = Placed.of(Term(view.base, view.axes), frame)
        if placed is None or not is_visible(view.base) or not fake(view.base).is_floating_point():
            return None
        clouds.append(placed)
        nodes.update(view.nodes)
    return Pairing(source, (clouds[0], clouds[1]), nodes)


def _by_matmul(views: Views, node: fx.Node) -> Pairing | None:
    *batch, rows, columns = range(fake(node).ndim)
    labels = [*batch, rows, FEATURE], [*batch, FEATURE, columns]
    pairs: Any = zip(node.args[-2:], labels, strict=True)
    return _paired(views, "product", node, [(it, _labelled(fake(it).shape, own)) for it, own in pairs])


def _by_cdist(views: Views, node: fx.Node) -> Pairing | None:
    *batch, rows, columns = range(fake(node).ndim)
    frames = []
    for operand, side in zip(node.args[:2], (rows, columns), strict=True):
        shape = fake(operand).shape  # type: ignore[arg-type]
        frames.append((operand, _labelled(shape, [*batch, side, FEATURE][-len(shape) :])))
    found = _paired(views, "distance", node, frames)  # type: ignore[arg-type]
    few = isinstance(shape[-1], int) and shape[-1] <= FEW_FEATURES
    return found and found._replace(formula=_ROOT, expanded=node.target is _private.EUCLIDEAN_DIST and not few)


def _by_broadcast(views: Views, node: fx.Node) -> Pairing | None:
    """A sum of products or of squared differences, or a norm of differences."""
    if (reduction := reduction_at(node)) is None:
        return None
    nodes, pair, is_norm = {node}, reduction.matrix, node.target is aten.linalg_vector_norm.default
    op, operands = operation_of(pair)
    is_square = (op == "pow" and operands[1] == 2) or (op == "mul" and operands[0] is operands[1])
    if is_square and not is_norm and isinstance(operands[0], fx.Node):
        nodes.add(pair)
        pair = operands[0]
        if pair.target is aten.abs.default:
            nodes.add(pair)
            pair = source_of(pair)
        op, operands = operation_of(pair)
    if op != ("sub" if is_square or is_norm else "mul") or not all(isinstance(it, fx.Node) for it in operands):
        return None
    kept = fake(node).ndim == fake(pair).ndim
    labels = [
        FEATURE if dim == reduction.dim else dim - (dim > reduction.dim and not kept) for dim in range(fake(pair).ndim)
    ]
    frame = _labelled(fake(pair).shape, labels)
    found = _paired(views, "distance" if op == "sub" else "product", pair, [(it, frame) for it in operands])
    return found and found._replace(nodes=found.nodes | nodes, formula=_ROOT if is_norm else T)


def _pairing(views: Views, node: fx.Node) -> Pairing | None:
    if node.target in (aten.mm.default, aten.bmm.default, aten.addmm.default):
        return _by_matmul(views, node)
    if node.target is _private.EUCLIDEAN_DIST or (node.target is _private.CDIST and node.args[2] == 2):
        return _by_cdist(views, node)
    is_norm = node.target is aten.linalg_vector_norm.default and node.args[1] == 2
    return _by_broadcast(views, node) if is_norm or node.target is aten.sum.dim_IntList else None


def _relabelled(pairing: Pairing, labels: dict[int, int]) -> Pairing:
    def relabel(cloud: Placed) -> Placed:
        return cloud._replace(labels=tuple((own, labels.get(label, label)) for own, label in cloud.labels))

    return pairing._replace(clouds=(relabel(pairing.clouds[0]), relabel(pairing.clouds[1])))


class _Addends(Algebra):
    """Here an `addmm` is a sum too, and as a term it stands for its product alone."""

    def _expand(self, node: fx.Node, shared: bool, depth: int) -> Form | None:
        if node.target is not aten.addmm.default:
            return super()._expand(node, shared, depth)
        alpha, beta = (scalar_of(node.kwargs[name]) for name in ("alpha", "beta"))
        added = self._operand(source_of(node), node, shared, depth) if alpha and beta else None
        added = added and added.times(beta)
        return added and added.plus(Form.of(True, Term(node, own_axes(fake(node).shape), alpha)))


def _with_terms(views: Views, matrices: Matrices, matrix: Matrix) -> Points | None:
    """For a root that is a product plus vectors, as in `|x|² + |y|² - 2 x @ y.T`."""
    root = matrix.root
    algebra = _Addends(views, True, call_of(root).modes.grad, Reach.ALL, lambda node: -1, 0)
    form, frame = algebra.form(root), own_axes(fake(root).shape)
    wholes = [term for term in form.terms if term.is_whole]
    if len(wholes) != 1 or any(is_symbolic(term.weight) for term in form.terms):
        return None
    inner = matrices.of(wholes[0].node)
    pairing, labels = _pairing(views, inner.root), aligned(matrices.frame(wholes[0]), frame)
    terms = [Placed.of(term, frame) for term in form.terms if term is not wholes[0]]
    if pairing is None or pairing.source != "product" or inner.formula != T or labels is None or None in terms:
        return None
    if inner.root.target is aten.addmm.default and not (inner.root is wholes[0].node in algebra.expanded):
        return None
    if inner.detached and fake(root).requires_grad:
        return None
    repeats = (node for twins in algebra.twins.items() for node in views.repeats(*twins))
    region = matrix.region | inner.region | Region({*algebra.expanded, *pairing.nodes, *repeats})
    added = wholes[0].weight, form.constant, tuple(filter(None, terms))
    return Points(_relabelled(pairing, labels), matrix.formula, region, matrix.tensors, *added)


def _without_square_root(formula: Expr) -> Expr:
    """The square of a distance is what its root was taken of."""

    def rule(y: Expr) -> Expr:
        is_square = (y.op == "pow" and y.args[1].value == 2) or (y.op == "mul" and y.args[0] == y.args[1])
        return T if is_square and y.args[0] == _ROOT else y

    return e.rewritten(formula, rule)


def read_points(views: Views, matrices: Matrices, node: fx.Node, sides: tuple[int, int]) -> Points | None:
    """`sides` are the labels along which the two clouds lie."""
    matrix = matrices.of(node)
    pairing = None if matrix.root.target is aten.addmm.default else _pairing(views, matrix.root)
    if pairing is None:
        points = _with_terms(views, matrices, matrix)
    else:
        formula = _without_square_root(matrix.formula.replaced({T: pairing.formula}))
        points = Points(pairing, formula, matrix.region | Region(pairing.nodes), matrix.tensors)
    if points is None or any(all(map(term.varies_along, sides)) for term in points.terms):
        return None
    for clouds in (points.pairing.clouds, points.pairing.clouds[::-1]):
        along = [[cloud.varies_along(side) for side in sides] for cloud in clouds]
        features = {cloud.varies_along(FEATURE) for cloud in clouds}
        if along == [[True, False], [False, True]] and len(features) == 1:
            return replace(points, pairing=points.pairing._replace(clouds=clouds))
    return None
