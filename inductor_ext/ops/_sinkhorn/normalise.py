"""`ops.sinkhorn`, which normalises a stored matrix."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar, has_static_value

from ...kernels.sinkhorn import reference
from ...kernels.sinkhorn.spec import Operands, Side, Spec, fits_on_chip, histories_in_budget
from .._checks import check_integers, check_numbers, check_shape, check_tensors
from .stored import check_operands, normalised_and_counted


def _changes(given: Any) -> bool:
    """Whether `torch.compile` has made a number symbolic. In the spec, each of its values would recompile."""
    return torch.compiler.is_compiling() and isinstance(given, int | float) and not has_static_value(given)


def _as_tensor(number: Any, like: Tensor) -> Tensor:
    result: Tensor = like.new_ones((), dtype=torch.float32) * number
    return result


def _check_tolerance(tolerance: Tensor | float, half_steps: int) -> None:
    if isinstance(tolerance, Tensor):
        check_shape("sinkhorn", "tolerance", tolerance, ())
        if not tolerance.is_floating_point():
            raise TypeError(f"sinkhorn: tolerance must be a floating-point tensor, not {tolerance.dtype}")
    else:
        check_numbers("sinkhorn", tolerance=tolerance)
        if not tolerance >= 0:
            raise ValueError(f"sinkhorn: tolerance must be zero or positive, but is {tolerance}")
    if half_steps < 2:
        raise ValueError(f"sinkhorn: with a tolerance, half_steps must allow an iteration of two, but is {half_steps}")


def _normalise(operands: Operands, spec: Spec) -> tuple[Tensor, Tensor | None]:
    x = operands.x
    if spec.half_steps < 2 or x.numel() == 0:
        spec = spec._replace(half_steps=min(spec.half_steps, 2))
        return reference.matrix(operands, spec).clone(memory_format=torch.contiguous_format), None
    learnt = [torch.is_grad_enabled() and tensor is not None and tensor.requires_grad for tensor in operands]
    if fits_on_chip(*x.shape[-2:]):
        return normalised_and_counted(operands, spec, any(learnt), False)
    spec, transposed = spec._replace(factored=True), x.stride(-2) < x.stride(-1)  # Rows are read fastest.
    if transposed:
        operands, spec = operands._replace(x=x.mT), spec._replace(first_dim=spec.dim(1))
    keep = any(learnt)
    if keep and spec.stops and histories_in_budget(x, spec) < math.prod(x.shape[:-2]):
        keep = False
    result, counts = normalised_and_counted(operands, spec, keep, any(learnt[1:]))
    return (result.mT if transposed else result).contiguous(), counts


def sinkhorn(
    x: Tensor,
    half_steps: int,
    *,
    first_dim: int = -1,
    log: bool = False,
    eps: float = 0.0,
    row_sums: Tensor | float | None = None,
    column_sums: Tensor | float | None = None,
    tolerance: Tensor | float | None = None,
    return_half_steps: bool = False,
) -> Any:
    """Normalise `x` along its last two axes in turn. The gradient is that of the steps taken.

    Args:
        half_steps: the number of normalisations; an iteration is two. With a tolerance, the most to take.
        first_dim: the axis that the first one sums over, -1 or -2.
        log: each step is `x.log_softmax(dim) + sums`. Otherwise it is `x / (x.sum(dim, keepdim=True) + eps) * sums`.
        row_sums: `sums` for dim -1: a number, or a tensor that broadcasts to `x.sum(-1)`. With `log`, a logarithm.
        column_sums: the same for dim -2.
        tolerance: each matrix stops after the first whole iteration that leaves its sums over `first_dim` this close to
            their `sums`, in the Euclidean norm, and not as logarithms. A number, or a tensor without dimensions.
        return_half_steps: return a pair, whose second is the half-steps that each matrix took, in int32.
    """
    check_tensors("sinkhorn", x=x)
    check_integers("sinkhorn", half_steps=half_steps, first_dim=first_dim)
    check_numbers("sinkhorn", eps=eps)
    for name, given in (("row_sums", row_sums), ("column_sums", column_sums)):
        if given is not None and not isinstance(given, Tensor):
            check_numbers("sinkhorn", **{name: given})
    if half_steps < 0:
        raise ValueError(f"sinkhorn: half_steps must not be negative, but is {half_steps}")
    if first_dim not in (-1, -2):
        raise ValueError(f"sinkhorn: first_dim must be -1 or -2, not {first_dim}")
    if log and eps != 0:
        raise ValueError("sinkhorn: eps guards a division, and the log domain has none")
    if tolerance is not None:
        _check_tolerance(tolerance, half_steps)
    sums = [_as_tensor(given, x) if _changes(given) else given for given in (row_sums, column_sums)]
    sums = sums if first_dim == -1 else sums[::-1]
    constants = [float(not log) if given is None or isinstance(given, Tensor) else float(given) for given in sums]
    first, second = (
        Side(constant, eps if _changes(eps) else float(eps), adds_eps=bool(eps != 0)) for constant in constants
    )
    if torch.compiler.is_compiling():  # With dynamic shapes these may be symbols.
        half_steps, first_dim = guard_scalar(half_steps), guard_scalar(first_dim)  # type: ignore[assignment]
    spec = Spec(half_steps, first_dim, bool(log), first, second, dtype=str(x.dtype).removeprefix("torch."))
    operands = Operands(x, *(given if isinstance(given, Tensor) else None for given in sums))
    varies = isinstance(tolerance, Tensor) or _changes(tolerance)
    if tolerance is not None:
        limit: Any = tolerance.detach().float() if isinstance(tolerance, Tensor) else tolerance
        spec = spec._replace(half_steps=half_steps // 2 * 2, stops=True, tolerance=limit if varies else float(limit))
    if varies or _changes(eps):
        numbers = torch.stack([_as_tensor(number, x) for number in spec.small_numbers])
        operands, spec = operands._replace(numbers=numbers), spec.without_small_numbers()
    check_operands(operands, spec)
    result, counts = _normalise(operands, spec)
    if not return_half_steps:
        return result
    return result, x.new_full(x.shape[:-2], spec.half_steps, dtype=torch.int32) if counts is None else counts
