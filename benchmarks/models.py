"""A training step of an unmodified Hugging Face model, in bf16."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from inductor_ext._commands import hub

from .workload import Function, Workload, installed, total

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


def model(name: str, sequences: int = 4, length: int = 2048, ignored: float = 0) -> Workload:
    net = build(name)
    ids, labels = hub.batch(net.config, sequences, length, ignored).values()

    def exact(train: bool) -> list[Tensor]:
        """In fp32, a sequence at a time: float64 attention would not fit."""
        wide = copy.deepcopy(net).float()
        rows = zip(ids.split(1), labels.split(1), strict=True)
        parts = (Workload(_loss_of(wide), row, parameters=list(wide.parameters())) for row in rows)
        return [result / sequences for result in total(part.run(part.plain, train) for part in parts)]

    peers: dict[str, Function] = {}
    if installed("liger_kernel"):
        from liger_kernel.transformers import monkey_patch

        if net.config.model_type in monkey_patch.MODEL_TYPE_TO_APPLY_LIGER_FN:
            twin = copy.deepcopy(net, {id(parameter): parameter for parameter in net.parameters()})
            # Liger patches RoPE for the whole process, which would reach the other contenders.
            monkey_patch._apply_liger_kernel_to_instance(model=twin, rope=False)
            peers["liger"] = _loss_of(twin)
    parameters = list(net.parameters())
    inputs = ids, labels
    return Workload(_loss_of(net), inputs, peers=peers, exact=exact, parameters=parameters, settings=("dropped",))
