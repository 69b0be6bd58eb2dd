"""The spellings of a Sinkhorn loop. The kernels have their own tests, so most of these take the plain path."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from support import DEVICE, Probe, assert_agrees, each, normal, probe
from support.sinkhorn import inputs, lengths, potentials, repeat, vectors

pytestmark = pytest.mark.usefixtures("without_the_interpreter")


def matrix(rows, columns, first=torch.exp):
    return lambda z, a, b: repeat(lambda p: columns(rows(p, a), b), first(z))


def log_matrix(rows, columns):
    return matrix(rows, columns, lambda z: z)


def transposing(z, a, b):
    return repeat(lambda p: (p / p.sum(-1, keepdim=True)).mT, z.exp(), 6)


def without_a_start(z, a, b):
    u = a - z.logsumexp(2)
    for _ in range(2):
        v = b - (z + u[..., None]).logsumexp(1)
        u = a - (z + v[:, None]).logsumexp(2)
    return z + u[..., None] + (b - (z + u[..., None]).logsumexp(1))[:, None]


def heads_between_the_sides(z, a, b):
    p = torch.stack([z, -z, z / 2], 2).exp()
    return repeat(lambda p: F.normalize(F.normalize(p, 1, 1), 1, 3) * b[:, None, None].mean(-1, keepdim=True), p)


def by_method(z, a, b):
    q = z.exp() + 0
    for _ in range(3):
        q.div_(q.sum(2, keepdim=True).clamp_(min=1e-3))
        q.div_(q.shape[1])
        q.div_(q.sum(1, keepdim=True).add_(1e-3))
        q.mul_(b[:, None])
    return q


def in_place_through_a_view(z, a, b):
    whole = z.exp().repeat(1, 2, 1)
    q = whole[:, ::2].mT
    for _ in range(3):
        q /= q.sum(2, keepdim=True)
        q /= q.sum(1, keepdim=True)
    return whole


def in_place_on_a_fresh_tensor(z, a, b):
    q = z.exp()
    for _ in range(3):
        q = q / q.sum(2, keepdim=True)
        q.mul_(0.5)
        q = q / q.sum(1, keepdim=True)
        q.mul_(0.25)
    q *= 3
    return q


def in_place_at_first(z, a, b):
    q = z.exp() + 0
    for _ in range(3):
        q /= q.sum(2, keepdim=True)
        q = q / q.sum(1, keepdim=True)
    return q


SIX_HALF_STEPS = {
    "clamp": matrix(
        lambda p, a: p / p.sum(2, keepdim=True).clamp(min=2.0), lambda p, b: p / p.sum(1, True).clamp_min(0.5)
    ),
    "L1 of signed entries": matrix(
        lambda p, a: F.normalize(p, p=1, dim=2), lambda p, b: p / (p.abs().sum(1, True) + 0.1), lambda z: z
    ),
    "marginals after": matrix(
        lambda p, a: p / p.sum(2, True) * a[..., None], lambda p, b: b[:, None] * (p / p.sum(1, True))
    ),
    "marginals within": matrix(
        lambda p, a: p * (a / p.sum(2)).unsqueeze(2), lambda p, b: p / (p.sum(1) / b).view(-1, 1, b.shape[1])
    ),
    "marginals before": matrix(
        lambda p, a: p * a[..., None] / p.sum(2, True), lambda p, b: 0.5 * p / (1e-2 + p.sum(1, True))
    ),
    "shared marginals": matrix(
        lambda p, a: p / p.sum(2, True) * a[0, :, None], lambda p, b: p / p.sum(1, True) / b[0, 0]
    ),
    "reciprocals and means": matrix(
        lambda p, a: p * p.sum(2, True).reciprocal(), lambda p, b: p.mean(1, True) ** -1 * p
    ),
    "sizes as scales": matrix(
        lambda p, a: p / p.sum(2, True) / a.shape[1], lambda p, b: p / (p.sum(1, True) * b.shape[1])
    ),
    "transposed views": matrix(lambda p, a: (p.mT / p.sum(2)[:, None]).mT, lambda p, b: p / p.mT.sum(2)[:, None]),
    "transposed each step": transposing,
    "heads between the sides": heads_between_the_sides,
    "log marginals": log_matrix(
        lambda z, a: z - z.logsumexp(2, True) + a.log()[..., None], lambda z, b: z.log_softmax(1) - math.log(7)
    ),
    "log marginals within": log_matrix(
        lambda z, a: z + (a - z.logsumexp(2))[..., None], lambda z, b: z + b[:, None] - z.logsumexp(1, True)
    ),
    "in place, by method": by_method,
    "in place, through a view": in_place_through_a_view,
    "in place, on a fresh tensor": in_place_on_a_fresh_tensor,
    "in place at first": in_place_at_first,
    "potentials": potentials(
        lambda z, v, a: a.log() - (z + v[:, None]).logsumexp(2), lambda z, u, b: -(u[..., None] + z).logsumexp(1) + b
    ),
    "potentials of a transpose": potentials(
        lambda z, v, a: -(z + v[:, None]).logsumexp(-1), lambda z, u, b: 0.5 - (z.mT + u[:, None]).logsumexp(-1)
    ),
    "potentials in units of the cost": potentials(
        lambda c, g, a: 0.3 * (a.log() - ((g[:, None] - c) / 0.3).logsumexp(2)),
        lambda c, f, b: -0.3 * ((f[..., None] - c) / 0.3).logsumexp(1) + 0.3 * b.log(),
    ),
    "a cost scaled each time": potentials(
        lambda c, v, a: a - (-c / 0.7 + v[:, None]).logsumexp(2),
        lambda c, u, b: b - (-c / 0.7 + u[..., None]).logsumexp(1),
    ),
    "potentials without a start": without_a_start,
    "matmul": vectors(
        lambda k, v, a: a / (k @ v[..., None]).squeeze(2), lambda k, u, b: b / ((u[:, None] @ k)[:, 0] + 1e-2)
    ),
    "einsum": vectors(
        lambda k, v, a: a / torch.einsum("bij,bj->bi", k, v), lambda k, u, b: 1 / torch.einsum("bij,bi->bj", k, u)
    ),
    "products summed": vectors(
        lambda k, v, a: a / (k * v[:, None]).sum(2).clamp(min=9.0), lambda k, u, b: b / (u[..., None] * k).sum(1)
    ),
    "one matrix": lambda z, a, b: vectors(lambda k, v, a: a / torch.mv(k, v), lambda k, u, b: b / (u @ k))(
        z[0], a[0], b[0]
    ),
}


@each(SIX_HALF_STEPS)
@pytest.mark.parametrize(("rows", "dynamic"), [pytest.param(5, False, marks=pytest.mark.slow), (5, True), (520, False)])
def test_spellings(fn, rows, dynamic):
    done = probe(fn, *inputs(rows=rows), dynamic=dynamic)
    assert (lengths(done), done.declined) == ([6], [])
    assert done.ops.count("inductor_ext.sinkhorn.default") == 1
    assert not {"aten.logsumexp.default", "aten.bmm.default", "aten.mv.default"} & set(done.ops)


@pytest.mark.parametrize("name", ["L1 of signed entries", "log marginals", "potentials", "matmul"])
def test_autocast(name):
    def fn(*tensors):
        with torch.autocast(DEVICE, torch.bfloat16):
            return SIX_HALF_STEPS[name](*tensors)

    assert lengths(probe(fn, *inputs(), precision=torch.bfloat16)) == [6]


@pytest.mark.parametrize("shape", [(1, 5, 7), (2, 1, 7), (2, 5, 1), (1, 1, 7)], ids=str)
@pytest.mark.parametrize("name", ["clamp", "marginals before", "log marginals within", "in place, by method"])
def test_axes_of_length_one(name, shape):
    def fn(z, a, b):  # With a side of 1 some gradients are exactly zero, and a relative error means nothing.
        return SIX_HALF_STEPS[name](z, a, b) + z + a[..., None] + b[:, None]

    assert lengths(probe(fn, *inputs(*shape))) == [6]


def test_an_input_that_is_normalised_in_place():
    def fn(q):
        for _ in range(3):
            q /= q.sum(0)
            q /= q.sum(1, keepdim=True)

    done = Probe()
    q = normal(5, 7, grad=False).exp()
    assert_agrees(lambda q: [torch.compile(fn, backend=done)(q)][1:], lambda q: [fn(q)][1:], q)
    assert lengths(done) == [6]


def two_steps(p):
    p = p / p.sum(2, True)
    return p / p.sum(1, True)


def a_used_sum(z, a, b):
    p = repeat(two_steps, z.exp(), 2)
    total = p.sum(2, True)
    p = p / total
    return repeat(two_steps, p / p.sum(1, True), 2), total


def a_used_potential(z, a, b):
    v, kept = torch.zeros_like(b), []
    for _ in range(5):
        u = a - (z + v[:, None]).logsumexp(2)
        v = b - (z + u[..., None]).logsumexp(1)
        kept.append(v)
    return u, v, kept[1]


def a_copy_taken_in_between(z, a, b):
    q, kept = z.exp() + 0, []
    for at in range(4):
        q /= q.sum(2, True)
        q /= q.sum(1, True)
        kept += [q * 1] if at == 1 else []
    return q, kept


def annealed(z, a, b):
    v = torch.zeros_like(b)
    for eps in (2.0, 2.0, 0.5, 0.5, 0.5):
        u = -eps * ((z + v[:, None]) / eps).logsumexp(2)
        v = -eps * ((z + u[..., None]) / eps).logsumexp(1)
    return u, v


def a_marginal_changed_in_between(z, a, b):
    p, a = z.exp(), a.detach() + 0
    for at in range(4):
        p = p / p.sum(2, True) * a.sqrt()[..., None]
        p = p / p.sum(1, True)
        if at == 1:
            a.add_(1)
    return p


@pytest.mark.parametrize(
    ("fn", "pieces"),
    [
        (a_used_sum, [4, 5]),
        (a_used_potential, [5, 5]),
        (a_copy_taken_in_between, [4, 4]),
        (annealed, [10]),
        (
            matrix(
                lambda p, a: p / p.sum(2, True) * torch.rand_like(a).ceil()[..., None], lambda p, b: p / p.sum(1, True)
            ),
            [3, 2],
        ),
        (a_marginal_changed_in_between, [4, 4]),
        (lambda z, a, b: repeat(two_steps, z.exp() / (z.exp().sum(1, True) + 1)), [6]),
        (lambda z, a, b: repeat(two_steps, (p := z.exp()) / (p.sum(1, True) + 1)), [6]),
    ],
)
def test_pieces(fn, pieces):
    assert lengths(probe(fn, *inputs())) == pieces


def test_a_loop_is_cut_by_a_collective():
    def fn(z):
        p = repeat(two_steps, z.exp(), 2)
        total = p.sum(2, keepdim=True)
        torch.distributed.all_reduce(total)
        return repeat(two_steps, p / total)

    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        assert lengths(probe(fn, normal(2, 5, 7, grad=False, device="cpu"))) == [4, 6]
    finally:
        torch.distributed.destroy_process_group()


def seen_through_an_alias(z, a, b):
    q = z.exp() + 0
    corner, kept = q[:, 0, 0], []
    for _ in range(3):
        q /= q.sum(2, True)
        kept.append(corner * 1)
        q /= q.sum(1, True)
    return q, kept


def a_marginal_that_is_part_of_the_matrix(z, a, b):
    q = z.exp().detach()
    column = q[:, :, :1]
    for _ in range(3):
        q /= q.sum(2, True) / column.sqrt()
        q /= q.sum(1, True)
    return q


def the_first_step_is_seen(z, a, b):
    first = z.exp() + 0
    alias = first[0]
    first /= first.sum(2, True)
    return repeat(two_steps, first / first.sum(1, True)), alias


def a_marginal_changed_through_a_view(z, a, b):
    p, a = z.exp(), a.detach() + 0
    for _ in range(3):
        p = p / p.sum(2, True) * a.sqrt()[..., None]
        p = p / p.sum(1, True)
        a[0].add_(1)
    return p


@pytest.mark.parametrize(
    "fn",
    [
        seen_through_an_alias,
        a_marginal_that_is_part_of_the_matrix,
        the_first_step_is_seen,
        a_marginal_changed_through_a_view,
    ],
)
def test_writes_that_can_be_seen_are_declined(fn):
    done = probe(fn, *inputs())
    assert not done.rewrites
    assert ["in place" in declined.reason for declined in done.declined] == [True]


def square(fn):
    return lambda z, a, b: fn(z[..., :5], a, b[..., :5])


LOOKALIKES = {
    "a factor along the line": square(
        matrix(lambda p, a: p / p.sum(2, True) * a[:, None], lambda p, b: p / p.sum(1, True) * b[..., None])
    ),
    "L2": matrix(lambda p, a: F.normalize(p, dim=2), lambda p, b: F.normalize(p, dim=1)),
    "a clamp from above": matrix(lambda p, a: p / p.sum(2, True).clamp(0.1, 2), lambda p, b: p / p.sum(1, True)),
    "half a step": log_matrix(lambda z, a: z - 0.5 * z.logsumexp(2, True), lambda z, b: z.log_softmax(1)),
    "alpha": log_matrix(lambda z, a: torch.sub(z, z.logsumexp(2, True), alpha=2), lambda z, b: z.log_softmax(1)),
    "potentials on the wrong axis": square(
        potentials(lambda z, v, a: -(z + v[..., None]).logsumexp(2), lambda z, u, b: -(z + u[:, None]).logsumexp(1))
    ),
    "never transposed": square(
        vectors(lambda k, v, a: a / (k * v[:, None]).sum(2), lambda k, u, b: b / (k * u[:, None]).sum(2))
    ),
    "two matrices": vectors(
        lambda k, v, a: a / (k * v[:, None]).sum(2), lambda k, u, b: b / (k.sqrt() * u[..., None]).sum(1)
    ),
    "rounded on the way": matrix(
        lambda p, a: (p / p.sum(2, True)).half().to(p.dtype), lambda p, b: (p / p.sum(1, True)).half().to(p.dtype)
    ),
}


@each(LOOKALIKES)
def test_lookalikes_are_no_loop(fn):
    assert max(lengths(probe(fn, *inputs())), default=0) <= 2


def mhc(mix, scale, bias):
    logits = mix[..., 8:].unflatten(-1, (4, 4)) * scale[2] + bias.view(4, 4)
    return repeat(two_steps, logits.softmax(-2) + 1e-3), logits


@pytest.mark.parametrize(
    ("fn", "ends"),
    [
        (lambda *given: mhc(*given)[0], "with scale, bias, softmax"),
        (mhc, "with softmax"),
        (lambda mix, s, b: repeat(two_steps, (mix.view(3, 4, 6) * s[0]).exp()), "with scale, exp"),
        (
            lambda mix, s, b: (b.view(4, 4) + mix[..., :16].view(3, 4, 4)).log_softmax(1).log_softmax(2).exp(),
            "with bias, exp",
        ),
        (lambda mix, s, b: repeat(two_steps, mix.view(3, 4, 6).softmax(0)), "[3, 4, 6]"),
    ],
)
def test_the_ends_of_a_small_loop_are_taken_in(fn, ends):
    (rewrite,) = probe(fn, normal(3, 24), normal(3), normal(16)).rewrites
    assert rewrite.detail.endswith(ends)


HALF_STEPS = {
    False: [
        lambda p, d, m: p / p.sum(d, keepdim=True),
        lambda p, d, m: p / (p.sum(d).unsqueeze(d) + 0.05) * m,
        lambda p, d, m: m / p.sum(d, keepdim=True).clamp_min(0.9) * p,
        lambda p, d, m: F.normalize(p, 1, d) / 3,
        lambda p, d, m: (p + 0).div_(p.sum(d, keepdim=True)),
    ],
    True: [
        lambda z, d, m: z.log_softmax(d),
        lambda z, d, m: z - z.logsumexp(d).unsqueeze(d) + m,
        lambda z, d, m: z - (z.logsumexp(d, keepdim=True) + 0.4),
    ],
}


@settings(max_examples=40)
@given(st.booleans(), st.lists(st.integers(2, 6), min_size=2, max_size=4), st.integers(0, 10**6))
def test_random_step_lists(log, shape, seed):
    """Runs of two alternating half-steps on two axes; some results are used, and a stray step may come between."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    torch.compiler.reset()
    plan, longest = [], 0
    for _run in range(draw.randint(1, 3)):
        pair = [(draw.choice(HALF_STEPS[log][:3]), dim) for dim in draw.sample(range(len(shape)), 2)]
        count = draw.randint(2, 9)
        plan += [(*pair[at % 2], at == count - 1 and draw.random() < 0.5) for at in range(count)]
        plan += [(draw.choice(HALF_STEPS[log]), draw.randrange(len(shape)), False)] * draw.randint(0, 1)
        longest = max(longest, count)

    def fn(z, *marginals):
        p, used = z if log else z.exp(), []
        for step, dim, is_used in plan:
            p = step(p, dim, marginals[dim])
            used += [p] * is_used
        return p + z + sum(m.sum() for m in marginals), used

    sizes = [
        [1 if axis == dim or draw.random() < 0.3 else n for axis, n in enumerate(shape)] for dim in range(len(shape))
    ]
    marginals = [normal(*size, std=0.3, grad=False).exp().requires_grad_() for size in sizes]
    found = lengths(probe(fn, normal(*shape, std=2), *marginals))
    assert sum(found) <= len(plan)
    assert max(found, default=1) >= longest - 2


def test_the_graphs_to_compile_do_not_grow_with_the_iterations():
    def loop(z, iterations):
        for _ in range(iterations):
            z = z.log_softmax(-1).log_softmax(-2)
        return z

    few, many = (probe(loop, normal(3, 4, 4), iterations).ops for iterations in (2, 100))
    assert few == many and "inductor_ext.sinkhorn_backward.default" in many
