"""`inductor_ext::sinkhorn`, its backward, and the functions over them."""

from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar, has_static_value

from ...kernels.sinkhorn import plan, reference
from ...kernels.sinkhorn.spec import (
    Operands,
    Side,
    Spec,
    Upstream,
    fits_on_chip,
    gradient_buffers,
    result_buffers,
    vector_shape,
)
from ...kernels.specs import decode, encode
from .._checks import check_device, check_floating, check_integers, check_numbers, check_shape, check_tensors
from .._kernel import Kernel


def _check_broadcast(name: str, tensor: Tensor | None, shape: tuple[int, ...]) -> None:
    if tensor is None:
        return
    pairs = zip(tensor.shape[::-1], shape[::-1], strict=False)
    if tensor.ndim > len(shape) or any(given != 1 and given != wanted for given, wanted in pairs):
        raise ValueError(f"sinkhorn: {name} must broadcast to shape {list(shape)}, but has shape {list(tensor.shape)}")


def _check(operands: Operands, spec: Spec) -> None:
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
    _check(operands, spec)
    if spec.half_steps < 2:
        raise ValueError(f"sinkhorn: the operator takes at least two half-steps, not {spec.half_steps}")
    if not all(side.damping > 0 for side in spec.sides) or (spec.damped and spec.matrix):
        dampings = [side.damping for side in spec.sides]
        raise ValueError(f"sinkhorn: dampings must be positive, and 1 if the matrix is normalised, not {dampings}")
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
    spec: str,
    vectors: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    tensors = x, first, second, start, scale, bias, numbers, grad, second_grad, history
    return BACKWARD.run(tensors, decode(Spec, spec), vectors)  # type: ignore[no-any-return]


@_backward.register_fake
def _(*arguments: Any) -> tuple[Tensor, ...]:
    *tensors, spec, vectors = arguments
    return BACKWARD.fake(tensors, decode(Spec, spec), vectors)


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    *operands, ctx.spec, _ = inputs
    ctx.factored = decode(Spec, ctx.spec).factored
    ctx.mark_non_differentiable(*output[1 + ctx.factored :])
    ctx.save_for_backward(*operands, output[-1] if len(output) in (3, 5) else None)


def _differentiate(ctx: Any, grads: list[Tensor]) -> tuple[Tensor | None, ...]:
    *given, history = ctx.saved_tensors
    operands, needed = Operands(*given), Operands(*ctx.needs_input_grad[: len(given)])
    upstream = Upstream(grads[0], grads[1] if ctx.factored else None, history)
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
    if spec.factored and learnt_marginals and spec.half_steps > 2:
        # The last half-step cancels much of the gradient. A marginal's is more exact if that precedes the long sums.
        last = spec.half_steps - 1
        result = normalised(operands, spec._replace(half_steps=last, dtype="float32"), keep)
        return reference.half_step(result, operands, spec, last).to(spec.torch_dtype)
    if not spec.factored:
        return run(operands, spec, keep)[0]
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
    return result.to(spec.torch_dtype)


def _changes(given: Any) -> bool:
    """Whether `torch.compile` has made a number symbolic. In the spec, each of its values would recompile."""
    return torch.compiler.is_compiling() and isinstance(given, int | float) and not has_static_value(given)


def _as_tensor(number: Any, like: Tensor) -> Tensor:
    result: Tensor = like.new_ones((), dtype=torch.float32) * number
    return result


def sinkhorn(
    x: Tensor,
    half_steps: int,
    *,
    first_dim: int = -1,
    log: bool = False,
    eps: float = 0.0,
    row_sums: Tensor | float | None = None,
    column_sums: Tensor | float | None = None,
) -> Tensor:
    """Normalise `x` along its last two axes in turn. The gradient is that of the steps taken.

    Args:
        half_steps: the number of normalisations; an iteration is two.
        first_dim: the axis that the first one sums over, -1 or -2.
        log: each step is `x.log_softmax(dim) + sums`. Otherwise it is `x / (x.sum(dim, keepdim=True) + eps) * sums`.
        row_sums: `sums` for dim -1: a number, or a tensor that broadcasts to `x.sum(-1)`. With `log`, a logarithm.
        column_sums: the same for dim -2.
    """
    check_tensors("sinkhorn", x=x)
    check_integers("sinkhorn", half_steps=half_steps, first_dim=first_dim)
    check_numbers("sinkhorn", eps=eps)
    for name, given in (("row_sums", row_sums), ("column_sums", column_sums)):
        if given is not None and not isinstance(given, Tensor):
            check_numbers("sinkhorn", **{name: given})
    if half_steps < 0:
        raise ValueError(f"sinkhorn: half_steps must not be negative, but is {half_steps}")
    if first_dim not in (-1, -2):
        raise ValueError(f"sinkhorn: first_dim must be -1 or -2, not {first_dim}")
    if log and eps != 0:
        raise ValueError("sinkhorn: eps guards a division, and the log domain has none")
    sums = [_as_tensor(given, x) if _changes(given) else given for given in (row_sums, column_sums)]
    sums = sums if first_dim == -1 else sums[::-1]
    constants = [float(not log) if given is None or isinstance(given, Tensor) else float(given) for given in sums]
    first, second = (
        Side(constant, eps if _changes(eps) else float(eps), adds_eps=bool(eps != 0)) for constant in constants
    )
    if torch.compiler.is_compiling():  # With dynamic shapes these may be symbols.
        half_steps, first_dim = guard_scalar(half_steps), guard_scalar(first_dim)  # type: ignore[assignment]
    spec = Spec(half_steps, first_dim, bool(log), first, second, dtype=str(x.dtype).removeprefix("torch."))
    operands = Operands(x, *(given if isinstance(given, Tensor) else None for given in sums))
    if _changes(eps):
        numbers = torch.stack([_as_tensor(number, x) for number in spec.small_numbers])
        operands, spec = operands._replace(numbers=numbers), spec.without_small_numbers()
    _check(operands, spec)
    if half_steps < 2 or x.numel() == 0:
        return reference.matrix(operands, spec).clone(memory_format=torch.contiguous_format)
    learnt = [torch.is_grad_enabled() and tensor is not None and tensor.requires_grad for tensor in operands]
    if fits_on_chip(*x.shape[-2:]):
        return normalised(operands, spec, any(learnt))
    spec, transposed = spec._replace(factored=True), x.stride(-2) < x.stride(-1)  # Rows are read fastest.
    if transposed:
        operands, spec = operands._replace(x=x.mT), spec._replace(first_dim=spec.dim(1))
    result = normalised(operands, spec, any(learnt), any(learnt[1:]))
    return (result.mT if transposed else result).contiguous()
