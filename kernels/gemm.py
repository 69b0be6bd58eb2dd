"""The tensor-core body of `a @ b.T`, for persistent kernels that add an epilogue of their own.

A matrix reaches a kernel as two arguments, since a descriptor cannot be passed in a tuple: a source and a layout.

| source | layout |
| --- | --- |
| a TMA descriptor of the matrix | `AS_IT_IS` |
| a TMA descriptor of its transpose | `TRANSPOSED` |
| a pointer | a `Layout` |

Two matrices can be read as a stack, by a descriptor whose leading axis has the distance between them as its stride. The
upper half of a block is then the first's, and the lower half the same rows of the second. One product of twice the
width reads less shared memory than two do.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import devices
from .launch.arguments import ALIGNMENT, Descriptor
from .launch.devices import Device
from .launch.plan import PlanBuilder
from .numerics import INTERPRETED, narrow, round_significand
from .sizes import ceil_div

GROUP = tl.constexpr(16)  # row tiles that sweep the columns together, so that both operands are reused from L2
AS_IT_IS, TRANSPOSED = (), (0,)  # A kernel tells the layouts apart by their lengths.

Source = tuple[object, tuple[int, ...]]  # with its layout
NO_MATRIX: Source = None, AS_IT_IS


class Layout(NamedTuple):
    rows: Any
    columns: Any
    row_stride: Any
    column_stride: Any


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int


@triton.jit
def tile_origin(tile: int, rows: int, columns: int, TILE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The first row and column of the `tile`-th tile."""
    per_group = GROUP * tl.cdiv(columns, TILE.columns)
    first = tile // per_group * GROUP
    height = tl.minimum(tl.cdiv(rows, TILE.rows) - first, GROUP)
    within = tile % per_group
    return (first + within % height) * TILE.rows, within // height * TILE.columns


@triton.jit
def _addresses(matrix: tl.tuple, row: int, column: int, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    source, layout = matrix
    rows, columns, row_stride, column_stride = layout
    i, j = row + tl.arange(0, ROWS)[:, None], column + tl.arange(0, COLUMNS)[None, :]
    return source + i.to(tl.int64) * row_stride + j.to(tl.int64) * column_stride, (i < rows) & (j < columns)


@triton.jit
def load_block(matrix: tl.tuple, row: int, column: int, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    """A block of a matrix, with zeros beyond its edges."""
    source, layout = matrix
    if len(layout) > 1:
        at, inside = _addresses(matrix, row, column, ROWS, COLUMNS)
        block = tl.load(at, inside, other=0.0)
    elif len(layout) == 1:
        block = source.load([column, row]).T
    elif len(source.block_shape) == 3:
        block = source.load([0, row, column]).reshape(ROWS, COLUMNS)
    else:
        block = source.load([row, column])
    return block


@triton.jit
def _load_transposed(matrix: tl.tuple, row: int, column: int, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    """Triton does not copy asynchronously what a pointer loads by columns and a product then takes transposed."""
    source, layout = matrix
    if len(layout) > 1:
        block = load_block(
            (source, (layout.columns, layout.rows, layout.column_stride, layout.row_stride)), column, row, COLUMNS, ROWS
        )
    else:
        block = load_block(matrix, row, column, ROWS, COLUMNS).T
    return block


@triton.jit
def strips(block: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    """A block's columns, `WIDTH` at a time. An epilogue that takes them in turn needs fewer registers."""
    if block.shape[1] > WIDTH:
        left, right = block.reshape(block.shape[0], 2, block.shape[1] // 2).permute(0, 2, 1).split()
        return strips(left, WIDTH) + strips(right, WIDTH)
    else:
        return (block,)


@triton.jit
def per_column(
    vector: "tl.tensor | None", first: tl.tensor, end: int, WIDTH: tl.constexpr, STEP: tl.constexpr = 1
) -> tl.tensor:
    """A strip's part of a vector, where None stands for ones."""
    if vector is None:
        values = tl.full((), 1.0, tl.float32)
    else:  # Loaded in two dimensions, it would make the compiler move the whole strip to the load's layout.
        column = first + tl.arange(0, WIDTH)
        values = tl.load(vector + column * STEP, column < end, other=0.0).to(tl.float32)[None, :]
    return values


@triton.jit
def store_block(matrix: tl.tuple, row: int, column: int, block: tl.tensor, ADD: tl.constexpr) -> None:
    """Write or add an fp32 block. Each entry has one writer in a launch, so the order of the sums is fixed."""
    source, layout = matrix
    if len(layout) > 0:
        at, inside = _addresses(matrix, row, column, block.shape[0], block.shape[1])
        if ADD:
            block += tl.load(at, inside).to(tl.float32)
        tl.store(at, narrow(block, source.dtype.element_ty), inside)
    else:
        parts = strips(block, source.block_shape[1])
        for i in tl.static_range(len(parts)):
            part, first = parts[i], column + i * source.block_shape[1]
            if not ADD:
                source.store([row, first], narrow(part, source.dtype))
            elif INTERPRETED:
                source.store([row, first], narrow(part + source.load([row, first]).to(tl.float32), source.dtype))
            else:  # Unlike a load, this does not wait.
                source.atomic_add([row, first], part.to(source.dtype))


@triton.jit
def widen(operand: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """An operand's values as the tensor cores take them, in fp32."""
    operand = operand.to(tl.float32)
    if PRECISION == "tf32":
        operand = round_significand(operand, 13)  # Tensor cores truncate, which is biased.
    return operand


@triton.jit
def _multiply_add(left: tl.tensor, right: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    if INTERPRETED or PRECISION == "tf32":  # The interpreter multiplies bf16 as integers.
        left, right = widen(left, PRECISION), widen(right, PRECISION)
    if INTERPRETED:  # In fp32, BLAS rounds an entry by its place in the tile, which a GPU does not.
        exact = tl.dot(left.to(tl.float64), right.to(tl.float64), input_precision="ieee", out_dtype=tl.float64)
        total += exact.to(tl.float32)
    else:
        total = tl.dot(left, right, total, input_precision=PRECISION)
    return total


@triton.jit
def products(
    a: tl.tuple,
    bs: tl.tuple,
    row: int,
    column: int,
    first: int,
    steps: int,
    TILE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tuple:
    """An fp32 tile of `a @ b.T` for each `b`, over `steps` blocks of the depth from the `first`. They share `TILE`."""
    COLUMNS: tl.constexpr = TILE.columns // len(bs)
    totals = ()
    for _ in tl.static_range(len(bs)):
        totals += (tl.full((TILE.rows, COLUMNS), 0.0, tl.float32),)  # type: ignore[assignment]
    for step in range(steps):
        left, rights, sums = load_block(a, row, (first + step) * TILE.depth, TILE.rows, TILE.depth), (), ()
        for i in tl.static_range(len(bs)):
            rights += (_load_transposed(bs[i], column, (first + step) * TILE.depth, COLUMNS, TILE.depth),)  # type: ignore[assignment]
        for i in tl.static_range(len(bs)):
            sums += (_multiply_add(left, rights[i], totals[i], PRECISION),)  # type: ignore[assignment]
        totals = sums
    return totals


@triton.jit
def product(
    a: tl.tuple, b: tl.tuple, row: int, column: int, first: int, steps: int, TILE: tl.constexpr, PRECISION: tl.constexpr
) -> tl.tensor:
    return products(a, (b,), row, column, first, steps, TILE, PRECISION)[0]


def tma_can_read(matrix: Tensor) -> bool:
    """Whether the rows are dense and aligned."""
    pitch, step = matrix.stride()
    aligned = pitch * matrix.itemsize % ALIGNMENT == 0 and matrix.data_ptr() % ALIGNMENT == 0
    return aligned and step == 1 and pitch >= matrix.shape[1] and matrix.numel() > 0


def tma_can_multiply(matrix: Tensor) -> bool:
    return tma_can_read(matrix) or tma_can_read(matrix.T)


def stacking(first: Tensor, second: Tensor) -> int:
    """1 or -1, the order in which two matrices of one layout can be a stack, or else 0.

    A descriptor's strides are positive and below a terabyte. The interpreter works on copies of a GPU's tensors.
    """
    distance = second.data_ptr() - first.data_ptr()
    return 0 if abs(distance) >= 1 << 40 or (devices.INTERPRETED and first.is_cuda) else (distance > 0) - (distance < 0)


def by_pointer(matrix: Tensor) -> Source:
    return matrix, Layout(*matrix.shape, *matrix.stride())


class GemmConfig(NamedTuple):
    """How to run one product."""

    tile: Tile
    warps: int
    stages: int
    programs: int
    tma: bool
    precision: str = "ieee"  # as in `tl.dot`
    store_bytes: int = 0  # of each row, in one TMA store. A wider store takes more shared memory from the stages.
    strip: int = 128  # columns that an epilogue takes at a time
    flatten: bool = True  # whether the next tile's loads start before the epilogue
    registers: int | None = None  # the most for a thread, so that two programs fit an SM

    @staticmethod
    def portable(dtype: torch.dtype, device: Device, accumulators: int = 1) -> "GemmConfig":
        """For any GPU and any strides. A wide tile is faster where it fits, but two accumulators then spill."""
        if dtype == torch.float32:
            precision = "tf32" if device.tf32 else "ieee"
            return GemmConfig(Tile(64, 64, 32), 4, 3, 4 * device.sm_count, tma=False, precision=precision, strip=64)
        if device.shared_memory >= 144 << 10 and accumulators == 1:
            return GemmConfig(Tile(128, 256, 64), warps=8, stages=3, programs=device.sm_count, tma=False)
        return GemmConfig(Tile(128, 128, 32), 4, stages=3 if device.amd else 4, programs=2 * device.sm_count, tma=False)

    @staticmethod
    def wide(device: Device) -> "GemmConfig":
        """Hopper's fastest, where the epilogue is short beside the product."""
        return GemmConfig(Tile(128, 256, 64), warps=8, stages=4, programs=device.sm_count, tma=True, store_bytes=256)

    def operand(self, matrix: Tensor, tile_rows: int) -> Source:
        if not self.tma:
            return by_pointer(matrix)
        if tma_can_read(matrix):
            return Descriptor(matrix, [tile_rows, self.tile.depth]), AS_IT_IS
        return Descriptor(matrix.T, [self.tile.depth, tile_rows]), TRANSPOSED

    def operands(self, a: Tensor, b: Tensor) -> tuple[object, ...]:
        return *self.operand(a, self.tile.rows), *self.operand(b, self.tile.columns)

    def stack(self, first: Tensor, second: Tensor) -> Source:
        return Descriptor(first, [self.tile.columns // 2, self.tile.depth], second), AS_IT_IS

    def result(self, matrix: Tensor) -> Source:
        if not (self.tma and tma_can_read(matrix)):
            return by_pointer(matrix)
        return Descriptor(matrix, [self.tile.rows, self.store_bytes // matrix.itemsize]), AS_IT_IS

    def tiles(self, rows: int, columns: int) -> int:
        return ceil_div(rows, self.tile.rows) * ceil_div(columns, self.tile.columns)

    def launch(self, plan: PlanBuilder, kernel: object, *arguments: object, **named: Any) -> None:
        named.update(TILE=self.tile, PRECISION=self.precision, FLATTEN=self.tma and self.flatten)
        if self.registers:
            named.update(maxnreg=self.registers)
        plan.launch(kernel, self.programs, *arguments, num_warps=self.warps, num_stages=self.stages, **named)
