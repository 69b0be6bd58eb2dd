"""Reductions over the columns of logits, in terms of their rows' statistics."""

import functools
import math
import operator
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from ... import _private
from ...kernels.formula.algebra import addends, as_polynomial, folded, sum_of
from ...kernels.formula.expr import ONE, ZERO, Expr, constant, exp, rewritten, variable
from ...kernels.loss.spec import PRODUCT
from ...ops._loss.losses import CrossEntropy, cross_entropy_factors
from ..core.calls import call_of
from ..core.candidate import Builder
from ..core.graph import aten, fake, is_cast, is_visible, known_equal, source_of
from ..core.region import Region
from ..core.view import keeps_order
from .layouts import Layout
from .logits import (
    ARGMAX,
    ENTROPY,
    ENTRY,
    LOG_P,
    LOG_SOFTMAX,
    LOG_SUM,
    PEAK,
    PICKED,
    STATISTICS,
    TOP,
    WEIGHTED,
    Group,
    Logits,
    Rows,
    Terms,
    Unsupported,
    only_where,
)

_LOGSUMEXP = TOP + LOG_SUM
_SOFTMAX = variable("softmax")


class Context:
    """The groups and terms of one product."""

    def __init__(self, product: fx.Node, region: Region) -> None:
        self.product, self.region, self.terms = product, region, Terms()
        self.groups: dict[Hashable, Group] = {}
        self._before_or_beside: set[fx.Node] = set()

    def independent(self, node: Any) -> fx.Node:
        """The visible tensor behind `node`, which the op can read because it does not depend on the product."""
        while not is_visible(node) and (is_cast(node) or keeps_order(node)):
            node = source_of(node)
        pending, seen = [node], {node}
        while pending:
            if (ancestor := pending.pop()) is self.product:
                raise Unsupported("a tensor that the op would need depends on the logits")
            later = {given for given in ancestor.all_input_nodes if given >= self.product} - seen
            pending += later - self._before_or_beside
            seen |= later
        self._before_or_beside |= seen
        return node  # type: ignore[no-any-return]

    def number(self, number: Any) -> Expr:
        """A symbolic number is read at run time, so that changing it does not recompile."""
        if (known := _private.constant_value(number)) is not None:
            return constant(known)
        return self.terms.symbol(repr(number), lambda graph: graph.scalar(number))

    def scalar(self, node: fx.Node) -> Expr:
        visible = self.independent(node)
        return self.terms.symbol(visible, lambda graph: graph.tensor(visible).float().reshape(()), visible)

    def per_row(self, node: fx.Node, shape: Sequence[Any], layout: Layout) -> Expr:
        """`node`, broadcast to the `shape` of a tensor of rows."""
        if known_equal(fake(node).numel(), 1):
            return self.scalar(node)
        visible, own = self.independent(node), fake(node).shape

        def make(graph: Builder) -> Tensor:
            tensor = graph.tensor(visible).float().reshape(graph.numbers(own))
            return layout.to_rows(graph, tensor.expand(graph.numbers(shape)).reshape(-1))

        return self.terms.symbol((node, repr(shape), repr(layout)), make, visible)

    def membership(self, layout: Layout) -> Expr:
        """1 for the rows that a layout has, else 0."""
        if not layout.drops_rows:
            return ONE

        def make(graph: Builder) -> Tensor:
            # Inductor would fold a slice of ones to a constant whose symbolic size is read from that constant.
            count, device = graph.number(math.prod(layout.steps[0].before)), fake(self.product).device
            numbers = graph.call(torch.arange, count, dtype=torch.float32, device=device)
            return layout.to_rows(graph, layout.from_rows(graph, numbers + 1).sign())

        return self.terms.symbol(repr(layout), make)

    def total(self, rows: Rows) -> Rows:
        formula = only_where(self.membership(rows.layout), rows.formula) if rows.layout.drops_rows else rows.formula
        return replace(rows, formula=formula, layout=Layout(total=True))

    def normalise(self, logits: Logits, width: Any = None) -> Logits:
        """Express logits by the statistics of the group that has them as its transform."""
        if logits.group is not None:
            return logits
        key = logits.columns.key, logits.formula
        if key not in self.groups:
            if width is None or not logits.formula.has(PRODUCT):
                raise Unsupported("the logits are combined with the statistics of other logits")
            self.groups[key] = Group(logits.columns, logits.formula, width)
        return replace(logits, formula=ENTRY, group=self.groups[key])

    def along(self, node: fx.Node, logits: Logits, dims: Any) -> tuple[Logits, Group]:
        """Check that `node` reduces over the columns and nothing else."""
        shape = fake(source_of(node)).shape
        dims = range(len(shape)) if dims is None or dims == [] else [dims] if isinstance(dims, int) else dims
        if [dim % len(shape) for dim in dims] != [logits.axis]:
            raise Unsupported("the reduction does not run over the columns of the product")
        if not fake(source_of(node)).is_floating_point():
            raise Unsupported("what is reduced is not a float")
        logits = self.normalise(logits, shape[logits.axis])
        assert logits.group is not None
        return logits, logits.group

    def rows(self, logits: Logits, formula: Expr, need: Expr | None = None) -> Rows:
        assert logits.group is not None
        needs = frozenset({self.membership(logits.layout) if need is None else need})
        return Rows(formula, logits.layout, logits.group, logits.differentiable, needs)


def _shift(formula: Expr) -> Counter[Expr]:
    """The terms of `formula - LOG_SOFTMAX`, if that is the same in every column.

    They are regrouped, which is safe as all are statistics of the same logits. A number might be of any size.
    """
    terms = addends(formula.replaced({ENTRY: LOG_SOFTMAX + _LOGSUMEXP}))
    if terms.pop(LOG_SOFTMAX, 0) != 1 or any(t.has(LOG_SOFTMAX) or not t.has(*STATISTICS, PEAK) for t in terms):
        raise Unsupported("logits that are already normalised are transformed and normalised again")
    return terms


def _logsumexp(context: Context, node: fx.Node, logits: Logits) -> Rows:
    logits, _ = context.along(node, logits, node.args[1])
    return context.rows(logits, sum_of(_shift(logits.formula)))


def _log_softmax(context: Context, node: fx.Node, logits: Logits, dim: Any = None) -> Logits:
    logits, _ = context.along(node, logits, node.args[1] if dim is None else dim)
    _shift(logits.formula)
    return replace(logits, formula=LOG_SOFTMAX)


def _softmax(context: Context, node: fx.Node, logits: Logits) -> Logits:
    return replace(_log_softmax(context, node, logits), formula=exp(LOG_SOFTMAX))


def _maximum(context: Context, node: fx.Node, logits: Logits) -> Rows:
    logits, _ = context.along(node, logits, node.args[1])
    return context.rows(logits, sum_of(_shift(logits.formula - LOG_SUM + PEAK)))


def _argmax(context: Context, node: fx.Node, logits: Logits) -> Rows:
    logits, _ = context.along(node, logits, node.args[1])
    _shift(logits.formula.args[0] if logits.formula.op == "exp" else logits.formula)
    return context.rows(replace(logits, differentiable=False), ARGMAX)


def _sum(context: Context, node: fx.Node, logits: Logits) -> Rows:
    """Over the columns, or over everything."""
    shape, dims = fake(source_of(node)).shape, node.args[1] if len(node.args) > 1 else None
    whole = len(shape) > 1 and (not dims or len(dims) == len(shape))  # type: ignore[arg-type]
    logits, group = context.along(node, logits, logits.axis if whole else dims)

    def split(y: Expr) -> Expr:
        if y.op != "exp" or not y.has(ENTRY, LOG_SOFTMAX):
            return y
        return _SOFTMAX if (shift := sum_of(_shift(y.args[0]))) == ZERO else _SOFTMAX * exp(shift)

    width = context.number(group.width)
    sums: dict[tuple[int, ...], Expr] = {  # over the columns, by the powers of the softmax, its logarithm and the logit
        (0, 0, 0): width,
        (1, 0, 0): ONE,
        (0, 1, 0): WEIGHTED - width * _LOGSUMEXP,
        (0, 0, 1): WEIGHTED,
        (1, 1, 0): -ENTROPY,
        (1, 0, 1): _LOGSUMEXP - ENTROPY,
    }
    polynomial = as_polynomial(rewritten(logits.formula, split), [_SOFTMAX, LOG_SOFTMAX, ENTRY])
    if polynomial is None or not polynomial.keys() <= sums.keys():
        raise Unsupported("this sum over the logits is not one of the op's statistics")
    formula = folded(functools.reduce(operator.add, (sums[powers] * factor for powers, factor in polynomial.items())))
    if formula.has(WEIGHTED):
        group.share("class_weight", None)
    if node.target in (aten.mean.dim, aten.mean.default):
        formula /= context.number(math.prod(shape)) if whole else width
    rows = context.rows(logits, formula)
    if not whole:
        return rows
    return replace(context.total(rows), offset=context.terms.symbol("zero", lambda graph: graph.full((), 0.0)))


def _at_index(logits: Logits) -> Expr:
    return logits.formula.replaced({ENTRY: PICKED, LOG_SOFTMAX: LOG_P})


def _viewed(node: Any) -> fx.Node:
    """Labels are the same if they are views of one tensor, in one order."""
    while keeps_order(node) and node.target is not aten.clone.default:
        node = source_of(node)
    return node  # type: ignore[no-any-return]


def _pick(context: Context, node: fx.Node, logits: Logits, dim: Any, index: Any, wraps: bool) -> Rows:
    logits, group = context.along(node, logits, dim)
    if (
        not known_equal(fake(index).numel() * group.width, fake(source_of(node)).numel())
        or fake(index).dtype == torch.bool
    ):
        raise Unsupported("the index does not pick one column in every row")
    visible, layout = context.independent(index), logits.layout

    def make(graph: Builder) -> Tensor:
        flat = graph.tensor(visible).reshape(-1).long()
        return layout.to_rows(graph, torch.where(flat < 0, flat + graph.number(group.width), flat) if wraps else flat)

    group.share("pick", context.terms.symbol((_viewed(index), repr(layout), "pick", wraps), make, visible))
    return context.rows(logits, _at_index(logits))


def _gather(context: Context, node: fx.Node, logits: Logits) -> Rows:
    if not known_equal(fake(node).shape[logits.axis], 1):
        raise Unsupported("the index does not pick one column in every row")
    return _pick(context, node, logits, node.args[1], node.args[2], wraps=False)


def _index(context: Context, node: fx.Node, logits: Logits) -> Rows:
    """`z[torch.arange(len(z)), y]`."""
    indices: Any = node.args[1]
    shape = fake(source_of(node)).shape
    if len(shape) == len(indices) == 2 and all(
        i is not None and known_equal(fake(i).shape, shape[:1]) for i in indices
    ):
        counter = call_of(indices[0]).node
        if counter.target is torch.arange and len(counter.args) == 1 and "step" not in counter.kwargs:
            context.region.nodes.add(indices[0])  # so that writes to it are looked for
            return _pick(context, node, logits, 1, indices[1], wraps=True)
    raise Unsupported("the logits are indexed by tensors, other than by a column for every row")


def _loss(context: Context, node: fx.Node, logits: Logits, reduction: str, ignore: Any, smoothing: Any) -> Rows:
    logits, group = context.along(node, logits, min(fake(source_of(node)).ndim - 1, 1))
    arguments: Any = node.args
    target, weight = arguments[1:3]
    if fake(target).is_floating_point():
        raise Unsupported("the targets are probabilities, which take as much memory as the logits")
    ignore, smoothing = context.region.number(ignore), context.region.number(smoothing)
    if ignore is None or smoothing is None:
        raise Unsupported("ignore_index or label_smoothing depends on data")
    labels, weights = context.independent(target), weight and context.independent(weight)
    layout, terms, sources = logits.layout, context.terms, (labels, *([weights] if weights else []))
    class_weight = None
    if weights is not None:
        class_weight = terms.symbol((weights, "classes"), lambda graph: graph.tensor(weights).float(), weights)

    @functools.cache
    def factors(graph: Builder) -> CrossEntropy:
        vector = None if class_weight is None else terms[class_weight].make(graph)
        arguments = graph.number(group.width), vector, int(ignore), smoothing, reduction == "mean"
        return cross_entropy_factors(graph.tensor(labels), *arguments)

    def term(name: str, key: Hashable = node) -> Expr:
        def make(graph: Builder) -> Tensor:
            vector = getattr(factors(graph), name)
            # In PyTorch 2.11, Inductor's C++ for a padded comparison of integers does not compile.
            return layout.to_rows(graph, vector.float() if name == "counted" and layout.drops_rows else vector)

        return terms.symbol((key, name), make, *sources)

    group.share("pick", term("pick", (_viewed(target), repr(layout), ignore)))
    formula, counted = term("log_p") * _at_index(logits), term("counted")
    if smoothing:
        group.share("class_weight", class_weight)
        formula += term("logsumexp") * _LOGSUMEXP + term("weighted") * WEIGHTED
    rows = context.rows(logits, only_where(counted, formula), counted)
    if reduction == "none":
        return rows
    offset = terms.symbol((node, "undefined"), lambda graph: factors(graph).undefined, *sources)
    return replace(rows, layout=Layout(total=True), offset=offset)


def _nll_loss(context: Context, node: fx.Node, logits: Logits) -> tuple[Rows, None]:
    return _loss(context, node, logits, ("none", "mean", "sum")[node.args[3]], node.args[4], 0), None  # type: ignore


def _cross_entropy(context: Context, node: fx.Node, logits: Logits) -> Rows:
    log_p = _log_softmax(context, node, logits, min(fake(source_of(node)).ndim - 1, 1))
    arguments: Any = node.args
    size_average, ignore, reduce, reduction, smoothing = arguments[3:8]
    if size_average is not None or reduce is not None:  # These older arguments override `reduction`.
        reduction = (
            "none" if not (reduce or reduce is None) else "mean" if size_average or size_average is None else "sum"
        )
    return _loss(context, node, log_p, reduction, ignore, smoothing)


REDUCTIONS: dict[Any, Callable[[Context, fx.Node, Logits], Any]] = {
    aten.logsumexp.default: _logsumexp,
    _private.LOG_SOFTMAX: _log_softmax,
    _private.SOFTMAX: _softmax,
    aten.amax.default: _maximum,
    aten.argmax.default: _argmax,
    aten.max.dim: lambda *arguments: (_maximum(*arguments), _argmax(*arguments)),
    aten.sum.dim_IntList: _sum,
    aten.sum.default: _sum,
    aten.mean.dim: _sum,
    aten.mean.default: _sum,
    aten.gather.default: _gather,
    aten.index.Tensor: _index,
    aten.nll_loss_forward.default: _nll_loss,
    aten.nll_loss2d_forward.default: _nll_loss,
    F.cross_entropy: _cross_entropy,
}
