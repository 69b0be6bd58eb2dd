import inspect

import pytest
import torch
import torch.nn.functional as F
from support import FORCED, normal
from torch import nn
from torch._dynamo.testing import CompileCounter

import inductor_ext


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
    alone = "a and b are not projections of one input that it alone reads"
    assert str(report).splitlines() == [
        "inductor_ext: 2 rewritten, 2 declined",
        "result     family  times  source              detail",
        f"rewritten  gate    2      test_explain.py:{rewritten}  gelu(a) * b on float32[3, 5], on its own: {alone}",
        "                                              > x = self.activation(x) * x",
        f"declined   gate    2      test_explain.py:{declined}  {reason}",
        "                                              > return F.silu(x) * x[:, :1]",
    ]
    assert str(FORCED.explain(lambda x: x + 1, normal(3))) == "inductor_ext: no pattern found"


def test_layers_that_share_a_graph_are_each_counted():
    assert len(FORCED.explain(nn.Sequential(*(Layer(graph_break=True) for _ in range(3))), normal(3, 5)).rewrites) == 3


def test_the_cpu_is_declined_by_default():
    report = inductor_ext.explain(lambda a: F.gelu(a) * a, torch.ones(3))
    assert [declined.reason for declined in report.declined] == ["does not pay: the kernels need a GPU"]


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
