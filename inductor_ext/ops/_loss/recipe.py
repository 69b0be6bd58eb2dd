"""How a stand-in's values come from a head, and how views, casts and scalings change that. Dynamo traces all this."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels.formula import evaluation
from ...kernels.formula.expr import numbered
from ...kernels.formula.programs import Program, value_of
from ...kernels.formula.syntax import parse
from ...kernels.loss.spec import PRODUCT, Head, count_in
from .operands import Source


@torch.compiler.assume_constant_result
def _program(transform: str, scalars: int) -> Program:
    return value_of(parse(transform), [PRODUCT, *numbered("s", scalars)])


class Recipe(NamedTuple):
    source: Source
    x: Tensor  # shaped as the logits, with the depth in the vocabulary's place
    weight: Tensor  # [vocabulary, depth]
    bias: Any
    scalars: Any
    expand: Any
    transform: str
    axis: int  # of the vocabulary
    normalised: bool = False  # whether a `log_softmax` comes last

    @property
    def differentiable(self) -> bool:
        return any(it is not None and it.requires_grad for it in self[1:6])

    def detached(self) -> "Recipe":
        bias, scalars, expand = [it if it is None else it.detach() for it in self[3:6]]
        return self._replace(x=self.x.detach(), weight=self.weight.detach(), bias=bias, scalars=scalars, expand=expand)

    def is_vocabulary(self, dim: Any) -> bool:
        return isinstance(dim, int) and dim in (self.axis, self.axis - self.x.ndim)

    def head(self) -> Head:
        """Its rows are shaped as the logits without the vocabulary."""
        x, dtype = self.source.verified(self.x).movedim(self.axis, -1), self.source.projection.dtype
        bias = self.bias if self.bias is None else self.bias.reshape(-1)
        return Head(x.to(dtype), self.source.pieces.cast(self.weight, dtype), bias, self.scalars, expand=self.expand)

    def transformed(self, u: Tensor) -> Tensor:
        if self.transform == "u":
            return u
        variables = [u.float(), *([] if self.scalars is None else self.scalars.unbind())]
        return evaluation.in_torch(_program(self.transform, count_in(self.scalars)), variables, u)[0]

    def values(self, dtype: torch.dtype) -> Tensor:
        head = self.head()
        with torch.autocast(head.x.device.type, enabled=False):
            weight = head.weight if head.expand is None else torch.cat([head.weight, head.expand], 1)
            joins = head.bias is None or head.bias.dtype == weight.dtype or dtype == weight.dtype
            z = F.linear(head.x, weight, head.bias.to(weight.dtype) if head.bias is not None and joins else None)
            z = z if joins or head.bias is None else z + head.bias
            z = self.transformed(z).to(dtype)
            return (z.log_softmax(-1) if self.normalised else z).movedim(-1, self.axis)


def recipe_of(source: Source, rows: Any) -> Recipe:
    """Of the logits that the graph returns. `rows` is their shape without the vocabulary."""
    (x, weight, bias, scalars, expand), (transform, _, transposed) = source.operands, source.projection
    x = x.reshape(*rows, x.shape[-1])
    return Recipe(source, x, weight.T if transposed else weight, bias, scalars, expand, transform, len(rows))


class Call(NamedTuple):
    """Of a function on logits, with its other arguments and what it returned."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any

    def on(self, tensor: Tensor) -> Any:
        return self.function(tensor, *self.args, **self.kwargs)

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)


def _same(recipe: Recipe, call: Call) -> Recipe:
    return recipe


def _detached(recipe: Recipe, call: Call) -> Recipe:
    return recipe.detached()


def _reshaped(recipe: Recipe, call: Call) -> Recipe | None:
    shape, before = list(call.result.shape), math.prod(recipe.x.shape[: recipe.axis])
    for axis in range(len(shape) - 1, -1, -1):
        if math.prod(shape[:axis]) == before and shape[axis] == recipe.weight.shape[0]:
            shape[axis] = recipe.x.shape[recipe.axis]
            return recipe._replace(x=recipe.x.reshape(shape), axis=axis)
    return None


def _permuted(recipe: Recipe, call: Call) -> Recipe:
    marked = recipe.x.new_empty([2 if axis == recipe.axis else 1 for axis in range(recipe.x.ndim)])
    return recipe._replace(x=call.on(recipe.x), axis=list(call.on(marked).shape).index(2))


def _along(position: int) -> Callable[[Recipe, Call], Any]:
    """For functions that cut the axis `dim`, which is this argument."""

    def cut(recipe: Recipe, call: Call) -> Any:
        dim = call.argument(position, "dim", 0)
        if not isinstance(dim, int) or recipe.is_vocabulary(dim):
            return None
        parts, earlier = call.on(recipe.x), dim % recipe.x.ndim < recipe.axis
        recipes = [
            recipe._replace(x=x, axis=recipe.axis - (recipe.x.ndim - x.ndim if earlier else 0))
            for x in ([parts] if isinstance(parts, Tensor) else parts)
        ]
        return recipes[0] if isinstance(parts, Tensor) else recipes

    return cut


def _axes_taken(item: Any) -> int:
    if item is None or item is Ellipsis or isinstance(item, bool):
        return 0
    return item.ndim if isinstance(item, Tensor) and item.dtype == torch.bool else 1


def _spelled_out(index: Any, ndim: int) -> list[Any]:
    """With a slice for each axis that it leaves whole."""
    given = list(index) if isinstance(index, tuple) else [index]
    given += [] if any(item is Ellipsis for item in given) else [...]
    rest = [slice(None)] * (ndim - sum(map(_axes_taken, given)))
    return [part for item in given for part in (rest if item is Ellipsis else [item])]


def without_masks(index: Any, shape: Sequence[int]) -> Any:
    """The numbers of a mask's rows give the result's shape. Finding them waits for the GPU, as in eager."""
    if isinstance(index, list):
        return index
    items: list[Any] = []
    axis = 0
    for item in _spelled_out(index, len(shape)):
        is_mask, sizes = isinstance(item, Tensor) and item.dtype == torch.bool, shape[axis : axis + _axes_taken(item)]
        if is_mask and item.shape != sizes:
            raise IndexError(f"the shape of the mask {list(item.shape)} does not match the logits' {list(sizes)}")
        items += item.nonzero(as_tuple=True) if is_mask and item.ndim else [item]
        axis += len(sizes)
    return tuple(items)


def _is_basic(item: Any) -> bool:
    return item is None or (isinstance(item, int | slice | torch.SymInt) and not isinstance(item, bool))


def _indexed(recipe: Recipe, call: Call) -> Recipe | None:
    items = _spelled_out(call.args[0], recipe.x.ndim)
    at = next(at for at in range(len(items)) if sum(map(_axes_taken, items[: at + 1])) > recipe.axis)
    before, columns, after = items[:at], items[at], items[at + 1 :]
    rows = all(_is_basic(item) or (isinstance(item, Tensor) and item.dtype != torch.uint8) for item in before)
    if not (rows and isinstance(columns, slice) and all(map(_is_basic, after))):
        return None
    x = recipe.x[(*before, slice(None), *after)]
    axis = x.ndim - 1 - len([item for item in after if item is None or isinstance(item, slice)])
    if columns.start is None and columns.stop is None and columns.step is None:
        return recipe._replace(x=x, axis=axis)
    if recipe.normalised or call.result.shape[axis] < 2:
        return None
    bias = recipe.bias if recipe.bias is None else recipe.bias.reshape(-1)[columns]
    expand = recipe.expand if recipe.expand is None else recipe.expand[columns]
    return recipe._replace(x=x, axis=axis, weight=recipe.weight[columns], bias=bias, expand=expand)


def _scaled(recipe: Recipe, call: Call, inverse: bool) -> Recipe | None:
    """The factor is an argument of the kernels, so that a new value compiles nothing."""
    factor = call.argument(0, "other")
    if recipe.normalised or len(call.args) + len(call.kwargs) != 1 or call.result.ndim != recipe.x.ndim:
        return None
    if isinstance(factor, Tensor):
        if factor.numel() != 1:
            return None
        factor = factor.float().reshape(())
    one = recipe.x.new_ones(1, dtype=torch.float32)
    scalar = one / factor if inverse else one * factor
    scalars = scalar if recipe.scalars is None else torch.cat([recipe.scalars, scalar])
    return recipe._replace(scalars=scalars, transform=f"({recipe.transform})*s{count_in(recipe.scalars)}")


def _multiplied(recipe: Recipe, call: Call) -> Recipe | None:
    return _scaled(recipe, call, inverse=False)


def _divided(recipe: Recipe, call: Call) -> Recipe | None:
    return _scaled(recipe, call, inverse=True)


def _capped(recipe: Recipe, call: Call) -> Recipe | None:
    return None if recipe.normalised else recipe._replace(transform=f"tanh({recipe.transform})")


def _normalised(recipe: Recipe, call: Call) -> Recipe | None:
    return recipe._replace(normalised=True) if recipe.is_vocabulary(call.argument(0, "dim")) else None


def _named(names: str, rule: Callable[[Recipe, Call], Any]) -> dict[str, Callable[[Recipe, Call], Any]]:
    return dict.fromkeys(names.split(), rule)


# By the name of a function or method. The results of the first may share their argument's memory.
VIEWS = {
    **_named("contiguous float bfloat16 half to type_as cuda cpu", _same),
    **_named("detach data", _detached),
    **_named("view reshape view_as reshape_as flatten unflatten squeeze unsqueeze", _reshaped),
    **_named("transpose swapaxes swapdims permute movedim moveaxis t T mT", _permuted),
    **_named("narrow select unbind", _along(0)),
    **_named("chunk split split_with_sizes tensor_split", _along(1)),
    "__getitem__": _indexed,
}
IN_PLACE = {**_named("mul_ __imul__", _multiplied), **_named("div_ __itruediv__ __idiv__", _divided)}
RULES = {
    **VIEWS,
    **IN_PLACE,
    **_named("mul multiply __mul__ __rmul__", _multiplied),
    **_named("div divide true_divide __truediv__", _divided),
    **_named("log_softmax special_log_softmax", _normalised),
    "clone": _same,
    "tanh": _capped,
}


def derived(recipe: Recipe, name: str, call: Call) -> list[Recipe] | None:
    """One for each tensor that the call returned. The kernels compute in fp32, so no other cast may be skipped."""
    first = call.result[0] if isinstance(call.result, tuple | list) and call.result else call.result
    if not isinstance(first, Tensor) or first.device != recipe.x.device or "out" in call.kwargs:
        return None
    if first.dtype not in (torch.float32, recipe.source.projection.dtype):
        return None
    found = RULES[name](recipe, call)
    return [found] if isinstance(found, Recipe) else found  # type: ignore[no-any-return]
