"""When a fused Sinkhorn loop is faster than stock Inductor's. The constants were measured on an H200."""

import math
from typing import Any, NamedTuple

from ...kernels.launch.devices import Device
from ...kernels.sinkhorn.large.plan import WIDEST, is_better_transposed
from ...kernels.sinkhorn.spec import Spec, fits_on_chip
from ...kernels.sizes import ceil_div, next_power_of_2
from ..core.graph import size_hint
from ..core.region import Region


class Times(NamedTuple):
    forward: float
    training: float


# Half-steps from which stock's launches take the host longer than the op does.
STEPS_IF_SMALL, STEPS_OF_VECTORS, STEPS_OF_A_MATRIX = Times(10, 10), Times(16, 24), Times(24, 32)
HOST_US = Times(600, 3000)  # A loop that keeps the GPU busy for longer than this hides the host's time.
STOCK_LAUNCHES_US = Times(4, 9)  # for a half-step, however small
BARRIER_US = Times(2.5, 5)  # the same, for the kernel for large matrices

# In picoseconds an entry. Stock's are the least seen for each form.
STOCK_LOG, STOCK_LINEAR, STOCK_VECTORS = Times(2.6, 6.3), Times(1.6, 4.5), Times(1.0, 2.5)
SMALL_ENDS, SMALL_STEP, SMALL_STEP_ACROSS_WARPS = Times(2.5, 9), Times(0.15, 0.7), Times(0.45, 1.9)
LARGE_ENDS_LOG, LARGE_ENDS_LINEAR, LARGE_ENDS_VECTORS = Times(8, 24), Times(4, 12), Times(0, 2.5)
LARGE_STEP, LARGE_STEP_CARRIED = Times(0.48, 1.05), Times(0.85, 1.8)


def _stock_step_ps(spec: Spec) -> Times:
    return STOCK_VECTORS if not spec.matrix else STOCK_LOG if spec.log else STOCK_LINEAR


def _fused_us(device: Device, spec: Spec, batch: int, rows: int, columns: int, trains: bool) -> float:
    steps = spec.half_steps
    if fits_on_chip(rows, columns):
        padded = next_power_of_2(rows) * next_power_of_2(columns)
        step = SMALL_STEP if padded <= 4096 else SMALL_STEP_ACROSS_WARPS
        return batch * padded * (SMALL_ENDS[trains] + steps * step[trains]) / 1e6
    if is_better_transposed(rows, columns):
        rows, columns = columns, rows
    width = 2 * columns if columns > WIDEST else next_power_of_2(columns) + 16  # A row's own numbers count too.
    ends = LARGE_ENDS_VECTORS if not spec.matrix else LARGE_ENDS_LOG if spec.log else LARGE_ENDS_LINEAR
    step = LARGE_STEP_CARRIED if spec.carried else LARGE_STEP
    traffic = batch * rows * (columns * ends[trains] + steps * width * step[trains]) / 1e6
    return traffic + steps * ceil_div(batch, device.sm_count) * BARRIER_US[trains]


def reason_to_decline(
    device: Device, region: Region, spec: Spec, entries: Any, rows: int, columns: int, trains: bool
) -> str | None:
    """`entries` counts the whole batch's. The padding is judged at the sizes being compiled."""
    if device.amd:
        return "the kernels have not been run on AMD GPUs"
    # Those for small matrices need nothing of Hopper's, and save a launch for every half-step on any card.
    if not device.hopper and not fits_on_chip(rows, columns):
        return "the kernels for large matrices have been measured only on Hopper GPUs"
    steps, small = spec.half_steps, fits_on_chip(rows, columns)
    fewest = (STEPS_IF_SMALL if small else STEPS_OF_A_MATRIX if spec.matrix else STEPS_OF_VECTORS)[trains]
    step_ps = _stock_step_ps(spec)[trains]
    if steps < fewest and not region.assume(entries >= math.ceil(HOST_US[trains] * 1e6 / (steps * step_ps))):
        return f"{steps} half-steps save less than the op costs to call; at this size it takes {fewest}"
    batch = (size_hint(entries) or rows * columns) // (rows * columns)
    stock = steps * (STOCK_LAUNCHES_US[trains] + batch * rows * columns * step_ps / 1e6)
    if _fused_us(device, spec, batch, rows, columns, trains) >= stock:
        return f"{steps} half-steps on {rows} x {columns} matrices do not make up for the op's padding and fixed passes"
    return None
