"""Whether the tiled op pays: against stock, and against the op for stored matrices where that can take the loop."""

import math
from functools import partial
from typing import Any, NamedTuple

import torch

from ....kernels.sinkhorn.spec import Spec as StoredSpec
from ....kernels.sinkhorn.tiled.spec import Spec, Wanted
from ...core.cards import Card
from ...core.graph import size_or_one
from ...core.judge import CROWDED, Estimate, Judge, Size
from ...core.region import Region
from ...core.work import Kernel, Work, cublas
from .. import cost
from .tiled_work import work

PASSES = cost.Times(3, 6)  # over a matrix of points, to make it and to differentiate it


class Problem(NamedTuple):
    spec: Spec
    stored: StoredSpec  # the same loop, but for what changes from step to step
    uniform: bool  # Nothing does, so that the op for stored matrices can take it.
    batch: int
    features: int
    wanted: Wanted
    annealed: bool
    stays: bool  # The matrix is stored in any case.
    alone: bool  # Nothing else reads it, so the op also spares the time to make it.


def _making(card: Card, problem: Problem, rows: int, columns: int) -> Work:
    """Of a matrix of points, and of their gradients."""
    entries, clouds = problem.batch * rows * columns, problem.wanted.x + problem.wanted.y
    product = cublas(card, torch.float32, problem.batch * rows, columns, problem.features)._replace(by_cublas=False)
    return Work.of_inductor(*[product] * (1 + clouds), Kernel(4 * entries * (PASSES[clouds > 0] - 1 - clouds)))


def _estimate(card: Card, problem: Problem, aspect: float, rows: int) -> Estimate:
    spec, batch, columns, trains = problem.spec, problem.batch, max(round(rows * aspect), 1), any(problem.wanted)
    best = cost.stock(card, problem.stored, batch, rows, columns, trains)
    if problem.uniform:
        other = cost.fused(card, problem.stored, batch, rows, columns, trains)._replace(peak_bytes=best.peak_bytes)
        best = min(best, other, key=lambda it: max(it.seconds(card.profile), it.host))
    ours = work(card, spec, batch, rows, columns, problem.features, problem.wanted, problem.annealed)
    if problem.stays:
        ours = ours._replace(peak_bytes=best.peak_bytes)
    return Estimate(_making(card, problem, rows, columns).then(best) if problem.alone else best, ours, ours, trains)


def reason_to_decline(judge: Judge, region: Region, problem: Problem, rows: Any, columns: Any) -> str | None:
    """Clouds whose sizes change are judged as if both did alike."""
    if judge.card.device.amd:
        return cost.NOT_ON_AMD
    lines = size_or_one(rows)
    aspect = size_or_one(columns) / lines
    crowded = math.inf if problem.stays else math.sqrt(judge.card.memory / CROWDED / (4 * problem.batch * aspect))
    cause = f"products of {problem.features} coordinates take longer than reading them" if problem.features else None
    size, estimator = Size(lines, "rows", rows + columns, crowded), partial(_estimate, judge.card, problem, aspect)
    return judge.reason_to_decline(region, size, estimator, cause or "the op takes a launch for each half-step", {})
