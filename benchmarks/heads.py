"""A language model's head: `logsumexp(x @ W.T)` and cross-entropy, in bf16."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .workload import Function, Workload, installed, normal, total, widened

REFERENCE_ROWS = 1024
# A mean of cross-entropies; an upstream gradient for each row; label smoothing; the logits returned too; a frozen head.
FORMS = ("mean", "rows", "smoothed", "logits", "frozen", "fp16")


def _upcast(z: Tensor) -> Tensor:
    return z if z.dtype == torch.float64 else z.float()


def _floor(x: Tensor, vocabulary: int) -> Callable[[bool], object]:
    """One cuBLAS GEMM, or three in training, with the vocabulary padded to a size that it likes."""

    @cache
    def operands() -> tuple[Tensor, Tensor]:
        w = normal(-(-vocabulary // 128) * 128, x.shape[1], std=3 / x.shape[1] ** 0.5, dtype=x.dtype, grad=False)
        return w, x.new_empty(len(x), len(w))

    def gemms(train: bool) -> object:
        w, z = operands()
        torch.mm(x, w.T, out=z)
        return (z @ w, z.T @ x) if train else None

    return gemms


def logsumexp(tokens: int, hidden: int, vocabulary: int) -> Workload:
    x, w = normal(tokens, hidden), normal(vocabulary, hidden, std=3 / hidden**0.5)

    def plain(x: Tensor, w: Tensor) -> Tensor:
        return _upcast(x @ w.T).logsumexp(-1)

    def exact(train: bool) -> list[Tensor]:
        wide = w.detach().double()
        return [torch.cat([plain(rows.double(), wide) for rows in x.detach().split(REFERENCE_ROWS)])]

    return Workload(plain, (x, w), floor=_floor(x.detach(), vocabulary), exact=exact)


def _peers(softcap: float | None) -> dict[str, Function]:
    peers: dict[str, Function] = {}
    if installed("liger_kernel"):
        from liger_kernel.ops.fused_linear_cross_entropy import LigerFusedLinearCrossEntropyFunction as Liger

        common = None, None, -100, 0.0, 0.0, "mean", softcap
        large_chunks = False, None, False, False, False, None, None, 16  # the last is chunk_mem_const

        def liger(x: Tensor, w: Tensor, y: Tensor, options: tuple[object, ...]) -> object:
            if not torch.is_grad_enabled():  # Liger's forward computes the gradients of whatever requires them.
                x, w = x.detach(), w.detach()
            return Liger.apply(x, w, y, *options)[0]

        peers["liger"] = partial(liger, options=common)
        peers["liger-16"] = partial(liger, options=common + large_chunks)
    if installed("cut_cross_entropy"):
        from cut_cross_entropy import linear_cross_entropy

        peers["cce"] = lambda x, w, y: linear_cross_entropy(x, w, y, softcap=softcap)
    return peers


def cross_entropy(
    tokens: int, hidden: int, vocabulary: int, softcap: float = 0, ignored: float = 0, form: str = "mean"
) -> Workload:
    if form not in FORMS:
        raise ValueError(f"the form of a loss must be one of {', '.join(FORMS)}, not {form!r}")
    dtype = torch.float16 if form == "fp16" else torch.bfloat16
    x = normal(tokens, hidden, dtype=dtype)
    w = normal(vocabulary, hidden, std=3 / hidden**0.5, dtype=dtype, grad=form != "frozen")
    y = torch.randint(vocabulary, (tokens,)).masked_fill(torch.rand(tokens) < ignored, -100)
    upstream = torch.rand(tokens) / tokens if form == "rows" else None
    smoothing = 0.1 if form == "smoothed" else 0.0

    def plain(x: Tensor, w: Tensor, y: Tensor, reduction: str = "none" if form == "rows" else "mean") -> Any:
        z = x @ w.T
        z = softcap * torch.tanh(z / softcap) if softcap else z
        loss = F.cross_entropy(_upcast(z), y, reduction=reduction, label_smoothing=smoothing)
        return (loss, z) if form == "logits" else loss

    def exact(train: bool) -> list[Tensor]:
        wide = Workload(plain, (widened(x), widened(w), y))
        weights = (1 / (y >= 0).sum().double()).expand(tokens) if upstream is None else upstream.double()
        losses = []

        def part(start: int) -> list[Tensor]:
            def weighted(x: Tensor, w: Tensor, y: Tensor) -> Tensor:
                rows = slice(start, start + REFERENCE_ROWS)
                out = plain(x[rows], w, y[rows], "none")
                losses.append((loss := out[0] if form == "logits" else out).detach())
                return loss @ weights[rows]

            return wide.run(weighted, train)

        value, *gradients = total(map(part, range(0, tokens, REFERENCE_ROWS)))
        return [value if upstream is None else torch.cat(losses), *gradients]

    peers, floor = _peers(softcap or None) if form == "mean" else {}, _floor(x.detach()[y >= 0], vocabulary)
    settings = {"mean": ("smallest",), "logits": ("dropped",)}.get(form, ())
    return Workload(plain, (x, w, y), upstream, peers, floor, exact, settings=settings)
