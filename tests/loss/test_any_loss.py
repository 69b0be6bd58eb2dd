"""Losses beyond a row's six statistics, and losses that are cut up: each becomes one op, and agrees with eager."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, FORCED, Probe, assert_agrees, each, labels, normal, probe, up
from support.losses import FORWARD, SUMS, V, assert_no_logits, loss
from torch.utils.checkpoint import checkpoint

from inductor_ext.kernels.launch import devices


def batch(dtype=torch.float32):
    """A student, a teacher of another depth, and labels."""
    student = normal(4, 5, 40, dtype=dtype), normal(V, 40, std=0.4, dtype=dtype), normal(V, dtype=dtype)
    teacher = normal(4, 5, 24, dtype=dtype, grad=False), normal(V, 24, std=0.5, dtype=dtype, grad=False)
    return *student, *teacher, labels(4, 5, classes=V, ignored=0.3)


def logs(z, temperature=2.0):
    return F.log_softmax(up(z) / temperature, -1)


def kl(student, teacher, reduction="batchmean"):
    return F.kl_div(logs(student), logs(teacher), log_target=True, reduction=reduction)


def stored(tx, tw, columns=V):
    """Logits that no rule looks into."""
    return (tx @ tw.T)[..., :columns].roll(1, -1)


def several(y, count):
    """With a repeat."""
    return (y.abs()[..., None] * torch.arange(1, count + 1, device=y.device).clamp(min=2)) % V


def pick(z, y):
    return z.gather(-1, y[..., None])[..., 0]


def heat(tx):
    return tx[..., :1].abs() + 0.5


def generalised_jsd(x, w, b, tx, tw, y):
    student, teacher = logs(F.linear(x, w, b)), logs(tx @ tw.T)
    mixture = torch.logsumexp(torch.stack([student + math.log(0.7), teacher + math.log(0.3)]), dim=0)
    terms = [F.kl_div(mixture, side, reduction="none", log_target=True) for side in (teacher, student)]
    return ((0.3 * terms[0] + 0.7 * terms[1]) * (y >= 0)[..., None]).sum() / (y >= 0).sum()


def teacher_without_grad_after_the_hard_loss(x, w, b, tx, tw, y):
    hard = loss(up(z := x @ w.T), y)
    with torch.no_grad():
        teacher = (x @ w.flip(1).T) @ tw @ tw.T / 9
    return 0.5 * hard + 2 * kl(z[:, :-1], teacher[:, :-1])


def parts_logged(x, w, b, tx, tw, y):
    soft, hard = kl(z := x @ w.T, tx @ tw.T), loss(up(z), y)
    return soft + hard, soft.detach(), hard.detach(), (up(z).argmax(-1) >= 0).sum()


def sigmoid_contrastive(x, w, b, tx, tw, y):
    z = up(x.flatten(0, 1) @ w[:20].T) * b[0].exp() + b[1]
    return -F.logsigmoid((2 * torch.eye(20, device=z.device) - 1) * z).sum() / 20


def supervised_contrastive(x, w, b, tx, tw, y):
    z, classes = up(x.flatten(0, 1) @ w[:20].T), (y.flatten() % 3 << 40) + 1
    others, alike = 1 - torch.eye(20, device=z.device), (classes[:, None] == classes).to(z.dtype)
    z = z - z.max(1, keepdim=True).values.detach()
    log_p = z - ((z.exp() * others).sum(1, keepdim=True)).log()
    return -((alike * others * log_p).sum(1) / (alike * others).sum(1).clamp(min=1)).mean()


def top_k_renormalised(x, w, b, tx, tw, y):
    teacher = up(tx[..., :6]).softmax(-1)
    return F.kl_div(up(x @ w.T).gather(-1, several(y, 6)).log_softmax(-1), teacher, reduction="batchmean")


def distilled_in_chunks(x, w, b, tx, tw, y):
    return sum(kl(own @ w.T, its @ tw.T, "sum") for own, its in zip(x.chunk(2, 1), tx.chunk(2, 1), strict=True))


# The forward computes their gradients.
SCALAR = {
    "forward KL": lambda x, w, b, tx, tw, y: kl(x @ w.T, tx @ tw.T),
    "reverse KL": lambda x, w, b, tx, tw, y: kl(tx @ tw.T, F.linear(x, w, b)),
    "KL of probabilities": lambda x, w, b, tx, tw, y: F.kl_div(logs(x @ w.T), logs(tx @ tw.T).exp(), reduction="sum"),
    "both heads trained": lambda x, w, b, tx, tw, y: kl(x @ w.T, F.linear(x[..., :16], w[:, 8:24], b)),
    "masked rows": lambda x, w, b, tx, tw, y: (kl(x @ w.T, tx @ tw.T, "none").sum(-1) * (y >= 0)).mean(),
    "a wider teacher": lambda x, w, b, tx, tw, y: kl((x @ w.T)[..., :200], (tx @ tw.T)[..., :200]),
    "a longer teacher": lambda x, w, b, tx, tw, y: kl((x @ w.T)[:, :3], (tx @ tw.T)[:, 2:]),
    "a learned temperature": lambda x, w, b, tx, tw, y: kl(x @ w.T * b[0].exp(), tx @ tw.T * b[0].exp()),
    "an adapted student": lambda x, w, b, tx, tw, y: kl(x @ w.detach().T + x[..., :4] @ w[:, 4:8].T * 2, tx @ tw.T),
    "stored logits": lambda x, w, b, tx, tw, y: kl((x @ w.T)[:, 1:], stored(tx, tw)[:, :-1]),
    "soft targets": lambda x, w, b, tx, tw, y: F.cross_entropy(
        up(x @ w.T).mT, up(stored(tx, tw)).sigmoid().mT, label_smoothing=0.1
    ),
    "stored top k": lambda x, w, b, tx, tw, y: -(tx[..., :5] * logs(x @ w.T).gather(-1, several(y, 5))).sum(-1).mean(),
    "mixup": lambda x, w, b, tx, tw, y: 0.3 * loss(z := up(x @ w.T), y) + loss(z, y.roll(1), label_smoothing=0.1),
    "two temperatures": lambda x, w, b, tx, tw, y: loss((z := up(x @ w.T)) / 2, y) + z.logsumexp(-1).square().mean(),
    "a learned temperature for each token": lambda x, w, b, tx, tw, y: loss(up(x @ w.T) / heat(x), y),
    "an entropy with an epsilon": lambda x, w, b, tx, tw, y: ((p := up(x @ w.T).softmax(-1)) * (p + 1e-6).log()).sum(),
    "a penalty on the logits": lambda x, w, b, tx, tw, y: loss(z := up(x @ w.T), y) + z.square().mean(),
    "binary targets": lambda x, w, b, tx, tw, y: F.binary_cross_entropy_with_logits(
        z := up(F.linear(x, w, b)), (stored(tx, tw) > 2).to(z.dtype)
    ),
    "weighted binary targets": lambda x, w, b, tx, tw, y: F.binary_cross_entropy_with_logits(
        up(x @ w.T), up(stored(tx, tw)).sigmoid(), up(heat(tx)), reduction="sum", pos_weight=up(tw[:, 0].abs())
    ),
    **{
        fn.__name__.replace("_", " "): fn
        for fn in (
            *(generalised_jsd, teacher_without_grad_after_the_hard_loss, parts_logged, sigmoid_contrastive),
            *(supervised_contrastive, top_k_renormalised, distilled_in_chunks),
        )
    },
}
# The backward calls the op again.
RECOMPUTED = {
    "for each token": lambda x, w, b, tx, tw, y: kl(x @ w.T, tx @ tw.T, "none").sum(-1),
    "parts returned": lambda x, w, b, tx, tw, y: ((s := kl(z := x @ w.T, tx @ tw.T)) + (h := loss(up(z), y)), s, h),
    "picks returned": lambda x, w, b, tx, tw, y: logs(x @ w.T)[:, 1:].gather(-1, several(y, 3)[:, :-1]),
    "checkpointed": lambda x, w, b, tx, tw, y: checkpoint(lambda x: kl(x @ w.T, tx @ tw.T), x, use_reentrant=False),
}


def by_sequence(x, w, b, tx, tw, y):
    return torch.stack([pick(logs(z), targets) for z, targets in zip(x @ w.T, y.abs(), strict=True)])


def hidden_chunks(x, w, b, tx, tw, y):
    total = 0
    for own, targets in zip(x.chunk(3, 1), y.chunk(3, 1), strict=True):
        total = total + loss(up(F.linear(own, w, b)), targets, reduction="sum")
    return total / (y >= 0).sum()


def concatenated_losses(x, w, b, tx, tw, y):
    pairs = zip(x.flatten(0, 1).split(8), y.flatten().split(8), strict=True)
    return torch.cat([loss(up(own @ w.T), targets, reduction="none") for own, targets in pairs]).mean()


def preference_with_nll(guarded):
    def fn(x, w, b, tx, tw, y):
        z, y = up(x @ w.T)[:, :-1], y[:, 1:]
        good, bad = (pick(z.log_softmax(-1), guarded(y)) * (y != -100)).sum(-1).chunk(2)
        return loss(z[:2], y[:2]) - F.logsigmoid(0.1 * (good - bad)).mean()

    return fn


def banned(x, w, b):
    return logs(F.linear(x, w, b.detach().masked_fill(b < 0, -math.inf)))


def without_the_diagonal(mask):
    def fn(x, w, b, tx, tw, y):
        at = torch.arange(20, device=x.device)
        return F.cross_entropy(mask(up(x.flatten(0, 1) @ w[:20].T), at), (at + 7) % 20)

    return fn


# The six statistics are enough.
STATISTICS = {
    "a temperature for each token": lambda x, w, b, tx, tw, y: pick(logs(up(x @ w.T) / heat(tx)), y.abs()),
    "the same, shifted": lambda x, w, b, tx, tw, y: loss(up(x @ w.T)[:, :-1] / heat(tx)[:, 1:], y[:, 1:]),
    "the same, recomputed": lambda x, w, b, tx, tw, y: (up(x @ w.T) * b[0] / heat(tx) * tw[:, 0]).logsumexp(-1),
    "banned tokens": lambda x, w, b, tx, tw, y: up(x @ w.T).masked_fill(tw[:, 0] > 0, -math.inf).logsumexp(-1).mean(),
    "addmm": lambda x, w, b, tx, tw, y: loss(torch.addmm(b, x.flatten(0, 1), w.T, alpha=0.5, beta=-3), y),
    "a clamped entropy": lambda x, w, b, tx, tw, y: ((p := banned(x, w, b)).exp() * p.clamp(min=-1e30)).sum(-1).mean(),
    "xlogy": lambda x, w, b, tx, tw, y: torch.xlogy(p := banned(x, w, b).exp(), p).sum(-1).detach(),
    "nan_to_num": lambda x, w, b, tx, tw, y: ((p := banned(x, w, b).detach()).exp() * p).nan_to_num().sum(-1),
    "a mask by index": without_the_diagonal(lambda z, at: z.masked_fill(at[:, None] == at, -math.inf)),
    "an identity": without_the_diagonal(lambda z, at: z - torch.eye(20, device=z.device) * 1e9),
    "an identity in each sequence": lambda x, w, b, tx, tw, y: loss(up(x @ w.T) - torch.eye(5, V, device=x.device), y),
    "chunks of the logits": lambda x, w, b, tx, tw, y: torch.stack(
        [loss(up(z), t, reduction="sum") for z, t in zip((x @ w.T).chunk(3, 1), y.chunk(3, 1), strict=True)]
    ).sum(),
    "by sequence": by_sequence,
    "chunks of the hidden states": hidden_chunks,
    "concatenated losses": concatenated_losses,
    "a preference, by where": preference_with_nll(lambda y: torch.where(y != -100, y, 0)),
    "a preference, by masked_fill": preference_with_nll(lambda y: y.masked_fill(y < 0, 0)),
    "a preference, by clamp": preference_with_nll(lambda y: y.clamp(min=0)),
}


@pytest.fixture(params=[pytest.param("fp32, dynamic", marks=pytest.mark.slow), "bf16"])
def run(request, monkeypatch):
    """The interpreter is slow, so without a GPU only bf16 takes the kernels."""
    dynamic = request.param != "bf16"
    if dynamic:
        monkeypatch.setattr(devices, "INTERPRETED", False)
    return lambda fn: probe(fn, *batch(torch.float32 if dynamic else torch.bfloat16), dynamic=dynamic)


def assert_one(op, done, calls=1):
    assert done.families.count("logsumexp") == 1 and not done.declined, (done.rewrites, done.declined)
    nodes = [node for graph in done.graphs for node in graph.nodes if str(node.target) in (SUMS, FORWARD)]
    # Inductor does not run an op for the sake of its result's size.
    read = [it for it in nodes if any("sym_size" not in use.name for result in it.users for use in result.users)]
    assert [str(node.target) for node in read] == [op] * calls, done.rewrites


@each(SCALAR)
def test_a_scalar_loss(fn, run):
    assert_one(SUMS, done := run(fn))
    assert "gradients in the forward" in done.rewrites[0].detail


@each(RECOMPUTED)
def test_gradients_that_come_later(fn, run):
    assert_one(SUMS, done := run(fn), calls=2)
    assert_no_logits(done, 20 * V)


@each(STATISTICS)
def test_the_faster_op_is_taken_where_it_is_enough(fn, run):
    assert_one(FORWARD, done := run(fn))
    assert not any(op.endswith("mm.default") for op in done.ops)


@pytest.mark.usefixtures("without_kernels")
class TestMatching:
    @pytest.mark.parametrize(
        "name",
        [
            "forward KL",
            "both heads trained",
            "a longer teacher",
            "generalised jsd",
            "stored top k",
            "distilled in chunks",
        ],
    )
    def test_nothing_of_the_logits_size_is_left(self, name):
        assert_no_logits(probe(SCALAR[name], *batch()), 20 * V)

    @pytest.mark.parametrize("name", ["masked rows", "generalised jsd"])
    def test_masked_rows_are_skipped(self, name):
        assert "masked rows skipped" in probe(SCALAR[name], *batch()).rewrites[0].detail

    def test_a_teacher_that_is_read_elsewhere_is_computed_once(self):
        done = probe(lambda x, w, b, tx, tw, y: (kl(x @ w.T, z := tx @ tw.T), z.median()), *batch())
        assert "in memory" in done.rewrites[0].detail and done.ops.count("aten.mm.default") == 1

    def test_the_student_leads_without_gradients_too(self):
        with torch.no_grad():
            done = probe(lambda x, w, b, tx, tw, y: loss(z := x @ w.T, y) + kl(z, tx @ tw.T), *batch())
        assert_one(SUMS, done)
        assert "aten.mm.default" not in done.ops

    def test_soft_targets_with_class_weights(self):
        def fn(x, w, b, tx, tw, y):
            return F.cross_entropy(x[0] @ w.T, stored(tx, tw)[1].sigmoid(), b.detach().abs(), reduction="none")

        assert_one(SUMS, probe(fn, *batch()), calls=2)

    @pytest.mark.parametrize("name", ["forward KL", "reverse KL"])
    def test_the_trained_head_leads(self, name):
        assert "row sums of float32[4, 5, 40]" in probe(SCALAR[name], *batch()).rewrites[0].detail

    def test_returned_logits_are_written(self):
        done = probe(lambda x, w, b, tx, tw, y: (kl(z := x @ w.T / 3, tx @ tw.T), z), *batch())
        assert_one(SUMS, done)
        assert "logits written" in done.rewrites[0].detail

    def test_returned_logits_keep_a_detach_within_their_formula(self):
        done = probe(lambda x, w, b, tx, tw, y: (kl(z := (u := x @ w.T).detach() * u.tanh(), tx @ tw.T), z), *batch())
        assert not done.rewrites and done.declined

    def test_a_teacher_may_be_edited_before_a_backward_that_computes_it_again(self):
        x, w, b, tx, tw, y = batch()
        fn = RECOMPUTED["for each token"]
        want = torch.autograd.grad(fn(x, w, b, tx, tw, y).sum(), (x, w))
        losses = torch.compile(fn, backend=(done := Probe()))(x, w, b, tx, tw, y)
        tx.zero_(), tw.zero_()
        torch.testing.assert_close(torch.autograd.grad(losses.sum(), (x, w)), want)
        assert_one(SUMS, done, calls=2)

    def test_a_second_head_that_is_edited_without_grad_keeps_its_gradient(self):
        def fn(x, w, b, tx, tw, y):
            other = tx @ w[:, :24].T
            with torch.no_grad():
                other.mul_(0.5)
            return kl(x @ w.T, other)

        done = probe(fn, *batch())
        assert not done.rewrites and done.declined

    def test_fp16_waits_for_the_loss_scale(self):
        def scaled(*inputs):
            return kl(inputs[0] @ inputs[1].T, inputs[3] @ inputs[4].T) * 1e-3

        done = probe(scaled, *batch(torch.float16))
        assert_one(SUMS, done, calls=2)

    @pytest.mark.parametrize(
        "other",
        [
            lambda y: y.abs(),
            lambda y: y.clamp(min=1),
            lambda y: torch.where(y > 9, y, 0),
            lambda y: y.flip(0).clamp(min=0),
        ],
    )
    def test_targets_that_may_differ_are_not_merged(self, other):
        assert_one(
            SUMS, probe(lambda x, w, b, tx, tw, y: loss(z := x @ w.T, y) + pick(logs(z, 1), other(y)).mean(), *batch())
        )

    def test_labels_that_are_edited_between_two_uses_are_not_merged(self):
        def fn(x, w, b, tx, tw, y):
            other = y.clone()
            other[:, 1:] = 5
            return loss(z := x @ w.T, y) + loss(z, other)

        assert_one(SUMS, probe(fn, *batch()))

    def test_pieces_that_overlap_or_leave_rows_out_are_not_joined(self):
        for cuts in ((slice(0, 3), slice(2, 4)), (slice(0, 1), slice(3, 4))):
            torch.compiler.reset()
            done = probe(lambda x, w, b, tx, tw, y, cuts=cuts: sum(loss(x[at] @ w.T, y[at]) for at in cuts), *batch())
            assert done.families == ["logsumexp"] * 2

    @pytest.mark.parametrize(
        ("fn", "reason"),
        [
            (lambda x, w, b, tx, tw, y: (x @ w.T).softmax(-1), "is returned"),
            (lambda x, w, b, tx, tw, y: (x @ w.T).softmax(-1).cumsum(-1).sum(), "`cumsum`"),
            (lambda x, w, b, tx, tw, y: (x @ w.T).topk(5).values.softmax(-1), "`topk`"),
            (lambda x, w, b, tx, tw, y: loss(torch.cat([x @ w.T, x], -1), y), "`cat`"),
            (lambda x, w, b, tx, tw, y: kl(x @ w.T, (x @ w.T).roll(1, -1).detach() * b), "requires a gradient"),
        ],
    )
    def test_no_miss_is_silent(self, fn, reason):
        done = probe(fn, *batch())
        assert not done.rewrites and any(reason in declined.reason for declined in done.declined), done.declined

    def test_a_routers_softmax_is_no_miss(self):
        assert not probe(lambda x, w, b, tx, tw, y: (x @ w[:8].T).softmax(-1).topk(2).values, *batch()).declined


@pytest.mark.every_release
@pytest.mark.usefixtures("without_kernels")
@pytest.mark.parametrize(
    "fn",
    [
        STATISTICS["a preference, by where"],
        *(pytest.param(it, marks=pytest.mark.slow) for it in (parts_logged, top_k_renormalised, hidden_chunks)),
    ],
)
def test_through_inductor(fn, rewritten):
    assert_agrees(torch.compile(fn, backend=FORCED), fn, *batch())
    assert rewritten() == ["logsumexp"]


@pytest.mark.parametrize("gap", [0.0, 1e-4, 1e-2, 1.0])
@pytest.mark.parametrize("log_target", [True, False])
def test_a_divergence_near_zero_keeps_its_accuracy(gap, log_target):
    """It is of the order of `gap ** 2`. Eager's error, of some 1e-7, is as large as that at the smallest gap."""

    def fn(x, w, tx, tw):
        teacher = logs(tx @ tw.T)
        return F.kl_div(logs(x @ w.T), teacher if log_target else teacher.exp(), reduction="sum", log_target=log_target)

    x, w = normal(16, 32), normal(V, 32, std=0.5)
    inputs = x, w, x.detach(), w.detach() + gap * torch.randn(V, 32, device=DEVICE)
    got, want = torch.compile(fn, backend=(done := Probe()))(*inputs), fn(*(it.double() for it in inputs))
    assert abs(got - want) <= (want * 3e-7 / gap + want * 1e-6 if gap else 1e-12)
    assert_one(SUMS, done)
