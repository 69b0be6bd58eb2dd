"""Reading the ATen trace: values, sizes, and the patterns' common vocabulary."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from ... import _private

aten = torch.ops.aten

VALUE = "val"  # key in `node.meta`: a fake tensor
HOLDER = "holder"  # key in `node.meta`: the Dynamo node with the same value, if there is one

TRANSPOSES = (aten.t.default, aten.transpose.int, aten.permute.default)
_RESHAPES = (
    *(aten.view.default, _private.UNSAFE_VIEW, aten.alias.default, aten.clone.default),
    *(aten.unsqueeze.default, aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims),
)


@dataclass(frozen=True, eq=False)
class Symbol:
    """A symbolic number among a node's arguments. Wrapped, so that comparing it with a pattern adds no guard."""

    number: torch.SymInt | torch.SymFloat | torch.SymBool


def plain(argument: Any) -> Any:
    return argument.number if isinstance(argument, Symbol) else argument


def call(target: Any, *args: Any, **kwargs: Any) -> _private.PatternExpr:
    """A pattern for one ATen call. Who else uses the result is judged later.

    Give every positional argument, defaults too, and keyword arguments in the order of the op's schema.
    """
    return _private.CallFunction(target, *args, _users=_private.MULTIPLE, **kwargs)


def named(name: str) -> _private.PatternExpr:
    """A pattern that captures anything. Captures of one name must agree."""
    return _private.KeywordArg(name)


def value(node: fx.Node) -> Tensor:
    tensor: Tensor = node.meta[VALUE]
    return tensor


def storage_of(tensor: Tensor) -> int | None:
    """Equal for example values that share memory. None if that cannot be told."""
    tensor = _private.local_part(_private.unbatched(tensor))
    return id(tensor.untyped_storage()) if _private.is_plain(tensor) else None


def is_held(node: fx.Node) -> bool:
    """Whether the user's program has this value, and not only the inside of a call such as `F.linear`."""
    return HOLDER in node.meta


def source_of(node: fx.Node) -> fx.Node:
    """The tensor that a view, cast or unary op reads."""
    return node.all_input_nodes[0]


def same(a: Any, b: Any) -> bool:
    """Whether two sizes or shapes are equal for every input that the graph will see."""
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(same, a, b))
    if isinstance(a, int | torch.SymInt) and isinstance(b, int | torch.SymInt):  # Symbolic comparisons are slow.
        if None not in (hints := (estimate(a), estimate(b))) and hints[0] != hints[1]:
            return False
        if (expression := _private.expression_of(a)) is not None and expression == _private.expression_of(b):
            return True
    return statically_known_true(sym_eq(a, b))


def estimate(size: int | torch.SymInt) -> int | None:
    """A size in the call that is being compiled, or None if it depends on data."""
    return size if isinstance(size, int) else size.node.hint


def bytes_in(node: fx.Node) -> int:
    """Likewise, but 0 if it depends on data."""
    return (estimate(value(node).numel()) or 0) * value(node).dtype.itemsize


def summary(node: fx.Node) -> str:
    tensor = value(node)
    return f"{str(tensor.dtype).removeprefix('torch.')}[{', '.join(map(str, tensor.shape))}]"


def is_cast(node: fx.Node) -> bool:
    """Whether a node converts between floating-point dtypes and does nothing else."""
    if node.target is not _private.TO_COPY:
        return False
    before, after = value(source_of(node)), value(node)
    alike = before.device == after.device and before.layout == after.layout
    return alike and before.is_floating_point() and after.is_floating_point()


def is_hidden_cast(node: fx.Node) -> bool:
    """A cast within a call, such as autocast adds. A replacement has to make it again."""
    return is_cast(node) and not is_held(node)


def axes_order(node: fx.Node) -> list[int]:
    """Where a transposition takes its axes from."""
    rank = value(node).ndim
    args: Any = node.args
    if node.target is aten.permute.default:
        return [dim % rank for dim in args[1]]
    order = list(range(rank))
    if rank >= 2:
        i, j = args[1:] or (0, 1)
        order[i], order[j] = order[j], order[i]
    return order


def long_axes_order(node: fx.Node) -> list[int]:
    """The same, leaving out the axes of size 1."""
    return [dim for dim in axes_order(node) if not same(value(source_of(node)).shape[dim], 1)]


def keeps_order(node: fx.Node) -> bool:
    """Whether a node has its source's elements, all of them, in the same order."""
    if node.target in TRANSPOSES:
        order = long_axes_order(node)
        return order == sorted(order)
    if node.target in (aten.expand.default, aten.slice.Tensor, aten.select.int):
        return same(value(node).numel(), value(source_of(node)).numel())
    return node.target in _RESHAPES
