"""The rules for when a rewrite pays. They read only shapes, so the CPU can pose as a GPU."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import Probe, labels, normal, probe
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from inductor_ext._compiler.rewrite import rewrite
from inductor_ext._settings import Settings
from inductor_ext.kernels.launch import devices
from inductor_ext.kernels.loss import workspace
from inductor_ext.patterns.core.candidate import Match
from inductor_ext.patterns.loss import cost as loss_cost
from inductor_ext.patterns.sinkhorn import cost as sinkhorn_cost


@pytest.fixture(autouse=True)
def small_gpu(monkeypatch):
    monkeypatch.setattr(Match, "on_gpu", True)
    limits = loss_cost.Limits(traffic=8, work=24000, logits=1000, side=8, rows=512, columns=1024)
    monkeypatch.setattr(loss_cost, "FORWARD", limits)
    monkeypatch.setattr(loss_cost, "TRAINING", limits._replace(rows=1024))
    monkeypatch.setattr(loss_cost, "MAX_DEPTH", 32)
    monkeypatch.setattr(loss_cost, "MAX_SECOND_PASS_DEPTH", 16)
    monkeypatch.setattr(loss_cost, "UNREPEATED", 1)
    monkeypatch.setattr(devices, "INTERPRETED", False)
    monkeypatch.setattr(devices, "hardware", lambda device: devices.Hardware(3, hopper=True, memory=400_000))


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
        (lambda x, w: F.linear(F.silu(F.linear(x[None], w)) * F.linear(w[None], x), w), True, None),
        (lambda x, w: (F.gelu((h := x @ w).chunk(2, 0)[0]) * h.chunk(2, 0)[1]) @ w, True, None),
        (lambda x, w: (F.silu(x.clamp(max=7)) * w).sin(), False, None),
        (lambda x, w: (F.gelu(x) * w) @ w, False, None),
        (lambda x, w: (F.gelu(x) * w).sin(), False, "too long"),
        (lambda x, w: F.silu(x.clamp(max=7)) * w, True, None),
        (lambda x, w: F.silu(x + w) * w, True, "can recompute"),
        (lambda x, w: (F.silu(x) * w).sin(), True, "can recompute"),
        (lambda x, w: F.silu(x.T) * w.T, True, "another layout"),
        (lambda x, w: ((g := F.silu(x)) * w, g), False, "used elsewhere"),
    ],
)
def test_gate(fn, grad, reason):
    assert_verdict(fn, tensors((8, 8), (8, 8), grad=grad), reason)


def swiglu(x, gate, up, down, between=lambda h: h, activation=F.silu):
    return F.linear(between(activation(F.linear(x, gate)) * F.linear(x, up)), down)


def selective(*given):
    policy = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    return checkpoint(swiglu, *given, use_reentrant=False, context_fn=policy)


def unstacked(x, gate, up, down):
    """Both up projections read a weight that is stored as [in, out]."""
    return swiglu(x, down.T, down.T, down)


def mlp_verdicts(fn, tokens, depth, width, grad, dtype=torch.bfloat16, **settings):
    """Why each MLP's GEMMs are not joined, or None. The graph never runs, so the sizes can be real."""
    reports = []

    def backend(graph, example_inputs):
        reports.append(rewrite(graph, Settings(force=False, dump=None, **settings), dry_run=True)[0])
        return lambda *given: (None,)

    shapes = (tokens, depth), (width, depth), (width, depth), (depth, width)
    torch.compile(fn, backend=backend)(*(torch.empty(shape, dtype=dtype, requires_grad=grad) for shape in shapes))
    (report,) = reports
    alone = [rewrite.detail.partition("on its own: ")[2] or None for rewrite in report.rewrites]
    return alone + [declined.reason.removeprefix("does not pay: ") for declined in report.declined]


@pytest.mark.parametrize(
    ("fn", "sizes", "grad", "reason"),
    [
        (swiglu, (8192, 4096, 14336), True, None),
        (swiglu, (32768, 768, 1152), True, None),
        (swiglu, (65536, 320, 1280), False, None),
        (swiglu, (2048, 2048, 8192), False, None),
        (swiglu, (2048, 2048, 8192), True, "2048 tokens are too few"),
        (swiglu, (1, 4096, 14336), False, "1 tokens are too few"),
        (swiglu, (16384, 1024, 2760), False, "multiples of 32"),
        (swiglu, (131072, 2048, 288), False, "last tile empty"),
        (swiglu, (16384, 16384, 16384), False, "the GEMMs dominate"),
        (unstacked, (8192, 1024, 4096), True, None),
        (unstacked, (8192, 1056, 8192), False, "the GEMMs dominate"),
        (lambda x, gate, up, down: F.gelu(x @ gate.T) @ down.T, (8192, 4096, 16384), False, None),
        (lambda x, gate, up, down: F.gelu(x @ gate.T) @ down.T, (8192, 4096, 16384), True, "the GEMMs dominate"),
        (lambda x, gate, up, down: F.gelu(x @ gate.T) @ down.T, (16384, 1024, 4096), True, None),
        (lambda x, gate, up, down: F.gelu(x @ gate.T), (16384, 1024, 4096), True, "saves no traffic"),
        (partial(swiglu, activation=F.mish), (8192, 2048, 8192), True, None),
        (partial(swiglu, activation=torch.sin), (8192, 2048, 8192), True, "takes too long"),
        (partial(swiglu, between=F.dropout), (8192, 2048, 8192), True, "saves no traffic"),
        (partial(swiglu, between=F.dropout), (8192, 2048, 8192), False, None),
        (partial(checkpoint, swiglu, use_reentrant=False), (8192, 2048, 8192), True, None),
        (selective, (8192, 2048, 8192), True, "policy may save"),
    ],
)
def test_mlp(fn, sizes, grad, reason):
    (verdict,) = mlp_verdicts(lambda *given: fn(*given), *sizes, grad)
    assert verdict is None if reason is None else reason in verdict


def test_the_gate_of_an_mlp_that_does_not_pay_is_still_fused():
    done = probe(swiglu, *tensors((4, 32), (64, 32), (64, 32), (32, 64), grad=True), force=False)
    assert done.rewrites[0].detail.endswith("on its own: 4 tokens are too few for this width and depth")
    assert "inductor_ext.gate.default" in done.ops


def test_an_mlp_in_fp32_is_rewritten_only_to_save_memory():
    assert "16-bit" in mlp_verdicts(swiglu, 8192, 2048, 8192, True, torch.float32)[0]
    assert mlp_verdicts(swiglu, 8192, 2048, 8192, True, torch.float32, recompute_mlp=True) == [None]


def test_other_work_hides_the_hosts_cost_of_an_mlp():
    def layer(x, *weights):
        return (x @ x.T @ x) + swiglu(x, *weights)

    assert "too few" in mlp_verdicts(swiglu, 8192, 640, 2048, True)[0]
    assert mlp_verdicts(layer, 8192, 640, 2048, True) == [None]


def partition(x, w):
    return (x @ w.T).logsumexp(-1)


def loss(x, w, **options):
    return F.cross_entropy(F.linear(x, w), x[:, 0].long() % 9, **options)


def smoothed(x, w):
    return loss(x, w, label_smoothing=0.1)


def smoothed_and_capped(x, w):
    return F.cross_entropy(F.linear(x, w).tanh(), x[:, 0].long() % 9, label_smoothing=0.1)


def with_logits(x, w):
    return (z := x @ w.T).logsumexp(-1).sum(), z


TRAIN = {"grad": True}


@pytest.mark.parametrize(
    ("fn", "shapes", "options", "reason"),
    [
        (partition, [(2, 8, 16), (99, 16)], {}, None),
        (loss, [(16, 16), (99, 16)], {}, None),
        (loss, [(16, 16), (99, 16)], TRAIN, None),
        (with_logits, [(16, 16), (99, 16)], TRAIN, None),
        (with_logits, [(16, 16), (99, 16)], {}, "nothing to save"),
        (partition, [(16, 16), (99, 16)], TRAIN, "one GEMM more than stock's: the statistics"),
        (lambda x, w: ((z := x @ w.T).logsumexp(-1), z.std()), [(16, 16), (99, 16)], {}, "run twice"),
        (partition, [(16, 16), (99, 16)], {"dtype": torch.float32}, "16-bit"),
        (partition, [(16, 12), (99, 12)], {}, "aligned"),
        (lambda x, w: partition(x, w[:, 1:17]), [(16, 16), (99, 24)], {}, "aligned"),
        (lambda x, w: partition(x[:, 1:17], w), [(16, 24), (99, 16)], {}, None),
        (lambda x, w: (x @ w).logsumexp(-1), [(16, 16), (16, 96)], {}, None),
        (lambda x, w: (x @ w).logsumexp(-1), [(16, 16), (16, 99)], {}, "aligned"),
        (partition, [(16, 32), (50, 32)], {}, "16 x 50 logits may be too few"),
        (partition, [(16, 8), (80, 8)], {}, "16 x 80 logits may be too few"),
        (partition, [(4, 8), (999, 8)], {}, "4 x 999 logits are so narrow"),
        (partition, [(999, 8), (7, 8)], {}, "999 x 7 logits are so narrow"),
        (partition, [(15, 32), (99, 32)], {}, "15 x 99 logits are so narrow"),
        (partition, [(99, 32), (31, 32)], {}, "99 x 31 logits are so narrow"),
        (loss, [(16, 32), (99, 32)], TRAIN, "16 x 99 logits are so narrow"),
        (partition, [(16, 64), (99, 64)], {}, "depth of 64"),
        (partition, [(16, 32), (99, 32)], {}, None),
        (smoothed, [(32, 32), (99, 32)], TRAIN, None),
        (smoothed_and_capped, [(32, 32), (99, 32)], TRAIN, "depth of 32"),
        (smoothed_and_capped, [(16, 16), (99, 16)], TRAIN, None),
        (loss, [(16, 16), (99, 16)], {"dtype": torch.float16, "grad": True}, "in fp16"),
        (partition, [(26, 12), (999, 12)], {"dtype": torch.float32, "grad": True}, None),  # crowds the card
        (partition, [(25, 12), (999, 12)], {"dtype": torch.float32, "grad": True}, "one GEMM more"),
    ],
)
def test_logsumexp(fn, shapes, options, reason):
    assert_verdict(fn, tensors(*shapes, **options), reason)


def test_logits_beyond_a_budget_that_the_user_set_are_rewritten(monkeypatch):
    monkeypatch.setattr(workspace, "SMALLEST", 1)
    for budget, rewrites in ((3000, 1), (4000, 0)):
        done = Probe(force=False, workspace=budget)
        torch.compile(partition, backend=done)(*tensors((16, 16), (99, 16), grad=True))
        assert len(done.rewrites) == rewrites


def test_an_fp32_sum_of_small_chunks_does_not_pay(monkeypatch):
    monkeypatch.setattr(workspace, "DEFAULT", 99 * 2 * 20)
    monkeypatch.setattr(workspace, "FEWEST_KEPT_ROWS", 1)
    assert_verdict(loss, tensors((99, 32), (99, 32), grad=True), "so many chunks")
    assert_verdict(loss, tensors((80, 32), (99, 32), grad=True), None)


@pytest.mark.parametrize("sizes", [(20, 50, 30, 3, 5), (3, 5, 9, 20, 50, 4)])
def test_dynamic_rows_recompile_only_when_the_verdict_changes(sizes):
    done = Probe(force=False)
    compiled = torch.compile(lambda x, w, y: F.cross_entropy(x @ w.T, y), backend=done, dynamic=True)
    for rows in sizes:
        compiled(*tensors((rows, 16), (99, 16)), labels(rows, classes=99, device="cpu"))
    assert (len(done.rewrites), len(done.declined)) == (1, 1)


@pytest.mark.parametrize(
    ("shape", "half_steps", "reason"),
    [
        ((5, 4, 4), sinkhorn_cost.STEPS_IF_SMALL.forward, None),
        ((5, 4, 4), sinkhorn_cost.STEPS_IF_SMALL.forward - 1, "half-steps save less"),
        ((2**18, 4, 4), 4, None),
        ((1, 300, 1000), sinkhorn_cost.STEPS_OF_A_MATRIX.forward, None),
        ((1, 300, 1000), sinkhorn_cost.STEPS_OF_A_MATRIX.forward - 1, "half-steps save less"),
        ((1, 4096, 2048), 2, "do not make up for"),
        ((1024, 65, 65), 10, "do not make up for"),
    ],
)
def test_sinkhorn(shape, half_steps, reason, monkeypatch):
    monkeypatch.setattr(sinkhorn_cost, "HOST_US", sinkhorn_cost.Times(30, 150))

    def fn(z):
        for step in range(half_steps):
            z = z.log_softmax(-1 - step % 2)
        return z

    assert_verdict(fn, tensors(shape, grad=shape[1] == 65), reason)


def loop(z):
    for _ in range(20):
        z = z.log_softmax(-1).log_softmax(-2)
    return z


@pytest.mark.parametrize(
    ("fn", "shapes", "amd", "reason"),
    [
        (loop, [(5, 4, 4)], False, None),
        (loop, [(5, 4, 4)], True, "not been run on AMD"),
        (loop, [(1, 300, 1000)], False, "only on Hopper"),
        (partition, [(16, 16), (99, 16)], False, "on Hopper"),
    ],
)
def test_other_gpus_get_only_what_is_safe(fn, shapes, amd, reason, monkeypatch):
    monkeypatch.setattr(devices, "hardware", lambda device: devices.Hardware(3, hopper=False, amd=amd))
    assert_verdict(fn, tensors(*shapes), reason)
