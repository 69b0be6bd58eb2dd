"""Run a `programs.Program` in PyTorch, or inside a Triton kernel, whose compiler unrolls it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import numerics
from .programs import Program

_IRREGULAR: dict[str, Callable[..., Tensor]] = {
    "lt": lambda a, b: (a < b).float(),
    "le": lambda a, b: (a <= b).float(),
    "eq": lambda a, b: (a == b).float(),
    "where": lambda condition, a, b: torch.where(condition != 0, a, b),
}


def steps_of(program: Program) -> list[list[str]]:
    """The words of each."""
    return [step.split() for step in program.split(";")]


def run(program: Program, variables: Sequence[Any], apply: Callable[..., Any]) -> list[Any]:
    """`apply` takes a step's name and its operands, or "const" and a number."""
    values = list(variables)
    *steps, (_, *results) = steps_of(program)
    for name, *operands in steps:
        values.append(apply(name, *(float(word) if name == "const" else values[int(word)] for word in operands)))
    return [values[int(at)] for at in results]


def in_torch(program: Program, variables: Sequence[Any], like: Tensor) -> list[Tensor]:
    """Also runs on FX proxies. Constants take the dtype and device of `like`."""
    irregular = _IRREGULAR | {"const": lambda number: like.new_full((), number)}
    return run(program, variables, lambda name, *operands: (irregular.get(name) or getattr(torch, name))(*operands))


@triton.jit
def _unary(NAME: tl.constexpr, a: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    if NAME == "reciprocal":
        a = 1 / a
    elif NAME == "exp":
        a = tl.exp(a)
    elif NAME == "exp2":
        a = tl.exp2(a)
    elif NAME == "expm1":
        a = numerics.expm1(a)
    elif NAME == "log":
        a = tl.log(a)
    elif NAME == "log1p":
        a = numerics.log1p(a)
    elif NAME == "sqrt":
        a = tl.sqrt(a)
    elif NAME == "tanh":
        a = numerics.tanh(a, HALF)
    elif NAME == "sigmoid":
        a = numerics.reciprocal(1 + tl.exp2(a * -numerics.LOG2_E))
    elif NAME == "erf":
        a = tl.erf(a)
    elif NAME == "atan":
        a = numerics.atan(a)
    elif NAME == "sin":
        a = tl.sin(a)
    elif NAME == "cos":
        a = tl.cos(a)
    elif NAME == "abs":
        a = tl.abs(a)
    else:
        tl.static_assert(NAME == "detach")
    return a


@triton.jit
def _binary(NAME: tl.constexpr, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    if NAME == "add":
        result = a + b
    elif NAME == "mul":
        result = a * b
    elif NAME == "pow":
        result = tl.exp2(b * tl.log2(a))
    elif NAME == "lt":
        result = (a < b).to(tl.float32)
    elif NAME == "le":
        result = (a <= b).to(tl.float32)
    else:
        tl.static_assert(NAME == "eq")
        result = (a == b).to(tl.float32)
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
            values += (tl.full((), _word(PROGRAM, i, 1), tl.float32),)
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
                values += (tl.where(operands[0] != 0, operands[1], operands[2]),)  # type: ignore[misc]
    return values
