"""The gate as an epilogue: of the up projections, and of the GEMM for the down projection's input gradient."""

import triton
import triton.language as tl

from ..formula.evaluation import in_triton
from ..gemm import load_block, per_column, product, products, store_block, strips, tile_origin
from .fragments import fetch, restore, save
from .spec import SUMMED_ROWS

_SUMMED_ROWS = tl.constexpr(SUMMED_ROWS)


@triton.jit
def _vectors(
    vectors: "tl.tensor | None", first: int, STRIP: tl.constexpr, WIDTH: tl.constexpr, COUNT: tl.constexpr
) -> tl.tuple:
    values = ()
    for i in tl.static_range(COUNT):
        values += (per_column(vectors + i * WIDTH, first, WIDTH, STRIP),)  # type: ignore[assignment,operator]
    return values


@triton.jit(do_not_specialize=["rows"])
def gate_tiles(
    x: tl.tensor,
    x_layout: tl.tuple,
    w: tl.tensor,
    w_layout: tl.tuple,
    other: "tl.tensor | None",
    other_layout: tl.tuple,
    hidden: tl.tensor,
    hidden_layout: tl.tuple,
    saved: "tl.tensor | None",
    biases: tl.tuple,
    vectors: "tl.tensor | None",
    rows: int,
    depth: int,
    PROGRAM: tl.constexpr,
    HALF: tl.constexpr,
    SHAPE: tl.constexpr,
    VECTORS: tl.constexpr,
    BIAS_STEP: tl.constexpr,
    SWAPPED: tl.constexpr,
    STRIP: tl.constexpr,
    TILE: tl.constexpr,
    PRECISION: tl.constexpr,
    FLATTEN: tl.constexpr,
) -> None:
    """`b`'s weight is `other`, or else the second of the stack `w`; if `SWAPPED`, the first."""
    WIDTH: tl.constexpr = SHAPE.width
    OPERANDS: tl.constexpr = SHAPE.operands
    COUNT: tl.constexpr = TILE.columns // OPERANDS // STRIP
    tiles = tl.cdiv(rows, TILE.rows) * tl.cdiv(OPERANDS * WIDTH, TILE.columns)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=FLATTEN):
        row, left = tile_origin(tile, rows, OPERANDS * WIDTH, TILE)
        left //= OPERANDS
        weights = ((w, w_layout),) if other is None else ((w, w_layout), (other, other_layout))
        totals = products((x, x_layout), weights, row, left, 0, tl.cdiv(depth, TILE.depth), TILE, PRECISION)
        parts = strips(totals[0], STRIP) if other is None else strips(totals[0], STRIP) + strips(totals[1], STRIP)
        for i in tl.static_range(COUNT):
            column, operands = left + i * STRIP, ()
            for j in tl.static_range(OPERANDS):
                operand = parts[(j ^ SWAPPED) * COUNT + i]
                if biases[j] is not None:
                    operand += per_column(biases[j], column, WIDTH, STRIP, BIAS_STEP)
                if saved is not None:
                    save(saved, (row, column, j), operand, SHAPE)
                operands += (operand,)  # type: ignore[assignment]
            result = in_triton(PROGRAM, operands + _vectors(vectors, column, STRIP, WIDTH, VECTORS), HALF)[0]
            store_block((hidden, hidden_layout), row, column, result.broadcast_to(TILE.rows, STRIP), False)


@triton.jit
def _fetch_strips(
    saved: tl.tensor,
    row: int,
    column: int,
    COUNT: tl.constexpr,
    ROWS: tl.constexpr,
    STRIP: tl.constexpr,
    SHAPE: tl.constexpr,
) -> tl.tuple:
    OPERANDS: tl.constexpr = SHAPE.operands
    words = ()
    for i in tl.static_range(COUNT * OPERANDS):
        place = row, column + i // OPERANDS * STRIP, i % OPERANDS
        words += (fetch(saved, place, ROWS, STRIP, SHAPE),)  # type: ignore[assignment]
    return words


@triton.jit
def _store_sums(sums: tl.tensor, place: tl.tuple, grad: tl.tensor, WIDTH: tl.constexpr, PITCH: tl.constexpr) -> None:
    row, column, rows = place
    GROUPS: tl.constexpr = grad.shape[0] // _SUMMED_ROWS
    grad = tl.where((tl.arange(0, grad.shape[0]) < rows - row)[:, None], grad, 0.0)
    total = tl.sum(grad.reshape(GROUPS, _SUMMED_ROWS, grad.shape[1]), 1)
    group, column = row // _SUMMED_ROWS + tl.arange(0, GROUPS)[:, None], column + tl.arange(0, grad.shape[1])[None, :]
    tl.store(sums + group.to(tl.int64) * PITCH + column, total, (group * _SUMMED_ROWS < rows) & (column < WIDTH))


@triton.jit
def _store_gradients(
    outputs: tl.tuple, place: tl.tuple, results: tl.tuple, SHAPE: tl.constexpr, INTERLEAVED: tl.constexpr
) -> None:
    """`results` are the gate's value, and then each variable's gradient."""
    packed, hidden, sums = outputs
    row, column, rows = place
    WIDTH: tl.constexpr = SHAPE.width
    OPERANDS: tl.constexpr = SHAPE.operands
    if hidden is not None:
        store_block((hidden, (rows, WIDTH, WIDTH, 1)), row, column, results[0], False)
    if INTERLEAVED:
        both = tl.interleave(results[1], results[2])
        store_block((packed, (rows, 2 * WIDTH, 2 * WIDTH, 1)), row, 2 * column, both, False)
    else:
        for j in tl.static_range(OPERANDS):
            store_block((packed + j * WIDTH, (rows, WIDTH, OPERANDS * WIDTH, 1)), row, column, results[1 + j], False)
    if sums is not None:
        for j in tl.static_range(len(results) - 1):
            _store_sums(sums + j * WIDTH, place, results[1 + j], WIDTH, (len(results) - 1) * WIDTH)


@triton.jit(do_not_specialize=["rows"])
def gate_gradient_tiles(
    grad: tl.tensor,
    grad_layout: tl.tuple,
    w: "tl.tensor | None",
    w_layout: tl.tuple,
    saved: tl.tensor,
    vectors: "tl.tensor | None",
    outputs: tl.tuple,
    rows: int,
    depth: int,
    PROGRAM: tl.constexpr,
    HALF: tl.constexpr,
    SHAPE: tl.constexpr,
    VECTORS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    AHEAD: tl.constexpr,
    STRIP: tl.constexpr,
    TILE: tl.constexpr,
    PRECISION: tl.constexpr,
    FLATTEN: tl.constexpr,
) -> None:
    """Without `w`, `grad` is that of `hidden` already. The saved operands are read `AHEAD` strips before their turn."""
    WIDTH: tl.constexpr = SHAPE.width
    OPERANDS: tl.constexpr = SHAPE.operands
    tiles = tl.cdiv(rows, TILE.rows) * tl.cdiv(WIDTH, TILE.columns)
    row, left = tile_origin(tl.program_id(0), rows, WIDTH, TILE)
    early = _fetch_strips(saved, row, left, AHEAD, TILE.rows, STRIP, SHAPE)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=FLATTEN):
        row, left = tile_origin(tile, rows, WIDTH, TILE)
        if w is None:
            total = load_block((grad, grad_layout), row, left, TILE.rows, TILE.columns).to(tl.float32)
        else:
            total = product(
                (grad, grad_layout), (w, w_layout), row, left, 0, tl.cdiv(depth, TILE.depth), TILE, PRECISION
            )
        parts, words = strips(total, STRIP), early
        for i in tl.static_range(len(parts)):
            column, variables, results = left + i * STRIP, (), ()
            if i + AHEAD < len(parts):
                words += _fetch_strips(saved, row, column + AHEAD * STRIP, 1, TILE.rows, STRIP, SHAPE)
            for j in tl.static_range(OPERANDS):
                operand = restore(words[i * OPERANDS + j], saved.dtype.element_ty, TILE.rows, STRIP, SHAPE.warps)
                variables += (operand,)  # type: ignore[assignment]
            variables += _vectors(vectors, column, STRIP, WIDTH, VECTORS) + (parts[i],)  # noqa: RUF005
            values = in_triton(PROGRAM, variables, HALF)
            for j in tl.static_range(len(values)):
                results += (values[j].broadcast_to(TILE.rows, STRIP),)  # type: ignore[assignment]
            _store_gradients(outputs, (row, column, rows), results, SHAPE, INTERLEAVED)
        # Here, and not before the product, where the compiler would pipeline the loads and run out of registers.
        next_row, next_left = tile_origin(tl.minimum(tile + tl.num_programs(0), tiles - 1), rows, WIDTH, TILE)
        early = _fetch_strips(saved, next_row, next_left, AHEAD, TILE.rows, STRIP, SHAPE)
