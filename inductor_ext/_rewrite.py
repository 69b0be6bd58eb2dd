"""The pipeline for one Dynamo graph: trace, match, check legality, ask whether it pays, splice."""

import linecache
import logging
import os
import re
import warnings
from collections.abc import Iterator

import torch
from torch import fx

from . import _legality, _private
from ._dump import Dump
from ._report import Declined, Report, Rewrite
from ._settings import Settings
from ._shadow import Shadow, trace
from ._splice import Splice, SpliceError
from .patterns import FAMILIES
from .patterns.base import Match, NearMiss

log = logging.getLogger("inductor_ext")

_FRAME = re.compile(r'File "(.*)", line (\d+)')
_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep


def graph_modules(graph: fx.GraphModule) -> Iterator[fx.GraphModule]:
    return (module for module in graph.modules() if isinstance(module, fx.GraphModule))


def _source(node: fx.Node) -> tuple[str, str]:
    """The location and text of the innermost line outside PyTorch that led to a Dynamo node."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    if not frames:
        return "unknown", ""
    file, line = ([frame for frame in frames if not frame[0].startswith(_TORCH_FOLDER)] or frames)[-1]
    return f"{file}:{line}", linecache.getline(file, int(line)).strip()


def _refusal(match: Match, shadow: Shadow, force: bool) -> str | None:
    if reason := _legality.objection(match, shadow) or match.unsupported():
        return reason
    if force:
        return None
    reason = match.unprofitable() if match.on_gpu else "the kernels need a GPU"
    return reason and f"does not pay: {reason}"


def _plan(graph: fx.GraphModule, force: bool, splices: list[Splice]) -> Report:
    """Add to `splices`. Until they are committed, the graph computes what it did."""
    report = Report()
    for node in (node for module in graph_modules(graph) for node in module.graph.nodes):
        if _private.differentiates_inside(node.target):
            reason = "the graph uses torch.func or differentiates within itself, which the fused ops do not support"
            return Report(declined=[Declined("all", *_source(node), reason)])
    for shadow in trace(graph):
        claimed: set[fx.Node] = set()
        for family in FAMILIES:
            recognised = set(claimed)  # An earlier family's match is not reported again in parts.
            for found in family.find(shadow.graph):
                if found.output in recognised:
                    continue
                source = _source(shadow.call_of(found.output).node)
                if isinstance(found, NearMiss):
                    report.declined.append(Declined(family.family, *source, found.reason))
                    continue
                claimed |= found.region.nodes
                if (refusal := _refusal(found, shadow, force)) is None:
                    try:
                        splices.append(Splice(found, shadow))
                    except SpliceError as error:
                        refusal = str(error)
                if refusal is None:
                    report.rewrites.append(Rewrite(family.family, *source, found.describe()))
                else:
                    report.declined.append(Declined(family.family, *source, refusal))
    return report


def rewrite(graph: fx.GraphModule, settings: Settings, *, dry_run: bool = False) -> Report:
    """Edit `graph` in place, or with `dry_run` only report what the edits would be."""
    dump = Dump(None if dry_run else settings.dump)
    dump.graph("before", graph)
    splices: list[Splice] = []
    try:
        report = _plan(graph, settings.force, splices)
    except Exception as error:
        reason = f"analysis failed with {type(error).__name__}: {error}"
        log.debug("analysis failed", exc_info=True)
        # Python's default filter shows each distinct message once.
        warnings.warn(f"inductor_ext compiles a graph as stock Inductor would: {reason}", RuntimeWarning, stacklevel=1)
        report = Report(declined=[Declined("all", "unknown", "", reason)])
    if dry_run or not report.rewrites:
        for splice in splices:
            splice.discard()
    else:
        Splice.commit(splices)
    log.info("%s", report)
    dump.graph("after", graph)
    dump.text("report.txt", report)
    return report
