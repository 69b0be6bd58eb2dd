"""`activation(a) * b` and its gradients, for operands of one shape and any strides."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import activations, runtime
from .numerics import narrow

SQRT_HALF = tl.constexpr(activations.SQRT_HALF)
NORMAL_PEAK = tl.constexpr(activations.NORMAL_PEAK)
TANH_LINEAR = tl.constexpr(activations.TANH_LINEAR)
TANH_CUBIC = tl.constexpr(activations.TANH_CUBIC)


@triton.jit
def activate(a: tl.tensor, g: tl.tensor, slope: float, ACTIVATION: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """f(a) and g * f'(a). The compiler drops whichever goes unused."""
    if ACTIVATION == "gelu":
        cdf = 0.5 + 0.5 * tl.erf(a * SQRT_HALF)
        value, pulled = a * cdf, g * (cdf + a * NORMAL_PEAK * tl.exp(-0.5 * a * a))
    elif ACTIVATION == "gelu_tanh":
        s = tl.sigmoid(a * (TANH_LINEAR + a * a * TANH_CUBIC))
        value, pulled = a * s, g * (s + a * s * (1 - s) * (a * a * (3 * TANH_CUBIC) + TANH_LINEAR))
    elif ACTIVATION == "silu":
        s = tl.sigmoid(a)
        value, pulled = a * s, g * (s + a * s * (1 - s))
    elif ACTIVATION == "relu":
        value, pulled = tl.where(a <= 0, 0.0, a), tl.where(a <= 0, 0.0, g)
    elif ACTIVATION == "squared_relu":
        value, pulled = tl.where(a <= 0, 0.0, a * a), tl.where(a <= 0, 0.0, 2 * a * g)
    else:
        tl.static_assert(ACTIVATION == "leaky_relu")
        value, pulled = tl.where(a > 0, a, a * slope), tl.where(a > 0, g, g * slope)
    return value, pulled


@triton.jit
def locate(rows: int, columns: int, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's rows and columns, and which of them exist."""
    program = tl.program_id(0).to(tl.int64)
    across = tl.cdiv(columns, COLUMNS)
    row = program // across * ROWS + tl.arange(0, ROWS)[:, None]
    column = program % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return row, column, (row < rows) & (column < columns)


@triton.jit
def read(operand: tl.tuple, inner_sizes: tl.tuple, row: tl.tensor, column: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """Load from (pointer, strides). `row` counts through every dimension but the last, innermost first."""
    pointer, strides = operand
    pointer += column * strides[0]
    for dim in tl.static_range(len(inner_sizes)):
        pointer += row % inner_sizes[dim] * strides[dim + 1]
        row //= inner_sizes[dim]
    return tl.load(pointer + row * strides[len(inner_sizes) + 1], inside).to(tl.float32)


@triton.jit(do_not_specialize=["rows"])
def gate_forward(
    inputs: tl.tuple,
    outputs: tl.tuple,
    inner_sizes: tl.tuple,
    rows: tl.int64,
    columns: tl.int64,
    slope: float,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column, inside = locate(rows, columns, ROWS, COLUMNS)
    a = read(inputs[0], inner_sizes, row, column, inside)
    b = read(inputs[1], inner_sizes, row, column, inside)
    value, _ = activate(a, b, slope, ACTIVATION)
    tl.store(outputs[0] + row * columns + column, narrow(value * b, outputs[0].dtype.element_ty), inside)


@triton.jit(do_not_specialize=["rows"])
def gate_backward(
    inputs: tl.tuple,
    outputs: tl.tuple,
    inner_sizes: tl.tuple,
    rows: tl.int64,
    columns: tl.int64,
    slope: float,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column, inside = locate(rows, columns, ROWS, COLUMNS)
    grad = read(inputs[0], inner_sizes, row, column, inside)
    a = read(inputs[1], inner_sizes, row, column, inside)
    b = read(inputs[2], inner_sizes, row, column, inside)
    value, grad_a = activate(a, grad * b, slope, ACTIVATION)
    at = row * columns + column
    tl.store(outputs[0] + at, narrow(grad_a, outputs[0].dtype.element_ty), inside)
    tl.store(outputs[1] + at, narrow(grad * value, outputs[1].dtype.element_ty), inside)


def _merge_dimensions(tensors: Sequence[Tensor]) -> tuple[list[int], list[tuple[int, ...]]]:
    """The fewest dimensions (at least two, innermost first) that describe every tensor: sizes, and strides of each."""
    sizes: list[int] = []
    steps: list[tuple[int, ...]] = []
    for size, *strides in reversed(list(zip(tensors[0].shape, *(t.stride() for t in tensors), strict=True))):
        if size == 1:
            continue
        if sizes and strides == [step * sizes[-1] for step in steps[-1]]:
            sizes[-1] *= size
        else:
            sizes.append(size)
            steps.append(tuple(strides))
    while len(sizes) < 2:
        sizes.append(1)
        steps.append((0,) * len(tensors))
    return sizes, list(zip(*steps, strict=True))


def _launch(kernel: Any, inputs: Sequence[Tensor], outputs: tuple[Tensor, ...], activation: str, slope: float) -> None:
    (columns, *row_sizes), strides = _merge_dimensions(inputs)
    rows = math.prod(row_sizes)
    transposed = any(0 < stride[1] < stride[0] for stride in strides)
    tile_columns = min(runtime.next_power_of_2(columns), 32 if transposed else 1024)
    tile_rows = 1024 // tile_columns
    runtime.launch(
        kernel,
        runtime.ceil_div(rows, tile_rows) * runtime.ceil_div(columns, tile_columns),
        outputs[0].device,
        tuple(zip(inputs, strides, strict=True)),
        outputs,
        tuple(row_sizes[:-1]),
        rows,
        columns,
        slope,
        ACTIVATION=activation,
        ROWS=tile_rows,
        COLUMNS=tile_columns,
    )


def forward(a: Tensor, b: Tensor, activation: str, slope: float) -> Tensor:
    out = a.new_empty(a.shape)
    if runtime.runs_triton(a.device):
        _launch(gate_forward, (a, b), (out,), activation, slope)
    else:
        out.copy_(activations.ACTIVATIONS[activation].value(torch, a.float(), slope) * b)
    return out


def backward(grad: Tensor, a: Tensor, b: Tensor, activation: str, slope: float) -> tuple[Tensor, Tensor]:
    grad_a, grad_b = a.new_empty(a.shape), b.new_empty(b.shape)
    if runtime.runs_triton(a.device):
        _launch(gate_backward, (grad, a, b), (grad_a, grad_b), activation, slope)
    else:
        value, pull_back = activations.ACTIVATIONS[activation]
        grad_a.copy_(pull_back(torch, a.float(), slope, grad.float() * b))
        grad_b.copy_(value(torch, a.float(), slope) * grad)
    return grad_a, grad_b
