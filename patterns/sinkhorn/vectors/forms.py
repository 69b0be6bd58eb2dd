"""The values that a loop's algebra works with.

    log domain       constant + sum(weight * term)
    linear domain    constant * product(term ** weight)

A term is a tensor, or the sums of a half-step. The second form is the first one's exponential, so one set of rules
serves both.
"""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import fx

from ...core.steps import Axes
from ..axes import aligned, is_constant_along, order_of
from ..scalars import Scalar, is_symbolic, rounded, settled

_MOST_TERMS = 12
_RANGE = 1e30  # of a constant factor


class Guard(NamedTuple):
    """What keeps sums from 0 before they divide."""

    op: str = ""  # "add" or "clamp_min"
    eps: Scalar = 0.0


NO_GUARD = Guard()


@dataclass(frozen=True, eq=False)
class Term:
    node: fx.Node  # a tensor, or the reduction of a half-step
    axes: Axes  # one for each of the form's. Sums have their matrix's labels, and a tensor its own.
    weight: Scalar = 1.0
    is_sums: bool = False
    guard: Guard = NO_GUARD

    @property
    def key(self) -> Hashable:
        """Equal for terms that differ only in weight."""
        labels = tuple(tuple(span.axis for span in spans if span.axis is not None) for spans in self.axes)
        return self.node, self.is_sums, self.guard, labels

    @property
    def is_whole(self) -> bool:
        """Whether it varies along every axis."""
        return None not in order_of(self.axes)

    @property
    def is_number(self) -> bool:
        return all(map(is_constant_along, self.axes))


class Mask(NamedTuple):
    """Where the term is true, or with `inverted` false, the value is `fill`. A factor of 0 has a fill of -inf."""

    term: Term
    inverted: bool
    fill: Scalar

    @property
    def key(self) -> Hashable:
        return self.term.key, self.inverted


class Placed(NamedTuple):
    """A tensor, and which of a matrix's axes each of its own lies along."""

    node: fx.Node
    labels: tuple[tuple[int, int], ...]
    weight: Scalar = 1.0

    @staticmethod
    def of(term: Term, frame: Axes) -> "Placed | None":
        labels = aligned(term.axes, frame)
        return None if labels is None else Placed(term.node, tuple(sorted(labels.items())), term.weight)

    def varies_along(self, label: int) -> bool:
        return any(its == label for _, its in self.labels)

    def key(self, unit: Scalar = 1.0) -> Hashable:
        return self.node, self.labels, rounded(self.weight / unit)


@dataclass(frozen=True)
class Form:
    log: bool
    constant: Scalar
    terms: tuple[Term, ...] = ()
    masks: tuple[Mask, ...] = ()
    drawn_out: bool = False  # Terms were drawn out of a sum, and the program may take them away again.

    @staticmethod
    def of(log: bool, *terms: Term) -> "Form":
        return Form(log, float(not log), terms)

    @property
    def sums(self) -> list[Term]:
        return [term for term in self.terms if term.is_sums]

    @property
    def tensors(self) -> list[Term]:
        return [term for term in self.terms if not term.is_sums]

    def viewed(self, move: Callable[[Axes], Axes | None]) -> "Form | None":
        terms = [*self.terms, *(mask.term for mask in self.masks)]
        after = [replace(term, axes=axes) for term in terms if (axes := move(term.axes)) is not None]
        if len(after) < len(terms):
            return None
        masks = (mask._replace(term=term) for mask, term in zip(self.masks, after[len(self.terms) :], strict=True))
        return replace(self, terms=tuple(after[: len(self.terms)]), masks=tuple(masks))

    def times(self, number: Scalar) -> "Form | None":
        """In the linear domain, to that power."""
        if not self.log and not is_symbolic(self.constant) and self.constant < 0 and abs(number) != 1:
            return None
        if not (self.log or is_symbolic(number) or abs(number) <= 2):
            return None
        constant = self.constant * number if self.log else 1.0 if self.constant == 1 else self.constant**number
        terms = tuple(replace(term, weight=settled(term.weight * number)) for term in self.terms)
        masks = tuple(mask._replace(fill=settled(mask.fill * number)) for mask in self.masks)
        return replace(self, constant=settled(constant), terms=terms, masks=masks)._checked()

    def plus(self, other: "Form") -> "Form | None":
        """In the linear domain, times. None if a term would cancel, after it has rounded the rest in the program."""
        terms = {term.key: term for term in self.terms}
        for term in other.terms:
            if (same := terms.pop(term.key, None)) is None:
                terms[term.key] = term
            elif rounded(same.weight) != rounded(-term.weight):
                terms[term.key] = replace(term, weight=settled(same.weight + term.weight))
            elif not (self.drawn_out or other.drawn_out):
                return None
        if any(a._hides_entries and b.sums for a, b in ((self, other), (other, self))):
            return None  # The potential of a line that is all masked would cancel the fill.
        constant = settled(self.constant + other.constant if self.log else self.constant * other.constant)
        masks = {(mask.key, rounded(mask.fill)): mask for mask in (*self.masks, *other.masks)}
        drawn_out = self.drawn_out or other.drawn_out
        return Form(self.log, constant, tuple(terms.values()), tuple(masks.values()), drawn_out)._checked()

    @property
    def _hides_entries(self) -> bool:
        """Whether a finite fill stands for more than whole lines of the sums."""
        finite = (mask.term for mask in self.masks if mask.fill != -math.inf)
        return any(all(aligned(mask.axes, sums.axes) is None for sums in self.sums) for mask in finite)

    def _checked(self) -> "Form | None":
        in_range = self.log or is_symbolic(self.constant) or 1 / _RANGE < abs(self.constant) < _RANGE
        return self if in_range and len(self.terms) <= _MOST_TERMS else None
