"""Logits that a graph returns beside its loss: written by the op and linked to autograd outside, or dropped."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import DTYPES, FORCED, Probe, assert_agrees, each, labels, normal, probe, up
from support.losses import BACKWARD, V, head, loss, shifted

from inductor_ext.kernels.launch import devices

pytestmark = pytest.mark.every_release


def causal(x, w, b, y):
    z = F.linear(x, w)
    return F.cross_entropy(up(z).view(-1, V), shifted(y)), z


def scaled_in_place(x, w, b, y):
    z = x @ w.T
    z /= 2
    return z, loss(z, y)


def loss_without_grad(x, w, b, y):
    z = x @ w.T * b[0]
    with torch.no_grad():
        return loss(z, y), z


FORMS = {
    "softcapped, with a bias": lambda x, w, b, y: (loss(z := 3 * (F.linear(x, w, b) / 3).tanh(), y), z),
    "upcast, twice over": lambda x, w, b, y: (loss(z := up(x @ w.T), y), z, z),
    "before a temperature": lambda x, w, b, y: (loss((z := (x * 2) @ w.T) / 0.7, y), z),
    "a learned scale": lambda x, w, b, y: (loss(z := x @ w.T.contiguous() * b[0].exp(), y), z),
    "detached": lambda x, w, b, y: (loss((z := x @ w.T)[:, :-1], y[:, 1:]), z.detach()),
    "a frozen head": lambda x, w, b, y: (loss(z := x @ w.detach().T, y), z),
    "scaled in place": scaled_in_place,
    "the loss has no gradient": loss_without_grad,
}


def assert_written_once(done):
    assert done.families == ["logsumexp"] and "logits written" in done.rewrites[0].detail
    assert not any(op.endswith("mm.default") or op == BACKWARD for op in done.ops)
    tangents = [node for graph in done.graphs for node in graph.nodes if node.name.startswith("tangents")]
    assert all(node.meta["val"].shape[-1:] != (V,) or node.meta["val"].ndim < 3 for node in tangents)


@pytest.mark.parametrize("dtype", DTYPES)
def test_returned_logits_stay_differentiable(dtype):
    assert_written_once(probe(causal, *head(dtype), dynamic=dtype == torch.float32))


@pytest.mark.parametrize("vocabulary", [257, 258, 260, 264])
def test_rows_of_every_alignment(vocabulary):
    """The ignored rows share a tile with the others, and fill one of their own."""
    x, w = normal(150, 16, dtype=torch.bfloat16), normal(vocabulary, 16, std=0.5, dtype=torch.bfloat16)
    y = labels(150, classes=vocabulary, ignored=0.5)
    assert_written_once(probe(lambda x, w, y: (F.cross_entropy(up(z := x @ w.T), y), z), x, w, y))


def test_an_ignored_rows_nan_is_returned_and_reaches_no_gradient():
    x, w = normal(9, 16, dtype=torch.bfloat16), normal(2300, 16, std=0.5, dtype=torch.bfloat16)
    y = labels(9, classes=2300)
    y[4] = -100
    poisoned = x.detach().masked_fill(y[:, None] < 0, torch.nan).requires_grad_()
    compiled = torch.compile(lambda x, w: (F.cross_entropy(z := x @ w.T, y), z), backend=Probe())
    (want, _), (got, z) = compiled(x, w), compiled(poisoned, w)
    assert torch.equal(z.isnan(), (y[:, None] < 0).expand_as(z))
    gradients = torch.autograd.grad(got, (poisoned, w)), torch.autograd.grad(want, (x, w))
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


@each(FORMS)
def test_forms(fn):
    assert_written_once(probe(fn, *head(torch.bfloat16)))


def test_with_gradients_for_each_row():
    done = probe(lambda x, w, b, y: (loss(z := x @ w.T, y, reduction="none"), z), *head(torch.bfloat16))
    assert BACKWARD in done.ops and "aten.mm.default" not in done.ops


@pytest.mark.parametrize("use", [lambda loss, z: loss, lambda loss, z: z.mul_(2).square().mean()])
def test_one_output_alone_or_edited(use):
    compiled = torch.compile(causal, backend=(done := Probe()))
    assert_agrees(lambda *args: use(*compiled(*args)), lambda *args: use(*causal(*args)), *head(torch.bfloat16))
    assert_written_once(done)


@pytest.mark.parametrize("fresh", [False, True], ids=["of an input", "of a result"])
@pytest.mark.parametrize("operand", range(3))
def test_a_view_taken_without_grad_passes_no_gradient_on(operand, fresh):
    def fn(x, w, b, y):
        operands = [t * 2 if fresh else t for t in (x, w, b)]
        with torch.no_grad():
            view = operands[operand][None]
        operands[operand] = view[0]
        return loss(z := F.linear(*operands), y), z

    done = probe(fn, *head(torch.float32))
    assert done.families == ["logsumexp"] and "taken under no_grad" in done.rewrites[0].detail


def test_a_weight_that_was_clamped_without_grad_is_linked():
    def fn(x, w, b, y):
        w = w * 2
        with torch.no_grad():
            w.clamp_(-0.5, 0.5)
        return causal(x, w, b, y)

    assert_written_once(probe(fn, *head(torch.float32)))


def test_a_weight_that_changes_before_the_backward_is_an_error():
    x, w, b, y = head(torch.bfloat16)
    _, z = torch.compile(causal, backend=Probe())(x, w, b, y)
    before = z.detach().clone()
    with torch.no_grad():
        w.zero_()
    assert torch.equal(z, before)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        z.sum().backward()


def test_the_variable_drops_them_through_inductor(monkeypatch):
    monkeypatch.setenv("INDUCTOR_EXT_DROP_LOGITS", "1")
    compiled = torch.compile(causal, backend=FORCED, dynamic=True)
    assert_agrees(lambda *args: compiled(*args)[0], lambda *args: causal(*args)[0], *head(torch.bfloat16))
    _, z = compiled(*(inputs := head(torch.bfloat16)))
    assert not z.has_values and torch.equal(z, causal(*inputs)[1])


def test_logits_that_the_graph_reads_are_never_dropped():
    done = probe(lambda x, w, b, y: (loss(z := x @ w.T, y), z, z.cumsum(1)), *head(), drop_logits=True)
    assert done.families == ["logsumexp"]


def test_a_graph_that_ddp_splits(tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "INTERPRETED", False)

    class Model(torch.nn.Sequential):
        def forward(self, x, y):
            return F.cross_entropy(z := super().forward(x), y), z

    model = Model(torch.nn.Linear(8, 600), torch.nn.Linear(600, 600), torch.nn.Linear(600, 500, bias=False))
    twin, batch = copy.deepcopy(model), (torch.randn(5, 8), torch.arange(5))
    dist.init_process_group("gloo", store=dist.FileStore(str(tmp_path / "store"), 1), rank=0, world_size=1)
    try:
        parallel = torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)
        for run in (torch.compile(parallel, backend=FORCED), twin):
            total, z = run(*batch)
            (total + z.square().mean()).backward()
            assert ("Link" in z.grad_fn.name()) == (run is not twin)
    finally:
        dist.destroy_process_group()
    torch.testing.assert_close(*([parameter.grad for parameter in net.parameters()] for net in (model, twin)))
