"""Plans for the loss: which kernels run, in what order.

| wanted | for each chunk of rows |
| --- | --- |
| statistics | one GEMM, which stores only a few values for each strip of a row |
| and an objective's gradients | it also keeps `exp(z - shift)`, the gradient but for a factor a row; two more GEMMs |
| the same, where that is not so | it keeps the products, and one pass turns them into their gradient |
| gradients from those of the statistics | for each slice of the vocabulary, the first GEMM again and the other two |
"""

import math
from collections.abc import Sequence

import torch
import triton.language as tl
from torch import Tensor

from ..gemm import NO_MATRIX, GemmConfig
from ..launch.devices import Device
from ..launch.plan import Plan, PlanBuilder, TensorMeta, Tensors, make_plan
from ..sizes import ceil_div, round_up
from . import epilogues, reference, rows, tiling, workspace
from .chunks import PITCH, Chunk, GradientSums, chunk_costs, chunks, padded_matrix, part_costs, pitched
from .rows import RowResults, Strided
from .spec import Gradients, Head, Known, Results, Spec, Trained, gradient_buffers, programs, result_buffers
from .table import ENTROPY, GRAD, SCALE, STEEPEST, WEIGHTED, Planes, Stores, Table, Vectors
from .workspace import Costs

_DTYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}


def _add_up(total: Tensor, parts: Tensor, scale: Tensor | None) -> None:
    total += parts.sum(0) if scale is None else parts.sum(0) * scale
    parts.zero_()


def _fit_fp16(table: Table, class_weight: Tensor | None, undo: Tensor) -> None:
    """Scale the table's gradients so that the product's gradient fills fp16's range, and write what undoes that."""
    grads = table.data[GRAD.value : 2 * GRAD.value]
    sizes = grads.abs()
    sizes[WEIGHTED.value] *= 1 if class_weight is None else class_weight.abs().amax()
    sizes[ENTROPY.value] *= 1 + table.data[ENTROPY.value].nan_to_num()
    bounds = (sizes.sum(0) * table.data[STEEPEST.value]).nan_to_num(0.0, 0.0)
    largest = bounds.where(torch.arange(len(bounds), device=undo.device) < table.active[0], 0.0).amax()
    torch.clamp(largest / 2**14, min=1e-30, out=undo)
    grads /= undo
    table.data[SCALE.value] = undo


class _Pass:
    """What the forward and the backward share."""

    def __init__(self, plan: PlanBuilder, head: Head, spec: Spec) -> None:
        self.plan, self.spec, self.gradient_buffers = plan, spec, gradient_buffers(head, spec)
        x = plan.reshape(head.x, math.prod(head.x.shape[:-1]), head.x.shape[-1])
        self.head = head = Head(x, head.weight, *map(plan.contiguous, head[2:]))
        self.programs, self.configs = programs(head, spec), tiling.configs(plan.device, head, spec)
        self.vectors = Vectors(head.bias, head.scalars, head.class_weight)
        self.constants = {"TRANSFORM": self.programs.transform, "DTYPE": _DTYPES[x.dtype]}
        self.parts = part_costs(self.configs.grad_x, x.shape[1]) if spec.trained.x else Costs(0, 0)
        self._partial_sums: dict[int, Tensor] = {}

    def planes(self, steepest: bool = False) -> Planes:
        return Planes.of(self.spec.extras.weighted, self.spec.extras.entropy, self.spec.extras.argmax, steepest)

    def scratch(self, height: int, at_least: int = 0) -> Tensor:
        return self.plan.empty((max(self.parts.fixed + height * self.parts.per_row, at_least, 4) // 4,), torch.float32)

    def partial_sums(self, total: Tensor | None, count: int) -> Tensor | None:
        """Zeros, for `_add_up` to add to `total` and to clear again. The first request is the largest."""
        if total is not None and id(total) not in self._partial_sums:
            self._partial_sums[id(total)] = self.plan.empty((count, len(total)), torch.float32)
            self.plan.zero(self._partial_sums[id(total)])
        return self._partial_sums.get(id(total))

    def gather(self, chunk: Chunk, config: GemmConfig, results: RowResults, known: Known | None = None) -> None:
        head = self.head
        self.plan.launch(
            rows.gather_rows,
            chunk.programs,
            x=Strided(head.x, *head.x.stride()),
            w=Strided(head.weight, *head.weight.stride()),
            gathered=pitched(chunk.x),
            chunk=chunk.table,
            chunk_rows=chunk.rows,
            sizes=tuple(head.weight.shape),
            vectors=self.vectors,
            index=head.pick,
            known=known,
            results=RowResults(None, None, None) if head.active is None else results,
            rows=len(head.x),
            EVERY_ROW=known is None and bool(self.spec.logits),
            TRANSFORM=self.programs.transform if known is None else None,
            PRECISION=config.precision,
            BLOCK=512,
        )

    def logit_gradient(
        self, chunk: Chunk, block: Tensor, offset: int | None, sums: GradientSums, scale: Tensor | None = None
    ) -> None:
        """Fill `block` with the gradient of the columns from `offset`, or if that is None of the products in it."""
        config, width = self.configs.pointwise if offset is None else self.configs.recomputed, block.shape[1]
        operands = NO_MATRIX * 2 if offset is None else config.operands(chunk.x, self.head.weight[offset:][:width])
        strips = config.tiles(*block.shape) * config.tile.columns // config.strip
        config.launch(
            self.plan,
            epilogues.gradient_tiles,
            *operands,
            *config.result(block),
            chunk=chunk.table,
            offset=offset or 0,
            sizes=(width, chunk.x.shape[1]),
            vectors=self.vectors,
            scalar_sums=(scalar_sums := self.partial_sums(sums.gradients.scalars, strips)),
            PLANES=self.planes(),
            STRIP=config.strip,
            **self.constants,
        )
        if scalar_sums is not None:
            self.plan.call(_add_up, sums.gradients.scalars, scalar_sums, scale)

    def recompute(self, known: Known, budget: int) -> Gradients:
        plan, head, vocabulary = self.plan, self.head, len(self.head.weight)
        costs = Costs(*map(sum, zip(self.parts, chunk_costs(head), strict=True)))
        height, width = workspace.recomputed_block(len(head.x), vocabulary, head.x.itemsize, costs, budget)
        sums = GradientSums(plan, head, self.configs, self.gradient_buffers, height, width)
        buffer, scratch = padded_matrix(plan, height, width, head.x.dtype), self.scratch(height)
        for chunk in chunks(plan, head, height):
            self.gather(chunk, self.configs.recomputed, RowResults(None, None, sums.gradients.x), known)
            for offset in range(0, vocabulary, width):
                block = buffer[:, : vocabulary - offset]
                self.logit_gradient(chunk, block, offset, sums)
                sums.add(chunk, block, offset, scratch, None)
        return sums.gradients


class _Forward(_Pass):
    def __init__(self, plan: PlanBuilder, head: Head, spec: Spec) -> None:
        super().__init__(plan, head, spec)
        self.results, self.config = Results(*plan.allocate(result_buffers(head, spec))), self.configs.forward
        plan.zero(self.results.column_sums)
        self.undo = plan.empty((), torch.float32) if spec.objective and head.x.dtype == torch.float16 else None
        second_pass = self.programs.dense or self.undo is not None or spec.trained.scalars
        self.stores = Stores(products=second_pass, exponentials=not second_pass) if spec.objective else Stores()
        self.shared = {"STORES": self.stores, "PLANES": self.planes(steepest=self.undo is not None)}
        self.strips = round_up(len(head.weight), self.config.tile.columns) // self.config.strip

    def _reduce(self, chunk: Chunk, partials: Tensor, chunk_logits: Tensor | None) -> None:
        config, weight, results = self.config, self.head.weight, self.results
        column_sums = self.partial_sums(results.column_sums, ceil_div(chunk.rows, config.tile.rows))
        config.launch(
            self.plan,
            epilogues.statistics_tiles,
            *config.operands(chunk.x, weight),
            *(NO_MATRIX if chunk_logits is None else config.result(chunk_logits)),
            chunk=chunk.table,
            all_rows=None if results.logits is None else chunk.rows,
            sizes=tuple(weight.shape),
            vectors=self.vectors,
            outputs=(partials, column_sums),
            logits=results.logits,
            LOGITS=self.programs.logits,
            ACCESS=epilogues.Access.of(0 if results.logits is None else len(weight)),
            RAGGED=len(weight) % config.tile.columns != 0,
            STRIP=config.strip,
            **self.shared,
            **self.constants,
        )
        if column_sums is not None:
            self.plan.call(_add_up, results.column_sums, column_sums, None)

    def _finish(self, chunk: Chunk, partials: Tensor, chunk_logits: Tensor | None, results: RowResults) -> None:
        head = self.head
        self.plan.launch(
            rows.finish_rows,
            chunk.programs,
            partials,
            pitched(chunk_logits),
            gathered=pitched(chunk.x) if self.spec.trained.weight else None,
            chunk=chunk.table,
            sizes=tuple(head.weight.shape),
            scalars=head.scalars,
            terms=head.terms,
            results=results,
            rows=len(head.x),
            strips=self.strips,
            TRANSFORM=self.programs.transform,
            OBJECTIVE=self.programs.objective,
            TERMS=0 if head.terms is None else len(head.terms),
            HALF=head.x.dtype != torch.float32,
            WIDTH=self.config.strip,
            **self.shared,
        )

    def _differentiate(self, chunk: Chunk, scratch: Tensor, chunk_logits: Tensor, sums: GradientSums) -> None:
        if self.undo is not None:
            self.plan.call(_fit_fp16, chunk.table, self.head.class_weight, self.undo)
        if self.stores.products:
            self.logit_gradient(chunk, chunk_logits, None, sums, self.undo)
        is_scaled = self.stores.exponentials or self.undo is not None
        sums.add(chunk, chunk_logits, 0, scratch, chunk.table.data[SCALE.value] if is_scaled else None, self.undo)

    def run(self, budget: int) -> Tensors:
        plan, head, vocabulary = self.plan, self.head, len(self.head.weight)
        partial_bytes = 4 * self.planes(steepest=self.undo is not None).total * self.strips
        fixed, per_row = chunk_costs(head)
        per_row += max(partial_bytes, self.parts.per_row)  # The two take turns in one buffer.
        per_row += 4 * vocabulary // self.config.tile.rows if self.spec.extras.column_sums else 0
        if self.spec.objective:
            costs = Costs(fixed + self.parts.fixed, per_row + round_up(vocabulary, PITCH) * head.x.itemsize)
            height = workspace.kept_rows(len(head.x), costs, head.weight.nbytes, budget, self.configs.grad_x.tile.rows)
            chunk_logits = padded_matrix(plan, height, vocabulary, head.x.dtype)
        else:
            height, chunk_logits = workspace.forward_rows(len(head.x), Costs(fixed, per_row), budget), None
        sums = GradientSums(plan, head, self.configs, self.gradient_buffers, height, vocabulary)
        scratch = self.scratch(height, height * partial_bytes)
        results = RowResults(self.results.statistics, self.results.argmax, sums.gradients.x)
        for chunk in chunks(plan, head, height, self.results.gradient_carrier):
            self.gather(chunk, self.config, results)
            self._reduce(chunk, scratch, chunk_logits)
            self._finish(chunk, scratch, chunk_logits, results)
            if chunk_logits is not None:
                self._differentiate(chunk, scratch, chunk_logits, sums)
        return *self.results, *sums.gradients


def _uses_triton(plan: PlanBuilder, head: Head) -> bool:
    return plan.device.runs_triton and head.x.numel() * head.weight.numel() > 0


def forward(plan: PlanBuilder, head: Head, spec: Spec, budget: int) -> Tensors:
    """The `Results`, and the objective's `Gradients`. The weight's is fp32 if it is a sum of many chunks."""
    if _uses_triton(plan, head):
        return _Forward(plan, head, spec).run(budget)
    results = Results(*plan.allocate(result_buffers(head, spec)))
    gradients = Gradients(*plan.allocate(gradient_buffers(head, spec)))
    plan.call(reference.forward, head, spec, budget, results, gradients)
    return *results, *gradients


def backward(plan: PlanBuilder, head: Head, known: Known, spec: Spec, budget: int) -> Tensors:
    """The `Gradients`, likewise."""
    if _uses_triton(plan, head):
        return _Pass(plan, head, spec).recompute(Known(*map(plan.contiguous, known)), budget)
    gradients = Gradients(*plan.allocate(gradient_buffers(head, spec)))
    plan.call(reference.backward, head, known.grads, spec, budget, gradients)
    return gradients


def _typical(plan: PlanBuilder, tensors: Tensors, trained: Trained, in_forward: bool, budget: int) -> Tensors:
    head = Head(*tensors)  # type: ignore[arg-type]
    if in_forward or not any(trained):
        return forward(plan, head, Spec(objective="log_p" * in_forward, trained=trained), budget)
    return backward(plan, head, Known(None, None), Spec(trained=trained), budget)


def typical_plan(
    device: Device, sizes: Sequence[int], dtype: torch.dtype, trained: Trained, in_forward: bool, budget: int
) -> Plan:
    """For costing: the larger pass of a plain cross-entropy, with `sizes` as its rows, vocabulary and depth."""
    rows, vocabulary, depth = sizes
    metas = tuple(TensorMeta((size, depth), (depth, 1), dtype, torch.device("meta"), 0) for size in (rows, vocabulary))
    return make_plan(_typical, device._replace(runs_triton=True), metas, trained, in_forward, budget)
