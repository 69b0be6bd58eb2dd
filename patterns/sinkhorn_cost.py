"""When a fused Sinkhorn loop is faster than stock Inductor's."""

from typing import Any

from .base import Region

MIN_PROFITABLE_STEPS = 16


def unpaid(region: Region, half_steps: int, entries: Any, small: bool, trains: bool) -> str | None:
    if half_steps < MIN_PROFITABLE_STEPS:
        return f"{half_steps} half-steps save less than the op costs to call; it takes {MIN_PROFITABLE_STEPS}"
    return None
