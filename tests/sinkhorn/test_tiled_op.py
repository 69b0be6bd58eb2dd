"""The tiled Sinkhorn op against the loop that it stands for."""

import math

import pytest
import torch
from support import DEVICE, assert_agrees, error, results
from support.clouds import fused, operands_for, written_out

from inductor_ext.kernels.formula import expr
from inductor_ext.kernels.launch import devices
from inductor_ext.kernels.launch.plan import plan_for
from inductor_ext.kernels.sinkhorn.tiled.spec import Operands, Spec, Wanted, formula_text
from inductor_ext.ops._sinkhorn import tiled
from inductor_ext.patterns.core import cards
from inductor_ext.patterns.sinkhorn.vectors.tiled_work import work

PRODUCT, DISTANCE, STORED = (Spec(3, True, source) for source in ("product", "distance", "stored"))
CLAMP, ROOT, EXP = "clamp_min(t, 0, 1)", "sqrt(t + n1)", "exp(-t / n0)"


def check(spec, operands, **options):
    assert_agrees(fused(spec), written_out(spec), *operands, **options)


@pytest.mark.parametrize(
    ("spec", "sizes"),
    [
        (Spec(4, True, "product"), (1, 70, 330, 20)),
        (Spec(2, True, "product", CLAMP), (2, 9, 70, 5)),
        (Spec(2, True, "product"), (1, 9, 11, 130)),
        (Spec(3, False, "product", EXP), (1, 20, 64, 16)),
        (Spec(3, True, "product"), (1, 7, 9, 2)),
        (Spec(3, True, "distance", ROOT), (1, 9, 70, 3)),
        (Spec(2, False, "distance", EXP), (1, 5, 7, 6)),
        (Spec(1, True, "distance"), (1, 1, 1, 1)),
        (Spec(3, True, "stored"), (2, 7, 40)),
        (Spec(2, False, "stored", EXP), (1, 3, 30)),
    ],
    ids=str,
)
def test_sums_and_gradients(spec, sizes, device):
    """The first half-step's scale differs from the others', so that the gradient takes both of its ways."""
    operands = operands_for(spec, *sizes, device=device)
    operands.steps[0, :2] *= 0.7
    check(spec, operands)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("spec", "sizes"),
    [
        *((PRODUCT, (1, 1500, 2049, features)) for features in (3, 5, 32, 64, 100, 200)),
        *((spec, (1, 3, 40000, 64)) for spec in (PRODUCT, STORED)),
        *((spec, (70, 130, 64, 16)) for spec in (PRODUCT, DISTANCE)),
        *((PRODUCT._replace(formula=CLAMP), (2, 700, 1, features)) for features in (64, 128)),
        (Spec(3, False, "product", EXP), (2, 1025, 700, 64)),
        (DISTANCE._replace(formula=ROOT), (1, 1500, 2049, 3)),
        (DISTANCE, (1, 300, 500, 70)),
        (STORED, (2, 1025, 1500, 3)),
    ],
    ids=str,
)
def test_long_loops_on_many_blocks_are_right_and_repeatable(spec, sizes):
    spec = spec._replace(half_steps=35)
    operands = operands_for(spec, *sizes)
    if operands.row_terms is not None and sizes[1] == 3:  # Their gradient cancels so far that eager's is 4% off.
        operands.row_terms.requires_grad_(False)
    check(spec, operands)
    torch.testing.assert_close(results(fused(spec), operands), results(fused(spec), operands), rtol=0, atol=0)


@pytest.mark.gpu
def test_memory_grows_with_the_points():
    operands = operands_for(DISTANCE, 1, 200_000, 200_000)
    torch.cuda.reset_peak_memory_stats()
    before, sums = torch.cuda.memory_allocated(), fused(DISTANCE)(*operands)
    sum(side.sum() for side in sums).backward()
    assert torch.cuda.max_memory_allocated() - before < 200 << 20
    last = operands._replace(x=operands.x[:, -5:], row_marginals=None, column_marginals=None, steps=operands.steps[:1])
    assert error(sums[0][:, :1, -5:].detach(), written_out(DISTANCE)(*last)[0].detach()) < 1e-6


def test_guards_and_powers_of_the_linear_form(device):
    spec = Spec(3, False, "distance", EXP)
    operands = operands_for(spec, 1, 12, 9, device=device)
    floor = written_out(spec)(*operands)[0][0, 0].detach().mean()
    operands.steps[0, 3], operands.steps[1, 1:3] = floor, torch.tensor([0.6, 0.1])
    check(spec, operands)


@pytest.mark.parametrize("wanted", ["y", "row_terms", "start"])
def test_operands_may_be_missing_and_one_gradient_may_be_wanted(wanted, device):
    spec = PRODUCT._replace(half_steps=2)
    operands = operands_for(spec, 1, 5, 6, 8, [wanted], device=device)
    check(spec, operands._replace(**dict.fromkeys({*Operands._fields[2:7], "numbers"} - {wanted})))


@pytest.mark.parametrize("fill", [-math.inf, -1e9])
@pytest.mark.parametrize(("spec", "features"), [(PRODUCT, 8), (DISTANCE, 2)], ids=str)
def test_points_of_no_weight_are_as_good_as_absent(spec, features, fill, device):
    """Among them a whole first tile, and a point so far out that no one power of two would serve its cloud."""
    operands = operands_for(spec, 1, 6, 70, features, ["x", "y", "start"], device=device)
    with torch.no_grad():
        operands.start[:, :65], operands.column_marginals[..., :65], operands.row_marginals[..., 0] = fill, fill, fill
        if fill == -math.inf:
            operands.y[0, 0] = 1e12

    def rows_only(loop):
        return lambda *given: loop(*given)[0]

    assert_agrees(rows_only(fused(spec)), rows_only(written_out(spec)), *operands)
    found = results(rows_only(fused(spec)), operands)
    assert not found["gradient 1"][:, :65].any()
    assert all(tensor.isfinite().all() for name, tensor in found.items() if not name.startswith("input"))


def test_infinite_costs_get_no_gradient(device):
    operands = operands_for(STORED, 1, 5, 7, device=device)
    with torch.no_grad():
        operands.x[0, 1, :5] = operands.x[0, 2:, 6] = math.inf
    check(STORED, operands)
    assert not results(fused(STORED), operands)["gradient 0"][operands.x.isinf()].any()


def test_a_row_with_no_entry_has_no_gradient_and_spoils_no_other(device):
    spec = STORED._replace(half_steps=1)
    operands = operands_for(spec, 1, 3, 4, device=device)
    with torch.no_grad():
        operands.x[0, 0] = math.inf
    found = results(fused(spec), operands)
    assert found["output 0"][0, 0, 0] == -math.inf
    assert not found["gradient 0"][0, 0].any()
    assert found["gradient 0"][0, 1:].all()
    assert found["gradient 1"].isfinite().all()


@pytest.mark.parametrize("size", [1e-12, 1e15])
def test_points_of_any_magnitude_keep_fp32s_precision(size):
    spec = PRODUCT._replace(half_steps=2)
    operands = operands_for(spec, 1, 6, 7, 8, ["x", "y"])
    with torch.no_grad():
        operands.x.mul_(size), operands.y.div_(size)
    check(spec, operands)


def test_levels_that_move_far_keep_their_gradient():
    spec = DISTANCE._replace(half_steps=6)
    check(spec, operands_for(spec, 1, 8, 5, scale=-100.0))


def test_tf32_is_used_only_where_it_is_allowed(monkeypatch):
    spec = PRODUCT._replace(half_steps=1)
    operands = operands_for(spec, 1, 20, 20, 16, [])
    (exact,) = written_out(spec)(*(tensor.double() for tensor in operands))
    assert error(fused(spec)(*operands)[0], exact) < 1e-6
    device = devices.describe(operands.x.device)._replace(tf32=True)
    monkeypatch.setattr(devices, "describe", lambda _: device)
    assert 1e-6 < error(fused(spec)(*operands)[0], exact) < 1e-3


@pytest.mark.parametrize(("spec", "dtype"), [(PRODUCT, torch.float32), (STORED, torch.bfloat16)], ids=str)
def test_any_strides(spec, dtype):
    spec = spec._replace(half_steps=2)
    operands = operands_for(spec, 2, 4, 6, 5, [])
    x = operands.x.to(dtype).mT.contiguous().mT.requires_grad_()
    y = None if operands.y is None else operands.y[:1].expand(2, -1, -1)
    start, steps = operands.start.repeat(1, 3)[:, 1:13:2].requires_grad_(), operands.steps.T.contiguous().T
    check(
        spec,
        operands._replace(x=x, y=y, start=start, steps=steps, row_marginals=operands.row_marginals[:1].expand(2, 1, 4)),
    )


def test_a_second_backward_from_a_mean_gives_the_same():
    operands = operands_for(DISTANCE, 1, 4, 5, wanted=["x"])
    ours, theirs = (loop(DISTANCE)(*operands)[1].mean() for loop in (fused, written_out))
    first, second, wanted = (torch.autograd.grad(it, operands.x, retain_graph=True)[0] for it in (ours, ours, theirs))
    assert torch.equal(first, second)
    assert error(first, wanted) < 1e-5


@pytest.mark.parametrize("sizes", [(0, 3, 4), (2, 0, 4)], ids=str)
def test_empty_operands(sizes):
    spec = DISTANCE._replace(half_steps=1)
    sums, _ = tiled.run(operands := operands_for(spec, *sizes), spec)
    assert sums.shape == (sizes[0], 1, sizes[1])
    assert not torch.autograd.grad(sums.sum(), operands.y)[0].any()


def test_one_compilation_serves_all_sizes(without_kernels):
    compiled = torch.compile(
        lambda *given: tiled.run(Operands(*given), PRODUCT), backend="aot_eager", fullgraph=True, dynamic=True
    )
    for at, sizes in enumerate([(5, 6, 7, 8), (9, 10, 11, 12)]):
        with torch.compiler.set_stance("fail_on_recompile" if at else "default"):
            assert_agrees(compiled, written_out(PRODUCT), *operands_for(PRODUCT, *sizes, device="cpu"))


def test_only_wanted_gradients_are_launched_and_their_workspace_is_foreseen():
    spec, card = PRODUCT._replace(half_steps=20), cards.named("h100")
    operands = operands_for(spec, 1, 4096, 3000, 64, [])
    sums = 2 * [torch.empty(1, 10, lines, device=DEVICE) for lines in (4096, 3000)]
    seconds = [work(card, spec, 1, 4096, 3000, 64, Wanted(), False).seconds(card.profile)]
    for passes, wanted in enumerate([Wanted(row_marginals=True), Wanted(x=True), Wanted(x=True, column_terms=True)]):
        plan, cost = (
            plan_for(tiled.BACKWARD.plan, (*operands, *sums), spec, wanted),
            work(card, spec, 1, 4096, 3000, 64, wanted, False),
        )
        assert sum("gradient" in launch.kernel.__name__ for launch in plan.launches) == passes
        assert cost.peak_bytes / 4 < plan.workspace_bytes < 2 * cost.peak_bytes
        assert cost.seconds(card.profile) > seconds[-1]
        seconds.append(cost.seconds(card.profile))


def test_a_formula_is_written_in_the_ops_own_names():
    cost, eps = expr.variable("n0"), expr.variable("t")
    assert formula_text(expr.exp(-cost / eps), cost, [eps]) == EXP
    assert formula_text(cost, cost) == ""


@pytest.mark.parametrize(
    ("changes", "operand", "message"),
    [
        ({"half_steps": 0}, {}, "at least one half-step"),
        ({"half_steps": 5}, {}, r"row_marginals must have shape \[1, 3, 3\]"),
        ({"source": "cosine"}, {}, "must be one of stored, product, distance"),
        ({"source": "stored"}, {}, "takes no y"),
        ({"source": "distance"}, {}, "takes no terms"),
        ({"formula": "t * n2"}, {}, "reads n2"),
        ({"formula": "n0"}, {}, "depends on t"),
        ({}, {"y": torch.zeros(1, 4, 2)}, r"y must have shape \[1, 4, 3\]"),
        ({}, {"x": torch.zeros(3, 3)}, "x must have three dimensions"),
        ({}, {"x": torch.zeros(1, 3, 3).half()}, "x must be torch.float32"),
    ],
)
def test_bad_input_is_named(changes, operand, message):
    with pytest.raises((ValueError, TypeError), match=message):
        tiled.run(operands_for(PRODUCT, 1, 3, 4, device="cpu")._replace(**operand), PRODUCT._replace(**changes))
