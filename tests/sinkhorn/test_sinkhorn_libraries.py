"""Sinkhorn as other libraries write it, unmodified. DeepSeek-V4 is in `test_models`."""

import numpy
import ot
import pytest
import torch
from hyper_connections import manifold_constrained_hyper_connections as mhc
from hyper_connections import mHCv2
from support import DEVICE, Probe, error, normal, ops_run_by, probe
from transformers.models.superglue.modeling_superglue import log_optimal_transport
from x_transformers import x_transformers

from inductor_ext import ops


def half_steps(done):
    return [int(rewrite.detail.split()[0]) for rewrite in done.rewrites if rewrite.family == "sinkhorn"]


@pytest.mark.parametrize(
    ("shape", "iterations", "dynamic"),
    [pytest.param((2, 17, 30), 100, False, marks=pytest.mark.slow), ((1, 140, 130), 6, True)],
)
def test_superglue(shape, iterations, dynamic):
    scores, dustbin = normal(*shape, std=5), torch.tensor(1.0, device=DEVICE, requires_grad=True)

    def fn(scores, dustbin):  # The dustbin's gradient is a sum that cancels to about 0, and has no relative error.
        return log_optimal_transport(scores, dustbin, iterations) + dustbin / 100

    done = probe(fn, scores, dustbin, dynamic=dynamic)
    assert half_steps(done) == [2 * iterations]


@pytest.mark.parametrize(
    "fn",
    [
        mhc.sinkhorn_knopps,
        mhc.log_domain_sinkhorn_knopps,
        mHCv2.sinkhorn_knopps,
        mHCv2.log_domain_sinkhorn_knopps,
        x_transformers.sinkhorn,
    ],
    ids=lambda fn: f"{fn.__module__}.{fn.__name__}",
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_stream_mixers(fn, dtype):
    assert half_steps(probe(fn, normal(2, 9, 4, 4, std=4, dtype=dtype))) == [40]


def check_module(module, x, loops, steps):
    """The loops are counted as they run: after a graph break, layers share one compiled frame and its rewrite."""
    done = Probe()
    for parameter in module.to(DEVICE).parameters():
        parameter.data.normal_(std=0.5)  # They start out where every variant agrees.
    found, compiled = [], torch.compile(module, backend=done)
    for fn in (compiled, module):
        out = fn(x)
        found.append([out, *torch.autograd.grad(out.sin().sum(), [x, *module.parameters()], allow_unused=True)])
    assert ops_run_by(compiled, x).count("sinkhorn") == loops
    assert set(half_steps(done)) == {steps}
    assert (
        max(error(ours.detach(), eager.detach()) for ours, eager in zip(*found, strict=True) if eager is not None)
        < 1e-4
    )


@pytest.mark.parametrize("log", [False, True])
def test_a_layer_of_hyper_connections(log):
    layer = mhc.ManifoldConstrainedHyperConnections(4, dim=16, branch=torch.nn.Linear(16, 16), log_domain_sinkhorn=log)
    check_module(layer, normal(2 * 4, 5, 16), loops=1, steps=40)


def test_a_decoder_of_x_transformers():
    decoder = x_transformers.Decoder(dim=16, depth=1, heads=2, attn_dim_head=8, num_residual_streams=4)
    check_module(decoder, normal(2, 5, 16), loops=2, steps=10)  # Its matrices are 1 x 4.


@pytest.mark.parametrize("shape", [(20, 31), (600, 40)], ids=str)
@pytest.mark.parametrize(("method", "reg"), [("sinkhorn", 0.1), ("sinkhorn_log", 0.1), ("sinkhorn_log", 0.002)])
def test_the_direct_op_agrees_with_pot(shape, method, reg):
    """After as many iterations, converged or not."""
    cost, a, b = torch.rand(shape), torch.rand(shape[0]) + 0.1, torch.rand(shape[1]) + 0.1
    a, b, iterations = a / a.sum(), b / b.sum(), 8
    given = (t.double().numpy() for t in (a, b, cost))
    want = ot.sinkhorn(*given, reg, method, numItermax=iterations, stopThr=0, warn=False)
    z, a, b = (t.to(DEVICE) for t in (-cost / reg, a, b))
    if method == "sinkhorn":
        got = ops.sinkhorn(z.exp(), 2 * iterations, first_dim=-2, row_sums=a, column_sums=b)
    else:
        got = ops.sinkhorn(z, 2 * iterations, first_dim=-2, log=True, row_sums=a.log(), column_sums=b.log()).exp()
    numpy.testing.assert_allclose(got.cpu(), want, rtol=1e-4, atol=1e-12)
