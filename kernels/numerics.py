"""Scalar helpers that behave alike on a GPU and in the interpreter, which has no libdevice."""

import triton
import triton.language as tl

from . import runtime

INTERPRETED = tl.constexpr(runtime.INTERPRETED)
INF = tl.constexpr(float("inf"))
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def round_significand(x: tl.tensor, DROPPED_BITS: tl.constexpr) -> tl.tensor:
    """Round fp32 to nearest, ties to even, at a shorter significand."""
    bits = x.to(tl.int32, bitcast=True)
    bits += (1 << (DROPPED_BITS - 1)) - 1 + ((bits >> DROPPED_BITS) & 1)
    return tl.where(x == x, (bits >> DROPPED_BITS << DROPPED_BITS).to(tl.float32, bitcast=True), x)


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Convert fp32 to a storage dtype."""
    if INTERPRETED and dtype == tl.bfloat16:
        x = round_significand(x, 16)  # The interpreter truncates.
    return x.to(dtype)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Good to a few fp32 ulps: the closed form cancels near zero, where the series takes over."""
    s = x * x
    series = x + x * s * (-1 / 3 + s * (2 / 15 + s * (-17 / 315 + s * (62 / 2835))))
    return tl.where(s < 0.0625, series, 1 - 2 / (tl.exp2(x * 2.8853900817779268) + 1))
