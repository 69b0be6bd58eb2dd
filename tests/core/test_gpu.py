"""What only a GPU can show: 64-bit offsets, TF32, device assertions, memory, and the default choices."""

import gc
import math
import os
import shutil
import subprocess
import sys
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import FORCED, ROOT, assert_agrees, error, labels, normal, python, results, up
from support.experts import case
from support.ragged import PARTS
from torch._dynamo.utils import counters

import inductor_ext
from inductor_ext import ops
from inductor_ext._commands.measure import peak_bytes
from inductor_ext.kernels.launch import devices
from inductor_ext.kernels.launch.plan import make_plan
from inductor_ext.kernels.loss import spec as statistics
from inductor_ext.kernels.sinkhorn.spec import Operands, Side, Spec
from inductor_ext.ops._loss.statistics import linear_statistics
from inductor_ext.ops._sinkhorn import stored

pytestmark = pytest.mark.gpu

BF16 = torch.bfloat16


@pytest.fixture
def large_card():
    if torch.cuda.get_device_properties().total_memory < 40 << 30:
        pytest.skip("needs 40 GiB")
    yield
    torch.cuda.empty_cache()


def large(*shape, std=1.0):
    return torch.empty(shape, device="cuda", dtype=BF16).normal_(std=std).requires_grad_()


@pytest.mark.usefixtures("large_card")
def test_a_gate_of_over_2_31_elements():
    a = large(80000, 28672)
    out = ops.gate(a, a, "silu")
    (grad,) = torch.autograd.grad(out, a, out)
    tail = a[-3:].detach().double().requires_grad_()
    want = F.silu(tail) * tail
    assert error(out[-3:].detach(), want.detach()) < 4e-3
    assert error(grad[-3:], torch.autograd.grad(want, tail, want)[0]) < 8e-3


def swiglu(x, gate, up, down):
    return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)


@pytest.mark.usefixtures("large_card")
def test_an_mlp_of_over_2_31_elements():
    x, weights = large(80000, 64), [large(28672, 64, std=0.2), large(28672, 64, std=0.2), large(64, 28672, std=0.01)]
    out = torch.compile(swiglu, backend=FORCED)(x, *weights)
    (grad,) = torch.autograd.grad(out, x, out)
    tail = x[-3:].detach().double().requires_grad_()
    want = swiglu(tail, *(weight.double() for weight in weights))
    assert error(out[-3:].detach(), want.detach()) < 8e-3
    assert error(grad[-3:], torch.autograd.grad(want, tail, want)[0]) < 8e-3


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_layers_of_mlps_by_default(mode):
    """Alike layers run one plan. Each step gives the same bits."""

    def layers(x, *weights):
        for at in range(0, len(weights), 3):
            x = x + swiglu(x, *weights[at : at + 3])
        return x

    shapes = [(2048, 512), (2048, 512), (512, 2048)] * 4
    x, weights = large(32768, 512), [large(*shape, std=0.5 * shape[1] ** -0.5) for shape in shapes]
    weights[3:5] = weights[4], weights[3]
    if devices.describe(x.device).hopper:
        assert [it.detail.endswith("down projection") for it in inductor_ext.explain(layers, x, *weights).rewrites] == [
            True
        ] * 4
    counters["inductor"].clear()
    compiled = torch.compile(layers, backend=inductor_ext.backend, mode=mode)
    assert_agrees(compiled, layers, x, *weights)
    steps = []
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        steps.append([grad.clone() for grad in torch.autograd.grad(compiled(x, *weights), (x, *weights), x.detach())])
    torch.testing.assert_close(steps[1:], steps[:-1], rtol=0, atol=0)
    assert not counters["inductor"]["cudagraph_skips"]


@pytest.mark.usefixtures("large_card")
def test_experts_of_over_2_31_elements():
    tokens, ends = 540000, torch.tensor([70001, 70001, 1079000, 1080000], dtype=torch.int32, device="cuda")
    x, up, down = large(tokens, 2048), large(4, 128, 2048, std=0.02), large(4, 2048, 64, std=0.1)

    def fn(x, up, down):
        order = torch.arange(2 * tokens, device=x.device).sort().indices
        a, b = F.grouped_mm(x[order // 2], up.mT, offs=ends).chunk(2, -1)
        return F.grouped_mm(F.silu(a) * b, down.mT, offs=ends)[order.argsort()].view(tokens, 2, -1).sum(1)

    out = torch.compile(fn, backend=FORCED)(x, up, down)
    got = out[-500:].detach(), *torch.autograd.grad(out, (x, up, down), out.detach())
    tail, first, last = (it.detach().double().requires_grad_() for it in (x[-500:], up[3], down[3]))
    want = 2 * swiglu(tail, *first.chunk(2), last)
    exact = want.detach(), *torch.autograd.grad(want, (tail, first, last), want.detach())
    assert all(error(a, b) < 1e-2 for a, b in zip((got[0], got[1][-500:], got[2][3], got[3][3]), exact, strict=True))


def test_an_mlp_needs_less_memory_than_stock():
    x, weights = large(8192, 512), [large(*shape, std=0.03) for shape in ((4096, 512), (4096, 512), (512, 4096))]

    def step(compiled):
        torch.autograd.grad(compiled(x, *weights), (x, *weights), x.detach())

    for run in (steps := [partial(step, torch.compile(swiglu, backend=it)) for it in (FORCED, "inductor")]):
        run()
    ours, stock = (peak_bytes(run, x.device) for run in steps)
    assert ours < 0.9 * stock


@pytest.mark.usefixtures("large_card")
@pytest.mark.parametrize("shape", [(2**23 + 5, 256), (256, 2**23 + 5), (46400, 46400)], ids=str)
def test_one_sinkhorn_matrix_of_over_2_31_elements(shape):
    """It repeats a small one, whose results it must then repeat."""
    small, times = normal(5, 8, dtype=BF16), [-(-size // side) for size, side in zip(shape, (5, 8), strict=True)]
    z = small.detach().repeat(times).requires_grad_()
    spec = Spec(4, -1, True, Side(0.0), Side(0.0), matrix=False, factored=True)
    v = -stored.run(Operands(z), spec, True)[1]
    upstream = normal(8, grad=False)
    (grad,) = torch.autograd.grad(v, z, upstream.repeat(times[1]))
    want = torch.zeros(8, device="cuda")
    for _ in range(2):
        u = -(small.double() + want).logsumexp(1, keepdim=True) - math.log(times[1])
        want = -(small.double() + u).logsumexp(0) - math.log(times[0])
    assert error(v[-8:].detach(), want.detach()) < 1e-5
    assert error(grad[-5:, -8:], torch.autograd.grad(want, small, upstream.double())[0].double() / times[0]) < 8e-3


@pytest.mark.parametrize(
    "shape",
    [
        (4, 1025, 1025),
        (1, 65536, 256),
        (1, 256, 65536),
        (1, 4096, 4096),
        (70, 256, 256),
        (300, 130, 200),
        (1, 8192, 8),
        (1, 600, 8200),
        (2000, 64, 64),
        (9, 128, 128),
        (5, 30, 500),
    ],
    ids=str,
)
@pytest.mark.parametrize("log", [False, True])
def test_sinkhorn_at_full_size_is_exact_and_repeatable(shape, log):
    def plain(z):
        for step in range(21):
            dim = -1 - step % 2
            z = z.log_softmax(dim) if log else z / (z.sum(dim, keepdim=True) + 1e-6)
        return z

    def fused(z):
        return ops.sinkhorn(z, 21, log=log, eps=0.0 if log else 1e-6)

    z = normal(*shape, std=3, grad=False)
    z = (z if log else z.exp()).requires_grad_()
    assert_agrees(fused, plain, z)
    first, *later = (results(fused, [z]) for _ in range(4))
    assert all(torch.equal(first[name], again[name]) for again in later for name in first)


@pytest.mark.parametrize(
    "shape", [(3, 8, 16), (1, 8, 48), (9, 2, 128), (2, 48, 48), (1, 600, 47), (1, 40, 1025)], ids=str
)
@pytest.mark.parametrize("across", [False, True])
def test_sinkhorn_on_aligned_rows_that_cannot_be_read_in_runs(shape, across):
    z = normal(shape[0], 1040, 1040, std=2, grad=False)
    z = (z.mT if across else z)[:, : shape[1], : shape[2] - (not across)].requires_grad_()
    assert_agrees(lambda z: ops.sinkhorn(z, 2, log=True), lambda z: z.log_softmax(-1).log_softmax(-2), z)


def test_programs_that_wait_for_each_other_run_in_a_cuda_graph():
    def plain(z):
        v = torch.zeros_like(z[0])
        for _ in range(5):
            u = -(z + v).logsumexp(1, keepdim=True)
            v = -(z + u).logsumexp(0)
        return z + u + v

    compiled = torch.compile(plain, backend=FORCED, mode="reduce-overhead")
    for _ in range(4):
        assert_agrees(lambda z: compiled(z).clone(), plain, normal(700, 900, std=2))


@pytest.mark.usefixtures("large_card")
def test_sinkhorn_of_over_2_31_elements():
    z = large(2**27 + 5, 4, 4)
    out = ops.sinkhorn(z, 2, log=True)
    (grad,) = torch.autograd.grad(out, z, z)
    tail = z[-9:].detach().double().requires_grad_()
    want = tail.log_softmax(-1).log_softmax(-2)
    assert error(out[-9:].detach(), want.detach()) < 4e-3
    assert error(grad[-9:], torch.autograd.grad(want, tail, tail)[0]) < 4e-3


@pytest.mark.usefixtures("large_card")
@pytest.mark.parametrize(("rows", "depth", "vocabulary"), [(50000, 64, 50000), (4, 8200, 262144), (4, 8201, 262144)])
def test_logits_or_weights_of_over_2_31_elements(rows, depth, vocabulary):
    x, w = large(rows, depth), large(vocabulary, depth, std=depth**-0.5)
    y = vocabulary - 1 - labels(rows, classes=9)
    losses = ops.linear_cross_entropy(x, w, y, reduction="none")
    got = losses[-3:].detach(), *torch.autograd.grad(losses[-3:].sum(), (x, w))
    tail, wide = x[-3:].detach().float().requires_grad_(), w.detach().float()
    want = F.cross_entropy(z := tail @ wide.T, y[-3:], reduction="none")
    grad_x, grad_z = torch.autograd.grad(want.sum(), (tail, z))
    assert error(got[0], want.detach()) < 1e-4
    assert error(got[1][-3:], grad_x) < 4e-3
    assert error(got[2][-300:], grad_z[:, -300:].T @ tail.detach()) < 4e-3


def plain_loss(x, w, y):
    return F.cross_entropy(up(x @ w.T), y)


@pytest.mark.usefixtures("large_card")
def test_returned_logits_of_over_2_31_elements():
    def fn(x, w, y):
        return F.cross_entropy(z := x @ w.T, y), z

    x, w, y = large(50000, 64), large(50000, 64, std=0.3), labels(50000, classes=50000)
    y[:-3] = -100
    loss, z = torch.compile(fn, backend=FORCED)(x, w, y)
    want, tail = fn(x[-3:].float(), w.float(), y[-3:])
    assert error(z[-3:].detach(), tail.detach()) < 4e-3
    assert error(z[-4].detach(), (w.float() @ x[-4].float()).detach()) < 4e-3
    for got, exact in zip(*(torch.autograd.grad(total, (x, w)) for total in (loss, want)), strict=True):
        assert error(got, exact) < 5e-3


@pytest.mark.parametrize("workspace", [None, 128 << 20])
def test_the_weights_gradient_at_128k_tokens(workspace):
    inputs = normal(131072, 64, dtype=BF16), normal(2049, 64, std=0.3, dtype=BF16), labels(131072, classes=2049)
    fused = partial(ops.linear_cross_entropy, workspace=workspace)
    got, eager, exact = results(fused, inputs), results(plain_loss, inputs), results(plain_loss, inputs, widen=True)
    for name in ("gradient 0", "gradient 1"):
        assert error(got[name], exact[name]) <= 2 * error(eager[name], exact[name])


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_repeated_launches_follow_their_tensors(reduction):
    """The calls share a plan. Keeping each call's tensors makes the next lie elsewhere."""
    kept = []
    for ignored in (0.1, 0.3, 0.9, 1.0, 0.0):
        x, w = normal(3000, 72, dtype=BF16), normal(30001, 72, std=0.3, dtype=BF16)
        kept.append(inputs := (x, w, labels(3000, classes=30001, ignored=ignored)))
        fused = partial(ops.linear_cross_entropy, reduction=reduction, workspace=128 << 20)
        assert_agrees(fused, lambda x, w, y: F.cross_entropy(up(x @ w.T), y, reduction=reduction), *inputs)
    assert make_plan.cache_info().misses == 1 + (reduction == "none")


def test_cuda_graphs_follow_the_labels(rewritten):
    def fn(x, w, y):
        return F.cross_entropy(up(z := x @ w.T), y), z

    counters["inductor"].clear()
    compiled = torch.compile(fn, backend=FORCED, mode="reduce-overhead")
    x, w = normal(700, 64, dtype=BF16), normal(3000, 64, std=0.3, dtype=BF16)
    for ignored in (0.5, 0.0, 0.9, 0.2, 0.7):
        y = labels(700, classes=3000, ignored=ignored)
        torch.compiler.cudagraph_mark_step_begin()
        runs = compiled(x, w, y), fn(x.float(), w.float(), y)
        got, want = ([loss.detach(), z.detach(), *torch.autograd.grad(loss, (x, w))] for loss, z in runs)
        assert all(error(a, b) < 5e-3 for a, b in zip(got, want, strict=True))
    assert rewritten() == ["logsumexp"] and not counters["inductor"]["cudagraph_skips"]


def log_probs(x, w, y):
    return up(x @ w.T).log_softmax(-1).gather(1, y.clamp(min=0)[:, None])[:, 0] * (y >= 0)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_kept_rows_at_full_size_are_exact_and_repeatable(frozen, mode):
    """The workspace keeps a third of the rows. Many programs share each tile of the input's gradient."""
    compiled = torch.compile(log_probs, backend=inductor_ext.Backend(force=True, workspace=128 << 20), mode=mode)
    x, w = normal(3001, 520, dtype=BF16), normal(50257, 520, std=0.15, dtype=BF16, grad=not frozen)

    def step(*given):
        torch.compiler.cudagraph_mark_step_begin()
        return compiled(*given).clone()

    for ignored in (0.2, 0.9, 0.0):
        assert_agrees(step, log_probs, x, w, y := labels(3001, classes=50257, ignored=ignored))
    runs = [{name: t.clone() for name, t in results(step, (x, w, y)).items()} for _ in range(12)]
    torch.testing.assert_close(runs[1:], runs[:-1], rtol=0, atol=0)


@pytest.mark.usefixtures("large_card")
def test_kept_exponentials_of_over_2_31_elements():
    x, w, y = large(50000, 64), large(50000, 64, std=0.3), labels(50000, classes=50000)
    spec = statistics.Spec(keeps=statistics.Keeps(exponentials=True, all_rows=True))
    got = linear_statistics(statistics.Head(x, w, pick=y), spec, 1 << 30).statistics[3][-3:].sum()
    want = log_probs(x[-3:].float(), w.float(), y[-3:]).sum()
    for ours, exact in zip(*(torch.autograd.grad(total, (x, w)) for total in (got, want)), strict=True):
        assert error(ours, exact) < 5e-3


def test_training_memory_is_flat():
    w, peaks = large(65536, 256, std=0.1), []
    compiled = torch.compile(plain_loss, backend=inductor_ext.Backend(force=True, workspace=256 << 20), dynamic=True)

    def step(x, y):
        torch.autograd.grad(compiled(x, w, y), (x, w))

    for rows in (8192, 8192, 81920):
        x, y = large(rows, 256), labels(rows, classes=65536)
        peaks.append(peak_bytes(partial(step, x, y), x.device) - x.nbytes - w.nbytes)
    assert peaks[1] <= 256 << 20 and peaks[2] <= (256 << 20) + 2 * w.nbytes  # the weight's gradient in fp32


def test_the_hardware_tanh_is_far_inside_16_bit_rounding():
    x, w = torch.linspace(-8, 8, 4096, device="cuda").half()[:, None], torch.ones(1, 1, device="cuda").half()
    got = ops.linear_logsumexp(x, w, softcap=1.0)
    assert (got / x[:, 0].double().tanh() - 1).abs().max() < 2**-15


@pytest.mark.parametrize("dtype", [torch.float32, BF16, torch.float16])
def test_cross_entropy_on_the_fused_kernel(dtype):
    inputs = (
        normal(1000, 256, dtype=dtype),
        normal(50257, 256, std=0.2, dtype=dtype),
        labels(1000, classes=50257, ignored=0.3),
    )
    assert [rewrite.family for rewrite in FORCED.explain(plain_loss, *inputs).rewrites] == ["logsumexp"]
    assert_agrees(torch.compile(plain_loss, backend=FORCED, fullgraph=True), plain_loss, *inputs)


def test_fp16_gradients_with_a_loss_scale():
    def scaled(fn):
        return lambda x, w, y: torch.autocast("cuda", enabled=x.dtype != torch.float64)(fn)(x, w, y) * 65536

    inputs = normal(8192, 64), normal(4000, 64, std=0.2), labels(8192, classes=4000)
    assert_agrees(scaled(ops.linear_cross_entropy), scaled(plain_loss), *inputs, precision=torch.float16)


def test_tf32_only_when_allowed():
    x, w = normal(256, 512, grad=False), normal(1000, 512, grad=False)
    want = (x.double() @ w.double().T).logsumexp(-1)
    exact = error(ops.linear_logsumexp(x, w), want)
    torch.set_float32_matmul_precision("high")
    try:
        fast, eager = error(ops.linear_logsumexp(x, w), want), error((x @ w.T).logsumexp(-1), want)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert exact < 1e-6 < 1e-5 < fast < 2 * eager


def test_forward_memory_is_flat():
    x, w = large(32768, 256), large(262144, 256, std=0.1)
    assert peak_bytes(lambda: ops.linear_logsumexp(x, w), x.device) < 64 << 20


def test_no_op_waits_for_the_gpu():
    x, w, y = normal(64, 16, dtype=BF16), normal(300, 16, dtype=BF16), labels(64, classes=300, ignored=0.3)
    experts, _, of_experts = case((5, 0, 9), biased=True)
    torch.cuda.set_sync_debug_mode("error")
    try:
        h = ops.sinkhorn(ops.gate(x, x).view(64, 4, 4), 5, log=True).view(64, 16)
        options = {"label_smoothing": 0.1, "return_mean_logits": True, "reduction": "none"}
        (ops.linear_cross_entropy(h, w, y) + ops.linear_cross_entropy(h, w, y, **options)[0].sum()).backward()
        ops.linear_cross_entropy(x.half(), w.half(), y).backward()
        ops.sinkhorn(w @ w.T, 5, log=True).sum().backward()
        for z in (w @ w.T, x.view(64, 4, 4)):
            ops.sinkhorn(z, 2000, log=True, tolerance=1e-3).sum().backward()
        experts(*of_experts).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert x.grad.isfinite().all()


OWN_ALLOCATIONS = """
from support import results
from support.experts import case
fused, _, inputs = case((3, 0, 2001, 1100, 992), depth=512, width=512)
assert all(tensor.isfinite().all() for _ in range(5) for tensor in results(fused, inputs).values())
"""


def test_experts_read_nothing_before_their_tensors():
    """Without PyTorch's allocator, the memory there may not be mapped."""
    python("-c", OWN_ALLOCATIONS, env={"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"})


def test_garbage_does_not_hide_a_steps_peak():
    def step():
        gc.collect()
        torch.empty(1 << 20, dtype=torch.uint8, device="cuda")

    cycle = [torch.empty(1 << 20, dtype=torch.uint8, device="cuda")]
    cycle.append(cycle)
    del cycle
    assert peak_bytes(step, torch.device("cuda")) == 1 << 20


def test_the_last_steps_gradients_do_not_hide_its_peak():
    def step():
        torch.autograd.grad(loss(x), x)

    x, loss = torch.ones(1 << 20, device="cuda", requires_grad=True), torch.compile(lambda x: x.sin().sum())
    for _ in range(30):
        step()
        assert peak_bytes(step, x.device) >= x.nbytes


BAD_LABEL = """
import torch, inductor_ext
x = torch.ones(2, 16, device="cuda")
inductor_ext.ops.linear_cross_entropy(x, x, torch.tensor([0, 2], device="cuda")).item()
"""


def test_a_label_outside_the_vocabulary():
    done = python("-c", BAD_LABEL, check=False)
    assert done.returncode != 0
    assert "a target is outside the vocabulary" in done.stdout + done.stderr


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer on the PATH")
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
@pytest.mark.parametrize("part", PARTS)
def test_the_sanitizer_finds_nothing_on_ragged_shapes(tool, part):
    # PyTorch's allocator would hide an access just past a tensor within its own blocks.
    env = os.environ | {
        "PYTORCH_NO_CUDA_MEMORY_CACHING": "1",
        "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")]),
    }
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", sys.executable, "-m", "support.ragged"]
    done = subprocess.run([*command, part], env=env, capture_output=True, text=True)
    assert done.returncode == 0 and "done" in done.stdout, done.stdout[-4000:] + done.stderr[-2000:]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_a_device_that_is_not_current():
    x, w = normal(64, 16, dtype=BF16, device="cuda:1"), normal(300, 16, dtype=BF16, device="cuda:1")
    with torch.cuda.device(0):
        assert_agrees(ops.linear_cross_entropy, plain_loss, x, w, labels(64, classes=300, device="cuda:1"))
        assert_agrees(ops.gate, lambda a, b: F.gelu(a) * b, x, x)


def test_the_default_backend_rewrites_what_pays():
    def fn(x, w):
        z = (F.silu(x) * x).float().view(-1, 4, 4)
        for _ in range(20):
            z = z.log_softmax(-1).log_softmax(-2)
        return (z.exp().view_as(x).to(x.dtype) @ w.T).float().logsumexp(-1)

    x, w = large(16384, 256).detach(), large(65536, 256, std=0.1).detach()
    families = {"gate", "sinkhorn"} | ({"logsumexp"} if devices.describe(x.device).hopper else set())
    assert {rewrite.family for rewrite in inductor_ext.explain(fn, x, w).rewrites} == families
    assert error(torch.compile(fn, backend=inductor_ext.backend)(x, w), fn(x, w)) < 1e-3
