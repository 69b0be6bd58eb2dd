"""Fit the cost model's constants to runs of the sweeps, and print them. Needs scipy, and no GPU.

usage: python -m benchmarks.fit benchmark.json ...
"""

import functools
import json
import math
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

FIXED = ("UNALIGNED",)  # No sweep has such a case.
CONSTANTS = [
    (module, name)
    for module in (work, loss, mlp)
    for name, value in vars(module).items()
    if name.isupper() and isinstance(value, float) and name not in FIXED
]
PRIOR = 0.04  # how strongly a constant is held to its present value, so that one that no case shows stays there
HOST_BOUND = 2e-3  # Below so many seconds the host's changing speed blurs a measurement, which then counts less.


class Point(NamedTuple):
    name: str
    card: Card
    estimate: Callable[[], judge.Estimate]
    active: float  # the share of the rows
    stock: float  # seconds
    forced: float

    def predicted(self) -> list[float]:
        with mock.patch.object(loss_cost, "USUAL", self.active):
            estimate = self.estimate()
        entry = work.HOST_GRAPH + work.HOST_BACKWARD * estimate.trains
        return [
            work.overlapped(entry + it.host, it.seconds(self.card.profile)) for it in (estimate.stock, estimate.usual)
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


def points(path: Path) -> Iterator[Point]:
    device = json.loads(path.read_text(encoding="utf-8"))["environment"]["device"]
    gpu = next(name for name, properties in cards.NAMED.items() if properties.name == device)
    for (name, mode), results in by_case(path).items():
        spec = name.rpartition("/")[2]
        active = 1 - float(spec.split(",")[4]) if spec.startswith("loss:") else 1
        times = (results[contender]["wall_ms"] / 1e3 for contender in ("stock", "forced"))
        yield Point(f"{spec} {mode}", cards.named(gpu), _best_estimate(Case(name, spec, mode), gpu), active, *times)


def _residuals(measured: list[Point], start: list[float], logarithms: Any) -> list[float]:
    """The ratio of the two decides a verdict, and so counts most."""
    for (module, name), value, logarithm in zip(CONSTANTS, start, logarithms, strict=True):
        setattr(module, name, value * math.exp(logarithm))
    mlp.estimate.cache_clear()
    residuals = list(PRIOR * logarithms)
    for point in measured:
        stock, forced = (math.log(a / b) for a, b in zip(point.predicted(), (point.stock, point.forced), strict=True))
        weight = 1 if point.forced > HOST_BOUND else 0.3
        residuals += [weight * (forced - stock), weight * stock / 2]
    return residuals


def main() -> None:
    loss.plans = functools.cache(loss.plans.__wrapped__)  # type: ignore[assignment]
    measured = [point for path in sys.argv[1:] for point in points(Path(path))]
    residuals = functools.partial(_residuals, measured, [getattr(*constant) for constant in CONSTANTS])
    options = {"loss": "soft_l1", "f_scale": 0.03, "max_nfev": 20}
    residuals(scipy.optimize.least_squares(residuals, [1e-2] * len(CONSTANTS), bounds=(-3, 3), **options).x)
    print(f"{'':64}{'stock ms':>10}{'estimate':>10}{'÷ forced':>10}{'estimate':>10}")
    for point in measured:
        stock, forced = point.predicted()
        cells = 1e3 * point.stock, 1e3 * stock, point.stock / point.forced, stock / forced
        print(f"{point.name:64}" + "".join(f"{cell:10.2f}" for cell in cells))
    for module, name in CONSTANTS:
        print(f"{module.__name__}.{name} = {getattr(module, name):.3g}")


if __name__ == "__main__":
    main()
