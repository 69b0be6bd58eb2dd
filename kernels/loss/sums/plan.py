"""The plan for any loss. For each chunk of rows: each head's GEMM, the sweeps, and the gradients' GEMMs.

A GEMM stores its rounded product and takes one logsumexp on the way. If just one of two heads is trained, one buffer
must hold the chunk's gradient, and the other is free once its rows are swept. So one head takes half a chunk at a time.
It is the shallower, whose weight costs less to read twice.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...gemm.config import by_pointer
from ...launch.plan import PlanBuilder, Tensors
from ...sizes import ceil_div, next_power_of_2, round_up
from .. import spec as single
from .. import workspace
from ..chunks import Chunk, chunk_costs, pitched
from ..plan import Forward, rows_of
from ..table import LOG_SUM, ROW_PADDING, TOP, RowResults, Stores
from ..workspace import Costs
from . import reference, rows
from .schedule import Schedule, schedule_of
from .spec import Gradients, Inputs, Results, Spec, gradient_buffers, result_buffers

BLOCK, WARPS = 4096, 4  # entries that a program has in hand, and its warps


class _Head(Forward):
    """The GEMMs of one."""

    def __init__(self, plan: PlanBuilder, head: single.Head, spec: single.Spec, reduces: bool) -> None:
        super().__init__(plan, head, spec, 0)
        self.product, self.reduces = self._product(self.configs.stored, Stores(products=True)), reduces
        self.pieces = 1  # of a chunk, which its GEMM takes one at a time

    def costs(self, budget: int) -> Costs:
        stored = round_up(len(self.head.weight), workspace.PITCH) * self.head.x.itemsize
        scratch = max(ceil_div(self.product.partial_bytes, self.pieces), self.parts.per_row)
        own = Costs(self.parts.fixed + workspace.ROWS * stored * (self.pieces - 1), stored // self.pieces + scratch)
        return own.plus(chunk_costs(self.head, budget))

    def gathered_chunks(self, heights: list[int], budget: int) -> Iterator[Chunk]:
        head, tallest = self.head, _piece_height(heights, self.pieces)
        self.chunks, self.sums, self.scratch = self.buffers(heights, budget, tallest * self.product.partial_bytes)
        self.block = self.plan.padded(tallest, len(head.weight), head.x.dtype, workspace.PITCH)
        cleared = RowResults(grad_x=self.sums.gradients.x)
        return self.chunks.of(head.active, heights, lambda it: self.gather(it, cleared))

    def multiply(self, chunk: Chunk) -> None:
        block = self.block[: len(chunk.x)]
        self._reduce(chunk, self.product, self.scratch if self.reduces else None, block)
        if self.reduces:
            self._finish(chunk, self.product, self.scratch, block, RowResults(self.results.statistics))

    def differentiate(self, chunk: Chunk, block: Tensor) -> None:
        scratch = self.scratch, self.chunks.arrivals
        self.sums.add(chunk, block[: len(chunk.x)], range(len(self.head.weight)), scratch, None)


def _piece_height(heights: Sequence[int], pieces: int) -> int:
    return round_up(ceil_div(max(heights), pieces), workspace.ROWS)


def _heights(heads: Sequence[_Head], budget: int) -> list[int]:
    first, count = heads[0], len(heads[0].head.x)
    costs = functools.reduce(Costs.plus, (head.costs(budget) for head in heads))
    summed = sum(it.head.weight.nbytes * it.spec.trained.weight for it in heads)
    narrow = first.head.x.dtype == torch.bfloat16
    copies = sum(1 / head.pieces for head in heads)
    height = workspace.stored_rows(count, costs, summed, budget, first.configs.gradients.rows, narrow, copies)
    return [min(height, round_up(count, workspace.ROWS) - start) for start in range(0, count, height)]


class _Rows(NamedTuple):
    """Those that are swept in one launch."""

    chunks: Sequence[Chunk]  # for each head
    products: Sequence[Tensor]  # likewise
    gradients: Sequence[Tensor]  # for each head that is trained, where they go


def _sweep(heads: Sequence[_Head], own: _Rows, given: Inputs, schedule: Schedule, shown: Any, results: Any) -> None:
    chunk, columns = own.chunks[0], len(given.weight)
    tables = [it.table.data for head, it in zip(heads, own.chunks, strict=True) if head.reduces]
    statistics = tuple(table[at.value] for table in tables for at in (TOP, LOG_SUM))
    tiles = tuple(map(by_pointer, given.tiles))
    slots = 0 if given.picks is None else given.picks.shape[1]
    width = max(min(next_power_of_2(columns), BLOCK), rows.VECTOR.value)
    height = min(BLOCK // max(width, next_power_of_2(slots)), ROW_PADDING.value)
    scalars = () if given.scalars is None else given.scalars.split(1)
    heads[0].plan.launch(
        rows.reduce_rows,
        round_up(chunk.rows, ROW_PADDING.value) // height,
        chunk.table,
        rows.Entries(tuple(map(pitched, own.products)), tiles, rows_of(given.by_column), columns),
        tuple(map(pitched, own.gradients)),
        rows.Known(scalars, rows_of(given.by_row) + rows_of(given.terms), statistics),
        rows_of(given.tile_rows),
        rows.Picks(given.picks, rows_of(given.by_pick), shown, slots) if schedule.picks else None,
        results,
        STAGES=rows.stages_text(schedule.stages),
        PICKS=schedule.picks,
        ROW=schedule.row,
        ROWS=height,
        WIDTH=width,
        SLOTS=max(next_power_of_2(slots), rows.VECTOR.value),
        HALF=given.x.dtype != torch.float32,
        num_warps=WARPS,
        enable_fp_fusion=False,  # A logit less the row's largest must be 0 there, whatever their size.
        sanitize_overflow=False,
    )


def _in_triton(plan: PlanBuilder, given: Inputs, spec: Spec, budget: int) -> Tensors:
    loose = ("x", "weight", "second_x", "second_weight", "tile", "second_tile")
    given = Inputs._make(it if name in loose else plan.contiguous(it) for name, it in given._asdict().items())
    schedule, heads = schedule_of(spec, given.counts, given.x.dtype != torch.float32), list[_Head]()
    for operands, transform, wanted in zip(given.heads, schedule.transforms, spec.trained.heads, strict=False):
        own = single.Spec(transform or "u", trained=wanted)
        own = own if heads else own._replace(logits=spec.logits, logits_dtype=spec.logits_dtype)
        heads.append(_Head(plan, operands, own, transform is not None))
    results = Results(*plan.allocate(result_buffers(given, spec)._replace(logits=None)))
    buffers = gradient_buffers(given, spec)
    by_scalars, by_rows = plan.allocate([buffers.scalars, buffers.by_row])
    plan.zero(
        results.gradient_carrier, *[results.table, results.picked, by_scalars, by_rows] * (given.active is not None)
    )
    vectors = rows_of(results.table) + rows_of(by_scalars) + rows_of(by_rows)

    first, *others = heads
    trained = [head for head in heads if any(head.spec.trained)]
    is_few = given.rows < 2 * workspace.FEWEST_STORED_ROWS and budget >= workspace.GENEROUS  # Halves would be slow.
    halves = len(trained) == len(others) == 1 and not is_few
    halved = min(heads, key=lambda it: it.head.x.shape[1]) if halves else None
    if halved is not None:
        halved.pieces = 2
    holders = [head for head in (trained if halved is None else heads) if head is not halved]  # of the gradients
    heights = _heights(heads, budget)
    step = _piece_height(heights, 1 if halved is None else 2)
    for chunks in zip(*[head.gathered_chunks(heights, budget) for head in heads], strict=True):
        for head, chunk in zip(heads, chunks, strict=True):
            if head is not halved:
                head.multiply(chunk)
        for above in range(0, chunks[0].table.height, step):
            parts = [chunk.part(above, min(step, chunk.table.height - above)) for chunk in chunks]
            if halved is not None:
                halved.multiply(parts[heads.index(halved)])
            products = [head.block if head is halved else head.block[above:] for head in heads]
            own_rows = _Rows(parts, products, [holder.block[above:] for holder in holders])
            _sweep(heads, own_rows, given, schedule, results.picked, vectors)
        for head, holder in zip(trained, holders, strict=True):
            head.differentiate(chunks[heads.index(head)], holder.block)
    second = others[0].sums.gradients[:3] if others else [None] * 3
    own_gradients = first.sums.gradients._replace(scalars=by_scalars)
    return *results._replace(logits=first.results.logits), *own_gradients, *second, by_rows


def forward(plan: PlanBuilder, given: Inputs, spec: Spec, budget: int) -> Tensors:
    """The `Results` and the `Gradients`. A weight's is fp32 if it sums many chunks."""
    if plan.device.runs_triton and all(head.x.numel() * head.weight.numel() for head in given.heads):
        return _in_triton(plan, given, spec, budget)
    results = Results(*plan.allocate(result_buffers(given, spec)))
    gradients = Gradients(*plan.allocate(gradient_buffers(given, spec)))
    plan.call(reference.forward, given, spec, budget, results, gradients)
    return *results, *gradients
