"""The MLP's kernels, through their op."""

import random

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, DTYPES, assert_agrees, normal

from inductor_ext.kernels.launch import devices
from inductor_ext.kernels.mlp.spec import PACKINGS, Spec, Up
from inductor_ext.ops._mlp.adapters import Adapter
from inductor_ext.ops._mlp.mlp import mlp
from inductor_ext.ops._mlp.projection import Layer
from inductor_ext.ops._mlp.up import mlp_up, mlp_up_backward

BF16 = torch.bfloat16


def pair(packing, recompute=False, joined=False):
    """The op and plain PyTorch, for a gate that is not symmetric in `a` and `b`."""

    def fused(x, weight, bias, other_weight, other_bias, vectors, down, down_bias):
        formula = "a*ndtr(a)" + ("" if packing == "single" else "*(b + 1)") + ("" if vectors is None else "*v0 + v1*a")
        up = Up(x, weight, bias, other_weight, other_bias, None if vectors is None else vectors.float())
        return mlp(up, Adapter(), Layer(down, down_bias), Spec(packing, formula), recompute=recompute, joined=joined)

    def plain(x, weight, bias, other_weight, other_bias, vectors, down, down_bias):
        a, b = F.linear(x, weight, bias), 0
        if packing == "separate":
            b = F.linear(x, other_weight, other_bias)
        elif packing != "single":
            a, b = a.chunk(2, -1) if packing == "halves" else (a[:, ::2], a[:, 1::2])
        hidden = F.gelu(a) * (b + 1)
        hidden = hidden if vectors is None else hidden * vectors[0] + vectors[1] * a
        return hidden if down is None else F.linear(hidden, down, down_bias)

    return fused, plain


def tensors(packing, rows, depth, width, outputs=24, bias=False, vectors=False, **options):
    def maybe(wanted, *shape, std=1.0):
        return normal(*shape, std=std, **options) if wanted else None

    columns, separate, std = width * (1 + Spec(packing, "").packed), packing == "separate", 2 / max(depth, 1) ** 0.5
    return [
        normal(rows, depth, **options),
        *(maybe(True, columns, depth, std=std), maybe(bias, columns)),
        *(maybe(separate, columns, depth, std=std), maybe(separate and bias, columns)),
        maybe(vectors, 2, width),
        *(maybe(outputs, outputs, width, std=0.1), maybe(outputs and bias, outputs)),
    ]


@pytest.mark.parametrize("packing", PACKINGS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_packing(packing, dtype, device):
    assert_agrees(*pair(packing), *tensors(packing, 70, 40, 72, bias=True, vectors=True, dtype=dtype, device=device))


@pytest.mark.parametrize("packing", ["single", "separate"])
@pytest.mark.parametrize("bias", [False, True])
def test_more_tiles_than_programs_and_an_odd_number(packing, bias):
    rows = 300 if devices.INTERPRETED else 20000
    assert_agrees(*pair(packing), *tensors(packing, rows, 72, 520, outputs=80, bias=bias, dtype=BF16))


def laid_out(tensor, how):
    """The same values with other strides, or at an odd address."""
    if tensor is None or how == "dense":
        return tensor
    values = tensor.detach()
    if how == "transposed":
        values = values.t().contiguous().t()
    else:
        room = values.new_empty(*values.shape[:-1], 2 * values.shape[-1] + 16)
        view = {"stepped": room[..., ::2], "padded": room[..., 8:], "misaligned": room[..., 1:]}[how]
        values = view[..., : values.shape[-1]].copy_(values)
    return values.requires_grad_()


@pytest.mark.parametrize("seed", range(16 if devices.INTERPRETED else 40))
def test_random_problems(seed):
    choices = random.Random(seed)
    packing, dtype = choices.choice(PACKINGS), choices.choice([BF16, *DTYPES])
    sizes = [choices.choice(options) for options in ([5, 64, 131], [7, 64, 72], [9, 64, 136], [0, 11, 64])]
    inputs = tensors(packing, *sizes, bias=choices.random() < 0.5, vectors=choices.random() < 0.3, dtype=dtype)
    layouts = ["dense"] * 3 + ["transposed", "stepped", "padded", "misaligned"]
    inputs = [laid_out(tensor, choices.choice(layouts)) for tensor in inputs]
    assert_agrees(*pair(packing, choices.random() < 0.3, choices.random() < 0.5), *inputs)


@pytest.mark.parametrize("transposed", [False, True])
def test_weights_in_any_order_in_memory(transposed):
    """Repeated calls run one plan, though the distance between the weights changes."""
    x, fused, plain = normal(20, 16, dtype=BF16), *pair("separate")
    weights = normal(4, 16, 24, dtype=BF16).mT if transposed else normal(4, 24, 16, dtype=BF16)

    def picking(fn, first, second):
        return lambda x, weights: fn(x, weights[first], None, weights[second], *[None] * 4)

    for first, second in [(0, 1), (0, 1), (0, 3), (1, 3), (3, 2), (3, 2), (2, 0), (1, 1)]:
        assert_agrees(picking(fused, first, second), picking(plain, first, second), x, weights)


@pytest.mark.parametrize("sizes", [(0, 8, 8), (5, 0, 8), (5, 8, 0), (1, 1, 1)], ids=str)
def test_empty_and_tiny(sizes, device):
    assert_agrees(*pair("separate"), *tensors("separate", *sizes, bias=True, device=device))


def test_rows_beyond_the_edge_do_not_reach_a_sum():
    """There `b` is 0."""
    x, w, other = normal(5, 8), normal(8, 8), normal(8, 8)

    def fused(x, w, bias, other):
        return mlp(Up(x, w, bias, other), Adapter(), Layer(), Spec("separate", "a/b"), recompute=False, joined=False)

    assert_agrees(fused, lambda x, w, bias, other: F.linear(x, w, bias) / F.linear(x, other), x, w, normal(8), other)


def test_a_stride_zero_gradient_twice(device):
    inputs = tensors("halves", 9, 8, 16, dtype=BF16, device=device)
    leaves, (fused, plain) = [t for t in inputs if t is not None], pair("halves")
    loss, want = fused(*inputs).sum(), torch.autograd.grad(plain(*inputs).sum(), leaves)
    first, second = (torch.autograd.grad(loss, leaves, retain_graph=True) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert all((got - it).norm() < 2e-2 * it.norm() for got, it in zip(first, want, strict=True))


@pytest.mark.every_release
def test_opcheck(device):
    *up, down, _ = tensors("separate", 128, 8, 128, bias=True, dtype=BF16, device=device, grad=False)
    arguments = *up, None, None, None, "packing=separate; formula=a*sigmoid(a)*b", True
    torch.library.opcheck(mlp_up, arguments)
    grad, saved = normal(128, 24, dtype=BF16, device=device, grad=False), mlp_up(*arguments)[1]
    torch.library.opcheck(mlp_up_backward, (grad, down, saved, None, None, None, None, arguments[-2], True, True, 0))


@pytest.mark.parametrize(
    ("changes", "spec", "kind", "message"),
    [
        ({}, "packing=thirds; formula=a", ValueError, "one of single, separate, halves, interleaved, not 'thirds'"),
        ({}, "packing=single; formula=a*b", ValueError, "b is not one of the variables"),
        ({}, "packing=separate; formula=a*b", ValueError, "need a second weight"),
        ({}, "packing=halves; formula=a*b", ValueError, "an even number of rows, not 3"),
        (
            {"other_weight": torch.ones(5, 4)},
            "packing=separate; formula=a*b",
            ValueError,
            r"other_weight must have shape \[3, 4\]",
        ),
        ({"bias": torch.ones(4)}, "packing=single; formula=a", ValueError, r"bias must have shape \[3\]"),
        ({"vectors": torch.ones(1, 4)}, "packing=single; formula=a", ValueError, r"vectors must have shape \[1, 3\]"),
        ({"x": torch.ones(2, 4).half()}, "packing=single; formula=a", TypeError, "the dtypes must agree"),
        ({"low": torch.ones(2, 1)}, "packing=single; formula=a", ValueError, "needs both of its factors"),
        (
            {"low": torch.ones(2, 1), "expand": torch.ones(4, 1)},
            "packing=single; formula=a",
            ValueError,
            r"the right factor must have shape \[3, 1\]",
        ),
    ],
)
def test_bad_input_names_the_cause(changes, spec, kind, message):
    up = Up(torch.ones(2, 4), torch.ones(3, 4))._replace(**changes)
    with pytest.raises(kind, match=message):
        mlp_up(*(None if tensor is None else tensor.to(DEVICE) for tensor in up), spec, False)
