"""`inductor_ext::sinkhorn_tiled` and its backward."""

from typing import Any

import torch
from torch import Tensor

from ...kernels.formula.expr import Kind, numbered
from ...kernels.sinkhorn.tiled import plan
from ...kernels.sinkhorn.tiled.spec import (
    SOURCES,
    STEP_NUMBERS,
    Operands,
    Spec,
    T,
    Upstream,
    Wanted,
    formula_of,
    gradient_buffers,
    result_buffers,
)
from ...kernels.specs import decode, encode
from .._checks import check_floating, check_optional
from .._kernel import Kernel

NAME = "sinkhorn_tiled"


def _check_source(operands: Operands, spec: Spec) -> None:
    x, y = operands.x, operands.y
    if spec.source not in SOURCES:
        raise ValueError(f"{NAME}: the source must be one of {', '.join(SOURCES)}, not {spec.source!r}")
    if (y is None) != (spec.source == "stored"):
        raise ValueError(f"{NAME}: the source {spec.source!r} {'needs' if y is None else 'takes no'} y")
    if spec.source != "product" and (operands.row_terms is not None or operands.column_terms is not None):
        raise ValueError(f"{NAME}: the source {spec.source!r} takes no terms")
    for name, tensor in (("x", x), ("y", y)):
        if tensor is not None and tensor.ndim != 3:
            raise ValueError(f"{NAME}: {name} must have three dimensions, not shape {list(tensor.shape)}")
    check_floating(NAME, x=x)
    if y is not None:
        check_optional(NAME, "x", x, torch.float32, leading=3)
        check_optional(NAME, "y", y, torch.float32, x.shape[0], y.shape[1], x.shape[2])


def _check_formula(operands: Operands, spec: Spec) -> None:
    if operands.numbers is not None:
        check_optional(NAME, "numbers", operands.numbers, torch.float32, operands.numbers.numel())
    formula = formula_of(spec)
    if unknown := formula.variables - {T, *numbered("n", operands.number_count)}:
        raise ValueError(f"{NAME}: the formula reads {min(map(str, unknown))}, which is neither t nor a given number")
    if formula.kind != Kind.FLOAT or not formula.has(T):
        raise ValueError(f"{NAME}: the formula must be a float that depends on t, not {spec.formula!r}")


def _check(operands: Operands, spec: Spec) -> None:
    if spec.half_steps < 1:
        raise ValueError(f"{NAME}: the operator takes at least one half-step, not {spec.half_steps}")
    _check_source(operands, spec)
    _check_formula(operands, spec)
    (batch, rows, columns), sums = operands.sizes, result_buffers(operands, spec)
    shapes = (batch, rows), (batch, columns), (batch, columns), *(it.shape for it in sums)
    for name, shape in zip(Operands._fields[2:], shapes, strict=False):
        check_optional(NAME, name, getattr(operands, name), torch.float32, *shape)
    check_optional(NAME, "steps", operands.steps, torch.float32, spec.half_steps, len(STEP_NUMBERS))


def _check_backward(operands: Operands, upstream: Upstream, spec: Spec, wanted: Wanted) -> None:
    _check(operands, spec)
    for name, tensor, like in zip(Upstream._fields, upstream, 2 * result_buffers(operands, spec), strict=True):
        check_optional(NAME, name, tensor, like.dtype, *like.shape)


FORWARD = Kernel(NAME, [Operands], _check, result_buffers, plan.forward)
BACKWARD = Kernel(NAME, [Operands, Upstream], _check_backward, gradient_buffers, plan.backward)


@torch.library.custom_op("inductor_ext::sinkhorn_tiled", mutates_args=())
def _forward(
    x: Tensor,
    y: Tensor | None,
    row_terms: Tensor | None,
    column_terms: Tensor | None,
    start: Tensor | None,
    row_marginals: Tensor | None,
    column_marginals: Tensor | None,
    steps: Tensor,
    numbers: Tensor | None,
    spec: str,
) -> tuple[Tensor, Tensor]:
    tensors = x, y, row_terms, column_terms, start, row_marginals, column_marginals, steps, numbers
    return FORWARD.run(tensors, decode(Spec, spec))  # type: ignore[no-any-return]


@torch.library.custom_op("inductor_ext::sinkhorn_tiled_backward", mutates_args=())
def _backward(
    x: Tensor,
    y: Tensor | None,
    row_terms: Tensor | None,
    column_terms: Tensor | None,
    start: Tensor | None,
    row_marginals: Tensor | None,
    column_marginals: Tensor | None,
    steps: Tensor,
    numbers: Tensor | None,
    row_sums: Tensor,
    column_sums: Tensor,
    row_grads: Tensor,
    column_grads: Tensor,
    spec: str,
    wanted: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    operands = x, y, row_terms, column_terms, start, row_marginals, column_marginals, steps, numbers
    tensors = *operands, row_sums, column_sums, row_grads, column_grads
    return BACKWARD.run(tensors, decode(Spec, spec), decode(Wanted, wanted))  # type: ignore[no-any-return]


_forward.register_fake(lambda *given: FORWARD.fake(given[:-1], decode(Spec, given[-1])))
_backward.register_fake(lambda *given: BACKWARD.fake(given[:-2], decode(Spec, given[-2]), decode(Wanted, given[-1])))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *operands, ctx.spec = inputs
    ctx.save_for_backward(*operands, *output)


def _differentiate(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
    wanted = Wanted(*ctx.needs_input_grad[: len(Wanted._fields)])
    results = _backward(*ctx.saved_tensors, *grads, ctx.spec, encode(wanted))
    return *(grad if want else None for grad, want in zip(results, wanted, strict=True)), None, None, None


_forward.register_autograd(_differentiate, setup_context=_save)


def run(operands: Operands, spec: Spec) -> tuple[Tensor, Tensor]:
    """The rows' and the columns' sums, as [batch, that side's half-steps, lines]. Takes FX proxies too."""
    sums = torch.ops.inductor_ext.sinkhorn_tiled.default(*operands, encode(spec))
    return sums[0], sums[1]
