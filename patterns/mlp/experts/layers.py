"""Linear layers with a weight for each expert, and the formulas in their results."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx

from .... import _private
from ...core.candidate import Builder
from ...core.graph import aten, fake, is_cast, is_visible, known_equal, source_of
from ...core.lift import Lifted
from ...core.linear import Linear, visible_source
from ...core.region import Region
from ...core.steps import Slice, own_axes
from ...core.view import View, broadcast, view_of
from ..operands import Derived
from ..projections import Projections
from .rows import Bias, Mask, Step, is_per_product

ANCHORS = _private.GROUPED_MM, aten.bmm.default, aten.baddbmm.default


@dataclass(frozen=True)
class Grouped(Linear):
    """The weight has a matrix for each expert, and the bias is a table."""

    ends: fx.Node | None = None  # Without them, all experts have as many rows.
    bias_rows: fx.Node | None = None
    mask: Mask | None = None  # of the result, after the bias

    @property
    def count(self) -> Any:
        return fake(self.weight).shape[0]

    @property
    def inputs(self) -> list[fx.Node]:
        return list(filter(None, [self.weight, self.bias, self.ends, self.bias_rows, self.mask and self.mask.node]))

    def shares_rows_with(self, other: Linear) -> bool:
        return isinstance(other, Grouped) and self.ends is other.ends and known_equal(self.count, other.count)

    def with_bias(self, bias: Bias) -> "Grouped":
        return replace(self, bias=bias.table, bias_rows=bias.rows)

    def parameters(self, graph: Builder) -> tuple[Tensor, Tensor | None]:
        weight = self.cast(self.weight, graph.tensor(self.weight))
        bias = None if self.bias is None else self.cast(self.bias, graph.tensor(self.bias)).flatten(0, -2)
        return weight.transpose(1, 2) if self.transposed else weight, bias

    def _counted(self, graph: Builder, end: Any) -> Tensor:
        return graph.call(torch.arange, graph.number(end), dtype=torch.int32, device=fake(self.weight).device)  # type: ignore[no-any-return]

    def ends_of(self, graph: Builder, rows: Any) -> Tensor:
        if self.ends is not None:
            return graph.tensor(self.ends)
        return (self._counted(graph, self.count) + 1) * graph.number(rows // self.count)  # type: ignore[no-any-return]

    def bias_rows_of(self, graph: Builder, rows: Any) -> Tensor | None:
        if self.bias is None or self.bias_rows is not None:
            return None if self.bias_rows is None else graph.tensor(self.bias_rows)
        return self._counted(graph, rows) // graph.number(rows // self.count)  # type: ignore[no-any-return]


def batch_of(product: fx.Node) -> tuple[Any, Any] | None:
    return None if product.target is _private.GROUPED_MM else (fake(product).shape[0], fake(product).shape[1])


def _grouped(region: Region, product: fx.Node) -> Grouped | None:
    arguments: Any = product.args
    ends, bias, dtype = None, None, fake(product).dtype
    if product.target is _private.GROUPED_MM:
        x, weight, ends, *options = arguments
        if (fake(x).ndim, fake(weight).ndim) != (2, 3) or ends is None or any(options):
            return None
    else:
        *biases, x, weight = arguments
        bias = visible_source(region, biases[0]) if biases else None
        view = bias and View(bias, broadcast(fake(bias).shape, fake(product).shape))
        if view and not (set(product.kwargs.values()) == {1} and is_per_product(view, *fake(product).shape)):
            return None
    view = view_of(weight, lambda given: is_visible(given) and fake(given).ndim == 3)
    own, depth = own_axes(fake(view.base).shape), fake(x).shape[-1]
    if len(own) != 3 or not is_visible(view.base) or any(isinstance(step, Slice) for step in view.steps):
        return None
    if not (transposed := known_equal(view.axes, own)) and not known_equal(view.axes, (own[0], own[2], own[1])):
        return None
    region.nodes.update((product, *view.nodes))
    x = visible_source(region, x)
    if is_cast(x) and fake(x).dtype == dtype and len(x.users) == 1 and is_visible(source_of(x)):
        x = region.skip(x, lambda given: given is x)  # Each of two projections may have made its own.
    fits = known_equal(fake(x).shape[-1:], [depth])
    return Grouped(x, view.base, transposed, bias, dtype, ends) if fits else None


class GroupedProjections(Projections):
    anchors, takes_adapters = ANCHORS, False

    def _linear(self, region: Region, product: fx.Node) -> Linear | None:
        return _grouped(region, product)

    def _extended(self, node: fx.Node, lifted: Lifted) -> Derived | None:
        """By a bias, and then a mask."""
        base = next((view.base for view in lifted.leaves.values() if view.base in self._layers), None)
        if base is None:
            return None
        operand, region = self._layers[base].first, lifted.region | self._layers[base].region
        linear, step = operand.linear, Step(lifted, base, operand.columns)
        assert isinstance(linear, Grouped)
        if linear.mask is None and (mask := step.mask()):
            return self._begin(node, operand._replace(linear=replace(linear, mask=mask)), region)
        if not (linear.mask or linear.bias) and (bias := step.bias(region, batch_of(operand.product))):
            return self._begin(node, operand._replace(linear=linear.with_bias(bias)), region)
        return self._derived(lifted)
