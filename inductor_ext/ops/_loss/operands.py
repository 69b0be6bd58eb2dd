"""What dropped logits are computed from, and whether that is still as the graph left it.

The small operands are copied, since a CUDA graph's next replay overwrites them unannounced. The weight is too large
for that. Fused optimizers and writes through `.data` bump no version, so its values are checked too.
"""

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import _private
from .._kernel import define
from .pieces import Pieces

SETTING = "turn off drop_logits: Backend(drop_logits=False), or unset INDUCTOR_EXT_DROP_LOGITS"


class Projection(NamedTuple):
    """How logits come from the operands."""

    transform: str
    dtype: torch.dtype  # of the product
    transposed: bool  # whether the weight is [depth, vocabulary]


class Operands(NamedTuple):
    """As the user's program has them."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None = None
    scalars: Tensor | None = None
    expand: Tensor | None = None

    @property
    def given(self) -> list[Tensor]:
        return [operand for operand in self if operand is not None]


def _too_late(cause: str) -> str:
    return f"inductor_ext cannot compute dropped logits: {cause}. Use them earlier, or {SETTING}"


_CHANGED = _too_late("the weight has changed")


def _checksum(weight: Tensor) -> Tensor:
    """The bits of each row's sum."""
    return weight.detach().sum(-1, dtype=torch.float32).view(torch.int32)


def _why_freed(weight: Tensor) -> str | None:
    try:
        if weight.data_ptr() and weight.untyped_storage().nbytes():
            return None
    except RuntimeError:
        return _too_late("a CUDA graph computed the weight, and has been replayed")
    return _too_late("the weight has been freed, as by FSDP2 unless the head has reshard_after_forward=False")


def _unchanged(weight: Tensor, checksum: Tensor) -> Tensor:
    """Returns true, for a graph to depend on. On a GPU it asserts, which needs no host sync."""
    if reason := _why_freed(weight):
        raise RuntimeError(reason)
    same = (_checksum(weight) == checksum).all()
    _private.ASSERT_ON_DEVICE(same, _CHANGED)
    return same


unchanged = define("unchanged", _unchanged, lambda weight, checksum: checksum.new_empty((), dtype=torch.bool))


def _expire(source: "weakref.ref[Source]", gradients: Any) -> None:
    if (alive := source()) is not None:
        alive.expired = True


class Source:
    """Shared by all the stand-ins that come from one call of a graph."""

    def __init__(self, operands: Operands, projection: Projection, workspace: int, differentiable: bool) -> None:
        x, weight, *others = (it if it is None or differentiable else it.detach() for it in operands)
        assert x is not None and weight is not None
        weight = weight.view_as(weight)  # Hooks go on the operands, and so must not find a parameter there.
        self.operands = Operands(x.clone(), weight, *(it if it is None else it.clone() for it in others))
        self.projection, self.workspace = projection, workspace
        self.checksum, self._version = _checksum(weight), _private.version_of(weight)
        self.expired = False  # whether a backward has passed, after which an optimizer may step at any time
        self.computed = False  # whether the real logits have been
        self.watched = False  # whether somebody waits for their gradient
        self.bypassed = False  # whether a fused op passes a gradient around them
        self.copied = False  # whether compiled code has made its own from the operands, which does so too
        self.deferring = False  # whether the call under way is one whose result can be a stand-in too
        self.pieces = Pieces()
        self.before_backward: list[Callable[..., Any]] = []  # hooks for the results of fused ops
        self.expire_with(self.operands.given)

    def expire_with(self, tensors: Iterable[Tensor]) -> None:
        """Once a backward reaches any of them."""
        for node in {tensor.grad_fn for tensor in tensors}:
            if node is not None:
                node.register_prehook(functools.partial(_expire, weakref.ref(self)))

    def why_stale(self) -> str | None:
        """As far as the host can tell."""
        if self.expired:
            return _too_late("their backward has run, so the weight may have changed")
        weight = self.operands.weight
        return _why_freed(weight) or (_CHANGED if _private.version_of(weight) != self._version else None)

    def verified(self, x: Tensor) -> Tensor:
        """`x`, or an error if the weight is stale."""
        if torch.compiler.is_dynamo_compiling():
            return x * unchanged(self.operands.weight.detach(), self.checksum)  # type: ignore[no-any-return]
        if reason := self.why_stale():
            raise RuntimeError(reason)
        _unchanged(self.operands.weight, self.checksum)
        return x

    def watch(self, traced: bool = False) -> None:
        """Of logits that are `traced`, or else of a stand-in."""
        if self.bypassed or (self.copied and not traced):
            raise RuntimeError(
                "the gradient of dropped logits is wanted, but a loss has already gone around them. "
                f"Call retain_grad() on them before the loss, or {SETTING}"
            )
        self.watched = True
