"""Chunks: their sizes under a budget, and results that do not depend on them."""

import pytest
import torch
from support import DEVICE, error, labels, normal

from inductor_ext._commands.measure import peak_bytes
from inductor_ext._settings import DEFAULT_WORKSPACE, SMALLEST_WORKSPACE
from inductor_ext.kernels.launch import devices
from inductor_ext.kernels.launch.plan import plan_for
from inductor_ext.kernels.loss import chunks, tiling
from inductor_ext.kernels.loss.spec import Extras, Gradients, Head, Keeps, Results, Spec, Trained, gradient_buffers
from inductor_ext.ops._loss.statistics import BACKWARD, FORWARD
from inductor_ext.patterns.core import cards
from inductor_ext.patterns.loss import estimates

MIB = 1 << 20
FACTORS = Trained(x=True, weight=True)
TRAINING = Spec(objective="t0*log_p", trained=FACTORS)


def plans(sizes, budget, spec, trained=FACTORS):
    rows, depth, vocabulary = sizes
    loss = estimates.Loss(vocabulary, depth, torch.bfloat16, spec, trained, terms=1)
    return list(filter(None, estimates.plans(cards.named("h100"), loss, rows, budget)))


def weigh(sizes, budget, trained=FACTORS, in_forward=True):
    return plans(sizes, budget, TRAINING if in_forward else Spec(), trained)[-1].workspace_bytes


def forward(head, spec, budget):
    outputs = FORWARD.run(head, spec, budget)
    return Results(*outputs[:-5]), Gradients(*outputs[-5:])


HEADS = [(8192, 2304, 256000), (8192, 4096, 128256), (8192, 896, 151936), (16384, 768, 50257)]


@pytest.mark.parametrize("sizes", [*HEADS, (8192, 640, 262144)])
@pytest.mark.parametrize("factor", [1, 10])
def test_the_workspace_keeps_to_its_budget(sizes, factor):
    sizes = sizes[0] * factor, *sizes[1:]
    assert 0 < weigh(sizes, DEFAULT_WORKSPACE, Trained(), in_forward=False) <= 64 * MIB
    assert weigh(sizes, DEFAULT_WORKSPACE) <= DEFAULT_WORKSPACE
    assert weigh(sizes, 512 * MIB) <= 512 * MIB
    assert weigh(sizes, SMALLEST_WORKSPACE, in_forward=False) <= SMALLEST_WORKSPACE


@pytest.mark.parametrize("sizes", [*HEADS, (65536, 2048, 32000)])
@pytest.mark.parametrize("budget", [512 * MIB, DEFAULT_WORKSPACE])
def test_what_is_kept_counts_towards_the_budget(sizes, budget):
    first, second = plans(sizes, budget, Spec(keeps=Keeps(exponentials=True)))
    shape, _ = first.buffers[Results(*first.results[:-5]).exponentials]
    assert budget / 2 < 2 * shape[0] * shape[1] <= budget - max(first.workspace_bytes, second.workspace_bytes)


def test_taller_chunks_take_the_place_of_an_fp32_gradient():
    sizes, weight = (32768, 4096, 128256), 2 * 4096 * 128256
    (tall,), (many,) = (plans(sizes, budget, TRAINING) for budget in (DEFAULT_WORKSPACE, DEFAULT_WORKSPACE - 1))
    assert [it.buffers[it.results[-4]].dtype for it in (tall, many)] == [torch.bfloat16, torch.float32]
    assert many.workspace_bytes < DEFAULT_WORKSPACE < tall.workspace_bytes < many.workspace_bytes + weight * 2


def test_a_chunk_takes_three_launches():
    (plan,) = plans((8192, 2048, 128256), DEFAULT_WORKSPACE, TRAINING)
    assert len(plan.steps) == 2 + 3 * 5


def test_memory_that_buys_nothing_is_left_alone():
    assert all(weigh(sizes, DEFAULT_WORKSPACE) <= (480 + 64) * MIB for sizes in HEADS[2:])  # a chunk, and x
    assert all(weigh(sizes, DEFAULT_WORKSPACE, in_forward=False) <= 256 * MIB for sizes in HEADS)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_run_allocates_little_besides_its_plans_buffers(dtype):
    """The steps that call PyTorch make a few vectors of their own."""
    x, w = (normal(size, 64, dtype=dtype, grad=False) for size in (200, 600))
    head = Head(
        x.T.contiguous().T, w, w[:, 0], x[0, :1].float(), None, None, labels(200, classes=600), terms=x[:, :1].T.float()
    )
    spec = Spec("s0*u", Extras(column_sums=True), objective="t0*log_p", trained=Trained(True, True, True, True))
    planned = sum(
        torch.Size(shape).numel() * kind.itemsize
        for shape, kind in plan_for(FORWARD.plan, head, spec, 1).buffers.values()
    )
    assert planned <= peak_bytes(lambda: FORWARD.run(head, spec, 1), x.device) <= planned + (32 << 10)


@pytest.mark.parametrize("depth", [24, 136], ids=["tall tiles", "wide tiles"])
@pytest.mark.parametrize(("rows", "active"), [(300, 0.5), (700, 1.0)], ids=["a chunk is empty", "summed in fp32"])
def test_the_smallest_chunks(rows, active, depth, monkeypatch):
    x, w = (normal(size, depth, std=(24 / depth) ** 0.25, dtype=torch.bfloat16, grad=False) for size in (rows, 300))
    mask, terms = torch.rand(rows, device=DEVICE) < active, normal(1, rows, grad=False)
    head = Head(x, w, w[:, 0].contiguous(), None, None, mask, labels(rows, classes=300), terms=terms)
    spec = TRAINING._replace(trained=FACTORS._replace(bias=True), logits="u", logits_dtype="bfloat16")
    got, got_grads = forward(head, spec, 1)
    with monkeypatch.context() as patch:
        patch.setattr(devices, "describe", lambda device: devices.CPU)
        want, want_grads = forward(head, spec, MIB)
    assert error(got.statistics, want.statistics) < 1e-5 and error(got.logits, want.logits) < 1e-3
    upstream = torch.zeros_like(want.statistics).index_copy(0, torch.tensor([3], device=DEVICE), terms)
    again = BACKWARD.run((*head, got.statistics, upstream, None, None), Spec(trained=spec.trained), 1)
    for grads in (got_grads, again):
        assert all(error(a, b) < 5e-3 for a, b in zip(grads[:3], want_grads, strict=False))


@pytest.mark.parametrize("active", [0, 1, 128, 129, 390])
def test_logits_are_written_for_rows_that_are_not_active(active):
    x, w = (normal(size, 24, dtype=torch.bfloat16, grad=False) for size in (390, 530))
    head = Head(x, w, w[:, 0].contiguous(), active=torch.randperm(390, device=DEVICE) < active)
    got = forward(head, Spec(logits="2*u", logits_dtype="float32"), DEFAULT_WORKSPACE)[0]
    want = x.double() @ w.double().T + head.bias
    assert ((got.logits - 2 * want).abs() <= 2**-7 * want.abs() + 1e-5).all()
    torch.testing.assert_close(got.statistics[:2].sum(0), want.logsumexp(1).float() * head.active)


@pytest.mark.parametrize(("depth", "height"), [(8, 256), (136, 128)])
@pytest.mark.parametrize("tiles", [1, 4, 7, 9])
def test_a_partial_wave_of_tiles_is_shared_out(tiles, depth, height):
    """Among three clusters, each of which takes two tiles at a time. A long product is worth cutting."""

    def planner(plan, tensors):
        head, (grad, parts) = Head(*tensors[:2]), tensors[2:]
        config = tiling.configs(plan.device, head, Spec()).gradients._replace(programs=6)
        assert config.rows == height or not plan.device.hopper
        configs = tiling.configs(plan.device, head, Spec())._replace(gradients=config)
        sums = chunks.GradientSums(plan, head, configs, gradient_buffers(head, Spec(trained=Trained(x=True))), 1)
        every = chunks.Chunks(plan, head, len(grad), 0, config.programs)
        for chunk in [*every.of(None, [len(grad)], lambda chunk: None)] * 2:  # The second finds the counters cleared.
            plan.zero(sums.gradients.x)
            sums.add(chunk, grad, range(len(head.weight)), (parts, every.arrivals), None)
        return [sums.gradients.x]

    x, w = (normal(rows, depth, dtype=torch.bfloat16, grad=False) for rows in (tiles * height - 5, 4200))
    grad = normal(tiles * height, 4200, dtype=x.dtype, grad=False)
    parts = torch.full(((tiles + 7) * 128 * 256,), torch.nan, device=DEVICE)
    (got,) = plan_for(planner, given := (x, w, grad, parts)).run(given)
    assert error(got, grad[: len(x)].double() @ w.double()) < 2e-3
