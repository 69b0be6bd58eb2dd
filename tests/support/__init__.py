"""Inputs, and the comparison with eager and float64 that most tests share."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.utils._pytree import tree_leaves

import inductor_ext
from inductor_ext._compiler.outputs import finishing
from inductor_ext._compiler.rewrite import rewrite
from inductor_ext._compiler.trace import traces_of
from inductor_ext._settings import Settings
from inductor_ext.patterns.core.lift import lift

ROOT = Path(__file__).parents[2]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
# An error passes if it is within twice eager's own, or below this.
FLOOR = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}
FORCED = inductor_ext.Backend(force=True)


def each(cases):
    return pytest.mark.parametrize("fn", cases.values(), ids=cases.keys())


def normal(*shape, std=1.0, dtype=torch.float32, device=DEVICE, grad=True):
    return (torch.randn(shape) * std).to(device, dtype).requires_grad_(grad)


def labels(*shape, classes, ignored=0.0, device=DEVICE):
    return torch.randint(classes, shape).masked_fill(torch.rand(shape) < ignored, -100).to(device)


def up(t):
    """`.float()`, except that a float64 reference stays float64."""
    return t if t.dtype == torch.float64 else t.float()


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -grad


def lifted(fn, *inputs):
    """The lift of a function's result, back to its inputs."""
    found = []

    def backend(graph, example_inputs):
        (result,) = next(traces_of(graph)).graph.output_node().all_input_nodes
        found.append(lift(result))
        return graph.forward

    torch.compiler.reset()
    torch.compile(fn, backend=backend, fullgraph=True, dynamic=False)(*inputs)
    return found[0]


def error(got, want):
    finite = want.isfinite()
    return float((got.double() - want.double())[finite].norm() / want[finite].double().norm().clamp_min(1e-30))


def _fresh(t, widen):
    if not isinstance(t, torch.Tensor):
        return t
    dtype = torch.float64 if widen and t.is_floating_point() else t.dtype
    memory = torch.empty(0, dtype=t.dtype, device=t.device).set_(t.untyped_storage()).to(dtype, copy=True)
    return memory.as_strided(t.shape, t.stride(), t.storage_offset()).detach().requires_grad_(t.requires_grad)


def results(fn, inputs, widen=False):
    """Outputs, gradients, and the inputs afterwards. Runs on copies that keep the inputs' strides and alignment."""
    inputs = [_fresh(t, widen) for t in inputs]
    outputs = tree_leaves(fn(*inputs))
    differentiable = [out for out in outputs if out.requires_grad]
    seed = torch.Generator().manual_seed(1)
    upstream = [(torch.randn(out.shape, generator=seed) + 0.5).bfloat16().to(out) for out in differentiable]
    if differentiable:
        torch.autograd.backward(differentiable, upstream)
    tensors = [t for t in inputs if isinstance(t, torch.Tensor)]
    named = {f"output {i}": out.detach() for i, out in enumerate(outputs)}
    named |= {f"gradient {i}": t.grad for i, t in enumerate(tensors) if t.grad is not None}
    return named | {f"input {i}": t.detach() for i, t in enumerate(tensors)}


def _assert_no_stray_entry(name, got, eager, exact, floor):
    """A norm hides a few wrong entries among many."""
    if (finite := got.isfinite() & eager.isfinite() & exact.isfinite()).any():
        got, eager, exact = (tensor[finite].double() for tensor in (got, eager, exact))
        excess = (got - exact).abs() - 4 * floor * (exact.abs() + exact.abs().mean()) - 4 * (eager - exact).abs().max()
        assert excess.max() <= 0, f"{name}: {got[excess.argmax()]:.7g} for {exact[excess.argmax()]:.7g}"


def assert_agrees(ours, reference, *inputs, precision=None, strides=False):
    """`ours` has the dtypes, shapes and non-finite values of `reference`, and is as close to float64."""
    got, eager, exact = results(ours, inputs), results(reference, inputs), results(reference, inputs, widen=True)
    assert got.keys() == eager.keys()
    floor = FLOOR[precision or inputs[0].dtype]
    for name, result in got.items():
        assert (result.dtype, result.shape) == (eager[name].dtype, eager[name].shape), name
        if strides and name.startswith("output"):
            assert [s for s, n in zip(result.stride(), result.shape, strict=True) if n > 1] == [
                s for s, n in zip(eager[name].stride(), result.shape, strict=True) if n > 1
            ], name
        assert any(torch.equal(result.isfinite(), t[name].isfinite()) for t in (eager, exact)), name
        allowed = max(floor, 2 * error(eager[name].nan_to_num(), exact[name]))
        found = error(result.nan_to_num(), exact[name])
        assert found <= allowed, f"{name}: {found:.1e} > {allowed:.1e}"
        _assert_no_stray_entry(name, result, eager[name], exact[name], floor)


def without_codegen(graph, example_inputs, graphs=None):
    """Stock up to and including AOTAutograd. Its graphs are added to `graphs`."""

    def keep(module, _):
        if graphs is not None:
            graphs.append(module.graph)
        return make_boxed_func(module.forward)

    return aot_autograd(fw_compiler=keep, partition_fn=min_cut_rematerialization_partition)(graph, example_inputs)


class Probe:
    """The backend up to and including AOTAutograd, without Inductor's seconds of code generation."""

    def __init__(self, force=True, autograd=True, **settings):
        self.autograd = autograd  # Without it, the rewritten graph runs as it is.
        self.settings = Settings(force=force, dump=None, **settings)
        self.rewrites, self.declined, self.graphs, self.compiled = [], [], [], 0

    def __call__(self, graph, example_inputs):
        earlier = len(self.graphs)
        report, finish = rewrite(graph, self.settings)
        compiled = without_codegen(graph, example_inputs, self.graphs) if self.autograd else graph.forward
        assert len(self.graphs) > earlier or not self.autograd
        # Only now: AOTAutograd may have Dynamo start again.
        self.compiled += 1
        self.rewrites += report.rewrites
        self.declined += report.declined
        return finishing(compiled, finish)

    @property
    def families(self):
        return sorted(rewrite.family for rewrite in self.rewrites)

    @property
    def ops(self):
        return [str(node.target) for graph in self.graphs for node in graph.nodes if node.op == "call_function"]


def probe(fn, *inputs, dynamic=False, precision=None, fullgraph=True, **settings):
    """Compile `fn` with every legal rewrite, check it against eager, and return what was done."""
    backend = Probe(**settings)
    compiled = torch.compile(fn, backend=backend, dynamic=dynamic, fullgraph=fullgraph)
    assert_agrees(compiled, fn, *inputs, precision=precision, strides=True)
    assert not [d for d in backend.declined if "analysis failed" in d.reason]
    return backend


def ops_run_by(fn, *args):
    """The package's ops, once for each call. Tracing calls them too, so `fn` must have been compiled already."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        fn(*args)
    return [event.name.split("::")[1] for event in profile.events() if event.name.startswith("inductor_ext::")]


def python(*args, env=None, cwd=ROOT, check=True):
    """Run a fresh interpreter that imports from `cwd`. A variable set to None is removed."""
    merged = {
        key: value
        for key, value in {
            **os.environ,
            "PYTHONPATH": os.pathsep.join([str(cwd), str(ROOT / "tests")]),
            **(env or {}),
        }.items()
        if value
    }
    done = subprocess.run([sys.executable, *map(str, args)], env=merged, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0 or not check, done.stdout[-2000:] + done.stderr[-4000:]
    return done
