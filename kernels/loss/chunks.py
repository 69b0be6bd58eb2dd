"""Chunks of rows on their way through the loss's kernels, and the gradients that they add up to."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..gemm.config import TRITON_DTYPES, GemmConfig, by_pointer
from ..launch.plan import PlanBuilder
from ..sizes import ceil_div, round_up
from . import gather, gradients, workspace
from .gradients import InputGradient
from .spec import Gradients, Head
from .table import ROW_PADDING, ROWS, TABLE_ROWS, Pitched, Table
from .tiling import Configs
from .workspace import PITCH, Costs


class Chunk(NamedTuple):
    rows: int  # active or not
    table: Table
    x: Tensor  # its rows of x

    @property
    def programs(self) -> int:
        """For a kernel that works row by row."""
        return round_up(self.rows, ROW_PADDING.value) // int(ROWS.value)

    def part(self, above: int, height: int) -> "Chunk":
        table = self.table._replace(start=self.table.start + above, height=height)
        table = table._replace(order=table.order[above:], data=table.data[:, above:])
        return Chunk(min(height, self.rows - above), table, self.x[above:][:height])

    def of(self, matrix: Tensor) -> Tensor:
        """Its part of a matrix that has the rows of all chunks."""
        return matrix[self.table.start :][: self.table.height]


def pitched(matrix: Tensor | None) -> Pitched | None:
    return None if matrix is None else Pitched(matrix, matrix.stride(0))


def _row_bytes(head: Head) -> int:
    return round_up(head.x.shape[1], PITCH) * head.x.itemsize


def _gathers_at_once(head: Head, budget: int) -> bool:
    """That saves a launch for each chunk."""
    return round_up(len(head.x), workspace.ROWS) * _row_bytes(head) <= budget // 16


def chunk_costs(head: Head, budget: int) -> Costs:
    """Of what `Chunks` allocates, and of the vectors that go in and out: 32 values a row cover those."""
    rows = round_up(len(head.x), workspace.ROWS)
    vectors = min(rows * 4 * (32 + TABLE_ROWS.value), budget // 4)  # With millions of rows, chunks must not vanish.
    return (
        Costs(vectors + rows * _row_bytes(head), 0)
        if _gathers_at_once(head, budget)
        else Costs(vectors, _row_bytes(head))
    )


def part_costs(config: GemmConfig, depth: int) -> Costs:
    """Of the parts of the input's gradient. A tall tile may reach past the chunk's last row."""
    height, width = config.rows, config.columns
    per_row = 4 * round_up(depth, width)
    return Costs(4 * (config.programs + 1) * height * width + max(height - workspace.ROWS, 0) * per_row, per_row)


class Chunks:
    """The buffers for chunks of up to `tallest` rows. `programs` compute their gradients."""

    def __init__(self, plan: PlanBuilder, head: Head, tallest: int, budget: int, programs: int) -> None:
        (self._rows, depth), self._plan, self._at_once = head.x.shape, plan, _gathers_at_once(head, budget)
        padded = round_up(self._rows, workspace.ROWS)
        self._order, counters = plan.empty((self._rows,), torch.int32), plan.empty((4 + 2 * programs,), torch.int32)
        self._found, self.arrivals = counters[:1], counters[4:]
        self._table = plan.empty((TABLE_ROWS.value, padded), torch.float32)
        self._x = plan.padded(padded if self._at_once else tallest, depth, head.x.dtype, PITCH)

    def _chunk(self, start: int, height: int) -> Chunk:
        table = Table(self._found, start, height, self._order[start:], self._table[:, start:], self._table.stride(0))
        return Chunk(min(height, self._rows - start), table, self._x[start * self._at_once :][:height])

    def of(
        self, active: Any, heights: Sequence[int], fill: Callable[[Chunk], None], zero: Any = None
    ) -> Iterator[Chunk]:
        """The `active` rows, which `heights` must hold. `fill` gets each of all rows once, before it is used."""
        arguments = active, self._order, self._found, self.arrivals, zero, self._rows, len(self.arrivals)
        self._plan.launch(gather.order_rows, 1, *arguments, BLOCK=4096, num_warps=16)
        if self._at_once:
            fill(self._chunk(0, sum(heights))._replace(rows=self._rows))
        for start, height in zip(itertools.accumulate(heights, initial=0), heights, strict=False):
            chunk = self._chunk(start, height)
            if not self._at_once:
                fill(chunk._replace(rows=self._rows - start) if start + height == sum(heights) else chunk)
            yield chunk


def costs_of_parts(head: Head, configs: Configs) -> list[Costs]:
    """For the weight, and for an adapter."""
    pairs = zip((configs.gradients, configs.adapter), head.weights, strict=False)
    return [part_costs(config, weight.shape[1]) for config, (weight, _) in pairs]


class GradientSums:
    """Turns blocks of the product's gradient, from `chunks` chunks, into the gradients of the head."""

    def __init__(self, plan: PlanBuilder, head: Head, configs: Configs, buffers: Gradients, chunks: int) -> None:
        self._plan, self._head, self._configs, self._summed = plan, head, configs, 0
        if buffers.weight is not None and chunks > workspace.NARROW_CHUNKS:
            buffers = buffers._replace(weight=buffers.weight._replace(dtype=torch.float32))
        self.gradients = Gradients(*plan.allocate(buffers))
        plan.zero(self.gradients.bias, self.gradients.scalars)

    def _multiply(self, which: int, chunk: Chunk, grad: Tensor, span: range, sums: InputGradient, scale: Any) -> None:
        """By the weight, or by the adapter's."""
        (weight, depths), columns = self._head.weights[which], slice(span.start, span.stop)
        config = (self._configs.gradients, self._configs.adapter)[which]
        grad_x, grad_weight = self.gradients.x, (self.gradients.weight, self.gradients.expand)[which]
        if grad_x is None and grad_weight is None:
            return
        config = config if grad_weight is None else config.storing(grad_weight.dtype)
        out = grad_x[..., depths] if grad_x is not None and span.stop >= len(weight) else None
        given = gradients.Products(
            grad=None if grad_x is None else config.left(grad),
            w=None if grad_x is None else config.right(weight[columns].T),
            transposed=None if grad_weight is None else config.left(grad.T),
            x=None if grad_weight is None else config.right(chunk.x[:, depths].T),
            out=None if grad_weight is None else config.in_strips(grad_weight[columns]),
            chunk=chunk.table,
            depth=weight.shape[1],
            sums=None if grad_x is None else sums._replace(out=out),
            scale=scale,
            earlier=self._summed,
            ADDS_TO_X=grad_x is not None and span.start > 0,
            SUM_DTYPE=None if grad_weight is None else TRITON_DTYPES[grad_weight.dtype],
        )
        config.launch(self._plan, gradients.gradient_products, given, grad.shape[1], ceil_div(len(span), config.depth))

    def add(
        self, chunk: Chunk, grad: Tensor, span: range, scratch: tuple[Any, Any], row_scale: Any, scale: Any = None
    ) -> None:
        """`grad` has the columns in `span` that exist, and lacks `row_scale`. Of that, `chunk.x` lacks `scale`.

        `scratch` has the parts and the arrivals of the input's gradient.
        """
        parts, arrivals = scratch
        for which, costs in enumerate(costs_of_parts(self._head, self._configs)):
            sums = InputGradient(parts, arrivals, row_scale, None, chunk.x.shape[1])
            self._multiply(which, chunk, grad, span, sums, scale)
            parts = parts[(costs.fixed + chunk.table.height * costs.per_row) // 4 :]
        if (grad_bias := self.gradients.bias) is not None:
            arguments = by_pointer(grad), chunk.table, row_scale, grad_bias[span.start : span.stop]
            self._plan.launch(gradients.bias_gradient, ceil_div(grad.shape[1], 64), *arguments, ROWS=64, COLUMNS=64)
        self._summed += chunk.table.height * (span.stop >= len(self._head.weight))
