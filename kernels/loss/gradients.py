"""The products of the logits' gradient with the weight and with `x`. Unlike cuBLAS, they read their size on the GPU."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..gemm.blocks import Strided, columns_in, load_block, rows_in, spread, store_block, strips
from ..gemm.entry import Kernel, run, run_all
from ..gemm.jobs import Epilogue, Extent, Job, Place, nothing_to_prepare, unchanged
from ..gemm.staging import Outputs
from ..numerics import narrow, scalar
from .table import Table, active_rows


class InputGradient(NamedTuple):
    parts: Any  # an fp32 tile for each piece of work: at most tiles + programs + 1 of them
    arrivals: Any  # for each program two zeros, which the kernel leaves as it found them
    scale: Any  # of each row, or None
    out: Any  # None until the last slice of the vocabulary
    pitch: Any  # of `out`


class Products(NamedTuple):
    """`grad @ w` goes to `sums`, and `scale * transposed @ x` to `out`. Either may be left out."""

    grad: Any
    w: Any
    transposed: Any
    x: Any
    out: Any
    chunk: Table
    depth: Any
    sums: Any  # an `InputGradient`
    scale: Any
    earlier: Any  # rows whose sum `out` has already
    ADDS_TO_X: bool
    SUM_DTYPE: Any  # of `out`


@triton.jit
def _put_back(block: tl.tensor, first_row: int, first_column: int, rows: int, given: Products) -> None:
    """Scale the rows, and store them where they came from."""
    row, column = first_row + rows_in(block), first_column + columns_in(block)[None, :]
    if given.sums.scale is not None:
        block *= tl.load(given.sums.scale + row, row < rows)[:, None]
    at = given.sums.out + tl.load(given.chunk.order + row, row < rows).to(tl.int64)[:, None] * given.sums.pitch + column
    tl.store(at, narrow(block, given.sums.out.dtype.element_ty), (row < rows)[:, None] & (column < given.depth))


@triton.jit
def _hand_in(block: tl.tensor, place: Place, given: Products) -> None:
    """Write or add a block of a piece. Whoever ends the last of a tile's pieces sums all, in a fixed order."""
    rows, tile_rows = place.sizes
    sums, cut, above = given.sums, place.piece.cut, place.row - place.piece.row
    size, halves = tile_rows * block.shape[1], strips(block, block.shape[1] // 2)
    at = sums.parts + (above + rows_in(halves[0]))[:, None] * block.shape[1] + columns_in(halves[0])[None, :]
    for i in tl.static_range(2):
        if given.ADDS_TO_X:  # A slot has one writer. Unlike a load, this does not wait.
            tl.atomic_add(at + cut.slot.to(tl.int64) * size + i * halves[i].shape[1], halves[i], sem="relaxed")
        else:
            tl.store(at + cut.slot.to(tl.int64) * size + i * halves[i].shape[1], halves[i])
    if sums.out is not None:
        counter = sums.arrivals + 2 * tl.maximum(cut.tile - cut.uncut, 0) + above // block.shape[0]
        tl.debug_barrier()  # The atomic is one thread's, and publishes what all have stored.
        arrived = tl.atomic_add(counter, (cut.count > 1).to(tl.int32), sem="acq_rel") + 1
        if (cut.count == 1) | (arrived == cut.count):
            tl.store(counter, 0, cut.count > 1)
            for first in range(0, block.shape[1], block.shape[1] // 2):
                total = spread(scalar(0.0, tl.float32), halves[0])
                for n in range(cut.count):
                    total += tl.load(
                        at + (cut.tile + n * cut.distance).to(tl.int64) * size + first, cache_modifier=".cg"
                    )
                _put_back(total, place.row, place.column + first, rows, given)


@triton.jit
def _input_gradient(products: tl.tuple, _: tl.tuple, outputs: Outputs, place: Place, given: Products) -> None:
    """Write or add `grad @ w` to the parts, or where it is complete to the result."""
    if given.sums.out is None or given.ADDS_TO_X:  # noqa: SIM114, as this is known while compiling and the next is not
        _hand_in(products[0], place, given)
    elif place.piece.cut.count > 1:
        _hand_in(products[0], place, given)
    else:
        parts = strips(products[0], 64)
        for i in tl.static_range(len(parts)):
            _put_back(parts[i], place.row, place.column + 64 * i, place.sizes[0], given)


@triton.jit
def _scaled(products: tl.tuple, place: Place, given: Products) -> tl.tuple:
    return (products[0] if given.scale is None else products[0] * tl.load(given.scale),)


@triton.jit
def _weight_gradient(products: tl.tuple, _: tl.tuple, outputs: Outputs, place: Place, given: Products) -> None:
    store_block(outputs, 0, place.row, place.column, products[0], given.earlier > 0)


@triton.jit
def _run_wanted(of_x: Job, of_weight: Job, FORM: tl.constexpr) -> None:
    if of_x.a is None:
        run(of_weight, FORM)
    elif of_weight.a is None:
        run(of_x, FORM)
    else:
        run_all((of_x, of_weight), 2, FORM)


@Kernel
def gradient_products(given: Products, vocabulary: int, usual_steps: int, FORM: tl.constexpr) -> None:
    """`usual_steps` is the same for every slice of the vocabulary that is added, so that their pieces are too."""
    rows = active_rows(given.chunk)
    of_x, sizes = Extent(rows, given.depth, vocabulary, usual_steps), (rows, FORM.rows)
    of_weight = Extent(tl.where((given.earlier > 0) & (rows == 0), 0, vocabulary), given.depth, rows)
    _run_wanted(
        Job(
            given.grad,
            (given.w,),
            of_x,
            Epilogue(nothing_to_prepare, unchanged, tl.float32, _input_gradient, FORM.columns),
            given,
            sizes,
            inputs=(),
            outputs=(),
            addends=(),
        ),
        Job(
            given.transposed,
            (given.x,),
            of_weight,
            Epilogue(nothing_to_prepare, _scaled, given.SUM_DTYPE, _weight_gradient, FORM.strip),
            given,
            sizes,
            inputs=(),
            outputs=(given.out,),
            addends=(),
        ),
        FORM,
    )


@triton.jit
def bias_gradient(
    grad: Strided,
    chunk: Table,
    scale: "tl.tensor | None",
    out: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Add the sum of the scaled rows of `grad` to `out`."""
    rows, first_column = active_rows(chunk), tl.program_id(0) * COLUMNS
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, rows, ROWS):
        block = load_block(grad, (), first, first_column, ROWS, COLUMNS).to(tl.float32)
        row = first + tl.arange(0, ROWS)[:, None]
        total += block if scale is None else block * tl.load(scale + row, row < rows, other=0.0)
    column = first_column + tl.arange(0, COLUMNS)
    inside = column < grad.columns
    tl.store(out + column, tl.load(out + column, inside) + tl.sum(total, 0), inside)
