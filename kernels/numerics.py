"""Scalar helpers that behave alike on a GPU and in the interpreter, which has no libdevice."""

import math

import torch
import triton
import triton.language as tl

from .launch import devices

INTERPRETED = tl.constexpr(devices.INTERPRETED)
AMD = tl.constexpr(torch.version.hip is not None)
INLINE_PTX = tl.constexpr(not devices.INTERPRETED and not AMD)
HALF_PI = tl.constexpr(math.pi / 2)
INF = tl.constexpr(float("inf"))
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def scalar(VALUE: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """Gluon does not take `tl.full`."""
    return tl.cast(VALUE, DTYPE)


@triton.jit
def round_significand(x: tl.tensor, DROPPED_BITS: tl.constexpr) -> tl.tensor:
    """Round fp32 to nearest, ties to even, at a shorter significand."""
    bits = x.to(tl.int32, bitcast=True)
    bits += (1 << (DROPPED_BITS - 1)) - 1 + ((bits >> DROPPED_BITS) & 1)
    return tl.where(x == x, (bits >> DROPPED_BITS << DROPPED_BITS).to(tl.float32, bitcast=True), x)


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Convert to a storage dtype, from fp32 or from itself."""
    if INTERPRETED and dtype == tl.bfloat16 and x.dtype != dtype:
        x = round_significand(x, 16)  # The interpreter truncates.
    return x.to(dtype)


@triton.jit
def finite_or_zero(top: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(top) == INF, 0.0, top)


@triton.jit
def less_maximum(x: tl.tensor, top: tl.tensor) -> tl.tensor:
    """`x - top`, and 0 at the maximum. If `x` is a product, a fused multiply-add would leave its rounding error."""
    if INLINE_PTX:
        result = tl.inline_asm_elementwise("sub.rn.f32 $0, $1, $2;", "=f,f,f", [x, top], tl.float32, True, pack=1)
    else:
        result = tl.where((x == top) & (tl.abs(x) < INF), 0.0, x - top)
    return result


@triton.jit
def rounded_product(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Unlike `a * b`, it is not fused into a sum across threads, which would leave each with another rounding."""
    if INLINE_PTX:
        result = tl.inline_asm_elementwise("mul.rn.f32 $0, $1, $2;", "=f,f,f", [a, b], tl.float32, True, pack=1)
    else:
        result = a * b
    return result


@triton.jit
def tanh(x: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    """Good to a few fp32 ulps, or with `HALF` to far less than the rounding of a 16-bit argument."""
    if HALF and INLINE_PTX:
        result = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)
    else:  # The closed form cancels near zero, where the series takes over.
        s = x * x
        series = x + x * s * (-1 / 3 + s * (2 / 15 + s * (-17 / 315 + s * (62 / 2835))))
        result = tl.where(s < 0.0625, series, 1 - 2 / (tl.exp2(x * 2.8853900817779268) + 1))
    return result


@triton.jit
def reciprocal(x: tl.tensor) -> tl.tensor:
    """Good to an ulp, if neither `x` nor the result is denormal."""
    if INLINE_PTX:
        result = tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)
    else:
        result = 1 / x
    return result


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    """Flushes denormal results, which saves three instructions."""
    return tl.exp2(x * LOG2_E)


@triton.jit
def log(x: tl.tensor) -> tl.tensor:
    """Good to 2e-7, or to an ulp or two of a larger result, if `x` is not denormal."""
    if INLINE_PTX:
        result = tl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)
        result *= 1 / LOG2_E
    else:
        result = tl.log(x)
    return result


@triton.jit
def expm1(x: tl.tensor) -> tl.tensor:
    series = x + x * x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120 + x * (1 / 720 + x * (1 / 5040))))))
    return tl.where(tl.abs(x) < 0.35, series, tl.exp(x) - 1)


@triton.jit
def log1p(x: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    """Good to a few fp32 ulps, as the quotient makes up for the rounding of `1 + x`. With `HALF`, to 3e-6."""
    y = 1 + x
    if HALF:
        result = tl.where(tl.abs(x) < 0.0625, x - x * x * (1 / 2 - x * (1 / 3 - x * (1 / 4 - x * (1 / 5)))), log(y))
    else:
        result = tl.where(y == 1, x, tl.log(y) * tl.where(x < 1e7, x / (y - 1), 1.0))
    return result


@triton.jit
def atan(x: tl.tensor) -> tl.tensor:
    """Reflect into [-1, 1] and halve the angle twice, after which the series is short."""
    t = tl.where(tl.abs(x) > 1, -1 / x, x)
    t /= 1 + tl.sqrt(1 + t * t)
    t /= 1 + tl.sqrt(1 + t * t)
    s = t * t
    angle = 4 * (t + t * s * (-1 / 3 + s * (1 / 5 + s * (-1 / 7 + s * (1 / 9)))))
    return angle + tl.where(x > 1, HALF_PI, tl.where(x < -1, -HALF_PI, 0.0))


@triton.jit
def asinh(x: tl.tensor) -> tl.tensor:
    """From 1e9 on, where the square may overflow, it is `log(2 * x)`."""
    t = tl.abs(x)
    small = t < 1e9
    size = log1p(tl.where(small, t + t * t / (1 + tl.sqrt(1 + t * t)), t), False) + tl.where(small, 0.0, 1 / LOG2_E)
    return tl.where(x < 0, -size, size)


@triton.jit
def erfc(x: tl.tensor) -> tl.tensor:
    """`1 - erf` would lose the tail. The polynomial fits `erfc(x) * exp(x * x) / t` to 3e-7, and is 1 at 0."""
    t = 1 / (1 + 0.4 * tl.abs(x))
    high = 0.100474023 + t * (0.056471693 + t * (0.112745938 + t * (-0.154789357 + t * 0.0443339799)))
    tail = tl.exp(-x * x) * t * (0.2256487 + t * (0.226178487 + t * (0.203901991 + t * (0.185034608 + t * high))))
    return tl.where(x < 0, 2 - tail, tail)


@triton.jit
def divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """A divisor that many share is inverted once, as PyTorch does with a number on a GPU."""
    return a * (1 / b) if not INTERPRETED and b.numel < a.numel else a / b


@triton.jit
def power(a: tl.tensor, n: tl.tensor) -> tl.tensor:
    """With C's special cases. Those that a constant `n` rules out cost nothing."""
    size = tl.where(n == 0, 1.0, tl.where(tl.abs(a) == 1, 1.0, tl.exp2(n * tl.log2(tl.abs(a)))))
    is_whole, is_even = tl.floor(n) == n, tl.floor(n * 0.5) == n * 0.5
    of_negative = tl.where(is_whole, tl.where(is_even, size, -size), tl.where(a == -INF, size, float("nan")))
    return tl.where(a < 0, of_negative, size)
