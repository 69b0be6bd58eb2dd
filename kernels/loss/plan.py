"""The loss on the Triton kernels: which of them run, in what order.

| wanted | for each chunk of rows |
| --- | --- |
| statistics | one GEMM, which stores only a few values for each strip of a row |
| and an objective's gradients | it also keeps `exp(z - guess)`, the gradient but for a factor a row; two more GEMMs |
| the same, where that is not so | it keeps the products, and one pass turns them into their gradient |
| gradients from those of the statistics | for each slice of the vocabulary, the first GEMM again and the other two |
"""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from ..launch import devices
from ..launch import plan as tape
from ..launch.devices import ceil_div
from . import epilogues, rows, tiling, workspace
from .chunks import PITCH, Chunk, GradientSums, chunk_costs, chunks, gather, padded_matrix, part_costs, pitched
from .epilogues import ENTROPY, GRAD, SCALE, STEEPEST, WEIGHTED
from .spec import Gradients, Head, Recipe, Results, early_dtype, new_results, programs
from .workspace import Costs, round_up


class _Pass:
    """What the forward and the backward share."""

    def __init__(self, head: Head, recipe: Recipe, needed: list[bool]) -> None:
        self.head, self.recipe, self.needed, self.programs = head, recipe, needed, programs(head, recipe)
        self.plans = tiling.plans(head, recipe)
        self.vectors = head.bias, head.scalars, head.class_weight
        self.constants = {"TRANSFORM": self.programs.transform, "DTYPE": devices.DTYPES_IN_TRITON[head.x.dtype]}
        self.parts = part_costs(self.plans.grad_x, head.x.shape[1]) if needed[0] else Costs(0, 0)

    def scratch(self, height: int, at_least: int = 0) -> Tensor:
        size = max(self.parts.fixed + height * self.parts.per_row, at_least, 4)
        return tape.allocate(self.head.x, [size // 4], torch.float32)

    def logit_gradient(
        self, chunk: Chunk, kept: Tensor, offset: int | None, sums: GradientSums, scale: Tensor | None = None
    ) -> None:
        """Fill `kept` with the gradient of the columns from `offset`, or if that is None of the products in it."""
        plan, width = self.plans.pointwise if offset is None else self.plans.recomputed, kept.shape[1]
        operands = (None, ()) * 2 if offset is None else plan.operands(chunk.x, self.head.weight[offset:][:width])
        total, strips = sums.gradients.scalars, plan.tiles(len(kept), width) * plan.tile[1] // plan.strip
        scalar_sums = None if total is None else total.new_zeros((strips, len(total)))
        sizes, planes = (width, chunk.x.shape[1]), epilogues.planes_of(self.recipe.extras.split())
        arguments = *operands, *plan.result(kept), chunk.argument, offset or 0, sizes, self.vectors, scalar_sums
        plan.launch(epilogues.gradient_tiles, kept.device, *arguments, PLANE=planes, STRIP=plan.strip, **self.constants)
        if total is not None and scalar_sums is not None:
            tape.spoil()
            total += scalar_sums.sum(0) * (1 if scale is None else scale)

    def recompute(self, known: tuple[Tensor, Tensor], budget: int) -> Gradients:
        head, vocabulary = self.head, len(self.head.weight)
        costs = Costs(*map(sum, zip(self.parts, chunk_costs(head), strict=True)))
        height, width = workspace.recomputed_block(len(head.x), vocabulary, head.x.element_size(), costs, budget)
        sums = GradientSums(head, self.plans, self.needed, head.x.dtype, (height, width))
        buffer, scratch = padded_matrix(head.x, height, width), self.scratch(height)
        for chunk in chunks(head, height):
            gather(head, chunk, self.plans.recomputed, False, known, TRANSFORM=None)
            for offset in range(0, vocabulary, width):
                block = buffer[:, : vocabulary - offset]
                self.logit_gradient(chunk, block, offset, sums)
                sums.add(chunk, block, offset, scratch, None)
        return sums.gradients


class _Forward(_Pass):
    def __init__(self, head: Head, recipe: Recipe) -> None:
        super().__init__(head, recipe, recipe.needed)
        self.results, self.keep, self.plan = new_results(head, recipe), None, self.plans.forward
        self.narrow_range = bool(recipe.objective) and head.x.dtype == torch.float16
        if recipe.objective:
            folds = not (self.programs.dense or self.narrow_range or recipe.needed[3])
            self.keep = "exponentials" if folds else "products"
        self.planes = epilogues.planes_of(recipe.extras.split() + ["steepest"] * self.narrow_range)
        self.strips = round_up(len(head.weight), self.plan.tile[1]) // self.plan.strip

    def _reduce(self, chunk: Chunk, partials: Tensor, kept: Tensor | None) -> None:
        head, plan, (_, _, total, shown) = self.head, self.plan, self.results
        vocabulary = len(head.weight)
        column_sums = None if total is None else total.new_zeros((ceil_div(chunk.rows, plan.tile[0]), vocabulary))
        plan.launch(
            epilogues.statistics_tiles,
            head.x.device,
            *(*plan.operands(chunk.x, head.weight), *((None, ()) if kept is None else plan.result(kept))),
            *(chunk.argument, None if shown is None else chunk.rows, tuple(head.weight.shape), self.vectors),
            *((partials, column_sums), shown),
            LOGITS=self.programs.logits,
            ACCESS=epilogues.access_to_logits(0 if shown is None else vocabulary),
            KEEP=self.keep,
            PLANE=self.planes,
            RAGGED=vocabulary % plan.tile[1] != 0,
            STRIP=plan.strip,
            **self.constants,
        )
        if total is not None and column_sums is not None:
            tape.spoil()
            total += column_sums.sum(0)

    def _merge(self, chunk: Chunk, partials: Tensor, kept: Tensor | None) -> None:
        head = self.head
        devices.launch(
            rows.merge_rows,
            chunk.programs,
            head.x.device,
            *(partials, pitched(kept) if kept is not None and self.keep == "products" else None, chunk.argument),
            *(head.scalars, head.terms, self.results[:2], len(head.x), self.strips),
            TRANSFORM=self.programs.transform,
            OBJECTIVE=self.programs.objective,
            TERMS=0 if head.terms is None else len(head.terms),
            PLANE=self.planes,
            HALF=head.x.dtype != torch.float32,
            WIDTH=self.plan.strip,
            TILES=256,
        )

    def _fit_fp16(self, chunk: Chunk) -> Tensor:
        """Scale the table's gradients so that the product's gradient fills fp16's range. Returns what undoes that."""
        tape.spoil()
        table, weights = chunk.table, self.head.class_weight
        grads = table[GRAD.value : 2 * GRAD.value]
        sizes = grads.abs()
        sizes[WEIGHTED.value] *= 1 if weights is None else weights.abs().amax()
        sizes[ENTROPY.value] *= 1 + table[ENTROPY.value].nan_to_num()
        bounds = (sizes.sum(0) * table[STEEPEST.value]).nan_to_num(0.0, 0.0)
        largest = bounds.where(torch.arange(len(bounds), device=table.device) < chunk.active[0], 0.0).amax()
        undo = (largest / 2**14).clamp(min=1e-30)
        grads /= undo
        table[SCALE.value] = undo
        return undo

    def _differentiate(self, chunk: Chunk, scratch: Tensor, kept: Tensor, sums: GradientSums) -> None:
        row_scale = chunk.table[SCALE.value]
        if self.keep == "exponentials":
            gathered = pitched(chunk.x) if self.needed[1] else None
            arguments = pitched(kept), gathered, scratch, chunk.argument, tuple(self.head.weight.shape)
            options = {"WIDTH": self.plan.strip, "TILES": 1024 // self.plan.strip, "BLOCK": 512}
            devices.launch(rows.fold_rows, chunk.programs, kept.device, *arguments, **options)
            sums.add(chunk, kept, 0, scratch, row_scale)
        else:
            undo = self._fit_fp16(chunk) if self.narrow_range else None
            self.logit_gradient(chunk, kept, None, sums, undo)
            sums.add(chunk, kept, 0, scratch, None if undo is None else row_scale, undo)

    def run(self, budget: int) -> tape.Tensors:
        head, vocabulary = self.head, len(self.head.weight)
        partial_bytes = 4 * (max(self.planes) + 1) * self.strips
        fixed, per_row = chunk_costs(head)
        per_row += max(partial_bytes, self.parts.per_row)  # The two take turns in one buffer.
        per_row += 0 if self.results.column_sums is None else 4 * vocabulary // self.plan.tile[0]
        if self.keep is None:
            height, kept, sums = workspace.forward_rows(len(head.x), Costs(fixed, per_row), budget), None, None
        else:
            costs = Costs(fixed + self.parts.fixed, per_row + round_up(vocabulary, PITCH) * head.x.element_size())
            height = workspace.kept_rows(len(head.x), costs, head.weight.nbytes, budget, self.plans.grad_x.tile[0])
            sums = GradientSums(head, self.plans, self.needed, early_dtype(head.x.dtype), (height, vocabulary))
            kept = padded_matrix(head.x, height, vocabulary)
        scratch = self.scratch(height, height * partial_bytes)
        for chunk in chunks(head, height):
            gather(head, chunk, self.plan, bool(self.recipe.logits), None, TRANSFORM=self.programs.transform)
            self._reduce(chunk, scratch, kept)
            self._merge(chunk, scratch, kept)
            if kept is not None and sums is not None:
                self._differentiate(chunk, scratch, kept, sums)
        return *self.results, *([None] * 4 if sums is None else sums.gradients)


def _run(launcher: Callable[[], tape.Tensors], constants: Hashable, inputs: tape.Tensors, x: Tensor) -> tape.Tensors:
    return tape.run(launcher, (constants, tiling.precision(x)), inputs, x.device)


def _narrowed(sums: tape.Tensors, dtype: torch.dtype) -> Gradients:
    """By now the workspace is free, so an fp32 sum and its rounded copy do not add to the peak."""
    grads = Gradients(*sums)
    return grads if grads.weight is None else grads._replace(weight=grads.weight.to(dtype))


def forward(head: Head, recipe: Recipe, budget: int) -> tuple[Results, Gradients]:
    tensors = _run(lambda: _Forward(head, recipe).run(budget), (recipe, budget), head, head.x)
    return Results(*tensors[:4]), _narrowed(tensors[4:], early_dtype(head.x.dtype))  # type: ignore[arg-type]


def backward(head: Head, recipe: Recipe, known: tuple[Tensor, Tensor], needed: list[bool], budget: int) -> Gradients:
    """`known` is the statistics and their gradients."""
    constants = recipe, budget, *needed
    sums = _run(lambda: _Pass(head, recipe, needed).recompute(known, budget), constants, (*head, *known), head.x)
    return _narrowed(sums, head.x.dtype)
