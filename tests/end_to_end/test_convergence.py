"""Whole training runs, and a pretrained model on real text."""

import copy
import gc
import inspect
from functools import partial

import peft
import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from huggingface_hub.errors import LocalEntryNotFoundError
from support import DEVICE, FLOOR, FORCED, Probe, error

from inductor_ext import _report
from inductor_ext.kernels.launch import devices

TEXT = inspect.getdoc(torch.nn.Module.register_full_backward_hook) + inspect.getdoc(torch.optim.AdamW)


def gemma(rank=None):
    sizes = {"hidden_size": 128, "intermediate_size": 384, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.Gemma2Config(vocab_size=1000, num_hidden_layers=2, head_dim=64, use_cache=False, **sizes)
    model = transformers.Gemma2ForCausalLM(config)
    if rank:
        adapters = peft.LoraConfig(r=rank, lora_alpha=4 * rank, target_modules="all-linear")
        model = peft.inject_adapter_in_model(adapters, model)
        model.get_input_embeddings().requires_grad_()  # A random one that is frozen leaves little to learn.
    return giving_its_loss(model)


def qwen_moe():
    sizes = {"hidden_size": 128, "moe_intermediate_size": 96, "num_attention_heads": 2, "num_key_value_heads": 1}
    experts = {"num_experts": 8, "num_experts_per_tok": 2, "experts_implementation": "grouped_mm"}
    config = transformers.Qwen3MoeConfig(vocab_size=1000, num_hidden_layers=2, use_cache=False, **sizes, **experts)
    return giving_its_loss(transformers.Qwen3MoeForCausalLM(config))


def giving_its_loss(model):
    model.register_forward_pre_hook(lambda _, args, __: (args, {"labels": args[0]}), with_kwargs=True)
    model.register_forward_hook(lambda _, __, out: out.loss)
    return model


class Mhc(torch.nn.Module):
    """Four residual streams, mixed by a matrix that each token makes doubly stochastic."""

    def __init__(self, width=64, layers=2):
        super().__init__()
        self.embedding, self.head = torch.nn.Embedding(1000, 4 * width), torch.nn.Linear(width, 1000)
        sizes = (4 * width, 16), (width, 4 * width), (2 * width, width)
        self.layers = torch.nn.ModuleList(
            torch.nn.ModuleList(torch.nn.Linear(*size) for size in sizes) for _ in range(layers)
        )

    def forward(self, ids):
        streams = self.embedding(ids[:, :-1]).unflatten(-1, (4, -1))
        for mixer, up, down in self.layers:
            mix = mixer(streams.flatten(-2)).float().unflatten(-1, (4, 4)).softmax(-1) + 1e-6
            for step in range(19):
                mix = mix / (mix.sum(-2 + step % 2, keepdim=True) + 1e-6)
            a, b = up(streams.mean(-2)).chunk(2, -1)
            streams = mix.to(streams.dtype) @ streams + down(torch.nn.functional.silu(a) * b)[..., None, :]
        logits = self.head(streams.mean(-2)).float()
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten())


def curve(model, backend, steps):
    """Each step's loss, and the memory that is held after it."""
    model, letters = copy.deepcopy(model), torch.tensor(list(TEXT.encode()), device=DEVICE).unfold(0, 65, 1)
    run, order = torch.compile(model, backend=backend) if backend else model, torch.Generator().manual_seed(0)
    optimizer, losses, held = torch.optim.AdamW(model.parameters(), lr=1e-3), [], []
    gc.collect()
    for _ in range(steps):
        loss = run(letters[torch.randint(len(letters), (16,), generator=order)])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        held.append(torch.cuda.memory_allocated() if DEVICE == "cuda" else 0)
    return torch.tensor(losses), held


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("build", "others"),
    [
        (gemma, {"attention"}),
        (partial(gemma, 8), {"adapter", "attention"}),
        (qwen_moe, {"attention"}),
        (Mhc, {"sinkhorn"}),
    ],
)
def test_300_steps_follow_stock_as_stock_follows_eager(build, others, monkeypatch):
    monkeypatch.setattr(_report, "listeners", [(reports := []).append])
    model = build().to(DEVICE, torch.bfloat16)
    (eager, _), (stock, _), (ours, held) = (curve(model, backend, 300) for backend in (None, "inductor", FORCED))
    distance, allowed = (ours - stock).abs().mean(), (stock - eager).abs().mean()
    print(f"loss {ours[0]:.3f} to {ours[-1]:.3f}; ours from stock {distance:.2e}, stock from eager {allowed:.2e}")
    assert {rewrite.family for rewrite in _report.joined(reports).rewrites} == {"gate", "logsumexp", *others}
    assert ours[-20:].mean() < ours[0] / 2
    assert distance <= 2 * allowed  # Both are samples of how far rounding carries a run, and their ratio is near 1.
    assert max(held[10:]) <= held[9]


@pytest.mark.slow
def test_a_pretrained_model_on_real_text(monkeypatch):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        folder = snapshot_download(name, allow_patterns=["config.json", "tokenizer*.json", "*.safetensors"])
    except LocalEntryNotFoundError:
        pytest.skip(f"the Hub cannot be reached, and {name} is not in its cache")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, use_cache=False)
    monkeypatch.setattr(devices, "INTERPRETED", False)  # The interpreter would take an hour.
    ids = tokenizer(TEXT, return_tensors="pt").input_ids[:, :48].to(DEVICE)

    def with_gradients(loss):
        return loss.detach(), *torch.autograd.grad(loss, list(model.parameters()))

    model, done = model.to(DEVICE), Probe()
    got, eager = (with_gradients(run(ids, labels=ids).loss) for run in (torch.compile(model, backend=done), model))
    # The model's own loss would go back to fp32.
    exact = with_gradients(torch.nn.functional.cross_entropy(model.double()(ids).logits[0, :-1], ids[0, 1:]))
    errors = [(error(ours, want), error(plain, want)) for ours, plain, want in zip(got, eager, exact, strict=True)]
    print(f"loss {got[0]:.6f}, eager's {eager[0]:.6f}; largest errors {list(map(max, zip(*errors, strict=True)))}")
    assert all(ours <= max(FLOOR[torch.float32], 2 * plain) for ours, plain in errors)
    assert done.families == sorted(["attention", "gate"] * model.config.num_hidden_layers + ["logsumexp"])
    assert got[0] < 5, "the model should be able to read the text"
