"""Fit the cost model's constants to runs of the sweeps, and print them. Needs scipy, and no GPU.

usage: python -m benchmarks.fit benchmark.json ...
"""

import functools
import json
import math
import statistics
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import scipy.optimize
import torch

import inductor_ext
from inductor_ext.patterns.core import cards, judge, work
from inductor_ext.patterns.core.cards import Card
from inductor_ext.patterns.loss import cost as loss_cost
from inductor_ext.patterns.loss import estimates as loss
from inductor_ext.patterns.mlp import estimates as mlp

from .cases import Case
from .verdicts import by_case

FIXED = ("UNALIGNED", "WITHOUT_TMA")  # The sweeps have too few such cases.
CONSTANTS = [
    (module, name)
    for module in (work, loss, mlp)
    for name, value in vars(module).items()
    if name.isupper() and isinstance(value, float) and name not in FIXED
]
PRIOR = 0.06  # how strongly a constant is held to its present value, so that one that no case shows stays there
# A case counts less if it takes under so many times what its run's quickest take: the host's changing speed blurs it.
HOST_BOUND, BLURRED = 2.5, 0.1


class Point(NamedTuple):
    name: str
    run: int
    card: Card
    estimate: Callable[[], judge.Estimate]
    active: float  # the share of the rows
    stock: float  # seconds
    forced: float
    weight: float

    def predicted(self, slowness: float) -> list[float]:
        with mock.patch.object(loss_cost, "USUAL", self.active):
            estimate = self.estimate()
        entry = work.HOST_GRAPH + work.HOST_BACKWARD * estimate.trains
        return [
            work.overlapped(slowness * (entry + it.host), it.seconds(self.card.profile))
            for it in (estimate.stock, estimate.usual)
        ]


def _best_estimate(case: Case, gpu: str) -> Callable[[], judge.Estimate]:
    """Of the candidate that `force` takes."""
    with torch.device("meta"):
        workload = case.build()
    with (
        mock.patch.object(judge.Judge, "reason_to_decline", return_value=None) as asked,
        torch.set_grad_enabled(case.mode == "train"),
    ):
        inductor_ext.Backend(gpu=gpu).explain(workload.plain, *workload.inputs)
    _, size, estimator, *_ = asked.call_args_list[0].args
    return functools.partial(estimator, size.amount)


def points(run: int, path: Path) -> Iterator[Point]:
    device = json.loads(path.read_text(encoding="utf-8"))["environment"]["device"]
    gpu = next(name for name, properties in cards.NAMED.items() if properties.name == device)
    cases = by_case(path)
    for (name, mode), results in cases.items():
        alike = [it["forced"]["wall_ms"] for (_, other), it in cases.items() if other == mode]
        weight = 1 if results["forced"]["wall_ms"] > HOST_BOUND * statistics.quantiles(alike, n=10)[0] else BLURRED
        spec = name.rpartition("/")[2]
        active = 1 - float(spec.split(",")[4]) if spec.startswith("loss:") else 1
        stock, forced = (results[contender]["wall_ms"] / 1e3 for contender in ("stock", "forced"))
        yield Point(
            f"{spec} {mode}",
            run,
            cards.named(gpu),
            _best_estimate(Case(name, spec, mode), gpu),
            active,
            stock,
            forced,
            weight,
        )


def _slowness(point: Point, logarithms: Any) -> float:
    """Of a run's host. The constants are those of the first run's."""
    return math.exp(logarithms[len(CONSTANTS) + point.run - 1]) if point.run else 1.0


def _residuals(measured: list[Point], start: list[float], logarithms: Any) -> list[float]:
    """The ratio of the two decides a verdict, and so counts most."""
    for (module, name), value, logarithm in zip(CONSTANTS, start, logarithms, strict=False):
        setattr(module, name, value * math.exp(logarithm))
    mlp.estimate.cache_clear()
    residuals = list(PRIOR * logarithms[: len(CONSTANTS)])
    for point in measured:
        pairs = zip(point.predicted(_slowness(point, logarithms)), (point.stock, point.forced), strict=True)
        stock, forced = (math.log(estimate / time) for estimate, time in pairs)
        residuals += [point.weight * (forced - stock), point.weight * stock / 2]
    return residuals


def main() -> None:
    loss.plans = functools.cache(loss.plans.__wrapped__)  # type: ignore[assignment]
    measured = [point for run, path in enumerate(sys.argv[1:]) for point in points(run, Path(path))]
    residuals = functools.partial(_residuals, measured, [getattr(*constant) for constant in CONSTANTS])
    options, start = {"loss": "soft_l1", "f_scale": 0.03, "max_nfev": 20}, [1e-2] * (len(CONSTANTS) + len(sys.argv[2:]))
    residuals(found := scipy.optimize.least_squares(residuals, start, bounds=(-3, 3), **options).x)
    print(f"{'':64}{'stock ms':>10}{'estimate':>10}{'÷ forced':>10}{'estimate':>10}")
    for point in measured:
        stock, forced = point.predicted(_slowness(point, found))
        cells = 1e3 * point.stock, 1e3 * stock, point.stock / point.forced, stock / forced
        print(f"{point.name:64}" + "".join(f"{cell:10.2f}" for cell in cells))
    print("The hosts' slowness:", *(f"{math.exp(it):.2f}" for it in (0, *found[len(CONSTANTS) :])))
    for module, name in CONSTANTS:
        print(f"{module.__name__}.{name} = {getattr(module, name):.3g}")


if __name__ == "__main__":
    main()
