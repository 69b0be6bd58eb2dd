"""Products that Inductor would run otherwise. `sum_of_products` is one GEMM, where it would add them in a pass."""

import torch
from torch import Tensor

from ...kernels.mlp import plan
from ...kernels.mlp.spec import Terms, sum_buffers
from .._checks import check_projection, check_shape
from .._kernel import Kernel, define
from .up import check_addend

_NAME = "sum_of_products"


def _check(terms: Terms) -> None:
    check_projection(_NAME, terms.x, terms.weight, terms.bias)
    check_shape(_NAME, "x", terms.x, (terms.x.shape[0], terms.weight.shape[1]))
    check_addend(terms.other_x, terms.other_weight, terms.x, terms.weight.shape[0])
    check_addend(terms.low, terms.expand, terms.x, terms.weight.shape[0])


SUM = Kernel(_NAME, [Terms], _check, sum_buffers, plan.sum_of_products)


def _run(
    x: Tensor,
    weight: Tensor,
    other_x: Tensor | None,
    other_weight: Tensor | None,
    low: Tensor | None,
    expand: Tensor | None,
    bias: Tensor | None,
) -> Tensor:
    return SUM.run((x, weight, other_x, other_weight, low, expand, bias))[0]  # type: ignore[no-any-return]


_sum_of_products = define(_NAME, _run, lambda *terms: SUM.fake(terms)[0])


def sum_of_products(terms: Terms) -> Tensor:
    """A single product is left to Inductor."""
    if len(terms.pairs) > 1:
        return _sum_of_products(*terms)  # type: ignore[no-any-return]
    return terms.x @ terms.weight.t() if terms.bias is None else terms.bias.addmm(terms.x, terms.weight.t())


def _pitched(left: Tensor, right: Tensor, pitch: int) -> Tensor:
    return left.new_empty_strided((left.shape[0], right.shape[1]), (pitch, 1))


def _run_pitched(left: Tensor, right: Tensor, pitch: int) -> Tensor:
    return torch.mm(left, right, out=_pitched(left, right, pitch))


pitched_product = define("pitched_product", _run_pitched, _pitched)
