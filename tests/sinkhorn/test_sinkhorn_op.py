import math
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import DEVICE, DTYPES, assert_agrees, normal

from inductor_ext import ops
from inductor_ext.kernels.launch import devices
from inductor_ext.kernels.sinkhorn.spec import Side, Spec
from inductor_ext.kernels.specs import encode


def unrolled(x, half_steps, first_dim=-1, log=False, eps=0.0, row_sums=None, column_sums=None):
    dims = [first_dim, -3 - first_dim]
    for step in range(half_steps):
        dim = dims[step % 2]
        x = x.log_softmax(dim) if log else x / (x.sum(dim, keepdim=True) + eps)
        if row_sums is not None:
            sums = row_sums[:, None] if dim == -1 else column_sums
            x = x + sums if log else x * sums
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
    x = torch.tensor([[1.0, 0, 0], [2, 0, 0], [3, 1, 2]], device=device)
    assert ops.sinkhorn(x, 200)[2, 0] == 0
    fused, plain = (partial(fn, half_steps=200, log=True) for fn in (ops.sinkhorn, unrolled))
    assert_agrees(lambda z: fused(z).exp() + z.exp(), lambda z: plain(z).exp() + z.exp(), x.log().requires_grad_())


def test_a_gradient_that_overflows_spoils_no_other_entry():
    """Where the matrix is 0, the gradient reaches 1e60. In eager, that times 0 makes every entry NaN."""
    x, upstream = torch.tensor([[1.0, 0, 0], [2, 0, 0], [3, 1, 2]], device=DEVICE), normal(3, 3, grad=False)
    (got,) = torch.autograd.grad(ops.sinkhorn(x.requires_grad_(), 200), x, upstream)
    (want,) = torch.autograd.grad(unrolled(x.double(), 200), x, upstream.double())
    assert torch.equal(got.isfinite(), want.isfinite())
    torch.testing.assert_close(got[x > 0], want[x > 0])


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


@pytest.mark.parametrize("shape", [(3, 5, 7), (1, 520, 7)], ids=str)
@pytest.mark.parametrize("half_steps", [1, 2, 5])
@pytest.mark.parametrize(("log", "transposed"), [(False, False), (True, True)])
def test_marginals(shape, half_steps, log, transposed):
    def call(fn, x, rows):
        return fn(x, half_steps, log=log, row_sums=rows, column_sums=0.3)

    x = start(*shape, log=log, std=1).detach()
    x = x.mT.contiguous().mT if transposed else x
    rows = (torch.rand(shape[1], device=DEVICE) + 0.5).requires_grad_()
    assert_agrees(partial(call, ops.sinkhorn), partial(call, unrolled), x.requires_grad_(), rows)


@pytest.mark.parametrize("shape", [(50, 4, 4), (1, 130, 140)], ids=str)
def test_what_is_saved_does_not_grow_with_the_matrix_times_the_steps(shape):
    def saved(half_steps):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t):
            ops.sinkhorn(start(*shape, log=True), half_steps, log=True)
        return sum(sizes)

    entries, vectors = math.prod(shape), 0 if shape[1] == 4 else 2 * (sum(shape[1:]) + 48)
    assert entries <= saved(2) <= entries + 4 * vectors
    assert saved(6) - saved(2) <= 2 * vectors


@pytest.mark.parametrize("rows", [5, 520])
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.every_release
def test_the_function_compiles_whole(rows, dynamic, monkeypatch):
    monkeypatch.setattr(devices, "INTERPRETED", False)
    options = {"half_steps": 4, "eps": 1e-3, "row_sums": torch.rand(rows, device=DEVICE) + 1, "column_sums": 0.3}
    compiled = torch.compile(lambda x: ops.sinkhorn(x, **options), backend="aot_eager", fullgraph=True, dynamic=dynamic)
    x = start(2, 7, rows, log=False, std=1).detach().mT.requires_grad_()
    assert_agrees(compiled, partial(unrolled, **options), x)
    assert compiled(x).is_contiguous()


def test_a_backward_that_gets_its_input_with_other_strides():
    def offloaded(x):
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: t.mT.contiguous().mT if t.ndim == 3 else t, lambda t: t
        ):
            return ops.sinkhorn(x, 3, log=True)

    assert_agrees(offloaded, partial(unrolled, half_steps=3, log=True), start(1, 520, 7, log=True))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("factored", [False, True])
@pytest.mark.every_release
def test_opcheck(dtype, factored, device):
    x = start(1, 2, 4, 5, log=False, dtype=dtype, device=device).detach().mT
    spec = encode(Spec(2, -2, False, Side(1.0, 1e-6, adds_eps=True), Side(0.5), factored=factored))
    operands = x, None, x[0, 0, :, 0].clone(), None, None, None, None, spec, True
    results = torch.ops.inductor_ext.sinkhorn.default(*operands)
    history = results[-1] if factored else None
    torch.library.opcheck(
        torch.ops.inductor_ext.sinkhorn_backward.default,
        (*operands[:-2], results[0], results[1] if factored else None, history, None, spec, True),
    )
    torch.library.opcheck(torch.ops.inductor_ext.sinkhorn.default, (x.requires_grad_(), *operands[1:]))


@pytest.mark.parametrize(
    ("x", "options", "kind", "message"),
    [
        (torch.ones(3), {}, ValueError, "at least two dimensions"),
        (torch.ones(3, 3).long(), {}, TypeError, "not torch.int64"),
        (torch.ones(3, 3), {"half_steps": -1}, ValueError, "half_steps must not be negative"),
        (torch.ones(3, 3), {"first_dim": 0}, ValueError, "first_dim must be -1 or -2"),
        (torch.ones(3, 3), {"log": True, "eps": 1e-6}, ValueError, "log domain"),
        (torch.ones(3, 4), {"row_sums": torch.ones(4)}, ValueError, r"row_sums must broadcast to shape \[3\]"),
        (torch.ones(3, 4), {"column_sums": torch.ones(4).long()}, TypeError, "column_sums must be float32"),
    ],
)
def test_bad_input_names_the_cause(x, options, kind, message):
    with pytest.raises(kind, match=message):
        ops.sinkhorn(x, **{"half_steps": 2, **options})
