"""The launches of the tiled Sinkhorn op."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...launch.plan import PlanBuilder, Tensors
from ...sizes import ceil_div, round_up
from ..strided import Strided
from . import reference, tiling
from .entries import Tile
from .factors import STEPS, sinkhorn_factors
from .gradient import Factors, sinkhorn_source_gradient
from .prepare import sinkhorn_prepare
from .sides import ITERATION, READ, Chain, Form, Loop, Side
from .spec import Operands, Spec, Upstream, Wanted, gradient_buffers, gradient_program, result_buffers
from .specialised import sinkhorn_half_step_specialised
from .sums import Outlet
from .sweeps import sinkhorn_half_step

PREPARED = 32  # lines for a program


class Problem(NamedTuple):
    batch: int
    form: Form
    loop: Loop
    sides: list[Side]
    chains: list[Chain]


def _strided(tensor: Any) -> Any:
    """A vector for each matrix gets a middle axis."""
    if tensor is None:
        return None
    batch, *middle, last = tensor.stride()
    return Strided(tensor, batch, middle[0] if middle else 0, last)


def _side(plan: PlanBuilder, operands: Operands, form: Form, side: int, iterations: int) -> Side:
    batch, count, features = operands.sizes[0], operands.sizes[1 + side], operands.x.shape[2]
    padded, slots = round_up(count, tiling.padding(plan.device, form)), READ.value + ITERATION.value * iterations
    if form.source == "stored":
        points = operands.x.mT if side else operands.x
    elif form.source == "halves":
        points = plan.empty((batch, form.halves, padded, round_up(features, form.depth)), torch.float16)[..., 0]
    else:
        points = plan.empty((batch, features, padded), torch.float32)
    return Side(count, padded, _strided(points), plan.empty((batch, slots, padded), torch.float32), slots)


def _prepared(plan: PlanBuilder, operands: Operands, spec: Spec, chains: list[Chain], grads: Tensors = ()) -> Problem:
    """With `grads`, for the backward."""
    batch, features = operands.x.shape[0], 0 if operands.y is None else operands.x.shape[2]
    terms, starts = (operands.row_terms, operands.column_terms), (None, operands.start)
    form = tiling.form_of(plan.device, spec, features, any(it is not None for it in terms), operands.number_count)
    loop = Loop(plan.contiguous(operands.steps), plan.contiguous(operands.numbers), spec.half_steps, features)
    sides = [_side(plan, operands, form, side, spec.steps_of(0) if grads else 1) for side in (0, 1)]
    for at, side in enumerate(sides):
        given = map(_strided, (operands[at] if features else None, terms[at], starts[at]))
        recalled = (chains[at], _strided(grads[at])) if grads else (None, None)
        programs = batch * side.padded // PREPARED
        plan.launch(sinkhorn_prepare, programs, side, *given, *recalled, loop, at, PREPARED, form)
    return Problem(batch, form, loop, sides, chains)


def _options(tile: Tile) -> dict[str, int]:
    limit = {"maxnreg": tile.registers} if tile.registers else {}
    return {"num_warps": tile.warps, "num_stages": tile.stages} | limit


def _sweep(plan: PlanBuilder, problem: Problem, steps: Sequence[int], adjoint: bool, start_grad: Any = None) -> None:
    (batch, form, loop, sides, chains), cuts = problem, []
    for own, other in (sides, sides[::-1]):
        tile = tiling.sweep_tile(plan.device, form, own.points.last_stride <= own.points.middle_stride)
        blocks = batch * ceil_div(own.size, tile.rows)
        cuts.append((tile, blocks, tiling.parts_of(plan.device, tile, blocks, other.size)))
    shared = [(blocks, blocks * parts * 2 * tile.rows) for tile, blocks, parts in cuts if parts > 1]
    arrivals, partials = map(max, zip((1, 1), *shared, strict=True))
    meeting = plan.empty((arrivals,), torch.int32), plan.empty((partials,), torch.float32)
    if shared and steps:
        plan.zero(meeting[0])
    for step in steps:
        at = (step + adjoint) % 2
        (tile, blocks, parts), own, other = cuts[at], sides[at], sides[1 - at]
        ragged = other.size % tile.width != 0 and not form.folded  # A product with the padding is 0.
        arguments = own, other, loop, Outlet(chains[at], _strided(start_grad), *meeting), step, parts, adjoint, ragged
        kernel = sinkhorn_half_step_specialised if tile.specialised else sinkhorn_half_step
        plan.launch(kernel, blocks * parts, *arguments, tile, form, **_options(tile))


def _factors(plan: PlanBuilder, problem: Problem) -> Factors:
    """As the rows see them."""
    batch, form, loop, sides, _ = problem
    plan.zero(first_near := plan.empty((batch,), torch.int32))
    steps = round_up(loop.half_steps, STEPS.value)
    factors = [_strided(plan.empty((batch, side.padded, steps), torch.float32)) for side in sides]
    for at, side in enumerate(sides):
        programs = batch * side.padded // PREPARED
        plan.launch(sinkhorn_factors, programs, side, loop, factors[at], first_near, at, PREPARED, form.log)
    return Factors(factors[0], factors[1], first_near)


def _add_parts(parts: Tensor, out: Tensor) -> None:
    torch.sum(parts, 1, out=out)


def _source_gradient(
    plan: PlanBuilder, problem: Problem, factors: Factors, pullback: str, side: int, results: Tensors
) -> None:
    """`results` are the gradients of a side's points and terms."""
    (batch, form, loop, sides, _), tile = problem, tiling.gradient_tile(plan.device, problem.form)
    own, other, chunk = sides[side], sides[1 - side], tiling.gradient_chunk(form, loop.features)
    chunks = 1 if results[0] is None else max(ceil_div(loop.features, chunk), 1)
    blocks = batch * ceil_div(own.size, tile.rows) * chunks
    parts = tiling.parts_of(plan.device, tile, blocks, other.size)
    in_parts = parts > 1 and form.source != "stored"
    outs = [
        it if it is None or not in_parts else plan.empty((batch * parts, *it.shape[1:]), it.dtype) for it in results
    ]
    factors = Factors(factors[side], factors[1 - side], factors.first_near)
    arguments = own, other, loop, factors, *map(_strided, outs), side, parts, chunks, chunk, pullback, tile, form
    plan.launch(sinkhorn_source_gradient, blocks * parts, *arguments, **_options(tile))
    for out, result in zip(outs, results, strict=True):
        if in_parts and out is not None:
            plan.call(_add_parts, out.unflatten(0, (batch, parts)), result)


def _takes_kernels(plan: PlanBuilder, operands: Operands) -> bool:
    return plan.device.runs_triton and 0 not in (*operands.sizes, operands.x.shape[2])


def forward(plan: PlanBuilder, operands: Operands, spec: Spec) -> Tensors:
    sums = plan.allocate(result_buffers(operands, spec))
    if not _takes_kernels(plan, operands):
        plan.call(reference.forward, operands, spec, sums)
        return sums
    chains = [Chain(*map(_strided, given)) for given in zip(sums, operands.marginals, strict=True)]
    _sweep(plan, _prepared(plan, operands, spec, chains), range(spec.half_steps), False)
    return sums


def backward(plan: PlanBuilder, operands: Operands, upstream: Upstream, spec: Spec, wanted: Wanted) -> Tensors:
    results = plan.allocate(gradient_buffers(operands, upstream, spec, wanted))
    if not _takes_kernels(plan, operands):
        plan.call(reference.backward, operands, upstream, spec, results)
        return results
    start_grad, *marginal_grads = results[4:]
    by_side = zip(upstream[:2], operands.marginals, marginal_grads, strict=True)
    problem = _prepared(plan, operands, spec, [Chain(*map(_strided, given)) for given in by_side], upstream[2:])
    _sweep(plan, problem, range(start_grad is None, spec.half_steps)[::-1], True, start_grad)
    if sides := [side for side in (0, 1) if any(result is not None for result in results[side:4:2])]:
        factors, pullback = _factors(plan, problem), gradient_program(spec, operands.number_count)
        for side in sides:
            _source_gradient(plan, problem, factors, pullback, side, results[side:4:2])
    return results
