import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from support import DEVICE, DTYPES, assert_agrees, error, labels, normal, up

from inductor_ext import ops
from inductor_ext.kernels.loss import tiling
from inductor_ext.kernels.loss.spec import Extras, Spec, Trained
from inductor_ext.kernels.specs import encode


def logits(x, w, bias=None, softcap=None):
    z = up(F.linear(x, w, bias))
    return z if softcap is None else softcap * torch.tanh(z / softcap)


def plain_logsumexp(x, w, bias=None, *, softcap=None):
    return logits(x, w, bias, softcap).logsumexp(-1)


def plain_loss(x, w, y, bias=None, *, softcap=None, class_weight=None, z_loss=0, reduction="mean", **options):
    z, y_flat = logits(x, w, bias, softcap).flatten(0, -2), y.flatten()
    weights = None if class_weight is None else class_weight.to(z.dtype)
    loss = F.cross_entropy(z, y_flat, weights, reduction=reduction, **options)
    if z_loss:
        counted = y_flat >= 0
        extra = z_loss * z.logsumexp(-1).square() * counted
        total = 1 if reduction == "sum" else (counted if weights is None else weights[y_flat[counted]]).sum()
        loss = loss + (extra if reduction == "none" else extra.sum() / total)
    return loss.view(y.shape) if loss.ndim else loss


def check_loss(*inputs, **options):
    assert_agrees(partial(ops.linear_cross_entropy, **options), partial(plain_loss, **options), *inputs)


def head(rows, depth, vocabulary, **options):
    return normal(rows, depth, **options), normal(vocabulary, depth, std=3 / max(depth, 1) ** 0.5, **options)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("softcap", [None, 3.0])
@pytest.mark.parametrize("biased", [False, True])
def test_logsumexp(dtype, softcap, biased, device):
    x, w = head(2 * 69, 72, 517, dtype=dtype, device=device)
    bias = normal(517, dtype=dtype, device=device) if biased else None
    fused, plain = (partial(fn, softcap=softcap) for fn in (ops.linear_logsumexp, plain_logsumexp))
    assert_agrees(fused, plain, x.view(2, 69, 72), w, bias)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_cross_entropy(dtype, reduction, device):
    x, w = head(38, 40, 517, dtype=dtype, device=device)
    y, bias = labels(2, 19, classes=517, ignored=0.3, device=device), normal(517, dtype=dtype, device=device)
    check_loss(x.view(2, 19, 40), w, y, bias, reduction=reduction, softcap=5.0)


@pytest.mark.parametrize(
    ("dtype", "reduction", "smoothing", "z_loss", "weighted"),
    [
        (torch.bfloat16, "mean", 0.0, 0.1, True),
        (torch.bfloat16, "sum", 0.2, 0.0, False),
        (torch.float16, "mean", 0.2, 0.1, True),
        (torch.float32, "mean", 1.0, 0.0, True),
        (torch.float32, "none", 0.2, 0.1, True),
    ],
)
def test_class_weights_smoothing_and_z_loss(dtype, reduction, smoothing, z_loss, weighted, device):
    weights = torch.rand(150, device=device) + 0.1 if weighted else None
    options = {"reduction": reduction, "label_smoothing": smoothing, "z_loss": z_loss, "class_weight": weights}
    y = labels(38, classes=150, ignored=0.3, device=device)
    check_loss(*head(38, 16, 150, dtype=dtype, device=device), y, softcap=4.0, **options)


@pytest.mark.parametrize("options", [{}, {"reduction": "none", "softcap": 5.0, "label_smoothing": 0.1}], ids=str)
def test_a_deep_head_takes_other_tiles(options):
    x, w = head(200, tiling.DEEP, 300, dtype=torch.bfloat16)
    check_loss(x, w, labels(200, classes=300, ignored=0.2), **options)
    assert_agrees(ops.linear_logsumexp, plain_logsumexp, x, w)


@pytest.mark.parametrize("by", ["mask", "numbers"])
def test_a_subset_of_rows_and_the_mean_logits(by, device):
    x, w = head(140, 16, 150, dtype=torch.bfloat16, device=device)
    y, mask = labels(2, 70, classes=150, ignored=0.3, device=device), labels(2, 70, classes=9, device=device) > 0
    rows = mask if by == "mask" else torch.tensor([[139, 3], [3, 70]], device=device)

    def fused(x, w):
        options = {"rows": rows, "softcap": 4.0, "return_mean_logits": True}
        return ops.linear_logsumexp(x, w, **options), ops.linear_cross_entropy(x, w, y, **options)

    def plain(x, w):
        z = logits(x, w, softcap=4.0)
        chosen, targets = (z[mask], y[mask]) if by == "mask" else (z.flatten(0, 1)[rows], y.flatten()[rows])
        chosen, targets = chosen.flatten(0, -2), targets.flatten()
        partition = z.logsumexp(-1) * mask if by == "mask" else chosen.logsumexp(-1).view(2, 2)
        means = chosen.detach().mean(0), chosen.detach()[targets >= 0].mean(0)
        return (partition, means[0]), (F.cross_entropy(chosen, targets), means[1])

    assert_agrees(fused, plain, x.view(2, 70, 16), w)


def test_ignored_rows_are_never_read(device):
    x, w = head(70, 16, 150, dtype=torch.bfloat16, device=device)
    y = labels(70, classes=150, ignored=0.5, device=device)
    poisoned = x.detach().masked_fill(y[:, None] < 0, math.nan).requires_grad_()
    for reduction in ("mean", "none"):
        losses = [(ops.linear_cross_entropy(t, w, y, reduction=reduction).sum(), t) for t in (x, poisoned)]
        want, got = ([loss, *torch.autograd.grad(loss, (t, w))] for loss, t in losses)
        torch.testing.assert_close(got, want, rtol=0, atol=0)


@pytest.mark.parametrize("margin", [20, 45, 100, 1e4])
def test_targets_far_from_the_largest_logit(margin):
    """The target's logit is the guess that exponentials are taken against."""
    x, w = head(9, 16, 300, dtype=torch.bfloat16)
    bias, y = torch.zeros(300, device=DEVICE), torch.tensor([5, 200, 299] * 3, device=DEVICE)
    bias[128:256], bias[299] = margin, -margin
    fused = partial(ops.linear_cross_entropy, reduction="sum")
    assert_agrees(fused, lambda x, w, y, b: F.cross_entropy(up(x) @ up(w).T + b, y, reduction="sum"), x, w, y, bias)


def test_fp16_gradients_do_not_underflow_before_the_loss_is_scaled(device):
    x, w = head(9, 16, 300, dtype=torch.float16, device=device)
    options = {"class_weight": torch.full((300,), 2.0**-24, device=device), "reduction": "sum"}
    fused, plain = (lambda *args, fn=fn: fn(*args, **options) * 2**24 for fn in (ops.linear_cross_entropy, plain_loss))
    assert_agrees(fused, plain, x, w, labels(9, classes=300, device=device))


@settings(max_examples=12)
@given(
    st.sampled_from([1, 2, 127, 129]),
    st.sampled_from([1, 8, 37, 72]),
    st.sampled_from([2, 255, 256, 257, 1030]),
    st.sampled_from(DTYPES),
    st.sampled_from(["none", "sum"]),
)
def test_ragged_sizes(rows, depth, vocabulary, dtype, reduction):
    check_loss(*head(rows, depth, vocabulary, dtype=dtype), labels(rows, classes=vocabulary), reduction=reduction)


@pytest.mark.parametrize(("dtype", "depth"), [(torch.float32, 8), (torch.bfloat16, 9), (torch.bfloat16, 8)])
def test_every_logit_can_be_picked_under_every_plan(dtype, depth):
    check_loss(*head(300, depth, 300, dtype=dtype), torch.arange(300, device=DEVICE), reduction="none")


@pytest.mark.parametrize("scale", [1, 1e3, 1e6, 1e9, 1e20])
def test_a_certain_prediction_has_no_loss_and_no_gradient(scale, device):
    """A loss a rounding below zero would turn a focal loss's fractional power into NaN."""
    x = torch.diag((torch.rand(200, device=device) + 1) * 200 * scale).bfloat16().requires_grad_()
    w, y = torch.eye(200, dtype=x.dtype, device=device), torch.arange(200, device=device)
    losses = ops.linear_cross_entropy(x, w, y, reduction="none")
    assert not losses.any()
    assert not torch.autograd.grad(losses.sum(), x)[0].any()
    assert not torch.autograd.grad(ops.linear_cross_entropy(x, w, y), x)[0].any()


@pytest.mark.parametrize("shape", [(0, 8, 10), (5, 0, 10), (5, 8, 0)])
def test_empty_dimensions(shape, device):
    assert_agrees(ops.linear_logsumexp, plain_logsumexp, *head(*shape, dtype=torch.bfloat16, device=device))


@pytest.mark.parametrize(
    "view",
    [
        lambda t: t.T.contiguous().T,
        lambda t: t.repeat_interleave(2, 0)[::2],
        lambda t: t.repeat_interleave(2, 1)[:, ::2],
        lambda t: F.pad(t, (1, 7))[:, 1:-7],
        lambda t: t[:1].expand_as(t),
    ],
    ids=["transposed", "every other row", "every other column", "misaligned", "expanded"],
)
def test_strided_inputs(view, device):
    x, w = (t.detach() for t in head(38, 40, 300, dtype=torch.bfloat16, device=device))
    y, bias = labels(76, classes=300, device=device)[::2], normal(601, dtype=x.dtype, device=device)[1::2]
    check_loss(view(x).requires_grad_(), w.requires_grad_(), y, bias)
    check_loss(x, view(w.detach()).requires_grad_(), y, bias)


@pytest.mark.parametrize("trained", [(True, False, False), (False, True, False), (False, False, True)])
def test_frozen_inputs(trained, device):
    x, w, bias = (*head(9, 16, 300, device=device), normal(300, device=device))
    x, w, bias = (t.requires_grad_(wanted) for t, wanted in zip((x, w, bias), trained, strict=True))
    check_loss(x, w, labels(9, classes=300, device=device), bias)


def test_more_row_tiles_than_one_group():
    check_loss(*head(17 * 128 + 3, 8, 520, dtype=torch.bfloat16), labels(17 * 128 + 3, classes=520), reduction="none")


def test_equal_logits_in_fp16(device):
    x, w = (torch.zeros(rows, 8, dtype=torch.float16, device=device) for rows in (2, 50000))
    loss = ops.linear_cross_entropy(x, w, labels(2, classes=50000, device=device))
    assert loss.item() == pytest.approx(math.log(50000), rel=1e-6)


def test_softcap_gives_padding_no_probability(device):
    """Every real logit is near -cap, which is also what padding would be if it were masked before the cap."""
    x, w = head(3, 8, 257, dtype=torch.bfloat16, device=device)
    got = ops.linear_logsumexp(x, w, torch.full((257,), -1e4, device=device), softcap=30.0)
    torch.testing.assert_close(got, torch.full_like(got, math.log(257) - 30))


def test_a_large_softcap_keeps_small_logits_accurate(device):
    check_loss(*head(9, 16, 70, device=device), labels(9, classes=70, device=device), softcap=1e4, reduction="none")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("ban", [-math.inf, -1e30, -3e38])
def test_whole_tiles_of_banned_tokens(ban, dtype, device):
    bias = torch.zeros(900, dtype=dtype, device=device)
    bias[:512] = bias[700:] = ban
    check_loss(*head(9, 16, 900, dtype=dtype, device=device), 512 + labels(9, classes=188, device=device), bias)


@pytest.mark.parametrize("special", [math.inf, math.nan, "all -inf", "all -200"])
def test_extreme_logits(special, device):
    x, w = head(3, 8, 300, dtype=torch.bfloat16, device=device, grad=False)
    bias = torch.full((300,), float(special[4:]) if isinstance(special, str) else 0.0, device=device)
    if not isinstance(special, str):
        bias[270] = special
    want = (x.float() @ w.float().T + bias).logsumexp(-1)
    torch.testing.assert_close(ops.linear_logsumexp(x, w, bias), want, equal_nan=True)


def test_logits_in_the_hundreds(device):
    x, w = normal(38, 40, std=30, device=device), normal(517, 40, std=0.5, device=device)
    check_loss(x, w, labels(38, classes=517, device=device))
    check_loss(
        x, w, (x @ w.T).argmax(-1).roll(1).where(labels(38, classes=4, device=device) == 0, (x @ w.T).argmax(-1))
    )


@pytest.mark.parametrize("probability", [0.99, 0.999])
def test_the_gradient_of_a_confident_target_in_bf16(probability, device):
    x, w = (
        torch.ones(1, 8, dtype=torch.bfloat16, device=device),
        torch.zeros(300, 8, dtype=torch.bfloat16, device=device),
    )
    w[5, 0] = math.log(299 * probability / (1 - probability))
    y = torch.tensor([5], device=device)
    (got,) = torch.autograd.grad(ops.linear_cross_entropy(x, w.requires_grad_(), y), w)
    (want,) = torch.autograd.grad(plain_loss(x.double(), w.double(), y), w)
    assert error(got[5], want[5]) < 2**-7


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_every_label_ignored(reduction, device):
    x, w = head(9, 16, 70, device=device)
    loss = ops.linear_cross_entropy(x, w, torch.full((9,), 3, device=device), ignore_index=3, reduction=reduction)
    assert loss.isnan() if reduction == "mean" else loss == 0
    assert all(not grad.any() for grad in torch.autograd.grad(loss, (x, w)))


@pytest.mark.parametrize("label", [70, -1, 2**32])
def test_a_label_outside_the_vocabulary_on_the_cpu(label):
    with pytest.raises(IndexError, match=f"target {label} is out of bounds for a vocabulary of 70"):
        ops.linear_cross_entropy(*head(2, 16, 70, device="cpu"), torch.tensor([3, label]))


def test_repeatable_to_the_bit_and_twice_through_one_graph(device):
    x, w = head(140, 40, 1100, dtype=torch.bfloat16, device=device)
    y = labels(140, classes=1100, device=device)
    first, second = (ops.linear_cross_entropy(x, w, y) for _ in range(2))
    runs = [[loss, *torch.autograd.grad(loss, (x, w), retain_graph=True)] for loss in (first, first, second)]
    torch.testing.assert_close(runs[1:], runs[:1] * 2, rtol=0, atol=0)


def test_autocast_with_fp32_weights(device):
    def under_autocast(fn):
        return lambda x, *rest: torch.autocast(device, torch.bfloat16, enabled=x.dtype != torch.float64)(fn)(x, *rest)

    inputs = *head(38, 40, 300, device=device), labels(38, classes=300, device=device)
    assert_agrees(
        under_autocast(ops.linear_cross_entropy), under_autocast(plain_loss), *inputs, precision=torch.bfloat16
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.every_release
def test_opcheck(dtype, device):
    x, w = head(6, 8, 21, dtype=dtype, device=device)
    bias, pick = normal(21, dtype=dtype, device=device), labels(6, classes=21, device=device)
    scalars, terms = normal(1, device=device), normal(1, 6, device=device, grad=False)
    op = torch.ops.inductor_ext.linear_statistics.default
    checks = "test_schema", "test_autograd_registration", "test_faketensor"
    torch.library.opcheck(op, (x, w, *[None] * 9, "transform=u", 1), test_utils=checks)
    spec = encode(Spec("s0*u", Extras(argmax=True, column_sums=True), "u", "float32", "t0*log_p", Trained(*[True] * 4)))
    arguments = x.view(2, 3, 8).detach(), w, bias, scalars, None, pick > 3, pick, None, None, None, terms, spec, 1
    torch.library.opcheck(op, arguments)
    tables = normal(2, 6, 6, device=device, grad=False)
    arguments = x.detach(), w.detach(), bias.detach(), None, None, None, pick, None, None, None, *tables, None, None
    backward = torch.ops.inductor_ext.linear_statistics_backward.default
    torch.library.opcheck(backward, (*arguments, "transform=u; trained.x; trained.bias", 1))


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"weight": torch.ones(8, 5)}, ValueError, r"weight \[vocabulary, hidden\], not \[3, 8\] and \[8, 5\]"),
        ({"weight": torch.ones(5, 8).half()}, TypeError, "x is torch.float32, weight is torch.float16"),
        ({"weight": torch.ones(5, 8, device="meta")}, ValueError, "weight is on meta"),
        ({"x": torch.ones(3, 8).double()}, TypeError, "not torch.float64"),
        ({"bias": torch.ones(4)}, ValueError, r"bias must have shape \[5\]"),
        ({"target": torch.ones(3)}, TypeError, "integer class indices"),
        ({"target": torch.ones(4).long()}, ValueError, r"target must have shape \[3\]"),
        ({"softcap": 0.0}, ValueError, "softcap must be positive"),
        ({"target": torch.ones(3, device="meta").long()}, ValueError, "target is on meta"),
        ({"class_weight": torch.ones(4)}, ValueError, r"class_weight must have shape \[5\]"),
        ({"class_weight": torch.ones(5, requires_grad=True)}, ValueError, "cannot require a gradient"),
        ({"label_smoothing": 1.5}, ValueError, "between 0 and 1"),
        ({"rows": torch.ones(3)}, TypeError, "boolean mask or integer row numbers"),
        ({"rows": torch.ones(4).bool()}, ValueError, r"mask of rows must have shape \[3\]"),
        ({"workspace": 1000}, ValueError, "at least 134217728 bytes"),
        ({"workspace": 1e9}, TypeError, "whole number of bytes"),
        ({"reduction": "max"}, ValueError, "'none', 'mean' or 'sum'"),
    ],
)
def test_bad_input_names_the_cause(change, kind, message):
    arguments = {"x": torch.ones(3, 8), "weight": torch.ones(5, 8), "target": torch.ones(3).long()}
    with pytest.raises(kind, match=message):
        ops.linear_cross_entropy(**arguments | change)
