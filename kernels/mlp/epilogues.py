"""The gate as an epilogue: of the up projections, and of the GEMM for the down projection's input gradient."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..formula.evaluation import in_triton
from ..gemm.blocks import columns_in, per_column, rows_in, spread, store_block, strips
from ..gemm.entry import Kernel, run
from ..gemm.jobs import Epilogue, Extent, Job, Place, nothing_to_prepare, unchanged
from ..gemm.staging import Outputs
from .spec import SUMMED_ROWS

_SUMMED_ROWS = tl.constexpr(SUMMED_ROWS)


class Gate(NamedTuple):
    program: str
    dtype: Any
    width: int  # of one operand
    vectors: int
    interleaved: bool


class Forward(NamedTuple):
    x: Any
    weights: Any
    outputs: Any  # `hidden`, and then each operand if they are saved
    biases: Any
    vectors: Any
    depth: Any
    addends: Any
    GATE: Gate


class Backward(NamedTuple):
    grad: Any
    weights: Any  # Without one, `grad` is that of `hidden` already.
    saved: Any  # each operand
    outputs: Any  # a gradient for each operand, and then `hidden` if it is wanted
    sums: Any
    vectors: Any
    depth: Any
    addends: Any
    GATE: Gate


@triton.jit
def _evaluate(given: "Forward | Backward", operands: tl.tuple, upstream: tl.tuple, column: int) -> tl.tuple:
    variables, results = operands, ()
    for j in tl.static_range(given.GATE.vectors):
        variables += (per_column(given.vectors + j * given.GATE.width, column, given.GATE.width, operands[0]),)
    values = in_triton(given.GATE.program, variables + upstream, tl.float32 != given.GATE.dtype)
    for j in tl.static_range(len(values)):
        results += (spread(values[j], operands[0]),)  # type: ignore[assignment]
    return results


@triton.jit
def _with_biases(products: tl.tuple, place: Place, given: Forward) -> tl.tuple:
    operands = ()
    for j in tl.static_range(len(products)):
        operand = products[j]
        if given.biases[j] is not None:
            operand += per_column(given.biases[j], place.column, given.GATE.width, operand, 1 + given.GATE.interleaved)
        operands += (operand,)  # type: ignore[assignment]
    return operands


@triton.jit
def _gate(operands: tl.tuple, _: tl.tuple, outputs: Outputs, place: Place, given: Forward) -> None:
    store_block(outputs, 0, place.row, place.column, _evaluate(given, operands, (), place.column)[0])
    for j in tl.static_range(1, len(given.outputs)):
        store_block(outputs, j, place.row, place.column, operands[j - 1])


@Kernel
def gate_tiles(given: Forward, rows: int, _: None, FORM: tl.constexpr) -> None:
    extent = Extent(rows, given.GATE.width, given.depth)
    run(
        Job(
            given.x,
            given.weights,
            extent,
            Epilogue(nothing_to_prepare, _with_biases, given.GATE.dtype, _gate, FORM.strip),
            given,
            sizes=(),
            inputs=(),
            outputs=given.outputs,
            addends=given.addends,
        ),
        FORM,
    )


@triton.jit
def _store_sums(sums: tl.tensor, place: Place, grad: tl.tensor, WIDTH: tl.constexpr, PITCH: tl.constexpr) -> None:
    rows = place.sizes[0] - place.row
    grad = tl.where(rows_in(grad)[:, None] < rows, grad, 0.0)
    total = tl.sum(grad.reshape(grad.shape[0] // _SUMMED_ROWS, _SUMMED_ROWS, grad.shape[1]), 1)
    group, column = rows_in(total)[:, None], place.column + columns_in(total)[None, :]
    at = sums + (place.row // _SUMMED_ROWS + group).to(tl.int64) * PITCH + column
    tl.store(at, total, (group * _SUMMED_ROWS < rows) & (column < WIDTH))


@triton.jit
def _gradients(upstream: tl.tuple, saved: tl.tuple, outputs: Outputs, place: Place, given: Backward) -> None:
    WIDTH: tl.constexpr = given.GATE.width
    results = _evaluate(given, saved, upstream, place.column)  # the value, and each gradient
    if given.GATE.interleaved:
        halves = strips(tl.interleave(results[1], results[2]), results[1].shape[1])
        for j in tl.static_range(2):
            store_block(outputs, j, place.row, 2 * place.column + j * results[1].shape[1], halves[j])
    else:
        for j in tl.static_range(len(saved)):
            store_block(outputs, j, place.row, place.column, results[1 + j])
    if len(given.outputs) > len(saved):
        store_block(outputs, len(saved), place.row, place.column, results[0])
    if given.sums is not None:
        for j in tl.static_range(len(results) - 1):
            _store_sums(given.sums + j * WIDTH, place, results[1 + j], WIDTH, (len(results) - 1) * WIDTH)


@Kernel
def gate_gradient_tiles(given: Backward, rows: int, _: None, FORM: tl.constexpr) -> None:
    extent = Extent(rows, given.GATE.width, given.depth)
    run(
        Job(
            given.grad,
            given.weights,
            extent,
            Epilogue(nothing_to_prepare, unchanged, given.GATE.dtype, _gradients, FORM.strip),
            given,
            sizes=(rows,),
            inputs=given.saved,
            outputs=given.outputs,
            addends=given.addends,
        ),
        FORM,
    )
