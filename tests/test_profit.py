"""The rules for when a rewrite pays. They read only shapes, so the CPU can pose as a GPU."""

import pytest
import torch
import torch.nn.functional as F
from support import Probe, labels, normal

from inductor_ext.patterns import logsumexp, sinkhorn
from inductor_ext.patterns.base import Match


@pytest.fixture(autouse=True)
def small_gpu(monkeypatch):
    monkeypatch.setattr(Match, "on_gpu", True)
    monkeypatch.setattr(logsumexp, "MIN_PROFITABLE_SIDE", 8)
    monkeypatch.setattr(logsumexp, "TRAFFIC_DEPTH", 8)
    monkeypatch.setattr(logsumexp, "MIN_PROFITABLE_WORK", 24000)
    monkeypatch.setattr(logsumexp, "MIN_PROFITABLE_LOGITS", 1000)
    monkeypatch.setattr(logsumexp, "MAX_PROFITABLE_DEPTH", 32)
    monkeypatch.setattr(logsumexp, "MAX_PROFITABLE_SOFTCAP_DEPTH", 16)


def tensors(*shapes, dtype=torch.bfloat16, grad=False):
    return [normal(*shape, dtype=dtype, device="cpu", grad=grad) for shape in shapes]


def assert_verdict(fn, inputs, reason):
    done = Probe(force=False)
    torch.compile(fn, backend=done, fullgraph=True)(*inputs)
    if reason is None:
        assert (len(done.rewrites), done.declined) == (1, [])
    else:
        (declined,) = done.declined
        assert not done.rewrites and declined.reason.startswith("does not pay: ") and reason in declined.reason


@pytest.mark.parametrize(
    ("fn", "grad", "reason"),
    [
        (lambda x, w: F.gelu(x) * w, True, None),
        (lambda x, w: F.linear(F.silu(F.linear(x[None], w)) * F.linear(x[None], w.T), w), True, None),
        (lambda x, w: (F.gelu((h := x @ w).chunk(2, -1)[0]) * h.chunk(2, -1)[1]) @ w[:4], True, None),
        (lambda x, w: (F.silu(x.clamp(max=7)) * w).sin(), False, None),
        (lambda x, w: F.silu(x.clamp(max=7)) * w, True, "can recompute"),
        (lambda x, w: (F.silu(x) * w).sin(), True, "can recompute"),
        (lambda x, w: F.silu(x.T) * w.T, True, "another layout"),
        (lambda x, w: ((g := F.silu(x)) * w, g), False, "used elsewhere"),
    ],
)
def test_gate(fn, grad, reason):
    assert_verdict(fn, tensors((8, 8), (8, 8), grad=grad), reason)


def partition(x, w):
    return (x @ w.T).logsumexp(-1)


def capped(x, w):
    return (3 * torch.tanh(x @ w.T / 3)).logsumexp(-1)


@pytest.mark.parametrize(
    ("fn", "shapes", "options", "reason"),
    [
        (partition, [(2, 8, 16), (99, 16)], {}, None),
        (lambda x, w: F.cross_entropy(F.linear(x, w), x[:, 0].long() % 9), [(16, 16), (99, 16)], {}, None),
        (partition, [(16, 16), (99, 16)], {"grad": True}, "four GEMMs"),
        (lambda x, w: ((z := x @ w.T).logsumexp(-1), z), [(16, 16), (99, 16)], {}, "run twice"),
        (partition, [(16, 16), (99, 16)], {"dtype": torch.float32}, "16-bit"),
        (partition, [(16, 12), (99, 12)], {}, "aligned"),
        (lambda x, w: partition(x[:, 1:17], w), [(16, 24), (99, 16)], {}, "aligned"),
        (lambda x, w: (x @ w).logsumexp(-1), [(16, 16), (16, 96)], {}, "contiguous"),
        (partition, [(16, 32), (50, 32)], {}, "16 x 50 logits may be too few"),
        (partition, [(16, 8), (80, 8)], {}, "16 x 80 logits may be too few"),
        (partition, [(4, 8), (999, 8)], {}, "4 x 999 logits are so narrow"),
        (partition, [(999, 8), (7, 8)], {}, "999 x 7 logits are so narrow"),
        (partition, [(15, 32), (99, 32)], {}, "15 x 99 logits are so narrow"),
        (partition, [(99, 32), (31, 32)], {}, "99 x 31 logits are so narrow"),
        (partition, [(16, 64), (99, 64)], {}, "depth of 64"),
        (partition, [(16, 32), (99, 32)], {}, None),
        (capped, [(16, 32), (99, 32)], {}, "depth of 32"),
        (capped, [(16, 16), (99, 16)], {}, None),
    ],
)
def test_logsumexp(fn, shapes, options, reason):
    assert_verdict(fn, tensors(*shapes, **options), reason)


def test_dynamic_rows_leave_the_rewrite_when_it_stops_paying():
    done = Probe(force=False)
    compiled = torch.compile(lambda x, w, y: F.cross_entropy(x @ w.T, y), backend=done, dynamic=True)
    for rows in (20, 50, 30, 3, 5):
        compiled(*tensors((rows, 16), (99, 16)), labels(rows, classes=99, device="cpu"))
    assert (len(done.rewrites), len(done.declined)) == (1, 1)


@pytest.mark.parametrize(("missing", "reason"), [(0, None), (1, "half-steps save less")])
def test_sinkhorn(missing, reason):
    def fn(z):
        for step in range(sinkhorn.MIN_PROFITABLE_STEPS - missing):
            z = z.log_softmax(-1 - step % 2)
        return z

    assert_verdict(fn, tensors((5, 4, 4)), reason)
