"""The forward and backward graphs that Inductor receives. Update with EXPECTTEST_ACCEPT=1."""

import operator

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from support import labels, normal, probe
from support.attention import flex_anywhere
from torch.fx.node import map_arg

from inductor_ext.kernels.specs import VERSION

pytestmark = pytest.mark.every_release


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
        return names.get(node, Name(node.op))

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
    return "\n".join(lines).replace(VERSION, "version")


def graphs(fn, *inputs):
    forward, backward = probe(fn, *inputs).graphs
    return f"forward\n{listing(forward)}\nbackward\n{listing(backward)}"


def test_gate():
    def mlp(x, gate, up, down):
        return F.linear(F.gelu(F.linear(x, gate)) * F.linear(x, up), down)

    assert_expected_inline(
        graphs(mlp, normal(3, 4), normal(8, 4, grad=False), normal(8, 4, grad=False), normal(4, 8, grad=False)),
        """\
forward
t0 = inductor_ext.mlp_up(in[3,4], in[8,4], None, in[8,4], None, None, None, None, None, 'packing=separate; formula=gelu(a) * b #version', True)
t1 = t(in[4,8])
t2 = mm(t0[0], t1)
backward
t0 = inductor_ext.mlp_up_backward(grad[3,4], in[4,8], in[3,16], None, None, None, None, 'packing=separate; formula=gelu(a) * b #version', False, False, 0)
t1 = inductor_ext.opaque_copy(in[8,4], t0[0])
t2 = cat([t1, in[8,4]])
t3 = t(t2)
t4 = t(t3)
t5 = mm(t0[0], t4)""",
    )


def test_logsumexp():
    def partition(x, w, bias):
        return (3 * torch.tanh(F.linear(x, w, bias) / 3)).logsumexp(-1)

    assert_expected_inline(
        graphs(partition, normal(2, 3, 4), normal(9, 4), normal(9)),
        """\
forward
t0 = inductor_ext.opaque_copy(in[9])
t1 = inductor_ext.linear_statistics(in[2,3,4], in[9,4], t0, None, None, None, None, None, None, None, None, 'transform=tanh(u / 3) * 3; keeps.exponentials #version', 1073741824)
t2 = select.int(t1[0], 0, 0)
t3 = select.int(t1[0], 0, 1)
t4 = add.Tensor(t2, t3)
t5 = clone(t4)
t6 = view(t5, [2, 3])
backward
t0 = view(grad[2,3], [6])
t1 = select_backward(t0, [6, 6], 0, 1)
t2 = slice.Tensor(t1, 0, 1, 9223372036854775807)
t3 = ne.Scalar(t2, 0)
t4 = any.dim(t3, 0)
t5 = select.int(in[2,6], 0, 0)
t6 = eq.Scalar(t5, 0)
t7 = bitwise_and.Tensor(t4, t6)
t8 = inductor_ext.linear_statistics_backward(in[2,3,4], in[9,4], in[9], None, None, t7, None, None, None, None, in[6,6], t1, in[128,64], in[2,6], 'transform=tanh(u / 3) * 3; trained.x; trained.weight; trained.bias; keeps.exponentials #version', 1073741824)""",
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
t4 = _to_copy(t1)
t5 = new_ones(t4, [])
t6 = reciprocal(t5)
t7 = mul.Tensor(t6, 1)
t8 = scalar_tensor(0.0)
t9 = where.self(t1, t7, t8)
t10 = eq.Scalar(t5, 0)
t11 = new_zeros(t5, [])
t12 = scalar_tensor(nan)
t13 = where.self(t10, t12, t11)
t14 = mul.Tensor(t4, t9)
t15 = mul.Tensor(t14, -1.0)
t16 = new_full(t1, [], 0.0)
t17 = ne.Tensor(t1, t16)
t18 = expand(t15, [3])
t19 = _to_copy(t1)
t20 = expand(t19, [3])
t21 = inductor_ext.opaque_copy(t18)
t22 = inductor_ext.opaque_copy(t20)
t23 = stack([t21, t22])
t24 = inductor_ext.linear_statistics(in[3,4], in[9,4], None, None, None, t17, t3, None, None, None, t23, 'transform=u; objective=where(ne(t1, 0), t0 * where(ne(t1, 0), log_p, 0), 0); trained.x #version', 1073741824)
t25 = select.int(t24[0], 0, 3)
t26 = full([], 0.0)
t27 = new_full(t26, [], 0.0)
t28 = ne.Tensor(t1, t27)
t29 = where.self(t28, t25, t27)
t30 = mul.Tensor(t15, t29)
t31 = where.self(t28, t30, t27)
t32 = sum(t31)
t33 = add.Tensor(t32, t13)
t34 = add.Tensor(t33, t24[4])
backward
t0 = view(grad[], [1])
t1 = inductor_ext.scaled(in[3,4], t0, torch.float32, 0)""",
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
t0 = inductor_ext.opaque_copy(in[5,4,4])
t1 = inductor_ext.sinkhorn(t0, None, None, None, None, None, None, 'half_steps=40; first_dim=-2; log; first.damping=1.0; second.damping=1.0; matrix; exp; dtype=float32 #version', True)
backward
t0 = inductor_ext.sinkhorn_backward(in[5,4,4], None, None, None, None, None, None, grad[5,4,4], None, None, None, 'half_steps=40; first_dim=-2; log; first.damping=1.0; second.damping=1.0; matrix; exp; dtype=float32 #version', False)""",
    )


def attention(q, k, v, real=None):
    places = torch.arange(5, device=q.device)
    mask = places <= places[:, None]
    k, v = (t.repeat_interleave(2, 1) for t in (k, v))
    return F.scaled_dot_product_attention(q, k, v, mask if real is None else mask & real)


def attention_calls(*others):
    """PyTorch chooses a kernel by the device, so only what it is called with is listed."""
    operands = (normal(1, heads, 5, 16, dtype=torch.bfloat16) * 1 for heads in (4, 2, 2))
    forward, backward = probe(attention, *operands, *others).graphs
    calls = [node for graph in (forward, backward) for node in graph.nodes if "attention" in str(node.target)]

    def described(value):
        value = value.meta.get("val") if isinstance(value, torch.fx.Node) else value
        return list(value.shape) if isinstance(value, torch.Tensor) else value

    return [(str(node.target), *map(described, node.args)) for node in calls], listing(forward)


def test_causal_attention():
    ((name, *arguments), (gradient, *_)), forward = attention_calls()
    assert name.startswith("aten._scaled_dot_product") and "backward" in gradient
    assert arguments[:3] == [[1, 4, 5, 16], [1, 2, 5, 16], [1, 2, 5, 16]] and arguments[-1] is True
    assert "arange" not in forward and "expand" not in forward


def test_padded_attention():
    with flex_anywhere():
        (blocks, flex, gradient), forward = attention_calls(labels(5, classes=2) > 0)
    assert blocks == ("inductor_ext.attention_blocks.default", [1, 1, 5, 16])  # The keys are padded.
    assert flex[:4] == ("flex_attention", [1, 4, 5, 16], [1, 2, 16, 16], [1, 2, 16, 16])
    assert gradient[0] == "flex_attention_backward" and "where" not in forward
