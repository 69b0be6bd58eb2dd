"""Gated activations in bf16, bare and inside an MLP."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from .workload import Function, Workload, installed, normal

ACTIVATIONS: dict[str, Function] = {
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
    "squared_relu": lambda a: F.relu(a).square(),
    "mish": F.mish,
}


def _liger(activation: str) -> dict[str, Function]:
    """Liger has no erf GELU. Its tanh form stands in, and the error column shows the difference."""
    if not installed("liger_kernel") or activation not in ("gelu", "gelu_tanh", "silu"):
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


def _liger_mlp(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    from liger_kernel.ops.mlp import LigerMLPFunction

    tensors = (x[None], gate, up, down)  # It saves `a` and `b` for any input that has a gradient, whatever the mode.
    out: Tensor = LigerMLPFunction.apply(*(t if torch.is_grad_enabled() else t.detach() for t in tensors))
    return out[0]


def _quack_mlp(x: Tensor, both: Tensor, _: Tensor, down: Tensor) -> Tensor:
    """It takes one weight, whose rows alternate between the two projections."""
    from quack.mlp import mlp_func

    out: Tensor = mlp_func(x, both, down, "swiglu", tuned=False)
    return out


# `a` and `b`, given `x` and two tensors: a weight for each, or one weight and a bias, which "alternating" leaves out.
LAYOUTS: dict[str, Function] = {
    "separate": lambda x, first, second: (x @ first.T, x @ second.T),
    "transposed": lambda x, first, second: (x @ first, x @ second),
    "packed": lambda x, weight, bias: F.linear(x, weight, bias).chunk(2, -1),
    "interleaved": lambda x, weight, bias: F.linear(x, weight, bias).unflatten(-1, (-1, 2)).unbind(-1),
    "alternating": lambda x, weight, _: F.linear(x, weight).unflatten(-1, (-1, 2)).unbind(-1),
    "ungated": lambda x, weight, bias: (F.linear(x, weight, bias), 1),
}


def mlp(
    tokens: int, hidden: int, inner: int, activation: str = "silu", layout: str = "separate", dropout: float = 0
) -> Workload:
    """With dropout, the error is that of other draws."""
    x, upstream = normal(tokens, hidden), normal(tokens, hidden, grad=False)
    columns = inner if layout == "ungated" else 2 * inner
    both, down = normal(columns, hidden, std=hidden**-0.5), normal(hidden, inner, std=inner**-0.5)
    first, second = both, normal(columns, grad=layout != "alternating")
    if layout in ("separate", "transposed"):
        halves = (half.T if layout == "transposed" else half for half in both.detach().chunk(2))
        first, second = (half.clone(memory_format=torch.contiguous_format).requires_grad_() for half in halves)

    def around(gate: Function) -> Function:
        return lambda x, first, second, down: F.dropout(gate(*LAYOUTS[layout](x, first, second)), dropout) @ down.T

    @torch.no_grad()
    def gemms(train: bool) -> object:
        wide = x @ both.T
        out = wide[:, :inner] @ down.T
        return (upstream @ down, upstream.T @ wide[:, :inner], wide @ both, wide.T @ x) if train else out

    peers = {name: around(fn) for name, fn in _liger(activation).items() if layout != "ungated"}
    if peers and (activation, layout) == ("silu", "separate"):
        peers["liger-mlp"] = _liger_mlp
    if installed("quack") and (activation, layout) == ("silu", "alternating"):
        peers["quack"] = _quack_mlp
    plain = around(lambda a, b: ACTIVATIONS[activation](a) * b)
    settings = ("autotuned", "recomputed") if layout == "separate" else ("recomputed",)  # Tuning takes minutes.
    return Workload(plain, (x, first, second, down), upstream, peers, gemms, settings=settings)


def concatenated(tokens: int, hidden: int, inner: int) -> Workload:
    """As in Flux's single block, where the attention's result shares the down projection."""

    def plain(x: Tensor, other: Tensor, up: Tensor, down: Tensor, bias: Tensor) -> Tensor:
        return torch.cat([other, F.gelu(F.linear(x, up, bias), approximate="tanh")], -1) @ down.T

    weights = (normal(*shape, std=shape[1] ** -0.5) for shape in ((inner, hidden), (hidden, hidden + inner)))
    inputs = normal(tokens, hidden), normal(tokens, hidden), *weights, normal(inner)
    return Workload(plain, inputs, normal(tokens, hidden, grad=False))
