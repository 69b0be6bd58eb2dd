"""Ways to write an MLP, which of its GEMMs are joined, and what is saved."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, FORCED, Probe, Reverse, assert_agrees, each, labels, normal, ops_run_by, probe, up
from torch.utils.checkpoint import checkpoint

import inductor_ext
from inductor_ext.kernels.launch import devices
from inductor_ext.patterns.mlp import estimates

pytestmark = pytest.mark.every_release

UP, BACKWARD, GATE = (f"inductor_ext.{op}.default" for op in ("mlp_up", "mlp_up_backward", "gate"))


@pytest.fixture(autouse=True)
def plain_path(monkeypatch, request):
    """The kernels have tests of their own, and the interpreter is slow."""
    if "inductor" not in request.node.name:
        monkeypatch.setattr(devices, "INTERPRETED", False)


def inputs(dtype=torch.float32):
    """x, two weights, a packed one, its bias, and the down projection's."""
    shapes = (24, 16), (24, 16), (48, 16), (48,), (16, 24)
    return normal(2, 19, 16, dtype=dtype), *(normal(*shape, std=0.4, dtype=dtype) for shape in shapes)


def gemms(done):
    single = sum(op in ("aten.mm.default", "aten.addmm.default", "aten.bmm.default") for op in done.ops)
    return single + 2 * done.ops.count("inductor_ext.sum_of_products.default")


def separate(gate):
    return lambda x, w, v, both, bias, down: F.linear(gate(F.linear(x, w), F.linear(x, v)), down)


def packed(gate):
    return lambda x, w, v, both, bias, down: F.linear(gate(F.linear(x, both, bias)), down)


def clamped(h):
    a, b = h[..., ::2].clamp(max=1.5), h[..., 1::2].clamp(-1.5, 1.5)
    return (b + 1) * (a * torch.sigmoid(a * 1.702))


def tanh_gelu(a):
    return 0.5 * a * (1 + torch.tanh(0.7978845608 * (a + 0.044715 * torch.pow(a, 3.0))))


def ungated(x, w, v, both, bias, down):
    hidden = torch.addmm(bias[:24], x.view(-1, 16), w.T.contiguous()).view(2, -1, 24)
    return F.linear(tanh_gelu(hidden), down, bias[:16])


swiglu = separate(lambda a, b: F.silu(a) * b)
WHOLE = {
    "swiglu": swiglu,
    "b first": separate(lambda b, a: b * F.gelu(a)),
    "erf gelu by hand": separate(lambda a, b: a * 0.5 * b * (1 + torch.erf(a / 2**0.5))),
    "bilinear": separate(torch.mul),
    "no product of two chains": separate(lambda a, b: torch.tanh(a + b) * a - F.softplus(b * a)),
    "masks": separate(lambda a, b: torch.where(a > 0, a, torch.zeros_like(a)) * b + (b < 0).to(a.dtype) * a),
    "in fp32": separate(lambda a, b: (F.silu(up(a)) * up(b)).to(a.dtype)),
    "in place": separate(lambda a, b: F.relu(a, inplace=True).mul(b).mul_(0.5)),
    "dropout that is off": separate(lambda a, b: F.dropout(F.dropout(F.silu(a) * b, 0.0), 0.5, training=False)),
    "gate in the second half": packed(lambda h: (halves := h.chunk(2, -1))[0] * F.gelu(halves[1])),
    "sliced": packed(lambda h: F.silu(h[..., :24]).contiguous() * h[..., 24:]),
    "unbound": packed(lambda h: (halves := h.unflatten(-1, (2, 24)).unbind(-2))[0].sigmoid() * halves[1]),
    "glu": packed(F.glu),
    "interleaved and clamped": packed(clamped),
    "clamped before it is cut": packed(lambda h: (halves := h.clamp(-2, 2).split(24, -1))[0] * F.mish(halves[1])),
    "biases added, weights transposed": lambda x, w, v, both, bias, down: (
        (F.gelu(x @ w.T.contiguous() + bias[:24]) * (bias[24:] + x @ v.T.contiguous())) @ down.T
    ),
    "einsum": lambda x, w, v, both, bias, down: torch.einsum(
        "btn,dn->btd", F.silu(torch.einsum("btd,nd->btn", x, w)) * torch.einsum("btd,nd->btn", x, v), down
    ),
    "weights cut from one": lambda x, w, v, both, bias, down: swiglu(x, *both.chunk(2), None, None, down),
    "transposed tokens": lambda x, *rest: swiglu(x.transpose(0, 1), *rest),
    "learned slope and scales": lambda x, w, v, both, bias, down: separate(
        lambda a, b, beta=bias[0], scales=bias[24:]: a * torch.sigmoid(beta * a) * b * scales
    )(x, w, v, both, bias, down),
    "ungated": ungated,
    "squared relu": lambda x, w, v, both, bias, down: F.relu(x @ w.T).square() @ down.T,
}


@each(WHOLE)
@pytest.mark.parametrize(("dtype", "dynamic"), [(torch.float32, True), (torch.bfloat16, False)])
def test_all_gemms_are_joined(fn, dtype, dynamic):
    done = probe(fn, *inputs(dtype), dynamic=dynamic)
    (rewrite,) = done.rewrites
    assert rewrite.family == "gate" and rewrite.detail.endswith("and the down projection")
    forward = [str(node.target) for node in done.graphs[0].nodes]
    assert (forward.count(UP), sum("mm" in op for op in forward), done.ops.count(BACKWARD)) == (1, 1, 1)


def hidden(x, w, v):
    return F.silu(x @ w.T) * (x @ v.T)


def hooked(x, w, v, both, bias, down):
    return Reverse.apply(hidden(x, w, v)) @ down.T


def down_without_grad(x, w, v, both, bias, down):
    h = hidden(x, w, v)
    with torch.no_grad():
        out = h @ down.T
    return out, h


def input_overwritten(x, w, v, both, bias, down):
    x = x.detach().clone()
    with torch.no_grad():
        a = x @ w.T
        x.mul_(2)
        return (F.silu(a) * (x @ v.T)) @ down.T


def hidden_edited(x, w, v, both, bias, down):
    h = hidden(x, w, v)
    h[0] = 1
    return h @ down.T


PARTS = {  # and the op that they get
    "no down projection": (lambda x, w, v, both, bias, down: hidden(x, w, v), UP),
    "a lone activation": (lambda x, w, v, both, bias, down: F.gelu(F.linear(x, both, bias)), UP),
    "a norm in between": (lambda x, w, v, both, bias, down: F.rms_norm(hidden(x, w, v), [24]) @ down.T, UP),
    "a weight for each token": (lambda x, w, v, both, bias, down: (hidden(x, w, v) * x[..., :1]) @ down.T, UP),
    "hidden is needed again": (lambda x, w, v, both, bias, down: ((h := hidden(x, w, v)) @ down.T, h.sum(-1)), UP),
    "down over other columns": (lambda x, w, v, both, bias, down: hidden(x, w, v).view(-1, 16) @ w.T, UP),
    "a function in between": (hooked, UP),
    "down without grad": (down_without_grad, UP),
    "hidden edited": (hidden_edited, UP),
    "input overwritten": (input_overwritten, GATE),
    "a is needed again": (lambda x, w, v, both, bias, down: ((F.silu(a := x @ w.T) * (x @ v.T)) @ down.T, a), GATE),
    "two inputs": (lambda x, w, v, both, bias, down: (F.silu(x @ w.T) * (x.flip(1) @ v.T)) @ down.T, GATE),
    "experts": (lambda x, w, v, both, bias, down: F.glu(torch.bmm(x, both.view(2, 24, 16).mT)), GATE),
    "thirds": (packed(lambda h: F.pad(F.silu(h[..., :16]) * h[..., 16:32], (0, 8))), GATE),
    "overlapping halves": (packed(lambda h: F.silu(h[..., :24]) * h[..., 1:25]), GATE),
    "a half and every other": (packed(lambda h: F.silu(h[..., :24]) * h[..., 1::2]), GATE),
    "halves of the rows": (packed(lambda h: F.silu(h[:1].view(-1, 24)) * h[1:].view(-1, 24)), GATE),
    "halves of each head": (packed(lambda h: F.glu(h.unflatten(-1, (4, 12))).flatten(-2)), GATE),
    "a detached half": (packed(lambda h: F.silu(h[..., :24]) * h.detach()[..., 24:]), GATE),
    "a half in another order": (packed(lambda h: F.silu(h[:, :2, :24]) * h[:, :2, 24:].transpose(0, 1)), GATE),
}


@pytest.mark.parametrize(("fn", "op"), PARTS.values(), ids=PARTS.keys())
def test_only_what_can_be_joined_is(fn, op):
    done = probe(fn, *inputs())
    (rewrite,) = done.rewrites
    assert not rewrite.detail.endswith("and the down projection")
    assert [name for name in done.ops if name in (UP, GATE)] == [op]


def test_dropout_draws_what_eager_draws():
    def fn(x, w, v, both, bias, down):
        return F.dropout(hidden(x, w, v), 0.5) @ down.T

    done, given = Probe(), inputs()
    compiled = torch.compile(fn, backend=done)
    compiled(*given)
    got, want = ((torch.manual_seed(1), run(*given))[1] for run in (compiled, fn))
    torch.testing.assert_close(got, want)
    assert UP in done.ops


def test_a_deeper_network_joins_each_layer_once():
    done = probe(lambda x, w, v, both, bias, down: ((x @ w.T).tanh() @ down.T).relu() @ v.T, *inputs())
    assert ["down projection" in rewrite.detail for rewrite in done.rewrites] == [False, True]


def test_a_down_projection_that_is_a_head_is_left_to_the_loss():
    def fn(x, w, v, down, y):
        return F.cross_entropy(hidden(x, w, v) @ down.T, y)

    _, w, v, _, _, down = inputs()
    done = probe(fn, normal(38, 16), w, v, down, labels(38, classes=16))
    assert done.families == ["gate", "logsumexp"] and UP in done.ops


@pytest.fixture
def large_weights(monkeypatch):
    monkeypatch.setattr(estimates, "SMALL_WEIGHT", 0)


@pytest.mark.parametrize(
    ("trained", "count", "fused"),
    [("x w v down", 6, 1), ("x", 3, 1), ("w v down", 4, 1), ("v", 2, 1), ("down", 2, 0), ("", 1, 0)],
)
def test_frozen_tensors_skip_their_gemms(trained, count, fused, large_weights):
    names = "x", "w", "v", "both", "bias", "down"
    given = [tensor.requires_grad_(name in trained.split()) for name, tensor in zip(names, inputs(), strict=True)]
    done = probe(swiglu, *given)
    assert (gemms(done), done.ops.count(BACKWARD)) == (count, fused)


@pytest.mark.parametrize("small", [False, True], ids=["many tokens", "small weights"])
def test_the_backward_joins_the_weights(small, request):
    if not small:
        request.getfixturevalue("large_weights")
    done = probe(swiglu, normal(24 if small else 8 * 24, 16), *inputs()[1:])
    assert gemms(done) == 4
    assert [any("cat" in str(node.target) for node in graph.nodes) for graph in done.graphs] == [False, True]


def saved_bytes(fn, given):
    sizes, known = {}, {tensor.untyped_storage().data_ptr() for tensor in given}

    def note(tensor):
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    fn(*given)
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        fn(*given)
    return sum(size for address, size in sizes.items() if address not in known)


def test_what_is_saved():
    given = normal(256, 16), normal(128, 16), normal(128, 16), normal(1), normal(1), normal(16, 128)
    backends = Probe(force=False), Probe(), Probe(recompute_mlp=True)
    held = [saved_bytes(torch.compile(swiglu, backend=backend), given) for backend in backends]
    assert [size / (256 * 128 * 4) for size in held] == [3, 2, 0]


@pytest.mark.parametrize("name", ["swiglu", "glu", "learned slope and scales"])
def test_recomputing(name):
    done = probe(WHOLE[name], *inputs(), recompute_mlp=True)
    assert [[str(node.target) for node in graph.nodes].count(UP) for graph in done.graphs] == [1, 1]


def test_checkpointed():
    done = probe(lambda *given: checkpoint(swiglu, *given, use_reentrant=False).sin(), *inputs())
    assert [[str(node.target) for node in graph.nodes].count(UP) for graph in done.graphs] == [1, 1]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["swiglu", "glu", "ungated"])
def test_autocast(name, dtype):
    def mixed(fn, x, *rest):
        with torch.autocast(DEVICE, dtype, enabled=x.dtype != torch.float64):
            return fn(x, *rest)

    done = Probe()
    compiled = torch.compile(WHOLE[name], backend=done, fullgraph=True)
    assert_agrees(partial(mixed, compiled), partial(mixed, WHOLE[name]), *inputs(), precision=dtype)
    assert done.rewrites[0].detail.endswith("and the down projection")


def test_inference_mode():
    done, given = Probe(), inputs()
    with torch.inference_mode():
        torch.testing.assert_close(torch.compile(swiglu, backend=done)(*given), swiglu(*given))
    assert UP in done.ops


def test_inductor_compiles_once_for_every_length():
    compiled, (_, *weights) = torch.compile(swiglu, backend=FORCED, dynamic=True), inputs(torch.bfloat16)
    assert_agrees(compiled, swiglu, normal(3, 7, 16, dtype=torch.bfloat16), *weights)
    with torch.compiler.set_stance("fail_on_recompile"):
        for length in (2, 50):
            assert_agrees(compiled, swiglu, normal(3, length, 16, dtype=torch.bfloat16), *weights)
    assert ops_run_by(compiled, normal(3, 9, 16, dtype=torch.bfloat16), *weights) == ["mlp_up"]


def test_the_setting_has_a_variable(monkeypatch):
    monkeypatch.setenv("INDUCTOR_EXT_RECOMPUTE_MLP", "1")
    assert inductor_ext.backend._resolved().recompute_mlp
    assert not inductor_ext.Backend(recompute_mlp=False)._resolved().recompute_mlp
    with pytest.raises(TypeError, match="recompute_mlp must be True, False or None"):
        inductor_ext.Backend(recompute_mlp="yes")
