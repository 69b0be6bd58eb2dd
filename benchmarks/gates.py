"""Gated activations in bf16, bare and inside an MLP."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from .workload import Function, Workload, installed, normal

ACTIVATIONS: dict[str, Function] = {"gelu": F.gelu, "gelu_tanh": partial(F.gelu, approximate="tanh"), "silu": F.silu}


def _liger(activation: str) -> dict[str, Function]:
    """Liger has no erf GELU. Its tanh form stands in, and the error column shows the difference."""
    if not installed("liger_kernel"):
        return {}
    from liger_kernel.ops.geglu import LigerGELUMulFunction
    from liger_kernel.ops.swiglu import LigerSiLUMulFunction

    return {"liger": (LigerSiLUMulFunction if activation == "silu" else LigerGELUMulFunction).apply}


def gate(tokens: int, inner: int, activation: str = "gelu") -> Workload:
    a, b, upstream = normal(tokens, inner), normal(tokens, inner), normal(tokens, inner, grad=False)

    @torch.no_grad()
    def traffic(train: bool) -> object:
        """The forward reads two tensors and writes one; the backward reads three and writes two."""
        return (a + b, a + upstream, b.neg()) if train else a + b

    return Workload(lambda a, b: ACTIVATIONS[activation](a) * b, (a, b), upstream, _liger(activation), traffic)


def mlp(tokens: int, hidden: int, inner: int, activation: str = "silu", layout: str = "separate") -> Workload:
    """`layout` is "separate" for two up projections, or "packed" for one with a bias whose halves are `a` and `b`."""
    x, upstream = normal(tokens, hidden), normal(tokens, hidden, grad=False)
    both, down = normal(2 * inner, hidden, std=hidden**-0.5), normal(hidden, inner, std=inner**-0.5)
    halves = [half.detach().clone().requires_grad_() for half in both.chunk(2)]
    first, second = (both, normal(2 * inner)) if layout == "packed" else halves

    def around(gate: Function) -> Function:
        def forward(x: Tensor, first: Tensor, second: Tensor, down: Tensor) -> Tensor:
            a, b = F.linear(x, first, second).chunk(2, -1) if layout == "packed" else (x @ first.T, x @ second.T)
            return gate(a, b) @ down.T

        return forward

    @torch.no_grad()
    def gemms(train: bool) -> object:
        wide = x @ both.T
        out = wide[:, :inner] @ down.T
        return (upstream @ down, upstream.T @ wide[:, :inner], wide @ both, wide.T @ x) if train else out

    peers = {name: around(fn) for name, fn in _liger(activation).items()}
    return Workload(
        around(lambda a, b: ACTIVATIONS[activation](a) * b), (x, first, second, down), upstream, peers, gemms
    )
