"""A training step of an unmodified Hugging Face model, in bf16."""

import copy

import torch
from torch import Tensor, nn

from .workload import Function, Workload, installed, total

CONFIGURATIONS = {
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
}


def _loss_of(model: nn.Module) -> Function:
    """The logits leave the compiled call too, as they do in real training."""

    def forward(ids: Tensor) -> tuple[Tensor, Tensor]:
        out = model(input_ids=ids, labels=ids)
        return out.loss, out.logits

    return forward


def model(name: str, sequences: int = 4, length: int = 2048) -> Workload:
    import transformers

    config = transformers.AutoConfig.for_model(**CONFIGURATIONS[name], use_cache=False)
    net = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
    ids = torch.randint(config.vocab_size, (sequences, length))

    def exact(train: bool) -> list[Tensor]:
        """In fp32, a sequence at a time: float64 attention would not fit."""
        wide = copy.deepcopy(net).float()
        parts = (Workload(_loss_of(wide), (row[None],), parameters=list(wide.parameters())) for row in ids)
        return [result / sequences for result in total(part.run(part.plain, train) for part in parts)]

    peers: dict[str, Function] = {}
    if installed("liger_kernel"):
        from liger_kernel.transformers import _apply_liger_kernel_to_instance

        twin = copy.deepcopy(net, {id(parameter): parameter for parameter in net.parameters()})
        # Liger patches RoPE for the whole process, which would reach the other contenders.
        _apply_liger_kernel_to_instance(model=twin, rope=False)
        peers["liger"] = _loss_of(twin)
    parameters = list(net.parameters())
    return Workload(_loss_of(net), (ids,), peers=peers, exact=exact, parameters=parameters, settings=("dropped",))
