"""Where kernels run: on a GPU, in Triton's interpreter, or not at all."""

import functools
import warnings
from typing import NamedTuple

import torch
import triton

# Triton decides this when a kernel is defined, so a later change of TRITON_INTERPRET has no effect.
INTERPRETED: bool = triton.knobs.runtime.interpret

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
DEVICE_TYPES = ("cuda", "cpu")


class Device(NamedTuple):
    """All that a plan may depend on, besides its arguments."""

    sm_count: int  # less those that PyTorch's carveout leaves to other streams
    hopper: bool
    shared_memory: int = 227 << 10  # the most bytes for one program
    cooperative: bool = False  # whether a launch can make its programs resident together, as a barrier needs
    amd: bool = False
    lanes: int = 32  # threads in a warp
    tf32: bool = False  # whether the user allows it
    runs_triton: bool = True
    ordinal: int = -1  # of a GPU


# The interpreter takes Hopper's code paths, with few enough programs that persistent loops go round.
INTERPRETER = Device(sm_count=3, hopper=True)
CPU = INTERPRETER._replace(runs_triton=False)


_not_cooperative: set[int] = set()  # ordinals


@functools.cache
def _gpu(ordinal: int, tf32: bool, carveout: int, cooperative: bool) -> Device:
    properties, amd = torch.cuda.get_device_properties(ordinal), torch.version.hip is not None
    return Device(
        sm_count=max(properties.multi_processor_count - carveout, 1),
        hopper=not amd and properties.major == 9,
        shared_memory=64 << 10 if amd else properties.shared_memory_per_multiprocessor - (1 << 10),
        cooperative=cooperative and not amd and not INTERPRETED,
        amd=amd,
        lanes=properties.warp_size if amd else 32,
        tf32=tf32,
        ordinal=ordinal,
    )


def allows_tf32() -> bool:
    """This attribute reflects `torch.set_float32_matmul_precision` as well, and unlike its getter never raises."""
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def describe(device: torch.device) -> Device:
    if device.type != "cuda":
        return INTERPRETER if INTERPRETED else CPU
    carveout = torch._C._get_sm_carveout_experimental() or 0
    return _gpu(device.index, allows_tf32(), carveout, device.index not in _not_cooperative)


def stop_cooperating(device: Device, error: Exception) -> bool:
    """Whether the driver refused a cooperative launch, as it may where processes share a GPU. Later plans have none."""
    if refused := device.cooperative and "cooperative" in str(error).lower():
        _not_cooperative.add(device.ordinal)
        message = f"inductor_ext takes a launch for each Sinkhorn half-step from now on, which is slower: {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
    return refused
