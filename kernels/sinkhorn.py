"""Alternating row and column normalisation of a batch of small matrices, each held on chip throughout.

The backward differentiates the steps taken, so it needs every iterate, last first. Undoing a step would lose entries
that have underflowed. It reruns the forward instead, parks every SEGMENT-th iterate in scratch memory, and then
replays one segment at a time in registers.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import runtime
from .numerics import INF, narrow

MAX_ENTRIES = 4096  # of one matrix, with both sides rounded up to powers of two


class Steps(NamedTuple):
    """`total` half-steps; the first normalises along `first_dim` (-1 or -2), and the two axes alternate."""

    total: int
    first_dim: int
    log: bool
    eps: float

    def dim(self, step: int) -> int:
        return self.first_dim if step % 2 == 0 else -3 - self.first_dim


@triton.jit
def half_step(
    p: tl.tensor, real: "tl.tensor | None", eps: float, AXIS: tl.constexpr, LOG: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The next iterate and the sums that it was divided by. `real` is false on padding, or None if there is none."""
    if LOG:
        p -= tl.max(p, AXIS, keep_dims=True)
        total = tl.sum(tl.exp(p), AXIS, keep_dims=True)
        p -= tl.log(total)
    else:
        total = tl.sum(p, AXIS, keep_dims=True) + eps
        p /= total
    if real is not None:
        p = tl.where(real, p, -INF if LOG else 0.0)
    return p, total


@triton.jit
def advance(
    p: tl.tensor, real: "tl.tensor | None", eps: float, pairs: int, AXIS: tl.constexpr, LOG: tl.constexpr
) -> tl.tensor:
    for _pair in range(pairs):
        p = half_step(p, real, eps, AXIS, LOG)[0]
        p = half_step(p, real, eps, 3 - AXIS, LOG)[0]
    return p


@triton.jit
def pull_back(
    g: tl.tensor,
    p: tl.tensor,
    real: "tl.tensor | None",
    eps: float,
    STEPS: tl.constexpr,
    AXIS: tl.constexpr,
    LOG: tl.constexpr,
) -> tl.tensor:
    """The gradient at iterate `p`, given the gradient `g` at the iterate STEPS later."""
    if STEPS > 0:
        p, total = half_step(p, real, eps, AXIS, LOG)
        g = pull_back(g, p, real, eps, STEPS - 1, 3 - AXIS, LOG)
        if LOG:
            g -= tl.exp(p) * tl.sum(g, AXIS, keep_dims=True)
        else:
            g = (g - tl.sum(g * p, AXIS, keep_dims=True)) / total
        if real is not None:
            g = tl.where(real, g, 0.0)
    return g


@triton.jit
def indices(block: int, TILE: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    matrix = tl.cast(block, tl.int64) * TILE[0] + tl.arange(0, TILE[0])
    row, column = tl.arange(0, TILE[1]).to(tl.int64), tl.arange(0, TILE[2]).to(tl.int64)
    return matrix[:, None, None], row[None, :, None], column[None, None, :]


@triton.jit
def read(operand: tl.tuple, at: tl.tuple, inside: tl.tensor, padding: tl.constexpr) -> tl.tensor:
    pointer, strides = operand
    values = tl.load(pointer + at[0] * strides[0] + at[1] * strides[1] + at[2] * strides[2], inside)
    return tl.where(inside, values.to(tl.float32), padding)


@triton.jit
def write(out: tl.tensor, values: tl.tensor, at: tl.tuple, inside: tl.tensor, R: tl.constexpr, C: tl.constexpr) -> None:
    tl.store(out + (at[0] * R + at[1]) * C + at[2], narrow(values, out.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["batch", "steps"])
def sinkhorn_forward(
    x: tl.tuple,
    out: tl.tensor,
    batch: int,
    steps: int,
    eps: float,
    R: tl.constexpr,
    C: tl.constexpr,
    TILE: tl.constexpr,
    AXIS: tl.constexpr,
    LOG: tl.constexpr,
) -> None:
    at = indices(tl.program_id(0), TILE)
    inside = (at[0] < batch) & (at[1] < R) & (at[2] < C)
    real = inside if TILE[1] * TILE[2] > R * C else None
    p = advance(read(x, at, inside, -INF if LOG else 0.0), real, eps, steps // 2, AXIS, LOG)
    if steps % 2 == 1:
        p = half_step(p, real, eps, AXIS, LOG)[0]
    write(out, p, at, inside, R, C)


@triton.jit(do_not_specialize=["batch", "segments"])
def sinkhorn_backward(
    grad: tl.tuple,
    x: tl.tuple,
    out: tl.tensor,
    scratch: tl.tensor,
    batch: int,
    segments: int,
    eps: float,
    SEGMENT: tl.constexpr,
    LAST_SEGMENT: tl.constexpr,
    R: tl.constexpr,
    C: tl.constexpr,
    TILE: tl.constexpr,
    AXIS: tl.constexpr,
    LOG: tl.constexpr,
) -> None:
    """For `segments * SEGMENT + LAST_SEGMENT` steps. Persistent, so that the scratch does not grow with the batch."""
    size: tl.constexpr = TILE[0] * TILE[1] * TILE[2]
    slot = indices(0, TILE)
    parked = scratch + tl.program_id(0).to(tl.int64) * segments * size
    parked += (slot[0] * TILE[1] + slot[1]) * TILE[2] + slot[2]
    for block in range(tl.program_id(0), tl.cdiv(batch, TILE[0]), tl.num_programs(0)):
        at = indices(block, TILE)
        inside = (at[0] < batch) & (at[1] < R) & (at[2] < C)
        real = inside if TILE[1] * TILE[2] > R * C else None
        p = read(x, at, inside, -INF if LOG else 0.0)
        g = read(grad, at, inside, 0.0)
        for segment in range(segments):
            tl.store(parked + tl.cast(segment, tl.int64) * size, p)
            p = advance(p, real, eps, SEGMENT // 2, AXIS, LOG)
        tl.debug_barrier()  # A thread may read back what another one parked.
        g = pull_back(g, p, real, eps, LAST_SEGMENT, AXIS, LOG)
        for done in range(segments):
            p = tl.load(parked + tl.cast(segments - 1 - done, tl.int64) * size)
            g = pull_back(g, p, real, eps, SEGMENT, AXIS, LOG)
        write(out, g, at, inside, R, C)
        tl.debug_barrier()


def fits_on_chip(rows: int, columns: int) -> bool:
    return runtime.next_power_of_2(rows) * runtime.next_power_of_2(columns) <= MAX_ENTRIES


class _Plan(NamedTuple):
    tile: tuple[int, int, int]  # matrices, rows, columns
    warps: int
    segment: int  # even, so that every segment starts on the same axis


def _plan(rows: int, columns: int) -> _Plan:
    rows, columns = runtime.next_power_of_2(rows), runtime.next_power_of_2(columns)
    # Sums across warps go through shared memory, which costs more than the parallelism gains: use as few as will do.
    entries = max(rows * columns, 256)
    return _Plan((entries // (rows * columns), rows, columns), warps=max(entries // 1024, 1), segment=4)


def _options(x: Tensor, steps: Steps, plan: _Plan) -> dict[str, object]:
    _, rows, columns = x.shape
    shape = {"R": rows, "C": columns, "TILE": plan.tile, "num_warps": plan.warps}
    return {"AXIS": 3 + steps.first_dim, "LOG": steps.log, **shape}


def _uses_kernel(x: Tensor) -> bool:
    return runtime.runs_triton(x.device) and fits_on_chip(*x.shape[1:])


def _plain_half_step(p: Tensor, steps: Steps, step: int) -> Tensor:
    dim = steps.dim(step)
    return p.log_softmax(dim) if steps.log else p / (p.sum(dim, keepdim=True) + steps.eps)


def forward(x: Tensor, steps: Steps, out: Tensor) -> None:
    """`x` is [batch, rows, columns] and not empty. `out` is contiguous."""
    if not _uses_kernel(x):
        p = x.float()
        for step in range(steps.total):
            p = _plain_half_step(p, steps, step)
        out.copy_(p)
        return
    batch, plan = len(x), _plan(*x.shape[1:])
    arguments = (x, x.stride()), out, batch, steps.total, steps.eps
    blocks = runtime.ceil_div(batch, plan.tile[0])
    runtime.launch(sinkhorn_forward, blocks, x.device, *arguments, **_options(x, steps, plan))


def _plain_backward(grad: Tensor, x: Tensor, steps: Steps) -> Tensor:
    iterates = [x.float()]
    for step in range(steps.total):
        iterates.append(_plain_half_step(iterates[-1], steps, step))
    g = grad.float()
    for step in reversed(range(steps.total)):
        dim, after = steps.dim(step), iterates.pop()
        if steps.log:
            g = g - after.exp() * g.sum(dim, keepdim=True)
        else:
            g = (g - (g * after).sum(dim, keepdim=True)) / (iterates[-1].sum(dim, keepdim=True) + steps.eps)
    return g


def backward(grad: Tensor, x: Tensor, steps: Steps, out: Tensor) -> None:
    if not _uses_kernel(x):
        out.copy_(_plain_backward(grad, x, steps))
        return
    batch, plan = len(x), _plan(*x.shape[1:])
    resident = runtime.hardware(x.device).processors * (32 // plan.warps)
    programs = min(runtime.ceil_div(batch, plan.tile[0]), resident)
    segments, last_segment = divmod(steps.total, plan.segment)
    scratch = x.new_empty((programs, max(segments, 1), *plan.tile), dtype=torch.float32)
    arguments = (grad, grad.stride()), (x, x.stride()), out, scratch, batch, segments, steps.eps
    options = {"SEGMENT": plan.segment, "LAST_SEGMENT": last_segment, **_options(x, steps, plan)}
    runtime.launch(sinkhorn_backward, programs, x.device, *arguments, **options)
