"""`inductor_ext::mlp`. AOTAutograd traces through it, so Inductor sees the plain GEMMs around the fused kernels."""

import math
from typing import Any

import torch
from torch import Tensor

from ...kernels.mlp.spec import Spec, Up
from ...kernels.specs import decode, encode
from .._donation import Donor
from .._kernel import define
from .up import mlp_up, mlp_up_backward

SMALL_WEIGHT = 1 << 22  # Up to so many entries, the GEMM for one weight's gradient has too few tiles to fill the GPU.


def _without_autocast(tensor: Tensor) -> torch.autocast:
    return torch.autocast("cuda" if tensor.is_cuda else "cpu", enabled=False)  # Meta tensors have none.


def _sum_of_products(a: Tensor, b: Tensor, c: Tensor, d: Tensor) -> Tensor:
    """`a @ b + c @ d`, for which Inductor would copy the first product, or add in a pass of its own."""
    return torch.mm(a, b).addmm_(c, d)


sum_of_products = define("sum_of_products", _sum_of_products, lambda a, b, c, d: torch.mm(a, b))


def _weight_gradient(grad: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """In the weight's layout, as autograd would have it."""
    return (x.t() @ grad).t() if weight.t().is_contiguous() else grad.t() @ x


def _up_gradients(up: Up, spec: Spec, packed: Tensor, sums: Tensor, needed: Up, joined: bool) -> Up:
    grads: dict[str, Any] = dict.fromkeys(Up._fields)
    parts = (packed,) if up.other_weight is None else spec.unpack(packed, 1)
    if needed.x:
        if up.other_weight is None:
            grads["x"] = packed @ up.weight
        elif joined:
            grads["x"] = packed @ torch.cat([up.weight, up.other_weight])
        else:
            grads["x"] = sum_of_products(parts[0], up.weight, parts[1], up.other_weight)
    together = needed.weight and needed.other_weight and up.weight.is_contiguous()
    together = together and (joined or up.weight.numel() <= SMALL_WEIGHT)
    both = spec.unpack(packed.t() @ up.x, 0) if together else None
    for at, (prefix, part) in enumerate(zip(("", "other_"), parts, strict=False)):
        if getattr(needed, prefix + "weight"):
            weight = getattr(up, prefix + "weight")
            grads[prefix + "weight"] = _weight_gradient(part, up.x, weight) if both is None else both[at]
        if getattr(needed, prefix + "bias"):
            total = spec.pack(sums[:, :2].sum(0), 0) if spec.packed else sums[:, at].sum(0)
            grads[prefix + "bias"] = total.to(packed.dtype)
    if needed.vectors:
        grads["vectors"] = sums[:, spec.operands :].sum(0)
    return Up(**grads)


def _project(hidden: Tensor, down: Tensor | None, bias: Tensor | None) -> Tensor:
    if down is None:
        return hidden
    return torch.mm(hidden, down.t()) if bias is None else torch.addmm(bias, hidden, down.t())


class _Mlp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *up, down, down_bias, ctx.spec, ctx.recompute, ctx.joined = arguments
        hidden, saved = mlp_up(*up, ctx.spec, not ctx.recompute)
        ctx.save_for_backward(*up, down, None if ctx.recompute else saved)
        return _project(hidden, down, down_bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        *tensors, down, saved = ctx.saved_tensors
        up, needed, (wants_down, wants_bias) = Up(*tensors), Up(*ctx.needs_input_grad[:6]), ctx.needs_input_grad[6:8]
        wanted = wants_down and not ctx.recompute, bool(needed.bias or needed.other_bias or needed.vectors)
        with _without_autocast(grad):
            hidden, saved = mlp_up(*up, ctx.spec, True) if ctx.recompute else (None, saved)
            packed, again, sums = mlp_up_backward(grad, down, saved, up.vectors, ctx.spec, *wanted, int(Donor.NONE))
            grad_down = _weight_gradient(grad, again if hidden is None else hidden, down) if wants_down else None
            grads = _up_gradients(up, decode(Spec, ctx.spec), packed, sums, needed, ctx.joined)
        return *grads, grad_down, grad.sum(0) if wants_bias else None, None, None, None


def _mlp(x: Tensor, *rest: Any) -> Tensor:
    x = x if x.ndim == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    up, (down, down_bias, spec, _, _) = Up(x, *rest[:5]), rest[5:]
    with _without_autocast(x):
        if torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in up):
            result: Tensor = _Mlp.apply(up.x, *rest)
            return result
        return _project(mlp_up(*up, spec, False)[0], down, down_bias)


_library = torch.library.Library("inductor_ext", "FRAGMENT")
_library.define(
    "mlp(Tensor x, Tensor weight, Tensor? bias, Tensor? other_weight, Tensor? other_bias, Tensor? vectors,"
    " Tensor? down, Tensor? down_bias, str spec, bool recompute, bool joined) -> Tensor"
)
_library.impl("mlp", _mlp, "CompositeImplicitAutograd")


def mlp(up: Up, down: Tensor | None, down_bias: Tensor | None, spec: Spec, *, recompute: bool, joined: bool) -> Tensor:
    """The down projection of `hidden`, or else `hidden`, as a matrix. This also runs on FX proxies.

    Args:
        recompute: save only `x`, and run the up projections again in the backward.
        joined: in the backward, copy two separate weights into one, so that their GEMMs are not split.
    """
    result: Tensor = torch.ops.inductor_ext.mlp.default(*up, down, down_bias, encode(spec), recompute, joined)
    return result
