"""When the fused MLP pays. `docs/patterns.md` gives the reasons, and `python -m benchmarks mlp-sweep` the evidence."""

from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import fx

from ...kernels.formula.activations import programs_of
from ...kernels.formula.programs import operations_in
from ...kernels.launch import devices
from ...kernels.mlp import tiling
from ..core.calls import SELECTIVE
from ..core.cost import all_of, first_unmet, is_aligned
from ..core.graph import estimate, value
from ..core.lift import goes_to_memory
from ..core.linear import PRODUCTS

if TYPE_CHECKING:
    from .match import Mlp

MANY_ROWS = 8  # times the width. From there, joining two weights moves less than adding two input gradients does.
TRAFFIC = 220  # Stock's time goes as a product's entries times `depth + TRAFFIC`, which is called the work.
GRAIN = 32  # Sides that are multiples of this are read and written in whole sectors.
DEEPEST = 5120
DEEPEST_UNGATED = 2048  # in training, where stock's passes are few
DEEPEST_UNSTACKED = 1024  # Two accumulators take about a fifth longer than one.

# About how many instructions a step of a 16-bit program takes, if not one.
INSTRUCTIONS = {"abs": 0, "neg": 0, "exp": 2, "exp2": 2, "tanh": 2, "sqrt": 3, "div": 3, "sigmoid": 5, "expm1": 12}
INSTRUCTIONS |= {"erfc": 20, "log": 25, "log2": 25, "erf": 25, "log1p": 32, "pow": 32, "atan": 32, "asinh": 45}
INSTRUCTIONS |= {"sin": 60, "cos": 60}
MOST_INSTRUCTIONS = 32  # Stock's pass hides about forty behind its memory traffic; an epilogue does not.


class Limits(NamedTuple):
    work: int  # The least that keeps the GPU busy for longer than a slow host takes.
    deep_work: int  # the same beyond `tiling.SHALLOW`
    entries: int  # The least of `a` and `b`, so that the last wave of tiles wastes less than the epilogue saves,
    entries_by_depth: int  # and for each unit of depth.


FORWARD = Limits(work=1 << 36, deep_work=1 << 36, entries=1 << 24, entries_by_depth=16384)
TRAINING = Limits(work=1 << 36, deep_work=1 << 37, entries=1 << 24, entries_by_depth=24576)


def work_in(graph: fx.Graph) -> int:
    """Of all its products, in the call that is being compiled."""
    products = [node for target in PRODUCTS for node in graph.find_nodes(op="call_function", target=target)]
    works = (value(node).numel() * (value(node.args[-1]).shape[-2] + TRAFFIC) for node in products)  # type: ignore[arg-type]
    return sum(estimate(work) or 0 for work in works)


def _instructions(match: "Mlp") -> int:
    program = programs_of(match.spec.formula, True, len(match.operands), len(match.vectors)).forward
    return sum(INSTRUCTIONS.get(name, 1) for name in operations_in(program))


def _deepest(match: "Mlp", stacked: bool) -> int:
    if match.is_gated:
        return DEEPEST if stacked else DEEPEST_UNSTACKED
    return DEEPEST_UNGATED if match.needs_grad else DEEPEST


def _size_conditions(match: "Mlp", deepest: int) -> dict[str, Any]:
    rows, width, depth = match.up.rows, match.up.width, value(match.up.linear.x).shape[-1]
    limits, entries = TRAINING if match.needs_grad else FORWARD, rows * width * len(match.operands)
    deep, work = (estimate(depth) or 0) > tiling.SHALLOW, entries * (depth + TRAFFIC)
    # The host also has the time that the GPU spends on the rest of this MLP's part of the graph.
    share = max(match.surrounding_work // max(estimate(work) or 0, 1), 1)
    tile = 256 if deep else 128
    return {
        f"at a depth of {estimate(depth)} the GEMMs dominate, and cuBLAS may be ahead": depth <= deepest,
        f"a width of {estimate(width)} leaves too much of its last tile empty": (
            (tile - 1 - (width - 1) % tile) * depth <= 128 * width
        ),
        f"{estimate(rows)} tokens are too few for this width and depth": all_of(
            entries >= limits.entries,
            entries >= limits.entries_by_depth * depth,
            work * share >= (limits.deep_work if deep else limits.work),
        ),
    }


def objection(match: "Mlp") -> str | None:
    up, trained = match.up, match.needs_grad
    if trained and match.settings.recompute_mlp and match.down is not None:
        return None
    if estimate(up.rows * up.width * value(up.linear.x).shape[-1]) is None:
        return "the MLP's size depends on data"
    weights = [value(linear.weight) for linear in (*match.linears, match.down) if linear is not None]
    sides = up.width, *(side for weight in weights for side in weight.shape)
    pitches = {estimate(value(it.weight).stride(int(it.transposed))) for it in match.linears}
    stacked = len(pitches) == 1 and pitches != {1}
    conditions = {  # Each must hold, or its key is why the op may be slower.
        "the kernels are known to keep up with cuBLAS only in 16-bit dtypes on Hopper GPUs": (
            up.linear.dtype != torch.float32 and devices.describe(value(up.product).device).hopper
        ),
        "a checkpoint's policy may save the products, which the op would compute again": not (
            trained and match.output.graph.output_node().meta[SELECTIVE]
        ),
        "without a down projection to join, the op saves no traffic in training": (
            not trained
            or match.down is not None
            or (match.is_gated and len(match.last.users) == 1 and goes_to_memory(match.last))
        ),
        "the activation takes too long to hide in a GEMM": _instructions(match) <= MOST_INSTRUCTIONS,
        f"the weights are not dense and aligned, with sides that are multiples of {GRAIN}": all_of(
            *map(is_aligned, weights), *(side % GRAIN == 0 for side in sides)
        ),
        "alternate columns of a transposed weight cannot be read by TMA": stacked or up.packing != "interleaved",
        **_size_conditions(match, _deepest(match, stacked)),
    }
    return first_unmet(match.region, conditions)
