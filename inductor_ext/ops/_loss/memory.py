"""The memory behind stand-ins, which is filled when an op first needs it."""

import weakref
from collections.abc import Callable, Sequence

import torch
from torch import Tensor


class Pending:
    """A tensor that is computed at most once, from others such."""

    def __init__(self, compute: Callable[..., Tensor], inputs: Sequence["Pending"] = ()) -> None:
        self._value: Tensor | Callable[..., Tensor] = compute
        self._inputs = inputs
        self._readers: weakref.WeakSet[Pending] = weakref.WeakSet()
        for given in inputs:
            given._readers.add(self)

    @property
    def is_computed(self) -> bool:
        return isinstance(self._value, Tensor)

    def read(self) -> Tensor:
        if not isinstance(self._value, Tensor):
            with torch.inference_mode(False), torch.no_grad():
                self._value, self._inputs = self._value(*(given.read() for given in self._inputs)), ()
        return self._value

    def write(self) -> Tensor:
        """For a caller who may. Those that wait for the present values take them first."""
        for reader in list(self._readers):
            reader.read()
        return self.read()


class Memory:
    """Stand-ins that are views of each other share one."""

    def __init__(self, content: Pending) -> None:
        self.content = content
        self.edits = 0
        self.is_lost = False  # whether compiled code has edited a copy in its place


def placed(values: Tensor, layout: Tensor) -> Tensor:
    """The view of a memory's values that has this meta tensor's sizes, strides and offset."""
    return values.as_strided(layout.shape, layout.stride(), layout.storage_offset())


def laid_out(values: Tensor, layout: Tensor) -> Tensor:
    """A fresh result, as the memory that `layout` covers."""
    if values.stride() == layout.stride() and not values.storage_offset():
        return values
    return torch.empty_strided(layout.shape, layout.stride(), dtype=layout.dtype, device=values.device).copy_(values)
