"""How the tiled op's work is cut up."""

from ...launch import devices
from ...launch.devices import Device
from ...sizes import ceil_div, next_power_of_2
from .entries import Tile
from .sides import Form
from .spec import Spec, value_program

FEW_FEATURES = 4  # They stay in registers, and a product of so few takes no tensor cores.
HELD_DEPTH, DEEP_STEP = 128, 64  # the most features whose halves stay in registers, and how many are taken otherwise
STARTING = 2  # the tiles that take as long as a program's start and end


def form_of(device: Device, spec: Spec, features: int, terms: bool = False, numbers: int = 0) -> Form:
    source, depth = spec.source, 0 if spec.source == "stored" else min(features, FEW_FEATURES)
    if source == "product" and features > FEW_FEATURES:
        most = HELD_DEPTH if device.hopper else DEEP_STEP
        source, depth = "halves", max(next_power_of_2(features), 16) if features <= most else DEEP_STEP
    folded, deep = source == "halves" and spec.log and not spec.formula, source != "stored" and features > depth
    program, halves = value_program(spec, numbers), 1 if device.tf32 and source == "halves" else 2
    precision = "ieee" if device.amd else "tf32x3"
    return Form(spec.log, source, program, numbers, terms and not folded, folded, halves, depth, deep, precision)


def sweep_tile(device: Device, form: Form, along_memory: bool = True) -> Tile:
    """`along_memory` says that the entries of a stored matrix which are summed lie side by side."""
    if form.source == "stored":
        return Tile(4, 128, 4, resident=8) if along_memory else Tile(32, 16, 8, resident=8)
    if form.source != "halves":
        return Tile(16, 128, warps=1, resident=8) if form.deep else Tile(64, 32, 8, resident=2)
    if not device.hopper:
        return Tile(64, 64, stages=2, resident=2)
    if form.deep:
        return Tile(128, 128, warps=8, stages=3, resident=1)
    specialised = not devices.INTERPRETED
    if form.depth * form.halves <= HELD_DEPTH:  # Two bands fit.
        return Tile(128, 64, stages=4, resident=2, specialised=specialised)
    if form.folded:
        return Tile(128, 64, warps=8, stages=3, resident=2, specialised=specialised, registers=128)
    return Tile(128, 128, warps=8, stages=3, resident=1, specialised=specialised)


def gradient_tile(device: Device, form: Form) -> Tile:
    if form.source == "halves" and form.deep and device.hopper:
        return Tile(128, 64, warps=8, stages=3, resident=1)
    return Tile(64, 64, resident=2)


def padding(device: Device, form: Form) -> int:
    """The lines that every tile's sides divide."""
    tiles = sweep_tile(device, form, True), sweep_tile(device, form, False), gradient_tile(device, form)
    return max(max(tile.rows, tile.width) for tile in tiles)


def gradient_chunk(form: Form, features: int) -> int:
    """The features whose gradients a program sums."""
    return form.depth if form.source == "halves" else min(next_power_of_2(features), DEEP_STEP)


def rounds(device: Device, tile: Tile, blocks: int, columns: int, parts: int) -> int:
    """The tiles that the busiest place on an SM takes, one after another."""
    waves = ceil_div(blocks * parts, device.sm_count * tile.resident)
    return waves * (ceil_div(ceil_div(columns, tile.width), parts) + STARTING)


def parts_of(device: Device, tile: Tile, blocks: int, columns: int) -> int:
    """Into how many parts the columns are cut, so that all SMs are busy to the end."""
    most = min(ceil_div(columns, tile.width), ceil_div(4 * device.sm_count * tile.resident, blocks))
    return min(range(1, most + 1), key=lambda parts: rounds(device, tile, blocks, columns, parts))
