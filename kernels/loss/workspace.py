"""How the loss's rows and columns are cut up to fit a budget in bytes."""

from typing import Any, NamedTuple

import torch

from ..sizes import ceil_div, round_up

RECOMPUTING = 256 << 20  # More does not speed up a backward that recomputes the logits.
FORWARD = 56 << 20  # More does not speed up a forward that keeps nothing.
AMPLE = 480 << 20  # Chunks of this size, or of the weight's if that is more, gain little by growing.
GENEROUS = 1 << 30  # A budget of this or more puts speed before memory.
NARROW_CHUNKS = 5  # A 16-bit sum of more chunks could have over twice the error of a single GEMM.
ROWS, COLUMNS = 128, 256  # Sizes are multiples of these, and so of every tile but a tall one.
PITCH = 64  # elements. Rows that start on 128 bytes suit TMA whatever the sizes.
FEWEST_STORED_ROWS = 768  # With fewer in a chunk, adding to the weight's gradient takes longer than a fourth GEMM.
RECOMPUTED_ROWS = 2048


class Costs(NamedTuple):
    """Bytes."""

    fixed: int
    per_row: int

    def plus(self, other: "Costs") -> "Costs":
        return Costs(self.fixed + other.fixed, self.per_row + other.per_row)

    def rows_within(self, budget: int) -> int:
        return (budget - self.fixed) // self.per_row


def _evenly(size: int, most: int, unit: int) -> int:
    """The smallest piece that cuts `size` into as few as `most` would. Never less than `unit`."""
    return round_up(ceil_div(size, ceil_div(size, max(most // unit, 1) * unit)), unit)


def heights(rows: int, most: int) -> list[int]:
    """Of the fewest chunks that hold `rows`."""
    height, padded = _evenly(max(rows, 1), most, ROWS), round_up(rows, ROWS)
    return [min(height, padded - start) for start in range(0, rows, height)]


def stored_rows(
    rows: int, costs: Costs, weight_bytes: int, budget: int, tile_rows: int, narrow: bool, copies: float = 1
) -> int:
    """For chunks that store whole rows of logits. Memory that would buy nothing is left alone.

    Many chunks need an fp32 gradient of the weight, and are slowed by it. That memory is better spent on fewer,
    if the gradient can be `narrow`. The costs are of so many `copies` of the logits.
    """
    few = round_up(ceil_div(rows, NARROW_CHUNKS), ROWS)
    if (
        narrow
        and budget >= GENEROUS
        and costs.rows_within(budget) < few <= costs.rows_within(budget + 3 * weight_bytes)
    ):
        return few
    wanted = max(few, costs.rows_within(max(int(copies * AMPLE), weight_bytes)))
    height = _evenly(rows, min(wanted, most := costs.rows_within(budget)), ROWS)
    return whole_tiles if (whole_tiles := round_up(height, tile_rows)) <= most else height


def recomputed_rows(rows: int, costs: Costs, budget: int, earlier_chunks: int) -> int:
    accurate = round_up(ceil_div(rows, max(NARROW_CHUNKS - earlier_chunks, 1)), ROWS)
    return min(max(accurate, RECOMPUTED_ROWS), costs.rows_within(budget * 2 // 3))


def recomputed_columns(columns: int, column_bytes: int, others: int, budget: int) -> int:
    """Of a block of recomputed logits, beside `others` bytes."""
    return _evenly(columns, (min(budget, max(RECOMPUTING, others * 3 // 2)) - others) // column_bytes, COLUMNS)


def beside_kept(budget: int) -> int:
    """What exponentials that are kept for the backward leave of a budget."""
    return budget // 8


def kept_shape(rows: Any, vocabulary: Any, element_size: int, budget: int | None) -> tuple[Any, Any]:
    """This and the next may be asked of symbolic sizes."""
    blocks, pitch = ceil_div(rows, ROWS), round_up(vocabulary, PITCH)
    if budget is not None:
        fitting = (budget - beside_kept(budget)) // (ROWS * element_size * torch.sym_max(pitch, 1))
        blocks = torch.sym_min(blocks, torch.sym_max(fitting, 1))
    return blocks * ROWS, pitch


def rows_can_be_stored(vocabulary: int, element_size: int, budget: int) -> bool:
    """Whether the budget allows three GEMMs."""
    return vocabulary * element_size * FEWEST_STORED_ROWS <= budget
