"""Record the ATen ops behind one Python-level call, by running it on fake tensors."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from .. import _private
from ..patterns.core.graph import aten, storage_of

_SPLITS = (aten.split.Tensor, aten.split_with_sizes.default, aten.unbind.int)


@dataclass(frozen=True)
class Slot:
    """A tensor in a recording. The call's inputs take the first slots."""

    number: int


@dataclass(frozen=True)
class Op:
    """An ATen call with every default filled in. An in-place op is recorded as its functional twin."""

    target: _private.OpOverload
    args: Any
    kwargs: Any
    results: dict[int | None, tuple[Slot, Tensor]]  # by position, or under None for a lone tensor


@dataclass
class Recording:
    ops: list[Op] = field(default_factory=list)
    result: Any = None  # with a Slot for each tensor
    written: set[int] = field(default_factory=set)  # inputs whose memory changes
    renamed: dict[int, Slot] = field(default_factory=dict)  # inputs that now hold the result of an in-place op
    faithful: bool = True  # False if `ops` is not the whole story of the result


def tensors_in(value: object) -> list[Tensor]:
    found: list[Tensor] = []
    map_aggregate(value, lambda leaf: found.append(leaf) if isinstance(leaf, Tensor) else None)  # type: ignore[type-var]
    return found


def stand_in(example: Any) -> Any:
    """An example value without its autograd history, which describes the end of the graph and not this point in it."""
    return example.detach().requires_grad_(example.requires_grad) if isinstance(example, Tensor) else example


def _functional_twin(op: _private.OpOverload) -> _private.OpOverload:
    namespace, name, overload = str(op).split(".")
    packet = getattr(torch.ops.aten, name[:-1], None) if namespace == "aten" and name.endswith("_") else None
    twin: _private.OpOverload = getattr(packet, overload, op)
    return twin


def bind(op: _private.OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return {
        parameter.name: args[at] if at < len(args) else kwargs.get(parameter.name, parameter.default_value)
        for at, parameter in enumerate(_private.schema(op).arguments)
    }


def _as_slices(op: Op, dim: int) -> Iterator[Op]:
    """Each part of a `chunk`, `split` or `unbind` is the same view as a slice or an index gives."""
    whole, start = op.args[0], 0
    for at, (slot, part) in op.results.items():
        if op.target is aten.unbind.int:
            yield Op(aten.select.int, (whole, dim, at), {}, {None: (slot, part)})
        else:
            yield Op(
                aten.slice.Tensor, (whole, dim, start, start := start + part.shape[dim], 1), {}, {None: (slot, part)}
            )


def _binary_cross_entropy(
    logits: Tensor, target: Tensor, weight: Tensor | None = None, pos_weight: Tensor | None = None, reduction: int = 1
) -> Tensor:
    """ATen has it as one op. Patterns need its pointwise steps apart from its reduction."""
    log_p = aten.log_sigmoid_forward(logits)[0]
    losses: Tensor = (1 - target) * logits - (log_p if pos_weight is None else log_p * ((pos_weight - 1) * target + 1))
    losses = losses if weight is None else losses * weight
    return losses if reduction == 0 else losses.mean() if reduction == 1 else losses.sum()


def rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """On a GPU, ATen has it as one op. The result is not yet rounded."""
    x = input.to(torch.promote_types(input.dtype, torch.float32))
    squares = x.pow(2).mean(list(range(-len(normalized_shape), 0)), keepdim=True)
    x = x * (squares + (torch.finfo(x.dtype).eps if eps is None else eps)).rsqrt()
    return x if weight is None else x * weight


class _Recorder(_private.TorchDispatchMode):
    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.recording = Recording()
        self._inputs = inputs
        self._tensors = list(inputs)  # by slot; keeps them alive, and so their ids unique
        self._slots = {id(tensor): Slot(number) for number, tensor in enumerate(inputs)}

    def slots(self, value: Any) -> Any:
        def slot(leaf: Any) -> Any:
            if isinstance(leaf, Tensor) and id(leaf) not in self._slots:
                self.recording.faithful = False
            return self._slots.get(id(leaf)) if isinstance(leaf, Tensor) else leaf

        return map_aggregate(value, slot)

    def _note_write(self, tensor: Tensor) -> None:
        storage = storage_of(tensor)
        hit = {number for number, given in enumerate(self._inputs) if storage_of(given) == storage}
        self.recording.written |= hit
        if not hit and any(other is not tensor and storage_of(other) == storage for other in self._tensors):
            self.recording.faithful = False  # A temporary changes behind the back of another view.

    def _new_slot(self, tensor: Tensor) -> tuple[Slot, Tensor]:
        slot = self._slots[id(tensor)] = Slot(len(self._tensors))
        self._tensors.append(tensor)
        self.recording.renamed.update({number: slot for number, given in enumerate(self._inputs) if given is tensor})
        return slot, tensor

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(tensor.is_meta for tensor in self._inputs) and (kernel := _private.composite_kernel(func)):
            with self:  # On the meta device some arrive whole that a GPU takes apart.
                return kernel(*args, **(kwargs or {}))
        if func is aten.binary_cross_entropy_with_logits.default:
            with self:
                return _binary_cross_entropy(*args, **(kwargs or {}))
        result = returned = func(*args, **(kwargs or {}))
        if func is aten.log_sigmoid_forward.default:  # Its second result is scratch memory.
            func, result = aten.log_sigmoid.default, result[0]
        bound = bind(func, args, kwargs or {})
        for name in _private.written_arguments(func):
            for tensor in tensors_in(bound[name]):
                self._note_write(tensor)
        if tensors_in(result):
            parameters = _private.schema(func).arguments
            positional = self.slots(tuple(bound[p.name] for p in parameters if not p.kwarg_only))
            keywords = self.slots({p.name: bound[p.name] for p in parameters if p.kwarg_only})
            parts: Any = [(None, result)] if isinstance(result, Tensor) else enumerate(result)
            results = {at: self._new_slot(part) for at, part in parts if isinstance(part, Tensor)}
            op = Op(_functional_twin(func), positional, keywords, results)
            self.recording.ops += _as_slices(op, bound["dim"]) if func in _SPLITS else [op]
        elif _private.written_arguments(func):
            self.recording.faithful = False  # No op would show that it uses its arguments.
        return returned


def record(call: Callable[[list[Tensor]], Any], inputs: Sequence[Tensor], autocast: Mapping[str, Any]) -> Recording:
    """Run `call` on stand-ins for `inputs`. `autocast` gives each device type's dtype, or None where it is off."""
    with _private.faking(inputs[0]), torch.inference_mode(False), torch.no_grad(), contextlib.ExitStack() as stack:
        # `matmul` chooses its decomposition by `requires_grad`, so that is kept although no gradient is taken.
        stand_ins = [stand_in(tensor) for tensor in inputs]
        for device_type, dtype in autocast.items():
            if dtype is not None or torch.is_autocast_enabled(device_type):
                stack.enter_context(torch.autocast(device_type, dtype, enabled=dtype is not None, cache_enabled=False))
        recorder = _Recorder(stand_ins)
        with recorder:
            result = call(stand_ins)
    recorder.recording.result = recorder.slots(result)
    return recorder.recording
