"""Argument checks that the ops share. Real and fake implementations run the same ones."""

import numpy
import torch
from torch import Tensor

from ..kernels.launch import devices

_INTEGERS = (int, numpy.integer, torch.SymInt)
_NUMBERS = (*_INTEGERS, float, numpy.floating, torch.SymFloat)


def _check_types(op: str, types: tuple[type, ...], wanted: str, given: dict[str, object]) -> None:
    for name, value in given.items():
        if not isinstance(value, types):
            raise TypeError(f"{op}: {name} must be {wanted}, not {type(value).__name__}")


def check_tensors(op: str, **given: object) -> None:
    _check_types(op, (Tensor,), "a tensor", given)


def check_optional_tensors(op: str, **given: object) -> None:
    _check_types(op, (Tensor, type(None)), "a tensor or None", given)


def check_integers(op: str, **given: object) -> None:
    _check_types(op, _INTEGERS, "an integer", given)


def check_numbers(op: str, **given: object) -> None:
    _check_types(op, _NUMBERS, "a number", given)


def check_floating(op: str, **tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        if tensor.dtype not in devices.DTYPES:
            raise TypeError(f"{op}: {name} must be float32, bfloat16 or float16, not {tensor.dtype}")


def check_same_dtype(op: str, **tensors: Tensor) -> None:
    if len({tensor.dtype for tensor in tensors.values()}) > 1:
        found = ", ".join(f"{name} is {tensor.dtype}" for name, tensor in tensors.items())
        raise TypeError(f"{op}: the dtypes must agree, but {found}")


def check_device(op: str, **tensors: Tensor | None) -> None:
    found = {name: tensor.device for name, tensor in tensors.items() if tensor is not None}
    device, *others = set(found.values())
    if others:
        places = ", ".join(f"{name} is on {device}" for name, device in found.items())
        raise ValueError(f"{op}: the tensors must be on one device, but {places}")
    if device.type not in (*devices.DEVICE_TYPES, "meta"):
        raise ValueError(f"{op}: the device must be a CUDA GPU or the CPU, not {device}")


def check_shape(op: str, name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
    if tensor.shape != shape:
        raise ValueError(f"{op}: {name} must have shape {list(shape)}, not {list(tensor.shape)}")


def check_optional(
    op: str, name: str, tensor: Tensor | None, dtype: torch.dtype, *trailing: int, leading: int = 0
) -> None:
    """So many `leading` axes may have any size."""
    if tensor is not None:
        if tensor.dtype != dtype:
            raise TypeError(f"{op}: {name} must be {dtype}, not {tensor.dtype}")
        check_shape(op, name, tensor, (*tensor.shape[:leading], *trailing))


def check_projection(op: str, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    check_floating(op, x=x)
    check_same_dtype(op, x=x, weight=weight)
    check_device(op, x=x, weight=weight, bias=bias)
    if x.ndim < 1 or weight.ndim != 2 or x.shape[-1] != weight.shape[1]:
        shapes = f"{list(x.shape)} and {list(weight.shape)}"
        raise ValueError(f"{op}: x must be [..., hidden] and weight [vocabulary, hidden], not {shapes}")
    if bias is not None:
        check_floating(op, bias=bias)
        check_shape(op, "bias", bias, weight.shape[:1])
