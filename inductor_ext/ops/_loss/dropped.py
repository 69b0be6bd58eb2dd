"""The stand-in for logits that a graph has not computed.

It works on two levels. Below autograd it is a tensor whose memory is filled on first use, so any function gives
eager's values and gradients. Above autograd it has a `Recipe`, from which a loss calls the fused op and goes around it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ... import _private
from .memory import Memory, Pending, laid_out, placed
from .operands import SETTING, Source
from .recipe import IN_PLACE, RULES, Call, Recipe, derived, without_masks
from .reductions import reduced
from .traced import LOST, WATCHERS, TracedLogits, name_of, traced, writes

aten = torch.ops.aten

_FACTORIES = (aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like)
_FACTORIES += (aten.new_empty, aten.new_empty_strided, aten.new_zeros, aten.new_ones, aten.new_full)  # type: ignore[assignment]
_COPIES = ("tolist", "__deepcopy__", "__reduce_ex__")  # These and the next read memory without an op.
_POINTERS = ("numpy", "__array__", "__dlpack__", "data_ptr", "untyped_storage", "storage", "__cuda_array_interface__")
_PROPERTIES = ("shape", "T", "mT", "data")


class DroppedLogits(Tensor):
    layout_: Tensor  # a meta tensor, which says where in the memory it lies
    dense: bool  # whether that is contiguous
    memory: Memory
    source: Source
    recipe: Recipe | None
    edits: int  # of the memory, when the recipe was written

    def __new__(cls, layout: Tensor, memory: Memory, source: Source) -> "DroppedLogits":
        self: DroppedLogits = _private.without_values(cls, layout, source.checksum.device)
        self.layout_, self.memory, self.source, self.recipe, self.edits = layout, memory, source, None, 0
        self.dense = layout.is_contiguous()
        return self

    @property
    def has_values(self) -> bool:
        return self.memory.content.is_computed

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return f"DroppedLogits(shape={list(self.shape)}, dtype={self.dtype}, device={self.device})"

    @torch.compiler.disable
    def as_subclass(self, cls: Any) -> Any:
        """Of a copy, since an op's result that is a stand-in has its class already."""
        return torch.stack([self])[0].as_subclass(cls)

    def valid_recipe(self) -> Recipe | None:
        """An `autograd.Function` makes its result under `no_grad`, and then gives it a gradient of its own."""
        recipe, memory = self.recipe, self.memory
        if recipe is None or self.edits != memory.edits or memory.is_lost or self.source.watched:
            return None
        return recipe if recipe.differentiable == self.requires_grad else None

    def follow(self, recipe: Recipe | None) -> None:
        self.recipe, self.edits = recipe, self.memory.edits

    def values_in_memory(self, written: bool = False) -> Tensor:
        """Outside autograd."""
        if self.memory.is_lost:
            raise RuntimeError(LOST)
        values = self.memory.content.write() if written else self.memory.content.read()
        self.memory.edits += written
        self.source.computed = True
        return placed(values, self.layout_)

    @classmethod
    @_private.only_inlined
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _call(func, name_of(func), args, kwargs or {})

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore
        with _private.without_subclass_overrides():
            return _dispatch(func, args, kwargs or {})


def _stand_ins(tree: Any) -> list[DroppedLogits]:
    return [leaf for leaf in _private.tree_leaves(tree) if isinstance(leaf, DroppedLogits)]


def _deferred(op: Any, logits: DroppedLogits, args: Any, kwargs: Any) -> DroppedLogits:
    """An op whose other tensors are small. They are copied, for they may change before it runs."""
    args, layout = _private.tree_map(lambda it: it.clone() if isinstance(it, Tensor) else it, args), logits.layout_
    if _private.written_arguments(op):

        def edited(values: Tensor) -> Tensor:
            op(placed(values := values.clone(), layout), *args, **kwargs)
            return values

        logits.memory.content = Pending(edited, [logits.memory.content])
        logits.memory.edits += 1
        return logits
    on_meta = _private.tree_map(lambda it: it.to("meta") if isinstance(it, Tensor) else it, args)
    result = op(layout, *on_meta, **{name: value for name, value in kwargs.items() if name != "device"})

    def compute(values: Tensor) -> Tensor:
        with torch.autocast(values.device.type, enabled=False):
            return laid_out(op(placed(values, layout), *args, **kwargs), result)

    return DroppedLogits(result, Memory(Pending(compute, [logits.memory.content])), logits.source)


def _dispatch(op: Any, args: Any, kwargs: Any) -> Any:
    if composite := _private.composite_kernel(op):  # Inference mode leaves these whole.
        return composite(*args, **kwargs)
    if torch.Tag.inplace_view in op.tags:
        raise RuntimeError(f"{op} cannot change the layout of dropped logits in place. Take a view, or {SETTING}")
    first, others = (args[0] if args else None), _stand_ins((args[1:], kwargs))
    if isinstance(first, DroppedLogits) and not others:
        if (op.is_view and op is not aten.view.dtype) or op is _private.UNSAFE_VIEW:
            with torch.inference_mode(first.is_inference()):
                views = op(first.layout_, *args[1:], **kwargs)
                return _private.tree_map(lambda view: DroppedLogits(view, first.memory, first.source), views)
        if op.overloadpacket in _FACTORIES:
            return op(first.layout_, *args[1:], **{**kwargs, "device": kwargs.get("device") or first.device})
        small = all(not isinstance(it, Tensor) or it.numel() == 1 for it in args[1:])
        stays = kwargs.get("device") in (None, first.device) and "out" not in kwargs
        if first.source.deferring and op.overloadpacket in _private.DEFERRABLE and small and stays:
            return _deferred(op, first, args[1:], kwargs)
    # A collective's schema does not say what it writes, and a view of another dtype may be written later.
    written, unknown = _private.written_arguments(op), op.namespace != "aten" or op.is_view
    named = {**{it.name: value for it, value in zip(_private.schema(op).arguments, args, strict=False)}, **kwargs}
    targets = {id(it) for name, value in named.items() if unknown or name in written for it in _stand_ins(value)}
    reals = {id(it): it.values_in_memory(id(it) in targets) for it in _stand_ins((args, kwargs))}
    given = {id(reals[id(it)]): it for it in _stand_ins((args, kwargs))}
    args, kwargs = _private.tree_map(lambda it: reals.get(id(it), it), (args, kwargs))
    return _private.tree_map(lambda it: given.get(id(it), it), op(*args, **kwargs))


def _derive(func: Callable[..., Any], name: str, logits: DroppedLogits, recipe: Recipe, args: Any, kwargs: Any) -> Any:
    source = logits.source
    if name == "__getitem__":
        args = (without_masks(args[0], logits.shape),)
    source.deferring = True
    try:
        result = func(logits, *args, **kwargs)
    finally:
        source.deferring = False
    results = _stand_ins(result)
    if (result is logits and name not in IN_PLACE) or not results or source.why_stale():
        return result
    # DDP passes its outputs through a function that, but for a static graph's first step, need not see their gradient.
    if not torch.is_grad_enabled() and not (name == "clone" and _private.ddp_only_copies()):
        recipe = recipe.detached()
    recipes = derived(recipe, name, Call(func, args, kwargs, result))
    for at, stand_in in enumerate(results):
        stand_in.follow(None if recipes is None else recipes[at])
        if recipes is None and (name in IN_PLACE or stand_in.memory is not logits.memory):
            stand_in.values_in_memory()  # Any use will need them, and later it may be too late.
    return result


def _register_hook(logits: DroppedLogits, hook: Callable[..., Any]) -> None:
    """FSDP2's only marks the start of a backward, which now begins at the fused op."""
    if not _private.is_fsdp_hook(hook):
        return logits.source.watch()
    logits.source.before_backward.append(hook)
    for operand in logits.source.operands.given:
        if operand.requires_grad:
            operand.register_hook(hook)


@torch.compiler.disable
def _call_eagerly(func: Callable[..., Any], name: str, args: Any, kwargs: Any) -> Any:
    with _private.without_subclass_overrides():
        if name in ("mul", "__mul__") and len(args) == 2 and isinstance(args[0], Tensor):
            args = sorted(args, key=lambda it: not isinstance(it, DroppedLogits))
        if name in ("grad", "backward"):
            for logits in _stand_ins((args[1:2] if name == "grad" else (), kwargs.get("inputs"))):
                logits.source.watch()
        if not args or not isinstance(logits := args[0], DroppedLogits):
            return func(*args, **kwargs)
        if name in _COPIES or name in _POINTERS:
            return func(
                logits.values_in_memory(name in _POINTERS).requires_grad_(logits.requires_grad), *args[1:], **kwargs
            )
        if name == "data=":
            raise RuntimeError(f"the data of dropped logits cannot be replaced. Use copy_, or {SETTING}")
        if name == "register_hook":
            _register_hook(logits, args[1])
        elif name in WATCHERS:
            logits.source.watch()
        recipe = None if logits.source.computed or _stand_ins((args[1:], kwargs)) else logits.valid_recipe()
        if recipe is not None and (result := reduced(recipe, logits.dtype, name, args[1:], kwargs)) is not None:
            return result
        if recipe is not None and name in RULES:
            return _derive(func, name, logits, recipe, tuple(args[1:]), kwargs)
        return func(*args, **kwargs)


def _traced(value: Any) -> Any:
    """A stand-in that has no recipe stays, and so does one that is too late, to raise its error in eager."""
    if type(value) in (list, tuple):
        return type(value)([_traced(item) for item in value])
    if not isinstance(value, DroppedLogits) or value.source.expired or (recipe := value.valid_recipe()) is None:
        return value
    return traced(recipe, value.dtype, value.memory, value.dense)


def as_plain(logits: Tensor) -> Tensor:
    """For Dynamo to trace."""
    values = _traced(logits)
    if isinstance(values, DroppedLogits):
        return _call_eagerly(torch.clone, "clone", (values,), {})  # type: ignore[no-any-return]
    return torch.stack([values])[0]


def _is_traced(name: str, kwargs: Any) -> bool:
    """The graph breaks for a hook, and for an edit that later code has to see."""
    if not torch.compiler.is_dynamo_compiling() or name in WATCHERS:
        return False
    return name.startswith("__i") or not writes(name, kwargs)


def _holds_stand_in(values: Sequence[Any]) -> bool:
    return any(_holds_stand_in(it) if type(it) in (list, tuple) else isinstance(it, DroppedLogits) for it in values)


def _call(func: Callable[..., Any], name: str, args: Any, kwargs: Any) -> Any:
    if _is_traced(name, kwargs):
        given, named = _traced(tuple(args)), {key: _traced(value) for key, value in kwargs.items()}
        if not _holds_stand_in([*given, *named.values()]):
            return func(*given, **named)
    return _call_eagerly(func, name, args, kwargs)


def _method(name: str) -> Any:
    inherited = getattr(Tensor, name)

    @_private.only_inlined
    def method(self: DroppedLogits, *args: Any, **kwargs: Any) -> Any:
        if _is_traced(name, kwargs):
            logits = _traced(self)
            if isinstance(logits, TracedLogits):
                return getattr(logits, name)(*_traced(args), **kwargs)
        return _call_eagerly(inherited, name, (self, *args), kwargs)

    return method


def _property(name: str) -> property:
    inherited = getattr(Tensor, name)
    get, put = inherited.__get__, inherited.__set__

    @_private.only_inlined
    def read(self: DroppedLogits) -> Any:
        if torch.compiler.is_dynamo_compiling():
            logits = _traced(self)
            if isinstance(logits, TracedLogits):
                return getattr(logits, name)
        return _call_eagerly(get, name, (self,), {})

    return property(read, put)


# To Dynamo a stand-in is a plain object, whose methods it can follow only if they are written in Python.
_OPERATORS = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul"]
for _name in (
    *(name for name in dir(Tensor) if not name.startswith("_") and callable(getattr(Tensor, name))),
    *(f"__{side}{name}__" for name in _OPERATORS for side in ("", "r", "i") if hasattr(Tensor, f"__{side}{name}__")),
    *(f"__{name}__" for name in ["getitem", "setitem", "len", "neg", "abs", "lt", "le", "gt", "ge", "eq", "ne"]),
):
    if _name not in vars(DroppedLogits):
        setattr(DroppedLogits, _name, _method(_name))
for _name in _PROPERTIES:
    setattr(DroppedLogits, _name, _property(_name))
