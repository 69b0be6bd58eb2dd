"""Run every kernel once on sizes that fill no tile, for compute-sanitizer to watch."""

import sys
from functools import partial

import torch
from support import clouds, labels, normal
from support.experts import case

from inductor_ext import ops
from inductor_ext.kernels.loss.spec import Head, Keeps
from inductor_ext.kernels.loss.spec import Spec as Statistics
from inductor_ext.kernels.loss.sums import spec as sums
from inductor_ext.kernels.mlp.spec import Spec, Up
from inductor_ext.kernels.sinkhorn.streams import spec as streams
from inductor_ext.ops._attention import attention_blocks
from inductor_ext.ops._loss.statistics import linear_statistics
from inductor_ext.ops._loss.sums import linear_row_sums
from inductor_ext.ops._mlp.adapters import Adapter
from inductor_ext.ops._mlp.mlp import mlp
from inductor_ext.ops._mlp.projection import Layer
from inductor_ext.ops._sinkhorn.streams.autograd import combination, source


def differentiate(result):
    result.backward(torch.ones_like(result))
    assert result.isfinite().all()


def mlps(depth):
    x, w, other = (normal(rows, depth, std=depth**-0.25, dtype=torch.bfloat16) for rows in (131, 264, 264))
    down = normal(depth, 264, std=0.1, dtype=torch.bfloat16)
    up = Up(x, w, w[:, 0], other)
    differentiate(mlp(up, Adapter(), Layer(down), Spec("separate", "a*sigmoid(a)*b"), recompute=False, joined=False))
    a, b = (normal(*shape, std=0.1, dtype=torch.bfloat16) for shape in ((5, depth), (264, 5)))
    kept = torch.randint(1 << 31, (131, 9), dtype=torch.int32, device=x.device)
    layers = Up(x, w, kept=kept), Adapter(a, None, b), Layer(down, None, b.T, None, a.T)
    differentiate(mlp(*layers, Spec("single", "gelu(a)"), recompute=False, joined=False))


def mixtures(depth):
    for options in ({"masked": True}, {"packing": "interleaved", "transposed": True, "biased": True}):
        fused, _, inputs = case((130, 0, 3, 667), depth, 88, unused=4, **options)
        differentiate(fused(*inputs))


def losses(depth):
    x, w = (normal(rows, depth, std=depth**-0.25, dtype=torch.bfloat16) for rows in (131, 264))
    y = labels(131, classes=261, ignored=0.3)
    for options in ({}, {"reduction": "none"}, {"softcap": 5.0, "label_smoothing": 0.1}):
        differentiate(ops.linear_cross_entropy(x, w[:261], y, w[:261, 0], **options))
    differentiate(ops.linear_cross_entropy(x, w[:261].detach(), y, reduction="none"))
    differentiate(ops.linear_cross_entropy(x.half(), w[:261].half(), y))
    kept = (
        Head(x, w[:261], w[:261, 0], active=y != 1, pick=y.clamp(min=0)),
        Statistics(keeps=Keeps(exponentials=True)),
    )
    differentiate(linear_statistics(*kept, 1).statistics[3])
    adapted = Head(torch.cat([x, x[:, :5]], 1), w[:261], expand=w[:261, :5], pick=y.clamp(min=0))
    differentiate(linear_statistics(adapted, Statistics(), 1).statistics[3])
    head, spec = Head(x, w[:261], active=y % 2 == 1), Statistics(logits="u", logits_dtype="bfloat16")
    assert linear_statistics(head, spec, 128 << 20).logits.isfinite().all()


def tables(depth):
    x, w, other = (normal(rows, depth, std=depth**-0.25, dtype=torch.bfloat16) for rows in (131, 4133, 4133))
    picks = labels(131, 3, classes=4133)
    differentiate(ops.linear_divergence(x, w, x.detach(), other.detach(), rows=picks[:, 0] > 999, workspace=128 << 20))
    differentiate(ops.linear_log_probs(x, w, picks[:, 0], temperature=picks[:, 1] / 999 + 1))
    given = sums.Inputs(x, w[:261], tile=picks[:9, :1] > w.new_ones(261), tile_rows=picks.T[:1] % 9, picks=picks % 261)
    results = linear_row_sums(given, sums.Spec("logsumexp: u | logsumexp: u * m0 | each 0 3: u - q1"), 1)
    differentiate(results.picked + results.table[1, :, None])


def residual_streams():
    for width, weights in ((144, 3), (37, 1)):
        x, spec = normal(5, 3, 7, width, dtype=torch.bfloat16), streams.Spec("bfloat16", joint=weights > 1)
        (products, squares), (carriers,) = source(x, normal(weights, 15, width), [(3, "bfloat16")], spec)
        gates = (products[..., :3] / squares[..., None]).sum(1)
        differentiate(combination(streams.Combined(x, normal(35, 3, 3), normal(35, width), gates), carriers, spec))


def others():
    differentiate(ops.gate(normal(37, 131), normal(131, 37).T))
    for shape in ((67, 3, 3), (3, 13, 50), (2, 100, 120), (2, 131, 601), (1, 513, 8201)):
        differentiate(ops.sinkhorn(normal(*shape), 5, log=True))
        differentiate(ops.sinkhorn(normal(*shape), 8, first_dim=-1 - shape[0] % 2, log=True, tolerance=0.1))
    assert attention_blocks(normal(2, 1, 131, 8300, grad=False) > 0)[0].any()


def points(features):
    for spec in (clouds.Spec(3, True, "product"), clouds.Spec(2, False, "distance", "exp(-t / n0)")):
        differentiate(torch.cat(clouds.run(clouds.operands_for(spec, 2, 131, 131, features), spec), 1))


# By their depth, kernels are specialised in tall tiles and in ping-pong, specialised in wide tiles, or portable.
PARTS = {f"{part.__name__}-{depth}": partial(part, depth) for part in (mlps, losses) for depth in (72, 1544, 37)}
PARTS |= {"experts-72": partial(mixtures, 72), "experts-37": partial(mixtures, 37), "others": others}
PARTS |= {f"tables-{depth}": partial(tables, depth) for depth in (72, 37)}
PARTS |= {f"points-{features}": partial(points, features) for features in (3, 37)}
PARTS |= {"streams": residual_streams}

if __name__ == "__main__":
    PARTS[sys.argv[1]]()
    print("done")
