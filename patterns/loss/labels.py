"""Whether several uses of the same logits can share one target for each row."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, fx

from ...kernels.formula.expr import Expr, Kind, constant, rewritten, variable
from ..core import pointwise
from ..core.graph import fake
from ..core.lift import Lifter
from ..core.view import View
from .layouts import Layout
from .origins import Alignment, is_unwritten, origin, rows_of_vector

LABEL = variable("label", Kind.INTEGER)


class Labels(NamedTuple):
    """One use's."""

    term: Expr  # its target in each row of the product, and 0 where it has none
    layout: Layout
    readings: dict[Hashable, Expr]  # by the labels that it comes from, the target as a formula in them
    ignored: int | None = None  # the target of the rows that it leaves out
    wraps: bool = False  # whether a negative target counts from the end


def _key(view: View, layout: Layout) -> Hashable:
    return view.base, Alignment.of(rows_of_vector(view), layout).key


def readings_of(index: fx.Node, layout: Layout) -> dict[Hashable, Expr]:
    """As it is, and from before a step such as `where(y != -100, y, 0)`."""
    view = origin(index)
    readings = {_key(view, layout): LABEL}
    lifted = Lifter(lambda node: pointwise.kind_of(fake(node).dtype) == Kind.INTEGER)(view.base)
    if lifted is None or lifted.region.numbers or any(leaf.kind != Kind.INTEGER for leaf in lifted.leaves):
        return readings
    sources = [origin(it.base).then([*it.steps, *view.steps]) for it in lifted.leaves.values() if it.keeps_order]
    nodes = [*lifted.region.nodes, *(node for it in sources for node in (it.base, *it.nodes))]
    keys = {_key(it, layout) for it in sources}
    if len(keys) == 1 and len(sources) == len(lifted.leaves) and all(map(is_unwritten, nodes)):
        readings[keys.pop()] = lifted.formula.replaced(dict.fromkeys(lifted.leaves, LABEL))
    return readings


def _for_a_valid_label(formula: Expr, ignored: int) -> Expr:
    """What a formula comes to if the label is not negative, and not `ignored`."""

    def decided(y: Expr) -> Expr:
        if len(y.args) == 2 and LABEL in y.args and (number := y.args[y.args[0] == LABEL].value) is not None:
            is_first = y.args[0] == LABEL
            if y.op in ("eq", "ne") and (number < 0 or number == ignored):
                return constant(y.op == "ne")
            if y.op in ("lt", "le") and number < ((y.op == "lt") == is_first):
                return constant(not is_first)
            if (y.op == "maximum" and number <= 0) or (y.op == "mul" and number == 1):
                return LABEL
        if not y.args or (first := y.args[0].value) is None:
            return y
        if y.op == "where":
            return y.args[1 if first else 2]
        return constant(not first) if y.op == "logical_not" else constant(int(first)) if y.op == "int64" else y

    return rewritten(formula, decided)


def agree(a: Labels, b: Labels) -> bool:
    """Whether `merged` gives each its own target in every row that it reads."""
    if a.term == b.term or a.layout.is_apart_from(b.layout):
        return True
    for key in a.readings.keys() & b.readings.keys():
        if a.readings[key] == b.readings[key] and (a.wraps == b.wraps or (a.ignored, b.ignored) != (None, None)):
            return True
        for plain, other in ((a, b), (b, a)):
            is_raw = plain.ignored is not None and plain.readings[key] == LABEL and other.ignored is None
            if is_raw and _for_a_valid_label(other.readings[key], plain.ignored or 0) == LABEL:
                return True
    return False


def merged(targets: Sequence[Tensor]) -> Tensor:
    result, *others = targets
    for target in others:
        result = torch.where(target != 0, target, result)
    return result
