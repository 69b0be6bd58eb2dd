"""The plan for any loss. For each chunk of rows: each head's GEMM, the sweeps, and the gradients' GEMMs.

A GEMM stores its rounded product and takes one logsumexp on the way. A frozen second head is done with once its rows
are swept, so it takes half a chunk at a time.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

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

    def costs(self, budget: int, share: int) -> Costs:
        """For each row of a chunk, of which it holds one in `share`."""
        stored = round_up(len(self.head.weight), workspace.PITCH) * self.head.x.itemsize
        own = Costs(self.parts.fixed, stored + max(self.product.partial_bytes, self.parts.per_row))
        fixed, per_row = own.plus(chunk_costs(self.head, budget))
        return Costs(fixed + workspace.ROWS * per_row * (share - 1) // share, ceil_div(per_row, share))

    def stored_chunks(self, heights: list[int], budget: int) -> Iterator[Chunk]:
        """Each is in `block` until the next."""
        head, tallest = self.head, max(heights)
        self.chunks, self.sums, self.scratch = self.buffers(heights, budget, tallest * self.product.partial_bytes)
        self.block = self.plan.padded(tallest, len(head.weight), head.x.dtype, workspace.PITCH)
        cleared = RowResults(grad_x=self.sums.gradients.x)
        for chunk in self.chunks.of(head.active, heights, lambda it: self.gather(it, cleared)):
            block = self.block[: len(chunk.x)]
            self._reduce(chunk, self.product, self.scratch if self.reduces else None, block)
            if self.reduces:
                self._finish(chunk, self.product, self.scratch, block, RowResults(self.results.statistics))
            yield chunk

    def differentiate(self, chunk: Chunk) -> None:
        scratch = self.scratch, self.chunks.arrivals
        self.sums.add(chunk, self.block[: len(chunk.x)], range(len(self.head.weight)), scratch, None)


def _heights(heads: Sequence[_Head], budget: int) -> tuple[list[int], list[list[int]]]:
    """Of the chunks, and of the parts in which each is swept."""
    first, count = heads[0], len(heads[0].head.x)
    share = 2 if heads[1:] and any(first.spec.trained) and not any(heads[1].spec.trained) else 1
    costs = functools.reduce(Costs.plus, (head.costs(budget, 1 if head is first else share) for head in heads))
    summed = sum(it.head.weight.nbytes * it.spec.trained.weight for it in heads)
    narrow = first.head.x.dtype == torch.bfloat16
    height = workspace.stored_rows(count, costs, summed, budget, first.configs.gradients.rows, narrow)
    heights = [min(height, round_up(count, workspace.ROWS) - start) for start in range(0, count, height)]
    return heights, [workspace.heights(it, round_up(ceil_div(height, share), workspace.ROWS)) for it in heights]


def _sweep(
    heads: Sequence[_Head], chunks: Sequence[Chunk], given: Inputs, schedule: Schedule, shown: Any, results: Any
) -> None:
    """The rows of the last head's chunk."""
    chunk, columns = chunks[-1], len(given.weight)
    above = [chunk.table.start - it.table.start for it in chunks]
    products = [pitched(head.block[start:]) for head, start in zip(heads, above, strict=True)]
    tables = [it.table.data[:, start:] for head, it, start in zip(heads, chunks, above, strict=True) if head.reduces]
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
        rows.Entries(tuple(products), tiles, rows_of(given.by_column), columns),
        tuple(product for product, head in zip(products, heads, strict=True) if any(head.spec.trained)),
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
    schedule, heads = schedule_of(spec, given.counts), list[_Head]()
    for head, transform, trained in zip(given.heads, schedule.transforms, spec.trained.heads, strict=False):
        own = single.Spec(transform or "u", trained=trained)
        own = own if heads else own._replace(logits=spec.logits, logits_dtype=spec.logits_dtype)
        heads.append(_Head(plan, head, own, transform is not None))
    results = Results(*plan.allocate(result_buffers(given, spec)._replace(logits=None)))
    buffers = gradient_buffers(given, spec)
    by_scalars, by_rows = plan.allocate([buffers.scalars, buffers.by_row])
    plan.zero(
        results.gradient_carrier, *[results.table, results.picked, by_scalars, by_rows] * (given.active is not None)
    )
    vectors = rows_of(results.table) + rows_of(by_scalars) + rows_of(by_rows)

    heights, parts = _heights(heads, budget)
    first, *others = heads
    later = [head.stored_chunks([height for part in parts for height in part], budget) for head in others]
    for chunk, own_parts in zip(first.stored_chunks(heights, budget), parts, strict=True):
        for _ in own_parts:
            chunks = [chunk, *map(next, later)]
            _sweep(heads, chunks, given, schedule, results.picked, vectors)
        for each, its_chunk in zip(heads, chunks, strict=True):
            each.differentiate(its_chunk)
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
