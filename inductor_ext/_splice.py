"""Put a match's replacement into the Dynamo graph, in two phases so that a failure leaves the graph as it was."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch.fx.node import map_arg
from torch.fx.proxy import GraphAppendingTracer

from . import _private
from ._legality import place_of
from ._outputs import Output
from ._record import stand_in, storage_of, tensors_in
from ._shadow import Shadow, example_of, name_of, run
from .patterns.base import Match, Returned
from .patterns.calls import Call, call_of
from .patterns.linear import PRODUCTS
from .patterns.nodes import HOLDER, estimate, same, value

_INHERITED = ("stack_trace", "nn_module_stack", "source_fn_stack", "custom")
_FACTORIES = (torch.arange, torch.zeros, torch.ones, torch.full)
_MOST_COPIES = 64
_ARITHMETIC = {sympy.Add: operator.add, sympy.Mul: operator.mul, _private.FloorDiv: operator.floordiv}


class SpliceError(Exception):
    """The replacement cannot be expressed at this place in the graph."""


class _Emitter(GraphAppendingTracer):
    """Adds nodes that carry example values, as Dynamo's own do. A `Builder`."""

    def __init__(self, shadow: Shadow, place: Call, main: fx.Node) -> None:
        super().__init__(place.node.graph)
        self._shadow, self._place, self._main = shadow, place, main
        self._later = {call.node: call for call in shadow.calls[place.position :]}
        self._copies: dict[fx.Node, fx.Node] = {}
        self.added: list[fx.Node] = []

    def create_node(self, *args: Any, **kwargs: Any) -> fx.Node:
        node = self.graph.create_node(*args, **kwargs)
        self.added.append(node)
        node.meta.update({key: self._main.meta[key] for key in _INHERITED if key in self._main.meta})
        with _private.faking(example_of(self._main)):
            arguments = map_arg((node.args, node.kwargs), lambda argument: stand_in(example_of(argument)))
            node.meta["example_value"] = run(node, *arguments)
        return node

    def _can_run_earlier(self, call: Call) -> bool:
        example = example_of(call.node)
        numeric = isinstance(example, int | float | torch.SymInt | torch.SymFloat | torch.Size)
        if not (call.pure or numeric or call.node.target in _FACTORIES) or "unbacked_bindings" in call.node.meta:
            return False
        for target in (node.target for node in call.aten):
            if target in PRODUCTS or torch.Tag.nondeterministic_seeded in getattr(target, "tags", ()):
                return False
        if call.modes.autocast != self._place.modes.autocast:
            return False
        if call.modes.grad != self._place.modes.grad and any(t.requires_grad for t in tensors_in(example)):
            return False
        read = {storage_of(t) for t in tensors_in([example_of(node) for node in call.node.all_input_nodes])}
        skipped = self._shadow.calls[self._place.position : call.position]
        return not any(other.barrier or (other.writes | other.may_write) & (read | {None}) for other in skipped)

    def _here(self, node: fx.Node) -> fx.Node:
        """`node`, or a copy if the program computes it later, as it may a mask."""
        if node in self._later and node not in self._copies:
            self._copies[node] = node  # counted before its inputs are
            if len(self._copies) > _MOST_COPIES or not self._can_run_earlier(self._later[node]):
                raise SpliceError(f"the op needs the result of `{name_of(node)}`, which cannot be computed before it")
            self._copies[node] = self.create_node(node.op, node.target, *map_arg((node.args, node.kwargs), self._here))
        return self._copies.get(node, node)

    def tensor(self, node: fx.Node) -> Any:
        return self.proxy(self._here(node.meta[HOLDER]))

    def _spell(self, wanted: sympy.Expr) -> Any:
        if wanted.is_Integer:
            return int(wanted)
        calls = self._shadow.calls
        numbers = [call.node for call in calls if _private.expression_of(example_of(call.node)) == wanted]
        if numbers and numbers[0] not in self._later:
            return self.proxy(numbers[0])
        if type(wanted) in _ARITHMETIC and wanted.is_integer:
            return functools.reduce(_ARITHMETIC[type(wanted)], map(self._spell, wanted.args))
        for call in calls[: self._place.position]:
            for dim, size in enumerate(getattr(example_of(call.node), "shape", ())):
                if _private.expression_of(size) == wanted:
                    return self.proxy(call.node).size(dim)
        if not numbers:
            raise SpliceError(f"the size {wanted} cannot be expressed in the graph's sizes")
        return self.proxy(self._here(numbers[0]))

    def number(self, number: Any) -> Any:
        return number if isinstance(number, int | float) else self._spell(_private.expression_of(number))

    def numbers(self, sizes: Sequence[Any]) -> list[Any]:
        return [self.number(size) for size in sizes]

    def full(self, shape: Sequence[Any], fill: float) -> Any:
        options = {"dtype": torch.float32, "device": example_of(self._main).device}
        return self.create_proxy("call_function", torch.full, (list(shape), fill), options)

    def conform(self, result: Any, like: Tensor) -> fx.Node:
        """Give `result` the dtype, shape and strides of the value that it replaces. Later views depend on them."""
        if example_of(result.node).dtype != like.dtype:
            result = result.to(like.dtype)
        if not same(example_of(result.node).shape, like.shape):
            result = result.reshape(self.numbers(like.shape))
        if not _same_layout(example_of(result.node), like):
            order = sorted(range(like.ndim), key=lambda dim: -(estimate(like.stride()[dim]) or 0))
            result = result.permute(order).contiguous().permute([order.index(dim) for dim in range(like.ndim)])
        if not _same_layout(example_of(result.node), like):
            raise SpliceError("the result's strides cannot be reproduced")
        return _node(result)


def _same_layout(a: Tensor, b: Tensor) -> bool:
    if _private.known_contiguous(a) and _private.known_contiguous(b):
        return True
    return all(same(size, 1) or same(i, j) for size, i, j in zip(a.shape, a.stride(), b.stride(), strict=True))


class Splice:
    """A replacement that stands in the graph, unused until it is committed."""

    def __init__(self, match: Match, shadow: Shadow) -> None:
        self.match, self._shadow = match, shadow
        place = place_of(match, shadow)
        self._emitter = emitter = _Emitter(shadow, place, match.output.meta[HOLDER])
        self._returned: tuple[Returned, fx.Node] | None = None
        try:
            # The replacement must run under the modes of its place.
            with place.node.graph.inserting_before(place.node), torch.set_grad_enabled(place.modes.grad):
                replacement = match.replace(emitter)
                self._new = {old: emitter.conform(new, value(old)) for old, new in replacement.values.items()}
                self._addends = {old: _node(new.to(value(old).dtype)) for old, new in replacement.addends.items()}
                if returned := replacement.returned:
                    self._returned = returned, self._stand_in_for(returned)
        except BaseException:
            self.discard()
            raise

    def _stand_in_for(self, returned: Returned) -> fx.Node:
        like, emitter = value(returned.node), self._emitter
        if returned.logits is None:  # One element carries the shape.
            return _node(emitter.full((), 0.0).to(like.dtype).expand(emitter.numbers(like.shape)))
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
        inputs = [_node(tensor) for tensor in returned.inputs if tensor is not None]
        output.args = ((*(new if at in places else node for at, node in enumerate(results)), *inputs),)
        return Output(
            places, returned.logits is None, returned.projection, [tensor is not None for tensor in returned.inputs]
        )

    @staticmethod
    def commit(splices: Sequence["Splice"]) -> list[Output]:
        """Returns the outputs that need finishing outside the graph."""
        outputs = [splice._return(*splice._returned) for splice in splices if splice._returned]
        replaced: dict[Shadow, set[fx.Node]] = {}
        for splice in splices:
            for old, addend in splice._addends.items():
                splice._add(old, addend)
            for old, new in splice._new.items():
                old.meta[HOLDER].replace_all_uses_with(new)
            replaced.setdefault(splice._shadow, set()).update(splice.match.region.nodes)
        for shadow, nodes in replaced.items():
            _erase_unused(shadow, nodes)
            shadow.module.recompile()
        return outputs


def _node(proxy: Any) -> fx.Node:
    node: fx.Node = proxy.node
    return node


def _erase_unused(shadow: Shadow, replaced: set[fx.Node]) -> None:
    """Erase the replaced calls that nothing reads, and no-ops such as `.float()` on fp32 that keep them alive."""
    involved = {call_of(node) for node in replaced}
    for call in reversed(shadow.calls):
        idle = not call.aten and isinstance(example_of(call.node), Tensor)
        if call.pure and not call.node.users and (idle or call in involved):
            shadow.module.graph.erase_node(call.node)
