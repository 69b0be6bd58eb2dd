"""A graph that returns a head's logits under `drop_logits`, and what is done with them afterwards."""

import copy
import io
import re

import pytest
import torch
import torch.nn.functional as F
from support import (
    DEVICE,
    DTYPES,
    Probe,
    Reverse,
    assert_agrees,
    each,
    error,
    labels,
    normal,
    ops_run_by,
    up,
    without_codegen,
)
from support.losses import FORWARD, V, loss, shifted
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import inductor_ext
from inductor_ext.kernels.loss.spec import Gradients, Results
from inductor_ext.ops._loss import scaled
from inductor_ext.ops._loss.dropped import DroppedLogits

pytestmark = [pytest.mark.every_release, pytest.mark.usefixtures("without_kernels")]

DEPTH = 16
SETTING = r"drop_logits=False.*INDUCTOR_EXT_DROP_LOGITS"


def head(dtype=torch.float32):
    floats = normal(2, 19, DEPTH, dtype=dtype), normal(V, DEPTH, std=0.5, dtype=dtype), normal(V, dtype=dtype)
    return *floats, labels(2, 19, classes=V, ignored=0.3)


def model(x, w, b):
    return F.linear(x.tanh(), w, b)


def dropping(fn=model, dynamic=False):
    return torch.compile(fn, backend=Probe(drop_logits=True), fullgraph=True, dynamic=dynamic)


@pytest.fixture
def fresh_state():
    """Most tests share the compiled model."""
    torch.manual_seed(0)


@pytest.fixture(scope="module")
def shared():
    torch.compiler.reset()
    return dropping()


@pytest.fixture
def anew():
    torch.compiler.reset()


class Calls(TorchDispatchMode):
    """Counts the fused op's calls, and the products that write logits."""

    fused = products = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if DroppedLogits in types:
            return NotImplemented
        result = op(*args, **(kwargs or {}))
        if op is torch.ops.inductor_ext.linear_statistics.default:
            self.fused, self.address = self.fused + 1, Gradients(*result[len(Results._fields) :]).weight.data_ptr()
        self.products += op.__name__ in ("mm.default", "addmm.default") and result.shape[-1] > 4 * DEPTH
        return result


def outside(compiled, use, *inputs, fn=model, **options):
    """Checks against eager, and returns what `use` ran."""
    calls = Calls()

    def ours(x, w, b, y):
        z = compiled(x, w, b)
        assert isinstance(z, DroppedLogits)
        with calls:
            return use(z, y)

    assert_agrees(ours, lambda x, w, b, y: use(fn(x, w, b), y), *inputs, **options)
    return calls


def picked(log_p, y):
    return log_p.gather(-1, y.clamp_min(0)[..., None])[..., 0]


def scaled_in_place(z, y):
    z = up(z)
    z /= 0.7
    return loss(z.mul_(1.5), y)


def with_a_learned_temperature(z, y):
    temperature = z.new_full((), 0.7).requires_grad_()
    total = loss(z / temperature, y)
    return total, *torch.autograd.grad(total, temperature, retain_graph=True)


def under_autocast(z, y):
    with torch.autocast(DEVICE, torch.bfloat16):
        return loss(z, y), z.logsumexp(-1), picked(z.log_softmax(-1), y)


def weights(z):
    return torch.linspace(0.5, 2, V, device=DEVICE).bfloat16().to(z.dtype)


SMOOTHED = torch.nn.CrossEntropyLoss(label_smoothing=0.1)
FUSED = {
    "flattened": lambda z, y: F.cross_entropy(up(z.flatten(0, 1)), y.flatten()),
    "as transformers": lambda z, y: F.cross_entropy(up(z).view(-1, V), shifted(y), reduction="sum"),
    "shifted": lambda z, y: loss(z[..., :-1, :].contiguous(), y[:, 1:]),
    "transposed": lambda z, y: F.cross_entropy(z.transpose(1, 2), y, reduction="none"),
    "a module": lambda z, y: SMOOTHED(z.clone().mT, y),
    "class weights": lambda z, y: loss(z, y, weight=weights(z), label_smoothing=0.1),
    "another ignored index": lambda z, y: loss(z, y.clamp_min(0), ignore_index=0),
    "one row": lambda z, y: F.cross_entropy(z[1, 3], y[1, 3].clamp_min(0)),
    "masked": lambda z, y: F.cross_entropy(z[y >= 0], y[y >= 0]),
    "chunks": lambda z, y: sum(loss(a, b) for a, b in zip(z.chunk(2, 1), y.chunk(2, 1), strict=True)),
    "iterated": lambda z, y: [F.cross_entropy(a, b) for a, b in zip(z, y, strict=True)],
    "sequence first": lambda z, y: loss(z.permute(1, 0, 2).split(10)[1], y.T[10:]),
    "a smaller vocabulary": lambda z, y: loss(z[..., :200], y.clamp_max(199)),
    "capped": lambda z, y: loss(3 * torch.tanh(z / 3), y),
    "scaled in place": scaled_in_place,
    "log-probabilities": lambda z, y: picked(F.log_softmax(z / 0.7, dim=-1), y).mul_(y >= 0),
    "nll": lambda z, y: F.nll_loss(torch.log_softmax(z, 2).view(-1, V), y.view(-1)),
    "indexed": lambda z, y: z[0].log_softmax(1)[torch.arange(19, device=DEVICE), y[0]],
    "a logit less the logsumexp": lambda z, y: picked(z, y) - torch.logsumexp(z, -1),
    "a metric": lambda z, y: (loss(z, y), z.detach().logsumexp(dim=[2], keepdim=True)),
}


@each(FUSED)
@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_uses_that_need_no_logits(fn, dtype, shared):
    calls = outside(shared, fn, *head(dtype))
    assert calls.fused and not calls.products


@pytest.mark.parametrize(
    ("use", "dtype"),
    [
        (with_a_learned_temperature, torch.float32),
        (lambda z, y: z.transpose(0, 2).argmax(0, keepdim=True), torch.float32),
        (under_autocast, torch.bfloat16),
        (FUSED["flattened"], torch.float16),
        (FUSED["log-probabilities"], torch.float16),
        (lambda z, y: checkpoint(loss, z, y, use_reentrant=False), torch.float32),
    ],
)
def test_more_uses_that_need_none(use, dtype, shared):
    calls = outside(shared, use, *head(dtype))
    assert calls.fused and not calls.products


def test_the_gradients_of_many_pieces_are_summed_as_well_as_one_gemm_would(anew):
    x, w, b = normal(128, 4, DEPTH, dtype=torch.bfloat16), *head(torch.bfloat16)[1:3]
    y, compiled = labels(128, 4, classes=V), dropping()

    def gradient(run, *floats):
        pieces = zip(run(*floats), y, strict=True)
        return torch.autograd.grad(sum(F.cross_entropy(up(a), b) for a, b in pieces), floats[1])[0]

    exact = gradient(model, x.double(), w.double(), b.double())
    assert error(gradient(compiled, x, w, b), exact) <= 2 * error(gradient(model, x, w, b), exact)


def test_pieces_that_are_too_small_to_pay_share_the_logits(shared):
    calls = outside(shared, lambda z, y: [loss(z[0, at], y[0, at].abs()) for at in range(5)], *head())
    assert (calls.fused, calls.products) == (1, 1)


@pytest.mark.slow
def test_through_inductor_and_the_kernels_the_weights_gradient_is_never_copied(anew, monkeypatch):
    monkeypatch.undo()
    monkeypatch.setattr(scaled, "LARGE", 0)
    backend = inductor_ext.Backend(force=True, drop_logits=True)
    compiled = torch.compile(fn := lambda x, w, b: x.tanh() @ w.T, backend=backend, dynamic=True)
    outside(compiled, FUSED["flattened"], *(inputs := head(torch.bfloat16)), fn=fn)
    x, w, b, y = inputs
    z = compiled(x, w, b)
    with Calls() as calls:
        total = 2 * loss(z.float(), y)
    (kept,) = torch.autograd.grad(total, w, retain_graph=True)
    total.backward()
    assert torch.equal(w.grad, kept) and w.grad.data_ptr() == calls.address != kept.data_ptr()


def edited_through_a_view(z, y):
    before, alias = z * 2, z.view(-1, V)
    z[0, :, :5] = 0
    return loss(alias, y), loss(before, y)


def scaled_through_a_view(z, y):
    before = z.clone()
    z[:, 1:].div_(2)
    return loss(z, y), loss(before, y)


def scaled_without_grad(z, y):
    with torch.no_grad():
        z.mul_(2)
    return loss(z, y)


def scaled_through_data(z, y):
    z.data.mul_(2)
    return loss(z, y)


def by_a_factor_that_changes(z, y):
    factor = z.new_full((), 2.0)
    z = z.detach() * factor
    factor.zero_()
    return z.exp()


def hooked(z, y):
    flat = z.view(-1, V)
    z.register_hook(lambda grad: grad * 3)
    return loss(flat, y)


REAL = {
    "twice": lambda z, y: (z.softmax(-1), z[:, -1].topk(3).values),
    "soft targets": lambda z, y: F.cross_entropy(z[0], z[1].softmax(-1)),
    "over the tokens": lambda z, y: (z.logsumexp(1), z.view(2, V, 19).log_softmax(1).amax(1)),
    "joined": lambda z, y: torch.cat([z, -z]),
    "a narrower dtype": lambda z, y: loss(z.bfloat16(), y).bool(),
    "an autograd function": lambda z, y: loss(Reverse.apply(z), y),
    "a reentrant checkpoint": lambda z, y: checkpoint(torch.sin, z, use_reentrant=True),
    **{
        fn.__name__.replace("_", " "): fn
        for fn in (edited_through_a_view, scaled_through_a_view, scaled_without_grad, scaled_through_data)
    },
    "by a factor that changes": by_a_factor_that_changes,
    "hooked": hooked,
}


@each(REAL)
def test_other_uses_compute_the_logits_once(fn, shared):
    assert outside(shared, fn, *head(), strides=True).products == 1


def test_what_reads_memory_without_an_op(shared):
    x, w, b, _ = head()
    torch.save(shared(x, w, b).detach(), file := io.BytesIO())
    file.seek(0)
    copies = torch.load(file), copy.deepcopy(shared(x, w, b).detach()), shared(x, w, b).tolist()
    for found in (*copies, shared(x, w, b).detach().cpu().numpy()):
        torch.testing.assert_close(torch.as_tensor(found, device=DEVICE), model(x, w, b))


def test_what_needs_no_values(shared):
    z = shared(*head(torch.bfloat16)[:3])
    assert (z.shape, len(z), z.dtype, z.requires_grad, z.is_contiguous()) == ((2, 19, V), 2, torch.bfloat16, True, True)
    assert z.float().dtype == torch.float32 and torch.zeros_like(z).device == z.device and z.mT.stride(1) == 1
    assert repr(z).startswith(f"DroppedLogits(shape=[2, 19, {V}]") and not z.has_values


@pytest.mark.parametrize(
    ("misuse", "kind", "message"),
    [
        (lambda z, y: z[0].t_(), RuntimeError, SETTING),
        (lambda z, y: setattr(z, "data", y.float()), RuntimeError, SETTING),
        (lambda z, y: (loss(z, y), z.retain_grad()), RuntimeError, SETTING),
        (lambda z, y: torch.autograd.grad(loss(z, y), z, allow_unused=True), RuntimeError, SETTING),
        (lambda z, y: z[y[:, 1:] > 0], IndexError, "shape of the mask"),
        (lambda z, y: z[:, 1:].view(-1, V), RuntimeError, "view size is not compatible"),
        (lambda z, y: loss(z, y[:, 1:]), ValueError, "batch_size"),
    ],
)
def test_errors(misuse, kind, message, shared):
    *floats, y = head()
    with pytest.raises(kind, match=message):
        misuse(shared(*floats), y)


def fused_step(w):
    w.grad = torch.ones_like(w)
    torch.optim.AdamW([w], fused=True).step()


@pytest.mark.parametrize("use", [loss, lambda z, y: z.sum(), lambda z, y: z[:, 1:].detach().argmax(-1)])
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda z, w, y: loss(z, y).backward(), "backward has run"),
        (lambda z, w, y: w.detach().mul_(2), "has changed"),
        (lambda z, w, y: w.untyped_storage().resize_(0), "freed"),
    ],
)
def test_a_late_use_is_an_error(change, cause, use, shared):
    x, w, b, y = head()
    change(z := shared(x, w, b), w, y)
    with pytest.raises(RuntimeError, match=f"{cause}.*{SETTING}"):
        use(z, y)


@pytest.mark.parametrize("change", [fused_step, lambda w: w.data[7, 3].add_(1e-3)])
def test_so_is_one_after_a_write_that_bumps_no_version(change, anew):
    """On a GPU the error is an assertion on the device, which would end the process's other tests too."""
    x, w, b, y = (it.detach().cpu().requires_grad_(it.requires_grad) for it in head())
    z = dropping()(x, w, b)
    change(w)
    for use in (loss, torch.compile(loss, backend=without_codegen, fullgraph=True), lambda z, y: z.sum()):
        with pytest.raises(RuntimeError, match=f"has changed.*{SETTING}"):
            use(z, y)


def test_the_other_operands_may_change(anew):
    x, w, b, y = head()
    z, want = dropping(lambda *it: F.linear(*it))(x, w, b), loss(F.linear(x, w, b), y)
    x.data.zero_(), b.data.zero_()
    torch.testing.assert_close(loss(z, y), want)


def test_logits_that_were_computed_stay(shared):
    x, w, b, y = head()
    want = (z := shared(x, w, b)) + 0
    loss(z, y).backward()
    fused_step(w)
    assert torch.equal(z.float().argmax(-1), want.argmax(-1))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation(mode, anew):
    with mode():
        calls = outside(dropping(), lambda z, y: (loss(z[:, 1:].float(), y[:, 1:]), z.argmax(-1), z.exp()), *head())
    assert calls.fused == 2


def adapted(x, w, b):
    return F.linear(x, w) + F.linear(F.linear(x, w[:4]), b[:, None] * w[:, :4]) * 0.5


def autocast(x, w, b):
    with torch.autocast(DEVICE, torch.bfloat16):
        return up(F.linear(x, w, b))


def divided_in_place(x, w, b):
    z = x @ w.T.contiguous()
    z /= 2
    return z


HEADS = {
    "softcapped": lambda x, w, b: 3 * (model(x, w, b) / 3).tanh(),
    "a learned scale": lambda x, w, b: up(x @ w.T) * b[0].exp(),
    "a padded vocabulary": lambda x, w, b: F.linear(x, F.pad(w, (0, 0, 0, 11)), F.pad(b, (0, 11)))[..., :V],
    "frozen": lambda x, w, b: x @ w.detach().T,
    "detached": lambda x, w, b: model(x, w, b).detach(),
    "adapted": adapted,
    "autocast": autocast,
    "divided in place": divided_in_place,
}


@each(HEADS)
def test_heads(fn, anew):
    compiled = torch.compile(fn, backend=(done := Probe(drop_logits=True)), fullgraph=True)
    inputs, options = head(torch.float32 if fn is autocast else torch.bfloat16), {"precision": torch.bfloat16, "fn": fn}
    calls = outside(compiled, FUSED["shifted"], *inputs, **options)
    assert calls.fused == 1 and not calls.products and done.families == ["logsumexp"]
    outside(compiled, lambda z, y: z.sin(), *inputs, **options)
    results = [node.meta["val"] for graph in done.graphs for node in graph.nodes if "mm" in node.name]
    assert all(result.shape[-1] <= DEPTH for result in results)


@pytest.mark.parametrize("rows", [V, V + 1], ids=["the vocabulary", "another table"])
def test_a_narrow_head_is_known_by_its_embedding(rows, anew):
    table, w, y = normal(rows, 64), normal(V, 64), labels(5, classes=V)
    assert isinstance(dropping(lambda table, w: F.embedding(y, table) @ w.T)(table, w), DroppedLogits) == (rows == V)


def test_beside_a_loss_in_the_graph(anew):
    def both(x, w, b, y):
        return loss(z := model(x, w, b), y), z

    def use(fn, x, w, b, y):
        total, z = fn(x, w, b, y)
        return total + z.logsumexp(-1).square().mean(), z.exp()

    compiled, inputs = dropping(both), head()
    assert_agrees(lambda *it: use(compiled, *it), lambda *it: use(both, *it), *inputs)
    total, z = compiled(*inputs)
    total.backward()
    with pytest.raises(RuntimeError, match="backward has run"):
        z.argmax(-1)
    total, z = dropping(lambda x, w, b, y: (loss(z := x @ w.T, y), z.detach()))(*inputs)
    total.backward()
    with pytest.raises(RuntimeError, match="backward has run"):
        z.argmax(-1)


def edited_afterwards(x, w, b):
    z = F.linear(hidden := x.detach() * 2, w.detach())
    hidden.zero_()
    return z


@each(
    {
        "an MLP's projection": lambda x, w, b: F.linear(x, w[: 8 * DEPTH]),
        "read in the graph": lambda x, w, b: ((z := model(x, w, b)), z.amax()),
        "a scale for each token": lambda x, w, b: model(x, w, b) * x[..., :1],
        "a scaled bias": lambda x, w, b: torch.addmm(b, x[0], w.T, beta=2),
        "edited afterwards": edited_afterwards,
    }
)
def test_products_that_stay(fn, anew):
    compiled = torch.compile(fn, backend=(done := Probe(drop_logits=True)), fullgraph=True)
    assert_agrees(compiled, fn, *head()[:3])
    assert not done.rewrites and not any("failed" in row.reason for row in done.declined)


def compiled_use(use, *inputs, compiled, fullgraph=True, dynamic=False):
    """Returns the ops of the graphs."""
    graphs = []
    use_compiled = torch.compile(
        use, backend=lambda *it: without_codegen(*it, graphs), fullgraph=fullgraph, dynamic=dynamic
    )
    assert_agrees(
        lambda x, w, b, y: use_compiled(compiled(x, w, b), y), lambda x, w, b, y: use(model(x, w, b), y), *inputs
    )
    return {str(node.target) for graph in graphs for node in graph.nodes}


def quick(cases, *names):
    """Dynamo takes a second for each."""
    marked = [pytest.param(fn, id=name, marks=[] if name in names else pytest.mark.slow) for name, fn in cases.items()]
    return pytest.mark.parametrize("fn", marked)


@quick(FUSED, "as transformers", "a module", "masked", "sequence first", "scaled in place", "log-probabilities")
def test_in_another_compiled_function(fn, shared):
    ops = compiled_use(fn, *head(torch.bfloat16), compiled=shared)
    assert "inductor_ext.linear_statistics.default" in ops and not ops & {"aten.mm.default", "aten.addmm.default"}


EDITS = edited_through_a_view, scaled_through_a_view, scaled_through_data, hooked


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, z):
        return z

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


@quick(
    {name: fn for name, fn in REAL.items() if fn not in EDITS}
    | {
        "a function that does not read them": lambda z, y: (loss(Doubled.apply(z), y), loss(Doubled.apply(z[0]), y[0])),
        "a check of their type": lambda z, y: loss(z, y) * torch.is_tensor(z) * isinstance(z, torch.Tensor),
        "a comparison": lambda z, y: z == 0,
        "a checkpoint": lambda z, y: checkpoint(loss, z, y, use_reentrant=False),
        "a checkpoint of a view": lambda z, y: checkpoint(loss, z[0], y[0], use_reentrant=False),
        "a graph break": lambda z, y: loss((z.float()[0], torch.compiler.disable(torch.neg)(y))[0][1:], y[0, 1:]),
        "a module that is made there": lambda z, y: torch.nn.CrossEntropyLoss()(z, y.new_zeros(2, V)),
        "a view that is returned": lambda z, y: z[:, 1:],
        "computed before": lambda z, y: loss((torch.compiler.disable(torch.exp)(z), z[0])[1][1:], y[0, 1:]),
    },
    *("twice", "a function that does not read them", "a check of their type", "a graph break"),
)
def test_other_uses_in_another_compiled_function(fn, shared):
    compiled_use(fn, *head(), compiled=shared, fullgraph=False)


@pytest.mark.parametrize("fn", EDITS)
def test_an_edit_or_hook_there_that_another_name_would_see_is_an_error(fn, shared):
    with pytest.raises(Exception, match=f"(edited in place|gone around them).*{SETTING}"):
        compiled_use(fn, *head(), compiled=shared, fullgraph=False)


@pytest.mark.slow
def test_changing_lengths_compile_neither_function_again(anew):
    first, second = Probe(drop_logits=True), Probe()
    compiled = torch.compile(model, backend=first, dynamic=True)
    use = torch.compile(FUSED["shifted"], backend=second, dynamic=True, fullgraph=True)
    for length in (19, 7, 12):
        x, w, b, y = head()
        inputs = x[:, :length].contiguous(), w, b, y[:, :length].contiguous()
        assert_agrees(
            lambda *it: use(compiled(*it[:3]), it[3]), lambda *it: FUSED["shifted"](model(*it[:3]), it[3]), *inputs
        )
    assert (first.compiled, second.compiled) == (1, 1) and FORWARD in second.ops and not second.declined


@pytest.mark.slow
def test_a_loss_under_stock_inductor(shared):
    use, inputs = torch.compile(FUSED["as transformers"], fullgraph=True), head(torch.bfloat16)

    def step(x, w, b, y):
        return use(shared(x, w, b), y)

    assert_agrees(step, lambda x, w, b, y: FUSED["as transformers"](model(x, w, b), y), *inputs)
    assert "linear_statistics" in ops_run_by(step, *inputs)


@pytest.mark.parametrize("drop_logits", [False, True])
def test_across_a_graph_break(drop_logits, anew):
    def broken(x, w, b, y):
        z = model(x, w, b)
        torch._dynamo.graph_break()
        return loss(up(z), y)

    assert_agrees(torch.compile(broken, backend=(done := Probe(drop_logits=drop_logits))), broken, *head())
    assert (FORWARD in done.ops) == drop_logits != any("drop_logits=True" in row.reason for row in done.declined)


def test_a_second_graph_may_return_them_again(anew):
    first, second = dropping(), dropping(lambda z: up(z / 2))
    assert_agrees(
        lambda x, w, b, y: loss(second(first(x, w, b)), y), lambda x, w, b, y: loss(model(x, w, b) / 2, y), *head()
    )


def test_a_compiled_edit_whose_effect_depends_on_their_strides(shared):
    def edit(z):
        same = z[:]
        same.contiguous().mul_(2)
        return same.sum()

    compiled = torch.compile(edit, backend=without_codegen)
    assert_agrees(lambda *it: compiled(shared(*it)[:, 1:]), lambda *it: edit(model(*it)[:, 1:]), *head()[:3])


def test_verdicts():
    def report(tokens, **settings):
        x, w = (
            torch.empty(rows, 1024, dtype=torch.bfloat16, device="meta").requires_grad_() for rows in (tokens, 151936)
        )
        return inductor_ext.Backend(gpu="h100", **settings).explain(lambda x, w: x @ w.T, x, w)

    (taken,), (suggested,) = report(8192, drop_logits=True).rewrites, report(8192).declined
    assert taken.saved_bytes > 2 * 8192 * 151936 and re.search(
        r"drop_logits=True.* saves about .* GiB", suggested.reason
    )
    assert "does not pay" in report(8, drop_logits=True).declined[0].reason and not report(8).declined


def test_a_precompiled_graph_keeps_its_logits(anew):
    with torch._functorch.config.patch(bundled_autograd_cache=True):
        report = inductor_ext.Backend(force=True, drop_logits=True).explain(model, *head()[:3])
    assert not report.rewrites and "precompiled" in report.declined[0].reason


@pytest.mark.gpu
def test_cuda_graphs(anew):
    backend = inductor_ext.Backend(force=True, drop_logits=True)
    compiled, (x, w, b, y) = torch.compile(model, backend=backend, mode="reduce-overhead"), head(torch.bfloat16)
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        assert outside(compiled, FUSED["flattened"], x, w, b, y).fused
    with torch.no_grad():
        for _ in range(3):
            earlier = compiled(x, w, b)
        want = loss(earlier, y)
        compiled(x + 1, w, b)
        assert torch.equal(loss(earlier, y), want)


@pytest.mark.gpu
def test_the_loss_never_waits_for_the_gpu(shared):
    *floats, y = head(torch.bfloat16)
    try:
        for mode in ("default", "error"):
            torch.cuda.set_sync_debug_mode(mode)
            z = shared(*floats)
            (loss(z[:, 1:].float() / 0.7, y[:, 1:]) + picked(z.log_softmax(-1), y).mean()).backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not z.has_values
