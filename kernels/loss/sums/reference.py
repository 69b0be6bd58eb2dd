"""Any loss in plain PyTorch, a few rows at a time: what `plan.py` computes, for the CPU."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...formula.evaluation import in_torch
from .. import reference as single
from .. import spec as of_one
from .schedule import schedule_of
from .spec import Gradients, Inputs, Results, Spec


def _reduced(kind: str, values: Tensor) -> list[Tensor]:
    if kind == "sum":
        return [torch.zeros_like(total := values.sum(1, keepdim=True)), total]
    if kind == "max":
        return [it.float() for it in values.max(1, keepdim=True)]
    top = values.amax(1, keepdim=True)
    return [top, (values - top.where(~top.isinf(), 0.0)).exp().sum(1, keepdim=True).log()]


def _all(table: Tensor | None, index: Any = ...) -> list[Tensor]:
    return [] if table is None else [vector[index] for vector in table]


def _rows(given: Inputs, spec: Spec, which: Tensor, heads: Sequence[single.Sums], out: tuple[Results, Any]) -> None:
    schedule, (results, vectors) = schedule_of(spec, given.counts), out
    xs = [it.head.x[which].float() for it in heads]
    products = [single.variables(it.head, x, it.weight)[0] for it, x in zip(heads, xs, strict=True)]
    tiles = [tile[at].float() for tile, at in zip(given.tiles, _all(given.tile_rows, which), strict=True)]
    entries = [it.expand_as(products[0]) for it in (*products, *tiles, *_all(given.by_column))]
    operands = [*_all(given.scalars), *_all(given.by_row, (which, None))]
    known, picked, dense = [*operands, *_all(given.terms, (which, None))], [], []
    if given.picks is not None:
        picks = given.picks[which]
        picked = [*(it.gather(1, picks) for it in entries), *_all(given.by_pick, which)]
        picked.append(torch.arange(picks.shape[1], dtype=torch.float32, device=picks.device))

    def run(program: str, variables: Sequence[Tensor], like: Tensor) -> list[Tensor]:
        return [it.expand_as(like) for it in in_torch(program, variables, like)]

    for product, transform in zip(products, schedule.transforms, strict=True):
        if transform is not None:
            program = of_one.programs(heads[0].head, of_one.Spec(transform)).transform
            known += _reduced("logsumexp", run(program, [product, *operands, *_all(given.by_column)], product)[0])
    for stage in schedule.stages:
        own = picked if stage.over_picks else entries
        values = run(stage.program, [*own, *known], own[0])
        known += [result for kind, it in zip(stage.kinds, values, strict=False) for result in _reduced(kind, it)]
        dense += [it.clone() for it in values[len(stage.kinds) :]]
    if schedule.picks:
        shown, *parts = run(schedule.picks, [*picked, *known], picked[0])
        if results.picked is not None:
            results.picked[which] = shown
        for grad, sparse in zip(dense, parts[1::2], strict=True):
            grad.scatter_add_(1, picks, sparse)
    for vector, values_of_rows in zip(vectors, run(schedule.row, known, products[0][:, :1]), strict=True):
        vector[which] = values_of_rows[:, 0]
    trained = [(it, x) for it, x in zip(heads, xs, strict=True) if any(it.spec.trained)]
    for (head, x), grad in zip(trained, dense, strict=True):
        head.add_product(which, x, grad)


@torch.autocast("cpu", enabled=False)
def forward(given: Inputs, spec: Spec, budget: int, results: Results, gradients: Gradients) -> None:
    vectors = [*results.table, *_all(gradients.scalars), *_all(gradients.by_row)]
    for result in (*vectors, results.picked, results.gradient_carrier):
        if result is not None:
            result.zero_()
    outs = of_one.Gradients(*gradients[:5])._replace(scalars=None), of_one.Gradients(*gradients[5:8], None, None)
    triples = zip(given.heads, spec.trained.heads, outs, strict=False)
    heads = [single.Sums(single.flattened(head), of_one.Spec(trained=trained), out) for head, trained, out in triples]
    for which in single.active_chunks(heads[0].head, budget // 4):
        _rows(given, spec, which, heads, (results, vectors))
    if results.logits is not None:
        heads[0].write_logits(
            of_one.programs(heads[0].head, of_one.Spec(logits=spec.logits)).logits, results.logits, budget
        )
    for head in heads:
        head.finish()
