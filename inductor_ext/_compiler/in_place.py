"""Patterns that work in place. Their writes are dropped, and the one that leaves a result is made good."""

from torch import Tensor, fx

from ..patterns.core.calls import Call, call_of, name_of
from ..patterns.core.candidate import Candidate
from ..patterns.core.graph import DYNAMO_NODE, fake, storage_of
from .record import tensors_in
from .trace import Trace, example_of, storages_read


def target_of(writer: Call) -> fx.Node:
    return writer.node.all_input_nodes[0]


class Writes:
    """The in-place calls that a candidate stands for."""

    def __init__(self, candidate: Candidate, trace: Trace) -> None:
        self._candidate, self._trace = candidate, trace
        self._inside = {call_of(node) for node in candidate.region.nodes}
        writers = [call for call in self._inside if call.writes and candidate.absorbs_writes]
        self.calls = sorted(writers, key=lambda call: call.position)
        self.storages = {storage for call in writers for storage in call.writes}

    def overwrites(self, node: fx.Node) -> bool:
        return storage_of(fake(node)) in self.storages

    def lands_in_input(self, output: fx.Node) -> bool:
        """Whether a result has to be copied to where the program has it. Any other has no aliases to keep up."""
        storage = storage_of(fake(output))
        return self.overwrites(output) and any(storage_of(fake(node)) == storage for node in self._candidate.inputs)

    def why_illegal(self) -> str | None:
        if not self.calls:
            return None
        for call in self.calls:
            target = example_of(target_of(call))
            if not isinstance(target, Tensor) or call.writes != {storage_of(target)} or None in call.writes:
                return f"`{name_of(call.node)}` writes in place within the pattern"
        if any(call.stale for call in self._inside) or any(map(self.overwrites, self._candidate.inputs[1:])):
            return f"`{name_of(self.calls[0].node)}` writes in place to what the pattern also reads through a view"
        for storage in self.storages:
            writers = [call for call in self.calls if storage in call.writes]
            if onlooker := self._onlooker(storage, writers):
                return f"`{name_of(writers[0].node)}` writes in place, and `{name_of(onlooker.node)}` could see it"
        return None

    def _onlooker(self, storage: int | None, writers: list[Call]) -> Call | None:
        """A call that would see a dropped write. The maker of a storage stands for those outside the graph."""
        made_good = writers[-1] in map(call_of, self._candidate.outputs)
        calls = self._trace.calls
        for call in calls[writers[0].position : writers[-1].position if made_good else None]:
            if call not in self._inside and call.aten and storage in storages_read(call.node):
                return call
        maker = next(call for call in calls if storage in map(storage_of, tensors_in(example_of(call.node))))
        return None if made_good or maker.pure else maker

    def rename(self, output: fx.Node, new: fx.Node) -> None:
        """Every name of a tensor that was written in place stands for the result from then on."""
        if not self.calls or self.lands_in_input(output):
            return
        writer = call_of(output)
        earlier = {call.node for call in self._trace.calls[: writer.position + 1]}
        writers, name = {call.node for call in self.calls}, output.meta[DYNAMO_NODE]
        while name in writers:
            name = name.all_input_nodes[0]
            name.replace_all_uses_with(new, lambda user: user not in earlier)

    def drop(self) -> None:
        for call in reversed(self.calls):
            call.node.replace_all_uses_with(target_of(call))
            call.node.graph.erase_node(call.node)
