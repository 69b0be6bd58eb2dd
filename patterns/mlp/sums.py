"""Recognise thin products that are added to a linear layer's, as in `x @ W.T + s * (x @ A.T) @ B.T`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import fx

from ...kernels.formula.expr import Expr
from ..core.graph import fake, is_cast, known_equal, size_hint
from ..core.lift import Lifted
from ..core.linear import Linear
from ..core.region import Region
from ..core.view import keeps_order
from .adapters import LowRank, Scale, depth_of
from .operands import Derived, Operand

HIGHEST_RANK = 512  # A deeper product hides the writing of its result.

Values = Mapping[fx.Node, Derived]


class Term(NamedTuple):
    layer: Operand
    scale: Scale
    region: Region


def _scales_in(formula: Expr, numbers: Mapping[Expr, Any]) -> dict[Expr, Scale] | None:
    """If a formula is a sum of distinct variables, each times some numbers."""
    if formula.op == "variable":
        return None if formula in numbers else {formula: ()}
    if formula.op in ("add", "sub"):
        left, right = (_scales_in(part, numbers) for part in formula.args)
        if left is None or right is None or left.keys() & right.keys():
            return None
        return left | {name: (*scale, *[-1] * (formula.op == "sub")) for name, scale in right.items()}
    factor: Any = None
    if formula.op == "neg":
        factor, term = -1, formula.args[0]
    elif formula.op == "div" and formula.args[1].value:
        factor, term = 1 / formula.args[1].value, formula.args[0]
    elif formula.op == "mul":
        number, term = sorted(formula.args, key=lambda part: part.value is None and part not in numbers)
        factor = numbers.get(number, number.value)
    terms = None if factor is None else _scales_in(term, numbers)
    return terms and {name: (*scale, factor) for name, scale in terms.items()}


def terms_of(lifted: Lifted, layers: Values) -> list[Term]:
    """If it is a sum of scaled `layers` of one shape, the deepest first."""
    views, scales = lifted.leaves, _scales_in(lifted.formula, lifted.region.numbers)
    if not scales or scales.keys() != views.keys():
        return []
    if not all(view.base in layers and view.keeps_order for view in views.values()):
        return []
    terms = [Term((layer := layers[views[leaf].base]).first, scale, layer.region) for leaf, scale in scales.items()]
    alike = all(known_equal(term.layer.columns, terms[0].layer.columns) for term in terms)
    return sorted(terms, key=lambda term: -depth_of(term.layer.linear)) if alike else []


def _is_thin(term: Operand, base: Operand) -> bool:
    """A term's own adapters may come along, unless they reduce its input, which is not the base's."""
    most = min(HIGHEST_RANK, depth_of(base.linear) // 2, (size_hint(base.columns) or 0) - 1)
    return 0 < depth_of(term.linear) <= most and not any(adapter.reduce for adapter in term.adapters)


def _with_reduction(expand: Linear, base: Linear, values: Values) -> tuple[LowRank, Region] | None:
    """If the op can compute the thin tensor from the base's input."""
    if (low := values.get(expand.x)) is None or low.vectors or len(low.operands) > 1:
        return None
    scales, first, region = _scales_in(low.formula, low.region.numbers), low.first, low.region | Region()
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
