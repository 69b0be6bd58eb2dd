"""One reduction as a half-step: a matrix, and a vector that is made of the half-step before."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

import sympy
from torch import fx

from ...core.graph import Symbol, aten, fake, is_visible, source_of
from ..alternation import Reduction
from ..axes import aligned, is_constant_along, is_identity, may_be_view, order_of, through
from ..scalars import Scalar, is_negative, is_symbolic, rounded, scalar_of, settled
from .algebra import Algebra
from .forms import NO_GUARD, Form, Guard, Placed, Term
from .matrices import Matrices

_HIDING = -1e6  # A fill below this leaves nothing of an entry, beside any that fp32 can tell from its neighbours.


class Hidden(NamedTuple):
    """The entries that a mask leaves out of the sums."""

    mask: Placed
    inverted: bool


@dataclass(frozen=True)
class HalfStep:
    """Its labels are those of the matrix's root."""

    reduction: Reduction
    result: fx.Node  # the reduction, or the logarithm of it
    matrix: Placed  # Its weight is the scale.
    labels: tuple[int, ...]  # all of them
    axis: int  # that is summed
    constant: Scalar
    tensors: tuple[Placed, ...]  # the other terms within the sum
    hidden: frozenset[Hidden]
    previous: Term | None  # the sums that it reads

    @property
    def damping(self) -> Scalar:
        return 1.0 if self.previous is None else -self.previous.weight

    @property
    def guard(self) -> Guard:
        return NO_GUARD if self.previous is None else self.previous.guard

    def addends(self, kept: int) -> list[Placed]:
        """The terms that belong to the matrix, given the other side's label."""
        return [term for term in self.tensors if term.varies_along(kept)]

    def marginal(self, kept: int) -> list[Placed]:
        return [term for term in self.tensors if not term.varies_along(kept)]

    def marginal_key(self, kept: int) -> Hashable:
        return rounded(self.constant), frozenset(term.key() for term in self.marginal(kept))

    def kind(self, kept: int) -> Hashable:
        """Equal for half-steps that make their vectors alike."""
        return self.marginal_key(kept), rounded(self.damping), self.guard.op, rounded(self.guard.eps)


def _logarithm_of(total: fx.Node) -> list[fx.Node] | None:
    """The nodes from a sum of exponentials on to its logarithm."""
    path = [total]
    while len(path[-1].users) == 1:
        path.append(user := next(iter(path[-1].users)))
        if not may_be_view(user):
            return path if user.target is aten.log.default else None
    return None


def _written_out(reduction: Reduction) -> list[fx.Node] | None:
    """Likewise, if the reduction is `x.exp().sum(dim).log()`. A maximum that is taken off `x` is drawn out of it."""
    is_sum = reduction.node.target in (aten.sum.dim_IntList, aten.mean.dim)
    return _logarithm_of(reduction.node) if is_sum and reduction.matrix.target is aten.exp.default else None


def is_log(reduction: Reduction) -> bool:
    return reduction.node.target is aten.logsumexp.default or _written_out(reduction) is not None


def _summand(algebra: Algebra, reduction: Reduction) -> Form | None:
    node, matrix, dim, vector = reduction
    if vector is not None:
        weights = algebra.form(vector).viewed(reduction.spread)
        return weights and algebra.form(matrix).plus(weights)
    if node.target not in (aten.sum.dim_IntList, aten.mean.dim, aten.logsumexp.default):
        return None
    form = algebra.form(source_of(matrix) if _written_out(reduction) else matrix)
    if node.target is not aten.mean.dim:
        return form
    count: Scalar = scalar_of(size if isinstance(size := fake(matrix).shape[dim], int) else Symbol(size))
    return form.plus(Form(algebra.log, settled(-sympy.log(count)) if algebra.log else 1 / count))


def _hides(fill: Scalar) -> bool:
    if not is_symbolic(fill):
        return bool(fill < _HIDING)
    factor, rest = fill.as_coeff_Mul(rational=False)
    return bool(rest.is_positive and factor < _HIDING)


def _remember(algebra: Algebra, reduction: Reduction, result: Form) -> fx.Node | None:
    """Have later half-steps read the reduction's result as this form."""
    path = _written_out(reduction) or [reduction.node]
    for view in path[1:-1]:
        if (viewed := result.viewed(lambda axes, view=view: through(view, axes))) is None:  # type: ignore[misc]
            return None
        result = viewed
    algebra.forms[path[-1]] = result
    algebra.expanded.update(path, [reduction.matrix] if len(path) > 1 else [])
    return path[-1]


def read_half_step(algebra: Algebra, matrices: Matrices, reduction: Reduction) -> HalfStep | None:
    """Terms that do not vary along the lines are drawn out of the sum."""
    algebra.now, dim = reduction.node, reduction.dim
    form = _summand(algebra, reduction) if is_log(reduction) == algebra.log else None
    if form is None or not all(_hides(mask.fill) for mask in form.masks):
        return None
    outside = [term for term in form.terms if is_constant_along(term.axes[dim]) and not _stays(algebra, term)]
    inside = [term for term in form.terms if term not in outside]
    tensors, sums = [term for term in inside if not term.is_sums], [term for term in inside if term.is_sums]
    wholes = [term for term in tensors if term.is_whole and fake(term.node).is_floating_point()]
    if not wholes or len(sums) > 1 or any(algebra.depends(it.node) or not is_visible(it.node) for it in tensors):
        return None
    if form.masks and any(term.is_sums for term in outside):  # They are not in the sum of a line that is all masked.
        return None
    matrix = min(wholes, key=lambda term: matrices.of(term.node).root)
    frame = matrices.frame(matrix)
    if len(frame[dim]) != 1 or len(order_of(frame)) < 2 or not (algebra.log or rounded(matrix.weight) == "1"):
        return None
    if sums and not (is_negative(sums[0].weight) and is_identity(aligned(sums[0].axes, frame))):
        return None
    terms = [matrix, *(term for term in tensors if term is not matrix), *(mask.term for mask in form.masks)]
    placed = [it for term in terms if (it := Placed.of(term, frame)) and is_visible(it.node)]
    own = Term(reduction.node, frame, is_sums=True)
    result = Form(form.log, float(not form.log), (own, *outside), drawn_out=bool(outside)).viewed(reduction.left)
    if len(placed) < len(terms) or result is None or (node := _remember(algebra, reduction, result)) is None:
        return None
    hidden = frozenset(Hidden(it, mask.inverted) for it, mask in zip(placed[len(tensors) :], form.masks, strict=True))
    labels, (axis,) = tuple(order_of(frame)), order_of(frame[dim : dim + 1])
    others = tuple(placed[1 : len(tensors)])
    return HalfStep(reduction, node, placed[0], labels, axis, form.constant, others, hidden, next(iter(sums), None))  # type: ignore[arg-type]


def _stays(algebra: Algebra, term: Term) -> bool:
    """A number stays within the sum, where it is a part of the marginal. So a guard after it is still seen."""
    return term.is_number and not algebra.depends(term.node)
