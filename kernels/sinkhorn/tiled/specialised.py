"""A half-step or its adjoint on Hopper's tensor cores, which multiply while the threads take exponentials.

A program's rows are in two bands, whose points stay in registers. While one band's product with a tile is running, the
other's is summed. A tile's vectors are read once for both, since shared memory has little bandwidth to spare.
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
from .entries import Lines, load_halves, load_lines, load_numbers, summands
from .sides import READ, TERM, TOTAL, UNIT, WEIGHT, Loop, Side, address, scale_of, slot
from .sums import MERGED, Outlet, across, add, finish, part_of

LANES = gl.constexpr(4)  # that share a row of a product
VECTORS = gl.constexpr(len(Lines._fields))


class Stages(NamedTuple):
    """The other side's tiles in shared memory, and the addresses of its first."""

    points: Any
    vectors: Any
    point_sources: Any
    vector_sources: Any


@gluon.constexpr_function
def _product_layout(tile: Any) -> Any:
    return gl.NVMMADistributedLayout([3, 0], [tile.warps, 1], [16, tile.columns, 16])


@gluon.constexpr_function
def _by_rows(tile: Any, width: int, run: int) -> Any:
    """Each thread has a `run` of a row's entries."""
    return gl.BlockedLayout([1, run], [32 * run // width, width // run], [tile.warps, 1], [1, 0])


@gluon.jit
def _indices(ROWS: gl.constexpr, COLUMNS: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tuple:
    return gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))[:, None], gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))[
        None, :
    ]


@gluon.jit
def _stages(
    other: Side, matrix: gl.tensor, step: gl.tensor, ADJOINT: gl.constexpr, TILE: gl.constexpr, FORM: gl.constexpr
) -> Stages:
    SWIZZLED: gl.constexpr = gl.NVMMASharedLayout(min(2 * FORM.depth, 128), 16)
    SPREAD: gl.constexpr = gl.BlockedLayout([VECTORS * TILE.columns // 32 // TILE.warps], [32], [TILE.warps], [0])
    points = gl.allocate_shared_memory(gl.float16, [TILE.stages * FORM.halves, TILE.columns, FORM.depth], SWIZZLED)
    PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    vectors = gl.allocate_shared_memory(gl.float32, [TILE.stages, VECTORS * TILE.columns], PLAIN)
    lines, features = _indices(
        TILE.columns, FORM.depth, _by_rows(TILE, FORM.depth, min(8, FORM.depth * 2 // TILE.warps))
    )
    at = gl.arange(0, VECTORS * TILE.columns, SPREAD)
    which = at // TILE.columns
    slots = gl.where(
        which < 2, gl.where(which == 0, UNIT, TERM), gl.where(which == 2, TOTAL if ADJOINT else READ, WEIGHT)
    )
    sources = slot(other, matrix, slots, gl.where(which < 2, 0, step)) + at % TILE.columns
    return Stages(points, vectors, address(other.points, matrix, 0, 0) + lines * FORM.depth + features, sources)


@gluon.jit
def _fetch(
    stages: Stages, other: Side, stage: gl.tensor, tile: gl.tensor, TILE: gl.constexpr, FORM: gl.constexpr
) -> None:
    for half in gl.static_range(gl.constexpr(FORM.halves)):
        offset = (half * other.padded + tile * TILE.columns).to(gl.int64) * FORM.depth
        async_copy.async_copy_global_to_shared(
            stages.points.index(stage * FORM.halves + half), stages.point_sources + offset
        )
    async_copy.async_copy_global_to_shared(stages.vectors.index(stage), stages.vector_sources + tile * TILE.columns)
    async_copy.commit_group()


@gluon.jit
def _start_product(left: gl.tuple, stages: Stages, stage: gl.tensor, TILE: gl.constexpr) -> gl.tensor:
    """As `halves.multiply`."""
    total = gl.full((TILE.rows // 2, TILE.columns), 0.0, gl.float32, _product_layout(TILE))
    high = stages.points.index(stage * len(left)).permute((1, 0))
    if len(left) == 2:
        total = warpgroup_mma(left[1], high, total, use_acc=False, is_async=True)
        total = warpgroup_mma(left[0], stages.points.index(2 * stage + 1).permute((1, 0)), total, is_async=True)
    return warpgroup_mma(left[0], high, total, use_acc=len(left) == 2, is_async=True)


@gluon.jit
def _staged_lines(stages: Stages, stage: gl.tensor, TILE: gl.constexpr) -> Lines:
    rows = ()
    for i in gl.static_range(VECTORS):
        vector = stages.vectors.index(stage).slice(i * TILE.columns, TILE.columns)
        rows += (vector.load(gl.SliceLayout(0, _product_layout(TILE)))[None, :],)  # type: ignore[assignment]
    return Lines(rows[0], rows[1], rows[2], rows[3])  # type: ignore[misc]


@gluon.jit
def _by_thread(values: gl.tensor) -> gl.tensor:
    """A thread's entries of a row come to lie along the last axis."""
    ROWS: gl.constexpr = values.shape[0]
    EACH: gl.constexpr = values.shape[1] // LANES
    return values.reshape((ROWS, EACH // 2, LANES, 2)).permute((0, 2, 1, 3)).reshape((ROWS, LANES, EACH))


@gluon.jit
def _add_band(
    sums: gl.tuple, t: gl.tensor, mine: Lines, at: gl.tuple, ADJOINT: gl.constexpr, FORM: gl.constexpr
) -> gl.tuple:
    ONLINE: gl.constexpr = FORM.log and not ADJOINT
    theirs, real, scale, numbers = at
    values = gl.where(real, summands(t, mine, theirs, (scale, numbers), ADJOINT, FORM), -INF if ONLINE else 0.0)
    return add(sums[0], sums[1], (_by_thread(values),), ONLINE)  # type: ignore[no-any-return]


@gluon.jit
def _stacked(upper: gl.tensor, lower: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    ROWS: gl.constexpr = upper.shape[0]
    column = gl.join(upper.reshape((ROWS, 1)), lower.reshape((ROWS, 1))).permute((2, 0, 1)).reshape((2 * ROWS, 1))
    return gl.convert_layout(column, LAYOUT)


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
    BAND: gl.constexpr = TILE.rows // 2
    matrix, row, begin, end = part_of(own, other, parts, gl.program_id(0), TILE)
    kept, scale, numbers = step if ADJOINT else 0, scale_of(loop, step), load_numbers(loop, FORM)
    stages = _stages(other, matrix, kept, ADJOINT, TILE, FORM)
    for ahead in gl.static_range(gl.constexpr(TILE.stages)):
        _fetch(stages, other, ahead, gl.minimum(begin + ahead, end - 1), TILE, FORM)
    lines, features = _indices(BAND, FORM.depth, gl.DotOperandLayout(0, _product_layout(TILE), 2))
    upper = load_halves(own, matrix, row + lines, features, FORM)
    lower = load_halves(own, matrix, row + BAND + lines, features, FORM)
    rows, columns = _indices(BAND, TILE.columns, _product_layout(TILE))
    upper_lines = load_lines(own, matrix, row + rows, kept, False)
    lower_lines = load_lines(own, matrix, row + BAND + rows, kept, False)
    zeros = gl.sum(_by_thread(gl.full((BAND, TILE.columns), 0.0, gl.float32, _product_layout(TILE))), 2, keep_dims=True)
    upper_sums, lower_sums, stage = (zeros - INF, zeros), (zeros - INF, zeros), 0
    async_copy.wait_group(TILE.stages - 1)
    if TILE.variant & 2:
        fence_async_shared()
    upper_t = warpgroup_mma_wait(0, (_start_product(upper, stages, 0, TILE),))
    for tile in range(begin, end):
        running = _start_product(lower, stages, stage, TILE)
        real = columns < other.count - tile * TILE.columns if RAGGED else True
        at = _staged_lines(stages, stage, TILE), real, scale, numbers
        upper_sums = _add_band(upper_sums, upper_t, upper_lines, at, ADJOINT, FORM)
        lower_t, total = warpgroup_mma_wait(0, (running, upper_sums[1]))
        upper_sums = upper_sums[0], total
        async_copy.wait_group(TILE.stages - 2)
        if TILE.variant & 2:
            fence_async_shared()
        free, stage = stage, gl.where(stage == TILE.stages - 1, 0, stage + 1)
        if TILE.variant & 1:
            _fetch(stages, other, free, gl.minimum(tile + TILE.stages, end - 1), TILE, FORM)
        running = _start_product(upper, stages, stage, TILE)
        if not TILE.variant & 1:
            _fetch(stages, other, free, gl.minimum(tile + TILE.stages, end - 1), TILE, FORM)
        lower_sums = _add_band(lower_sums, lower_t, lower_lines, at, ADJOINT, FORM)
        upper_t, total = warpgroup_mma_wait(0, (running, lower_sums[1]))
        lower_sums = lower_sums[0], total
    async_copy.wait_group(0)
    LAYOUT: gl.constexpr = _by_rows(TILE, MERGED, MERGED)
    upper_top, upper_total = across(upper_sums[0], upper_sums[1], ONLINE)
    lower_top, lower_total = across(lower_sums[0], lower_sums[1], ONLINE)
    sums = _stacked(upper_top, lower_top, LAYOUT), _stacked(upper_total, lower_total, LAYOUT)
    block, merged = _indices(TILE.rows, MERGED, LAYOUT)
    finish(sums, own, loop, outlet, (matrix, step, parts, row + block, merged), ADJOINT, FORM)
