"""Spellings that must be rewritten, and neighbours of theirs that must not be mistaken for them."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, Probe, assert_agrees, each, normal, probe, up
from support.losses import head, loss
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.every_release

GATES = {
    "geglu": lambda a, b: F.gelu(a) * b,
    "tanh gelu, swapped": lambda a, b: b * F.gelu(a, approximate="tanh"),
    "swiglu by functions": lambda a, b: torch.mul(F.silu(a), other=b),
    "reglu by methods": lambda a, b: a.relu().mul(b),
    "squared relu": lambda a, b: F.relu(a).square() * b,
    "relu to the power 2.0": lambda a, b: F.relu(a) ** 2.0 * b,
    "relu times itself": lambda a, b: (r := a.relu()) * r * b,
    "leaky relu": lambda a, b: F.leaky_relu(a, 0.2) * b,
    "nearly gelu": lambda a, b: 0.5 * a * (1 + torch.tanh(0.7978845608 * (a + 0.05 * a**3))) * b,
    "erf gelu by hand": lambda a, b: a * 0.5 * (1 + torch.erf(a / math.sqrt(2))) * b,
    "both are curved": lambda a, b: a.relu() ** 3 * b.cos(),
    "a mask": lambda a, b: F.relu(a) * (b > 1) + b,
    "glu": lambda a, b: F.glu(a + b, 0),
    "aten ops": lambda a, b: torch.ops.aten.mul.Tensor(torch.ops.aten.silu(a), b),
    "halves of one tensor": lambda a, b: F.gelu((h := a + b).chunk(2, -1)[1]) * h.chunk(2, -1)[0],
    "interleaved": lambda a, b: F.silu(a[..., ::2]) * a[..., 1::2] + b[..., ::2],
    "transposed, then viewed": lambda a, b: (F.gelu(a.mT) * b.mT).mT.view(-1),
    "activation, then a reshape": lambda a, b: F.silu(a).unflatten(-1, (8, -1)) * b.view(2, 19, 8, 9),
    "activation of a transpose": lambda a, b: (
        (a.mT.contiguous().sigmoid().permute(0, 2, 1)[..., None] + 1) * b[..., None]
    ),
    "activation, then a copy": lambda a, b: F.gelu(a.mT).reshape(b.shape) * b,
    "part of an activation": lambda a, b: a.tanh()[-1, 1::2] * b[0, 1::2],
    "fp32 activation": lambda a, b: F.silu(up(a)).to(b.dtype) * b,
    "activation needed again": lambda a, b: ((g := F.gelu(a)) * b, g.sum()),
    "b made from the activation": lambda a, b: (g := F.gelu(a)) * (g + b),
    "result edited in place": lambda a, b: (F.gelu(a) * b).add_(1),
    "checkpointed": lambda a, b: checkpoint(lambda a, b: (F.gelu(a) * b).sin(), a, b, use_reentrant=False),
}


@each(GATES)
@pytest.mark.parametrize(("dtype", "dynamic"), [(torch.float32, True), (torch.bfloat16, False)])
def test_gates(fn, dtype, dynamic):
    done = probe(fn, normal(2, 19, 72, std=3, dtype=dtype), normal(2, 19, 72, dtype=dtype), dynamic=dynamic)
    assert done.families == ["gate"]
    assert {"inductor_ext.gate.default", "inductor_ext.gate_backward.default"} <= set(done.ops)


def test_a_recurrence_takes_one_gate_a_step():
    def scan(decay, state):
        decay = decay.exp()
        for step in range(3):
            state = decay[:, step] * state + 1
        return state

    done = probe(scan, normal(2, 3, 5), normal(2, 5))
    assert done.families == ["gate"] * 3 and "aten.exp.default" not in done.ops


def test_a_buffer_of_zeros_that_is_filled_is_an_operand():
    def filled(a, b):
        states = torch.zeros_like(b)
        for step in range(3):
            states[step] = b[: step + 1].sum(0)
        return F.gelu(a) * states

    assert probe(filled, normal(3, 5), normal(3, 5)).families == ["gate"]


def test_a_write_to_a_view_of_the_activation_is_seen():
    def edited(a, b):
        view = (activation := F.silu(a)).view(b.shape)
        activation[0] = 3
        return view * b

    done = probe(edited, normal(4, 6), normal(24))
    assert not done.rewrites and ["in place" in declined.reason for declined in done.declined] == [True]


def test_both_chains_are_taken_in_whole():
    def clamped(a, b):
        return ((c := a.clamp(max=2)) * torch.sigmoid(1.702 * c)) * (b.clamp(-2, 2) + 1)

    done = probe(clamped, normal(5, 7, std=3), normal(5, 7, std=3))
    assert {op for op in done.ops if op.startswith("aten")} <= {"aten.detach.default"}


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("erf gelu by hand", "gelu(a) * b"),
        ("relu times itself", "squared_relu(a) * b"),
        ("nearly gelu", "a * 0.5 * (tanh((a + a ** 3 * 0.05)"),
    ],
)
def test_the_report_names_what_it_knows(name, words):
    assert probe(GATES[name], normal(4, 6), normal(4, 6)).rewrites[0].detail.startswith(words)


def test_a_gate_that_feeds_a_gate():
    done = probe(lambda a, b: F.silu(F.gelu(a) * b) * b, normal(5, 7), normal(5, 7))
    assert done.ops.count("inductor_ext.gate.default") == 2
    assert not any("gelu" in op or "silu" in op for op in done.ops)


def loop(step, x, count, dims=(-1, -2)):
    for i in range(count):
        x = step(x, dims[i % 2])
    return x


def mhc(z, eps=1e-6):
    return loop(lambda p, dim: p / (p.sum(dim, keepdim=True) + eps), z.softmax(-1) + eps, 39, (-2, -1))


LOOPS = {
    "log_softmax, columns first": (lambda z: loop(F.log_softmax, z, 40, (-2, -1)).exp(), 40),
    "subtracting logsumexp": (lambda z: loop(lambda z, d: z - z.logsumexp(d, keepdim=True), z, 16, (3, 2)).exp(), 16),
    "mhc": (mhc, 39),
    "upcast by the first step": (lambda z: loop(partial(torch.log_softmax, dtype=up(z).dtype), z, 4), 4),
    "no eps": (lambda z: loop(lambda p, d: torch.div(p, torch.sum(p, d, True)), z.sigmoid(), 7), 7),
    "eps times alpha": (lambda z: loop(lambda p, d: p / p.sum(d, True).add(0.1, alpha=2), z.sigmoid(), 6), 6),
    "axis put back": (lambda z: loop(lambda p, d: p / p.sum(d).unsqueeze(d), z.sigmoid(), 4), 4),
    "leading axes": (lambda z: loop(torch.log_softmax, z, 5, (0, 2)), 5),
    "transposed": (lambda z: loop(lambda p, d: p / p.sum(d, keepdim=True), z.sigmoid().mT, 6), 6),
    "forbidden pairs": (lambda z: loop(F.log_softmax, z.masked_fill(z > 9, -math.inf), 12).exp(), 12),
}


@pytest.mark.parametrize(("fn", "steps"), LOOPS.values(), ids=LOOPS.keys())
@pytest.mark.parametrize(("dtype", "dynamic"), [(torch.float32, True), (torch.bfloat16, False)])
def test_loops(fn, steps, dtype, dynamic):
    done = probe(fn, normal(3, 7, 4, 5, std=5, dtype=dtype), dynamic=dynamic)
    (rewrite,) = done.rewrites
    assert (rewrite.family, rewrite.detail.split()[0]) == ("sinkhorn", str(steps))
    assert (
        done.ops.count("inductor_ext.sinkhorn.default") == done.ops.count("inductor_ext.sinkhorn_backward.default") == 1
    )


@pytest.mark.parametrize(
    ("fn", "pieces"),
    [
        (lambda z: ((half := loop(F.log_softmax, z, 4)), loop(F.log_softmax, half, 6)), ["4", "6"]),
        (lambda z: mhc(mhc(z, 0.1).log(), 0.2), ["39", "39"]),
        (lambda z: loop(F.log_softmax, loop(F.log_softmax, z, 4), 3, (1, -2)), ["4", "3"]),
        (lambda z: loop(F.log_softmax, loop(F.log_softmax, z, 3), 2), ["3", "2"]),
    ],
    ids=["a used iterate", "another eps", "a third axis", "one axis twice"],
)
def test_a_loop_is_cut_where_it_changes(fn, pieces):
    assert [rewrite.detail.split()[0] for rewrite in probe(fn, normal(3, 7, 4, 4, std=5)).rewrites] == pieces


def test_a_loop_on_a_product_is_one_rewrite():
    done = probe(lambda x, w: loop(lambda z, d: z - z.logsumexp(d, True), x @ w.T, 6), normal(5, 8), normal(6, 8))
    assert (done.families, done.declined) == (["sinkhorn"], [])


UNRELATED = {
    "linear factors": lambda z: (2 * z + 1) * z.flip(0) * (z > 0),
    "a norm": lambda z: z * z.square().mean(-1, keepdim=True).rsqrt() * z[0, 0],
    "a table that several read": lambda z: (table := z[0].cos()[None]) * z[1:2] + table * z[2:],
    "activation times a number": lambda z: F.gelu(z) * 2,
    "attention": lambda z: (z @ z.mT).softmax(-1) @ z,
    "logsumexp of no product": lambda z: z.logsumexp(-1),
    "axis put back elsewhere": lambda z: loop(lambda p, d: p / p.sum(d).unsqueeze(-3 - d), z.exp(), 6),
    "sums over two axes": lambda z: loop(lambda p, d: p / p.sum((0, d), keepdim=True), z.exp(), 6),
    "one axis only": lambda z: loop(F.log_softmax, z, 6, (-1, 2)),
}


@each(UNRELATED)
def test_lookalikes_are_left_alone(fn):
    done = probe(fn, normal(3, 4, 4, std=2))
    assert (done.rewrites, done.declined) == ([], [])


NEARLY_LOOPS = {
    "detached sums": lambda z: loop(lambda p, d: p / p.sum(d, keepdim=True).detach(), z.exp(), 6),
    "sums of another tensor": lambda z: loop(lambda p, d: p / (p + 1).sum(d, keepdim=True), z.exp(), 6),
    "scaled logsumexp": lambda z: loop(lambda p, d: torch.sub(p, p.logsumexp(d, True), alpha=0.5), z, 6),
}


@each(NEARLY_LOOPS)
def test_what_is_nearly_a_loop_is_reported(fn):
    done = probe(fn, normal(3, 4, 4, std=2))
    assert not done.rewrites
    assert [declined.reason.startswith("6 reductions take turns") for declined in done.declined] == [True]


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (lambda x, w, b, y: F.gelu(x) * x[..., :1], "broadcast"),
        (lambda x, w, b, y: F.relu(x) * x.flip(0).half(), "dtypes differ"),
    ],
)
def test_near_misses_are_declined_with_a_reason(fn, reason):
    done = probe(fn, *head())
    assert not done.rewrites
    assert [reason in declined.reason for declined in done.declined] == [True]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("inside", [False, True])
def test_autocast(dtype, inside):
    def model(x, w, b, y):
        h = F.silu(F.linear(x, w[:40], b[:40])) * F.linear(x, w[40:80])
        return loss(F.linear(h * 0.1, w, b), y), mhc(h.view(2, 19, 5, 8))

    def mixed(fn, x, *rest):
        with torch.autocast(DEVICE, dtype, enabled=x.dtype != torch.float64):
            return fn(x, *rest)

    done = Probe()
    if inside:
        compiled = torch.compile(lambda *args: mixed(model, *args), backend=done, fullgraph=True)
    else:
        compiled = lambda *args: mixed(torch.compile(model, backend=done, fullgraph=True), *args)  # noqa: E731
    assert_agrees(compiled, lambda *args: mixed(model, *args), *head(), precision=dtype)
    assert done.families == ["gate", "logsumexp", "sinkhorn"]


def test_nested_checkpoints():
    def inner(x, w, y):
        return loss(x @ w.T, y)

    def outer(x, w, y):
        h = mhc((F.gelu(x) * x).view(2, 19, 5, 8)).flatten(-2)
        return checkpoint(inner, h, w, y, use_reentrant=False)

    done = probe(lambda x, w, b, y: checkpoint(outer, x, w, y, use_reentrant=False), *head(), dynamic=True)
    assert done.families == ["gate", "logsumexp", "sinkhorn"]
