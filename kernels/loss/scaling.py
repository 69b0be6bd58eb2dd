"""Multiply a gradient that the forward computed by the loss's own, which is nearly always 1."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..launch.plan import Buffer, PlanBuilder
from ..numerics import narrow
from ..sizes import ceil_div

BLOCK = 8192


class Scaled(NamedTuple):
    grad: Tensor
    scale: Tensor  # fp32, [1]


@triton.jit
def scale_elements(grad: tl.tensor, scale: tl.tensor, out: tl.tensor, count: int, BLOCK: tl.constexpr) -> None:
    factor = tl.load(scale)
    if (factor != 1) | (out.to(tl.int64) != grad.to(tl.int64)):
        for block in range(tl.program_id(0), tl.cdiv(count, BLOCK), tl.num_programs(0)):
            at = tl.cast(block, tl.int64) * BLOCK + tl.arange(0, BLOCK)
            values = tl.load(grad + at, at < count).to(tl.float32) * factor
            tl.store(out + at, narrow(values, out.dtype.element_ty), at < count)


def reference(grad: Tensor, scale: Tensor, out: Tensor) -> Tensor:
    return torch.mul(grad, scale, out=out)  # With `out`, the product is taken in fp32 and no fp32 tensor is made.


def result_buffers(given: Scaled, dtype: torch.dtype) -> list[Buffer]:
    return [Buffer(given.grad.shape, dtype)]


def scaled(plan: PlanBuilder, given: Scaled, dtype: torch.dtype) -> tuple[Tensor, ...]:
    (out,), count = plan.allocate(result_buffers(given, dtype)), given.grad.numel()
    if plan.device.runs_triton:
        programs = min(ceil_div(count, BLOCK), 8 * plan.device.sm_count)
        plan.launch(scale_elements, programs, plan.contiguous(given.grad), given.scale, out, count, BLOCK, num_warps=8)
    else:
        plan.call(reference, *given, out)
    return (out,)
