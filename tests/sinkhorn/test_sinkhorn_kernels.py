"""Every form of the operator, on every kind of kernel, against the half-steps written out."""

from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import DEVICE, assert_agrees, each, normal, up

from inductor_ext.kernels.launch import devices
from inductor_ext.kernels.sinkhorn.large import plan as large
from inductor_ext.kernels.sinkhorn.spec import Operands, Side, Spec, fits_on_chip
from inductor_ext.kernels.specs import decode, encode
from inductor_ext.ops._sinkhorn import stored

LOG, BARE = Side(0.0), Side(1.0)
FORMS = {
    "log matrix": Spec(7, -1, True, LOG, Side(-0.5)),
    "linear matrix": Spec(6, -2, False, BARE, Side(0.5)),
    "guarded matrix": Spec(7, -2, False, Side(1.0, 0.05, adds_eps=True), Side(2.0, 1.3, clamps=True)),
    "L1 matrix": Spec(6, -1, False, Side(1.0, 1e-12, clamps=True), Side(0.5, 0.1, adds_eps=True), absolute=True),
    "potentials": Spec(6, -1, True, Side(0.3), LOG, matrix=False, factored=True),
    "scaling vectors": Spec(7, -2, False, Side(0.2, 0.01, adds_eps=True), Side(1.0, 0.7, clamps=True), False, True),
    "damped potentials": Spec(7, -2, True, Side(0.3, damping=0.9), Side(0.0, damping=0.6), False, True),
    "damped vectors": Spec(6, -1, False, Side(0.2, 0.01, adds_eps=True), Side(1.0, 0.7, False, True, 0.8), False, True),
}
# With three SMs: in one thread, in one warp, in several; streamed by a group, alone, and transposed.
SHAPES = [(40, 4, 4), (3, 5, 19), (2, 37, 53), (1, 600, 40), (4, 6, 530), (1, 3, 8300)]


def slow_if(is_slow, *values, **options):
    return pytest.param(*values, marks=[pytest.mark.slow] * is_slow, **options)


def written_out(spec, x, first, second, start):
    vectors = [None, None if start is None else start.unsqueeze(spec.dim(1))]
    sums = [None, None]
    for step in range(spec.half_steps):
        own, dim = step % 2, spec.dim(step)
        side, other, given = spec.sides[own], vectors[1 - own], (first, second)[own]
        m = spec.neutral if given is None else given.unsqueeze(dim)
        if spec.log and spec.matrix:
            x = x.log_softmax(dim) + m + side.constant
        elif spec.log:
            sums[own] = (x if other is None else x + other).logsumexp(dim, keepdim=True)
            vectors[own] = m + side.constant - side.damping * sums[own]
        else:
            terms = x if other is None else x * other
            total = sums[own] = (terms.abs() if spec.absolute else terms).sum(dim, keepdim=True)
            total = total.clamp_min(side.eps) if side.clamps else total + side.eps
            if spec.matrix:
                x = x / total * m * side.constant
            else:
                vectors[own] = m * side.constant / total**side.damping
    return x if spec.matrix else [total.squeeze(spec.dim(side)) for side, total in enumerate(sums)]


def fused(spec, *tensors, keep=True):
    if not spec.matrix:
        return stored.run(Operands(*tensors), spec, keep)[:2]
    factored = not fits_on_chip(*tensors[0].shape[-2:])
    learnt = any(marginal is not None and marginal.requires_grad for marginal in tensors[1:3])
    return stored.normalised(Operands(*tensors), spec._replace(factored=factored), keep, learnt)


def check(spec, x, first=None, second=None, start=None, then=lambda result: result, **options):
    def whole(fn, *given):
        return then(fn(spec, *given))

    assert decode(Spec, encode(spec)) == spec
    assert_agrees(partial(whole, partial(fused, **options)), partial(whole, written_out), x, first, second, start)


def problem(spec, shape, vectors, std=2.0, device=DEVICE):
    def positive(*shape, std):
        z = normal(*shape, std=std, device=device, grad=False)
        return (z if spec.log else z.exp()).requires_grad_()

    x = positive(*shape, std=std)
    if spec.absolute:
        x = (x * torch.randn_like(x).sign()).detach().requires_grad_()
    lengths = [shape[-3 - spec.dim(side)] for side in (0, 1, 1)[: vectors * (3 - spec.matrix)]]
    return x, *(positive(*shape[:-2], length, std=0.3) for length in lengths)


@pytest.mark.parametrize(
    ("fn", "shape", "vectors"),
    [
        slow_if(
            max(shape) > (8192 if given and not form.damped else 512), form, shape, given, id=f"{shape}-{given}-{name}"
        )
        for shape in SHAPES
        for given in (False, True)
        for name, form in FORMS.items()
    ],
)
def test_forms(fn, shape, vectors):
    check(fn, *problem(fn, shape, vectors))


@each(FORMS)
@pytest.mark.parametrize("shape", [(3, 5, 19), (1, 600, 40)], ids=str)
def test_forms_without_triton(fn, shape, monkeypatch):
    monkeypatch.setattr(devices, "INTERPRETED", False)
    check(fn, *problem(fn, shape, True, device="cpu"))


@pytest.mark.parametrize(
    "fn",
    [slow_if(form.damped or name in ("linear matrix", "L1 matrix"), form, id=name) for name, form in FORMS.items()],
)
@pytest.mark.parametrize("shape", [(1, 600, 150), (2, 20, 600)], ids=str)
def test_rows_too_wide_for_a_tile(fn, shape, monkeypatch):
    monkeypatch.setattr(large, "WIDEST", 128)
    monkeypatch.setattr(large, "WIDEST_TRANSPOSED", 32)
    spec = fn._replace(half_steps=fn.half_steps - 3)
    check(spec, *problem(spec, shape, True))


@settings(max_examples=40)
@given(
    st.sampled_from(list(FORMS.values())),
    st.integers(2, 19),
    st.sampled_from([-1, -2]),
    st.lists(st.integers(1, 3), max_size=3),
    st.tuples(st.integers(2, 20), st.sampled_from([2, 3, 4, 8, 12, 33, 520])).flatmap(st.permutations),
    st.booleans(),
    st.randoms(),
)
def test_random_problems_and_strides(spec, half_steps, first_dim, batch, sides, vectors, random):
    torch.manual_seed(random.randrange(1000))
    spec = spec._replace(half_steps=half_steps if max(sides) < 100 else 2 + half_steps % 4, first_dim=first_dim)
    x, *others = problem(spec, (*batch, *sides), vectors, std=1.0)
    order = random.sample(range(x.ndim), x.ndim)
    x = x.detach().permute(order).contiguous().permute([order.index(dim) for dim in range(x.ndim)])
    if random.random() < 0.3:
        x = torch.stack([x, x], -1)[..., 1]
    others = [vector.detach()[(0,) * random.randint(0, len(batch))].requires_grad_() for vector in others]
    check(spec, x.requires_grad_(), *others)


BOTH_SIZES = pytest.mark.parametrize("shape", [(5, 7, 7), (1, 520, 12)], ids=str)


@BOTH_SIZES
@pytest.mark.parametrize("form", ["log matrix", "potentials", slow_if(True, "damped potentials")])
@pytest.mark.parametrize("std", [30, 200])
def test_forbidden_pairs_and_logits_in_the_hundreds(form, shape, std):
    spec = FORMS[form]._replace(half_steps=12)
    x, *vectors = problem(spec, shape, True, std=std)
    x = x.detach().masked_fill(torch.eye(*shape[1:], device=DEVICE) > 0, -torch.inf)
    check(spec, x.requires_grad_(), *vectors)


@BOTH_SIZES
@pytest.mark.parametrize("form", ["log matrix", "potentials"])
@pytest.mark.parametrize("mass", [-80.0, -300.0])
def test_a_marginal_that_is_all_but_zero(form, shape, mass):
    x, first, second, *start = problem(FORMS[form], shape, True)
    first.data[:, 1], second.data[:, 2] = mass, mass
    check(FORMS[form], x, first, second, *start)


@BOTH_SIZES
@pytest.mark.parametrize(
    ("form", "mask"),
    [
        ("potentials", -torch.inf),
        ("potentials", -1e9),
        ("damped potentials", -torch.inf),
        slow_if(True, "damped potentials", -1e9),
        ("scaling vectors", 0.0),
        ("damped vectors", 0.0),
    ],
)
def test_masked_lines_have_sums_and_gradients(form, mask, shape):
    x, *vectors = problem(FORMS[form], shape, True, std=2.0 if mask != -1e9 else 40.0)
    for vector, lines in zip(vectors, ([0, 1], [0, 2], [0, 2, 3]), strict=True):
        vector.data[:, lines] = mask
    check(FORMS[form], x, *vectors)
    assert all(total.isfinite().all() for total in fused(FORMS[form], x, *vectors))


@BOTH_SIZES
@pytest.mark.parametrize(("damping", "shift"), [(0.5, -30.0), (0.5, 150.0), (0.99, -300.0), (1.5, 0.0)])
def test_damped_lines_whose_mass_is_far_from_their_marginal(damping, shift, shape):
    """Without damping, a line's shift would cancel."""
    spec = Spec(9, -1, True, *[Side(0.0, damping=damping)] * 2, matrix=False, factored=True)
    (x,) = problem(spec, shape, False)
    x.data[:, 1] += shift
    x.data[:, :, 2] += shift
    check(spec, x)


@BOTH_SIZES
@pytest.mark.parametrize("form", ["damped potentials", "damped vectors"])
def test_dampings_in_a_tensor(form, shape):
    spec, numbers = FORMS[form]._replace(half_steps=3), torch.tensor(FORMS[form].small_numbers, device=DEVICE)

    def from_tensor(*given):
        return fused(spec.without_small_numbers(), *given, None, None, numbers)

    assert_agrees(from_tensor, partial(written_out, spec), *problem(spec, shape, True))


@BOTH_SIZES
@pytest.mark.parametrize("form", ["potentials", "damped vectors"])
def test_the_sums_of_one_iteration(form, shape):
    spec = FORMS[form]._replace(half_steps=2)
    x, first, second, start = problem(spec, shape, True)
    check(spec, x, first, second.detach(), start)


@BOTH_SIZES
def test_a_marginal_of_zero_has_a_gradient(shape):
    x, first, second = problem(FORMS["guarded matrix"], shape, True)
    first.data[:, 1], second.data[:, 2] = 0, 0
    check(FORMS["guarded matrix"], x, first, second)


@BOTH_SIZES
@pytest.mark.parametrize("mask", [-1e9, torch.finfo().min])
def test_a_row_that_is_masked_throughout(shape, mask):
    (x,) = problem(FORMS["log matrix"], shape, False)
    x.data[:, 1] = mask
    check(FORMS["log matrix"], x)


@BOTH_SIZES
@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_entries_near_the_ends_of_the_range(shape, size):
    (x,) = problem(FORMS["linear matrix"], shape, False, std=1.0)
    spec = FORMS["linear matrix"]
    assert_agrees(lambda x: fused(spec, x * size), lambda x: written_out(spec, x * size, None, None, None), x)


@pytest.mark.parametrize(
    ("spec", "shape"),
    [
        slow_if(not spec.log and shape[1] > 512, spec, shape)
        for spec in (Spec(44, -1, True, LOG, LOG), Spec(44, -1, False, *[Side(1.0, 1e-6, adds_eps=True)] * 2))
        for shape in ((2, 2, 256), (1, 520, 2))
    ],
)
def test_vectors_that_outgrow_fp32(spec, shape):
    """Rows and columns cannot both sum to 1, so each iteration scales one side by their ratio."""
    check(spec, *problem(spec, shape, False))


@BOTH_SIZES
def test_a_row_of_zeros_stays_zero_under_a_guard(shape):
    spec = Spec(24, -1, False, *[Side(1.0, 1e-12, clamps=True)] * 2, absolute=True)
    x = problem(spec, shape, False)[0].detach()
    x[:, 3] = 0
    check(spec, x)


@BOTH_SIZES
@each(FORMS)
def test_a_nan_spoils_only_its_own_matrix(fn, shape):
    x = problem(fn, (2, *shape[1:]), False)[0].detach()
    x[0, 2, 3] = torch.nan
    check(fn, x)


def test_a_half_precision_exponential_comes_first(device):
    """Taken outside, it would underflow, and the gradient with respect to it overflow."""
    spec = FORMS["L1 matrix"]._replace(logits=True, dtype="float16")
    z = (normal(9, 5, 7, std=4, device=device, grad=False) - 14).half().requires_grad_()
    assert_agrees(partial(fused, spec), lambda z: written_out(spec, up(z).exp(), None, None, None).to(z.dtype), z)


def test_a_backward_without_a_history():
    spec = FORMS["potentials"]
    check(spec, *problem(spec, (1, 520, 12), True), keep=False)


@pytest.mark.parametrize(("dim", "shape"), [(-1, (3, 11, 4, 4)), (-2, (2, 5, 7))], ids=str)
@pytest.mark.parametrize("log", [False, True])
def test_the_neighbours_of_a_small_matrix(dim, shape, log, device):
    spec = FORMS["log matrix" if log else "guarded matrix"]
    whole = spec._replace(exp=True) if log else spec._replace(softmax=dim, offset=0.01)

    def plain(x, scale, bias):
        z = x * scale + bias
        p = written_out(spec, z if log else z.softmax(dim) + 0.01, None, None, None)
        return (p.exp() if log else p) + scale / 50  # The terms of the scale's gradient cancel fifty times over.

    inputs = (
        normal(*shape, std=3, device=device),
        normal(1, device=device)[0].detach().requires_grad_(),
        normal(*shape[dim:], device=device),
    )
    assert_agrees(lambda x, scale, bias: fused(whole, x, None, None, None, scale, bias) + scale / 50, plain, *inputs)
