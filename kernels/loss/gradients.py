"""The products of the logits' gradient with the weight and with `x`. Unlike cuBLAS, they read their size on the GPU."""

import triton
import triton.language as tl

from ..gemm import load_block, product, store_block, tile_origin
from ..numerics import narrow

PIECE_STEPS = tl.constexpr(16)  # Starting and storing a piece of a tile takes about as long as this many steps.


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


@triton.jit(do_not_specialize=["vocabulary", "usual_steps"])
def input_gradient_parts(
    grad: tl.tensor,
    grad_layout: tl.tuple,
    w: tl.tensor,
    w_layout: tl.tuple,
    count: tl.tensor,
    vocabulary: int,
    depth: int,
    usual_steps: int,
    parts: tl.tensor,
    ADD: tl.constexpr,
    TILE: tl.constexpr,
    PRECISION: tl.constexpr,
    FLATTEN: tl.constexpr,
) -> None:
    """Write or add `grad @ w` to `parts`, an fp32 tile for each piece of work: at most tiles + programs of them."""
    rows, me, programs = tl.load(count), tl.program_id(0), tl.num_programs(0)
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
        total = product((grad, grad_layout), (w, w_layout), first_row, first_column, first, taken, TILE, PRECISION)
        at = parts + slot.to(tl.int64) * TILE.rows * TILE.columns
        at += tl.arange(0, TILE.rows)[:, None] * TILE.columns + tl.arange(0, TILE.columns)[None, :]
        if ADD:
            tl.atomic_add(at, total, sem="relaxed")  # A slot has one writer. Unlike a load, this does not wait.
        else:
            tl.store(at, total)


@triton.jit(do_not_specialize=["usual_steps"])
def input_gradient_rows(
    parts: tl.tensor,
    count: tl.tensor,
    order: tl.tensor,
    scale: "tl.tensor | None",
    out: tl.tensor,
    depth: int,
    usual_steps: int,
    programs: int,
    TILE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Sum the parts of a strip of one tile, scale its rows, and put them back where they came from."""
    rows, tile = tl.load(count), tl.program_id(0) // (TILE.rows // ROWS)
    tiles = tl.cdiv(rows, TILE.rows) * tl.cdiv(depth, TILE.columns)
    if tile < tiles:
        shared, cuts, _, rounds = _sharing(tiles, usual_steps, programs)
        strip, lane = (
            tl.program_id(0) % (TILE.rows // ROWS) * ROWS + tl.arange(0, ROWS)[:, None],
            tl.arange(0, TILE.columns),
        )
        total = tl.full((ROWS, TILE.columns), 0.0, tl.float32)
        for part in range(tl.where(tile < tiles - shared, 1, cuts + tl.minimum(rounds, 1))):
            total += tl.load(
                parts + (tile + part * shared).to(tl.int64) * TILE.rows * TILE.columns + strip * TILE.columns + lane
            )
        first_row, first_column = tile_origin(tile, rows, depth, TILE)
        row, column = first_row + strip, first_column + lane[None, :]
        if scale is not None:
            total *= tl.load(scale + row, row < rows)
        at = tl.load(order + row, row < rows).to(tl.int64) * depth + column
        tl.store(out + at, narrow(total, out.dtype.element_ty), (row < rows) & (column < depth))


@triton.jit(do_not_specialize=["vocabulary"])
def weight_gradient_tiles(
    grad: tl.tensor,
    grad_layout: tl.tuple,
    x: tl.tensor,
    x_layout: tl.tuple,
    out: tl.tensor,
    out_layout: tl.tuple,
    count: tl.tensor,
    vocabulary: int,
    depth: int,
    scale: "tl.tensor | None",
    ADD: tl.constexpr,
    TILE: tl.constexpr,
    PRECISION: tl.constexpr,
    FLATTEN: tl.constexpr,
) -> None:
    """Write or add `scale * grad.T @ x` to `out`."""
    steps = tl.cdiv(tl.load(count), TILE.depth)
    tiles = tl.cdiv(vocabulary, TILE.rows) * tl.cdiv(depth, TILE.columns)
    if ADD:
        tiles = tl.where(steps > 0, tiles, 0)
    factor = 1.0 if scale is None else tl.load(scale)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=FLATTEN):
        first_row, first_column = tile_origin(tile, vocabulary, depth, TILE)
        total = product((grad, grad_layout), (x, x_layout), first_row, first_column, 0, steps, TILE, PRECISION)
        store_block((out, out_layout), first_row, first_column, total * factor, ADD)


@triton.jit
def bias_gradient(
    grad: tl.tensor,
    grad_layout: tl.tuple,
    count: tl.tensor,
    scale: "tl.tensor | None",
    out: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Add the sum of the scaled rows of `grad` to `out`."""
    rows, first_column = tl.load(count), tl.program_id(0) * COLUMNS
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, rows, ROWS):
        block = load_block((grad, grad_layout), first, first_column, ROWS, COLUMNS).to(tl.float32)
        row = first + tl.arange(0, ROWS)[:, None]
        total += block if scale is None else block * tl.load(scale + row, row < rows, other=0.0)
    column = first_column + tl.arange(0, COLUMNS)
    inside = column < grad_layout.columns
    tl.store(out + column, tl.load(out + column, inside) + tl.sum(total, 0), inside)
