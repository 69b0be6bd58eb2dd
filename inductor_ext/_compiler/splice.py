"""Put a match's replacement into the Dynamo graph, in two phases so that a failure leaves the graph as it was."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ..patterns.core.calls import call_of
from ..patterns.core.candidate import Match, Returned
from ..patterns.core.graph import HOLDER, storage_of, value
from .emitter import Emitter, node_of
from .in_place import Writes, target_of
from .legality import place_of
from .outputs import Ending, Output
from .trace import Shadow, example_of


class Splice:
    """A replacement that stands in the graph, unused until it is committed."""

    def __init__(self, match: Match, shadow: Shadow) -> None:
        self.match, self._shadow = match, shadow
        place, self._writes = place_of(match, shadow), Writes(match, shadow)
        self._emitter = emitter = Emitter(shadow, place, match, self._writes)
        self._returned: tuple[Returned, fx.Node] | None = None
        try:
            # The replacement must run under the modes of its place.
            with place.node.graph.inserting_before(place.node), torch.set_grad_enabled(place.modes.grad):
                replacement = match.replace(emitter)
                self._new = {old: self._fitted(new, old) for old, new in replacement.values.items()}
                self._addends = {old: node_of(new.to(value(old).dtype)) for old, new in replacement.addends.items()}
                if returned := replacement.returned:
                    self._returned = returned, self._stand_in_for(returned)
        except BaseException:
            self.discard()
            raise

    def _fitted(self, new: Any, old: fx.Node) -> fx.Node:
        if example_of(node_of(new)).requires_grad and not value(old).requires_grad:
            new = new.detach()  # To autograd, each result of an op depends on all of its inputs.
        if self._writes.lands_in_input(old):
            return self._emitter.overwrite(target_of(call_of(old)), new)
        result, storage = self._emitter.conform(new, value(old)), storage_of(value(old))
        later = (call for call in self._shadow.writers.get(storage, []) if call.position > call_of(old).position)
        # The result may be a view, and AOTAutograd loses the gradient of a `_foreach` op that writes to one.
        written = any(storage in call.writes for call in later)
        return node_of(self._emitter.proxy(result).clone()) if written else result

    def _stand_in_for(self, returned: Returned) -> fx.Node:
        like, emitter = value(returned.node), self._emitter
        if returned.logits is None:  # One element carries the shape.
            return node_of(emitter.full((), 0.0).to(like.dtype).expand(emitter.numbers(like.shape)))
        return emitter.conform(returned.logits, like)

    def discard(self) -> None:
        while self._emitter.added:
            self._shadow.module.graph.erase_node(self._emitter.added.pop())

    def _add(self, old: fx.Node, addend: fx.Node) -> None:
        holder, graph = old.meta[HOLDER], self._shadow.module.graph
        # After an in-place op, other names stand for the result too.
        with graph.inserting_after(holder):
            total = graph.call_method("add_" if call_of(old).writes else "add", (holder, addend))
        total.meta.update(holder.meta)
        holder.replace_all_uses_with(total, lambda user: user is not total)

    def _return(self, returned: Returned, new: fx.Node) -> Output:
        output = self._shadow.module.graph.output_node()
        results: Any = output.args[0]
        places = [at for at, node in enumerate(results) if self._shadow.returned.get(node) is returned.node]
        inputs = [node_of(tensor) for tensor in returned.inputs if tensor is not None]
        output.args = ((*(new if at in places else node for at, node in enumerate(results)), *inputs),)
        return Output(
            places, returned.logits is None, returned.projection, [tensor is not None for tensor in returned.inputs]
        )

    @staticmethod
    def commit(splices: Sequence["Splice"]) -> Ending:
        """Returns what is left to do outside the graph."""
        outputs = [splice._return(*splice._returned) for splice in splices if splice._returned]
        replaced: dict[Shadow, set[fx.Node]] = {}
        for splice in splices:
            for old, addend in splice._addends.items():
                splice._add(old, addend)
            for old, new in splice._new.items():
                splice._writes.rename(old, new)
                old.meta[HOLDER].replace_all_uses_with(new)
            splice._writes.drop()
            replaced.setdefault(splice._shadow, set()).update(splice.match.region.nodes)
        for shadow, nodes in replaced.items():
            _erase_unused(shadow, nodes)
            shadow.module.recompile()
        return Ending(outputs, any(splice._addends for splice in splices))


def _erase_unused(shadow: Shadow, replaced: set[fx.Node]) -> None:
    """Erase the replaced calls that nothing reads, and no-ops such as `.float()` on fp32 that keep them alive."""
    involved = {call_of(node) for node in replaced}
    for call in reversed(shadow.calls):
        idle = not call.aten and isinstance(example_of(call.node), Tensor)
        if call.pure and not call.node.users and (idle or call in involved):
            shadow.module.graph.erase_node(call.node)
