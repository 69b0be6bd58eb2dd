"""Compile the kernels that a graph will launch, on other threads, while Inductor compiles the graph.

At their first launch they would compile one after another, for seconds. An op's fake implementation therefore asks for
the plan that the real one will run. A wrong guess or a failure costs only that head start: the launch itself then
compiles, or raises.
"""

import contextlib
import logging
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any

import torch
import triton
from torch import Tensor

from . import devices
from .arguments import ALIGNMENT
from .launcher import redescribed
from .plan import Planner, TensorMeta, make_plan

log = logging.getLogger("inductor_ext")

_submit: ContextVar[Callable[..., None] | None] = ContextVar("submit", default=None)


def _hint(size: Any) -> Any:
    return size.node.hint if isinstance(size, torch.SymInt) else size


def _meta_of(fake: Tensor) -> TensorMeta:
    shape, strides = (tuple(map(_hint, sizes)) for sizes in (fake.shape, fake.stride()))
    misalignment = (_hint(fake.storage_offset()) or 0) * fake.dtype.itemsize % ALIGNMENT
    return TensorMeta(shape, strides, fake.dtype, fake.device, misalignment)


def _build_launcher(kernel: Any) -> None:
    """Triton 3.6 compiles a C stub for each signature. This leaves it in the cache, and does not touch the GPU."""
    compiled = redescribed(kernel.result() if hasattr(kernel, "result") else kernel)
    triton.runtime.driver.active.launcher_cls(compiled.src, compiled.metadata)


def _precompile(compilers: ThreadPoolExecutor, *arguments: Any) -> None:
    try:
        with triton.AsyncCompileMode(compilers, ignore_errors=True):
            kernels = make_plan(*arguments).precompile()
        for kernel in dict.fromkeys(kernels):
            compilers.submit(_build_launcher, kernel)
    except Exception:
        log.debug("could not compile a plan ahead of its first run", exc_info=True)


@contextlib.contextmanager
def in_background(threads: int) -> Iterator[None]:
    """Serve `request`. Leaving waits for the kernels, so that no thread outlives the compilation."""
    seen: set[Hashable] = set()

    def submit(*arguments: Hashable) -> None:
        if arguments not in seen:
            seen.add(arguments)
            planner.submit(_precompile, compilers, *arguments)

    with ThreadPoolExecutor(threads, "inductor_ext") as compilers, ThreadPoolExecutor(1, "inductor_ext") as planner:
        token = _submit.set(submit)
        try:
            yield
        finally:
            _submit.reset(token)


def request(planner: Planner, fakes: Sequence[Any], *constants: Any) -> None:
    """Say that `plan_for` will be asked about tensors like these."""
    if (submit := _submit.get()) is not None:
        metas = tuple(None if fake is None else _meta_of(fake) for fake in fakes)
        submit(planner, devices.describe(fakes[0].device), metas, *map(_hint, constants))
