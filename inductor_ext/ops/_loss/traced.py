"""What a stand-in becomes within a compiled function: real logits, which still have its recipe.

A loss on them calls the fused op. If nothing else reads them, their GEMM is dead code, which any backend removes.
"""

from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from ... import _private
from .memory import Memory
from .operands import SETTING
from .recipe import IN_PLACE, RULES, VIEWS, Call, Recipe, derived, without_masks
from .reductions import reduced

LOST = (
    "dropped logits were edited in place through another name, within a compiled function. "
    f"Use the edit's result, or {SETTING}"
)
WATCHERS = ("register_hook", "retain_grad")
_ASSIGNMENTS = tuple(f"__i{name}__" for name in ["add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow"])
_ALIASES = frozenset({*VIEWS, *_private.names_of_views()})


@torch.compiler.assume_constant_result
def name_of(func: Any) -> str:
    """Of a function, a method or a property. Setting the last is its name and "="."""
    name: str = getattr(func, "__name__", "")
    return func.__self__.__name__ + "=" * (name == "__set__") if name in ("__get__", "__set__") else name


@torch.compiler.assume_constant_result
def _binds_a_method(func: Any) -> bool:
    """Dynamo asks for a method that is written in Python as it does for a property."""
    return getattr(func, "__name__", "") == "__get__" and isinstance(func.__self__, FunctionType)


def writes(name: str, kwargs: dict[str, Any]) -> bool:
    """Whether a call edits its first argument."""
    in_place = name.endswith("_") and not name.endswith("__")
    return in_place or name == "__setitem__" or name in _ASSIGNMENTS or bool(kwargs.get("inplace"))


class Copy:
    """The memory of traced logits that are views of each other. It may be a copy of a stand-in's."""

    def __init__(self, original: Memory | None = None, is_exact: bool = True) -> None:
        """Unless its layout `is_exact`, a `reshape` may alias it where the stand-in's would not."""
        self.original, self.is_exact, self.edits = original, is_exact, 0
        self.original_edits = 0 if original is None else original.edits

    def check(self, seen: int) -> None:
        """For a tensor that has `seen` so many of the edits."""
        original = self.original
        if seen != self.edits and not self.is_exact:
            raise RuntimeError(LOST)
        if original is not None and ((original.is_lost and not self.edits) or original.edits != self.original_edits):
            raise RuntimeError(LOST)

    def edit(self) -> None:
        self.edits += 1
        if self.original is not None:
            self.original.is_lost = True


class TracedLogits(Tensor):
    copy: Any = None
    recipe: Any = None
    edits = 0  # of the copy, when the recipe was written
    frame = ""  # in which they were made

    @classmethod
    @_private.only_inlined
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = name_of(func)
        if not _binds_a_method(func):
            return _override(func, name, args, kwargs or {})

        def method(tensor: Tensor, *others: Any, **named: Any) -> Any:
            return getattr(tensor, name)(*others, **named)

        return lambda *others, **named: _override(method, name, (args[0], *others), named)


def _override(func: Any, name: str, args: Any, kwargs: Any) -> Any:
    if name in ("mul", "__mul__") and len(args) == 2 and isinstance(args[0], Tensor):
        args = args if isinstance(args[0], TracedLogits) else args[::-1]
    with _private.without_subclass_overrides():
        if (
            not torch.compiler.is_dynamo_compiling()
            and isinstance(func, _private.OpOverload)
            and not _private.written_arguments(func)
        ):
            with _private.without_dispatch_modes():  # AOTAutograd's check of a graph's first run takes no subclass.
                return func(*args, **kwargs)
        return _call(func, name, args, kwargs)


def _tracked(values: Tensor, copy: Copy, recipe: Recipe | None) -> TracedLogits:
    logits: TracedLogits = values.as_subclass(TracedLogits)
    logits.copy, logits.recipe, logits.edits = copy, recipe, copy.edits
    logits.frame = _private.frame_being_compiled() if recipe is not None else ""
    return logits


def traced(recipe: Recipe, dtype: torch.dtype, original: Memory, is_contiguous: bool) -> TracedLogits:
    if recipe.differentiable:
        recipe.source.copied = True
    with torch.set_grad_enabled(recipe.differentiable):
        return _tracked(
            recipe.values(dtype), Copy(original, is_contiguous and recipe.axis == recipe.x.ndim - 1), recipe
        )


def _valid_recipe(logits: TracedLogits) -> Recipe | None:
    """Logits that have left their graph have been computed, and are better used than computed again."""
    if not torch.compiler.is_dynamo_compiling() or logits.frame != _private.frame_being_compiled():
        return None
    recipe: Recipe | None = logits.recipe
    if recipe is None or logits.edits != logits.copy.edits:
        return None
    usable = not recipe.source.watched and not recipe.source.expired
    return recipe if usable and recipe.differentiable == logits.requires_grad else None


def _call(func: Any, name: str, args: Any, kwargs: Any) -> Any:
    for given in (*args, *kwargs.values()):
        if isinstance(given, TracedLogits) and given.copy is not None:
            given.copy.check(given.edits)
            if given is kwargs.get("out"):
                given.copy.edit()
    if not args or not isinstance(logits := args[0], TracedLogits) or logits.copy is None:
        return func(*args, **kwargs)
    recipe, others, dtype = _valid_recipe(logits), tuple(args[1:]), logits.dtype
    if recipe is not None and name in WATCHERS:
        recipe.source.watch(traced=True)
    if recipe is not None and (result := reduced(recipe, dtype, name, others, kwargs)) is not None:
        return result
    if recipe is not None and name == "__getitem__":  # A mask's count would keep the logits alive.
        others = (without_masks(others[0], logits.shape),)
    result, edited = func(logits, *others, **kwargs), writes(name, kwargs)
    results = list(result) if isinstance(result, tuple | list) else [result]
    if edited:
        logits.copy.edit()
        logits.recipe, logits.edits = None, logits.copy.edits
    if not (name in RULES or name in _ALIASES) or not all(isinstance(it, Tensor) for it in results):
        return result
    recipes = None
    if recipe is not None and name in RULES:
        recipe = recipe if torch.is_grad_enabled() else recipe.detached()
        recipes = derived(recipe, name, Call(func, others, kwargs, result))
    if name in IN_PLACE:
        logits.recipe = None if recipes is None else recipes[0]
        return logits
    copies = [logits.copy if name in _ALIASES and it.dtype == dtype else Copy() for it in results]
    tracked = [_tracked(it, copies[at], None if recipes is None else recipes[at]) for at, it in enumerate(results)]
    return tuple(tracked) if isinstance(result, tuple | list) else tracked[0]
