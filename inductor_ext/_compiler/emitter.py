"""Write a replacement's nodes into the Dynamo graph, at one place."""

import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import sympy
import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.fx.node import map_aggregate, map_arg
from torch.fx.proxy import GraphAppendingTracer

from .. import _private
from ..ops._copy import opaque_copy
from ..patterns.core.calls import Call, name_of
from ..patterns.core.candidate import Candidate
from ..patterns.core.exposure import is_exposed
from ..patterns.core.graph import ALL_PRODUCTS, DYNAMO_NODE, known_equal, size_hint
from .in_place import Writes
from .record import stand_in, tensors_in
from .trace import Trace, example_of, run, storages_read

_INHERITED = ("stack_trace", "nn_module_stack", "source_fn_stack", "custom")
_FACTORIES = (torch.arange, torch.zeros, torch.ones, torch.full, torch.eye)
_COSTLY = (*ALL_PRODUCTS, F.scaled_dot_product_attention)
_MOST_COPIES = 256
_ARITHMETIC = {sympy.Add: operator.add, sympy.Mul: operator.mul, _private.FloorDiv: operator.floordiv}


class SpliceError(Exception):
    """The replacement cannot be expressed at this place in the graph."""


class Emitter(GraphAppendingTracer):
    """Adds nodes that carry example values, as Dynamo's own do. A `Builder`."""

    def __init__(self, trace: Trace, place: Call, candidate: Candidate, writes: Writes) -> None:
        super().__init__(place.node.graph)
        self._trace, self._place, self._main, self._writes = trace, place, candidate.output.meta[DYNAMO_NODE], writes
        self._collective = candidate.takes_dtensors
        self._exposed = set(filter(is_exposed, candidate.saved_inputs)) if candidate.needs_grad else set()
        self._snapshots: dict[fx.Node, Tensor] = {}
        self._copies: dict[fx.Node, fx.Node] = {}
        self.added: list[fx.Node] = []
        self._shared: list[Hashable] = []

    def create_node(self, *args: Any, example: Any = None, **kwargs: Any) -> fx.Node:
        node = self.graph.create_node(*args, **kwargs)
        self.added.append(node)
        node.meta.update({key: self._main.meta[key] for key in _INHERITED if key in self._main.meta})
        with _private.faking(example_of(self._main)):
            arguments = map_arg((node.args, node.kwargs), lambda argument: stand_in(example_of(argument)))
            node.meta["example_value"] = run(node, *arguments) if example is None else example
        return node

    def discard(self) -> None:
        """Later emitters, which may use what this one shares, go first."""
        while self._shared:
            del self._trace.shared[self._shared.pop()]
        while self.added:
            self.graph.erase_node(self.added.pop())

    def _is_later(self, node: fx.Node) -> bool:
        return node in self._trace.call_at and self._trace.call_at[node].position >= self._place.position

    def _can_run_earlier(self, call: Call) -> bool:
        example = example_of(call.node)
        numeric = isinstance(example, int | float | torch.SymInt | torch.SymFloat | torch.Size)
        if not (call.pure or numeric or call.node.target in _FACTORIES) or "unbacked_bindings" in call.node.meta:
            return False
        for target in (node.target for node in call.aten):
            if target in _COSTLY or torch.Tag.nondeterministic_seeded in getattr(target, "tags", ()):
                return False
        if call.modes.autocast != self._place.modes.autocast:
            return False
        if call.modes.grad != self._place.modes.grad and any(t.requires_grad for t in tensors_in(example)):
            return False
        read = storages_read(call.node)
        skipped = self._trace.calls[self._place.position : call.position]
        return not any(other.barrier or (other.writes | other.may_write) & (read | {None}) for other in skipped)

    def _here(self, node: fx.Node) -> fx.Node:
        """`node`, or a copy if the program computes it later, as it may a mask."""
        if self._is_later(node) and node not in self._copies:
            self._copies[node] = node  # counted before its inputs are
            if len(self._copies) > _MOST_COPIES or not self._can_run_earlier(self._trace.call_at[node]):
                raise SpliceError(f"the op needs the result of `{name_of(node)}`, which cannot be computed before it")
            arguments = map_arg((node.args, node.kwargs), self._here)
            # A symbolic float is the `item` of an input, which only Dynamo's own example value knows.
            number = example_of(node) if isinstance(example_of(node), torch.SymFloat) else None
            self._copies[node] = self.create_node(node.op, node.target, *arguments, example=number)
        return self._copies.get(node, node)

    def operand(self, node: fx.Node) -> Any:
        tensor: Any = self.proxy(self._here(node.meta[DYNAMO_NODE]))
        if node in self._exposed and not _private.is_dtensor(example_of(tensor.node)):
            if node not in self._snapshots:
                self._snapshots[node] = opaque_copy(tensor)
            return self._snapshots[node]
        return tensor.clone() if self._writes.overwrites(node) else tensor

    def tensor(self, node: fx.Node) -> Any:
        tensor = self.operand(node)
        return tensor.full_tensor() if _private.is_dtensor(example_of(tensor.node)) else tensor

    def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return self.create_proxy("call_function", function, args, kwargs)

    def example(self, tensor: Any) -> Tensor:
        return example_of(tensor.node)  # type: ignore[no-any-return]

    def shared(self, key: Hashable, make: Callable[[], Any]) -> Any:
        if key not in self._trace.shared:
            self._trace.shared[key] = map_aggregate(make(), node_of)
            self._shared.append(key)
        return map_arg(self._trace.shared[key], self.proxy)  # type: ignore[arg-type]

    def _spell(self, wanted: sympy.Expr) -> Any:
        if wanted.is_Number:
            return int(wanted) if wanted.is_Integer else float(wanted)
        number, sized = self._trace.numbers.get(wanted), self._trace.sizes.get(wanted)
        if number is not None and not self._is_later(number):
            return self.proxy(number)
        if type(wanted) in _ARITHMETIC:
            return functools.reduce(_ARITHMETIC[type(wanted)], map(self._spell, wanted.args))
        if wanted.is_Pow and wanted.exp.is_Integer and wanted.exp > 0:  # a product of sizes that are equal
            return functools.reduce(operator.mul, [self._spell(wanted.base)] * int(wanted.exp))
        if sized is not None and not self._is_later(sized[0]):
            return self.proxy(sized[0]).size(sized[1])
        if number is None:
            raise SpliceError(f"the number {wanted} cannot be expressed in the graph's own")
        return self.proxy(self._here(number))

    def number(self, number: Any) -> Any:
        if isinstance(number, sympy.Expr):
            return self._spell(number)
        try:
            return number if isinstance(number, int | float) else self._spell(_private.expression_of(number))
        except SpliceError:
            if not self._collective:
                raise
            return guard_scalar(number)  # Symbols differ between ranks, and none may decline on its own.

    def numbers(self, sizes: Sequence[Any]) -> list[Any]:
        return [self.number(size) for size in sizes]

    def scalar(self, number: Any) -> Any:
        return self.full((), 1.0) * self.number(number)

    def full(self, shape: Sequence[Any], fill: float) -> Any:
        return self.call(torch.full, list(shape), fill, dtype=torch.float32, device=example_of(self._main).device)

    def overwrite(self, target: fx.Node, values: Any) -> fx.Node:
        """Example values have no history, and autograd would refuse to write to one."""
        values = values.reshape(self.numbers(example_of(target).shape))
        with torch.no_grad():
            return node_of(self.proxy(target).copy_(values))

    def conform(self, result: Any, like: Tensor) -> fx.Node:
        """Give `result` the dtype, shape and strides of the value that it replaces. Later views depend on them."""
        if example_of(result.node).dtype != like.dtype:
            result = result.to(like.dtype)
        if not known_equal(example_of(result.node).shape, like.shape):
            result = result.reshape(self.numbers(like.shape))
        if not _same_layout(example_of(result.node), like):
            order = sorted(range(like.ndim), key=lambda dim: -(size_hint(like.stride()[dim]) or 0))
            result = result.permute(order).contiguous().permute([order.index(dim) for dim in range(like.ndim)])
        if not _same_layout(example_of(result.node), like):
            raise SpliceError("the result's strides cannot be reproduced")
        return node_of(result)


def _same_layout(a: Tensor, b: Tensor) -> bool:
    if _private.known_contiguous(a) and _private.known_contiguous(b):
        return True
    return all(
        known_equal(size, 1) or known_equal(i, j) for size, i, j in zip(a.shape, a.stride(), b.stride(), strict=True)
    )


def node_of(proxy: Any) -> fx.Node:
    node: fx.Node = proxy.node
    return node
