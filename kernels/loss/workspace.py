"""How the loss's rows and columns are cut up to fit a budget in bytes."""

from typing import NamedTuple

from ..sizes import ceil_div, round_up

RECOMPUTING = 128 << 20  # More does not speed up a backward that recomputes the logits.
FORWARD = 56 << 20  # More does not speed up a forward that keeps nothing.
AMPLE = 480 << 20  # Chunks of this size, or of the weight's if that is more, gain little by growing.
NARROW_CHUNKS = 5  # A 16-bit sum of more chunks could have over twice the error of a single GEMM.
ROWS, COLUMNS = 128, 256  # Sizes are multiples of these, and so of every tile but a tall one.
FEWEST_KEPT_ROWS = 768  # With fewer in a chunk, adding to the weight's gradient takes longer than a fourth GEMM.
RECOMPUTED_ROWS = 2048


class Costs(NamedTuple):
    """Bytes."""

    fixed: int
    per_row: int


def _evenly(size: int, most: int, unit: int) -> int:
    """The smallest piece that cuts `size` into as few as `most` would. Never less than `unit`."""
    return round_up(ceil_div(size, ceil_div(size, max(most // unit, 1) * unit)), unit)


def _fitting(costs: Costs, budget: int) -> int:
    return (budget - costs.fixed) // costs.per_row


def _accurate(rows: int) -> int:
    return round_up(ceil_div(rows, NARROW_CHUNKS), ROWS)


def forward_rows(rows: int, costs: Costs, budget: int) -> int:
    return _evenly(rows, _fitting(costs, min(budget, FORWARD)), ROWS)


def kept_rows(rows: int, costs: Costs, weight_bytes: int, budget: int, tile_rows: int) -> int:
    """For chunks that keep whole rows of logits. Memory that would buy nothing is left alone."""
    wanted = max(_accurate(rows), _fitting(costs, max(AMPLE, weight_bytes)))
    height = _evenly(rows, min(wanted, most := _fitting(costs, budget)), ROWS)
    return whole_tiles if (whole_tiles := round_up(height, tile_rows)) <= most else height


def recomputed_block(rows: int, columns: int, element_size: int, costs: Costs, budget: int) -> tuple[int, int]:
    """The rows and columns of a block of recomputed logits, which gets about half of the workspace."""
    wanted = max(_accurate(rows), RECOMPUTED_ROWS)
    height = _evenly(rows, min(wanted, _fitting(costs, budget * 2 // 3)), ROWS)
    others = costs.fixed + height * costs.per_row
    room = min(budget, max(RECOMPUTING, others * 3 // 2)) - others
    return height, _evenly(columns, room // (height * element_size), COLUMNS)


def rows_can_be_kept(vocabulary: int, element_size: int, budget: int) -> bool:
    """Whether the budget allows three GEMMs. It may be asked of a symbolic size."""
    return vocabulary * element_size * FEWEST_KEPT_ROWS <= budget
