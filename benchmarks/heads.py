"""A language model's head: `logsumexp(x @ W.T)` and cross-entropy, in bf16."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .workload import Function, Workload, installed, normal, total, unpadded, widened

REFERENCE_ROWS = 1024
# A mean of cross-entropies, unless "+" joins some of these: an upstream gradient for each row; a gather for `nll_loss`;
# label smoothing; the logits returned too; an entropy returned too; a frozen head; another dtype.
FORMS = ("mean", "rows", "gather", "smoothed", "logits", "metric", "frozen", "fp16", "fp32")


def upcast(z: Tensor) -> Tensor:
    return z if z.dtype == torch.float64 else z.float()


def _at(log_p: Tensor, index: Tensor) -> Tensor:
    return log_p.gather(-1, index.unsqueeze(-1)).squeeze(-1)


def _entropy(log_p: Tensor) -> Tensor:
    return -(log_p.exp() * log_p).sum(-1)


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
        return upcast(x @ w.T).logsumexp(-1)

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
    if softcap is not None:
        return peers
    if installed("quack"):
        from quack.linear_cross_entropy import chunked_linear_cross_entropy

        peers["quack"] = partial(chunked_linear_cross_entropy, tuned=False)
    if installed("trl"):
        peers["trl"] = lambda x, w, y: -_trl(x, w, y, y >= 0, 1.0, ())[0].sum() / (y >= 0).sum()
    if chunked := getattr(F, "linear_cross_entropy", None):
        peers["torch"] = partial(chunked, options=torch.nn.LinearCrossEntropyOptions())
    return peers


def cross_entropy(
    tokens: int, hidden: int, vocabulary: int, softcap: float = 0, ignored: float = 0, form: str = "mean"
) -> Workload:
    if not (forms := set(form.split("+"))) <= set(FORMS):
        raise ValueError(f"the form of a loss must be one of {', '.join(FORMS)}, not {form!r}")
    dtype = torch.float16 if "fp16" in forms else torch.float32 if "fp32" in forms else torch.bfloat16
    x = normal(tokens, hidden, dtype=dtype)
    w = normal(vocabulary, hidden, std=3 / hidden**0.5, dtype=dtype, grad="frozen" not in forms)
    y = torch.randint(vocabulary, (tokens,)).masked_fill(torch.rand(tokens) < ignored, -100)
    upstream = torch.rand(tokens) / tokens if "rows" in forms else None
    smoothing = 0.1 if "smoothed" in forms else 0.0

    def plain(x: Tensor, w: Tensor, y: Tensor, reduction: str = "none" if "rows" in forms else "mean") -> Any:
        z = x @ w.T
        z = softcap * torch.tanh(z / softcap) if softcap else z
        if "gather" in forms:
            loss = -_at(upcast(z).log_softmax(-1), y.clamp(min=0)) * (y >= 0)
            loss = loss if reduction == "none" else loss.sum() / (y >= 0).sum()
        else:
            loss = F.cross_entropy(upcast(z), y, reduction=reduction, label_smoothing=smoothing)
        return (
            (loss, z)
            if "logits" in forms
            else (loss, _entropy(upcast(z).log_softmax(-1)).mean())
            if "metric" in forms
            else loss
        )

    def exact(train: bool) -> list[Tensor]:
        wide = Workload(plain, (widened(x), widened(w), y))
        weights = (1 / (y >= 0).sum().double()).expand(tokens) if upstream is None else upstream.double()
        losses = []

        def part(start: int) -> list[Tensor]:
            def weighted(x: Tensor, w: Tensor, y: Tensor) -> Tensor:
                rows = slice(start, start + REFERENCE_ROWS)
                out = plain(x[rows], w, y[rows], "none")
                losses.append((loss := out[0] if isinstance(out, tuple) else out).detach())
                return loss @ weights[rows]

            return wide.run(weighted, train)

        value, *gradients = total(map(part, range(0, tokens, REFERENCE_ROWS)))
        return [value if upstream is None else torch.cat(losses), *gradients]

    peers, floor = (
        _peers(softcap or None) if form == "mean" else {},
        _floor(x.detach() if y.is_meta else x.detach()[y >= 0], vocabulary),
    )
    settings = {"mean": ("smallest", "chunker"), "logits": ("dropped",)}.get(form, ())
    return Workload(plain, (x, w, y), upstream, peers, floor, exact, settings=settings)


def _trl(x: Tensor, w: Tensor, y: Tensor, mask: Tensor, temperature: float, extras: tuple[str, ...]) -> list[Tensor]:
    """TRL's head takes the tokens that count, and the results are put back in their places."""
    from trl.kernels import ChunkedLogProbFunction

    results = ChunkedLogProbFunction.apply(x[mask], w, None, y[mask], temperature, 32768, None, 1.0, extras)
    return [it.new_zeros(mask.shape).masked_scatter(mask, it) for it in results if it is not None]


def in_fp32(workload: Workload) -> Workload:
    """A function of whole sequences cannot be taken in parts, and in float64 it would not fit."""
    wide = [it.detach().float().requires_grad_() if it.requires_grad else it for it in workload.inputs]
    workload.exact = partial(replace(workload, inputs=wide).run, workload.plain)
    return workload


def preference(pairs: int, length: int, hidden: int, vocabulary: int, prompt: float = 0.4) -> Workload:
    """DPO. A share of each sequence is its prompt, which the graph masks."""
    x, w = normal(2 * pairs, length, hidden), normal(vocabulary, hidden, std=3 / hidden**0.5)
    y, mask = torch.randint(vocabulary, x.shape[:2]), (torch.arange(length) >= prompt * length).repeat(2 * pairs, 1)

    def loss(log_p: Tensor) -> Tensor:
        sums = log_p.sum(-1)
        return F.softplus(1e-3 * (sums[pairs:] - sums[:pairs])).mean()

    def plain(x: Tensor, w: Tensor, y: Tensor, mask: Tensor) -> Tensor:
        return loss(_at(upcast(x @ w.T).log_softmax(-1), y) * mask)

    peers = {"trl": lambda *inputs: loss(_trl(*inputs, 1.0, ())[0])} if installed("trl") else {}
    return in_fp32(Workload(plain, (x, w, y, mask), peers=peers))


def policy(sequences: int, length: int, hidden: int, vocabulary: int, temperature: float = 0.7) -> Workload:
    """GRPO. Log-probabilities and entropies leave the graph, which does not see that only the answers count."""
    x, w = normal(sequences, length, hidden), normal(vocabulary, hidden, std=3 / hidden**0.5)
    y, mask = torch.randint(vocabulary, x.shape[:2]), unpadded(sequences, length)

    def plain(x: Tensor, w: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        log_p = (upcast(x @ w.T) / temperature).log_softmax(-1)
        return _at(log_p, y), _entropy(log_p).detach()

    peers = {"trl": lambda *inputs: tuple(_trl(*inputs, mask, temperature, ("entropy",)))} if installed("trl") else {}
    return in_fp32(Workload(plain, (x, w, y), torch.randn(sequences, 1) * mask, peers))
