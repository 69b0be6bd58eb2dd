"""When the fused MLP pays. `docs/patterns.md` gives the reasons, and `python -m benchmarks mlp-sweep` the evidence."""

from typing import Any, NamedTuple

import torch
from torch import fx

from ..._settings import Settings
from ...kernels.formula.activations import programs_of
from ...kernels.formula.programs import operations_in
from ...kernels.launch import devices
from ...kernels.mlp import tiling
from ..core.calls import SELECTIVE
from ..core.candidate import Candidate
from ..core.cost import all_of, first_unmet, goes_to_memory, is_aligned
from ..core.graph import PRODUCTS, fake, size_hint
from ..core.linear import Linear
from .projections import Operand

_WORK = "work"  # key in the output node's `meta`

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


class Layers(NamedTuple):
    up: Operand
    operands: int
    linears: list[Linear]  # the up projections
    down: Linear | None
    last: fx.Node  # of the elementwise part


def _work_in(graph: fx.Graph) -> int:
    """Of all its products, in the call that is being compiled."""
    if _WORK not in (facts := graph.output_node().meta):
        products = [node for target in PRODUCTS for node in graph.find_nodes(op="call_function", target=target)]
        works = (fake(node).numel() * (fake(node.args[-1]).shape[-2] + TRAFFIC) for node in products)  # type: ignore[arg-type]
        facts[_WORK] = sum(size_hint(work) or 0 for work in works)
    return int(facts[_WORK])


def _instructions(formula: str, operands: int, vectors: int) -> int:
    return sum(
        INSTRUCTIONS.get(name, 1) for name in operations_in(programs_of(formula, True, operands, vectors).forward)
    )


def _deepest(gated: bool, trained: bool, stacked: bool) -> int:
    if gated:
        return DEEPEST if stacked else DEEPEST_UNSTACKED
    return DEEPEST_UNGATED if trained else DEEPEST


def _size_conditions(layers: Layers, trained: bool, stacked: bool, mlps: int) -> dict[str, Any]:
    rows, width, depth = layers.up.rows, layers.up.width, fake(layers.up.linear.x).shape[-1]
    limits, entries = TRAINING if trained else FORWARD, rows * width * layers.operands
    deep, work = (size_hint(depth) or 0) > tiling.SHALLOW, entries * (depth + TRAFFIC)
    # The host also has the time that the GPU spends on the rest of this MLP's part of the graph.
    share = max(_work_in(layers.last.graph) // mlps // max(size_hint(work) or 0, 1), 1)
    tile = 256 if deep else 128
    return {
        f"at a depth of {size_hint(depth)} the GEMMs dominate, and cuBLAS may be ahead": depth
        <= _deepest(layers.operands == 2, trained, stacked),
        f"a width of {size_hint(width)} leaves too much of its last tile empty": (
            (tile - 1 - (width - 1) % tile) * depth <= 128 * width
        ),
        f"{size_hint(rows)} tokens are too few for this width and depth": all_of(
            entries >= limits.entries,
            entries >= limits.entries_by_depth * depth,
            work * share >= (limits.deep_work if deep else limits.work),
        ),
    }


def reason_to_decline(
    mlp: Candidate, layers: Layers, formula: str, vectors: int, settings: Settings, mlps: int
) -> str | None:
    """`mlps` counts those of the whole graph."""
    up, trained = layers.up, mlp.needs_grad
    if trained and settings.recompute_mlp and layers.down is not None:
        return None
    if size_hint(up.rows * up.width * fake(up.linear.x).shape[-1]) is None:
        return "the MLP's size depends on data"
    weights = [fake(linear.weight) for linear in (*layers.linears, layers.down) if linear is not None]
    sides = up.width, *(side for weight in weights for side in weight.shape)
    pitches = {size_hint(fake(it.weight).stride(int(it.transposed))) for it in layers.linears}
    stacked = len(pitches) == 1 and pitches != {1}
    conditions = {  # Each must hold, or its key is why the op may be slower.
        "the kernels are known to keep up with cuBLAS only in 16-bit dtypes on Hopper GPUs": (
            up.linear.dtype != torch.float32 and devices.describe(fake(up.product).device).hopper
        ),
        "a checkpoint's policy may save the products, which the op would compute again": not (
            trained and mlp.output.graph.output_node().meta[SELECTIVE]
        ),
        "without a down projection to join, the op saves no traffic in training": (
            not trained
            or layers.down is not None
            or (layers.operands == 2 and len(layers.last.users) == 1 and goes_to_memory(layers.last))
        ),
        "the activation takes too long to hide in a GEMM": _instructions(formula, layers.operands, vectors)
        <= MOST_INSTRUCTIONS,
        f"the weights are not dense and aligned, with sides that are multiples of {GRAIN}": all_of(
            *map(is_aligned, weights), *(side % GRAIN == 0 for side in sides)
        ),
        "alternate columns of a transposed weight cannot be read by TMA": stacked or up.packing != "interleaved",
        **_size_conditions(layers, trained, stacked, mlps),
    }
    return first_unmet(mlp.region, conditions)
