"""The forward and backward graphs that Inductor receives. Update with EXPECTTEST_ACCEPT=1."""

import operator

import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from support import labels, normal, probe
from torch.fx.node import map_arg


class Name(str):
    __repr__ = str.__str__


def listing(graph):
    """The graph without what varies between releases and devices: names, placeholder order, saved values, options."""
    names, lines = {}, []

    def name(node):
        if node.op == "placeholder":
            value = node.meta["val"]
            kind = "grad" if node.name.startswith("tangents") else "in"
            return Name(f"{kind}{list(value.shape)}".replace(" ", ""))
        return names[node]

    for node in graph.nodes:
        if node.op != "call_function":
            continue
        if node.target is operator.getitem:
            names[node] = Name(f"{name(node.args[0])}[{node.args[1]}]")
        elif node.target in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
            names[node] = name(node.args[0])
        else:
            names[node] = Name(f"t{len(lines)}")
            target = str(node.target).removesuffix(".default").removeprefix("aten.")
            lines.append(f"{names[node]} = {target}({', '.join(map(repr, map_arg(node.args, name)))})")
    return "\n".join(lines)


def graphs(fn, *inputs):
    forward, backward = probe(fn, *inputs).graphs
    return f"forward\n{listing(forward)}\nbackward\n{listing(backward)}"


def test_gate():
    def mlp(x, gate, up):
        return F.gelu(x @ gate) * (x @ up)

    assert_expected_inline(
        graphs(mlp, normal(3, 4), normal(4, 8, grad=False), normal(4, 8, grad=False)),
        """\
forward
t0 = mm(in[3,4], in[4,8])
t1 = mm(in[3,4], in[4,8])
t2 = inductor_ext.gate(t0, t1, 'gelu', 0.0)
t3 = t(in[4,8])
t4 = t(in[4,8])
backward
t0 = inductor_ext.gate_backward(grad[3,8], in[3,8], in[3,8], 'gelu', 0.0)
t1 = mm(t0[1], in[8,4])
t2 = mm(t0[0], in[8,4])
t3 = add.Tensor(t1, t2)""",
    )


def test_logsumexp():
    def partition(x, w, bias):
        return (3 * torch.tanh(F.linear(x, w, bias) / 3)).logsumexp(-1)

    assert_expected_inline(
        graphs(partition, normal(2, 3, 4), normal(9, 4), normal(9)),
        """\
forward
t0 = inductor_ext.linear_logsumexp(in[2,3,4], in[9,4], in[9], None, 3.0)
t1 = add.Tensor(t0[0], t0[1])
t2 = view(t1, [2, 3])
backward
t0 = view(grad[2,3], [6])
t1 = zeros([6])
t2 = inductor_ext.linear_logsumexp_backward(in[2,3,4], in[9,4], in[9], None, 3.0, [in[6], in[6], t0, t1], [True, True, True])""",
    )


def test_cross_entropy():
    def loss(x, w, y):
        return F.cross_entropy(F.linear(x, w), y, reduction="sum")

    assert_expected_inline(
        graphs(loss, normal(3, 4), normal(9, 4, grad=False), labels(3, classes=9)),
        """\
forward
t0 = view(in[3], [-1])
t1 = ne.Scalar(t0, -100)
t2 = scalar_tensor(0)
t3 = where.self(t1, t0, t2)
t4 = inductor_ext.linear_logsumexp(in[3,4], in[9,4], None, t3, None)
t5 = sub.Tensor(t4[0], t4[2])
t6 = add.Tensor(t4[1], t5)
t7 = scalar_tensor(0.0)
t8 = where.self(t1, t6, t7)
t9 = sum(t8)
backward
t0 = expand(grad[], [3])
t1 = scalar_tensor(0)
t2 = where.self(in[3], t0, t1)
t3 = neg(t2)
t4 = inductor_ext.linear_logsumexp_backward(in[3,4], in[9,4], None, in[3], None, [in[3], in[3], t2, t3], [True, False, False])""",
    )


def test_sinkhorn():
    def project(z):
        for _ in range(20):
            z = z.log_softmax(-2).log_softmax(-1)
        return z.exp()

    assert_expected_inline(
        graphs(project, normal(5, 4, 4)),
        """\
forward
t0 = inductor_ext.sinkhorn(in[5,4,4], 40, -2, True, 0.0)
t1 = exp(t0)
backward
t0 = mul.Tensor(grad[5,4,4], in[5,4,4])
t1 = inductor_ext.sinkhorn_backward(t0, in[5,4,4], 40, -2, True, 0.0)""",
    )
