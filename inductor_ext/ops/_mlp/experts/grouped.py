"""The four ops with a grouped GEMM each. `kernels/mlp/experts/spec.py` explains the arguments."""

from typing import Any

import torch
from torch import Tensor

from ....kernels.mlp.experts import plan
from ....kernels.mlp.experts.spec import (
    Down,
    Factors,
    Rows,
    Terms,
    Up,
    Wanted,
    gradient_buffers,
    result_buffers,
    sum_buffers,
    weight_buffers,
)
from ....kernels.mlp.spec import Spec, saved_shape
from ....kernels.specs import decode
from ..._checks import check_floating, check_optional, check_same_dtype, check_shape
from ..._donation import register_donation, run_over
from ..._kernel import Kernel, define
from ..up import check_packing, check_vectors, is_in_order

_NAME = "experts"


def _check_rows(rows: Rows, ends: Tensor) -> None:
    check_floating(_NAME, x=rows.matrix)
    check_shape(_NAME, "x", rows.matrix, (*rows.matrix.shape[:1], *rows.matrix.shape[-1:]))
    check_optional(_NAME, "index", rows.indices, torch.int32, rows.length)
    check_optional(_NAME, "ends", ends, torch.int32, max(ends.numel(), 1))


def _check_product(rows: Rows, ends: Tensor, weight: Tensor, columns: Any) -> None:
    _check_rows(rows, ends)
    check_same_dtype(_NAME, x=rows.matrix, weight=weight)
    check_shape(_NAME, "weight", weight, (ends.shape[0], columns, rows.matrix.shape[1]))


def _check_up(x: Rows, up: Up, spec: Spec, save: bool) -> None:
    for weight in up.weights:
        _check_product(x, up.ends, weight, up.weight.shape[-2])
    check_packing(spec, up.weight, up.other_weight)
    for bias in (bias for bias in (up.bias, up.other_bias) if bias is not None):
        if up.bias_rows is None:
            raise ValueError(f"{_NAME}: a bias needs `bias_rows`")
        check_shape(_NAME, "bias", bias, (bias.shape[0], up.weight.shape[1]))
    check_optional(_NAME, "bias_rows", up.bias_rows, torch.int32, x.length)
    check_vectors(up.vectors, spec.width(up.weight))


def _check_down(grad: Rows, down: Down, spec: Spec, wanted: Wanted) -> None:
    _check_product(grad, down.ends, down.weight.mT, width := down.weight.shape[-1])
    check_same_dtype(_NAME, grad=grad.matrix, saved=down.saved)
    check_shape(_NAME, "saved", down.saved, saved_shape(grad.length, width, spec))
    check_optional(_NAME, "scale", down.scale, torch.float32, grad.length)
    check_vectors(down.vectors, width)


def _check_terms(terms: Terms) -> None:
    for x, weight in terms.pairs:
        _check_product(Rows(x, None), terms.ends, weight, terms.weight.shape[-2])
        check_shape(_NAME, "x", x, (terms.x.shape[0], x.shape[1]))


def _check_factors(factors: Factors) -> None:
    for side in (sides := factors.sides):
        _check_rows(side, factors.ends)
    check_same_dtype(_NAME, left=factors.left, right=factors.right)
    if sides[0].length != sides[1].length or all(side.indices is not None for side in sides):
        raise ValueError(f"{_NAME}: the factors of a weight's gradient need the same rows, and only one is gathered")


UP = Kernel(_NAME, [Rows, Up], _check_up, result_buffers, plan.forward)
DOWN = Kernel(_NAME, [Rows, Down], _check_down, gradient_buffers, plan.backward)
SUM = Kernel(_NAME, [Terms], _check_terms, sum_buffers, plan.sum_of_products)
WEIGHT = Kernel(_NAME, [Factors], _check_factors, weight_buffers, plan.weight_gradient)


def _run_up(
    x: Tensor,
    index: Tensor | None,
    ends: Tensor,
    weight: Tensor,
    other_weight: Tensor | None,
    bias: Tensor | None,
    other_bias: Tensor | None,
    bias_rows: Tensor | None,
    vectors: Tensor | None,
    spec: str,
    save: bool,
) -> tuple[Tensor, Tensor]:
    tensors = x, index, ends, weight, other_weight, bias, other_bias, bias_rows, vectors
    return UP.run(tensors, decode(Spec, spec), save)  # type: ignore[no-any-return]


def _fake_up(*arguments: Any) -> tuple[Tensor, ...]:
    *tensors, spec, save = arguments
    return UP.fake(tensors, decode(Spec, spec), save)


def _run_down(
    grad: Tensor,
    index: Tensor | None,
    ends: Tensor,
    weight: Tensor,
    saved: Tensor,
    vectors: Tensor | None,
    scale: Tensor | None,
    spec: str,
    hidden: bool,
    dots: bool,
    zeros: bool,
    donor: int,
) -> tuple[Tensor, Tensor, Tensor]:
    tensors = grad, index, ends, weight, saved, vectors, scale
    return run_over(saved, donor, DOWN.run, tensors, decode(Spec, spec), Wanted(hidden, dots, zeros))  # type: ignore[no-any-return]


def _fake_down(*arguments: Any) -> tuple[Tensor, ...]:
    *tensors, spec, hidden, dots, zeros, _ = arguments
    register_donation(experts_up_backward, (Rows._fields + Down._fields).index("saved"), is_in_order)
    return DOWN.fake(tensors, decode(Spec, spec), Wanted(hidden, dots, zeros))


def _run_sum(x: Tensor, ends: Tensor, weight: Tensor, other_x: Tensor | None, other_weight: Tensor | None) -> Tensor:
    return SUM.run((x, ends, weight, other_x, other_weight))[0]  # type: ignore[no-any-return]


def _run_weight(
    left: Tensor, left_index: Tensor | None, right: Tensor, right_index: Tensor | None, ends: Tensor
) -> Tensor:
    return WEIGHT.run((left, left_index, right, right_index, ends))[0]  # type: ignore[no-any-return]


experts_up = define("experts_up", _run_up, _fake_up)
experts_up_backward = define("experts_up_backward", _run_down, _fake_down)
grouped_products = define("grouped_products", _run_sum, lambda *terms: SUM.fake(terms)[0])
grouped_weight_gradient = define("grouped_weight_gradient", _run_weight, lambda *factors: WEIGHT.fake(factors)[0])
