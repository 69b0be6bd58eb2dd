"""`linear_logsumexp` and `linear_cross_entropy`: O(tokens) arithmetic around `linear_statistics`."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._settings import workspace_bytes
from ...kernels.loss.spec import Extras, Head, Results, Spec
from ...kernels.loss.workspace import rows_can_be_stored
from .._checks import (
    check_device,
    check_floating,
    check_integers,
    check_numbers,
    check_optional_tensors,
    check_shape,
    check_tensors,
)
from .._copy import stacked
from .arguments import checked_head, is_integer, trained_in, with_rows
from .routes import Route, for_a_frozen_head
from .statistics import linear_statistics


class CrossEntropy(NamedTuple):
    """A row's share of the loss is linear in its statistics, with these factors. An ignored row's are zero."""

    counted: Tensor
    pick: Tensor
    log_p: Tensor
    logsumexp: Tensor  # This and the next are zero without label smoothing.
    weighted: Tensor
    share: Tensor  # of each row in a mean, if all weighed 1
    undefined: Tensor  # NaN for a mean over no rows, else 0. Added to the total, it leaves the gradients at zero.


def cross_entropy_factors(
    target: Tensor, vocabulary: int, class_weight: Tensor | None, ignore_index: int, smoothing: float, mean: bool
) -> CrossEntropy:
    """Also runs on FX proxies. `class_weight` is fp32."""
    target = target.reshape(-1).long()
    counted = target != ignore_index
    index = torch.where(counted, target, 0)
    ones = counted.float()
    weights = ones if class_weight is None else torch.where(counted, class_weight.index_select(0, index), 0.0)
    total = weights.sum() if mean else ones.new_ones(())
    share = torch.where(counted, 1 / total, 0.0)
    spread = share * smoothing / vocabulary
    on_logsumexp = share * smoothing if class_weight is None else spread * class_weight.sum()
    undefined = torch.where(total == 0, math.nan, total.new_zeros(()))
    return CrossEntropy(counted, index, weights * share * (smoothing - 1), on_logsumexp, -spread, share, undefined)


def _with_mean_logits(result: Tensor, head: Head, outputs: Results) -> tuple[Tensor, Tensor]:
    return result, outputs.column_sums / (math.prod(head.x.shape[:-1]) if head.active is None else head.active.sum())


class Options(NamedTuple):
    ignore_index: int = -100
    reduction: str = "mean"
    label_smoothing: float = 0.0
    z_loss: float = 0.0


def cross_entropy(
    head: Head, spec: Spec, target: Tensor, options: Options, budget: int, route: Route, early: bool = True
) -> Any:
    """The forward computes the gradients of a mean or a sum if that may be done `early`. Others take the `route`."""
    (ignore_index, reduction, label_smoothing, z_loss), vocabulary = options, head.weight.shape[0]
    factors = cross_entropy_factors(
        target, vocabulary, head.class_weight, ignore_index, label_smoothing, reduction == "mean"
    )
    head, objective = head._replace(active=factors.counted, pick=factors.pick), "t0*log_p"
    if label_smoothing:
        objective += " + t1*(top + log_sum) + t2*weighted"
        spec = spec._replace(extras=spec.extras._replace(weighted=True))
    if z_loss:
        objective += " + t3*(top + log_sum)**2"
    trained, fits = trained_in(head), rows_can_be_stored(vocabulary, head.x.element_size(), budget)
    if reduction == "none" or not any(trained) or not fits or not early:
        spec = route(head, spec, budget)
    else:
        spec = spec._replace(objective=objective, trained=trained)
        terms = factors.log_p, factors.logsumexp, factors.weighted, factors.share * z_loss
        head = head._replace(terms=(stacked if torch.compiler.is_compiling() else torch.stack)(terms))

    outputs = linear_statistics(head, spec, budget)
    top, log_sum, _, log_p, weighted, _ = outputs.statistics
    losses = factors.log_p * log_p
    if label_smoothing:
        losses = losses + factors.logsumexp * (top + log_sum) + factors.weighted * weighted
    if z_loss:
        losses = losses + factors.share * z_loss * (top + log_sum).square()
    result = losses.view(target.shape) if reduction == "none" else losses.sum() + factors.undefined
    if spec.objective:
        result = result + outputs.gradient_carrier
    return _with_mean_logits(result, head, outputs) if spec.extras.column_sums else result


def linear_logsumexp(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    softcap: float | None = None,
    rows: Tensor | None = None,
    return_mean_logits: bool = False,
    workspace: int | None = None,
) -> Any:
    """`F.linear(x, weight, bias).logsumexp(-1)` in fp32, without storing the logits.

    Args:
        softcap: replace the logits `z` by `softcap * tanh(z / softcap)`.
        rows: the rows to compute. A boolean mask, shaped as `x` without its last axis, leaves zeros for the others.
            Integers number the rows of the flattened `x`, and the result has their shape.
        return_mean_logits: also return each vocabulary entry's mean logit over those rows, without a gradient.
        workspace: the most temporary memory to use, in bytes.
    """
    op = "linear_logsumexp"
    head, spec = checked_head(op, x, weight, bias, softcap)
    head, spec = with_rows(op, head, rows), spec._replace(extras=Extras(column_sums=bool(return_mean_logits)))
    budget = workspace_bytes(workspace)
    outputs = linear_statistics(head, for_a_frozen_head(head, spec, budget), budget)
    top, log_sum, *_ = outputs.statistics
    result = (top + log_sum).view(head.x.shape[:-1])
    return _with_mean_logits(result, head, outputs) if return_mean_logits else result


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    softcap: float | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    class_weight: Tensor | None = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    rows: Tensor | None = None,
    return_mean_logits: bool = False,
    workspace: int | None = None,
) -> Any:
    """The cross-entropy of the logits `F.linear(x, weight, bias)` in fp32, without storing them.

    Args:
        target: class indices, shaped as `x` without its last axis.
        ignore_index, reduction, label_smoothing: as in `F.cross_entropy`, where `class_weight` is called `weight`.
        z_loss: add this times the squared logsumexp to each counted row's loss.
        softcap, rows, return_mean_logits, workspace: as in `linear_logsumexp`. Ignored rows are left out too.
    """
    op = "linear_cross_entropy"
    check_tensors(op, target=target)
    check_optional_tensors(op, class_weight=class_weight)
    check_integers(op, ignore_index=ignore_index)
    check_numbers(op, label_smoothing=label_smoothing, z_loss=z_loss)
    if reduction not in ("none", "mean", "sum"):
        raise ValueError(f"{op}: reduction must be 'none', 'mean' or 'sum', not {reduction!r}")
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"{op}: label_smoothing must lie between 0 and 1, not {label_smoothing}")
    if not is_integer(target):
        raise TypeError(f"{op}: target must hold integer class indices, not {target.dtype}")
    head, spec = checked_head(op, x, weight, bias, softcap)
    check_device(op, x=x, target=target, class_weight=class_weight)
    check_shape(op, "target", target, x.shape[:-1])
    if class_weight is not None:
        check_floating(op, class_weight=class_weight)
        check_shape(op, "class_weight", class_weight, weight.shape[:1])
        if class_weight.requires_grad and torch.is_grad_enabled():
            raise ValueError(f"{op}: class_weight cannot require a gradient")
        class_weight = class_weight.float()
    head, budget = with_rows(op, head, rows), workspace_bytes(workspace)
    if rows is not None:
        masked = rows.dtype == torch.bool
        target = target.long().where(rows, ignore_index) if masked else target.reshape(-1)[rows.long()]

    spec = spec._replace(extras=Extras(column_sums=bool(return_mean_logits)))
    options = Options(ignore_index, reduction, label_smoothing, z_loss)
    return cross_entropy(head._replace(class_weight=class_weight), spec, target, options, budget, for_a_frozen_head)
