"""A plan's tensors are meta tensors, whose storage offset says which buffer they lie in, and where.

Planners take views of them as of any tensor. To run a step is to bind them to the buffers of one call.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.experimental.gluon.language import NVMMASharedLayout
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

ALIGNMENT = 16  # bytes. Neither TMA nor Triton's specialisation asks for more.
WINDOWED_BYTES = 128 << 10  # the least of a matrix that is loaded through a `Descriptor`'s window
_SPAN = 1 << 40  # elements that each buffer has room for. A meta tensor that is in none lies in the first such span.

Binder = Callable[[Sequence[Any]], Any]  # from a call's buffers to an argument


class Descriptor(NamedTuple):
    """A TMA descriptor of a matrix, or of a stack of them. A block's rows are swizzled over their whole length.

    With a `window` it has a further axis, which takes a block's height of rows from each row on, or from so many rows
    before. A block that overhangs its window is cut there, and so can end with any row. For what is cut, a load may
    touch the first 128 KiB instead, so only a store may have windows that start before the matrix.
    """

    matrix: Tensor
    block: tuple[int, int]
    window: int | None = None

    @property
    def rank(self) -> int:
        return self.matrix.ndim + (self.window is not None)


class _Pointer:
    """What a descriptor asks of its tensor."""

    def __init__(self, address: int, dtype: torch.dtype) -> None:
        self._address, self.dtype = address, dtype

    def data_ptr(self) -> int:
        return self._address


@functools.cache
def _address_space(dtype: torch.dtype) -> Tensor:
    return torch.empty(_SPAN << 12, dtype=dtype, device="meta")


def stand_in(buffer: int, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, past: int = 0) -> Tensor:
    """For a buffer that starts `past` bytes after an aligned address."""
    return _address_space(dtype).as_strided(shape, strides, (buffer + 1) * _SPAN + past // dtype.itemsize)


def place_of(tensor: Tensor) -> tuple[int, int]:
    """The buffer, and the bytes from the aligned address at or before its start."""
    span, offset = divmod(int(tensor.storage_offset()), _SPAN)
    if span == 0:
        raise ValueError("a step takes only views of the plan's buffers, and this tensor was computed from one")
    return span - 1, offset * tensor.itemsize


def as_it_is(tensor: Tensor) -> Binder:
    """For the compiler, which reads a dtype and an alignment."""
    return lambda buffers: tensor


def as_address(tensor: Tensor) -> Binder:
    at, offset = place_of(tensor)
    return lambda buffers: (buffers[at].data_ptr() & -ALIGNMENT) + offset


def as_view(tensor: Tensor) -> Binder:
    (at, offset), shape, strides = place_of(tensor), tensor.shape, tensor.stride()

    def bind(buffers: Sequence[Tensor]) -> Tensor:
        buffer = buffers[at]
        start = buffer.storage_offset() + (offset - buffer.data_ptr() % ALIGNMENT) // buffer.itemsize
        return buffer.as_strided(shape, strides, start)

    return bind


def _descriptor_binder(descriptor: Descriptor, leaf: Callable[[Tensor], Binder]) -> Binder:
    (matrix, block, window), base, rank = descriptor, leaf(descriptor.matrix), descriptor.rank
    dtype, layout = matrix.dtype, NVMMASharedLayout(block[1] * matrix.itemsize, 8 * matrix.itemsize, rank)
    shape, strides, before = list(matrix.shape), list(matrix.stride()), 0
    if window is not None:
        shape[:1], strides[:1], before = [shape[0] + 1, block[0]], strides[:1] * 2, window * strides[0] * dtype.itemsize
    fields = vars(TensorDescriptor(matrix, shape, strides, [1] * (rank - 2) + list(block), layout))

    def bind(buffers: Sequence[Tensor]) -> TensorDescriptor:
        bound = object.__new__(TensorDescriptor)  # Its checks have passed once, and cost as much as a launch.
        vars(bound).update(
            fields, base=_Pointer(base(buffers) - before, dtype) if leaf is as_address else base(buffers)
        )
        return bound

    return bind


def binder(arguments: tuple[Any, ...], leaf: Callable[[Tensor], Binder]) -> Binder:
    """Each call gets arguments of its own, so that threads can share a plan."""
    kind, parts = type(arguments), []
    for at, argument in enumerate(arguments):
        if isinstance(argument, Tensor):
            parts.append((at, leaf(argument)))
        elif isinstance(argument, Descriptor):
            parts.append((at, _descriptor_binder(argument, leaf)))
        elif isinstance(argument, tuple) and _has_tensors(argument):
            parts.append((at, binder(argument, leaf)))

    def bind(buffers: Sequence[Tensor]) -> tuple[Any, ...]:
        bound = list(arguments)
        for at, part in parts:
            bound[at] = part(buffers)
        return tuple.__new__(kind, bound)

    return bind


def _has_tensors(argument: object) -> bool:
    return any(map(_has_tensors, argument)) if isinstance(argument, tuple) else isinstance(argument, Tensor)
