"""Whether replacing a match keeps the program's meaning. These rules hold for every family."""

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .. import _private
from ..kernels.launch import devices
from ..patterns.core.calls import Call, call_of, opaque
from ..patterns.core.candidate import Match
from ..patterns.core.graph import HOLDER, is_held, storage_of, value
from .in_place import Writes
from .record import tensors_in
from .trace import Shadow, example_of, name_of


def _tensor_objection(match: Match) -> str | None:
    for tensor in tensors_in([value(node) for node in (*match.inputs, *match.region.nodes)]):
        if not _private.is_plain(_private.local_part(tensor) if match.takes_dtensors else tensor):
            kind = type(tensor).__name__ if tensor.layout == torch.strided else str(tensor.layout)
            return f"only plain dense tensors are supported, not {kind}"
        if tensor.device.type not in devices.DEVICE_TYPES:
            return f"device {tensor.device.type} is left to stock Inductor"
        if (tensor.is_floating_point() or tensor.is_complex()) and tensor.dtype not in devices.DTYPES:
            return f"{tensor.dtype} is left to stock Inductor"
        if statically_known_true(tensor.numel() == 0):
            return "a tensor is empty"
    if not value(match.output).is_floating_point():
        return f"{value(match.output).dtype} is left to stock Inductor"
    if len({value(node).device for node in (*match.inputs, match.output)}) > 1:
        return "the tensors are on several devices"
    return None


def place_of(match: Match, shadow: Shadow) -> Call:
    """The call that a replacement goes before: its first output's, or the start of a `no_grad` block around that."""
    position = min(call_of(node).position for node in match.outputs)
    while match.follows_grad_mode and match.needs_grad and position and not shadow.calls[position].modes.grad:
        position -= 1
    return shadow.calls[position]


def _mutation_objection(match: Match, shadow: Shadow, calls: list[Call]) -> str | None:
    """The fused op reads its inputs at its own place, and again in the backward."""
    last, absorbed = calls[-1].position, Writes(match, shadow)
    if reason := absorbed.objection():
        return reason
    read = {storage_of(value(node)): value(node) for node in match.inputs}
    first_use: dict[int | None, int] = {None: calls[0].position}
    for call in calls:
        for tensor in tensors_in([example_of(node) for node in (call.node, *call.node.all_input_nodes)]):
            first_use.setdefault(storage_of(tensor), call.position)
    place = place_of(match, shadow).position
    for storage in read:
        first_use[storage] = min(first_use.get(storage, last), place)
    results, dropped = {call_of(node) for node in match.outputs}, set(absorbed.calls)
    for storage, first in first_use.items():
        writers = [writer for writer in shadow.writers.get(storage, []) if writer not in dropped]
        exposed = any(writer.node.target is _private.GET_DATA for writer in writers)
        for writer in writers:
            certain = storage in writer.writes
            traced = certain and bool(writer.aten) and writer.aten[-1].target is not opaque and not writer.unseen
            if first <= writer.position <= last and (not traced or storage in read or writer in results):
                return f"`{name_of(writer.node)}` {'writes' if certain else 'may write'} in place within the pattern"
            if writer.position > last and match.needs_grad and certain and exposed:
                return f"`{name_of(writer.node)}` may change, through `.data`, a value that eager's backward reads"
            saved = match.needs_grad and storage in read and storage not in absorbed.storages  # It gets a copy.
            if writer.position > last and saved and (certain or _private.was_ever_written(read[storage])):
                return f"`{name_of(writer.node)}` later overwrites an input that the fused backward would need"
    return None


def _observer(match: Match) -> fx.Node | None:
    """An unknown user of an intermediate, which could be a hook that expects the whole gradient to pass through it."""
    differentiable = (node for node in match.region.nodes if is_held(node) and value(node).requires_grad)
    users = (user for node in differentiable if node not in match.outputs for user in node.users)
    return next((user for user in users if user.target is opaque), None)


def objection(match: Match, shadow: Shadow) -> str | None:
    """Why `match` must not be replaced, or None."""
    if reason := _tensor_objection(match):
        return reason
    for node in (*match.outputs, *match.inputs):
        if HOLDER not in node.meta:
            return f"the pattern is only a part of what `{name_of(call_of(node).node)}` computes"
    calls = sorted({call_of(node) for node in match.region.nodes}, key=lambda call: call.position)
    if not match.follows_grad_mode and len({call.modes.grad for call in calls}) > 1:
        return "the grad mode changes within the pattern"
    for call in shadow.calls[calls[0].position : calls[-1].position]:
        if call.barrier:
            return f"`{name_of(call.node)}` changes global state within the pattern"
    if reason := _mutation_objection(match, shadow, calls):
        return reason
    if observer := _observer(match):
        return f"an intermediate goes to `{name_of(call_of(observer).node)}`, which may watch its gradient"
    return None
