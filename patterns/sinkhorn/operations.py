"""A node as a single operation on tensors and numbers, however it is spelt."""

from typing import Any, NamedTuple

from torch import fx

from ...kernels.formula.expr import Expr
from ..core import pointwise
from ..core.graph import Symbol, is_cast
from ..core.lift import Lifted, Lifter

_OPERATION = "operation"  # key in `node.meta`


class Operation(NamedTuple):
    op: str = ""  # as in a formula
    operands: tuple[Any, ...] = ()  # nodes, floats and symbols


def _operand(lifted: Lifted, y: Expr) -> Any:
    y = y.args[0] if y.op == "float32" else y
    if y in lifted.leaves:
        return lifted.leaves[y].base
    return Symbol(lifted.region.numbers[y]) if y in lifted.region.numbers else y.value


def _read(node: fx.Node) -> Operation:
    # A potential often starts as `zeros_like(...)`, which is a vector like any other.
    lifted = Lifter(lambda node: True, constants=False)(node) if pointwise.rule_of(node) and not is_cast(node) else None
    if lifted is None:
        return Operation()
    y = lifted.formula
    if y in lifted.leaves or y.op == "neg":  # A formula drops a factor of 1.
        op, operands = "mul", (_operand(lifted, y.args[0] if y.args else y), -1.0 if y.args else 1.0)
    else:
        op, operands = y.op, tuple(_operand(lifted, given) for given in y.args)  # type: ignore[assignment]
    return Operation() if any(operand is None for operand in operands) else Operation(op, operands)


def operation_of(node: fx.Node) -> Operation:
    if _OPERATION not in node.meta:
        node.meta[_OPERATION] = _read(node)
    return node.meta[_OPERATION]  # type: ignore[no-any-return]
