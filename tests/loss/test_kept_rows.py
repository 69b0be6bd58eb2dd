"""Gradients for each row, from what the forward kept."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, assert_agrees, error, labels, normal, ops_run_by, up

from inductor_ext import ops
from inductor_ext.kernels.loss.spec import Extras, Head, Keeps, Spec, Trained
from inductor_ext.ops._loss.statistics import linear_statistics

V = 300
WAYS = {
    "frozen": Spec(keeps=Keeps(input_gradient=True), trained=Trained(x=True)),
    "some rows": Spec(keeps=Keeps(exponentials=True)),
    "all rows": Spec(keeps=Keeps(exponentials=True, all_rows=True)),
}
ways = pytest.mark.parametrize("spec", WAYS.values(), ids=WAYS.keys())


def operands(spec, rows, dtype=torch.bfloat16, std=0.6, device=DEVICE):
    trained = not spec.keeps.input_gradient
    options = {"dtype": dtype, "device": device}
    return (
        normal(rows, 24, **options),
        normal(V, 24, std=std, grad=trained, **options),
        normal(V, grad=trained, **options),
    )


def fused(spec, active, pick, budget=1):
    """With the least budget, 128 rows are kept and each chunk has as many."""

    def run(x, w, bias):
        top, log_sum, picked, log_p, _, entropy = linear_statistics(
            Head(x, w, bias, active=active, pick=pick), spec, budget
        )[0]
        return top + log_sum, picked, log_p, entropy

    return run


def plain(active, pick, transform=lambda z: z):
    def run(x, w, bias):
        z = transform(F.linear(up(x), up(w), up(bias)))
        log_p = z.log_softmax(-1)
        results = (
            z.logsumexp(-1),
            *(t.gather(1, pick[:, None])[:, 0] for t in (z, log_p)),
            -(log_p.exp() * log_p).sum(1),
        )
        return tuple(t if active is None else t.where(active, 0.0) for t in results)

    return run


def some(fn, *places):
    return lambda *inputs: tuple(map(fn(*inputs).__getitem__, places))


@ways
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("rows", "share"), [(300, 0.8), (300, 0.3), (129, 1.0), (70, 0.0)])
def test_every_statistic(spec, dtype, rows, share, device):
    active, pick = torch.rand(rows, device=device) < share, labels(rows, classes=V, device=device)
    ours = fused(spec._replace(transform="4*tanh(u/4)"), None if share == 1 else active, pick)
    theirs = plain(active, pick, lambda z: 4 * torch.tanh(z / 4))
    assert_agrees(some(ours, 0, 1, 2), some(theirs, 0, 1, 2), *operands(spec, rows, dtype, device=device))


@ways
@pytest.mark.parametrize("place", [0, 1, 2], ids=["logsumexp", "picked", "log_p"])
@pytest.mark.parametrize("std", [0.01, 12.0], ids=["flat", "peaked"])
def test_one_statistic_alone(spec, place, std):
    """Peaked rows have strips that are far from the target's logit, and half of the targets are near certain."""
    x, w, bias = operands(spec, 140, std=std)
    pick = torch.where(torch.arange(140, device=DEVICE) % 2 == 0, F.linear(x, w).argmax(1), labels(140, classes=V))
    assert_agrees(some(fused(spec, None, pick), place), some(plain(None, pick), place), x, w, bias)


@ways
def test_the_backward_can_be_repeated_with_any_gradient(spec):
    x, w, bias = operands(spec, 200)
    pick, leaves = labels(200, classes=V), [t for t in (x, w) if t.requires_grad]
    got, want = fused(spec, None, pick)(x, w, bias), plain(None, pick)(x.double(), w.double(), bias.double())
    for place, size in [(2, 1.0), (0, 1e-12), (1, 1e6), (2, 1.0)]:
        upstream = torch.randn(200, device=DEVICE) * size * (torch.rand(200, device=DEVICE) < 0.7)
        grads = (
            torch.autograd.grad(it[place], leaves, upstream.to(it[place]), retain_graph=True) for it in (got, want)
        )
        for ours, exact in zip(*grads, strict=True):
            assert error(ours.double() / size, exact.double() / size) < 8e-3


@ways
def test_a_vanishing_gradient_stays_finite(spec):
    x, w, bias = operands(spec, 40, std=2.0)
    fused(spec, None, labels(40, classes=V))(x, w, bias)[2].backward(torch.full((40,), 1e-37, device=DEVICE))
    assert all(t.grad.isfinite().all() and t.grad.abs().max() < 1e-30 for t in (x, w) if t.requires_grad)


@ways
def test_banned_columns_and_rows_that_are_never_read(spec):
    x, w, bias = operands(spec, 150)
    active, pick = torch.rand(150, device=DEVICE) < 0.9, labels(150, classes=V // 2) + V // 2
    banned = bias.detach().masked_fill(torch.arange(V, device=DEVICE) < V // 2, -math.inf)

    def poisoned(x, w):
        return fused(spec, active, pick.where(active, -100))(x.where(active[:, None], math.nan), w, banned)[2]

    assert_agrees(poisoned, lambda x, w: plain(active, pick)(x, w, banned.to(x.dtype))[2], x, w)


@pytest.mark.parametrize("way", ["some rows", "all rows", "objective"])
@pytest.mark.parametrize("used", [False, True])
def test_a_metric_gets_its_gradient_if_it_has_one(way, used, device):
    spec = WAYS.get(way, Spec(objective="log_p", trained=Trained(True, True, True)))
    spec, pick = spec._replace(extras=Extras(entropy=True), metrics=True), labels(200, classes=V, device=device)
    weights = (torch.rand(200, device=device) < 0.5) * float(used)

    def ours(x, w, bias):
        results = linear_statistics(Head(x, w, bias, pick=pick), spec, 1)
        _, _, _, log_p, _, entropy = results.statistics
        loss = log_p.sum().detach() + results.gradient_carrier if spec.objective else log_p.sum()
        return loss + (entropy * weights).sum()

    def theirs(*inputs):
        _, _, log_p, entropy = plain(None, pick)(*inputs)
        return log_p.sum() + (entropy * weights).sum()

    assert_agrees(ours, theirs, *operands(spec, 200, device=device))


def test_the_direct_ops_need_no_backward_op_under_a_frozen_head(device):
    x, w, _ = operands(WAYS["frozen"], 40, device=device)
    y = labels(40, classes=V, ignored=0.3, device=device)

    def ours(x):
        return ops.linear_cross_entropy(x, w, y, reduction="none") + ops.linear_logsumexp(x, w)

    def theirs(x):
        return F.cross_entropy(z := up(x) @ w.to(up(x).dtype).T, y, reduction="none") + z.logsumexp(-1)

    assert_agrees(ours, theirs, x)
    assert ops_run_by(lambda: ours(x).sum().backward()) == ["linear_statistics"] * 2
    with pytest.raises(RuntimeError, match="second derivative"):
        torch.autograd.grad(ours(x).square().sum(), x, create_graph=True)[0].sum().backward()


@pytest.mark.parametrize(("rows", "depth", "vocabulary"), [(0, 8, 10), (5, 0, 10), (5, 8, 0)])
def test_a_frozen_head_with_an_empty_dimension(rows, depth, vocabulary, device):
    x, w = normal(rows, depth, device=device), normal(vocabulary, depth, device=device, grad=False)
    assert_agrees(ops.linear_logsumexp, lambda x, w: (x @ w.T).logsumexp(-1), x, w)


@pytest.mark.parametrize("offset", [-200.0, 200.0])
def test_a_frozen_head_with_no_target_and_logits_far_from_zero(offset, device):
    x, w, bias = operands(WAYS["frozen"], 20, dtype=torch.float32, device=device)
    assert_agrees(ops.linear_logsumexp, lambda *inputs: F.linear(*inputs).logsumexp(-1), x, w, bias + offset)
