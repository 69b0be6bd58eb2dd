"""Plans for the six GEMMs of a step. `spec.py` says what the arguments mean."""

import triton
import triton.language as tl
from torch import Tensor

from ...gemm.config import GemmConfig, ends_aligned, tma_can_read
from ...gemm.groups import TILE_FIELDS, Groups, Ragged, list_tiles
from ...gemm.jobs import Addend
from ...launch.plan import PlanBuilder
from ...sizes import next_power_of_2
from ..epilogues import Backward, Forward, gate_gradient_tiles, gate_tiles
from ..plan import PLAIN, gate_of
from ..spec import Results, Spec
from . import reference, tiling
from .spec import (
    Down,
    Factors,
    Gradients,
    Rows,
    Terms,
    Up,
    Wanted,
    gradient_buffers,
    result_buffers,
    sum_buffers,
    weight_buffers,
)


@triton.jit(do_not_specialize=["rows"])
def clear_rest(matrix: tl.tensor, last_end: tl.tensor, rows: int, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    for row in range(tl.maximum(tl.load(last_end), 0) + tl.program_id(0), rows, tl.num_programs(0)):
        for first in range(0, WIDTH, BLOCK):
            column = first + tl.arange(0, BLOCK)
            tl.store(matrix + tl.cast(row, tl.int64) * WIDTH + column, 0.0, column < WIDTH)


def _by_rows(plan: PlanBuilder, rows: Rows) -> Rows:
    matrix, index = rows
    return Rows(
        matrix if tma_can_read(matrix) or not ends_aligned(matrix) else plan.copy(matrix), plan.contiguous(index)
    )


def _listed(plan: PlanBuilder, config: GemmConfig, ends: Tensor, rows: int) -> Tensor:
    room = rows // config.rows + len(ends)
    groups, tiles = Groups(plan.contiguous(ends), len(ends)), plan.empty((1 + room, TILE_FIELDS), ends.dtype)
    plan.launch(list_tiles, len(ends), groups, tiles, rows, room, config.rows, next_power_of_2(len(ends)), num_warps=1)
    return tiles


def _in_strips(config: GemmConfig, matrices: list[Tensor]) -> tuple[object, ...]:
    return tuple(config.in_strips(Ragged(matrix)) for matrix in matrices)


def forward(plan: PlanBuilder, x: Rows, up: Up, spec: Spec, save: bool) -> Results:
    results = Results(*plan.allocate(result_buffers(x, up, spec, save)))
    if not (plan.device.runs_triton and results.hidden.numel()):
        plan.call(reference.forward, x, up, spec, results)
        return results
    x, weights = _by_rows(plan, x), up.weights
    biases = [plan.contiguous(bias) for bias in (up.bias, up.other_bias)]
    if spec.packing == "halves":
        weights, biases = (
            list(spec.unpack(up.weight, 1)),
            biases if up.bias is None else list(spec.unpack(biases[0], 1)),
        )
    outputs = [results.hidden, *(results.saved.tensor_split(spec.operands, 1) if save else ())]
    config = tiling.forward(plan.device, x, weights, outputs, spec.interleaved)
    given = Forward(
        x=config.left(Ragged(*x)),
        weights=tuple(map(config.right, weights)),
        outputs=_in_strips(config, outputs),
        biases=tuple(biases),
        vectors=plan.contiguous(up.vectors),
        depth=x.matrix.shape[1],
        addends=(),
        GATE=gate_of(spec, x.matrix.dtype, spec.width(up.weight), up.vectors)._replace(paired=spec.interleaved),
        row_tiles=_listed(plan, config, up.ends, x.length),
        bias_rows=plan.contiguous(up.bias_rows),
        BIAS_PITCH=up.weight.shape[1],
    )
    config.launch(plan, gate_tiles, given, x.length)
    return results


def backward(plan: PlanBuilder, grad: Rows, down: Down, spec: Spec, wanted: Wanted) -> Gradients:
    results = Gradients(*plan.allocate(gradient_buffers(grad, down, spec, wanted)))
    if not (plan.device.runs_triton and results.packed.numel()):
        plan.call(reference.backward, grad, down, spec, results)
        return results
    grad, saved = _by_rows(plan, grad), list(plan.contiguous(down.saved).tensor_split(spec.operands, 1))
    config = tiling.backward(plan.device, grad, down.weight, saved)
    outputs = [results.packed] * 2 if spec.interleaved else spec.unpack(results.packed, 1)
    given = Backward(
        grad=config.left(Ragged(*grad)),
        weights=(config.right(down.weight.mT),),
        saved=tuple(config.in_strips(Ragged(matrix), read=True) for matrix in saved),
        outputs=_in_strips(config, [*outputs, *[results.hidden] * wanted.hidden]),
        sums=None,
        vectors=plan.contiguous(down.vectors),
        depth=grad.matrix.shape[1],
        addends=(),
        GATE=gate_of(spec, down.saved.dtype, down.weight.shape[2], down.vectors, backward=True),
        row_tiles=_listed(plan, config, down.ends, grad.length),
        scale=plan.contiguous(down.scale),
        dots=results.dots,
    )
    config.launch(plan, gate_gradient_tiles, given, grad.length)
    if wanted.zeros:
        plan.launch(clear_rest, 4 * plan.device.sm_count, results.packed, down.ends[-1:], *results.packed.shape, 1024)
    return results


def sum_of_products(plan: PlanBuilder, terms: Terms) -> tuple[Tensor, ...]:
    (result,) = plan.allocate(sum_buffers(terms))
    if not (plan.device.runs_triton and result.numel()):
        plan.call(reference.sum_of_products, terms, result)
        return (result,)
    xs, weights = [_by_rows(plan, Rows(x, None)).matrix for x, _ in terms.pairs], [it for _, it in terms.pairs]
    config = tiling.sum_of_products(plan.device, [*xs, result], weights)
    first, *addends = (
        Addend(config.left(Ragged(x)), (config.right(weight),), x.shape[1])
        for x, weight in zip(xs, weights, strict=True)
    )
    outputs, gate = _in_strips(config, [result]), gate_of(PLAIN, result.dtype, result.shape[1])
    tiles = _listed(plan, config, terms.ends, len(result))
    given = Forward(first.a, first.bs, outputs, (None,), None, first.depth, tuple(addends), gate, tiles)
    config.launch(plan, gate_tiles, given, len(result))
    return (result,)


def weight_gradient(plan: PlanBuilder, factors: Factors) -> tuple[Tensor, ...]:
    (result,), depth = plan.allocate(weight_buffers(factors)), factors.sides[0].length
    if not (plan.device.runs_triton and result.numel() and depth):
        plan.call(reference.weight_gradient, factors, result)
        return (result,)
    left, right = (_by_rows(plan, side) for side in factors.sides)
    config, (count, rows, columns) = tiling.weight_gradient(plan.device, left, right), result.shape
    operands = config.left(Ragged(*left, transposed=True)), (config.right(Ragged(*right, transposed=True)),)
    gate, groups = gate_of(PLAIN, result.dtype, columns), Groups(plan.contiguous(factors.ends), count)
    given = Forward(*operands, (config.in_strips(result),), (None,), None, None, (), gate, depth_groups=groups)
    config.launch(plan, gate_tiles, given, rows, depth)
    return (result,)
