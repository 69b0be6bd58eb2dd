"""From the arguments that the direct losses share to a `Head`."""

import math

import torch
from torch import Tensor

from ...kernels.loss.spec import Head, Spec, Trained
from .._checks import (
    check_device,
    check_floating,
    check_numbers,
    check_optional_tensors,
    check_projection,
    check_shape,
    check_tensors,
)


def checked_head(op: str, x: Tensor, weight: Tensor, bias: Tensor | None, softcap: float | None) -> tuple[Head, Spec]:
    check_tensors(op, x=x, weight=weight)
    check_optional_tensors(op, bias=bias)
    if x.device.type in ("cuda", "cpu") and torch.is_autocast_enabled(x.device.type):  # Cast as for `F.linear`.
        check_floating(op, x=x, weight=weight)
        dtype = torch.get_autocast_dtype(x.device.type)
        x, weight = x.to(dtype), weight.to(dtype)
    check_projection(op, x, weight, bias)
    if softcap is None:
        return Head(x, weight, bias), Spec()
    check_numbers(op, softcap=softcap)
    if not 0 < softcap < math.inf:
        raise ValueError(f"{op}: softcap must be positive and finite, not {softcap}")
    return Head(x, weight, bias, x.new_ones(1, dtype=torch.float32) * softcap), Spec("s0*tanh(u/s0)")


def is_integer(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool)


def with_rows(op: str, head: Head, rows: Tensor | None) -> Head:
    if rows is None:
        return head
    check_tensors(op, rows=rows)
    check_device(op, x=head.x, rows=rows)
    if rows.dtype == torch.bool:
        check_shape(op, "a mask of rows", rows, head.x.shape[:-1])
        return head._replace(active=rows.reshape(-1))
    if rows.dtype == torch.uint8:
        raise TypeError(f"{op}: uint8 rows could be a mask or row numbers. Pass rows.bool() or rows.long()")
    if not is_integer(rows):
        raise TypeError(f"{op}: rows must be a boolean mask or integer row numbers, not {rows.dtype}")
    return head._replace(x=head.x.reshape(math.prod(head.x.shape[:-1]), head.x.shape[-1])[rows.long()])


def trained_in(head: Head) -> Trained:
    return Trained(*[torch.is_grad_enabled() and t is not None and t.requires_grad for t in head[:5]])
