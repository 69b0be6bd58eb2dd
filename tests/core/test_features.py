"""The rest of `torch.compile` and autograd, with all three families in one model."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import (
    DEVICE,
    FLOOR,
    FORCED,
    Probe,
    assert_agrees,
    error,
    labels,
    normal,
    probe,
    results,
    up,
    without_codegen,
)
from torch.nn.attention.flex_attention import create_block_mask
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

pytestmark = pytest.mark.every_release

FAMILIES = ["gate", "logsumexp", "sinkhorn"]


def layer(x, wide, down):
    a, b = F.linear(x, wide).chunk(2, -1)
    z = F.linear(F.silu(a) * b, down).unflatten(-1, (4, 4))
    for _ in range(2):
        z = z.log_softmax(-1).log_softmax(-2)
    return x + z.flatten(-2)


def model(x, wide, down, head, y):
    return F.cross_entropy(up(F.linear(layer(x, wide, down), head)).flatten(0, -2), y.flatten())


def inputs(*rows):
    weights = normal(48, 16, std=0.25), normal(16, 24, std=0.2), normal(50, 16, std=0.1)
    return normal(*(rows := rows or (10,)), 16), *weights, labels(*rows, classes=50, ignored=0.2)


def test_lengths_that_change_recompile_once():
    compiled = torch.compile(model, backend=(done := Probe()))
    for batch, length in ((2, 5), (2, 9), (2, 70), (2, 3), (2, 16)):
        assert_agrees(compiled, model, *inputs(batch, length))
    assert done.families == sorted(FAMILIES * 2)


def saving(*ops):
    return {"use_reentrant": False, "context_fn": partial(create_selective_checkpoint_contexts, list(ops))}


@pytest.mark.parametrize(
    "options",
    [{"use_reentrant": False}, {"use_reentrant": True}, saving(torch.ops.aten.mm.default), saving()],
    ids=["plain", "reentrant", "saving products", "saving nothing"],
)
def test_checkpointing(options):
    assert probe(lambda *given: checkpoint(model, *given, **options), *inputs()).families == FAMILIES


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_around_a_compiled_function(reentrant):
    compiled = torch.compile(model, backend=(done := Probe()))
    assert_agrees(partial(checkpoint, compiled, use_reentrant=reentrant), model, *inputs())
    assert done.families == sorted(FAMILIES * (1 + reentrant))  # A reentrant forward runs without gradients.


def test_saved_tensor_hooks_that_move_what_is_saved():
    compiled = torch.compile(model, backend=(done := Probe()))
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.to("cpu", copy=True), lambda t: t.to(DEVICE)):
        assert_agrees(compiled, model, *inputs())
    assert done.families == FAMILIES


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.wide, self.down = (torch.nn.Parameter(weight) for weight in inputs()[1:3])

    def forward(self, x):
        return layer(x, self.wide, self.down)


def test_layers_that_are_compiled_one_by_one_share_a_graph():
    twin, done = copy.deepcopy(layers := torch.nn.Sequential(Layer(), Layer(), Layer())), Probe()
    for each_layer in layers:
        each_layer.compile(backend=done)
    x, upstream = normal(10, 16), normal(10, 16)
    got, want = (torch.autograd.grad(net(x), [x, *net.parameters()], upstream) for net in (layers, twin))
    assert all(error(a, b) < FLOOR[torch.float32] for a, b in zip(got, want, strict=True))
    assert done.families == ["gate", "sinkhorn"]


def test_a_grad_scaler_backs_off_from_overflow_and_keeps_small_gradients():
    def steps(fn, scale):
        scaler, (*weights, y) = torch.amp.GradScaler(DEVICE, scale, backoff_factor=2**-20), copy.deepcopy(given)
        optimizer, scales = torch.optim.SGD(weights, lr=0.0), []
        for _ in range(2):
            optimizer.zero_grad()
            with torch.autocast(DEVICE, torch.float16):
                loss = fn(*weights, y) * 1e-5  # Unscaled, every gradient would underflow.
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
        return scales, [weight.grad * 1e5 for weight in weights]

    given, done = inputs(), Probe()
    (scales, got), (eagers, eager) = steps(torch.compile(model, backend=done), 2.0**44), steps(model, 2.0**44)
    assert scales == eagers == [2.0**24] * 2 and done.families == FAMILIES
    *wide, y = (t.detach().double().requires_grad_() if t.is_floating_point() else t for t in given)
    exact = torch.autograd.grad(model(*wide, y), wide)
    for ours, plain, want in zip(got, eager, exact, strict=True):
        assert error(ours, want) <= max(FLOOR[torch.float16], 2 * error(plain, want))


def second_derivative(fn, x, *rest):
    (slope,) = torch.autograd.grad(fn(x, *rest), x, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), x)


def forward_mode(fn, x, *rest):
    with torch.autograd.forward_ad.dual_level():
        return tuple(torch.autograd.forward_ad.unpack_dual(fn(torch.autograd.forward_ad.make_dual(x, x), *rest)))


TRANSFORMS = {
    "create_graph": lambda fn, x, *rest: torch.autograd.grad(fn(x, *rest), x, create_graph=True),
    "a second derivative": second_derivative,
    "forward mode": forward_mode,
    "grad": lambda fn, *given: torch.func.grad(fn)(*given),
    "vmap": lambda fn, x, *rest: torch.vmap(lambda x: fn(x, *rest))(torch.stack([x, -x])),
    "jvp": lambda fn, x, *rest: torch.func.jvp(lambda x: fn(x, *rest), (x,), (x,)),
}


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize("inside", [False, True], ids=["around the compiled call", "within it"])
def test_transforms_succeed_or_fail_as_under_stock(name, inside):
    def outcome(backend):
        torch.compiler.reset()
        compile_ = partial(torch.compile, backend=backend)
        try:
            return compile_(lambda *args: fn(model, *args))(*given) if inside else fn(compile_(model), *given)
        except (RuntimeError, NotImplementedError) as raised:
            return type(raised), str(raised)[:40]

    given, fn = inputs(), TRANSFORMS[name]
    ours, stock = outcome(done := Probe()), outcome(without_codegen)
    if isinstance(stock, tuple) and isinstance(stock[0], type):
        assert ours == stock
    else:
        torch.testing.assert_close(ours, stock)
    if name in ("create_graph", "a second derivative"):
        assert done.families == FAMILIES
    else:  # Around the compiled call, a transform may keep Dynamo from calling any backend.
        assert not done.rewrites and len(done.declined) == done.compiled >= inside


def causal(size):
    at = torch.arange(size, device=DEVICE)
    return torch.vmap(torch.vmap(lambda i, j: j <= i, (None, 0)), (0, None))(at, at)


def masked_before(x, w, y):
    return F.cross_entropy(causal(len(x)).to(x.dtype) @ x @ w.T, y)


def masked_within(x, w, y):
    z = x @ w.T
    return F.cross_entropy(z, y.masked_fill(causal(len(x))[3], -100))


def with_a_block_mask(x, w, y):
    blocks = create_block_mask(lambda b, h, i, j: j <= i, None, None, 256, 256, device=DEVICE)
    return F.cross_entropy(x @ w.T, y), blocks.kv_num_blocks


@pytest.mark.parametrize("fn", [masked_before, masked_within, with_a_block_mask])
def test_a_vmap_over_indices_is_no_obstacle(fn):
    done = probe(fn, normal(12, 16), normal(40, 16), labels(12, classes=40))
    assert done.families == ["logsumexp"] and not done.declined


def test_only_what_runs_under_vmap_is_left():
    done = probe(lambda a, b: F.gelu(torch.vmap(lambda a, b: F.silu(a) * b)(a, b)) * b, normal(4, 6), normal(4, 6))
    assert done.rewrites[0].detail.startswith("gelu(a) * b") and len(done.rewrites) == 1
    assert "under vmap" in done.declined[0].reason


def head_alone(x, wide, down, head, y):
    return F.cross_entropy(x @ head.T, y)


@pytest.mark.parametrize("fn", [head_alone, lambda x, wide, down, *_: (F.glu(x @ wide.T) @ down.T).sum()])
@pytest.mark.parametrize("by", [torch.autograd.backward, torch.autograd.grad])
def test_a_gradient_penalty_is_refused_and_never_dropped(fn, by):
    for backend in (without_codegen, done := Probe()):
        x, *rest = inputs()
        (slope,) = torch.autograd.grad(loss := torch.compile(fn, backend=backend)(x, *rest), x, create_graph=True)
        with pytest.raises(RuntimeError, match="double backward"):
            by(loss + slope.square().sum(), inputs=x)
    assert len(done.rewrites) == 1


@pytest.fixture
def deterministic(monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.usefixtures("deterministic")
def test_deterministic_mode():
    """It also fills new tensors with NaN, so nothing may depend on memory that was not written."""
    compiled, given = torch.compile(model, backend=(done := Probe())), inputs(3, 47)
    assert_agrees(compiled, model, *given)
    torch.testing.assert_close(results(compiled, given), results(compiled, given), rtol=0, atol=0)
    assert done.families == FAMILIES


def test_anomaly_detection():
    with torch.autograd.set_detect_anomaly(True):
        assert probe(model, *inputs()).families == FAMILIES


def test_compiled_autograd():
    compiled = torch.compile(model, backend=(done := Probe()))
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
        got = results(compiled, given := inputs())
    torch.testing.assert_close(got, results(model, given))
    assert done.families == FAMILIES


@pytest.mark.parametrize("mode", ["reduce-overhead", pytest.param("max-autotune", marks=pytest.mark.gpu)])
def test_modes_with_cuda_graphs(mode, rewritten):
    compiled = torch.compile(model, backend=FORCED, mode=mode)
    for rows in (10, 10, 10, *[17, 17, 17, 10] * (DEVICE == "cuda")):
        torch.compiler.cudagraph_mark_step_begin()
        assert_agrees(compiled, model, *inputs(rows))
    assert rewritten() == FAMILIES


def loss_after_a_break(x, w, y):
    z = x @ w.T / 2
    torch._dynamo.graph_break()
    return F.cross_entropy(z.float(), y)


def test_a_break_between_a_head_and_its_loss_is_reported():
    x, _, _, w, y = inputs()
    (declined,) = FORCED.explain(loss_after_a_break, x, w, y).declined
    assert (declined.family, declined.code) == ("logsumexp", "return F.cross_entropy(z.float(), y)")
    assert "(`torch._dynamo.graph_break()`) separates this loss from its head. Remove the break" in declined.reason
    assert not FORCED.explain(F.cross_entropy, (x @ w.T).detach(), y).declined, "an earlier break is blamed"


@pytest.mark.parametrize("head", [F.linear, lambda x, w: 30 * torch.tanh(F.linear(x[None], w, w[:, 0])[0:1] / 30)])
def test_a_head_that_runs_in_eager_is_reported(head):
    def loss(x, w, y):
        return F.cross_entropy(torch.compiler.disable(head)(x, w).flatten(0, -2).float(), y)

    x, _, _, w, y = inputs()
    (declined,) = FORCED.explain(loss, x, w, y).declined
    assert declined.family == "logsumexp" and "the head ran outside the compiled code" in declined.reason
    assert not FORCED.explain(lambda z: F.cross_entropy(z, y), head(x, w).cumsum(-1).flatten(0, -2)).declined
