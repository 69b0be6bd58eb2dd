"""Whether a fused MLP pays, and what stands in the way if not."""

from functools import partial
from typing import NamedTuple

import torch
from torch import fx

from ..core.calls import FINAL
from ..core.candidate import Candidate
from ..core.cost import goes_to_memory, is_aligned, rows_of
from ..core.graph import fake, size_hint, size_or_one
from ..core.judge import Judge, Size
from ..core.low_rank import depth_of
from . import adapter_estimates
from .adapter_estimates import Projection, Rank
from .between import Between
from .estimates import GRAIN, Mlp, estimate
from .operands import Operand


class Layers(NamedTuple):
    ups: list[Operand]  # one for each up projection
    operands: int
    down: Operand | None
    last: fx.Node  # of the elementwise part
    formula: str
    vectors: int
    between: Between


def holds_input(layer: Operand) -> bool:
    """Whether stock saves it for a weight's gradient."""
    return any(fake(it.weight).requires_grad for it in (layer.linear, *(low.reduce for low in layer.adapters)) if it)


def _ranks(layer: Operand | None) -> tuple[Rank, ...]:
    adapters = () if layer is None else layer.adapters
    return tuple(Rank(depth_of(it.expand), it.expand.dtype, it.reduce is not None) for it in adapters)


def size_of(layer: Operand) -> Size:
    x = layer.linear.x
    return Size(size_hint(layer.rows) or rows_of(x), "tokens", layer.rows * layer.width * fake(x).shape[-1])


def described(layers: Layers, trains: bool) -> Mlp:
    (ups, operands, _, last, formula, vectors, between), facts = layers, layers.last.graph.output_node().meta
    up, linears, down = ups[0], [it.linear for it in ups], None if layers.down is None else layers.down.linear
    # TMA reads two weights into one block only if both lie the same way, and cannot read alternate columns.
    by_columns = {size_hint(fake(it.weight).stride(int(it.transposed) - 2)) == 1 for it in linears}
    alike = len(by_columns) == 1 and (by_columns == {False} or up.packing != "interleaved")
    aligned = all(is_aligned(fake(it.weight)) for it in (*linears, down) if it is not None)
    return Mlp(
        depth=depth_of(up.linear) or 1,
        width=size_or_one(up.width),
        result=0 if down is None else size_or_one(fake(down.weight).shape[int(down.transposed) - 2]),
        dtype=up.linear.dtype,
        operands=operands,
        weights=len(linears),
        formula=formula,
        vectors=vectors,
        trains=trains,
        trained_x=fake(up.linear.x).requires_grad,
        trained_up=any(fake(it.weight).requires_grad for it in linears),
        trained_down=trains and down is not None and fake(down.weight).requires_grad,
        biased=any(it.bias is not None and fake(it.bias).requires_grad for it in linears),
        aligned=aligned and alike,
        fuses_onward=down is None and not (len(last.users) == 1 and goes_to_memory(last)),
        checkpointed=not facts[FINAL],
        saved_ups=sum(it.is_saved for it in ups),
        dropout=bool(between.dropout),
        beside=sum(size_hint(fake(node).shape[-1]) or 0 for node in between.others),
        up_ranks=tuple(rank for it in ups for rank in _ranks(it)),
        down_ranks=_ranks(layers.down),
    )


def cause_of(mlp: Mlp) -> str | None:
    saves_one = 0 < mlp.saved_ups < mlp.weights
    causes = {
        "the fused GEMMs are slower than cuBLAS in fp32": mlp.dtype == torch.float32,
        "a checkpoint's policy saves one up projection, and the op computes both again": saves_one,
        "the weights are not dense, aligned and alike": not mlp.aligned,
        "there is no down projection to join, so the op saves little traffic": mlp.trains and not mlp.result,
    }
    return next((cause for cause, holds in causes.items() if holds), None)


def reason_to_decline(judge: Judge, candidate: Candidate, layers: Layers) -> str | None:
    if candidate.needs_grad and judge.settings.recompute_mlp and layers.down is not None:
        return None
    mlp = described(layers, candidate.needs_grad)
    round_sizes = {name: -(-getattr(mlp, name) // GRAIN) * GRAIN for name in ("depth", "width")}
    changes = {
        "in bfloat16": mlp._replace(dtype=torch.bfloat16) if mlp.dtype == torch.float32 else mlp,
        "if the policy saved both or neither": mlp._replace(saved_ups=mlp.saved_ups // mlp.weights * mlp.weights),
        f"with dense weights whose sides are multiples of {GRAIN}": mlp._replace(aligned=True, **round_sizes),
    }
    return judge.reason_to_decline(
        candidate.region,
        size_of(layers.ups[0]),
        partial(estimate, judge.card, mlp),
        cause_of(mlp),
        {words: partial(estimate, judge.card, changed) for words, changed in changes.items() if changed != mlp},
    )


def reason_to_leave_adapters(judge: Judge, candidate: Candidate, layer: Operand) -> str | None:
    linear, facts = layer.linear, layer.product.graph.output_node().meta
    projection = Projection(
        depth=depth_of(linear),
        columns=size_or_one(layer.columns),
        dtype=linear.dtype,
        ranks=_ranks(layer),
        aligned=is_aligned(fake(linear.weight)),
        trains=candidate.needs_grad,
        trained_x=candidate.needs_grad and fake(linear.x).requires_grad,
        recomputed=not (facts[FINAL] or layer.is_saved),
    )
    cause = "only a GEMM of 16 bits on Hopper, with tiles for all SMs, takes an adapter in"
    estimator = partial(adapter_estimates.estimate, judge.card, projection)
    return judge.reason_to_decline(candidate.region, size_of(layer), estimator, cause, {})
