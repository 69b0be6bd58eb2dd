"""The shipped rules for when a rewrite pays, at real sizes. They read only shapes, so the CPU can pose as an H100."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import normal, probe
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from inductor_ext._compiler.rewrite import rewrite
from inductor_ext._report import joined
from inductor_ext._settings import Settings
from inductor_ext.kernels.launch import devices
from inductor_ext.patterns.core.candidate import Candidate

H100 = devices.Device(132, hopper=True, memory=80 << 30, runs_triton=False)


@pytest.fixture(autouse=True)
def h100(monkeypatch):
    monkeypatch.setattr(Candidate, "on_gpu", True)
    monkeypatch.setattr(devices, "describe", lambda device: H100)


def tensors(*shapes, dtype=torch.bfloat16, grad=False):
    """Their memory is never touched."""
    return [torch.empty(shape, dtype=dtype, requires_grad=grad) for shape in shapes]


def report_of(fn, *calls, dynamic=False, **settings):
    """No graph runs."""
    reports = []

    def backend(graph, example_inputs):
        reports.append(rewrite(graph, Settings(**settings), dry_run=True)[0])
        return lambda *given: [None] * len(graph.graph.output_node().args[0])

    compiled = torch.compile(fn, backend=backend, dynamic=dynamic, fullgraph=True)
    for inputs in calls:
        compiled(*inputs)
    return joined(reports)


def assert_verdict(fn, inputs, reason, **settings):
    report = report_of(fn, inputs, **settings)
    if reason is None:
        assert (len(report.rewrites), report.declined) == (1, [])
    else:
        (declined,) = report.declined
        assert not report.rewrites and declined.reason.startswith("does not pay: ") and reason in declined.reason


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
    """Why each MLP's GEMMs are not joined, or None."""
    shapes = (tokens, depth), (width, depth), (width, depth), (depth, width)
    report = report_of(fn, tensors(*shapes, dtype=dtype, grad=grad), **settings)
    alone = [rewrite.detail.partition("on its own: ")[2] or None for rewrite in report.rewrites]
    return alone + [declined.reason.removeprefix("does not pay: ") for declined in report.declined]


@pytest.mark.parametrize(
    ("fn", "sizes", "grad", "reason"),
    [
        (swiglu, (8192, 4096, 14336), True, None),
        (swiglu, (8192, 4096, 14336), False, None),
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
    shapes = (4, 32), (64, 32), (64, 32), (32, 64)
    done = probe(swiglu, *(normal(*shape, dtype=torch.bfloat16, device="cpu") for shape in shapes), force=False)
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
GPT2, QWEN, GEMMA, LLAMA = (16384, 768, 50257), (8192, 896, 151936), (8192, 2304, 256000), (16384, 4096, 128256)


def head(tokens, depth, vocabulary, **options):
    return tensors((tokens, depth), (vocabulary, depth), **options)


@pytest.mark.parametrize(
    ("fn", "sizes", "options", "reason"),
    [
        *((loss, sizes, options, None) for sizes in (GPT2, QWEN, GEMMA, LLAMA) for options in ({}, TRAIN)),
        (lambda x, w: partition(x.unflatten(0, (4, -1)), w), QWEN, {}, None),
        (with_logits, GPT2, TRAIN, None),
        (with_logits, GPT2, {}, "nothing to save"),
        (partition, QWEN, TRAIN, "one GEMM more than stock's: the statistics"),
        (lambda x, w: ((z := x @ w.T).logsumexp(-1), z.std()), QWEN, {}, "run twice"),
        (partition, QWEN, {"dtype": torch.float32}, "16-bit"),
        (partition, (8192, 900, 151936), {}, "aligned"),
        (lambda x, w: partition(x[:, :888], w[:, 1:889]), QWEN, {}, "aligned"),
        (lambda x, w: partition(x[:, 1:889], w[:, :888]), QWEN, {}, None),
        (lambda x, w: (x @ w.view(896, -1)).logsumexp(-1), QWEN, {}, None),
        (lambda x, w: (x @ w.view(768, -1)).logsumexp(-1), GPT2, {}, "aligned"),
        (partition, (4096, 4096, 50000), {}, "4096 x 50000 logits may be too few"),
        (partition, (4096, 256, 100000), {}, "4096 x 100000 logits may be too few"),
        (partition, (512, 1024, 1 << 20), {}, "512 x 1048576 logits are so narrow"),
        (partition, (1 << 20, 1024, 512), {}, "1048576 x 512 logits are so narrow"),
        (partition, (1536, 4096, 262144), {}, "1536 x 262144 logits are so narrow"),
        (partition, (131072, 4096, 16384), {}, "131072 x 16384 logits are so narrow"),
        (loss, (4096, 4096, 262144), {}, None),
        (loss, (4096, 4096, 262144), TRAIN, "4096 x 262144 logits are so narrow"),
        (partition, (16384, 5120, 128256), {}, "depth of 5120"),
        (smoothed, GEMMA, TRAIN, None),
        (smoothed_and_capped, GEMMA, TRAIN, "depth of 2304"),
        (smoothed_and_capped, QWEN, TRAIN, None),
        (loss, GPT2, {"dtype": torch.float16, "grad": True}, "in fp16"),
        (loss, (32768, 4096, 128256), TRAIN, "so many chunks"),
        (partition, (40000, 896, 151936), {"dtype": torch.float32, "grad": True}, None),  # 22.6 GiB crowd the card
        (partition, (32768, 896, 151936), {"dtype": torch.float32, "grad": True}, "one GEMM more"),
    ],
)
def test_logsumexp(fn, sizes, options, reason):
    assert_verdict(fn, head(*sizes, **options), reason)


@pytest.mark.parametrize(("workspace", "reason"), [(2 << 30, None), (3 << 30, "one GEMM more")])
def test_logits_beyond_a_budget_that_the_user_set_are_rewritten(workspace, reason):
    assert_verdict(partition, head(*QWEN, grad=True), reason, workspace=workspace)


@pytest.mark.parametrize("lengths", [(60000, 70000, 65000, 300, 500), (300, 500, 900, 60000, 70000, 400)])
def test_dynamic_rows_recompile_only_when_the_verdict_changes(lengths):
    calls = [(*head(rows, 768, 50257), torch.empty(rows, dtype=torch.long)) for rows in lengths]
    report = report_of(lambda x, w, y: F.cross_entropy(x @ w.T, y), *calls, dynamic=True)
    assert (len(report.rewrites), len(report.declined)) == (1, 1)


@pytest.mark.parametrize(
    ("shape", "half_steps", "reason"),
    [
        ((5, 4, 4), 10, None),
        ((5, 4, 4), 9, "half-steps save less"),
        ((1 << 22, 4, 4), 4, None),
        ((1 << 20, 4, 4), 4, "half-steps save less"),
        ((1, 300, 1000), 24, None),
        ((1, 300, 1000), 23, "half-steps save less"),
        ((1, 16384, 8192), 2, "do not make up for"),
        ((1024, 65, 65), 10, "do not make up for"),
    ],
)
def test_sinkhorn(shape, half_steps, reason):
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
        (partition, [(8192, 896), (151936, 896)], False, "on Hopper"),
    ],
)
def test_other_gpus_get_only_what_is_safe(fn, shapes, amd, reason, monkeypatch):
    monkeypatch.setattr(devices, "describe", lambda device: H100._replace(hopper=False, amd=amd))
    assert_verdict(fn, tensors(*shapes), reason)
