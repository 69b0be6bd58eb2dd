"""`compare` and its command. Most tests stop short of Inductor's code generation, which takes seconds a graph."""

import copy
import json
import math
import sys
import tempfile

import pytest
import torch
import torch.nn.functional as F
import transformers
from support import DEVICE, FORCED, labels, normal
from torch import nn

import inductor_ext
from inductor_ext.__main__ import main
from inductor_ext._commands import compare as _compare
from inductor_ext._commands import hub, measure
from inductor_ext.kernels.launch import devices


class Net(nn.Module):
    """Its forward changes its buffers and, through `max_norm`, a weight."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(50, 8, max_norm=1.0), nn.BatchNorm1d(8)
        self.up, self.dropout, self.head = nn.Linear(8, 16), nn.Dropout(dropout), nn.Linear(8, 50)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, ids, targets):
        self.calls = self.calls + 1
        logits = self.head(self.dropout(F.glu(self.up(self.norm(self.embedding(ids))))))
        return {"logits": logits, "loss": F.cross_entropy(logits, targets)}


def batch():
    return labels(12, classes=50), labels(12, classes=50, ignored=0.2)


@pytest.fixture(autouse=True)
def quickly(monkeypatch):
    monkeypatch.setattr(_compare, "PATIENCE", 0)
    monkeypatch.setattr(devices, "INTERPRETED", False)


@pytest.mark.every_release
def test_through_inductor_with_dropout(capfd, monkeypatch, tmp_path):
    def step(x, w):
        return (F.dropout(F.silu(x) * w, 0.5)).sum()

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    result = FORCED.compare(step, normal(6, 9), w=normal(6, 9))
    assert not list(tmp_path.glob("tmp*/**/*.py"))  # The cold caches are gone.
    assert result.backward and [rewrite.family for rewrite in result.report.rewrites] == ["gate"]
    assert result.eager.step_ms > 0 and result.eager.compile_s is result.eager.output_error is None
    for run in (result.stock, result.inductor_ext):
        assert run.step_ms > 0 and run.peak_bytes >= 2 * 6 * 9 * 4 and run.compile_s > 0 and run.failure is None
        assert max(run.output_error, run.gradient_error) < 1e-5
    said = capfd.readouterr().err
    assert "compiling with stock\n" in said and "compiling with inductor_ext and eager's random numbers" in said
    assert "times stock's speed" in str(result) and "1 rewritten" in str(result)
    assert json.loads(result.to_json())["inductor_ext"]["step_ms"] == result.inductor_ext.step_ms


@pytest.mark.parametrize("wrapped", [False, True], ids=["module", "function"])
def test_the_model_is_left_as_it_was(wrapped, without_inductor):
    model, given = Net(dropout=0.3).to(DEVICE), batch()
    model.head.weight.grad = held = torch.ones_like(model.head.weight)
    model.up.weight.register_post_accumulate_grad_hook(lambda weight: pytest.fail("an optimizer would have stepped"))
    before, calls, random = copy.deepcopy(model.state_dict()), model.calls, torch.get_rng_state()
    result = FORCED.compare((lambda *inputs: model(*inputs)) if wrapped else model, *given)
    assert sorted(rewrite.family for rewrite in result.report.rewrites) == ["gate", "logsumexp"]
    assert 0 < result.inductor_ext.gradient_error < 1e-5 and result.inductor_ext.output_error < 1e-5
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.calls is calls and torch.equal(torch.get_rng_state(), random)
    assert model.head.weight.grad is held and held.eq(1).all() and model.up.weight.grad is None


@pytest.mark.every_release
def test_arguments_are_left_as_they_were(without_inductor):
    leaf = normal(4, 6)
    x = leaf.exp()
    before = x.detach().clone()
    result = FORCED.compare(lambda x: (F.gelu(x.mul_(2)) * x, x.argmax()), x)
    assert result.backward and result.inductor_ext.gradient_error < 1e-5
    assert torch.equal(x, before) and leaf.grad is None
    x.sum().backward()  # Its history is whole.


def test_a_wrong_gradient_shows(without_inductor, monkeypatch):
    from inductor_ext.ops._mlp import gate

    monkeypatch.setattr(gate, "_backward", lambda grad, *rest, real=gate._backward: real(1.25 * grad, *rest))
    result = FORCED.compare(lambda a, b: F.silu(a) * b, normal(4, 6), normal(4, 6))
    assert result.inductor_ext.gradient_error == pytest.approx(0.25, rel=1e-3) and result.stock.gradient_error < 1e-6


def test_stock_is_stock_after_install(without_inductor):
    inductor_ext.install(FORCED)
    try:
        with torch.no_grad():
            result = FORCED.compare(lambda a: F.silu(a) * a, normal(4, 6))
    finally:
        inductor_ext.uninstall()
    assert ["inductor_ext" in code for code in without_inductor[-2:]] == [False, True]
    assert not result.backward and result.inductor_ext.gradient_error is None


def test_dropped_logits_are_not_compared(without_inductor):
    result = inductor_ext.Backend(force=True, drop_logits=True).compare(Net().to(DEVICE), *batch())
    assert "logits dropped" in str(result) and result.inductor_ext.output_error < 1e-5


def test_dropped_logits_without_a_loss_are_computed(without_inductor):
    result = inductor_ext.Backend(force=True, drop_logits=True).compare(nn.Linear(4, 50).to(DEVICE), normal(6, 4))
    assert "logits dropped" in str(result)
    assert result.inductor_ext.output_error < 1e-5 and result.inductor_ext.gradient_error < 1e-5


def test_running_out_of_memory_is_a_result(without_inductor):
    def hungry(a):
        if not torch.compiler.is_compiling():
            raise torch.OutOfMemoryError
        return F.silu(a) * a

    result = FORCED.compare(hungry, normal(4, 6))
    assert (result.eager.failure, result.eager.step_ms, result.stock.output_error) == ("out of memory", None, None)
    assert result.backward and result.inductor_ext.step_ms > 0 and "out of memory" in str(result)


def test_bad_input():
    with pytest.raises(TypeError, match="needs a function or a module, not int"):
        inductor_ext.compare(3)
    with pytest.raises(ValueError, match="returns tensors"):
        inductor_ext.compare(lambda a: a.shape[0], normal(2))


def test_errors_with_values_that_are_not_finite():
    want = torch.tensor([3.0, 4.0, -math.inf, math.nan])
    assert measure.relative_error([(want + torch.tensor([1.0, 0, 0, 0]), want)]) == pytest.approx(0.2)
    assert measure.relative_error([(want.nan_to_num(), want)]) == math.inf
    assert measure.relative_error([(want[:2], want)]) == math.inf


def command(monkeypatch, *words):
    monkeypatch.setattr(sys, "argv", ["inductor-ext", "compare", *map(str, words)])
    main()


SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1, "vocab_size": 64}


@pytest.mark.parametrize("pretrained", [False, True])
def test_the_command(pretrained, without_inductor, monkeypatch, tmp_path, capsys):
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, max_position_embeddings=16)).save_pretrained(
        tmp_path
    )
    monkeypatch.setenv("INDUCTOR_EXT_FORCE", "1")
    words = [tmp_path, "--pretrained", "--forward"] if pretrained else [tmp_path / "config.json", "--ignored", 0.5]
    command(monkeypatch, *words, "--batch", 2, "--dtype", "float32", "--json", tmp_path / "out.json")
    saved, printed = json.loads((tmp_path / "out.json").read_text()), capsys.readouterr().out
    assert printed.startswith("LlamaForCausalLM, float32, 2 x 16 tokens\ninductor_ext: 3 rewritten")
    assert saved["backward"] != pretrained and saved["inductor_ext"]["output_error"] < 1e-5


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["missing/folder/config.json"], "cannot build 'missing/folder/config.json'"),
        (["resnet"], "resnet is not a language model"),
        (["gpt2", "--batch", 0], "must be a whole number above 0"),
        (["gpt2", "--ignored", 1], "--ignored must be at least 0 and below 1"),
        (["gpt2", "--length", 2000], "the model has 1024 positions"),
        (["gpt2", "--json", "missing/out.json"], "cannot write a file at missing/out.json"),
    ],
)
def test_the_commands_errors(words, message, monkeypatch, capsys):
    with pytest.raises(SystemExit):
        command(monkeypatch, *words)
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("gpt2", "LMHeadModel"),
        ("bert", "ForMaskedLM"),
        ("modernbert", "ForMaskedLM"),
        ("t5", "ForConditionalGeneration"),
    ],
)
def test_an_architecture_gets_its_usual_head(name, kind):
    with torch.device("meta"):
        assert type(hub.language_model(hub.configuration(name), torch.float32)).__name__.endswith(kind)


def test_the_explain_command_needs_neither_the_gpu_nor_its_memory(monkeypatch, tmp_path, capsys):
    config = {"model_type": "llama", "vocab_size": 128256, "num_hidden_layers": 2, "intermediate_size": 14336}
    (tmp_path / "config.json").write_text(json.dumps(config))
    monkeypatch.setattr(
        sys, "argv", ["inductor-ext", "explain", str(tmp_path), "--gpu", "H100", "--json", str(out := tmp_path / "out")]
    )
    main()
    assert "5 rewritten, 0 declined" in capsys.readouterr().out
    assert json.loads(out.read_text())["rewrites"][2]["shape"] == [8192, 128256]
