"""What stock does not save for the backward may be edited after the forward."""

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, FORCED, Probe, normal

from inductor_ext import Backend


def loop(z, marginal):
    return z.log_softmax(-1).log_softmax(-2) + marginal[:1]


def capped(x, w):
    return (z := (x @ w.T).tanh()).logsumexp(-1).mean(), z


def mlp(x, w):
    return F.gelu(x @ w.T) @ w


# The second input needs no gradient unless it is the one that is edited.
CASES = {
    "a gate's operand": (lambda a, b: F.relu(a) * b, 0, {}),
    "the input of a frozen head": (lambda x, w: (x @ w.T).logsumexp(-1), 0, {}),
    "the same behind ops that do nothing": (lambda x, w: ((x * 1).clone()[None] @ w.T).logsumexp(-1), 0, {}),
    "the same with returned logits": (capped, 0, {}),
    "the same with plain ones": (lambda x, w: ((z := x @ w.T).logsumexp(-1).mean(), z), 0, {}),
    "a bias": (lambda x, b: F.linear(x, x.flip(0), b[0]).logsumexp(-1), 1, {}),
    "a scalar": (lambda x, s: (x @ x.flip(0).T + s[0, 0]).tanh().logsumexp(-1), 1, {}),
    "a vector in an mlp": (lambda x, v: ((x @ x.flip(0).T).relu() + v[0]) @ x.detach(), 1, {}),
    "the input of an mlp that is recomputed": (mlp, 0, {"recompute_mlp": True}),
    "a matrix": (loop, 0, {}),
    "a marginal": (loop, 1, {}),
}


def gradients(fn, at):
    torch.manual_seed(0)
    leaves = normal(8, 8), normal(8, 8, grad=at == 1)
    given = [leaf * 1 for leaf in leaves]
    results = fn(*given)
    given[at].mul_(-3)
    total = sum(result.square().sum() for result in (results if isinstance(results, tuple) else [results]))
    return torch.autograd.grad(total, leaves[: at + 1])


@pytest.mark.parametrize("name", CASES)
def test_an_input(name):
    fn, at, settings = CASES[name]
    got = gradients(torch.compile(fn, backend=(done := Probe(**settings))), at)
    torch.testing.assert_close(got, gradients(fn, at), atol=1e-4, rtol=1e-4)
    assert done.rewrites


@pytest.mark.parametrize("name", ["a gate's operand", "the same behind ops that do nothing"])
def test_inductor_keeps_the_copy(name):
    fn, at, _ = CASES[name]
    torch.testing.assert_close(gradients(torch.compile(fn, backend=FORCED), at), gradients(fn, at))


def test_an_input_that_autocast_copies():
    def fn(x, w):
        with torch.autocast(DEVICE, torch.float16):
            return (z := x @ w.T).float().logsumexp(-1).mean(), z

    got = gradients(torch.compile(fn, backend=(done := Probe())), 1)
    torch.testing.assert_close(got, gradients(fn, 1), atol=0.05, rtol=0.01)
    assert "logits written" in done.rewrites[0].detail


@pytest.mark.parametrize("reduce", [torch.sum, torch.square], ids=["in the forward", "recomputed"])
def test_an_input_that_the_product_folds(reduce):
    def gradient(fn):
        x = (leaf * 1).transpose(0, 1)
        losses = fn(x, w)
        x.mul_(2)
        return torch.autograd.grad(losses.sum(), (leaf, w))

    def fn(x, w):
        return reduce(F.linear(x, w).logsumexp(-1))

    leaf, w = normal(3, 4, 8), normal(8, 8)
    got = gradient(torch.compile(fn, backend=(done := Probe())))
    torch.testing.assert_close(got, gradient(fn), atol=1e-4, rtol=1e-4)
    assert done.families == ["logsumexp"]


def test_an_output():
    def fn(x, w):
        hidden = x + 1
        return (hidden @ w.T).logsumexp(-1), hidden

    def gradient(fn):
        losses, hidden = fn(x, w)
        hidden.mul_(2)
        return torch.autograd.grad(losses.sum() + hidden.sum(), x)

    x, w = normal(8, 8), normal(8, 8, grad=False)
    torch.testing.assert_close(gradient(torch.compile(fn, backend=(done := Probe()))), gradient(fn))
    assert done.families == ["logsumexp"]


def test_nothing_is_copied_that_stock_saves():
    def fn(x, w):
        return F.silu(x) * w, (x @ w.T).logsumexp(-1), mlp(x, w), F.normalize(F.normalize(x, 1, 0), 1, 1)

    torch.compile(fn, backend=(done := Probe()))(normal(8, 8), normal(8, 8))
    assert len(done.rewrites) == 4 and not any("opaque_copy" in op for op in done.ops)


def test_a_gate_alone_does_not_pay_for_a_copy(caplog):
    with caplog.at_level("DEBUG", "inductor_ext"):
        report = Backend(gpu="h100").explain(lambda a, b: F.relu(a) * b, normal(64, 64), normal(64, 64, grad=False))
    assert not report.rewrites and "save a copy of an input" in caplog.text


@pytest.mark.parametrize("at", [0, 1], ids=["streams that the program copies", "the weight over frozen streams"])
def test_a_hyper_connection(at):
    def fn(x, w):
        x = x.transpose(0, 1).contiguous().transpose(0, 1)
        gates = (x @ w).sigmoid()
        branch = (gates[..., :1] * x).sum(1, keepdim=True)
        return gates[..., 2:] @ x + gates[..., 1:2] * branch

    def gradient(fn):
        given = [leaf * 1 for leaf in leaves]
        result = fn(*given)
        given[at].detach().mul_(2)
        return torch.autograd.grad(result.square().sum(), leaves[at])

    leaves = normal(3, 4, 8, grad=at == 0), normal(8, 6, grad=at == 1)
    got = gradient(torch.compile(fn, backend=(done := Probe())))
    torch.testing.assert_close(got, gradient(fn), atol=1e-4, rtol=1e-4)
    assert done.families == ["streams"] * 3
