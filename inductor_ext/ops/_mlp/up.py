"""`inductor_ext::mlp_up` and its backward: the two fused kernels. `kernels/mlp/problem.py` explains the arguments."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...kernels.gemm import stacking
from ...kernels.launch import devices
from ...kernels.launch import plan as tape
from ...kernels.loss.tiling import precision
from ...kernels.mlp import plan as kernels
from ...kernels.mlp import reference
from ...kernels.mlp.spec import Down, Recipe, Up, decode, new_gradients, new_results, padded
from .._checks import check_device, check_floating, check_projection, check_same_dtype, check_shape
from .._define import define

_NAME = "mlp"


def _check_vectors(vectors: Tensor | None, width: int) -> None:
    if vectors is not None:
        if vectors.dtype != torch.float32:
            raise TypeError(f"{_NAME}: vectors must be {torch.float32}, not {vectors.dtype}")
        check_shape(_NAME, "vectors", vectors, (*vectors.shape[:1], width))


def _checked_up(up: Up, recipe: Recipe) -> Up:
    check_projection(_NAME, *up[:3])
    check_device(_NAME, **up._asdict())
    check_shape(_NAME, "x", up.x, (up.x.shape[0], up.weight.shape[1]))
    if (up.other_weight is not None) != (recipe.packing == "separate"):
        raise ValueError(f"{_NAME}: separate projections need a second weight, and no others take one")
    if up.other_weight is not None:
        check_projection(_NAME, up.x, up.other_weight, up.other_bias)
        check_shape(_NAME, "other_weight", up.other_weight, up.weight.shape)
    if recipe.packed and up.weight.shape[0] % 2:
        raise ValueError(f"{_NAME}: a packed weight has an even number of rows, not {up.weight.shape[0]}")
    _check_vectors(up.vectors, recipe.width(up.weight))
    return up


def _checked_down(down: Down, recipe: Recipe) -> Down:
    check_floating(_NAME, grad=down.grad)
    check_same_dtype(_NAME, grad=down.grad, saved=down.saved)
    check_device(_NAME, **down._asdict())
    if down.weight is not None:
        check_projection(_NAME, down.grad, down.weight.t(), None)
    check_shape(_NAME, "grad", down.grad, (down.grad.shape[0], down.grad.shape[-1]))
    check_shape(_NAME, "saved", down.saved, (padded(down.grad.shape[0]), recipe.operands * padded(down.width)))
    _check_vectors(down.vectors, down.width)
    return down


def _implementation(rows: Tensor, width: int) -> Any:
    """The forward and the backward must agree, as each kind saves the operands in a layout of its own."""
    if devices.runs_triton(rows.device) and len(rows) and width:
        return kernels
    tape.spoil()
    return reference


def _run_up(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    other_weight: Tensor | None,
    other_bias: Tensor | None,
    vectors: Tensor | None,
    recipe: str,
    save: bool,
) -> tuple[Tensor, Tensor]:
    inputs = x, weight, bias, other_weight, other_bias, vectors

    def launcher() -> Any:
        up = _checked_up(Up(*inputs), decode(recipe))
        return _implementation(x, len(weight)).forward(up, decode(recipe), save)

    order = other_weight is not None and stacking(weight, other_weight)
    return tuple(tape.run(launcher, (recipe, save, order, precision(x)), inputs, x.device))  # type: ignore[return-value]


def _run_down(
    grad: Tensor, weight: Tensor | None, saved: Tensor, vectors: Tensor | None, recipe: str, hidden: bool, sums: bool
) -> tuple[Tensor, Tensor, Tensor]:
    inputs = grad, weight, saved, vectors

    def launcher() -> Any:
        down = _checked_down(Down(*inputs), decode(recipe))
        return _implementation(grad, down.width).backward(down, decode(recipe), hidden, sums)

    return tuple(tape.run(launcher, (recipe, hidden, sums, precision(grad)), inputs, grad.device))  # type: ignore[return-value]


def _define(name: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Inductor calls `run` itself. The dispatcher would cost the host more than the launches that the op saves."""

    def registering(*arguments: Any) -> Any:
        from ... import (
            _private,  # Every compiler runs the fake first. On import, this would load Inductor for everyone.
        )

        _private.bypass_dispatcher(op)
        tape.empty = _private.EMPTY_ON_GPU
        return fake(*arguments)

    define(name, run, registering)
    op = getattr(torch.ops.inductor_ext, name).default
    op.directly = run  # Now, because code from Inductor's cache calls it without the fake having run.
    return op


def _fake_up(*arguments: Any) -> tuple[Tensor, ...]:
    recipe = decode(arguments[6])
    return new_results(_checked_up(Up(*arguments[:6]), recipe), recipe, arguments[7])


def _fake_down(*arguments: Any) -> tuple[Tensor, ...]:
    recipe = decode(arguments[4])
    return new_gradients(_checked_down(Down(*arguments[:4]), recipe), recipe, *arguments[5:])


mlp_up = _define("mlp_up", _run_up, _fake_up)
mlp_up_backward = _define("mlp_up_backward", _run_down, _fake_down)
