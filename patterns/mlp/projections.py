"""Follow every linear layer forward, for as long as each entry is a formula in one or two of the same `x`'s."""

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import fx

from ...kernels.formula.expr import Expr
from ...ops._mlp.projection import Layer
from ..core.candidate import Builder
from ..core.graph import PRODUCTS, fake, is_cast, is_visible, known_equal
from ..core.lift import Lifted, Lifter, follow, leaf_of
from ..core.linear import Linear, is_row_vector, match_linear
from ..core.region import Region
from ..core.steps import Span, own_axes
from ..core.view import View, keeps_order, steps_of
from .adapters import LowRank, Scale, depth_of, is_thin, joined, scales_in

_LARGEST = 200  # nodes behind one value


class Operand(NamedTuple):
    """A linear layer's result, or every other column of it, or half of them."""

    product: fx.Node
    linear: Linear
    packing: str | None = None
    part: int = 0
    adapters: tuple[LowRank, ...] = ()

    @property
    def inputs(self) -> list[fx.Node]:
        """But for `x`."""
        own = filter(None, [self.linear.weight, self.linear.bias])
        return [*own, *(node for adapter in self.adapters for node in adapter.inputs)]

    def unsupported(self) -> str | None:
        return next(filter(None, (adapter.unsupported(self.linear.dtype) for adapter in self.adapters)), None)

    def layer(self, graph: Builder) -> Layer:
        return Layer(*self.linear.parameters(graph), *joined(graph, [self.adapters]))

    @property
    def columns(self) -> Any:
        return fake(self.product).shape[-1]

    @property
    def width(self) -> Any:
        return self.columns // 2 if self.packing else self.columns

    @property
    def rows(self) -> Any:
        return math.prod(fake(self.product).shape[:-1])

    def pairs_with(self, other: "Operand") -> bool:
        if self.packing or other.packing:
            return self == other._replace(part=1 - other.part)
        alike = (self.linear.x, self.linear.dtype) == (other.linear.x, other.linear.dtype)
        return alike and self.product is not other.product and known_equal(self.width, other.width)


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


def _spans(node: fx.Node) -> list[Span]:
    return [span for spans in own_axes(fake(node).shape) for span in spans]


def _part(whole: Operand, view: View, region: Region) -> Operand | None:
    """What a view has of a layer's result, if that is all of its rows and at least every other column."""
    if view.keeps_order:
        return whole
    last = fake(view.base).ndim - 1
    if view.entries is None or not known_equal(fake(view.base).shape[last], whole.columns):
        return None
    spans, starts = view.entries
    *rows, (_, width, step) = spans if spans and spans[-1].axis == last else [*spans, Span(last, 1)]
    if not known_equal(rows, [span for span in _spans(view.base) if span.axis != last]):
        return None
    for packing, own_step, second in (("halves", 1, width), ("interleaved", 2, 1)):
        for part in (0, 1):
            fits = (2 * width == whole.columns) & (step == own_step) & (starts[last] == part * second)
            if Region().assume(fits) and region.assume(fits):
                return whole._replace(packing=packing, part=part)
    return None


def _is_vector(view: View, width: Any) -> bool:
    """Whether it has one value for each column, or one in all."""
    base = fake(view.base)
    if not base.is_floating_point() or not (known_equal(base.numel(), 1) or known_equal(base.numel(), width)):
        return False
    own, spans = _spans(view.base), view.entries and view.entries.spans
    return spans is not None and known_equal(spans[1:] if spans and spans[0].axis is None else spans, own)


class Projections:
    def __init__(self, graph: fx.Graph) -> None:
        self.values: dict[fx.Node, Derived] = {}
        self.after: dict[fx.Node, list[fx.Node]] = defaultdict(list)  # those, by the last product that they read
        # For an input, its linear layers' results as the program has them: with each number of their adapters.
        self.results: dict[fx.Node, dict[tuple[fx.Node, int], fx.Node]] = defaultdict(dict)
        self._layers: dict[fx.Node, Derived] = {}  # products, and the sums with their biases and adapters
        self._followed: set[fx.Node] = set()
        self._lift = Lifter(lambda node: node in self._layers or (node not in self._followed and is_visible(node)))
        follow((node for op in PRODUCTS for node in graph.find_nodes(op="call_function", target=op)), self._visit)

    def layers_of(self, x: fx.Node) -> list[tuple[fx.Node, Derived]]:
        """Those with the most adapters first."""
        layers = ((node, self.values[node]) for node in self.results[x].values())
        return sorted(layers, key=lambda layer: -len(layer[1].first.adapters))

    def _visit(self, node: fx.Node) -> bool:
        terms: list[tuple[Derived, Scale]] = []
        if node.target in PRODUCTS:
            linear = match_linear(region := Region(), node)
            derived = None if isinstance(linear, str) else self._begin(node, Operand(node, linear), region)
        elif (lifted := self._lift(node)) is None or lifted.detached or len(lifted.region.nodes) > _LARGEST:
            return False
        elif not (terms := self._terms(lifted)) or not (derived := self._with_adapters(node, lifted, terms)):
            derived = self._derived(lifted)
            derived = derived and (self._with_bias(node, derived) or derived)
        if derived is not None:
            self.values[node] = derived
            self.after[max(operand.product for operand in derived.operands)].append(node)
            first = derived.first
            if derived.is_bare and is_visible(node) and fake(node).dtype == first.linear.dtype:
                self.results[first.linear.x].setdefault((first.product, len(first.adapters)), node)
        elif steps_of(node) is None and not terms:  # A later view may yet take the columns apart.
            return False
        self._followed.add(node)
        return True

    def _begin(self, node: fx.Node, operand: Operand, region: Region) -> Derived:
        leaf = leaf_of(node).formula
        self._layers[node] = Derived(leaf, {operand: leaf}, {}, region)
        return self._layers[node]

    def _derived(self, lifted: Lifted) -> Derived | None:
        region, operands, others = lifted.region | Region(), {}, {}
        for leaf, view in lifted.leaves.items():
            if (layer := self._layers.get(view.base)) is None:
                others[view] = leaf
            elif operand := _part(layer.first, view, region := region | layer.region):
                operands[operand] = leaf
        vectors = {view.base: leaf for view, leaf in others.items()}
        if not 0 < len(operands) <= 2 or len(operands) + len(vectors) < len(lifted.leaves):
            return None
        first, *second = operands
        fits = all(map(first.pairs_with, second)) and all(_is_vector(view, first.width) for view in others)
        return Derived(lifted.formula, operands, vectors, region) if fits else None

    def _terms(self, lifted: Lifted) -> list[tuple[Derived, Scale]]:
        """If it is a sum of scaled layers of one shape, the deepest first."""
        views, scales = lifted.leaves, scales_in(lifted.formula, lifted.region.numbers)
        if not scales or scales.keys() != views.keys():
            return []
        if not all(view.base in self._layers and view.keeps_order for view in views.values()):
            return []
        terms = [(self._layers[views[leaf].base], scale) for leaf, scale in scales.items()]
        alike = all(known_equal(layer.first.columns, terms[0][0].first.columns) for layer, _ in terms)
        return sorted(terms, key=lambda term: -depth_of(term[0].first.linear)) if alike else []

    def _low_rank(self, expand: Linear, base: Linear) -> tuple[LowRank, Region]:
        """With the product before it, if the op can compute that from the base's input."""
        low = self.values.get(expand.x)
        scales = low and not low.vectors and not low.first.packing and scales_in(low.formula, low.region.numbers)
        if low is None or not scales or len(low.operands) > 1 or low.first.adapters:
            return LowRank(expand, ()), Region()
        reduce, region = low.first.linear, low.region | Region()
        x = region.skip(reduce.x, lambda node: node is not base.x and (is_cast(node) or keeps_order(node)))
        is_exact = base.dtype in (reduce.dtype, fake(base.x).dtype)  # The op rounds `x` for the base.
        fits = x is base.x and is_exact and reduce.bias is None and reduce.dtype == expand.dtype
        fits = fits and known_equal(fake(reduce.x).shape[-1], fake(x).shape[-1])
        fits = fits and known_equal(low.first.columns, fake(expand.x).shape[-1])
        if not fits or len(expand.x.users) > 1 or region.is_read_before(expand.x):
            return LowRank(expand, ()), Region()
        return LowRank(expand, scales[low.operands[low.first]], reduce), region

    def _with_adapters(self, node: fx.Node, lifted: Lifted, terms: list[tuple[Derived, Scale]]) -> Derived | None:
        (base, own_scale), *others = terms
        operand, region = base.first, lifted.region | base.region
        if (
            own_scale
            or not others
            or not all(is_thin(it.first.linear, operand.linear, operand.columns) for it, _ in others)
        ):
            return None
        for other, scale in others:
            adapter, before = self._low_rank(other.first.linear, operand.linear)
            if any(it.reduce for it in other.first.adapters):  # Those read another input than this base's.
                return None
            added = (it.times(scale) for it in (adapter, *other.first.adapters))
            operand, region = operand._replace(adapters=(*operand.adapters, *added)), region | other.region | before
        return self._begin(node, operand, replace(region, numbers={}))

    def _with_bias(self, node: fx.Node, derived: Derived) -> Derived | None:
        """A bias that is added apart."""
        (operand, *_), terms = derived.operands, {*derived.operands.values(), *derived.vectors.values()}
        if derived.formula.op != "add" or len(derived.vectors) != 1 or set(derived.formula.args) != terms:
            return None
        (bias,), linear = derived.vectors, operand.linear
        fits = not operand.packing and linear.bias is None and fake(bias).dtype == linear.dtype
        if not fits or not is_row_vector(bias, operand.width):
            return None
        return self._begin(node, operand._replace(linear=replace(linear, bias=bias)), derived.region)
