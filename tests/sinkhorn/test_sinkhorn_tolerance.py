"""Stopping on convergence, against the same half-steps in float64 and against POT."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
from support import DEVICE, assert_agrees, normal, results

from inductor_ext import ops
from inductor_ext.kernels.launch import plan as plans
from inductor_ext.kernels.sinkhorn import spec as specs
from inductor_ext.kernels.sinkhorn.large import plan as large
from inductor_ext.kernels.sinkhorn.small import plan as small
from inductor_ext.kernels.sinkhorn.spec import Operands, Side, Spec
from inductor_ext.ops._sinkhorn import stored


@pytest.fixture(autouse=True)
def poisoned_memory(monkeypatch):
    """What follows the stop in a history is never written, and so must never be read."""
    empty = torch.empty

    def poisoned(*shape, **options):
        tensor = empty(*shape, **options)
        return tensor.fill_(torch.nan) if tensor.is_floating_point() else tensor

    monkeypatch.setattr(plans, "torch", SimpleNamespace(empty=poisoned, cuda=torch.cuda))


def iterates(x, rows, columns, first_dim=-1, log=False, eps=0.0):
    """The matrix after each iteration, with its violation."""
    marginals = {-1: rows.unsqueeze(-1), -2: columns.unsqueeze(-2)}
    while True:
        for dim in (first_dim, -3 - first_dim):
            x = x.log_softmax(dim) + marginals[dim] if log else x / (x.sum(dim, keepdim=True) + eps) * marginals[dim]
        plan, wanted = (x.exp(), marginals[first_dim].exp()) if log else (x, marginals[first_dim])
        yield x, (plan.sum(first_dim, keepdim=True) - wanted).norm(dim=(-2, -1))


def after(counts, x, rows, columns, **options):
    result = x
    for taken, (matrix, _) in zip(range(2, counts.max() + 1, 2), iterates(x, rows, columns, **options), strict=False):
        result = matrix.where(counts[..., None, None] == taken, result)
    return result


def problem(shape, log, std=2.0, learnt=False, device=DEVICE):
    """The later a matrix, the wider its logits, and the longer it takes."""
    widths = torch.linspace(1, 0.2, shape[0], device=device).flip(0).view(-1, *[1] * (len(shape) - 1))
    z = normal(*shape, std=std, device=device, grad=False) * widths
    marginals = [normal(lines, std=0.5, device=device, grad=False).log_softmax(0) for lines in shape[-2:]]
    x, rows, columns = (tensor if log else tensor.exp() for tensor in (z, *marginals))
    return x.requires_grad_(), rows.requires_grad_(learnt), columns.requires_grad_(learnt)


def solve(x, rows, columns, bound, tolerance, **options):
    options |= {"row_sums": rows, "column_sums": columns, "tolerance": tolerance}
    return ops.sinkhorn(x, bound, return_half_steps=True, **options)


def check(inputs, bound, tolerance, **options):
    """Each matrix stops at the first iteration that it may, and has the values and gradients of just those steps."""
    found = []

    def fused(*inputs):
        result, counts = solve(*inputs, bound, tolerance, **options)
        found.append(counts)
        return result

    assert_agrees(fused, lambda *inputs: after(found[0], *inputs, **options), *inputs)
    (counts,) = found
    assert counts.dtype == torch.int32 and counts.shape == inputs[0].shape[:-2]
    assert ((counts % 2 == 0) & (counts >= 2) & (counts <= bound)).all()
    exact = iterates(*(tensor.detach().double() for tensor in inputs), **options)
    for taken, (_, violation) in zip(range(2, min(counts.max() + 1, bound - 1), 2), exact, strict=False):
        assert (violation[counts == taken] <= 1.01 * tolerance).all()
        assert not (violation[counts > taken] <= 0.99 * tolerance).any()
    return counts


def case(shape, log, first_dim, learnt, *marks):
    return pytest.param(shape, log, first_dim, learnt, marks=marks, id=f"{shape}-{log=}-{first_dim}-{learnt=}")


QUICK_CASES = [
    ((2, 20, 4, 4), True, -1, False),
    ((2, 20, 4, 4), False, -2, True),
    ((3, 5, 19), True, -2, True),
    ((2, 37, 53), False, -1, False),
    ((1, 520, 7), True, -1, True),
    ((2, 6, 530), True, -2, True),
]
ALL_FORMS = [(log, first_dim, learnt) for log in (False, True) for first_dim in (-1, -2) for learnt in (False, True)]
GPU_SHAPES = [
    (5000, 4, 4),
    (300, 16, 16),
    (3, 100, 120),
    (3, 1025, 700),
    (200, 130, 140),
    (1, 600, 8300),
    (2, 40, 9000),
]


@pytest.mark.parametrize(
    ("shape", "log", "first_dim", "learnt"),
    [case(*it) for it in QUICK_CASES]
    + [case((1, 600, 40), *form, pytest.mark.slow) for form in ALL_FORMS]
    + [case(shape, *form, pytest.mark.gpu) for at, shape in enumerate(GPU_SHAPES) for form in ALL_FORMS[at % 3 :: 3]],
)
def test_each_matrix_stops_on_its_own(shape, log, first_dim, learnt, device):
    counts = check(problem(shape, log, learnt=learnt, device=device), 30, 1e-3, log=log, first_dim=first_dim)
    assert counts.min() < 30 and (shape[0] == 1 or counts.min() < counts.max())


@pytest.mark.parametrize("shape", [(3, 4, 4), (2, 520, 3)], ids=str)
@pytest.mark.parametrize(
    ("first_dim", "tolerance", "taken"), [(-1, 10.0, 2), (-2, 10.0, 2), (-1, 0.0, 4), (-2, 0.0, 4)]
)
def test_the_first_iteration_and_the_bound(shape, first_dim, tolerance, taken):
    inputs = problem(shape, False, learnt=True)
    assert (check(inputs, 5, tolerance, first_dim=first_dim, eps=1e-3) == taken).all()


@pytest.mark.parametrize(("batch", "learnt"), [((3,), False), pytest.param((1, 2), True, marks=pytest.mark.slow)])
def test_histories_beyond_the_budget_are_not_kept(batch, learnt, monkeypatch):
    monkeypatch.setattr(specs, "HISTORY_BUDGET", 140000)  # two histories
    inputs, sizes = problem((*batch, 520, 3), False, learnt=learnt), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t):
        solve(*inputs, 12 + 8 * learnt, 1e-2)
    assert max(sizes) == inputs[0].numel()
    assert check(inputs, 12 + 8 * learnt, 1e-2).min() < 10


@pytest.mark.slow
def test_rows_too_wide_for_a_tile(monkeypatch):
    monkeypatch.setattr(large, "WIDEST", 128)
    assert check(problem((1, 600, 150), True), 10, 1e-3, log=True, first_dim=-2) < 10


@pytest.mark.parametrize(("log", "std"), [(False, 3.0), (True, 60.0)])
def test_more_segments_than_the_ring_holds(log, std, monkeypatch):
    """The wider logits are out of the quick form's range."""
    monkeypatch.setattr(small, "SHORTEST_RING", 2)
    counts = check(problem((9, 3, 3), log, std=std, learnt=not log), 34, 0.1 if log else 1e-3, log=log)
    assert counts.min() < counts.max() > 16


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(3000, 4, 4), (5, 64, 64), (2, 300, 300)], ids=str)
def test_hundreds_of_iterations_are_exact_and_repeatable(shape):
    inputs = problem(shape, True, std=4.0 * shape[1] ** 0.3)
    assert check(inputs, 600, 2e-4, log=True).max() > 100
    first, *later = (results(lambda *it: solve(*it, 600, 2e-4, log=True), inputs) for _ in range(3))
    assert all(torch.equal(first[name], again[name]) for again in later for name in first)


@pytest.mark.parametrize("shape", [(3, 4, 4), (2, 520, 3)], ids=str)
def test_a_nan_runs_to_the_bound_and_delays_no_other_matrix(shape, device):
    x, rows, columns = (tensor.detach() for tensor in problem(shape, True, std=0.5, device=device))
    x[0, 1, 2] = torch.nan
    counts = check((x, rows, columns), 12, 1e-2, log=True)
    assert counts[0] == 12 and (counts[1:] < 12).all()


def test_sums_that_cannot_both_be_met_never_converge(device):
    x = problem((2, 3, 6), False, device=device)[0]
    result, counts = ops.sinkhorn(x, 10, tolerance=1e-2, return_half_steps=True)
    assert counts.tolist() == [10, 10]
    torch.testing.assert_close(result, ops.sinkhorn(x, 10))


@pytest.mark.parametrize(
    ("shape", "tolerance", "want"), [((2, 3, 3), None, [5, 5]), ((0, 3, 3), 0.1, []), ((3, 3), 9, 2)]
)
def test_counts_have_the_shape_of_the_batch(shape, tolerance, want, device):
    _, counts = ops.sinkhorn(torch.rand(shape, device=device), 5, tolerance=tolerance, return_half_steps=True)
    assert counts.tolist() == want


@pytest.mark.parametrize("method", ["sinkhorn", "sinkhorn_log"])
@pytest.mark.parametrize("shape", [(12, 17), pytest.param((520, 9), marks=pytest.mark.slow)], ids=str)
def test_pot_stops_at_its_next_check(method, shape, device):
    """It has the same measure, but looks only after iterations 1, 11, 21 and so on."""
    ot = pytest.importorskip("ot")
    _, a, b = problem((1, *shape), False, device=device)
    cost, log = torch.rand(shape, device=device), method == "sinkhorn_log"
    given = (-cost / 0.05, a.log(), b.log()) if log else ((-cost / 0.05).exp(), a, b)
    got, taken = solve(*given, 200, 1e-5, first_dim=-2, log=log)
    got, iterations = (got.exp() if log else got).double(), int(taken) // 2
    pot = partial(ot.sinkhorn, a.double(), b.double(), cost.double(), 0.05, method, stopThr=1e-5, warn=False)
    converged, record = pot(log=True)
    assert 1 < iterations <= record["niter"] + 1 < iterations + 10
    assert (got - converged).norm() < 1e-4
    torch.testing.assert_close(got, pot(numItermax=iterations), rtol=1e-4, atol=1e-12)


@pytest.mark.usefixtures("without_kernels")
@pytest.mark.parametrize("rows", [5, pytest.param(520, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", [float, torch.tensor])
@pytest.mark.every_release
def test_one_graph_for_every_tolerance(rows, kind):
    def fn(x, a, b, tolerance):
        return solve(x, a, b, 40, tolerance, log=True)

    inputs, taken = problem((2, rows, 7), True, learnt=True), []
    compiled = torch.compile(fn, backend="aot_eager", fullgraph=True, dynamic=kind is float)
    for tolerance in (1e-1, 1e-3, 1e-4):
        with torch.compiler.set_stance("fail_on_recompile" if taken else "default"):
            got, want = results(compiled, (*inputs, kind(tolerance))), results(fn, (*inputs, tolerance))
        torch.testing.assert_close({name: got[name] for name in want}, want)
        taken.append(int(got["output 1"].sum()))
    assert taken[0] < taken[1] < taken[2]


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(70, 4, 4), (2, 600, 500)], ids=str)
def test_a_cuda_graph_follows_the_data(shape):
    fn = partial(solve, bound=2000, tolerance=1e-4, log=True)
    compiled, taken = torch.compile(fn, mode="reduce-overhead", fullgraph=True), set()
    for std in (0.5, 1.0, 2.0, 3.0, 4.0):
        inputs = problem(shape, True, std=std)
        got = {name: tensor.clone() for name, tensor in results(compiled, inputs).items()}
        torch.testing.assert_close(got, results(fn, inputs), rtol=1e-4, atol=1e-4)
        taken.add(int(got["output 1"].sum()))
    assert len(taken) > 3


def test_checkpoints_grow_as_the_root_of_the_bound():
    def workspace(bound):
        x, counts = torch.zeros(64, 4, 4, device=DEVICE), torch.zeros(64, dtype=torch.int32, device=DEVICE)
        spec = Spec(bound, -1, True, Side(0.0), Side(0.0), stops=True)
        return plans.plan_for(stored.BACKWARD.plan, (*Operands(x), x, None, None, counts), spec, False).workspace_bytes

    assert 0 < workspace(200000) < 11 * workspace(2000)


@pytest.mark.parametrize(
    ("half_steps", "tolerance", "kind", "message"),
    [
        (2, -1e-3, ValueError, "tolerance must be zero or positive, but is -0.001"),
        (2, float("nan"), ValueError, "tolerance must be zero or positive, but is nan"),
        (2, "1e-3", TypeError, "tolerance must be a number, not str"),
        (2, torch.ones(3), ValueError, r"tolerance must have shape \[\], not \[3\]"),
        (2, torch.tensor(1), TypeError, "tolerance must be a floating-point tensor"),
        (1, 1e-3, ValueError, "half_steps must allow an iteration"),
    ],
)
def test_a_bad_tolerance_names_the_cause(half_steps, tolerance, kind, message):
    with pytest.raises(kind, match=message):
        ops.sinkhorn(torch.ones(3, 3), half_steps, tolerance=tolerance)
