"""The pipeline for one Dynamo graph: trace, match, check legality, ask whether it pays, splice."""

import linecache
import logging
import os
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import guard_scalar

from .. import _private
from .._report import Declined, Report, Rewrite
from .._settings import Settings
from ..patterns import PASSES
from ..patterns.core.calls import call_of
from ..patterns.core.candidate import Candidate
from ..patterns.core.graph import fake, name_of_dtype, size_hint
from ..patterns.core.rule import NoMatch, Search
from . import legality
from .dump import Dump
from .emitter import SpliceError
from .judges import Judges
from .outputs import Finish
from .record import tensors_in
from .splice import Splice
from .trace import Trace, example_of, traces_of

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


def _guard(candidate: Candidate, taken: bool) -> None:
    for symbol in candidate.region.assumptions:
        if taken or isinstance(symbol, torch.SymBool):  # A declined candidate took no number as a constant.
            guard_scalar(symbol)


def _take_first(
    candidates: Iterable[Candidate], trace: Trace, unprofitable: Callable[[Candidate], str | None]
) -> Splice | tuple[Candidate, str]:
    """A splice for the first that is legal and pays. Or the best candidate, and why none is taken."""
    best, illegal, splice = None, None, None
    slower: list[tuple[Candidate, str]] = []
    for candidate in candidates:
        best, candidate.passed_over = best or candidate, slower[0][1] if slower else illegal or candidate.passed_over
        candidate.follows_slower = bool(slower)
        if reason := legality.why_illegal(candidate, trace) or candidate.unsupported():
            illegal = reason
        elif reason := unprofitable(candidate):
            slower.append((candidate, reason))
        else:
            try:
                splice = Splice(candidate, trace)
                break
            except SpliceError as error:
                illegal = str(error)
    for candidate, _ in slower:  # Another way to do the same is not worth compiling again for.
        if splice is None or type(splice.candidate) is not type(candidate):
            _guard(candidate, taken=False)
    if splice is not None:
        _guard(splice.candidate, taken=True)
        return splice
    assert best is not None
    return best, f"does not pay: {slower[0][1]}" if slower else str(illegal)


def _facts(candidate: Candidate) -> dict[str, Any]:
    return {"shape": tuple(map(size_hint, fake(candidate.subject).shape)), "dtype": name_of_dtype(candidate.dtype)}


def _vmapped_floats(trace: Trace) -> fx.Node | None:
    """The last node under `vmap` that could be part of a pattern. A mask made from indices has none."""
    nodes = (call.node for call in reversed(trace.calls) if call.vmapped)
    return next((node for node in nodes if any(t.is_floating_point() for t in tensors_in(example_of(node)))), None)


def _plan(graph: fx.GraphModule, settings: Settings, judges: Judges, splices: list[Splice]) -> Report:
    """Add to `splices`. Until they are committed, the graph computes what it did."""
    report = Report()
    for node in (node for module in graph_modules(graph) for node in module.graph.nodes):
        if _private.differentiates_inside(node.target) or _private.in_dual_level():
            reason = "the graph differentiates within itself or in forward mode, as with torch.func: the ops cannot"
            return Report(declined=[Declined("all", *_source(node), reason)])
    for trace in (traces := list(traces_of(graph))):
        search = Search(trace.graph, settings, judges.card_of)
        proposals = [proposal for rules in PASSES for proposal in rules.propose(search)]
        counts = Counter(family for family, _, options in proposals if not isinstance(options, NoMatch))
        graphs = tuple(it.graph for it in (traces if trace is traces[0] else [trace]))
        for family, anchor, options in proposals:
            unprofitable = partial(judges.unprofitable, graphs, counts[family])
            source = _source(call_of(anchor).node)
            if isinstance(options, NoMatch):
                report.declined.append(Declined(family, *source, options.reason))
            elif isinstance(outcome := _take_first(options, trace, unprofitable), Splice):
                splices.append(outcome)
                taken = outcome.candidate
                entry = Rewrite(family, *source, taken.describe(), saved_bytes=taken.saved_bytes(), **_facts(taken))
                report.rewrites.append(entry)
            else:
                best, reason = outcome
                declined = Declined(family, *source, reason, **_facts(best))
                if best.is_worth_mentioning or settings.force or judges.card_of(best.output) is None:
                    report.declined.append(declined)
                else:
                    log.debug("%s", declined)
        if node := _vmapped_floats(trace):
            report.declined.append(Declined("all", *_source(node), "what runs under vmap is left to stock Inductor"))
    return report


def rewrite(
    graph: fx.GraphModule, settings: Settings, *, dry_run: bool = False, replayed: bool = False
) -> tuple[Report, Finish]:
    """Edit `graph` in place, or with `dry_run` only report what the edits would be. CUDA graphs are `replayed`.

    What is compiled from the edited graph must be wrapped with `outputs.finishing`.
    """
    dump = Dump(None if dry_run else settings.dump)
    dump.graph("before", graph)
    splices: list[Splice] = []
    judges = Judges(graph, settings, dry_run, replayed)  # A damaged profile is the user's to mend, and so raises.
    try:
        report = _plan(graph, settings, judges, splices)
    except Exception as error:
        reason = f"analysis failed with {type(error).__name__}: {error}"
        log.debug("analysis failed", exc_info=True)
        # Python's default filter shows each distinct message once.
        warnings.warn(f"inductor_ext compiles a graph as stock Inductor would: {reason}", RuntimeWarning, stacklevel=1)
        report = Report(declined=[Declined("all", "unknown", "", reason)])
    finish = Finish()
    if dry_run or not report.rewrites:
        for splice in reversed(splices):
            splice.discard()
    else:
        finish = Splice.commit(splices)
    log.info("%s", report)
    dump.graph("after", graph)
    dump.text("report.txt", report)
    return report, finish
