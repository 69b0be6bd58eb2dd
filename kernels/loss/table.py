"""What the loss's kernels hand each other, for each row of a chunk and for each strip of its columns.

Active rows are moved to the front and taken a chunk at a time. How many there are is known only on the device, so
every kernel reads that count and does no more.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .spec import STATISTICS

# The rows of a chunk's table: the statistics, from `GRAD` on their gradients, and then what one kernel leaves the next.
TOP, LOG_SUM, PICKED, LOG_P, WEIGHTED, ENTROPY, GRAD = map(tl.constexpr, range(len(STATISTICS) + 1))
INDEX = tl.constexpr(2 * GRAD.value)  # the target's column, as bits
SHIFT = INDEX + 1  # what exponentials are taken against: the target's logit, which is known before the product
SLOPE = INDEX + 2  # of the transform, at the target
NEEDS_RESCALE = INDEX + 3  # how many strips were too far from `SHIFT`, and took their own maximum
STEEPEST = INDEX + 4  # the transform's largest slope
SCALE = INDEX + 5  # the factor that the stored gradient lacks
TABLE_ROWS = INDEX + 6

ROWS = tl.constexpr(8)  # for each program of a kernel that works row by row
ROW_PADDING = tl.constexpr(64)  # The weight's GEMM reads whole blocks of rows, so those past the count hold zeros.


class Table(NamedTuple):
    """Of one chunk."""

    found: Any  # how many rows of all chunks are active. They come first.
    start: Any  # how many rows the chunks before this one have
    height: Any
    order: Any  # the rows' original numbers
    data: Any
    pitch: Any


class Planes(NamedTuple):
    """Of the strips' statistics. Planes 0 and 1 have the maximum and the sum of exponentials.

    These are the numbers of the others, or 0 for one that is not computed, and the number of all.
    """

    weighted: int
    entropy: int
    argmax: int
    steepest: int
    total: int

    @staticmethod
    def of(*wanted: bool) -> "Planes":
        numbers = (2 + sum(wanted[:at]) if is_wanted else 0 for at, is_wanted in enumerate(wanted))
        return Planes._make([*numbers, 2 + sum(wanted)])


class Stores(NamedTuple):
    """What the first GEMM leaves in the chunk's logits, if anything."""

    products: bool = False
    exponentials: bool = False  # times the transform's slope


class Vectors(NamedTuple):
    bias: Any
    scalars: Any
    class_weight: Any
    by_row: Any  # a tuple
    by_column: Any  # likewise


class RowResults(NamedTuple):
    """The results that have something for each row."""

    statistics: Any = None
    argmax: Any = None
    factors: Any = None
    grad_x: Any = None


class Pitched(NamedTuple):
    """A matrix with dense rows."""

    data: Any
    pitch: Any


@triton.jit
def active_rows(chunk: Table) -> tl.tensor:
    return tl.minimum(tl.maximum(tl.load(chunk.found) - chunk.start, 0), chunk.height)


@triton.jit
def slot_of(partials: tl.tensor, row: tl.tensor, strip: tl.tensor, strips: int, PLANES: tl.constexpr) -> tl.tensor:
    """In plane 0. The layout is [rows / ROWS, strips, planes, ROWS], so that a program merges one stretch of memory."""
    return partials + ((row // ROWS * strips + strip) * (PLANES.total * ROWS) + row % ROWS)


@triton.jit
def entries_of(vectors: tl.tuple, at: tl.tensor) -> tl.tuple:
    values = ()
    for i in tl.static_range(len(vectors)):
        values += (tl.load(vectors[i] + at),)  # type: ignore[assignment]
    return values


@triton.jit
def padded(rows: tl.tensor) -> tl.tensor:
    return tl.cdiv(rows, ROW_PADDING) * ROW_PADDING


@triton.jit
def statistics_gradients(of: tl.tensor, pitch: int) -> tl.tuple:
    of += GRAD * pitch
    return tl.load(of + LOG_SUM * pitch), tl.load(of + PICKED * pitch), tl.load(of + LOG_P * pitch)


@triton.jit
def softmax_and_target_factors(gradients: tl.tuple) -> tl.tuple:
    """The logits' gradient is the first times their softmax, plus the second at the index."""
    by_log_sum, by_picked, by_log_p = gradients
    return by_log_sum - by_log_p, by_picked + by_log_p
