"""One reading of views for all families: what it says of entries, and that neither spelling nor grad mode matters."""

import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from support import FORCED, Probe, assert_agrees, each, labels, lifted, normal, probe
from torch._dynamo.utils import counters

pytestmark = pytest.mark.every_release


def random_view(choices, tensor):
    dim = choices.randrange(tensor.ndim)
    size, order = tensor.shape[dim], choices.sample(range(tensor.ndim), tensor.ndim)
    divisor = choices.choice([n for n in range(1, size + 1) if size % n == 0])
    start = choices.randrange(-size - 1, size)
    return choices.choice(
        [
            f".permute({order})",
            f".unflatten({dim}, ({divisor}, -1))",
            f".flatten({choices.randrange(dim + 1)}, {dim})",
            f".reshape({[tensor.shape[at] for at in order]})",
            f".chunk(2, {dim})[-1]",
            f".split({divisor}, {dim})[{choices.randrange(size // divisor)}]",
            f"[None].unbind({dim + 1})[{choices.randrange(-size, size)}]",
            f"[{':, ' * dim}{start}::{choices.choice([1, 2, 3])}]",
            f"[None].expand(2, *{list(tensor.shape)})",
        ]
    )


def test_a_views_entries_are_those_that_pytorch_takes():
    base, told = torch.arange(4 * 6 * 8.0).view(4, 6, 8), 0
    for seed in range(120):
        choices, source = random.Random(seed), "lambda t: t.clone()"
        for _ in range(choices.randint(1, 4)):
            source += random_view(choices, eval(source)(base))
        (view,) = lifted(eval(source), base).leaves.values()
        if view.entries is not None:
            spans, starts = view.entries
            moves = [
                [0 if axis is None else i * step * base.stride(axis) for i in range(size)] for axis, size, step in spans
            ]
            first = sum(start * stride for start, stride in zip(starts, base.stride(), strict=True))
            assert [first + sum(move) for move in itertools.product(*moves)] == eval(source)(base).flatten().tolist(), (
                source
            )
            told += 1
    assert 90 <= told < 120


def test_equal_views_of_one_tensor_are_one_leaf():
    def fn(t):
        return t.chunk(2, 1)[0].sin() * t[:, :3] + t.unflatten(1, (2, 3))[:, 1] - t.exp().narrow(1, 3, 3)

    found = lifted(fn, torch.ones(4, 6))
    first, second = found.leaves
    assert repr(found.formula) == f"sub(add(mul(sin({first}), {first}), {second}), exp({second}))"


HALVES = {
    "slices": lambda t, dim: (t.narrow(dim, 0, t.shape[dim] // 2), t.narrow(dim, t.shape[dim] // 2, t.shape[dim] // 2)),
    "chunk": lambda t, dim: t.chunk(2, dim),
    "split": lambda t, dim: t.split(t.shape[dim] // 2, dim),
    "split with sizes": lambda t, dim: t.split([t.shape[dim] // 2] * 2, dim),
    "tensor_split": lambda t, dim: t.tensor_split(2, dim),
    "unbind": lambda t, dim: t.unflatten(dim, (2, -1)).unbind(dim),
}


def preference(halves, x, w, y):
    (chosen, rejected), (first, second) = halves(x @ w.T, 0), halves(y, 0)
    return F.cross_entropy(chosen.flatten(0, 1), first.flatten()) - 0.1 * rejected.logsumexp(-1).mean() + second.sum()


PROGRAMS = {  # with the family, and words from the report
    "rows of logits": (lambda halves, x, w, y: halves(x @ w.T, 0)[0].logsumexp(-1), "logsumexp", "logsumexp of"),
    "both halves of them": (preference, "logsumexp", "gradients in the forward"),
    "positions": (lambda halves, x, w, y: halves(x @ w.T, 1)[1].logsumexp(-1), "logsumexp", "logsumexp of"),
    "columns of logits": (lambda halves, x, w, y: halves(x @ w.T, 2)[1].logsumexp(-1), "logsumexp", "logsumexp of"),
    "losses": (lambda halves, x, w, y: halves((x @ w.T).logsumexp(-1), 0)[1].sum(), "logsumexp", "in the forward"),
    "a packed projection": (
        lambda halves, x, w, y: (h := halves(x @ w.T, 2))[0] * F.silu(h[1]),
        "gate",
        "up projection",
    ),
    "an activation": (lambda halves, x, w, y: halves(F.gelu(x), 1)[1] * x[:, :3], "gate", "gelu(a) * b"),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", PROGRAMS)
@each(HALVES)
def test_every_way_to_take_a_half(fn, name, dynamic, without_kernels):
    program, family, words = PROGRAMS[name]
    done = probe(
        lambda *given: program(fn, *given), normal(4, 6, 8), normal(20, 8), labels(4, 6, classes=20), dynamic=dynamic
    )
    if (name, fn) == ("columns of logits", HALVES["unbind"]):  # The vocabulary has two axes on the way.
        assert "does not run over the columns" in done.declined[0].reason
    else:
        assert (done.families, done.declined) == ([family], []) and words in done.rewrites[0].detail


REPEATED = {
    "a weight that repeats a column": lambda x, w: F.silu(x @ w[:, :1].expand(-1, 8).T) * (x @ w.T),
    "a vector in a batch": lambda x, w: torch.einsum("btd,bdv->btv", x, w[:1, :, None].expand(4, 8, 5)).logsumexp(-1),
    "a repeated projection": lambda x, w: F.silu((h := (x[0] @ w.T).expand(6, 6, 20))[..., :10]) * h[..., 10:],
    "a vector for the rows": lambda x, w: F.silu(x[0] @ w[:6].T + w[:6, :1]) @ w[:6],
    "repeated logits": lambda x, w: (x @ w.T)[None].expand(2, -1, -1, -1).logsumexp(-1),
}


@each(REPEATED)
def test_an_expansion_is_not_taken_for_an_axis(fn, without_kernels):
    done = probe(fn, normal(4, 6, 8), normal(20, 8))
    assert len(done.rewrites) + len(done.declined) == (fn is not REPEATED["a vector for the rows"])


@pytest.mark.parametrize("rows", [slice(2), slice(1, None, 2)], ids=str)
def test_inductor_compiles_a_loss_on_some_sequences(rows, rewritten, without_kernels):
    """The labels and their mask are padded to all of the rows."""

    def fn(x, w, y):
        return F.cross_entropy((x @ w.T)[rows].flatten(0, 1), y[rows].flatten())

    given = normal(4, 9, 8), normal(20, 8), labels(4, 9, classes=20, ignored=0.3)
    assert_agrees(torch.compile(fn, backend=FORCED), fn, *given)
    assert rewritten() == ["logsumexp"]


def test_inductor_compiles_shifted_rows_of_any_length(rewritten, without_kernels):
    def fn(x, w, y):
        z = (x @ w.T).tensor_split([1], -2)[1]
        top = z.amax(-1, keepdim=True)
        return ((z - top).exp().sum(-1, keepdim=True).log() + top - z.gather(-1, y[:, 1:, None]))[..., 0]

    given = normal(4, 4, 8), normal(20, 8), labels(4, 4, classes=20)
    assert_agrees(torch.compile(fn, backend=FORCED, dynamic=True), fn, *given)
    assert rewritten() == ["logsumexp"]


def balanced(z):
    for _ in range(2):
        z = z.log_softmax(-1).log_softmax(-2)
    return z


IN_ANY_MODE = {
    "a bias that is added apart": lambda x, w, b: (x @ w.T + b).logsumexp(-1),
    "to detached logits": lambda x, w, b: (b.detach() + (x @ w.T).detach()).logsumexp(-1),
    "with a learned scale": lambda x, w, b: ((x @ w.T + b) * b[0]).tanh().logsumexp(-1),
    "a loss by hand": lambda x, w, b: ((z := x @ w.T + b) - z.amax(-1, True)).exp().sum(-1).log() + z.amax(-1),
    "rows that are not contiguous": lambda x, w, b: (x.transpose(0, 1) @ w.T + b).logsumexp(-1),
    "an mlp": lambda x, w, b: (F.silu(x @ w.T + b) * (x @ w.flip(0).T)) @ w,
    "a gate": lambda x, w, b: F.gelu(x) * x.flip(0),
    "a loop": lambda x, w, b: balanced(x),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@each(IN_ANY_MODE)
def test_the_grad_mode_does_not_change_what_is_matched(fn, mode, without_kernels):
    given = normal(4, 6, 8), normal(20, 8), normal(20)
    training = probe(fn, *given)
    with mode():
        torch.testing.assert_close(torch.compile(fn, backend=(done := Probe()))(*given), fn(*given))
    assert len(done.rewrites) == 1 and not done.declined
    assert training.rewrites[0].detail.startswith(done.rewrites[0].detail)


def test_each_pass_counts_its_matches():
    def fn(x, w):
        gated = F.silu(x) * x.flip(0) + F.gelu(x) * x.flip(1)
        return (balanced(F.gelu(gated @ w.T) @ w) @ w.T).logsumexp(-1)

    counters.clear()
    probe(fn, normal(4, 6, 8), normal(20, 8))
    matches = {"attention": 0, "sinkhorn": 1, "loss": 1, "experts": 0, "mlp": 1, "gate": 2, "adapter": 0}
    matches["loss_outside"] = matches["streams"] = 0
    assert counters["inductor_ext"] == {f"inductor_ext_{name}": count for name, count in matches.items()}
