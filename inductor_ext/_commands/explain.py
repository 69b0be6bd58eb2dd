"""Run a function under Dynamo and collect what the backend would do to each of its graphs."""

import functools
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import fx

from .. import _private
from .._compiler.rewrite import rewrite
from .._report import Report, joined
from .._settings import Settings

_reports: ContextVar[list[Report]] = ContextVar("reports")


@functools.cache
def _reporting_backend(settings: Settings) -> Callable[..., Any]:
    """Graphs report when they run, not when they compile: a layer may reuse the graph of the layer before it."""

    def inductor_ext_explain(graph: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        report, _ = rewrite(graph, settings, dry_run=True)

        def run(*args: Any) -> Any:
            _reports.get([]).append(report)
            return graph.forward(*args)

        return run

    return inductor_ext_explain


def explain(fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], settings: Settings) -> Report:
    if not callable(fn):
        raise TypeError(f"explain needs a function or a module, not {type(fn).__name__}")
    reports: list[Report] = []
    token = _reports.set(reports)
    try:
        with _private.disposable_compilation():
            torch.compile(_private.uncompiled(fn), backend=_reporting_backend(settings), dynamic=False)(*args, **kwargs)
    finally:
        _reports.reset(token)
    return joined(reports)
