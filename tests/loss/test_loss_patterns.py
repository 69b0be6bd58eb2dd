"""The losses that people write over `x @ W.T`: each must be rewritten, take the right path, and agree with eager."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, Probe, assert_agrees, each, labels, normal, probe, up
from support.losses import BACKWARD, FORWARD, SUMS, V, head, loss, shifted
from torch.utils.checkpoint import checkpoint

from inductor_ext.kernels.launch import devices


def pick(z, y):
    return z.gather(-1, y.abs()[..., None])[..., 0]


def by_hand(z, detach=False):
    top = z.amax(-1, keepdim=True)
    top = top.detach() if detach else top
    return (z - top).exp().sum(-1).log() + top.squeeze(-1)


def mask_made_after_the_loss(x, w, b, y):
    losses = loss(x @ w.T, y, reduction="none").view(y.shape)
    mask = (torch.arange(y.shape[1], device=y.device) > 3).to(x.dtype)
    return (losses * mask).sum() / mask.sum()


def clipped_policy_gradient(x, w, b, y):
    log_p = pick(up(x @ w.T / 0.7).log_softmax(-1), y)
    ratio, advantage, mask = (log_p - log_p.detach() + 0.3 * x[..., 1].detach()).exp(), x[:, :1, 0].detach(), y >= 0
    losses = -torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
    return ((losses * mask).sum(-1) / mask.sum(-1)).mean()


def entropy_bonus(x, w, b, y):
    z = up(x @ w.T)
    entropy = z.logsumexp(-1) - (z.softmax(-1) * z).sum(-1)
    return (pick(z, y) - z.logsumexp(-1) + 0.1 * entropy).mean()


def metrics_first_and_without_grad(x, w, b, y):
    z = up(x) @ up(w).T
    with torch.no_grad():
        right, log_p = (z.argmax(-1) == y).sum(), z.log_softmax(-1)
        entropy = -(log_p.exp() * log_p).sum(-1).mean()
    return loss(z, y), right, entropy


def edited_in_place(x, w, b, y):
    z = x @ w.T
    z.div_(0.7)
    total = loss(z, y)
    alias = total
    total += 0.01 * z.logsumexp(-1).square().mean()
    return total * alias


def labels_edited_before_the_loss(x, w, b, y):
    z = x @ w.T
    y = y.clone()
    y[:, :5] = -100
    return loss(z, y)


def mask_edited_after_the_loss(x, w, b, y):
    mask = torch.ones_like(y)
    losses = loss(x @ w.T, y, reduction="none").view(y.shape)
    mask[:, :5] = 0
    return (losses * mask).sum()


def constant_edited_after_the_loss(x, w, b, y):
    losses = loss(x @ w.T, y, reduction="none")
    mask = torch.ones_like(losses)
    mask[:5] = 0
    return (losses * mask).sum()


def scaled_and_edited_behind_a_view(x, w, b, y):
    total = 2 * loss(x @ w.T, y)
    view = total[None]
    with torch.no_grad():
        total.mul_(0.5)
    return view


def focal(x, w, b, y):
    losses = up(loss(x @ w.T, y, reduction="none"))
    return ((1 - (-losses).exp()) ** 2 * losses).mean()


def indexed_by_a_counter(x, w, b, y):
    log_p = (x[0] @ w.T).log_softmax(-1)
    return -log_p[torch.arange(x.shape[1], device=x.device), y[0]].mean()


# One scalar takes the gradients, so the forward computes them: three GEMMs.
SCALAR = {
    "cross-entropy": lambda x, w, b, y: loss(x @ w.T, y),
    "causal": lambda x, w, b, y: F.cross_entropy(up(F.linear(x, w)).view(-1, V), shifted(y)),
    "sizes read from the logits": lambda x, w, b, y: F.cross_entropy((z := x @ w.T).view(-1, z.size(-1)), y.view(-1)),
    "softcap, summed": lambda x, w, b, y: loss(up(torch.tanh(F.linear(x, w, b) / 3.0) * 3.0), y, reduction="sum"),
    "softcap by products": lambda x, w, b, y: loss(4 * (up(x @ w.T) * 0.25).tanh(), y),
    "softcap by a sigmoid": lambda x, w, b, y: loss(23 * torch.sigmoid((x @ w.T + 5) / 7.5), y),
    "softcap by a root": lambda x, w, b, y: loss(15 * (z := up(x @ w.T)) * torch.rsqrt(z.square() + 225), y),
    "clamped": lambda x, w, b, y: loss((up(x) @ up(w).T).clamp(-4, 4), y),
    "learned scale and offset": lambda x, w, b, y: loss((x @ w.T * b[0].exp() + b[1]).tanh() * 3, y),
    "learned scale, frozen product": lambda x, w, b, y: loss(x.detach() @ w.detach().T * b[:1].exp(), y),
    "class weights": lambda x, w, b, y: loss(x @ w.T, y, weight=b.detach().abs()),
    "smoothing and weights": lambda x, w, b, y: loss(x @ w.T, y, weight=b.detach().abs(), label_smoothing=0.1),
    "smoothing, scaled": lambda x, w, b, y: loss((F.linear(x, w, b) / 2 + 1)[:, 1:], y[:, 1:], label_smoothing=0.3),
    "smoothing, capped": lambda x, w, b, y: loss((x @ w.T).tanh(), y, weight=b.detach().abs(), label_smoothing=0.3),
    "smoothing by hand": lambda x, w, b, y: -(0.9 * pick(p := (x @ w.T).log_softmax(-1), y) + 0.1 * p.mean(-1)).mean(),
    "another ignore_index": lambda x, w, b, y: loss(x @ w.T, y.clamp(min=0), ignore_index=0),
    "nll of log_softmax": lambda x, w, b, y: F.nll_loss(F.linear(x, w).log_softmax(-1).flatten(0, 1), y.flatten()),
    "classes in the middle": lambda x, w, b, y: F.cross_entropy((x @ w.T).mT, y),
    "nll with classes in the middle": lambda x, w, b, y: F.nll_loss((x @ w.T).log_softmax(-1).mT, y, reduction="sum"),
    "time first": lambda x, w, b, y: loss((x @ w.T).transpose(0, 1), y.T),
    "shifted by slicing": lambda x, w, b, y: loss(F.linear(x, w)[:, :-1].contiguous(), y[:, 1:]),
    "the last position": lambda x, w, b, y: F.cross_entropy(F.linear(x, w)[:, -1], y[:, -1].abs()),
    "every other row, then columns": lambda x, w, b, y: loss(F.linear(x, w, b)[:, 1::2, 3:203], y[:, 1::2] % 200),
    "every label ignored": lambda x, w, b, y: loss(x @ w.T, torch.full_like(y, -100)),
    "tied embedding": lambda x, w, b, y: loss(F.embedding(y.abs().roll(1), w) @ w.T, y),
    "result edited in place": lambda x, w, b, y: loss(x @ w.T, y).add_(b.sum()),
    "z-loss": lambda x, w, b, y: loss(z := up(x @ w.T), y) + 0.1 * z.logsumexp(-1).square().mean(),
    "z-loss on fewer rows": lambda x, w, b, y: loss(z := x @ w.T, y) + (z[:, 3:].logsumexp(-1) ** 2).sum() / 99,
    "learned token weights": lambda x, w, b, y: (loss(x @ w.T, y, reduction="none") * x[..., 0].flatten()).sum(),
    "by hand": lambda x, w, b, y: (by_hand(z := x @ w.T) - pick(z, y)).mean(),
    "a sum of booleans": lambda x, w, b, y: ((t := up(x @ w.T).logsumexp(-1)) * ((t > 0) + (t > 1))).sum(),
    "one vector": lambda x, w, b, y: F.linear(x[0, 0], w).logsumexp(0),
    "a function of the total": lambda x, w, b, y: loss(x @ w.T, y).sqrt(),
    "weight on the left": lambda x, w, b, y: F.cross_entropy((w @ x[0].T).T, y[0]),
    **{
        fn.__name__.replace("_", " "): fn
        for fn in (
            *(mask_made_after_the_loss, clipped_policy_gradient, entropy_bonus, metrics_first_and_without_grad),
            *(edited_in_place, labels_edited_before_the_loss, focal, indexed_by_a_counter),
            scaled_and_edited_behind_a_view,
        )
    },
}
# Each row has its own upstream gradient, so the backward recomputes the logits.
PER_ROW = {
    "logsumexp": lambda x, w, b, y: torch.logsumexp(x @ w.T, dim=-1),
    "bias and keepdim": lambda x, w, b, y: F.linear(x, w, b).logsumexp(2, keepdim=True),
    "bias added": lambda x, w, b, y: (b[None] + x @ w.t()).logsumexp(-1),
    "mm": lambda x, w, b, y: torch.mm(x[0], w.T.contiguous()).logsumexp(1),
    "einsum": lambda x, w, b, y: torch.einsum("btd,vd->btv", x, w).logsumexp(-1),
    "sliced rows, frozen head": lambda x, w, b, y: (x[:, 1:] @ w.detach().T).logsumexp(-1),
    "rows regrouped": lambda x, w, b, y: (x @ w.T).view(x.shape[1], x.shape[0], V).logsumexp(-1),
    "over the rows": lambda x, w, b, y: (x[0] @ w.T).logsumexp(0),
    "by hand": lambda x, w, b, y: by_hand(x @ w.T),
    "by hand, maximum detached": lambda x, w, b, y: by_hand(x @ w.T, detach=True),
    "per token": lambda x, w, b, y: loss(x @ w.T, y, reduction="none") * x[..., 0].flatten(),
    "per token, smoothed": lambda x, w, b, y: loss((x @ w.T).tanh(), y, reduction="none", label_smoothing=0.3),
    "log-probabilities and entropy": lambda x, w, b, y: (
        pick(p := (x @ w.T * b[0].exp())[:, :-1].log_softmax(-1), y[:, 1:]),
        (p.exp() * p).sum(-1),
    ),
    "the largest logit too": lambda x, w, b, y: ((z := up(x) @ up(w).T).logsumexp(-1), *z.detach().max(-1)),
    "a preference": lambda x, w, b, y: F.logsigmoid(pick((x @ w.T).log_softmax(-1), y).sum(-1).diff() / 50),
    "two sums, both returned": lambda x, w, b, y: (loss(z := x @ w.T, y), z.logsumexp(-1).square().mean()),
    "a product of two sums": lambda x, w, b, y: loss(z := x @ w.T, y) * z.logsumexp(-1).mean(),
    "weights from the losses": lambda x, w, b, y: ((t := up(x @ w.T).logsumexp(-1)) * t.detach().softmax(-1)).sum(),
    "random weights": lambda x, w, b, y: ((x @ w.T).logsumexp(-1) * (torch.rand_like(x[..., 0]) >= 0)).sum(),
    "checkpointed": lambda x, w, b, y: checkpoint(lambda x, w: loss(x @ w.T, y), x, w, use_reentrant=False),
    "mask edited after the loss": mask_edited_after_the_loss,
    "constant edited after the loss": constant_edited_after_the_loss,
}


@pytest.fixture(params=["fp32, dynamic", "bf16"])
def run(request, monkeypatch):
    """The interpreter is slow, so without a GPU only bf16 takes the kernels."""
    dynamic = request.param != "bf16"
    if dynamic:
        monkeypatch.setattr(devices, "INTERPRETED", False)
    return lambda fn: probe(fn, *head(torch.float32 if dynamic else torch.bfloat16), dynamic=dynamic)


def assert_one_op(done):
    assert (done.families, done.declined) == (["logsumexp"], [])
    assert str(done.graphs[0]).count(FORWARD) == 1
    assert not any(op.endswith("mm.default") for op in done.ops), "the logits are still computed"


@each(SCALAR)
@pytest.mark.parametrize("run", [pytest.param("fp32, dynamic", marks=pytest.mark.slow), "bf16"], indirect=True)
def test_a_scalar_loss(fn, run):
    assert_one_op(done := run(fn))
    assert BACKWARD not in done.ops


@each(PER_ROW)
def test_gradients_for_each_row(fn, run):
    assert_one_op(done := run(fn))
    assert done.ops.count(BACKWARD) == ("gradients in the forward" not in done.rewrites[0].detail)


@pytest.mark.parametrize(
    ("joined", "ops"),
    [(lambda a, b: (a + b) / 2, [SUMS] * 2), (lambda a, b: 0.3 * a + b, [SUMS] * 2), (torch.mul, [FORWARD] * 2)],
)
def test_both_directions_of_a_contrastive_loss(joined, ops, run):
    """Two losses that are added share the GEMMs of their gradients."""

    def clip(x, w, b, y):
        z = up(x[0] @ w[:23].T) * b[0].sigmoid()
        columns = torch.arange(23, device=z.device) % 19
        return joined(F.cross_entropy(z, torch.where(y[0] < 0, y[0], y[0] % 23)), F.cross_entropy(z.T, columns))

    done = run(clip)
    assert [op for op in done.ops if op in (SUMS, FORWARD, BACKWARD, "aten.mm.default")] == ops and not done.declined


def test_a_loss_is_followed_to_its_last_multiple():
    """The gradients then need no scaling, unless that goes on outside the graph."""
    done = probe(lambda x, w, b, y: 4 * loss(x @ w.T, y, reduction="sum") / (y >= 0).sum(), *head())
    (call,) = (node for node in done.graphs[0].nodes if str(node.target) == FORWARD)
    assert "* 4" in call.args[-2] and "/ t" in call.args[-2]


def test_a_square_weight_is_not_transposed_by_mistake():
    def fn(x, w):
        return [z.logsumexp(-1) for z in (x @ w, x @ w.T, F.linear(x, w), torch.einsum("td,dv->tv", x, w))]

    assert probe(fn, normal(9, 16), normal(16, 16)).families == ["logsumexp"] * 4


def product_without_grad(x, w, b, y):
    with torch.no_grad():
        z = x @ w.T
    return loss(z * b[0].exp(), y)


MIXED = {
    "another user": lambda x, w, b, y: loss(z := x @ w.T, y) + z.std(),
    "a shared softmax": lambda x, w, b, y: (t := (z := x @ w.T).logsumexp(-1, True)).sum() + (z - t)[0, 0, 0],
    "the maximum's own gradient": lambda x, w, b, y: by_hand(z := x @ w.T) + z.amax(-1),
    "two sets of targets": lambda x, w, b, y: loss(z := x @ w.T, y) + loss(z, y.roll(1)),
    "targets from the logits": lambda x, w, b, y: loss(z := x @ w.T, z.argmin(-1)) + z.logsumexp(-1).mean(),
    "detached, then scaled": lambda x, w, b, y: loss(z := x @ w.T, y) + loss(z.detach() * b[0], y),
    "two transforms": lambda x, w, b, y: loss((z := x @ w.T) / 2, y) + z.logsumexp(-1).mean(),
    "a product without a gradient": product_without_grad,
    "a sum of two products": lambda x, w, b, y: loss(x @ w.T + x.sin() @ w.cos().T, y),
    "one set of soft targets": lambda x, w, b, y: F.cross_entropy(x[0] @ w.T, b.detach().softmax(0).expand(19, V)),
}


@each(MIXED)
def test_mixed_uses_stay_right(fn, monkeypatch):
    monkeypatch.setattr(devices, "INTERPRETED", False)
    assert "logsumexp" in probe(fn, *head()).families


def test_numbers_that_change_between_calls_do_not_recompile(monkeypatch):
    def fn(x, w, y, temperature, penalty):
        z = x @ w.T / temperature
        return loss(z, y) + penalty * z.logsumexp(-1).square().mean()

    monkeypatch.setattr(devices, "INTERPRETED", False)
    done = Probe()
    compiled = torch.compile(fn, backend=done, dynamic=True, fullgraph=True)
    for rows, *numbers in ((9, 0.5, 0.1), (30, 2.5, 0.2), (17, 3.5, 0.3)):
        assert_agrees(compiled, fn, normal(rows, 8), normal(50, 8), labels(rows, classes=50), *numbers)
    assert done.families == ["logsumexp"]


def test_a_small_workspace_takes_the_recomputing_path(monkeypatch):
    monkeypatch.setattr(devices, "INTERPRETED", False)
    inputs = normal(3, 4), normal(50000, 4), labels(3, classes=50000)
    done = probe(lambda x, w, y: loss(x @ w.T, y), *inputs, workspace=128 << 20)
    assert BACKWARD in done.ops and "workspace is too small" in done.rewrites[0].detail


def test_argmax_takes_the_first_of_equals_and_any_nan():
    def fn(x, w, b):
        z = F.linear(x, w, b)
        return z.logsumexp(-1), z.argmax(-1)

    x, w = (torch.zeros(rows, 8, dtype=torch.bfloat16, device=DEVICE) for rows in (2, 600))
    compiled = torch.compile(fn, backend=(done := Probe()))
    for value, columns in ((1.0, [130, 131, 400]), (-math.inf, range(600)), (math.inf, [599]), (math.nan, [300, 500])):
        bias = torch.zeros_like(w[:, 0])
        bias[list(columns)] = value
        assert compiled(x, w, bias)[1].tolist() == [columns[0]] * 2
    assert done.families == ["logsumexp"]


def logits_edited_behind_a_view(x, w, b, y):
    z = x @ w.T
    flat = z.view(-1, V)
    z.mul_(2)
    return flat.logsumexp(-1)


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (lambda x, w, b, y: (x @ w.T).logsumexp(1), "does not run over the columns"),
        (lambda x, w, b, y: (x @ w.T).view(-1, 19).logsumexp(-1), "does not run over the columns"),
        (lambda x, w, b, y: (x @ w.T).logsumexp((1, 2)), "does not run over the columns"),
        (lambda x, w, b, y: (x @ x.mT).logsumexp(-1), "not a single matrix"),
        (lambda x, w, b, y: torch.addmm(b, x[0], w.T, beta=0).logsumexp(-1), "scaled"),
        (lambda x, w, b, y: torch.addmm(x[0, :, :1], x[0], w.T).logsumexp(-1), "one value for each column"),
        (lambda x, w, b, y: loss(x @ w.T * b, y), "differs by column and requires a gradient"),
        (lambda x, w, b, y: loss(torch.lgamma((x @ w.T).abs() + 1), y), "pass through `lgamma`"),
        (lambda x, w, b, y: (x @ w.T).log_softmax(-1) @ w, "pass through `matmul`"),
        (lambda x, w, b, y: (x @ w.T).log_softmax(-1).gather(-1, y.abs()[:1, :, None].expand(-1, -1, 2)), "every row"),
        (logits_edited_behind_a_view, "`mul_` writes in place"),
    ],
)
def test_near_misses_are_declined_with_a_reason(fn, reason):
    done = probe(fn, *head())
    assert "logsumexp" not in done.families
    assert [reason in declined.reason for declined in done.declined] == [True], done.declined


def test_a_product_of_one_entry_is_reduced_once():
    done = probe(lambda x, w: (x @ w.T).logsumexp(-1).square().mean(), normal(1, 1, 4), normal(1, 4))
    assert done.families == ["logsumexp"]
