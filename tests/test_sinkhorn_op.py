from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import DEVICE, DTYPES, assert_agrees, normal

from inductor_ext import ops


def unrolled(x, half_steps, first_dim=-1, log=False, eps=0.0):
    dims = [first_dim, -3 - first_dim]
    for step in range(half_steps):
        dim = dims[step % 2]
        x = x.log_softmax(dim) if log else x / (x.sum(dim, keepdim=True) + eps)
    return x


def check(x, half_steps, **options):
    assert_agrees(*(partial(fn, half_steps=half_steps, **options) for fn in (ops.sinkhorn, unrolled)), x)


def start(*shape, log, std=4.0, dtype=torch.float32, device=DEVICE):
    z = normal(*shape, std=std, device=device, grad=False)
    return (z if log else z.softmax(-1) + 1e-4).to(dtype).requires_grad_()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("first_dim", [-1, -2])
@pytest.mark.parametrize("options", [{"log": True}, {"log": False}, {"log": False, "eps": 1e-2}], ids=str)
def test_variants(options, first_dim, dtype, device):
    check(start(3, 11, 4, 4, log=options["log"], std=6, dtype=dtype, device=device), 11, first_dim=first_dim, **options)


@pytest.mark.parametrize("half_steps", [0, 1, 2, 3, 4, 5, 8, 39, 200])
@pytest.mark.parametrize("log", [False, True])
def test_step_counts_on_wide_logits(half_steps, log, device):
    check(start(5, 4, 4, log=log, std=10, device=device), half_steps, log=log)


@pytest.mark.parametrize("shape", [(4, 4), (1, 3, 3), (3, 13, 13), (100, 5, 2), (2, 64, 64), (2, 3, 900), (0, 4, 4)])
@pytest.mark.parametrize("log", [False, True])
def test_sizes(shape, log, device):
    check(start(*shape, log=log, device=device), 5, log=log, eps=0.0 if log else 1e-6)


def test_more_blocks_than_resident_programs():
    check(start(100 if DEVICE == "cpu" else 9000, 16, 16, log=False), 5)


def test_a_matrix_too_large_for_the_chip():
    check(start(2, 70, 130, log=True), 6, log=True)


@given(st.integers(1, 9), st.integers(1, 9), st.integers(1, 7), st.booleans(), st.permutations(range(3)))
def test_random_shapes_and_strides(rows, columns, half_steps, log, order):
    x = start(5, rows, 2 * columns + 1, log=log, std=2).detach()
    x = x.permute(order).contiguous().permute([order.index(dim) for dim in range(3)])[..., 1::2]
    # With a side of 1 the gradient is exactly zero, and a relative error means nothing.
    fused, plain = (partial(fn, half_steps=half_steps, log=log) for fn in (ops.sinkhorn, unrolled))
    assert_agrees(lambda x: fused(x) + x, lambda x: plain(x) + x, x.requires_grad_())


def test_forbidden_pairs_and_logits_in_the_hundreds(device):
    z = normal(5, 7, 7, std=100, device=device, grad=False).masked_fill(torch.eye(7, device=device) > 0, -torch.inf)
    assert_agrees(
        lambda z: ops.sinkhorn(z, 12, log=True).exp(), lambda z: unrolled(z, 12, log=True).exp(), z.requires_grad_()
    )


def test_an_entry_that_underflows_still_counts_in_the_early_steps(device):
    """Two rows can only use the first column, so the third row's share of it falls geometrically."""
    x = torch.tensor([[1.0, 0, 0], [2, 0, 0], [3, 1, 2]], device=device).log().requires_grad_()
    assert ops.sinkhorn(x.exp(), 200)[2, 0] == 0
    assert_agrees(lambda x: ops.sinkhorn(x.exp(), 200) + x.exp(), lambda x: unrolled(x.exp(), 200) + x.exp(), x)


def test_a_zero_row_spoils_only_its_own_matrix(device):
    x = start(4, 3, 3, log=False, device=device).detach()
    x[1, 0] = 0
    check(x.requires_grad_(), 4)
    check(x, 4, eps=1e-3)


def test_a_stride_zero_gradient_twice(device):
    z = start(6, 4, 4, log=True, device=device)
    loss, want = ops.sinkhorn(z, 6, log=True).sum(), torch.autograd.grad(unrolled(z, 6, log=True).sum(), z)
    for _ in range(2):
        torch.testing.assert_close(torch.autograd.grad(loss, z, retain_graph=True), want)


@pytest.mark.parametrize("dtype", DTYPES)
def test_opcheck(dtype, device):
    x = start(2, 3, 5, 4, log=False, dtype=dtype, device=device).detach().mT
    torch.library.opcheck(torch.ops.inductor_ext.sinkhorn_backward.default, (x, x, 5, -2, False, 1e-6))
    torch.library.opcheck(torch.ops.inductor_ext.sinkhorn.default, (x.requires_grad_(), 5, -2, False, 1e-6))


@pytest.mark.parametrize(
    ("x", "options", "kind", "message"),
    [
        (torch.ones(3), {}, ValueError, "at least two dimensions"),
        (torch.ones(3, 3).long(), {}, TypeError, "not torch.int64"),
        (torch.ones(3, 3), {"half_steps": -1}, ValueError, "half_steps must not be negative"),
        (torch.ones(3, 3), {"first_dim": 0}, ValueError, "first_dim must be -1 or -2"),
        (torch.ones(3, 3), {"log": True, "eps": 1e-6}, ValueError, "log domain"),
    ],
)
def test_bad_input_names_the_cause(x, options, kind, message):
    with pytest.raises(kind, match=message):
        ops.sinkhorn(x, **{"half_steps": 2, **options})
