"""What a kernel asks of the GEMM body, and how the tiles of that are dealt out to the programs.

Triton turns the constants in a tuple into tensors when it is assigned or returned. A job is therefore only passed on.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .groups import group_at, listed

GROUP = tl.constexpr(16)  # row tiles that sweep the columns together, so that both operands are reused from L2
PIECE_STEPS = tl.constexpr(16)  # Starting and storing a piece of a tile takes about as long as this many steps.


class Extent(NamedTuple):
    """Of a product. The sizes may be computed on the GPU."""

    rows: Any
    columns: Any  # of each `b`
    depth: Any
    usual_steps: Any = None  # If given, the last wave is cut along the depth, as suits so many steps.
    row_tiles: Any = None  # from `list_tiles`, if groups share out the rows
    depth_groups: Any = None  # if they share out the depth


class Epilogue(NamedTuple):
    """Three functions, which run in either form of the body. They see a block: some or all of a tile's rows."""

    prepare: Any  # (rows, sizes, given) -> a tuple. It loads what each row needs, and the product hides the wait.
    adjust: Any  # (strips, place, given) -> strips. It does what must precede the rounding.
    rounding: Any  # a dtype. The strips reach `finish` in fp32 all the same.
    finish: Any  # (strips, inputs, outputs, place, given). There is a strip for each `b`.
    strip: Any  # columns. Narrow ones need fewer registers.


class Addend(NamedTuple):
    """A further product in a job's sum. Each operand lies by rows or by columns as the job's own does."""

    a: Any
    bs: Any
    depth: Any


class Job(NamedTuple):
    """`a @ b.T` for one or two `bs`, which share a tile's columns. With none, `a` is the product already."""

    a: Any
    bs: Any
    extent: Extent
    epilogue: Epilogue
    given: Any  # the kernel's arguments
    sizes: Any  # what else the epilogue needs to know
    inputs: Any  # matrices of the product's shape, whose strips the epilogue is handed in fp32
    outputs: Any  # matrices, to each of which it stores every strip of a tile, or none
    addends: Any  # Their steps follow those of each piece, so a job that has any is never cut.


class Cut(NamedTuple):
    """How a piece belongs to its tile."""

    tile: Any
    slot: Any  # a number that no other piece has: the tile's own, plus `distance` for each earlier piece of the tile
    distance: Any
    count: Any  # of the tile's pieces
    uncut: Any  # how many tiles come before the last wave


class Piece(NamedTuple):
    """A tile, or some of its steps along the depth."""

    row: Any
    column: Any
    first: Any
    steps: Any
    real: Any  # The last program of a cluster repeats its neighbour's tile if there is none left for it.
    cut: Cut
    group: Any  # if the job has groups


class Place(NamedTuple):
    """Of a block, or a strip of one."""

    row: Any
    column: Any
    piece: Piece
    sizes: Any
    prepared: Any


@triton.jit
def place_of(block: Place, columns: int) -> Place:
    """Of the strip that starts so many columns into a block."""
    return Place(block.row, block.column + columns, block.piece, block.sizes, block.prepared)


@triton.jit
def nothing_to_prepare(rows: tl.tensor, sizes: tl.tuple, given: tl.tuple) -> tl.tuple:
    return (0,)


@triton.jit
def unchanged(strips: tl.tuple, place: Place, given: tl.tuple) -> tl.tuple:
    return strips


@triton.constexpr_function
def tile_width(columns: int, bs: int) -> int:
    """For each `b`."""
    return columns // max(bs, 1)


@triton.constexpr_function
def defers(rounding: Any, rows: int, block: int) -> bool:
    """Whether an epilogue can wait for the next product. The spare registers hold half a tile in 16 bits."""
    return bool(rounding.primitive_bitwidth == 16 and block < rows)


@triton.jit
def _tiles(job: Job, FORM: tl.constexpr) -> tl.tuple:
    """Down, and across."""
    down = tl.cdiv(job.extent.rows, FORM.rows) if job.extent.row_tiles is None else tl.load(job.extent.row_tiles)
    return down, tl.cdiv(job.extent.columns, tile_width(FORM.columns, len(job.bs)))


@triton.jit
def _origin(job: Job, tile: tl.tensor, down: tl.tensor, FORM: tl.constexpr) -> tl.tuple:
    """Neighbours mostly share their larger operand."""
    across = _tiles(job, FORM)[1]
    if FORM.rows > FORM.columns:
        row, column = tile // across, tile % across
    else:
        first, within = tile // (GROUP * across) * GROUP, tile % (GROUP * across)
        height = tl.minimum(down - first, GROUP)
        row, column = first + within % height, within // height
    return row * FORM.rows, column * tile_width(FORM.columns, len(job.bs))


@triton.jit
def _sharing(units: tl.tensor, steps: int, clusters: int) -> tl.tuple:
    """How the last, partial wave of tiles is spread over all clusters, since one tile may take milliseconds.

    Each of its tiles is cut along the depth into `cuts` equal parts, one for each of as many clusters, and a shorter
    tail. The clusters left over take the tails in `rounds`, unless there would be too many for that to pay. Programs
    thus stay in step and share operands through L2.
    """
    shared = units % clusters
    cuts = clusters // tl.maximum(shared, 1)
    spare = clusters - cuts * shared
    rounds = tl.cdiv(shared, tl.maximum(spare, 1))
    return shared, cuts, spare, tl.where((spare > 0) & (rounds * cuts * PIECE_STEPS * 2 <= steps), rounds, 0)


@triton.jit
def _units(job: Job, FORM: tl.constexpr) -> tl.tuple:
    """A unit is a tile for each program of a cluster. Returns their number, this cluster's, and the clusters'."""
    down, across = _tiles(job, FORM)
    units = tl.cdiv(down * across, FORM.cluster)
    if job.extent.depth_groups is not None:
        units *= job.extent.depth_groups.count
    return units, tl.program_id(0) // FORM.cluster, tl.num_programs(0) // FORM.cluster


@triton.jit
def turns_of(job: Job, FORM: tl.constexpr) -> tl.tensor:
    """How many pieces this program takes."""
    units, me, clusters = _units(job, FORM)
    if job.extent.usual_steps is None:
        turns = tl.cdiv(units - me, clusters)
    else:
        shared, cuts, spare, rounds = _sharing(units, job.extent.usual_steps, clusters)
        helper = me - cuts * shared
        tails = tl.minimum(tl.cdiv(tl.maximum(shared - helper, 0), tl.maximum(spare, 1)), rounds)
        turns = units // clusters + tl.where(helper < 0, 1, tails)
    return turns


@triton.jit
def piece_of(job: Job, turn: tl.tensor, rank: tl.tensor, FORM: tl.constexpr) -> Piece:
    """For the program of that `rank` in this one's cluster. All of them take the same steps."""
    down, across = _tiles(job, FORM)
    units, me, clusters = _units(job, FORM)
    steps, slot = tl.cdiv(job.extent.depth, FORM.depth), turn * clusters + me
    unit, first, shared, count = slot, 0, 0, 1
    if job.extent.usual_steps is not None:
        shared, cuts, spare, rounds = _sharing(units, job.extent.usual_steps, clusters)
        length = tl.cdiv(steps * rounds + (rounds - 1) * PIECE_STEPS, cuts * rounds + 1)
        length = tl.where(rounds > 0, length, tl.cdiv(steps, cuts))
        is_cut, within = turn >= units // clusters, me + (turn - units // clusters) * spare
        slot = tl.where(is_cut, units - shared + within, slot)
        unit = tl.where(is_cut, units - shared + within % tl.maximum(shared, 1), slot)
        first = tl.where(is_cut, within // tl.maximum(shared, 1) * length, 0)
        steps = tl.where(is_cut, tl.maximum(tl.minimum(length, steps - first), 0), steps)
        count = tl.where(is_cut, cuts + tl.minimum(rounds, 1), 1)
    SIZE: tl.constexpr = FORM.cluster
    tile, slot, uncut = unit * SIZE + rank, slot * SIZE + rank, (units - shared) * SIZE
    cut, tiles = Cut(tile, slot, shared * SIZE, count, uncut), down * across
    if job.extent.row_tiles is None and job.extent.depth_groups is None:
        group = ()
        row, column = _origin(job, tl.minimum(tile, tiles - 1), down, FORM)
    elif job.extent.row_tiles is None:
        each = tl.cdiv(tiles, SIZE) * SIZE
        group, tile = group_at(job.extent.depth_groups, tile // each, job.extent.depth), tile % each
        row, column = _origin(job, tl.minimum(tile, tiles - 1), down, FORM)
        steps = tl.cdiv(group.end - group.start, FORM.depth)  # type: ignore[attr-defined]
    else:
        group, above = listed(job.extent.row_tiles, tl.minimum(tile, tiles - 1) // across)
        down = tl.cdiv(group.end - group.start, FORM.rows)  # type: ignore[attr-defined]
        row, column = _origin(job, tl.minimum(tile, tiles - 1) - above * across, down, FORM)
        row += group.start  # type: ignore[attr-defined]
    return Piece(row, column, first, steps, tile < tiles, cut, group)


@triton.jit
def start_of(job: Job, piece: Piece, FORM: tl.constexpr) -> tl.tensor:
    """Along the depth."""
    start = piece.first * FORM.depth
    if job.extent.depth_groups is not None:
        start += piece.group.start
    return start
