"""The kernels compile while Inductor does. Without a GPU this runs as a script, with Triton's compiler left out."""

import json
import sys
import threading
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import triton
from support import FORCED, Probe, labels, normal, python

from inductor_ext.kernels.launch import precompile, steps

pytestmark = pytest.mark.every_release

EVERY_FAMILY = {"gate_tiles", "gate_gradient_tiles", "statistics_tiles", "sinkhorn_forward", "sinkhorn_backward"}


class Binary:
    src, metadata, packed_metadata = None, None, (4, 1, 0)

    def __getitem__(self, grid):
        return lambda *arguments: None


def model(x, first, second, down, head, y):
    for gate, up in ((first, second), (second, first)):
        x = F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)
    z = x.float().view(-1, 4, 4)
    for _ in range(3):
        z = z.log_softmax(-1).log_softmax(-2)
    return F.cross_entropy(F.linear(z.view_as(x).to(x.dtype), head).float(), y)


def step(backend, dynamic):
    width = 416 + 32 * dynamic  # No other test has compiled the kernels for it.
    shapes = (300, 64), (width, 64), (width, 64), (64, width), (1000, 64)
    inputs = [normal(*shape, std=0.2, dtype=torch.bfloat16) for shape in shapes]
    torch.compile(model, backend=backend, dynamic=dynamic)(*inputs, labels(300, classes=1000)).backward()


def compiled_by_thread():
    """Each compiled kernel's name, and whether the main thread had to compile it."""
    from support.ahead_of_time import pose_as

    def compile_(source, **_):
        compiled.append(
            (source.fn.repr(None).rpartition(".")[2], threading.current_thread() is threading.main_thread())
        )
        return Binary()

    def backend(graph, example_inputs):
        with precompile.in_background(2):
            return Probe()(graph, example_inputs)

    compiled, driver = [], pose_as("sm_90")
    driver.launcher_cls, triton.compiler.compile = mock.Mock(), compile_
    steps.encoded = lambda compiled, arguments: arguments
    step(backend, dynamic=True)
    assert driver.launcher_cls.call_count >= len(compiled)
    return compiled


def keys(order):
    from inductor_ext.kernels.loss import epilogues, gradients, rows

    kernels = [epilogues.statistics_tiles.specialised, gradients.gradient_products.specialised, rows.finish_rows][
        ::order
    ]
    for kernel in kernels:
        steps._hash_callees_first(kernel)
    return sorted(kernel.cache_key for kernel in kernels)


def script(*arguments):
    done = python(__file__, *arguments, env={"TRITON_INTERPRET": None, "CUDA_VISIBLE_DEVICES": "-1"})
    return json.loads(done.stdout)


def test_precompiled_kernels_are_those_that_run():
    compiled = script()
    assert {name for name, _ in compiled} >= EVERY_FAMILY
    assert [name for name, late in compiled if late] == []


def test_cache_keys_do_not_depend_on_the_order_of_first_launches():
    assert script(1) == script(-1)


@pytest.mark.gpu
@pytest.mark.parametrize("dynamic", [False, True])
def test_no_kernel_compiles_at_its_first_launch(dynamic, monkeypatch):
    def note(*, fn, is_manual_warmup, **_):
        if fn.module.startswith("inductor_ext"):
            (early if is_manual_warmup else late).append(fn.name)

    early, late = [], []
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", note)
    with torch._inductor.config.patch(compile_threads=2, force_disable_caches=True):
        step(FORCED, dynamic)
    assert early and not late


if __name__ == "__main__":
    print(json.dumps(keys(int(sys.argv[1])) if sys.argv[1:] else compiled_by_thread()))
