"""The plan of the forward on large matrices, and the launches that their backward shares."""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import torch
import triton.language as tl
from torch import Tensor

from ...launch.devices import Device
from ...launch.plan import PlanBuilder, Tensors
from ...sizes import ceil_div, next_power_of_2, round_up
from ..spec import LINE_PADDING, TOLERANCE, Operands, Spec, history_buffer
from ..steps import Form
from ..tiles import Sizes, Tile, longest_run, matrix_operand, side_operands, small_number, vector_operand
from .history import (
    FACTOR,
    LEVEL,
    Histories,
    History,
    Iterations,
    Reading,
    sinkhorn_begin,
    sinkhorn_read_out,
)
from .stop import Check
from .sweeps import Parts, Shape, sinkhorn_sweeps

T = TypeVar("T")

THREADS = 256  # With more, a thread's registers do not hold the next tile too.
WIDEST = 8192  # columns that a program can hold, with their vectors
WIDEST_TRANSPOSED = 512  # the same, if it is the rows that are adjacent in memory
BLOCK = 256  # lines for each program of a kernel that reads no matrix


class Tiling(NamedTuple):
    shape: Shape
    tile: Tile
    transposed: bool
    group: int  # programs for each matrix
    tiles: int  # in each one's strip


def is_better_transposed(rows: int, columns: int) -> bool:
    """A tile spans the columns. Strides have no say, as they may differ in the backward, which reads the history."""
    return columns > WIDEST and rows <= WIDEST_TRANSPOSED


def _shares(rows: int, width: int, programs: int) -> tuple[int, int]:
    """The columns and rows that a thread holds.

    More columns make the rows' sums cheaper, in every tile. Fewer make the columns' sums cheaper, once an iteration.
    """
    entries = next_power_of_2(ceil_div(rows * width, programs * THREADS))  # of a whole strip, for each thread
    columns = max(min(width, 4 if entries <= 64 else 8 if entries <= 128 else 16), width // THREADS)
    return columns, max(min(min(entries, 64) // columns, 8), 1)


def _tiling(device: Device, x: Tensor) -> Tiling:
    outer, inner, rows, columns = x.shape
    width = next_power_of_2(columns) if columns <= WIDEST else WIDEST // 2
    programs = max(device.sm_count // (outer * inner), 1)
    share, height = _shares(rows, width, programs)
    thread_rows, transposed = THREADS * share // width, x.stride(-2) < x.stride(-1)
    if transposed:
        run = min(longest_run(x.mT), height)
        tile = Tile.of(1, width // share, thread_rows, share, height // run, run)
    else:
        run = min(longest_run(x), share)
        tile = Tile.of(thread_rows, 1, width // share, height, share // run, run)
    count = ceil_div(rows, thread_rows * height)
    tiles = ceil_div(count, programs)
    shape = Shape(thread_rows, height, width, run if transposed else 1)
    return Tiling(shape, tile, transposed, ceil_div(count, tiles), tiles)


def by_axis(spec: Spec, *pair: T) -> tuple[T, ...]:
    """From the first side and the second to the rows and the columns, or back."""
    return pair if spec.first_dim == -1 else pair[::-1]


def sweep_through(
    plan: PlanBuilder,
    operands: Operands,
    spec: Spec,
    histories: Histories,
    vectors: Tensors,
    form: Form,
    counts: Tensor | None,
    checks: bool = False,
) -> None:
    """The forward from the sides' starts, or with two histories the backward from their gradients.

    If it `checks` for convergence it writes the counts, and otherwise it reads them.
    """
    x, iterations, backward = operands.x, Iterations.of(spec), histories.states is not histories.gradients
    outer, inner, rows, columns = x.shape
    batch, (shape, tile, transposed, group, tiles) = outer * inner, _tiling(plan.device, x)
    arrivals, blocks = plan.empty((batch,), torch.int32), ceil_div(max(rows, columns), BLOCK)
    shared = {"histories": histories, "arrivals": arrivals, "inner": inner, "iterations": iterations}
    plan.launch(
        sinkhorn_begin,
        batch * blocks,
        vectors=by_axis(spec, *map(vector_operand, vectors)),
        counts=counts if checks or backward else None,
        sizes=Sizes(rows, columns),
        blocks=blocks,
        BLOCK=BLOCK,
        BACKWARD=backward,
        FORM=form,
        **shared,
    )
    members, violations = next_power_of_2(group), plan.empty((batch, group), torch.float32) if checks else None
    first = tl.constexpr(iterations.lead if checks else 0)  # Otherwise one kernel serves both.
    shared |= {
        "check": Check(counts, small_number(operands, spec, TOLERANCE), violations, first),
        "matrices": matrix_operand(x.mT if transposed else x, tile),
        "sides": by_axis(spec, *side_operands(operands, spec)),
        "parts": plan.empty((batch, group, 2, round_up(columns, LINE_PADDING)), torch.float32),
        "sizes": Sizes(rows // tile.run, columns) if transposed else Sizes(rows, columns // tile.run),
        "group": group,
        "tiles": tiles,
        "SHAPE": shape,
        "TILE": tile,
        "WIDE": columns > shape.columns,
        "PARTS": Parts(members, min(max(next_power_of_2(ceil_div(columns, group)), 16), 8192 // members)),
        "BACKWARD": int(backward),
        "FORM": form._replace(transposed=transposed),
        "num_warps": tile.threads // plan.device.lanes,
        "num_stages": 1,
    }
    count = iterations.last_column + 1 if backward else iterations.last_row
    if group == 1 or plan.device.cooperative:
        shared |= {"launch_cooperative_grid": True} if group > 1 else {}
        plan.launch(sinkhorn_sweeps, batch * group, begin=0, end=count, SWEEP=True, COMBINE=True, **shared)
        return
    for at in range(count):  # The end of a launch is the barrier.
        for phase in range(2 + checks):
            plan.launch(
                sinkhorn_sweeps, batch * group, begin=at, end=at + 1, SWEEP=phase == 0, COMBINE=phase == 1, **shared
            )


def oriented(operands: Operands, spec: Spec) -> tuple[Operands, Spec]:
    if not is_better_transposed(*operands.x.shape[-2:]):
        return operands, spec
    return operands._replace(x=operands.x.mT), spec._replace(first_dim=spec.dim(1))


def reading_of(
    out: Tensor | None, x: Tensor, lead: int, axis: int, plane: int, slots: range, scale: float = 1.0
) -> Reading:
    """`axis` is 0 for the rows and 1 for the columns."""
    place = axis * round_up(x.shape[2], LINE_PADDING)
    return Reading(out, plane, place, x.shape[2 + axis], slots.start, slots.stop, scale, lead + 1 - axis)


def read_out(
    plan: PlanBuilder, history: History, readings: Sequence[Reading], counts: Tensor | None, last: bool
) -> None:
    wanted = tuple(reading for reading in readings if reading.out is not None)
    blocks = ceil_div(max((reading.lines for reading in wanted), default=0), BLOCK)
    plan.launch(
        sinkhorn_read_out,
        len(history.data) * blocks,
        history,
        wanted,
        counts,
        blocks,
        BLOCK,
        last and counts is not None,
    )


def new_history(plan: PlanBuilder, x: Tensor, spec: Spec, keep: bool) -> Tensor:
    return plan.empty(*history_buffer(x.shape[0] * x.shape[1], x.shape[2], x.shape[3], spec, keep))


def forward(
    plan: PlanBuilder, operands: Operands, out: Sequence[Tensor], spec: Spec, kept: Tensor | None, counts: Tensor | None
) -> None:
    """`out` has the first and the second side's vectors and, if carried, their levels. Or their sums."""
    operands, spec = oriented(operands, spec)
    x, (lead, *last), axes = operands.x, Iterations.of(spec), by_axis(spec, 0, 1)
    states = History.of(new_history(plan, x, spec, keep=False) if kept is None else kept)
    form = Form.of(spec, operands, None)
    sweep_through(plan, operands, spec, Histories(states, states), (None, operands.start), form, counts, spec.stops)
    planes = [LEVEL.value] * 2 if spec.log else [FACTOR.value] * 2 + [LEVEL.value] * 2
    if not spec.matrix:
        planes = [states.planes.value - 1] * 2  # A state's total is its last plane.
    wanted = zip(out, axes * 2, planes, strict=False)
    readings = [reading_of(v, x, lead, axis, plane, range(last[axis], last[axis] + 1)) for v, axis, plane in wanted]
    read_out(plan, states, readings, counts, last=True)
