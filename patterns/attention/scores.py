"""What goes into the softmax, as a formula, and what can be proved of the part that it throws away."""

import bisect
import functools
import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ...kernels.attention.blocks import BLOCK
from ...kernels.formula.expr import Expr, rewritten, variable
from ...kernels.sizes import ceil_div
from ..core.calls import call_of
from ..core.graph import fake, is_cast, known_equal, size_or_one
from ..core.steps import MIXED
from ..core.view import View, view_of
from .entries import entries_in
from .values import Area, Value, evaluate, only

PRODUCT = variable("product")  # of a query and a key, times the scale

_MODERATE = ("add", "sub", "mul", "neg", "tanh")


def follows_the_product(y: Expr) -> bool:
    """Whether a score stays near the value that it has for a product of 0, which then tells if it is masked."""
    if y == PRODUCT or not y.has(PRODUCT):
        return True
    fixed = {"where": y.args[0], "div": y.args[-1]}.get(y.op)
    allowed = y.op in _MODERATE if fixed is None else not fixed.has(PRODUCT)
    return allowed and all(map(follows_the_product, y.args))


def without_factors(formula: Expr, numbers: Mapping[Expr, Any]) -> tuple[Expr, list[tuple[str, Any]]]:
    """Take out the `numbers` that the product is first multiplied or divided by, if it is used once."""
    factors = []

    def uses(y: Expr) -> int:
        return 1 if y == PRODUCT else sum(map(uses, y.args))

    def is_multiple(y: Expr) -> bool:
        return y == PRODUCT or (y.op in ("mul", "div") and y.args[1].value is not None and is_multiple(y.args[0]))

    def take(y: Expr) -> Expr:
        for multiple, number in {"mul": (y.args, y.args[::-1]), "div": (y.args,)}.get(y.op, ()):
            if number in numbers and is_multiple(multiple):
                factors.append((y.op, numbers[number]))
                return multiple
        return y

    return rewritten(formula, take) if uses(formula) == 1 else formula, factors


class Band(NamedTuple):
    """How many blocks from the diagonal a key may be allowed."""

    before: float = math.inf
    after: float = math.inf

    def blocks(self, queries: int, keys: int) -> float:
        def corner(side: float, other: int) -> float:
            return sum(sign * n * (n + 1) / 2 for sign, n in ((1, max(side, 0)), (-1, max(side - other, 0))))

        rows, columns = ceil_div(queries, BLOCK), ceil_div(keys, BLOCK)
        return rows * columns - corner(rows - self.before - 1, columns) - corner(columns - self.after - 1, rows)


@dataclass(frozen=True, eq=False)
class Scores:
    formula: Expr  # in `PRODUCT` and the tables' variables
    tables: dict[Expr, View]  # Each has the scores' shape.
    shape: tuple[Any, ...]  # batch, heads, queries and keys
    scale: float
    is_fused: bool  # by `scaled_dot_product_attention`, which casts a mask, and gives 0 for a query that has no key
    dtype: torch.dtype  # of the queries
    is_stale: bool  # whether a table may have been written through another tensor, which the trace does not show

    @property
    def far(self) -> float:
        """A key that is penalised so much more than another has a weight of 0, unless the products are that large."""
        dtypes = [fake(view.base).dtype for view in self.tables.values()] + [self.dtype]
        return min(1e7, *(torch.finfo(dtype).max / 2 for dtype in dtypes if dtype.is_floating_point))

    @property
    def identity(self) -> Hashable:
        """Equal for the layers that share a mask."""
        if self.is_stale or any(call_of(node).stale for view in self._sources for node in view.nodes):
            return self
        tables = tuple((it.key, *(fake(node).dtype for node in it.nodes if is_cast(node))) for it in self._sources)
        return self.formula, tables, repr(self.shape), self.is_fused, self.dtype

    def _values(self, area: Area) -> dict[Expr, Value]:
        known = {} if self.is_stale else {name: entries_in(view, area) for name, view in self.tables.items()}
        return known | {PRODUCT: frozenset({0.0})}

    def _penalties(self, area: Area) -> frozenset[float] | None:
        return evaluate(self.formula, self._values(area), area)  # type: ignore[return-value]

    def _is_masked(self, area: Area) -> bool:
        penalties = self._penalties(area)
        return penalties is not None and all(penalty <= -self.far for penalty in penalties)

    def _factor(self, area: Area) -> float | None:
        """The number that a score is of the unscaled product, if it is just a multiple."""
        values = self._values(area)

        def factor(y: Expr) -> float:
            if y == PRODUCT or not y.has(PRODUCT):
                return self.scale if y == PRODUCT else math.nan
            fixed = [only(evaluate(given, values, area)) for given in y.args if not given.has(PRODUCT)]
            if y.op == "where" and fixed[0] is not None:
                return factor(y.args[1 if fixed[0] else 2])
            if len(y.args) != 2 or len(fixed) != 1 or fixed[0] is None:
                return math.nan
            inner = factor(y.args[0] if y.args[0].has(PRODUCT) else y.args[1])
            if y.op in ("mul", "div"):
                return inner * (fixed[0] if y.op == "mul" else 1 / (fixed[0] or math.nan))  # type: ignore[no-any-return]
            return inner if fixed[0] == 0 and (y.op == "add" or y.args[0].has(PRODUCT)) else math.nan

        return found if 0 < (found := factor(self.formula)) < math.inf else None

    @property
    def _everywhere(self) -> Area:
        query, key = (size - 1 for size in self.shape[2:])
        return Area(((0, 0), (query, 0), (0, key), (query, key)))

    @functools.cached_property
    def penalties(self) -> frozenset[float] | None:
        """All the values that a score can have where the product is 0, if they are known."""
        return self._penalties(self._everywhere)

    @property
    def is_boolean(self) -> bool:
        """Whether the mask only says which keys count, and a query without any gives 0."""
        return self.is_fused and self.penalties is not None and self.penalties <= {0, -math.inf}

    @property
    def has_two_levels(self) -> bool:
        """Whether one table has two values, of which one masks. The keys that count in a row then have the same."""
        if self.penalties is None or len(self.tables) != 1 or len(self.penalties) != 2:
            return False
        (name,), (low, high) = self.tables, sorted(self.penalties)
        values = evaluate(name, self._values(self._everywhere), self._everywhere)
        return isinstance(values, frozenset) and len(values) == 2 and low - high <= -self.far

    @property
    def is_biased(self) -> bool:
        """Whether each score has to read a table, besides the mask."""
        return not (self.is_boolean or self.has_two_levels)

    @functools.cached_property
    def _sources(self) -> list[View]:
        return [view_of(view.base, lambda node: False).then(view.steps) for view in self.tables.values()]

    @functools.cached_property
    def mask_entries(self) -> Any:
        """Without the axes along which every table is expanded."""

        def varies(view: View, axis: int) -> bool:
            of_base = (span.axis for span in view.axes[axis] if span.axis is not None)
            return any(it == MIXED or not known_equal(fake(view.base).stride(it), 0) for it in of_base)

        return math.prod(size for at, size in enumerate(self.shape) if any(varies(it, at) for it in self._sources))

    def without_mask(self) -> tuple[bool, float] | None:
        """`is_causal` and `scale`, if they say all, for every size. The triangle starts at the first key."""
        query, key = (size - 1 for size in self.shape[2:])
        if (scale := self._factor(self._everywhere)) is not None:
            return False, scale
        scale = self._factor(Area(((0, 0), (query, 0), (query, query))))
        return (True, scale) if scale and self._is_masked(Area(((0, 1), (0, key), (key - 1, key)))) else None

    def band(self, inputs_are_positions: bool = False) -> Band:
        """Outside it everything is masked, in the call that is being compiled."""

        def reach(size: Any, corner: Callable[[int, int], tuple[int, int]]) -> float:
            def ends_before(blocks: int) -> bool:
                first = blocks * BLOCK + 1
                corners = corner(first, 0), corner(last, 0), corner(last, last - first)
                return self._is_masked(Area(corners, False, inputs_are_positions))

            last = size_or_one(size) - 1
            found = bisect.bisect(range(count := ceil_div(last, BLOCK)), False, key=ends_before)
            return found if found < count else math.inf

        return Band(reach(self.shape[2], lambda far, near: (far, near)), reach(self.shape[3], lambda a, b: (b, a)))
