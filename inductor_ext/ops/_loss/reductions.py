"""The uses of a stand-in that need no logits. Each takes PyTorch's arguments, and returns None for those it leaves."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false, guard_or_true

from ... import _private
from ...kernels.loss.spec import STATISTICS, Extras, Head, Results, Spec
from .losses import Options, cross_entropy
from .recipe import Recipe
from .routes import in_three_gemms
from .statistics import linear_statistics

# Each use writes a whole gradient of the weight and adds it to the others. With fewer rows than the depth over this,
# that takes longer than eager's passes over their logits.
SMALLEST_PIECE = 4


def _rows(recipe: Recipe) -> list[Any]:
    return [size for axis, size in enumerate(recipe.x.shape) if axis != recipe.axis]


def _is_another_piece(recipe: Recipe, share: int = 1) -> bool:
    """Whether a trained head has been used before, and this use has fewer rows than that share of its depth."""
    trained, depth = torch.is_grad_enabled() and recipe.weight.requires_grad, recipe.weight.shape[1]
    return trained and recipe.source.bypassed and guard_or_false(share * math.prod(_rows(recipe)) < depth)


def _are_classes(recipe: Recipe, index: Any, shape: list[Any]) -> bool:
    fits = isinstance(index, Tensor) and index.dtype == torch.int64 and index.device == recipe.x.device
    if (
        not fits
        or index.ndim != len(shape)
        or not all(guard_or_true(a == b) for a, b in zip(index.shape, shape, strict=True))
    ):
        return False
    for given, size in zip(index.shape, shape, strict=True):
        _private.assert_of_sizes(given == size)  # Where they depend on data, as after a mask.
    return True


def _statistics(head: Head, recipe: Recipe, extras: Extras) -> Results:
    budget = recipe.source.workspace
    return linear_statistics(head, in_three_gemms(head, Spec(recipe.transform, extras), budget), budget)


def _nll_loss(
    recipe: Recipe,
    dtype: torch.dtype,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor | None:
    arguments = target, weight, size_average, ignore_index, reduce, reduction
    return _cross_entropy(recipe, dtype, *arguments) if recipe.normalised else None


def _cross_entropy(
    recipe: Recipe,
    dtype: torch.dtype,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor | None:
    casts = torch.is_autocast_enabled(recipe.x.device.type)
    if recipe.axis != min(recipe.x.ndim - 1, 1) or not _are_classes(recipe, target, _rows(recipe)):
        return None
    if size_average is not None or reduce is not None:
        reduction = "none" if reduce is False else "sum" if size_average is False else "mean"
    if reduction not in ("none", "mean", "sum") or not 0 <= label_smoothing <= 1:
        return None
    if weight is not None:
        fits = weight.shape == recipe.weight.shape[:1] and weight.device == recipe.x.device and not weight.requires_grad
        if not fits or weight.dtype not in ((dtype, torch.float32) if casts else (dtype,)):
            return None
    head = recipe.head()._replace(class_weight=None if weight is None else weight.float())
    options, early = Options(ignore_index, reduction, label_smoothing), not _is_another_piece(recipe)
    loss: Tensor = cross_entropy(
        head, Spec(recipe.transform), target, options, recipe.source.workspace, in_three_gemms, early
    )
    return loss if casts else loss.to(dtype)


def _logsumexp(
    recipe: Recipe, dtype: torch.dtype, dim: Any = None, keepdim: bool = False, **others: Any
) -> Tensor | None:
    dim = dim[0] if isinstance(dim, tuple | list) and len(dim) == 1 else dim
    if others or recipe.normalised or not recipe.is_vocabulary(dim):
        return None
    top, log_sum, *_ = _statistics(recipe.head(), recipe, Extras()).statistics
    dtype = recipe.x.new_empty((0, 1), dtype=dtype).logsumexp(1).dtype  # Autocast differs from device to device.
    result: Tensor = (top + log_sum).view(_rows(recipe)).to(dtype)
    return result.unsqueeze(recipe.axis) if keepdim else result


def _argmax(recipe: Recipe, dtype: torch.dtype, dim: Any = None, keepdim: bool = False, **others: Any) -> Tensor | None:
    if others or not recipe.is_vocabulary(dim):
        return None
    result: Tensor = _statistics(recipe.detached().head(), recipe, Extras(argmax=True)).argmax.view(_rows(recipe))
    return result.unsqueeze(recipe.axis) if keepdim else result


def _gather(recipe: Recipe, dtype: torch.dtype, dim: Any = None, index: Any = None, **others: Any) -> Tensor | None:
    shape = [1 if axis == recipe.axis else size for axis, size in enumerate(recipe.x.shape)]
    if others or not recipe.is_vocabulary(dim) or not _are_classes(recipe, index, shape):
        return None
    head = recipe.head()._replace(pick=index.reshape(-1))
    if recipe.normalised:
        picked: Tensor = _statistics(head, recipe, Extras()).statistics[STATISTICS.index("log_p")]
    else:  # One logit of each row takes no GEMM.
        tables = [F.embedding(head.pick, weight) for weight, _ in head.weights]  # type: ignore[arg-type]
        u = (head.x.reshape(-1, head.x.shape[-1]).float() * torch.cat(tables, 1)).sum(1)
        picked = recipe.transformed(u if head.bias is None else u + head.bias.float().gather(0, index.reshape(-1)))
    return picked.view(shape).to(dtype, copy=True)  # The backward reads the op's own.


def _picked(recipe: Recipe, dtype: torch.dtype, index: Any) -> Tensor | None:
    """As in `log_probs[torch.arange(n), target]`."""
    if not (isinstance(index, tuple) and len(index) == recipe.x.ndim == 2 and recipe.axis == 1):
        return None
    rows, columns = index
    if not isinstance(rows, Tensor) or not all(_are_classes(recipe, it, [rows.numel()]) for it in index):
        return None
    columns = columns.where(columns >= 0, columns + recipe.weight.shape[0])
    picked = _gather(recipe._replace(x=recipe.x[rows]), dtype, 1, columns[:, None])
    return None if picked is None else picked[:, 0]


REDUCTIONS: dict[str, Callable[..., Tensor | None]] = {
    "cross_entropy": _cross_entropy,
    "nll_loss": _nll_loss,
    "logsumexp": _logsumexp,
    "special_logsumexp": _logsumexp,
    "argmax": _argmax,
    "gather": _gather,
    "__getitem__": _picked,
}


def reduced(recipe: Recipe, dtype: torch.dtype, name: str, args: Any, kwargs: Any) -> Tensor | None:
    """`dtype` is the logits', and `args` follow them."""
    if name not in REDUCTIONS or (name != "argmax" and _is_another_piece(recipe, SMALLEST_PIECE)):
        return None
    result = REDUCTIONS[name](recipe, dtype, *args, **kwargs)
    if result is not None and result.requires_grad:
        recipe.source.bypassed = True
        for hook in [] if torch.compiler.is_dynamo_compiling() else recipe.source.before_backward:
            result.register_hook(hook)
    return result
