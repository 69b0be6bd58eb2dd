"""The products of the logits' gradient with the weight and with `x`. Unlike cuBLAS, they read their size on the GPU."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..gemm import load_block, product, store_block, strips, tile_origin
from ..numerics import narrow
from .table import Table, active_rows

PIECE_STEPS = tl.constexpr(16)  # Starting and storing a piece of a tile takes about as long as this many steps.


class InputGradient(NamedTuple):
    parts: Any  # an fp32 tile for each piece of work: at most tiles + programs of them
    arrivals: Any  # for each program a zero, which the kernel leaves as it found it
    scale: Any  # of each row, or None
    out: Any  # None until the last slice of the vocabulary


@triton.jit
def _sharing(tiles: tl.tensor, steps: int, programs: int) -> tl.tuple:
    """How the last, partial wave of tiles is spread over all programs, since one tile may take milliseconds.

    Each of its tiles is cut along the depth into `cuts` equal parts, one for each of as many programs, and a shorter
    tail. The programs left over take the tails in `rounds`, unless there would be too many for that to pay. Programs
    thus stay in step and share operands through L2.
    """
    shared = tiles % programs
    cuts = programs // tl.maximum(shared, 1)
    spare = programs - cuts * shared
    rounds = tl.cdiv(shared, tl.maximum(spare, 1))
    return shared, cuts, spare, tl.where((spare > 0) & (rounds * cuts * PIECE_STEPS * 2 <= steps), rounds, 0)


@triton.jit
def _put_back(block: tl.tensor, sums: InputGradient, place: tl.tuple, order: tl.tensor, depth: int) -> None:
    """Scale the rows, and store them where they came from."""
    first_row, first_column, rows = place
    row, column = first_row + tl.arange(0, block.shape[0]), first_column + tl.arange(0, block.shape[1])[None, :]
    if sums.scale is not None:
        block *= tl.load(sums.scale + row, row < rows)[:, None]
    at = sums.out + tl.load(order + row, row < rows).to(tl.int64)[:, None] * depth + column
    tl.store(at, narrow(block, sums.out.dtype.element_ty), (row < rows)[:, None] & (column < depth))


@triton.jit
def _hand_in(
    part: tl.tensor,
    sums: InputGradient,
    slot: tl.tensor,
    pieces: tl.tuple,
    place: tl.tuple,
    order: tl.tensor,
    depth: int,
    ADD: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Write or add a part of a tile. The program that ends the last of them sums all, in a fixed order."""
    tile, count, distance, whole = pieces
    first_row, first_column, rows = place
    ROWS: tl.constexpr = TILE.rows // 2
    SIZE: tl.constexpr = TILE.rows * TILE.columns
    lane = tl.arange(0, TILE.columns)[None, :]
    at = sums.parts + slot.to(tl.int64) * SIZE + tl.arange(0, TILE.rows)[:, None] * TILE.columns + lane
    if ADD:
        tl.atomic_add(at, part, sem="relaxed")  # A slot has one writer. Unlike a load, this does not wait.
    else:
        tl.store(at, part)
    if sums.out is not None:
        counter = sums.arrivals + tl.maximum(tile - whole, 0)
        tl.debug_barrier()  # The atomic is one thread's, and publishes what all have stored.
        arrived = tl.atomic_add(counter, (count > 1).to(tl.int32), sem="acq_rel") + 1
        if (count == 1) | (arrived == count):
            tl.store(counter, 0, count > 1)
            for first in range(0, TILE.rows, ROWS):
                strip = sums.parts + (first + tl.arange(0, ROWS)[:, None]) * TILE.columns + lane
                total = tl.full((ROWS, TILE.columns), 0.0, tl.float32)
                for i in range(count):
                    total += tl.load(strip + (tile + i * distance).to(tl.int64) * SIZE, cache_modifier=".cg")
                _put_back(total, sums, (first_row + first, first_column, rows), order, depth)


@triton.jit
def _input_gradient(
    grad: tl.tuple,
    w: tl.tuple,
    sums: InputGradient,
    order: tl.tensor,
    sizes: tl.tuple,
    ADD: tl.constexpr,
    TILE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Write or add `grad @ w` to the parts, or where it is complete to the result."""
    rows, vocabulary, depth, usual_steps = sizes
    me, programs = tl.program_id(0), tl.num_programs(0)
    tiles, steps = tl.cdiv(rows, TILE.rows) * tl.cdiv(depth, TILE.columns), tl.cdiv(vocabulary, TILE.depth)
    shared, cuts, spare, rounds = _sharing(tiles, usual_steps, programs)  # the same for every slice that is added
    waves, whole, helper = tiles // programs, tiles - shared, me - cuts * shared
    length = tl.cdiv(steps * rounds + (rounds - 1) * PIECE_STEPS, cuts * rounds + 1)
    length = tl.where(rounds > 0, length, tl.cdiv(steps, cuts))
    tails = tl.minimum(tl.cdiv(tl.maximum(shared - helper, 0), tl.maximum(spare, 1)), rounds)
    for turn in range(waves + tl.where(helper < 0, 1, tails)):
        piece = me + (turn - waves) * spare  # within the last wave
        slot = tl.where(turn < waves, turn * programs + me, whole + piece)
        tile = tl.where(turn < waves, slot, whole + piece % tl.maximum(shared, 1))
        first = tl.where(turn < waves, 0, piece // tl.maximum(shared, 1) * length)
        taken = tl.where(turn < waves, steps, tl.maximum(tl.minimum(length, steps - first), 0))
        first_row, first_column = tile_origin(tile, rows, depth, TILE)
        total = product(grad, w, first_row, first_column, first, taken, TILE, PRECISION)
        count, place = tl.where(turn < waves, 1, cuts + tl.minimum(rounds, 1)), (first_row, first_column, rows)
        if sums.out is None or ADD:  # noqa: SIM114, as this is known while compiling and the next is not
            _hand_in(total, sums, slot, (tile, count, shared, whole), place, order, depth, ADD, TILE)
        elif count > 1:
            _hand_in(total, sums, slot, (tile, count, shared, whole), place, order, depth, ADD, TILE)
        else:
            parts = strips(total, 64)
            for i in tl.static_range(len(parts)):
                _put_back(parts[i], sums, (first_row, first_column + 64 * i, rows), order, depth)


@triton.jit(do_not_specialize=["vocabulary", "usual_steps"])
def gradient_products(
    grad: "tl.tensor | None",
    grad_layout: tl.tuple,
    w: "tl.tensor | None",
    w_layout: tl.tuple,
    transposed: "tl.tensor | None",
    transposed_layout: tl.tuple,
    x: "tl.tensor | None",
    x_layout: tl.tuple,
    out: "tl.tensor | None",
    out_layout: tl.tuple,
    chunk: Table,
    vocabulary: int,
    depth: int,
    usual_steps: int,
    sums: InputGradient,
    scale: "tl.tensor | None",
    ADDS_TO_X: tl.constexpr,
    ADDS_TO_WEIGHT: tl.constexpr,
    TILE: tl.constexpr,
    PRECISION: tl.constexpr,
    FLATTEN: tl.constexpr,
) -> None:
    """`grad @ w` goes to `sums`, and `scale * transposed @ x` to `out`. Either may be left out."""
    rows = active_rows(chunk)
    if grad is not None:
        sizes = rows, vocabulary, depth, usual_steps
        _input_gradient((grad, grad_layout), (w, w_layout), sums, chunk.order, sizes, ADDS_TO_X, TILE, PRECISION)
    if out is not None:
        steps, tiles = tl.cdiv(rows, TILE.depth), tl.cdiv(vocabulary, TILE.rows) * tl.cdiv(depth, TILE.columns)
        if ADDS_TO_WEIGHT:
            tiles = tl.where(steps > 0, tiles, 0)
        factor, left = 1.0 if scale is None else tl.load(scale), (transposed, transposed_layout)
        for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=FLATTEN):
            first_row, first_column = tile_origin(tile, vocabulary, depth, TILE)
            total = product(left, (x, x_layout), first_row, first_column, 0, steps, TILE, PRECISION)
            store_block((out, out_layout), first_row, first_column, total * factor, ADDS_TO_WEIGHT)


@triton.jit
def bias_gradient(
    grad: tl.tensor,
    grad_layout: tl.tuple,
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
        block = load_block((grad, grad_layout), first, first_column, ROWS, COLUMNS).to(tl.float32)
        row = first + tl.arange(0, ROWS)[:, None]
        total += block if scale is None else block * tl.load(scale + row, row < rows, other=0.0)
    column = first_column + tl.arange(0, COLUMNS)
    inside = column < grad_layout.columns
    tl.store(out + column, tl.load(out + column, inside) + tl.sum(total, 0), inside)
