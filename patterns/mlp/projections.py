"""Follow every linear layer forward, for as long as each entry is a formula in one or two of the same `x`'s."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import fx

from ... import _private
from ...kernels.formula.expr import Expr, apply, variable
from ..core.candidate import Region
from ..core.cost import all_of
from ..core.graph import aten, is_held, keeps_order, same, source_of, value
from ..core.lift import is_view, lift, operands_of
from ..core.linear import PRODUCTS, Linear, held_source, is_row_vector, match_linear

_LARGEST = 200  # nodes behind one value


class Operand(NamedTuple):
    """A linear layer's result, or every other column of it, or half of them."""

    product: fx.Node
    linear: Linear
    packing: str | None = None
    part: int = 0

    @property
    def columns(self) -> Any:
        return value(self.product).shape[-1]

    @property
    def width(self) -> Any:
        return self.columns // 2 if self.packing else self.columns

    @property
    def rows(self) -> Any:
        return math.prod(value(self.product).shape[:-1])

    def pairs_with(self, other: "Operand") -> bool:
        if self.packing or other.packing:
            return self == other._replace(part=1 - other.part)
        alike = (self.linear.x, self.linear.dtype) == (other.linear.x, other.linear.dtype)
        return alike and self.product is not other.product and same(self.width, other.width)


@dataclass(frozen=True)
class Derived:
    """A tensor with an entry for each of its operands', in their order."""

    formula: Expr
    operands: dict[Operand, Expr]
    vectors: dict[fx.Node, Expr]  # tensors with one value for each column, or one in all
    region: Region

    @property
    def first(self) -> Operand:
        return next(iter(self.operands))

    @property
    def is_bare(self) -> bool:
        """Whether it is a linear layer's result and no more."""
        return list(self.operands.values()) == [self.formula] and not self.first.packing and not self.vectors

    def through(self, *nodes: fx.Node) -> "Derived":
        region = Region(set(nodes))
        region.merge(self.region)
        return replace(self, region=region)


class Projections:
    def __init__(self, graph: fx.Graph) -> None:
        self.values: dict[fx.Node, Derived] = {}
        self._symbols: dict[Operand | fx.Node, Expr] = {}
        for node in graph.nodes:
            found = self._follow(node)
            if found is not None and len(found.region.nodes) <= _LARGEST:
                self.values[node] = found

    def _symbol(self, meaning: Operand | fx.Node) -> Expr:
        return self._symbols.setdefault(meaning, variable(f"u{len(self._symbols)}"))

    def _start(self, operand: Operand, region: Region) -> Derived:
        return Derived(self._symbol(operand), {operand: self._symbol(operand)}, {}, region)

    def _follow(self, node: fx.Node) -> Derived | None:
        if node.target in PRODUCTS:
            linear = match_linear(region := Region(), node)
            return None if isinstance(linear, str) else self._start(Operand(node, linear), region)
        if node.op != "call_function" or not node.all_input_nodes:
            return None
        if any(given in self.values for given in operands_of(node)):
            return self._with_bias(node) or self._elementwise(node)
        source = self.values.get(source_of(node))
        if source is not None and keeps_order(node):
            return source.through(node)
        if source is not None and node.target is aten.glu.default:
            return self._glu(node, source)
        return self._columns(node) if is_view(node) and is_held(node) else None

    def _with_bias(self, node: fx.Node) -> Derived | None:
        if node.target is not aten.add.Tensor or node.kwargs["alpha"] != 1 or len(operands_of(node)) != 2:
            return None
        product, bias = sorted(operands_of(node), key=lambda given: given not in self.values)
        source = self.values[product]
        if bias in self.values or not source.is_bare or source.first.linear.bias is not None:
            return None
        fits = same(value(node).shape, value(product).shape) and value(bias).dtype == source.first.linear.dtype
        if not fits or not is_row_vector(bias, source.first.width):
            return None
        region = source.through(node).region
        linear = replace(source.first.linear, bias=held_source(region, bias))
        return self._start(source.first._replace(linear=linear), region)

    def _elementwise(self, node: fx.Node) -> Derived | None:
        region, formulas = Region(), {}
        operands: dict[Operand, Expr] = {}
        vectors: dict[fx.Node, Expr] = {}
        for given in operands_of(node):
            if (source := self.values.get(given)) is not None:
                if not same(value(given).shape, value(node).shape):
                    return None
                region.merge(source.region)
                formulas[given], operands, vectors = (
                    source.formula,
                    operands | source.operands,
                    vectors | source.vectors,
                )
        first, *others = operands
        if len(others) > 1 or not all(map(first.pairs_with, others)):
            return None
        for given in operands_of(node):
            if given not in formulas:
                scalar = value(given).is_floating_point() and same(value(given).numel(), 1)
                if not (scalar or is_row_vector(given, first.width)):
                    return None
                held = held_source(region, given)
                formulas[given] = vectors[held] = self._symbol(held)
        formula = lift(region, node, formulas.__getitem__)
        return None if formula is None else Derived(formula, operands, vectors, region)

    def _part(self, whole: Derived, packing: str, part: int) -> Derived | None:
        if len(whole.operands) > 1 or whole.first.packing or whole.vectors:
            return None
        operand = whole.first._replace(packing=packing, part=part)
        formula = whole.formula.replaced({whole.operands[whole.first]: self._symbol(operand)})
        return replace(self._start(operand, whole.region), formula=formula)

    def _glu(self, node: fx.Node, whole: Derived) -> Derived | None:
        shape = value(source_of(node)).shape
        if node.args[1] not in (-1, len(shape) - 1) or not same(shape[-1], whole.first.columns):
            return None
        a, b = (self._part(whole.through(node), "halves", part) for part in (0, 1))
        if a is None or b is None:
            return None
        return Derived(apply("glu", a.formula, b.formula), a.operands | b.operands, {}, a.region)

    def _columns(self, node: fx.Node) -> Derived | None:
        """Judged by strides, so that it does not matter which views took the columns apart."""
        views = [node]
        while views[-1].target is not aten.detach.default and is_view(source_of(views[-1])):
            if source_of(views[-1]) in self.values:
                break
            views.append(source_of(views[-1]))
        base = source_of(views[-1])
        if base not in self.values or views[-1].target is aten.detach.default:
            return None
        whole, tensor = self.values[base].through(*views), value(node)
        if not _private.is_plain(tensor) or tensor.ndim == 0:
            return None
        width, pitch = tensor.shape[-1], whole.first.columns
        if not (Region().assume(is_half := 2 * width == pitch) and _private.known_contiguous(value(base))):
            return None
        conditions = [tensor.dtype == value(base).dtype, is_half]
        for size, stride in reversed(list(zip(tensor.shape[:-1], tensor.stride()[:-1], strict=True))):
            conditions.append(same(size, 1) or stride == pitch)
            pitch = pitch * size
        conditions.append(pitch == value(base).numel())
        for packing, step, second in (("halves", 1, width), ("interleaved", 2, 1)):
            for part in (0, 1):
                fits = all_of(*conditions, tensor.stride(-1) == step, tensor.storage_offset() == part * second)
                if Region().assume(fits) and whole.region.assume(fits):
                    return self._part(whole, packing, part)
        return None
