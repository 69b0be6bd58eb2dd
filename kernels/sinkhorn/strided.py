"""A tensor of three axes, as one argument of a kernel."""

from typing import Any, NamedTuple

import triton
import triton.language as tl


class Strided(NamedTuple):
    base: Any
    first_stride: int
    middle_stride: int
    last_stride: int


@triton.jit
def address(tensor: Strided, first: tl.tensor, middle: tl.tensor, last: tl.tensor) -> tl.tensor:
    start = tensor.base + tl.cast(first, tl.int64) * tensor.first_stride
    return start + tl.cast(middle, tl.int64) * tensor.middle_stride + tl.cast(last, tl.int64) * tensor.last_stride
