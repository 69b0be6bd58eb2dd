"""Reductions over the columns of logits, in terms of their rows' statistics."""

import functools
import math
import operator
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from ... import _private
from ...kernels.formula.algebra import addends, as_polynomial, folded, sum_of
from ...kernels.formula.expr import ONE, ZERO, Expr, equal, exp, numbered, rewritten, variable, where
from ...ops._loss.losses import CrossEntropy, cross_entropy_factors
from ..core.calls import call_of
from ..core.candidate import Builder
from ..core.graph import aten, fake, known_equal, source_of
from .context import Context
from .labels import Labels, readings_of
from .layouts import Layout
from .logits import (
    ARGMAX,
    ENTROPY,
    ENTRY,
    LOG_SOFTMAX,
    LOG_SUM,
    PEAK,
    STATISTICS,
    TOP,
    WEIGHTED,
    Logits,
    Rows,
    Unsupported,
    only_where,
)

_LOGSUMEXP = TOP + LOG_SUM
_SOFTMAX = variable("softmax")
# The softmax's logarithm where it is finite: under a clamp or within `xlogy`, and within `nan_to_num`.
_GUARDED_LOGS = _FINITE_LOG, _NUMBER_LOG = tuple(numbered("guarded", 2))
_UNDERFLOW = -104  # Below it, `exp` is 0 in fp32.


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


def covers_all(node: fx.Node) -> bool:
    """Whether a sum or a mean runs over rows too."""
    dims: Any = node.args[1] if len(node.args) > 1 else None
    return fake(source_of(node)).ndim > 1 and (not dims or len(dims) == fake(source_of(node)).ndim)


def summed_over(node: fx.Node, logits: Logits) -> Any:
    return logits.axis if covers_all(node) or len(node.args) < 2 else node.args[1]


def _guarded(y: Expr) -> Expr:
    """The ways to have a probability of 0 add nothing to an entropy."""
    if y.op in ("clamp_min", "maximum") and y.args[0] == LOG_SOFTMAX and (y.args[1].value or 0) < _UNDERFLOW:
        return _FINITE_LOG
    if y.op == "xlogy" and y.args == (_SOFTMAX, _SOFTMAX):
        return _SOFTMAX * _FINITE_LOG
    if y.op == "nan_to_num" and y.args[1] == ZERO and y.args[0] in (_SOFTMAX * LOG_SOFTMAX, LOG_SOFTMAX * _SOFTMAX):
        return _SOFTMAX * _NUMBER_LOG
    return y


def _sum(context: Context, node: fx.Node, logits: Logits) -> Rows:
    """Over the columns, or over everything."""
    shape, whole = fake(source_of(node)).shape, covers_all(node)
    logits, group = context.along(node, logits, summed_over(node, logits))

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
    formula = rewritten(logits.formula, lambda y: _guarded(split(y)))
    if guards := [it for it in _GUARDED_LOGS if formula.has(it)]:
        sums = {(1, 1, 0): where(equal(ENTROPY, ENTROPY), -ENTROPY, 0) if guards == [_NUMBER_LOG] else -ENTROPY}
        if len(guards) > 1 or formula.has(LOG_SOFTMAX):
            raise Unsupported("this sum over the logits is not one of the op's statistics")
    polynomial = as_polynomial(formula.replaced(dict.fromkeys(guards, LOG_SOFTMAX)), [_SOFTMAX, LOG_SOFTMAX, ENTRY])
    if polynomial is None or not polynomial.keys() <= sums.keys():
        raise Unsupported("this sum over the logits is not one of the op's statistics")
    formula = folded(functools.reduce(operator.add, (sums[powers] * factor for powers, factor in polynomial.items())))
    if formula.has(WEIGHTED):
        group.share("class_weight", None)
    if formula.has(ENTROPY):
        group.share("guard", ONE if guards else None)
    if node.target in (aten.mean.dim, aten.mean.default):
        formula /= context.number(math.prod(shape)) if whole else width
    rows = context.rows(logits, formula)
    return context.whole_total(rows) if whole else rows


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

    term = context.terms.symbol((index, repr(layout), "pick", wraps), make, visible)
    return context.rows(
        logits, context.at_index(logits, Labels(term, layout, readings_of(visible, layout), wraps=wraps))
    )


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
    ignore, smoothing = context.region.number(ignore), context.region.number(smoothing)
    if ignore is None or smoothing is None:
        raise Unsupported("ignore_index or label_smoothing depends on data")
    if fake(target).is_floating_point():
        return context.soft_loss(node, logits, reduction, smoothing)
    labels, weights = context.independent(target), weight and context.independent(weight)
    layout, terms, sources = logits.layout, context.terms, (labels, *([weights] if weights else []))
    class_weight = None if weights is None else context.class_weight(weights)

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

    targets = Labels(term("pick", (target, repr(layout), ignore)), layout, readings_of(labels, layout), int(ignore))
    formula, counted = term("log_p") * context.at_index(logits, targets), term("counted")
    if smoothing:
        formula += context.smoothed(logits, class_weight, term)
    rows = context.rows(logits, only_where(counted, formula), counted)
    if reduction == "none":
        return rows
    offset = terms.symbol((node, "undefined"), lambda graph: factors(graph).undefined, *sources)
    return replace(rows, layout=Layout(total=True), offset=offset)


def _nll_loss(context: Context, node: fx.Node, logits: Logits) -> tuple[Rows, None]:
    return _loss(context, node, logits, ("none", "mean", "sum")[node.args[3]], node.args[4], 0), None  # type: ignore


def _cross_entropy(context: Context, node: fx.Node, logits: Logits) -> Rows:
    log_p = context.reductions[_private.LOG_SOFTMAX](context, node, logits, min(fake(source_of(node)).ndim - 1, 1))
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
