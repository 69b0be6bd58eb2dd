"""The Hugging Face Trainer, PEFT and `generate`, with no edit but `install`."""

import copy
import json

import pytest
import torch
import transformers
from support import DEVICE, FLOOR, Probe, error, python, without_codegen
from torch._inductor import compile_fx as inductor

import inductor_ext
from inductor_ext import _report
from inductor_ext._compiler.rewrite import graph_modules
from inductor_ext.kernels.launch import devices

SIZES = {"vocab_size": 211, "hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "head_dim": 16}


@pytest.fixture
def reports(monkeypatch):
    """Installs the backend. Without a GPU, AOTAutograd's graphs run as they are: C++ would take minutes."""

    def compile_fx(graph, inputs, **options):
        targets = [node.target for module in graph_modules(graph) for node in module.graph.nodes]
        assert torch.nn.functional.silu not in targets, "a gate was left"
        return without_codegen(graph, inputs) if DEVICE == "cpu" else stock(graph, inputs, **options)

    stock = inductor.compile_fx
    monkeypatch.setattr(inductor, "compile_fx", compile_fx)
    monkeypatch.setattr(devices, "INTERPRETED", False)
    monkeypatch.setattr(torch.backends, "fp32_precision", torch.backends.fp32_precision)  # A Trainer sets it.
    heard = {"training": [], "inference": []}
    listener = lambda report: heard["training" if torch.is_grad_enabled() else "inference"].append(report)  # noqa: E731
    monkeypatch.setattr(_report, "listeners", [listener])
    inductor_ext.install(inductor_ext.Backend(force=True))
    yield heard
    inductor_ext.uninstall()


def llama():
    config = transformers.LlamaConfig(num_hidden_layers=1, tie_word_embeddings=True, initializer_range=0.1, **SIZES)
    return transformers.LlamaForCausalLM(config).to(DEVICE)


def with_adapters(model, targets):
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(target_modules=targets, init_lora_weights=False))


def trainer_for(*arguments, **options):
    trainer = transformers.Trainer(*arguments, **options)
    torch.set_float32_matmul_precision("highest")  # To compile on a GPU, accelerate turns TF32 on whatever it is told.
    return trainer


def train(model, folder, compiled, **arguments):
    """The weights' changes, the losses, and an evaluation."""
    model, unprepared = copy.deepcopy(model), copy.deepcopy(model)
    ids = torch.randint(211, (12, 10), generator=torch.Generator().manual_seed(0))
    rows = [{"input_ids": row, "labels": row.masked_fill(row % 3 == 0, -100)} for row in ids]
    before = torch.cat([p.detach().flatten() for p in model.parameters() if p.requires_grad])
    settings = transformers.TrainingArguments(
        folder,
        **{"per_device_train_batch_size": 2, "per_device_eval_batch_size": 4, "gradient_accumulation_steps": 2},
        **{"max_steps": 3, "optim": "sgd", "learning_rate": 0.1, "logging_steps": 1, "save_strategy": "no"},
        **{"use_cpu": DEVICE == "cpu", "disable_tqdm": True, "torch_compile": compiled, **arguments},
        tf32=False,  # Else compiling would turn it on.
    )
    trainer = trainer_for(model, settings, train_dataset=rows)
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history[:3]]
    # A Trainer compiles for an evaluation only a model that no Trainer has prepared.
    unprepared.load_state_dict(model.state_dict())
    metrics = lambda seen: {"spread": float(seen.predictions.std())}  # noqa: E731
    evaluation = trainer_for(unprepared, settings, compute_metrics=metrics).evaluate(rows)
    return {
        "changes": torch.cat([p.detach().flatten() for p in model.parameters() if p.requires_grad]) - before,
        "losses": torch.tensor(losses),
        "evaluation": torch.tensor([evaluation["eval_loss"], evaluation["eval_spread"]]),
    }


JOINED, EARLY = "and the down projection", "logits written, gradients in the forward"
CASES = {  # the model, the Trainer's arguments, and what the reports must have
    "mixed precision": (llama, {"bf16": True}, [JOINED, EARLY]),
    # With some releases of transformers, Dynamo does not trace checkpointed layers. No gate that it traces is left.
    "checkpointing": (llama, {"gradient_checkpointing": True}, [EARLY]),
    "adapters": (
        lambda: with_adapters(llama(), "all-linear"),
        {"bf16": True},
        ["adapters, the up projections and the down", "a rank of 8", EARLY],
    ),
    "an adapter on the head": (lambda: with_adapters(llama(), ["q_proj", "lm_head"]), {}, [JOINED]),
    "fp16": pytest.param(llama, {"fp16": True}, [JOINED, EARLY], marks=pytest.mark.gpu),
}


@pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|embedding layers)")
@pytest.mark.parametrize(("build", "arguments", "expected"), CASES.values(), ids=CASES.keys())
@pytest.mark.every_release
def test_the_trainer(build, arguments, expected, reports, tmp_path):
    model = build()
    precision = torch.bfloat16 if "bf16" in arguments else torch.float16 if "fp16" in arguments else torch.float32
    exact = train(copy.deepcopy(model).double(), tmp_path, compiled=False)
    eager, got = (train(model, tmp_path, compiled, **arguments) for compiled in (False, True))
    for name, want in exact.items():
        assert error(got[name], want) <= max(FLOOR[precision], 2 * error(eager[name], want)), name
    report = _report.joined(reports["training"])
    assert all(any(words in rewrite.detail for rewrite in report.rewrites) for words in expected), report
    assert _report.joined(reports["inference"]).rewrites, "the evaluation was not compiled"


@pytest.mark.parametrize("cache", ["static", "dynamic"])
def test_generate(cache, reports):
    model, prompt = llama().eval(), torch.randint(211, (2, 5), device=DEVICE)
    options = {"max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
    want = model.generate(prompt, cache_implementation=cache, **options)
    model.forward = torch.compile(model.forward)
    got = model.generate(prompt, cache_implementation=cache, **options)
    torch.testing.assert_close((got.sequences, got.logits), (want.sequences, want.logits))
    assert {rewrite.family for rewrite in _report.joined(reports["inference"]).rewrites} == {"attention", "gate"}


def test_gpt2_is_told_how_to_mend_its_graph_break():
    config = transformers.GPT2Config(n_embd=32, n_layer=1, n_head=2, vocab_size=99, bos_token_id=0, eos_token_id=0)
    model, ids = transformers.GPT2LMHeadModel(config).to(DEVICE), torch.randint(99, (2, 8), device=DEVICE)
    (declined,) = inductor_ext.Backend(force=True).explain(model, ids, labels=ids, use_cache=False).declined
    assert declined.family == "logsumexp" and "a graph break at modeling_gpt2.py:" in declined.reason
    exec(declined.reason.rpartition(", set ")[2], {"model": model})
    torch.compile(model, backend=(done := Probe()), fullgraph=True)(ids, labels=ids, use_cache=False)
    assert done.families == ["attention", "gate", "logsumexp"]


@pytest.mark.slow
def test_trls_trainers(tmp_path):
    settings = {"INDUCTOR_EXT_FORCE": "1", "TRITON_INTERPRET": None}
    done = python("-m", "inductor_ext", "run", "-m", "support.trl_script", tmp_path, env=settings)
    runs = json.loads(next(line for line in done.stdout.splitlines() if line.startswith('{"sft"')))
    for eager, compiled in runs.values():
        assert error(torch.tensor(compiled), torch.tensor(eager)) <= FLOOR[torch.bfloat16] and eager[-1] < eager[0]
    rewritten = [
        line.split()[1:4:2] for line in (done.stdout + done.stderr).splitlines() if line.startswith("rewritten")
    ]
    assert ["attention", "8"] in rewritten and ["attention", "16"] in rewritten  # DPO has two answers to each prompt.
    assert "logsumexp" not in {family for family, _ in rewritten}


def test_a_loss_function_of_ones_own(reports, tmp_path):
    """It runs outside the compiled call."""
    config = transformers.LlamaConfig(num_hidden_layers=1, initializer_range=0.1, **SIZES | {"vocab_size": 300})
    model, ids, written = transformers.LlamaForCausalLM(config).to(DEVICE), torch.randint(300, (4, 10)), []

    def loss(outputs, labels, num_items_in_batch):
        total = model.loss_function(outputs["logits"], labels, 300, num_items_in_batch)
        written.append(getattr(outputs["logits"], "has_values", True))
        return total

    inductor_ext.install(inductor_ext.Backend(force=True, drop_logits=True))
    options = {"max_steps": 2, "optim": "sgd", "learning_rate": 0.1, "save_strategy": "no", "report_to": []}
    rows, trained = [{"input_ids": row, "labels": row} for row in ids], [copy.deepcopy(model) for _ in range(2)]
    for compiled, net in enumerate(trained):
        settings = transformers.TrainingArguments(tmp_path, torch_compile=bool(compiled), **options)
        transformers.Trainer(net, settings, train_dataset=rows, compute_loss_func=loss).train()
    assert written == [True, True, False, False]
    torch.testing.assert_close(*(list(net.parameters()) for net in trained))
