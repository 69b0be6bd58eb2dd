"""Whether a rewrite pays, from the estimates of stock's work and of its own."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import fx

from ..._report import in_units
from ..._settings import Settings
from . import work
from .calls import call_of
from .cards import Card
from .graph import PRODUCTS, fake, size_hint
from .region import Region
from .work import Work

TIE = 0.02  # of a pattern's own time. Within this, memory decides.
WORTH_RECOMPILING = 0.04  # of the whole graph's time
CROWDED = 4  # Stock holds up to three tensors of the logits' size, so a quarter of the card's memory is too much.
_DOUBLINGS = 16  # of the size, that are looked at


class Estimate(NamedTuple):
    stock: Work
    worst: Work  # the rewrite's, if no row is masked
    usual: Work
    trains: bool
    needed: bool = False  # for the memory that it saves, however slow it is


class Size(NamedTuple):
    """What the estimates are a function of."""

    count: int  # in the call that is being compiled
    noun: str
    measure: Any  # grows with the count, and is symbolic if any size may change


Estimator = Callable[[int], Estimate]


class Times(NamedTuple):
    """Seconds, with the part of the graph that is the same in all."""

    stock: float
    worst: float
    usual: float
    rest: float


def product_seconds(card: Card, graph: fx.Graph) -> float:
    """Of its matrix products and their gradients, in the call that is being compiled."""
    total = 0.0
    for node in (node for target in PRODUCTS for node in graph.find_nodes(op="call_function", target=target)):
        left, right = (fake(factor) for factor in node.args[-2:])  # type: ignore[arg-type]
        *batch, rows, depth, columns = (size_hint(size) or 0 for size in (*left.shape, right.shape[-1]))
        result = call_of(node).node.meta.get("example_value")
        passes = 3 if call_of(node).modes.grad and getattr(result, "requires_grad", False) else 1
        total += passes * work.cublas(card, left.dtype, math.prod(batch) * rows, columns, depth).seconds(card.profile)
    return total


def _in_time_units(seconds: float) -> str:
    return f"{seconds * 1e3:.3g} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.0f} us"


@dataclass(frozen=True)
class Judge:
    card: Card
    settings: Settings
    occurrences: int  # of the family in the graph
    graph_seconds: float  # for which the graph's products keep the GPU busy, and so hide the host

    def _times(self, estimate: Estimate, rest: float) -> Times:
        entry = (work.HOST_GRAPH + work.HOST_BACKWARD * estimate.trains) / self.occurrences
        return Times(*(max(entry + it.host, rest + it.seconds(self.card.profile)) for it in estimate[:3]), rest)  # type: ignore[call-arg]

    def _rest(self, estimate: Estimate) -> float:
        return max(self.graph_seconds / self.occurrences - estimate.stock.seconds(self.card.profile), 0)

    def _pays(self, estimate: Estimate, rest: float) -> bool:
        stock, worst, usual, _ = self._times(estimate, rest)
        gains = usual < stock or estimate.usual.peak_bytes < estimate.stock.peak_bytes
        return estimate.needed or (gains and worst - stock <= TIE * (stock - rest))

    def _stands(self, taken: bool, estimate: Estimate, rest: float) -> bool:
        """Whether a verdict is good enough at another size."""
        stock, worst, usual, _ = self._times(estimate, rest)
        if taken:
            return estimate.needed or worst <= stock * (1 + WORTH_RECOMPILING)
        return not estimate.needed and (not self._pays(estimate, rest) or stock <= usual * (1 + WORTH_RECOMPILING))

    def _others(self, estimator: Estimator, count: int, factor: float) -> Iterable[tuple[int, Estimate, float]]:
        """Ever larger or smaller counts, each with its estimate and the rest of the graph, which grows with it."""
        rest, other = self._rest(estimator(count)), count
        for _ in range(_DOUBLINGS):
            if (other := int(other * factor)) < 1:
                return
            yield other, (estimate := estimator(other)), rest * other / count
            if factor > 1 and (estimate.needed or CROWDED * estimate.stock.peak_bytes > self.card.memory):
                return

    def _edge(self, taken: bool, estimator: Estimator, inside: int, outside: int, rest_of_one: float) -> int:
        while abs(outside - inside) > max(inside // 8, 1):
            middle = (inside + outside) // 2
            stands = self._stands(taken, estimator(middle), rest_of_one * middle)
            inside, outside = (middle, outside) if stands else (inside, middle)
        return inside

    def _guard(self, region: Region, size: Size, estimator: Estimator, taken: bool) -> None:
        """On the one range in which the verdict stands, so that sizes near a tie do not recompile."""
        if isinstance(size.measure, int) or (measure := size_hint(size.measure)) is None:
            return
        for factor in (0.5, 2):
            last = size.count
            for count, estimate, rest in self._others(estimator, size.count, factor):
                if not self._stands(taken, estimate, rest):
                    bound = measure * self._edge(taken, estimator, last, count, rest / count) // size.count
                    region.assume(size.measure >= bound if factor < 1 else size.measure <= bound)
                    break
                last = count

    def _remedy(self, size: Size, estimator: Estimator, changes: Mapping[str, Estimator]) -> str | None:
        rest = self._rest(estimator(size.count))
        for change, changed in changes.items():
            if self._pays(changed(size.count), rest):
                return f"It would pay {change}"
        for count, estimate, scaled in itertools.islice(self._others(estimator, size.count, 2), 6):
            if not estimate.needed and self._pays(estimate, scaled):
                return f"It would pay with {count} {size.noun}"
        return None

    def in_words(self, estimate: Estimate, cause: str | None, remedy: str | None = None) -> str:
        """For a rewrite that is declined."""
        stock, worst, usual, rest = self._times(estimate, self._rest(estimate))
        if cause is None:
            waits = worst > rest + estimate.worst.seconds(self.card.profile)
            cause = "the GPU would wait for the host" if waits else "the fused GEMMs lose more than the passes cost"
        saved = estimate.stock.peak_bytes - estimate.usual.peak_bytes
        gains = [f"saves {in_units(saved)}"] * (saved > 0) + ["is faster if many rows are masked"] * (
            usual < stock < worst
        )
        sentences = [f"about {_in_time_units(worst - rest)} against stock's {_in_time_units(stock - rest)}, as {cause}"]
        sentences += filter(None, [remedy])
        sentences += ["This GPU's rates are guessed: `inductor-ext calibrate` measures them"] * (
            self.card.origin == "derived"
        )
        return ". ".join([*sentences, " and ".join(["Backend(force=True) takes it", *gains])])

    def reason_to_decline(
        self, region: Region, size: Size, estimator: Estimator, cause: str | None, changes: Mapping[str, Estimator]
    ) -> str | None:
        """`cause` is what is known to be in the way. `changes` are those that a user could make, in words."""
        estimate = estimator(size.count)
        self._guard(region, size, estimator, taken := self._pays(estimate, self._rest(estimate)))
        return None if taken else self.in_words(estimate, cause, self._remedy(size, estimator, changes))
