"""The work of attention under a mask, stock's and flex's, and whether that pays."""

import math
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import _private
from ...kernels.attention.blocks import BLOCK
from ...kernels.formula.expr import postorder
from ...kernels.sizes import ceil_div
from ..core import work
from ..core.calls import OUTSIDE, call_of
from ..core.cards import Card
from ..core.graph import fake, known_equal, size_hint, size_or_one
from ..core.judge import Estimate, Judge, Size
from ..core.region import Region
from ..core.surroundings import ATTENTION_BACKWARD
from ..core.view import view_of
from ..core.work import Kernel, Unit, Work
from .scores import Band, Scores

RISK = 0.03  # of the whole graph's time, which a mask that turns out dense may cost
USUAL = 0.75  # of the blocks that a mask might allow, those that it does
SCORE_PASSES = 4, 10  # over written-out scores besides the products' own: in a forward, and in training
UNPIPELINED, SOFTCAPPED = 2, 1.3  # how much slower flex is if it does not load ahead, and with a `tanh`

_BANDS = "bands"  # key in a placeholder's `meta`


class Slowness(NamedTuple):
    """How much longer a kernel's products take than cuBLAS's."""

    narrow: float  # in 16 bits, with heads of up to 128 features
    wide: float
    fp32: float
    unit: Unit  # in 16 bits, where Triton's rate may be far below cuBLAS's

    def kernels(self, dtype: torch.dtype, width: int, flops: float, trains: bool) -> list[Kernel]:
        factor = self.fp32 if dtype == torch.float32 else self.narrow if width <= 128 else self.wide
        forward = Kernel(0, flops * factor, "fp32" if dtype == torch.float32 else self.unit)
        return [forward, *[forward._replace(flops=forward.flops * ATTENTION_BACKWARD)] * trains]


MASKED, FLEX = Slowness(2.2, 3.0, 1.7, "half"), Slowness(2.6, 4.4, 25, "fused_half")


class Problem(NamedTuple):
    batch: int
    heads: int
    queries: int
    keys: int
    width: int
    repeats: int  # of the keys and values, which are undone
    dtype: torch.dtype
    is_fused: bool
    trains: bool

    @staticmethod
    def of(scores: Scores, key_shape: tuple[Any, ...], repeats: int, trains: bool) -> "Problem":
        batch, heads, queries, keys, width = (size_or_one(size) for size in (*scores.shape, key_shape[-1]))
        return Problem(batch, heads, queries, keys, width, repeats, scores.dtype, scores.is_fused, trains)

    @property
    def repeated_bytes(self) -> int:
        return 2 * self.batch * self.heads * self.keys * self.width * self.dtype.itemsize * (self.repeats > 1)

    @property
    def score_bytes(self) -> int:
        """Those that stock writes."""
        return self.batch * self.heads * self.queries * self.keys * self.dtype.itemsize * (not self.is_fused)

    @property
    def saved_bytes(self) -> int:
        return self.repeated_bytes - self.repeated_bytes // self.repeats + self.score_bytes


def too_short(scores: Scores) -> str | None:
    """A length that changes is given the benefit, so that no graph is compiled again for it."""
    fixed = [_private.constant_value(size) for size in scores.shape[2:]]
    is_short = any(length is not None and length <= BLOCK for length in fixed)
    return f"there is no block to skip in {BLOCK} queries or keys, or fewer" if is_short else None


def is_pipelined(card: Card, scores: Scores, dtype: torch.dtype) -> bool:
    """Flex's tiles leave little shared memory for what its mods load ahead. Hopper's has room for a boolean mask."""
    return card.device.hopper and not scores.is_biased and dtype != torch.float32


def _band_of(mask: Tensor, far: float) -> Band:
    with _private.really(), torch.no_grad():
        allowed = (mask if mask.dtype == torch.bool else mask > -far)[None]
        for _ in range(2):  # the queries, and then the keys
            allowed = torch.stack([part.any(-2) for part in allowed.split(BLOCK, -2)], -1)
        blocks = allowed.flatten(0, -3).any(0).nonzero().cpu()
        offsets = (blocks[:, 1] - blocks[:, 0]).tolist() or [0]
    rows, columns = (ceil_div(size, BLOCK) for size in mask.shape[-2:])
    before, after = max(-min(offsets), 0), max(max(offsets), 0)
    return Band(before if before < rows - 1 else math.inf, after if after < columns - 1 else math.inf)


def _sampled(scores: Scores) -> Band:
    """Of a mask that is an input of the graph, in the call that is being compiled. It is read once for all layers."""
    view = view_of(next(iter(scores.tables.values())).base, lambda node: False)
    while OUTSIDE in view.base.meta and view.keeps_order:
        view = view_of(view.base.meta[OUTSIDE], lambda node: False)
    mask = _private.real_input(call_of(view.base).node)
    is_whole = view.keeps_order and known_equal(fake(view.base).shape[-2:], scores.shape[2:])
    if not (scores.is_fused and is_whole and type(mask) is Tensor) or mask.is_meta:
        return Band()
    bands: dict[float, Band] = view.base.meta.setdefault(_BANDS, {})
    if scores.far not in bands:
        bands[scores.far] = _band_of(mask, scores.far)
    return bands[scores.far]


def _band(scores: Scores) -> Band:
    """The widest that is to be expected. Only the verdict depends on it."""
    if (proved := scores.band()) != Band():
        return proved
    # Positions that never start again are one long document. Numbers of documents would leave only the diagonal.
    guessed = scores.band(inputs_are_positions=True)
    return _sampled(scores) if guessed in (Band(), Band(0, 0)) else guessed


def _stock(card: Card, it: Problem, mask: float) -> Work:
    matrices = it.batch * it.heads
    if it.is_fused:
        products = MASKED.kernels(it.dtype, it.width, 4 * matrices * it.queries * it.keys * it.width, it.trains)
        passes = [Kernel(mask * (1 + it.dtype.itemsize))]  # It is given an additive mask.
    else:
        products = [work.cublas(card, it.dtype, matrices * it.queries, it.keys, it.width)] * (2 + 4 * it.trains)
        passes = [Kernel(it.score_bytes * SCORE_PASSES[it.trains] / 2)] * 2
    passes += [Kernel(it.repeated_bytes / 2 * (1 + 1 / it.repeats))] * 2 * (it.repeats > 1) * (1 + it.trains)
    products = [kernel._replace(by_cublas=True) for kernel in products]
    calls = Work(host=work.HOST_OP * len(products) * it.is_fused)  # Each is an op of several launches.
    return Work.of_inductor(*products, *passes, peak_bytes=it.saved_bytes).then(calls)


def estimate(judge: Judge, scores: Scores, band: Band, given: Problem, queries: int) -> Estimate:
    """The keys grow with the queries."""
    it = given._replace(queries=queries, keys=max(given.keys * queries // given.queries, 1))
    mask = (size_hint(scores.mask_entries) or 0) * it.queries * it.keys / (given.queries * given.keys)
    # The layers of a graph usually share their mask.
    lists = Work.of_op(Kernel(mask / judge.occurrences), Kernel(0))
    lists = lists._replace(host=lists.host / judge.occurrences)
    flops = 4 * it.batch * it.heads * band.blocks(it.queries, it.keys) * BLOCK**2 * it.width
    flops *= 1 if is_pipelined(judge.card, scores, it.dtype) else UNPIPELINED
    flops *= SOFTCAPPED if any(y.op == "tanh" for y in postorder([scores.formula])) else 1
    is_a_mask = scores.penalties is not None or band != Band()  # and not just a bias
    worst, usual = (
        lists.then(Work.of_inductor(*FLEX.kernels(it.dtype, it.width, flops * share, it.trains)))
        for share in (1, USUAL if is_a_mask else 1)
    )
    return Estimate(_stock(judge.card, it, mask), worst, usual, it.trains, RISK)


def reason_to_decline(judge: Judge, region: Region, scores: Scores, problem: Problem) -> str | None:
    if reason := too_short(scores):
        return reason
    if judge.card.device.amd:
        return "flex_attention has not been timed on AMD GPUs. Backend(force=True) takes it"
    band = _band(scores)
    estimator = partial(estimate, judge, scores, band, problem)
    changes = {}
    if problem.dtype == torch.float32:
        changes["in bfloat16"] = partial(estimate, judge, scores, band, problem._replace(dtype=torch.bfloat16))
    size = Size(problem.queries, "queries", scores.shape[2])
    return judge.reason_to_decline(region, size, estimator, "flex_attention may have too few blocks to skip", changes)
