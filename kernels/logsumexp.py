"""Row statistics of `z = softcap(x @ w.T + bias)`, and their gradients, without holding the logits.

A row's logsumexp is kept in two parts, `top + log_sum`, where `top` is its largest logit. Adding them first would
round at the size of the logits, and so lose a small loss or the gradient of a confident prediction.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from . import gemm, runtime
from .logits import logit_gradient_tiles, logsumexp_merge, logsumexp_tiles

PARTIALS_BYTES = 48 << 20  # the forward's per-tile statistics
CHUNK_BYTES = 256 << 20  # the backward's slice of the logits' gradient
PLAIN_CHUNK_BYTES = 16 << 20  # a slice of fp32 logits in plain PyTorch, which makes a few temporaries of that size


class Head(NamedTuple):
    """The logits' ingredients."""

    x: Tensor  # [rows, depth]
    w: Tensor  # [vocabulary, depth]
    bias: Tensor | None
    pick: Tensor | None  # a column for each row
    softcap: float | None


class Statistics(NamedTuple):
    """One fp32 value a row each."""

    top: Tensor  # the largest logit, or 0 where that is infinite
    log_sum: Tensor  # log(sum(exp(z - top)))
    picked: Tensor  # z[pick], or 0 where there is no `pick`


def _slice(vector: Tensor | None, span: slice) -> Tensor | None:
    return None if vector is None else vector[span]


def _with_dense_vectors(head: Head) -> Head:
    bias, index = (None if vector is None else vector.contiguous() for vector in (head.bias, head.pick))
    return head._replace(bias=bias, pick=index)


def _slice_width(head: Head, budget: int, element_size: int) -> int:
    """Columns in a vocabulary slice: whole tiles, within `budget` bytes and a quarter of the vocabulary if possible."""
    return max(min(budget // (len(head.x) * element_size), len(head.w) // 4) // 256, 1) * 256


def _vocabulary_slices(vocabulary: int, width: int) -> Iterator[slice]:
    """cuBLAS is several times slower on a width that is not a multiple of 8, so such a remainder goes alone."""
    aligned = vocabulary - vocabulary % 8
    for start in range(0, aligned, width):
        yield slice(start, min(start + width, aligned))
    if aligned < vocabulary:
        yield slice(aligned, vocabulary)


def _plain_logits(head: Head, span: slice) -> Tensor:
    z = head.x.float() @ head.w[span].float().T
    if head.bias is not None:
        z += head.bias[span]
    return z if head.softcap is None else z.div_(head.softcap).tanh_().mul_(head.softcap)


def _plain_position(index: Tensor, span: slice) -> tuple[Tensor, Tensor]:
    """A column of the slice for each row, and whether it is the one that the row picks."""
    column = index[:, None].clamp(span.start, span.stop - 1)
    return column - span.start, column == index[:, None]


def _plain_forward(head: Head, out: Statistics) -> None:
    top, total = torch.full_like(out.top, -torch.inf), torch.zeros_like(out.top)
    for span in _vocabulary_slices(len(head.w), _slice_width(head, PLAIN_CHUNK_BYTES, 4)):
        z = _plain_logits(head, span)
        if head.pick is not None:
            column, hit = _plain_position(head.pick, span)
            out.picked.add_(z.gather(1, column).where(hit, 0.0)[:, 0])
        new_top = torch.maximum(top, z.amax(1))
        out.top.copy_(new_top.nan_to_num(0.0, 0.0, 0.0))
        total = total * (top - out.top).exp() + z.sub_(out.top[:, None]).exp_().sum(1)
        top = new_top
    out.log_sum.copy_(total.log())


def _fused_forward(head: Head, out: Statistics) -> None:
    x, w, bias, index, softcap = head
    plan = gemm.plan(x, w, stores_tile=False)
    tiles = runtime.ceil_div(len(w), plan.tile[1])
    rows_that_fit = max(PARTIALS_BYTES // (8 * tiles * plan.tile[0]), 1) * plan.tile[0]
    if len(x) > rows_that_fit:
        for start in range(0, len(x), rows_that_fit):
            span = slice(start, start + rows_that_fit)
            part = head._replace(x=x[span], pick=_slice(index, span))
            _fused_forward(part, Statistics(*(vector[span] for vector in out)))
        return
    partials = out.top.new_empty((tiles, 2, len(x)))
    ragged = len(w) % plan.tile[1] != 0
    plan.launch(logsumexp_tiles, x, w, bias, softcap, index, out.picked, partials, RAGGED=ragged)
    arguments = partials, index, out.top, out.log_sum, len(x), tiles, len(w)
    runtime.launch(logsumexp_merge, runtime.ceil_div(len(x), 16), x.device, *arguments, ROWS=16, TILES=128)


def _check_index_on_host(index: Tensor, vocabulary: int) -> None:
    outside = index[(index < 0) | (index >= vocabulary)]
    if len(outside):
        raise IndexError(f"target {int(outside[0])} is out of bounds for a vocabulary of {vocabulary}")


def forward(head: Head) -> Statistics:
    x = head.x
    if head.pick is not None and not x.is_cuda:  # On a GPU the kernel asserts, which needs no host sync.
        _check_index_on_host(head.pick, len(head.w))
    top, log_sum, picked = (x.new_empty(len(x), dtype=torch.float32) for _ in range(3))
    if head.pick is None or not runtime.runs_triton(x.device):
        picked.zero_()
    out = Statistics(top, log_sum, picked)
    if len(x) == 0 or len(head.w) == 0:
        top.zero_()
        log_sum.fill_(-torch.inf)
    elif runtime.runs_triton(x.device):
        _fused_forward(_with_dense_vectors(head), out)
    else:
        with torch.autocast("cpu", enabled=False):
            _plain_forward(head, out)
    return out


def _plain_logit_gradients(head: Head, per_row: Sequence[Tensor]) -> Iterator[tuple[slice, Tensor]]:
    top, log_sum, grad_log_sum, grad_picked = (vector[:, None] for vector in per_row)
    for span in _vocabulary_slices(len(head.w), _slice_width(head, PLAIN_CHUNK_BYTES, 4)):
        z = _plain_logits(head, span)
        slope = None if head.softcap is None else (z / head.softcap).square_().neg_().add_(1)
        grad = z.sub_(top).sub_(log_sum).exp_().mul_(grad_log_sum)
        if head.pick is not None:
            column, hit = _plain_position(head.pick, span)
            grad.scatter_add_(1, column, grad_picked.where(hit, 0.0))
        yield span, grad if slope is None else grad.mul_(slope)


def _fused_logit_gradients(head: Head, per_row: Sequence[Tensor]) -> Iterator[tuple[slice, Tensor]]:
    """Each slice overwrites the one before it."""
    x, w, bias, index, softcap = _with_dense_vectors(head)
    per_row = tuple(vector.contiguous() for vector in per_row)
    plan, width = gemm.plan(x, w, stores_tile=True), _slice_width(head, CHUNK_BYTES, x.element_size())
    buffer = x.new_empty((len(x), width))
    out = TensorDescriptor.from_tensor(buffer, list(plan.tile[:2])) if plan.tma else buffer
    for span in _vocabulary_slices(len(w), width):
        arguments = _slice(bias, span), softcap, index, span.start, per_row, out, width
        plan.launch(logit_gradient_tiles, x, w[span], *arguments)
        yield span, buffer[:, : span.stop - span.start]


def _accumulate_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    """total += a @ b, in fp32: a 16-bit sum over many slices would round once for each."""
    if a.is_cuda and a.dtype != torch.float32:
        torch.addmm(total, a, b, out_dtype=torch.float32, out=total)
    else:
        total.addmm_(a.float(), b.float())


def backward(
    head: Head, per_row: Sequence[Tensor], needed: Sequence[bool]
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """The `needed` gradients of (x, w, bias), from `per_row`: top, log_sum, and the gradients of log_sum and picked.

    Slicing the vocabulary, not the rows, lets each row of the weight's gradient come from one product.
    """
    x, w, bias = head[:3]
    allocate = torch.empty if len(x) else torch.zeros
    grad_x = x.new_zeros(x.shape, dtype=torch.float32) if needed[0] else None
    grad_w = allocate(w.shape, dtype=w.dtype, device=w.device) if needed[1] else None
    grad_bias = allocate(len(w), dtype=bias.dtype, device=w.device) if needed[2] and bias is not None else None
    slices = _fused_logit_gradients if runtime.runs_triton(x.device) else _plain_logit_gradients
    with torch.autocast(x.device.type, enabled=False):
        for span, grad in slices(head, per_row) if len(x) and len(w) else ():
            if grad_x is not None:
                _accumulate_product(grad_x, grad, w[span])
            if grad_w is not None and grad.dtype == w.dtype:
                torch.mm(grad.T, x, out=grad_w[span])
            elif grad_w is not None:
                grad_w[span] = grad.T @ x.float()
            if grad_bias is not None:
                grad_bias[span] = grad.sum(0, dtype=torch.float32)
    return None if grad_x is None else grad_x.to(x.dtype), grad_w, grad_bias
