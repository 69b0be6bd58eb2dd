"""The shipped cost model's verdicts at real sizes. They need only shapes, so the tensors are on the meta device."""

import itertools
import logging
import re
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from benchmarks.cases import Case
from inductor_ext import Backend
from inductor_ext._compiler.rewrite import rewrite
from inductor_ext._report import joined
from inductor_ext._settings import DEFAULT_WORKSPACE, GPUS, Settings
from inductor_ext.patterns.core import cards

pytestmark = pytest.mark.every_release

ESTIMATES = re.compile(r"about ([\d.]+ [mu]s) of the (GPU|host) against stock's ([\d.]+ [mu]s), as .*force=True")


def tensors(*shapes, dtype=torch.bfloat16, grad=True):
    return [torch.empty(shape, dtype=dtype, device="meta", requires_grad=grad) for shape in shapes]


def reports_of(fn, *calls, dynamic=False, replayed=False, **settings):
    """One for each graph."""
    reports = []

    def backend(graph, example_inputs):
        reports.append(rewrite(graph, Settings(**{"gpu": "h100"} | settings), dry_run=True, replayed=replayed)[0])
        return graph.forward

    torch.compiler.reset()
    compiled = torch.compile(lambda *given: fn(*given), backend=backend, dynamic=dynamic, fullgraph=True)
    for inputs in calls:
        compiled(*inputs)
    return reports


def verdict(fn, inputs, **settings):
    """The one row of the report, in words."""
    report = joined(reports_of(fn, inputs, **settings))
    (words,) = [f"taken: {it.detail}" for it in report.rewrites] + [it.reason for it in report.declined]
    assert ESTIMATES.search(words) or "about" not in words
    return words


@pytest.mark.parametrize(
    ("fn", "grad", "reason"),
    [
        (lambda x, w: F.gelu(x) * w, True, None),
        (lambda x, w: F.linear(F.silu(F.linear(x[None], w)) * F.linear(w[None], x), w), True, None),
        (lambda x, w: (F.gelu((h := x @ w).chunk(2, 0)[0]) * h.chunk(2, 0)[1]) @ w, True, None),
        (lambda x, w: (F.silu(x.clamp(max=7)) * w).sin(), False, None),
        (lambda x, w: (F.gelu(x) * w) @ w, False, None),
        (lambda x, w: (F.gelu(x) * w).sin(), False, "too long"),
        (lambda x, w: F.silu(x.clamp(max=7)) * w, True, None),
        (lambda x, w: F.silu(x + w) * w, True, "can recompute"),
        (lambda x, w: (F.silu(x) * w).sin(), True, "can recompute"),
        (lambda x, w: F.silu(x.T) * w.T, True, "another layout"),
        (lambda x, w: ((g := F.silu(x)) * w, g), False, "used elsewhere"),
        (lambda x, w: x.sigmoid() * w[:, :1], True, "broadcast"),
    ],
)
def test_a_gate_on_its_own_is_declined_without_a_row(fn, grad, reason, caplog):
    with caplog.at_level(logging.DEBUG, "inductor_ext"):
        (report,) = reports_of(fn, tensors((8, 8), (8, 8), grad=grad))
    assert (len(report.rewrites), report.declined) == (reason is None, [])
    assert (reason or "1 rewritten") in caplog.text


def swiglu(x, gate, up, down, between=lambda h: h, activation=F.silu):
    return F.linear(between(activation(F.linear(x, gate)) * F.linear(x, up)), down)


def saving_one_in(period):
    def contexts():
        count = itertools.count()
        return create_selective_checkpoint_contexts(
            lambda _, op, *args, **kwargs: op is torch.ops.aten.mm.default and next(count) % period == 0
        )

    return lambda *given: checkpoint(swiglu, *given, use_reentrant=False, context_fn=contexts)


def mlp(tokens, depth, width, **options):
    return tensors((tokens, depth), (width, depth), (width, depth), (depth, width), **options)


JOINED, FORWARD = "and the down projection", {"grad": False}


@pytest.mark.parametrize(
    ("fn", "sizes", "options", "words"),
    [
        *((swiglu, (8192, 4096, 14336), options, JOINED) for options in ({}, FORWARD)),  # Llama 3 8B
        (swiglu, (8192, 2304, 9216), {}, JOINED),  # Gemma 2 2B
        (swiglu, (65536, 768, 1152), {}, JOINED),  # ModernBERT
        (swiglu, (65536, 320, 1280), FORWARD, JOINED),  # Stable Diffusion
        (swiglu, (2048, 768, 2048), {}, 'tokens, or with mode="reduce-overhead"'),
        (swiglu, (1, 4096, 14336), FORWARD, "on its own: about"),
        (swiglu, (8192, 2048, 8192), {"dtype": torch.float32}, "in fp32. It would pay in bfloat16"),
        (swiglu, (16384, 1020, 4096), FORWARD, "It would pay with dense weights whose sides are multiples of 32"),
        (lambda x, gate, up, down: swiglu(x, down.T, down.T, down), (8192, 2048, 8192), {}, JOINED),  # as [in, out]
        (lambda x, gate, up, down: swiglu(x, gate, down.T, down), (8192, 2048, 8192), FORWARD, "aligned and alike"),
        (lambda x, gate, up, down: F.gelu(x @ gate.T) @ down.T, (32768, 1024, 4096), {}, JOINED),
        (partial(swiglu, activation=F.mish), (8192, 2048, 8192), {}, JOINED),
        (partial(swiglu, between=F.dropout), (8192, 2048, 8192), {}, JOINED),
        (partial(swiglu, between=lambda h: h - h.mean(-1, True)), (8192, 2048, 8192), {}, "no down projection to join"),
        (partial(checkpoint, swiglu, use_reentrant=False), (8192, 2048, 8192), {}, JOINED),
        (saving_one_in(1), (8192, 2048, 8192), {}, JOINED),
        (saving_one_in(2), (8192, 4096, 14336), {}, "It would pay if the policy saved both or neither"),
    ],
)
def test_mlp(fn, sizes, options, words):
    assert words in verdict(fn, mlp(*sizes, **options))


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ("experts:8192,2048,768,128,8", "their weighted sum"),  # Qwen3 30B
        ("experts:8192,4096,14336,8,2", "their weighted sum"),  # Mixtral
        ("experts:8192,2880,2880,32,4,gpt-oss", "their weighted sum"),
        ("experts:4096,1024,512,32,2", "the GPU would wait"),
        ("batch:4096,1024,2048,16", "the GEMMs of 16 experts"),
        ("batch:130,2048,2048,256", "on its own"),  # Half of each expert's tiles would be empty.
        ("mlp:32768,1152,4608,gelu_tanh,ungated", JOINED),  # DiT-XL
        ("concatenated:4608,3072,12288", "with a concatenation"),  # Flux
        ("lora-head:4096,2048,128256", "an adapter of rank 16"),
    ],
)
def test_experts_diffusion_and_an_adapted_head(spec, words):
    with torch.device("meta"):
        workload = Case(spec, spec, "train").build()
    assert words in verdict(workload.plain, workload.inputs)


def adapted(x, weight, a, b):
    return x @ weight.T + x @ a.T @ b.T * 2


def adapted_layer(columns, depth):
    return *tensors((columns, depth), grad=False), *tensors((16, depth), (columns, 16))


@pytest.mark.parametrize(("tokens", "depth", "width"), [(8192, 4096, 14336), (16384, 2048, 8192)])
def test_an_mlp_with_adapters(tokens, depth, width):
    def fn(x, *weights):
        return adapted(F.silu(adapted(x, *weights[:3])) * adapted(x, *weights[3:6]), *weights[6:])

    layers = *adapted_layer(width, depth), *adapted_layer(width, depth), *adapted_layer(depth, width)
    assert "with 3 adapters" in verdict(fn, [*tensors((tokens, depth)), *layers])


@pytest.mark.parametrize(("tokens", "words"), [(65536, "taken"), (2048, "of the host")])
def test_a_lone_layer_with_an_adapter(tokens, words):
    assert words in verdict(adapted, [*tensors((tokens, 4096)), *adapted_layer(4096, 4096)])


def test_recomputing_an_mlp_saves_memory_at_any_price():
    assert JOINED in verdict(swiglu, mlp(8192, 2048, 8192, dtype=torch.float32), recompute_mlp=True)


def test_the_hosts_cost_is_hidden_by_other_work_or_by_cuda_graphs():
    def layer(x, *weights):
        return (x @ x.T @ x) + swiglu(x, *weights)

    assert "of the host" in verdict(swiglu, given := mlp(16384, 512, 2048))
    assert JOINED in verdict(layer, given) and JOINED in verdict(swiglu, given, replayed=True)


def test_a_graph_that_waits_for_the_host_gets_no_more_for_it_to_do():
    def layers(x, *weights):
        for _ in range(12):
            x = x + swiglu(x @ weights[0][:768], *weights)
        return x

    small, large = (joined(reports_of(layers, mlp(tokens, 768, 2048))).rewrites for tokens in (2048, 32768))
    assert [sum(JOINED in it.detail for it in rewrites) for rewrites in (small, large)] == [0, 12]


def head(tokens, depth, vocabulary, frozen=False, **options):
    x, w = tensors((tokens, depth), (vocabulary, depth), **options)
    return x, w.detach() if frozen else w, torch.empty(tokens, dtype=torch.long, device="meta")


def loss(x, w, y, **options):
    return F.cross_entropy(F.linear(x, w).float(), y, **options)


def per_token(x, w, y):
    return loss(x, w, y, reduction="none")


def with_logits(x, w, y):
    return F.cross_entropy(z := x @ w.T, y), z


def log_probs(x, w, y):
    return (x @ w.T).float().log_softmax(-1).gather(1, y[:, None])[:, 0]


def preference(x, w, y):
    chosen, rejected = (log_probs(x, w, y) * (y > 0)).view(2, 4, -1).sum(-1)
    return -F.logsigmoid(chosen - rejected).mean()


def with_metrics(x, w, y):
    log_p = (z := (x @ w.T).float()).log_softmax(-1)
    return F.nll_loss(log_p, y), -(log_p.exp() * log_p).sum(-1).mean(), z.detach().mean()


def checkpointed(*given):
    return checkpoint(loss, *given, use_reentrant=False)


GPT2, QWEN, GEMMA, LLAMA = (16384, 768, 50257), (8192, 896, 151936), (8192, 2304, 256000), (8192, 4096, 128256)
EARLY, KEPT, HALF = "gradients in the forward", "exponentials kept for the backward", {"dtype": torch.float16}


@pytest.mark.parametrize(
    ("fn", "sizes", "options", "words"),
    [
        *((loss, sizes, {}, EARLY) for sizes in (GPT2, QWEN, GEMMA, LLAMA)),
        *((loss, sizes, FORWARD, "taken") for sizes in (GPT2, QWEN, GEMMA, LLAMA)),
        *((loss, (tokens, 4096, 128256), {}, EARLY) for tokens in (4096, 16384, 32768, 65536)),
        (loss, (2048, 4096, 128256), {}, "all rows are one chunk"),
        (loss, (1024, 2048, 128256), {}, "taken"),
        (loss, (4096, 4096, 32000), {}, "taken"),
        (loss, (65536, 5120, 151936), {}, EARLY),
        (loss, (4096, 4096, 128256), {"frozen": True}, EARLY),
        (per_token, LLAMA, {"frozen": True}, EARLY),
        (per_token, LLAMA, {}, f"{KEPT}:"),
        (log_probs, (8192, 1536, 151936), {}, f"{KEPT} within the workspace"),
        (preference, (8192, 2048, 128256), {}, f"masked rows skipped, {KEPT} within the workspace"),
        (with_metrics, QWEN, {}, EARLY),
        (checkpointed, QWEN, {}, KEPT),
        (with_logits, GPT2, {}, "logits written"),
        (loss, GPT2, HALF, EARLY),
        (loss, (4096, 6144, 32768), HALF, "a second pass and fp32 sums. It would pay in bfloat16"),
        (loss, (2048, 512, 32000), {}, "the GPU would wait. It would pay with"),
        (loss, (512, 8192, 49152), {}, "the fused GEMMs lose more than the passes cost"),
        (lambda x, w, y: ((z := x @ w.T).logsumexp(-1), z.std()), QWEN, FORWARD, "with no other use of the logits"),
        (loss, LLAMA, {"dtype": torch.float32}, "in fp32. It would pay in bfloat16"),
        (loss, (8192, 900, 151936), {}, "It would pay with sides that are multiples of 8"),
        (lambda x, w, y: loss(x[:, :888], w[:, 1:889], y), QWEN, {}, "aligned"),
        (lambda x, w, y: loss(x[:, 1:889], w[:, :888], y), QWEN, {}, "taken"),
        (lambda x, w, y: loss(x, w.view(896, -1).T, y), QWEN, {}, "taken"),
        (per_token, (40000, 4096, 151936), {"dtype": torch.float32}, "taken"),  # 22.6 GiB crowd the card
        (per_token, (32768, 4096, 151936), {"dtype": torch.float32}, "in fp32"),
    ],
)
def test_loss(fn, sizes, options, words):
    assert words in verdict(fn, head(*sizes, **options))


def test_a_router_is_declined_without_a_row():
    assert reports_of(lambda x, w, y: (x @ w.T).logsumexp(-1), head(8192, 2048, 64))[0].declined == []


def test_rows_that_data_chooses():
    def chosen(x, w, y):
        return -log_probs(x[mask := y >= 0], w, y[mask]).sum()

    with torch.fx.experimental._config.patch(meta_nonzero_assume_all_nonzero=True):
        assert EARLY in verdict(chosen, head(*QWEN))


def test_only_a_workspace_below_the_default_overrides_the_verdict():
    given = head(*LLAMA, dtype=torch.float32)
    words = [verdict(loss, given, workspace=size) for size in (None, DEFAULT_WORKSPACE, DEFAULT_WORKSPACE // 2)]
    assert words[0] == words[1] and "does not pay" in words[0] and "taken" in words[2]


def test_a_small_workspace_never_keeps_all_rows():
    assert "within the workspace" in verdict(per_token, head(*LLAMA), workspace=DEFAULT_WORKSPACE // 2)


@pytest.mark.parametrize("sizes", [GPT2, QWEN, GEMMA, LLAMA])
@pytest.mark.parametrize("fn", [loss, with_logits, lambda x, w, y: (x @ w.T).logsumexp(-1)])
def test_changing_lengths_keep_the_verdict_and_compile_as_often_as_stock(fn, sizes):
    reports = reports_of(fn, *(head(rows, *sizes[1:]) for rows in (8192, 7001, 3000, 20000, 100)), dynamic=None)
    assert [len(report.rewrites) for report in reports] == [1, 1]


@pytest.mark.parametrize(
    ("lengths", "grad", "taken"),
    [
        ((60000, 70000, 300, 500), False, [1, 0]),
        ((60000, 70000, 300, 500), True, [1]),
        ((300, 500, 400, 60000, 70000, 400), True, [0, 1]),
    ],
)
def test_a_verdict_is_given_again_only_if_it_has_become_costly(lengths, grad, taken):
    reports = reports_of(loss, *(head(rows, 768, 50257, grad=grad) for rows in lengths), dynamic=True)
    assert [len(report.rewrites) for report in reports] == taken


def test_a_declined_loss_is_taken_once_its_logits_crowd_the_card():
    calls = (head(rows, 4096, 151936, dtype=torch.float32) for rows in (8000, 30000, 40000, 50000))
    assert [len(report.rewrites) for report in reports_of(loss, *calls, dynamic=True)] == [0, 1]


def loop(half_steps, z):
    for step in range(half_steps):
        z = z.log_softmax(-1 - step % 2)
    return z


@pytest.mark.parametrize(
    ("shape", "half_steps", "grad", "words"),
    [
        ((32768, 4, 4), 40, True, "taken"),
        ((5, 4, 4), 40, False, "taken"),
        ((5, 4, 4), 4, False, "It would pay with 16 half-steps"),
        ((1 << 22, 4, 4), 4, False, "taken"),
        ((1, 4096, 4096), 100, True, "taken"),
        ((1, 16384, 8192), 2, False, "do not make up for"),
    ],
)
def test_sinkhorn(shape, half_steps, grad, words):
    assert words in verdict(partial(loop, half_steps), tensors(shape, dtype=torch.float32, grad=grad))


@pytest.mark.parametrize("gpu", GPUS)
def test_every_named_card_gets_what_is_sure_to_pay(gpu):
    assert "taken" in verdict(partial(loop, 40), tensors((32768, 4, 4)), gpu=gpu)
    assert "taken" in verdict(with_logits, head(16384, 256, 49152), gpu=gpu)
    declined = verdict(loss, head(512, 8192, 49152), gpu=gpu)
    assert ("inductor-ext calibrate" in declined) == (cards.named(gpu).origin == "derived") == (gpu not in GPUS[:2])


@pytest.mark.parametrize("gpu", ["a100", "rtx4090", "l40s"])
def test_cards_without_tma_get_a_small_models_loss(gpu):
    assert "taken" in verdict(with_logits, head(4096, 896, 151936), gpu=gpu)


def test_amd_cards_get_no_sinkhorn_kernel(monkeypatch):
    card = cards.named("a100")
    monkeypatch.setattr(cards, "named", lambda name: card._replace(device=card.device._replace(amd=True)))
    assert "not been run on AMD" in verdict(partial(loop, 40), tensors((5, 4, 4)))


def test_the_report_gives_the_dtype_that_is_computed_in():
    x, w, y = torch.ones(8, 16), torch.ones(40, 16), torch.zeros(8, dtype=torch.long)
    with torch.autocast("cpu", torch.bfloat16):
        forced, judged = (backend.explain(loss, x, w, y) for backend in (Backend(force=True), Backend(gpu="h100")))
    assert forced.rewrites[0].dtype == judged.declined[0].dtype == "bfloat16"
    assert "float32" not in repr(forced) and ESTIMATES.search(judged.declined[0].reason)


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ("costs:1,4096,4096,unbalanced", "potentials on float32[1, 4096, 4096]"),  # Stock splits the columns' sums.
        ("clouds:4096,16", "potentials on float32[4096, 4096]"),  # Tiles would wait for the host.
        ("clouds:16384,64", "points"),
    ],
)
def test_transport_in_training(spec, words):
    with torch.device("meta"):
        workload = Case(spec, spec, "train").build()
    assert re.match(f"taken.*{re.escape(words)}", verdict(workload.plain, workload.inputs))
