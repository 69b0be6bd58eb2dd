"""Frozen bf16 layers with fp32 LoRA adapters, as PEFT runs them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .workload import Function, Workload, normal

FORMS = ("autocast", "dropout", "fp32")  # The second is under autocast too, and the last is not.


def _layer(columns: int, depth: int, rank: int) -> tuple[Tensor, ...]:
    """The weight, A and B."""
    factors = (
        normal(*shape, std=shape[1] ** -0.5 / 2, dtype=torch.float32) for shape in ((rank, depth), (columns, rank))
    )
    return normal(columns, depth, std=depth**-0.5, grad=False), *factors


def _linear(form: str) -> Function:
    if form not in FORMS:
        raise ValueError(f"the form must be one of {', '.join(FORMS)}, not {form!r}")

    def linear(x: Tensor, weight: Tensor, a: Tensor, b: Tensor) -> Tensor:
        result, dropped = F.linear(x, weight), F.dropout(x.to(a.dtype), 0.05, training=form == "dropout")
        return (result + F.linear(F.linear(dropped, a), b) * 2.0).to(result.dtype)

    return linear


def projection(tokens: int, depth: int, columns: int, rank: int = 16, form: str = "autocast") -> Workload:
    x, upstream, layer = normal(tokens, depth), normal(tokens, columns, grad=False), _layer(columns, depth, rank)

    @torch.no_grad()
    def frozen_gemms(train: bool) -> object:
        return x @ layer[0].T, train and upstream @ layer[0]

    return Workload(_linear(form), (x, *layer), upstream, floor=frozen_gemms, autocast=form != "fp32")


def mlp(tokens: int, hidden: int, inner: int, rank: int = 16, form: str = "autocast") -> Workload:
    """SwiGLU, with an adapter on each projection. With dropout, the error is that of other draws."""
    x, upstream, linear = normal(tokens, hidden), normal(tokens, hidden, grad=False), _linear(form)
    weights = *_layer(inner, hidden, rank), *_layer(inner, hidden, rank), *_layer(hidden, inner, rank)

    def plain(x: Tensor, *weights: Tensor) -> Tensor:
        result: Tensor = linear(F.silu(linear(x, *weights[:3])) * linear(x, *weights[3:6]), *weights[6:])
        return result

    @torch.no_grad()
    def frozen_gemms(train: bool) -> object:
        (gate, up, down), a, b = weights[::3], x @ weights[0].T, x @ weights[3].T
        return a @ down.T, train and (upstream @ down, a @ gate, b @ up)

    return Workload(plain, (x, *weights), upstream, floor=frozen_gemms, autocast=form != "fp32")


def head(tokens: int, hidden: int, vocabulary: int, rank: int = 16, ignored: float = 0) -> Workload:
    """Cross-entropy over an adapted head."""
    linear, y = (
        _linear("autocast"),
        torch.randint(vocabulary, (tokens,)).masked_fill(torch.rand(tokens) < ignored, -100),
    )

    def plain(x: Tensor, *layer: Tensor) -> Tensor:
        return F.cross_entropy(linear(x, *layer), y)

    return Workload(plain, (normal(tokens, hidden), *_layer(vocabulary, hidden, rank)), autocast=True)
