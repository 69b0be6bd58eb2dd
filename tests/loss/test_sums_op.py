"""`linear_row_sums` and `linear_divergence` by themselves: chunks, awkward values and bad input."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, DTYPES, Probe, assert_agrees, labels, normal, ops_run_by, up

from inductor_ext import ops
from inductor_ext.kernels.launch.plan import plan_for
from inductor_ext.kernels.loss.sums.schedule import schedule_of
from inductor_ext.kernels.loss.sums.spec import Counts, Inputs, Spec, Trained
from inductor_ext.kernels.specs import encode
from inductor_ext.ops._loss.sums import SUMS, linear_row_sums

STUDENT, TEACHER = "(u - top0 - q0)", "(u1 - top1 - q1)"
HEADS = "logsumexp: u | logsumexp: u1"
FORWARD_KL = f"{HEADS} | sum: exp({TEACHER}) * ({TEACHER} - {STUDENT})"


def heads(rows=9, columns=70, dtype=torch.bfloat16, device=DEVICE, trained=False):
    make = partial(normal, dtype=dtype, device=device)
    teacher = make(rows, 24, grad=trained), make(columns, 24, std=0.5, grad=trained)
    return make(rows, 16), make(columns, 16, std=0.5), *teacher


def divergence(x, w, tx, tw, b=None, tb=None, *, beta=0.0, temperature=1.0, softcap=None, reduction="mean", rows=None):
    z = up(F.linear(x, w, b))
    z = z if softcap is None else softcap * torch.tanh(z / softcap)
    student, teacher = (F.log_softmax(it / temperature, -1) for it in (z, up(F.linear(tx, tw, tb))))
    kl = partial(F.kl_div, reduction="none", log_target=True)
    if beta in (0, 1):
        losses = (kl(teacher, student) if beta else kl(student, teacher)).sum(-1)
    else:
        mixture = torch.logaddexp(student + math.log(1 - beta), teacher + math.log(beta))
        losses = (beta * kl(mixture, teacher) + (1 - beta) * kl(mixture, student)).sum(-1)
    if rows is not None:
        losses = losses * rows if reduction == "none" and rows.dtype == torch.bool else losses[rows]
    return losses if reduction == "none" else getattr(losses, reduction)()


def assert_divergence(*inputs, workspace=None, **options):
    assert_agrees(
        partial(ops.linear_divergence, workspace=workspace, **options), partial(divergence, **options), *inputs
    )


@pytest.mark.parametrize(("beta", "dtype"), list(zip((0, 0.3, 1), DTYPES, strict=True)))
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_divergences(beta, dtype, reduction, device):
    assert_divergence(*heads(dtype=dtype, device=device), beta=beta, temperature=1.5, reduction=reduction)


@pytest.mark.parametrize("mask", [True, False])
def test_every_option_at_once(mask, device):
    rows = labels(9, classes=9, device=device)
    biases = (normal(70, dtype=torch.bfloat16, device=device) for _ in range(2))
    inputs = *heads(device=device, trained=True), *biases
    assert_divergence(*inputs, beta=0.6, softcap=3.0, reduction="sum", rows=rows > 3 if mask else rows)


@pytest.mark.parametrize("beta", [0, 0.4, 1])
def test_nearly_equal_heads(beta):
    x, w = normal(8, 16), normal(300, 16, std=0.5)
    inputs = x, w, x.detach(), w.detach() + 1e-4 * torch.randn_like(w)
    got, want = ops.linear_divergence(*inputs, beta=beta), divergence(*(it.double() for it in inputs), beta=beta)
    assert abs(got - want) < 3e-3 * want < 1e-9


def test_logits_of_any_size():
    """Products of powers of two are exact, so all that could go wrong is the arithmetic on them."""
    x, w, tx, tw = (it.detach().sign().requires_grad_(it.requires_grad) for it in heads(dtype=torch.float32))
    assert_divergence(x * 2**20, w, tx * 2**20, tw, temperature=0.7)


def run(table, objective, x, w, tx=None, tw=None, budget=1, **operands):
    given = Inputs(x, w, second_x=tx, second_weight=tw, **operands)
    spec = Spec(table, objective, Trained(x=True, weight=True))
    results = linear_row_sums(given, spec, budget)
    return results.table[-1].sum() + results.gradient_carrier


@pytest.mark.parametrize(
    ("budget", "depth", "gemms"),
    [(1, 24, 8), (1 << 27, 24, 3), (1 << 27, 8, 3)],
    ids=["least", "the student in halves", "the teacher in halves"],
)
def test_chunks_with_inactive_rows(budget, depth, gemms):
    x, w, tx, tw = heads(400, 130)
    inputs, active = (x, w, tx[:, :depth], tw[:, :depth]), labels(400, classes=5) > 1
    given = Inputs(x, w, None, None, None, *inputs[2:])
    plan = plan_for(SUMS.plan, given, Spec(FORWARD_KL, "q2", Trained(True, True)), budget)
    assert sum("partials" in launch.named for launch in plan.launches) == gemms
    ours = partial(run, FORWARD_KL, "q2", budget=budget, active=active)
    assert_agrees(ours, partial(divergence, reduction="sum", rows=active), *inputs)


def test_rows_that_take_several_blocks():
    assert_divergence(*heads(2, 4200), beta=1)


def test_a_sure_prediction_keeps_its_small_gradient():
    """The softmax and the pick cancel at the target, here in two slots that have the same column."""
    x, w = torch.eye(4, 16, device=DEVICE).bfloat16(), (9 * torch.eye(70, 16, device=DEVICE)).bfloat16()
    picks = torch.arange(4, device=DEVICE)[:, None].repeat(1, 2)
    ours = partial(run, f"logsumexp: u | sum 0 2: {STUDENT}", "q1", picks=picks)
    assert_agrees(
        ours, lambda x, w: up(x @ w.T).log_softmax(-1).gather(1, picks).sum(), x.requires_grad_(), w.requires_grad_()
    )


@pytest.mark.parametrize(
    ("value", "columns"),
    [(1.0, [130, 131, 2300]), (-math.inf, range(2400)), (math.inf, [2399]), (math.nan, [2100, 2300])],
)
def test_reductions_of_values_that_are_not_finite(value, columns, device):
    x, w = (torch.zeros(rows, 8, dtype=torch.bfloat16, device=device) for rows in (2, 2400))
    tile = torch.zeros(1, 2400, device=device).index_fill(1, torch.tensor(columns, device=device), value)
    given = Inputs(x, w, tile=tile, tile_rows=torch.zeros(1, 2, dtype=torch.int64, device=device))
    top, column, *parts = linear_row_sums(given, Spec("max: u + m0 | logsumexp: u + m0"), 1).table[:, 0]
    torch.testing.assert_close(
        [top, column.long(), sum(parts)], [*tile[0].max(0), tile[0].logsumexp(0)], equal_nan=True
    )


@pytest.mark.parametrize(
    ("table", "objective", "reads"),
    [
        (FORWARD_KL, "q2", [{"u", "u1"}]),
        (f"{FORWARD_KL} | logsumexp: u * 2", "q2 + q3", [{"u"}, {"u", "u1"}]),
        (f"{HEADS} | sum: exp({STUDENT}) * ({STUDENT} - {TEACHER})", "q2", [{"u", "u1"}] * 2),
    ],
    ids=["forward KL", "with a second softmax", "reverse KL"],
)
def test_the_fewest_sweeps(table, objective, reads):
    stages = schedule_of(Spec(table, objective, Trained(x=True)), Counts(heads=2), half=True).stages
    assert [{matrix.label for matrix in stage.reads} for stage in stages] == reads


@pytest.mark.usefixtures("without_kernels")
class TestInterface:
    def test_a_mean_takes_one_call(self):
        inputs = heads()
        assert ops_run_by(lambda: ops.linear_divergence(*inputs).backward()).count("linear_row_sums") == 1

    @pytest.mark.every_release
    def test_compiled(self):
        options = {"beta": 0.3, "temperature": 2.0}
        compiled = torch.compile(
            partial(ops.linear_divergence, **options), backend=Probe(), fullgraph=True, dynamic=True
        )
        assert_agrees(compiled, partial(divergence, **options), *heads())

    def test_no_rows(self):
        x, w, tx, tw = heads(0)
        ops.linear_divergence(x, w, tx, tw, reduction="sum").backward()
        assert x.grad.shape == x.shape and not w.grad.any()

    @pytest.mark.parametrize("reduction", ["mean", "none"])
    def test_a_second_derivative_is_refused(self, reduction):
        x, *rest = heads(dtype=torch.float32)
        (grad,) = torch.autograd.grad(ops.linear_divergence(x, *rest, reduction=reduction).sum(), x, create_graph=True)
        with pytest.raises(RuntimeError, match="second derivative"):
            grad.sum().backward()

    def test_opcheck(self):
        x, w, tx, tw = heads()
        arguments = *Inputs(x, w, None, None, None, tx, tw), encode(Spec(FORWARD_KL, "q2", Trained(True, True))), 1
        torch.library.opcheck(torch.ops.inductor_ext.linear_row_sums.default, arguments)

    def test_a_pick_outside_the_vocabulary(self):
        with pytest.raises(IndexError, match="target 70"):
            run("sum 0 1: u", "q0", *heads(device="cpu")[:2], picks=torch.full((9, 1), 70))

    @pytest.mark.parametrize(
        ("change", "kind", "message"),
        [
            (lambda given: {"beta": 1.5}, ValueError, "beta must lie"),
            (lambda given: {"temperature": 0}, ValueError, "temperature must be positive"),
            (lambda given: {"reduction": "batchmean"}, ValueError, "reduction must be"),
            (lambda given: {"teacher_x": given["teacher_x"][1:]}, ValueError, "teacher_x must have shape"),
            (
                lambda given: {"teacher_weight": given["teacher_weight"][1:]},
                ValueError,
                "teacher_weight must have shape",
            ),
            (lambda given: {"teacher_weight": given["weight"]}, ValueError, "teacher: x must be"),
            (lambda given: {name: given[name].float() for name in ("x", "weight")}, TypeError, "dtypes must agree"),
        ],
    )
    def test_bad_input(self, change, kind, message):
        given = dict(zip(("x", "weight", "teacher_x", "teacher_weight"), heads(), strict=True))
        with pytest.raises(kind, match=message):
            ops.linear_divergence(**given | change(given))
