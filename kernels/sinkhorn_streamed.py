"""Plan and launch the kernels for large matrices."""

from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from . import runtime, tape
from .runtime import ceil_div, next_power_of_2
from .sinkhorn_gradient import sinkhorn_gradient
from .sinkhorn_history import ADJOINT, Turns, book_operand, history_shape, new_pulls, padded, sinkhorn_begin
from .sinkhorn_problem import Operands, Recipe, form, numbers
from .sinkhorn_sweeps import sinkhorn_sweeps
from .sinkhorn_tiles import Tile, longest_run, matrix_operand, vector_operand

T = TypeVar("T")

WIDEST = 8192  # columns that a program can hold, with their vectors
WIDEST_ACROSS = 512  # the same, if it is the rows that are adjacent in memory


class Plan(NamedTuple):
    shape: tuple[int, int, int, int]
    tile: Tile
    across: bool
    team: int  # programs for each matrix
    tiles: int  # in each one's strip


def _is_better_transposed(x: Tensor) -> bool:
    """A tile spans the columns. They should be adjacent in memory, and above all few enough."""
    rows, columns = x.shape[-2:]
    if x.stride(-2) < x.stride(-1):
        return rows <= WIDEST or columns > WIDEST_ACROSS
    return columns > WIDEST and rows <= WIDEST_ACROSS


def _shares(x: Tensor, width: int, programs: int) -> tuple[int, int, int]:
    """Threads, and the columns and rows that each holds."""
    threads = 256
    columns = max(min(width, 16), width // threads)
    rows = 2 if columns > 16 else 4
    while rows > 1 and x.shape[-2] * width <= programs * threads * columns * rows // 2:
        rows //= 2
    return threads, columns, rows


def plan(x: Tensor) -> Plan:
    outer, inner, rows, columns = x.shape
    width = next_power_of_2(columns) if columns <= WIDEST else WIDEST // 2
    programs = max(runtime.hardware(x.device).processors // (outer * inner), 1)
    threads, held, height = _shares(x, width, programs)
    groups, across = threads * held // width, x.stride(-2) < x.stride(-1)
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
    runtime.launch(sinkhorn_begin, batch * blocks, x.device, *arguments, BLOCK=256, BACKWARD=backward, FORM=words)

    parts = tape.allocate(x, (batch, team, 2, padded(columns)), torch.float32)
    first, second = ((vector_operand(m), *numbers(side)) for m, side in zip(operands[1:3], recipe.sides, strict=True))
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
        "num_warps": tile.warps,
        "num_stages": 1,
    }
    count = turns.columns + 1 if backward else turns.rows
    if team == 1 or runtime.hardware(x.device).cooperative:
        together = {"launch_cooperative_grid": True} if team > 1 else {}
        runtime.launch(sinkhorn_sweeps, batch * team, x.device, *fixed, 0, count, True, True, **options, **together)
        return
    for turn in range(count):  # The end of a launch is the meeting.
        for sweeps in (True, False):
            runtime.launch(
                sinkhorn_sweeps, batch * team, x.device, *fixed, turn, turn + 1, sweeps, not sweeps, **options
            )


def _oriented(operands: Operands, recipe: Recipe) -> tuple[Operands, Recipe]:
    if not _is_better_transposed(operands.x):
        return operands, recipe
    return operands._replace(x=operands.x.mT), recipe._replace(first_dim=recipe.dim(1))


def _sides(book: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    rows, columns = x.shape[-2:]
    return book[..., :rows], book[..., padded(rows) : padded(rows) + columns]


def forward(operands: Operands, recipe: Recipe, keep: bool) -> tuple[list[Tensor], Tensor]:
    """Views of the sides' vectors and, if carried, of their levels; and the history."""
    operands, recipe = _oriented(operands, recipe)
    x = operands.x

    def launcher() -> list[Tensor]:
        shape = history_shape(x.shape[0] * x.shape[1], x.shape[2], x.shape[3], recipe, keep)
        history = tape.allocate(x, shape, torch.float32, zeroed=keep)
        _pass(operands, recipe, (history, history), (None, operands.start), form(recipe, operands, padded=True))
        return [history]

    (history,) = tape.run(launcher, ("sweeps", recipe, keep), operands, x.device)
    assert history is not None
    slots = Turns.of(recipe)[1:]
    rows, columns = (side[:, slot % history.shape[1]] for side, slot in zip(_sides(history, x), slots, strict=True))
    planes = [0] if recipe.log else [1, 0] if recipe.carried else [1]
    return [state[:, plane] for plane in planes for state in _by_axis((rows, columns), recipe)], history


def _matrix_gradient(x: Tensor, dx: Tensor, books: tuple[Tensor, Tensor], recipe: Recipe, words: str) -> None:
    outer, inner, rows, columns = x.shape
    block, lead = (64, min(max(next_power_of_2(columns), 16), 64), 16), Turns.of(recipe).lead
    programs = outer * inner * ceil_div(rows, block[0]) * ceil_div(columns, block[1])
    tensors = (x, *x.stride()), (dx, *dx.stride()), tuple(map(book_operand, books))
    arguments = *tensors, inner, (rows, columns), lead, lead + recipe.half_steps
    runtime.launch(sinkhorn_gradient, programs, x.device, *arguments, BLOCK=block, FORM=words, num_stages=2)


def _vector_gradients(pulls: Tensor, x: Tensor, recipe: Recipe) -> list[Tensor]:
    lead, last_row, last_column = Turns.of(recipe)
    rows, columns = _sides(pulls[:, :, ADJOINT], x)
    first, second = _by_axis((rows[:, lead + 1 : last_row + 1].sum(1), columns[:, 1 : last_column + 1].sum(1)), recipe)
    if not recipe.log:
        first, second = first * recipe.first.constant, second * recipe.second.constant
    return [first, second, rows[:, 1] if lead else columns[:, 0]]


def backward(
    grads: list[Tensor], operands: Operands, recipe: Recipe, history: Tensor, vectors: bool
) -> tuple[Tensor, list[Tensor]]:
    """The gradient of the matrix. With `vectors`, also of those among the marginals and the start that are given."""
    given = operands.x
    operands, recipe = _oriented(operands, recipe)
    x = operands.x

    def launcher() -> list[Tensor]:
        dx, pulls = tape.allocate(x, given.shape, x.dtype), new_pulls(history)
        words = form(recipe, operands, padded=True, per_marginal=vectors and not recipe.log)
        _pass(operands, recipe, (history, pulls), tuple(grads), words)
        _matrix_gradient(x, dx if x is given else dx.mT, (history, pulls), recipe, words)
        return [dx, pulls]

    key = "sweeps backward", recipe, vectors, x is given
    dx, pulls = tape.run(launcher, key, (*operands, *grads, history), x.device)
    assert dx is not None and pulls is not None
    found = _vector_gradients(pulls, x, recipe) if vectors else []
    return dx, [grad for grad, vector in zip(found, operands[1:4], strict=False) if vector is not None]
