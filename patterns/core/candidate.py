"""What a family of patterns implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from operator import getitem
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor, fx

from ... import _private
from ..._settings import Settings
from ...kernels.formula import expr
from ...ops._loss.returned import Projection
from .graph import Symbol, is_cast, source_of, value


@dataclass
class Region:
    """The nodes that a match would replace, gathered while it is being matched."""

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
        return any(user.users or user.target is not getitem for user in outside)  # An op's spare results are no use.

    def merge(self, other: "Region") -> None:
        self.nodes |= other.nodes
        self.assumptions += other.assumptions
        self.numbers |= other.numbers


@dataclass(frozen=True)
class NearMiss:
    """Something that a user would expect a family to match, and why it does not."""

    output: fx.Node
    reason: str


class Builder(Protocol):
    """Gives a replacement its ingredients, as FX proxies."""

    def __hash__(self) -> int: ...

    def tensor(self, node: fx.Node) -> Tensor:
        """The value of a held node. A DTensor is gathered into a plain tensor."""

    def operand(self, node: fx.Node) -> Tensor:
        """The same, but a DTensor stays one."""

    def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """One node for a function that cannot run on proxies."""

    def number(self, number: Any) -> Any:
        """A size or float, symbolic or not, or a sympy expression in such."""

    def numbers(self, sizes: Sequence[Any]) -> list[Any]: ...

    def scalar(self, number: Any) -> Tensor:
        """A size or float as an fp32 tensor without dimensions."""

    def full(self, shape: Sequence[Any], fill: float) -> Tensor:
        """An fp32 tensor on the match's device."""


@dataclass(frozen=True)
class Returned:
    """Logits that only leave the graph."""

    node: fx.Node
    logits: Tensor | None  # without a gradient; None if they are dropped
    projection: Projection
    inputs: Sequence[Tensor | None]  # what to link them to, if they are differentiable


@dataclass(frozen=True)
class Replacement:
    values: dict[fx.Node, Tensor]  # each output's elements, in order. The splice fits dtype and layout.
    addends: dict[fx.Node, Tensor] = field(default_factory=dict)  # scalars to add to nodes that stay
    returned: Returned | None = None


@dataclass
class Match(ABC):
    """One occurrence of a pattern. A family is a subclass, listed in `FAMILIES`."""

    family: ClassVar[str]
    follows_grad_mode: ClassVar[bool] = False  # whether it knows which of its nodes pass a gradient
    absorbs_writes: ClassVar[bool] = False  # whether it may work in place: on its first input, and what it makes itself

    output: fx.Node  # the main one
    inputs: tuple[fx.Node, ...]
    region: Region

    @classmethod
    @abstractmethod
    def find(cls, graph: fx.Graph, settings: Settings) -> Iterator["Match | NearMiss"]:
        """Match by structure alone, in time linear in the graph."""

    def unsupported(self) -> str | None:
        """Why the op cannot compute this match. The rules common to all families have already passed."""
        return None

    @abstractmethod
    def unprofitable(self) -> str | None:
        """Why the op might be slower here than stock Inductor, given a GPU."""

    @abstractmethod
    def replace(self, graph: Builder) -> Replacement:
        """Compute the outputs from `inputs`, just before the first of them."""

    def simpler(self, objection: str) -> "Match | None":
        """What to try next if this match is not legal."""
        return None

    def lesser(self, objection: str) -> "Match | None":
        """What to try next if this match does not pay."""
        return None

    @abstractmethod
    def describe(self) -> str:
        """A few words for the report."""

    def saved_bytes(self) -> int:
        """About how much less memory than stock the replacement needs, in the call that is being compiled."""
        return 0

    @property
    def subject(self) -> fx.Node:
        """The tensor whose shape the report shows."""
        return self.output

    @property
    def outputs(self) -> Sequence[fx.Node]:
        return (self.output,)

    @property
    def saved_inputs(self) -> Sequence[fx.Node]:
        """Inputs that the fused backward reads, and stock's may not. It gets a copy of those that a caller can edit."""
        return ()

    @property
    def takes_dtensors(self) -> bool:
        return False

    @property
    def on_gpu(self) -> bool:
        return value(self.output).is_cuda

    @property
    def needs_grad(self) -> bool:
        return any(value(node).requires_grad for node in self.outputs)

    def shares_intermediates(self) -> bool:
        """Whether part of the region has to be computed anyway, for another user."""
        return self.region.is_read_before(self.output)

    def lossy_cast(self, dtype: torch.dtype) -> str | None:
        """A kernel with inputs of `dtype` computes in fp32. Skipping a cast to anything else is more than rounding."""
        others = {value(node).dtype for node in self.region.nodes if is_cast(node)} - {dtype, torch.float32}
        return f"the pattern casts from {dtype} to {min(map(str, others))} on the way" if others else None
