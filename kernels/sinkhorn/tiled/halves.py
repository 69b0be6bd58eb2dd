"""fp32 products on the tensor cores.

Each row of a factor is divided by a power of two, its unit, which brings its largest number to the top of fp16's range.
A number is then the sum of two fp16 halves, and three of their four products give all but the last bit or two of fp32.
The high halves alone have TF32's precision.
"""

import triton
import triton.language as tl

from ...gemm.portable import multiply_add


@triton.jit
def units_of(peak: tl.tensor) -> tl.tuple:
    """The unit for rows with this largest magnitude, and its inverse."""
    exponent = tl.maximum((peak.to(tl.int32, bitcast=True) >> 23 & 255) - 14, 1)
    return (exponent << 23).to(tl.float32, bitcast=True), (254 - exponent << 23).to(tl.float32, bitcast=True)


@triton.jit
def split(values: tl.tensor, HALVES: tl.constexpr) -> tl.tuple:
    halves = (values.to(tl.float16),)
    if HALVES == 2:
        halves += ((values - halves[0].to(tl.float32)).to(tl.float16),)  # type: ignore[assignment]
    return halves


@triton.jit
def multiply(left: tl.tuple, right: tl.tuple) -> tl.tensor:
    """Tensor cores truncate their sums. So the small products go first, and callers add up a long sum's parts."""
    total = tl.full((left[0].shape[0], right[0].shape[1]), 0.0, tl.float32)
    if len(left) == 2:
        total = multiply_add(left[1], right[0], total, "ieee")
        total = multiply_add(left[0], right[1], total, "ieee")
    return multiply_add(left[0], right[0], total, "ieee")
