"""Unrolled Sinkhorn loops. Half-steps are matched one at a time and chained, so any count is linear work."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import fx

from .. import _private, ops
from .._settings import Settings
from ..kernels.runtime import next_power_of_2
from ..kernels.sinkhorn_problem import ON_CHIP as MAX_ENTRIES, fits_on_chip
from .base import Builder, Match, Region, Replacement
from .nodes import aten, call, estimate, is_hidden_cast, named, summary, value

MIN_PROFITABLE_STEPS = 16

_P = named("p")


def _broadcastable(op: object, **options: object) -> list[_private.PatternExpr]:
    """A reduction over one axis that keeps the axis, or has it put back."""
    dropped = call(op, _P, [named("dim")], False, **options)
    return [call(op, _P, [named("dim")], True, **options), call(aten.unsqueeze.default, dropped, named("restored"))]


_SUMS = _broadcastable(aten.sum.dim_IntList, dtype=named("dtype"))
_HALF_STEPS = [  # (in the log domain, pattern)
    (True, call(_private.LOG_SOFTMAX, _P, named("dim"), False)),
    *((True, call(aten.sub.Tensor, _P, total, alpha=1)) for total in _broadcastable(aten.logsumexp.default)),
    *((False, call(aten.div.Tensor, _P, total)) for total in _SUMS),
    *((False, call(aten.div.Tensor, _P, call(aten.add.Tensor, total, named("eps"), alpha=1))) for total in _SUMS),
]
_LAST_OPS = (_private.LOG_SOFTMAX, aten.sub.Tensor, aten.div.Tensor)


@dataclass
class Sinkhorn(Match):
    family = "sinkhorn"

    dims: list[int]  # the axis of each half-step
    log: bool
    eps: float

    @classmethod
    def find(cls, graph: fx.Graph, settings: Settings) -> Iterator[Match]:
        loops: dict[fx.Node, Sinkhorn] = {}  # by their latest iterate
        for node in graph.nodes:
            if node.target in _LAST_OPS and (step := cls._half_step(node)):
                before = loops.get(step.inputs[0])
                loops[node] = loops.pop(before.output)._extend(step) if before and before._leads_to(step) else step
        for loop in loops.values():
            if len(loop.dims) > 1:
                loop.inputs = (loop.region.skip(loop.inputs[0], is_hidden_cast),)
                yield loop

    @classmethod
    def _half_step(cls, node: fx.Node) -> "Sinkhorn | None":
        for log, pattern in _HALF_STEPS:
            region = Region()
            if (found := region.take(pattern, node)) is None or not isinstance(found["p"], fx.Node):
                continue
            p, eps = value(found["p"]), region.number(found.get("eps", 0.0))
            if p.ndim < 2 or eps is None or not p.dtype == value(node).dtype == (found.get("dtype") or p.dtype):
                continue
            dim = found["dim"] % p.ndim
            if found.get("restored", dim) % p.ndim == dim:
                return cls(node, (found["p"],), region, [dim], log, float(eps))
        return None

    def _leads_to(self, step: "Sinkhorn") -> bool:
        """An iterate with another user ends the loop; the next piece starts from it."""
        (dim,) = step.dims
        alternates = dim != self.dims[-1] and (len(self.dims) < 2 or dim == self.dims[-2])
        alike = (step.log, step.eps) == (self.log, self.eps)
        return alternates and alike and step.region.nodes.issuperset(self.output.users)

    def _extend(self, step: "Sinkhorn") -> "Sinkhorn":
        self.output = step.output
        self.dims += step.dims
        self.region.merge(step.region)
        return self

    @property
    def _axes(self) -> tuple[int, int]:
        return min(self.dims[:2]), max(self.dims[:2])

    def unsupported(self) -> str | None:
        sizes = [value(self.output).shape[dim] for dim in self._axes]
        rows, columns = map(estimate, sizes)
        if rows is None or columns is None:
            return "the size of the matrices depends on data"
        if not fits_on_chip(rows, columns):
            return f"{rows} x {columns} matrices, padded to powers of two, exceed the kernel's {MAX_ENTRIES} entries"
        # With dynamic sizes, share the room to grow between the two sides.
        room = MAX_ENTRIES // (next_power_of_2(rows) * next_power_of_2(columns))
        most_rows = next_power_of_2(rows) << (room.bit_length() // 2)
        self.region.assume(sizes[0] <= most_rows)
        self.region.assume(sizes[1] <= MAX_ENTRIES // most_rows)
        return None

    def unprofitable(self) -> str | None:
        if self.shares_intermediates():
            return "a row or column sum is used elsewhere too"
        if len(self.dims) < MIN_PROFITABLE_STEPS:
            return f"{len(self.dims)} half-steps save less than the op costs to call; it takes {MIN_PROFITABLE_STEPS}"
        return None

    def replace(self, graph: Builder) -> Replacement:
        x = graph.tensor(self.inputs[0])
        if value(self.inputs[0]).dtype != value(self.output).dtype:
            x = x.to(value(self.output).dtype)
        rank = value(self.output).ndim
        last_two = (rank - 2, rank - 1)
        if self._axes != last_two:
            x = x.movedim(self._axes, last_two)
        first_dim = -1 if self.dims[0] > self.dims[1] else -2
        x = ops.sinkhorn(x, len(self.dims), first_dim=first_dim, log=self.log, eps=self.eps)
        return Replacement({self.output: x if self._axes == last_two else x.movedim(last_two, self._axes)})

    def describe(self) -> str:
        kind = "log-domain half-steps" if self.log else f"half-steps with eps {self.eps:g}"
        return f"{len(self.dims)} {kind} on {summary(self.output)}"
