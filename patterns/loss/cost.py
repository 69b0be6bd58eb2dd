"""When the fused loss pays. `docs/patterns.md` gives the reasons, and `python -m benchmarks sweep` the evidence."""

from typing import Any, NamedTuple

import torch

from ..._settings import workspace_bytes
from ...kernels.formula.expr import ZERO
from ...kernels.formula.gradient import gradients
from ...kernels.launch import devices
from ...kernels.loss import workspace
from ...kernels.loss.plan import typical_plan
from ..core.cost import all_of, first_unmet, is_aligned
from ..core.graph import fake, size_hint
from ..core.region import Region
from . import sharding
from .call import LossCall
from .logits import Logits

CROWDED = 4  # Stock holds up to three tensors of the logits' size, so a quarter of the card's memory is too much.
MAX_DEPTH = 4096
MAX_SECOND_PASS_DEPTH = 1024
UNREPEATED = 3  # how much more the host takes where it plans anew for each size, or calls PyTorch for each chunk


class Limits(NamedTuple):
    """The least at which the op repays its cost to the host, and the passes over `x` and the weight that it adds."""

    traffic: int  # Stock's time goes as `logits * (depth + traffic)`, which is called the work.
    work: int
    logits: int
    side: int
    rows: int  # for each 1024 of depth
    columns: int  # likewise


FORWARD = Limits(traffic=512, work=5 << 37, logits=1 << 28, side=1024, rows=512, columns=8192)
TRAINING = Limits(traffic=256, work=3 << 38, logits=1 << 29, side=2048, rows=2048, columns=16384)


def _own_sizes(call: LossCall) -> tuple[Any, Any, Any]:
    """One rank's share. It is the same on all, for they must come to one verdict."""
    rows, columns, depth = call.sizes
    return rows, columns // call.ranks if call.ranks else columns, depth


def _size_conditions(call: LossCall, second_pass: bool) -> dict[str, Any]:
    (rows, columns, depth), trained = _own_sizes(call), call.trained
    limits, logits = TRAINING if any(trained) else FORWARD, f"{size_hint(rows)} x {size_hint(columns)} logits"
    work = limits.work * (1 if isinstance(rows, int) and not trained.scalars else UNREPEATED)
    chunk_rows = workspace_bytes(call.settings.workspace) // (columns * call.linear.dtype.itemsize)
    few_chunks = 8 * rows <= 7 * workspace.NARROW_CHUNKS * chunk_rows  # An eighth is left for the other buffers.
    return {
        f"at a depth of {size_hint(depth)} the GEMMs dominate, and cuBLAS may be ahead": (
            depth <= (MAX_SECOND_PASS_DEPTH if second_pass else MAX_DEPTH)
        ),
        f"{logits} may be too few to repay the cost of calling the op": (
            all_of(rows * columns >= limits.logits, rows * columns * (depth + limits.traffic) >= work)
        ),
        f"{logits} are so narrow that the passes over x and the weight may cost too much": all_of(
            *(rows >= limits.side, rows * 1024 >= limits.rows * depth),
            *(columns >= limits.side, columns * 1024 >= limits.columns * depth),
        ),
        f"{logits} take so many chunks that summing the weight's gradient in fp32 may cost too much": (
            not trained.weight or few_chunks | ((4 if second_pass else 2) * depth <= chunk_rows)
        ),
    }


def reason_to_decline(
    call: LossCall, region: Region, recomputes: str | None, repeated: str | None, frees: bool
) -> str | None:
    """`frees` is whether the rewrite takes the logits out of the graph."""
    if any(size_hint(size) is None for size in call.sizes):
        return "the logits' size depends on data"
    linear, objective, trained = call.linear, call.objective, any(call.trained)
    weight = fake(linear.x if call.flipped else linear.weight)
    device, saves = devices.describe(weight.device), trained or not call.writes_logits
    dense = objective is not None and any(grad != ZERO for grad in gradients(objective.formula, call.extras))
    conditions = {  # Each must hold, or its key is why the op may be slower.
        f"{repeated}, so their GEMM would run twice": repeated is None,
        f"the backward would recompute the logits, one GEMM more than stock's: {recomputes}": (
            not trained or objective is not None
        ),
        "without a backward, writing the logits leaves nothing to save": saves,
        "the kernels are known to keep up with cuBLAS only in 16-bit dtypes on Hopper GPUs": (
            linear.dtype != torch.float32 and device.hopper
        ),
        "in fp16 the gradients need a second pass and fp32 sums": not trained or linear.dtype != torch.float16,
        "the weight's rows are not contiguous and 16-byte aligned": is_aligned(weight),
        **_size_conditions(call, dense or call.trained.scalars),
    }
    logits = (node for node, lifted in call.descendants.values.items() if isinstance(lifted, Logits))
    rows, columns, _ = call.sizes if any(map(sharding.is_whole, logits)) else _own_sizes(call)
    room = device.memory // CROWDED
    crowded = frees and saves and rows * columns * linear.dtype.itemsize > min(room, call.settings.workspace or room)
    return first_unmet(region, conditions, unless=crowded)


def saved_bytes(call: LossCall) -> int:
    """Stock holds the logits. If it returns them in training, it also holds their gradient and a dense zero."""
    rows, columns, depth = (size_hint(size) or 0 for size in _own_sizes(call))
    logits, trained = rows * columns * call.linear.dtype.itemsize, any(call.trained)
    stock = logits * (3 if trained and call.returned else 1)
    device, budget = devices.describe(fake(call.linear.x).device), workspace_bytes(call.settings.workspace)
    sizes = rows, columns, depth
    ours = typical_plan(device, sizes, call.linear.dtype, call.trained, call.objective is not None, budget)
    return max(stock - min(logits, ours.workspace_bytes) - logits * call.writes_logits, 0)
