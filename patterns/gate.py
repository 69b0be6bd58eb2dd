"""Gated activations: `activation(a) * b`."""

from collections.abc import Iterator
from dataclasses import dataclass
from operator import getitem

import torch
from torch import fx

from .. import _private, ops
from .._settings import Settings
from .base import Builder, Match, Region, Replacement
from .nodes import aten, call, is_cast, named, same, source_of, summary, value

_A = named("a")
_RELU = call(aten.relu.default, _A)
_ACTIVATIONS = [
    ("gelu", call(aten.gelu.default, _A, approximate="none")),
    ("gelu_tanh", call(aten.gelu.default, _A, approximate="tanh")),
    ("silu", call(aten.silu.default, _A)),
    ("relu", _RELU),
    ("squared_relu", call(aten.pow.Tensor_Scalar, _RELU, named("exponent"))),
    ("squared_relu", call(aten.mul.Tensor, _RELU, _RELU)),
    ("leaky_relu", call(aten.leaky_relu.default, _A, named("slope"))),
]
_PRODUCTS = (aten.mm.default, aten.addmm.default, aten.bmm.default, aten.convolution.default, _private.GROUPED_MM)


def _is_view(node: fx.Node) -> bool:
    return node.target in (getitem, _private.UNSAFE_VIEW) or getattr(node.target, "is_view", False)


def _comes_from_memory(node: fx.Node) -> bool:
    """Whether stock Inductor, too, has to write this value out."""
    while _is_view(node):
        node = source_of(node)
    return node.op == "placeholder" or node.target in _PRODUCTS


def _goes_to_memory(node: fx.Node) -> bool:
    return all(
        _goes_to_memory(user) if _is_view(user) else user.op == "output" or user.target in _PRODUCTS
        for user in node.users
    )


@dataclass
class Gate(Match):
    family = "gate"

    activation: str
    slope: float

    @classmethod
    def find(cls, graph: fx.Graph, settings: Settings) -> Iterator[Match]:
        for product in graph.find_nodes(op="call_function", target=aten.mul.Tensor):
            if len(product.all_input_nodes) == 2:
                left, right = product.all_input_nodes
                if gate := cls._match(product, left, right) or cls._match(product, right, left):
                    yield gate

    @classmethod
    def _match(cls, product: fx.Node, activated: fx.Node, b: fx.Node) -> "Gate | None":
        for activation, pattern in _ACTIVATIONS:
            region = Region({product})
            found = region.take(pattern, region.skip(activated, is_cast))
            if found is None or region.number(found.get("exponent", 2)) != 2:
                continue
            if (slope := region.number(found.get("slope", 0.0))) is None:
                continue
            # `silu(a.float()).to(a.dtype) * b` asks for the fp32 arithmetic that the kernel does anyway.
            a = found["a"]
            if value(a).dtype != value(b).dtype and is_cast(a) and value(a).dtype == torch.float32:
                region.nodes.add(a)
                a = source_of(a)
            return cls(product, (a, b), region, activation, float(slope))
        return None

    def unsupported(self) -> str | None:
        a, b = self.inputs
        if not same(value(a).shape, value(b).shape):
            return f"the operands are broadcast: {summary(a)} and {summary(b)}"
        if not value(a).dtype == value(b).dtype == value(self.output).dtype:
            return f"the dtypes differ: {summary(a)} and {summary(b)} give {summary(self.output)}"
        return self.lossy_cast(value(a).dtype)

    def unprofitable(self) -> str | None:
        """A gate is bound by memory traffic, so the op is level with stock unless it adds some."""
        if self.shares_intermediates():
            return "the activation is used elsewhere too"
        if not self.needs_grad:
            return None
        # Inductor's partitioner recomputes pointwise chains in the backward, but never through a custom op.
        if not all(map(_comes_from_memory, self.inputs)) or not _goes_to_memory(self.output):
            return "stock Inductor can recompute the ops around this gate, where the fused op would have to save them"
        if not _private.known_contiguous(value(self.output)):
            return "the gradients would be written in another layout than the operands have"
        return None

    def replace(self, graph: Builder) -> Replacement:
        a, b = map(graph.tensor, self.inputs)
        return Replacement({self.output: ops.gate(a, b, self.activation, negative_slope=self.slope)})

    def describe(self) -> str:
        return f"{self.activation}(a) * b on {summary(self.output)}"
