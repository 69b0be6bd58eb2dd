"""Logits that a compiled graph returns: linked to autograd from outside it, or dropped.

As a differentiable output of the graph, unused logits would get a dense zero gradient, and two GEMMs to push it back.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ... import _private
from ...kernels.formula import evaluation
from ...kernels.formula.algebra import simplified
from ...kernels.formula.expr import numbered
from ...kernels.formula.gradient import gradients
from ...kernels.formula.programs import UPSTREAM, Program, flatten
from ...kernels.formula.syntax import parse
from ...kernels.loss.spec import PRODUCT
from .dropped import DroppedLogits, as_plain
from .memory import Memory, Pending, laid_out
from .operands import Operands, Projection, Source
from .recipe import recipe_of
from .traced import TracedLogits


@functools.cache
def _pullback(transform: str, scalars: int) -> tuple[Program, bool]:
    """The gradients of the product and of each scalar, and whether any depends on the product."""
    variables = [PRODUCT, *numbered("s", scalars)]
    grads = gradients(simplified(parse(transform)), variables, UPSTREAM)
    return flatten(grads, [*variables, UPSTREAM]), any(grad.has(PRODUCT) for grad in grads)


class _Link(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: list[Tensor], projection: Projection, *inputs: Any) -> Tensor:
        """The logits come in a list: a returned argument would be a view, which cannot be edited in place."""
        x, weight, _, scalars, expand = inputs
        ctx.projection, ctx.shapes = projection, [None if given is None else given.shape for given in inputs]
        ctx.program, ctx.curved = _pullback(projection.transform, 0 if scalars is None else len(scalars))
        trained = weight.requires_grad or (expand is not None and expand.requires_grad)
        read = ctx.curved or trained, ctx.curved or x.requires_grad, ctx.curved, True, ctx.curved or x.requires_grad
        ctx.save_for_backward(*(given if is_read else None for given, is_read in zip(inputs, read, strict=True)))
        ctx.set_materialize_grads(False)  # DDP passes every output through one node, and so None to those unused.
        return hidden.pop().detach()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * 7
        (x, weight, bias, scalars, expand), (_, dtype, transposed) = ctx.saved_tensors, ctx.projection
        needs_x, needs_weight, needs_bias, needs_scalars, needs_expand = ctx.needs_input_grad[2:]
        rows: Any = None if x is None else x.reshape(-1, x.shape[-1]).to(dtype)
        matrix: Any = None if weight is None else (weight.T if transposed else weight).to(dtype)
        matrix = matrix if expand is None else torch.cat([matrix, expand], 1)
        depth = ctx.shapes[1][not transposed]
        grad, grad_scalars = grad.reshape(-1, grad.shape[-1]), None
        with torch.autocast(grad.device.type, enabled=False):
            if ctx.projection.transform != PRODUCT.label:
                u = (rows @ matrix.T).float() if ctx.curved else None
                if u is not None and bias is not None:
                    u += bias.reshape(-1)
                variables, shape = [u, *(() if scalars is None else scalars), grad.float()], grad.shape
                grad, *others = (part.expand(shape) for part in evaluation.in_torch(ctx.program, variables, grad))
                grad_scalars = torch.stack([other.sum() for other in others]) if needs_scalars else None
            grad = grad.to(dtype)
            grad_x = (grad @ matrix).view(ctx.shapes[0]) if needs_x else None
            grad_weight = (
                (rows[:, :depth].T @ grad if transposed else grad.T @ rows[:, :depth]) if needs_weight else None
            )
            grad_expand = grad.T @ rows[:, depth:] if needs_expand else None
            grad_bias = grad.sum(0, dtype=torch.float32).view(ctx.shapes[2]) if needs_bias else None
        return None, None, grad_x, grad_weight, grad_bias, grad_scalars, grad_expand


def linked(projection: Projection, names: list[str], logits: Tensor, *inputs: Tensor) -> Tensor:
    """`names` says which of the operands are given."""
    with torch.enable_grad():
        result: Tensor = _Link.apply([logits], projection, *Operands(**dict(zip(names, inputs, strict=True))))
    return result


def dropped(
    projection: Projection, names: list[str], workspace: int, differentiable: bool, like: Tensor, *inputs: Tensor
) -> Tensor:
    """Likewise. `like` has the logits' shape and dtype."""
    if _private.is_fake(like):  # DDP's splitter runs each graph once, for the shapes of its results.
        return like
    _private.take_for_tensors((DroppedLogits, TracedLogits), as_plain)
    with torch.set_grad_enabled(differentiable):
        source = Source(Operands(**dict(zip(names, inputs, strict=True))), projection, workspace, differentiable)
        recipe, layout = recipe_of(source, like.shape[:-1]), torch.empty(like.shape, dtype=like.dtype, device="meta")
        memory = Memory(Pending(lambda: laid_out(recipe.values(layout.dtype), layout)))
        logits = DroppedLogits(layout, memory, source)
        if recipe.differentiable:
            with _private.without_subclass_overrides():
                logits = _Link.apply([logits], projection, *source.operands)
    logits.follow(recipe)
    return logits


def expire_with_backward(arguments: Sequence[Any], results: Sequence[Any]) -> None:
    """Dropped logits are too late once a backward has reached any of their graph's results."""
    plain = [result for result in results if isinstance(result, Tensor) and not isinstance(result, DroppedLogits)]
    for result in results:
        if isinstance(result, DroppedLogits):
            result.source.expire_with(plain)
