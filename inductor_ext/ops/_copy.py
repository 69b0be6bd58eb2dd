"""`inductor_ext::opaque_copy`: a copy that no pass removes or computes again. Inductor fuses it like any other."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._kernel import prepare_compiler


@torch.library.custom_op("inductor_ext::opaque_copy", mutates_args=())
def _copy(x: Tensor, beside: Tensor | None = None, realize: bool = False) -> Tensor:
    return x.clone()


@functools.cache
def _register_lowering() -> None:
    from .._private import lowered_copy, register_lowering

    register = register_lowering(torch.ops.inductor_ext.opaque_copy.default, type_promotion_kind=None)
    register(lambda x, beside=None, realize=False: lowered_copy(x, realize))


@_copy.register_fake
def _(x: Tensor, beside: Tensor | None = None, realize: bool = False) -> Tensor:
    prepare_compiler()
    _register_lowering()
    return torch.empty_like(x)


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
    return grad, None, None


_copy.register_autograd(_differentiate)


def opaque_copy(x: Tensor, beside: Tensor | None = None) -> Tensor:
    """To the partitioner, it also reads `beside`. This also runs on FX proxies."""
    result: Tensor = torch.ops.inductor_ext.opaque_copy.default(x, beside)
    return result


def realized(x: Tensor) -> Tensor:
    """A copy that is written to memory, so that what reads it does not compute it."""
    result: Tensor = torch.ops.inductor_ext.opaque_copy.default(x.contiguous(), None, True)
    return result


def stacked(tensors: Sequence[Tensor]) -> Tensor:
    """For values that the graph may read again.

    Inductor would compute each within the stack, and may then reuse its part and the whole for two tensors at once.
    """
    return torch.stack([opaque_copy(tensor) for tensor in tensors])
