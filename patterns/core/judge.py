"""Whether a rewrite pays, from the estimates of stock's work and of its own."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..._report import in_units
from ..._settings import Settings
from . import work
from .cards import Card
from .graph import size_hint
from .region import Region
from .surroundings import GPU_PER_PRODUCT, HOST_PER_PRODUCT
from .work import Work

TIE = 0.02  # of a pattern's time on the GPU, and of the whole graph's with a slow host. Within it, memory decides.
WORTH_RECOMPILING = 0.05  # of the whole graph's time
CROWDED = 4  # Stock holds up to three tensors of a matrix's size, so a quarter of the card's memory is too much.
SETTLED_SECONDS, SETTLED_LAUNCHES = 0.1, 200  # Beyond either, a greater size no longer changes a verdict.


class Estimate(NamedTuple):
    stock: Work
    worst: Work  # the rewrite's, if no row is masked
    usual: Work
    trains: bool
    risk: float = 0  # the share of the whole graph's time that the worst case may lose, for a usual one that is faster


class Size(NamedTuple):
    """What the estimates are a function of."""

    amount: int  # in the call that is being compiled
    noun: str
    measure: Any  # grows with the amount, and is symbolic if any size may change
    crowded: float = math.inf  # beyond this amount, the memory that the rewrite saves is needed, however slow it is


Estimator = Callable[[int], Estimate]


class Rest(NamedTuple):
    """The seconds for a pattern's share of the rest of the graph."""

    host: float
    gpu: float

    def times(self, factor: float) -> "Rest":
        return self._replace(gpu=self.gpu * factor)


def _in_time_units(seconds: float) -> str:
    return f"{seconds * 1e3:.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.0f} us"


@dataclass(frozen=True)
class Judge:
    card: Card
    settings: Settings
    products: Work  # of the whole graph
    occurrences: int  # of the family in the graph, which share the rest of it
    replayed: bool  # as a CUDA graph, which costs the host nothing

    def _rest(self, estimate: Estimate) -> Rest:
        own = Work(tuple(kernel for kernel in estimate.stock.kernels if kernel.by_cublas))
        others = max(len(self.products.kernels) / self.occurrences - len(own.kernels), 0)
        # The kernels around its own products count as far as it stands among others.
        host = HOST_PER_PRODUCT * (others + min(others, len(own.kernels))) - estimate.stock.host
        seconds = self.products.seconds(self.card.profile) / self.occurrences - own.seconds(self.card.profile)
        entry = (work.HOST_GRAPH + work.HOST_BACKWARD * estimate.trains) / self.occurrences
        return Rest(max(host, entry), GPU_PER_PRODUCT * max(seconds, 0))

    def _on_gpu(self, estimate: Estimate) -> list[float]:
        return [it.seconds(self.card.profile) for it in (estimate.stock, estimate.worst, estimate.usual)]

    def _on_clock(self, estimate: Estimate, rest: Rest) -> list[float]:
        hosts = (0 if self.replayed else rest.host + it.host for it in (estimate.stock, estimate.worst, estimate.usual))
        return [work.overlapped(host, rest.gpu + gpu) for host, gpu in zip(hosts, self._on_gpu(estimate), strict=True)]

    def _pays(self, estimate: Estimate, rest: Rest) -> bool:
        (stock, worst, usual), (step, worst_step, usual_step) = self._on_gpu(estimate), self._on_clock(estimate, rest)
        if estimate.risk and usual_step < step and worst_step <= step * (1 + estimate.risk):
            return True
        gains = usual < stock or estimate.usual.peak_bytes < estimate.stock.peak_bytes
        ties = worst <= stock * (1 + TIE) and worst_step <= step * (1 + TIE)
        return worst_step < step or (gains and ties)

    def _stands(self, taken: bool, estimate: Estimate, rest: Rest) -> bool:
        """Whether a verdict is good enough at another size."""
        stock, worst, usual = self._on_clock(estimate, rest)
        if taken:
            return worst <= stock * (1 + WORTH_RECOMPILING)
        return not self._pays(estimate, rest) or stock <= usual * (1 + WORTH_RECOMPILING)

    def _others(self, estimator: Estimator, amount: int, factor: float) -> Iterator[int]:
        """Ever smaller amounts, or ever larger ones."""
        while True:
            ours = estimator(amount).worst
            settled = ours.seconds(self.card.profile) > SETTLED_SECONDS or len(ours.kernels) > SETTLED_LAUNCHES
            if (factor > 1 and settled) or not 1 <= (amount := int(amount * factor)) < 1 << 31:
                return
            yield amount

    def _edge(self, size: Size, estimator: Estimator, taken: bool, factor: float) -> float:
        """The last amount in one direction at which the verdict stands."""

        def stands(amount: int) -> bool:
            if amount > size.crowded:
                return taken
            return self._stands(taken, estimator(amount), rest.times(amount / size.amount))

        inside, rest = size.amount, self._rest(estimator(size.amount))
        for outside in self._others(estimator, size.amount, factor):
            if not stands(outside):
                for _ in range(3):
                    middle = (inside + outside) // 2
                    inside, outside = (middle, outside) if stands(middle) else (inside, middle)
                return inside
            inside = outside
        return 0 if factor < 1 else math.inf if taken else size.crowded

    def _guard(self, region: Region, size: Size, estimator: Estimator, taken: bool) -> None:
        """On the one range in which the verdict stands, so that sizes near a tie do not recompile."""
        if isinstance(size.measure, int) or (measure := size_hint(size.measure)) is None:
            return
        # Training mixes long batches with short ones, which lose too little to repay compiling again. Decoding may not.
        if not estimator(size.amount).trains and (least := self._edge(size, estimator, taken, 0.5)):
            region.assume(size.measure >= measure * int(least) // size.amount)
        if (most := self._edge(size, estimator, taken, 2)) < math.inf:
            region.assume(size.measure <= measure * int(most) // size.amount)

    def stands_at_any_greater_size(self, size: Size, estimator: Estimator) -> bool:
        return isinstance(size.measure, int) or self._edge(size, estimator, True, 2) == math.inf

    def _remedy(self, size: Size, estimator: Estimator, changes: Mapping[str, Estimator]) -> str | None:
        rest = self._rest(estimator(size.amount))
        for change, changed in changes.items():
            if self._pays(changed(size.amount), rest):
                return f"It would pay {change}"
        for amount in itertools.islice(self._others(estimator, size.amount, 2), 16):
            if self._pays(estimator(amount), rest.times(amount / size.amount)):
                return f"It would pay with {amount} {size.noun}"
        return None

    def in_words(self, estimate: Estimate, cause: str | None, remedy: str | None = None) -> str:
        """For a rewrite that is declined."""
        (stock, worst, usual), where = self._on_gpu(estimate), "of the GPU"
        if worst <= stock * (1 + TIE):
            (stock, worst, usual), where = (
                (it.host for it in (estimate.stock, estimate.worst, estimate.usual)),
                "of the host",
            )
            cause, graphs = "the op's call is slow and the GPU would wait", 'with mode="reduce-overhead"'
            remedy = f"{remedy}, or {graphs}" if remedy else f"It would pay {graphs}"
        saved = estimate.stock.peak_bytes - estimate.usual.peak_bytes
        gains = [f"saves {in_units(saved)}"] * (saved > 0) + ["is faster if many rows are masked"] * (
            usual < stock < worst
        )
        sentences = [
            f"about {_in_time_units(worst)} {where} against stock's {_in_time_units(stock)}, "
            f"as {cause or 'the fused GEMMs lose more than the passes cost'}",
            remedy,
            "This GPU's rates are guessed: `inductor-ext calibrate` measures them" * (self.card.origin == "derived"),
            " and ".join(["Backend(force=True) takes it", *gains]),
        ]
        return ". ".join(filter(None, sentences))

    def reason_to_decline(
        self, region: Region, size: Size, estimator: Estimator, cause: str | None, changes: Mapping[str, Estimator]
    ) -> str | None:
        """`cause` is what is known to be in the way. `changes` are those that a user could make, in words."""
        estimate = estimator(size.amount)
        taken = size.amount > size.crowded or self._pays(estimate, self._rest(estimate))
        self._guard(region, size, estimator, taken)
        return None if taken else self.in_words(estimate, cause, self._remedy(size, estimator, changes))
