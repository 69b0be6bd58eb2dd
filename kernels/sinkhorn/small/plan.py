"""Plans for small matrices."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...launch.devices import Device
from ...launch.plan import PlanBuilder
from ...sizes import ceil_div, next_power_of_2
from ..spec import Operands, Spec
from ..steps import Form
from ..tiles import Pair, Sizes, Tile, longest_run, matrix_operand, side_operands, stop_operand, vector_operand
from .backward import Gradients, sinkhorn_backward
from .checkpoints import Segments
from .forward import sinkhorn_forward
from .io import Logits

SHORTEST_RING = 16  # segments, up to which none is run a third time


def tile_for(device: Device, x: Tensor) -> Tile:
    """A thread's share of a matrix is near square, which makes for the fewest shuffles and the shortest vectors."""
    height, width = map(next_power_of_2, x.shape[-2:])
    # Sums across warps are slow, but so is an SM with one warp to run.
    busy = x.shape[0] * x.shape[1] * height * width >= device.sm_count * 8192
    share = min(height * width, 64 if height * width > (1024 if busy else 8192) else 32)
    columns = min(width, max(share // height, 1 << (share.bit_length() // 2)))
    rows, run = share // columns, min(longest_run(x), columns)
    matrices = max(device.lanes // (height * width // share), 1)
    return Tile.of(matrices, height // rows, width // columns, rows, columns // run, run)


def _arguments(device: Device, operands: Operands, spec: Spec, tile: Tile, form: Form) -> dict[str, Any]:
    outer, inner, rows, columns = operands.x.shape
    form = form._replace(padded=(rows, columns) != (tile.height, tile.width))
    return {
        "given": Logits(matrix_operand(operands.x, tile), operands.scale, matrix_operand(operands.bias, tile)),
        "sides": side_operands(operands, spec),
        "start": vector_operand(operands.start),
        "batch": outer * inner,
        "inner": inner,
        "sizes": Sizes(rows, columns // tile.run),
        "pairs": spec.half_steps // 2,
        "offset": spec.offset,
        "AXIS": 3 + spec.first_dim,
        "TILE": tile,
        "FORM": form,
        "QUICK": form._replace(log=False, ranged=False, checked=spec.log or spec.matrix),
        "num_warps": tile.threads // device.lanes,
    }


def forward(plan: PlanBuilder, operands: Operands, out: Sequence[Tensor], spec: Spec, counts: Tensor | None) -> None:
    """`out` is the matrix, or the first and the second side's sums."""
    x, tile = operands.x, tile_for(plan.device, operands.x)
    plan.launch(
        sinkhorn_forward,
        ceil_div(x.shape[0] * x.shape[1], tile.matrices),
        out=Pair(matrix_operand(out[0], tile), None) if spec.matrix else Pair(*out),
        stop=stop_operand(operands, spec, counts),
        ODD=spec.half_steps % 2 == 1,
        **_arguments(plan.device, operands, spec, tile, Form.of(spec, operands, None)),
    )


def backward(
    plan: PlanBuilder, operands: Operands, grads: Sequence[Tensor], spec: Spec, out: Operands, counts: Tensor | None
) -> None:
    """`out.x` is the gradient of `x * scale + bias`."""
    x, device, form = operands.x, plan.device, Form.of(spec, operands, out)
    tile, spec = tile_for(device, x), spec._replace(half_steps=spec.half_steps - (not spec.matrix))
    segment = 4 if tile.rows * tile.runs * tile.run <= 32 else 2  # Each of its states takes registers.
    blocks = ceil_div(x.shape[0] * x.shape[1], tile.matrices)
    programs = min(blocks, device.sm_count * max(16 * device.lanes // tile.threads, 1))
    slots, rest = divmod(spec.half_steps, segment)
    ring = 0
    if spec.stops:
        segments = ceil_div(spec.half_steps, segment)
        ring = min(max(math.isqrt(segments), SHORTEST_RING), segments)
        slots, rest = ring + ceil_div(segments, ring), 0
    saved = max(slots, 1) * (1 + spec.carried + form.per_marginal) * tile.matrices * (tile.height + tile.width)
    plan.launch(
        sinkhorn_backward,
        programs,
        upstream=Pair(matrix_operand(grads[0], tile), None) if spec.matrix else Pair(*map(vector_operand, grads)),
        out=Gradients(matrix_operand(out.x, tile), out.first, out.second, out.start),
        counts=counts,
        scratch=plan.empty((programs, saved), torch.float32),
        slots=slots,
        ring=ring,
        STEPS=Segments(segment, rest),
        **_arguments(device, operands, spec, tile, form),
    )
