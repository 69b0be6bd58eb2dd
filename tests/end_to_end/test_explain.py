import inspect
import json
import logging

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, FORCED, labels, normal
from torch import nn
from torch._dynamo.testing import CompileCounter

import inductor_ext
from inductor_ext._compiler import rewrite as _rewrite
from inductor_ext._compiler.judges import NO_GPU
from inductor_ext._settings import Settings

pytestmark = pytest.mark.every_release


class Layer(nn.Module):
    def __init__(self, graph_break=False):
        super().__init__()
        self.graph_break, self.activation = graph_break, nn.GELU()

    def forward(self, x, *, fn=None):
        if self.graph_break:
            torch._dynamo.graph_break()
        x = self.activation(x) * x
        return F.silu(x) * x[:, :1]


def line_of(text):
    lines, first = inspect.getsourcelines(Layer)
    return first + next(number for number, line in enumerate(lines) if text in line)


def test_entries_point_at_the_users_line():
    report = FORCED.explain(Layer(), normal(3, 5), fn="a keyword that explain must pass on")
    ((rewrite,), (declined,)) = report.rewrites, report.declined
    assert (rewrite.family, rewrite.code) == ("gate", "x = self.activation(x) * x")
    assert rewrite.source == f"{__file__}:{line_of(rewrite.code)}"
    assert (declined.family, declined.source) == ("gate", f"{__file__}:{line_of('F.silu')}")


def test_the_table():
    report = FORCED.explain(nn.Sequential(Layer(), Layer()), normal(3, 5))
    rewritten, declined = line_of("self.activation(x)"), line_of("F.silu")
    reason = "the operands are broadcast: float32[3, 5] and float32[3, 1]"
    detail = "gelu(a) * b on float32[3, 5], on its own: a and b are not projections of one input that it alone reads"
    assert str(report).splitlines() == [
        "inductor_ext: 2 rewritten, 2 declined",
        "result     family  times  shape  dtype    each saves  source              detail",
        f"rewritten  gate    2      3 x 5  float32              test_explain.py:{rewritten}  {detail}",
        "                                                                          > x = self.activation(x) * x",
        f"declined   gate    2      3 x 5  float32              test_explain.py:{declined}  {reason}",
        "                                                                          > return F.silu(x) * x[:, :1]",
    ]
    assert str(FORCED.explain(lambda x: x + 1, normal(3))) == "inductor_ext: no pattern found"


def test_json():
    report = FORCED.explain(Layer(), normal(3, 5))
    ((entry,), (declined,)) = (json.loads(report.to_json())[key] for key in ("rewrites", "declined"))
    assert entry == vars(report.rewrites[0]) | {"shape": [3, 5]}
    assert list(entry) == ["family", "source", "code", "detail", "shape", "saved_bytes", "dtype"]
    assert list(declined) == ["family", "source", "code", "reason", "shape", "dtype"]


def planned(fn, *inputs, **settings):
    """The one rewrite of a function that is never run, so that its sizes can be real ones."""
    reports = []

    def backend(graph, example_inputs):
        reports.append(_rewrite.rewrite(graph, Settings(force=True, **settings), dry_run=True)[0])
        raise RuntimeError("planned")

    with pytest.raises(Exception, match="RuntimeError: planned"):
        torch.compile(fn, backend=backend, dynamic=False)(*inputs)
    (only,) = reports[0].rewrites
    return only.shape, only.saved_bytes >> 20


def unwritten(*shape, grad=True):
    return torch.empty(shape, dtype=torch.bfloat16, device=DEVICE, requires_grad=grad)


def test_memory_estimates_are_near_what_the_benchmarks_measured():
    def mlp(x, gate, up, down):
        return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)

    def loss(x, w, y):
        return F.cross_entropy(F.linear(x, w).float(), y)

    def with_logits(x, w, y):
        return F.cross_entropy((logits := F.linear(x, w)).float(), y), logits

    up = unwritten(8192, 4096), unwritten(14336, 4096), unwritten(14336, 4096)
    assert planned(mlp, *up, unwritten(4096, 14336)) == ((8192, 14336), 672 - 448)
    assert planned(mlp, *up, unwritten(4096, 14336), recompute_mlp=True)[1] == 672
    assert planned(mlp, *up, unwritten(4096, 14336, grad=False))[1] == 0
    x, gate, other = (unwritten(8192, 2048) for _ in range(3))  # llama3.2-1b
    layers = 16 * planned(mlp, x, gate, other, unwritten(2048, 8192))[1]
    head = x, unwritten(128256, 2048), labels(8192, classes=9)
    assert layers + planned(with_logits, *head)[1] == pytest.approx(16365 - 11286, rel=0.15)
    x, gate, other = unwritten(8192, 640), unwritten(2048, 640), unwritten(2048, 640)  # gemma3-270m
    layers, head = 18 * planned(mlp, x, gate, other, unwritten(640, 2048))[1], (x, unwritten(262144, 640), head[2])
    shape, saved = planned(with_logits, *head)
    assert (shape, layers + saved) == ((8192, 262144), pytest.approx(16278 - 8767, rel=0.15))
    assert layers + planned(with_logits, *head, drop_logits=True)[1] == pytest.approx(16278 - 4671, rel=0.15)
    head = unwritten(8192, 896), unwritten(151936, 896), head[2]
    assert planned(loss, *head)[1] == pytest.approx(2648 - 782, rel=0.15)
    with torch.no_grad():
        assert planned(loss, *head)[1] == pytest.approx(2374 - 52, rel=0.15)


def test_rewrites_are_in_the_structured_trace(without_inductor, monkeypatch):
    artifacts = {}

    class Keep(logging.Handler):
        def emit(self, record):
            artifacts[record.metadata.get("artifact", {}).get("name")] = record.payload

    monkeypatch.setattr(logging.getLogger("torch.__trace"), "handlers", [Keep()])
    torch.compile(Layer(), backend=FORCED)(normal(3, 5))
    assert [entry["family"] for entry in json.loads(artifacts["inductor_ext_report"])["rewrites"]] == ["gate"]
    assert "torch.ops.inductor_ext.gate" in artifacts["inductor_ext_graph"]


def test_layers_that_share_a_graph_are_each_counted():
    assert len(FORCED.explain(nn.Sequential(*(Layer(graph_break=True) for _ in range(3))), normal(3, 5)).rewrites) == 3


def test_the_cpu_is_declined_by_default():
    report = inductor_ext.explain(lambda a: F.gelu(a) * a, torch.ones(3))
    assert [declined.reason for declined in report.declined] == [f"does not pay: {NO_GPU}"]


def test_a_compiled_module_can_be_explained():
    assert len(FORCED.explain(torch.compile(Layer(), backend="eager"), normal(3, 5)).rewrites) == 1


def test_later_compiles_are_neither_used_up_nor_made_dynamic():
    def fn(a):
        return F.gelu(a) * a

    for size in range(2, 14):
        assert len(FORCED.explain(fn, normal(size)).rewrites) == 1
    placeholders = []

    def backend(graph, example_inputs):
        placeholders.extend(example_inputs)
        return graph.forward

    torch.compile(fn, backend=backend)(normal(20))
    assert [type(placeholder) for placeholder in placeholders] == [torch.Tensor]


def test_earlier_compiles_are_kept():
    layer, counter = Layer(), CompileCounter()
    compiled = torch.compile(layer, backend=counter)
    compiled(normal(3, 5))
    for _ in range(2):
        assert len(FORCED.explain(layer, normal(3, 5)).rewrites) == 1
    compiled(normal(3, 5))
    assert counter.frame_count == 1


def test_not_callable():
    with pytest.raises(TypeError, match="needs a function or a module, not Tensor"):
        inductor_ext.explain(torch.ones(3))
