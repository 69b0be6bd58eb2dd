"""Sinkhorn on matrices too large for one program's registers: one launch, and one read of the matrix an iteration.

A team of programs shares a matrix, a strip of rows to each. In a turn, a program takes the half-step of its rows and,
while each tile is still in registers, adds it to its part of the column sums. The team meets, each program finishes
the half-step of some columns, and the team meets again. The backward has the same shape, with the turns last first.

Turns go over a strip in opposite directions. The tile that one ends with stays in registers for the next, and those
before it are the likeliest to be in the L2 cache. Rows too WIDE for a tile are read twice, a chunk at a time.

A calm turn takes one exponential an entry, at the levels that it finds, and no maximum. In the log domain no half-step
moves a potential further than the one before it did, so turns are calm from the first that follows small moves.

SHAPE is a tile's: (rows over threads, rows within a thread, columns, adjacent rows within a thread). TILE says how it
is loaded, which is transposed if FORM has `across`.
"""

import triton
import triton.language as tl

from ...numerics import INF
from .. import steps
from ..steps import has
from ..tiles import addresses, folded, places
from . import history as books

# With moves and log marginals below these, what underflows in a calm turn is below 1e-11 of a sum.
CALM_MOVE = tl.constexpr(12.0)
CALM_MARGINAL = tl.constexpr(18.0)


@triton.jit
def read(
    job: tl.tuple, tile: int, chunk: int, SHAPE: tl.constexpr, TILE: tl.constexpr, FORM: tl.constexpr
) -> tl.tensor:
    x, _, _, _, matrix, inner, sizes = job
    group, major, minor = places(TILE)
    first_row, first_column = tile * SHAPE[0] * SHAPE[1], chunk * SHAPE[2]
    if has(FORM, "across"):
        major, minor = first_column + major, first_row + minor
        inside = (major < sizes[1]) & (minor < sizes[0])
    else:
        major, minor = first_row + major * SHAPE[0] + group, first_column + minor
        inside = (major < sizes[0]) & (minor < sizes[1])
    padding: tl.constexpr = -INF if has(FORM, "log") else 0.0
    values = folded(tl.load(addresses(x, (matrix, major, minor), inner), inside, padding), TILE)
    if has(FORM, "across"):
        values = values.reshape(SHAPE[2], TILE[4], SHAPE[0], TILE[5]).permute(2, 1, 3, 0)
        values = values.reshape(SHAPE[0], SHAPE[1], SHAPE[2])
    return values


@triton.jit
def rows_of(tile: int, SHAPE: tl.constexpr) -> tl.tensor:
    group, row = tl.arange(0, SHAPE[0])[:, None], tl.arange(0, SHAPE[1])[None, :]
    return tile * SHAPE[0] * SHAPE[1] + (row // SHAPE[3] * SHAPE[0] + group) * SHAPE[3] + row % SHAPE[3]


@triton.jit
def columns_of(chunk: int, WIDTH: tl.constexpr) -> tl.tensor:
    return chunk * WIDTH + tl.arange(0, WIDTH)


@triton.jit
def offered(
    job: tl.tuple, slot: int, line: tl.tensor, SIDE: tl.constexpr, BACKWARD: tl.constexpr, FORM: tl.constexpr
) -> tl.tuple:
    """What the other side's sums read of a slot: its state, or in the backward its pull."""
    lines = books.lines_of(line, job[6], SIDE)
    axis: tl.constexpr = 2 if SIDE == 0 else (0, 1)
    if BACKWARD:
        level, factor, _ = books.recall_pull(job[3], slot, lines, axis)
    else:
        level, factor, _, _, _ = books.recall(job[2], slot, lines, axis, FORM)
    return level, factor


@triton.jit
def level_of(job: tl.tuple, slot: int, line: tl.tensor, SIDE: tl.constexpr, FORM: tl.constexpr) -> tl.tensor:
    return offered(job, slot, line, SIDE, False, FORM)[0]


@triton.jit
def no_sums(A: tl.constexpr, B: tl.constexpr, C: tl.constexpr) -> tl.tuple:
    return tl.full((A, B, C), -INF, tl.float32), tl.zeros((A, B, C), tl.float32)


@triton.jit
def more_sums(
    sums: tl.tuple,
    x: tl.tensor,
    level: tl.tensor,
    other: tl.tuple,
    AXIS: tl.constexpr,
    BACKWARD: tl.constexpr,
    FORM: tl.constexpr,
) -> tl.tuple:
    if BACKWARD:
        sums = sums[0], sums[1] + steps.pulled_sums(x, level, other, AXIS, FORM)
    else:
        sums = steps.more_sums(sums, x, level, other, AXIS, FORM)
    return sums


@triton.jit
def context(
    job: tl.tuple, slot: int, line: tl.tensor, SIDE: tl.constexpr, BACKWARD: tl.constexpr, FORM: tl.constexpr
) -> tl.tuple:
    """All that `conclude` needs beside the sums, so that it can be loaded while they are taken."""
    _, sides, history, pulls, matrix, inner, sizes = job
    lines = books.lines_of(line, sizes, SIDE)
    axis: tl.constexpr = 2 if SIDE == 0 else 0
    rule = books.rule_of(sides[SIDE], matrix, inner, line, lines[1], axis, FORM)
    before = books.recall(history, tl.maximum(slot - 1, 0), lines, axis, FORM)
    after, carry = before, before[0]
    if BACKWARD:
        after, carry = (
            books.recall(history, slot, lines, axis, FORM),
            books.recall_pull(pulls, slot + 1, lines, axis)[2],
        )
    return lines, rule, before, after, carry


@triton.jit
def conclude(
    job: tl.tuple, slot: int, sums: tl.tuple, known: tl.tuple, BACKWARD: tl.constexpr, FORM: tl.constexpr
) -> tl.tuple:
    """Fill a slot from its lines' whole sums. Returns what it offers."""
    lines, rule, before, after, carry = known
    if BACKWARD:
        adjoint = carry + steps.gain(after, FORM) * sums[1]
        pulled = steps.retreat(adjoint, before, after, rule, FORM)
        books.remember_pull(job[3], slot, lines, pulled, adjoint)
        offer = pulled[0], pulled[1]
    else:
        state = steps.settle(sums, before, rule, FORM)
        books.remember(job[2], slot, lines, state, FORM)
        offer = state[0], state[1]
        if has(FORM, "log"):
            calm = tl.abs(rule[0]) < CALM_MARGINAL
            if len(lines[0].shape) == 1:  # The columns move last.
                calm &= tl.abs(state[0] - before[0]) < CALM_MOVE
            tl.store(books.calm_from(job[2]) + tl.zeros(calm.shape, tl.int32), slot + 1.0, rule[3] & ~calm)
    return offer


@triton.jit
def wide_rows(
    job: tl.tuple,
    turn: int,
    strip: tl.tuple,
    SHAPE: tl.constexpr,
    TILE: tl.constexpr,
    BACKWARD: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    for tile in range(strip[0], strip[1]):
        known = context(job, turn + 1, rows_of(tile, SHAPE), 0, BACKWARD, FORM)
        sums = no_sums(SHAPE[0], SHAPE[1], 1)
        for chunk in range(tl.cdiv(job[6][1], SHAPE[2])):
            columns = offered(job, turn + BACKWARD, columns_of(chunk, SHAPE[2]), 1, BACKWARD, FORM)
            x = read(job, tile, chunk, SHAPE, TILE, FORM).to(tl.float32)
            sums = more_sums(sums, x, known[3][0], columns, 2, BACKWARD, FORM)
        conclude(job, turn + 1, sums, known, BACKWARD, FORM)
    tl.debug_barrier()


@triton.jit
def calm_tile(
    job: tl.tuple,
    x: tl.tensor,
    turn: int,
    known: tl.tuple,
    level: tl.tensor,
    factor: tl.tensor,
    BACKWARD: tl.constexpr,
    FORM: tl.constexpr,
) -> tl.tensor:
    """The rows' half-step, and what they add to the column sums, given the columns' level and factor."""
    before, after = known[2], known[3]  # In the forward they are one.
    taken_at = -after[3] if has(FORM, "log") else before[0]
    x = steps.weights(x, level, taken_at, FORM)
    total = tl.sum(x * factor, 2, keep_dims=True)
    if BACKWARD:
        total = steps.raised(total, after[0] - taken_at, FORM)
        factor = conclude(job, turn + 1, (total, total), known, BACKWARD, FORM)[1]
    else:
        level, factor = conclude(job, turn + 1, (-taken_at, total), known, BACKWARD, FORM)
        factor = steps.raised(steps.magnitude(factor, FORM), level - taken_at, FORM)
    return tl.sum(x * factor, 1, keep_dims=True)


@triton.jit
def sweep(
    job: tl.tuple,
    x: tl.tensor,
    turn: int,
    with_rows: tl.tensor,
    strip: tl.tuple,
    chunk: int,
    parts: tl.tensor,
    CALM: tl.constexpr,
    SHAPE: tl.constexpr,
    TILE: tl.constexpr,
    BACKWARD: tl.constexpr,
    FORM: tl.constexpr,
) -> tl.tensor:
    """Write a strip's part of the column sums, after the rows' half-step if `with_rows`. From first tile to last."""
    column = columns_of(chunk, SHAPE[2])
    columns, level = offered(job, turn + BACKWARD, column, 1, BACKWARD, FORM), level_of(job, turn, column, 1, FORM)
    factor = steps.raised(columns[1], columns[0] - level, FORM) if BACKWARD else steps.magnitude(columns[1], FORM)
    sums = no_sums(SHAPE[0], 1, SHAPE[2])
    direction = 1 - turn % 2 * 2
    for done in range(strip[1] - strip[0]):
        tile = first_tile(turn, strip) + done * direction
        row, here = rows_of(tile, SHAPE), x.to(tl.float32)
        known = context(job, turn + 1, row, 0, BACKWARD, FORM)
        if done + 1 < strip[1] - strip[0]:
            x = read(job, tile + direction, chunk, SHAPE, TILE, FORM)
        if CALM:
            sums = sums[0], sums[1] + calm_tile(job, here, turn, known, level, factor, BACKWARD, FORM)
        else:
            if with_rows:
                whole = more_sums(no_sums(SHAPE[0], SHAPE[1], 1), here, known[3][0], columns, 2, BACKWARD, FORM)
                rows = conclude(job, turn + 1, whole, known, BACKWARD, FORM)
            else:
                rows = offered(job, turn + 1, row, 0, BACKWARD, FORM)
            sums = more_sums(sums, here, level, rows, 1, BACKWARD, FORM)
    peak, total = steps.merged(sums, 0, "" if BACKWARD or CALM else FORM)
    length = tl.cdiv(job[6][1], 16) * 16
    tl.store(parts + column, total.reshape(SHAPE[2]), column < length)
    if has(FORM, "log") and not BACKWARD:
        tl.store(parts + length + column, (-level if CALM else peak).reshape(SHAPE[2]), column < length)
    return x


@triton.jit
def first_tile(turn: int, strip: tl.tuple) -> tl.tensor:
    return tl.where(turn % 2 == 0, strip[0], strip[1] - 1)


@triton.jit
def combine(
    job: tl.tuple,
    slot: int,
    parts: tl.tensor,
    count: int,
    calm: tl.tensor,
    member: int,
    team: int,
    SHAPE: tl.constexpr,
    BACKWARD: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    """Finish the half-step of one member's columns, from `count` parts of their sums."""
    length = tl.cdiv(job[6][1], 16) * 16
    part = tl.arange(0, SHAPE[0])[:, None]
    for chunk in range(member, tl.cdiv(length, SHAPE[1]), team):
        column = columns_of(chunk, SHAPE[1])
        known = context(job, slot, column, 1, BACKWARD, FORM)
        pointers, inside = parts + part * 2 * length + column[None, :], (part < count) & (column[None, :] < length)
        total = tl.load(pointers, inside, 0.0, cache_modifier=".cg")
        if has(FORM, "log") and not BACKWARD and not calm:
            peak, whole = steps.merged((tl.load(pointers + length, inside, -INF, cache_modifier=".cg"), total), 0, FORM)
        else:  # All parts have one peak, or none.
            peak, whole = -known[2][0], tl.sum(total, 0, keep_dims=True)
        conclude(job, slot, (peak, whole), known, BACKWARD, FORM)


@triton.jit
def meet(arrivals: tl.tensor, meeting: int, team: int) -> None:
    """Wait for the team, which the launch must have made resident."""
    tl.debug_barrier()
    if team > 1:
        arrived = tl.atomic_add(arrivals, 1, sem="acq_rel") + 1
        while arrived < meeting * team:
            arrived = tl.atomic_add(arrivals, 0, sem="acquire")
        tl.debug_barrier()


@triton.jit(do_not_specialize=["turns", "team", "tiles", "begin", "end"])
def sinkhorn_sweeps(
    matrices: tl.tuple,
    sides: tl.tuple,
    both_books: tl.tuple,
    parts: tl.tensor,
    arrivals: tl.tensor,
    inner: int,
    sizes: tl.tuple,
    turns: tl.tuple,
    team: int,
    tiles: int,
    begin: int,
    end: int,
    SWEEP: tl.constexpr,
    COMBINE: tl.constexpr,
    SHAPE: tl.constexpr,
    TILE: tl.constexpr,
    WIDE: tl.constexpr,
    PARTS: tl.constexpr,
    BACKWARD: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    """Take `begin` to `end` of the turns, in the order of the pass. With only SWEEP or COMBINE, teams do not meet."""
    matrix, member = tl.program_id(0) // team, tl.program_id(0) % team
    history, pulls = books.open_book(both_books[0], matrix), books.open_book(both_books[1], matrix)
    sizes = (sizes[0] * TILE[5], sizes[1]) if has(FORM, "across") else (sizes[0], sizes[1] * TILE[5])
    job = matrices, sides, history, pulls, matrix, inner, sizes
    strip = member * tiles, tl.minimum((member + 1) * tiles, tl.cdiv(sizes[0], SHAPE[0] * SHAPE[1]))
    part = 2 * tl.cdiv(sizes[1], 16) * 16
    parts += matrix.to(tl.int64) * team * part
    lead, last_row, last_column = turns
    x = read(
        job,
        first_tile(tl.minimum(last_column - begin, last_row - 1) if BACKWARD else begin, strip),
        0,
        SHAPE,
        TILE,
        FORM,
    )
    calm, was_calm = tl.load(books.calm_from(history), cache_modifier=".cg"), False
    for taken in range(begin, end):
        turn = last_column - taken if BACKWARD else taken
        with_rows = (turn >= lead) | BACKWARD
        if SWEEP and turn < last_row:
            mine = parts + member * part
            if WIDE:
                if with_rows:
                    wide_rows(job, turn, strip, SHAPE, TILE, BACKWARD, FORM)
                for chunk in range(tl.cdiv(sizes[1], SHAPE[2])):
                    x = read(job, first_tile(turn, strip), chunk, SHAPE, TILE, FORM)
                    sweep(job, x, turn, False, strip, chunk, mine, False, SHAPE, TILE, BACKWARD, FORM)
            else:
                if has(FORM, "log") and not BACKWARD and not was_calm:
                    calm = tl.load(books.calm_from(history), cache_modifier=".cg")
                was_calm = calm <= turn
                if (has(FORM, "log") or has(FORM, "ranged")) and was_calm:
                    x = sweep(job, x, turn, with_rows, strip, 0, mine, True, SHAPE, TILE, BACKWARD, FORM)
                else:
                    x = sweep(job, x, turn, with_rows, strip, 0, mine, False, SHAPE, TILE, BACKWARD, FORM)
        if SWEEP and COMBINE:
            meet(arrivals + matrix, 2 * (taken - begin) + 1, team)
        if COMBINE and (BACKWARD or turn < last_column):
            count = tl.where(turn < last_row, team, 0)
            combine(job, turn + 1 - BACKWARD, parts, count, was_calm, member, team, PARTS, BACKWARD, FORM)
        if SWEEP and COMBINE:
            meet(arrivals + matrix, 2 * (taken - begin) + 2, team)
