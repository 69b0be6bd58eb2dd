"""A throwaway ATen graph beside a Dynamo graph. Patterns match on it; edits go to the Dynamo graph.

In ATen, Python's many spellings and autocast's casts are resolved. Each distinct call is recorded once and replayed
wherever it recurs, so the layers of a model, or the steps of a loop, cost little more than the first.
"""

import inspect
import logging
import operator
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.node import map_aggregate, map_arg

from .. import _private
from ..patterns import PASSES
from ..patterns.core.calls import CALL, FINAL, OUTSIDE, STALE, Call, Modes, call_of, name_of, opaque
from ..patterns.core.graph import DYNAMO_NODE, FAKE, Symbol, storage_of
from .policies import mark_saved
from .record import Recording, Slot, bind, record, rms_norm, tensors_in

log = logging.getLogger("inductor_ext")

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_NUMBERS = (int, float, *_SYMBOLIC)
_DTENSOR_METHODS = ("redistribute", "to_local", "full_tensor")  # Each is an `autograd.Function`.
# einops has Dynamo keep its functions whole, though they only call PyTorch's.
_TRANSPARENT_MODULES = _private.FUNCTION_MODULES | {"einops.einops"}
_RMS_NORMS = (torch.rms_norm, torch.nn.functional.rms_norm)


@dataclass(eq=False)
class _Cell:
    """A Python tensor object. An in-place op changes which ATen node it stands for."""

    aten: fx.Node
    example: Tensor


def _cell(aten: fx.Node, example: Tensor) -> _Cell:
    aten.meta[FAKE] = example
    return _Cell(aten, example)


def example_of(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def storages_read(node: fx.Node) -> set[int | None]:
    return {storage_of(tensor) for tensor in tensors_in([example_of(given) for given in node.all_input_nodes])}


def run(node: fx.Node, args: Any, kwargs: Any) -> Any:
    """Call a `call_method` or `call_function` node's target."""
    if isinstance(node.target, str):
        return getattr(args[0], node.target)(*args[1:], **kwargs)
    return node.target(*args, **kwargs)


def _is_numeric(example: Any) -> bool:
    return all(map(_is_numeric, example)) if isinstance(example, list | tuple) else isinstance(example, _NUMBERS)


def _is_transparent(node: fx.Node) -> bool:
    """Whether the ATen ops behind a node say all there is to say of it, its gradient included."""
    if node.op == "call_method":
        return name_of(node) not in ("backward", "register_hook", "retain_grad", *_DTENSOR_METHODS)
    if node.op != "call_function" or "unbacked_bindings" in node.meta:
        return False
    if isinstance(node.target, _private.OpOverload | _private.OpOverloadPacket):
        return str(node.target).startswith("aten.")
    if isinstance(node.target, _private.NUMPY_WRAPPERS):  # Its numbers, such as a schedule's, are tensors here.
        return isinstance(example := example_of(node), Tensor) and example.ndim == 0
    if node.target is getattr:
        return node.args[1] in ("T", "mT", "H", "mH")
    owner = getattr(node.target, "__objclass__", object)  # as in `torch.Tensor.mul`
    return getattr(node.target, "__module__", None) in _TRANSPARENT_MODULES or owner in Tensor.__bases__


def _changes_metadata(node: fx.Node) -> bool:
    """Whether a node alters the shape, strides or autograd state of its first argument, as `t_()` does."""
    name = name_of(node).split(".")[0]
    if node.op not in ("call_method", "call_function") or not name.endswith("_") or name.endswith("__"):
        return False
    packet = getattr(torch.ops.aten, name, None)
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet is not None else []
    return name in ("requires_grad_", "detach_") or any(torch.Tag.inplace_view in op.tags for op in overloads)


def _only_moves_shards(node: fx.Node, source: Any) -> bool:
    """Whether a call on a DTensor leaves its values and their gradient as they are, taken over all ranks."""
    name, args, kwargs = _private.dtensor_method(node)
    if name == "redistribute":
        return not (kwargs.get("forward_dtype") or kwargs.get("backward_dtype"))
    whole = name == "full_tensor" or (name == "to_local" and all(p.is_replicate() for p in source.placements))
    return whole and not any([*args, *kwargs.values()])


def _signature(value: Any) -> Any:
    """Equal for arguments that lead to the same ATen ops."""
    if isinstance(value, Tensor):
        geometry: Any = (value.shape, value.stride()) if _private.is_plain(_private.local_part(value)) else id(value)
        if _private.is_dtensor(value):
            geometry = geometry, value.placements, id(value.device_mesh)  # type: ignore[attr-defined]
        return _signature((value.dtype, value.device, value.requires_grad, geometry))
    if isinstance(value, _SYMBOLIC):
        return type(value), value.node.expr
    if isinstance(value, slice):
        return slice, _signature((value.start, value.stop, value.step))
    if isinstance(value, dict):
        return dict, _signature(list(value.items()))
    if isinstance(value, list | tuple):
        return isinstance(value, list), *map(_signature, value)
    return type(value), value


def _wrapped(argument: Any) -> Any:
    return Symbol(argument) if isinstance(argument, _SYMBOLIC) else argument


def _arguments_of(node: fx.Node, args: Any, kwargs: Any) -> dict[str, Any]:
    """With the defaults. A built-in function has no signature but its ATen op's."""
    if inspect.isbuiltin(node.target):
        return bind(getattr(torch.ops.aten, name_of(node)).default, args, kwargs)
    bound = inspect.signature(node.target).bind(*args, **kwargs)  # type: ignore[arg-type]
    bound.apply_defaults()
    return bound.arguments


def _cells_in(value: Any) -> list[_Cell]:
    found: dict[_Cell, None] = {}
    map_aggregate(value, lambda leaf: found.setdefault(leaf) if isinstance(leaf, _Cell) else None)
    return list(found)


class Trace:
    """The ATen graph of one Dynamo graph, without its subgraphs."""

    def __init__(
        self, module: fx.GraphModule, modes: Modes, recordings: dict[Hashable, Recording], final: bool
    ) -> None:
        self.module = module
        self.graph = fx.Graph()
        self.calls: list[Call] = []
        self.writers: dict[int | None, list[Call]] = {}  # by storage, certain or not
        self.checkpoints: list[Trace] = []
        self.outer: tuple[Trace, Call] | None = None  # where it is called, if it is a checkpoint
        self.returned: dict[fx.Node, fx.Node] = {}  # the ATen node that each Dynamo output ends up as
        self.numbers: dict[Any, fx.Node] = {}  # by its sympy expression, the first node that is a symbolic number
        self.sizes: dict[Any, tuple[fx.Node, int]] = {}  # likewise, the first tensor and axis that have it as a size
        self.shared: dict[Hashable, Any] = {}  # nodes that one replacement has added, for later ones to use too
        self._final = final
        self._anchors = {anchor for rules in PASSES for anchor in rules.anchors if inspect.isroutine(anchor)}
        self._modes = modes
        self._open_vmaps = 0
        self._outer_modes: dict[fx.Node, Modes] = {}
        self._recordings = recordings
        self._values: dict[fx.Node, Any] = {}
        # Dynamo keeps only the final state of such a tensor's example value, which says nothing of its earlier uses.
        altered = (node.all_input_nodes[0] for node in module.graph.nodes if _changes_metadata(node))
        self._unreliable = {id(example_of(node)) for node in altered}
        for node in module.graph.nodes:
            call = Call(node, len(self.calls), self._modes, vmapped=self._open_vmaps > 0)
            self.calls.append(call)
            self._values[node] = self._visit(call)
            for storage in call.writes | call.may_write:
                self.writers.setdefault(storage, []).append(call)
            self.numbers.setdefault(_private.expression_of(example := example_of(node)), node)
            for dim, size in enumerate(example.shape if isinstance(example, Tensor) and not example.is_nested else ()):
                self.sizes.setdefault(_private.expression_of(size), (node, dim))
        self.graph.owning_module = module  # A pattern matcher pass asks for one.
        mark_saved(module, self.graph)
        self.call_at = {call.node: call for call in self.calls}

    def _add(self, call: Call, target: Any, args: Any = (), kwargs: Any = None) -> fx.Node:
        kind = call.node.op if call.node.op in ("placeholder", "output") else "call_function"
        # A unique name spares FX its search for one.
        aten = self.graph.create_node(kind, target, tuple(args), kwargs, name=f"n{call.position}_{len(call.aten)}")
        aten.meta.update({CALL: call, FAKE: None})
        call.aten.append(aten)
        return aten

    def _visit(self, call: Call) -> Any:
        """Add a Dynamo node's ATen nodes. Returns its example value with a cell for each tensor."""
        node, example = call.node, example_of(call.node)
        args, kwargs = map_arg((node.args, node.kwargs), self._values.__getitem__)
        cells = _cells_in((args, kwargs))
        stale = set()
        for cell in cells:
            for writer in reversed(self.writers.get(storage_of(cell.example), [])):
                if writer.position <= call_of(cell.aten).position:
                    break
                writer.unseen = call.stale = True
                stale.add(cell.aten)
        if node.op == "output":
            self._add(call, "output", ([cell.aten for cell in cells],)).meta.update({FINAL: self._final, STALE: stale})
            values = {given: self._values[given] for given in node.all_input_nodes}
            self.returned = {given: cell.aten for given, cell in values.items() if isinstance(cell, _Cell)}
            return None
        if self._track_modes(node, args) or node.target in (*_private.ASSERTIONS, _private.LOG_USAGE):
            return None
        if (nesting := _private.vmap_nesting(node.target)) is not None:
            self._open_vmaps += nesting
            return None
        if call.vmapped and tensors_in(example):
            value = self._add_opaque(call, cells)
        elif node.target is operator.getitem and isinstance(args[0], list | tuple) and isinstance(args[1], int):
            call.pure, value = True, args[0][args[1]]
        elif _is_numeric(example) and (not cells or node.target is getattr or _is_transparent(node)):
            value = example  # a size, or arithmetic on sizes
        elif node.target is _private.CHECKPOINT:
            value = self._add_checkpoint(call, args[1:], cells, stale)
        elif node.target in self._anchors and (whole := self._add_whole(call, args, kwargs, cells)):
            value = whole
        elif len(cells) == 1 and _private.is_dtensor(cells[0].example) and _only_moves_shards(node, cells[0].example):
            call.pure, value = True, _cell(self._add(call, torch.ops.aten.alias.default, [cells[0].aten]), example)
        else:
            value = self._replay(call, args, kwargs, cells) if cells and _is_transparent(node) else NotImplemented
            if value is NotImplemented:
                value = self._add_opaque(call, cells)
        if isinstance(value, _Cell):
            value.aten.meta.setdefault(DYNAMO_NODE, node)
        return value

    def _track_modes(self, node: fx.Node, args: Any) -> bool:
        before = self._modes
        if node.target is _private.SET_GRAD_ENABLED:
            self._modes = replace(before, grad=args[0])
        elif node.target is _private.ENTER_INFERENCE_MODE:
            self._modes = replace(before, grad=not args[0])
        elif node.target is _private.ENTER_AUTOCAST:
            kind, dtype, enabled = args[:3]
            dtype = dtype or dict(before.autocast).get(kind) or torch.get_autocast_dtype(kind)
            self._modes = replace(
                before, autocast=tuple({**dict(before.autocast), kind: dtype if enabled else None}.items())
            )
        elif node.target is _private.EXIT_INFERENCE_MODE and node.args[0] in self._outer_modes:
            self._modes = replace(before, grad=self._outer_modes[node.all_input_nodes[0]].grad)
        elif node.target is _private.EXIT_AUTOCAST and node.args[0] in self._outer_modes:
            self._modes = replace(before, autocast=self._outer_modes[node.all_input_nodes[0]].autocast)
        elif node.target is _private.CHOOSE_ATTENTION:
            self._modes = replace(before, attention_is_chosen=_private.restricts_attention(node))
        else:
            return False
        self._outer_modes[node] = before
        return True

    def _add_opaque(self, call: Call, cells: list[_Cell]) -> Any:
        node, example = call.node, example_of(call.node)
        storages = {storage_of(cell.example) for cell in cells}
        if node.op not in ("placeholder", "get_attr"):
            call.barrier = not cells and not tensors_in(example)
            # What returns nothing is there for its effect.
            (call.writes if example is None else call.may_write).update(storages)
        inputs = [cell.aten for cell in cells]
        if node.op == "placeholder":
            return _cell(self._add(call, node.name), example) if isinstance(example, Tensor) else example
        if not tensors_in(example):
            self._add(call, opaque, inputs)

        def add(leaf: Any) -> Any:
            return _cell(self._add(call, opaque, inputs), leaf) if isinstance(leaf, Tensor) else leaf

        return map_aggregate(example, add)

    def _add_checkpoint(self, call: Call, args: Any, cells: list[_Cell], stale: set[fx.Node]) -> Any:
        """It is opaque here, but its own trace tells which arguments it writes, and learns what they are."""
        module = getattr(self.module, name_of(call.node.all_input_nodes[0]))
        self.checkpoints.append(inside := Trace(module, call.modes, self._recordings, final=False))
        value, written, inside.outer = self._add_opaque(call, cells), set(), (self, call)
        for placeholder, given in zip(module.graph.find_nodes(op="placeholder"), args, strict=True):
            if isinstance(given, _Cell):
                if {None, storage_of(example_of(placeholder))} & inside.writers.keys():
                    written.add(storage_of(given.example))
                if given.aten not in stale:
                    inside.call_at[placeholder].aten[0].meta[OUTSIDE] = given.aten
        call.may_write &= written
        return value

    def _add_whole(self, call: Call, args: Any, kwargs: Any, cells: list[_Cell]) -> _Cell | None:
        """A pure function that a rule is anchored on, as one node with all its arguments in order."""
        if self._is_unreliable(call, cells):
            return None
        bound = _arguments_of(call.node, args, kwargs).values()
        arguments = [leaf.aten if isinstance(leaf, _Cell) else _wrapped(leaf) for leaf in bound]
        call.pure = True
        return _cell(self._add(call, call.node.target, arguments), example_of(call.node))

    def _is_unreliable(self, call: Call, cells: list[_Cell]) -> bool:
        tensors = [cell.example for cell in cells] + tensors_in(example_of(call.node))
        return any(id(tensor) in self._unreliable for tensor in tensors)

    def _recording(self, call: Call, args: Any, kwargs: Any, cells: list[_Cell]) -> Recording | None:
        node, inputs = call.node, [cell.example for cell in cells]
        if self._is_unreliable(call, cells):
            return None
        slots = {cell: Slot(number) for number, cell in enumerate(cells)}
        template = map_aggregate((args, kwargs), lambda leaf: slots[leaf] if isinstance(leaf, _Cell) else leaf)

        def call_with(tensors: list[Tensor]) -> Any:
            given: Any = map_aggregate(template, lambda x: tensors[x.number] if isinstance(x, Slot) else x)
            if node.target in _RMS_NORMS:
                return rms_norm(*given[0], **given[1]).to(example_of(node).dtype)
            return run(node, *given)

        try:
            key = node.target, _signature(template), _signature(inputs), call.modes.autocast
            if key not in self._recordings:
                self._recordings[key] = record(call_with, inputs, dict(call.modes.autocast))
        except Exception:
            log.debug("treating %s as opaque", node.format_node(), exc_info=True)
            return None
        return self._recordings[key]

    def _replay(self, call: Call, args: Any, kwargs: Any, cells: list[_Cell]) -> Any:
        recording = self._recording(call, args, kwargs, cells)
        if recording is None:
            return NotImplemented
        call.writes = {storage_of(cells[number].example) for number in recording.written}
        examples = tensors_in(example_of(call.node))
        recorded = [cell.example for cell in cells] + [t for op in recording.ops for _, t in op.results.values()]
        returned: list[Slot] = []
        map_aggregate(recording.result, lambda leaf: returned.append(leaf) if isinstance(leaf, Slot) else None)
        # Dynamo's result is the authority. A different dtype would mean that some mode went untracked.
        if not recording.faithful or [recorded[s.number].dtype for s in returned] != [t.dtype for t in examples]:
            return NotImplemented

        nodes = [cell.aten for cell in cells]

        def resolve(leaf: Any) -> Any:
            return nodes[leaf.number] if isinstance(leaf, Slot) else _wrapped(leaf)

        for op in recording.ops:
            aten = self._add(call, op.target, map_aggregate(op.args, resolve), map_aggregate(op.kwargs, resolve))
            for at, (_, tensor) in op.results.items():
                nodes.append(aten if at is None else self._add(call, operator.getitem, (aten, at)))
                nodes[-1].meta[FAKE] = tensor

        cells_by_slot = {Slot(number): cell for number, cell in enumerate(cells)}
        for number, slot in recording.renamed.items():
            cells_by_slot[slot] = cells[number]
            cells[number].aten = nodes[slot.number]
            nodes[slot.number].meta[FAKE] = cells[number].example
        for slot, example in zip(returned, examples, strict=True):
            if slot not in cells_by_slot:
                cells_by_slot[slot] = _cell(nodes[slot.number], example)
        call.pure = not call.writes
        return map_aggregate(recording.result, lambda leaf: cells_by_slot[leaf] if isinstance(leaf, Slot) else leaf)


def traces_of(module: fx.GraphModule) -> Iterator[Trace]:
    """The traces of a graph and of the checkpointed regions in it. Other subgraphs stay opaque."""
    pending = [Trace(module, Modes.ambient(), {}, final=True)]
    while pending:
        yield (trace := pending.pop(0))
        pending += trace.checkpoints
