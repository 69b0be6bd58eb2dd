"""Where kernels run: on a GPU, in Triton's interpreter, or not at all."""

import functools
from typing import NamedTuple

import torch
import triton

# Triton decides this when a kernel is defined, so a later change of TRITON_INTERPRET has no effect.
INTERPRETED: bool = triton.knobs.runtime.interpret

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
DEVICE_TYPES = ("cuda", "cpu")


class Device(NamedTuple):
    """All that a plan may depend on, besides its arguments."""

    sm_count: int
    hopper: bool
    memory: int = 80 << 30  # bytes
    cooperative: bool = False  # whether a launch can make its programs resident together, as a barrier needs
    amd: bool = False
    lanes: int = 32  # threads in a warp
    tf32: bool = False  # whether the user allows it
    runs_triton: bool = True
    ordinal: int = -1  # of a GPU


# The interpreter takes Hopper's code paths, with few enough programs that persistent loops go round.
INTERPRETER = Device(sm_count=3, hopper=True)
CPU = INTERPRETER._replace(runs_triton=False)


@functools.cache
def _gpu(ordinal: int, tf32: bool) -> Device:
    properties, amd = torch.cuda.get_device_properties(ordinal), torch.version.hip is not None
    return Device(
        sm_count=properties.multi_processor_count,
        hopper=not amd and properties.major == 9,
        memory=properties.total_memory,
        cooperative=not amd and not INTERPRETED,
        amd=amd,
        lanes=properties.warp_size if amd else 32,
        tf32=tf32,
        ordinal=ordinal,
    )


def describe(device: torch.device) -> Device:
    if device.type != "cuda":
        return INTERPRETER if INTERPRETED else CPU
    # This attribute reflects `torch.set_float32_matmul_precision` as well, and unlike its getter never raises.
    return _gpu(device.index, torch.backends.cuda.matmul.fp32_precision == "tf32")
