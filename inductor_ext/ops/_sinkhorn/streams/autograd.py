"""The two composite ops that the graph calls, which leave all of the streams' gradient to one kernel.

Autograd would have each use of the streams write a gradient of their size, and then add those up. Instead `source`
hands each combination a pair of carriers, which hold nothing. As their gradients, the combination's backward returns
its own result's gradient and its coefficients. So these arrive, with the projection's, at the backward of `source`.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ....kernels.sinkhorn.streams.spec import Combined, Spec, tokens_in
from ....kernels.specs import decode, encode
from .passes import streams_combine, streams_dots, streams_gradient, streams_project

CARRIED = 2  # the most combinations of one source


def _carriers(x: Tensor, outputs: int, dtype: str) -> tuple[Tensor, Tensor]:
    outer, streams, inner, width = x.shape
    of_result = x.new_empty((), dtype=getattr(torch, dtype)).expand(outer, outputs, inner, width)
    return of_result, x.new_empty((), dtype=torch.float32).expand(tokens_in(x), outputs, streams)


class _Source(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, outputs: list[int], dtypes: list[str], spec: str) -> Any:
        ctx.set_materialize_grads(False)  # A combination that was left to stock does not use its carriers.
        ctx.save_for_backward(x, weight)
        ctx.spec, sums = spec, () if weight is None else streams_project(x, weight, spec)
        if decode(Spec, spec).joint:
            sums = tuple(it.sum(1, keepdim=True) for it in sums)
        return *sums, *(it for pair in zip(outputs, dtypes, strict=True) for it in _carriers(x, *pair))

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        (x, weight), (of_x, of_weight, *_) = ctx.saved_tensors, ctx.needs_input_grad
        given: Any = (None, None, *grads) if weight is None else grads
        products, squares, *carried = given
        if products is None and squares is None:
            weight, of_weight = None, False
        elif products is None:
            products, of_weight = squares.new_zeros(*squares.shape, weight.shape[1]), False
        elif squares is None:
            squares = products.new_zeros(products.shape[:2])
        carried += [None] * (2 * CARRIED - len(carried))
        if not (of_x or of_weight):
            return None, None, None, None, None
        grad_x, grad_weight = streams_gradient(x, weight, products, squares, *carried, ctx.spec, of_x, of_weight)
        return grad_x if of_x else None, grad_weight.transpose(0, 1) if of_weight else None, None, None, None


class _Combination(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        x, coefficients, branch, gates, _, _, ctx.spec = arguments
        needed, is_carried = Combined(*ctx.needs_input_grad[:4]), ctx.needs_input_grad[4]
        added = (branch, gates) if needed.branch or needed.gates else (None, None)
        ctx.save_for_backward(coefficients if is_carried else None, x if needed.coefficients else None, *added)
        return streams_combine(x, coefficients, branch, gates, ctx.spec)  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (coefficients, *operands), needed = ctx.saved_tensors, ctx.needs_input_grad[1:4]
        found = streams_dots(grad, *operands, ctx.spec) if any(needed) else [None] * 3
        carried = (None, None) if coefficients is None else (grad, coefficients)
        return None, *(it if need else None for it, need in zip(found, needed, strict=True)), *carried, None


_LIBRARY = torch.library.Library("inductor_ext", "FRAGMENT")
_LIBRARY.define("streams_source(Tensor x, Tensor? weight, int[] outputs, str[] dtypes, str spec) -> Tensor[]")
_LIBRARY.impl("streams_source", lambda *given: list(_Source.apply(*given)), "CompositeImplicitAutograd")
_LIBRARY.define(
    "streams_combination(Tensor x, Tensor coefficients, Tensor? branch, Tensor? gates, Tensor? result_carrier, "
    "Tensor? coefficient_carrier, str spec) -> Tensor"
)
_LIBRARY.impl(
    "streams_combination", lambda x, *rest: _Combination.apply(x.detach(), *rest), "CompositeImplicitAutograd"
)


def source(
    x: Tensor, weight: Tensor | None, combinations: Sequence[tuple[int, str]], spec: Spec
) -> tuple[list[Tensor], list[list[Tensor]]]:
    """The products and the sums of squares, if there is a weight, and the carriers. This also runs on FX proxies.

    Args:
        combinations: the number of outputs and the dtype of each that may take carriers. It must do so only once.
    """
    outputs, dtypes = ([it[at] for it in combinations] for at in (0, 1))
    results = torch.ops.inductor_ext.streams_source.default(x, weight, outputs, dtypes, encode(spec))
    pairs = [[results[2 * at], results[2 * at + 1]] for at in range((weight is not None) + len(combinations))]
    return ([], pairs) if weight is None else (pairs[0], pairs[1:])


def combination(given: Combined, carriers: Sequence[Tensor | None], spec: Spec) -> Tensor:
    """The streams get their gradient through the `carriers` alone. This also runs on FX proxies."""
    return torch.ops.inductor_ext.streams_combination.default(*given, *carriers, encode(spec))  # type: ignore[no-any-return]
