"""The plan of the backward on large matrices."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...launch.plan import PlanBuilder, Tensors
from ...sizes import ceil_div, next_power_of_2
from ..spec import Operands, Spec, histories_in_budget
from ..steps import Form
from ..tiles import Matrices, Sizes
from .gradient import Block, sinkhorn_gradient
from .history import (
    ADJOINT,
    GRADIENT_PLANES,
    Histories,
    History,
    Iterations,
)
from .plan import by_axis, is_better_transposed, new_history, oriented, read_out, reading_of, sweep_through


def _parts(x: Tensor, most: int) -> list[tuple[slice, slice]]:
    """Of the batch, each of adjacent matrices."""
    outer, inner = x.shape[:2]
    tall, wide = max(most // inner, 1), min(most, inner)
    return [(slice(i, i + tall), slice(j, j + wide)) for i in range(0, outer, tall) for j in range(0, inner, wide)]


def _sliced(part: tuple[slice, slice], *tensors: Tensor | None) -> list[Any]:
    return [None if tensor is None else tensor[part] for tensor in tensors]


def backward(
    plan: PlanBuilder,
    operands: Operands,
    grads: Sequence[Tensor],
    spec: Spec,
    out: Operands,
    kept: Tensor | None,
    counts: Tensor | None,
) -> None:
    """Without a history, matrices that stop go a few at a time, to stay within the budget."""
    if is_better_transposed(*operands.x.shape[-2:]):
        out = out._replace(x=out.x.mT)
    operands, spec = oriented(operands, spec)
    x = operands.x
    most = max(histories_in_budget(x, spec), 1) if spec.stops and kept is None else x.shape[0] * x.shape[1]
    parts = _parts(x, most)
    states = new_history(plan, x[parts[0]], spec, keep=True) if kept is None else kept
    batch, slots, _, length = states.shape
    gradients = plan.empty((batch, slots + 1, GRADIENT_PLANES.value, length), torch.float32)
    for part in parts:
        given, wanted = (Operands._make([*_sliced(part, *it[:4]), *it[4:]]) for it in (operands, out))
        (taken,), size = _sliced(part, None if counts is None else counts.view(x.shape[:2])), x[part].shape[:2].numel()
        own = History.of(states[:size])
        if kept is None:
            sweep_through(
                plan, given, spec, Histories(own, own), (None, given.start), Form.of(spec, given, None), taken
            )
        _differentiate(
            plan, given, _sliced(part, *grads), spec, wanted, Histories(own, History.of(gradients[:size])), taken
        )


def _differentiate(
    plan: PlanBuilder,
    operands: Operands,
    grads: Tensors,
    spec: Spec,
    out: Operands,
    histories: Histories,
    counts: Tensor | None,
) -> None:
    x, dx, form, (lead, *last) = operands.x, out.x, Form.of(spec, operands, out), Iterations.of(spec)
    outer, inner, rows, columns = x.shape
    sweep_through(plan, operands, spec, histories, grads, form, counts)
    block = Block(rows=64, columns=min(max(next_power_of_2(columns), 16), 64), steps=16)
    plan.launch(
        sinkhorn_gradient,
        outer * inner * ceil_div(rows, block.rows) * ceil_div(columns, block.columns),
        *(Matrices(x, *x.stride()), Matrices(dx, *dx.stride()), histories, counts, inner, Sizes(rows, columns)),
        begin=lead,
        end=lead + spec.half_steps,
        BLOCK=block,
        FORM=form,
        num_stages=2,
    )
    axes, starts = by_axis(spec, 0, 1), (lead, 0)
    readings = [
        reading_of(
            grad,
            x,
            lead,
            axis,
            ADJOINT.value,
            range(starts[axis] + 1, last[axis] + 1),
            1.0 if spec.log else side.constant,
        )
        for grad, axis, side in zip((out.first, out.second), axes, spec.sides, strict=True)
    ]
    start = starts[axes[1]]
    readings.append(reading_of(out.start, x, lead, axes[1], ADJOINT.value, range(start, start + 1)))
    read_out(plan, histories.gradients, readings, counts, last=False)
