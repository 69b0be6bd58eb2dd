"""Mixtures of experts in bf16. The router's choices and weights are inputs, so that every contender has the same."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from .workload import Function, Workload, installed, normal


def _swiglu(both: Tensor) -> Tensor:
    a, b = both.chunk(2, -1)
    return F.silu(a) * b


def _clamped(both: Tensor) -> Tensor:
    a, b = both[..., ::2].clamp(max=7.0), both[..., 1::2].clamp(-7.0, 7.0)
    return (b + 1) * a * torch.sigmoid(1.702 * a)


FORMS = {"swiglu": _swiglu, "gpt-oss": _clamped}  # The second also has biases, and weights that lie by columns.


def _by_loop(x: Tensor, weight: Tensor, offs: Tensor) -> Tensor:
    return torch.cat([rows @ own for rows, own in zip(x.tensor_split(offs[:-1].tolist()), weight, strict=True)])


def _plain(gate: Callable[[Tensor], Tensor], product: Callable[..., Tensor]) -> Function:
    def plain(x: Tensor, choices: Tensor, weights: Tensor, up: Tensor, down: Tensor, *biases: Tensor) -> Tensor:
        ids, order = choices.flatten().sort()
        ends = torch.searchsorted(ids, torch.arange(len(up), device=x.device), right=True, out_int32=True)
        both = product(x[order // choices.shape[1]], up.mT, offs=ends)
        rows = product(gate(both + biases[0][ids] if biases else both), down.mT, offs=ends)
        rows = torch.empty_like(rows).index_copy(0, order, rows + biases[1][ids] if biases else rows)
        return (rows.view(*choices.shape, -1) * weights[..., None]).sum(1)

    return plain


def _liger(x: Tensor, choices: Tensor, weights: Tensor, up: Tensor, down: Tensor) -> Tensor:
    from liger_kernel.ops.fused_moe import LigerFusedMoEFunction

    out: Tensor = LigerFusedMoEFunction.apply(x, up, down, choices.int(), weights)
    return out


def _sonic(x: Tensor, choices: Tensor, weights: Tensor, up: Tensor, down: Tensor) -> Tensor:
    from sonicmoe import moe_general_routing_inputs
    from sonicmoe.enums import ActivationType

    tokens = torch.arange(choices.numel(), device=x.device, dtype=torch.int32) // choices.shape[1]
    layers = up.permute(1, 2, 0), None, down.permute(1, 2, 0), None
    options = len(up), 0, ActivationType.SWIGLU, not torch.is_grad_enabled(), True
    out: Tensor = moe_general_routing_inputs(x, weights.flatten(), tokens, choices.flatten().int(), *layers, *options)[
        0
    ]
    return out


def routed(
    tokens: int, hidden: int, inner: int, count: int, choices: int, form: str = "swiglu", skew: float = 0.1
) -> Workload:
    """`skew` is the spread of the experts' mean scores, beside that of a token's."""
    if form not in FORMS:
        raise ValueError(f"the form must be one of {', '.join(FORMS)}, not {form!r}")
    scores, chosen = (torch.randn(tokens, count) + skew * torch.randn(count)).topk(choices)
    layers = [normal(count, *shape, std=shape[1] ** -0.5) for shape in ((2 * inner, hidden), (hidden, inner))]
    peers = {
        name: fn
        for name, module, fn in [("liger", "liger_kernel", _liger), ("sonic", "sonicmoe", _sonic)]
        if installed(module)
    }
    if form == "gpt-oss":
        layers, peers = [it.detach().mT.contiguous().mT.requires_grad_() for it in layers], {}
        layers += normal(count, 2 * inner, std=0.1), normal(count, hidden, std=0.1)
    inputs = normal(tokens, hidden), chosen, scores.softmax(-1).bfloat16().requires_grad_(), *layers
    upstream = normal(tokens, hidden, grad=False)

    def in_fp32(train: bool) -> list[Tensor]:
        wider = [it.detach().float().requires_grad_() if it.is_floating_point() else it for it in inputs]
        return Workload(looped := _plain(FORMS[form], _by_loop), wider, upstream.float()).run(looped, train)

    return Workload(_plain(FORMS[form], F.grouped_mm), inputs, upstream, peers, exact=in_fp32)


def batched(rows: int, hidden: int, inner: int, count: int) -> Workload:
    """Each expert has `rows`."""

    def plain(x: Tensor, up: Tensor, down: Tensor) -> Tensor:
        return _swiglu(x @ up) @ down

    weights = (normal(count, *shape, std=shape[0] ** -0.5) for shape in ((hidden, 2 * inner), (inner, hidden)))
    return Workload(plain, (normal(count, rows, hidden), *weights), normal(count, rows, hidden, grad=False))
