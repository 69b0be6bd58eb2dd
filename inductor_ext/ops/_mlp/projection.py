"""`inductor_ext::projection`: a linear layer with an adapter. AOTAutograd traces through it."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...kernels.mlp.spec import Terms
from .adapters import Adapter, AdapterGradient
from .products import pitched_product, sum_of_products

LIBRARY = torch.library.Library("inductor_ext", "FRAGMENT")


def without_autocast(tensor: Tensor) -> torch.autocast:
    return torch.autocast("cuda" if tensor.is_cuda else "cpu", enabled=False)  # Meta tensors have none.


def as_matrix(x: Tensor) -> Tensor:
    return x if x.ndim == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def weight_gradient(grad: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """In the weight's layout, as autograd would have it."""
    return (x.t() @ grad).t() if weight.t().is_contiguous() else grad.t() @ x


def input_gradient(pairs: list[tuple[Tensor, Tensor]], adapted: AdapterGradient) -> Tensor:
    """Of one or two projections of an input. Each pair is a projection's gradient and its weight."""
    terms = [*pairs[0], *(pairs[1] if len(pairs) > 1 else (None, None)), *adapted.addend]
    terms[1::2] = [None if weight is None else weight.t() for weight in terms[1::2]]
    return sum_of_products(Terms(*terms))


class Layer(NamedTuple):
    weight: Any = None
    bias: Any = None
    reduce: Any = None
    given: Any = None
    expand: Any = None
    other_x: Any = None  # further columns of the input, which the adapter does not read
    other_weight: Any = None

    @property
    def adapter(self) -> Adapter:
        return Adapter(self.reduce, self.given, self.expand)

    def project(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """Also returns the adapter's thin tensor."""
        low = self.adapter.low(x)
        terms = Terms(x, self.weight, self.other_x, self.other_weight, *self.adapter.addend(low, x.dtype), self.bias)
        return sum_of_products(terms), low

    def _gradient_of_others(self, grad: Tensor) -> Tensor:
        """With the strides that it has in stock, as a slice of the concatenation's gradient.

        cuDNN's attention backward in PyTorch 2.11 reads each gradient with the strides of the first that it was given.
        """
        return pitched_product(grad, self.other_weight, self.weight.shape[1] + self.other_weight.shape[1])  # type: ignore[no-any-return]

    def gradients(self, grad: Tensor, adapted: AdapterGradient, x: Tensor, low: Any, needed: "Layer") -> "Layer":
        weight = weight_gradient(grad, x, self.weight) if needed.weight else None
        other_x = self._gradient_of_others(grad) if needed.other_x else None
        other_weight = weight_gradient(grad, self.other_x, self.other_weight) if needed.other_weight else None
        factors = adapted.of_factors(x, low, needed.adapter)
        return Layer(weight, grad.sum(0) if needed.bias else None, *factors, other_x, other_weight)


class _Projection(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *layer: Any) -> Tensor:
        result, low = Layer(*layer).project(x)
        ctx.save_for_backward(x, low, *layer)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (x, low, *tensors), (wants_x, *needed) = ctx.saved_tensors, ctx.needs_input_grad
        with without_autocast(grad):
            adapted = AdapterGradient((layer := Layer(*tensors)).adapter, grad)
            grads = layer.gradients(grad, adapted, x, low, Layer(*needed))
            return input_gradient([(grad, layer.weight)], adapted) if wants_x else None, *grads


def _projection(x: Tensor, *layer: Any) -> Tensor:
    with without_autocast(x):
        result: Tensor = _Projection.apply(as_matrix(x), *layer)
    return result


def define_composite(name: str, function: Callable[..., Tensor], tensors: list[str], constants: str = "") -> None:
    """It takes `x` and those `tensors`, any of which may be None."""
    LIBRARY.define(f"{name}(Tensor x, {', '.join(f'Tensor? {it}' for it in tensors)}{constants}) -> Tensor")
    LIBRARY.impl(name, function, "CompositeImplicitAutograd")


define_composite("projection", _projection, list(Layer._fields))


def projection(x: Tensor, layer: Layer) -> Tensor:
    """As a matrix. This also runs on FX proxies."""
    result: Tensor = torch.ops.inductor_ext.projection.default(x, *layer)
    return result
