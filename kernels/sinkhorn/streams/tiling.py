"""How the kernels on residual streams cut up their work."""

from typing import NamedTuple

from ...launch.devices import Device
from ...sizes import ceil_div, next_power_of_2
from .gradient import Form

RESIDENT = 2  # programs of the gradient's kernel on an SM
LONGEST_CHUNK = 8192  # tokens. The tensor cores' truncation adds up along it.


class Tile(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int = 1


def padded(features: int) -> int:
    return max(next_power_of_2(features), 16)


def is_aligned(width: int) -> bool:
    """Whether Triton loads 16 bytes at a time. It knows only whether 16 divides a size."""
    return width % 16 == 0


def _of_rows(width: int, warps: int) -> Tile:
    entries = warps * (256 if is_aligned(width) else 64)
    columns = min(max(next_power_of_2(width), 16), entries)
    return Tile(entries // columns, columns, warps)


def for_combination(width: int) -> Tile:
    return _of_rows(width, 4)


def for_dots(width: int, dots: int) -> Tile:
    """Each dot product ends in a sum across threads, which only a long row repays for a second warp."""
    return _of_rows(width, 2 if width >= 128 * dots else 1)


def for_projection(device: Device, features: int, parts: int, itemsize: int) -> Tile:
    """With many features, more rows share the weight's block."""
    rows, columns = 128 if features > 64 else 64, 64
    while (stages := (device.shared_memory * 7 // 8) // (columns * (rows * itemsize + 2 * parts * features))) < 2:
        columns //= 2
    return Tile(rows, columns, rows // 16, min(stages, 4))


def _fits(device: Device, form: Form, itemsize: int) -> bool:
    """In the registers, and in shared memory beside the other resident programs if there is room for them."""
    weights, terms = min(form.weights, form.group), form.first + form.second
    row = form.columns * itemsize * ((form.stages - 1) * terms + form.stages * form.group)
    row += 2 * form.stages * min(form.slopes, form.group) * form.parts * form.features
    shared = form.rows * row + 2 * weights * form.x_parts * form.features * form.columns
    sums = weights * form.features * form.columns * (1 if form.x_parts < 2 else 2)
    sums *= 1 if device.hopper else 2  # Without wgmma, the operands take registers too.
    narrow = form.columns * max(terms, 4) * itemsize <= 1536 and (
        form.columns <= 64 or (form.x_parts < 2 and device.hopper)
    )
    return sums <= 8192 and narrow and shared <= min(device.shared_memory * 7 // 8, 112 << 10)


def for_gradient(device: Device, form: Form, itemsize: int) -> Form:
    """Each group of streams reads the combinations' gradients again, from the L2 cache."""
    groups = [group for group in (4, 3, 2, 1) if form.streams % group == 0]
    forms = [form._replace(group=group, columns=columns) for columns in (128, 64, 32, 16) for group in groups]
    forms.sort(key=lambda it: (it.columns < 64, it.columns >= 64 and it.group == 1))
    form = next((it for it in forms if _fits(device, it, itemsize)), forms[-1])
    return form._replace(weights=min(form.weights, form.group))


def chunk_of(device: Device, form: Form, blocks: int, across: int) -> int:
    """Blocks of tokens for each program, so that a few waves of them are nearly full."""
    room = RESIDENT * device.sm_count
    waves = next((waves for waves in (1, 2, 3) if waves * room % across <= waves * room // 5), 4)
    return min(ceil_div(max(blocks, 1), max(waves * room // across, 1)), LONGEST_CHUNK // form.rows)
