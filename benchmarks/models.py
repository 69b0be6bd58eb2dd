"""A training step of an unmodified Hugging Face model, in bf16."""

import copy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from inductor_ext._commands import hub

from .workload import Function, Workload, installed, total, unpadded

# fp32 weights under autocast; adapters; checkpointed layers; four batches of different lengths; seven
# documents in each sequence, in place of padding
FINE_TUNING = ("mixed", "lora", "checkpointed", "ragged", "packed")
CONFIGURATIONS: dict[str, dict[str, Any]] = {
    "gemma3-270m": {
        "model_type": "gemma3_text",
        "vocab_size": 262144,
        "hidden_size": 640,
        "intermediate_size": 2048,
        "num_hidden_layers": 18,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "head_dim": 256,
        "sliding_window": 512,
    },
    "llama3.2-1b": {
        "model_type": "llama",
        "vocab_size": 128256,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "tie_word_embeddings": True,
    },
    "llama3-8b": {
        "model_type": "llama",
        "vocab_size": 128256,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
    },
    "qwen3-0.6b": {
        "model_type": "qwen3",
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "tie_word_embeddings": True,
    },
    "modernbert-base": {"model_type": "modernbert"},
    "deepseek-v4-small": {
        "model_type": "deepseek_v4",
        "hidden_size": 1024,
        "num_hidden_layers": 2,
        "num_attention_heads": 8,
        "head_dim": 128,
        "q_lora_rank": 256,
        "o_groups": 2,
        "o_lora_rank": 256,
        "moe_intermediate_size": 512,
        "n_routed_experts": 16,
        "num_experts_per_tok": 4,
        "layer_types": ["sliding_attention"] * 2,
        "mlp_layer_types": ["moe"] * 2,
        "experts_implementation": "grouped_mm",
    },
}


def build(name: str, **changes: object) -> nn.Module:
    import transformers

    return hub.language_model(transformers.AutoConfig.for_model(**(CONFIGURATIONS[name] | changes)), torch.bfloat16)


def _loss_of(model: nn.Module) -> Function:
    """The logits leave the compiled call too, as they do in real training."""

    def forward(ids: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        out = model(input_ids=ids, labels=labels)
        return out.loss, out.logits

    return forward


def _under_liger(net: Any) -> nn.Module | None:
    """A twin with the same parameters, if Liger is installed and has patches for it."""
    if not installed("liger_kernel"):
        return None
    from liger_kernel.transformers import monkey_patch

    if net.config.model_type not in monkey_patch.MODEL_TYPE_TO_APPLY_LIGER_FN:
        return None
    twin = copy.deepcopy(net, {id(parameter): parameter for parameter in net.parameters()})
    patched = twin.get_base_model() if hasattr(twin, "get_base_model") else twin
    # Liger patches RoPE for the whole process, which would reach the other contenders.
    monkey_patch._apply_liger_kernel_to_instance(model=patched, rope=False)
    return twin


def model(name: str, sequences: int = 4, length: int = 2048, ignored: float = 0) -> Workload:
    net = build(name)
    ids, labels = hub.batch(net.config, sequences, length, ignored).values()

    def exact(train: bool) -> list[Tensor]:
        """In fp32, a sequence at a time: float64 attention would not fit."""
        wide = copy.deepcopy(net).float()
        rows = zip(ids.split(1), labels.split(1), strict=True)
        parts = (Workload(_loss_of(wide), row, parameters=list(wide.parameters())) for row in rows)
        return [result / sequences for result in total(part.run(part.plain, train) for part in parts)]

    peers = {"liger": _loss_of(twin)} if (twin := _under_liger(net)) else {}
    parameters = list(net.parameters())
    inputs = ids, labels
    return Workload(_loss_of(net), inputs, peers=peers, exact=exact, parameters=parameters, settings=("dropped",))


def fine_tuning(name: str, layers: int, sequences: int, length: int, form: str) -> Workload:
    """Padded sequences, whose first third is a prompt without labels. "+" joins any of `FINE_TUNING`."""
    if not (forms := set(form.split("+"))) <= set(FINE_TUNING):
        raise ValueError(f"the form of a fine-tuning step must be one of {', '.join(FINE_TUNING)}, not {form!r}")
    net: Any = build(name, num_hidden_layers=layers)
    ids, mask = torch.randint(net.config.vocab_size, (sequences, length)), unpadded(sequences, length)
    labels = ids.where(mask & (3 * torch.arange(length) >= mask.sum(1, keepdim=True)), -100)
    layout, keyword = mask.long(), "attention_mask"
    if "packed" in forms:
        layout, keyword, labels = (torch.arange(length) % -(length // -7)).repeat(sequences, 1), "position_ids", ids
        net.config.use_cache = False  # With a cache, transformers does not look for documents.
    if "mixed" in forms:
        net.float()
    if "checkpointed" in forms:
        net.gradient_checkpointing_enable({"use_reentrant": False})
    if "lora" in forms:
        import peft

        net = peft.get_peft_model(net, peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False))

    def step_of(model: nn.Module) -> Function:
        def forward(ids: Tensor, labels: Tensor, layout: Tensor) -> tuple[Tensor, Tensor]:
            out = model(input_ids=ids, labels=labels, **{keyword: layout})
            return out.loss, out.logits

        return forward

    def exact(train: bool) -> list[Tensor]:
        wide = copy.deepcopy(net).float()
        return replace(workload, parameters=list(wide.parameters()), autocast=False).run(step_of(wide), train)

    workload = Workload(step_of(net), (ids, labels, layout), exact=exact, parameters=list(net.parameters()))
    workload.peers = {"liger": step_of(twin)} if (twin := _under_liger(net)) else {}
    workload.autocast = bool(forms & {"mixed", "lora"})
    workload.lengths = [length * percent // 100 for percent in (100, 79, 91, 61)] * ("ragged" in forms)
    return workload
