"""The shared memory of a specialised program, and how strips pass through it."""

from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from .ptx import commit_stores, dynamic_memory, store, tensor_map, trap_unless_it_holds, wait_for_stores

SHARED_BYTES = gl.constexpr(224 << 10)  # of the 227 KiB. Barriers and the compiler's scratch take the rest.
_MARK = gl.constexpr(0x5EED5EED)
_REINTERPRET_IS_PUBLIC = gl.constexpr(hasattr(gl.shared_memory_descriptor, "reinterpret"))  # not in Triton 3.6


class Mapped(NamedTuple):
    """A matrix that TMA reaches. All of this is constant."""

    parameter: Any  # the position of its descriptor among the kernel's, in PTX
    dtype: Any
    transposed: Any  # whether the descriptor is of its transpose
    stacked: Any
    ragged: Any  # if it is, the rows of its block


class Outputs(NamedTuple):
    """Of a job. In the specialised form, each has buffers for one strip."""

    matrices: Any
    group: Any
    memory: Any = None
    start: Any = None  # where a consumer's buffers begin, in bytes
    ordinal: Any = None  # of the strip, in its tile
    FORM: Any = None


@gluon.jit
def coordinates(matrix: Mapped, group: gl.tuple, row: gl.tensor, column: gl.tensor) -> gl.tuple:
    """Of a block. A ragged one is cut to its group by a window. Along the depth, the zeros then come first."""
    if matrix.stacked:
        at = column, row, group.number
    elif matrix.ragged:
        inside = gl.minimum(gl.maximum(group.end - row, 0), matrix.ragged)
        if matrix.transposed:
            at = column, inside - matrix.ragged, row
        else:
            at = column, matrix.ragged - inside, row + inside
    else:
        at = column, row  # type: ignore[assignment]
    return at


@gluon.constexpr_function
def _shared_layout(row_bytes: int, dtype: Any) -> Any:
    return gl.NVMMASharedLayout(min(row_bytes, 128), dtype.primitive_bitwidth)


@gluon.jit
def block_at(
    memory: gl.shared_memory_descriptor,
    offset: gl.tensor,
    ROWS: gl.constexpr,
    COLUMNS: gl.constexpr,
    DTYPE: gl.constexpr,
) -> gl.shared_memory_descriptor:
    """`offset` is in bytes, and a multiple of the block's."""
    ROW_BYTES: gl.constexpr = COLUMNS * DTYPE.primitive_bitwidth // 8
    COUNT: gl.constexpr = SHARED_BYTES // (ROWS * ROW_BYTES)
    if _REINTERPRET_IS_PUBLIC:
        blocks = memory.reinterpret(DTYPE, [COUNT, ROWS, COLUMNS], _shared_layout(ROW_BYTES, DTYPE))
    else:
        blocks = memory._reinterpret(DTYPE, [COUNT, ROWS, COLUMNS], _shared_layout(ROW_BYTES, DTYPE))
    return blocks.index(offset // (ROWS * ROW_BYTES))


@gluon.jit
def allocate() -> gl.shared_memory_descriptor:
    """All in one buffer, so that the address of each part is known. Should a Triton put it elsewhere, this stops."""
    memory = gl.allocate_shared_memory(gl.float16, [SHARED_BYTES // 8192, 64, 64], _shared_layout(128, gl.float16))
    block_at(memory, 0, 16, 32, gl.int32).store(gl.full((16, 32), _MARK, gl.int32, _along_rows(32, 4)))
    fence_async_shared()
    trap_unless_it_holds(dynamic_memory(), _MARK)  # The first thread wrote that word, so no barrier is needed.
    return memory


@gluon.jit
def _filled(outputs: Outputs, WHICH: gl.constexpr, parts: gl.tuple, PART: gl.constexpr) -> gl.tensor:
    """Write to the next buffer, once the store that last read it has. Returns its offset."""
    buffer = ((outputs.ordinal * len(outputs.matrices) + WHICH) * len(parts) + PART) & (outputs.FORM.buffers - 1)
    block = parts[PART]
    offset = outputs.start + buffer * block.shape[0] * outputs.FORM.buffer_bytes
    wait_for_stores(outputs.FORM.buffers - 1)
    tl.debug_barrier()
    block_at(outputs.memory, offset, block.shape[0], block.shape[1], block.dtype).store(block)
    return offset


@gluon.jit
def store_staged(
    outputs: Outputs, WHICH: gl.constexpr, row: gl.tensor, column: gl.tensor, parts: gl.tuple, add: "gl.tensor | None"
) -> None:
    """`parts` are a strip's, one for each buffer."""
    for i in gl.static_range(len(parts)):
        address = dynamic_memory() + _filled(outputs, WHICH, parts, i)
        fence_async_shared()
        tl.debug_barrier()
        target = tensor_map(outputs.matrices[WHICH].parameter, outputs.FORM)
        at = coordinates(outputs.matrices[WHICH], outputs.group, row, column + i * parts[i].shape[1])
        if add is None:
            store(target, at, address, True, False)
        else:
            store(target, at, address, add, True)
            store(target, at, address, not add, False)
        commit_stores()


@gluon.jit
def skip_buffers(COUNT: gl.constexpr) -> None:
    """Empty groups keep the count of groups that of the buffers."""
    for _ in gl.static_range(COUNT):
        commit_stores()


@gluon.constexpr_function
def _along_rows(columns: int, vector: int) -> Any:
    across = min(columns // vector, 32)
    return gl.BlockedLayout([1, vector], [32 // across, across], [4, 1], [1, 0])


@gluon.jit
def rearranged(outputs: Outputs, WHICH: gl.constexpr, parts: gl.tuple, VECTOR: gl.constexpr) -> gl.tuple:
    moved = ()
    for i in gl.static_range(len(parts)):
        offset, block = _filled(outputs, WHICH, parts, i), parts[i]
        skip_buffers(1)
        tl.debug_barrier()
        buffer = block_at(outputs.memory, offset, block.shape[0], block.shape[1], block.dtype)
        moved += (buffer.load(_along_rows(block.shape[1], VECTOR)),)  # type: ignore[assignment]
    return moved
