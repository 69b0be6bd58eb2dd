"""`inductor_ext::mlp`. AOTAutograd traces through it, so Inductor sees the plain GEMMs around the fused kernels."""

from typing import Any

import torch
from torch import Tensor

from ...kernels.mlp.spec import Spec, Up
from ...kernels.specs import decode, encode
from .._copy import opaque_copy
from .._donation import Donor
from .adapters import Adapter, AdapterGradient
from .projection import (
    Layer,
    as_matrix,
    define_composite,
    input_gradient,
    projection,
    weight_gradient,
    without_autocast,
)
from .up import mlp_up, mlp_up_backward

_PLAIN = Up._fields.index("low")  # The op makes the later fields from an adapter.
_ADAPTED = _PLAIN + len(Adapter._fields)


def _parts(values: Any) -> tuple[Up, Adapter, Layer]:
    """Of the op's tensors, or of anything else that each has."""
    return Up(*values[:_PLAIN]), Adapter(*values[_PLAIN:_ADAPTED]), Layer(*values[_ADAPTED:][: len(Layer._fields)])


def _gradient_of_x(up: Up, spec: Spec, packed: Tensor, adapted: AdapterGradient, joined: bool) -> Tensor:
    if up.other_weight is None:
        return input_gradient([(packed, up.weight)], adapted)
    if joined:  # The partitioner might otherwise copy them in the forward, and hold the copy.
        return input_gradient([(packed, torch.cat([opaque_copy(up.weight, packed), up.other_weight]))], adapted)
    return input_gradient(list(zip(spec.unpack(packed, 1), (up.weight, up.other_weight), strict=True)), adapted)


def _up_gradients(up: Up, spec: Spec, packed: Tensor, sums: Tensor, needed: Up, joined: bool) -> Up:
    """But for that of `x`."""
    grads: dict[str, Any] = dict.fromkeys(Up._fields)
    parts = (packed,) if up.other_weight is None else spec.unpack(packed, 1)
    together = needed.weight and needed.other_weight and up.weight.is_contiguous() and joined
    both = spec.unpack(packed.t() @ up.x, 0) if together else None
    for at, (prefix, part) in enumerate(zip(("", "other_"), parts, strict=False)):
        if getattr(needed, prefix + "weight"):
            weight = getattr(up, prefix + "weight")
            grads[prefix + "weight"] = weight_gradient(part, up.x, weight) if both is None else both[at]
        if getattr(needed, prefix + "bias"):
            total = spec.pack(sums[:, :2].sum(0), 0) if spec.packed else sums[:, at].sum(0)
            grads[prefix + "bias"] = total.to(packed.dtype)
    if needed.vectors:
        grads["vectors"] = sums[:, spec.operands :].sum(0)
    return Up(**grads)


def _hidden(up: Up, adapter: Adapter, low: Tensor | None, spec: str, save: bool) -> tuple[Tensor, Tensor]:
    return mlp_up(*up[:_PLAIN], *adapter.addend(low, up.x.dtype), spec, save)  # type: ignore[no-any-return]


class _Mlp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *tensors, ctx.spec, ctx.recompute, ctx.joined = arguments
        up, adapter, down = _parts(tensors)
        hidden, saved = _hidden(up, adapter, low := adapter.low(up.x), ctx.spec, not ctx.recompute)
        result, down_low = (hidden, None) if down.weight is None else down.project(hidden)
        ctx.save_for_backward(*tensors, low, down_low, None if ctx.recompute else saved)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (*tensors, low, down_low, saved), spec = ctx.saved_tensors, decode(Spec, ctx.spec)
        (up, adapter, down), (needed, of_adapter, of_down) = _parts(tensors), _parts(ctx.needs_input_grad)
        wants_hidden = bool(of_down.weight or of_down.reduce) and not ctx.recompute
        wanted = wants_hidden, bool(needed.bias or needed.other_bias or needed.vectors), int(Donor.NONE)
        with without_autocast(grad):
            hidden, saved = _hidden(up, adapter, low, ctx.spec, True) if ctx.recompute else (None, saved)
            adapted = AdapterGradient(down.adapter, grad)
            packed, again, sums = mlp_up_backward(
                grad, down.weight, saved, up.vectors, up.kept, *adapted.addend, ctx.spec, *wanted
            )
            last = down.gradients(grad, adapted, again if hidden is None else hidden, down_low, of_down)
            adapted = AdapterGradient(adapter, packed)
            grad_x = _gradient_of_x(up, spec, packed, adapted, ctx.joined) if needed.x else None
            first = _up_gradients(up, spec, packed, sums, needed, ctx.joined)[1:_PLAIN]
            return grad_x, *first, *adapted.of_factors(up.x, low, of_adapter), *last, None, None, None


def _mlp(*arguments: Any) -> Tensor:
    *tensors, spec, recompute, joined = arguments
    up, adapter, down = _parts(tensors)
    up = up._replace(x=as_matrix(up.x))
    with without_autocast(up.x):
        if torch.is_grad_enabled() and any(it is not None and it.requires_grad for it in (*up, *adapter)):
            result: Tensor = _Mlp.apply(*up[:_PLAIN], *adapter, *down, spec, recompute, joined)
            return result
        hidden = _hidden(up, adapter, adapter.low(up.x), spec, False)[0]
        if down.expand is not None or down.other_x is not None:
            return projection(hidden, down)
        return hidden if down.weight is None else down.project(hidden)[0]


_TENSORS = [*Up._fields[1:_PLAIN], *Adapter._fields, *(f"down_{name}" for name in Layer._fields)]
define_composite("mlp", _mlp, _TENSORS, ", str spec, bool recompute, bool joined")


def mlp(up: Up, adapter: Adapter, down: Layer, spec: Spec, *, recompute: bool, joined: bool) -> Tensor:
    """The down projection of `hidden`, or without a weight `hidden`, as a matrix. This also runs on FX proxies.

    Args:
        adapter: of both up projections. Its `expand` has the rows of both weights, in their order.
        recompute: save only `x`, and run the up projections again in the backward.
        joined: in the backward, copy two separate weights into one, so that their GEMMs are not split.
    """
    result: Tensor = torch.ops.inductor_ext.mlp.default(*up[:_PLAIN], *adapter, *down, encode(spec), recompute, joined)
    return result
