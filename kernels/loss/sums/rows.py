"""The kernel that follows a `schedule.Schedule`. A program sweeps whole rows, and leaves their gradients in place."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...formula.evaluation import in_triton
from ...gemm.blocks import load_entries, spread
from ...numerics import INF, finite_or_zero, narrow
from ..table import Table, active_rows, entries_of, padded
from .schedule import Stage

VECTOR = tl.constexpr(8)  # neighbouring entries, which one thread reduces before it touches its running results
NO_COLUMN = tl.constexpr(2**31 - 1)


class Entries(NamedTuple):
    """Where a row's entries are. The first three are tuples."""

    products: Any  # `Pitched`, with the chunk's rows
    tiles: Any  # `Strided`
    by_column: Any
    columns: Any


class Known(NamedTuple):
    """Tuples, in the order of the programs' variables."""

    scalars: Any
    by_row: Any  # by the rows' original numbers
    statistics: Any  # by their places in the chunk


class Picks(NamedTuple):
    columns: Any
    operands: Any  # a tuple
    shown: Any
    slots: Any


class Rows(NamedTuple):
    """A program's. Each has the shape [rows, 1]."""

    place: Any  # in the chunk
    live: Any
    stored: Any  # The weight's GEMM reads whole blocks of rows, so those past the count get zeros.
    in_tiles: Any  # a tuple


def stages_text(stages: Sequence[Stage]) -> str:
    """Triton cannot take nested tuples as constants."""
    return "|".join(
        f"{'picks' if it.over_picks else 'writes' if it.writes else 'reads'} {' '.join(it.kinds)}:{it.program}"
        for it in stages
    )


@triton.constexpr_function
def _stage_count(stages: str) -> int:
    return stages.count(":")


@triton.constexpr_function
def _stage(stages: str, at: int) -> str:
    return stages.split("|")[at]


@triton.constexpr_function
def _reductions_in(stage: str) -> int:
    return len(stage.split(":")[0].split()) - 1


@triton.constexpr_function
def _word(stage: str, at: int) -> str:
    return stage.split(":")[0].split()[at]


@triton.constexpr_function
def _program(stage: str) -> str:
    return stage.split(":")[1]


@triton.jit
def _load(entries: Entries, rows: Rows, column: tl.tensor) -> tl.tuple:
    """What a stage does not use, the compiler does not load. A product's padding keeps its vectors whole."""
    values = ()
    for i in tl.static_range(len(entries.products)):
        data, pitch = entries.products[i]
        values += (tl.load(data + rows.place * pitch + column, rows.live & (column < pitch)).to(tl.float32),)  # type: ignore[assignment]
    for i in tl.static_range(len(entries.tiles)):
        values += (load_entries(entries.tiles[i], (), rows.in_tiles[i], column).to(tl.float32),)  # type: ignore[assignment]
    for i in tl.static_range(len(entries.by_column)):
        values += (tl.load(entries.by_column[i] + column, column < entries.columns),)  # type: ignore[assignment]
    return values


@triton.jit
def _in_vectors(block: tl.tensor) -> tl.tensor:
    return block.reshape(block.shape[0], block.shape[1] // VECTOR, VECTOR)


@triton.jit
def _start(STAGE: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    """For each reduction, a pair of running results for each vector of a block."""
    states = ()
    for i in tl.static_range(_reductions_in(STAGE)):
        top = tl.full((ROWS, WIDTH // VECTOR), -INF, tl.float32)
        if _word(STAGE, i + 1) == "max":
            states += ((top, tl.zeros(top.shape, tl.int32)),)  # type: ignore[assignment]
        else:
            states += ((top, tl.zeros(top.shape, tl.float32)),)  # type: ignore[assignment]
    return states


@triton.jit
def _best(values: tl.tensor, columns: tl.tensor, AXIS: tl.constexpr) -> tl.tuple:
    """As in eager, a NaN counts as the largest value, and the first of equals wins."""
    top, first_nan = tl.max(values, AXIS, keep_dims=True), tl.min(tl.where(values != values, columns, NO_COLUMN), AXIS)
    first, has_nan = tl.min(tl.where(values == top, columns, NO_COLUMN), AXIS), first_nan != NO_COLUMN
    return tl.where(has_nan, float("nan"), tl.max(top, AXIS)), tl.where(has_nan, first_nan, first)


@triton.jit
def _take_in(KIND: tl.constexpr, state: tl.tuple, values: tl.tensor, column: tl.tensor) -> tl.tuple:
    top, total = state
    if KIND == "sum":
        total += tl.sum(_in_vectors(values), 2)
    elif KIND == "logsumexp":
        new_top = tl.maximum(top, tl.max(_in_vectors(values), 2))
        shift = finite_or_zero(new_top)
        total = total * tl.exp(top - shift) + tl.sum(tl.exp(_in_vectors(values) - shift[:, :, None]), 2)
        top = new_top
    else:
        own, at = _best(_in_vectors(values), _in_vectors(spread(column, values)), 2)
        wins = (own >= top) | (own != own)  # These columns lie before those that were taken in.
        top, total = tl.where(wins, own, top), tl.where(wins, at, total)
    return top, total


@triton.jit
def _take_all_in(
    STAGE: tl.constexpr, states: tl.tuple, values: tl.tuple, column: tl.tensor, real: tl.tensor
) -> tl.tuple:
    new = ()
    for i in tl.static_range(_reductions_in(STAGE)):
        own = tl.where(real, values[i], 0.0 if _word(STAGE, i + 1) == "sum" else -INF)
        new += (_take_in(_word(STAGE, i + 1), states[i], own, column),)  # type: ignore[assignment]
    return new


@triton.jit
def _results(STAGE: tl.constexpr, states: tl.tuple) -> tl.tuple:
    results = ()
    for i in tl.static_range(_reductions_in(STAGE)):
        tops, totals = states[i]
        if _word(STAGE, i + 1) == "sum":
            total = tl.sum(totals, 1)
            top = tl.zeros(total.shape, tl.float32)
        elif _word(STAGE, i + 1) == "logsumexp":
            top = tl.max(tops, 1)
            total = tl.log(tl.sum(totals * tl.exp(tops - finite_or_zero(top)[:, None]), 1))
            top = tl.where(total == total, top, total)
        else:
            top, total = _best(tops, totals, 1)
        results += (top[:, None], total.to(tl.float32)[:, None])  # type: ignore[assignment]
    return results


@triton.jit
def _store(product: tl.tuple, rows: Rows, column: tl.tensor, grad: tl.tensor, mask: tl.tensor) -> None:
    grad = narrow(tl.where(rows.live & mask, grad, 0.0), product.data.dtype.element_ty)
    tl.store(product.data + rows.place * product.pitch + column, grad, rows.stored & mask)


@triton.jit
def _sweep(
    STAGE: tl.constexpr,
    entries: Entries,
    trained: tl.tuple,
    rows: Rows,
    known: tl.tuple,
    WIDTH: tl.constexpr,
    HALF: tl.constexpr,
) -> tl.tuple:
    states = _start(STAGE, rows.place.shape[0], WIDTH)
    blocks = tl.cdiv(entries.columns, WIDTH)
    for block in range(
        blocks
    ):  # The cache has the last columns from the GEMM before, and keeps the first for the next.
        column = (blocks - 1 - block) * WIDTH + tl.arange(0, WIDTH)[None, :]
        values = in_triton(_program(STAGE), _load(entries, rows, column) + known, HALF)
        if _word(STAGE, 0) == "writes":
            for i in tl.static_range(len(trained)):
                _store(trained[i], rows, column, values[_reductions_in(STAGE) + i], column < trained[i].pitch)
        states = _take_all_in(STAGE, states, values, column, rows.live & (column < entries.columns))
    return _results(STAGE, states)


@triton.jit
def _correct(product: tl.tuple, rows: Rows, column: tl.tensor, dense: tl.tensor, sparse: tl.tensor, slots: int) -> None:
    """A picked column's gradient is summed in fp32, as its parts nearly cancel where the model is sure and right."""
    slot = tl.arange(0, column.shape[1])[None, :]
    total = spread(dense, column.to(tl.float32))
    for at in range(slots):  # Several slots may have one column.
        its_column = tl.sum(tl.where(slot == at, column, 0), 1, keep_dims=True)
        its_part = tl.sum(tl.where(slot == at, spread(sparse, total), 0.0), 1, keep_dims=True)
        total += tl.where(column == its_column, its_part, 0.0)
    _store(product, rows, column, total, slot < slots)


@triton.jit(debug=True)  # `debug` keeps the assertion.
def reduce_rows(
    chunk: Table,
    entries: Entries,
    trained: tl.tuple,
    given: Known,
    tile_rows: tl.tuple,
    picks: "Picks | None",
    results: tl.tuple,
    STAGES: tl.constexpr,
    PICKS: tl.constexpr,
    ROW: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    SLOTS: tl.constexpr,
    HALF: tl.constexpr,
) -> None:
    """`trained` are those of the products whose gradients are wanted. `results` has a vector for each of `ROW`'s."""
    active, first = active_rows(chunk), tl.program_id(0) * ROWS
    if first >= (padded(active) if len(trained) > 0 else active):
        return
    place = first + tl.arange(0, ROWS)[:, None]
    last = tl.minimum(place, active - 1)
    source = tl.load(chunk.order + last).to(tl.int64)
    rows = Rows(place.to(tl.int64), place < active, place < padded(active), entries_of(tile_rows, source))
    known = entries_of(given.scalars, 0) + entries_of(given.by_row, source) + entries_of(given.statistics, last)
    if PICKS is not None:  # Their entries are read now, before any gradient takes their place.
        slot = tl.arange(0, SLOTS)[None, :]
        at = source * picks.slots + tl.minimum(slot, picks.slots - 1)
        column = tl.load(picks.columns + at)
        tl.device_assert((column >= 0) & (column < entries.columns), "inductor_ext: an index is outside the vocabulary")
        column = tl.minimum(tl.maximum(column, 0), entries.columns - 1).to(tl.int32)
        picked = _load(entries, rows, column) + entries_of(picks.operands, at) + (slot.to(tl.float32),)
        tl.debug_barrier()
    for i in tl.static_range(_stage_count(STAGES)):
        if _word(_stage(STAGES, i), 0) == "picks":
            values = in_triton(_program(_stage(STAGES, i)), picked + known, HALF)
            states = _start(_stage(STAGES, i), ROWS, SLOTS)
            known += _results(_stage(STAGES, i), _take_all_in(_stage(STAGES, i), states, values, slot, column >= 0))
        else:
            known += _sweep(_stage(STAGES, i), entries, trained, rows, known, WIDTH, HALF)
    if PICKS is not None:
        at_picks = in_triton(PICKS, picked + known, HALF)
        if picks.shown is not None:
            tl.store(picks.shown + at, at_picks[0], rows.live & (slot < picks.slots))
        tl.debug_barrier()  # Other threads have written these entries.
        for i in tl.static_range(len(trained)):
            _correct(trained[i], rows, column, at_picks[1 + 2 * i], at_picks[2 + 2 * i], picks.slots)
    of_row = in_triton(ROW, known, HALF)
    for i in tl.static_range(len(results)):
        tl.store(results[i] + source, of_row[i], rows.live)
