"""The named cases, and the `kind:arguments` form that describes any other."""

import ast
import contextlib
from collections.abc import Callable
from typing import NamedTuple

from . import deepseek, gates, heads, models, sinkhorn
from .workload import Workload

BOTH = ("forward", "train")
KINDS: dict[str, tuple[Callable[..., Workload], tuple[str, ...]]] = {
    "logsumexp": (heads.logsumexp, ("forward",)),
    "loss": (heads.cross_entropy, BOTH),
    "gate": (gates.gate, BOTH),
    "mlp": (gates.mlp, BOTH),
    "mhc": (sinkhorn.mhc, BOTH),
    "log": (sinkhorn.log_domain, BOTH),
    "potentials": (sinkhorn.potentials, BOTH),
    "vectors": (sinkhorn.scaling_vectors, BOTH),
    "assignment": (sinkhorn.assignment, BOTH),
    "deepseek": (deepseek.layer, ("train",)),
    "model": (models.model, ("train",)),
}
# Jobs take them in this order: first those that are slow to compile, and last those that need most of the card.
NAMED = {
    "deepseek/layer": "deepseek:whole",
    "deepseek/streams": "deepseek:streams",
    "model/gemma3-270m": "model:gemma3-270m",
    "model/llama3.2-1b": "model:llama3.2-1b",
    "model/llama3.2-1b-sft": "model:llama3.2-1b,4,2048,0.6",
    "model/modernbert-base": "model:modernbert-base,32,512,0.7",
    "model/deepseek-v4-small": "model:deepseek-v4-small,16,512",
    "mlp/llama3-8b": "mlp:8192,4096,14336,silu",
    "mlp/gemma2-2b": "mlp:8192,2304,9216,gelu_tanh",
    "mlp/modernbert": "mlp:32768,768,1152,gelu",
    "mlp/sd-unet": "mlp:65536,320,1280,gelu",
    "mlp/sd-unet-packed": "mlp:65536,320,1280,gelu,packed",
    "mlp/gpt2": "mlp:16384,768,3072,gelu_tanh,ungated",
    "sinkhorn/mhc-4x4": "mhc:32768,4,4",
    "sinkhorn/log-4x4": "log:32768,4,4",
    "sinkhorn/log-64x64": "log:1024,64,64",
    "sinkhorn/ot-4096": "potentials:1,4096,4096,50",
    "sinkhorn/match-1025": "potentials:4,1025,1025,100",
    "sinkhorn/log-256x256": "log:128,256,256",
    "sinkhorn/thin-65536": "assignment:1,65536,256",
    "sinkhorn/vectors-4096": "vectors:1,4096,4096",
    "gate/gelu": "gate:8192,9216",
    "logsumexp/llama3-8b": "logsumexp:8192,4096,128256",
    "logsumexp/qwen-0.5b": "logsumexp:8192,896,151936",
    "returned/gpt2": "loss:16384,768,50257,0,0,logits",
    "returned/llama3-8b-padded": "loss:8192,4096,128257,0,0,logits",
    "per-row/llama3-8b": "loss:8192,4096,128256,0,0,rows",
    "per-row/qwen-0.5b": "loss:8192,896,151936,0,0,rows",
    "per-row/gpt2": "loss:16384,768,50257,0,0,rows",
    "loss/llama3-8b": "loss:8192,4096,128256",
    "loss/qwen-0.5b": "loss:8192,896,151936",
    "loss/gpt2": "loss:16384,768,50257",
    "loss/llama3-8b-sft": "loss:8192,4096,128256,0,0.6",
    "per-row/gemma2-2b": "loss:8192,2304,256000,30.0,0,rows",
    "loss/gemma2-2b": "loss:8192,2304,256000,30.0",
}
# The arguments of `loss`: a grid from far below the sizes at which the rewrite pays, and the corners of the range in
# which it does. These run only if they are named.
SWEEP = [
    *[f"{tokens},1024,{vocabulary}" for tokens in (1, 1024, 4096, 16384) for vocabulary in (10, 8192, 32000, 262144)],
    *[f"131072,1024,{vocabulary}" for vocabulary in (10, 1000, 4096, 16384)],
    *("2560,1024,262144", "40960,1024,16384", "65536,1024,8192", "131072,256,8192", "131072,256,16384"),
    *("1024,2048,262144", "4096,2048,131072", "16384,2048,32768", "32768,2048,128256", "8193,3072,100277"),
    *("2048,4096,131072", "8192,4096,32768", "8192,4096,65536", "16384,4096,128256", "4096,8192,128256"),
    *[f"8192,4096,128256,0,0,{form}" for form in ("logits", "frozen", "smoothed")],
    "8192,1024,128256,30.0,0,smoothed",
]
# Likewise the arguments of `mlp`: tokens from 1 to 64k at four depths, odd widths, and the other layouts.
MLP_SWEEP = [
    *[f"{tokens},320,1280,gelu" for tokens in (1024, 16384, 50000)],
    *[f"{tokens},768,1152,gelu" for tokens in (2048, 16384, 65536)],
    *[f"{tokens},2048,8192" for tokens in (1, 256, 1024, 2100, 4096, 16384)],
    *[f"{tokens},4096,14336" for tokens in (1024, 2400, 3600)],
    *("8192,5120,13824", "4096,8192,28672", "8191,896,4864", "12345,1000,2760", "12345,992,2784", "16384,1024,2624"),
    *[f"8192,2048,8192,silu,{layout}" for layout in ("transposed", "packed", "interleaved")],
    *("8192,1024,4096,silu,transposed", "32768,768,2048,silu,transposed"),
    *("65536,448,1792", "65536,512,2048", "65536,640,2560,gelu"),
    *("8192,2048,8192,squared_relu,ungated", "8192,4096,16384,gelu,ungated", "32768,768,2048,mish"),
]
SLOW_TO_COMPILE = {"sinkhorn/match-1025"}  # Stock Inductor needs more than six minutes.


class Case(NamedTuple):
    name: str
    spec: str
    mode: str

    def build(self) -> Workload:
        kind, _, arguments = self.spec.partition(":")
        return KINDS[kind][0](*map(_literal, arguments.split(",")))


def _literal(text: str) -> object:
    with contextlib.suppress(ValueError, SyntaxError):
        return ast.literal_eval(text)
    return text


def select(wanted: list[str], modes: list[str]) -> list[Case]:
    """Each of `wanted` is a named case, the group before its slash, or `kind:arguments`."""
    specs = {} if wanted else dict(NAMED)
    sweep = {f"sweep/{arguments}": f"loss:{arguments}" for arguments in SWEEP}
    sweep |= {f"mlp-sweep/{arguments}": f"mlp:{arguments}" for arguments in MLP_SWEEP}
    for text in wanted:
        found = {name: spec for name, spec in (NAMED | sweep).items() if text in (name, name.partition("/")[0])}
        if not found and (":" not in text or text.partition(":")[0] not in KINDS):
            raise ValueError(f"unknown case {text!r}; use one of {', '.join(NAMED)}, or {'|'.join(KINDS)}:arguments")
        specs |= found or {text: text}
    kinds = {name: KINDS[spec.partition(":")[0]] for name, spec in specs.items()}
    return [Case(name, spec, mode) for name, spec in specs.items() for mode in kinds[name][1] if mode in modes]
