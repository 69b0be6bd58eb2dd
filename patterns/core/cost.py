"""Conditions under which a rewrite pays. Each is a bool, or a symbolic one with dynamic shapes."""

import functools
import operator
from typing import Any

from torch import Tensor

from .candidate import Region
from .graph import same


def all_of(*conditions: Any) -> Any:
    return functools.reduce(operator.and_, conditions)


def is_aligned(weight: Tensor) -> Any:
    *pitches, step = sorted(weight.stride(), key=lambda stride: same(stride, 1))
    return all_of(same(step, 1), *(pitch % 8 == 0 for pitch in (*pitches, weight.storage_offset())))


def first_unmet(region: Region, conditions: dict[str, Any], unless: Any = False) -> str | None:
    """The key of a condition that fails. There is one guard for them all, so only a new verdict recompiles."""
    if region.assume(all_of(*conditions.values()) | unless):
        return None
    return next(reason for reason, holds in conditions.items() if not Region().assume(holds))
