"""Loads and stores of a block of tokens, and products of fp32 accuracy from bf16 parts."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ...gemm.portable import multiply_add
from ...numerics import narrow
from ..strided import Strided, address


class Streams(NamedTuple):
    """Its rows are dense."""

    base: Any
    inner: int
    outer_stride: int
    stream_stride: int
    inner_stride: int


def _strides(tensor: Tensor) -> list[int]:
    """An axis of size 1 broadcasts."""
    return [stride * (size > 1) for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]


def as_streams(x: Tensor) -> Streams:
    """A matrix is one stream."""
    x = x[:, None, None] if x.ndim == 2 else x
    return Streams(x, x.shape[2], *_strides(x)[:3])


def as_strided(tensor: Tensor) -> Strided:
    return Strided(tensor, *[*_strides(tensor), 0][:3])


@triton.jit
def _addresses(x: Streams, stream: int, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    starts = (rows // x.inner).to(tl.int64) * x.outer_stride + (rows % x.inner).to(tl.int64) * x.inner_stride
    return x.base + tl.cast(stream, tl.int64) * x.stream_stride + starts[:, None] + columns[None, :]


@triton.jit
def load_stream(x: Streams, stream: int, rows: tl.tensor, columns: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(_addresses(x, stream, rows, columns), inside, 0.0)


@triton.jit
def load_streams(x: Streams, rows: tl.tensor, columns: tl.tensor, inside: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    blocks = ()
    for stream in tl.static_range(COUNT):
        blocks += (load_stream(x, stream, rows, columns, inside).to(tl.float32),)  # type: ignore[assignment]
    return blocks


@triton.jit
def store_stream(
    x: Streams, stream: int, rows: tl.tensor, columns: tl.tensor, inside: tl.tensor, values: tl.tensor
) -> None:
    tl.store(_addresses(x, stream, rows, columns), narrow(values, x.base.dtype.element_ty), inside)


@triton.jit
def per_token(table: Strided, rows: tl.tensor, tokens: int, second: int, third: int) -> tl.tensor:
    """A column."""
    return tl.load(address(table, rows[:, None], second, third), rows[:, None] < tokens, 0.0)


@triton.jit
def split(x: tl.tensor, MOST: tl.constexpr) -> tl.tuple:
    """Into bf16 parts that add up to it, the largest first. Each has 8 bits, so three hold all of fp32."""
    if x.dtype == tl.bfloat16:
        parts = (x,)
    else:
        rest, parts = x.to(tl.float32), ()  # type: ignore[assignment]
        for _ in tl.static_range(2 if x.dtype == tl.float16 and MOST > 2 else MOST):
            part = narrow(rest, tl.bfloat16)
            parts += (part,)  # type: ignore[assignment]
            rest -= part.to(tl.float32)
    return parts


@triton.jit
def add_product(total: tl.tensor, lefts: tl.tuple, rights: tl.tuple, PARTS: tl.constexpr) -> tl.tensor:
    """Of two split operands, without the terms below the last part.

    The tensor cores truncate their sums. So the small terms come first, and with three parts `total` is added apart.
    """
    own = tl.zeros_like(total) if PARTS == 3 else total
    for order in tl.static_range(PARTS - 1, -1, -1):
        for i in tl.static_range(len(lefts)):
            if i <= order and order - i < len(rights):
                own = multiply_add(lefts[i], rights[order - i], own, "ieee")
    return total + own if PARTS == 3 else own


@triton.jit
def fold(x: tl.tensor, VECTOR: tl.constexpr) -> tl.tensor:
    """Sum each run of columns that one thread holds. The sum across threads can then wait for the loop's end."""
    return tl.sum(tl.reshape(x, (x.shape[0], x.shape[1] // VECTOR, VECTOR)), 2)
