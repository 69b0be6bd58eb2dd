"""Lower the gate to Inductor's pointwise IR. An opaque kernel could not fuse with its neighbours."""

from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch

from ..._private import Pointwise, inductor_ops, register_lowering
from ...kernels.formula import evaluation
from ...kernels.formula.activations import Programs
from ...kernels.formula.programs import Program
from ...kernels.mlp import gate

Loader = Callable[[Any], Any]  # a tensor's entry at an index


def _step(name: str, a: Any, *others: Any) -> Any:
    if dtype := evaluation.LITERAL_DTYPES.get(name):
        return inductor_ops.constant(bool(a) if dtype == torch.bool else a, dtype)
    for dtype in evaluation.CASTS.get(name, ()):
        a = inductor_ops.to_dtype(a, dtype)
    return a if name in evaluation.CASTS else getattr(inductor_ops, "truediv" if name == "div" else name)(a, *others)


def _pointwise(program: Program, result: int, loaders: Sequence[Loader], like: Any) -> Any:
    def compute(index: Any) -> Any:
        values = [inductor_ops.to_dtype(load(index), torch.float32) for load in loaders]
        return inductor_ops.to_dtype(evaluation.run(program, values, _step)[result], like.get_dtype())

    return Pointwise.create(device=like.get_device(), dtype=like.get_dtype(), inner_fn=compute, ranges=like.get_size())


def _prepared(a: Any, b: Any, activation: str, slope: float, numbers: Any = None) -> tuple[Programs, list[Loader]]:
    def number(at: int) -> Loader:
        load = numbers.make_loader()
        return lambda index: load([sympy.Integer(at)])

    count = 0 if numbers is None else int(numbers.get_size()[0])
    loaders = [a.make_loader(), b.make_loader(), *map(number, range(count))]
    return gate.programs(gate.formula_for(activation, slope), a.get_dtype(), count), loaders


@register_lowering(torch.ops.inductor_ext.gate.default, type_promotion_kind=None)
def _forward(a: Any, *arguments: Any) -> Any:
    programs, loaders = _prepared(a, *arguments)
    return _pointwise(programs.forward, 0, loaders, a)


@register_lowering(torch.ops.inductor_ext.gate_backward.default, type_promotion_kind=None)
def _backward(grad: Any, a: Any, *arguments: Any) -> Any:
    programs, loaders = _prepared(a, *arguments)
    return tuple(_pointwise(programs.backward, at, [*loaders, grad.make_loader()], a) for at in (1, 2))
