"""Unmodified Hugging Face models, built from small configurations."""

import copy

import pytest
import torch
import transformers
from accelerate.utils import convert_outputs_to_fp32
from support import DEVICE, FLOOR, FORCED, Probe, error
from transformers.modeling_outputs import CausalLMOutput

import inductor_ext

COMMON = {"vocab_size": 1000, "hidden_size": 64, "num_attention_heads": 2, "use_cache": False, "initializer_range": 0.1}
DENSE = {"intermediate_size": 160, "num_hidden_layers": 2, "num_key_value_heads": 2, "head_dim": 32, **COMMON}
DEEPSEEK = {
    "num_hidden_layers": 1,
    "moe_intermediate_size": 64,
    "n_routed_experts": 4,
    "num_experts_per_tok": 4,  # With fewer, a rounding in 16 bits can send a token to another expert.
    "head_dim": 32,
    "q_lora_rank": 32,
    "o_groups": 2,
    "o_lora_rank": 32,
    "layer_types": ["sliding_attention"],
    "mlp_layer_types": ["moe"],
    "experts_implementation": "batched_mm",
    **COMMON,
}
SOFTCAPPED = ["attention"] * 2 * (DEVICE == "cuda")  # It needs flex_attention.
MODELS = {  # the configuration, and the rewrites that it must get
    "llama": (lambda: transformers.LlamaConfig(**DENSE), ["attention", "attention", "gate", "gate", "logsumexp"]),
    "gemma2": (lambda: transformers.Gemma2Config(**DENSE), [*SOFTCAPPED, "gate", "gate", "logsumexp"]),
    "deepseek_v4": (
        lambda: transformers.DeepseekV4Config(**DEEPSEEK),
        ["gate", "gate", "logsumexp", "sinkhorn", "sinkhorn", *["streams"] * 8],
    ),
}


def build(name):
    model = transformers.AutoModelForCausalLM.from_config(MODELS[name][0]()).to(DEVICE).train()
    ids = torch.randint(1000, (2, 24), device=DEVICE)
    return model, {"input_ids": ids, "labels": ids.masked_fill(ids % 5 == 0, -100)}


def step(model, run, batch, autocast=None):
    model.zero_grad()
    with torch.autocast(DEVICE, autocast, enabled=autocast is not None):
        out = run(**batch)
    out.loss.backward()
    gradients = {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}
    return {"loss": out.loss.detach(), "logits": out.logits.detach(), **gradients}


def assert_trains_like_eager(model, compiled, batch, steps, autocast=None):
    """Compare at each step's weights, so that differences in rounding do not build up."""
    precision = autocast or model.dtype
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.05), []
    for _ in range(steps):
        wide = copy.deepcopy(model).double()
        exact, eager = step(wide, wide, batch), step(model, model, batch, autocast)
        got = step(model, compiled, batch, autocast)
        assert got.keys() == eager.keys()
        for name, result in got.items():
            assert (result.dtype, result.shape) == (eager[name].dtype, eager[name].shape), name
        # In 16 bits, one small parameter's error is mostly chance. The gradient as a whole is not.
        groups = [[name] for name in got] if precision == torch.float32 else [["loss"], ["logits"], list(got)[2:]]
        for names in groups:
            ours, plain, want = (torch.cat([run[name].flatten() for name in names]) for run in (got, eager, exact))
            assert error(ours, want) <= max(FLOOR[precision], 2 * error(plain, want)), names
        optimizer.step()
        losses.append(got["loss"])
    assert losses[-1] < losses[0]


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.every_release
def test_rewritten_and_right(name):
    model, batch = build(name)
    done = Probe()
    assert_trains_like_eager(model, torch.compile(model, backend=done), batch, steps=2)
    assert done.families == MODELS[name][1]


@pytest.mark.every_release
@pytest.mark.usefixtures("without_kernels")
def test_distillation_between_two_models():
    """The student's own loss comes first, and the teacher runs between it and the divergence."""

    class Pair(torch.nn.Module):
        dtype = torch.float32

        def __init__(self):
            super().__init__()
            self.student, self.teacher = build("llama")[0], build("gemma2")[0].eval()

        def forward(self, input_ids, labels):
            out = self.student(input_ids=input_ids, labels=labels)
            with torch.no_grad():
                targets = (self.teacher(input_ids=input_ids).logits / 2).softmax(-1)
            soft = torch.nn.functional.kl_div((out.logits / 2).log_softmax(-1), targets, reduction="batchmean")
            return CausalLMOutput(0.5 * out.loss + 0.1 * soft, out.logits)

    pair, done = Pair(), Probe()
    assert_trains_like_eager(pair, torch.compile(pair, backend=done), build("llama")[1], steps=2)
    (loss,) = (rewrite.detail for rewrite in done.rewrites if rewrite.family == "logsumexp")
    assert "in memory" not in loss and loss.endswith("logits written, gradients in the forward")


def test_dropped_logits():
    model, batch = build("gemma2")
    out = torch.compile(model, backend=Probe(drop_logits=True))(**batch)
    torch.testing.assert_close(out.loss, model(**batch).loss)
    out.loss.backward()
    with pytest.raises(RuntimeError, match="drop_logits"):
        out.logits.argmax(-1)


@pytest.mark.every_release
def test_a_loss_outside_the_model():
    """As with the Trainer's `compute_loss_func`, in mixed precision."""
    model, batch = build("gemma2")
    compiled = convert_outputs_to_fp32(torch.compile(model, backend=(done := Probe(drop_logits=True))))

    def run(input_ids, labels):
        logits = compiled(input_ids=input_ids)["logits"]
        loss = model.loss_function(logits, labels, 1000)
        assert logits.dtype == torch.float32 and not logits.has_values
        return CausalLMOutput(loss, logits.detach().bfloat16() + 0)

    assert_trains_like_eager(model, run, batch, steps=2, autocast=torch.bfloat16)
    assert any("for a loss outside the graph" in rewrite.detail for rewrite in done.rewrites)


def test_dynamic_shapes():
    model, batch = build("llama")
    done = Probe()
    assert_trains_like_eager(model, torch.compile(model, backend=done, dynamic=True), batch, steps=2)
    assert done.families == MODELS["llama"][1]


@pytest.mark.gpu
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("precision", ["float32", "bfloat16", "autocast"])
def test_training_through_inductor(name, precision):
    model, batch = build(name)
    model.to(torch.bfloat16 if precision == "bfloat16" else torch.float32)
    autocast = torch.bfloat16 if precision == "autocast" else None
    with torch.autocast(DEVICE, autocast, enabled=autocast is not None):
        assert sorted(r.family for r in FORCED.explain(model, **batch).rewrites) == MODELS[name][1]
    assert_trains_like_eager(model, torch.compile(model, backend=FORCED), batch, steps=3, autocast=autocast)


@pytest.mark.gpu
def test_what_deepseek_gets_by_default():
    model, batch = build("deepseek_v4")
    report = inductor_ext.explain(model, **batch)
    assert [rewrite.family for rewrite in report.rewrites] == ["sinkhorn", "sinkhorn", "gate", "gate"]
    assert all("on its own" in gate.detail for gate in report.rewrites[2:])
    assert [it.family for it in report.declined] == ["streams"] * 8 + ["logsumexp"]
    assert all(it.reason.startswith("does not pay") for it in report.declined)


SIZES = {"hidden_size": 32, "intermediate_size": 72, "num_attention_heads": 2, "num_hidden_layers": 1, "vocab_size": 99}
TOKENS = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0)
T5 = {"d_model": 32, "d_ff": 72, "d_kv": 16, "num_heads": 2, "num_layers": 1, "vocab_size": 99, "dropout_rate": 0.0}
FEED_FORWARDS = {  # the model, and its gate
    "gemma": (lambda: transformers.GemmaConfig(num_key_value_heads=2, head_dim=16, **SIZES), "gelu_tanh(a) * b"),
    "llama": (lambda: transformers.LlamaConfig(mlp_bias=True, **SIZES), "silu(a) * b"),
    "phi3": (lambda: transformers.Phi3Config(**SIZES, **TOKENS), "silu(a) * b"),
    "t5": (lambda: transformers.T5Config(feed_forward_proj="gated-gelu", **T5), "gelu_tanh(a) * b"),
    "modernbert": (lambda: transformers.ModernBertConfig(**SIZES, **TOKENS), "gelu(a) * b"),
    "gpt2": (lambda: transformers.GPT2Config(n_embd=32, n_layer=1, n_head=2, vocab_size=99, **TOKENS), "gelu_tanh(a)"),
}


def assert_whole_mlp(model, call, given, gate):
    done = Probe()
    compiled, wide = torch.compile(model, backend=done), copy.deepcopy(model).double()
    upstream = torch.randn_like(call(model(given)))
    got, eager, exact = (
        [out := call(run(x)), *torch.autograd.grad(out, list(net.parameters()), upstream.to(out), allow_unused=True)]
        for run, net, x in (
            (compiled, model, given),
            (model, model, given),
            (wide, wide, given.double() if given.is_floating_point() else given),
        )
    )
    for ours, plain, want in zip(got, eager, exact, strict=True):
        assert ours is want is None or error(ours, want) <= max(FLOOR[torch.float32], 2 * error(plain, want))
    (rewrite,) = (it for it in done.rewrites if it.family != "attention")
    assert rewrite.detail.startswith(f"{gate} on") and rewrite.detail.endswith("and the down projection")


@pytest.mark.parametrize("name", FEED_FORWARDS)
def test_the_whole_mlp_is_fused(name):
    configuration, gate = FEED_FORWARDS[name]
    build = transformers.T5EncoderModel if name == "t5" else transformers.AutoModel.from_config
    ids = torch.randint(1, 99, (2, 12), device=DEVICE)
    assert_whole_mlp(build(configuration()).to(DEVICE).eval(), lambda out: out.last_hidden_state, ids, gate)


def test_the_geglu_of_diffusers():
    from diffusers.models.attention import FeedForward

    model = FeedForward(32, activation_fn="geglu").to(DEVICE).train()
    assert_whole_mlp(model, lambda out: out, torch.randn(2, 12, 32, device=DEVICE), "a * gelu(b)")
