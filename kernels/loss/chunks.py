"""A chunk of rows on its way through the loss's kernels, and the gradients that the chunks add up to."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..gemm import Plan, by_pointer
from ..launch import devices
from ..launch.devices import ceil_div
from ..launch.plan import allocate
from . import epilogues, rows, workspace
from . import gradients as products
from .spec import Head, new_gradients
from .tiling import Plans
from .workspace import Costs, round_up

PITCH = 64  # elements. Rows that start on 128 bytes suit TMA whatever the sizes.


class Chunk(NamedTuple):
    start: int
    rows: int  # active or not
    active: Tensor  # how many are. They come first.
    order: Tensor  # their original row numbers
    table: Tensor
    x: Tensor  # their rows of x

    @property
    def programs(self) -> int:
        """For a kernel of `rows.py`."""
        return round_up(self.rows, epilogues.ROW_PADDING.value) // int(rows.ROWS.value)

    @property
    def argument(self) -> tuple[object, ...]:
        return self.active, self.order, self.table, self.table.stride(0)


def padded_matrix(like: Tensor, height: int, width: int) -> Tensor:
    return allocate(like, (height, round_up(width, PITCH)), like.dtype)[:, :width]


def pitched(matrix: Tensor) -> tuple[Tensor, int]:
    return matrix, matrix.stride(0)


def chunk_costs(head: Head) -> Costs:
    """Of what `chunks` allocates, and of the vectors that go in and out: 32 values a row cover those."""
    (count, depth), size = head.x.shape, head.x.element_size()
    return Costs(count * 32 * 4, round_up(depth, PITCH) * size + 4 * epilogues.TABLE_ROWS.value)


def chunks(head: Head, height: int) -> Iterator[Chunk]:
    """Each chunk overwrites the buffers of the one before it."""
    x, total, pitch = head.x, len(head.x), rows.COUNT_PITCH.value
    order = allocate(x, [total], torch.int32)
    counts = allocate(x, (ceil_div(total, height), pitch), torch.int32)
    devices.launch(rows.order_rows, 1, x.device, head.active, order, counts, total, height, BLOCK=4096, num_warps=16)
    table = allocate(x, (epilogues.TABLE_ROWS.value, height), torch.float32)
    gathered = padded_matrix(x, height, x.shape[1])
    for count, start in zip(counts, range(0, total, height), strict=True):
        yield Chunk(start, min(height, total - start), count, order[start:], table, gathered)


def gather(head: Head, chunk: Chunk, plan: Plan, every_row: bool, known: object, **options: Any) -> None:
    x, w = head.x, head.weight
    devices.launch(
        rows.gather_rows,
        chunk.programs,
        x.device,
        *((x, *x.stride()), (w, *w.stride()), pitched(chunk.x), chunk.argument, chunk.rows if every_row else None),
        *(tuple(w.shape), (head.bias, head.scalars), head.pick, known, len(x)),
        PRECISION=plan.precision,
        BLOCK=512,
        **options,
    )


def part_costs(plan: Plan, depth: int) -> Costs:
    """Of the parts of the input's gradient. A tall tile may reach past the chunk's last row."""
    height, width = plan.tile[:2]
    per_row = 4 * round_up(depth, width)
    return Costs(4 * plan.programs * height * width + max(height - workspace.ROWS, 0) * per_row, per_row)


class GradientSums:
    """Turns blocks of the product's gradient into the gradients of the head."""

    def __init__(self, head: Head, plans: Plans, needed: list[bool], dtype: torch.dtype, block: Sequence[int]) -> None:
        (height, self._width), self._head, self._plans = block, head, plans
        summed = dtype if ceil_div(len(head.x), height) <= workspace.NARROW_CHUNKS else torch.float32
        self.gradients = new_gradients(head, needed, dtype, summed)

    def add(self, chunk: Chunk, grad: Tensor, offset: int, parts: Tensor, row_scale: Any, scale: Any = None) -> None:
        """`grad` has the columns from `offset`, and lacks `row_scale`. Of that, `chunk.x` lacks `scale`."""
        device, width, depth = grad.device, grad.shape[1], chunk.x.shape[1]
        span, count = slice(offset, offset + width), chunk.active
        grad_x, grad_weight, grad_bias, _ = self.gradients
        if grad_x is not None:
            plan = self._plans.grad_x
            operands = plan.operands(grad, self._head.weight[span].T)
            steps = ceil_div(self._width, plan.tile[2])
            arguments = *operands, count, width, depth, steps, parts
            plan.launch(products.input_gradient_parts, device, *arguments, ADD=offset > 0)
            if span.stop == len(self._head.weight):
                strips = plan.tiles(chunk.rows, depth) * plan.tile[0] // 16
                arguments = parts, count, chunk.order, row_scale, grad_x, depth, steps, plan.programs
                devices.launch(products.input_gradient_rows, strips, device, *arguments, TILE=plan.tile, ROWS=16)
        if grad_weight is not None:
            plan = self._plans.grad_weight
            arguments = *plan.operands(grad.T, chunk.x.T), *plan.result(grad_weight[span]), count, width, depth, scale
            plan.launch(products.weight_gradient_tiles, device, *arguments, ADD=chunk.start > 0)
        if grad_bias is not None:
            arguments = *by_pointer(grad), count, row_scale, grad_bias[span]
            devices.launch(products.bias_gradient, ceil_div(width, 64), device, *arguments, ROWS=64, COLUMNS=64)
