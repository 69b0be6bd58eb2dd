"""The nodes that a rewrite would replace, and what it takes for granted about symbolic numbers."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from ... import _private
from ...kernels.formula import expr
from .graph import Symbol, is_spare, source_of


@dataclass
class Region:
    nodes: set[fx.Node] = field(default_factory=set)
    assumptions: list[Any] = field(default_factory=list)  # symbolic values to guard on
    numbers: dict[expr.Expr, Any] = field(default_factory=dict)  # symbolic ones that are read at run time, by variable

    def take(self, pattern: _private.PatternExpr, node: fx.Node) -> dict[str, Any] | None:
        """If `pattern` matches at `node`, add its nodes and return its captures."""
        match = pattern.match(node)
        if not _private.is_match(match):
            return None
        self.nodes.update(match.nodes)
        return match.kwargs

    def skip(self, node: fx.Node, *kinds: Callable[[fx.Node], bool]) -> fx.Node:
        """Walk back through unary nodes of these kinds, adding them."""
        while any(kind(node) for kind in kinds):
            self.nodes.add(node)
            node = source_of(node)
        return node

    def number(self, argument: object) -> float | None:
        """An argument as a constant, if it can be one. With `dynamic=True`, Python floats arrive as symbols."""
        if isinstance(argument, Symbol) and argument.number.node.hint is not None:
            self.assumptions.append(argument.number)
            argument = argument.number.node.hint
        return argument if isinstance(argument, int | float) else None

    def fixed(self, number: Any) -> float | None:
        """Likewise for a size, or any other number that may be symbolic."""
        return self.number(number if isinstance(number, int | float) else Symbol(number))

    def variable(self, number: Any) -> expr.Expr:
        """What stands for a symbolic number in a formula, so that changing it does not recompile."""
        if (known := _private.constant_value(number)) is not None:
            return expr.constant(known)
        variable = expr.variable(f"number {number}")
        self.numbers[variable] = number
        return variable

    def assume(self, condition: bool | torch.SymBool) -> bool:
        """Whether a condition on sizes holds for the call being compiled. Calls that differ will recompile."""
        if isinstance(condition, bool):
            return condition
        if condition.node.hint is not None:
            self.assumptions.append(condition)
        return bool(condition.node.hint)

    def is_read_before(self, output: fx.Node) -> bool:
        """Whether anything outside the region reads a node of it other than `output`."""
        outside = {user for node in self.nodes - {output} for user in node.users} - self.nodes
        return not all(map(is_spare, outside))

    def __or__(self, other: "Region") -> "Region":
        assumptions = {id(assumption): assumption for assumption in (*self.assumptions, *other.assumptions)}
        return Region(self.nodes | other.nodes, list(assumptions.values()), self.numbers | other.numbers)
