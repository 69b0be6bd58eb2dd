"""Plan and launch the kernels for small matrices."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...launch import devices
from ...launch import plan as tape
from ..spec import Operands, Recipe, form, per_marginal
from ..tiles import Tile, longest_run, matrix_operand, side_operands, vector_operand
from .backward import sinkhorn_backward
from .forward import sinkhorn_forward


class Plan(NamedTuple):
    tile: Tile
    segment: int  # even, so that every segment starts on the same side


def plan(x: Tensor) -> Plan:
    """A thread's share of a matrix is near square, which makes for the fewest shuffles and the shortest vectors."""
    height, width = map(devices.next_power_of_2, x.shape[-2:])
    # Sums across warps are slow, but so is a processor with one warp to run.
    busy = x.shape[0] * x.shape[1] * height * width >= devices.hardware(x.device).processors * 8192
    share = min(height * width, 64 if height * width > (1024 if busy else 8192) else 32)
    columns = min(width, max(share // height, 1 << (share.bit_length() // 2)))
    rows, run = share // columns, min(longest_run(x), columns)
    threads, lanes = height * width // share, devices.hardware(x.device).lanes
    tile = Tile(max(lanes // threads, 1), height // rows, width // columns, rows, columns // run, run)
    return Plan(tile, 4 if share <= 32 else 2)


def _launch(
    kernel: object,
    programs: int,
    operands: Operands,
    recipe: Recipe,
    tile: Tile,
    tensors: tuple[object, ...],
    divided: bool = False,
    **options: object,
) -> None:
    x = operands.x
    outer, inner, rows, columns = x.shape
    words = {
        "padded": (rows, columns) != (tile.height, tile.width),
        "per_marginal": divided,
        "matrix": recipe.matrix,
        "softmax": recipe.softmax != 0,
        "softmax_rows": recipe.softmax == -1,
        "exp": recipe.exp,
        "logits": recipe.logits,
    }
    quick = {"log": False, "ranged": False, "checked": recipe.log or recipe.matrix}
    devices.launch(
        kernel,
        programs,
        x.device,
        (matrix_operand(x, tile), operands.scale, matrix_operand(operands.bias, tile)),
        side_operands(operands, recipe),
        vector_operand(operands.start),
        *tensors,
        outer * inner,
        inner,
        (rows, columns // tile.run),
        recipe.half_steps // 2,
        recipe.offset,
        AXIS=3 + recipe.first_dim,
        TILE=tuple(tile),
        FORM=form(recipe, operands, **words),
        QUICK=form(recipe, operands, **words, **quick),
        num_warps=tile.warps(x.device),
        **options,
    )


def forward(operands: Operands, recipe: Recipe, out: list[Tensor]) -> None:
    """`out` is the matrix, or the first and the second side's vectors."""
    x, tile = operands.x, plan(operands.x).tile
    results = (matrix_operand(out[0], tile),) if recipe.matrix else tuple(out)
    blocks = devices.ceil_div(x.shape[0] * x.shape[1], tile.matrices)
    _launch(sinkhorn_forward, blocks, operands, recipe, tile, (results,), ODD=recipe.half_steps % 2 == 1)


def backward(grads: list[Tensor], operands: Operands, recipe: Recipe, out: Operands) -> None:
    """`out.x` is the gradient of `x * scale + bias`."""
    x = operands.x
    tile, segment = plan(x)
    blocks = devices.ceil_div(x.shape[0] * x.shape[1], tile.matrices)
    programs = min(blocks, devices.hardware(x.device).processors * max(16 // tile.warps(x.device), 1))
    (segments, rest), divided = divmod(recipe.half_steps, segment), per_marginal(recipe, out)
    parked = max(segments, 1) * (1 + recipe.carried + divided) * tile.matrices * (tile.height + tile.width)
    tensors = (
        (matrix_operand(grads[0], tile),) if recipe.matrix else tuple(map(vector_operand, grads)),
        (matrix_operand(out.x, tile), *out[1:4]),
        tape.allocate(x, (programs, parked), torch.float32),
    )
    _launch(sinkhorn_backward, programs, operands, recipe, tile, tensors, divided, STEPS=(segment, rest))
