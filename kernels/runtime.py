"""Where kernels run: on a GPU, in Triton's interpreter, or not at all."""

import functools
import warnings
from dataclasses import dataclass
from typing import Any

import numpy
import torch
import triton
import triton.language as tl

from . import tape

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


@functools.cache
def hardware(device: torch.device) -> Hardware:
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
    return device.type == "cuda" or INTERPRETED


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
    else:
        with torch.cuda.device(device):
            compiled = kernel[(programs,)](*args, enable_fp_fusion=True, **options)
            if (recorder := tape.recording.get()) is not None:
                recorder.launched(compiled, programs, [*args, *map(options.get, kernel.arg_names[len(args) :])])


# Triton's own versions are JIT-aware wrappers that cost microseconds a call on the host.
def ceil_div(n: int, divisor: int) -> int:
    return -(-n // divisor)


def next_power_of_2(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()
