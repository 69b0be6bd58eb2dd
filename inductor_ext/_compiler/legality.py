"""Whether replacing a candidate keeps the program's meaning. These rules hold for every family."""

from collections.abc import Iterable

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .. import _private
from ..kernels.launch import devices
from ..patterns.core.calls import Call, call_of, name_of, opaque
from ..patterns.core.candidate import Candidate
from ..patterns.core.graph import DYNAMO_NODE, fake, is_visible, storage_of
from .in_place import Writes
from .record import tensors_in
from .trace import Trace, example_of


def _tensor_reason(candidate: Candidate) -> str | None:
    def bound(nodes: Iterable[fx.Node]) -> list[Tensor]:
        return [it for it in tensors_in([fake(node) for node in nodes]) if it.ndim or not candidate.takes_any_scalars]

    for tensor in bound([*candidate.inputs, *candidate.region.nodes]):
        if not _private.is_plain(_private.local_part(tensor) if candidate.takes_dtensors else tensor):
            kind = type(tensor).__name__ if tensor.layout == torch.strided else str(tensor.layout)
            return f"only plain dense tensors are supported, not {kind}"
        if tensor.device.type not in (*devices.DEVICE_TYPES, "meta"):
            return f"device {tensor.device.type} is left to stock Inductor"
        if (tensor.is_floating_point() or tensor.is_complex()) and tensor.dtype not in devices.DTYPES:
            return f"{tensor.dtype} is left to stock Inductor"
        if statically_known_true(tensor.numel() == 0):
            return "a tensor is empty"
    if not fake(candidate.output).is_floating_point():
        return f"{fake(candidate.output).dtype} is left to stock Inductor"
    if len({tensor.device for tensor in bound([*candidate.inputs, candidate.output])}) > 1:
        return "the tensors are on several devices"
    return None


def place_of(candidate: Candidate, trace: Trace) -> Call:
    """The call that a replacement goes before: that of its place, or the start of a `no_grad` block around that."""
    position = call_of(candidate.place).position
    while candidate.follows_grad_mode and candidate.needs_grad and position and not trace.calls[position].modes.grad:
        position -= 1
    return trace.calls[position]


def _mutation_reason(candidate: Candidate, trace: Trace, calls: list[Call]) -> str | None:
    """The fused op reads its inputs at its own place, and again in the backward."""
    last, absorbed = calls[-1].position, Writes(candidate, trace)
    if reason := absorbed.why_illegal():
        return reason
    read = {storage_of(fake(node)): fake(node) for node in candidate.inputs}
    first_use: dict[int | None, int] = {None: calls[0].position}
    for call in calls:
        for tensor in tensors_in([example_of(node) for node in (call.node, *call.node.all_input_nodes)]):
            first_use.setdefault(storage_of(tensor), call.position)
    place = place_of(candidate, trace).position
    for storage in read:
        first_use[storage] = min(first_use.get(storage, last), place)
    results, dropped = {call_of(node) for node in candidate.outputs}, set(absorbed.calls)
    for storage, first in first_use.items():
        writers = [writer for writer in trace.writers.get(storage, []) if writer not in dropped]
        exposed = any(writer.node.target is _private.GET_DATA for writer in writers)
        for writer in writers:
            certain = storage in writer.writes
            traced = certain and bool(writer.aten) and writer.aten[-1].target is not opaque and not writer.unseen
            if first <= writer.position <= last and (not traced or storage in read or writer in results):
                return f"`{name_of(writer.node)}` {'writes' if certain else 'may write'} in place within the pattern"
            if writer.position > last and candidate.needs_grad and certain and exposed:
                return f"`{name_of(writer.node)}` may change, through `.data`, a value that eager's backward reads"
            saved = candidate.needs_grad and storage in read and storage not in absorbed.storages  # It gets a copy.
            if writer.position > last and saved and (certain or _private.was_ever_written(read[storage])):
                return f"`{name_of(writer.node)}` later overwrites an input that the fused backward would need"
    return None


def _recomputation_reason(candidate: Candidate, trace: Trace) -> str | None:
    """Nothing notices a write through `.data` to what a checkpoint reads again."""
    while trace.outer is not None and candidate.needs_grad:
        trace, call = trace.outer
        for writer in (it for node in candidate.inputs for it in trace.writers.get(storage_of(fake(node)), [])):
            if writer.node.target is _private.GET_DATA and writer.position > call.position:
                return "`.data` may change an input of the checkpoint before it is computed again"
    return None


def _observer(candidate: Candidate) -> fx.Node | None:
    """An unknown user of an intermediate, which could be a hook that expects the whole gradient to pass through it."""
    differentiable = (node for node in candidate.region.nodes if is_visible(node) and fake(node).requires_grad)
    users = (user for node in differentiable if node not in candidate.outputs for user in node.users)
    return next((user for user in users if user.target is opaque), None)


def why_illegal(candidate: Candidate, trace: Trace) -> str | None:
    """Why `candidate` must not be replaced, or None."""
    if reason := _tensor_reason(candidate):
        return reason
    for node in (*candidate.outputs, *candidate.inputs):
        if DYNAMO_NODE not in node.meta:
            return f"the pattern is only a part of what `{name_of(call_of(node).node)}` computes"
    calls = sorted({call_of(node) for node in candidate.region.nodes}, key=lambda call: call.position)
    if not candidate.follows_grad_mode and len({call.modes.grad for call in calls}) > 1:
        return "the grad mode changes within the pattern"
    for call in trace.calls[calls[0].position : calls[-1].position]:
        if call.barrier:
            return f"`{name_of(call.node)}` changes global state within the pattern"
    if reason := _mutation_reason(candidate, trace, calls) or _recomputation_reason(candidate, trace):
        return reason
    if observer := _observer(candidate):
        return f"an intermediate goes to `{name_of(call_of(observer).node)}`, which may watch its gradient"
    return None
