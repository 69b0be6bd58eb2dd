"""Recognise thin products that are added to a linear layer's, as in `x @ W.T + s * (x @ A.T) @ B.T`."""

from collections.abc import Mapping
from typing import NamedTuple

from torch import fx

from ..core.graph import fake, is_cast, known_equal
from ..core.lift import Lifted
from ..core.linear import Linear
from ..core.low_rank import LowRank, Scale, depth_of, is_thin, scales_in
from ..core.region import Region
from ..core.view import keeps_order
from .operands import Derived, Operand

Values = Mapping[fx.Node, Derived]


class Term(NamedTuple):
    layer: Operand
    scale: Scale
    region: Region


def terms_of(lifted: Lifted, layers: Values) -> list[Term]:
    """If it is a sum of scaled `layers` of one shape, the deepest first."""
    views, scales = lifted.leaves, scales_in(lifted.formula, lifted.region.numbers)
    if not scales or scales.keys() != views.keys():
        return []
    if not all(view.base in layers and view.keeps_order for view in views.values()):
        return []
    terms = [Term((layer := layers[views[leaf].base]).first, scale, layer.region) for leaf, scale in scales.items()]
    alike = all(known_equal(term.layer.columns, terms[0].layer.columns) for term in terms)
    return sorted(terms, key=lambda term: -depth_of(term.layer.linear)) if alike else []


def _is_thin(term: Operand, base: Operand) -> bool:
    """A term's own adapters may come along, unless they reduce its input, which is not the base's."""
    return is_thin(term.linear, base.linear, base.columns) and not any(adapter.reduce for adapter in term.adapters)


def _with_reduction(expand: Linear, base: Linear, values: Values) -> tuple[LowRank, Region] | None:
    """If the op can compute the thin tensor from the base's input."""
    if (low := values.get(expand.x)) is None or low.vectors or len(low.operands) > 1:
        return None
    scales, first, region = scales_in(low.formula, low.region.numbers), low.first, low.region | Region()
    reduce = first.linear
    if not scales or first.packing or first.adapters or reduce.bias is not None or reduce.dtype != expand.dtype:
        return None
    x = region.skip(reduce.x, lambda node: node is not base.x and (is_cast(node) or keeps_order(node)))
    is_exact = base.dtype in (reduce.dtype, fake(base.x).dtype)  # The op rounds `x` for the base.
    fits = known_equal((fake(x).shape[-1], first.columns), (fake(reduce.x).shape[-1], fake(expand.x).shape[-1]))
    if x is not base.x or not is_exact or not fits or len(expand.x.users) > 1 or region.is_read_before(expand.x):
        return None
    return LowRank(expand, scales[low.operands[first]], reduce), region


def with_adapters(terms: list[Term], values: Values) -> tuple[Operand, Region] | None:
    """The first term, with the others as its adapters."""
    if len(terms) < 2:
        return None
    (base, own_scale, region), *others = terms
    if own_scale or not all(_is_thin(term.layer, base) for term in others):
        return None
    adapters = list(base.adapters)
    for layer, scale, nodes in others:
        adapter, before = _with_reduction(layer.linear, base.linear, values) or (LowRank(layer.linear, ()), Region())
        adapters += (it.times(scale) for it in (adapter, *layer.adapters))
        region |= nodes | before
    return base._replace(adapters=tuple(adapters)), region
