"""How the kernels on residual streams cut up their work."""

from typing import NamedTuple

from ...launch.devices import Device
from ...sizes import next_power_of_2


class Tile(NamedTuple):
    rows: int
    columns: int
    warps: int = 4
    stages: int = 1
    group: int = 1  # streams
    waves: int = 1  # programs for each SM
    mode: int = 0


def _fitted(entries: int, width: int, widest: int) -> tuple[int, int]:
    columns = min(max(next_power_of_2(width), 16), widest)
    return entries // columns, columns


def for_combination(width: int) -> Tile:
    return Tile(*_fitted(1024, width, 1024))


def for_dots(width: int) -> Tile:
    return Tile(*_fitted(1024, width, 256))


def for_projection(device: Device, rows: int, features: int, itemsize: int) -> Tile:
    return Tile(64, 64, 4, 3)


def for_gradient(device: Device, streams: int, features: int, itemsize: int) -> Tile:
    return Tile(32, 64, 4, 2, streams, 2)
