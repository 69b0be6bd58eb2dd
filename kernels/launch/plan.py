"""Repeat a launcher's allocations and launches without running its Python.

A loss is dozens of launches. Planning them, and Triton's look at every argument, can take the host longer than the GPU
needs to run them. Yet all that changes between calls with the same sizes is where the tensors lie.
"""

import copy
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
import triton
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from . import relaunch

REMEMBERED = 64  # signatures
_INTERPRETED = triton.knobs.runtime.interpret

Tensors = Sequence[Tensor | None]


def _public_empty(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="cuda")


# Allocates on the current GPU. Once Inductor is loaded, its own, which skips the dispatcher, can take this place.
empty: Callable[..., Tensor] = _public_empty


class _Address:
    """Stands for a tensor in a launch: Triton's launcher asks only for `data_ptr`."""

    def __init__(self, bases: list[int], buffer: int, offset: int, dtype: torch.dtype) -> None:
        self._bases, self._buffer, self._offset, self.dtype = bases, buffer, offset, dtype

    def data_ptr(self) -> int:
        return self._bases[self._buffer] + self._offset


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def span(descriptor: TensorDescriptor, other: Tensor | _Address) -> None:
    """Make a descriptor's first stride the distance from its base to `other`, wherever the two lie in a replay."""
    descriptor.spans_to = other
    descriptor.strides[0] = (other.data_ptr() - descriptor.base.data_ptr()) // other.dtype.itemsize


class _Tape:
    """Its buffers are the inputs and then the allocations."""

    def __init__(self, inputs: Tensors) -> None:
        self._held = [tensor for tensor in inputs if tensor is not None]  # only while recording
        self._bases = [tensor.data_ptr() for tensor in self._held]
        self._allocations: list[tuple[bool, tuple[Any, ...]]] = []
        self._launches: list[relaunch.Launch] = []
        self._spans: list[TensorDescriptor] = []
        self._results: list[int | None] = []
        self._lock = threading.Lock()
        self._interrupted = False  # while some launches still have the old addresses
        self.faithful = True

    def _buffer_of(self, tensor: Tensor) -> int:
        found = [at for at, buffer in enumerate(self._held) if buffer is tensor]
        found = found or [at for at, buffer in enumerate(self._held) if _storage(buffer) == _storage(tensor)]
        self.faithful &= len(found) == 1  # Inputs that share memory now may not the next time.
        return found[0] if found else 0

    def _relative(self, argument: Any) -> Any:
        if isinstance(argument, Tensor):
            buffer = self._buffer_of(argument)
            return _Address(self._bases, buffer, argument.data_ptr() - self._bases[buffer], argument.dtype)
        if isinstance(argument, TensorDescriptor):
            argument = copy.copy(argument)
            argument.base = self._relative(argument.base)
            if hasattr(argument, "spans_to"):
                argument.spans_to = self._relative(argument.spans_to)
                self._spans.append(argument)
        return tuple(map(self._relative, argument)) if isinstance(argument, tuple) else argument

    def allocated(self, zeroed: bool, tensor: Tensor) -> None:
        self._allocations.append((zeroed, (tuple(tensor.shape), tensor.stride(), tensor.dtype)))
        self._held.append(tensor)
        self._bases.append(tensor.data_ptr())

    def launched(self, kernel: Any, programs: int, arguments: Sequence[Any]) -> None:
        self._launches.append(relaunch.prepare(kernel, programs, list(map(self._relative, arguments))))

    def finish(self, results: Tensors) -> None:
        self._results = [None if tensor is None else self._buffer_of(tensor) for tensor in results]
        self._held.clear()

    def replay(self, inputs: Tensors, device: torch.device) -> Tensors:
        if torch.cuda.current_device() != device.index:
            with torch.cuda.device(device):
                return self.replay(inputs, device)
        buffers = [tensor for tensor in inputs if tensor is not None]
        buffers += [empty(*layout).zero_() if zeroed else empty(*layout) for zeroed, layout in self._allocations]
        bases = list(map(Tensor.data_ptr, buffers))
        stream = triton.runtime.driver.active.get_current_stream(device.index)
        with self._lock:
            if moved := bases != self._bases or self._interrupted:
                self._interrupted, self._bases[:] = True, bases
                for descriptor in self._spans:
                    span(descriptor, descriptor.spans_to)
            for launch in self._launches:
                if moved:
                    launch.follow()
                launch(stream)
            self._interrupted = False
        return [None if at is None else buffers[at] for at in self._results]


recording: ContextVar[_Tape | None] = ContextVar("recording", default=None)
_tapes: OrderedDict[Hashable, _Tape | None] = OrderedDict()


def allocate(like: Tensor, shape: Sequence[int], dtype: torch.dtype, zeroed: bool = False) -> Tensor:
    make = torch.zeros if zeroed else torch.empty
    tensor = make(shape, dtype=dtype, device=like.device)
    if (tape := recording.get()) is not None:
        tape.allocated(zeroed, tensor)
    return tensor


def spoil() -> None:
    """Say that the running launcher does something besides `allocate`, `runtime.launch` and taking views."""
    if (tape := recording.get()) is not None:
        tape.faithful = False


def run(launcher: Callable[[], Tensors], constants: Hashable, inputs: Tensors, device: torch.device) -> Tensors:
    """`launcher` must depend on `constants` and the inputs' layouts alone, and return tensors that it allocates.

    A replay skips the launcher's checks too, which is safe where they depend on no more than that.
    """
    if _INTERPRETED or device.type != "cuda":
        return launcher()
    layouts = [None if t is None else (t.shape, t.stride(), t.dtype, t.device, t.data_ptr() % 16) for t in inputs]
    key = constants, *layouts
    if (tape := _tapes.get(key)) is not None:
        _tapes.move_to_end(key)
        return tape.replay(inputs, device) if tape.faithful else launcher()
    if key not in _tapes:  # Recording waits for a second call, as sizes may never recur.
        _tapes[key] = None
        if len(_tapes) > REMEMBERED:
            _tapes.popitem(last=False)
        return launcher()
    token = recording.set(tape := _Tape(inputs))
    try:
        results = launcher()
    finally:
        recording.reset(token)
    tape.finish(results)
    _tapes[key] = tape
    return results
