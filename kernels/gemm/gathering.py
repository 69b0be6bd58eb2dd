"""An operand whose rows are gathered by an index. Hopper's TMA cannot do that, so warps copy it 16 bytes a thread.

Values differ from thread to thread here, though Gluon takes them for scalars.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .groups import Group
from .ptx import arrive_after_copies, copy_from_row, dynamic_memory, lane
from .rings import LINE, operand_ring, wait_until_empty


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
def gather(
    matrix: Gathered,
    group: Group,
    where: gl.tuple,
    barriers: gl.tensor,
    ROWS: gl.constexpr,
    ME: gl.constexpr,
    FORM: gl.constexpr,
) -> None:
    """One warp's share of a block's lines. Each thread looks up a row, and eight threads copy each of their eight."""
    row, depth, offset, count = where
    LINES: gl.constexpr = ROWS // FORM.gatherers
    sources, columns = (), ()
    for i in gl.static_range(ME * LINES, (ME + 1) * LINES, 32):
        if matrix.transposed:
            at, column = gl.minimum(depth, group.end - 64) + i % 64 + lane(), row + i // 64 * 64
            inside = at >= depth  # The zeros come first, as in the other operand.
        else:
            at, column = row + i + lane(), depth
            inside = at < group.end
        sources += (gl.load(matrix.index + at, inside, other=-1),)  # type: ignore[assignment]
        columns += (column + lane() % 8 * 8,)  # type: ignore[assignment]
    full = wait_until_empty(operand_ring(barriers, FORM), count)
    for i in gl.static_range(len(sources)):
        to = dynamic_memory() + offset + (ME * LINES + 32 * i + lane() // 8 * 8) * LINE + lane() % 8 * 16
        for j in gl.static_range(8):
            swizzled, is_beyond = (to ^ 16 * j) + j * LINE, columns[i] >= matrix.columns
            copy_from_row(swizzled, matrix.data + columns[i], sources[i], j, matrix.pitch, is_beyond)
    arrive_after_copies(full)
