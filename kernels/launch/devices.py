"""Where kernels run: on a GPU, in Triton's interpreter, or not at all."""

import contextlib
import functools
import warnings
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy
import torch
import triton
import triton.language as tl

from . import plan as tape

# Triton decides this when a kernel is defined, so a later change of TRITON_INTERPRET has no effect.
INTERPRETED: bool = triton.knobs.runtime.interpret

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
DTYPES_IN_TRITON = dict(zip(DTYPES, (tl.float32, tl.bfloat16, tl.float16), strict=True))
DEVICE_TYPES = ("cuda", "cpu")


@dataclass(frozen=True)
class Hardware:
    """What the launchers need to know of a device."""

    processors: int
    hopper: bool
    memory: int = 80 << 30  # bytes
    cooperative: bool = False  # whether a launch can make its programs resident together, so that they may meet
    amd: bool = False
    lanes: int = 32  # threads in a warp


_compiling: ContextVar[tuple[torch.device, list[Any]]] = ContextVar("compiling")


@contextlib.contextmanager
def compiling_for(device: torch.device) -> Iterator[list[Any]]:
    """Let meta tensors stand for those on `device`. A launch on them only compiles, and adds its kernel to the list."""
    token = _compiling.set((device, []))
    try:
        yield _compiling.get()[1]
    finally:
        _compiling.reset(token)


def actual(device: torch.device) -> torch.device:
    return _compiling.get((device,))[0] if device.type == "meta" else device


def hardware(device: torch.device) -> Hardware:
    return _hardware(actual(device))


@functools.cache
def _hardware(device: torch.device) -> Hardware:
    if device.type != "cuda":
        # The interpreter takes Hopper's code paths, with few enough programs that persistent loops go round.
        return Hardware(processors=3, hopper=True)
    properties = torch.cuda.get_device_properties(device)
    amd = torch.version.hip is not None
    return Hardware(
        processors=properties.multi_processor_count,
        hopper=not amd and properties.major == 9,
        memory=properties.total_memory,
        cooperative=not amd,
        amd=amd,
        lanes=properties.warp_size if amd else 32,
    )


@functools.cache
def _check_interpreter() -> None:
    if triton.__version__.startswith("3.6.") and numpy.lib.NumpyVersion(numpy.__version__) >= "2.4.0":
        raise RuntimeError(f"TRITON_INTERPRET=1 with Triton 3.6 needs numpy<2.4, but numpy is {numpy.__version__}")


def runs_triton(device: torch.device) -> bool:
    return actual(device).type == "cuda" or INTERPRETED


def _hash_callees_first(function: Any) -> None:
    """Triton's key for a kernel covers the constants of just those callees that were hashed before it.

    It would thus depend on the order of first launches, and a later process could miss the cache.
    """
    for callee in map(function.fn.__globals__.get, function.fn.__code__.co_names):
        if callee is not function and isinstance(callee, triton.runtime.jit.JITCallable) and callee.hash is None:
            _hash_callees_first(callee)
    hash(function)


def launch(kernel: Any, programs: int, device: torch.device, *args: object, **options: object) -> None:
    """Run `kernel` on `device`, whichever device is current."""
    if programs == 0:
        return
    if INTERPRETED:
        _check_interpreter()
        # NumPy warns of the infinities and NaNs that masked lanes hold by design.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)
            kernel[(programs,)](*args, **options)
        return
    if kernel.hash is None:
        _hash_callees_first(kernel)
    only_compile = device.type == "meta"
    with torch.cuda.device(actual(device).index):
        compiled = kernel.run(*args, grid=(programs,), warmup=only_compile, enable_fp_fusion=True, **options)
    if only_compile:
        _compiling.get()[1].append(compiled)
    elif (recorder := tape.recording.get()) is not None:
        recorder.launched(compiled, programs, [*args, *map(options.get, kernel.arg_names[len(args) :])])


# Triton's own versions are JIT-aware wrappers that cost microseconds a call on the host.
def ceil_div(n: int, divisor: int) -> int:
    return -(-n // divisor)


def next_power_of_2(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()
