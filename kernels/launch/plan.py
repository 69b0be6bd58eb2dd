"""What an op allocates and launches, as data. One plan is run, compiled ahead of its first run, and costed.

A loss is dozens of launches, and working them out can take the host longer than the GPU needs to run them. Yet all
that changes between calls with the same sizes is where the tensors lie.
"""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..sizes import round_up
from . import devices
from .arguments import ALIGNMENT, place_of, stand_in
from .devices import Device
from .steps import Call, Launch

REMEMBERED = 1024  # plans
BINDINGS = 1024  # of a plan to addresses: several for each layer of a deep model

Tensors = Sequence[Tensor | None]


class Buffer(NamedTuple):
    """A contiguous tensor to allocate."""

    shape: Sequence[Any]
    dtype: torch.dtype


class TensorMeta(NamedTuple):
    shape: Sequence[int]
    strides: Sequence[int]
    dtype: torch.dtype
    device: torch.device
    misalignment: int  # bytes


def _is_like(tensor: Tensor, shape: Sequence[int], dtype: torch.dtype) -> bool:
    is_dense = tensor.is_contiguous() and tensor.storage_offset() == tensor.data_ptr() % ALIGNMENT == 0
    return is_dense and tensor.shape == tuple(shape) and tensor.dtype == dtype


_bound: dict[tuple[Any, ...], list[Any]] = {}  # a plan's launches, by its first step and its buffers' addresses


class Plan(NamedTuple):
    device: Device
    buffers: dict[int, Buffer]  # by their numbers, which follow the inputs'
    steps: list[Call | Launch]
    results: list[int | None]

    @property
    def launches(self) -> list[Launch]:
        return [step for step in self.steps if isinstance(step, Launch)]

    @property
    def workspace_bytes(self) -> int:
        """Of all buffers but the results."""
        temporaries = (buffer for number, buffer in self.buffers.items() if number not in self.results)
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in temporaries)

    def precompile(self) -> list[Any]:
        with torch.cuda.device(self.device.ordinal):
            return [launch.compile() for launch in self.launches]

    def _launches_for(self, buffers: Sequence[Any]) -> list[Any]:
        """A training step repeats its addresses. None stands for a step that would hold on to its tensors."""
        key = (*self.steps[:1], *[0 if buffer is None else buffer.data_ptr() for buffer in buffers])
        if (launches := _bound.get(key)) is None:
            launches = [
                it.bound(buffers) if type(it) is Launch and not devices.INTERPRETED else None for it in self.steps
            ]
            if len(_bound) >= BINDINGS:
                _bound.clear()
            _bound[key] = launches
        return launches

    def run(self, inputs: Sequence[Any], out: Tensor | None = None) -> list[Tensor | None]:
        """The first result goes to `out`, if that is just what would be allocated for it."""
        device, buffers, reused = inputs[0].device, list(inputs), None
        if out is not None and (first := self.results[0]) is not None and _is_like(out, *self.buffers[first]):
            reused = first
        for number, (shape, dtype) in self.buffers.items():
            buffers.append(out if number == reused else torch.empty(shape, dtype=dtype, device=device))
        with torch.cuda.device(self.device.ordinal):
            for step, launch in zip(self.steps, self._launches_for(buffers), strict=True):
                (launch or step.bound(buffers))()
        return [None if number is None else buffers[number] for number in self.results]


class PlanBuilder:
    """What a planner writes to. It sees meta tensors only, so nothing in a plan depends on values or addresses."""

    def __init__(self, device: Device, inputs: Sequence[TensorMeta | None]) -> None:
        self.device, self.inputs = device, inputs
        self.buffers: dict[int, Buffer] = {}
        self.steps: list[Call | Launch] = []

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        number = len(self.inputs) + len(self.buffers)
        self.buffers[number] = Buffer(shape, dtype)
        return stand_in(number, shape, [math.prod(shape[dim + 1 :]) for dim in range(len(shape))], dtype)

    def padded(self, rows: int, columns: int, dtype: torch.dtype, unit: int) -> Tensor:
        """A matrix whose rows start at multiples of `unit` entries."""
        return self.empty((rows, round_up(columns, unit)), dtype)[:, :columns]

    def allocate(self, buffers: Sequence[Buffer | None]) -> tuple[Any, ...]:
        return tuple(None if buffer is None else self.empty(*buffer) for buffer in buffers)

    def call(self, function: Callable[..., object], *arguments: Any) -> None:
        self.steps.append(Call(function, arguments))

    def launch(self, kernel: Any, programs: int, *arguments: Any, **named: Any) -> None:
        """What is not a parameter of the kernel is an option of the compiler, but for the size of a `cluster`."""
        rest = [named.pop(name) for name in kernel.arg_names[len(arguments) :]]
        cluster = named.pop("cluster", 1)
        if programs:
            self.steps.append(Launch(kernel, programs, (*arguments, *rest), named, cluster))

    def zero(self, *tensors: Tensor | None) -> None:
        for tensor in tensors:
            if tensor is not None:
                self.call(Tensor.zero_, tensor)

    def copy(self, tensor: Tensor) -> Tensor:
        self.call(Tensor.copy_, result := self.empty(tensor.shape, tensor.dtype), tensor)
        return result

    def contiguous(self, tensor: Any) -> Any:
        return tensor if tensor is None or tensor.is_contiguous() else self.copy(tensor)

    def reshape(self, tensor: Tensor, *shape: int) -> Tensor:
        try:
            return tensor.view(shape)
        except RuntimeError:
            return self.copy(tensor).view(shape)


Planner = Callable[..., Tensors]  # takes a builder, the tensors and constants, and returns buffers that it allocated


@functools.lru_cache(REMEMBERED)
def make_plan(planner: Planner, device: Device, inputs: tuple[Any, ...], *constants: Hashable) -> Plan:
    """Each of `inputs` is None, or has the fields of a `TensorMeta`."""
    plan = PlanBuilder(device, [given and TensorMeta(*given) for given in inputs])
    tensors = [
        meta and stand_in(at, meta.shape, meta.strides, meta.dtype, meta.misalignment)
        for at, meta in enumerate(plan.inputs)
    ]
    results = [None if result is None else place_of(result)[0] for result in planner(plan, tensors, *constants)]
    return Plan(device, plan.buffers, plan.steps, results)


def plan_for(planner: Planner, inputs: Sequence[Any], *constants: Hashable) -> Plan:
    """The first of `inputs` is a tensor. Others may be None."""
    metas = [None if t is None else (t.shape, t.stride(), t.dtype, t.device, t.data_ptr() % ALIGNMENT) for t in inputs]
    return make_plan(planner, devices.describe(inputs[0].device), tuple(metas), *constants)
