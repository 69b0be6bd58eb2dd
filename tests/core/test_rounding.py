"""Programs that go wrong if their arithmetic is reordered, or their gradient is not taken as autograd takes it."""

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, FORCED, Probe, assert_agrees, each, error, labels, normal, probe, results
from support.generator import magic

from inductor_ext import ops


def squared_sigmoid(t):
    e = t.clamp(max=60).exp()
    return (e / (1 + e)) ** 2


FUNCTIONS = {
    "a guarded logarithm": lambda t: torch.log(1 - t.sigmoid() + 1e-8),
    "an additive mask": lambda t: (t + ((t > 0).to(t.dtype) - 1) * 1e9).sigmoid(),
    "a mask of integers": lambda t: (t + (1 - (t > 0).long()) * -1e9).sigmoid(),
    "a mask that wraps around": lambda t: t.tanh() * ((t > 0).to(torch.uint8) - 1) / 100,
    "an integer tensor filled with a fraction": lambda t: t.tanh() * torch.full_like(t, 2.5, dtype=torch.int64),
    "rounding by a large addend": lambda t: ((t + magic(t)) - magic(t)).sin(),
    "a quotient of large numbers": squared_sigmoid,
    "tiny factors": lambda t: ((t * 1e-25) * 1e30 * (t * 1e-25) * 1e18).tanh(),
    "the root of a relu": lambda t: t.relu().sqrt(),
    "a power of a clamp": lambda t: t.clamp(min=0) ** 0.7,
}


def per_token(x, w, y):
    return F.cross_entropy(x @ w.T, y, reduction="none")


PLACES = {
    "gate": ("gate", lambda f, x, w, y: f(x * 10) * x.flip(0)),
    "mlp": ("gate", lambda f, x, w, y: (f(x @ w.T) * (x @ w.flip(0).T)) @ w),
    "logits": ("logsumexp", lambda f, x, w, y: F.cross_entropy(f(x @ w.T), y)),
    "kept logits": ("logsumexp", lambda f, x, w, y: f(x @ w.T).logsumexp(-1)),
    "recomputed logits": ("logsumexp", lambda f, x, w, y: ((z := f(x @ w.T)).softmax(-1) * z.log_softmax(-1)).sum(-1)),
    "objective": ("logsumexp", lambda f, x, w, y: f(per_token(x, w, y) - 20).mean()),
    "returned logits": ("logsumexp", lambda f, x, w, y: (F.cross_entropy(z := x @ w.T, y).detach(), f(z))),
}


def head():
    return normal(12, 16, std=3), normal(40, 16), labels(12, classes=40)


@pytest.mark.parametrize("place", PLACES)
@each(FUNCTIONS)
def test_everywhere(fn, place):
    family, program = PLACES[place]
    done = probe(lambda *given: program(fn, *given), *head())
    assert family in done.families
    if family == "logsumexp":
        words = place.split()[0].replace("returned", "written") if " " in place else "in the forward"
        assert words in done.rewrites[0].detail


def test_through_inductor():
    def gates(a, b):
        return [f(a) * b for f in FUNCTIONS.values()]

    given = normal(6, 32, std=30), normal(6, 32)
    assert len(FORCED.explain(gates, *given).rewrites) == len(FUNCTIONS)
    assert_agrees(torch.compile(gates, backend=FORCED), gates, *given)


def test_a_sharp_threshold():
    a = (1 + normal(6, 32, std=1e-4)).detach().requires_grad_()
    assert probe(lambda a, b: ((a - 1) * 1e4).sigmoid() * b, a, normal(6, 32)).families == ["gate"]


@pytest.mark.parametrize("projected", [False, True])
def test_a_glu_of_masked_values(projected):
    """Its backward multiplies by the sigmoid before the upstream gradient can overflow with the value."""

    def fn(x, w):
        h = x @ w.T if projected else x
        return F.glu(h + (h < -1) * torch.finfo(torch.float32).min).clamp(min=-9) * 100

    assert probe(fn, normal(12, 16, std=2), normal(32, 16)).families == ["gate"]


CLAMPS = {
    "from below": lambda t, bound: t.clamp(min=0.5),
    "from both sides": lambda t, bound: t.clamp(-1, 1),
    "by a tensor": lambda t, bound: t.clamp(max=bound),
    "as the bound": lambda t, bound: bound.clamp_min(t),
    "hardsigmoid": lambda t, bound: F.hardsigmoid(t),
}


@each(CLAMPS)
@pytest.mark.every_release
def test_a_clamp_of_nan(fn):
    def gate(a, b):
        return fn(a, a.where(a == a, 0).sin()) * b

    a, b = normal(6, 8), normal(6, 8)
    with torch.no_grad():
        a[:, 2] = torch.nan
    got = results(torch.compile(gate, backend=(done := Probe())), (a, b))
    torch.testing.assert_close(got, results(gate, (a, b)), equal_nan=True)
    assert done.families == ["gate"]


def test_unlikelihood_of_a_certain_token():
    x, w, _ = head()
    x, y = torch.cat([30 * w[:1], x[1:]]).detach().requires_grad_(), torch.arange(12, device=DEVICE)
    done = probe(lambda *given: -torch.log(1 - torch.exp(-per_token(*given)) + 1e-8).mean(), x, w, y)
    assert "in the forward" in done.rewrites[0].detail


def test_weights_filled_like_the_labels():
    done = probe(lambda x, w, y: (per_token(x, w, y) * torch.full_like(y, 2.5)).mean(), *head())
    assert "in the forward" in done.rewrites[0].detail


def test_rows_outside_a_slice_get_no_gradient_of_its_formula():
    """There the divisor does not exist, and stands as 0."""

    def fn(x, w, y):
        z = x @ w.T
        return F.cross_entropy(z, y) + (z[3:].logsumexp(-1) / (y[3:] + 1)).sum()

    assert "in the forward" in probe(fn, *head()).rewrites[0].detail


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_number_equals_its_own_rounding(dtype):
    def fn(a, b):
        return (a.tanh() + (a == 0.1) + (a.clamp(max=0.3) == 0.3) + (a > 0.1) + (a >= 0.1)) * b

    a, b = (torch.tensor(values, dtype=dtype, device=DEVICE) for values in ([0.1, 0.2, 0.3, 0.4, 0.0], [1.0] * 5))
    torch.testing.assert_close(torch.compile(fn, backend=FORCED)(a, b), fn(a, b))
    assert FORCED.explain(fn, a, b).rewrites


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_logits_with_a_common_offset(reduction, device):
    """A row's gradient must sum to zero, or it picks up what the weight's rows have in common."""
    x, w, y = (
        normal(48, 32, device=device),
        normal(300, 32, std=0.5, device=device),
        labels(48, classes=300, device=device),
    )
    with torch.no_grad():
        x[:, 0] = w[:, 0] = 3000**0.5
    ours = results(lambda *given: ops.linear_cross_entropy(*given, reduction=reduction), (x, w, y))
    eager, exact = (
        results(lambda x, w, y: F.cross_entropy(x @ w.T, y, reduction=reduction), (x, w, y), widen)
        for widen in (False, True)
    )
    for name in ("gradient 0", "gradient 1"):
        assert error(ours[name], exact[name]) <= 1.5 * error(eager[name], exact[name])


def test_a_certain_row_has_a_probability_of_one_when_it_is_recomputed(device):
    """Only rows with a gradient are recomputed, and BLAS may then round their logits otherwise than in the forward."""
    x, w = normal(24, 40, std=1e4, device=device), normal(5, 40, device=device)
    used = (torch.arange(24, device=device) % 8 == 0).float()
    (got,) = torch.autograd.grad(ops.linear_logsumexp(x, w), x, used)
    (exact,) = torch.autograd.grad((x.double() @ w.double().T).logsumexp(-1), x, used.double())
    assert error(got, exact) < 1e-6


AT_A_LOW_TEMPERATURE = {
    "logsumexp": lambda z, y: z.logsumexp(-1),
    "entropy": lambda z, y: 1 - (z.softmax(-1) * z.log_softmax(-1)).sum(-1).detach(),
    "each loss": lambda z, y: F.cross_entropy(z, y, reduction="none"),
    "smoothed loss": lambda z, y: F.cross_entropy(z, y, label_smoothing=1e-7),
    "mean loss": lambda z, y: F.cross_entropy(z, y),
}


@each(AT_A_LOW_TEMPERATURE)
def test_the_largest_scaled_logit_cancels_exactly(fn):
    """On a GPU, `u * scale - top` could become one instruction, which does not round the product as `top` was."""
    x, w = normal(12, 16), normal(64, 16)
    y = (x @ w.T).argmax(-1)
    y[0] = (y[0] + 1) % 64
    assert probe(lambda x, w, y: fn(x @ w.T * 12345.678, y), x, w, y).families == ["logsumexp"]


def test_the_largest_scaled_entry_cancels_exactly_in_sinkhorn():
    def fn(x, scale):
        p = (x * scale).softmax(-1) + 1e-6
        for step in range(4):
            p = p / p.sum(-2 + step % 2, keepdim=True)
        return p

    scale = torch.tensor(1.2345e10, device=DEVICE)
    assert "scale" in probe(fn, normal(8, 4, 4, grad=False), scale).rewrites[0].detail


def test_numbers_around_normalised_logits_are_not_cancelled():
    def fn(x, w, y):
        log_p = (x @ w.T).log_softmax(-1)
        rounded = (log_p + magic(x)) - magic(x)
        return rounded.sum(-1), rounded.logsumexp(-1), rounded.gather(1, y[:, None])

    assert probe(fn, *head()).families == ["logsumexp"]


@pytest.mark.parametrize("tensor", [False, True], ids=["a number", "a tensor"])
def test_a_sinkhorn_step_that_rounds(tensor):
    def fn(z):
        large = torch.full((), magic(z), dtype=z.dtype, device=z.device) if tensor else magic(z)
        for step in range(4):
            z = z.log_softmax(-1 - step % 2)
        for step in range(4):
            z = z.log_softmax(-1 - step % 2) + large - large
        return z

    assert probe(fn, normal(3, 5, 4, std=3)).rewrites[0].detail.startswith("5 half-steps")


def test_a_potential_that_precedes_a_learned_marginal_requires_no_gradient():
    def fn(cost, marginal):
        f = -0.5 * ((torch.zeros_like(marginal) - cost) / 0.5).logsumexp(-1, True)
        size = f.square()
        g = -0.5 * ((f - cost) / 0.5).logsumexp(-2, True) + marginal
        return size, -0.5 * ((g - cost) / 0.5).logsumexp(-1, True)

    given = normal(6, 6, grad=False), normal(1, 6)
    assert probe(fn, *given).families == ["sinkhorn"]
    assert [out.requires_grad for out in torch.compile(fn, backend=Probe())(*given)] == [False, True]
