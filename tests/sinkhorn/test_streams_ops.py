"""The ops on residual streams, against autograd."""

import pytest
import torch
from support import DTYPES, assert_agrees, error, normal, up

from inductor_ext.kernels.sinkhorn.streams.spec import Combined, Spec
from inductor_ext.ops._sinkhorn.streams.autograd import combination, source


def fused(x, weight, pre, mix, branch, gates):
    dtype = str(x.dtype).removeprefix("torch.")
    spec = Spec(dtype, joint=len(weight) > 1, exact=True)
    sums, carriers = source(x, weight, [(pre.shape[1], dtype), (mix.shape[1], dtype)], spec)
    collapsed = combination(Combined(x, pre), carriers[0], spec)
    return *sums, collapsed, combination(Combined(x, mix, branch, gates), carriers[1], spec)


def plain(x, weight, pre, mix, branch, gates):
    rows = up(x).transpose(1, 2).flatten(0, 1)
    sums = torch.einsum("nsd,skd->nsk", rows, weight), rows.square().sum(-1)
    results = pre @ rows, mix @ rows + gates[:, :, None] * up(branch)[:, None]
    return (
        *(it.sum(1, keepdim=True) if len(weight) > 1 else it for it in sums),
        *(it.unflatten(0, (len(x), -1)).transpose(1, 2).to(x.dtype) for it in results),
    )


def operands(shape, features, joint, dtype, device):
    (_, streams, _, width), tokens = shape, shape[0] * shape[2]
    small = (streams if joint else 1, features, width), (tokens, 1, streams), (tokens, streams, streams)
    weight, pre, mix, gates = (normal(*it, device=device) for it in (*small, (tokens, streams)))
    x, branch = (normal(*it, dtype=dtype, device=device) for it in (shape, (tokens, width)))
    return [x, weight, pre, mix, branch, gates]


@pytest.mark.parametrize(
    ("shape", "features", "joint", "dtype"),
    [
        ((19, 4, 1, 80), 24, True, torch.bfloat16),
        ((2, 3, 5, 33), 5, False, torch.float32),
        ((1, 2, 7, 300), 8, True, torch.float16),
        ((1, 8, 1, 16), 80, False, torch.float32),
    ],
    ids=str,
)
def test_results_and_gradients(shape, features, joint, dtype, device):
    assert_agrees(fused, plain, *operands(shape, features, joint, dtype, device))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("shape", "features", "joint"),
    [((4099, 4, 1, 4096), 24, True), ((3, 4, 1000, 1001), 6, False), ((700, 8, 1, 520), 80, True)],
    ids=str,
)
def test_real_sizes(shape, features, joint, dtype):
    assert_agrees(fused, plain, *operands(shape, features, joint, dtype, "cuda"))


@pytest.mark.gpu
def test_more_entries_than_32_bits_count():
    given = operands((8, 4, 1, 4096), 24, True, torch.bfloat16, "cuda")
    many = [it if it is given[1] else it.detach().repeat(16400, *[1] * (it.ndim - 1)).requires_grad_() for it in given]
    found = []
    for inputs in (given, many):
        results = fused(*inputs)
        grads = torch.autograd.grad(results, [inputs[0], *inputs[2:]], results)
        found.append([it[-8:].detach().clone() for it in (*results, *grads)])
    assert max(map(error, *found)) < 1e-4


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_projection_of_16_bit_streams_is_good_to_fp32(dtype, device):
    given = operands((3, 2, 1, 200), 8, True, dtype, device)
    for got, want in zip(fused(*given)[:2], plain(*(it.double() for it in given)), strict=False):
        assert error(got.detach(), want.detach()) < 5e-7


@pytest.mark.parametrize("trained", [[0], [1], [2, 5], [3, 4]], ids=str)
def test_frozen_operands(trained, device):
    given = operands((3, 2, 1, 20), 8, True, torch.float32, device)
    given = [it.detach().requires_grad_(at in trained) for at, it in enumerate(given)]

    def total(fn):
        return lambda *inputs: torch.cat([it.flatten() for it in fn(*inputs)])

    assert_agrees(total(fused), total(plain), *given)


@pytest.mark.parametrize("used", range(4))
def test_one_result_alone_with_a_stride_0_gradient(used, device):
    given = operands((3, 2, 1, 20), 8, False, torch.float32, device)
    assert_agrees(lambda *inputs: fused(*inputs)[used].sum(), lambda *inputs: plain(*inputs)[used].sum(), *given)


def test_odd_strides_and_a_second_backward(device):
    given = operands((2, 3, 2, 21), 5, True, torch.float32, device)
    given = [normal(*it.shape[::-1], 2, device=device)[..., 1].permute(*range(it.ndim)[::-1]) for it in given]
    assert_agrees(fused, plain, *given)
    total = sum(it.square().sum() for it in fused(*given))
    first, second = (torch.autograd.grad(total, given, retain_graph=True) for _ in range(2))
    assert all(map(torch.equal, first, second))


@pytest.mark.parametrize(
    ("at", "change", "message"),
    [
        (0, torch.Tensor.double, "x must be float32, bfloat16 or float16"),
        (1, lambda it: it[..., 1:], "weight must have shape"),
        (3, lambda it: it[1:], "coefficients must have shape"),
        (5, lambda it: None, "a branch and its gates go together"),
    ],
)
def test_bad_operands(at, change, message):
    given = operands((3, 2, 1, 20), 8, True, torch.float32, "cpu")
    given[at] = change(given[at])
    with pytest.raises((TypeError, ValueError), match=message):
        fused(*given)
