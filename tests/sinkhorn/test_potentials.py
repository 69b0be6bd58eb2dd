"""Potentials and scaling vectors, matched by their algebra. The kernels have their own tests."""

import math

import numpy
import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, FORCED, Probe, assert_agrees, each, probe
from support.sinkhorn import inputs, lengths, potentials, repeat, vectors

pytestmark = pytest.mark.usefixtures("without_the_interpreter")


def written_out(x, dim, top=lambda x, dim: x.amax(dim, keepdim=True).detach()):
    peak = top(x, dim)
    return (x - peak).exp().sum(dim).log() + peak.squeeze(dim)


def softmin(eps, cost, h):
    return -eps * (h[:, None] - cost / eps).logsumexp(2)


def weights_within(cost, a, b, schedule=(0.5,) * 3, rho=None):
    g, transposed, log_a, log_b = torch.zeros_like(b), cost.mT.contiguous(), a.log(), b.log()
    for eps in schedule:
        damping = 1 if rho is None else 1 / (1 + eps / rho)
        f = damping * softmin(eps, cost, log_b + g / eps)
        g = damping * softmin(eps, transposed, log_a + f / eps)
    return f, g


def accumulating(cost, a, b, schedule=(0.5,) * 3, lse=torch.logsumexp):
    u, v = torch.zeros_like(a), torch.zeros_like(b)
    for eps in schedule:
        u = eps * (torch.log(a + 1e-8) - lse((-cost + u[..., None] + v[:, None]) / eps, -1)) + u
        v = eps * (torch.log(b + 1e-8) - lse(((-cost + u[..., None] + v[:, None]) / eps).mT, -1)) + v
    return ((-cost + u[..., None] + v[:, None]) / eps).exp()


def folded(z, a, b):
    k = z.exp()
    kp, u = (1 / a)[..., None] * k, torch.ones_like(a)
    for _ in range(3):
        v = b / (k.mT @ u[..., None])[..., 0]
        u = 1.0 / (kp @ v[..., None])[..., 0]
    return u, v


def folded_logs(z, a, b):
    for_rows, for_columns, g = z + b.log()[:, None], z + a.log()[..., None], torch.zeros_like(b)
    for _ in range(3):
        f = -(for_rows + g[:, None]).logsumexp(2)
        g = -(for_columns + f[..., None]).logsumexp(1)
    return f, g


def two_kernels(cost, a, b):
    k, transposed, v = torch.exp(-cost / 2), torch.exp(-cost.mT / 2), torch.ones_like(b)
    for _ in range(3):
        u = a / (k * v[:, None]).sum(2)
        v = b / (transposed * u[:, None]).sum(2)
    return u, v


def a_matrix_for_each_eps(cost, a, b):
    g = torch.zeros_like(b)
    for eps in (2.0, 1.0, 0.5):
        z = -cost / eps
        f = eps * (a.log() - (z + g[:, None] / eps).logsumexp(2))
        g = eps * (b.log() - (z + f[..., None] / eps).logsumexp(1))
    return f, g


def on_the_matrix(z, a, b):
    def rows_and_columns(z):
        z = z - written_out(z, 2)[..., None] + a.log()[..., None]
        return z - written_out(z, 1)[:, None]

    return repeat(rows_and_columns, z).exp()


def dot(k, v, equation):
    return torch.einsum(equation, k, v)


SIX_HALF_STEPS = {
    "weights within the sum": weights_within,
    "a number within the sum": potentials(
        lambda c, g, a: -0.3 * ((g[:, None] - c) / 0.3 - 2.8).logsumexp(2),
        lambda c, f, b: -0.3 * ((f[..., None] - c) / 0.3 - math.log(5)).logsumexp(1),
    ),
    "damped": lambda *given: weights_within(*given, rho=1.0),
    "damped on one side": potentials(
        lambda z, v, a: 0.7 * (a - (z + v[:, None]).logsumexp(2)), lambda z, u, b: b - (z + u[..., None]).logsumexp(1)
    ),
    "annealed": lambda *given: weights_within(*given, (4.0, 1.0, 0.25)),
    "annealed and damped": lambda *given: weights_within(*given, (4.0, 1.0, 0.25), rho=2.0),
    "a matrix for each eps": a_matrix_for_each_eps,
    "accumulating": accumulating,
    "accumulating and annealed": lambda *given: accumulating(*given, (2.0, 1.0, 0.5)),
    "accumulating and written out": lambda *given: accumulating(*given, lse=written_out),
    "written out with max": potentials(
        lambda z, v, a: a - written_out(z + v[:, None], 2, lambda x, dim: x.max(dim, keepdim=True)[0]),
        lambda z, u, b: b - (z + u[..., None]).exp().mean(1).log(),
    ),
    "written out, on the matrix": on_the_matrix,
    "a bias in each step": potentials(
        lambda z, v, a: a - (z + v[:, None] - z[0].abs()).logsumexp(2),
        lambda z, u, b: b - (z - z[0].abs() + u[..., None]).logsumexp(1),
    ),
    "a folded marginal": folded,
    "folded logarithms": folded_logs,
    "a kernel for each side": two_kernels,
    "damped scaling vectors": vectors(
        lambda k, v, a: (a / dot(k, v, "bij,bj->bi")) ** 0.9,
        lambda k, u, b: (b / (dot(k, u, "bij,bi->bj") + 0.1)).sqrt(),
    ),
    "weights within the product": lambda z, a, b: vectors(
        lambda k, v, a: 1 / dot(k, b * v, "bij,bj->bi"), lambda k, u, b: 1 / dot(k, a * u, "bij,bi->bj").clamp(min=3.0)
    )(z, a, b),
}
REDUCTIONS = {"aten.logsumexp.default", "aten.bmm.default", "aten.amax.default", "aten.max.dim"}


@each(SIX_HALF_STEPS)
@pytest.mark.parametrize("dynamic", [pytest.param(False, marks=pytest.mark.slow), True])
def test_spellings(fn, dynamic):
    done = probe(fn, *inputs(), dynamic=dynamic)
    assert (lengths(done), done.declined) == ([6], [])
    assert not REDUCTIONS & set(done.ops)


def test_long_stages_are_loops_of_their_own():
    done = probe(lambda *given: weights_within(*given, (2.0,) * 4 + (0.5,) * 5), *inputs())
    assert lengths(done) == [8, 10]
    assert done.ops.count("inductor_ext.sinkhorn.default") == 2


@pytest.mark.parametrize("rho", [None, 1.0])
@pytest.mark.parametrize("decay", [1.0, 0.5])
def test_an_eps_that_changes_between_calls(rho, decay):
    def fn(cost, a, b, eps):
        return weights_within(cost, a, b, [eps * decay**at for at in range(3)], rho)

    done = Probe()
    compiled = torch.compile(fn, backend=done, fullgraph=True)
    for eps in (2.0, 1.5, 0.9, 0.7):
        assert_agrees(compiled, fn, *inputs(), eps)
    assert lengths(done) == [6, 6]


def test_a_schedule_from_numpy():
    def fn(*given):
        return weights_within(*given, [numpy.exp(it) for it in numpy.arange(0.5, -1, -0.5)], rho=1.0)

    assert lengths(probe(fn, *inputs())) == [6]


@pytest.mark.parametrize("learnt", [False, True])
@pytest.mark.parametrize("device", sorted({"cpu", DEVICE}))
def test_eps_as_a_tensor(learnt, device):
    def fn(cost, a, b, log_eps):
        return weights_within(cost, a, b, [log_eps.exp()] * 3)

    assert lengths(probe(fn, *inputs(), torch.tensor(-0.3, device=device, requires_grad=learnt))) == [6]


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (lambda *given, eps: weights_within(*given, [0.5] * 3, eps), "the damping is learned"),
        (lambda *given, eps: weights_within(*given, [eps, eps / 2, eps / 4]), "a number in the matrix's formula"),
    ],
)
def test_learned_numbers_that_the_ops_cannot_differentiate(fn, reason):
    done = probe(
        lambda z, a, b, eps: fn(z, a, b, eps=eps), *inputs(), torch.tensor(2.0, device=DEVICE).requires_grad_()
    )
    assert not done.rewrites
    assert [reason in declined.reason for declined in done.declined] == [True]


def padding(batch=2, rows=5, columns=7):
    lengths = torch.tensor([[rows, columns - 3], [rows - 2, columns]], device=DEVICE)
    return [torch.arange(size, device=DEVICE) >= lengths[:batch, [at]] for at, size in enumerate((rows, columns))]


def test_weights_of_zero():
    z, a, b = inputs()
    a, b = (weights.detach().masked_fill(mask, 0) for weights, mask in zip((a, b), padding(), strict=True))
    assert lengths(probe(weights_within, z, a, b)) == [6]


def masked_entries(fill):
    def fn(z, a, b, rows, columns):
        hidden, v = rows[..., None] | columns[:, None] | (z > 2.5), torch.zeros_like(b)
        for _ in range(5):
            u = a - (z + v[:, None]).masked_fill(hidden, fill).logsumexp(2)
            v = b - torch.where(hidden, fill, z + u[..., None]).logsumexp(1)
        return u.masked_fill(rows, 0), v.masked_fill(columns, 0), (u[:, -1] * 1e-9).clamp(max=5)

    return fn


def masked_lines(fill):
    def fn(z, a, b, rows, columns):
        v = torch.zeros_like(b)
        for _ in range(5):
            u = a - (z + v[:, None]).masked_fill(columns[:, None], fill).logsumexp(2)
            v = b - torch.where(~rows[..., None], z + u[..., None], fill).logsumexp(1)
        return u, v

    return fn


def masked_potentials(fill, schedule=(0.5,) * 5):
    def fn(cost, a, b, rows, columns):
        cost, g = cost.masked_fill(rows[..., None] | columns[:, None], 1e9), torch.zeros_like(b)
        for eps in schedule:
            f = (eps * a - eps * ((g[:, None] - cost) / eps).logsumexp(2)).masked_fill(rows, fill)
            g = (eps * b - eps * ((f[..., None] - cost) / eps).logsumexp(1)).masked_fill(columns, fill)
        return ((f[..., None] + g[:, None] - cost) / eps).exp()

    return fn


def masked_vectors(z, a, b, rows, columns):
    k, v = z.exp().masked_fill(rows[..., None] | columns[:, None], 0), torch.ones_like(b)
    for _ in range(5):
        u = torch.where(rows, 0, a / (dot(k, v, "bij,bj->bi") + 1e-9))
        v = (b / (dot(k, u, "bij,bi->bj") + 1e-9)).masked_fill(columns, 0)
    return u, v


@pytest.mark.parametrize(
    "fn",
    [
        *(make(fill) for make in (masked_entries, masked_lines, masked_potentials) for fill in (-math.inf, -1e9)),
        masked_potentials(-1e9, (4.0, 2.0, 1.0, 0.7, 0.5)),
        masked_vectors,
    ],
)
def test_masks_within_the_loop(fn):
    """The first half-step has no mask yet, or another; the last two give the masked lines' own values."""
    done = probe(fn, *inputs(), *padding())
    assert (lengths(done), done.declined) == ([7], [])
    assert "masks" in done.rewrites[0].detail


def test_a_loop_under_no_grad_before_one_iteration_with_gradients():
    def fn(cost, a, b):
        with torch.no_grad():
            _, g = weights_within(cost, a, b)
        f = softmin(0.5, cost, b.log() + g / 0.5)
        return f, softmin(0.5, cost.mT, a.log() + f / 0.5)

    assert lengths(probe(fn, *inputs())) == [6, 2]


def averaged(z, a, b):
    u, v = torch.zeros_like(a), torch.zeros_like(b)
    for _ in range(3):
        u = (u + a - (z + v[:, None]).logsumexp(2)) / 2
        v = (v + b - (z + u[..., None]).logsumexp(1)) / 2
    return u, v


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (
            potentials(
                lambda z, v, a: (a - (z + v[:, None]).logsumexp(2)).tanh(),
                lambda z, u, b: (b - (z + u[..., None]).logsumexp(1)).tanh(),
            ),
            "`tanh`",
        ),
        (
            potentials(
                lambda z, v, a: a - (z + v[:, None]).masked_fill(z > 1, -9.0).logsumexp(2),
                lambda z, u, b: b - (z + u[..., None]).masked_fill(z > 1, -9.0).logsumexp(1),
            ),
            "`masked_fill`",
        ),
        (lambda z, a, b: repeat(lambda p: F.normalize(F.normalize(p, dim=1), dim=2), z), "`normalize`"),
        (
            vectors(lambda k, v, a: a / dot(k, v, "bij,bj->bi"), lambda k, u, b: b / dot(k + 1, u, "bij,bi->bj")),
            "one matrix",
        ),
    ],
)
def test_reductions_that_take_turns_are_never_missed_in_silence(fn, reason):
    done = probe(fn, *inputs())
    (declined,) = done.declined
    assert (done.rewrites, declined.family) == ([], "sinkhorn")
    assert declined.reason.startswith("6 reductions take turns") and reason in declined.reason


def test_averaged_updates_are_no_one_loop():
    assert lengths(probe(averaged, *inputs())) == [2, 2, 2]


@pytest.mark.every_release
def test_a_schedule_through_inductor():
    fn = SIX_HALF_STEPS["annealed and damped"]
    assert_agrees(torch.compile(fn, backend=FORCED, fullgraph=True), fn, *inputs())
    assert [rewrite.family for rewrite in FORCED.explain(fn, *inputs()).rewrites] == ["sinkhorn"]
