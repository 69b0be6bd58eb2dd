from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support import DEVICE, DTYPES, assert_agrees, normal, ops_run_by

from inductor_ext import ops

ACTIVATIONS = {
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
    "relu": F.relu,
    "squared_relu": lambda a: F.relu(a).square(),
    "leaky_relu": partial(F.leaky_relu, negative_slope=0.2),
}
each_activation = pytest.mark.parametrize("activation", ACTIVATIONS)


def pair(activation):
    return partial(ops.gate, activation=activation, negative_slope=0.2), lambda a, b: ACTIVATIONS[activation](a) * b


def assert_absolute_bound(fused, plain, device):
    a = torch.linspace(-4, 4, 4099, device=device)
    b, dy = torch.rand_like(a) * 4 - 2, torch.rand_like(a) * 2 - 1
    got, want = [], []
    for fn, dtype, into in ((fused, torch.float32, got), (plain, torch.float64, want)):
        inputs = [t.to(dtype).requires_grad_() for t in (a.clone(), b.clone())]
        out = fn(*inputs)
        into += [out.double(), *(grad.double() for grad in torch.autograd.grad(out, inputs, dy.to(dtype)))]
    torch.testing.assert_close(got, want, rtol=0, atol=1e-5)


@each_activation
def test_fp32_is_within_1e_5_of_float64(activation, device):
    assert_absolute_bound(*pair(activation), device)


@each_activation
def test_the_lowering_is_within_1e_5_of_float64(activation):
    fused, plain = pair(activation)
    assert_absolute_bound(compiled := torch.compile(lambda a, b: fused(a, b), fullgraph=True), plain, DEVICE)
    given = normal(4099), normal(4099)
    assert ops_run_by(lambda: compiled(*given).backward(given[0].detach())) == []
    assert ops_run_by(lambda: fused(*given).backward(given[0].detach())) == ["gate", "gate_backward"]


@each_activation
@pytest.mark.parametrize("dtype", DTYPES)
def test_wide_inputs(activation, dtype, device):
    a, b = (normal(3, 19, 72, std=std, dtype=dtype, device=device) for std in (12, 1))
    assert_agrees(*pair(activation), a, b)


@each_activation
def test_kinks_tails_and_nan(activation, device):
    a = torch.tensor([0.0, -0.0, 1e-30, -1e-30, 90, -90, 1e4, -1e4, 1e9, -1e9, torch.nan], device=device)
    inputs = [a.requires_grad_(), torch.ones_like(a, requires_grad=True)]
    got, want = ([out := fn(*inputs), *torch.autograd.grad(out.sum(), inputs)] for fn in pair(activation))
    torch.testing.assert_close(got, want, equal_nan=True)


@st.composite
def views(draw, shape):
    """A permuted, stepped, offset or broadcast view."""
    order = draw(st.permutations(range(len(shape))))
    steps = [draw(st.sampled_from([1, 1, 2, 0])) for _ in shape]
    base = torch.randn([shape[dim] * max(steps[dim], 1) + 1 for dim in order], device=DEVICE)
    view = base.permute([order.index(dim) for dim in range(len(shape))])
    view = view[tuple(slice(1, None, step) if step else slice(0, 1) for step in steps)]
    return view.expand(shape).requires_grad_()


@given(st.data(), st.lists(st.sampled_from([1, 2, 3, 7, 33]), max_size=3))
def test_any_shape_and_strides(data, shape):
    assert_agrees(*pair("silu"), data.draw(views(shape)), data.draw(views(shape)))


@pytest.mark.parametrize("shape", [(0,), (4, 0, 3), (2, 2051)])
def test_empty_and_long_rows(shape, device):
    a, b = normal(*shape[:-1], 2 * shape[-1], device=device).chunk(2, -1)
    assert_agrees(*pair("gelu"), a, b)


def test_a_stride_zero_gradient_twice(device):
    a, b = normal(5, 7, device=device), normal(5, 7, device=device)
    loss, want = ops.gate(a, b).sum(), torch.autograd.grad((F.gelu(a) * b).sum(), (a, b))
    for _ in range(2):
        torch.testing.assert_close(torch.autograd.grad(loss, (a, b), retain_graph=True), want)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.every_release
def test_opcheck(dtype, device):
    a, b = normal(6, 5, dtype=dtype, device=device), normal(5, 6, dtype=dtype, device=device).detach().T
    torch.library.opcheck(torch.ops.inductor_ext.gate.default, (a, b.requires_grad_(), "gelu", 0.0))
    torch.library.opcheck(
        torch.ops.inductor_ext.gate_backward.default, (b.detach(), a.detach(), b.detach(), "silu", 0.0)
    )


@pytest.mark.parametrize(
    ("b", "activation", "kind", "message"),
    [
        (torch.ones(3), "swish", ValueError, "one of gelu, gelu_tanh, .* not 'swish'"),
        (torch.ones(4), "gelu", ValueError, r"b must have shape \[3\], not \[4\]"),
        (torch.ones(3).half(), "gelu", TypeError, "a is torch.float32, b is torch.float16"),
        (torch.ones(3, device="meta"), "gelu", ValueError, "a is on cpu, b is on meta"),
    ],
)
def test_bad_input_names_the_cause(b, activation, kind, message):
    with pytest.raises(kind, match=message):
        ops.gate(torch.ones(3), b, activation)


def test_float64_is_refused():
    with pytest.raises(TypeError, match="must be float32, bfloat16 or float16"):
        ops.gate(torch.ones(3).double(), torch.ones(3).double())
