"""`inductor_ext::linear_row_sums`. `kernels/loss/sums/spec.py` says what the arguments mean.

With an objective, the op computes its gradients, and `gradient_carrier` passes them on as `linear_statistics`' does.
A gradient of the other results has the backward call the op again, with an objective that is linear in them.
"""

import functools
import operator
from typing import Any

import torch
from torch import Tensor

from ...kernels.formula.expr import numbered, variable, where
from ...kernels.formula.syntax import text
from ...kernels.loss.spec import count_in
from ...kernels.loss.sums import plan
from ...kernels.loss.sums.spec import (
    MOST_PICKS,
    Gradients,
    Inputs,
    Results,
    Spec,
    Trained,
    gradient_buffers,
    result_buffers,
    results_of,
    table_text,
)
from ...kernels.specs import decode, encode
from .._checks import check_optional, check_same_dtype, check_shape
from .._kernel import Kernel
from .autograd import claimed_factors, once, scaled_gradients
from .statistics import check_head, check_indices_on_host

_NAME = "linear_row_sums"
_RESULTS, _TRAINED = len(Results._fields), len(Trained._fields)


def _check(given: Inputs, spec: Spec, budget: int) -> None:
    rows, columns = given.rows, given.weight.shape[0]
    for head in given.heads:
        check_head(_NAME, head._replace(terms=given.terms))
        check_same_dtype(_NAME, x=given.x, second_x=head.x)
        check_shape(_NAME, "second_weight", head.weight, (columns, head.weight.shape[1]))
    if given.heads[-1].x.shape[:-1].numel() != rows:
        raise ValueError(f"{_NAME}: the two heads must have the same number of rows")
    for tile in given.tiles:
        check_shape(_NAME, "a tile", tile, (tile.shape[0], columns))
    if count_in(given.tile_rows) != len(given.tiles):
        raise ValueError(f"{_NAME}: each tile needs its rows")
    check_optional(_NAME, "tile_rows", given.tile_rows, torch.int64, rows, leading=1)
    slots = 0 if given.picks is None else given.picks.shape[-1]
    check_optional(_NAME, "picks", given.picks, torch.int64, rows, slots)
    check_optional(_NAME, "by_pick", given.by_pick, torch.float32, rows, slots, leading=1)
    if not max((it.slots.stop for it in spec.reductions if it.slots), default=0) <= slots <= MOST_PICKS:
        raise ValueError(f"{_NAME}: there must be a pick for each slot, and at most {MOST_PICKS}")
    if any(spec.trained) and not spec.objective:
        raise ValueError(f"{_NAME}: the op computes gradients only of an objective")


SUMS = Kernel(
    _NAME,
    [Inputs],
    _check,
    lambda given, spec, _: (*result_buffers(given, spec), *gradient_buffers(given, spec)),
    plan.forward,
)


@torch.library.custom_op(f"inductor_ext::{_NAME}", mutates_args=())
def _op(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    scalars: Tensor | None,
    expand: Tensor | None,
    second_x: Tensor | None,
    second_weight: Tensor | None,
    second_bias: Tensor | None,
    by_row: Tensor | None,
    by_column: Tensor | None,
    tile: Tensor | None,
    second_tile: Tensor | None,
    tile_rows: Tensor | None,
    picks: Tensor | None,
    by_pick: Tensor | None,
    active: Tensor | None,
    terms: Tensor | None,
    spec: str,
    workspace: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The `Results` and the `Gradients`."""
    heads = x, weight, bias, scalars, expand, second_x, second_weight, second_bias
    given = Inputs(*heads, by_row, by_column, tile, second_tile, tile_rows, picks, by_pick, active, terms)
    check_indices_on_host(picks, active, len(weight))
    outputs = SUMS.run(given, decoded := decode(Spec, spec), workspace)
    # By now the workspace is free, so an fp32 sum and its rounded copy do not add to the peak.
    pairs = zip(outputs[_RESULTS:], gradient_buffers(given, decoded), strict=True)
    return *outputs[:_RESULTS], *(grad if like is None else grad.to(like.dtype) for grad, like in pairs)


@_op.register_fake
def _(*arguments: Any) -> tuple[Tensor, ...]:
    *given, spec, workspace = arguments
    return SUMS.fake(given, decode(Spec, spec), workspace)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    *tensors, spec_text, ctx.workspace = inputs
    given, results, spec = Inputs(*tensors), Results(*output[:_RESULTS]), decode(Spec, spec_text)
    ctx.spec, ctx.dtypes = spec, [None if tensor is None else tensor.dtype for tensor in given[:_TRAINED]]
    ctx.set_materialize_grads(False)
    differentiable = [results.gradient_carrier] * bool(spec.objective)
    if recomputes := spec.metrics or not spec.objective:
        differentiable += [results.table, *[results.picked] * any(it.kind == "each" for it in spec.reductions)]
    ctx.mark_non_differentiable(*(tensor for tensor in output if all(tensor is not it for it in differentiable)))
    ctx.save_for_backward(
        differentiable[0],
        *(grad if wanted else None for grad, wanted in zip(output[_RESULTS:], spec.trained, strict=True)),
        *(given._replace(terms=None) if recomputes else ()),
    )
    ctx.claimed = claimed_factors(given.x, given.weight, differentiable[0])


@functools.cache
def linear_in_results(spec: Spec, by_pick: int, needed: Trained) -> Spec:
    """The terms are the gradients of each `q`, and the last of `by_pick` is that of what was picked."""
    upstream, reductions = variable(f"p{by_pick}"), spec.reductions
    summed = [
        it._replace(kind="sum", formula=where(upstream, upstream * it.formula, 0)) if it.kind == "each" else it
        for it in reductions
    ]
    terms = zip(numbered("t", len(reductions)), reductions, strict=True)
    parts = (results_of(at)[1] * (1 if it.kind == "each" else term) for at, (term, it) in enumerate(terms))
    return Spec(table_text(summed), text(functools.reduce(operator.add, parts)), needed)


def _recomputed(ctx: Any, given: Inputs, upstream: Results, needed: Trained) -> list[Tensor | None]:
    """Rows whose gradient is zero cost nothing."""
    spec = linear_in_results(ctx.spec, count_in(given.by_pick), needed)
    shape = len(spec.reductions), given.rows
    terms = given.x.new_zeros(shape, dtype=torch.float32) if upstream.table is None else upstream.table[1::2]
    moved = (terms != 0).any(0)
    if given.picks is not None and any(it.kind == "each" for it in ctx.spec.reductions):
        picked = torch.zeros_like(given.picks, dtype=torch.float32) if upstream.picked is None else upstream.picked
        moved = moved | (picked != 0).any(1)
        given = given._replace(by_pick=torch.stack([*(() if given.by_pick is None else given.by_pick), picked]))
    given = given._replace(active=moved if given.active is None else moved & given.active, terms=terms)
    grads = _op(*given, encode(spec), ctx.workspace)[_RESULTS:]
    return [it.to(dtype) if wanted else None for it, wanted, dtype in zip(grads, needed, ctx.dtypes, strict=True)]


def _differentiate(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
    upstream, needed, parts = Results(*grads[:_RESULTS]), Trained(*ctx.needs_input_grad[:_TRAINED]), []
    unprovided = ctx.spec.objective and any(map(operator.gt, needed, ctx.spec.trained))
    if unprovided or any(ctx.needs_input_grad[_TRAINED:]):
        raise RuntimeError(f"{_NAME}: an input requires a gradient that the spec does not provide for")
    result, *saved = ctx.saved_tensors
    early, given = saved[:_TRAINED], saved[_TRAINED:]
    if ctx.spec.objective and upstream.gradient_carrier is not None:
        parts.append(scaled_gradients(ctx, early, result, upstream.gradient_carrier, needed))
    if given and (upstream.table is not None or upstream.picked is not None):
        with torch.no_grad():
            late = _recomputed(ctx, Inputs(*given), upstream, needed)
        parts.append(once(late, result, *(it for it in upstream[:2] if it is not None)))
    totals = [None if terms[0] is None else functools.reduce(torch.add, terms) for terms in zip(*parts, strict=True)]  # type: ignore[arg-type]
    if totals and (by_scalars := Gradients(*totals).scalars) is not None:
        totals[Gradients._fields.index("scalars")] = by_scalars.sum(1)
    return *totals, *[None] * (len(ctx.needs_input_grad) - len(totals))


_op.register_autograd(_differentiate, setup_context=_save)


def linear_row_sums(given: Inputs, spec: Spec, workspace: int) -> Results:
    """Call the op. This also runs on FX proxies."""
    outputs = torch.ops.inductor_ext.linear_row_sums.default(*given, encode(spec), workspace)
    return Results(*[outputs[at] for at in range(_RESULTS)])
