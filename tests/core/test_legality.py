"""Programs that contain a pattern, where replacing it would change their meaning."""

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, FORCED, Probe, Reverse, assert_agrees, labels, normal, probe
from torch.testing._internal.two_tensor import TwoTensor

pytestmark = pytest.mark.every_release


class StraightThroughGate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        return F.gelu(a) * b

    @staticmethod
    def backward(ctx, grad):
        return grad, grad


@torch.compiler.allow_in_graph
def hidden_straight_through(a, b):
    return StraightThroughGate.apply(a, b)


@torch.compiler.allow_in_graph
def hidden_doubling(t):
    t.mul_(2)
    return t.sum()


def hooked(a, b):
    g = F.gelu(a)
    g.register_hook(lambda grad: grad * 3)
    return g * b


def hooked_after_use(a, b):
    g = F.gelu(a)
    out = g * b
    return out, Reverse.apply(g)


def activation_without_grad(a, b):
    with torch.no_grad():
        g = F.gelu(a)
    return g * b


def input_overwritten_between(a, b):
    a = a.detach().clone()
    g = F.gelu(a)
    a.zero_()
    return g * b


def input_overwritten_through_a_view(a, b):
    a = a.detach().clone()
    row = a[0]
    g = F.gelu(a)
    row += 1
    return g * b


def input_overwritten_by_an_unknown_function(a, b):
    a = a.detach().clone()
    g = F.gelu(a)
    total = hidden_doubling(a)
    return g * b, total


def activation_edited_by_index(a, b):
    g = F.gelu(a)
    g[0] = 5
    return g * b


def activation_edited_through_data(a, b):
    g = F.gelu(a)
    g.data.mul_(2)
    return g * b


def activation_transposed_in_place(a, b):
    g = F.gelu(a)
    g.t_()
    return g * b


def logits_edited_behind_a_view(a, b):
    z = a @ b.T
    flat = z.view(-1, 6)
    z[:, 0] = -9
    return flat.logsumexp(-1)


def loop_input_overwritten_afterwards(a, b):
    z = a + b
    out = z.log_softmax(-1).log_softmax(-2)
    z.mul_(2)
    return out, z


def loop_input_overwritten_afterwards_by_an_unknown_function(a, b):
    z = a + b
    return z.log_softmax(-1).log_softmax(-2), hidden_doubling(z)


def saved_result_edited_through_data(a, b):
    out = (a + b).log_softmax(-1).log_softmax(-2)
    out.data.mul_(0.9)
    return out


def sums_without_grad(a, b):
    p = (a + b).exp()
    for dim in (0, 1, 0, 1):
        with torch.no_grad():
            total = p.sum(dim, keepdim=True)
        p = p / total
    return p


def logits_scaled_without_grad(a, b):
    z = a @ b.T
    with torch.no_grad():
        z.mul_(0.5)
    return z.logsumexp(-1)


def logits_viewed_without_grad(a, b):
    z = a @ b.T
    with torch.no_grad():
        view = z.view(-1, 6)
    return view.logsumexp(-1), z


UNSAFE = [
    (hooked_after_use, "may watch its gradient"),
    (activation_without_grad, "grad mode changes"),
    (sums_without_grad, "grad mode changes"),
    (logits_scaled_without_grad, "edited in place under no_grad"),
    (logits_viewed_without_grad, "taken under no_grad"),
    (input_overwritten_between, "`zero_` writes in place"),
    (input_overwritten_through_a_view, "`iadd` writes in place"),
    (input_overwritten_by_an_unknown_function, "`hidden_doubling` may write"),
    (activation_edited_by_index, "`setitem` writes in place"),
    (activation_edited_through_data, "in place within the pattern"),
    (logits_edited_behind_a_view, "`setitem` writes in place"),
    (lambda a, b: (F.relu(h := a @ b.flip(0) + a, inplace=True) * b, h), "`relu` writes in place"),
    (saved_result_edited_through_data, "through `.data`"),
    (loop_input_overwritten_afterwards, "`mul_` later overwrites"),
    (loop_input_overwritten_afterwards_by_an_unknown_function, "later overwrites"),
    (lambda a, b: F.gelu(a).half().to(b.dtype) * b, "torch.float16"),
    (lambda a, b: (a @ b.T).bfloat16().to(b.dtype).logsumexp(-1), "torch.bfloat16"),
    (lambda a, b: F.gelu(a.double()) * b.double(), "torch.float64 is left to stock"),
    (lambda a, b: F.gelu(a[:0]) * b[:0], "empty"),
    (lambda a, b: torch.func.grad(lambda a: (F.gelu(a) * b).sum())(a), "torch.func"),
    (lambda a, b: torch.vmap(lambda a, b: F.gelu(a) * b)(a, b), "under vmap"),
]


def gate(a, b):
    return F.gelu(a) * b


UNSEEN = [  # Each with the nearest program that is rewritten.
    (lambda a, b: F.gelu(a).detach() * b, lambda a, b: F.gelu(a.detach()) * b),
    (lambda a, b: F.gelu(a).data * b, lambda a, b: F.gelu(a.data) * b),
    (lambda a, b: Reverse.apply(F.gelu(a)) * b, lambda a, b: F.gelu(Reverse.apply(a)) * b),
    (lambda a, b: Reverse.apply(a @ b.T).logsumexp(-1), lambda a, b: (Reverse.apply(a) @ b.T).logsumexp(-1)),
    (lambda a, b: F.gelu(a @ b.T).detach() * (a @ b), lambda a, b: F.gelu(a @ b.T) * (a @ b)),
    (lambda a, b: StraightThroughGate.apply(a, b), gate),
    (lambda a, b: hidden_straight_through(a, b), gate),
    (hooked, gate),
    (activation_transposed_in_place, lambda a, b: F.gelu(a).t() * b),
    (lambda a, b: F.relu((a * 9).long()) * (b * 9).long(), lambda a, b: F.relu(a * 9) * (b * 9)),
]


@pytest.mark.parametrize(("fn", "twin"), UNSEEN)
def test_what_only_looks_like_a_pattern(fn, twin):
    given = normal(6, 6, std=2), normal(6, 6)
    assert not probe(fn, *given, fullgraph=False).rewrites
    assert len(probe(twin, *given, fullgraph=False).rewrites) == 1


@pytest.mark.parametrize(("fn", "reason"), UNSAFE)
def test_left_to_stock(fn, reason):
    done = probe(fn, normal(6, 6, std=2), normal(6, 6), fullgraph=False)
    assert not done.rewrites
    assert any(reason in declined.reason for declined in done.declined), done.declined


def input_overwritten_before(a, b):
    a = a * 2
    a.add_(1)
    a[0] = 3
    return F.gelu(a) * b


def all_without_grad(a, b):
    with torch.no_grad():
        a = a.clone()
        out = F.gelu(a) * b
        a.zero_()
    return out * b, a


def result_scaled_by_a_foreach_op(a, b):
    out = F.glu(a[None] @ b)
    torch._foreach_mul_([out], 2.0)
    return out + 1


def returned_logits_scaled_by_a_foreach_op(a, b):
    z = a.detach() @ b.detach()
    total = z.logsumexp(-1)
    torch._foreach_mul_([z], 2.0)
    return total, z


def returned_logits_written_through_a_view(a, b):
    z = a.detach() @ b.detach()
    total = z.logsumexp(-1)
    z[None].mul_(2)
    return total, z


def unrelated_write_between(a, b):
    other = b.clone()
    g = F.gelu(a)
    other.mul_(2)
    return g * b, other


def view_from_a_function_after_a_write(a, b):
    b = b.clone()
    b[1] = 0.3
    return (Reverse.apply(b) @ a).logsumexp(-1)


def weight_view_without_grad(a, b):
    with torch.no_grad():
        w = b.T.clone()
    return (a @ w).logsumexp(-1)


@pytest.mark.parametrize(
    "fn",
    [
        input_overwritten_before,
        all_without_grad,
        result_scaled_by_a_foreach_op,
        returned_logits_scaled_by_a_foreach_op,
        returned_logits_written_through_a_view,
        unrelated_write_between,
        weight_view_without_grad,
        view_from_a_function_after_a_write,
        lambda a, b: F.gelu(a.detach()) * Reverse.apply(b),
        lambda a, b: Reverse.apply(F.gelu(a) * b),
        lambda a, b: F.gelu(a) * (b * 2).add_(a),
        lambda a, b: F.gelu(a).add_(1) * b,
        lambda a, b: (F.relu(h := a + 1, inplace=True) * b, h),
    ],
)
def test_still_rewritten(fn):
    assert len(probe(fn, normal(6, 6, std=2), normal(6, 6)).rewrites) == 1


@pytest.mark.parametrize("fn", [lambda a, b: F.gelu(a) * b, lambda a, b: (a @ b.T).logsumexp(-1)])
def test_a_tensor_subclass_is_declined(fn):
    a, b = (TwoTensor(normal(4, 4, grad=False), normal(4, 4, grad=False)) for _ in range(2))
    report = FORCED.explain(fn, a, b)
    assert not report.rewrites
    assert "not TwoTensor" in report.declined[0].reason


def test_meta_tensors_are_explained_but_not_rewritten():
    def fn(a):
        return F.gelu(a) * a

    meta = torch.ones(3, device="meta")
    assert len(FORCED.explain(fn, meta).rewrites) == 1
    torch.compile(fn, backend=(done := Probe()))(meta)
    assert [declined.reason for declined in done.declined] == ["does not pay: meta tensors are left to stock Inductor"]


@pytest.mark.parametrize("setting", ["slope", "eps", "cap"])
def test_a_float_that_changes_between_calls_is_not_baked_in(setting):
    def fn(z, number):
        if setting == "slope":
            return F.leaky_relu(z, number) * z
        if setting == "cap":
            return (torch.tanh(z @ z.T / number) * number).logsumexp(-1)
        p = z.exp()
        for dim in (0, 1, 0):
            p = p / (p.sum(dim, keepdim=True) + number)
        return p

    done = Probe()
    compiled = torch.compile(fn, backend=done, dynamic=True, fullgraph=True)
    for number in (0.5, 2.0, 3.0):
        assert_agrees(compiled, fn, normal(5, 6), number)
    assert done.rewrites and not done.declined


def test_a_row_count_that_depends_on_data():
    def fn(x, w, y):
        keep = (y >= 0).nonzero()[:, 0]
        h = F.gelu(x[keep]) * x[keep]
        return F.cross_entropy(h @ w.T, y[keep])

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        done = probe(fn, normal(20, 8), normal(30, 8), labels(20, classes=30, ignored=0.4))
    assert done.families == ["gate", "logsumexp"]


def test_dynamic_matrices_recompile_only_when_they_outgrow_the_registers():
    done = Probe()
    compiled = torch.compile(lambda z: z.log_softmax(-1).log_softmax(-2), backend=done, dynamic=True)
    for side in (4, 7, 64, 128, 130, 200):
        z = torch.randn(3, side, side, device=DEVICE)
        torch.testing.assert_close(compiled(z), z.log_softmax(-1).log_softmax(-2))
    assert (len(done.rewrites), len(done.declined)) == (2, 0)
