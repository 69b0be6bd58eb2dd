"""Numbers that may be symbolic, as products in which a symbol cancels: `eps * (x / eps)` is `x` for every `eps`."""

import functools
import math
import operator
from typing import Any

import sympy
import torch
from torch import fx

from ... import _private
from ...kernels.sinkhorn.spec import Operands, Spec
from ..core.candidate import Builder
from ..core.graph import Symbol, fake

Scalar = Any  # a float, or a sympy expression in numbers, `_Factor`s and `TensorFactor`s

LARGEST_ADDEND = 1e4  # The numbers of a half-step are added up first, where a large one would have rounded the rest.


class _Factor(sympy.Function):  # type: ignore[misc]
    """A symbolic number. Taking it for positive decides how a loop is read, but not what any reading computes."""

    is_positive = True


class TensorFactor(sympy.Dummy):  # type: ignore[misc]
    """Likewise, a tensor with one entry."""

    node: fx.Node

    @staticmethod
    def of(node: fx.Node) -> "TensorFactor":
        factor = TensorFactor(f"tensor_{node.name}", positive=True)
        factor.node = node
        return factor


def _product(expression: Any) -> Scalar:
    if expression.is_number:
        return expression
    if expression.is_Mul:
        return sympy.Mul(*map(_product, expression.args))
    if expression.func is _private.ToFloat:
        return _product(expression.args[0])
    if expression.func in _private.TRUE_DIVISIONS:
        return _product(expression.args[0]) / _product(expression.args[1])
    return _Factor(expression)


def scalar_of(argument: Any) -> Scalar | None:
    """An op's argument, if it is a finite number."""
    if isinstance(argument, Symbol):
        expression = _private.expression_of(argument.number)
        argument = None if expression is None else settled(_product(expression))
        if is_symbolic(argument):
            return argument
    return float(argument) if isinstance(argument, int | float) and math.isfinite(argument) else None


def is_symbolic(scalar: Scalar) -> bool:
    return isinstance(scalar, sympy.Expr)


def is_negative(scalar: Scalar) -> bool:
    return bool(scalar.is_negative if is_symbolic(scalar) else scalar < 0)


def is_learnt(scalar: Scalar) -> bool:
    return is_symbolic(scalar) and any(fake(it.node).requires_grad for it in scalar.atoms(TensorFactor))


def settled(scalar: Scalar) -> Scalar:
    """A float, if the symbols have cancelled."""
    return float(scalar) if is_symbolic(scalar) and not scalar.free_symbols else scalar


def rounded(scalar: Scalar) -> str:
    """For comparisons. Constants that cancel, as in `eps * (x / eps)`, do so only nearly."""
    if not is_symbolic(scalar := settled(scalar)):
        return f"{scalar + 0.0:.12g}"
    factor, rest = scalar.as_coeff_Mul()
    return f"{rounded(float(factor))} {rest}"


def lone_entry(graph: Builder, node: fx.Node) -> Any:
    """In fp32, and on the candidate's device: a tensor without dimensions may be on the CPU."""
    return graph.full((), 1.0) * graph.tensor(node).reshape(()).float()


def computed(graph: Builder, scalar: Scalar) -> Any:
    """A float, or a tensor. PyTorch fixes the value of a symbolic float unless a tensor op takes it as it is."""
    if not is_symbolic(scalar := settled(scalar)):
        return scalar
    if isinstance(scalar, _Factor):
        return graph.scalar(scalar.args[0])
    if isinstance(scalar, TensorFactor):
        return lone_entry(graph, scalar.node)
    if isinstance(scalar, sympy.log):
        return computed(graph, scalar.args[0]).log()
    combine = {sympy.Add: operator.add, sympy.Mul: operator.mul, sympy.Pow: operator.pow}[scalar.func]
    return functools.reduce(combine, (computed(graph, part) for part in scalar.args))


def with_run_time_numbers(graph: Builder, operands: Operands, spec: Spec) -> tuple[Operands, Spec]:
    """Symbolic numbers cannot stay in a spec."""
    if not any(map(is_symbolic, spec.small_numbers)):
        return operands, spec
    numbers = torch.stack([graph.full((), 1.0) * computed(graph, number) for number in spec.small_numbers])
    return operands._replace(numbers=numbers), spec.without_small_numbers()
