"""The streams' whole gradient, written once, and partial sums of the projection's weight's."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..strided import Strided, address
from .blocks import Streams, add_product, load_stream, load_streams, split, store_stream

WARPS = 4
_PAIRS = tl.constexpr(
    4 * WARPS
)  # of neighbouring columns of a product that the threads hold, before each holds another


class Form(NamedTuple):
    streams: int
    first: int  # outputs of a combination, or 0 if there is none
    second: int
    weights: int  # distinct ones in a group, or 0 without a projection
    slopes: int  # gradients of the products, for a token: one, or one for each stream
    parts: int  # of each of those
    x_parts: int  # for the streams' gradient, or 0 if that is not wanted
    weight_parts: int  # likewise
    features: int  # padded
    group: int = 1  # of the streams, for one program
    columns: int = 16
    rows: int = 16
    stages: int = 3


@triton.jit
def _factor_at(factors: tl.tensor, block: int, stream: int, term: int, FORM: tl.constexpr) -> tl.tensor:
    """`factors` is [blocks of tokens, streams, terms, rows]. The last term is the streams' own."""
    row = (tl.cast(block, tl.int64) * FORM.streams + stream) * (FORM.first + FORM.second + 1) + term
    return factors + row * FORM.rows + tl.arange(0, FORM.rows)


@triton.jit
def _slopes_at(slopes: tl.tensor, block: int, stream: int, part: int, FORM: tl.constexpr) -> tl.tensor:
    """`slopes` is [blocks of tokens, streams or 1, parts, rows, features]."""
    row = ((tl.cast(block, tl.int64) * FORM.slopes + stream % FORM.slopes) * FORM.parts + part) * FORM.rows
    return slopes + (row + tl.arange(0, FORM.rows)[:, None]) * FORM.features + tl.arange(0, FORM.features)[None, :]


@triton.jit
def streams_pack(
    grad_products: "Strided | None",
    grad_squares: "Strided | None",
    first: "Strided | None",
    second: "Strided | None",
    factors: tl.tensor,
    slopes: "tl.tensor | None",
    tokens: int,
    features: int,
    FORM: tl.constexpr,
) -> None:
    """Lay out what each token has few of. Every block of columns reads it, and can then copy it whole."""
    block, stream = tl.program_id(0) // FORM.streams, tl.program_id(0) % FORM.streams
    rows, outputs = block * FORM.rows + tl.arange(0, FORM.rows), tl.arange(0, FORM.features)[None, :]
    for term in tl.static_range(tl.constexpr(FORM.first + FORM.second + (FORM.weights > 0))):
        if term < FORM.first:
            factor = tl.load(address(first, rows, term, stream), rows < tokens, 0.0)
        elif term < FORM.first + FORM.second:
            factor = tl.load(address(second, rows, term - FORM.first, stream), rows < tokens, 0.0)
        else:
            factor = 2 * tl.load(address(grad_squares, rows, stream, 0), rows < tokens, 0.0)
        tl.store(_factor_at(factors, block, stream, term, FORM), factor)
    if FORM.weights > 0:  # noqa: SIM102  (Only this condition is a constant.)
        if stream < FORM.slopes:
            inside = (rows < tokens)[:, None] & (outputs < features)
            parts = split(tl.load(address(grad_products, rows[:, None], stream, outputs), inside, 0.0), FORM.parts)
            for part in tl.static_range(len(parts)):
                tl.store(_slopes_at(slopes, block, stream, part, FORM), parts[part])


@triton.jit
def _interleaved(x: tl.tensor, RUNS: tl.constexpr) -> tl.tensor:
    """Cut the pairs of columns into runs, and take one of each in turn."""
    pairs = tl.reshape(x, (x.shape[0], RUNS, x.shape[1] // RUNS // 2, 2))
    return tl.reshape(tl.permute(pairs, (0, 2, 1, 3)), x.shape)


@triton.jit
def streams_gradient(
    x: Streams,
    weight: "Strided | None",
    first: "Streams | None",
    second: "Streams | None",
    factors: tl.tensor,
    slopes: "tl.tensor | None",
    out: "Streams | None",
    partial_sums: "Strided | None",
    tokens: int,
    features: int,
    width: int,
    chunk: int,
    FORM: tl.constexpr,
) -> None:
    """A program takes a block of columns of a group of streams, down a `chunk` of blocks of tokens.

    The sums are taken in the layout of the product with the weight. Its columns are shuffled before and after, so that
    each thread's are neighbours. Otherwise its reads of shared memory would conflict, and take a quarter of the time.
    """
    PAIRS: tl.constexpr = min(_PAIRS, FORM.columns // 2)
    GROUPS: tl.constexpr = FORM.streams // FORM.group
    group, tile, across = tl.program_id(0) % GROUPS, tl.program_id(0) // GROUPS, tl.cdiv(width, FORM.columns)
    columns, outputs = tile % across * FORM.columns + tl.arange(0, FORM.columns), tl.arange(0, FORM.features)
    weights, totals, begin = (), (), tile // across * chunk
    for i in tl.static_range(tl.constexpr(FORM.weights)):
        totals += (tl.full((FORM.columns, FORM.features), 0.0, tl.float32),)  # type: ignore[assignment]
        if FORM.x_parts > 0:
            where = address(weight, group * FORM.group + i, outputs[:, None], columns[None, :])
            matrix = tl.load(where, (outputs < features)[:, None] & (columns < width)[None, :], 0.0)
            weights += (split(_interleaved(matrix, PAIRS), FORM.x_parts),)  # type: ignore[assignment]
    for block in tl.range(begin, tl.minimum(begin + chunk, tl.cdiv(tokens, FORM.rows)), num_stages=FORM.stages):
        rows, terms, sums = block * FORM.rows + tl.arange(0, FORM.rows), (), ()
        inside = (rows < tokens)[:, None] & (columns < width)[None, :]
        if FORM.first > 0:
            terms += load_streams(first, rows, columns, inside, FORM.first)
        if FORM.second > 0:
            terms += load_streams(second, rows, columns, inside, FORM.second)
        for i in tl.static_range(tl.constexpr(FORM.group)):
            stream, total = group * FORM.group + i, tl.full((FORM.rows, FORM.columns), 0.0, tl.float32)
            for term in tl.static_range(len(terms)):
                total += tl.load(_factor_at(factors, block, stream, term, FORM))[:, None] * terms[term]
            if FORM.weights > 0:
                if i < FORM.slopes:
                    parts = ()
                    for part in tl.static_range(tl.constexpr(FORM.parts)):
                        parts += (tl.load(_slopes_at(slopes, block, stream, part, FORM)),)  # type: ignore[assignment]
                own = load_stream(x, stream, rows, columns, inside)
                if FORM.x_parts > 0:
                    projected = add_product(tl.zeros_like(total), parts, weights[i % FORM.weights], FORM.x_parts)
                    total += tl.load(_factor_at(factors, block, stream, len(terms), FORM))[:, None] * own.to(tl.float32)
                    total += _interleaved(projected, FORM.columns // 2 // PAIRS)
                if FORM.weight_parts > 0:
                    left = split(tl.trans(own), FORM.weight_parts)
                    if i < FORM.weights:
                        sums += (add_product(totals[i], left, parts, FORM.weight_parts),)  # type: ignore[assignment]
                    else:
                        sums = (add_product(sums[0], left, parts, FORM.weight_parts),)  # type: ignore[assignment, misc]
            if FORM.x_parts > 0:
                store_stream(out, stream, rows, columns, inside, total)
        if FORM.weight_parts > 0:
            totals = sums
    if FORM.weight_parts > 0:
        for i in tl.static_range(tl.constexpr(FORM.weights)):
            slot = (tile // across * GROUPS + group) * FORM.weights + i
            to = address(partial_sums, slot, outputs[None, :], columns[:, None])
            tl.store(to, totals[i], (columns < width)[:, None] & (outputs < features)[None, :])


@triton.jit
def streams_add_up(
    partial_sums: Strided, out: Strided, slots: int, weights: int, features: int, width: int, COLUMNS: tl.constexpr
) -> None:
    """The slots belong to each of the weights in turn."""
    row, block = tl.program_id(0) // tl.cdiv(width, COLUMNS), tl.program_id(0) % tl.cdiv(width, COLUMNS)
    weight, feature, columns = row // features, row % features, block * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((8, COLUMNS), tl.float32)
    for start in range(weight, slots, 8 * weights):
        own = start + tl.arange(0, 8)[:, None] * weights
        total += tl.load(address(partial_sums, own, feature, columns[None, :]), (own < slots) & (columns < width), 0.0)
    tl.store(address(out, weight, feature, columns), tl.sum(total, 0), columns < width)
