"""What all the direct ops share: derivatives that they lack, and arguments of the wrong type."""

import pytest
import torch
from support import DEVICE, each, labels, normal, without_codegen
from torch.autograd import forward_ad

from inductor_ext import ops

pytestmark = pytest.mark.every_release


def targets(x):
    return torch.arange(len(x), device=x.device)


CALLS = {
    "gate": lambda x, w: ops.gate(x, w),
    "the gate's operator": lambda x, w: torch.ops.inductor_ext.gate(x, w, "silu", 0.0),
    "logsumexp": ops.linear_logsumexp,
    "cross-entropy": lambda x, w: ops.linear_cross_entropy(x, w, targets(x)),
    "cross-entropy for each row": lambda x, w: ops.linear_cross_entropy(x, w, targets(x), reduction="none"),
    "sinkhorn": lambda x, w: ops.sinkhorn(x, 2, log=True, row_sums=w[0]),
}


def penalised(fn, x, w):
    loss = fn(x, w).sum()
    (slope,) = torch.autograd.grad(loss, x, create_graph=True)
    return torch.autograd.grad(loss + slope.square().sum(), x)


def dual(fn, x, w):
    with forward_ad.dual_level():
        return fn(forward_ad.make_dual(x, w), w)


def outer_tangent(fn, x, w):
    """The inner transform has no tangent for the op's inputs."""
    return torch.func.jvp(lambda x: torch.func.jvp(lambda s: fn(x, w).sum() * s, (w,), (w,))[1], (x,), (w,))


@each(CALLS)
def test_a_second_derivative_raises(fn):
    for w in (normal(6, 6), normal(6, 6, grad=False)):
        with pytest.raises(RuntimeError, match=r"second derivative|no autograd formula"):
            penalised(fn, normal(6, 6), w)
    with pytest.raises(RuntimeError, match="double backward"):
        penalised(torch.compile(fn, backend=without_codegen), normal(6, 6), normal(6, 6))


@each(CALLS)
@pytest.mark.parametrize("use", [dual, outer_tangent, lambda fn, x, w: torch.func.jacfwd(fn, 1)(x, w)])
def test_forward_mode_raises(fn, use):
    with pytest.raises(RuntimeError, match="forward-mode AD"):
        use(fn, normal(6, 6, grad=False), normal(6, 6, grad=False))


@each(CALLS)
def test_forward_mode_raises_within_a_compiled_function(fn):
    with pytest.raises(RuntimeError, match="forward-mode AD"):
        torch.compile(dual, backend="aot_eager")(fn, normal(6, 6, grad=False), normal(6, 6, grad=False))


def test_the_first_derivative_with_create_graph():
    x, w = normal(6, 6), normal(6, 6)
    got, want = (torch.autograd.grad(CALLS["cross-entropy"](x, w), (x, w), create_graph=on) for on in (True, False))
    torch.testing.assert_close(got, want, rtol=0, atol=0)


WRONG_TYPES = {
    "half_steps must be an integer, not float": lambda x, y: ops.sinkhorn(x, 4.0),
    "x must be a tensor, not list": lambda x, y: ops.sinkhorn(x.tolist(), 4),
    "row_sums must be a number, not list": lambda x, y: ops.sinkhorn(x, 4, row_sums=[1.0] * 6),
    "eps must be a number, not Tensor": lambda x, y: ops.sinkhorn(x, 4, eps=x[0]),
    "target must be a tensor, not list": lambda x, y: ops.linear_cross_entropy(x, x, y.tolist()),
    "class_weight must be a tensor or None": lambda x, y: ops.linear_cross_entropy(x, x, y, class_weight=[1.0] * 6),
    "ignore_index must be an integer": lambda x, y: ops.linear_cross_entropy(x, x, y, ignore_index=None),
    "rows must be a tensor, not list": lambda x, y: ops.linear_logsumexp(x, x, rows=[0, 1]),
    "uint8 rows could be a mask": lambda x, y: ops.linear_logsumexp(x, x, rows=(y > 2).to(torch.uint8)),
    "weight must be a tensor, not Linear": lambda x, y: ops.linear_logsumexp(x, torch.nn.Linear(6, 6, device=DEVICE)),
    "b must be a tensor, not float": lambda x, y: ops.gate(x, 2.0),
}


@pytest.mark.parametrize("message", WRONG_TYPES)
def test_an_argument_of_the_wrong_type_is_named(message):
    with pytest.raises(TypeError, match=message):
        WRONG_TYPES[message](normal(6, 6), labels(6, classes=6))
