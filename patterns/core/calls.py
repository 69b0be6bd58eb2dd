"""The Dynamo calls behind the ATen trace."""

from dataclasses import dataclass, field

import torch
from torch import fx

from ... import _private

CALL = "call"  # key in an ATen node's `meta`
FINAL = "final"  # key in the output node's `meta`: whether the user gets the outputs, and not a checkpoint
STALE = "stale"  # likewise: the outputs that were written through another tensor, which the trace does not show
SAVED = "saved"  # key in a product's `meta`, within a selective checkpoint: whether the policy saves it
OUTSIDE = "outside"  # key in a checkpoint's placeholder's `meta`: the node that it is given, in the trace around


@dataclass(frozen=True)
class Modes:
    """The global state that a call runs under."""

    grad: bool
    autocast: tuple[tuple[str, torch.dtype | None], ...]
    attention_is_chosen: bool = False  # whether the user has restricted the kernels, as with `sdpa_kernel`

    @staticmethod
    def ambient() -> "Modes":
        dtypes = (
            torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None for kind in ("cpu", "cuda")
        )
        autocast = tuple(zip(("cpu", "cuda"), dtypes, strict=True))
        return Modes(torch.is_grad_enabled(), autocast, _private.restricts_attention())


@dataclass(eq=False)
class Call:
    """One Dynamo node, and what is known of its effects."""

    node: fx.Node
    position: int
    modes: Modes
    aten: list[fx.Node] = field(default_factory=list)
    writes: set[int | None] = field(default_factory=set)  # storages; None is one that could be any
    may_write: set[int | None] = field(default_factory=set)
    unseen: bool = False  # what it writes is later read through another tensor, which the trace shows as unchanged
    stale: bool = False  # it is such a reader
    barrier: bool = False  # changes global state in an unknown way
    vmapped: bool = False  # runs under `vmap`, where shapes are not what they seem
    pure: bool = False  # known to do nothing but compute its result


def call_of(aten: fx.Node) -> Call:
    call: Call = aten.meta[CALL]
    return call


def name_of(node: fx.Node) -> str:
    return node.target if isinstance(node.target, str) else getattr(node.target, "__name__", str(node.target))


def opaque(*inputs: torch.Tensor) -> None:
    """The target of a node whose inside is unknown, such as an `autograd.Function` or a hook. Never called."""
