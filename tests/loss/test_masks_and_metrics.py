"""Rows that the graph masks, and results that are only logged."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import FORCED, Probe, assert_agrees, each, labels, normal, probe, up
from support.losses import BACKWARD, V

from inductor_ext.kernels.loss import chunks


def inputs(dtype=torch.float32, frozen=False):
    y = labels(4, 9, classes=V)
    return normal(4, 9, 16, dtype=dtype), normal(V, 16, std=0.5, dtype=dtype, grad=not frozen), y, y % 3 > 0


def at(z, y):
    return z.gather(-1, y[..., None])[..., 0]


def log_p(x, w, y):
    return at(up(x @ w.T).log_softmax(-1), y)


def entropy(z):
    return -(z.softmax(-1) * z.log_softmax(-1)).sum(-1)


def clipped(x, w, y, mask):
    ratio, advantage = (log_p(x, w, y) + 5).exp(), y[:, :1] % 5 - 2.5
    return -(torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage) * mask).sum() / mask.sum()


MASKED = {
    "preference": lambda x, w, y, mask: F.logsigmoid((log_p(x, w, y) * mask).sum(-1).diff()).mean(),
    "a float mask, first": lambda x, w, y, mask: (0.5 * mask) * log_p(x, w, y),
    "masked_fill": lambda x, w, y, mask: log_p(x, w, y).masked_fill(~mask, 7.0),
    "where": lambda x, w, y, mask: torch.where(mask, log_p(x, w, y), y / 9),
    "two outputs": lambda x, w, y, mask: (at(z := up(x @ w.T), y) - z.logsumexp(-1)) * mask,
    "a weight after the mask": lambda x, w, y, mask: log_p(x, w, y) * mask * (y + 1),
    "a clipped policy gradient": clipped,
    "infinite where the statistics are zero": lambda x, w, y, mask: (1 - log_p(x, w, y).exp()).log() * mask,
    "a masked entropy too": lambda x, w, y, mask: (
        at((z := up(x @ w.T)).log_softmax(-1), y) * mask,
        entropy(z).detach() * mask,
    ),
    "shifted": lambda x, w, y, mask: at(up(x @ w.T)[:, :-1].log_softmax(-1), y[:, 1:]).masked_fill(~mask[:, 1:], 0),
}


@each(MASKED)
@pytest.mark.parametrize("how", ["bf16", "dynamic", "frozen"])
def test_masked_rows_are_skipped(fn, how):
    x, w, y, mask = inputs(torch.bfloat16 if how == "bf16" else torch.float32, frozen=how == "frozen")
    (rewrite,) = probe(fn, x, w, y, mask, dynamic=how == "dynamic").rewrites
    assert "masked rows skipped" in rewrite.detail


def test_masked_rows_are_never_read():
    x, w, y, mask = inputs()
    fn, poisoned = MASKED["preference"], x.detach().where(mask[..., None], math.nan).requires_grad_()
    got = torch.compile(fn, backend=Probe())(poisoned, w, y, mask)
    want = fn(x, w, y, mask)
    torch.testing.assert_close(
        (got, *torch.autograd.grad(got, (poisoned, w))), (want, *torch.autograd.grad(want, (x, w)))
    )


def edited_afterwards(x, w, y, mask):
    weights = mask.float()
    result = log_p(x, w, y).where(weights > 0, 0.0)
    return result, weights.add_(1)


@each(
    {
        "the unmasked values are used too": lambda x, w, y, mask: ((t := log_p(x, w, y)) * mask, t.detach()),
        "a learned weight": lambda x, w, y, mask: log_p(x, w, y) * (x[..., 0] * mask),
        "a mask from the result": lambda x, w, y, mask: (t := log_p(x, w, y)) * (t > -6),
        "another statistic of every row": lambda x, w, y, mask: at(z := up(x @ w.T), y) * mask + z.logsumexp(-1),
        "a mask of whole sequences' sums": lambda x, w, y, mask: log_p(x, w, y).sum(-1) * mask[:, 0],
    }
)
def test_rows_that_are_needed_after_all(fn):
    (rewrite,) = probe(fn, *inputs()).rewrites
    assert "masked" not in rewrite.detail


def test_a_mask_that_is_edited_afterwards():
    assert probe(edited_afterwards, *inputs()).families == ["logsumexp"]


def parts(x, w, y, mask):
    loss, penalty = F.cross_entropy((z := up(x @ w.T)).flatten(0, 1), y.flatten()), z.logsumexp(-1).square().mean()
    return loss + 0.01 * penalty, loss, penalty


LOGGED = {
    "the parts of a loss": parts,
    "each token's loss": lambda x, w, y, mask: ((t := -log_p(x, w, y)).mean(), t),
    "an entropy": lambda x, w, y, mask: (-at((z := up(x @ w.T)).log_softmax(-1), y).mean(), entropy(z).mean()),
    "a logsumexp": lambda x, w, y, mask: (
        F.cross_entropy((z := up(x @ w.T)).flatten(0, 1), y.flatten()),
        z.logsumexp(-1),
    ),
}


@each(LOGGED)
@pytest.mark.parametrize("how", ["bf16", "dynamic", "frozen"])
def test_a_metric_that_is_not_detached_still_has_its_gradient(fn, how):
    given = inputs(torch.bfloat16 if how == "bf16" else torch.float32, frozen=how == "frozen")
    (rewrite,) = probe(fn, *given, dynamic=how == "dynamic").rewrites
    assert "gradients in the forward" in rewrite.detail


@each(LOGGED)
def test_and_no_row_is_recomputed_while_it_is_only_logged(fn, monkeypatch):
    def of(self, active, *rest):
        self._plan.call(lambda rows: counts.append(None if rows is None else int(rows.sum())), active)
        return real(self, active, *rest)

    counts, real = [], chunks.Chunks.of
    monkeypatch.setattr(chunks.Chunks, "of", of)
    compiled = torch.compile(fn, backend=Probe())
    assert_agrees(lambda *given: compiled(*given)[0], lambda *given: fn(*given)[0], *inputs())
    assert counts[1:] == [0]


@each(
    {
        "a penalty": lambda *given: parts(*given)[1:],
        "the log-probabilities come first": lambda x, w, y, mask: (t := log_p(x, w, y), t.mean()),
        "a partition function": lambda x, w, y, mask: (
            F.cross_entropy((z := x @ w.T).flatten(0, 1), y.flatten(), reduction="sum"),
            z.logsumexp(-1).exp(),
        ),
        "a learned term": lambda x, w, y, mask: (((t := log_p(x, w, y)) + x[..., 0]).mean(), t),
        "they meet later": lambda x, w, y, mask: (t := log_p(x, w, y)).mean() + t.sum(-1).sigmoid().mean(),
    }
)
def test_what_may_well_be_trained_on_is_not_taken_for_a_metric(fn):
    (rewrite,) = probe(fn, *inputs()).rewrites
    assert "exponentials kept" in rewrite.detail


@pytest.mark.parametrize(("bonus", "way"), [(False, "exponentials kept"), (True, "recomputed")])
def test_an_entropy_for_each_token(bonus, way):
    def fn(x, w, y, mask):
        first, second = at((z := up(x @ w.T)).log_softmax(-1), y), entropy(z)
        return first + second if bonus else (first, second)

    assert way in probe(fn, *inputs()).rewrites[0].detail


@pytest.mark.parametrize("total", [torch.mean, torch.sum, lambda z: z.mean((0, 1, 2)), lambda z: z[:2].mean()])
@pytest.mark.parametrize("transform", [lambda z: z / 2, torch.tanh], ids=["affine", "curved"])
@pytest.mark.parametrize("detached", [True, False])
def test_the_mean_logit(total, transform, detached, without_kernels):
    def fn(x, w, y, mask):
        z = transform(x @ w.T)
        return F.cross_entropy(z.flatten(0, 1), y.where(mask, -100).flatten()), total(z.detach() if detached else z)

    done = probe(fn, *inputs())
    assert (done.families, done.declined) == (["logsumexp"], [])
    assert not any(op.endswith("mm.default") for op in done.ops), "the logits are still computed"
    assert BACKWARD not in done.ops or not detached


@pytest.mark.parametrize("total", [torch.sum, lambda p: p.sum(-1)])
def test_the_sum_of_a_softmax_still_requires_a_gradient(total):
    def fn(x, w, y, mask):
        return total((log_p := (x @ w.T).log_softmax(-1)).exp()), at(log_p, y)

    assert probe(fn, *inputs()).families == ["logsumexp"]


@pytest.mark.every_release
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_rows_that_a_mask_selects(reduction, rewritten):
    def fn(x, w, y, mask):
        return F.cross_entropy(x[mask] @ w.T, y[mask], reduction=reduction)

    compiled, (x, w, y, mask) = torch.compile(fn, backend=FORCED, fullgraph=True), inputs()
    for chosen in (mask, ~mask, y == y[0, 0]):
        assert_agrees(compiled, fn, x, w, y, chosen)
    assert rewritten() == ["logsumexp"]


@pytest.mark.every_release
def test_kept_rows_through_inductor_with_changing_lengths(rewritten):
    fn = MASKED["preference"]
    compiled, (x, w, y, mask) = torch.compile(fn, backend=FORCED, dynamic=True), inputs(torch.bfloat16)
    for repeats in (1, 5):
        with torch.compiler.set_stance("fail_on_recompile" if repeats > 1 else "default"):
            assert_agrees(
                compiled,
                fn,
                x.detach().repeat(1, repeats, 1).requires_grad_(),
                w,
                *(t.repeat(1, repeats) for t in (y, mask)),
            )
    assert rewritten() == ["logsumexp"]


@pytest.mark.every_release
def test_a_rows_weight_that_is_read_again_shares_no_memory_with_later_tensors(rewritten, without_kernels):
    def fn(x, w, y, class_weight, other, scale, classes):
        z = torch.einsum("...d,vd->...v", x, w * 1).clamp(-0.75, 0.75)
        losses = F.cross_entropy(z.reshape(-1, 8), y.flatten(), class_weight, reduction="none", label_smoothing=0.1)
        total = (((1 + losses.tanh()) * losses) / (1 + ((losses * 1e30).clamp(-1, 1) * losses).abs()) + 1000).mean()
        later = x @ other.T * scale.exp()
        later = later - later.amax(-1, keepdim=True)
        later = (1 + later.tanh()) * later
        return total, F.cross_entropy(later.reshape(-1, 4), classes, reduction="none").relu().sqrt().sum(), later

    x, y = normal(4, 8, 1, grad=False).permute(2, 1, 0), labels(1, 11, classes=8, ignored=0.2)[:, 1:-2]
    others = normal(8, grad=False).abs(), normal(4, 4, grad=False), normal(), labels(8, classes=4)
    assert_agrees(torch.compile(fn, backend=FORCED), fn, x, normal(8, 4), y, *others)
    assert "logsumexp" in rewritten()
