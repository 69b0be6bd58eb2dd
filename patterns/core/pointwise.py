"""One pointwise node as a formula: its constants, its symbolic numbers and its dtypes."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ... import _private
from ...kernels.formula import expr as e
from ...kernels.formula.algebra import folded
from ...kernels.formula.expr import Expr, Kind, less_equal
from .graph import Symbol, aten, fake, is_visible, plain, source_of
from .pointwise_rules import COMPARISONS, RULES

_FILLED: dict[Any, Any] = {aten.zeros_like.default: 0, aten.ones_like.default: 1}
_UNCOVERED = (torch.uint16, torch.uint32, torch.uint64)
LARGEST, DEEPEST = 300, 100  # operations in a formula, counting shared ones again; and within one another


def kind_of(dtype: torch.dtype) -> Kind:
    return Kind.BOOL if dtype == torch.bool else Kind.FLOAT if dtype.is_floating_point else Kind.INTEGER


@functools.lru_cache(1024, typed=True)
def stored(number: float, dtype: torch.dtype) -> Any:
    """What a tensor of `dtype` holds of a number."""
    with _private.really():
        wide = torch.float64 if isinstance(number, float) else torch.int64
        return torch.tensor(number, dtype=wide, device="cpu").to(dtype).item()


def reads_only_the_shape(node: torch.fx.Node) -> bool:
    return node.target in (*_FILLED, aten.full_like.default)


def constant(node: torch.fx.Node) -> Expr | None:
    """The value that fills a tensor, if the graph says so."""
    maker = node
    while maker.target is aten.detach.default:  # A trace has one after each factory.
        maker = source_of(maker)
    fill = _FILLED.get(maker.target)
    if maker.target in (aten.full_like.default, aten.scalar_tensor.default):
        fill = maker.args[-1]
    if not isinstance(fill, int | float) or fake(node).is_complex():
        return None
    # A buffer that a loop fills is a tensor like any other. Where that cannot be told, the legality rules decline.
    is_buffer = is_visible(node) and not fake(node).is_inference() and _private.was_ever_written(fake(node))
    return None if is_buffer else e.constant(stored(fill, fake(node).dtype))


def _is_conversion(node: torch.fx.Node) -> bool:
    if node.target is not _private.TO_COPY:
        return False
    before, after = fake(source_of(node)), fake(node)
    return (before.device, before.layout) == (after.device, after.layout)


def rule_of(node: torch.fx.Node) -> Callable[..., Expr | None] | None:
    op = node.target
    if not isinstance(op, _private.OpOverload) or "out" in node.kwargs or not node.all_input_nodes:
        return None
    if fake(node) is None or fake(node).is_complex():
        return None
    if _is_conversion(node):
        return lambda a, **options: a
    return RULES.get(op) or RULES.get(op.overloadpacket)


def is_usable(formula: Expr) -> bool:
    return formula.size <= LARGEST and formula.depth <= DEEPEST


def _compared(node: torch.fx.Node, a: Expr, b: Expr) -> Expr | None:
    """Eager rounds a number to the tensor's dtype first. Here a value may be the number as written, or as rounded.

    `a.clamp(max=0.1) == 0.1` has the first and a loaded 0.1 the second, so both count as equal, and what lies between.
    """
    op, dtype = node.target.overloadpacket, fake(source_of(node)).dtype  # type: ignore[union-attr]
    if b.value is None or isinstance(node.args[1], torch.fx.Node) or b.kind > kind_of(dtype):
        return COMPARISONS[op](a, b)
    low, high = sorted([b.value, stored(b.value, dtype)])
    if dtype == torch.float32 or not low < high:
        return COMPARISONS[op](a, b)
    if not dtype.is_floating_point:  # The number is outside the dtype's range.
        return None
    if op not in (aten.eq, aten.ne):
        return COMPARISONS[op](a, low if op in (aten.lt, aten.ge) else high)
    within = e.apply("logical_and", less_equal(low, a), less_equal(a, high))
    return within if op is aten.eq else e.apply("logical_not", within)


def _holds_floats(argument: Any) -> bool:
    if isinstance(argument, torch.fx.Node):
        return fake(argument).is_floating_point()
    return isinstance(plain(argument), float | torch.SymFloat)


def _with_dtype(formula: Expr, dtype: torch.dtype) -> Expr:
    formula, name = e.cast(formula, kind_of(dtype)), str(dtype).removeprefix("torch.")
    return e.apply(name, formula) if name in e.NARROW_INTEGERS else formula


def formula_of(
    node: torch.fx.Node, tensors: Mapping[torch.fx.Node, Expr], number: Callable[[Any], Expr]
) -> Expr | None:
    """A node with a rule, given what stands for its tensors and its symbolic numbers. None if it is not covered.

    A float may stand for an integer, but then cannot enter integer arithmetic, as it lacks digits.
    """

    def convert(argument: Any) -> Any:
        if isinstance(argument, torch.fx.Node):
            formula = tensors[argument]
            return e.cast(formula, Kind.BOOL) if fake(argument).dtype == torch.bool else formula
        if isinstance(argument, Symbol):
            return number(argument.number)
        return e.constant(argument) if isinstance(argument, int | float) else argument

    rule, dtype = rule_of(node), fake(node).dtype
    assert rule is not None
    if any(isinstance(plain(given), complex | torch.SymBool) for given in node.args) or dtype in _UNCOVERED:
        return None
    args = list(map(convert, node.args))
    if node.target is aten.nan_to_num.default and dtype.is_floating_point:
        defaults = 0.0, torch.finfo(dtype).max, torch.finfo(dtype).min
        args[1:] = [default if given is None else given for given, default in zip(args[1:], defaults, strict=True)]
    elif node.target is aten.nan_to_num.default:
        return None
    if node.target.overloadpacket in COMPARISONS:  # type: ignore[union-attr]
        formula = _compared(node, *args)
    else:
        formula = rule(*args, **{name: convert(given) for name, given in node.kwargs.items()})
    if formula is None:
        return None
    if not dtype.is_floating_point:
        in_floats = any(isinstance(part, Expr) and part.kind == Kind.FLOAT for part in (formula, *args))
        if in_floats and not any(map(_holds_floats, node.args)):
            return None
    formula = folded(_with_dtype(formula, dtype))
    return formula if is_usable(formula) else None
