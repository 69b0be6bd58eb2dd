"""What the families' cost rules are written with. A condition is a bool, or a symbolic one with dynamic shapes."""

import functools
import operator
from typing import Any

from torch import Tensor, fx

from ... import _private
from .graph import PRODUCTS, aten, is_alias, known_equal, source_of
from .region import Region

_LIBRARY_CALLS = (*PRODUCTS, aten.convolution.default, _private.GROUPED_MM)


def comes_from_memory(node: fx.Node) -> bool:
    """Whether stock Inductor, too, has to write this value out."""
    while is_alias(node):
        node = source_of(node)
    return node.op == "placeholder" or node.target in _LIBRARY_CALLS


def goes_to_memory(node: fx.Node) -> bool:
    return all(
        goes_to_memory(user) if is_alias(user) else user.op == "output" or user.target in _LIBRARY_CALLS
        for user in node.users
    )


def all_of(*conditions: Any) -> Any:
    return functools.reduce(operator.and_, conditions)


def is_aligned(weight: Tensor) -> Any:
    *pitches, step = sorted(weight.stride(), key=lambda stride: known_equal(stride, 1))
    return all_of(known_equal(step, 1), *(pitch % 8 == 0 for pitch in (*pitches, weight.storage_offset())))


def first_unmet(region: Region, conditions: dict[str, Any], unless: Any = False) -> str | None:
    """The key of a condition that fails. There is one guard for them all, so only a new verdict recompiles."""
    if region.assume(all_of(*conditions.values()) | unless):
        return None
    return next(reason for reason, holds in conditions.items() if not Region().assume(holds))
