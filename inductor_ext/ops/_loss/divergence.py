"""`linear_divergence`: a table of three reductions for `linear_row_sums`."""

import math

import torch
from torch import Tensor

from ..._settings import workspace_bytes
from ...kernels.loss.sums.spec import Inputs, Spec, Trained
from ...kernels.loss.workspace import rows_can_be_stored
from .._checks import check_device, check_numbers, check_same_dtype, check_shape
from .arguments import checked_head, with_rows
from .sums import linear_row_sums


def _jensen_shannon(student: str, teacher: str) -> str:
    """Taken from the larger probability, so that nearly equal heads lose no digits. `s1` is the teacher's share."""
    is_lower, difference = f"lt({teacher}, {student})", f"({teacher} - {student})"
    low, high = (f"exp(where({is_lower}, {a}, {b}))" for a, b in ((teacher, student), (student, teacher)))
    share, gap = f"where({is_lower}, s1, 1 - s1)", f"where({is_lower}, {difference}, -{difference})"
    return f"{share} * {low} * {gap} - ({share} * {low} + (1 - {share}) * {high}) * log1p({share} * expm1({gap}))"


def _table(beta: float, capped: tuple[bool, bool]) -> str:
    logits = [
        f"{cap} * tanh({product} / {cap}) / s0" if is_capped else f"{product} / s0"
        for product, cap, is_capped in (("u", "s2", capped[0]), ("u1", "s3", capped[1]))
    ]
    student, teacher = f"({logits[0]} - top0 - q0)", f"({logits[1]} - top1 - q1)"
    if beta in (0, 1):
        first, second = (teacher, student) if beta == 0 else (student, teacher)
        entry = f"exp({first}) * ({first} - {second})"
    else:
        entry = _jensen_shannon(student, teacher)
    return f"logsumexp: {logits[0]} | logsumexp: {logits[1]} | sum: {entry}"


def linear_divergence(
    x: Tensor,
    weight: Tensor,
    teacher_x: Tensor,
    teacher_weight: Tensor,
    bias: Tensor | None = None,
    teacher_bias: Tensor | None = None,
    *,
    beta: float = 0.0,
    temperature: float = 1.0,
    softcap: float | None = None,
    teacher_softcap: float | None = None,
    reduction: str = "mean",
    rows: Tensor | None = None,
    workspace: int | None = None,
) -> Tensor:
    """The divergence between the softmaxes of two heads in fp32, without storing their logits.

    Args:
        teacher_x, teacher_weight, teacher_bias: a head with the same rows and vocabulary, and any hidden size.
        beta: 0 gives KL(teacher, student) and 1 KL(student, teacher). Between them it is the generalised
            Jensen-Shannon divergence, whose mixture has this share of the teacher.
        temperature: divides the logits of both, after any softcap.
        reduction: "none" for each row's divergence, or the "sum" or "mean" over the rows that count.
        softcap, teacher_softcap, rows, workspace: as in `linear_logsumexp`.
    """
    op = "linear_divergence"
    check_numbers(op, beta=beta, temperature=temperature)
    if not 0 <= beta <= 1:
        raise ValueError(f"{op}: beta must lie between 0 and 1, not {beta}")
    if not 0 < temperature < math.inf:
        raise ValueError(f"{op}: temperature must be positive and finite, not {temperature}")
    if reduction not in ("none", "mean", "sum"):
        raise ValueError(f"{op}: reduction must be 'none', 'mean' or 'sum', not {reduction!r}")
    student, _ = checked_head(op, x, weight, bias, softcap)
    teacher, _ = checked_head(f"{op}'s teacher", teacher_x, teacher_weight, teacher_bias, teacher_softcap)
    check_device(op, x=x, teacher_x=teacher_x)
    check_same_dtype(op, x=student.x, teacher_x=teacher.x)
    check_shape(op, "teacher_x", teacher_x, (*x.shape[:-1], teacher_x.shape[-1]))
    check_shape(op, "teacher_weight", teacher_weight, (weight.shape[0], teacher_x.shape[-1]))
    student, teacher, budget = with_rows(op, student, rows), with_rows(op, teacher, rows), workspace_bytes(workspace)

    one, count = x.new_ones(1, dtype=torch.float32), math.prod(student.x.shape[:-1])
    scalars = torch.cat(
        [one * temperature, one * beta, *(one if it.scalars is None else it.scalars for it in (student, teacher))]
    )
    given = Inputs(
        student.x, student.weight, bias, scalars, None, teacher.x, teacher.weight, teacher_bias, active=student.active
    )
    spec = Spec(_table(beta, (softcap is not None, teacher_softcap is not None)))
    counted = one * count if student.active is None else student.active.sum()
    share = one / counted if reduction == "mean" else one
    trained = Trained(*[torch.is_grad_enabled() and it is not None and it.requires_grad for it in given[:8]])
    fits = given.x.dtype != torch.float16 and rows_can_be_stored(weight.shape[0], given.x.element_size(), budget)
    if reduction != "none" and any(trained) and fits:
        given, spec = given._replace(terms=share.repeat(1, count)), spec._replace(objective="t0 * q2", trained=trained)
    results = linear_row_sums(given, spec, budget)
    if reduction == "none":
        return results.table[-1].view(student.x.shape[:-1]).clone()
    total: Tensor = results.table[-1].sum() * share[0]
    return total + results.gradient_carrier if spec.objective else total
