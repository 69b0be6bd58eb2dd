"""The tensor-core body of `x @ w.T`, for persistent kernels that add an epilogue of their own."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from . import runtime
from .numerics import INTERPRETED, round_significand

GROUP = tl.constexpr(16)  # row tiles that sweep the columns together, so that both operands are reused from L2
SHALLOW = 1536  # the depth up to which an epilogue takes a noticeable share of a tile's time


@triton.jit
def tile_origin(tile: int, rows: int, columns: int, TILE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The first row and column of the `tile`-th tile."""
    per_group = GROUP * tl.cdiv(columns, TILE[1])
    first = tile // per_group * GROUP
    height = tl.minimum(tl.cdiv(rows, TILE[0]) - first, GROUP)
    within = tile % per_group
    return (first + within % height) * TILE[0], within // height * TILE[1]


@triton.jit
def load_block(operand: tl.tuple, first: int, k: int, depth: int, ROWS: tl.constexpr, DEPTH: tl.constexpr) -> tl.tensor:
    """A block of an operand, with zeros beyond its depth. Rows beyond its end hold anything."""
    source, layout = operand
    if len(layout) == 0:
        block = source.load([first, k])
    else:
        last_row, row_stride, depth_stride = layout
        row = tl.minimum(first + tl.arange(0, ROWS), last_row).to(tl.int64)[:, None]
        at = k + tl.arange(0, DEPTH)[None, :]
        block = tl.load(source + row * row_stride + at.to(tl.int64) * depth_stride, at < depth, other=0.0)
    return block


@triton.jit
def product(
    x: tl.tuple, w: tl.tuple, row: int, column: int, depth: int, TILE: tl.constexpr, PRECISION: tl.constexpr
) -> tl.tensor:
    """One fp32 tile of `x @ w.T`."""
    total = tl.full((TILE[0], TILE[1]), 0.0, tl.float32)
    for step in range(tl.cdiv(depth, TILE[2])):
        a = load_block(x, row, step * TILE[2], depth, TILE[0], TILE[2])
        b = load_block(w, column, step * TILE[2], depth, TILE[1], TILE[2])
        if INTERPRETED:
            a, b = a.to(tl.float32), b.to(tl.float32)  # The interpreter multiplies bf16 as integers.
        if PRECISION == "tf32":
            a, b = round_significand(a, 13), round_significand(b, 13)  # Tensor cores truncate, which is biased.
        total = tl.dot(a, b.T, total, input_precision=PRECISION)
    return total


class Plan(NamedTuple):
    """How to run one product."""

    tile: tuple[int, int, int]  # rows, columns, depth
    warps: int
    stages: int
    programs: int
    tma: bool
    precision: str

    def operand(self, matrix: Tensor, tile_rows: int) -> tuple[object, tuple[int, ...]]:
        """`matrix` as `load_block` takes it, in two kernel arguments: a descriptor cannot be passed in a tuple."""
        if self.tma:
            return TensorDescriptor.from_tensor(matrix, [tile_rows, self.tile[2]]), ()
        return matrix, (len(matrix) - 1, *matrix.stride())

    def launch(self, kernel: object, x: Tensor, w: Tensor, *args: object, **options: object) -> None:
        """Run a kernel whose first arguments are (x, x_layout, w, w_layout, rows, columns, depth)."""
        (rows, depth), columns = x.shape, len(w)
        tiles = runtime.ceil_div(rows, self.tile[0]) * runtime.ceil_div(columns, self.tile[1])
        operands = *self.operand(x, self.tile[0]), *self.operand(w, self.tile[1]), rows, columns, depth
        options.update(TILE=self.tile, PRECISION=self.precision, TMA=self.tma)
        options.update(num_warps=self.warps, num_stages=self.stages)
        runtime.launch(kernel, min(tiles, self.programs), x.device, *operands, *args, **options)


def _tma_can_read(matrix: Tensor) -> bool:
    pitch = matrix.stride(0) * matrix.element_size()
    aligned = pitch % 16 == 0 and matrix.data_ptr() % 16 == 0
    return aligned and matrix.stride(1) == 1 and matrix.stride(0) >= matrix.shape[1] > 0


def plan(x: Tensor, w: Tensor, *, stores_tile: bool) -> Plan:
    """Choose by rule: tuning would cost seconds for each shape, and could change results from run to run."""
    device = runtime.hardware(x.device)
    if x.dtype == torch.float32:
        # This attribute reflects `torch.set_float32_matmul_precision` as well, and unlike its getter never raises.
        tf32 = x.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32"
        return Plan((64, 64, 32), 4, 3, 4 * device.processors, tma=False, precision="tf32" if tf32 else "ieee")
    if device.hopper and _tma_can_read(x) and _tma_can_read(w):
        if x.shape[1] <= SHALLOW and not stores_tile:
            # Two programs share a processor, so one's epilogue runs under the other's product.
            return Plan((128, 128, 64), 4, 3, 2 * device.processors, tma=True, precision="ieee")
        # A stored tile passes through shared memory, where it takes the room of one pipeline stage.
        return Plan((128, 256, 64), 8, 3 if stores_tile else 4, device.processors, tma=True, precision="ieee")
    return Plan((128, 128, 32), 8, 3, 2 * device.processors, tma=False, precision="ieee")
