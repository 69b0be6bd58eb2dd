"""The streams' whole gradient, written once, and partial sums of the projection's weight's."""

from typing import NamedTuple

import triton
import triton.language as tl

from .blocks import Streams, Table, entries, load_stream, load_streams, per_token, product, split, store_stream


class Form(NamedTuple):
    streams: int
    group: int  # of the streams, for one program
    first: int  # outputs of a combination, or 0 if there is none
    second: int
    weights: int  # distinct ones in a group, or 0 without a projection
    slopes: int  # likewise, gradients of the products
    x_parts: int  # for the streams' gradient, or 0 if that is not wanted
    weight_parts: int  # likewise
    features: int  # padded
    rows: int
    columns: int
    stages: int
    mode: int


@triton.jit
def _add_combined(
    total: tl.tensor, grads: tl.tuple, coefficients: Table, rows: tl.tensor, tokens: int, stream: int
) -> tl.tensor:
    for output in tl.static_range(len(grads)):
        total += per_token(coefficients, rows, tokens, output, stream) * grads[output]
    return total


@triton.jit
def streams_gradient(
    x: Streams,
    weight: "Table | None",
    grad_products: "Table | None",
    grad_squares: "Table | None",
    first_grad: "Streams | None",
    first_coefficients: "Table | None",
    second_grad: "Streams | None",
    second_coefficients: "Table | None",
    out: "Streams | None",
    partial_sums: "Table | None",
    tokens: int,
    features: int,
    width: int,
    chunk: int,
    FORM: tl.constexpr,
) -> None:
    """A program takes a block of columns of a group of streams, down a `chunk` of the tokens."""
    GROUPS: tl.constexpr = FORM.streams // FORM.group
    group, tile, across = tl.program_id(0) % GROUPS, tl.program_id(0) // GROUPS, tl.cdiv(width, FORM.columns)
    columns, outputs = tile % across * FORM.columns + tl.arange(0, FORM.columns), tl.arange(0, FORM.features)
    weights, totals, begin = (), (), tile // across * chunk
    for i in tl.static_range(tl.constexpr(FORM.weights)):
        totals += (tl.full((FORM.columns, FORM.features), 0.0, tl.float32),)  # type: ignore[assignment]
        if FORM.x_parts > 0:
            where = entries(weight, group * FORM.group + i, outputs[:, None], columns[None, :])
            block = tl.load(where, (outputs < features)[:, None] & (columns < width)[None, :], 0.0)
            weights += (split(block, FORM.x_parts),)  # type: ignore[assignment]
    for start in tl.range(begin, tl.minimum(begin + chunk, tokens), FORM.rows, num_stages=FORM.stages):
        rows, sums = start + tl.arange(0, FORM.rows), ()
        inside = (rows < tokens)[:, None] & (columns < width)[None, :]
        if FORM.first > 0:
            firsts = load_streams(first_grad, rows, columns, inside, FORM.first)
        if FORM.second > 0:
            seconds = load_streams(second_grad, rows, columns, inside, FORM.second)
        for i in tl.static_range(tl.constexpr(FORM.group)):
            stream, total = group * FORM.group + i, tl.full((FORM.rows, FORM.columns), 0.0, tl.float32)
            if FORM.weights > 0:
                own = load_stream(x, stream, rows, columns, inside)
                if i < FORM.slopes:
                    at = entries(grad_products, rows[:, None], stream, outputs[None, :])
                    slope = tl.load(at, (rows < tokens)[:, None] & (outputs < features)[None, :], 0.0)
                    slopes = split(slope, FORM.weight_parts if FORM.weight_parts > 0 else FORM.x_parts)
                if FORM.weight_parts > 0:
                    term = product(split(tl.trans(own), FORM.weight_parts), slopes, FORM.weight_parts)
                    if i < FORM.weights:
                        sums += (totals[i] + term,)  # type: ignore[assignment]
                    else:
                        sums = (sums[0] + term,)  # type: ignore[assignment]
                if FORM.x_parts > 0:
                    projected = product(slopes, weights[i % FORM.weights], FORM.x_parts)
                    if FORM.mode == 0:
                        total = projected
                    total += 2 * per_token(grad_squares, rows, tokens, stream, 0) * own.to(tl.float32)
            if FORM.first > 0:
                total = _add_combined(total, firsts, first_coefficients, rows, tokens, stream)
            if FORM.second > 0:
                total = _add_combined(total, seconds, second_coefficients, rows, tokens, stream)
            if FORM.x_parts > 0:
                if FORM.mode == 1 and FORM.weights > 0:
                    total += projected
                store_stream(out, stream, rows, columns, inside, total)
        if FORM.weight_parts > 0:
            totals = sums
    if FORM.weight_parts > 0:
        for i in tl.static_range(tl.constexpr(FORM.weights)):
            slot = (tile // across * GROUPS + group) * FORM.weights + i
            to = entries(partial_sums, slot, outputs[None, :], columns[:, None])
            tl.store(to, totals[i], (columns < width)[:, None] & (outputs < features)[None, :])
