"""The launches of the four kernels on residual streams."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...launch.arguments import ALIGNMENT
from ...launch.plan import PlanBuilder, Tensors
from ...sizes import ceil_div, next_power_of_2, round_up
from . import combination, gradient, projection, reference, tiling
from .blocks import Streams, Table, as_streams, as_table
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


def _streams(plan: PlanBuilder, x: Tensor | None) -> Streams | None:
    return None if x is None else as_streams(x if x.stride(-1) == 1 or x.shape[-1] == 1 else plan.copy(x))


def _table(tensor: Tensor | None) -> Table | None:
    return None if tensor is None else as_table(tensor)


def _vector(tensors: Sequence[Tensor | None]) -> int:
    return ALIGNMENT // max(tensor.itemsize for tensor in tensors if tensor is not None)


def _parts(plan: PlanBuilder, spec: Spec) -> int:
    """Two have more bits than TF32 or a 16-bit product."""
    return 3 if spec.exact and not plan.device.tf32 else 2


def _padded(features: int) -> int:
    return max(next_power_of_2(features), 16)


def project(plan: PlanBuilder, given: Projected, spec: Spec) -> Tensors:
    results = plan.allocate(projection_buffers(given, spec))
    if not plan.device.runs_triton:
        plan.call(reference.project, given, *results)
        return results
    x, tokens, (count, features, width) = given.x, tokens_in(given.x), given.weight.shape
    streams, parts, padded = x.shape[1], _parts(plan, spec), _padded(features)
    tile = tiling.for_projection(plan.device, tokens * streams, padded, x.itemsize)
    form = projection.Form(streams, parts, padded, tile.rows, tile.columns, _vector([x]))
    pitch = round_up(width, tile.columns)
    split = plan.empty((count, parts * padded, pitch), torch.bfloat16)
    programs = count * pitch // tile.columns
    plan.launch(projection.streams_split, programs, as_table(given.weight), split, features, width, pitch, form)
    arguments = _streams(plan, x), *map(as_table, (split, *results)), tokens, features, width, form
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
    tensors = _streams(plan, x), as_table(coefficients), _streams(plan, branch), _table(gates), as_streams(out)
    programs = ceil_div(tokens, tile.rows) * ceil_div(width, tile.columns)
    plan.launch(combination.streams_combine, programs, *tensors, tokens, width, form, num_warps=tile.warps)
    return [out]


def operand_gradients(plan: PlanBuilder, given: Upstream, spec: Spec) -> Tensors:
    results = of_coefficients, of_branch, of_gates = plan.allocate(operand_buffers(given, spec))
    if not plan.device.runs_triton:
        plan.call(reference.operand_gradients, given, *results)
        return results
    (grad, x, branch, gates), tokens, width = given, tokens_in(given.grad), given.grad.shape[-1]
    tile, streams = tiling.for_dots(width), 0 if x is None else x.shape[1]
    form = combination.Form(streams, grad.shape[1], branch is not None, tile.rows, tile.columns, _vector(given[:3]))
    tensors = *(_streams(plan, it) for it in (grad, x, branch)), _table(gates)
    written = _table(of_coefficients), _streams(plan, of_branch), _table(of_gates)
    programs = ceil_div(tokens, tile.rows)
    plan.launch(combination.streams_dots, programs, *tensors, *written, tokens, width, form, num_warps=tile.warps)
    return results


def _add_up(partial_sums: Tensor, out: Tensor) -> None:
    torch.sum(partial_sums, 0, out=out)


def _gradient_form(plan: PlanBuilder, given: Sources, spec: Spec, of_x: bool, of_weight: bool) -> tuple[Any, int]:
    x, streams, exact = given.x, given.x.shape[1], _parts(plan, spec)
    features = 0 if given.weight is None else _padded(given.weight.shape[1])
    tile = tiling.for_gradient(plan.device, streams, features, x.itemsize)
    counts = [0 if grad is None or not of_x else grad.shape[1] for grad in (given.first_grad, given.second_grad)]
    distinct = [min(given.weight.shape[0], tile.group), min(given.grad_products.shape[1], tile.group)] if features else [0, 0]
    # The streams' gradient is rounded to their dtype, and the weight's is a long sum of rounded terms.
    x_parts, weight_parts = {torch.bfloat16: (1, 2), torch.float16: (2, 2)}.get(x.dtype, (exact, exact))
    parts = x_parts * of_x, weight_parts * of_weight
    sizes = max(features, 16), tile.rows, tile.columns, tile.stages, tile.mode
    return gradient.Form(streams, tile.group, *counts, *distinct, *parts, *sizes), tile


def streams_gradient(plan: PlanBuilder, given: Sources, spec: Spec, of_x: bool, of_weight: bool) -> Tensors:
    results = grad_x, grad_weight = plan.allocate(gradient_buffers(given, spec, of_x, of_weight))
    grad_weight = grad_weight.transpose(0, 1) if of_weight else None
    if not plan.device.runs_triton:
        plan.call(reference.gradient, given, grad_x, grad_weight)
        return results
    form, tile = _gradient_form(plan, given, spec, of_x, of_weight)
    tokens, width, groups = tokens_in(given.x), given.x.shape[-1], form.streams // form.group
    features, across = 0 if given.weight is None else given.weight.shape[1], ceil_div(width, tile.columns) * groups
    chunk = round_up(ceil_div(max(tokens, 1), max(tile.waves * plan.device.sm_count // across, 1)), tile.rows)
    chunks = ceil_div(tokens, chunk)
    sums = plan.empty((chunks * groups * form.weights, features, width), torch.float32) if of_weight else None
    tensors = [_streams(plan, given.x), *map(_table, given[1:4])]
    for grad, coefficients in (given[4:6], given[6:]):
        tensors += [_streams(plan, grad), _table(coefficients)]
    arguments = *tensors, _streams(plan, grad_x), _table(sums), tokens, features, width, chunk, form
    plan.launch(gradient.streams_gradient, chunks * across, *arguments, num_warps=tile.warps, num_stages=tile.stages)
    if sums is not None:
        plan.call(_add_up, sums.unflatten(0, (-1, grad_weight.shape[0])), grad_weight)
    return results
