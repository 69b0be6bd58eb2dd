"""The backend through real Inductor: `torch.compile`'s arguments, caches, and leaving the rest of the process alone."""

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, FORCED, assert_agrees, labels, normal, ops_run_by, python, up
from torch._dynamo.utils import counters
from torch._inductor import config as inductor_config
from torch._inductor import metrics
from torch._inductor.cudagraph_trees import get_manager
from torch._inductor.graph import GraphLowering
from torch._inductor.utils import run_and_get_code

import inductor_ext
from inductor_ext import ops
from inductor_ext._compiler.judges import Judges
from inductor_ext.patterns.core import cards
from inductor_ext.patterns.mlp.gate import Gate

pytestmark = pytest.mark.every_release


def model(x, w, y):
    z = (F.gelu(x) * x.flip(-1)).unflatten(-1, (4, 4))
    for _ in range(2):
        z = z.log_softmax(-1).log_softmax(-2)
    return F.cross_entropy(up(z.flatten(-2) @ w.T), y)


def inputs(rows=10, grad=True):
    return normal(rows, 16, grad=grad), normal(50, 16, std=0.3, grad=grad), labels(rows, classes=50)


def fused_ops(fn, *args):
    """The package's ops that run during a call, once it is compiled."""

    def step():
        out = fn(*args)
        if out.requires_grad:
            torch.autograd.grad(out, args[:2])

    step()
    return set(ops_run_by(step))


FORWARD = {"sinkhorn", "linear_statistics"}
TRAINING = FORWARD | {"sinkhorn_backward"}


@pytest.mark.parametrize(
    "arguments",
    [{"fullgraph": True}, {"mode": "max-autotune-no-cudagraphs"}, {"options": {"epilogue_fusion": False}}],
    ids=str,
)
def test_training(arguments):
    compiled = torch.compile(model, backend=FORCED, **arguments)
    assert fused_ops(compiled, *inputs()) == TRAINING
    assert_agrees(compiled, model, *inputs())


@pytest.mark.gpu
def test_cuda_graphs():
    counters.clear()
    compiled = torch.compile(model, backend=FORCED, mode="reduce-overhead")
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        assert_agrees(compiled, model, *inputs())
    assert counters["inductor"]["cudagraph_skips"] == 0
    assert get_manager(0, create_if_none_exists=False) is not None
    torch.compiler.reset()
    assert get_manager(0, create_if_none_exists=False) is None


RESET_UNUSED = """
import torch, inductor_ext

torch.compile(lambda x: x - 1, backend="eager")(torch.ones(()))
torch.compiler.reset()
compiled = torch.compile(lambda x: x + 1, backend=inductor_ext.backend)
torch.compiler.reset()
print(compiled(torch.ones(())).item())
"""


def test_a_reset_before_the_first_call():
    assert python("-c", RESET_UNUSED).stdout.split() == ["2.0"]


def test_a_float_argument_that_changes(rewritten):
    def fn(a, slope):
        return F.leaky_relu(a, slope) * a

    compiled = torch.compile(fn, backend=FORCED, dynamic=True)
    for slope in (0.5, 2.0, 0.5):
        assert_agrees(compiled, fn, normal(5, 6, grad=False), slope)
    assert rewritten() == ["gate"]


def test_dynamic_rows_compile_once():
    compiled = torch.compile(model, backend=FORCED, dynamic=True, fullgraph=True)
    assert fused_ops(compiled, *inputs(10)) == TRAINING
    with torch._dynamo.config.patch(error_on_recompile=True):
        for rows in (11, 37, 140):
            assert_agrees(compiled, model, *inputs(rows))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(mode):
    compiled = torch.compile(model, backend=FORCED, fullgraph=True)
    with mode():
        arguments = inputs(grad=False)
        assert fused_ops(compiled, *arguments) == FORWARD
        torch.testing.assert_close(compiled(*arguments), model(*arguments))


@pytest.mark.parametrize(
    ("arguments", "setting", "expected"),
    [
        ({"mode": "max-autotune-no-cudagraphs"}, "max_autotune", True),
        ({"options": {"max_fusion_size": 7}}, "max_fusion_size", 7),
    ],
)
def test_mode_and_options_reach_inductor(arguments, setting, expected, monkeypatch):
    seen = []

    def compile_fx(graph, example_inputs, config_patches, **_):
        seen.append(config_patches)
        return graph.forward

    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", compile_fx)
    torch.compile(model, backend=FORCED, **arguments)(*inputs())
    assert seen[0][setting] == expected


def test_direct_ops_compile_without_a_graph_break():
    def fn(x, w, y):
        h = ops.sinkhorn(ops.gate(x, x.flip(-1)).unflatten(-1, (4, 4)), 4, log=True).flatten(-2)
        return ops.linear_cross_entropy(h, w, y), ops.linear_logsumexp(h, w)

    arguments = inputs(grad=False)
    loss, partition = torch.compile(fn, backend=inductor_ext.backend, fullgraph=True, dynamic=True)(*arguments)
    torch.testing.assert_close((loss, partition), (model(*arguments), fn(*arguments)[1]))


def test_every_option_of_the_direct_loss_compiles():
    def fn(x, w, y):
        options = {"softcap": 5.0, "label_smoothing": 0.1, "z_loss": 0.01, "return_mean_logits": True}
        return ops.linear_cross_entropy(x, w, y, class_weight=w.detach()[:, 0].abs(), rows=y > 9, **options)

    arguments = inputs()
    runs = torch.compile(fn, backend="aot_eager", fullgraph=True, dynamic=True)(*arguments), fn(*arguments)
    torch.testing.assert_close(*([loss, means, *torch.autograd.grad(loss, arguments[:2])] for loss, means in runs))


def test_two_backwards_through_a_scaled_loss(rewritten):
    x, w, y = inputs()
    loss = torch.compile(lambda x, w, y: F.cross_entropy(x @ w.T, y), backend=FORCED)(x, w, y) * 3
    first = torch.autograd.grad(loss, (x, w), retain_graph=True)
    want = torch.autograd.grad(F.cross_entropy(x @ w.T, y) * 3, (x, w))
    torch.testing.assert_close((first, torch.autograd.grad(loss, (x, w))), (want, want))
    assert rewritten() == ["logsumexp"]


def test_an_unknown_option_is_named():
    with pytest.raises(RuntimeError, match="no_such_option"):
        torch.compile(model, backend=FORCED, options={"no_such_option": 1})(*inputs())


def kernels_of(fn, backend, *arguments):
    """How many kernels Inductor generates, and whether it calls the gate's op beside them."""
    metrics.reset()
    with torch._inductor.config.patch(force_disable_caches=True), torch.no_grad():
        out, (code,) = run_and_get_code(torch.compile(fn, backend=backend), *arguments)
        torch.testing.assert_close(out, fn(*arguments))
    return metrics.generated_kernel_count, "torch.ops.inductor_ext.gate.default(" in code


def test_a_lowered_gate_fuses_with_its_neighbours_as_stock_does():
    def fn(a, b):
        return (F.gelu(a + 1) * b.sin()).cos()

    arguments = normal(8, 64), normal(8, 64)
    assert FORCED.explain(fn, *arguments).rewrites
    (ours, called), (stock, _) = kernels_of(fn, FORCED, *arguments), kernels_of(fn, "inductor", *arguments)
    assert (ours, called) == (stock, False)


@pytest.mark.parametrize(("activation", "rewritten"), [(F.silu, True), (F.gelu, False)])
def test_a_gate_before_a_pad_takes_no_more_kernels_than_stock(activation, rewritten, monkeypatch):
    monkeypatch.setattr(Judges, "card_of", lambda self, node: cards.named("h100"))

    def fn(a, b):
        return F.pad(activation(a) * b, (0, 0, 0, 7))

    arguments = [normal(33, 64, dtype=torch.bfloat16, grad=False) for _ in range(2)]
    assert kernels_of(fn, inductor_ext.backend, *arguments) == kernels_of(fn, "inductor", *arguments) == (1, False)
    assert bool(inductor_ext.explain(fn, *arguments).rewrites) == rewritten


def test_a_graph_with_no_match_is_stocks_own_cache_entry():
    def fn(x):
        return x.sin() + x.softmax(-1)

    x = normal(4, 4, grad=False)
    want = torch.compile(fn)(x)
    torch.compiler.reset()
    counters.clear()
    assert torch.equal(torch.compile(fn, backend=FORCED)(x), want)
    assert counters["aot_autograd"]["autograd_cache_hit"] == 1


def test_other_compile_calls_are_unaffected():
    settings = torch._inductor.config.get_config_copy(), torch._dynamo.config.get_config_copy()
    assert fused_ops(torch.compile(model, backend=FORCED), *inputs(grad=False)) == FORWARD
    assert (torch._inductor.config.get_config_copy(), torch._dynamo.config.get_config_copy()) == settings
    assert fused_ops(torch.compile(model), *inputs(grad=False)) == set()


def test_the_environment_variable_forces(monkeypatch):
    assert not inductor_ext.explain(model, *inputs()).rewrites
    monkeypatch.setenv("INDUCTOR_EXT_FORCE", "1")
    assert len(inductor_ext.explain(model, *inputs()).rewrites) == 3
    assert not inductor_ext.Backend(force=False).explain(model, *inputs()).rewrites
    monkeypatch.setenv("INDUCTOR_EXT_FORCE", "always")
    with pytest.raises(ValueError, match="INDUCTOR_EXT_FORCE must be 1, 0, true or false, not 'always'"):
        inductor_ext.explain(model, *inputs())


@pytest.mark.parametrize(
    ("text", "message"), [("1GB", "INDUCTOR_EXT_WORKSPACE must be a whole number"), ("1000", "at least 134217728")]
)
def test_a_bad_workspace_variable(text, message, monkeypatch):
    monkeypatch.setenv("INDUCTOR_EXT_WORKSPACE", text)
    with pytest.raises(ValueError, match=message):
        inductor_ext.explain(model, *inputs())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *(({"force": "no"}, "force must be"), ({"dump": 1}, "dump must be")),
        *(({"drop_logits": 1}, "drop_logits must be"), ({"workspace": "1 GiB"}, "workspace must be")),
    ],
)
def test_bad_settings(arguments, message):
    with pytest.raises(TypeError, match=message):
        inductor_ext.Backend(**arguments)


def test_an_unknown_setting_lists_the_valid_ones(monkeypatch):
    with pytest.raises(TypeError, match=r"forse\. The settings are force, dump, drop_logits, workspace, rec"):
        inductor_ext.Backend(forse=True)
    with pytest.raises(RuntimeError, match=r"Pass force as inductor_ext.Backend\(force=\.\.\.\)"):
        torch.compile(model, backend=FORCED, options={"force": True})(*inputs())
    monkeypatch.setenv("INDUCTOR_EXT_DROP", "1")
    with pytest.raises(ValueError, match=r"no setting INDUCTOR_EXT_DROP\. The settings are INDUCTOR_EXT_FORCE, IND"):
        inductor_ext.explain(model, *inputs())


def test_a_failure_in_analysis_warns_and_compiles_the_untouched_graph(monkeypatch, tmp_path):
    def broken(self, graph):
        graph.tensor(self.inputs[0]).sin()
        raise KeyError("oops")

    monkeypatch.setattr(Gate, "replace", broken)  # The last family: the other two are already spliced in.
    compiled = torch.compile(model, backend=inductor_ext.Backend(force=True, dump=tmp_path))
    with pytest.warns(RuntimeWarning, match="analysis failed with KeyError"):
        assert fused_ops(compiled, *inputs(grad=False)) == set()
    before, after = (next(tmp_path.glob(f"*_{stage}.py")).read_text() for stage in ("before", "after"))
    assert before == after
    assert "analysis failed" in next(tmp_path.glob("*_report.txt")).read_text()


def test_dump(monkeypatch, tmp_path):
    monkeypatch.setenv("INDUCTOR_EXT_DUMP", str(tmp_path / "new" / "folder"))
    torch.compile(model, backend=FORCED)(*inputs(grad=False))
    after, before, report = (path.read_text() for path in sorted(tmp_path.glob("new/folder/*")))
    assert "log_softmax(-1)" in before and "torch.ops.inductor_ext" not in before
    assert all(f"torch.ops.inductor_ext.{op}.default" in after for op in ("gate", *FORWARD))
    assert "3 rewritten" in report


def test_a_dump_directory_that_cannot_be_made(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(RuntimeError, match="cannot write to the dump directory"):
        torch.compile(model, backend=inductor_ext.Backend(dump=tmp_path / "file"))(*inputs())


def test_the_autocast_dtype_is_part_of_the_cache_key():
    def fn(x, w):
        return F.silu(x @ w.T) * (x @ w.flip(0).T)

    for dtype in (torch.bfloat16, torch.float16):
        torch.compiler.reset()
        with torch.autocast(DEVICE, dtype):
            assert torch.compile(fn, backend=FORCED)(*inputs(grad=False)[:2]).dtype == dtype


def test_the_cpp_wrapper(monkeypatch):
    def generating(graph):
        stores_binaries[graph.is_backward] = inductor_config.triton.store_cubin
        return generate(graph)

    def fn(x, up, down, y):
        hidden = F.glu(x @ up.T) @ down.T
        return F.cross_entropy(hidden @ up.T, y), hidden.log_softmax(0).log_softmax(1), x.tanh() * hidden

    given = normal(8, 16), normal(32, 16, std=0.3), normal(16, 16, std=0.3), labels(8, classes=32)
    assert len(FORCED.explain(fn, *given).rewrites) == 4
    stores_binaries, generate = {}, GraphLowering.codegen_with_cpp_wrapper
    monkeypatch.setattr(GraphLowering, "codegen_with_cpp_wrapper", generating)
    with inductor_config.patch(fx_graph_cache=False):
        assert_agrees(torch.compile(fn, backend=FORCED, options={"cpp_wrapper": True}), fn, *given)
    assert stores_binaries == {False: True, True: True}


IMPORT = """
import os, sys, warnings, torch

def state():
    flags = torch.get_float32_matmul_precision(), torch.get_default_dtype(), torch.is_grad_enabled()
    return dict(os.environ), flags, torch.get_rng_state().tolist()

before = state()
import inductor_ext
assert state() == before
assert not torch.cuda.is_initialized()
assert "torch._inductor" not in sys.modules and "kernels" not in sys.modules
"""


def test_importing_changes_nothing():
    assert python("-c", IMPORT, env={"TORCHINDUCTOR_CACHE_DIR": None}).returncode == 0
