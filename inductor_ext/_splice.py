"""Put a match's replacement into the Dynamo graph, in two phases so that a failure leaves the graph as it was."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.fx.node import map_arg
from torch.fx.proxy import GraphAppendingTracer

from . import _private
from ._record import stand_in
from ._shadow import Shadow, example_of, run
from .patterns.base import Match
from .patterns.nodes import HOLDER, estimate, same, value

_INHERITED = ("stack_trace", "nn_module_stack", "source_fn_stack", "custom")


class SpliceError(Exception):
    """The replacement cannot be expressed at this place in the graph."""


class _Emitter(GraphAppendingTracer):
    """Adds nodes that carry example values, as Dynamo's own do."""

    def __init__(self, replaced: fx.Node) -> None:
        super().__init__(replaced.graph)
        self._replaced = replaced
        self.added: list[fx.Node] = []

    def create_node(self, *args: Any, **kwargs: Any) -> fx.Node:
        node = self.graph.create_node(*args, **kwargs)
        self.added.append(node)
        node.meta.update({key: self._replaced.meta[key] for key in _INHERITED if key in self._replaced.meta})
        with _private.faking(example_of(self._replaced)):
            arguments = map_arg((node.args, node.kwargs), lambda argument: stand_in(example_of(argument)))
            node.meta["example_value"] = run(node, *arguments)
        return node

    def size(self, wanted: int | torch.SymInt) -> int | fx.Proxy:
        """A size as the graph can spell it here, or -1."""
        if isinstance(wanted, int):
            return wanted
        node = self._replaced
        while (node := node.prev).op != "root":
            example = example_of(node)
            if isinstance(example, torch.SymInt) and same(example, wanted):
                return self.proxy(node)
        for node in [node for added in self.added for node in added.all_input_nodes]:
            for dim, size in enumerate(getattr(example_of(node), "shape", ())):
                if same(size, wanted):
                    return self.proxy(node).size(dim)  # type: ignore[no-any-return]
        return -1

    def conform(self, result: Any, like: Tensor) -> fx.Node:
        """Give `result` the dtype, shape and strides of the value that it replaces. Later views depend on them."""
        if example_of(result.node).dtype != like.dtype:
            result = result.to(like.dtype)
        if not same(example_of(result.node).shape, like.shape):
            sizes = [self.size(size) for size in like.shape]
            if sum(isinstance(size, int) and size == -1 for size in sizes) > 1:
                raise SpliceError("the result's shape cannot be expressed in the graph's sizes")
            result = result.reshape(sizes)
        if not _same_layout(example_of(result.node), like):
            order = sorted(range(like.ndim), key=lambda dim: -(estimate(like.stride()[dim]) or 0))
            result = result.permute(order).contiguous().permute([order.index(dim) for dim in range(like.ndim)])
        if not _same_layout(example_of(result.node), like):
            raise SpliceError("the result's strides cannot be reproduced")
        node: fx.Node = result.node
        return node


def _same_layout(a: Tensor, b: Tensor) -> bool:
    if _private.known_contiguous(a) and _private.known_contiguous(b):
        return True
    return all(same(size, 1) or same(i, j) for size, i, j in zip(a.shape, a.stride(), b.stride(), strict=True))


class Splice:
    """A replacement that stands in the graph, unused until it is committed."""

    def __init__(self, match: Match, shadow: Shadow) -> None:
        self._match, self._shadow = match, shadow
        self._old: fx.Node = match.output.meta[HOLDER]
        self._emitter = emitter = _Emitter(self._old)
        # The replacement must run under the modes of the call that it replaces.
        call = shadow.call_of(match.output)
        if self._old is not call.node:
            raise SpliceError("the result is one of several from a single call")
        try:
            with self._old.graph.inserting_before(self._old), torch.set_grad_enabled(call.modes.grad):
                proxies: list[Any] = [emitter.proxy(node.meta[HOLDER]) for node in match.inputs]
                result = match.replace(*proxies)
                self._new = emitter.conform(result, value(match.output))
            for symbol in match.region.assumptions:
                guard_scalar(symbol)
        except BaseException:
            self.discard()
            raise

    def discard(self) -> None:
        while self._emitter.added:
            self._old.graph.erase_node(self._emitter.added.pop())

    @staticmethod
    def commit(splices: Sequence["Splice"]) -> None:
        replaced: dict[Shadow, set[fx.Node]] = {}
        for splice in splices:
            splice._old.replace_all_uses_with(splice._new)
            replaced.setdefault(splice._shadow, set()).update(splice._match.region.nodes)
        for shadow, nodes in replaced.items():
            _erase_unused(shadow, nodes)
            shadow.module.recompile()


def _erase_unused(shadow: Shadow, replaced: set[fx.Node]) -> None:
    """Erase the replaced calls that nothing reads, and no-ops such as `.float()` on fp32 that keep them alive."""
    involved = {shadow.call_of(node) for node in replaced}
    for call in reversed(shadow.calls):
        idle = not call.aten and isinstance(example_of(call.node), Tensor)
        if call.pure and not call.node.users and (idle or call in involved):
            shadow.module.graph.erase_node(call.node)
