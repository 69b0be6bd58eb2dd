"""Linear combinations of a token's streams, and the gradients of all their operands but the streams."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..strided import Strided, address
from .blocks import Streams, fold, load_stream, load_streams, per_token, store_stream


class Form(NamedTuple):
    streams: int  # 0 if they are not read
    outputs: int
    branch: bool
    rows: int
    columns: int
    vector: int  # columns in one load


@triton.jit
def streams_combine(
    x: Streams,
    coefficients: Strided,
    branch: "Streams | None",
    gates: "Strided | None",
    out: Streams,
    tokens: int,
    width: int,
    FORM: tl.constexpr,
) -> None:
    across = tl.cdiv(width, FORM.columns)
    rows = tl.program_id(0) // across * FORM.rows + tl.arange(0, FORM.rows)
    columns = tl.program_id(0) % across * FORM.columns + tl.arange(0, FORM.columns)
    inside = (rows < tokens)[:, None] & (columns < width)[None, :]
    blocks = load_streams(x, rows, columns, inside, FORM.streams)
    if FORM.branch:
        added = load_stream(branch, 0, rows, columns, inside).to(tl.float32)
    for output in tl.static_range(tl.constexpr(FORM.outputs)):
        total = per_token(coefficients, rows, tokens, output, 0) * blocks[0]
        for stream in tl.static_range(1, tl.constexpr(FORM.streams)):
            total += per_token(coefficients, rows, tokens, output, stream) * blocks[stream]
        if FORM.branch:
            total += per_token(gates, rows, tokens, output, 0) * added
        store_stream(out, output, rows, columns, inside, total)


@triton.jit
def streams_dots(
    grad: Streams,
    x: "Streams | None",
    branch: "Streams | None",
    gates: "Strided | None",
    of_coefficients: "Strided | None",
    of_branch: "Streams | None",
    of_gates: "Strided | None",
    tokens: int,
    width: int,
    FORM: tl.constexpr,
) -> None:
    """Each output's gradient meets each stream, and the branch as one more."""
    OPERANDS: tl.constexpr = FORM.streams + FORM.branch
    rows, totals = tl.program_id(0) * FORM.rows + tl.arange(0, FORM.rows), ()
    for _ in tl.static_range(OPERANDS * FORM.outputs):
        totals += (tl.full((FORM.rows, FORM.columns // FORM.vector), 0.0, tl.float32),)  # type: ignore[assignment]
    for start in range(0, width, FORM.columns):
        columns = start + tl.arange(0, FORM.columns)
        inside = (rows < tokens)[:, None] & (columns < width)[None, :]
        grads, operands, sums = load_streams(grad, rows, columns, inside, FORM.outputs), (), ()
        if FORM.streams > 0:
            operands += load_streams(x, rows, columns, inside, FORM.streams)
        if FORM.branch:
            operands += load_streams(branch, rows, columns, inside, 1)
            total = per_token(gates, rows, tokens, 0, 0) * grads[0]
            for output in tl.static_range(1, tl.constexpr(FORM.outputs)):
                total += per_token(gates, rows, tokens, output, 0) * grads[output]
            store_stream(of_branch, 0, rows, columns, inside, total)
        for i in tl.static_range(len(totals)):
            sums += (totals[i] + fold(operands[i // FORM.outputs] * grads[i % FORM.outputs], FORM.vector),)  # type: ignore[assignment]
        totals = sums
    for i in tl.static_range(len(totals)):
        if i < FORM.streams * FORM.outputs:
            where = address(of_coefficients, rows, i % FORM.outputs, i // FORM.outputs)
        else:
            where = address(of_gates, rows, i % FORM.outputs, 0)
        tl.store(where, tl.sum(totals[i], 1), rows < tokens)
