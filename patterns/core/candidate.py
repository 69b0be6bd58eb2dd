"""What a rule proposes: a candidate for a rewrite, and what would replace it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor, fx

from .graph import fake, is_cast
from .judge import Judge
from .region import Region


class Builder(Protocol):
    """Gives a replacement its ingredients, as FX proxies."""

    def __hash__(self) -> int: ...

    def tensor(self, node: fx.Node) -> Tensor:
        """The value of a visible node. A DTensor is gathered into a plain tensor."""

    def operand(self, node: fx.Node) -> Tensor:
        """The same, but a DTensor stays one."""

    def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """One node for a function that cannot run on proxies."""

    def example(self, tensor: Tensor) -> Tensor:
        """A proxy's fake tensor."""

    def shared(self, key: Hashable, make: Callable[[], Any]) -> Any:
        """The proxies that `make` returns, or that it returned to an earlier replacement in this graph."""

    def number(self, number: Any) -> Any:
        """A size or float, symbolic or not, or a sympy expression in such."""

    def numbers(self, sizes: Sequence[Any]) -> list[Any]: ...

    def scalar(self, number: Any) -> Tensor:
        """A size or float as an fp32 tensor without dimensions."""

    def full(self, shape: Sequence[Any], fill: float) -> Tensor:
        """An fp32 tensor on the candidate's device."""


class OutputWrapper(NamedTuple):
    """For a tensor that only leaves the graph. The graph returns `value` and `inputs` in its place."""

    value: Tensor
    function: Callable[..., Tensor] | None = None  # makes the caller's tensor of those, outside the graph
    inputs: Sequence[Tensor] = ()
    after_call: Callable[[Sequence[Any], Sequence[Any]], None] | None = None  # as a `Replacement`'s


@dataclass(frozen=True)
class Replacement:
    values: dict[fx.Node, Tensor]  # each output's elements, in order. The splice fits dtype and layout.
    addends: dict[fx.Node, Tensor] = field(default_factory=dict)  # scalars to add to nodes that stay
    wrappers: dict[fx.Node, OutputWrapper] = field(default_factory=dict)
    after_call: Callable[[Sequence[Any], Sequence[Any]], None] | None = None  # gets the graph's arguments and results
    detaches: bool = False  # whether the nodes that get addends pass their gradient to those alone


@dataclass
class Candidate(ABC):
    """One way to rewrite one occurrence of a pattern."""

    follows_grad_mode: ClassVar[bool] = False  # whether it knows which of its nodes pass a gradient
    # Whether a tensor without dimensions may be on the CPU or in float64, as Dynamo has NumPy's numbers.
    takes_any_scalars: ClassVar[bool] = False

    output: fx.Node  # the main one
    inputs: tuple[fx.Node, ...]
    region: Region
    passed_over: str | None = field(default=None, init=False)  # why the better candidates were not taken
    follows_slower: bool = field(default=False, init=False)  # whether one of those was legal, and did not pay

    def unsupported(self) -> str | None:
        """Why the op cannot compute this. The rules common to all families have already passed."""
        return None

    @abstractmethod
    def unprofitable(self, judge: Judge) -> str | None:
        """Why the op might be slower here than stock Inductor."""

    @abstractmethod
    def replace(self, graph: Builder) -> Replacement:
        """Compute the outputs from `inputs`, just before `place`."""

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
    def is_worth_mentioning(self) -> bool:
        """Whether a user would miss the rewrite, if it is declined."""
        return True

    @property
    def dtype(self) -> torch.dtype:
        """Of the op's operands, after autocast."""
        return fake(self.subject).dtype

    @property
    def outputs(self) -> Sequence[fx.Node]:
        return (self.output,)

    @property
    def place(self) -> fx.Node:
        """The replacement goes before it. Nothing reads an output until then."""
        return min(self.outputs)

    @property
    def saved_inputs(self) -> Sequence[fx.Node]:
        """Inputs that the fused backward reads, and stock's may not. It gets a copy of those that a caller can edit."""
        return ()

    @property
    def saved_ops(self) -> set[Any] | None:
        """Within a selective checkpoint, those of the replacement's ops whose results stay. None asks the policy."""
        return None

    @property
    def absorbs_writes(self) -> bool:
        """Whether it may work in place: on its first input, and what it makes itself."""
        return False

    @property
    def takes_dtensors(self) -> bool:
        return False

    @property
    def needs_grad(self) -> bool:
        return any(fake(node).requires_grad for node in self.outputs)

    def shares_intermediates(self) -> bool:
        """Whether part of the region has to be computed anyway, for another user."""
        return self.region.is_read_before(self.output)

    def lossy_cast(self, dtype: torch.dtype) -> str | None:
        """A kernel with inputs of `dtype` computes in fp32. Skipping a cast to anything else is more than rounding."""
        others = {fake(node).dtype for node in self.region.nodes if is_cast(node)} - {dtype, torch.float32}
        return f"the pattern casts from {dtype} to {min(map(str, others))} on the way" if others else None
