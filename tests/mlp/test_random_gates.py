"""Gates that nobody has listed: seeded random expressions against autograd, bare and inside an MLP."""

import random

import pytest
import torch
import torch.nn.functional as F
from support import DTYPES, FLOOR, Probe, normal, probe

CURVES = [
    *(torch.tanh, torch.sigmoid, torch.erf, torch.atan, torch.sin, torch.asinh, torch.erfc),
    *(F.gelu, F.silu, F.mish, F.softplus, F.elu, F.softsign, F.hardswish),
    lambda t: F.gelu(t, approximate="tanh"),
    lambda t: (-t.square()).exp(),
    lambda t: (1 + t * t).log(),
    lambda t: (2 + t * t).rsqrt(),
    lambda t: t / (1 + (-t).exp()),
    lambda t: t.relu().square(),
]
# In 16 bits, which side of a kink an entry falls on is a matter of rounding.
KINKS = [F.relu, F.leaky_relu, F.relu6, torch.abs, lambda t: t.clamp(-1, 2), lambda t: torch.where(t > 1, t, t * t)]
AFFINE = [lambda t: t * 1.702, lambda t: 1 - t, lambda t: t / 3 + 0.25]
JOINS = [torch.add, torch.sub, torch.mul, lambda s, t: s / (2 + t * t)]


def chain(choices, unary, depth):
    """A function of one tensor."""
    if depth == 0:
        return lambda t: t
    f, inner = choices.choice(unary), chain(choices, unary, depth - 1)
    if choices.random() < 0.6:
        return lambda t: f(inner(t))
    join, other = choices.choice(JOINS), chain(choices, unary, choices.randrange(depth))
    return lambda t: join(f(inner(t)), other(t))


@pytest.mark.parametrize("seed", range(24))
def test_random_gate(seed):
    choices, dtype = random.Random(seed), DTYPES[max(seed % 4 - 1, 0)]
    unary = CURVES + AFFINE * 2 + KINKS * (dtype == torch.float32)
    curve, f, g = choices.choice(CURVES), *(chain(choices, unary, choices.randrange(3)) for _ in range(2))

    def gate(a, b):
        return curve(f(a)) * g(b)

    def mlp(x, both, down):
        return F.linear(gate(*F.linear(x, both).chunk(2, -1)), down)

    done = probe(gate, normal(19, 24, std=2, dtype=dtype), normal(19, 24, dtype=dtype))
    assert {op for op in done.ops if not any(word in op for word in ("detach", "getitem", "opaque_copy"))} == {
        "inductor_ext.gate.default",
        "inductor_ext.gate_backward.default",
    }
    done = probe(mlp, normal(19, 16, dtype=dtype), *(normal(*s, std=0.4, dtype=dtype) for s in [(48, 16), (16, 24)]))
    assert [rewrite.detail.endswith("and the down projection") for rewrite in done.rewrites] == [True]


TAILS = {
    "gelu by hand": lambda a: a * 0.5 * (1 + torch.erf(a * 0.7071067811865476)),
    "tanh gelu by hand": lambda a: 0.5 * a * (1 + torch.tanh(0.7978845608 * (a + 0.044715 * a**3))),
    "quick gelu": lambda a: a * torch.sigmoid(1.702 * a),
    "mish": F.mish,
    "elu": F.elu,
    "hardswish": F.hardswish,
    "root of relu": lambda a: (a - 0.5).relu().sqrt(),
    "clamped": lambda a: a.clamp(-3, 3) * a.clamp(max=1),
}


@pytest.mark.parametrize("f", TAILS.values(), ids=TAILS.keys())
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_kinks_and_tails_entry_by_entry(f, dtype):
    points = [0, 1, 3, 20, 89, 200, 1e4, 1e9]
    a = normal(1, dtype=dtype).new_tensor(points + [-point for point in points])
    compiled = torch.compile(lambda a, b: f(a) * b, backend=(done := Probe()))
    results = []
    for fn, precision in ((compiled, dtype), (lambda a, b: f(a) * b, torch.float64)):
        given = [t.to(precision).requires_grad_() for t in (a.clone(), torch.full_like(a, 1.5))]
        out = fn(*given)
        results.append([t.double() for t in (out, *torch.autograd.grad(out.sum(), given))])
    torch.testing.assert_close(*results, rtol=FLOOR[dtype], atol=1e-6)
    assert done.families == ["gate"]
