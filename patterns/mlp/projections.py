"""Follow every linear layer forward, for as long as each entry is a formula in one or two of the same `x`'s."""

from collections import defaultdict
from dataclasses import replace
from typing import Any, ClassVar

from torch import fx

from ..core.graph import PRODUCTS, fake, is_visible, known_equal
from ..core.lift import Lifted, Lifter, follow, leaf_of
from ..core.linear import Linear, is_row_vector, match_linear
from ..core.region import Region
from ..core.steps import Span
from ..core.view import View, spans_of, steps_of
from .operands import Derived, Operand
from .sums import Term, terms_of, with_adapters

_LARGEST = 200  # nodes behind one value


def _part(whole: Operand, view: View, region: Region) -> Operand | None:
    """What a view has of a layer's result, if that is all of its rows and at least every other column."""
    if view.keeps_order:
        return whole
    last = fake(view.base).ndim - 1
    if view.entries is None or not known_equal(fake(view.base).shape[last], whole.columns):
        return None
    spans, starts = view.entries
    *rows, (_, width, step) = spans if spans and spans[-1].axis == last else [*spans, Span(last, 1)]
    if not known_equal(rows, [span for span in spans_of(view.base) if span.axis != last]):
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
    own, spans = spans_of(view.base), view.entries and view.entries.spans
    return spans is not None and known_equal(spans[1:] if spans and spans[0].axis is None else spans, own)


class Projections:
    anchors: ClassVar[tuple[Any, ...]] = PRODUCTS
    takes_adapters: ClassVar[bool] = True

    def __init__(self, graph: fx.Graph) -> None:
        self.values: dict[fx.Node, Derived] = {}
        self.after: dict[fx.Node, list[fx.Node]] = defaultdict(list)  # those, by the last product that they read
        # For an input, its linear layers' results as the program has them: with each number of their adapters.
        self.results: dict[fx.Node, dict[tuple[fx.Node, int], fx.Node]] = defaultdict(dict)
        self._layers: dict[fx.Node, Derived] = {}  # products, and the sums with their biases and adapters
        self._followed: set[fx.Node] = set()
        self._lift = Lifter(lambda node: node in self._layers or (node not in self._followed and is_visible(node)))
        follow((node for op in self.anchors for node in graph.find_nodes(op="call_function", target=op)), self._visit)

    def layers_of(self, x: fx.Node) -> list[tuple[fx.Node, Derived]]:
        """Those with the most adapters first."""
        layers = ((node, self.values[node]) for node in self.results[x].values())
        return sorted(layers, key=lambda layer: -len(layer[1].first.adapters))

    def _visit(self, node: fx.Node) -> bool:
        terms: list[Term] = []
        if node.target in self.anchors:
            linear = self._linear(region := Region(), node)
            derived = None if linear is None else self._begin(node, Operand(node, linear), region)
        elif (lifted := self._lift(node)) is None or lifted.detached or len(lifted.region.nodes) > _LARGEST:
            return False
        elif self.takes_adapters and (adapted := with_adapters(terms := terms_of(lifted, self._layers), self.values)):
            derived = self._begin(node, adapted[0], replace(lifted.region | adapted[1], numbers={}))
        else:
            derived = self._extended(node, lifted)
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

    def _linear(self, region: Region, product: fx.Node) -> Linear | None:
        linear = match_linear(region, product)
        return None if isinstance(linear, str) else linear

    def _extended(self, node: fx.Node, lifted: Lifted) -> Derived | None:
        """A layer with one more part, or else a formula."""
        derived = self._derived(lifted)
        return derived and (self._with_bias(node, derived) or derived)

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
