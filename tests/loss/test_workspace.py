"""Chunks: their sizes under a budget, and results that do not depend on them."""

import pytest
import torch
from support import DEVICE, error, labels, normal

from inductor_ext.kernels.launch import devices
from inductor_ext.kernels.launch import plan as tape
from inductor_ext.kernels.loss import chunks, reference, workspace
from inductor_ext.kernels.loss import plan as logsumexp
from inductor_ext.kernels.loss.spec import Head, Recipe

MIB = 1 << 20
TRAINING = Recipe(objective="t0*log_p", gradients="x weight")


def weigh(monkeypatch, sizes, budget, recipe, backward=False):
    """The bytes that a pass allocates besides bf16 gradients, and besides an fp32 sum for the weight's."""
    (rows, depth, vocabulary), sizes = sizes, []
    meta = {"device": "meta", "dtype": torch.bfloat16}
    x, w, vector = torch.empty(rows, depth, **meta), torch.empty(vocabulary, depth, **meta), torch.empty(1, rows)

    class Scale:
        def allocated(self, zeroed, tensor):
            sizes.append(0 if tensor.shape in (x.shape, w.shape) and len(sizes) < 3 else tensor.nbytes)

    monkeypatch.setattr(devices, "hardware", lambda device: devices.Hardware(132, hopper=True))
    monkeypatch.setattr(devices, "INTERPRETED", True)
    monkeypatch.setattr(devices, "launch", lambda *args, **options: None)
    token = tape.recording.set(Scale())
    head = Head(x, w, pick=vector[0].long(), terms=vector)
    if backward:
        logsumexp.backward(head, recipe, (vector, vector), [True, True, False, False], budget)
    else:
        logsumexp.forward(head, recipe, budget)
    tape.recording.reset(token)
    return sum(sizes)


HEADS = [(8192, 2304, 256000), (8192, 4096, 128256), (8192, 896, 151936), (16384, 768, 50257)]


@pytest.mark.parametrize("sizes", [*HEADS, (8192, 640, 262144)])
@pytest.mark.parametrize("factor", [1, 10])
def test_the_workspace_keeps_to_its_budget(sizes, factor, monkeypatch):
    sizes = sizes[0] * factor, *sizes[1:]
    assert 0 < weigh(monkeypatch, sizes, workspace.DEFAULT, Recipe()) <= 64 * MIB
    assert weigh(monkeypatch, sizes, workspace.DEFAULT, TRAINING) <= workspace.DEFAULT
    assert weigh(monkeypatch, sizes, 512 * MIB, TRAINING) <= 512 * MIB
    assert weigh(monkeypatch, sizes, workspace.SMALLEST, Recipe(), backward=True) <= workspace.SMALLEST


def test_memory_that_buys_nothing_is_left_alone(monkeypatch):
    assert all(weigh(monkeypatch, sizes, workspace.DEFAULT, TRAINING) <= 512 * MIB for sizes in HEADS[2:])
    assert all(weigh(monkeypatch, sizes, workspace.DEFAULT, Recipe(), True) <= 128 * MIB for sizes in HEADS)


@pytest.mark.parametrize("depth", [24, 136], ids=["tall tiles", "wide tiles"])
@pytest.mark.parametrize(("rows", "active"), [(300, 0.5), (700, 1.0)], ids=["a chunk is empty", "summed in fp32"])
def test_the_smallest_chunks(rows, active, depth):
    x, w = (normal(size, depth, std=(24 / depth) ** 0.25, dtype=torch.bfloat16, grad=False) for size in (rows, 300))
    mask, terms = torch.rand(rows, device=DEVICE) < active, normal(1, rows, grad=False)
    head = Head(x, w, w[:, 0].contiguous(), None, mask, labels(rows, classes=300), None, terms)
    recipe = TRAINING._replace(gradients="x weight bias", logits="u", logits_dtype="bfloat16")
    (got, got_grads), (want, want_grads) = logsumexp.forward(head, recipe, 1), reference.forward(head, recipe, MIB)
    assert error(got.statistics, want.statistics) < 1e-5 and error(got.logits, want.logits) < 1e-3
    upstream = torch.zeros_like(want.statistics).index_copy(0, torch.tensor([3], device=DEVICE), terms)
    again = logsumexp.backward(head, Recipe(), (got.statistics, upstream), recipe.needed, 1)
    for grads in (got_grads, again):
        assert all(error(a, b) < 5e-3 for a, b in zip(grads[:3], want_grads, strict=False))


@pytest.mark.parametrize("active", [0, 1, 128, 129, 390])
def test_logits_are_written_for_rows_that_are_not_active(active):
    x, w = (normal(size, 24, dtype=torch.bfloat16, grad=False) for size in (390, 530))
    head = Head(x, w, w[:, 0].contiguous(), None, torch.randperm(390, device=DEVICE) < active)
    got = logsumexp.forward(head, Recipe(logits="2*u", logits_dtype="float32"), workspace.DEFAULT)[0]
    want = x.double() @ w.double().T + head.bias
    assert ((got.logits - 2 * want).abs() <= 2**-7 * want.abs() + 1e-5).all()
    torch.testing.assert_close(got.statistics[:2].sum(0), want.logsumexp(1).float() * head.active)


@pytest.mark.parametrize(("depth", "height"), [(8, 256), (136, 128)])
@pytest.mark.parametrize("tiles", [1, 2, 4, 5])
def test_a_partial_wave_of_tiles_is_shared_out(tiles, depth, height):
    """The interpreter has three processors, and a long product is worth cutting."""
    x, w = (normal(rows, depth, dtype=torch.bfloat16, grad=False) for rows in (tiles * height - 5, 4200))
    head, grad = Head(x, w), normal(tiles * height, 4200, dtype=x.dtype, grad=False)
    plans = logsumexp.tiling.plans(head, Recipe())
    assert plans.grad_x.tile[0] == height or not devices.hardware(x.device).hopper
    sums = chunks.GradientSums(head, plans, [True, False, False, False], x.dtype, grad.shape)
    parts = torch.full(((tiles + plans.grad_x.programs) * 128 * 256,), torch.nan, device=DEVICE)
    sums.add(next(chunks.chunks(head, len(grad))), grad, 0, parts, None)
    assert error(sums.gradients.x, grad[: len(x)].double() @ w.double()) < 2e-3
