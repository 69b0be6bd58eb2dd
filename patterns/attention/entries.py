"""Follow an entry of a mask back through the trace, to the indices and constants that it is made of."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.node import map_arg

from ... import _private
from ...kernels.formula.expr import Expr, Kind, constant, variable
from ..core import pointwise
from ..core.calls import OUTSIDE, call_of, opaque
from ..core.graph import aten, fake, known_equal, plain, source_of
from ..core.steps import Expand, Permute, Slice, Step
from ..core.view import View, broadcast, steps_of
from .values import EITHER, KEY, ONE, QUERY, Affine, Area, Value, either, evaluate, of_number, only

Index = Sequence[Affine | None]  # None is any place along an axis

_KNOWN = "entries"  # key in `node.meta`
_DEEPEST = 60  # nodes from a mask back. It keeps the search short, and within Python's stack.
_FILLS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((torch.ones, aten.new_ones.default, aten.ones_like.default), lambda *_, **__: 1),
    **dict.fromkeys((torch.zeros, aten.new_zeros.default, aten.zeros_like.default), lambda *_, **__: 0),
    **dict.fromkeys((aten.full_like.default, aten.fill.Scalar), lambda a, fill, **_: fill),
    **dict.fromkeys((torch.scalar_tensor, aten.scalar_tensor.default), lambda s, **_: s),
    aten.zero.default: lambda a: 0,
    aten.new_full.default: lambda a, size, fill, **_: fill,
    torch.full: lambda size, fill_value, **_: fill_value,
    torch.tensor: lambda data, **_: data,
}


def _within(index: Index, shape: Sequence[Any]) -> Index:
    return [Affine(0) if known_equal(size, 1) else place for place, size in zip(index, shape, strict=True)]


def _before(step: Step, index: Index, area: Area) -> Index:
    """Where an entry was before a step."""
    if isinstance(step, Permute):
        return [index[step.order.index(dim)] for dim in range(len(index))]
    if isinstance(step, Slice):
        start, _, stride = step.bounds
        place, start = index[step.dim], Affine(0 if start is None else start)
        known = place is not None and isinstance(stride, int) and area.is_never_negative(start)
        return [*index[: step.dim], place * stride + start if known else None, *index[step.dim + 1 :]]  # type: ignore[operator]
    if isinstance(step, Expand):
        return _within(index[len(index) - len(step.before) :], step.before)
    long = [(place, size) for place, size in zip(index, step.after, strict=True) if not known_equal(size, 1)]
    if not known_equal([size for _, size in long], [size for size in step.before if not known_equal(size, 1)]):
        return [None] * len(step.before)
    places = (place for place, _ in long)
    return [Affine(0) if known_equal(size, 1) else next(places) for size in step.before]


def _arange(place: Affine | None, *bounds: Any, **named: Any) -> Value:
    given = dict(
        zip(("start", "end", "step") if len(bounds) + ("end" in named) > 1 else ("end",), bounds, strict=False)
    )
    start, step = (given | named).get("start", 0), (given | named).get("step", 1)
    if place is None or type(step) is not int or not isinstance(start, int | torch.SymInt):
        return None
    return (place * step + Affine(start)).bounded()


def _made(node: fx.Node, index: Index) -> Value:
    """By a factory. The trace does not look into one that reads no tensor."""
    maker, dtype = call_of(node).node if node.target is opaque else node, fake(node).dtype
    args, kwargs = map_arg((maker.args, maker.kwargs), lambda given: given.meta.get("example_value"))
    if maker.target is torch.arange and dtype in (torch.int32, torch.int64) and "out" not in kwargs:
        return _arange(index[0], *args, **kwargs)
    fill = _FILLS[maker.target](*args, **kwargs) if maker.target in _FILLS and "out" not in kwargs else None
    if not isinstance(fill, int | float):
        return None
    return of_number(pointwise.stored(fill, dtype), pointwise.kind_of(dtype))


class _Reader:
    def __init__(self, area: Area) -> None:
        self._area, self._name, self._depth = area, repr(area), 0

    def through(self, steps: Sequence[Step], node: fx.Node, index: Index) -> Value:
        return self.entry(node, functools.reduce(lambda at, step: _before(step, at, self._area), steps[::-1], index))

    def entry(self, node: fx.Node, index: Index) -> Value:
        while OUTSIDE in node.meta:
            node = node.meta[OUTSIDE]
        index, known = _within(index, fake(node).shape), node.meta.setdefault(_KNOWN, {})
        if (key := (self._name, repr(index))) not in known:
            self._depth += 1
            value = None if call_of(node).stale or self._depth > _DEEPEST else self._read(node, index)
            self._depth -= 1
            known[key] = EITHER if value is None and fake(node).dtype == torch.bool else value
        return known[key]  # type: ignore[no-any-return]

    def _broadcast(self, operand: fx.Node, node: fx.Node, index: Index) -> Value:
        return self.through(broadcast(fake(operand).shape, fake(node).shape), operand, index)

    def _read(self, node: fx.Node, index: Index) -> Value:
        if (steps := () if node.target is aten.detach.default else steps_of(node)) is not None:
            return self.through(steps, source_of(node), index)
        if node.target is _private.TO_COPY and fake(node).dtype == fake(source_of(node)).dtype:
            return self.entry(source_of(node), index)  # to another device
        if pointwise.rule_of(node):
            return self._pointwise(node, index)
        if node.op == "placeholder" and self._area.inputs_are_positions:
            return index[-1] if index and fake(node).dtype in (torch.int32, torch.int64) else None
        if node.target in _READERS:
            return _READERS[node.target](self, node, index)
        return None if call_of(node).vmapped or fake(node).is_complex() else _made(node, index)

    def _pointwise(self, node: fx.Node, index: Index) -> Value:
        names = {it: variable(it.name, pointwise.kind_of(fake(it).dtype)) for it in node.all_input_nodes}
        values = {name: self._broadcast(operand, node, index) for operand, name in names.items()}

        def number(given: Any) -> Expr:
            if (fixed := _private.constant_value(given)) is not None:
                return constant(fixed)
            is_size = isinstance(given, torch.SymInt)
            name = variable(f"number {given}", Kind.INTEGER if is_size else Kind.FLOAT)
            values[name] = of_number(given, name.kind) if is_size else None
            return name

        formula = pointwise.formula_of(node, names, number)
        value = None if formula is None else evaluate(formula, values, self._area)
        if isinstance(value, frozenset) and fake(node).is_floating_point():
            return frozenset(pointwise.stored(float(number), fake(node).dtype) for number in value)
        return value

    def _triangle(self, node: fx.Node, index: Index) -> Value:
        (row, column), dtype = index[-2:], fake(node).dtype
        diagonal = None if row is None else row + Affine(plain(node.args[1]))
        inside = self._area.at_most(*(column, diagonal)[:: 1 if node.target is aten.tril.default else -1])
        zero = of_number(pointwise.stored(0, dtype), pointwise.kind_of(dtype))
        return either(self.entry(source_of(node), index) if kept else zero for kept in inside)

    def _gathered(self, node: fx.Node, index: Index) -> Value:
        """By tensors of integers along the first axes. A place that might count from the end is unknown."""
        arguments: Any = node.args
        table, given = arguments
        if not all(it is not None and fake(it).dtype in (torch.int32, torch.int64) for it in given):
            return None
        split = len(index) - (fake(table).ndim - len(given))
        found = [self.entry(it, index[split - fake(it).ndim : split]) for it in given]
        places = [it if isinstance(it, Affine) and self._area.is_never_negative(it) else None for it in found]
        return self.entry(table, [*places, *index[split:]])

    def _joined(self, node: fx.Node, index: Index) -> Value:
        """A single entry before a part, as `diff` prepends, may continue that part's formula."""
        arguments: Any = node.args
        parts, dim = arguments[0], arguments[1] % len(index)
        if any(fake(part).ndim != len(index) or fake(part).dtype != fake(node).dtype for part in parts):
            return None
        place, start, values = index[dim], Affine(0), []
        for part in parts:
            end = start + Affine(fake(part).shape[dim])
            if True in self._area.at_most(start, place) and False in self._area.at_most(end, place):
                values.append(self.entry(part, [*index[:dim], place and place - start, *index[dim + 1 :]]))
            start = end
        if place is not None and len(values) == len(parts) == 2 and known_equal(fake(parts[0]).shape[dim], 1):
            first, rest = values
            if isinstance(first, Affine) and isinstance(rest, Affine) and (rest - first).is_multiple_of(place):
                return rest
        return either(values) if values else None

    def _accumulated(self, node: fx.Node, index: Index) -> Value:
        """A cumulative sum of one integer."""
        if fake(node).dtype != torch.int64 or fake(source_of(node)).is_floating_point() or not index:
            return None
        dim: int = node.args[1] % len(index)  # type: ignore[assignment, operator]
        along = _Reader(self._area._replace(corners=((0, 0), (fake(node).shape[dim] - 1, 0))))
        along._depth = self._depth
        term = only(along.entry(source_of(node), [QUERY if at == dim else None for at in range(len(index))]))
        if term == 0:
            return Affine(0)
        return None if term is None or (place := index[dim]) is None else ((place + ONE) * int(term)).bounded()


_READERS: dict[Any, Callable[[_Reader, fx.Node, Index], Value]] = {
    aten.tril.default: _Reader._triangle,
    aten.triu.default: _Reader._triangle,
    aten.index.Tensor: _Reader._gathered,
    aten.cat.default: _Reader._joined,
    aten.cumsum.default: _Reader._accumulated,
}


def entries_in(view: View, area: Area) -> Value:
    """Of a view with the axes batch, heads, queries and keys."""
    return _Reader(area).through(view.steps, view.base, [None, None, QUERY, KEY])
