"""Sizes and Python floats that change from call to call take no more graphs than under stock."""

import pytest
import torch
import torch.nn.functional as F
from support import FORCED, Probe, assert_agrees, each, normal, probe, without_codegen

from inductor_ext import ops

pytestmark = pytest.mark.every_release


def potentials(cost, eps, other):
    g = torch.zeros_like(cost[0])
    for _ in range(3):
        f = eps * (other - torch.logsumexp((g[None] - cost) / eps, 1))
        g = -eps * torch.logsumexp((f[:, None] - cost) / eps, 0) + 0.25
    return f, g


def guarded(p, eps, other):
    p = p.softmax(-1) + other
    for _ in range(2):
        p = p / (p.sum(-1, keepdim=True) + eps) * other
        p = p / (p.sum(-2, keepdim=True) + other)
    return p


def scaling_vectors(kernel, eps, other):
    kernel, v = kernel.exp(), torch.ones_like(kernel[0])
    for _ in range(3):
        u = other / (kernel @ v + eps)
        v = 1 / (kernel.T @ u + eps)
    return u, v


PROGRAMS = {
    "a size in a gate": lambda x, s, t: F.silu(x) / x.shape[0] * x.flip(0),
    "floats in a gate": lambda x, s, t: torch.sigmoid(x / s - t) * (x.flip(0) + s * t),
    "floats in an mlp": lambda x, s, t: (torch.sigmoid(x @ x.T / s) * (x @ x.flip(0).T * t) / len(x)) @ x,
    "a temperature": lambda x, s, t: (x @ x.flip(0).T / s).logsumexp(-1).mul(t).mean(),
    "a float that is first read after the loss": lambda x, s, t: ((z := (x @ x.T).logsumexp(-1)) * (z > -s) * s).sum(),
    "an annealed eps": potentials,
    "a guard": guarded,
    "a guard of vectors": scaling_vectors,
}


def calls():
    return [(normal(n, 6), n / 7, n / 50) for n in range(3, 7)]


def graphs_taken(fn, backend):
    count = 0

    def counting(graph, inputs):
        nonlocal count
        compiled = backend(graph, inputs)
        count += 1
        return compiled

    torch.compiler.reset()
    compiled = torch.compile(fn, backend=counting, fullgraph=True)
    for given in calls():
        assert_agrees(compiled, fn, *given)
    return count


@each(PROGRAMS)
def test_rewrites(fn):
    done = Probe()
    assert graphs_taken(fn, done) == len(done.rewrites) == 2


@pytest.mark.parametrize("name", ["floats in a gate", "an annealed eps"])
def test_through_inductor(name):
    assert graphs_taken(PROGRAMS[name], FORCED) == 2


def test_a_symbolic_condition_stays_in_the_graph():
    def fn(a, b):
        return ((a @ b.T).logsumexp(-1) * (len(a) > 4)).sum(), a.tanh() * (len(a) > 4) * b

    assert probe(fn, normal(5, 6), normal(5, 6), dynamic=True).families == ["logsumexp"]


@pytest.mark.parametrize("columns", [6, 600])
def test_the_direct_sinkhorn(columns):
    def fn(x, eps, total):
        p = x.exp().repeat(1, columns // 6)
        return ops.sinkhorn(p, 4, eps=eps, row_sums=total) if x.dtype == torch.float32 else by_hand(p, eps, total)

    def by_hand(p, eps, total):
        for _ in range(2):
            p = p / (p.sum(-1, keepdim=True) + eps) * total
            p = p / (p.sum(-2, keepdim=True) + eps)
        return p

    assert graphs_taken(fn, without_codegen) == 2
