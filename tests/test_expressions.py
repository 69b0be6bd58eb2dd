"""Each pointwise rule against autograd, in PyTorch and in Triton, and the text that carries an expression."""

import math

import pytest
import sympy
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from support import DEVICE
from torch.fx.experimental.proxy_tensor import make_fx

from inductor_ext.kernels import evaluation, expressions, runtime
from inductor_ext.kernels.evaluation import in_triton
from inductor_ext.kernels.programs import flatten, with_gradients
from inductor_ext.patterns import pointwise

U = sympy.Symbol("u")
FUNCTIONS = [
    *(torch.exp, torch.exp2, torch.expm1, torch.log, torch.log2, torch.log1p, torch.sqrt, torch.rsqrt, torch.neg),
    *(torch.tanh, torch.sigmoid, torch.erf, torch.atan, torch.asinh, torch.sin, torch.cos, torch.reciprocal),
    *(torch.abs, torch.sign, F.relu, F.leaky_relu, F.silu, F.gelu, F.selu, F.softplus, F.hardtanh, F.softsign),
    *(torch.erfc, F.mish, F.hardswish, F.hardsigmoid, F.relu6, F.softshrink, F.hardshrink),
    lambda u: F.gelu(u, approximate="tanh"),
    lambda u: F.celu(u, 0.7) + F.threshold(u, 1, -2) + torch.addcmul(u, u, u.sin(), value=2) + u.lerp(u * u, 0.3),
    lambda u: (1 + u.erf()) * u + (2 - 2 * u.tanh()) + (u.tanh() - 1) * 3,
    lambda u: torch.add(u, u * u, alpha=3) - torch.sub(1, u, alpha=2) / (2 - u),
    lambda u: u**3 + u**-2 + 2**u + u.abs() ** 1.5,
    lambda u: u.clamp(-1, 1) + u.clamp_min(0) + 2 * u.clamp_max(0),
    lambda u: u.clamp(u * u, u * 0.5 + 1) + u.clamp_min(-u) + 2 * u.clamp_max(u * u),
    lambda u: torch.maximum(u, u * u) + 3 * torch.minimum(u, -u),
    lambda u: torch.where(u >= 1, u, 2 * u) + u.masked_fill(u == 0, 4) + u * (u != 1) * (u <= 1) * (u > -1) * (u < 9),
]
POINTS = [0.0, 1e-6, 1e-3, 0.1, 0.3, 0.5, 1.0, 1.7, 3.0, 6.0, 19.0, 25.0, 95.0, math.nan, 0.25, 0.36]


def lifted(fn):
    values = {}

    def convert(given):
        if isinstance(given, torch.fx.Node):
            return values[given]
        return expressions.number(given) if isinstance(given, int | float) else given

    *nodes, output = make_fx(lambda u: fn(u))(torch.ones(2)).graph.nodes
    values[nodes[0]] = U
    for node in nodes[1:]:
        names = [argument.name for argument in node.target._schema.arguments]
        defaults = {a.name: a.default_value for a in node.target._schema.arguments if a.has_default_value()}
        given = defaults | dict(zip(names, node.args, strict=False)) | node.kwargs
        values[node] = pointwise.rule_of(node)(*(convert(given[name]) for name in names))
    return values[output.args[0]]


@triton.jit
def evaluate(points, out, PROGRAM: tl.constexpr):
    at = tl.arange(0, 32)
    results = in_triton(PROGRAM, (tl.load(points + at), tl.full((32,), 1.0, tl.float32)), False)
    tl.store(out + at, results[0])
    tl.store(out + 32 + at, results[1])


@pytest.mark.parametrize("fn", FUNCTIONS, ids=lambda fn: fn.__name__)
def test_values_and_slopes(fn):
    u = torch.tensor([*POINTS, *(-point for point in POINTS)], device=DEVICE)
    wide = u.double().requires_grad_()
    want = torch.stack([value := fn(wide), *torch.autograd.grad(value.sum(), wide)]).detach().float()
    formula = expressions.parse(expressions.text(expressions.without_cancellation(lifted(fn))))
    results = []
    for program in (flatten([formula, formula.diff(U)], [U, sympy.Symbol("unused")]), with_gradients(formula, [U])):
        by_torch = evaluation.in_torch(program, [u, torch.ones_like(u)], u)
        results += [torch.stack([result.expand(32) for result in by_torch]), torch.empty_like(want)]
        runtime.launch(evaluate, 1, u.device, u, results[-1], PROGRAM=program)
    for got in results:
        defined = want[0].isfinite()
        torch.testing.assert_close(got[0], want[0], rtol=1e-5, atol=1e-6, equal_nan=True)
        torch.testing.assert_close(got[1][defined], want[1][defined], rtol=1e-5, atol=1e-6)


def test_the_normal_cdf_for_16_bits():
    u = torch.cat([torch.linspace(-8, 8, 100_001), torch.tensor([-math.inf, -1e30, -50, 50, 1e30, math.inf])])
    (got,) = evaluation.in_torch(flatten([expressions.ndtr(U)], [U], half=True), [u], u)
    torch.testing.assert_close(got.double(), torch.special.ndtr(u.double()), rtol=2.3e-5, atol=3.1e-8)


@pytest.mark.parametrize("source", ["__import__('os')", "u.real", "[u]", "tanh(a=u)", "'u'", "u +", "u % 2"])
def test_text_is_never_run_as_python(source):
    with pytest.raises(ValueError, match=r"not allowed in an expression|not an expression"):
        expressions.parse(source)


def test_an_unknown_variable_is_named():
    with pytest.raises(ValueError, match="s0 is neither"):
        flatten([expressions.parse("u*s0")], [U])
