"""Put a candidate's replacement into the Dynamo graph, in two phases so that a failure leaves the graph as it was."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from .. import _private
from ..patterns.core.calls import call_of, name_of
from ..patterns.core.candidate import Candidate, OutputWrapper
from ..patterns.core.graph import DYNAMO_NODE, fake, storage_of
from . import policies
from .emitter import Emitter, SpliceError, node_of
from .in_place import Writes, target_of
from .legality import place_of
from .outputs import Finish, Wrapped
from .trace import Trace, example_of


class Splice:
    """A replacement that stands in the graph, unused until it is committed."""

    def __init__(self, candidate: Candidate, trace: Trace) -> None:
        self.candidate, self._trace = candidate, trace
        place, self._writes = place_of(candidate, trace), Writes(candidate, trace)
        self._emitter = emitter = Emitter(trace, place, candidate, self._writes)
        try:
            # The replacement must run under the modes of its place.
            with place.node.graph.inserting_before(place.node), torch.set_grad_enabled(place.modes.grad):
                replacement = candidate.replace(emitter)
                self._new = {old: self._fitted(new, old) for old, new in replacement.values.items()}
                self._addends = {old: node_of(new.to(fake(old).dtype)) for old, new in replacement.addends.items()}
                self._wrappers, self._after_call = replacement.wrappers, replacement.after_call
                self._detaches = replacement.detaches
            self._check_wrappers(place.position)
        except BaseException:
            self.discard()
            raise

    def _check_wrappers(self, position: int) -> None:
        """They read the candidate's inputs after the graph has run."""
        for node in self.candidate.inputs if any(wrapper.inputs for wrapper in self._wrappers.values()) else ():
            for writer in self._trace.writers.get(storage := storage_of(fake(node)), []):
                if writer.position >= position and (storage in writer.writes or _private.was_ever_written(fake(node))):
                    raise SpliceError(f"`{name_of(writer.node)}` later overwrites an operand of the returned logits")

    def _fitted(self, new: Any, old: fx.Node) -> fx.Node:
        if example_of(node_of(new)).requires_grad and not fake(old).requires_grad:
            new = new.detach()  # To autograd, each result of an op depends on all of its inputs.
        if self._writes.lands_in_input(old):
            return self._emitter.overwrite(target_of(call_of(old)), new)
        result, storage = self._emitter.conform(new, fake(old)), storage_of(fake(old))
        later = (call for call in self._trace.writers.get(storage, []) if call.position > call_of(old).position)
        # The result may be a view, and AOTAutograd loses the gradient of a `_foreach` op that writes to one.
        written = any(storage in call.writes for call in later)
        return node_of(self._emitter.proxy(result).clone()) if written else result

    def discard(self) -> None:
        self._emitter.discard()

    def _add(self, old: fx.Node, addend: fx.Node) -> None:
        dynamo_node, graph = old.meta[DYNAMO_NODE], self._trace.module.graph
        users = set(dynamo_node.users)
        with graph.inserting_before(dynamo_node.next):
            value = graph.call_method("detach", (dynamo_node,)) if self._detaches else dynamo_node
            # After an in-place op, other names stand for the result too.
            total = graph.call_method("add_" if call_of(old).writes else "add", (value, addend))
        for node in (value, total):
            node.meta.update(dynamo_node.meta)
        dynamo_node.replace_all_uses_with(total, users.__contains__)

    def _return(self, old: fx.Node, wrapper: OutputWrapper) -> Wrapped | None:
        output = self._trace.module.graph.output_node()
        results: Any = output.args[0]
        places = [at for at, node in enumerate(results) if self._trace.returned.get(node) is old]
        renewed = (node_of(wrapper.value) if at in places else node for at, node in enumerate(results))
        output.args = ((*renewed, *map(node_of, wrapper.inputs)),)
        return None if wrapper.function is None else Wrapped(places, len(wrapper.inputs), wrapper.function)

    @staticmethod
    def commit(splices: Sequence["Splice"]) -> Finish:
        """Returns what is left to do outside the graph."""
        wrapped = [splice._return(*pair) for splice in splices for pair in splice._wrappers.items()]
        replaced: dict[Trace, set[fx.Node]] = {}
        for splice in splices:
            for old, addend in splice._addends.items():
                splice._add(old, addend)
            for old, new in splice._new.items():
                splice._writes.rename(old, new)
                old.meta[DYNAMO_NODE].replace_all_uses_with(new)
            splice._writes.drop()
            if (saved := splice.candidate.saved_ops) is not None:
                policies.follow(splice._trace.module, splice._emitter.added, splice.candidate.region.nodes, saved)
            replaced.setdefault(splice._trace, set()).update(splice.candidate.region.nodes)
        for trace, nodes in replaced.items():
            _erase_unused(trace, nodes)
            trace.module.recompile()
        after = [splice._after_call for splice in splices]
        after += [wrapper.after_call for splice in splices for wrapper in splice._wrappers.values()]
        return Finish(list(filter(None, wrapped)), set(filter(None, after)))


def _erase_unused(trace: Trace, replaced: set[fx.Node]) -> None:
    """Erase the replaced calls that nothing reads, and no-ops such as `.float()` on fp32 that keep them alive."""
    involved = {call_of(node) for node in replaced}
    for call in reversed(trace.calls):
        idle = not call.aten and isinstance(example_of(call.node), Tensor)
        if call.pure and not call.node.users and (idle or call in involved):
            trace.module.graph.erase_node(call.node)
