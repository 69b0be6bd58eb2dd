"""Plan and launch the kernels for large matrices."""

from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from ...launch import devices
from ...launch import plan as tape
from ...launch.devices import ceil_div, next_power_of_2
from ..spec import Operands, Recipe, form, per_marginal
from ..tiles import Tile, longest_run, matrix_operand, side_operands, vector_operand
from .gradient import sinkhorn_gradient
from .history import ADJOINT, Turns, book_operand, history_shape, new_pulls, padded, sinkhorn_begin, sinkhorn_read_out
from .sweeps import sinkhorn_sweeps

T = TypeVar("T")

THREADS = 256  # With more, a thread's registers do not hold the next tile too.
WIDEST = 8192  # columns that a program can hold, with their vectors
WIDEST_ACROSS = 512  # the same, if it is the rows that are adjacent in memory


class Plan(NamedTuple):
    shape: tuple[int, int, int, int]
    tile: Tile
    across: bool
    team: int  # programs for each matrix
    tiles: int  # in each one's strip


def is_better_transposed(rows: int, columns: int) -> bool:
    """A tile spans the columns. Strides have no say, as they may differ in the backward, which reads the history."""
    return columns > WIDEST and rows <= WIDEST_ACROSS


def _shares(rows: int, width: int, programs: int) -> tuple[int, int]:
    """The columns and rows that a thread holds.

    More columns make the rows' sums cheaper, in every tile. Fewer make the columns' sums cheaper, once a turn.
    """
    entries = next_power_of_2(ceil_div(rows * width, programs * THREADS))  # of a whole strip, for each thread
    columns = max(min(width, 4 if entries <= 64 else 8 if entries <= 128 else 16), width // THREADS)
    return columns, max(min(min(entries, 64) // columns, 8), 1)


def plan(x: Tensor) -> Plan:
    outer, inner, rows, columns = x.shape
    width = next_power_of_2(columns) if columns <= WIDEST else WIDEST // 2
    programs = max(devices.hardware(x.device).processors // (outer * inner), 1)
    held, height = _shares(rows, width, programs)
    groups, across = THREADS * held // width, x.stride(-2) < x.stride(-1)
    if across:
        run = min(longest_run(x.mT), height)
        tile = Tile(1, width // held, groups, held, height // run, run)
    else:
        run = min(longest_run(x), held)
        tile = Tile(groups, 1, width // held, height, held // run, run)
    count = ceil_div(rows, groups * height)
    tiles = ceil_div(count, programs)
    return Plan((groups, height, width, run if across else 1), tile, across, ceil_div(count, tiles), tiles)


def _by_axis(pair: tuple[T, T], recipe: Recipe) -> tuple[T, T]:
    """From (first, second) to (rows, columns), or back."""
    return pair if recipe.first_dim == -1 else pair[::-1]


def _pass(
    operands: Operands, recipe: Recipe, books: tuple[Tensor, Tensor], vectors: tuple[Tensor | None, ...], words: str
) -> None:
    """The forward from the sides' starts, or with two books the backward from their gradients."""
    x, turns, backward = operands.x, Turns.of(recipe), books[0] is not books[1]
    outer, inner, rows, columns = x.shape
    batch, (shape, tile, across, team, tiles) = outer * inner, plan(x)
    arrivals = tape.allocate(x, (batch,), torch.int32)
    both, blocks = tuple(map(book_operand, books)), ceil_div(max(rows, columns), 256)
    given = _by_axis((vector_operand(vectors[0]), vector_operand(vectors[1])), recipe)
    arguments = both, given, arrivals, inner, (rows, columns), tuple(turns), blocks
    devices.launch(sinkhorn_begin, batch * blocks, x.device, *arguments, BLOCK=256, BACKWARD=backward, FORM=words)

    parts = tape.allocate(x, (batch, team, 2, padded(columns)), torch.float32)
    first, second = side_operands(operands, recipe)
    matrices = matrix_operand(x.mT if across else x, tile)
    sizes = (rows // tile.run, columns) if across else (rows, columns // tile.run)
    fixed = matrices, _by_axis((first, second), recipe), both, parts, arrivals, inner, sizes, tuple(turns), team, tiles
    members = next_power_of_2(team)
    options = {
        "SHAPE": shape,
        "TILE": tuple(tile),
        "WIDE": columns > shape[2],
        "PARTS": (members, min(max(next_power_of_2(ceil_div(columns, team)), 16), 8192 // members)),
        "BACKWARD": int(backward),
        "FORM": f"{words} across" if across else words,
        "num_warps": tile.warps(x.device),
        "num_stages": 1,
    }
    count = turns.columns + 1 if backward else turns.rows
    if team == 1 or devices.hardware(x.device).cooperative:
        together = {"launch_cooperative_grid": True} if team > 1 else {}
        devices.launch(sinkhorn_sweeps, batch * team, x.device, *fixed, 0, count, True, True, **options, **together)
        return
    for turn in range(count):  # The end of a launch is the meeting.
        for sweeps in (True, False):
            devices.launch(
                sinkhorn_sweeps, batch * team, x.device, *fixed, turn, turn + 1, sweeps, not sweeps, **options
            )


def _oriented(operands: Operands, recipe: Recipe) -> tuple[Operands, Recipe]:
    if not is_better_transposed(*operands.x.shape[-2:]):
        return operands, recipe
    return operands._replace(x=operands.x.mT), recipe._replace(first_dim=recipe.dim(1))


def _read_out(book: Tensor, x: Tensor, side: int, slots: range, plane: int, scale: float, out: Tensor) -> None:
    lines = x.shape[2 + side]
    blocks, place = ceil_div(lines, 256), side * padded(x.shape[2])
    arguments = book_operand(book), out, place, lines, blocks, slots.start, slots.stop, scale
    devices.launch(sinkhorn_read_out, len(book) * blocks, x.device, *arguments, PLANE=plane, BLOCK=256)


def forward(operands: Operands, recipe: Recipe, out: list[Tensor], keep: bool) -> Tensor:
    """`out` has the first and the second side's vectors and, if carried, their levels. Returns the history."""
    operands, recipe = _oriented(operands, recipe)
    x, last = operands.x, Turns.of(recipe)[1:]
    shape = history_shape(x.shape[0] * x.shape[1], x.shape[2], x.shape[3], recipe, keep)
    history = tape.allocate(x, shape, torch.float32, zeroed=keep)
    _pass(operands, recipe, (history, history), (None, operands.start), form(recipe, operands, padded=True))
    for at, vector in enumerate(out):
        side = _by_axis((0, 1), recipe)[at % 2]
        _read_out(history, x, side, range(last[side], last[side] + 1), int(at < 2 and not recipe.log), 1.0, vector)
    return history


def _matrix_gradient(x: Tensor, dx: Tensor, books: tuple[Tensor, Tensor], recipe: Recipe, words: str) -> None:
    outer, inner, rows, columns = x.shape
    block, lead = (64, min(max(next_power_of_2(columns), 16), 64), 16), Turns.of(recipe).lead
    programs = outer * inner * ceil_div(rows, block[0]) * ceil_div(columns, block[1])
    tensors = (x, *x.stride()), (dx, *dx.stride()), tuple(map(book_operand, books))
    arguments = *tensors, inner, (rows, columns), lead, lead + recipe.half_steps
    devices.launch(sinkhorn_gradient, programs, x.device, *arguments, BLOCK=block, FORM=words, num_stages=2)


def backward(grads: list[Tensor], operands: Operands, recipe: Recipe, history: Tensor, out: Operands) -> None:
    dx = out.x.mT if is_better_transposed(*operands.x.shape[-2:]) else out.x
    operands, recipe = _oriented(operands, recipe)
    x, pulls = operands.x, new_pulls(history)
    words = form(recipe, operands, padded=True, per_marginal=per_marginal(recipe, out))
    _pass(operands, recipe, (history, pulls), tuple(grads), words)
    _matrix_gradient(x, dx, (history, pulls), recipe, words)
    lead, *last = Turns.of(recipe)
    sides, starts = _by_axis((0, 1), recipe), (lead, 0)
    for side, rule, marginal in zip(sides, recipe.sides, out[1:3], strict=True):
        if marginal is not None:
            slots = range(starts[side] + 1, last[side] + 1)
            _read_out(pulls, x, side, slots, ADJOINT, 1.0 if recipe.log else float(rule.constant), marginal)
    if out.start is not None:
        _read_out(pulls, x, sides[1], range(starts[sides[1]], starts[sides[1]] + 1), ADJOINT, 1.0, out.start)
