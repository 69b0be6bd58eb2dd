"""Every private PyTorch name that the package uses, so that a new release has one file to break.

Importing this loads Dynamo and Inductor, which takes seconds and sets environment variables. `import inductor_ext`
must therefore not reach it.
"""

import contextlib
import copy
import functools
import importlib
import inspect
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from traceback import FrameSummary
from types import CodeType, ModuleType
from typing import Any, TypeVar

import torch
import torch._dynamo.config as dynamo_config
import torch._functorch.config as autograd_config
import torch._inductor.config as inductor_config
from torch import Tensor
from torch._C._autograd import _get_current_graph_task_keep_graph as backward_keeps_graph  # type: ignore[attr-defined]
from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, reset_code, set_code_exec_strategy
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo import convert_frame, eval_frame, package, pgo, symbolic_convert
from torch._dynamo.aot_compile_types import BundledAOTAutogradSerializableCallable
from torch._dynamo.utils import (
    _disable_saved_tensors_hooks_during_tracing,
    counters,
    numpy_method_wrapper,
    numpy_operator_wrapper,
    numpy_to_tensor_wrapper,
)
from torch._dynamo.utils import get_current_node as node_being_traced
from torch._dynamo.variables.builder import SourcelessBuilder
from torch._dynamo.variables.misc import AutogradFunctionVariable
from torch._dynamo.variables.torch import TorchInGraphFunctionVariable
from torch._guards import CompileContext
from torch._inductor.async_compile import get_compile_threads as compile_threads
from torch._inductor.compile_fx import get_cpp_wrapper_config
from torch._inductor.ir import DonatedBuffer, Pointwise
from torch._inductor.lowering import clone, fallback_handler, lowerings, register_lowering
from torch._inductor.pattern_matcher import (
    MULTIPLE,
    CallFunction,
    CallFunctionVarArgs,
    KeywordArg,
    PatternExpr,
    PatternMatcherPass,
    is_match,
    register_graph_pattern,
)
from torch._inductor.runtime.cache_dir_utils import triton_cache_dir
from torch._inductor.utils import fresh_cache
from torch._inductor.virtualized import V
from torch._inductor.virtualized import ops as inductor_ops
from torch._logging._internal import trace_structured
from torch._ops import OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensor, maybe_get_fake_mode
from torch._subclasses.fake_tensor import unset_fake_temporarily as really
from torch.nn.attention import flex_attention as flex
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as without_dispatch_modes
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils._sympy.functions import FloatTrueDiv, FloorDiv, IntTrueDiv, ToFloat

__all__ = [
    "MULTIPLE",
    "CallFunction",
    "CallFunctionVarArgs",
    "FloorDiv",
    "KeywordArg",
    "OpOverload",
    "OpOverloadPacket",
    "PatternExpr",
    "PatternMatcherPass",
    "Pointwise",
    "ToFloat",
    "TorchDispatchMode",
    "backward_keeps_graph",
    "compile_threads",
    "counters",
    "fresh_cache",
    "inductor_ops",
    "is_match",
    "lowerings",
    "node_being_traced",
    "really",
    "register_graph_pattern",
    "register_lowering",
    "tree_leaves",
    "tree_map",
    "without_dispatch_modes",
]

aten = torch.ops.aten
F = TypeVar("F", bound=Callable[..., Any])

TRUE_DIVISIONS = (FloatTrueDiv, IntTrueDiv)  # in the sympy expression of a symbolic number

# Targets in Dynamo's graphs.
SET_GRAD_ENABLED = torch._C._set_grad_enabled
ENTER_AUTOCAST = torch.amp.autocast_mode._enter_autocast
EXIT_AUTOCAST = torch.amp.autocast_mode._exit_autocast
ENTER_INFERENCE_MODE = torch.autograd.grad_mode._enter_inference_mode
EXIT_INFERENCE_MODE = torch.autograd.grad_mode._exit_inference_mode
GET_DATA = torch._C._autograd._get_data_attr  # type: ignore[attr-defined]
CHECKPOINT = torch.ops.higher_order.tag_activation_checkpoint
CHOOSE_ATTENTION = torch.nn.attention._sdpa_kernel
ASSERT_ON_DEVICE = aten._assert_async.msg
ASSERTIONS = (torch._check, torch._assert, torch._assert_async, aten._assert_scalar.default, ASSERT_ON_DEVICE)
LOG_USAGE = torch._C._log_api_usage_once  # Making a module calls it, as does a slice of a `ModuleList`.
# Where PyTorch's own functions live. None of them hides an `autograd.Function` or a hook.
FUNCTION_MODULES = frozenset(
    {"torch", "torch.functional", "torch.nn.functional", "torch._tensor", "_operator"}
    | {"torch._C._nn", "torch._C._linalg", "torch._C._special"}
)

CHECKPOINT_CONTEXTS = "_checkpoint_context_fn"  # key in the `meta` of a selective checkpoint's module

# Targets in ATen traces.
TO_COPY = aten._to_copy.default
UNSAFE_VIEW = aten._unsafe_view.default
LOG_SOFTMAX = aten._log_softmax.default
SOFTMAX = aten._softmax.default
PRELU = aten._prelu_kernel.default
EUCLIDEAN_DIST, CDIST = aten._euclidean_dist.default, aten._cdist_forward.default
# Dynamo's targets for NumPy's functions, methods and operators, which it runs as PyTorch's.
NUMPY_WRAPPERS = numpy_to_tensor_wrapper, numpy_method_wrapper, numpy_operator_wrapper
GROUPED_MM = aten._grouped_mm.default
# What the casts, scalings and selections of dropped logits come to below autograd.
DEFERRABLE = (aten._to_copy, aten._log_softmax, aten.clone, aten.index, aten.tanh)
DEFERRABLE += (aten.mul, aten.mul_, aten.div, aten.div_)  # type: ignore[assignment]


# What a call of `vmap` leaves in a graph, and how each changes the number of those that are open.
_VMAP = {"_vmap_increment_nesting": 1, "_vmap_decrement_nesting": -1, "lazy_load_decompositions": 0}
_BATCHING = ("_add_batch_dim", "_remove_batch_dim")


def _functorch_name(target: object) -> str | None:
    return getattr(target, "__name__", "") if "functorch" in (getattr(target, "__module__", None) or "") else None


def vmap_nesting(target: object) -> int | None:
    return _VMAP.get(_functorch_name(target) or "")


def differentiates_inside(target: object) -> bool:
    """Whether a Dynamo target belongs to a `torch.func` derivative, forward-mode AD or a backward within the graph."""
    if target is torch.autograd.grad or "dual_level" in getattr(target, "__name__", ""):
        return True
    return _functorch_name(target) not in (None, *_VMAP, *_BATCHING)


def in_dual_level() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def unbatched(value: Tensor) -> Tensor:
    """What lies behind a tensor under `vmap`; any other as it is."""
    while torch._C._functorch.is_batchedtensor(value):
        value = torch._C._functorch.get_unwrapped(value)
    return value


def schema(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


@functools.cache
def written_arguments(op: OpOverload) -> frozenset[str]:
    """Also covers batch norm, whose schema does not admit to updating its running statistics."""
    info = torch._C._SchemaInfo(op._schema)  # type: ignore[attr-defined]
    return frozenset(argument.name for argument in op._schema.arguments if info.is_mutable(argument.name))


def is_plain(value: Tensor) -> bool:
    """Whether an example value stands for an ordinary dense tensor."""
    wrapped = torch._C._functorch.is_functorch_wrapped_tensor(value)
    return type(value) is FakeTensor and value.layout == torch.strided and not value.is_nested and not wrapped


def is_fake(value: Tensor) -> bool:
    return isinstance(value, FakeTensor)


def without_values(kind: type[Tensor], like: Tensor, device: torch.device) -> Any:
    """An instance of a tensor subclass, with a layout, dtype and device and no memory."""
    layout = like.shape, like.stride(), like.storage_offset()
    return Tensor._make_wrapper_subclass(kind, *layout, dtype=like.dtype, device=device)


assert_of_sizes = torch._check
without_subclass_overrides = torch._C.DisableTorchFunctionSubclass


def names_of_views() -> set[str]:
    """The ATen ops, and so the functions and methods, whose result may share its argument's memory."""
    schemas = (it for it in torch._C._jit_get_all_schemas() if it.name.startswith("aten::") and it.returns)
    return {it.name.removeprefix("aten::") for it in schemas if it.returns[0].alias_info and not it.is_mutable}


def version_of(value: Tensor) -> int:
    return 0 if value.is_inference() else value._version


def _locals_of(function: Callable[..., Any]) -> dict[str, Any] | None:
    """Of its innermost call that is under way."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not function.__code__:
        frame = frame.f_back
    return None if frame is None else dict(frame.f_locals)


def ddp_only_copies() -> bool:
    """Whether the caller is the function that DDP passes its outputs through, and its backward will do nothing."""
    sink = _locals_of(torch.nn.parallel.distributed._DDPSink.forward)
    return sink is not None and not sink["ddp_weakref"]().static_graph


def feeds_a_later_split() -> bool:
    """Whether DDP has cut the graph that is being compiled from a larger one, and another part follows."""
    splitter = sys.modules.get("torch._dynamo.backends.distributed")
    running = None if splitter is None else _locals_of(splitter.SubmodCompiler.run_node)
    return running is not None and any(it.op == "call_module" and it > running["n"] for it in running["n"].graph.nodes)


@functools.cache
def take_for_tensors(kinds: tuple[type, ...], convert: Callable[[Any], Tensor]) -> None:
    """Have Dynamo give such arguments to an `autograd.Function`, and to `torch.is_tensor`, as plain tensors.

    It takes a subclass that it cannot flatten for no tensor, and would then ignore the function's backward.
    """

    def converted(tx: Any, given: Any) -> Any:
        try:
            kind = given.python_type()
        except NotImplementedError:
            return given
        return SourcelessBuilder.create(tx, convert).call_function(tx, [given], {}) if kind in kinds else given

    def call_apply(self: Any, tx: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return apply(
            self, tx, [converted(tx, it) for it in args], {key: converted(tx, it) for key, it in kwargs.items()}
        )

    handlers: Any = TorchInGraphFunctionVariable._get_handlers()
    apply, is_tensor = AutogradFunctionVariable.call_apply, handlers[torch.is_tensor]
    AutogradFunctionVariable.call_apply = call_apply  # type: ignore[method-assign,assignment]
    handlers[torch.is_tensor] = lambda self, tx, arg: is_tensor(self, tx, converted(tx, arg))


@torch.compiler.assume_constant_result
def frame_being_compiled() -> str:
    return str(CompileContext.current_compile_id())


def only_inlined(function: F) -> F:
    """Dynamo follows it from a function that it compiles, and never compiles it, or what it calls, on its own."""
    set_code_exec_strategy(function.__code__, _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP))
    return function


def is_fsdp_hook(hook: Callable[..., Any]) -> bool:
    """FSDP2 puts one on each output, to learn that the backward begins. It does not read the gradient."""
    return getattr(hook, "__module__", "").startswith("torch.distributed.fsdp._fully_shard.")


def is_dtensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def local_part(value: Any) -> Tensor:
    """What this rank holds of a DTensor; any other tensor as it is."""
    return value._local_tensor if is_dtensor(value) else value  # type: ignore[no-any-return]


def dtensor_method(node: torch.fx.Node) -> tuple[str, list[Any], dict[str, Any]]:
    """The name and arguments of a call on a DTensor. For some, PyTorch 2.11 puts a closure in the graph."""
    if isinstance(node.target, str):
        return node.target, list(node.args[1:]), dict(node.kwargs)
    if getattr(node.target, "__name__", "") not in ("prim_redistribute", "prim_to_local"):
        return "", [], {}
    held = inspect.getclosurevars(node.target).nonlocals
    return node.target.__name__.removeprefix("prim_"), held["args_as_value"], held["kwargs_as_value"]


def known_contiguous(value: Tensor) -> bool:
    """Adds no guard, and is safe on data-dependent sizes."""
    with faking(value):
        return torch._prims_common.is_contiguous_or_false(value)


def expression_of(number: object) -> Any:
    """The sympy expression of a symbolic number, or None for anything else."""
    return number.node.expr if isinstance(number, torch.SymInt | torch.SymFloat) else None


def constant_value(number: Any) -> int | float | None:
    """A number that is not symbolic, or no longer: a guard may have fixed it."""
    if isinstance(number, int | float):
        return number
    if not number.node.expr.is_number:
        return None
    return number.node.pytype(number.node.expr)  # type: ignore[no-any-return]


def was_ever_written(value: Tensor) -> bool:
    return value.is_inference() or value._version > 0


@contextlib.contextmanager
def faking(example: Tensor) -> Iterator[None]:
    """Run ops on Dynamo's example values without leaving guards or new symbols behind.

    Nor do they save tensors with a checkpoint that is open around the compiled call, which would count them.
    """
    mode = maybe_get_fake_mode(example)
    assert mode is not None and mode.shape_env is not None
    shapes = mode.shape_env
    with (
        mode,
        enable_python_dispatcher(),
        shapes.suppress_guards(),
        shapes.ignore_fresh_unbacked_symbols(),
        _disable_saved_tensors_hooks_during_tracing(),
    ):
        yield


def graph_break_of(module: torch.fx.GraphModule | None) -> list[FrameSummary]:
    """The user's frames, outermost first, if a break ends this graph."""
    reason: Any = getattr(module, "compile_subgraph_reason", None)
    return list(reason.user_stack) if reason is not None and reason.graph_break else []


def cause_of_break(module: torch.fx.GraphModule | None) -> str:
    """Dynamo's words, if a break ends this graph."""
    return str(module.compile_subgraph_reason.reason) if graph_break_of(module) else ""  # type: ignore[union-attr]


def real_input(placeholder: torch.fx.Node) -> Any:
    """The tensor that the graph is being compiled for, if Dynamo still has it."""
    return getattr(placeholder.meta.get("grapharg"), "example", None)


def history_of(placeholder: torch.fx.Node) -> Any:
    return getattr(real_input(placeholder), "grad_fn", None)


def restricts_attention(choice: Any = None) -> bool:
    """Whether the kernels are restricted now, or after a `CHOOSE_ATTENTION` node. cuDNN's alone does not count."""
    if choice is None:
        names = {backend.name for backend in torch.nn.attention._cur_sdpa_kernel_backends()}
    else:
        names = {backend.args[0] for backend in choice.args[0]}
    return not names >= {"FLASH_ATTENTION", "EFFICIENT_ATTENTION", "MATH"} or bool(choice and choice.args[1])


def lowered_copy(x: Any, realize: bool) -> Any:
    """Inductor inlines even a realized buffer if it reads no tensor, unless it is told not to."""
    copied = clone(x)
    if realize:
        buffer: Any = V.graph.get_buffer(copied.realize())
        buffer._force_realize = True
    return copied


def node_being_lowered() -> Any:
    return V.graph.current_node


def lowered_call(op: OpOverload, *arguments: Any) -> Any:
    """The op as an opaque kernel."""
    return fallback_handler(op, add_to_fallback_set=False)(*arguments)


def is_donated(lowered: Any) -> bool:
    """Whether it is an input of a backward that nothing else holds."""
    return isinstance(getattr(lowered.data, "data", None), DonatedBuffer)


def forbid_reuse(lowered: Any) -> None:
    V.graph.never_reuse_buffers.add(lowered.get_name())


@functools.cache
def _spare_flex_a_guard() -> None:
    """Its lowering guards on fewer than 128 queries, for a decoding kernel, even if that is ruled out already."""
    lowering: Any = importlib.import_module("torch._inductor.kernel.flex.flex_attention")
    decodes = lowering._use_flex_decoding
    lowering._use_flex_decoding = lambda query, indices, value, options, gqa: (
        not options.get("FORCE_USE_FLEX_ATTENTION") and decodes(query, indices, value, options, gqa)
    )


Mod = tuple[Callable[..., Tensor], Sequence[Tensor]]  # a function, and its last arguments


def flex_attention(
    tensors: Sequence[Tensor], score: Mod, mask: Mod, lists: Sequence[Any], block: int, scale: float, tiles: Any
) -> Tensor:
    """The public function needs Dynamo to find what its mods read, and so cannot be called behind it."""
    _spare_flex_a_guard()
    query, key, value = tensors
    lengths: Any = query.shape[-2], key.shape[-2]
    blocks = flex.BlockMask(lengths, *lists, BLOCK_SIZE=(block, block), mask_mod=mask[0])  # type: ignore[misc]
    chosen: Any = {"FORCE_USE_FLEX_ATTENTION": True, "FLOAT32_PRECISION": "'ieee'", **tiles}
    options = flex._apply_kernel_options(query, key, value, False, chosen)
    arguments: Any = score[0], blocks.as_tuple(), scale, options, tuple(score[1]), tuple(mask[1])
    return torch.ops.higher_order.flex_attention(query, key, value, *arguments)[0]  # type: ignore[no-any-return]


_StockInductor: Any = torch._TorchCompileInductorWrapper


class _StandsIn(type):
    def __instancecheck__(cls, instance: object) -> bool:
        """PyTorch tests for its class by the name that this one takes over."""
        return isinstance(instance, _StockInductor)


class _Redirected(_StockInductor, metaclass=_StandsIn):  # type: ignore[misc]
    """Takes `torch.compile`'s arguments as stock's class does, and hands the graphs to another backend."""

    current: Any = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.backend = _Redirected.current

    def __eq__(self, other: Any) -> bool:
        return type(other) is _Redirected and self.backend == other.backend and super().__eq__(other)

    def __call__(self, graph: Any, inputs: Any, *, config_patches: Mapping[str, Any] | None = None) -> Any:
        options = {**self.config, **(config_patches or {})}
        return self.backend(graph, inputs, options=options, name=getattr(self, "name", None))

    def reset(self) -> None:
        self.backend.reset()


def replace_inductor(backend: Callable[..., Any] | None) -> None:
    """`torch.compile` looks its class up at each call, so this also reaches those who imported the function by name."""
    _Redirected.current = backend
    torch._TorchCompileInductorWrapper = _StockInductor if backend is None else _Redirected  # type: ignore[misc]


def stock_inductor(mode: str | None, options: Mapping[str, Any] | None, name: str | None) -> Any:
    """What `torch.compile` builds for `backend="inductor"`. Releases that pass a `name` also accept one here."""
    inductor: Any = _StockInductor(mode, dict(options or {}), None, *([name] if name else []))
    if inductor.config.get("cpp_wrapper"):
        # Inductor keeps the options for a backward that it compiles later, but not the settings that this one implies.
        # On a GPU that backward then fails for want of its kernels' binaries.
        with inductor_config.patch(inductor.config):
            inductor.config |= get_cpp_wrapper_config()
    return inductor


def composite_kernel(op: Any) -> Callable[..., Any] | None:
    """The C++ that computes an op from others, if it has such."""
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    has = op.namespace == "aten" and torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)
    return functools.partial(op._op_dk, key) if has else None


def uses_cuda_graphs(inductor: Any) -> bool:
    return bool(inductor.config.get("triton.cudagraphs", inductor_config.triton.cudagraphs))


def salt_caches(inductor: Any, salt: str) -> None:
    """Make `salt` part of the keys of Inductor's and AOTAutograd's caches, for this one compiler."""
    setting = "unsafe_marked_cacheable_functions"
    inductor.config[setting] = {**inductor.config.get(setting, getattr(inductor_config, setting)), "inductor_ext": salt}


def may_be_restored() -> bool:
    """Whether what AOTAutograd returns may be saved, and later be loaded without the backend, as by `aot_compile`."""
    return bool(dynamo_config.caching_precompile or autograd_config.bundled_autograd_cache)


def restorable(compiled: Any) -> Any:
    """In the form that `aot_compile` asks of a backend."""
    return BundledAOTAutogradSerializableCallable(compiled) if autograd_config.force_autograd_cache else compiled


@functools.cache
def _whole_source(module: ModuleType) -> package.InlinedSource:
    lines = 1, sys.maxsize
    return package.InlinedSource(module.__name__, *lines, package._hash_sourcelines(module, *lines), content="")


def depend_on_sources(prefixes: tuple[str, ...]) -> None:
    """Have the precompile cache drop what Dynamo is compiling once a loaded module with such a name changes."""
    precompiled = getattr(getattr(symbolic_convert.tls, "current_tx", None), "package", None)
    if precompiled is not None:
        modules = [module for name, module in list(sys.modules.items()) if name.startswith(prefixes)]
        precompiled._source_info.inlined_sources.update(map(_whole_source, modules))


def settle_triton_cache(gpu: torch.device) -> None:
    """Inductor moves Triton's cache into its own when it compiles a kernel, but not when its caches hit.

    A warm start would then look for this package's kernels in another folder than the cold start left them in.
    """
    os.environ.setdefault("TRITON_CACHE_DIR", triton_cache_dir(gpu.index))


def trace_artifact(name: str, encoding: str, content: Callable[[], str]) -> None:
    """Add to the structured log of `TORCH_TRACE`. Without one, `content` is not called."""
    trace_structured("artifact", lambda: {"name": name, "encoding": encoding}, payload_fn=content)


def uncompiled(fn: Callable[..., Any]) -> Callable[..., Any]:
    return fn._orig_mod if isinstance(fn, eval_frame.OptimizedModule) else fn


@contextlib.contextmanager
def disposable_compilation() -> Iterator[None]:
    """Compile without using up the recompile limit, or turning shapes dynamic, for later `torch.compile` calls."""
    fresh: list[CodeType] = []

    def note(code: CodeType, new_code: CodeType) -> None:
        if not eval_frame._debug_get_cache_entry_list(code):
            fresh.append(code)

    seen_shapes = pgo._CODE_STATE
    pgo._CODE_STATE = copy.deepcopy(seen_shapes)
    limit = dynamo_config.accumulated_recompile_limit
    try:
        with convert_frame.register_bytecode_hook(note), dynamo_config.patch(recompile_limit=limit):
            yield
    finally:
        pgo._CODE_STATE = seen_shapes
        for code in fresh:
            reset_code(code)
