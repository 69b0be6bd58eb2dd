"""The body for any GPU and the interpreter. The compiler pipelines its loads, and each epilogue follows its product."""

import triton
import triton.language as tl

from ..numerics import INTERPRETED, narrow, round_significand
from .blocks import Strided, load_block, load_entries, strips
from .jobs import Job, Piece, Place, piece_of, place_of, start_of, tile_width, turns_of
from .staging import Outputs


@triton.jit
def widen(operand: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """An operand's values as the tensor cores take them, in fp32."""
    operand = operand.to(tl.float32)
    if PRECISION == "tf32":
        operand = round_significand(operand, 13)  # Tensor cores truncate, which is biased.
    return operand


@triton.jit
def multiply_add(left: tl.tensor, right: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    if INTERPRETED or PRECISION == "tf32":  # The interpreter multiplies bf16 as integers.
        left, right = widen(left, PRECISION), widen(right, PRECISION)
    if INTERPRETED:  # In fp32, BLAS rounds an entry by its place in the tile, which a GPU does not.
        exact = tl.dot(left.to(tl.float64), right.to(tl.float64), input_precision="ieee", out_dtype=tl.float64)
        total += exact.to(tl.float32)
    else:
        total = tl.dot(left, right, total, input_precision=PRECISION)
    return total


@triton.jit
def _add_steps(totals: tl.tuple, a: Strided, bs: tl.tuple, where: tl.tuple, FORM: tl.constexpr) -> tl.tuple:
    PRECISION: tl.constexpr = FORM.precision
    group, row, column, start, steps = where
    for step in range(steps):
        at, rights, sums = start + step * FORM.depth, (), ()
        left = load_block(a, group, row, at, FORM.block, FORM.depth)
        for i in tl.static_range(len(bs)):
            # Triton does not copy asynchronously what is loaded by columns and then transposed.
            columns, depths = column + tl.arange(0, totals[i].shape[1]), at + tl.arange(0, FORM.depth)
            rights += (load_entries(bs[i], group, columns[None, :], depths[:, None]),)  # type: ignore[assignment]
        for i in tl.static_range(len(bs)):
            sums += (multiply_add(left, rights[i], totals[i], PRECISION),)  # type: ignore[assignment]
        totals = sums
    return totals


@triton.jit
def _products(job: Job, piece: Piece, row: int, FORM: tl.constexpr) -> tl.tuple:
    """An fp32 block for each `b`."""
    totals = ()
    for _ in tl.static_range(len(job.bs)):
        totals += (tl.full((FORM.block, tile_width(FORM.columns, len(job.bs))), 0.0, tl.float32),)  # type: ignore[assignment]
    where = piece.group, row, piece.column, start_of(job, piece, FORM), piece.steps
    totals = _add_steps(totals, job.a, job.bs, where, FORM)
    for i in tl.static_range(len(job.addends)):
        where = piece.group, row, piece.column, 0, tl.cdiv(job.addends[i].depth, FORM.depth)
        totals = _add_steps(totals, job.addends[i].a, job.addends[i].bs, where, FORM)
    return totals


@triton.jit
def _run_block(job: Job, piece: Piece, row: int, FORM: tl.constexpr) -> None:
    STRIP: tl.constexpr = job.epilogue.strip
    prepared = job.epilogue.prepare(row + tl.arange(0, FORM.block), job.sizes, job.given)
    if len(job.bs) == 0:
        totals = (load_block(job.a, piece.group, row, piece.column, FORM.block, FORM.columns).to(tl.float32),)
    else:
        totals = _products(job, piece, row, FORM)
    block, parts = Place(row, piece.column, piece, job.sizes, prepared), ()  # The parts are for each `b`.
    for j in tl.static_range(len(totals)):
        parts += (strips(totals[j], STRIP),)  # type: ignore[assignment]
    for i in tl.static_range(tile_width(FORM.columns, len(job.bs)) // STRIP):
        place, products, inputs = place_of(block, i * STRIP), (), ()
        for j in tl.static_range(len(parts)):
            products += (parts[j][i],)  # type: ignore[assignment]
        for j in tl.static_range(len(job.inputs)):
            strip = load_block(job.inputs[j], piece.group, place.row, place.column, FORM.block, STRIP)
            inputs += (strip.to(tl.float32),)  # type: ignore[assignment]
        if len(inputs) > 0:
            tl.debug_barrier()  # An output may lie where an input does.
        products, rounded = job.epilogue.adjust(products, place, job.given), ()
        for j in tl.static_range(len(products)):
            rounded += (narrow(products[j], job.epilogue.rounding).to(tl.float32),)  # type: ignore[assignment]
        job.epilogue.finish(rounded, inputs, Outputs(job.outputs, piece.group), place, job.given)


@triton.jit
def run_portable(jobs: tl.tuple, COUNT: tl.constexpr, FORM: tl.constexpr) -> None:
    for j in tl.static_range(COUNT):
        for turn in range(turns_of(jobs[j], FORM)):
            piece = piece_of(jobs[j], turn, tl.program_id(0) % FORM.cluster, FORM)
            if FORM.cluster == 1:
                _run_block(jobs[j], piece, piece.row, FORM)
            elif piece.real:  # The interpreter cuts the work up as the specialised form does.
                for above in range(0, tl.minimum(jobs[j].extent.rows - piece.row, FORM.rows), FORM.block):
                    _run_block(jobs[j], piece, piece.row + above, FORM)
