"""Recognise `x @ W.T + bias`, however `linear`, `matmul`, `einsum` and autocast took it apart."""

from dataclasses import dataclass

import torch
from torch import Tensor, fx

from ... import _private
from .candidate import Builder
from .graph import aten, call, fake, is_cast, is_visible, known_equal, named
from .region import Region
from .steps import Slice, own_axes
from .view import keeps_order, view_of

_PLAIN = call([aten.mm.default, aten.bmm.default], named("x"), named("w"))
_BIASED = call(aten.addmm.default, named("bias"), named("x"), named("w"), beta=1, alpha=1)


@dataclass(frozen=True)
class Linear:
    """The operands as the user's program has them: they may still need a cast to `dtype`."""

    x: fx.Node  # [..., depth]
    weight: fx.Node  # [columns, depth], or its transpose
    transposed: bool
    bias: fx.Node | None
    dtype: torch.dtype

    @property
    def inputs(self) -> list[fx.Node]:
        """But for `x`."""
        return list(filter(None, [self.weight, self.bias]))

    def shares_rows_with(self, other: "Linear") -> bool:
        """Whether the same rows meet the same one of their matrices."""
        return True

    @property
    def unsaved_factors(self) -> list[fx.Node]:
        """Autograd saves a factor only if the other needs a gradient."""
        pairs = (self.x, self.weight), (self.weight, self.x)
        return [factor for factor, other in pairs if not fake(other).requires_grad]

    @property
    def copied_factors(self) -> list[fx.Node]:
        """Autograd saves these as the product gets them: cast, or folded into a matrix.

        Parameters are left out, since copying a head's would cost every step under autocast much memory.
        """

        def is_copied(tensor: Tensor) -> bool:
            folded = tensor.ndim > 2 and not _private.known_contiguous(tensor)
            return (tensor.dtype != self.dtype or folded) and not isinstance(tensor, torch.nn.Parameter)

        return [factor for factor in (self.x, self.weight) if is_copied(fake(factor))]

    def cast(self, node: fx.Node, proxy: Tensor) -> Tensor:
        return proxy if fake(node).dtype == self.dtype else proxy.to(self.dtype)

    def operands(self, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        """Bring proxies of `x` and `weight` to the form that `F.linear` takes."""
        return self.cast(self.x, x), self._oriented(weight)

    def input(self, graph: Builder) -> Tensor:
        """`x`, as the product gets it."""
        return self.cast(self.x, graph.tensor(self.x))

    def parameters(self, graph: Builder) -> tuple[Tensor, Tensor | None]:
        """The weight and the bias, in the form that `F.linear` takes."""
        bias = None if self.bias is None else self.cast(self.bias, graph.tensor(self.bias))
        if bias is not None and fake(self.bias).ndim != 1:  # type: ignore[arg-type]
            bias = bias.reshape(-1)
        return self._oriented(graph.tensor(self.weight)), bias

    def _oriented(self, weight: Tensor) -> Tensor:
        weight = self.cast(self.weight, weight)
        return weight.t() if self.transposed else weight


def is_row_vector(node: object, columns: int) -> bool:
    """Whether `node` holds one value for each column, the same in every row."""
    if not isinstance(node, fx.Node) or fake(node).ndim == 0 or not fake(node).is_floating_point():
        return False
    return known_equal(fake(node).shape[-1], columns) and known_equal(fake(node).numel(), columns)


def visible_source(region: Region, node: fx.Node) -> fx.Node:
    return region.skip(node, lambda n: not is_visible(n) and (is_cast(n) or keeps_order(n)))


def _weight(region: Region, node: fx.Node) -> tuple[fx.Node, bool] | None:
    """The matrix behind a product's right operand, and whether it is [depth, columns] as that operand is."""
    view = view_of(node, lambda given: is_visible(given) and fake(given).ndim == 2)
    *batch, depth, columns = view.axes
    own = own_axes(fake(view.base).shape)
    # `matmul` may repeat one matrix over a batch.
    if len(own) != 2 or not is_visible(view.base) or any(span.axis is not None for spans in batch for span in spans):
        return None
    region.nodes.update(view.nodes)
    whole = not any(isinstance(step, Slice) for step in view.steps)
    orders = {False: own[::-1], True: own}
    return next(
        (
            (view.base, transposed)
            for transposed, axes in orders.items()
            if whole and known_equal((depth, columns), axes)
        ),
        None,
    )


def match_linear(region: Region, product: fx.Node, scaled: bool = False) -> Linear | str:
    """The operands of one of `PRODUCTS`, or why it is not a linear layer.

    With `scaled`, the caller accounts for `addmm`'s coefficients, which are numbers other than 0.
    """
    found = region.take(_PLAIN, product) or region.take(_BIASED, product)
    if (
        found is None
        and scaled
        and product.target is aten.addmm.default
        and all(map(region.number, product.kwargs.values()))
    ):
        region.nodes.add(product)
        found = dict(zip(("bias", "x", "w"), product.args, strict=True))
    if found is None:
        return "the product is scaled"
    depth, columns = fake(found["w"]).shape[-2:]
    if (weight := _weight(region, found["w"])) is None:
        return "the product's right operand is not a single matrix"
    x = visible_source(region, found["x"])
    if fake(x).ndim == 0 or not known_equal(fake(x).shape[-1], depth):
        return "the product does not run along the last axis of its left operand"
    bias = visible_source(region, found["bias"]) if "bias" in found else None
    if bias is not None and not is_row_vector(bias, columns):
        return "what is added to the product is not one value for each column"
    return Linear(x, *weight, bias, fake(product).dtype)
