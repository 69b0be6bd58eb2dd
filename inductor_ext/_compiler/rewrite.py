"""The pipeline for one Dynamo graph: trace, match, check legality, ask whether it pays, splice."""

import linecache
import logging
import os
import re
import warnings
from collections.abc import Iterator

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import guard_scalar

from .. import _private
from .._report import Declined, Report, Rewrite
from .._settings import Settings
from ..patterns import FAMILIES
from ..patterns.core.calls import call_of
from ..patterns.core.candidate import Match, NearMiss
from ..patterns.core.graph import estimate, value
from ..patterns.loss import across_graphs as _breaks
from . import legality
from .dump import Dump
from .emitter import SpliceError
from .outputs import Ending
from .record import tensors_in
from .splice import Splice
from .trace import Shadow, example_of, trace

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


def _settle(match: Match, shadow: Shadow, force: bool) -> Splice | str:
    """A splice for the match or a simpler form of it, or why there is none."""
    if (reason := legality.objection(match, shadow) or match.unsupported()) is None:
        unpaid = None if force else match.unprofitable() if match.on_gpu else "the kernels need a GPU"
        try:
            outcome = f"does not pay: {unpaid}" if unpaid else Splice(match, shadow)
            for symbol in match.region.assumptions:
                if not unpaid or isinstance(symbol, torch.SymBool):  # A declined match took no number as a constant.
                    guard_scalar(symbol)
            lesser = match.lesser(unpaid) if unpaid else None
            return part if lesser and isinstance(part := _settle(lesser, shadow, force), Splice) else outcome
        except SpliceError as error:
            reason = str(error)
    simpler = match.simpler(reason)
    return reason if simpler is None else _settle(simpler, shadow, force)


def _apart_from(recognised: set[fx.Node], found: Match | NearMiss | None) -> Match | NearMiss | None:
    """An MLP's down projection may be a loss's head."""
    while found is not None and found.output in recognised:
        found = found.simpler("it ends in another pattern") if isinstance(found, Match) else None
    return found


def _vmapped_floats(shadow: Shadow) -> fx.Node | None:
    """The last node under `vmap` that could be part of a pattern. A mask made from indices has none."""
    nodes = (call.node for call in reversed(shadow.calls) if call.vmapped)
    return next((node for node in nodes if any(t.is_floating_point() for t in tensors_in(example_of(node)))), None)


def _plan(graph: fx.GraphModule, settings: Settings, splices: list[Splice]) -> Report:
    """Add to `splices`. Until they are committed, the graph computes what it did."""
    report = Report()
    for node in (node for module in graph_modules(graph) for node in module.graph.nodes):
        if _private.differentiates_inside(node.target) or _private.in_dual_level():
            reason = "the graph differentiates within itself or in forward mode, as with torch.func: the ops cannot"
            return Report(declined=[Declined("all", *_source(node), reason)])
    for shadow in trace(graph):
        claimed: set[fx.Node] = set()
        for family in FAMILIES:
            recognised = set(claimed)  # An earlier family's match is not reported again in parts.
            for whole in family.find(shadow.graph, settings):
                if (found := _apart_from(recognised, whole)) is None:
                    continue
                source = _source(call_of(found.output).node)
                if isinstance(found, NearMiss):
                    report.declined.append(Declined(family.family, *source, found.reason))
                    continue
                claimed |= found.region.nodes
                outcome = _settle(found, shadow, settings.force)
                shape = tuple(map(estimate, value(found.subject).shape))
                if isinstance(outcome, str):
                    report.declined.append(Declined(family.family, *source, outcome, shape))
                else:
                    splices.append(outcome)
                    match = outcome.match
                    report.rewrites.append(
                        Rewrite(family.family, *source, match.describe(), shape, match.saved_bytes())
                    )
        if node := _vmapped_floats(shadow):
            report.declined.append(Declined("all", *_source(node), "what runs under vmap is left to stock Inductor"))
        for miss in _breaks.separated_losses(shadow):
            if miss.output not in claimed:
                report.declined.append(Declined("logsumexp", *_source(call_of(miss.output).node), miss.reason))
        _breaks.remember_products(shadow)
    return report


def rewrite(graph: fx.GraphModule, settings: Settings, *, dry_run: bool = False) -> tuple[Report, Ending]:
    """Edit `graph` in place, or with `dry_run` only report what the edits would be.

    What is compiled from the edited graph must be wrapped with `_outputs.finishing`.
    """
    dump = Dump(None if dry_run else settings.dump)
    dump.graph("before", graph)
    splices: list[Splice] = []
    try:
        report = _plan(graph, settings, splices)
    except Exception as error:
        reason = f"analysis failed with {type(error).__name__}: {error}"
        log.debug("analysis failed", exc_info=True)
        # Python's default filter shows each distinct message once.
        warnings.warn(f"inductor_ext compiles a graph as stock Inductor would: {reason}", RuntimeWarning, stacklevel=1)
        report = Report(declined=[Declined("all", "unknown", "", reason)])
    ending = Ending()
    if dry_run or not report.rewrites:
        for splice in splices:
            splice.discard()
    else:
        ending = Splice.commit(splices)
    log.info("%s", report)
    dump.graph("after", graph)
    dump.text("report.txt", report)
    return report, ending
