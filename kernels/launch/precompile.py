"""Compile the kernels that a graph will launch, on other threads, while Inductor compiles the graph.

At their first launch they would compile one after another, for seconds. An op's fake implementation therefore hands
over its arguments, and the real one runs on meta tensors of the same layouts, with each launch only compiling. A wrong
guess or a failure costs only that head start: the launch itself then compiles, or raises.
"""

import contextlib
import logging
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from . import devices

log = logging.getLogger("inductor_ext")


class _Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    def at(self, address: int) -> Tensor:
        """A meta tensor's address is its offset."""
        start = address // self.dtype.itemsize + self.offset
        return torch.empty(1 << 50, dtype=self.dtype, device="meta").as_strided(self.shape, self.strides, start)


def _hint(size: Any) -> Any:
    return size.node.hint if isinstance(size, torch.SymInt) else size


def _described(argument: Any) -> Any:
    if isinstance(argument, list):
        return tuple(map(_described, argument))
    if not isinstance(argument, Tensor):
        return _hint(argument)
    shape, strides = (tuple(map(_hint, sizes)) for sizes in (argument.shape, argument.stride()))
    return _Layout(shape, strides, _hint(argument.storage_offset()), argument.dtype)


def _placed(described: Any, address: int) -> Any:
    if isinstance(described, _Layout):
        return described.at(address)
    return [_placed(part, address) for part in described] if isinstance(described, tuple) else described


def _build_launcher(kernel: Any) -> None:
    """Triton compiles a C stub for each signature. This leaves it in the cache, and does not touch the GPU."""
    compiled = kernel.result() if hasattr(kernel, "result") else kernel
    triton.runtime.driver.active.launcher_cls(compiled.src, compiled.metadata)


class _Stage:
    def __init__(self, planner: ThreadPoolExecutor, compilers: ThreadPoolExecutor) -> None:
        self._planner, self._compilers = planner, compilers
        self._seen: set[Hashable] = set()

    def request(self, run: Callable[..., Any], arguments: tuple[Any, ...], device: torch.device) -> None:
        if (key := (run, arguments, device)) not in self._seen:
            self._seen.add(key)
            self._planner.submit(self._rehearse, *key)

    def _rehearse(self, run: Callable[..., Any], arguments: tuple[Any, ...], device: torch.device) -> None:
        try:
            asynchronously = triton.AsyncCompileMode(self._compilers, ignore_errors=True)
            with devices.compiling_for(device) as kernels, asynchronously:
                for step in (1, -1):  # Which of two weights lies first in memory decides a kernel's variant.
                    run(*(_placed(given, (64 + step * at) << 20) for at, given in enumerate(arguments)))
            for kernel in dict.fromkeys(kernels):
                self._compilers.submit(_build_launcher, kernel)
        except Exception:
            log.debug("could not compile %s ahead of its first call", run.__qualname__, exc_info=True)


_stage: ContextVar[_Stage | None] = ContextVar("stage", default=None)


@contextlib.contextmanager
def listening(threads: int) -> Iterator[None]:
    """Serve `request`. Leaving waits for the kernels, so that no thread outlives the compilation."""
    with ThreadPoolExecutor(threads, "inductor_ext") as compilers, ThreadPoolExecutor(1, "inductor_ext") as planner:
        token = _stage.set(_Stage(planner, compilers))
        try:
            yield
        finally:
            _stage.reset(token)


def request(run: Callable[..., Any], arguments: Sequence[Any]) -> None:
    """Say that `run` will be called with tensors like these fake ones, of which the first argument is one."""
    if (stage := _stage.get()) is not None and devices.runs_triton(device := arguments[0].device):
        stage.request(run, tuple(map(_described, arguments)), device)
