"""How a kernel with a GEMM is configured and launched, in either form of the body."""

from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from ..launch import devices
from ..launch.arguments import ALIGNMENT, Descriptor, place_of
from ..launch.devices import Device
from ..launch.launcher import parameters_of
from ..launch.plan import PlanBuilder
from ..launch.steps import Launch
from ..sizes import ceil_div
from .blocks import InGroups, Strided
from .entry import DESCRIPTORS, Kernel
from .gathering import Gathered
from .groups import Ragged
from .specialised import REGISTERS
from .staging import Mapped

TRITON_DTYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}


Operand = Tensor | Ragged  # a matrix, or a stack of them


def tma_can_read(matrix: Tensor) -> bool:
    """Whether the rows are dense and aligned."""
    *pitches, step = matrix.stride()
    aligned = all(it * matrix.itemsize % ALIGNMENT == 0 for it in pitches) and matrix.data_ptr() % ALIGNMENT == 0
    return aligned and step == 1 and min(pitches) >= matrix.shape[-1] and matrix.numel() > 0


def tma_can_multiply(matrix: Tensor) -> bool:
    return tma_can_read(matrix) or tma_can_read(matrix.mT)


def ends_aligned(matrix: Tensor) -> bool:
    return matrix.shape[-1] * matrix.itemsize % ALIGNMENT == 0


def by_pointer(matrix: Tensor) -> Strided:
    return Strided(matrix, *matrix.shape, *matrix.stride())


def _reached(given: Operand) -> Strided | InGroups:
    if isinstance(given, Ragged):
        whole = by_pointer(given.matrix.T if given.transposed else given.matrix)
        gathered = given.indices is not None
        return InGroups(
            whole, 0, given.indices if gathered else 0, *map(tl.constexpr, (False, gathered, given.transposed))
        )
    if given.ndim == 2:
        return by_pointer(given)
    return InGroups(by_pointer(given[0]), given.stride(0), 0, *map(tl.constexpr, (True, False, False)))


class dtype(tl.constexpr):  # type: ignore[misc]
    """For its compile hooks, Triton writes constants as JSON, and knows a dtype by this name alone."""


def _constant(value: Any) -> Any:
    if isinstance(value, tuple):
        return type(value)(*map(_constant, value))
    return None if value is None else dtype(value) if isinstance(value, tl.dtype) else tl.constexpr(value)


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple.__new__(type(value), map(_plain, value))
    return value.value if isinstance(value, tl.constexpr) else value


class _ByTma(NamedTuple):
    descriptor: Descriptor
    transposed: bool = False


class GemmConfig(NamedTuple):
    """How to run a product. Kernels get it as `FORM`."""

    rows: int  # of a tile
    columns: int
    depth: int
    block: int  # rows that an epilogue takes at a time
    strip: int  # and columns
    warps: int
    stages: int
    programs: int
    precision: str = "ieee"  # as in `tl.dot`
    cluster: int = 1  # programs
    specialised: bool = False
    buffers: int = 0  # of a consumer, for strips on their way out: a power of two
    input_stages: int = 1  # strips of each input that a consumer has buffers for
    buffer_columns: int = 0
    buffer_bytes: int = 0  # of a row
    gatherers: int = 0  # warps, if an operand is gathered
    kernel: str = ""  # its name, which its parameters' begin with

    @staticmethod
    def portable(dtype: torch.dtype, device: Device, accumulators: int = 1) -> "GemmConfig":
        """For any GPU and any strides. A wide tile is faster where it fits, but two accumulators then spill."""
        if dtype == torch.float32:
            return GemmConfig(64, 64, 32, 64, 64, 4, 3, 4 * device.sm_count, "tf32" if device.tf32 else "ieee")
        if device.shared_memory >= 144 << 10 and accumulators == 1:
            return GemmConfig(128, 256, 64, 128, 128, warps=8, stages=3, programs=device.sm_count)
        return GemmConfig(128, 128, 32, 128, 128, warps=4, stages=3 if device.amd else 4, programs=2 * device.sm_count)

    @staticmethod
    def pointwise(rows: int, columns: int, strip: int, warps: int, programs: int) -> "GemmConfig":
        """For a job with no product."""
        return GemmConfig(rows, columns, 1, rows, strip, warps, 1, programs)

    @staticmethod
    def cooperative(device: Device, strip: int, tall: bool = False, inputs: int = 0) -> "GemmConfig":
        """For Hopper, with the tile that loads least. `consumers.py` has the schedules."""
        (rows, columns), programs = (256, 128) if tall else (128, 256), max(device.sm_count // 2, 1) * 2
        config = GemmConfig(rows, columns, 64, rows // 2, strip, warps=4, stages=4, programs=programs, cluster=2)
        width = min(strip, 32 if tall else 64)  # The stages leave a consumer 16 KiB.
        buffers = (16 << 10) // (config.block * 2 * width) - inputs
        return config._replace(
            specialised=not devices.INTERPRETED, buffers=buffers, buffer_columns=width, buffer_bytes=2 * width
        )

    @staticmethod
    def ping_pong(device: Device, strip: int) -> "GemmConfig":
        """For Hopper, where an epilogue needs its product in fp32."""
        return GemmConfig.cooperative(device, strip, tall=True)._replace(rows=128, stages=6)

    def storing(self, dtype: torch.dtype) -> "GemmConfig":
        return self._replace(buffer_columns=self.buffer_bytes // dtype.itemsize)

    def tiles(self, rows: int, columns: int) -> int:
        return ceil_div(rows, self.rows) * ceil_div(columns, self.columns)

    def _operand(self, given: Operand, rows: int) -> Any:
        if not self.specialised:
            return _reached(given)
        if isinstance(given, Ragged):
            matrix, index, transposed = given
        else:
            index, transposed = None, not tma_can_read(given)
            matrix = given.mT if transposed else given
        if index is not None:
            constants = matrix.shape[1], matrix.stride(0) * matrix.itemsize, TRITON_DTYPES[matrix.dtype], transposed
            return Gathered(matrix, index, *map(_constant, constants))
        if not transposed:  # If it is ragged, the next group's rows do no harm, as their results are not stored.
            return _ByTma(Descriptor(matrix, (rows // 2, self.depth)))
        return _ByTma(Descriptor(matrix, (self.depth, 64), 0 if isinstance(given, Ragged) else None), transposed=True)

    def left(self, matrix: Operand) -> Any:
        return self._operand(matrix, self.rows)

    def right(self, matrix: Operand) -> Any:
        return self._operand(matrix, self.columns)

    def in_strips(self, given: Operand, padded: bool = False, read: bool = False) -> Any:
        """A job's output, or an input that is `read`. In the specialised form, inputs and groups must suit TMA.

        A store writes the last 16 bytes of a row whole, so those must be the matrix's, unless it is `padded`.
        """
        matrix = given.matrix if isinstance(given, Ragged) else given
        if not (self.specialised and tma_can_read(matrix) and (padded or ends_aligned(matrix))):
            return _reached(given)
        window = self.block if isinstance(given, Ragged) and not read else None
        return _ByTma(Descriptor(matrix, (self.block, self.buffer_columns), window))

    def launch(self, plan: PlanBuilder, kernel: Kernel, arguments: Any, size: Any = None, other: Any = None) -> None:
        """`arguments` is a named tuple, whose fields in capitals are constants."""
        numbers: dict[object, tuple[int, Descriptor]] = {}

        def mapped(value: Any) -> Any:
            if isinstance(value, _ByTma):
                matrix, block, window = value.descriptor
                key = place_of(matrix), matrix.shape, matrix.stride(), block, window
                following = sum(len(parameters_of(it.rank)) for _, it in numbers.values())
                parameter, _ = numbers.setdefault(key, (following, value.descriptor))
                kind = value.transposed, matrix.ndim == 3, 0 if window is None else block[0]
                return _constant(Mapped(parameter, TRITON_DTYPES[matrix.dtype], *kind))
            return tuple.__new__(type(value), map(mapped, value)) if isinstance(value, tuple) else value

        fields = [_constant(it) if name.isupper() else mapped(it) for name, it in arguments._asdict().items()]
        descriptors = [descriptor for _, descriptor in numbers.values()] + [None] * (DESCRIPTORS - len(numbers))
        options = {"maxnreg": REGISTERS, "cluster": self.cluster} if self.specialised else {"num_stages": self.stages}
        form = self._replace(programs=0, kernel=kernel.name)
        plan.launch(
            kernel.specialised if self.specialised else kernel.portable,
            self.programs,
            *descriptors,
            size,
            other,
            arguments._make(fields),
            form,
            num_warps=self.warps,
            **options,
        )


class Product(NamedTuple):
    """What was given to `GemmConfig.launch`. Its matrices say no more than whether they are there."""

    config: GemmConfig
    given: Any
    size: Any

    @staticmethod
    def of(launch: Launch) -> "Product | None":
        named = launch.named
        return Product(named["FORM"], _plain(named["arguments"]), named["size"]) if "map0" in named else None
