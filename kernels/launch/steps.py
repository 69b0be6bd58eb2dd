"""The two kinds of step in a plan: a Triton launch, and a call of PyTorch."""

import functools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy
import triton
from torch import Tensor

from . import devices
from .arguments import Binder, as_address, as_it_is, as_view, binder
from .launcher import encoded, redescribed


@dataclass(frozen=True, eq=False)
class Call:
    """The function writes its results to some of its arguments."""

    function: Callable[..., object]
    arguments: tuple[Any, ...]

    @functools.cached_property
    def _bind(self) -> Binder:
        return binder(self.arguments, as_view)

    def bound(self, buffers: Sequence[Tensor]) -> Callable[[], object]:
        return functools.partial(self.function, *self._bind(buffers))


def _hash_callees_first(function: Any) -> None:
    """Triton's key for a kernel covers the constants of just those callees that were hashed before it.

    It would thus depend on the order of first launches, and a later process could miss the cache.
    """
    for callee in map(function.fn.__globals__.get, function.fn.__code__.co_names):
        if callee is not function and isinstance(callee, triton.runtime.jit.JITCallable) and callee.hash is None:
            _hash_callees_first(callee)
    hash(function)


def _interpret(kernel: Any, programs: int, *arguments: Any) -> None:
    if triton.__version__.startswith("3.6.") and numpy.lib.NumpyVersion(numpy.__version__) >= "2.4.0":
        raise RuntimeError(f"TRITON_INTERPRET=1 with Triton 3.6 needs numpy<2.4, but numpy is {numpy.__version__}")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # of the infinities and NaNs that masked lanes hold by design
        kernel[(programs,)](*arguments)


@dataclass(frozen=True, eq=False)
class Launch:
    kernel: Any
    programs: int
    arguments: tuple[Any, ...]  # all, in the order of the kernel's parameters
    options: dict[str, Any]  # the compiler's, such as `num_warps`
    cluster: int = 1  # programs

    @property
    def named(self) -> dict[str, Any]:
        return dict(zip(self.kernel.arg_names, self.arguments, strict=True))

    def compile(self, **changes: Any) -> Any:
        """For the current GPU. Triton remembers the result."""
        if self.kernel.hash is None:
            _hash_callees_first(self.kernel)
        arguments = binder(self.arguments, as_it_is)(())
        options = {"enable_fp_fusion": True} | self.options | changes
        return self.kernel.warmup(*arguments, grid=(self.programs,), **options)

    def _load(self, compiled: Any) -> tuple[Callable[..., None], Binder]:
        try:
            launch = redescribed(compiled, self.cluster)[self.programs // self.cluster, 1, 1]
        except triton.OutOfResources:  # A user's formula may need shared memory. Fewer stages give the same bits.
            if compiled.metadata.num_stages == 1:
                raise
            return self._load(self.compile(num_stages=compiled.metadata.num_stages - 1))
        bind = binder(self.arguments, as_address)
        return launch, lambda buffers: encoded(compiled, bind(buffers))

    @functools.cached_property
    def _launcher(self) -> tuple[Callable[..., None], Binder]:
        """A compiled kernel is called without Triton's look at every argument, which takes longer than a launch."""
        if devices.INTERPRETED:
            return functools.partial(_interpret, self.kernel, self.programs), binder(self.arguments, as_view)
        return self._load(self.compile())

    def bound(self, buffers: Sequence[Tensor]) -> Callable[[], object]:
        """On a GPU it holds addresses, and no tensors."""
        launch, bind = self._launcher
        return functools.partial(launch, *bind(buffers))
