"""Run a `programs.Program` in PyTorch, or inside a Triton kernel, whose compiler unrolls it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import numerics
from ..numerics import scalar
from .expr import NARROW_INTEGERS
from .programs import Program, steps_of

LITERAL_DTYPES = {"const": torch.float32, "integer": torch.int64, "boolean": torch.bool}
# The dtypes that a step converts to, one after another.
CASTS = {name: (getattr(torch, name), torch.int64) for name in NARROW_INTEGERS}
CASTS |= {name: (getattr(torch, name),) for name in ("int64", "float32")}  # type: ignore[misc]


def _operand(step: str, word: str) -> int | float:
    return float(word) if step == "const" else int(word)


def run(program: Program, variables: Sequence[Any], apply: Callable[..., Any]) -> list[Any]:
    """`apply` takes a step's name and its operands, which for a literal is a number."""
    values = list(variables)
    *steps, (_, *results) = steps_of(program)
    for name, *words in steps:
        operands = [_operand(name, word) if name in LITERAL_DTYPES else values[int(word)] for word in words]
        values.append(apply(name, *operands))
    return [values[int(at)] for at in results]


def in_torch(program: Program, variables: Sequence[Any], like: Tensor) -> list[Tensor]:
    """Also runs on FX proxies. Constants are made on the device of `like`."""

    def apply(name: str, a: Any, *others: Tensor) -> Any:
        if name in LITERAL_DTYPES:
            return like.new_full((), a, dtype=LITERAL_DTYPES[name])
        for dtype in CASTS.get(name, ()):
            a = a.to(dtype)
        return a if name in CASTS else getattr(torch, name)(a, *others)

    return run(program, variables, apply)


@triton.jit
def _elementary(NAME: tl.constexpr, a: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    if NAME == "exp":
        a = tl.exp(a)
    elif NAME == "exp2":
        a = tl.exp2(a)
    elif NAME == "expm1":
        a = numerics.expm1(a)
    elif NAME == "log":
        a = tl.log(a)
    elif NAME == "log2":
        a = tl.log2(a)
    elif NAME == "log1p":
        a = numerics.log1p(a, HALF)
    elif NAME == "sqrt":
        a = tl.sqrt(a)
    elif NAME == "tanh":
        a = numerics.tanh(a, HALF)
    elif NAME == "sigmoid":
        a = numerics.reciprocal(1 + tl.exp2(a * -numerics.LOG2_E))
    elif NAME == "erf":
        a = tl.erf(a)
    elif NAME == "erfc":
        a = numerics.erfc(a)
    elif NAME == "atan":
        a = numerics.atan(a)
    elif NAME == "asinh":
        a = numerics.asinh(a)
    elif NAME == "sin":
        a = tl.sin(a)
    else:
        tl.static_assert(NAME == "cos")
        a = tl.cos(a)
    return a


@triton.constexpr_function
def _dtype_named(name: str) -> Any:
    return getattr(tl, name) if name in ("uint8", "int8", "int16", "int32", "int64", "float32") else None


@triton.jit
def _unary(NAME: tl.constexpr, a: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    if NAME == "neg":
        result = a * -1  # Triton negates by subtracting from 0, which loses the sign of a zero.
    elif NAME == "abs":
        result = tl.abs(a)
    elif NAME == "logical_not":
        result = a == 0
    elif NAME == "detach":
        result = a
    elif NAME == "float32":
        result = a.to(tl.float32)
    elif _dtype_named(NAME) is not None:
        result = a.to(_dtype_named(NAME)).to(tl.int64)
    else:
        result = _elementary(NAME, a, HALF)
    return result


@triton.jit
def _binary(NAME: tl.constexpr, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    if NAME == "add":
        result = a + b
    elif NAME == "sub":
        result = a - b
    elif NAME == "mul":
        result = a * b
    elif NAME == "div":
        result = numerics.divide(a, b)
    elif NAME == "pow":
        result = numerics.power(a, b)
    elif NAME == "maximum":
        result = tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)
    elif NAME == "minimum":
        result = tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)
    elif NAME == "lt":
        result = a < b
    elif NAME == "le":
        result = a <= b
    elif NAME == "eq":
        result = a == b
    elif NAME == "ne":
        result = a != b
    elif NAME == "logical_and":
        result = tl.where(a, b, a)  # With `&`, the interpreter fails on a comparison of scalars.
    else:
        tl.static_assert(NAME == "logical_or")
        result = tl.where(a, a, b)
    return result


@triton.constexpr_function
def _steps(program: Program) -> int:
    return program.count(";") + 1


@triton.constexpr_function
def operand_count(program: Program, step: int) -> int:
    return program.split(";")[step].count(" ")


@triton.constexpr_function
def _word(program: Program, step: int, at: int) -> str | int | float:
    words = program.split(";")[step].split()
    return words[0] if at == 0 else float(words[at]) if words[0] == "const" else int(words[at])


@triton.jit
def in_triton(PROGRAM: tl.constexpr, values: tl.tuple, HALF: tl.constexpr) -> tl.tuple:
    """`values` are the variables, in fp32. `HALF` says that eager would have rounded them to 16 bits."""
    for i in tl.static_range(_steps(PROGRAM)):
        if _word(PROGRAM, i, 0) == "const":
            values += (scalar(_word(PROGRAM, i, 1), tl.float32),)
        elif _word(PROGRAM, i, 0) == "integer":
            values += (scalar(_word(PROGRAM, i, 1), tl.int64),)
        elif _word(PROGRAM, i, 0) == "boolean":
            values += (scalar(_word(PROGRAM, i, 1), tl.int1),)
        else:
            operands = ()
            for j in tl.static_range(operand_count(PROGRAM, i)):
                operands += (values[_word(PROGRAM, i, j + 1)],)  # type: ignore[assignment]
            if _word(PROGRAM, i, 0) == "return":
                values = operands
            elif len(operands) == 1:
                values += (_unary(_word(PROGRAM, i, 0), operands[0], HALF),)
            elif len(operands) == 2:
                values += (_binary(_word(PROGRAM, i, 0), operands[0], operands[1]),)
            else:
                values += (tl.where(operands[0], operands[1], operands[2]),)  # type: ignore[misc]
    return values
