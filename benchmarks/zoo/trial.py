"""One architecture's training step: in eager, and with every legal rewrite."""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx

from inductor_ext import _report
from inductor_ext._compiler.outputs import finishing
from inductor_ext._compiler.rewrite import rewrite
from inductor_ext._settings import Settings
from inductor_ext.kernels.launch import devices
from inductor_ext.patterns.attention.calls import Sparse
from inductor_ext.patterns.core import cards

from .census import ALONE, ATTENTION, KINDS, Census, Pattern, patterns_in
from .defaults import Counts
from .specimens import Specimen

COMPILERS = ("aot_eager_decomp_partition", "inductor")  # The first is Inductor up to its code generation.
TOLERANCE = 1e-4
_GATES = ("gated MLP", "other gate")
UNTRACED = "not within one of Dynamo's graphs"


@dataclass
class Finding:
    """A pattern, however often its line runs."""

    kind: str
    source: str
    missed: str | None  # why it is not rewritten
    alone: bool  # whether an MLP's gate is rewritten without its linear layers


@dataclass
class Outcome:
    name: str
    verdict: str  # "right", "wrong", "crashes", or one that is not this backend's: "not built", "stock fails"
    note: str = ""
    error: float | None = None
    findings: list[Finding] = field(default_factory=list)
    defaults: Counts | None = None


class _Observer:
    """The backend's own steps, with a census of each graph before and after them."""

    def __init__(self, compiler: str) -> None:
        self.compiler = torch._dynamo.lookup_backend(compiler)
        # Short of Inductor, `flex_attention` runs in plain PyTorch, on the CPU too.
        card = None if compiler == "inductor" else cards.named("h100")
        self._unfused_flex = mock.patch.object(Sparse, "of", lambda *given, of=Sparse.of: of(*given[:-1], card))
        self.traced: Counter[Pattern] = Counter()
        self.left: Counter[Pattern] = Counter()
        self.reports: list[_report.Report] = []

    def __call__(self, graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        before = patterns_in(graph, inputs)
        with self._unfused_flex:
            report, finish = rewrite(graph, Settings(force=True))
        with mock.patch.object(devices, "INTERPRETED", False):  # The census does not look inside the ops.
            after = patterns_in(graph, inputs) if report.rewrites else before
        compiled = finishing(self.compiler(graph, inputs), finish)

        def run(*args: Any) -> Any:
            self.traced += before
            self.left += after
            self.reports.append(report)
            return compiled(*args)

        return run

    def _why_not(self, pattern: Pattern, times: int) -> str | None:
        # After a graph break, a slice of a weight looks like an activation, and so an MLP's gate like any other.
        alike = [Pattern(kind, pattern.source) for kind in (_GATES if pattern.kind in _GATES else [pattern.kind])]
        traced, left = (sum(counts[it] for it in alike) for counts in (self.traced, self.left))
        if traced - left >= times:
            return None
        if traced < times:
            return UNTRACED
        declined = [it for it in _report.joined(self.reports).declined if it.family in (KINDS[pattern.kind], "all")]
        return next((it.reason for it in declined if it.source == pattern.source or it.family == "all"), "not matched")

    def findings(self, present: Counter[Pattern]) -> list[Finding]:
        """Some models make a mask only when they are compiled."""
        present |= Counter({it: times for it, times in self.traced.items() if it.kind == ATTENTION})
        return [
            Finding(it.kind, os.path.basename(it.source), self._why_not(it, n), Pattern(ALONE, it.source) in self.left)
            for it, n in present.items()
        ]


def _enliven(model: torch.nn.Module) -> None:
    """As initialised, activations stay in their linear range, and biases and some layers are zero."""
    with torch.no_grad():
        for parameter in (it for it in model.parameters() if it.is_floating_point()):
            parameter += torch.randn_like(parameter) * 0.1


def _step(specimen: Specimen, run: Callable[..., Any]) -> dict[str, Tensor]:
    inputs = {name: given for name, given in specimen.arguments.items() if given.requires_grad}
    leaves = dict(specimen.model.named_parameters()) | inputs
    for leaf in leaves.values():
        leaf.grad = None
    buffers = [(buffer, buffer.clone()) for buffer in specimen.model.buffers()]
    torch.manual_seed(1)
    loss = specimen.loss_of(run(**specimen.arguments))
    loss.backward()
    for buffer, original in buffers:
        buffer.data.copy_(original)
    return {"loss": loss.detach()} | {name: leaf.grad for name, leaf in leaves.items() if leaf.grad is not None}


def _error(got: dict[str, Tensor], want: dict[str, Tensor]) -> tuple[float, str]:
    """The worst tensor's. A gradient that cancels, such as that of the keys' bias, is judged beside the largest."""
    least = 1e-3 * max(tensor.norm() for name, tensor in want.items() if name != "loss")
    differences = {name: got.get(name, torch.zeros(())) - want.get(name, torch.zeros(())) for name in got | want}
    scales = {name: max(want[name].norm(), least) if name in want else least for name in differences}
    return max((float((it.norm() / scales[name]).nan_to_num(torch.inf)), name) for name, it in differences.items())


def _described(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:160]}"


def _against(eager: dict[str, Tensor], specimen: Specimen, backend: Any) -> tuple[str, str, float | None]:
    torch.compiler.reset()
    try:
        error, worst = _error(_step(specimen, torch.compile(specimen.model, backend=backend)), eager)
    except Exception as crash:
        return "crashes", _described(crash), None
    return ("right", "", error) if error <= TOLERANCE else ("wrong", f"{worst} is off by {error:.1e}", error)


def trial(name: str, build: Callable[[], Specimen], compiler: str) -> Outcome:
    torch.manual_seed(0)
    try:
        specimen = build()
        _enliven(specimen.model.train())
        eager = _step(specimen, specimen.model)
        with Census(specimen.arguments.values()) as census:
            specimen.model(**specimen.arguments)
    except Exception as error:
        return Outcome(name, "not built", _described(error))
    observer = _Observer(compiler)
    outcome = Outcome(name, *_against(eager, specimen, observer), observer.findings(census.found))
    if outcome.verdict != "right" and (stock := _against(eager, specimen, compiler))[0] == outcome.verdict:
        outcome.verdict, outcome.note = "stock fails", stock[1]
    return outcome
