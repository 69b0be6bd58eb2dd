"""Hyper-connections as other libraries write them, unmodified. A whole DeepSeek-V4 is in `test_models`."""

import pytest
import torch
import transformers
from hyper_connections import manifold_constrained_hyper_connections as mhc
from hyper_connections import mHCv2
from support import DEVICE, normal, probe
from torch.func import functional_call
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as deepseek
from x_transformers import x_transformers

pytestmark = pytest.mark.usefixtures("without_kernels")


def passes(module, x, call=lambda module, x: module(x), **options):
    """The first word of each, and whether a mixing has its branch. The parameters are one input.

    A lone scale's gradient is a sum that cancels, and has no relative error.
    """

    class Caller(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.module = module.to(DEVICE)

        def forward(self, x):
            return call(self.module, x)

    caller = Caller()
    own = dict(caller.named_parameters())
    sizes = [it.numel() for it in own.values()]

    def fn(x, parameters):
        parts = zip(own.items(), parameters.split(sizes), strict=True)
        return functional_call(caller, {name: part.view_as(like) for (name, like), part in parts}, x)

    done = probe(fn, x, normal(sum(sizes), std=0.3), **options)
    assert "streams" not in [it.family for it in done.declined]
    assert not [op for op in done.ops if "bmm" in op]
    return [it.detail.split()[0] + "+" * it.detail.endswith("branch") for it in done.rewrites if it.family == "streams"]


def deepseek_site(site, x):
    post, comb, h = site(x)
    return post.to(x.dtype).unsqueeze(-1) * h.sin().unsqueeze(-2) + torch.matmul(comb.to(x.dtype).transpose(-1, -2), x)


@pytest.mark.every_release
def test_deepseek():
    config = transformers.DeepseekV4Config(hidden_size=24, hc_sinkhorn_iters=2)
    x = normal(2, 5, 4, 24, dtype=torch.bfloat16)
    assert passes(deepseek.DeepseekV4HyperConnection(config), x, deepseek_site) == ["norm", "collapse", "mixing+"]
    assert passes(deepseek.DeepseekV4HyperHead(config), x) == ["norm", "collapse"]


@pytest.mark.parametrize(
    ("dtype", "dynamic"), [(torch.float32, False), pytest.param(torch.bfloat16, True, marks=pytest.mark.slow)], ids=str
)
@pytest.mark.parametrize(("library", "shape"), [(mhc, (12, 5, 24)), (mHCv2, (3, 5, 4, 24))], ids=["folded", "beside"])
@pytest.mark.every_release
def test_hyper_connections(library, shape, dtype, dynamic):
    def layer():
        return library.ManifoldConstrainedHyperConnections(4, dim=24, branch=torch.nn.Tanh(), sinkhorn_iters=2)

    layers = torch.nn.Sequential(*(layer() for _ in range(1 if dynamic else 2)))
    found = passes(layers, normal(*shape, dtype=dtype), dynamic=dynamic)
    assert found == ["norm", "collapse", "mixing+"] * len(layers)


def test_x_transformers():
    def call(site, x):
        h, x, others = site.prepare(x)
        return site(h.sin(), x, **others)

    site = x_transformers.HyperConnection(24, layer_index=0, num_residual_streams=4, sinkhorn_iters=2)
    assert passes(site, normal(12, 5, 24), call) == ["collapse", "mixing+"]
