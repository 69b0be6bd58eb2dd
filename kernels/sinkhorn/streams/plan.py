"""The launches of the four kernels on residual streams."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...launch.arguments import ALIGNMENT
from ...launch.plan import PlanBuilder, Tensors
from ...sizes import ceil_div, round_up
from ..strided import Strided
from . import combination, gradient, projection, reference, tiling
from .blocks import Streams, as_streams, as_strided
from .spec import (
    Combined,
    Projected,
    Sources,
    Spec,
    Upstream,
    combination_buffers,
    gradient_buffers,
    operand_buffers,
    projection_buffers,
    tokens_in,
)

SUMMED_COLUMNS = 128


def _streams(plan: PlanBuilder, x: Tensor | None) -> Streams | None:
    return None if x is None else as_streams(x if x.stride(-1) == 1 or x.shape[-1] == 1 else plan.copy(x))


def _strided(tensor: Tensor | None) -> Strided | None:
    return None if tensor is None else as_strided(tensor)


def _vector(tensors: Sequence[Tensor | None]) -> int:
    given = [tensor for tensor in tensors if tensor is not None]
    return ALIGNMENT // max(it.itemsize for it in given) if tiling.is_aligned(given[0].shape[-1]) else 1


def _parts(plan: PlanBuilder, spec: Spec) -> int:
    """Two have more bits than TF32 or a 16-bit product."""
    return 3 if spec.exact and not plan.device.tf32 else 2


def project(plan: PlanBuilder, given: Projected, spec: Spec) -> Tensors:
    results = plan.allocate(projection_buffers(given, spec))
    if not plan.device.runs_triton:
        plan.call(reference.project, given, *results)
        return results
    x, tokens, (count, features, width) = given.x, tokens_in(given.x), given.weight.shape
    streams, parts, padded = x.shape[1], _parts(plan, spec), tiling.padded(features)
    tile = tiling.for_projection(plan.device, padded, parts, x.itemsize)
    form = projection.Form(streams, parts, padded, tile.rows, tile.columns, _vector([x]))
    pitch = round_up(width, tile.columns)
    split = plan.empty((count, parts * padded, pitch), torch.bfloat16)
    programs = count * pitch // tile.columns
    plan.launch(projection.streams_split, programs, as_strided(given.weight), split, features, width, pitch, form)
    arguments = _streams(plan, x), *map(as_strided, (split, *results)), tokens, features, width, form
    programs = ceil_div(tokens, tile.rows) * streams
    plan.launch(projection.streams_project, programs, *arguments, num_warps=tile.warps, num_stages=tile.stages)
    return results


def combine(plan: PlanBuilder, given: Combined, spec: Spec) -> Tensors:
    (out,) = plan.allocate(combination_buffers(given, spec))
    if not plan.device.runs_triton:
        plan.call(reference.combine, given, out)
        return [out]
    (x, coefficients, branch, gates), tokens, width = given, tokens_in(out), out.shape[-1]
    tile = tiling.for_combination(width)
    form = combination.Form(x.shape[1], out.shape[1], branch is not None, tile.rows, tile.columns, 1)
    tensors = _streams(plan, x), as_strided(coefficients), _streams(plan, branch), _strided(gates), as_streams(out)
    programs = ceil_div(tokens, tile.rows) * ceil_div(width, tile.columns)
    plan.launch(combination.streams_combine, programs, *tensors, tokens, width, form, num_warps=tile.warps)
    return [out]


def operand_gradients(plan: PlanBuilder, given: Upstream, spec: Spec) -> Tensors:
    results = of_coefficients, of_branch, of_gates = plan.allocate(operand_buffers(given, spec))
    if not plan.device.runs_triton:
        plan.call(reference.operand_gradients, given, *results)
        return results
    (grad, x, branch, gates), tokens, width = given, tokens_in(given.grad), given.grad.shape[-1]
    streams = 0 if x is None else x.shape[1]
    tile = tiling.for_dots(width, (streams + (branch is not None)) * grad.shape[1])
    form = combination.Form(streams, grad.shape[1], branch is not None, tile.rows, tile.columns, _vector(given[:3]))
    tensors = *(_streams(plan, it) for it in (grad, x, branch)), _strided(gates)
    written = _strided(of_coefficients), _streams(plan, of_branch), _strided(of_gates)
    programs = ceil_div(tokens, tile.rows)
    plan.launch(combination.streams_dots, programs, *tensors, *written, tokens, width, form, num_warps=tile.warps)
    return results


def _gradient_form(plan: PlanBuilder, given: Sources, spec: Spec, of_x: bool, of_weight: bool) -> gradient.Form:
    x, streams, exact = given.x, given.x.shape[1], _parts(plan, spec)
    weights, features, _ = (0, 0, 0) if given.weight is None else given.weight.shape
    first, second = [0 if grad is None or not of_x else grad.shape[1] for grad in (given.first_grad, given.second_grad)]
    # The streams' gradient is rounded to their dtype, and the weight's is a long sum of rounded terms.
    x_parts, weight_parts = {torch.bfloat16: (1, 2), torch.float16: (2, 2)}.get(x.dtype, (exact, exact))
    parts, slopes = (x_parts * of_x, weight_parts * of_weight), given.grad_products.shape[1] if weights else 0
    form = gradient.Form(streams, first, second, weights, slopes, max(parts), *parts, tiling.padded(features))
    return tiling.for_gradient(plan.device, form, x.itemsize)


def _sweep(plan: PlanBuilder, given: Sources, spec: Spec, grad_x: Tensor | None, grad_weight: Tensor | None) -> None:
    form = _gradient_form(plan, given, spec, grad_x is not None, grad_weight is not None)
    tokens, width, groups = tokens_in(given.x), given.x.shape[-1], form.streams // form.group
    blocks, features = ceil_div(tokens, form.rows), given.weight.shape[1] if form.weights else 0
    factors = plan.empty((blocks, form.streams, form.first + form.second + 1, form.rows), torch.float32)
    slopes = (
        plan.empty((blocks, form.slopes, form.parts, form.rows, form.features), torch.bfloat16) if features else None
    )
    tables = map(
        _strided, (given.grad_products, given.grad_squares, given.first_coefficients, given.second_coefficients)
    )
    plan.launch(
        gradient.streams_pack, blocks * form.streams, *tables, factors, slopes, tokens, features, form, num_warps=1
    )
    across = ceil_div(width, form.columns) * groups
    chunk = tiling.chunk_of(plan.device, form, blocks, across)
    chunks = ceil_div(blocks, chunk)
    sums = plan.empty((chunks * groups * form.weights, features, width), torch.float32) if form.weight_parts else None
    x, first, second, out = (_streams(plan, it) for it in (given.x, given.first_grad, given.second_grad, grad_x))
    tensors = x, _strided(given.weight), first, second, factors, slopes, out, _strided(sums)
    plan.launch(
        gradient.streams_gradient,
        chunks * across,
        *tensors,
        tokens,
        features,
        width,
        chunk,
        form,
        num_warps=gradient.WARPS,
    )
    if sums is not None and grad_weight is not None:
        count = grad_weight.shape[0]
        programs = count * features * ceil_div(width, SUMMED_COLUMNS)
        sizes = len(sums), count, features, width
        plan.launch(gradient.streams_add_up, programs, *map(as_strided, (sums, grad_weight)), *sizes, SUMMED_COLUMNS)


def streams_gradient(plan: PlanBuilder, given: Sources, spec: Spec, of_x: bool, of_weight: bool) -> Tensors:
    results = grad_x, grad_weight = plan.allocate(gradient_buffers(given, spec, of_x, of_weight))
    grad_weight = grad_weight.transpose(0, 1) if of_weight else None
    if plan.device.runs_triton:
        _sweep(plan, given, spec, grad_x, grad_weight)
    else:
        plan.call(reference.gradient, given, grad_x, grad_weight)
    return results
