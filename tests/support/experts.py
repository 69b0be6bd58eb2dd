"""The experts' op on one set of inputs, and the same in plain PyTorch."""

import torch
import torch.nn.functional as F

from inductor_ext.kernels.mlp.experts.spec import Up
from inductor_ext.kernels.mlp.spec import Spec
from inductor_ext.ops._mlp.experts.mlp import Down, Options, experts
from inductor_ext.ops._mlp.experts.routing import Routing

from . import DEVICE, normal


def grouped(x, weight, ends):
    """`F.grouped_mm` in any dtype, with zeros after the last end."""
    sizes = torch.diff(ends, prepend=ends.new_zeros(1), append=ends.new_tensor([len(x)])).tolist()
    *parts, rest = x.split(sizes)
    return F.pad(torch.cat([part @ own for part, own in zip(parts, weight, strict=True)]), (0, 0, 0, len(rest)))


def case(
    sizes,
    depth=40,
    width=24,
    packing="halves",
    dtype=torch.bfloat16,
    choices=2,
    unused=0,
    routed=True,
    transposed=False,
    biased=False,
    masked=False,
    recompute=False,
    device=DEVICE,
):
    """The op, its plain twin and their inputs, for experts with so many rows each."""
    spec, count = Spec(packing, "silu(a)" + "*b" * (packing != "single")), len(sizes)
    ids = torch.arange(count + 1).repeat_interleave(torch.tensor([*sizes, unused]))
    ids, order = ids[torch.randperm(len(ids))].to(device).sort()
    ends, ids, tokens = (
        torch.tensor(sizes, device=device).cumsum(0).int(),
        ids.clamp(max=count - 1),
        len(ids) // choices,
    )
    used = (torch.arange(len(ids), device=device) < ends[-1])[:, None]
    hidden_in, hidden_out = (torch.rand(len(ids)).to(device) < 0.2 if masked else None for _ in range(2))
    columns = width * (1 + spec.packed)

    def make(*shape, std=1.0):
        return normal(*shape, std=std, dtype=dtype, device=device)

    def weight(rows, depth):
        if transposed:
            return make(count, depth, rows, std=depth**-0.5).detach().mT.requires_grad_()
        return make(count, rows, depth, std=depth**-0.5)

    inputs = (
        make(tokens if routed else len(ids), depth),
        weight(columns, depth),
        weight(columns, depth) if packing == "separate" else None,
        weight(depth, width),
        make(count, columns) if biased else None,
        make(count, depth) if biased and routed else None,
        make(len(ids)) if routed else None,
    )

    def fused(x, first, other, down, bias, down_bias, weights):
        up, last = Up(ends, first, other, bias, None, ids), Down(down, down_bias, ids)
        if routed:
            routing = Routing(order, hidden_in, hidden_out, weights)
            return experts(x, up, last, routing, Options(True, tokens, recompute), spec).to(x.dtype)
        return torch.where(used, experts(torch.where(used, x, 0), up, last, Routing(), Options(), spec), 0)

    def plain(x, first, other, down, bias, down_bias, weights):
        rows = x[order // choices] if routed else x
        a = grouped(rows.masked_fill(hidden_in[:, None], 0) if masked else rows, first.mT, ends)
        a = a + bias[ids] if biased else a
        a, b = spec.unpack(a, 1) if spec.packed else (a, 1)
        if other is not None:
            b = grouped(rows.masked_fill(hidden_in[:, None], 0) if masked else rows, other.mT, ends)
        y = grouped(F.silu(a) * b, down.mT, ends)
        if not routed:
            return y
        y = torch.where(used & ~hidden_out[:, None] if masked else used, y + down_bias[ids] if biased else y, 0)
        return (y * weights[:, None])[order.argsort()].view(tokens, choices, -1).sum(1)

    return fused, plain, inputs
