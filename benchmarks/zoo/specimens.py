"""The architectures, each with one batch."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .shrinking import BATCH, LENGTH, TOKENS, WIDTH, small_config

LARGEST = 30_000_000  # parameters


class Specimen(NamedTuple):
    model: nn.Module
    arguments: dict[str, Any]
    loss_of: Callable[[Any], Tensor]  # given what the model returns


AUTO_CLASSES = {"causal": "AutoModelForCausalLM", "masked": "AutoModelForMaskedLM"}


def builder(auto: str, model_type: str, small: bool) -> tuple[Callable[..., Any], Any]:
    """What makes a language model of a configuration, and that configuration."""
    import transformers

    transformers.logging.set_verbosity_error()
    config = small_config(model_type) if small else transformers.AutoConfig.for_model(model_type, use_cache=False)
    if hasattr(config, "is_decoder"):
        config.is_decoder = auto == AUTO_CLASSES["causal"]
    return getattr(transformers, auto).from_config, config


def arguments_for(model: nn.Module, ids: Tensor) -> dict[str, Tensor]:
    arguments = {"input_ids": ids, "labels": ids.masked_fill(ids % 5 == 0, -100)}
    if "decoder_input_ids" in inspect.signature(model.forward).parameters:
        arguments["decoder_input_ids"] = ids
    return arguments


def _language_model(auto: str, model_type: str) -> Specimen:
    build, config = builder(auto, model_type, small=True)
    with torch.device("meta"):
        if (size := sum(parameter.numel() for parameter in build(config).parameters())) > LARGEST:
            raise ValueError(f"the small configuration still has {size} parameters")
    model = build(config, dtype=torch.float32)
    if "grouped_mm" in (part._experts_implementation for part in (model.config, model.config.get_text_config())):
        model.set_experts_implementation("batched_mm")  # PyTorch cannot compile the other's backward on the CPU.
    ids = torch.randint(TOKENS.start, TOKENS.stop, (BATCH, LENGTH))
    return Specimen(model, arguments_for(model, ids), lambda out: out.loss)


def _block(model: nn.Module) -> Specimen:
    name, *_ = inspect.signature(model.forward).parameters
    x = torch.randn(BATCH, LENGTH, WIDTH, requires_grad=True)
    return Specimen(model, {name: x}, lambda out: (out - 1).square().mean())


def _diffusers(name: str, **options: object) -> Specimen:
    from diffusers.models import attention

    return _block(getattr(attention, name)(WIDTH, **options))


def _x_transformers(**options: object) -> Specimen:
    from x_transformers import FeedForward

    return _block(FeedForward(WIDTH, **options))


def specimens() -> dict[str, Callable[[], Specimen]]:
    from transformers.models.auto import modeling_auto as auto

    found: dict[str, Callable[[], Specimen]] = {}
    mappings = auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    for (group, kind), names in zip(AUTO_CLASSES.items(), mappings, strict=True):
        found |= {f"{group}/{name}": functools.partial(_language_model, kind, name) for name in sorted(names)}
    for name in ("gelu", "gelu-approximate", "geglu", "geglu-approximate", "swiglu", "linear-silu"):
        found[f"diffusers/{name}"] = functools.partial(_diffusers, "FeedForward", activation_fn=name)
    found["diffusers/lumina"] = functools.partial(_diffusers, "LuminaFeedForward", inner_dim=96, multiple_of=32)
    for options in (
        *("", "swish", "relu_squared", "solu", "post_act_ln"),
        *("glu", "glu swish", "glu relu_squared", "glu glu_mult_bias", "glu no_bias", "glu post_act_ln"),
    ):
        name = "+".join(options.split()) or "gelu"
        found[f"x-transformers/{name}"] = functools.partial(_x_transformers, **dict.fromkeys(options.split(), True))
    return found
