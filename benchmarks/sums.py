"""Losses beyond cross-entropy, losses that are cut up, and a loss outside the compiled function. All are in bf16."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from .heads import in_fp32, upcast
from .workload import Function, Workload, installed, normal

TEMPERATURE = 2.0


def _head(tokens: int, hidden: int, vocabulary: int, grad: bool = True) -> tuple[Tensor, Tensor]:
    return normal(tokens, hidden, grad=grad), normal(vocabulary, hidden, std=3 / hidden**0.5, grad=grad)


def _kl(log_q: Tensor, log_p: Tensor) -> Tensor:
    return F.kl_div(log_q, log_p, log_target=True, reduction="none").sum(-1)


def _jsd(student: Tensor, teacher: Tensor) -> Tensor:
    mixture = torch.logsumexp(torch.stack([student, teacher]), 0) - math.log(2)
    return (_kl(mixture, student) + _kl(mixture, teacher)) / 2


# With the share of the teacher that peers call beta.
DIVERGENCES: dict[str, tuple[Callable[[Tensor, Tensor], Tensor], float]] = {
    "forward": (_kl, 0.0),
    "reverse": (lambda student, teacher: _kl(teacher, student), 1.0),
    "jsd": (_jsd, 0.5),
}


def _peers(beta: float) -> dict[str, Function]:
    peers: dict[str, Function] = {}
    if installed("liger_kernel"):
        from liger_kernel.transformers import LigerFusedLinearJSD

        liger = LigerFusedLinearJSD(jsd_beta=beta, temperature=TEMPERATURE)
        peers["liger"] = lambda x, w, tx, tw, y: liger(x, w, tx, tw, None)
    if installed("trl"):
        from trl.kernels.chunked_divergence import ChunkedDivergenceFunction as Chunked

        peers["trl"] = lambda x, w, tx, tw, y: Chunked.apply(x, w, None, tx, tw, None, beta, TEMPERATURE)[0].mean()
    return peers


def distillation(
    tokens: int, hidden: int, teacher: int, vocabulary: int, form: str = "forward", masked: float = 0
) -> Workload:
    """One of `DIVERGENCES`. "+hard" adds a cross-entropy. With a `teacher` of depth 0, its logits are an input."""
    name, *options = form.split("+")
    if name not in DIVERGENCES or options not in ([], ["hard"]):
        raise ValueError(f"a divergence is one of {', '.join(DIVERGENCES)}, with or without +hard, not {form!r}")
    (divergence, beta), y = DIVERGENCES[name], torch.randint(vocabulary, (tokens,))
    y = y.masked_fill(torch.rand(tokens) < masked, -100)
    given = _head(tokens, teacher, vocabulary, False) if teacher else (normal(tokens, vocabulary, std=3, grad=False), y)

    def plain(x: Tensor, w: Tensor, tx: Tensor, tw: Tensor, y: Tensor) -> Tensor:
        logits = upcast(x @ w.T), upcast(tx @ tw.T if teacher else tx)
        losses = divergence(*(F.log_softmax(z / TEMPERATURE, -1) for z in logits))
        loss = (losses * (y >= 0)).sum() / (y >= 0).sum() if masked else losses.mean()
        return loss + F.cross_entropy(logits[0], y) if options else loss

    peers = _peers(beta) if teacher and not options and not masked else {}
    return in_fp32(Workload(plain, (*_head(tokens, hidden, vocabulary), *given, y), peers=peers))


def targets(tokens: int, hidden: int, vocabulary: int, count: int = 0) -> Workload:
    """Probabilities for `count` tokens of each row, or for all."""
    picks = torch.randint(vocabulary, (tokens, max(count, 1)))
    probabilities = normal(tokens, count or vocabulary, std=3, grad=False).softmax(-1)

    def plain(x: Tensor, w: Tensor, picks: Tensor, probabilities: Tensor) -> Tensor:
        log_p = upcast(x @ w.T).log_softmax(-1)
        return -(probabilities * (log_p.gather(-1, picks) if count else log_p)).sum(-1).mean()

    return in_fp32(Workload(plain, (*_head(tokens, hidden, vocabulary), picks, probabilities)))


def contrastive(pairs: int, hidden: int, form: str) -> Workload:
    """ "clip", "siglip" or "simclr". The first two learn their scale."""
    if form not in ("clip", "siglip", "simclr"):
        raise ValueError(f"a contrastive loss is clip, siglip or simclr, not {form!r}")

    def plain(a: Tensor, b: Tensor, scale: Tensor) -> Tensor:
        z, at = upcast(F.normalize(a) @ F.normalize(b).T) * scale.exp(), torch.arange(pairs, device=a.device)
        if form == "siglip":
            return -F.logsigmoid(torch.where(at[:, None] == at, z - 10, 10 - z)).sum() / pairs
        if form == "simclr":
            return F.cross_entropy(z.masked_fill(at[:, None] == at, -math.inf), (at + pairs // 2) % pairs)
        return (F.cross_entropy(z, at) + F.cross_entropy(z.T, at)) / 2

    scale = torch.tensor(2.3, requires_grad=form != "simclr")
    return in_fp32(Workload(plain, (normal(pairs, hidden), normal(pairs, hidden), scale)))


def chunked(tokens: int, hidden: int, vocabulary: int, chunks: int, of: str = "hidden") -> Workload:
    """A cross-entropy over chunks of the "hidden" states, or of the "logits"."""

    def plain(x: Tensor, w: Tensor, y: Tensor) -> Tensor:
        logits = (x @ w.T).chunk(chunks) if of == "logits" else (part @ w.T for part in x.chunk(chunks))
        pairs = zip(logits, y.chunk(chunks), strict=True)
        return torch.stack([F.cross_entropy(upcast(z), part, reduction="sum") for z, part in pairs]).sum() / tokens

    return in_fp32(Workload(plain, (*_head(tokens, hidden, vocabulary), torch.randint(vocabulary, (tokens,)))))


def temperatures(tokens: int, hidden: int, vocabulary: int) -> Workload:
    """The log-probability of each token, under a temperature of its own."""

    def plain(x: Tensor, w: Tensor, y: Tensor, heat: Tensor) -> Tensor:
        return (upcast(x @ w.T) / heat).log_softmax(-1).gather(-1, y)[:, 0]

    operands = torch.randint(vocabulary, (tokens, 1)), torch.rand(tokens, 1) + 0.5
    return in_fp32(Workload(plain, (*_head(tokens, hidden, vocabulary), *operands), torch.rand(tokens) / tokens))


def outside(tokens: int, hidden: int, vocabulary: int) -> Workload:
    """Only the model is compiled, and its cross-entropy follows in eager."""

    def plain(x: Tensor, w: Tensor, y: Tensor) -> Tensor:
        return F.rms_norm(x, x.shape[-1:]) @ w.T

    def loss(logits: Tensor, x: Tensor, w: Tensor, y: Tensor) -> Tensor:
        return F.cross_entropy(upcast(logits), y)

    inputs = *_head(tokens, hidden, vocabulary), torch.randint(vocabulary, (tokens,))
    return in_fp32(Workload(plain, inputs, settings=("dropped",), outside=loss))
