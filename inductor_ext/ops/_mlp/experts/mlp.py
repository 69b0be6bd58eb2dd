"""`inductor_ext::experts`. AOTAutograd traces through it, so Inductor sees what lies around the grouped GEMMs."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ....kernels.mlp.experts.spec import Rows, Terms, Up, Wanted
from ....kernels.mlp.spec import Spec
from ....kernels.specs import decode, encode
from ..._donation import Donor
from ..projection import as_matrix, define_composite, without_autocast
from .grouped import experts_up, experts_up_backward, grouped_products, grouped_weight_gradient
from .routing import Choices, Routing


class Down(NamedTuple):
    weight: Any
    bias: Any = None  # a table, as the up projections have
    bias_rows: Any = None


class Options(NamedTuple):
    gathers: bool = False  # whether `x` has the tokens, and not the rows
    tokens: Any = 0  # if each one's rows are summed, in fp32
    recompute: bool = False


def _parts(values: Any) -> tuple[Any, Up, Down, Routing, Options]:
    """Of the op's arguments, or of anything else that each has."""
    rest = iter(values)
    return next(rest), *(kind(*(next(rest) for _ in kind._fields)) for kind in (Up, Down, Routing, Options))  # type: ignore[return-value]


def _sides(x: Tensor, up: Up, routing: Routing, options: Options) -> tuple[Any, Any]:
    before = Choices(routing.order, x.shape[0], up.ends, routing.masked_inputs) if options.gathers else None
    return before, Choices(routing.order, options.tokens, up.ends, routing.masked_outputs) if options.tokens else None


def _checked(table: Tensor | None, rows: Tensor | None) -> Tensor | None:
    """Indexing raises for what is out of range, and counts what is negative from the end."""
    return None if table is None else torch.arange(table.shape[0], device=table.device, dtype=torch.int32)[rows]


def _result(hidden: Tensor, ends: Tensor, down: Down, after: Choices | None, weights: Tensor | None) -> Tensor:
    result: Tensor = grouped_products(*Terms(hidden, ends, down.weight))
    result = result if down.bias is None else result.float() + down.bias[down.bias_rows]
    return result.to(hidden.dtype) if after is None else after.summed(result, weights)


def _weight_gradient(grad: Rows, x: Rows, ends: Tensor, weight: Tensor) -> Tensor:
    """In the weight's layout, as autograd would have it."""
    if weight.mT.is_contiguous():
        return grouped_weight_gradient(*x, *grad, ends).mT  # type: ignore[no-any-return]
    return grouped_weight_gradient(*grad, *x, ends)  # type: ignore[no-any-return]


def _one_hot(table: Tensor, rows: Tensor) -> Tensor:
    """A product with this adds to a table's rows in a fixed order, where `index_add` would take atomics."""
    return rows[..., None] == torch.arange(table.shape[0], device=table.device)


def _input_gradient(up: Up, parts: tuple[Tensor, ...], before: Choices | None) -> Tensor:
    terms = [tensor for part, weight in zip(parts, up.weights, strict=True) for tensor in (part, weight.mT)]
    rows: Tensor = grouped_products(*Terms(terms[0], up.ends, *terms[1:]))
    return rows if before is None else before.summed(rows).to(rows.dtype)


def _up_gradients(x: Rows, up: Up, parts: tuple[Tensor, ...], needed: Up) -> Up:
    grads: dict[str, Any] = dict.fromkeys(Up._fields)
    for prefix, part in zip(("", "other_"), parts, strict=False):
        if getattr(needed, name := prefix + "weight"):
            grads[name] = _weight_gradient(Rows(part, None), x, up.ends, getattr(up, name))
        if getattr(needed, name := prefix + "bias"):
            grads[name] = _one_hot(getattr(up, name), up.bias_rows).to(part.dtype).t() @ part  # type: ignore[arg-type]
    return Up(**grads)


def _bias_gradient(grad: Tensor, down: Down, after: Choices | None, scale: Tensor | None) -> Tensor:
    if after is None:
        return _one_hot(down.bias, down.bias_rows).to(grad.dtype).t() @ grad
    shares = after.of_tokens(after.used.float() if scale is None else scale)[..., None]
    return torch.where(_one_hot(down.bias, down.bias_rows[after.rows]), shares, 0).sum(1).to(grad.dtype).t() @ grad


def _routing_gradient(grad: Tensor, down: Down, after: Choices, dots: Tensor) -> Tensor:
    total = dots.sum(0)
    if down.bias is not None:
        total = total + (grad @ down.bias.t())[after.index, down.bias_rows]
    return torch.where(after.used, total, 0)


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        (x, up, down, routing, ctx.options), ctx.spec = _parts(arguments), arguments[-1]
        before, after = _sides(x, up, routing, ctx.options)
        hidden, saved = experts_up(x, before and before.index, *up, ctx.spec, not ctx.options.recompute)
        ctx.save_for_backward(x, *up, *down, *routing, None if ctx.options.recompute else saved)
        return _result(hidden, up.ends, down, after, routing.weights)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (*tensors, saved), spec = ctx.saved_tensors, decode(Spec, ctx.spec)
        x, up, down, routing, options = _parts([*tensors, *ctx.options])
        wants_x, of_up, of_down, of_routing, _ = _parts(ctx.needs_input_grad)
        before, after = _sides(x, up, routing, options)
        grad = grad.to(x.dtype)
        x, upstream = Rows(x, before and before.index), Rows(grad, after and after.index)
        scale = None if routing.weights is None else torch.where(after.used, routing.weights.float(), 0)
        wanted = Wanted(of_down.weight, of_routing.weights, bool(of_up.bias or of_up.other_bias))
        with without_autocast(grad):
            saved = experts_up(*x, *up, ctx.spec, True)[1] if options.recompute else saved
            given = *upstream, up.ends, down.weight, saved, up.vectors, scale
            packed, hidden, dots = experts_up_backward(*given, ctx.spec, *wanted, int(Donor.NONE))
            parts = (packed,) if up.other_weight is None else spec.unpack(packed, 1)
            # In this order, each wide tensor is freed before the next weight's gradient is allocated.
            weights = _routing_gradient(grad, down, after, dots) if wanted.dots else None
            first = _input_gradient(up, parts, before) if wants_x else None, *_up_gradients(x, up, parts, of_up)
            weight = _weight_gradient(upstream, Rows(hidden, None), up.ends, down.weight) if wanted.hidden else None
            last = Down(weight, _bias_gradient(grad, down, after, scale) if of_down.bias else None)
        return *first, *last, *Routing(weights=weights), *[None] * (len(Options._fields) + 1)


def _experts(*arguments: Any) -> Tensor:
    (x, up, down, routing, options), spec = _parts(arguments), arguments[-1]
    x, up = as_matrix(x), up._replace(bias_rows=_checked(up.other_bias if up.bias is None else up.bias, up.bias_rows))
    down = down._replace(bias_rows=_checked(down.bias, down.bias_rows))
    with without_autocast(x):
        if torch.is_grad_enabled() and any(it is not None and it.requires_grad for it in (x, *up, *down, *routing)):
            result: Tensor = _Experts.apply(x, *up, *down, *routing, *options, spec)
            return result
        before, after = _sides(x, up, routing, options)
        hidden, _ = experts_up(x, before and before.index, *up, spec, False)
        return _result(hidden, up.ends, down, after, routing.weights)


_TENSORS = [*Up._fields, *(f"down_{name}" for name in Down._fields), *Routing._fields]
define_composite("experts", _experts, _TENSORS, ", bool gathers, SymInt tokens, bool recompute, str spec")


def experts(x: Tensor, up: Up, down: Down, routing: Routing, options: Options, spec: Spec) -> Tensor:
    """Each row through its expert's MLP. The formula's vectors get no gradient. This also runs on FX proxies."""
    result: Tensor = torch.ops.inductor_ext.experts.default(x, *up, *down, *routing, *options, encode(spec))
    return result
