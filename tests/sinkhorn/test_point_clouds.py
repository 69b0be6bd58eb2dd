"""Loops on a matrix that is a formula of two clouds of points. The kernels have their own tests."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, Probe, assert_agrees, each, error, normal, probe
from support.sinkhorn import lengths

import inductor_ext
from inductor_ext._commands.measure import peak_bytes

pytestmark = [pytest.mark.every_release, pytest.mark.usefixtures("without_the_interpreter")]


def clouds(*batch, rows=29, columns=31, features=6, grads=(True, True)):
    sizes = zip((rows, columns), grads, strict=True)
    return [normal(*batch, size, features, std=features**-0.5, grad=grad) for size, grad in sizes]


def solved(cost, y, eps=0.5, schedule=(1, 1, 1)):
    g, log_mass = torch.zeros_like(y[..., 0]), -torch.tensor(31.0).log()
    for factor in schedule:
        f = -eps * factor * ((g[..., None, :] - cost) / (eps * factor) + log_mass).logsumexp(-1)
        g = -eps * factor * ((f[..., None] - cost) / (eps * factor) + log_mass).logsumexp(-2)
    return f, g


def norms(x):
    return x.square().sum(-1)


def expanded(x, y):
    return norms(x)[..., None] - 2 * x @ y.mT + norms(y)[..., None, :]


def in_place(x, y):
    cost = -2 * (x @ y.mT)
    cost += torch.einsum("...ij,...ij->...i", x, x)[..., None]
    cost += norms(y)[..., None, :]
    return torch.maximum(cost, torch.zeros(1, dtype=x.dtype, device=x.device))


def differences(x, y):
    return x.unsqueeze(-2) - y.unsqueeze(-3)


COSTS = {
    "cdist squared": lambda x, y: torch.cdist(x, y).square(),
    "cdist": torch.cdist,
    "cdist by differences": lambda x, y: torch.cdist(x, y, compute_mode="donot_use_mm_for_euclid_dist") ** 2 / 2,
    "cdist of few coordinates": lambda x, y: torch.cdist(x[..., :2], y[..., :2]) ** 1.5,
    "transposed": lambda x, y: torch.cdist(y, x).mT,
    "differences": lambda x, y: differences(x, y).square().sum(-1),
    "magnitudes of differences": lambda x, y: (differences(x, y).abs() ** 2).sum(-1) * 0.5,
    "a norm": lambda x, y: torch.linalg.norm(differences(x, y), dim=-1),
    "one coordinate": lambda x, y: (differences(x[..., :1], y[..., :1]) ** 2).sum(-1),
    "expanded": expanded,
    "expanded, with a root": lambda x, y: expanded(x, y).clamp_min(1e-8).sqrt(),
    "expanded in place": in_place,
    "cosine": lambda x, y: 1 - F.normalize(x, dim=-1) @ F.normalize(y, dim=-1).mT,
    "einsum": lambda x, y: -torch.einsum("...id,...jd->...ij", x, y).tanh(),
    "products summed": lambda x, y: -(x.unsqueeze(-2) * y.unsqueeze(-3)).sum(-1),
    "one cloud detached": lambda x, y: expanded(x, y.detach()) + 0 * norms(y)[..., None, :],
}


def has_no_matrix(done, rows=29, columns=31):
    """In the compiled graphs, forward and backward."""
    values = (node.meta.get("val") for graph in done.graphs for node in graph.nodes)
    shapes = ([int(size) for size in value.shape] for value in values if isinstance(value, torch.Tensor))
    return not any(rows in shape and columns in shape for shape in shapes)


@each(COSTS)
@pytest.mark.parametrize(("batch", "dynamic"), [pytest.param((), False, marks=pytest.mark.slow), ((2,), True)])
def test_costs(fn, batch, dynamic):
    done = probe(lambda x, y: solved(fn(x, y), y), *clouds(*batch), dynamic=dynamic)
    assert (lengths(done), done.declined) == ([6], [])
    assert "from points" in done.rewrites[0].detail and has_no_matrix(done)


def scaling_vectors(x, y):
    k, v = torch.exp(-(torch.cdist(x, y) ** 2) / 0.7), torch.ones_like(y[:, 0])
    for _ in range(3):
        u = (1 / 29 / (k @ v + 1e-9)) ** 0.9
        v = 1 / 31 / (k.T @ u)
    return u, v


def without_gradients(x, y):
    cost = expanded(x, y)
    with torch.no_grad():
        f, g = solved(cost, y)
    return f * norms(x), g


@pytest.mark.parametrize(
    "fn",
    [
        scaling_vectors,
        without_gradients,
        lambda x, y: [it * norms(y).sum() for it in solved(torch.cdist(x, y).detach(), y)],
        lambda x, y: solved(torch.cdist(x, y) ** 2, y, schedule=(4, 2, 1)),
        lambda x, y: solved(torch.addmm(norms(y), x, y.T, alpha=-2).add(norms(x)[:, None]).relu(), y),
        lambda x, y: solved(torch.addmm(norms(x)[:, None] + norms(y), x, y.T, alpha=-2), y),
        lambda x, y: solved(torch.cdist(torch.stack([x, -x]), y), y),
        lambda x, y: solved(F.linear(x, y), y),
    ],
)
def test_loops(fn):
    done = probe(fn, *clouds())
    assert (lengths(done), done.declined) == ([6], [])
    assert "from points" in done.rewrites[0].detail and has_no_matrix(done)


@pytest.mark.parametrize("name", ["cdist squared", "cdist by differences", "a norm"])
def test_a_cloud_against_itself(name):
    """Its diagonal is where a distance's root has no slope."""
    x = clouds(rows=20, features=3)[0]
    assert lengths(probe(lambda x: solved(COSTS[name](x, x), x), x)) == [6]


def test_distances_by_differences_stay_exact_far_from_the_origin():
    x, y = (it.detach().add(1000).requires_grad_() for it in clouds())
    assert "from points" in probe(lambda x, y: solved(COSTS["differences"](x, y), y), x, y).rewrites[0].detail


def test_numbers_in_the_formula_do_not_recompile():
    def fn(x, y, reach):
        return solved((torch.cdist(x, y) ** 2 / reach).tanh(), y, eps=reach / 4)

    done = Probe()
    compiled = torch.compile(fn, backend=done, fullgraph=True)
    for reach in (2.0, 1.5, 0.9, 0.7):
        assert_agrees(compiled, fn, *clouds(), reach)
    assert ["from points" in rewrite.detail for rewrite in done.rewrites] == [True, True]


@pytest.mark.parametrize(
    "cost",
    [
        lambda x, y, scale: torch.cdist(x, y) * scale,
        lambda x, y, scale: torch.cdist(x, y, p=1),
        lambda x, y, scale: (d := torch.cdist(x, y)) * d.detach(),
        lambda x, y, scale: (x @ y.T) * norms(y),
        lambda x, y, scale: differences(x, y).square().sum(-1) + x @ y.T,
    ],
)
def test_other_matrices_are_stored(cost):
    scale = torch.tensor(1.5, device=DEVICE, requires_grad=True)
    done = probe(lambda x, y, scale: solved(cost(x, y, scale), y), *clouds(), scale)
    assert lengths(done) == [6] and "from points" not in done.rewrites[0].detail


@pytest.mark.parametrize(
    ("use", "saved"),
    [(lambda f, g, cost: (f[:, None] + g - cost).exp(), 0), (lambda f, g, cost: g + cost.new_ones(1), 29 * 31 * 4)],
)
def test_another_use_of_the_matrix(use, saved):
    def fn(x, y):
        cost = torch.cdist(x, y) ** 2
        return use(*solved(cost, y + torch.zeros_like(cost[0])[:, None]), cost)

    (rewrite,) = probe(fn, *clouds()).rewrites
    assert "from points" in rewrite.detail and rewrite.saved_bytes == saved


@pytest.mark.parametrize("read_again", [False, True])
def test_a_product_in_half_precision(read_again):
    def fn(x, y):
        with torch.autocast(DEVICE, torch.float16):
            cost = x @ y.T
        f, g = solved(cost, y)
        return (f[:, None] + g - cost).exp() if read_again else f

    (rewrite,) = probe(fn, *clouds(), precision=torch.float16).rewrites
    assert ("from points" in rewrite.detail) != read_again


def test_symmetric_averaged_updates_are_fused_a_half_step_at_a_time():
    def softmin(eps, cost, h):
        return -eps * (h[:, None] - cost / eps).logsumexp(2)

    def fn(x, y):
        xy, yx = expanded(x, y.detach()) / 2, expanded(y, x.detach()) / 2
        f, g = torch.zeros_like(x[..., 0]), torch.zeros_like(y[..., 0])
        for eps in (2.0, 1.0, 0.5):
            new_f, new_g = softmin(eps, xy, g / eps - math.log(31)), softmin(eps, yx, f / eps - math.log(29))
            f, g = (f + new_f) / 2, (g + new_g) / 2
        return f, g

    done = probe(fn, *clouds(2))
    assert (lengths(done), done.declined) == ([1] * 6, []) and has_no_matrix(done)
    assert sum(rewrite.saved_bytes for rewrite in done.rewrites) == 2 * (2 * 29 * 31 * 4)


@pytest.mark.gpu
def test_200000_points_by_default_in_memory_that_grows_with_them():
    def fn(x, y):
        return solved(torch.cdist(x, y) ** 2, y, schedule=(1,))

    x, y = clouds(rows=200_000, columns=200_000, features=16)
    compiled = torch.compile(fn, backend=inductor_ext.backend)

    def step():
        f, g = compiled(x, y)
        return f, *torch.autograd.grad(f.sum() + 0 * g.sum(), [x, y])

    f, grad, _ = step()
    assert peak_bytes(step, x.device) < 256 << 20
    last = x[-100:].detach().double().requires_grad_()
    exact, _ = fn(last, y.detach().double())
    assert error(f[-100:].detach(), exact.detach()) < 1e-6
    assert error(grad[-100:], torch.autograd.grad(exact.sum(), last)[0]) < 1e-5
