"""A half-step or its adjoint on Hopper's tensor cores, which multiply while the threads take exponentials.

A program's points stay in registers. If they have room, its rows are in two bands: while one band's product with a tile
is running, the other's is summed, and a tile's vectors are read once for both.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from ...numerics import INF
from ..strided import address
from .entries import Lines, load_halves, load_lines, load_numbers, summands
from .sides import READ, TERM, TOTAL, UNIT, WEIGHT, Loop, Side, scale_of, slot
from .sums import MERGED, Outlet, across, add, finish, part_of

LANES = gl.constexpr(4)  # that share a row of a product
WARP_ROWS = gl.constexpr(16)  # of a product
VECTORS = gl.constexpr(len(Lines._fields))
_copy = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared  # its name in Triton 3.6


class Stages(NamedTuple):
    """The other side's tiles in shared memory, and the addresses of its first."""

    points: Any
    vectors: Any
    point_sources: Any
    vector_sources: Any


class Band(NamedTuple):
    points: Any
    lines: Lines


@gluon.constexpr_function
def _product_layout(tile: Any) -> Any:
    return gl.NVMMADistributedLayout([3, 0], [tile.warps, 1], [16, tile.columns, 16])


@gluon.constexpr_function
def _by_rows(tile: Any, width: int) -> Any:
    """Each thread has eight of a row's entries."""
    return gl.BlockedLayout([1, 8], [256 // width, width // 8], [tile.warps, 1], [1, 0])


@gluon.jit
def _indices(ROWS: gl.constexpr, COLUMNS: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tuple:
    rows, columns = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT)), gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))
    return rows[:, None], columns[None, :]


@gluon.jit
def _stages(
    other: Side, matrix: gl.tensor, step: gl.tensor, ADJOINT: gl.constexpr, TILE: gl.constexpr, FORM: gl.constexpr
) -> Stages:
    SWIZZLED: gl.constexpr = gl.NVMMASharedLayout(min(2 * FORM.depth, 128), 16)
    PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    SPREAD: gl.constexpr = gl.BlockedLayout([VECTORS * TILE.columns // 32 // TILE.warps], [32], [TILE.warps], [0])
    points = gl.allocate_shared_memory(gl.float16, [TILE.stages * FORM.halves, TILE.columns, FORM.depth], SWIZZLED)
    vectors = gl.allocate_shared_memory(gl.float32, [TILE.stages, VECTORS * TILE.columns], PLAIN)
    lines, features = _indices(TILE.columns, FORM.depth, _by_rows(TILE, FORM.depth))
    at = gl.arange(0, VECTORS * TILE.columns, SPREAD)
    field = at // TILE.columns  # of `Lines`
    of_step = gl.where(field == 2, TOTAL if ADJOINT else READ, WEIGHT)
    slots = gl.where(field < 2, gl.where(field == 0, UNIT, TERM), of_step)
    sources = slot(other, matrix, slots, gl.where(field < 2, 0, step)) + at % TILE.columns
    return Stages(points, vectors, address(other.points, matrix, 0, 0) + lines * FORM.depth + features, sources)


@gluon.jit
def _fetch(stages: Stages, other: Side, stage: gl.tensor, tile: gl.tensor, end: gl.tensor, FORM: gl.constexpr) -> None:
    """Beyond the `end`, the last tile is fetched again."""
    line = gl.minimum(tile, end - 1) * stages.point_sources.shape[0]
    for half in gl.static_range(gl.constexpr(FORM.halves)):
        sources = stages.point_sources + (half * other.padded + line).to(gl.int64) * FORM.depth
        _copy(stages.points.index(stage * FORM.halves + half), sources)
    _copy(stages.vectors.index(stage), stages.vector_sources + line)
    async_copy.commit_group()


@gluon.jit
def _wait_for_tile(LATER: gl.constexpr) -> None:
    async_copy.wait_group(LATER)
    fence_async_shared()


@gluon.jit
def _start_product(left: gl.tuple, stages: Stages, stage: gl.tensor, TILE: gl.constexpr) -> gl.tensor:
    """As `halves.multiply`."""
    total = gl.full((left[0].shape[0], TILE.columns), 0.0, gl.float32, _product_layout(TILE))
    high = stages.points.index(stage * len(left)).permute((1, 0))
    if len(left) == 2:
        total = warpgroup_mma(left[1], high, total, use_acc=False, is_async=True)
        total = warpgroup_mma(left[0], stages.points.index(2 * stage + 1).permute((1, 0)), total, is_async=True)
    return warpgroup_mma(left[0], high, total, use_acc=len(left) == 2, is_async=True)


@gluon.jit
def _columns(stages: Stages, stage: gl.tensor, count: gl.tensor, RAGGED: gl.constexpr, TILE: gl.constexpr) -> gl.tuple:
    """A tile's `Lines`, and which are among the `count` that remain."""
    LAYOUT: gl.constexpr = gl.SliceLayout(0, _product_layout(TILE))
    rows = ()
    for i in gl.static_range(VECTORS):
        rows += (stages.vectors.index(stage).slice(i * TILE.columns, TILE.columns).load(LAYOUT)[None, :],)  # type: ignore[assignment]
    real = gl.arange(0, TILE.columns, LAYOUT)[None, :] < (count if RAGGED else TILE.columns)
    return Lines(rows[0], rows[1], rows[2], rows[3]), real  # type: ignore[misc]


@gluon.jit
def _band(
    own: Side, matrix: gl.tensor, row: gl.tensor, step: gl.tensor, TILE: gl.constexpr, FORM: gl.constexpr
) -> Band:
    lines, features = _indices(WARP_ROWS * TILE.warps, FORM.depth, gl.DotOperandLayout(0, _product_layout(TILE), 2))
    rows = row + gl.arange(0, WARP_ROWS * TILE.warps, gl.SliceLayout(1, _product_layout(TILE)))[:, None]
    return Band(load_halves(own, matrix, row + lines, features, FORM), load_lines(own, matrix, rows, step, False))


@gluon.jit
def _by_thread(values: gl.tensor) -> gl.tensor:
    """A thread's entries of a row come to lie along the last axis."""
    ROWS: gl.constexpr = values.shape[0]
    EACH: gl.constexpr = values.shape[1] // LANES
    return values.reshape((ROWS, EACH // 2, LANES, 2)).permute((0, 2, 1, 3)).reshape((ROWS, LANES, EACH))


@gluon.jit
def _add_band(
    sums: gl.tuple, t: gl.tensor, band: Band, at: gl.tuple, ADJOINT: gl.constexpr, FORM: gl.constexpr
) -> gl.tuple:
    ONLINE: gl.constexpr = FORM.log and not ADJOINT
    columns, numbers = at
    values = gl.where(columns[1], summands(t, band.lines, columns[0], numbers, ADJOINT, FORM), -INF if ONLINE else 0.0)
    return add(sums[0], sums[1], (_by_thread(values),), ONLINE)  # type: ignore[no-any-return]


@gluon.jit
def _wait_after(sums: gl.tuple, running: gl.tensor) -> gl.tuple:
    """The sums pass through the wait, so that Triton computes them while the product runs."""
    t, total = warpgroup_mma_wait(0, (running, sums[1]))
    return (sums[0], total), t


@gluon.jit
def _stacked(upper: gl.tensor, lower: gl.tensor) -> gl.tensor:
    ROWS: gl.constexpr = upper.shape[0]
    return gl.join(upper.reshape((ROWS, 1)), lower.reshape((ROWS, 1))).permute((2, 0, 1))


@gluon.jit(do_not_specialize=["step", "parts"])
def sinkhorn_half_step_specialised(
    own: Side,
    other: Side,
    loop: Loop,
    outlet: Outlet,
    step: int,
    parts: int,
    ADJOINT: gl.constexpr,
    RAGGED: gl.constexpr,
    TILE: gl.constexpr,
    FORM: gl.constexpr,
) -> None:
    own, other, outlet = own, other, outlet  # Else Triton 3.6 loses the constants in nested tuples.
    ONLINE: gl.constexpr = FORM.log and not ADJOINT
    BAND: gl.constexpr = WARP_ROWS * TILE.warps
    matrix, row, begin, end = part_of(own, other, parts, gl.program_id(0), TILE)
    kept, numbers = step if ADJOINT else 0, (scale_of(loop, step), load_numbers(loop, FORM))
    stages, stage = _stages(other, matrix, kept, ADJOINT, TILE, FORM), 0
    for ahead in gl.static_range(gl.constexpr(TILE.stages)):
        _fetch(stages, other, ahead, begin + ahead, end, FORM)
    zeros = gl.sum(_by_thread(gl.full((BAND, TILE.columns), 0.0, gl.float32, _product_layout(TILE))), 2, keep_dims=True)
    upper, sums = _band(own, matrix, row, kept, TILE, FORM), (zeros - INF, zeros)
    if TILE.rows == BAND:
        for tile in range(begin, end):
            _wait_for_tile(TILE.stages - 1)
            t = warpgroup_mma_wait(0, (_start_product(upper.points, stages, stage, TILE),))
            at = _columns(stages, stage, other.size - tile * TILE.columns, RAGGED, TILE), numbers
            sums = _add_band(sums, t, upper, at, ADJOINT, FORM)
            _fetch(stages, other, stage, tile + TILE.stages, end, FORM)
            stage = gl.where(stage == TILE.stages - 1, 0, stage + 1)
        top, total = across(sums[0], sums[1], ONLINE)
    else:
        lower, lower_sums = _band(own, matrix, row + BAND, kept, TILE, FORM), sums
        _wait_for_tile(TILE.stages - 1)
        t = warpgroup_mma_wait(0, (_start_product(upper.points, stages, 0, TILE),))
        for tile in range(begin, end):
            running = _start_product(lower.points, stages, stage, TILE)
            at = _columns(stages, stage, other.size - tile * TILE.columns, RAGGED, TILE), numbers
            sums, t = _wait_after(_add_band(sums, t, upper, at, ADJOINT, FORM), running)
            _wait_for_tile(TILE.stages - 2)
            free, stage = stage, gl.where(stage == TILE.stages - 1, 0, stage + 1)
            running = _start_product(upper.points, stages, stage, TILE)
            _fetch(stages, other, free, tile + TILE.stages, end, FORM)
            lower_sums, t = _wait_after(_add_band(lower_sums, t, lower, at, ADJOINT, FORM), running)
        above, below = across(sums[0], sums[1], ONLINE), across(lower_sums[0], lower_sums[1], ONLINE)
        top, total = _stacked(above[0], below[0]), _stacked(above[1], below[1])
    async_copy.wait_group(0)
    LAYOUT: gl.constexpr = _by_rows(TILE, MERGED)
    top = gl.convert_layout(top.reshape((TILE.rows, 1)), LAYOUT)
    total = gl.convert_layout(total.reshape((TILE.rows, 1)), LAYOUT)
    rows, merged = _indices(TILE.rows, MERGED, LAYOUT)
    finish((top, total), own, loop, outlet, (matrix, step, parts, row + rows, merged), ADJOINT, FORM)
