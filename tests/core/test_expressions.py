"""Each pointwise rule against autograd, in PyTorch and in Triton; the rules of algebra; and formulas as text."""

import math

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from support import DEVICE, lifted

from inductor_ext.kernels.formula import evaluation
from inductor_ext.kernels.formula.algebra import as_polynomial, simplified
from inductor_ext.kernels.formula.evaluation import in_triton
from inductor_ext.kernels.formula.expr import ndtr, variable
from inductor_ext.kernels.formula.programs import flatten, operations_in, with_gradients, with_slopes
from inductor_ext.kernels.formula.syntax import parse, text

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, at infinities and NaNs in the interpreter

U = variable("u")
FUNCTIONS = [
    *(torch.exp, torch.exp2, torch.expm1, torch.log, torch.log2, torch.log1p, torch.sqrt, torch.rsqrt, torch.neg),
    *(torch.tanh, torch.sigmoid, torch.erf, torch.atan, torch.asinh, torch.sin, torch.cos, torch.reciprocal),
    *(torch.abs, torch.sign, F.relu, F.leaky_relu, F.silu, F.gelu, F.selu, F.softplus, F.hardtanh, F.softsign),
    *(torch.erfc, F.mish, F.hardswish, F.hardsigmoid, F.relu6, F.softshrink, F.hardshrink, F.logsigmoid),
    lambda u: torch.logaddexp(u, -u / 2) + torch.xlogy(u.relu(), u * u + 2) + u * u.isnan() + u.isinf(),
    lambda u: u.nan_to_num(3.0) + (u.sign().long() * math.inf).nan_to_num(1.0, 2.0, -4.0),
    lambda u: F.gelu(u, approximate="tanh"),
    lambda u: F.celu(u, 0.7) + F.threshold(u, 1, -2) + torch.addcmul(u, u, u.sin(), value=2) + u.lerp(u * u, 0.3),
    lambda u: (1 + u.erf()) * u + (2 - 2 * u.tanh()) + (u.tanh() - 1) * 3,
    lambda u: 0.5 * u * (1 + (u / math.sqrt(2)).erf()) + 30 * (u / 30).tanh() + (u * 0.5).tanh() * 2,
    lambda u: torch.add(u, u * u, alpha=3) - torch.sub(1, u, alpha=2) / (2 - u),
    lambda u: u**3 + u**-2 + 2**u + u.abs() ** 1.5 + u**0,
    lambda u: (u / 50) ** 41 + (-2) ** u.sign() + u.abs() ** u.tanh(),
    lambda u: u.clamp(-1, 1) + u.clamp_min(0) + 2 * u.clamp_max(0),
    lambda u: u.clamp(u * u, u * 0.5 + 1) + u.clamp_min(-u) + 2 * u.clamp_max(u * u),
    lambda u: torch.maximum(u, u * u) + 3 * torch.minimum(u, -u) + u.lerp(u.sin(), u.sigmoid()),
    lambda u: torch.where(u >= 1, u, 2 * u) + u.masked_fill(u == 0, 4) + u * (u != 1) * (u <= 1) * (u > -1) * (u < 9),
    lambda u: u * ((u > 0) & ~(u > 2) | (u < -5)) + u * ((u > 0) + (u > 1)) + u * ((u > 0) * (u < 3)),
    lambda u: u * ((u > 0).to(torch.uint8) - 1) + u * (u.clamp(-99, 99).to(torch.int8) * 3),
]
POINTS = [0.0, 1e-6, 1e-3, 0.1, 0.3, 0.5, 1.0, 1.7, 3.0, 6.0, 19.0, 25.0, 95.0, math.nan, 0.25, 0.36]


def formula_of(fn):
    found = lifted(lambda u: fn(u), torch.ones(2))
    return found.formula.replaced(dict.fromkeys(found.leaves, U))


@triton.jit
def evaluate(points, out, PROGRAM: tl.constexpr, SEEDED: tl.constexpr):
    at = tl.arange(0, 32)
    variables = (tl.load(points + at), tl.full((32,), 1.0, tl.float32)) if SEEDED else (tl.load(points + at),)
    results = in_triton(PROGRAM, variables, False)
    tl.store(out + at, results[0])
    tl.store(out + 32 + at, results[1])


def assert_right(fn, points, rtol, atol):
    u = torch.tensor([*points, *(-point for point in points)], device=DEVICE)
    wide = u.double().requires_grad_()
    want = torch.stack([value := fn(wide), *torch.autograd.grad(value.sum(), wide)]).detach().float()
    formula = formula_of(fn)
    assert parse(text(formula)) == formula
    for seeded, program in enumerate([with_slopes(formula, [U]), with_gradients(formula, [U])]):
        by_torch = evaluation.in_torch(program, [u, torch.ones_like(u)][: 1 + seeded], u)
        by_triton = torch.empty_like(want)
        evaluate[(1,)](u, by_triton, program, seeded)
        for got in (torch.stack([result.expand(32) for result in by_torch]), by_triton):
            defined = want[0].isfinite()
            torch.testing.assert_close(got[0], want[0], rtol=rtol, atol=atol, equal_nan=True)
            torch.testing.assert_close(got[1][defined], want[1][defined], rtol=rtol, atol=atol, equal_nan=True)


@pytest.mark.parametrize("fn", FUNCTIONS, ids=lambda fn: fn.__name__)
def test_values_and_slopes(fn):
    assert_right(fn, POINTS, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("fn", [torch.erfc, torch.asinh, F.silu, F.mish, F.softplus, torch.atan])
def test_tails_keep_their_digits(fn):
    assert_right(fn, [1e-30, 1e-9, 1e-4, 0.01, 0.2, 0.7, 1.5, 2, 3, 4, 5, 7, 9, 30, 60, 1e18], rtol=1e-5, atol=1e-37)


@pytest.mark.parametrize("fn", [torch.erfc, torch.exp, torch.cos, torch.sigmoid, torch.tanh, torch.asinh, F.gelu])
def test_a_simple_value_at_zero_is_exact(fn):
    """A logarithm or a difference may cancel it."""
    u = torch.zeros(32, device=DEVICE)
    got = torch.empty(2, 32, device=DEVICE)
    evaluate[(1,)](u, got, with_slopes(formula_of(fn), [U]), False)
    assert torch.equal(got[0], fn(u))


def test_the_normal_cdf_for_16_bits():
    u = torch.cat([torch.linspace(-8, 8, 100_001), torch.tensor([-math.inf, -1e30, -50, 50, 1e30, math.inf])])
    (got,) = evaluation.in_torch(flatten([ndtr(U)], [U], half=True), [u], u)
    torch.testing.assert_close(got.double(), torch.special.ndtr(u.double()), rtol=2.3e-5, atol=3.1e-8)


@pytest.mark.parametrize(
    "source",
    [
        *("u + 1000000000.0 - 1000000000.0", "1 - u + 1e-08", "(u - 1) * 10000", "u - (u - 1)", "u * (u * 1e+30)"),
        *("(u / (1 + u)) ** 2", "log(exp(u))", "u / u", "u * 0", "u + 0", "u * 1e+30 * 1e-30", "1.001 + tanh(u)"),
    ],
)
def test_no_rule_touches(source):
    assert text(simplified(parse(source))) == source


@pytest.mark.parametrize(
    ("source", "result"),
    [
        ("u * 1 / 1 + 2 * 3", "u + 6"),
        ("0.5 * u * (1 + erf(u / 1.4142135623730951))", "u * ndtr(u)"),
        ("u * (1 - tanh(u * 3)) / 2", "u * sigmoid(u * -6)"),
        ("tanh(u / 30) * 30", "softcap(u, 30)"),
    ],
)
def test_rules(source, result):
    assert text(simplified(parse(source))) == result


def test_a_scaled_or_capped_logit_costs_no_more_than_its_slope():
    assert operations_in(with_slopes(parse("u / 8"), [U])) == ["div"]
    assert operations_in(with_slopes(parse("tanh(u / 30) * 30"), [U])) == ["div", "tanh", "mul", "mul", "sub"]


def test_a_polynomial_never_adds_up_numbers():
    assert as_polynomial(parse("(u - s) * (2 - s) / 4"), [U]) == {(1,): parse("(2 - s) / 4"), (0,): parse("-s*(2-s)/4")}
    assert as_polynomial(parse("u + 1e9 - 1e9"), [U]) is None
    assert as_polynomial(parse("u * 1e9 + u - u * 1e9"), [U]) is None
    assert as_polynomial(parse("1 / u"), [U]) is None


@pytest.mark.parametrize("source", ["__import__('os')", "u.real", "[u]", "tanh(a=u)", "'u'", "u +", "u % 2"])
def test_text_is_never_run_as_python(source):
    with pytest.raises(ValueError, match=r"not allowed in an expression|not an expression"):
        parse(source)


def test_an_unknown_variable_is_named():
    with pytest.raises(ValueError, match="s0 is not one of the variables"):
        flatten([parse("u*s0")], [U])
