"""`inductor_ext::sinkhorn`, its backward, and the functions over them."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import has_static_value

from ..kernels.launch import plan as tape
from ..kernels.sinkhorn import plan as kernel
from ..kernels.sinkhorn import reference
from ..kernels.sinkhorn.spec import Operands, Recipe, Side, fits_on_chip, parse
from ._checks import check_device, check_floating, check_integers, check_numbers, check_shape, check_tensors
from ._define import define


def _check_broadcast(name: str, tensor: Tensor | None, shape: tuple[int, ...]) -> None:
    if tensor is None:
        return
    pairs = zip(tensor.shape[::-1], shape[::-1], strict=False)
    if tensor.ndim > len(shape) or any(given != 1 and given != wanted for given, wanted in pairs):
        raise ValueError(f"sinkhorn: {name} must broadcast to shape {list(shape)}, but has shape {list(tensor.shape)}")


def _check(operands: Operands, recipe: Recipe) -> None:
    x = operands.x
    if x.ndim < 2:
        raise ValueError(f"sinkhorn: x must have at least two dimensions, not shape {list(x.shape)}")
    first, second = ("row_sums", "column_sums")[:: 1 if recipe.first_dim == -1 else -1]
    names = "x", first, second, "start", "scale", "bias", "numbers"
    given = {name: tensor for name, tensor in zip(names, operands, strict=True) if tensor is not None}
    check_floating("sinkhorn", **given)
    check_device("sinkhorn", **given)
    for name, side in zip(names[1:4], (0, 1, 1), strict=True):
        _check_broadcast(name, given.get(name), kernel.vector_shape(x, recipe, side))
    if operands.numbers is not None:
        check_shape("sinkhorn", "numbers", operands.numbers, (len(recipe.small_numbers),))
    _check_broadcast("scale", operands.scale, ())
    _check_broadcast("bias", operands.bias, x.shape)


def _check_op(operands: Operands, recipe: Recipe) -> None:
    _check(operands, recipe)
    if recipe.half_steps < 2:
        raise ValueError(f"sinkhorn: the operator takes at least two half-steps, not {recipe.half_steps}")
    if not recipe.factored and not fits_on_chip(*operands.x.shape[-2:]):
        raise ValueError(f"sinkhorn: the result for shape {list(operands.x.shape)} has to be factored")


def _at_least_two(results: list[Tensor]) -> list[Tensor]:
    """Inductor's C++ wrapper takes a list of one tensor for a tensor."""
    return results if len(results) > 1 else [*results, results[0].new_empty(0)]


def _taped(launcher: Callable[[], list[Tensor]], constants: Hashable, inputs: tape.Tensors) -> list[Tensor]:
    device = next(tensor.device for tensor in inputs if tensor is not None)
    return _at_least_two([result for result in tape.run(launcher, constants, inputs, device) if result is not None])


def _run_forward(
    x: Tensor,
    first: Tensor | None,
    second: Tensor | None,
    start: Tensor | None,
    scale: Tensor | None,
    bias: Tensor | None,
    recipe: str,
    keep: bool,
    numbers: Tensor | None = None,
) -> list[Tensor]:
    operands = Operands(x, first, second, start, scale, bias, numbers)

    def launcher() -> list[Tensor]:
        _check_op(operands, parse(recipe))
        return kernel.forward(operands, parse(recipe), keep)

    return _taped(launcher, (recipe, keep), operands)


def _fake_forward(*arguments: Any) -> list[Tensor]:
    operands, recipe, keep = Operands(*arguments[:6], *arguments[8:]), parse(arguments[6]), arguments[7]
    _check_op(operands, recipe)
    layouts = kernel.result_layouts(operands.x, recipe, keep)
    return _at_least_two([operands.x.new_empty(shape, dtype=dtype) for shape, dtype in layouts])


def _run_backward(
    x: Tensor,
    first: Tensor | None,
    second: Tensor | None,
    start: Tensor | None,
    scale: Tensor | None,
    bias: Tensor | None,
    recipe: str,
    vectors: bool,
    grads: list[Tensor],
    history: Tensor | None,
    numbers: Tensor | None = None,
) -> list[Tensor]:
    operands = Operands(x, first, second, start, scale, bias, numbers)

    def launcher() -> list[Tensor]:
        steps = parse(recipe)
        _check_op(operands, steps)
        check_device("sinkhorn", x=x, history=history, **{f"grads[{at}]": grad for at, grad in enumerate(grads)})
        layouts = kernel.result_layouts(x, steps, True)
        for grad, (shape, _) in zip(grads, layouts[: 1 + steps.factored], strict=True):
            check_shape("sinkhorn", "grad", grad, tuple(shape))
        if history is not None:
            check_shape("sinkhorn", "history", history, tuple(layouts[-1][0]))
        return kernel.backward(grads, operands, steps, history, vectors)

    return _taped(launcher, (recipe, vectors, "backward"), (*operands, *grads, history))


def _fake_backward(*arguments: Any) -> list[Tensor]:
    layouts = kernel.gradient_layouts(Operands(*arguments[:6]), parse(arguments[6]), arguments[7])
    return _at_least_two([arguments[0].new_empty(shape, dtype=dtype) for shape, dtype in layouts])


_forward = define("sinkhorn", _run_forward, _fake_forward)
_backward = define("sinkhorn_backward", _run_backward, _fake_backward)


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.recipe, ctx.results = inputs[6], 1 + parse(inputs[6]).factored
    ctx.mark_non_differentiable(*output[ctx.results :])
    ctx.save_for_backward(*inputs[:6], inputs[8], output[-1] if len(output) in (3, 5) else None)


def _differentiate(ctx: Any, grads: list[Tensor]) -> tuple[Tensor | None, ...]:
    *given, history = ctx.saved_tensors
    operands, needed = Operands(*given), ctx.needs_input_grad
    vectors = any(needed[1:4])
    dx, *others = _backward(*operands[:6], ctx.recipe, vectors, grads[: ctx.results], history, operands.numbers)
    results: list[Any] = [
        dx if operands.scale is None else dx * operands.scale,
        *(others.pop(0) if vectors and vector is not None else None for vector in operands[1:4]),
        dx * operands.x if needed[4] else None,
        dx,
    ]
    wanted = zip(results, given, needed, strict=False)
    results = [grad.sum_to_size(like.shape).to(like.dtype) if need else None for grad, like, need in wanted]
    return *results, *[None] * (len(needed) - len(results))


_forward.register_autograd(_differentiate, setup_context=_save)


def run(operands: Operands, recipe: Recipe, keep: bool) -> list[Tensor]:
    """The operator's results. `keep` spares a large matrix's backward from running the forward again."""
    results: list[Tensor] = torch.ops.inductor_ext.sinkhorn.default(
        *operands[:6], recipe.text(), keep, operands.numbers
    )
    return results


def _peak(x: Tensor, dim: int) -> Tensor:
    return x.detach().amax(dim, keepdim=True).nan_to_num(0.0, 0.0, 0.0)


def normalised(operands: Operands, recipe: Recipe, keep: bool, learnt_marginals: bool = False) -> Tensor:
    """The resulting matrix, factored or not. Takes FX proxies too. Inductor fuses the ends with what is near."""
    if recipe.factored and learnt_marginals and recipe.half_steps > 2:
        # The last half-step cancels much of the gradient. A marginal's is more exact if that precedes the long sums.
        last = recipe.half_steps - 1
        result = normalised(operands, recipe._replace(half_steps=last, dtype="float32"), keep)
        return reference.half_step(result, operands, recipe, last).to(recipe.torch_dtype)
    if not recipe.factored:
        return run(operands, recipe, keep)[0]
    x, start, (a, b) = operands.x, None, map(recipe.dim, (0, 1))
    if recipe.log:  # As `log_softmax` does, so that potentials are not lost beside a mask of -1e9.
        x = x.float() - _peak(x, a)
        peak = _peak(x, b)
        x, start = x - peak, peak.squeeze(b)
    found = run(operands._replace(x=x, start=start), recipe, keep)
    if recipe.log:
        result = x + found[0].unsqueeze(a) + found[1].unsqueeze(b)
    else:
        result = reference.rescale(x, found[2].unsqueeze(a) + found[3].unsqueeze(b))
        result = result * found[0].unsqueeze(a) * found[1].unsqueeze(b)
    return result.to(recipe.torch_dtype)


def _changes(given: Any) -> bool:
    """Whether `torch.compile` has made a number symbolic. In the recipe, each of its values would recompile."""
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
        Side(constant, "add" if eps != 0 else "", eps if _changes(eps) else float(eps)) for constant in constants
    )
    recipe = Recipe(half_steps, first_dim, log, first, second, dtype=str(x.dtype).removeprefix("torch."))
    operands = Operands(x, *(given if isinstance(given, Tensor) else None for given in sums))
    if _changes(eps):
        numbers = torch.stack([_as_tensor(number, x) for number in recipe.small_numbers])
        operands, recipe = operands._replace(numbers=numbers), recipe.without_small_numbers()
    _check(operands, recipe)
    if half_steps < 2 or x.numel() == 0:
        return reference.matrix(operands, recipe).clone(memory_format=torch.contiguous_format)
    learnt = [torch.is_grad_enabled() and tensor is not None and tensor.requires_grad for tensor in operands]
    if fits_on_chip(*x.shape[-2:]):
        return normalised(operands, recipe, any(learnt))
    recipe, transposed = recipe._replace(factored=True), x.stride(-2) < x.stride(-1)  # Rows are read fastest.
    if transposed:
        operands, recipe = operands._replace(x=x.mT), recipe._replace(first_dim=recipe.dim(1))
    result = normalised(operands, recipe, any(learnt), any(learnt[1:]))
    return (result.mT if transposed else result).contiguous()
