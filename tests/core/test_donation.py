"""A compiled backward writes over what only it has saved, unless the graph is kept."""

import pytest
import torch
import torch.nn.functional as F
from support import FORCED, assert_agrees, error, labels, normal, up
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

from inductor_ext.kernels.launch.plan import Plan
from inductor_ext.ops._loss import scaled

pytestmark = pytest.mark.every_release

BF16 = torch.bfloat16


@pytest.fixture
def overwritten(monkeypatch):
    """The tensors in which a plan has left its result. An earlier test's compiled code would hide the lowering."""
    run, tensors = Plan.run, []

    def recording(plan, inputs, out=None):
        results = run(plan, inputs, out)
        tensors.extend(
            given for given in inputs if out is not None and given is not None and given.is_set_to(results[0])
        )
        return results

    monkeypatch.setattr(Plan, "run", recording)
    monkeypatch.setattr(scaled, "LARGE", 4000)
    with torch._inductor.utils.fresh_cache():
        yield tensors


def swiglu(x, gate, up, down):
    return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)


def interleaved(x, weight, down):
    both = F.linear(x, weight)
    return F.linear(F.silu(both[:, ::2]) * both[:, 1::2], down)


def mlp_inputs(**options):
    return [normal(*shape, std=0.3, dtype=BF16, **options) for shape in ((70, 24), (72, 24), (72, 24), (24, 72))]


def loss(x, w, y):
    return F.cross_entropy(up(x @ w.T), y)


def loss_inputs(**options):
    x, w = (normal(rows, 24, dtype=BF16, **options) for rows in (20, 401))
    return x, w, labels(20, classes=401, **options)


def test_the_gradients_take_the_operands_place(overwritten, device):
    assert_agrees(torch.compile(swiglu, backend=FORCED), swiglu, *mlp_inputs(device=device))
    assert [tensor.shape for tensor in overwritten] == [(70, 144)]


def test_interleaved_gradients_do_not(overwritten):
    x, _, _, down = mlp_inputs()
    assert_agrees(
        torch.compile(interleaved, backend=FORCED), interleaved, *(given := (x, normal(144, 24, dtype=BF16), down))
    )
    assert FORCED.explain(interleaved, *given).rewrites[0].detail.endswith("down projection") and not overwritten


def test_what_a_checkpoint_computed_again_is_overwritten_and_let_go(overwritten):
    """Inductor would give the first layer's memory to a tensor of the same size while it is still read."""

    def layers(x, *weights):
        for _ in range(2):
            x = checkpoint(swiglu, x, *weights, use_reentrant=False)
        return x

    assert_agrees(torch.compile(layers, backend=FORCED), layers, *mlp_inputs())
    assert [tensor.numel() for tensor in overwritten] == [0, 0]


@pytest.mark.parametrize("factor", [1.0, -0.25])
def test_the_weights_gradient_is_scaled_in_place(factor, overwritten, device):
    x, w, y = loss_inputs(device=device)
    got = torch.autograd.grad(factor * torch.compile(loss, backend=FORCED)(x, w, y), (x, w))
    want = torch.autograd.grad(factor * loss(x.double(), w.double(), y), (x, w))
    assert all(error(a, b) < 5e-3 for a, b in zip(got, want, strict=True))
    assert [tensor.data_ptr() for tensor in overwritten] == [got[1].data_ptr()]


def test_a_tied_weights_gradient_is_scaled_where_it_is_added(overwritten, rewritten):
    def tied(x, w, y):
        return loss(x + w[y], w, y)

    assert_agrees(torch.compile(tied, backend=FORCED), tied, *loss_inputs())
    assert rewritten() == ["logsumexp"] and not overwritten


@pytest.mark.parametrize(("fn", "inputs"), [(swiglu, mlp_inputs), (loss, loss_inputs)], ids=["mlp", "loss"])
def test_a_kept_graph_is_left_alone_though_its_code_was_cached_for_one_that_is_not(fn, inputs, overwritten):
    """Inductor's own kernels do go wrong there, so only a gradient that none of them writes is asked for."""
    given = inputs()
    given[0].requires_grad_(False)

    def gradients(result, **options):
        return torch.autograd.grad(result, given[1], torch.full_like(result, 3), **options)

    with torch._functorch.config.patch(enable_autograd_cache=False):
        want = gradients(torch.compile(fn, backend=FORCED)(*given))
        torch.compiler.reset()
        result = torch.compile(fn, backend=FORCED)(*given)
        for _ in range(2):
            torch.testing.assert_close(gradients(result, retain_graph=True), want, rtol=0, atol=0)
    assert len(overwritten) == 1


@pytest.mark.gpu
def test_under_cuda_graphs(monkeypatch):
    def model(x, gate, up, down, w, y):
        return loss(swiglu(checkpoint(swiglu, x, gate, up, down, use_reentrant=False), gate, up, down), w, y)

    run, given = Plan.run, []  # The fixture would hold on to tensors of the graphs' pool.
    monkeypatch.setattr(
        Plan, "run", lambda plan, inputs, out=None: given.append(out is not None) or run(plan, inputs, out)
    )
    monkeypatch.setattr(scaled, "LARGE", 4000)
    counters["inductor"].clear()
    compiled, leaves = torch.compile(model, backend=FORCED, mode="reduce-overhead"), [*mlp_inputs(), loss_inputs()[1]]
    for factor in (1.0, 1.0, 0.5, 1.0, -2.0):
        torch.compiler.cudagraph_mark_step_begin()
        y = labels(70, classes=401)
        got = torch.autograd.grad(factor * compiled(*leaves, y), leaves)
        want = torch.autograd.grad(factor * model(*(leaf.double() for leaf in leaves), y), leaves)
        assert all(error(a, b) < 3e-2 for a, b in zip(got, want, strict=True))
    assert sum(given) >= 3 and not counters["inductor"]["cudagraph_skips"]
