"""An operand whose rows are gathered by an index. Hopper's TMA cannot do that, so warps copy it 16 bytes a thread.

Values differ from thread to thread here, though Gluon takes them for scalars.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .groups import Group
from .ptx import arrive_after_copies, copy_from_row, dynamic_memory, lane
from .rings import LINE, Ring, wait_until_empty


class Gathered(NamedTuple):
    """The fields after the first two are constant."""

    data: Any
    index: Any
    columns: Any
    pitch: Any  # bytes
    dtype: Any
    transposed: Any


@gluon.constexpr_function
def is_gathered(matrix_type: Any) -> bool:
    return tuple(matrix_type.fields) == Gathered._fields


@gluon.jit
def look_up(matrix: Gathered, group: Group, row: int, depth: int, LINES: gl.constexpr, ME: gl.constexpr) -> gl.tuple:
    """The rows for one warp's `LINES` of a block, one for each thread."""
    sources = ()
    for i in gl.static_range(ME * LINES, (ME + 1) * LINES, 32):
        if matrix.transposed:
            at = gl.minimum(depth, group.end - 64) + i % 64 + lane()
            inside = at >= depth  # The zeros come first, as in the other operand.
        else:
            at = row + i + lane()
            inside = at < group.end
        sources += (gl.load(matrix.index + at, inside, other=-1),)  # type: ignore[assignment]
    return sources


@gluon.jit
def gather(
    matrix: Gathered, group: Group, sources: gl.tuple, where: gl.tuple, ring: Ring, ME: gl.constexpr
) -> gl.tuple:
    """Eight threads copy each of their eight rows. Returns the next step's sources, whose loads the wait hides."""
    row, depth, offset, count = where
    LINES: gl.constexpr = 32 * len(sources)
    following = look_up(matrix, group, row, depth + 64, LINES, ME) if matrix.transposed else sources
    full = wait_until_empty(ring, count)
    for i in gl.static_range(len(sources)):
        column = (row + (ME * LINES + 32 * i) // 64 * 64 if matrix.transposed else depth) + lane() % 8 * 8
        to = dynamic_memory() + offset + (ME * LINES + 32 * i + lane() // 8 * 8) * LINE + lane() % 8 * 16
        for j in gl.static_range(8):
            swizzled = (to ^ 16 * j) + j * LINE
            copy_from_row(swizzled, matrix.data + column, sources[i], j, matrix.pitch, column >= matrix.columns)
    arrive_after_copies(full)
    return following
