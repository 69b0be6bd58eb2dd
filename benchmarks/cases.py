"""The named cases, and the `kind:arguments` form that describes any other."""

import ast
import contextlib
from collections.abc import Callable
from typing import NamedTuple

from . import adapters, attention, deepseek, experts, gates, heads, models, sinkhorn, streams, sums, sweeps, transport
from .workload import Workload

BOTH = ("forward", "train")
KINDS: dict[str, tuple[Callable[..., Workload], tuple[str, ...]]] = {
    "logsumexp": (heads.logsumexp, ("forward",)),
    "loss": (heads.cross_entropy, BOTH),
    "preference": (heads.preference, ("train",)),
    "policy": (heads.policy, ("train",)),
    "distillation": (sums.distillation, BOTH),
    "targets": (sums.targets, BOTH),
    "contrastive": (sums.contrastive, BOTH),
    "chunked": (sums.chunked, ("train",)),
    "outside": (sums.outside, ("train",)),
    "temperatures": (sums.temperatures, ("train",)),
    "tuning": (models.fine_tuning, ("train",)),
    "attention": (attention.attention, BOTH),
    "gate": (gates.gate, BOTH),
    "mlp": (gates.mlp, BOTH),
    "concatenated": (gates.concatenated, BOTH),
    "lora-head": (adapters.head, BOTH),
    "lora": (adapters.mlp, BOTH),
    "projection": (adapters.projection, BOTH),
    "experts": (experts.routed, BOTH),
    "batch": (experts.batched, BOTH),
    "mhc": (sinkhorn.mhc, BOTH),
    "log": (sinkhorn.log_domain, BOTH),
    "potentials": (sinkhorn.potentials, BOTH),
    "vectors": (sinkhorn.scaling_vectors, BOTH),
    "assignment": (sinkhorn.assignment, BOTH),
    "clouds": (transport.clouds, BOTH),
    "costs": (transport.costs, BOTH),
    "streams": (streams.layer, BOTH),
    "deepseek": (deepseek.layer, ("train",)),
    "model": (models.model, ("train",)),
}
# Jobs take them in this order: first those that are slow to compile, and last those that need most of the card.
NAMED = {
    "deepseek/layer": "deepseek:whole",
    "deepseek/streams": "deepseek:streams",
    "streams/deepseek": "streams:deepseek,4096,4096",
    "streams/deepseek-fp32": "streams:deepseek,4096,2048,float32",
    "streams/package": "streams:package,8192,1024",
    "model/gemma3-270m": "model:gemma3-270m",
    "model/llama3.2-1b": "model:llama3.2-1b",
    "model/llama3.2-1b-sft": "model:llama3.2-1b,4,2048,0.6",
    "model/modernbert-base": "model:modernbert-base,32,512,0.7",
    "model/deepseek-v4-small": "model:deepseek-v4-small,16,512",
    "tuning/qwen3-ragged": "tuning:qwen3-0.6b,4,4,1024,mixed+ragged",
    "tuning/qwen3-sft": "tuning:qwen3-0.6b,8,4,1024,mixed",
    "tuning/llama3-8b-lora": "tuning:llama3-8b,4,2,2048,lora",
    "tuning/llama3-8b-checkpointed": "tuning:llama3-8b,4,2,2048,checkpointed",
    "tuning/qwen3-packed": "tuning:qwen3-0.6b,4,1,8192,mixed+packed",
    "attention/causal": "attention:4,2048,32,8,64,causal",
    "attention/window": "attention:4,2048,4,1,256,window",
    "attention/padded": "attention:4,2048,32,8,128,padded",
    "attention/packed": "attention:1,8192,32,8,128,packed",
    "attention/ragged": "attention:4,1901,32,8,128,padded",
    "attention/dense": "attention:4,2048,32,8,128,dense",
    "attention/scattered": "attention:4,2048,32,8,128,scattered",
    "mlp/llama3-8b": "mlp:8192,4096,14336,silu",
    "mlp/llama3.2-1b": "mlp:8192,2048,8192,silu",
    "mlp/llama3.2-1b-alternating": "mlp:8192,2048,8192,silu,alternating",
    "mlp/gemma2-2b": "mlp:8192,2304,9216,gelu_tanh",
    "mlp/modernbert": "mlp:32768,768,1152,gelu",
    "mlp/sd-unet": "mlp:65536,320,1280,gelu",
    "mlp/sd-unet-packed": "mlp:65536,320,1280,gelu,packed",
    "mlp/gpt2": "mlp:16384,768,3072,gelu_tanh,ungated",
    "mlp/t5-large": "mlp:16384,1024,2816,gelu_tanh,separate,0.1",
    "diffusion/dit-xl": "mlp:32768,1152,4608,gelu_tanh,ungated",
    "diffusion/sd3": "mlp:16384,1536,6144,gelu_tanh,ungated",
    "diffusion/wan-1.3b": "mlp:32760,1536,8960,gelu_tanh,ungated",
    "diffusion/flux-double": "mlp:4096,3072,12288,gelu_tanh,ungated",
    "diffusion/flux-single": "concatenated:4608,3072,12288",
    "diffusion/wan-14b": "mlp:16380,5120,13824,gelu_tanh,ungated",
    "lora/llama3-8b": "lora:8192,4096,14336",
    "lora/llama3.2-1b": "lora:16384,2048,8192",
    "lora/llama3.2-1b-rank-64": "lora:16384,2048,8192,64",
    "lora/llama3.2-1b-dropout": "lora:16384,2048,8192,16,dropout",
    "lora/llama3.2-1b-fp32": "lora:16384,2048,8192,16,fp32",
    "lora/projection": "projection:16384,4096,4096",
    "lora/head": "lora-head:4096,2048,128256",
    "experts/qwen3-30b": "experts:8192,2048,768,128,8",
    "experts/qwen3-30b-skewed": "experts:8192,2048,768,128,8,swiglu,0.7",
    "experts/mixtral": "experts:8192,4096,14336,8,2",
    "experts/deepseek-v2-lite": "experts:8192,2048,1408,64,6",
    "experts/gpt-oss-20b": "experts:8192,2880,2880,32,4,gpt-oss",
    "experts/batch": "batch:4096,1024,2048,16",
    "sinkhorn/mhc-4x4": "mhc:32768,4,4",
    "sinkhorn/log-4x4": "log:32768,4,4",
    "sinkhorn/log-64x64": "log:1024,64,64",
    "sinkhorn/ot-4096": "potentials:1,4096,4096,50",
    "sinkhorn/match-1025": "potentials:4,1025,1025,100",
    "sinkhorn/log-256x256": "log:128,256,256",
    "sinkhorn/thin-65536": "assignment:1,65536,256",
    "sinkhorn/vectors-4096": "vectors:1,4096,4096",
    "transport/clouds-64": "clouds:16384,64",
    "transport/clouds-3": "clouds:16384,3,differences",
    "transport/clouds-512": "clouds:8192,512",
    "transport/clouds-small": "clouds:4096,16",
    "transport/clouds-annealed": "clouds:16384,3,annealed",
    "transport/unbalanced": "costs:1,4096,4096,unbalanced",
    "transport/annealed": "costs:1,8192,8192,annealed",
    "transport/masked": "costs:16,2048,2048,masked",
    "gate/gelu": "gate:8192,9216",
    "logsumexp/llama3-8b": "logsumexp:8192,4096,128256",
    "logsumexp/qwen-0.5b": "logsumexp:8192,896,151936",
    "returned/gpt2": "loss:16384,768,50257,0,0,logits",
    "returned/llama3-8b-padded": "loss:8192,4096,128257,0,0,logits",
    "small/micro-batch": "loss:2048,4096,128256,0,0.5",
    "small/micro-batch-dense": "loss:2048,4096,128256",
    "small/short": "loss:1024,2048,128256,0,0.5",
    "small/32k": "loss:4096,4096,32000,0,0.5",
    "small/narrow": "loss:4096,1024,151936",
    "contrastive/clip": "contrastive:32768,768,clip",
    "contrastive/siglip": "contrastive:32768,768,siglip",
    "contrastive/simclr": "contrastive:16384,128,simclr",
    "chunked/hidden": "chunked:8192,2048,128256,8",
    "chunked/logits": "chunked:8192,2048,128256,8,logits",
    "targets/top-64": "targets:8192,2048,128256,64",
    "targets/soft": "targets:8192,2048,128256",
    "distillation/forward": "distillation:8192,1024,2560,151936",
    "distillation/reverse": "distillation:8192,1024,2560,151936,reverse",
    "distillation/jsd": "distillation:8192,1024,2560,151936,jsd",
    "distillation/hard": "distillation:8192,1024,2560,151936,forward+hard",
    "distillation/masked": "distillation:8192,1024,2560,151936,forward,0.5",
    "distillation/stored": "distillation:8192,1024,0,151936",
    "returned/outside": "outside:8192,1024,151936",
    "per-row/temperatures": "temperatures:8192,1536,151936",
    "per-row/preference": "preference:4,1024,2048,128256",
    "per-row/policy": "policy:8,1024,1536,151936",
    "per-row/frozen": "loss:8192,4096,128256,0,0,rows+frozen",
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
    sweep = {f"{name}/{spec}": spec for name in sweeps.SWEEPS for spec in sweeps.drawn(name)}  # run only if named
    for text in wanted:
        found = {name: spec for name, spec in (NAMED | sweep).items() if text in (name, name.partition("/")[0])}
        if not found and (":" not in text or text.partition(":")[0] not in KINDS):
            raise ValueError(f"unknown case {text!r}; use one of {', '.join(NAMED)}, or {'|'.join(KINDS)}:arguments")
        specs |= found or {text: text}
    kinds = {name: KINDS[spec.partition(":")[0]] for name, spec in specs.items()}
    drawn = {f"{name}/{spec}": (mode,) for name in sweeps.SWEEPS for spec, mode in sweeps.drawn(name).items()}
    pairs = ((name, mode) for name in specs for mode in drawn.get(name, kinds[name][1]))
    return [Case(name, specs[name], mode) for name, mode in pairs if mode in modes]
