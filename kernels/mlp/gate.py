"""A formula in `a` and `b`, and its gradients, for operands of one shape and any strides."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..formula.activations import NAMED, Programs, formula_of, programs_of
from ..formula.evaluation import in_torch, in_triton
from ..formula.programs import Program
from ..launch.plan import Buffer, PlanBuilder
from ..numerics import narrow
from ..sizes import ceil_div, next_power_of_2
from ..specs import unstamped


class Operands(NamedTuple):
    a: Tensor
    b: Tensor
    numbers: Tensor | None = None  # the formula's n0, n1, ..., which may change from call to call
    grad: Tensor | None = None  # of the result, in the backward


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
def gate_elements(
    inputs: tl.tuple,
    outputs: tl.tuple,
    inner_sizes: tl.tuple,
    rows: tl.int64,
    columns: tl.int64,
    PROGRAM: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Store the last of a program's results."""
    row, column, inside = locate(rows, columns, ROWS, COLUMNS)
    DTYPE: tl.constexpr = outputs[0].dtype.element_ty
    variables = ()
    for i in tl.static_range(len(inputs)):
        variables += (read(inputs[i], inner_sizes, row, column, inside),)  # type: ignore[assignment]
    results = in_triton(PROGRAM, variables, tl.float32 != DTYPE)
    for i in tl.static_range(len(outputs)):
        tl.store(outputs[i] + row * columns + column, narrow(results[len(results) - len(outputs) + i], DTYPE), inside)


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


def _launch(plan: PlanBuilder, program: Program, inputs: Sequence[Tensor], outputs: tuple[Tensor, ...]) -> None:
    (columns, *row_sizes), strides = _merge_dimensions(inputs)
    rows = math.prod(row_sizes)
    transposed = any(0 < stride[1] < stride[0] for stride in strides)
    tile_columns = min(next_power_of_2(columns), 32 if transposed else 1024)
    tile_rows = 1024 // tile_columns
    plan.launch(
        gate_elements,
        ceil_div(rows, tile_rows) * ceil_div(columns, tile_columns),
        tuple(zip(inputs, strides, strict=True)),
        outputs,
        tuple(row_sizes[:-1]),
        rows,
        columns,
        PROGRAM=program,
        ROWS=tile_rows,
        COLUMNS=tile_columns,
    )


def _reference(program: Program, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    wide = [tensor.float() for tensor in inputs]
    for output, result in zip(outputs, in_torch(program, wide, wide[0])[-len(outputs) :], strict=True):
        output.copy_(result)


def check_name(activation: str) -> None:
    if not isinstance(activation, str) or activation not in NAMED:
        raise ValueError(f"gate: activation must be one of {', '.join(NAMED)}, not {activation!r}")


def formula_for(activation: str, negative_slope: float) -> str:
    """In place of a name, a rewrite passes the whole gate as an expression in `a` and `b`, in parentheses."""
    if (activation := unstamped(activation)).startswith("("):
        return activation
    check_name(activation)
    return formula_of(activation, negative_slope)


def programs(formula: str, dtype: torch.dtype, numbers: int) -> Programs:
    return programs_of(formula, dtype != torch.float32, numbers=numbers)


def result_buffers(operands: Operands, formula: str) -> list[Buffer]:
    """The result, or with a `grad` the gradients of `a` and `b`."""
    return [Buffer(operands.a.shape, operands.a.dtype)] * (1 if operands.grad is None else 2)


def evaluate(plan: PlanBuilder, operands: Operands, formula: str) -> tuple[Tensor, ...]:
    (a, b, numbers, grad), outputs = operands, plan.allocate(result_buffers(operands, formula))
    rest = [] if numbers is None else [number.expand_as(a) for number in numbers]
    forward, backward = programs(formula, a.dtype, len(rest))
    program, inputs = (forward, (a, b, *rest)) if grad is None else (backward, (a, b, *rest, grad))
    if plan.device.runs_triton:
        _launch(plan, program, inputs, outputs)
    else:
        plan.call(_reference, program, inputs, outputs)
    return outputs
