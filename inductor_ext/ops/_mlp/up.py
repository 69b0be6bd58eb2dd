"""`inductor_ext::mlp_up` and its backward: the two fused kernels. `kernels/mlp/spec.py` explains the arguments."""

from typing import Any

import torch
from torch import Tensor

from ...kernels.mlp import plan
from ...kernels.mlp.spec import PACKINGS, WORD, Down, Spec, Up, gradient_buffers, result_buffers, saved_shape
from ...kernels.sizes import ceil_div
from ...kernels.specs import decode
from .._checks import check_floating, check_optional, check_projection, check_same_dtype, check_shape
from .._donation import register_donation, run_over
from .._kernel import Kernel, define

_NAME = "mlp"


def check_vectors(vectors: Tensor | None, width: int) -> None:
    check_optional(_NAME, "vectors", vectors, torch.float32, width, leading=1)


def _check_kept(kept: Tensor | None, rows: int, width: int) -> None:
    if kept is not None:
        check_shape(_NAME, "kept", kept, (rows, ceil_div(width, WORD)))


def check_addend(left: Tensor | None, right: Tensor | None, x: Tensor, columns: int) -> None:
    """Of `left @ right.T`, which is added to a projection of `x`."""
    if (left is None) != (right is None):
        raise ValueError(f"{_NAME}: a product that is added needs both of its factors")
    if left is not None and right is not None:
        check_same_dtype(_NAME, x=x, left=left, right=right)
        check_shape(_NAME, "the left factor", left, (x.shape[0], right.shape[-1]))
        check_shape(_NAME, "the right factor", right, (columns, left.shape[-1]))


def check_packing(spec: Spec, weight: Tensor, other_weight: Tensor | None) -> None:
    if spec.packing not in PACKINGS:
        raise ValueError(f"{_NAME}: the packing must be one of {', '.join(PACKINGS)}, not {spec.packing!r}")
    if (other_weight is not None) != (spec.packing == "separate"):
        raise ValueError(f"{_NAME}: separate projections need a second weight, and no others take one")
    if spec.packed and weight.shape[-2] % 2:
        raise ValueError(f"{_NAME}: a packed weight has an even number of rows, not {weight.shape[-2]}")


def _check_up(up: Up, spec: Spec, *options: Any) -> None:
    check_projection(_NAME, up.x, up.weight, up.bias)
    check_shape(_NAME, "x", up.x, (up.x.shape[0], up.weight.shape[1]))
    check_packing(spec, up.weight, up.other_weight)
    if up.other_weight is not None:
        check_projection(_NAME, up.x, up.other_weight, up.other_bias)
        check_shape(_NAME, "other_weight", up.other_weight, up.weight.shape)
    check_vectors(up.vectors, spec.width(up.weight))
    _check_kept(up.kept, up.x.shape[0], spec.width(up.weight))
    check_addend(up.low, up.expand, up.x, spec.operands * spec.width(up.weight))


def _check_down(down: Down, spec: Spec, *options: Any) -> None:
    check_floating(_NAME, grad=down.grad)
    check_same_dtype(_NAME, grad=down.grad, saved=down.saved)
    if down.weight is not None:
        check_projection(_NAME, down.grad, down.weight.t(), None)
    check_shape(_NAME, "grad", down.grad, (down.grad.shape[0], down.grad.shape[-1]))
    check_shape(_NAME, "saved", down.saved, saved_shape(down.grad.shape[0], down.width, spec))
    check_vectors(down.vectors, down.width)
    _check_kept(down.kept, down.grad.shape[0], down.width)
    if down.weight is None and down.low is not None:
        raise ValueError(f"{_NAME}: a product can be added only to the down projection's")
    check_addend(down.low, None if down.reduce is None else down.reduce.t(), down.grad, down.width)


UP = Kernel(_NAME, [Up], _check_up, result_buffers, plan.forward)
DOWN = Kernel(_NAME, [Down], _check_down, gradient_buffers, plan.backward)


def _run_up(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    other_weight: Tensor | None,
    other_bias: Tensor | None,
    vectors: Tensor | None,
    kept: Tensor | None,
    low: Tensor | None,
    expand: Tensor | None,
    spec: str,
    save: bool,
) -> tuple[Tensor, Tensor]:
    return UP.run((x, weight, bias, other_weight, other_bias, vectors, kept, low, expand), decode(Spec, spec), save)  # type: ignore[no-any-return]


def _fake_up(*arguments: Any) -> tuple[Tensor, ...]:
    *tensors, spec, save = arguments
    return UP.fake(tensors, decode(Spec, spec), save)


def _run_down(
    grad: Tensor,
    weight: Tensor | None,
    saved: Tensor,
    vectors: Tensor | None,
    kept: Tensor | None,
    low: Tensor | None,
    reduce: Tensor | None,
    spec: str,
    hidden: bool,
    sums: bool,
    donor: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """Each operand's gradient can take its place, unless they are to be interleaved."""
    tensors = grad, weight, saved, vectors, kept, low, reduce
    return run_over(saved, donor, DOWN.run, tensors, decode(Spec, spec), hidden, sums)  # type: ignore[no-any-return]


def is_in_order(node: Any) -> bool:
    return not decode(Spec, next(it for it in node.args if isinstance(it, str))).interleaved


def _fake_down(*arguments: Any) -> tuple[Tensor, ...]:
    *tensors, spec, hidden, sums, _ = arguments
    register_donation(mlp_up_backward, Down._fields.index("saved"), is_in_order)
    return DOWN.fake(tensors, decode(Spec, spec), hidden, sums)


mlp_up = define("mlp_up", _run_up, _fake_up)
mlp_up_backward = define("mlp_up_backward", _run_down, _fake_down)
