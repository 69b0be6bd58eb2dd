"""When the fused MLP pays. `docs/patterns.md` gives the reasons, and `python -m benchmarks mlp-sweep` the evidence."""

from typing import TYPE_CHECKING, Any

import torch

from ..kernels import expressions, runtime
from ..kernels.activations import programs_of
from .calls import SELECTIVE
from .conditions import all_of, first_unmet, is_aligned
from .elementwise import goes_to_memory
from .nodes import estimate, value

if TYPE_CHECKING:
    from .mlp import Mlp

MANY_ROWS = 8  # times the width. From there, joining two weights moves less than adding two input gradients does.
MAX_DEPTH = 4096
MAX_STEPS = 64  # of the gate's program, gradients included
MIN_WORK = 1 << 35


def _layout_conditions(match: "Mlp") -> dict[str, Any]:
    linears = match.linears + ([] if match.down is None else [match.down])
    weights = [value(linear.weight) for linear in linears]
    sizes = match.up.width, *(size for weight in weights for size in weight.shape)
    first, last = (value(it.weight).stride()[:: -1 if it.transposed else 1] for it in (linears[0], match.linears[-1]))
    return {
        "the weights' rows are not contiguous and 16-byte aligned": all_of(
            *map(is_aligned, weights), *(size % 8 == 0 for size in sizes)
        ),
        "the two up projections' weights differ in layout": all_of(first[0] == last[0], first[1] == last[1]),
    }


def objection(match: "Mlp") -> str | None:
    up, formula = match.up, match.formula
    rows, width, depth = up.rows, up.width, value(up.linear.x).shape[-1]
    trained = match.needs_grad
    if trained and match.settings.recompute_mlp and match.down is not None:
        return None
    if any(estimate(size) is None for size in (rows, width, depth)):
        return "the number of tokens depends on data"
    program = programs_of(match.recipe.formula, True, len(match.operands), len(match.hidden.vectors)).backward
    conditions = {  # Each must hold, or its key is why the op may be slower.
        "the kernels are known to keep up with cuBLAS only in 16-bit dtypes on Hopper GPUs": (
            up.linear.dtype != torch.float32 and runtime.hardware(value(up.product).device).hopper
        ),
        "a checkpoint's policy may save the products, which the op would compute again": not (
            trained and match.output.graph.output_node().meta[SELECTIVE]
        ),
        "without a down projection to join, the op saves no traffic in training": (
            not trained
            or match.down is not None
            or (match.is_gated and len(match.last.users) == 1 and goes_to_memory(match.last))
        ),
        "the gate is too long for the registers that a GEMM leaves": (
            program.count(";") <= MAX_STEPS and not formula.has(expressions.sin, expressions.cos)
        ),
        **_layout_conditions(match),
        f"at a depth of {estimate(depth)} the GEMMs dominate, and cuBLAS may be ahead": depth <= MAX_DEPTH,
        f"{estimate(rows)} tokens are too few for this width and depth": all_of(
            rows * width * len(match.operands) * depth >= MIN_WORK, rows * width >= 8192 * depth
        ),
    }
    return first_unmet(match.region, conditions)
