"""`inductor_ext::sinkhorn`, its backward, and the normalised matrix from their results."""

from typing import Any

import torch
from torch import Tensor

from ...kernels.sinkhorn import plan, reference
from ...kernels.sinkhorn.spec import (
    Operands,
    Results,
    Spec,
    Upstream,
    fits_on_chip,
    gradient_buffers,
    result_buffers,
    vector_shape,
)
from ...kernels.specs import decode, encode
from .._checks import check_device, check_floating, check_optional, check_shape, check_tensors
from .._kernel import Kernel


def _check_broadcast(name: str, tensor: Tensor | None, shape: tuple[int, ...]) -> None:
    if tensor is None:
        return
    pairs = zip(tensor.shape[::-1], shape[::-1], strict=False)
    if tensor.ndim > len(shape) or any(given != 1 and given != wanted for given, wanted in pairs):
        raise ValueError(f"sinkhorn: {name} must broadcast to shape {list(shape)}, but has shape {list(tensor.shape)}")


def check_operands(operands: Operands, spec: Spec) -> None:
    x = operands.x
    if x.ndim < 2:
        raise ValueError(f"sinkhorn: x must have at least two dimensions, not shape {list(x.shape)}")
    first, second = ("row_sums", "column_sums")[:: 1 if spec.first_dim == -1 else -1]
    names = "x", first, second, "start", "scale", "bias", "numbers"
    given = {name: tensor for name, tensor in zip(names, operands, strict=True) if tensor is not None}
    check_floating("sinkhorn", **given)
    check_device("sinkhorn", **given)
    for name, (side, vector) in zip((first, second, "start"), operands.vectors, strict=True):
        _check_broadcast(name, vector, vector_shape(x, spec, side))
    if operands.numbers is not None:
        check_shape("sinkhorn", "numbers", operands.numbers, (len(spec.small_numbers),))
    _check_broadcast("scale", operands.scale, ())
    _check_broadcast("bias", operands.bias, x.shape)


def _check_forward(operands: Operands, spec: Spec, keep: bool) -> None:
    check_operands(operands, spec)
    if spec.half_steps < 2:
        raise ValueError(f"sinkhorn: the operator takes at least two half-steps, not {spec.half_steps}")
    if not all(side.damping > 0 for side in spec.sides) or (spec.damped and spec.matrix):
        dampings = [side.damping for side in spec.sides]
        raise ValueError(f"sinkhorn: dampings must be positive, and 1 if the matrix is normalised, not {dampings}")
    if spec.stops and not (spec.matrix and (spec.factored or spec.half_steps % 2 == 0)):
        raise ValueError("sinkhorn: only a normalised matrix can stop, and only a factored one within an iteration")
    if not spec.factored and not fits_on_chip(*operands.x.shape[-2:]):
        raise ValueError(f"sinkhorn: the result for shape {list(operands.x.shape)} has to be factored")


def _check_backward(operands: Operands, upstream: Upstream, spec: Spec, vectors: bool) -> None:
    _check_forward(operands, spec, True)
    buffers = result_buffers(operands, spec, True)
    for grad, (shape, _) in zip(upstream, buffers[: 1 + spec.factored], strict=False):
        check_tensors("sinkhorn", grad=grad)
        check_shape("sinkhorn", "grad", grad, tuple(shape))  # type: ignore[arg-type]
    if upstream.history is not None:
        check_shape("sinkhorn", "history", upstream.history, tuple(buffers[-1].shape))
    if spec.stops:
        check_tensors("sinkhorn", counts=upstream.counts)
        check_optional("sinkhorn", "counts", upstream.counts, torch.int32, *operands.x.shape[:-2])


FORWARD = Kernel("sinkhorn", [Operands], _check_forward, result_buffers, plan.forward)
BACKWARD = Kernel("sinkhorn", [Operands, Upstream], _check_backward, gradient_buffers, plan.backward)


def _at_least_two(results: tuple[Tensor, ...]) -> list[Tensor]:
    """Inductor's C++ wrapper takes a list of one tensor for a tensor."""
    return [*results] if len(results) > 1 else [*results, results[0].new_empty(0)]


@torch.library.custom_op("inductor_ext::sinkhorn", mutates_args=())
def _forward(
    x: Tensor,
    first: Tensor | None,
    second: Tensor | None,
    start: Tensor | None,
    scale: Tensor | None,
    bias: Tensor | None,
    numbers: Tensor | None,
    spec: str,
    keep: bool,
) -> list[Tensor]:
    return _at_least_two(FORWARD.run((x, first, second, start, scale, bias, numbers), decode(Spec, spec), keep))


@_forward.register_fake
def _(*arguments: Any) -> list[Tensor]:
    *operands, spec, keep = arguments
    return _at_least_two(FORWARD.fake(operands, decode(Spec, spec), keep))


@torch.library.custom_op("inductor_ext::sinkhorn_backward", mutates_args=())
def _backward(
    x: Tensor,
    first: Tensor | None,
    second: Tensor | None,
    start: Tensor | None,
    scale: Tensor | None,
    bias: Tensor | None,
    numbers: Tensor | None,
    grad: Tensor,
    second_grad: Tensor | None,
    history: Tensor | None,
    counts: Tensor | None,
    spec: str,
    vectors: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    tensors = x, first, second, start, scale, bias, numbers, grad, second_grad, history, counts
    return BACKWARD.run(tensors, decode(Spec, spec), vectors)  # type: ignore[no-any-return]


@_backward.register_fake
def _(*arguments: Any) -> tuple[Tensor, ...]:
    *tensors, spec, vectors = arguments
    return BACKWARD.fake(tensors, decode(Spec, spec), vectors)


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    *operands, ctx.spec, keep = inputs
    spec = decode(Spec, ctx.spec)
    _, counts, history = Results.of(output, operands[0], spec, keep)
    ctx.mark_non_differentiable(*output[1 + spec.factored :])
    ctx.set_materialize_grads(False)  # Else the history would get a gradient of zeros.
    ctx.save_for_backward(*operands, history, counts)


def _differentiate(ctx: Any, grads: list[Tensor | None]) -> tuple[Tensor | None, ...]:
    *given, history, counts = ctx.saved_tensors
    operands, needed = Operands(*given), Operands(*ctx.needs_input_grad[: len(given)])
    spec = decode(Spec, ctx.spec)
    first, *second = (
        operands.x.new_zeros(shape, dtype=dtype) if grad is None else grad
        for grad, (shape, dtype) in zip(grads[: 1 + spec.factored], result_buffers(operands, spec, False), strict=False)
    )
    upstream = Upstream(first, second[0] if second else None, history, counts)
    dx, *others = _backward(*operands, *upstream, ctx.spec, any(wanted for _, wanted in needed.vectors))
    results = [
        dx if operands.scale is None else dx * operands.scale,
        *others,
        dx * operands.x if needed.scale else None,
        dx,
    ]
    wanted: Any = zip(results, given, needed, strict=False)
    return (
        *(grad.sum_to_size(like.shape).to(like.dtype) if need else None for grad, like, need in wanted),
        None,
        None,
        None,
    )


_forward.register_autograd(_differentiate, setup_context=_save)


def run(operands: Operands, spec: Spec, keep: bool) -> list[Tensor]:
    """The operator's results. `keep` spares a large matrix's backward from running the forward again."""
    results: list[Tensor] = torch.ops.inductor_ext.sinkhorn.default(*operands, encode(spec), keep)
    return results


def _peak(x: Tensor, dim: int) -> Tensor:
    return x.detach().amax(dim, keepdim=True).nan_to_num(0.0, 0.0, 0.0)


def normalised(operands: Operands, spec: Spec, keep: bool, learnt_marginals: bool = False) -> Tensor:
    """The resulting matrix, factored or not. Takes FX proxies too. Inductor fuses the ends with what is near."""
    return normalised_and_counted(operands, spec, keep, learnt_marginals)[0]


def normalised_and_counted(operands: Operands, spec: Spec, keep: bool, learnt_marginals: bool) -> tuple[Tensor, Any]:
    """With the half-steps that each matrix took if it stops, or else None."""
    if spec.factored and learnt_marginals and spec.half_steps > 2:
        # The last half-step cancels much of the gradient. A marginal's is more exact if that precedes the long sums.
        last = spec.half_steps - 1
        result, counts = normalised_and_counted(operands, spec._replace(half_steps=last, dtype="float32"), keep, False)
        result = reference.half_step(result, operands, spec, last).to(spec.torch_dtype)
        return result, counts + 1 if spec.stops else None
    if not spec.factored:
        found = run(operands, spec, keep)
        return found[0], found[1] if spec.stops else None
    x, start, (a, b) = operands.x, None, map(spec.dim, (0, 1))
    if spec.log:  # As `log_softmax` does, so that potentials are not lost beside a mask of -1e9.
        x = x.float() - _peak(x, a)
        peak = _peak(x, b)
        x, start = x - peak, peak.squeeze(b)
    found = run(operands._replace(x=x, start=start), spec, keep)
    if spec.log:
        result = x + found[0].unsqueeze(a) + found[1].unsqueeze(b)
    else:
        result = reference.rescale(x, found[2].unsqueeze(a) + found[3].unsqueeze(b))
        result = result * found[0].unsqueeze(a) * found[1].unsqueeze(b)
    return result.to(spec.torch_dtype), found[4 if spec.carried else 2] if spec.stops else None
