"""Plans for the loss: which kernels run, in what order.

| wanted | for each chunk of rows |
| --- | --- |
| statistics | one GEMM, which stores only a few values for each strip of a row |
| and an objective's gradients | it also stores `exp(z - shift)`, the gradient but for a factor a row; two more GEMMs |
| the same, where that is not so | it stores the products, and one pass turns them into their gradient |
| and what the backward needs | it stores the exponentials, which are kept or multiplied by the weight |
| gradients from kept exponentials | the other two GEMMs |
| the same without those | for each slice of the vocabulary, the first GEMM again and the other two |
"""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..gemm.config import TRITON_DTYPES, GemmConfig, by_pointer
from ..gemm.operands import like, operands_of
from ..launch.plan import PlanBuilder, Tensors
from ..sizes import round_up
from . import epilogues, fp16, gather, reference, rows, tiling, workspace
from .chunks import Chunk, Chunks, GradientSums, chunk_costs, costs_of_parts, pitched
from .spec import Gradients, Head, Keeps, Known, Results, Spec, gradient_buffers, programs, result_buffers
from .table import SCALE, Planes, RowResults, Stores, Vectors
from .workspace import Costs

MERGING_WARPS = 16  # A chunk has too few rows to hide the waits for many strips otherwise.


def _add_up(total: Tensor, parts: Tensor, scale: Tensor | None) -> None:
    total += parts.sum(0) if scale is None else parts.sum(0) * scale
    parts.zero_()


def rows_of(table: Tensor | None) -> tuple[Tensor, ...]:
    return () if table is None else tuple(table)


class _Pass:
    """What the forward and the backward share."""

    def __init__(self, plan: PlanBuilder, head: Head, spec: Spec) -> None:
        self.plan, self.spec, self.gradient_buffers = plan, spec, gradient_buffers(head, spec)
        x = plan.reshape(head.x, math.prod(head.x.shape[:-1]), head.x.shape[-1])
        self.programs, self.configs = programs(head, spec), tiling.configs(plan.device, head, spec)
        self.head = head = Head(x, head.weight, *map(plan.contiguous, head[2:]))
        if head.expand is not None and self.configs.forward.cluster > 1:
            self.head = head = head._replace(expand=like(plan, head.expand, head.weight))
        self.vectors = Vectors(head.bias, head.scalars, head.class_weight, *map(rows_of, (head.by_row, head.by_column)))
        self.constants = {
            "TRANSFORM": self.programs.transform,
            "DTYPE": TRITON_DTYPES[x.dtype],
            "GUARDED": spec.guarded,
        }
        self.parts = functools.reduce(Costs.plus, costs_of_parts(head, self.configs) * spec.trained.x, Costs(0, 0))
        self._partial_sums: dict[int, Tensor] = {}

    def planes(self, steepest: bool = False) -> Planes:
        return Planes.of(self.spec.extras.weighted, self.spec.extras.entropy, self.spec.extras.argmax, steepest)

    def buffers(self, heights: list[int], budget: int, at_least: int = 0) -> tuple[Chunks, GradientSums, Tensor]:
        """The last has the parts of the input's gradient, or `at_least` bytes of something else."""
        plan, config, tallest = self.plan, self.configs.gradients, max(heights)
        scratch = plan.empty((max(self.parts.fixed + tallest * self.parts.per_row, at_least, 4) // 4,), torch.float32)
        sums = GradientSums(plan, self.head, self.configs, self.gradient_buffers, len(heights))
        return Chunks(plan, self.head, tallest, budget, config.programs), sums, scratch

    def partial_sums(self, total: Tensor | None, count: int) -> Tensor | None:
        """Zeros, for `_add_up` to add to `total` and to clear again. The first request is the largest."""
        if total is not None and id(total) not in self._partial_sums:
            self._partial_sums[id(total)] = self.plan.empty((count, len(total)), torch.float32)
            self.plan.zero(self._partial_sums[id(total)])
        return self._partial_sums.get(id(total))

    def operands(self, config: GemmConfig, chunk: Chunk, columns: slice) -> tuple[Any, Any, Any]:
        products = ((chunk.x[:, depths], [weight[columns]]) for weight, depths in self.head.weights)
        return operands_of(self.plan, config, *products)

    def gather(self, chunk: Chunk, results: RowResults, known: Known | None = None, kept: Tensor | None = None) -> None:
        head = self.head
        self.plan.launch(
            gather.gather_rows,
            chunk.programs,
            x=by_pointer(head.x)._replace(rows=None),  # Triton would compile anew for some counts.
            ws=tuple(by_pointer(weight) for weight, _ in head.weights),
            gathered=pitched(chunk.x) if kept is None or self.spec.trained.any_weight else None,
            chunk=chunk.table,
            chunk_rows=chunk.rows,
            vectors=self.vectors,
            index=head.pick,
            known=known or Known(None, None),
            kept=None if kept is None else pitched(chunk.of(kept)),
            results=results,
            rows=len(head.x),
            EVERY_ROW=known is None and bool(self.spec.logits),
            TRANSFORM=self.programs.transform if known is None else None,
            PRECISION=self.configs.forward.precision,
            BLOCK=512,
        )

    def logit_gradient(
        self, chunk: Chunk, block: Tensor, offset: int | None, sums: GradientSums, scale: Tensor | None = None
    ) -> None:
        """Fill `block` with the gradient of the columns from `offset`, or if that is None of the products in it."""
        config, width = self.configs.pointwise if offset is None else self.configs.recomputed, block.shape[1]
        strips = config.tiles(*block.shape) * config.rows * config.columns // (config.block * config.strip)
        x, ws, addends = (
            (config.left(block), (), ())
            if offset is None
            else self.operands(config, chunk, slice(offset, offset + width))
        )
        given = epilogues.LogitGradient(
            x=x,
            ws=ws,
            addends=addends,
            out=config.in_strips(block, padded=True),
            chunk=chunk.table,
            columns=width,
            depth=self.head.weight.shape[1],
            vectors=self.vectors,
            scalar_sums=(scalar_sums := self.partial_sums(sums.gradients.scalars, strips)),
            PLANES=self.planes(),
            **self.constants,
        )
        config.launch(self.plan, epilogues.gradient_tiles, given, offset or 0)
        if scalar_sums is not None:
            self.plan.call(_add_up, sums.gradients.scalars, scalar_sums, scale)


class _Backward(_Pass):
    def run(self, known: Known, budget: int) -> Gradients:
        """The active rows are recomputed. Those with a factor were kept."""
        plan, head, vocabulary = self.plan, self.head, len(self.head.weight)
        kept = 0 if known.exponentials is None else min(len(known.exponentials), len(head.x))
        rest = len(head.x) - (0 if self.spec.metrics else kept)
        budget = workspace.beside_kept(budget) if kept and not self.spec.keeps.all_rows else budget
        costs = chunk_costs(head, budget).plus(self.parts)
        costs = costs._replace(per_row=max(costs.per_row, 1))
        resumed = workspace.heights(kept, costs.rows_within(budget // 2))
        recomputed = workspace.heights(rest, workspace.recomputed_rows(rest, costs, budget, len(resumed)))
        chunks, sums, parts = self.buffers(resumed + recomputed, budget)
        cleared, scratch = RowResults(grad_x=sums.gradients.x), (parts, chunks.arrivals)
        if resumed:
            matrix = known.exponentials[:, :vocabulary]
            for chunk in chunks.of(known.factors[0], resumed, lambda it: self.gather(it, cleared, known, matrix)):
                sums.add(chunk, chunk.of(matrix), range(vocabulary), scratch, chunk.table.data[SCALE.value])
        if recomputed:
            others, results = costs.fixed + max(resumed + recomputed) * costs.per_row, RowResults() if kept else cleared
            width = workspace.recomputed_columns(vocabulary, recomputed[0] * head.x.itemsize, others, budget)
            buffer = plan.padded(recomputed[0], width, head.x.dtype, workspace.PITCH)
            for chunk in chunks.of(head.active, recomputed, lambda it: self.gather(it, results, known)):
                for offset in range(0, vocabulary, width):
                    self.logit_gradient(chunk, block := buffer[: len(chunk.x), : vocabulary - offset], offset, sums)
                    sums.add(chunk, block, range(offset, offset + width), scratch, None)
        return sums.gradients


class _Product(NamedTuple):
    """How a chunk's first GEMM runs."""

    config: GemmConfig
    stores: Stores
    planes: Planes
    strips: int

    @property
    def partial_bytes(self) -> int:
        """For each row."""
        return 4 * self.planes.total * self.strips


class Forward(_Pass):
    def __init__(self, plan: PlanBuilder, head: Head, spec: Spec, budget: int) -> None:
        super().__init__(plan, head, spec)
        self.results = Results(*plan.allocate(result_buffers(head, spec, budget)))
        plan.zero(self.results.column_sums)
        self.undo = plan.empty((), torch.float32) if spec.objective and head.x.dtype == torch.float16 else None
        second_pass = self.programs.dense or self.undo is not None or spec.trained.scalars
        self.storing = self._product(self.configs.forward, Stores(products=second_pass, exponentials=not second_pass))
        plain = tiling.configs(plan.device, self.head, spec._replace(objective="", keeps=Keeps()))
        self.reducing = self._product(plain.forward, Stores())

    def _product(self, config: GemmConfig, stores: Stores) -> _Product:
        strips = round_up(len(self.head.weight), config.columns) // config.strip
        return _Product(config, stores, self.planes(steepest=self.undo is not None), strips)

    def _reduce(self, chunk: Chunk, product: _Product, partials: Tensor | None, chunk_logits: Tensor | None) -> None:
        config, weight, results = product.config, self.head.weight, self.results
        blocks = round_up(chunk.rows, config.rows) // config.block
        outputs = [] if results.logits is None else [by_pointer(results.logits.view(-1, len(weight)))]
        x, (w,), addends = self.operands(config, chunk, slice(None))
        given = epilogues.Statistics(
            x=x,
            w=w,
            addends=addends,
            outputs=(*outputs, *([] if chunk_logits is None else [config.in_strips(chunk_logits, padded=True)])),
            chunk=chunk.table,
            columns=len(weight),
            depth=weight.shape[1],
            vectors=self.vectors,
            partials=partials,
            column_sums=(column_sums := self.partial_sums(results.column_sums, blocks)),
            logits=results.logits,
            LOGITS=self.programs.logits,
            VECTOR=1 if results.logits is None else math.gcd(len(weight), 8),
            STORES=product.stores,
            PLANES=product.planes,
            RAGGED=len(weight) % config.columns != 0,
            **self.constants,
        )
        config.launch(self.plan, epilogues.statistics_tiles, given, None if results.logits is None else chunk.rows)
        if column_sums is not None:
            self.plan.call(_add_up, results.column_sums, column_sums, None)

    def _finish(
        self, chunk: Chunk, product: _Product, partials: Tensor, chunk_logits: Tensor | None, results: RowResults
    ) -> None:
        head, warps = self.head, MERGING_WARPS if product.stores.products and product.strips > 1024 else 4
        self.plan.launch(
            rows.finish_rows,
            chunk.programs,
            partials,
            pitched(chunk_logits),
            gathered=pitched(chunk.x) if self.spec.trained.any_weight else None,
            chunk=chunk.table,
            sizes=(len(head.weight), head.x.shape[1]),
            vectors=self.vectors,
            terms=head.terms,
            results=results,
            rows=len(head.x),
            strips=product.strips,
            TRANSFORM=self.programs.transform,
            OBJECTIVE=self.programs.objective,
            TERMS=0 if head.terms is None else len(head.terms),
            STORES=product.stores,
            PLANES=product.planes,
            HALF=head.x.dtype != torch.float32,
            WIDTH=product.config.strip,
            STRIPS=64 * warps,
            num_warps=warps,
        )

    def _differentiate(self, chunk: Chunk, scratch: tuple[Tensor, Tensor], block: Tensor, sums: GradientSums) -> None:
        stores, vocabulary = self.storing.stores, len(self.head.weight)
        if self.undo is not None:
            arguments = chunk.table, self.head.class_weight, vocabulary, self.undo
            self.plan.launch(fp16.fit_fp16, 1, *arguments, BLOCK=2048, num_warps=16)
        if stores.products:
            self.logit_gradient(chunk, block, None, sums, self.undo)
        row_scale = chunk.table.data[SCALE.value] if stores.exponentials or self.undo is not None else None
        sums.add(chunk, block, range(vocabulary), scratch, row_scale, self.undo)

    def _heights(self, budget: int, partial_bytes: int) -> tuple[list[int], list[int]]:
        """Of the chunks that store their logits in some form, and of those after them."""
        head, kept, (count, vocabulary) = (
            self.head,
            self.results.exponentials,
            (len(self.head.x), len(self.head.weight)),
        )
        per_row = max(partial_bytes, self.parts.per_row)  # The two take turns in one buffer.
        per_row += 4 * vocabulary // self.configs.forward.block if self.spec.extras.column_sums else 0
        costs = chunk_costs(head, budget).plus(Costs(self.parts.fixed, per_row))
        if self.spec.stores and kept is None:
            costs = costs.plus(Costs(0, round_up(vocabulary, workspace.PITCH) * head.x.itemsize))
            summed = head.weight.nbytes * self.spec.trained.weight
            height = workspace.stored_rows(
                count, costs, summed, budget, self.configs.gradients.rows, head.x.dtype == torch.bfloat16
            )
            padded = round_up(count, workspace.ROWS)
            return [min(height, padded - start) for start in range(0, count, height)], []
        stored, most = 0 if kept is None else min(len(kept), count), costs.rows_within(budget)
        return workspace.heights(stored, most), workspace.heights(count - stored, most)

    def run(self, budget: int) -> Tensors:
        head, results, vocabulary = self.head, self.results, len(self.head.weight)
        if self.spec.keeps.exponentials:  # Taller chunks would not be faster.
            budget = workspace.beside_kept(budget)
        elif not self.spec.stores:
            budget = min(budget, workspace.FORWARD)
        partial_bytes = max(
            self.storing.partial_bytes, self.reducing.partial_bytes * (results.exponentials is not None)
        )
        storing, others = self._heights(budget, partial_bytes)
        chunks, sums, scratch = self.buffers(storing + others, budget, max(storing + others) * partial_bytes)
        reused = storing and results.exponentials is None
        block = self.plan.padded(storing[0], vocabulary, head.x.dtype, workspace.PITCH) if reused else None
        by_row = RowResults(results.statistics, results.argmax, results.factors, sums.gradients.x)
        cleared = RowResults(factors=results.factors) if head.active is None else by_row
        each = chunks.of(head.active, storing + others, lambda it: self.gather(it, cleared), results.gradient_carrier)
        for at, chunk in enumerate(each):
            product, chunk_logits = self.reducing, None
            if at < len(storing):
                product = self.storing
                chunk_logits = (
                    chunk.of(results.exponentials)[:, :vocabulary] if block is None else block[: len(chunk.x)]
                )
            self._reduce(chunk, product, scratch, chunk_logits)
            self._finish(chunk, product, scratch, chunk_logits, by_row)
            if block is not None:
                self._differentiate(chunk, (scratch, chunks.arrivals), block[: len(chunk.x)], sums)
        return *results, *sums.gradients


def _uses_triton(plan: PlanBuilder, head: Head) -> bool:
    return plan.device.runs_triton and head.x.numel() * head.weight.numel() > 0


def forward(plan: PlanBuilder, head: Head, spec: Spec, budget: int) -> Tensors:
    """The `Results`, and the `Gradients` that the forward computes. The weight's is fp32 if it sums many chunks."""
    if _uses_triton(plan, head):
        return Forward(plan, head, spec, budget).run(budget)
    results = Results(*plan.allocate(result_buffers(head, spec, budget)))
    gradients = Gradients(*plan.allocate(gradient_buffers(head, spec)))
    plan.call(reference.forward, head, spec, budget, results, gradients)
    return *results, *gradients


def backward(plan: PlanBuilder, head: Head, known: Known, spec: Spec, budget: int) -> Tensors:
    """The `Gradients`, likewise."""
    if _uses_triton(plan, head):
        return _Backward(plan, head, spec).run(Known(*map(plan.contiguous, known)), budget)
    gradients = Gradients(*plan.allocate(gradient_buffers(head, spec)))
    plan.call(reference.backward, head, known.grads, spec, budget, gradients)
    return gradients
