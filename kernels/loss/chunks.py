"""A chunk of rows on its way through the loss's kernels, and the gradients that the chunks add up to."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..gemm import GemmConfig, by_pointer
from ..launch.plan import PlanBuilder
from ..sizes import ceil_div, round_up
from . import gradients, rows, workspace
from .spec import Gradients, Head
from .table import ROW_PADDING, TABLE_ROWS, Pitched, Table
from .tiling import Configs
from .workspace import Costs

PITCH = 64  # elements. Rows that start on 128 bytes suit TMA whatever the sizes.


class Chunk(NamedTuple):
    start: int
    rows: int  # active or not
    table: Table
    x: Tensor  # its rows of x

    @property
    def programs(self) -> int:
        """For a kernel of `rows.py`."""
        return round_up(self.rows, ROW_PADDING.value) // int(rows.ROWS.value)


def padded_matrix(plan: PlanBuilder, height: int, width: int, dtype: torch.dtype) -> Tensor:
    return plan.empty((height, round_up(width, PITCH)), dtype)[:, :width]


def pitched(matrix: Tensor | None) -> Pitched | None:
    return None if matrix is None else Pitched(matrix, matrix.stride(0))


def chunk_costs(head: Head) -> Costs:
    """Of what `chunks` allocates, and of the vectors that go in and out: 32 values a row cover those."""
    count, depth = head.x.shape
    return Costs(count * 32 * 4, round_up(depth, PITCH) * head.x.itemsize + 4 * TABLE_ROWS.value)


def chunks(plan: PlanBuilder, head: Head, height: int, zero: Tensor | None = None) -> Iterator[Chunk]:
    """Each chunk overwrites the buffers of the one before it."""
    total, depth = head.x.shape
    order = plan.empty((total,), torch.int32)
    counts = plan.empty((ceil_div(total, height), rows.COUNT_PITCH.value), torch.int32)
    plan.launch(rows.order_rows, 1, head.active, order, counts, zero, total, height, BLOCK=4096, num_warps=16)
    table = plan.empty((TABLE_ROWS.value, height), torch.float32)
    gathered = padded_matrix(plan, height, depth, head.x.dtype)
    for count, start in zip(counts, range(0, total, height), strict=True):
        yield Chunk(start, min(height, total - start), Table(count, order[start:], table, height), gathered)


def part_costs(config: GemmConfig, depth: int) -> Costs:
    """Of the parts of the input's gradient. A tall tile may reach past the chunk's last row."""
    height, width, _ = config.tile
    per_row = 4 * round_up(depth, width)
    return Costs(4 * config.programs * height * width + max(height - workspace.ROWS, 0) * per_row, per_row)


class GradientSums:
    """Turns blocks of the product's gradient, `height` by `width`, into the gradients of the head."""

    def __init__(
        self, plan: PlanBuilder, head: Head, configs: Configs, buffers: Gradients, height: int, width: int
    ) -> None:
        self._plan, self._head, self._configs, self._width = plan, head, configs, width
        if buffers.weight is not None and ceil_div(len(head.x), height) > workspace.NARROW_CHUNKS:
            buffers = buffers._replace(weight=buffers.weight._replace(dtype=torch.float32))
        self.gradients = Gradients(*plan.allocate(buffers))
        plan.zero(self.gradients.bias, self.gradients.scalars)

    def add(self, chunk: Chunk, grad: Tensor, offset: int, parts: Tensor, row_scale: Any, scale: Any = None) -> None:
        """`grad` has the columns from `offset`, and lacks `row_scale`. Of that, `chunk.x` lacks `scale`."""
        plan, width, depth = self._plan, grad.shape[1], chunk.x.shape[1]
        span, count = slice(offset, offset + width), chunk.table.active
        grad_x, grad_weight, grad_bias, _ = self.gradients
        if grad_x is not None:
            config = self._configs.grad_x
            steps = ceil_div(self._width, config.tile.depth)
            arguments = *config.operands(grad, self._head.weight[span].T), count, width, depth, steps, parts
            config.launch(plan, gradients.input_gradient_parts, *arguments, ADD=offset > 0)
            if span.stop == len(self._head.weight):
                strips = config.tiles(chunk.rows, depth) * config.tile.rows // 16
                arguments = parts, count, chunk.table.order, row_scale, grad_x, depth, steps, config.programs
                plan.launch(gradients.input_gradient_rows, strips, *arguments, TILE=config.tile, ROWS=16)
        if grad_weight is not None:
            config = self._configs.grad_weight
            matrices = *config.operands(grad.T, chunk.x.T), *config.result(grad_weight[span])
            config.launch(
                plan, gradients.weight_gradient_tiles, *matrices, count, width, depth, scale, ADD=chunk.start > 0
            )
        if grad_bias is not None:
            arguments = *by_pointer(grad), count, row_scale, grad_bias[span]
            plan.launch(gradients.bias_gradient, ceil_div(width, 64), *arguments, ROWS=64, COLUMNS=64)
