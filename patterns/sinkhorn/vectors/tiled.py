"""Loops for the op that takes a launch for each half-step: on points, or with an eps that changes from step to step."""

import functools
import math
from collections.abc import Container, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import fx

from ....kernels.formula.expr import Expr
from ....kernels.launch.devices import allows_tf32
from ....kernels.sinkhorn.tiled.spec import Operands, Spec, Wanted, formula_text
from ....ops._sinkhorn.tiled import run
from ...core.calls import call_of
from ...core.candidate import Builder, Replacement
from ...core.graph import aten, fake, is_alias, known_equal, size_hint, size_or_one
from ...core.judge import Judge
from ...core.pointwise import reads_only_the_shape
from ..scalars import Scalar, computed, is_learnt, is_symbolic, lone_entry, rounded, settled
from . import tiled_cost
from .candidates import StoredLoop, VectorLoop
from .loops import Loop
from .operands import Assembler, sizes_of
from .points import FEATURE, Points

_FACTORIES = aten.new_zeros.default, aten.new_ones.default, aten.new_full.default


def _table(graph: Builder, rows: Sequence[Sequence[Scalar]], like: Any) -> Any:
    """A constant tensor for each distinct product of symbols, so that the graph does not grow with the rows."""
    tables: dict[Any, list[list[float]]] = {}
    for i, row in enumerate(rows):
        for j, number in enumerate(map(settled, row)):
            factor, rest = number.as_coeff_Mul() if is_symbolic(number) else (number, sympy.S.One)
            tables.setdefault(rest, [[0.0] * len(row) for _ in rows])[i][j] = float(factor)
    device = graph.example(like).device
    source = "cpu" if device.type == "meta" else device  # A fake mode cannot make a constant there.
    parts = [
        graph.call(torch.tensor, table, dtype=torch.float32, device=source).to(device) * computed(graph, rest)
        for rest, table in tables.items()
    ]
    return sum(parts[1:], parts[0])


def _reads_entries(node: fx.Node) -> bool:
    """Unlike `zeros_like(cost[0])`, for one."""
    if is_alias(node):
        return any(map(_reads_entries, node.users))
    return not reads_only_the_shape(node) and node.target not in _FACTORIES


@dataclass
class TiledLoop(VectorLoop):
    points: Points | None
    others: Container[fx.Node] = ()  # the nodes of all the graph's loops on points

    @classmethod
    def of(cls, loop: Loop, points: Points | None, others: Container[fx.Node] = ()) -> "TiledLoop":
        if points is None:
            return cls(max(loop.outputs), loop.inputs, loop.region, loop, None)
        inputs = [node for node in loop.inputs if node is not loop.steps[0].matrix.node]
        region = loop.region | points.region
        return cls(max(loop.outputs), (*dict.fromkeys([*inputs, *points.inputs]),), region, loop, points, others)

    @property
    def _numbers(self) -> list[Expr]:
        """The formula's variables but for the pairing's."""
        known = {*self.points.tensors, *self.points.region.numbers} if self.points else set()
        return sorted(known, key=str)

    @property
    def spec(self) -> Spec:
        if (points := self.points) is None:
            return Spec(len(self.loop.steps), self.loop.log, "stored")
        source = "product" if points.pairing.expanded else points.pairing.source
        return Spec(len(self.loop.steps), self.loop.log, source, formula_text(points.formula, numbers=self._numbers))

    @property
    def _trains_matrix(self) -> bool:
        return self.needs_grad and fake(self.subject).requires_grad

    @functools.cached_property
    def _other_readers(self) -> list[fx.Node]:
        """Of a matrix of points."""
        entries, own = fake(self.subject).numel(), self.points.region.nodes if self.points else ()
        users = {user for node in own if known_equal(fake(node).numel(), entries) for user in node.users}
        return list(filter(_reads_entries, users - self.region.nodes))

    @property
    def _matrix_stays(self) -> bool:
        return self.points is None or any(node not in self.others for node in self._other_readers)

    @property
    def _features(self) -> Any:
        return sizes_of(self.points.pairing.clouds).get(FEATURE, 1) if self.points else 0

    def _is_coarse(self, points: Points) -> bool:
        floats = (fake(node).dtype for node in points.region.nodes if fake(node).is_floating_point())
        return any(dtype != torch.float32 for dtype in floats) or (allows_tf32() and self.spec.source == "product")

    def unsupported(self) -> str | None:
        points = self.points
        tensors = points.tensors.values() if points and self._trains_matrix else ()
        learnt = any(is_learnt(step.matrix.weight) for step in self.loop.steps)
        if self.needs_grad and (learnt or any(fake(node).requires_grad for node in tensors)):
            return "a number in the matrix's formula is learned, and the op gives it no gradient"
        if points and self._trains_matrix and not all(call_of(node).modes.grad for node in points.region.nodes):
            return "the grad mode changes within the pattern"
        if points and self._matrix_stays and self._is_coarse(points):
            return "the matrix is read after the loop too, and the potentials must fit the way that it was rounded"
        return super().unsupported()

    def unprofitable(self, judge: Judge) -> str | None:
        loop, clouds = self.loop, self.points.pairing.clouds if self.points else [self.loop.steps[0].matrix]
        trained = [self._trains_matrix and fake(it.node).requires_grad for it in clouds]
        problem = tiled_cost.Problem(
            self.spec,
            StoredLoop.of(loop).spec,
            loop.is_uniform and len(loop.steps) > 1,
            size_or_one(math.prod(self.sizes(loop.batch))),
            size_hint(self._features) or 0,
            Wanted(*trained)._replace(row_marginals=self.needs_grad),
            len({rounded(step.matrix.weight) for step in loop.steps}) > 1,
            self._matrix_stays,
            self.points is not None and not self._other_readers,
        )
        return tiled_cost.reason_to_decline(judge, self.region, problem, *self.sizes(loop.sides))

    def _flat(self, graph: Builder, tensor: Any, *sizes: Any) -> Any:
        """With one batch axis."""
        batch = self.sizes(self.loop.batch)
        if tensor is None:
            return None
        return tensor.expand(graph.numbers([*batch, *sizes])).reshape(graph.numbers([math.prod(batch), *sizes]))

    def _clouds(self, parts: Assembler, points: Points) -> list[Any]:
        """Both clouds, and both sides' terms."""
        loop, graph, clouds, terms = self.loop, parts.graph, [], []
        for side, cloud in enumerate(points.pairing.clouds):
            label, (size,) = loop.sides[side], self.sizes([loop.sides[side]])
            tensor = parts.tensor(cloud, [*loop.batch, label, FEATURE]).float()
            clouds.append(self._flat(graph, tensor, size, self._features))
            own = [term for term in points.terms if term.varies_along(loop.sides[1]) == bool(side)]
            added = parts.of(own, 0.0 if side else points.constant, [*loop.batch, label], log=True)
            terms.append(self._flat(graph, added, size))
        scale = -2.0 if points.pairing.expanded else points.scale
        if points.pairing.expanded:
            terms = [cloud.square().sum(-1) for cloud in clouds]
        found = [clouds[0] if scale == 1 else clouds[0] * scale, clouds[1], *terms]
        return found if self._trains_matrix else [None if it is None else it.detach() for it in found]

    def _marginals(self, parts: Assembler, side: int) -> Any:
        """Each half-step's is what the next one reads. The last of all is never read."""
        loop, graph, (size,) = self.loop, parts.graph, self.sizes([self.loop.sides[side]])
        readers, count = range(side + 1, len(loop.steps), 2), self.spec.steps_of(side)
        keys = [loop.steps[at].marginal_key(loop.sides[1 - side]) for at in readers]
        vectors: dict[Hashable, Any] = {}
        for at, key in zip(readers, keys, strict=True):
            if key not in vectors:
                vectors[key] = parts.vector(at, loop.batch)
        if all(vector is None for vector in vectors.values()):
            return None
        neutral = graph.full((), parts.neutral)
        flat = {key: self._flat(graph, neutral if it is None else it, size) for key, it in vectors.items()}
        if len(flat) == 1:
            return flat[keys[0]].unsqueeze(1).expand(-1, count, -1)
        return torch.stack([flat[key] for key in [*keys, keys[-1]][:count]], 1)

    def _steps(self) -> list[list[Scalar]]:
        rows = []
        for step, reader in zip(self.loop.steps, [*self.loop.steps[1:], self.loop.steps[0]], strict=True):
            op, eps = reader.guard
            guards = [eps if op == "add" else 0.0, eps if op == "clamp_min" else -math.inf]
            rows.append([step.matrix.weight, reader.damping, *guards])
        return rows

    def replace(self, graph: Builder) -> Replacement:
        loop, parts, points, sizes = self.loop, Assembler(graph, self.loop), self.points, self.sizes(self.loop.sides)
        numbers = None
        matrix: list[Any]
        if points is None:
            matrix = [self._flat(graph, parts.matrix([*loop.batch, *loop.sides], False), *sizes), None, None, None]
        else:
            matrix = self._clouds(parts, points)
            given = [
                lone_entry(graph, points.tensors[it])
                if it in points.tensors
                else graph.scalar(points.region.numbers[it])
                for it in self._numbers
            ]
            numbers = torch.stack(given).detach() if given else None
        start, steps = self._flat(graph, parts.vector(0, loop.batch), sizes[1]), _table(graph, self._steps(), matrix[0])
        marginals = (self._marginals(parts, side) for side in (0, 1))
        sums = run(Operands(*matrix, start, *marginals, steps.detach(), numbers), self.spec)  # type: ignore[call-arg]
        shapes = [graph.numbers([*self.sizes(loop.batch), size]) for size in sizes]
        last = [it[:, -1].reshape(shape) for it, shape in zip(sums[: len(loop.steps)], shapes, strict=False)]
        return Replacement(parts.outputs(last, loop.batch))

    def saved_bytes(self) -> int:
        """Of the loops that share a matrix, the last counts it."""
        is_last = all(node < self.output for node in self._other_readers)
        return 0 if self._matrix_stays or not is_last else 4 * (size_hint(fake(self.subject).numel()) or 0)

    def describe(self) -> str:
        if self.points is None:
            return super().describe()
        return f"{super().describe()}, from points with {size_hint(self._features)} coordinates"
