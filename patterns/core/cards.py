"""The GPU that costs are estimated for. Nothing is timed while compiling, so a verdict can be repeated."""

from typing import Literal, NamedTuple

import torch

from ...kernels.launch import devices
from ...kernels.launch.devices import Device
from . import profiles
from .profiles import Identity, Profile


class Properties(NamedTuple):
    name: str
    capability: tuple[int, int]  # (0, 0) for AMD
    sm_count: int
    clock: float  # Hz
    bandwidth: float  # bytes a second, by the data sheet
    memory: int  # GiB
    shared_memory: int  # KiB for one program

    @property
    def identity(self) -> Identity:
        return Identity(self.name, self.sm_count)


class Card(NamedTuple):
    name: str
    device: Device
    memory: int  # bytes
    profile: Profile
    origin: Literal["shipped", "calibrated", "derived"]  # of the profile


NAMED = {
    "h100": Properties("NVIDIA H100 80GB HBM3", (9, 0), 132, 1.98e9, 3.35e12, 79, 227),
    "h200": Properties("NVIDIA H200", (9, 0), 132, 1.98e9, 4.8e12, 139, 227),
    "a100": Properties("NVIDIA A100-SXM4-80GB", (8, 0), 108, 1.41e9, 2.04e12, 79, 163),
    "l40s": Properties("NVIDIA L40S", (8, 9), 142, 2.52e9, 0.864e12, 44, 99),
    "rtx4090": Properties("NVIDIA GeForce RTX 4090", (8, 9), 128, 2.52e9, 1.01e12, 23, 99),
    "rtx5090": Properties("NVIDIA GeForce RTX 5090", (12, 0), 170, 2.41e9, 1.79e12, 31, 99),
    "b200": Properties("NVIDIA B200", (10, 0), 148, 1.965e9, 7.7e12, 178, 227),
}
H100 = Profile(2.98e12, 682e12, 292e12, 51.8e12, 645e12, 63e12, 24.8e12)
H200 = H100._replace(bandwidth=4.19e12, half=650e12, fused_half=642e12)
SHIPPED = {NAMED["h100"].identity: H100, NAMED["h200"].identity: H200}

# By major version: the 16-bit FLOPs of an SM in a cycle, with fp32 sums, and the share of cuBLAS's rate that is assumed
# for this package's GEMMs. Where cards differ, the lowest is taken: an H20 has a quarter of an H100's.
_TENSOR_CORES = {8: (512, 0.85), 9: (1024, 0.9), 10: (8192, 0.5), 12: (512, 0.85)}
_A100, _UNKNOWN = (2048, 0.85), (512, 0.3)


def derived(properties: Properties) -> Profile:
    """Slow GEMMs and fast memory leave a rewrite the least to gain, so that is the side on which this errs."""
    major, cycles = properties.capability[0], properties.sm_count * properties.clock
    flops, share = _A100 if properties.capability == (8, 0) else _TENSOR_CORES.get(major, _UNKNOWN)
    half, fp32 = 0.7 * flops * cycles, 0.7 * 128 * cycles
    tf32 = half / 2 if major >= 8 else fp32
    return Profile(0.95 * properties.bandwidth, half, tf32, fp32, half * share, tf32 / 4, fp32 / 3)


def properties_of(device: torch.device) -> Properties:
    """A driver may not know a clock. That is then taken to be slow, or the memory's to be fast."""
    given, described = torch.cuda.get_device_properties(device), devices.describe(device)
    return Properties(
        given.name,
        (0, 0) if described.amd else (given.major, given.minor),
        given.multi_processor_count,
        given.clock_rate * 1e3 or 1e9,
        given.memory_clock_rate * 1e3 * given.memory_bus_width / 4 or 8e12,
        given.total_memory >> 30,
        described.shared_memory >> 10,
    )


def _card(properties: Properties, device: Device, calibrated: Profile | None) -> Card:
    shipped = SHIPPED.get(properties.identity)
    profile, share = calibrated or shipped or derived(properties), device.sm_count / properties.sm_count
    profile = Profile(profile.bandwidth, *(rate * share for rate in profile[1:]))
    origin: Literal["shipped", "calibrated", "derived"] = (
        "calibrated" if calibrated else "shipped" if shipped else "derived"
    )
    return Card(properties.name, device._replace(runs_triton=True), properties.memory << 30, profile, origin)


def named(name: str) -> Card:
    """The same on every machine."""
    properties = NAMED[name]
    hopper, shared = properties.capability[0] == 9, properties.shared_memory << 10
    return _card(properties, Device(properties.sm_count, hopper, shared, True, tf32=devices.allows_tf32()), None)


def present(device: torch.device, calibrated: bool = True) -> Card:
    properties = properties_of(device)
    return _card(properties, devices.describe(device), profiles.stored(properties.identity) if calibrated else None)
