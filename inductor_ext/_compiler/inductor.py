"""Rewrite a Dynamo graph, then call stock Inductor with caches that know about this package."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from .. import _private, _report
from .._settings import Settings
from ..kernels.launch import devices, precompile
from .outputs import finishing
from .rewrite import graph_modules, rewrite

_since_reset: list[Any] = []  # one Inductor for each distinct configuration


def _calls_our_ops(graph: fx.GraphModule) -> bool:
    targets = (node.target for module in graph_modules(graph) for node in module.graph.nodes)
    ops = (target for target in targets if isinstance(target, _private.OpOverload | _private.OpOverloadPacket))
    return any(str(op).startswith("inductor_ext.") for op in ops)


def _salt() -> str:
    """The keys of PyTorch 2.11 record whether autocast is on, but not its dtype."""
    return str([(torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in ("cpu", "cuda")])


def _kernels_meanwhile(example_inputs: Sequence[Any]) -> contextlib.AbstractContextManager[None]:
    gpu = next((given.device for given in example_inputs if isinstance(given, torch.Tensor) and given.is_cuda), None)
    if gpu is None or devices.INTERPRETED:
        return contextlib.nullcontext()
    _private.settle_triton_cache(gpu)
    threads = _private.compile_threads()
    return precompile.in_background(threads) if threads > 1 else contextlib.nullcontext()


def compile_graph(
    graph: fx.GraphModule,
    example_inputs: Sequence[Any],
    settings: Settings,
    mode: str | None,
    options: Mapping[str, Any] | None,
    name: str | None,
) -> Callable[..., Any]:
    inductor = _private.stock_inductor(mode, options, name)
    report, finish = rewrite(graph, settings, replayed=_private.uses_cuda_graphs(inductor))
    _private.trace_artifact("inductor_ext_report", "json", report.to_json)
    if report.rewrites:
        _private.trace_artifact("inductor_ext_graph", "string", lambda: graph.print_readable(print_output=False))
    if ours := _calls_our_ops(graph):  # Any other graph shares stock's cache entries.
        _private.salt_caches(inductor, _salt())
    if inductor not in _since_reset:
        _since_reset.append(inductor)
    with _kernels_meanwhile(example_inputs) if ours else contextlib.nullcontext():
        compiled = inductor(graph, example_inputs)
    for listener in _report.listeners:  # Only now: AOTAutograd may have Dynamo start again.
        listener(report)
    return _private.restorable(compiled) if _private.may_be_restored() else finishing(compiled, finish)


def reset() -> None:
    while _since_reset:
        _since_reset.pop().reset()
