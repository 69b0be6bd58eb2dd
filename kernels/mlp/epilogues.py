"""The gate as an epilogue: of the up projections, and of the GEMM for the down projection's input gradient."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..formula.evaluation import in_triton
from ..gemm.blocks import columns_in, per_column, rows_in, spread, store_block, strips
from ..gemm.entry import Kernel, run
from ..gemm.jobs import Epilogue, Extent, Job, Place, unchanged
from ..gemm.staging import Outputs
from ..numerics import narrow
from .spec import SUMMED_ROWS, WORD

_SUMMED_ROWS, _WORD = tl.constexpr(SUMMED_ROWS), tl.constexpr(WORD)


class Gate(NamedTuple):
    program: str
    dtype: Any
    width: int  # of one operand
    vectors: int
    interleaved: bool
    paired: bool = False  # whether one product has both operands, in alternate columns


class Forward(NamedTuple):
    x: Any
    weights: Any
    outputs: Any  # `hidden`, and then each operand if they are saved
    biases: Any
    vectors: Any
    depth: Any
    addends: Any
    GATE: Gate
    row_tiles: Any = None
    depth_groups: Any = None
    bias_rows: Any = None  # If given, each bias is a table, and this picks one of its rows for each of the product's.
    BIAS_PITCH: int = 0
    kept: Any = None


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
    row_tiles: Any = None
    scale: Any = None  # of each row of `hidden`
    dots: Any = None  # for each strip, its share of the scales' gradient
    kept: Any = None


@triton.jit
def _of_rows(vector: "tl.tensor | None", rows: tl.tensor, count: int) -> tl.tuple:
    return (0 if vector is None else tl.load(vector + rows, rows < count, other=0),)


@triton.jit
def _kept(given: "Forward | Backward", place: Place, like: tl.tensor) -> tl.tensor:
    """A strip's ones and zeros."""
    WORDS: tl.constexpr = (given.GATE.width + _WORD - 1) // _WORD
    row, word = place.row + rows_in(like), place.column // _WORD
    words = tl.load(
        given.kept + row.to(tl.int64) * WORDS + word, row < tl.where(word < WORDS, place.sizes[0], 0), other=0
    )
    return tl.where(words[:, None] & (1 << columns_in(like))[None, :] != 0, 1.0, 0.0)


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
        if given.biases[j] is not None and given.bias_rows is None:
            operand += per_column(given.biases[j], place.column, given.GATE.width, operand, 1 + given.GATE.interleaved)
        operands += (operand,)  # type: ignore[assignment]
    return operands


@triton.jit
def _bias_rows(rows: tl.tensor, sizes: tl.tuple, given: Forward) -> tl.tuple:
    return _of_rows(given.bias_rows, rows, sizes[0])


@triton.jit
def _with_picked_biases(products: tl.tuple, place: Place, given: Forward) -> tl.tuple:
    """After the rounding, as PyTorch adds them. The next product then hides their loads."""
    operands, column = (), (place.column + columns_in(products[0]))[None, :]
    for j in tl.static_range(len(products)):
        operand = products[j]
        if given.biases[j] is not None:
            at = given.biases[j] + place.prepared[0][:, None] * given.BIAS_PITCH + column
            bias = tl.load(at, column < given.GATE.width * (1 + given.GATE.paired), other=0.0)
            operand = narrow(operand + bias.to(tl.float32), given.GATE.dtype).to(tl.float32)
        operands += (operand,)  # type: ignore[assignment]
    return operands


@triton.jit
def _gate(operands: tl.tuple, _: tl.tuple, outputs: Outputs, place: Place, given: Forward) -> None:
    column = place.column
    if given.bias_rows is not None:
        operands = _with_picked_biases(operands, place, given)
    if given.GATE.paired:
        a, b = operands[0].reshape(operands[0].shape[0], operands[0].shape[1] // 2, 2).split()
        operands, column = (a, b), column // 2
    hidden = _evaluate(given, operands, (), column)[0]
    store_block(outputs, 0, place.row, column, hidden if given.kept is None else hidden * _kept(given, place, hidden))
    for j in tl.static_range(1, len(given.outputs)):
        store_block(outputs, j, place.row, column, operands[j - 1])


@Kernel
def gate_tiles(given: Forward, rows: int, depth: "int | None", FORM: tl.constexpr) -> None:
    """A `depth` that changes from call to call is given apart."""
    COLUMNS: tl.constexpr = given.GATE.width * (1 + given.GATE.paired)
    run(
        Job(
            given.x,
            given.weights,
            Extent(rows, COLUMNS, given.depth if depth is None else depth, None, given.row_tiles, given.depth_groups),
            Epilogue(_bias_rows, _with_biases, given.GATE.dtype, _gate, FORM.strip),
            given,
            sizes=(rows,),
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
def _scales(rows: tl.tensor, sizes: tl.tuple, given: Backward) -> tl.tuple:
    return _of_rows(given.scale, rows, sizes[0])


@triton.jit
def _dots(upstream: tl.tensor, value: tl.tensor, column: int, WIDTH: tl.constexpr) -> tl.tensor:
    terms = upstream * value
    if WIDTH % terms.shape[1]:
        terms = tl.where((column + columns_in(terms) < WIDTH)[None, :], terms, 0.0)
    return tl.sum(terms, 1)


@triton.jit
def _gradients(upstream: tl.tuple, saved: tl.tuple, outputs: Outputs, place: Place, given: Backward) -> None:
    WIDTH: tl.constexpr = given.GATE.width
    if given.kept is not None:
        scale = _kept(given, place, upstream[0])
    else:
        scale = 1.0 if given.scale is None else place.prepared[0][:, None]
    results = _evaluate(given, saved, (upstream[0] * scale,), place.column)  # the value, and each gradient
    if given.dots is not None:
        dots = _dots(upstream[0], results[0], place.column, WIDTH)
    hidden, grads = narrow(results[0] * scale, given.GATE.dtype), ()  # Before any store, they take half the registers.
    for j in tl.static_range(len(saved)):
        grads += (narrow(results[1 + j], given.GATE.dtype),)  # type: ignore[assignment]
    if given.GATE.interleaved:
        halves = strips(tl.interleave(grads[0], grads[1]), hidden.shape[1])  # type: ignore[misc]
        for j in tl.static_range(2):
            store_block(outputs, j, place.row, 2 * place.column + j * hidden.shape[1], halves[j])
    else:
        for j in tl.static_range(len(saved)):
            store_block(outputs, j, place.row, place.column, grads[j])
    if len(given.outputs) > len(saved):
        store_block(outputs, len(saved), place.row, place.column, hidden)
    if given.dots is not None:  # Last, as the fence of a strip's store would wait for it.
        row, strip = place.row + rows_in(hidden), place.column // hidden.shape[1]
        inside = row < tl.where(place.column < WIDTH, place.piece.group.end, 0)
        tl.store(given.dots + (strip * place.sizes[0] + row), dots, inside)
    if given.sums is not None:
        for j in tl.static_range(len(results) - 1):
            _store_sums(given.sums + j * WIDTH, place, results[1 + j], WIDTH, (len(results) - 1) * WIDTH)


@Kernel
def gate_gradient_tiles(given: Backward, rows: int, _: None, FORM: tl.constexpr) -> None:
    run(
        Job(
            given.grad,
            given.weights,
            Extent(rows, given.GATE.width, given.depth, row_tiles=given.row_tiles),
            Epilogue(_scales, unchanged, given.GATE.dtype, _gradients, FORM.strip),
            given,
            sizes=(rows,),
            inputs=given.saved,
            outputs=given.outputs,
            addends=given.addends,
        ),
        FORM,
    )
