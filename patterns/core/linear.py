"""Recognise `x @ W.T + bias`, however `linear`, `matmul`, `einsum` and autocast took it apart."""

from dataclasses import dataclass

import torch
from torch import Tensor, fx

from ... import _private
from .candidate import Builder, Region
from .graph import TRANSPOSES, aten, call, is_cast, is_held, keeps_order, long_axes_order, named, same, source_of, value

PRODUCTS = (aten.mm.default, aten.addmm.default, aten.bmm.default)
_PLAIN = call([aten.mm.default, aten.bmm.default], named("x"), named("w"))
_BIASED = call(aten.addmm.default, named("bias"), named("x"), named("w"), beta=1, alpha=1)


@dataclass(frozen=True)
class Linear:
    """The operands as the user's program holds them: they may still need a cast to `dtype`."""

    x: fx.Node  # [..., depth]
    weight: fx.Node  # [columns, depth], or its transpose
    transposed: bool
    bias: fx.Node | None
    dtype: torch.dtype

    @property
    def unsaved_factors(self) -> list[fx.Node]:
        """Autograd saves a factor only if the other needs a gradient."""
        pairs = (self.x, self.weight), (self.weight, self.x)
        return [factor for factor, other in pairs if not value(other).requires_grad]

    @property
    def copied_factors(self) -> list[fx.Node]:
        """Autograd saves these as the product gets them: cast, or folded into a matrix.

        Parameters are left out, since copying a head's would cost every step under autocast much memory.
        """

        def is_copied(tensor: Tensor) -> bool:
            folded = tensor.ndim > 2 and not _private.known_contiguous(tensor)
            return (tensor.dtype != self.dtype or folded) and not isinstance(tensor, torch.nn.Parameter)

        return [factor for factor in (self.x, self.weight) if is_copied(value(factor))]

    def cast(self, node: fx.Node, proxy: Tensor) -> Tensor:
        return proxy if value(node).dtype == self.dtype else proxy.to(self.dtype)

    def operands(self, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        """Bring proxies of `x` and `weight` to the form that `F.linear` takes."""
        return self.cast(self.x, x), self._oriented(weight)

    def parameters(self, graph: Builder) -> tuple[Tensor, Tensor | None]:
        """The weight and the bias, likewise."""
        bias = None if self.bias is None else self.cast(self.bias, graph.tensor(self.bias))
        if bias is not None and value(self.bias).ndim != 1:  # type: ignore[arg-type]
            bias = bias.reshape(-1)
        return self._oriented(graph.tensor(self.weight)), bias

    def _oriented(self, weight: Tensor) -> Tensor:
        weight = self.cast(self.weight, weight)
        return weight.t() if self.transposed else weight


def is_row_vector(node: object, columns: int) -> bool:
    """Whether `node` holds one value for each column, the same in every row."""
    if not isinstance(node, fx.Node) or value(node).ndim == 0 or not value(node).is_floating_point():
        return False
    return same(value(node).shape[-1], columns) and same(value(node).numel(), columns)


def _long_sizes(node: fx.Node) -> list[int]:
    return [size for size in value(node).shape if not same(size, 1)]


def held_source(region: Region, node: fx.Node) -> fx.Node:
    return region.skip(node, lambda n: not is_held(n) and (is_cast(n) or keeps_order(n)))


def _weight(region: Region, node: fx.Node) -> tuple[fx.Node, bool] | None:
    """The matrix behind a product's right operand, and whether it is [depth, columns] as that operand is."""
    sides = value(node).shape[-2:]
    if value(node).ndim == 3 and not same(value(node).shape[0], 1):  # `matmul` may repeat one matrix over a batch.
        node = region.skip(node, lambda n: keeps_order(n) and same(value(source_of(n)).shape[-2:], sides))
        if node.target is not aten.expand.default or not same(value(source_of(node)).shape, sides):
            return None
        region.nodes.add(node)
        node = source_of(node)
    transposed = True
    while not (is_held(node) and value(node).ndim == 2):
        if node.target is aten.t.default or (node.target in TRANSPOSES and not keeps_order(node)):
            if len(long_axes_order(node)) > 2:
                return None
            transposed = not transposed
        elif not (is_cast(node) or (keeps_order(node) and same(_long_sizes(node), _long_sizes(source_of(node))))):
            return None
        region.nodes.add(node)
        node = source_of(node)
    return (node, transposed) if same(value(node).shape, sides if transposed else sides[::-1]) else None


def match_linear(region: Region, product: fx.Node) -> Linear | str:
    """The operands of one of `PRODUCTS`, or why it is not a linear layer."""
    found = region.take(_PLAIN, product) or region.take(_BIASED, product)
    if found is None:
        return "the product is scaled"
    depth, columns = value(found["w"]).shape[-2:]
    if (weight := _weight(region, found["w"])) is None:
        return "the product's right operand is not a single matrix"
    x = held_source(region, found["x"])
    if value(x).ndim == 0 or not same(value(x).shape[-1], depth):
        return "the product does not run along the last axis of its left operand"
    bias = held_source(region, found["bias"]) if "bias" in found else None
    if bias is not None and not is_row_vector(bias, columns):
        return "what is added to the product is not one value for each column"
    return Linear(x, *weight, bias, value(product).dtype)
