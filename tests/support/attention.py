"""Attention as programs write it."""

from unittest import mock

import torch
import torch.nn.functional as F

from inductor_ext._compiler.judges import Judges
from inductor_ext.patterns.core import cards

from . import normal

attend = F.scaled_dot_product_attention
LENGTH = 200  # two blocks, of which the last is ragged


def flex_anywhere():
    """Without Inductor, `flex_attention` runs in plain PyTorch, on the CPU too."""
    return mock.patch.object(Judges, "card_of", lambda self, node: cards.named("h100"))


def operands(queries=LENGTH, keys=None, heads=4, shared=None, width=16, **options):
    """In the layout that projections give."""
    sizes = (queries, heads), *[(keys or queries, shared or heads)] * 2
    grad = options.pop("grad", True)
    return [normal(2, *size, width, grad=False, **options).transpose(1, 2).requires_grad_(grad) for size in sizes]


def places(q, k):
    return torch.arange(q.shape[-2], device=q.device)[:, None], torch.arange(k.shape[-2], device=q.device)


def causal(q, k):
    i, j = places(q, k)
    return j <= i


def repeated(t, times=2):
    return t[:, :, None].expand(-1, -1, times, -1, -1).flatten(1, 2)


def additive(keep, like, penalty=-torch.inf):
    return torch.zeros(keep.shape, dtype=like.dtype, device=like.device).masked_fill(~keep, penalty)


def real_tokens(length=LENGTH, left=False, device=None):
    """Of two sequences. The second is padded."""
    real = torch.arange(length, device=device) < torch.tensor([[length], [length // 4]], device=device)
    return real.flip(-1) if left else real


def details(done):
    return [rewrite.detail for rewrite in done.rewrites if rewrite.family == "attention"]


def reasons(done):
    return [declined.reason for declined in done.declined if declined.family == "attention"]
