"""Reading the ATen trace: fake tensors, sizes, and the patterns' common vocabulary."""

from dataclasses import dataclass
from operator import getitem
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from ... import _private

aten = torch.ops.aten

FAKE = "fake"  # key in `node.meta`: a fake tensor
DYNAMO_NODE = "dynamo_node"  # key in `node.meta`: the Dynamo node with the same value, if there is one

PRODUCTS = (aten.mm.default, aten.addmm.default, aten.bmm.default)
ALL_PRODUCTS = (*PRODUCTS, aten.baddbmm.default, _private.GROUPED_MM)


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


def fake(node: fx.Node) -> Tensor:
    tensor: Tensor = node.meta[FAKE]
    return tensor


def storage_of(tensor: Tensor) -> int | None:
    """Equal for example values that share memory. None if that cannot be told."""
    tensor = _private.local_part(_private.unbatched(tensor))
    return id(tensor.untyped_storage()) if _private.is_plain(tensor) else None


def is_visible(node: fx.Node) -> bool:
    """Whether the user's program has this value, and not only the inside of a call such as `F.linear`."""
    return DYNAMO_NODE in node.meta


def source_of(node: fx.Node) -> fx.Node:
    """The tensor that a view, cast or unary op reads."""
    return node.all_input_nodes[0]


def known_equal(a: Any, b: Any) -> bool:
    """Whether two sizes, shapes or spans are equal for every input that the graph will see."""
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(known_equal, a, b))
    if isinstance(a, int | torch.SymInt) and isinstance(b, int | torch.SymInt):  # Symbolic comparisons are slow.
        if None not in (hints := (size_hint(a), size_hint(b))) and hints[0] != hints[1]:
            return False
        if (expression := _private.expression_of(a)) is not None and expression == _private.expression_of(b):
            return True
    return a is b if a is None or b is None else statically_known_true(sym_eq(a, b))


def size_hint(size: int | torch.SymInt) -> int | None:
    """A size in the call that is being compiled, or None if it depends on data."""
    return size if isinstance(size, int) else size.node.hint


def size_or_one(size: int | torch.SymInt) -> int:
    """Likewise, but 1 if it depends on data or is 0."""
    return size_hint(size) or 1


def bytes_in(node: fx.Node) -> int:
    """In the call that is being compiled, or 0 if it depends on data."""
    return (size_hint(fake(node).numel()) or 0) * fake(node).dtype.itemsize


def name_of_dtype(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def summary(node: fx.Node, cast_to: torch.dtype | None = None) -> str:
    tensor = fake(node)
    return f"{name_of_dtype(cast_to or tensor.dtype)}[{', '.join(map(str, tensor.shape))}]"


def is_cast(node: fx.Node) -> bool:
    """Whether a node converts between floating-point dtypes and does nothing else."""
    if node.target is not _private.TO_COPY:
        return False
    before, after = fake(source_of(node)), fake(node)
    alike = before.device == after.device and before.layout == after.layout
    return alike and before.is_floating_point() and after.is_floating_point()


def is_hidden_cast(node: fx.Node) -> bool:
    """A cast within a call, such as autocast adds. A replacement has to make it again."""
    return is_cast(node) and not is_visible(node)


def is_alias(node: fx.Node) -> bool:
    """Whether a node shares its source's memory."""
    return node.target is _private.UNSAFE_VIEW or getattr(node.target, "is_view", False)


def is_spare(node: fx.Node) -> bool:
    """One of a call's several results, which nothing reads."""
    return not node.users and node.target in (getitem, aten.slice.Tensor, aten.select.int)
