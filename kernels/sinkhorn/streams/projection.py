"""A thin projection of each stream and its sum of squares, in one read."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..strided import Strided, address
from .blocks import Streams, add_product, fold, load_stream, split


class Form(NamedTuple):
    streams: int
    parts: int
    features: int  # padded
    rows: int
    columns: int
    vector: int


@triton.jit
def streams_split(
    weight: Strided, parts: tl.tensor, features: int, width: int, padded: int, FORM: tl.constexpr
) -> None:
    """`parts` is [streams or 1, parts, features, width], padded with zeros to whole blocks."""
    across = padded // FORM.columns
    stream, rows = tl.program_id(0) // across, tl.arange(0, FORM.features)[:, None]
    columns = tl.program_id(0) % across * FORM.columns + tl.arange(0, FORM.columns)[None, :]
    blocks = split(
        tl.load(address(weight, stream, rows, columns), (rows < features) & (columns < width), 0.0), FORM.parts
    )
    for i in tl.static_range(tl.constexpr(FORM.parts)):
        tl.store(parts + ((stream * FORM.parts + i) * FORM.features + rows).to(tl.int64) * padded + columns, blocks[i])


@triton.jit
def streams_project(
    x: Streams,
    parts: Strided,
    products: Strided,
    squares: Strided,
    tokens: int,
    features: int,
    width: int,
    FORM: tl.constexpr,
) -> None:
    stream, outputs = tl.program_id(0) % FORM.streams, tl.arange(0, FORM.features)[None, :]
    rows = tl.program_id(0) // FORM.streams * FORM.rows + tl.arange(0, FORM.rows)
    total = tl.full((FORM.rows, FORM.features), 0.0, tl.float32)
    squared = tl.full((FORM.rows, FORM.columns // FORM.vector), 0.0, tl.float32)
    for start in range(0, width, FORM.columns):
        columns, weights = start + tl.arange(0, FORM.columns), ()
        block = load_stream(x, stream, rows, columns, (rows < tokens)[:, None] & (columns < width)[None, :])
        for i in tl.static_range(tl.constexpr(FORM.parts)):
            weights += (tl.load(address(parts, stream, i * FORM.features + outputs, columns[:, None])),)  # type: ignore[assignment]
        total = add_product(total, split(block, FORM.parts), weights, FORM.parts)
        squared += fold(block.to(tl.float32) * block.to(tl.float32), FORM.vector)
    tl.store(address(products, rows[:, None], stream, outputs), total, (rows < tokens)[:, None] & (outputs < features))
    tl.store(address(squares, rows, stream, 0), tl.sum(squared, 1), rows < tokens)
