"""The loss on the Triton kernels: which of them run, in what order.

| wanted | for each chunk of rows |
| --- | --- |
| statistics | one GEMM, which stores only a few values for each tile's rows |
| and an objective's gradients | it also keeps `exp(z - guess)`, the gradient but for a factor a row; two more GEMMs |
| the same, where that is not so | it keeps the products, and one pass turns them into their gradient |
| gradients from those of the statistics | for each slice of the vocabulary, the first GEMM again and the other two |
"""

import torch
from torch import Tensor

from . import logits, rows, runtime, tiling, workspace
from .chunks import PITCH, Chunk, GradientSums, chunk_costs, chunks, gather, padded_matrix, part_costs, pitched
from .head import Gradients, Head, Recipe, Results, early_dtype, new_results, programs
from .logits import ENTROPY, GRAD, SCALE, STEEPEST, WEIGHTED
from .runtime import ceil_div
from .workspace import Costs, round_up


def _length(tensor: Tensor | None) -> int:
    return 0 if tensor is None else len(tensor)


class _Pass:
    """What the forward and the backward share."""

    def __init__(self, head: Head, recipe: Recipe) -> None:
        self.head, self.recipe, self.programs = head, recipe, programs(head, recipe)
        self.plans = tiling.plans(head, recipe)
        self.vectors = head.bias, head.scalars, head.class_weight
        self.dtype = runtime.DTYPES_IN_TRITON[head.x.dtype]

    def logit_gradient(
        self, chunk: Chunk, kept: Tensor, offset: int | None, sums: GradientSums, scale: Tensor | None = None
    ) -> None:
        """Fill `kept` with the gradient of the columns from `offset`, or if that is None of the products in it."""
        plan, width = self.plans.pointwise if offset is None else self.plans.recomputed, kept.shape[1]
        operands = (None, ()) * 2 if offset is None else plan.operands(chunk.x, self.head.weight[offset:][:width])
        tiles = plan.tiles(len(kept), width) * plan.tile[1] // plan.strip
        scalar_sums = None if sums.scalars is None else sums.scalars.new_zeros((tiles, len(sums.scalars)))
        plan.launch(
            logits.gradient_tiles,
            kept.device,
            *(*operands, *plan.result(kept), chunk.argument, offset or 0, (width, chunk.x.shape[1])),
            *(self.vectors, scalar_sums),
            TRANSFORM=self.programs.transform,
            PLANE=logits.planes_of(self.recipe.extras.split()),
            DTYPE=self.dtype,
            STRIP=plan.strip,
        )
        if sums.scalars is not None and scalar_sums is not None:
            sums.scalars += scalar_sums.sum(0) * (1 if scale is None else scale)


class _Forward(_Pass):
    def __init__(self, head: Head, recipe: Recipe) -> None:
        super().__init__(head, recipe)
        self.results, self.keep = new_results(head, recipe), None
        self.narrow_range = bool(recipe.objective) and head.x.dtype == torch.float16
        if recipe.objective:
            folds = not (self.programs.dense or self.narrow_range or recipe.needed[3])
            self.keep = "exponentials" if folds else "products"
        self.plan = self.plans.forward
        self.planes = logits.planes_of(recipe.extras.split() + ["steepest"] * self.narrow_range)
        self.tiles = round_up(len(head.weight), self.plan.tile[1]) // self.plan.strip

    def statistics(self, chunk: Chunk, partials: Tensor, kept: Tensor | None) -> None:
        head, plan, results, transform = self.head, self.plan, self.results, self.programs.transform
        device, vocabulary = head.x.device, len(head.weight)
        gather(head, chunk, plan, results.logits is not None, None, TRANSFORM=transform)
        sums = results.column_sums
        column_sums = None if sums is None else sums.new_zeros((ceil_div(chunk.rows, plan.tile[0]), vocabulary))
        plan.launch(
            logits.statistics_tiles,
            device,
            *(*plan.operands(chunk.x, head.weight), *((None, ()) if kept is None else plan.result(kept))),
            *(chunk.argument, None if results.logits is None else chunk.rows, tuple(head.weight.shape), self.vectors),
            (partials, column_sums, results.logits),
            TRANSFORM=transform,
            LOGITS=self.programs.logits,
            KEEP=self.keep,
            PLANE=self.planes,
            DTYPE=self.dtype,
            RAGGED=vocabulary % plan.tile[1] != 0,
            STRIP=plan.strip,
        )
        if sums is not None and column_sums is not None:
            sums += column_sums.sum(0)
        runtime.launch(
            rows.merge_rows,
            chunk.programs,
            device,
            *(partials, pitched(kept) if kept is not None and self.keep == "products" else None, chunk.argument),
            *(head.scalars, head.terms, results[:2], len(head.x), self.tiles),
            TRANSFORM=transform,
            OBJECTIVE=self.programs.objective,
            TERMS=_length(head.terms),
            PLANE=self.planes,
            HALF=head.x.dtype != torch.float32,
            WIDTH=plan.strip,
            TILES=256,
        )

    def _fit_fp16(self, chunk: Chunk) -> Tensor:
        """Scale the table's gradients so that the product's gradient fills fp16's range. Returns what undoes that."""
        table, weights = chunk.table, self.head.class_weight
        grads = table[GRAD.value : 2 * GRAD.value]
        sizes = grads.abs()
        sizes[WEIGHTED.value] *= 1 if weights is None else weights.abs().amax()
        sizes[ENTROPY.value] *= 1 + table[ENTROPY.value].nan_to_num()
        bounds = (sizes.sum(0) * table[STEEPEST.value]).nan_to_num(0.0, 0.0)
        largest = bounds.where(torch.arange(len(bounds), device=table.device) < chunk.count[0], 0.0).amax()
        undo = (largest / 2**14).clamp(min=1e-30)
        grads /= undo
        table[SCALE.value] = undo
        return undo

    def gradients(self, chunk: Chunk, scratch: Tensor, kept: Tensor, sums: GradientSums) -> None:
        row_scale = chunk.table[SCALE.value]
        if self.keep == "exponentials":
            gathered = pitched(chunk.x) if self.recipe.needed[1] else None
            arguments = pitched(kept), gathered, scratch, chunk.argument, tuple(self.head.weight.shape)
            options = {"WIDTH": self.plan.strip, "TILES": 1024 // self.plan.strip, "BLOCK": 512}
            runtime.launch(rows.fold_rows, chunk.programs, kept.device, *arguments, **options)
            sums.add(chunk, kept, 0, scratch, row_scale)
        else:
            undo = self._fit_fp16(chunk) if self.narrow_range else None
            self.logit_gradient(chunk, kept, None, sums, undo)
            sums.add(chunk, kept, 0, scratch, None if undo is None else row_scale, undo)

    def run(self, budget: int) -> GradientSums | None:
        head, (vocabulary, depth) = self.head, self.head.weight.shape
        partial_bytes = 4 * (max(self.planes) + 1) * self.tiles
        parts = part_costs(self.plans.grad_x, depth) if self.recipe.needed[0] else Costs(0, 0)
        fixed, per_row = chunk_costs(head)
        per_row += max(partial_bytes, parts.per_row) + _length(self.results.column_sums) * 4 // self.plan.tile[0]
        if self.keep is None:
            height, kept, sums = workspace.forward_rows(len(head.x), Costs(fixed, per_row), budget), None, None
        else:
            per_row += round_up(vocabulary, PITCH) * head.x.element_size()
            height = workspace.kept_rows(len(head.x), Costs(fixed + parts.fixed, per_row), head.weight.nbytes, budget)
            sums = GradientSums(head, self.plans, self.recipe.needed, early_dtype(head.x.dtype), (height, vocabulary))
            kept = padded_matrix(head.x, height, vocabulary)
        scratch_bytes = max(height * partial_bytes, parts.fixed + height * parts.per_row)
        scratch = head.x.new_empty(scratch_bytes // 4, dtype=torch.float32)
        for chunk in chunks(head, height):
            self.statistics(chunk, scratch, kept)
            if kept is not None and sums is not None:
                self.gradients(chunk, scratch, kept, sums)
        return sums


def forward(head: Head, recipe: Recipe, budget: int) -> tuple[Results, Gradients | None]:
    work = _Forward(head, recipe)
    sums = work.run(budget)  # The workspace is freed before an fp32 sum is narrowed.
    return work.results, sums and sums.finish()


def _recompute(work: _Pass, known: tuple[Tensor, Tensor], needed: list[bool], budget: int) -> GradientSums:
    head, plan, (vocabulary, depth) = work.head, work.plans.recomputed, work.head.weight.shape
    parts = part_costs(work.plans.grad_x, depth) if needed[0] else Costs(0, 0)
    costs = Costs(*map(sum, zip(parts, chunk_costs(head), strict=True)))
    height, width = workspace.recomputed_block(len(head.x), vocabulary, head.x.element_size(), costs, budget)
    sums = GradientSums(head, work.plans, needed, head.x.dtype, (height, width))
    buffer = padded_matrix(head.x, height, width)
    scratch = head.x.new_empty((parts.fixed + height * parts.per_row) // 4, dtype=torch.float32)
    for chunk in chunks(head, height):
        gather(head, chunk, plan, False, known, TRANSFORM=None)
        for offset in range(0, vocabulary, width):
            block = buffer[:, : vocabulary - offset]
            work.logit_gradient(chunk, block, offset, sums)
            sums.add(chunk, block, offset, scratch, None)
    return sums


def backward(head: Head, recipe: Recipe, known: tuple[Tensor, Tensor], needed: list[bool], budget: int) -> Gradients:
    """`known` is the statistics and their gradients."""
    return _recompute(_Pass(head, recipe), known, needed, budget).finish()
