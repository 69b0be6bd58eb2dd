"""The Triton kernels that `logsumexp.py` launches: epilogues over tiles of logits that are never stored."""

import triton
import triton.language as tl

from .gemm import product, tile_origin
from .numerics import INF, LOG2_E, narrow, tanh


@triton.jit
def finite_or_zero(top: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(top) == INF, 0.0, top)


@triton.jit
def transform(
    z: tl.tensor, bias: "tl.tensor | None", softcap: "float | None", column: tl.tensor, columns: int
) -> tuple[tl.tensor, tl.tensor]:
    """The logits from a tile of the product, and their derivative by it."""
    slope = 1.0
    if bias is not None:
        z += tl.load(bias + column, column < columns, other=0.0).to(tl.float32)[None, :]
    if softcap is not None:
        t = tanh(z * (1 / softcap))
        z, slope = t * softcap, 1 - t * t
    return z, slope


@triton.jit
def select_column(z: tl.tensor, column: tl.tensor) -> tl.tensor:
    """`z[row, column[row]]`. Halving costs one select an entry; comparing every lane costs three and spills."""
    width: tl.constexpr = z.shape[1]
    if width > 8:
        low, high = z.reshape(z.shape[0], 2, width // 2).permute(0, 2, 1).split()
        return select_column(tl.where(column[:, None] & (width // 2) == 0, low, high), column)
    else:
        return tl.sum(tl.where(tl.arange(0, width)[None, :] == column[:, None] & (width - 1), z, 0.0), 1)


@triton.jit
def sum_of_exponentials(z: tl.tensor, shift: tl.tensor) -> tl.tensor:
    """Each row's `sum(exp(z - shift))`, with one fused multiply-add before each `exp2`."""
    # The rounding of `shift * scale` is undone afterwards. Where it would be too large for that, neighbouring
    # floats are 32 or more apart: only ties with the maximum count, under any scale near 1.
    scale = tl.where(tl.abs(shift) < 5e8, LOG2_E, 1.0)
    rounded = shift * scale
    total = tl.sum(tl.exp2(tl.fma(z, scale[:, None], -rounded[:, None])), 1)
    # An exact division by the maximum's own term keeps the sum at 1 or more, so that no loss is negative.
    return tl.div_rn(total, tl.exp2(tl.fma(shift, scale, -rounded)))


@triton.jit(do_not_specialize=["rows"])
def logsumexp_tiles(
    x: tl.tensor,
    x_layout: tl.tuple,
    w: tl.tensor,
    w_layout: tl.tuple,
    rows: int,
    columns: int,
    depth: int,
    bias: "tl.tensor | None",
    softcap: "float | None",
    index: "tl.tensor | None",
    picked: tl.tensor,
    partials: tl.tensor,
    RAGGED: tl.constexpr,
    TILE: tl.constexpr,
    PRECISION: tl.constexpr,
    TMA: tl.constexpr,
) -> None:
    """Write each tile's row maxima and sums to `partials`, [column tiles, 2, rows]. No two programs share an entry."""
    tiles = tl.cdiv(rows, TILE[0]) * tl.cdiv(columns, TILE[1])
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=TMA):
        first_row, first_column = tile_origin(tile, rows, columns, TILE)
        row, lane = first_row + tl.arange(0, TILE[0]), tl.arange(0, TILE[1])
        if index is not None:  # Loaded early, so that the product hides the wait.
            wanted = tl.load(index + row, row < rows, other=-1).to(tl.int32) - first_column
        z = product((x, x_layout), (w, w_layout), first_row, first_column, depth, TILE, PRECISION)
        z = transform(z, bias, softcap, first_column + lane, columns)[0]
        if index is not None:
            tl.store(picked + row, select_column(z, wanted), (wanted >= 0) & (wanted < TILE[1]))
        if RAGGED:
            z = tl.where(lane[None, :] < columns - first_column, z, -INF)
        top = tl.max(z, 1)
        total = sum_of_exponentials(z, finite_or_zero(top))
        slot = partials + first_column // TILE[1] * 2 * rows + row
        tl.store(slot, top, row < rows)
        tl.store(slot + rows, total, row < rows)


@triton.jit(do_not_specialize=["rows", "tiles", "columns"], debug=True)  # `debug` keeps the assertion.
def logsumexp_merge(
    partials: tl.tensor,
    index: "tl.tensor | None",
    top_out: tl.tensor,
    log_sum_out: tl.tensor,
    rows: int,
    tiles: int,
    columns: int,
    ROWS: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    """Reduce the partial statistics in a fixed order."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    if index is not None:
        wanted = tl.load(index + row, row < rows, other=0)
        tl.device_assert((wanted >= 0) & (wanted < columns), "inductor_ext: a target is outside the vocabulary")
    top, total = tl.full((ROWS,), -INF, tl.float32), tl.zeros((ROWS,), tl.float32)
    for first in range(0, tiles, TILES):
        tile = first + tl.arange(0, TILES)[:, None]
        slot, inside = partials + tile * 2 * rows + row[None, :], (tile < tiles) & (row[None, :] < rows)
        tops, totals = tl.load(slot, inside, other=-INF), tl.load(slot + rows, inside, other=0.0)
        new_top = tl.maximum(top, tl.max(tops, 0))
        shift = finite_or_zero(new_top)
        total = total * tl.exp(top - shift) + tl.sum(totals * tl.exp(tops - shift[None, :]), 0)
        top = new_top
    tl.store(top_out + row, finite_or_zero(top), row < rows)
    tl.store(log_sum_out + row, tl.log(total), row < rows)


@triton.jit(do_not_specialize=["rows", "columns", "offset"])
def logit_gradient_tiles(
    x: tl.tensor,
    x_layout: tl.tuple,
    w: tl.tensor,
    w_layout: tl.tuple,
    rows: int,
    columns: int,
    depth: int,
    bias: "tl.tensor | None",
    softcap: "float | None",
    index: "tl.tensor | None",
    offset: int,
    per_row: tl.tuple,
    out: tl.tensor,
    pitch: int,
    TILE: tl.constexpr,
    PRECISION: tl.constexpr,
    TMA: tl.constexpr,
) -> None:
    """Recompute the logits of the vocabulary slice that starts at `offset`; store the gradient of its product."""
    tops, log_sums, grad_log_sums, grad_picked = per_row
    tiles = tl.cdiv(rows, TILE[0]) * tl.cdiv(columns, TILE[1])
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=TMA):
        first_row, first_column = tile_origin(tile, rows, columns, TILE)
        row, lane = first_row + tl.arange(0, TILE[0]), tl.arange(0, TILE[1])
        z = product((x, x_layout), (w, w_layout), first_row, first_column, depth, TILE, PRECISION)
        z, slope = transform(z, bias, softcap, first_column + lane, columns)
        inside = row < rows
        z = z - tl.load(tops + row, inside)[:, None] - tl.load(log_sums + row, inside)[:, None]
        grad = tl.exp2(z * LOG2_E) * tl.load(grad_log_sums + row, inside)[:, None]
        if index is not None:
            wanted = tl.load(index + row, inside).to(tl.int32) - offset - first_column
            hit = lane[None, :] == wanted[:, None]
            grad = tl.where(hit, grad + tl.load(grad_picked + row, inside)[:, None], grad)
        if TMA:
            out.store([first_row, first_column], narrow(grad * slope, out.dtype))
        else:  # `pitch` is a whole number of tiles.
            at = row.to(tl.int64)[:, None] * pitch + first_column + lane[None, :]
            tl.store(out + at, narrow(grad * slope, out.dtype.element_ty), inside[:, None])
