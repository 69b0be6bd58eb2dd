"""Graphs that PyTorch stores and loads again: its caches, the precompile cache and `aot_compile`."""

import json
import shutil

import pytest
import torch
import torch.nn.functional as F
from support import FORCED, ROOT, assert_agrees, labels, normal, python

import inductor_ext

pytestmark = pytest.mark.every_release

RUN = """
import json, torch, inductor_ext
import torch.nn.functional as F
from torch._dynamo.utils import counters

def loss_and_logits(x, w):
    return (z := x @ w.T).logsumexp(-1).mean(), z

def direct(x, w):
    return inductor_ext.ops.gate(x, w, "relu").sum(), x

def operator(x, w):
    return torch.ops.inductor_ext.gate(x, w, "relu", 0.0).sum(), x

def rewritten(x, w):
    return (F.silu(x) * w).sum(), x

def gradient(fn):
    torch.manual_seed(0)
    x, w = torch.randn(6, 6, requires_grad=True), torch.randn(6, 6, requires_grad=True)
    loss, z = fn(x, w)
    return torch.autograd.grad(loss + z.square().mean(), w)[0].sum().item()

found = {}
for fn, backend in CASES:
    counters.clear()
    ratio = gradient(torch.compile(fn, backend=backend)) / gradient(fn)
    found[fn.__name__] = ratio, bool(counters["stats"]), bool(counters["aot_autograd"]["autograd_cache_hit"])
torch.compiler.save_cache_artifacts()
print(json.dumps(found))
"""


def runner(folder, cases, **env):
    """Each run gives, by function: its gradient over eager's, whether Dynamo traced it, and whether a cache hit."""
    shutil.copytree(ROOT / "inductor_ext", folder / "inductor_ext")
    (folder / "run.py").write_text(RUN.replace("CASES", cases))
    return lambda: json.loads(python("run.py", cwd=folder, env=env).stdout)


def upgrade(folder):
    """A backward that gives twice as much, in eager too."""
    source = folder / "inductor_ext" / "ops" / "_mlp" / "gate.py"
    source.write_text(source.read_text().replace("*_backward(grad,", "*_backward(2 * grad,") + f"# {folder}")


@pytest.mark.slow
def test_caches_hit_until_a_backward_changes(tmp_path):
    run = runner(
        tmp_path, "(direct, 'inductor'), (operator, 'inductor'), (rewritten, inductor_ext.Backend(force=True))"
    )
    run()
    assert run() == {name: [pytest.approx(1), True, True] for name in ("direct", "operator", "rewritten")}
    upgrade(tmp_path)
    ratios = {"direct": 1, "operator": 1, "rewritten": 2}
    assert run() == {name: [pytest.approx(ratio), True, False] for name, ratio in ratios.items()}


@pytest.mark.slow
def test_a_warm_start_from_the_precompile_cache(tmp_path):
    cases = "[(fn, inductor_ext.Backend(force=True)) for fn in (loss_and_logits, rewritten)]"
    run = runner(tmp_path, cases, TORCH_CACHING_PRECOMPILE="1", TORCHINDUCTOR_CACHE_DIR=str(tmp_path / "cache"))
    for traced in (True, False):
        assert [found[:2] for found in run().values()] == [[pytest.approx(1, rel=1e-5), traced]] * 2
    upgrade(tmp_path)
    assert run()["rewritten"][:2] == [pytest.approx(2), True]


def loss_and_logits(x, w, y):
    return F.cross_entropy(z := x @ w.T, y), z


def loss_alone(x, w, y):
    return F.cross_entropy(x @ w.T, y)


def head():
    return normal(12, 16), normal(40, 16), labels(12, classes=40)


def ahead_of_time(fn, **options):
    with torch._dynamo.config.patch(enable_aot_compile=True):
        return torch.compile(fn, fullgraph=True, **options).aot_compile((head(), {}))


def test_aot_compile_after_install(tmp_path):
    inductor_ext.install(inductor_ext.Backend(force=True, drop_logits=True, dump=tmp_path))
    try:
        compiled = ahead_of_time(loss_and_logits)
    finally:
        inductor_ext.uninstall()
    compiled.save_compiled_function(tmp_path / "saved")
    with open(tmp_path / "saved", "rb") as file:
        assert_agrees(torch.compiler.load_compiled_function(file), loss_and_logits, *head())
    assert "1 rewritten" in next(tmp_path.glob("*report.txt")).read_text()


@torch._functorch.config.patch(donated_buffer=False)  # Else `create_graph` itself raises.
def test_a_stored_graph_refuses_a_second_derivative():
    x, w, y = head()
    loss = ahead_of_time(loss_alone, backend=FORCED)(x, w, y)
    (slope,) = torch.autograd.grad(loss, x, create_graph=True)
    with pytest.raises(RuntimeError, match="double backward"):
        torch.autograd.grad(loss + slope.square().sum(), x)
