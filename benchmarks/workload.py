"""What a benchmark case consists of."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

Function = Callable[..., Any]  # returns a tensor, or a tuple whose first tensor is the result


@dataclass
class Workload:
    plain: Function  # as a user would write it
    inputs: Sequence[Tensor]
    upstream: Tensor | None = None  # the output's gradient; None for a scalar loss
    peers: dict[str, Function] = field(default_factory=dict)  # the same function, from another library
    floor: Callable[[bool], object] | None = None  # the GEMMs or copies that no implementation can avoid, given `train`
    exact: Callable[[bool], list[Tensor]] | None = None  # where `plain` in float64 would not fit in memory
    parameters: Sequence[Tensor] = ()  # leaves that are not among the inputs
    settings: Sequence[str] = ()  # which of `measure.SETTINGS` make a difference here
    autocast: bool = False
    lengths: Sequence[int] = ()  # if given, a step is a batch of each, and the sizes are left to become dynamic
    outside: Function | None = None  # a loss of the result and the inputs, which runs in eager after any contender

    @property
    def leaves(self) -> list[Tensor]:
        return [tensor for tensor in (*self.inputs, *self.parameters) if tensor.requires_grad]

    def run(self, fn: Function, train: bool) -> list[Tensor]:
        """The output, and in training the gradients."""
        *earlier, last = [[it[:, :length].contiguous() for it in self.inputs] for length in self.lengths] or [
            self.inputs
        ]
        for inputs in earlier:
            self._run(fn, inputs, train)
        return self._run(fn, last, train)

    def _run(self, fn: Function, inputs: Sequence[Tensor], train: bool) -> list[Tensor]:
        mixed = torch.autocast(inputs[0].device.type, torch.bfloat16) if self.autocast else contextlib.nullcontext()
        with torch.set_grad_enabled(train), mixed:
            out = fn(*inputs) if self.outside is None else self.outside(fn(*inputs), *inputs)
        out = out[0] if isinstance(out, tuple) else out
        return [out.detach(), *(torch.autograd.grad(out, self.leaves, self.upstream) if train else ())]

    def reference(self, train: bool) -> list[Tensor]:
        if self.exact is not None:
            return self.exact(train)
        upstream = None if self.upstream is None else self.upstream.double()
        return Workload(self.plain, list(map(widened, self.inputs)), upstream).run(self.plain, train)


def widened(tensor: Tensor) -> Tensor:
    return tensor.detach().double().requires_grad_(tensor.requires_grad) if tensor.is_floating_point() else tensor


def total(parts: Iterable[list[Tensor]]) -> list[Tensor]:
    """Add up the results of several parts of a batch, holding one part at a time."""
    remaining = iter(parts)
    sums = next(remaining)
    for part in remaining:
        sums = [a + b for a, b in zip(sums, part, strict=True)]
    return sums


def normal(*shape: int, std: float = 1.0, dtype: torch.dtype = torch.bfloat16, grad: bool = True) -> Tensor:
    return torch.empty(shape, dtype=dtype).normal_(std=std).requires_grad_(grad)


def unpadded(sequences: int, length: int) -> Tensor:
    """A mask for sequences that have from all down to a quarter of the length."""
    return torch.arange(length) < torch.linspace(length, length // 4, sequences)[:, None]


def installed(module: str) -> bool:
    return torch.cuda.is_available() and find_spec(module) is not None
