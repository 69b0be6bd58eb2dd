"""An op for each pass over the streams. `kernels/sinkhorn/streams/spec.py` explains the arguments."""

from typing import Any

import torch
from torch import Tensor

from ....kernels.sinkhorn.streams import plan, spec
from ....kernels.sinkhorn.streams.spec import Combined, Projected, Sources, Spec, Upstream, tokens_in
from ....kernels.specs import decode
from ..._checks import check_floating, check_optional, check_shape
from ..._kernel import Kernel, define

_NAME = "streams"


def _check_streams(name: str, x: Tensor, like: Tensor) -> None:
    check_floating(_NAME, **{name: x})
    if x.ndim != 4:
        raise ValueError(f"{_NAME}: {name} must be [outer, streams, inner, width], not {list(x.shape)}")
    if not 1 <= x.shape[1] <= spec.MOST_STREAMS:
        raise ValueError(f"{_NAME}: {name} must have 1 to {spec.MOST_STREAMS} streams, not {x.shape[1]}")
    check_shape(_NAME, name, x, (like.shape[0], x.shape[1], *like.shape[2:]))


def _check_branch(branch: Tensor | None, gates: Tensor | None, x: Tensor, outputs: int) -> None:
    if (branch is None) != (gates is None):
        raise ValueError(f"{_NAME}: a branch and its gates go together")
    if branch is not None:
        check_floating(_NAME, branch=branch)
        check_shape(_NAME, "branch", branch, (tokens_in(x), x.shape[3]))
        check_optional(_NAME, "gates", gates, torch.float32, tokens_in(x), outputs)


def _check_projected(given: Projected, *constants: Any) -> None:
    x, weight = given
    _check_streams("x", x, x)
    if weight.ndim != 3 or weight.shape[0] not in (1, x.shape[1]) or weight.shape[1] > spec.MOST_FEATURES:
        wanted = f"[streams or 1, at most {spec.MOST_FEATURES} features, width]"
        raise ValueError(f"{_NAME}: weight must be {wanted}, not {list(weight.shape)}")
    check_optional(_NAME, "weight", weight, torch.float32, x.shape[3], leading=2)


def _check_combined(given: Combined, *constants: Any) -> None:
    x, coefficients, branch, gates = given
    _check_streams("x", x, x)
    check_optional(_NAME, "coefficients", coefficients, torch.float32, tokens_in(x), coefficients.shape[1], x.shape[1])
    _check_branch(branch, gates, x, coefficients.shape[1])


def _check_upstream(given: Upstream, *constants: Any) -> None:
    _check_streams("grad", given.grad, given.grad)
    if given.x is not None:
        _check_streams("x", given.x, given.grad)
    _check_branch(given.branch, given.gates, given.grad, given.grad.shape[1])


def _check_sources(given: Sources, *constants: Any) -> None:
    x, tokens = given.x, tokens_in(given.x)
    _check_streams("x", x, x)
    if given.weight is not None:
        _check_projected(Projected(x, given.weight))
        rows = tokens, 1 if given.grad_squares.shape[1] == 1 else x.shape[1]
        check_optional(_NAME, "grad_products", given.grad_products, torch.float32, *rows, given.weight.shape[1])
        check_optional(_NAME, "grad_squares", given.grad_squares, torch.float32, *rows)
    for grad, coefficients in given.combinations:
        _check_streams("grad", grad, x)
        check_optional(_NAME, "coefficients", coefficients, torch.float32, tokens, grad.shape[1], x.shape[1])


PROJECT = Kernel(_NAME, [Projected], _check_projected, spec.projection_buffers, plan.project)
COMBINE = Kernel(_NAME, [Combined], _check_combined, spec.combination_buffers, plan.combine)
DOTS = Kernel(_NAME, [Upstream], _check_upstream, spec.operand_buffers, plan.operand_gradients)
GRADIENT = Kernel(_NAME, [Sources], _check_sources, spec.gradient_buffers, plan.streams_gradient)


def _project(x: Tensor, weight: Tensor, spec: str) -> tuple[Tensor, Tensor]:
    return PROJECT.run((x, weight), decode(Spec, spec))  # type: ignore[no-any-return]


def _combine(x: Tensor, coefficients: Tensor, branch: Tensor | None, gates: Tensor | None, spec: str) -> Tensor:
    return COMBINE.run((x, coefficients, branch, gates), decode(Spec, spec))[0]  # type: ignore[no-any-return]


def _dots(
    grad: Tensor, x: Tensor | None, branch: Tensor | None, gates: Tensor | None, spec: str
) -> tuple[Tensor, Tensor, Tensor]:
    return DOTS.run((grad, x, branch, gates), decode(Spec, spec))  # type: ignore[no-any-return]


def _gradient(
    x: Tensor,
    weight: Tensor | None,
    grad_products: Tensor | None,
    grad_squares: Tensor | None,
    first_grad: Tensor | None,
    first_coefficients: Tensor | None,
    second_grad: Tensor | None,
    second_coefficients: Tensor | None,
    spec: str,
    of_x: bool,
    of_weight: bool,
) -> tuple[Tensor, Tensor]:
    tensors = x, weight, grad_products, grad_squares, first_grad, first_coefficients, second_grad, second_coefficients
    return GRADIENT.run(tensors, decode(Spec, spec), of_x, of_weight)  # type: ignore[no-any-return]


def _faked(kernel: Kernel) -> Any:
    def fake(*arguments: Any) -> Any:
        count = len(kernel.groups[0]._fields)
        results = kernel.fake(arguments[:count], decode(Spec, arguments[count]), *arguments[count + 1 :])
        return results if len(results) > 1 else results[0]

    return fake


streams_project = define("streams_project", _project, _faked(PROJECT))
streams_combine = define("streams_combine", _combine, _faked(COMBINE))
streams_dots = define("streams_dots", _dots, _faked(DOTS))
streams_gradient = define("streams_gradient", _gradient, _faked(GRADIENT))
