"""A Hugging Face language model and a batch for it, for `inductor-ext compare`."""

import os
from typing import Any

import torch
from torch import Tensor, nn


def configuration(name: str) -> Any:
    """`name` is a file or a folder, an architecture, or a model on the Hub. Code from the Hub is never run."""
    import transformers

    if name in transformers.CONFIG_MAPPING and not os.path.exists(name):
        return transformers.AutoConfig.for_model(name)
    return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)


def _auto_class(config: Any) -> Any:
    import transformers as hf

    causal, masked = (type(config) in it for it in (hf.MODEL_FOR_CAUSAL_LM_MAPPING, hf.MODEL_FOR_MASKED_LM_MAPPING))
    if type(config) in hf.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING and getattr(config, "is_encoder_decoder", False):
        return hf.AutoModelForSeq2SeqLM
    if masked and not (causal and (getattr(config, "is_decoder", False) or getattr(config, "causal", False))):
        return hf.AutoModelForMaskedLM
    if not causal:
        raise ValueError(f"{config.model_type} is not a language model. Call inductor_ext.compare on it in Python")
    return hf.AutoModelForCausalLM


def language_model(config: Any, dtype: torch.dtype, weights: str | None = None) -> nn.Module:
    """On the default device, in training mode. The weights are random unless they are named."""
    for part in (config, config.get_text_config()):
        part.use_cache = False
    kind, options = _auto_class(config), {"dtype": dtype, "trust_remote_code": False}
    if weights is None:
        return kind.from_config(config, **options).train()  # type: ignore[no-any-return]
    with torch.device("cpu"):  # To load onto any other, transformers needs accelerate.
        model: nn.Module = kind.from_pretrained(weights, config=config, **options)
    return model.to(torch.get_default_device()).train()


def longest_sequence(config: Any) -> int | None:
    """RoBERTa and its kin count their positions from after the padding token."""
    text = config.get_text_config()
    positions = getattr(text, "max_position_embeddings", None)
    return None if not positions or positions < 0 else positions - 2 * (positions % 8 == 2)


def batch(config: Any, sequences: int, length: int, ignored: float) -> dict[str, Tensor]:
    """Random tokens. Each sequence has the same labels ignored, so the loss is the mean of the sequences' losses."""
    ids = torch.randint(config.get_text_config().vocab_size, (sequences, length))
    return {"input_ids": ids, "labels": ids.masked_fill(torch.rand(length) < ignored, -100)}
