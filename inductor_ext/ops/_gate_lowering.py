"""Lower the gate ops to Inductor's pointwise IR. An opaque kernel could not fuse with its neighbours."""

from collections.abc import Sequence
from typing import Any

import torch

from .._private import Pointwise, inductor_ops, register_lowering
from ..kernels import evaluation
from ..kernels.activations import Programs, programs_of
from ..kernels.programs import Program
from ._gate import formula_for


def _step(name: str, *operands: Any) -> Any:
    if name == "const":
        return inductor_ops.constant(operands[0], torch.float32)
    if name == "where":
        operands = inductor_ops.ne(operands[0], _step("const", 0.0)), *operands[1:]
    result = getattr(inductor_ops, name)(*operands)
    return inductor_ops.to_dtype(result, torch.float32) if name in ("lt", "le", "eq") else result


def _pointwise(program: Program, result: int, inputs: Sequence[Any]) -> Any:
    loaders, dtype = [tensor.make_loader() for tensor in inputs], inputs[0].get_dtype()

    def compute(index: Any) -> Any:
        values = [inductor_ops.to_dtype(load(index), torch.float32) for load in loaders]
        return inductor_ops.to_dtype(evaluation.run(program, values, _step)[result], dtype)

    return Pointwise.create(device=inputs[0].get_device(), dtype=dtype, inner_fn=compute, ranges=inputs[0].get_size())


def _programs(a: Any, activation: str, slope: float) -> Programs:
    return programs_of(formula_for(activation, slope), a.get_dtype() != torch.float32)


@register_lowering(torch.ops.inductor_ext.gate.default, type_promotion_kind=None)
def _forward(a: Any, b: Any, activation: str, slope: float) -> Any:
    return _pointwise(_programs(a, activation, slope).forward, 0, (a, b))


@register_lowering(torch.ops.inductor_ext.gate_backward.default, type_promotion_kind=None)
def _backward(grad: Any, a: Any, b: Any, activation: str, slope: float) -> Any:
    return tuple(_pointwise(_programs(a, activation, slope).backward, at, (a, b, grad)) for at in (1, 2))
