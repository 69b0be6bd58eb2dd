"""Stop a large matrix on convergence.

The first side's sums in iteration k show the violation that k whole iterations left. Each member of a group adds up
that of some lines. After the barrier all add up these parts in one order, and so agree on whether to go on.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .. import steps
from ..tiles import number_of
from . import history
from .history import COLUMNS, Iterations


class Check(NamedTuple):
    counts: Any  # None unless the matrices stop
    tolerance: Any
    parts: Any  # [matrices, group], of the squared violation. None if the counts are known.
    first: Any  # the side, a constant


@triton.jit
def is_checked(iteration: int, bound: Iterations) -> tl.tensor:
    """Whether a whole iteration lies behind it, and the first side takes a half-step in it."""
    return (iteration > 0) & (iteration < tl.where(bound.lead == 1, bound.last_column, bound.last_row))


@triton.jit
def measure(
    problem: tl.tuple, check: Check, iteration: int, member: int, group: int, PARTS: tl.constexpr, FORM: tl.constexpr
) -> None:
    """Write a member's part. Of the columns, it can only rely on those that it has just finished itself."""
    _, sides, states, _, matrix, inner, sizes = problem
    SIDE: tl.constexpr = check.first
    WIDTH: tl.constexpr = PARTS.columns if SIDE == COLUMNS else 256
    tl.debug_barrier()
    squares = tl.zeros((1, WIDTH), tl.float32)
    for chunk in range(member, tl.cdiv(sizes[SIDE], WIDTH), group):
        line = chunk * WIDTH + tl.arange(0, WIDTH)
        lines = history.lines_of(line, sizes, SIDE)
        side = history.constraint_of(sides[SIDE], matrix, inner, line, lines.real, 0, FORM)
        before = history.load_state(states, iteration, lines, 0, FORM)
        squares += steps.squared_excess(before, history.load_state(states, iteration + 1, lines, 0, FORM), side, FORM)
    tl.store(check.parts + matrix.to(tl.int64) * group + member, tl.sum(tl.sum(squares, 1), 0))


@triton.jit
def has_converged(
    problem: tl.tuple, check: Check, iteration: int, bound: Iterations, group: int, PARTS: tl.constexpr
) -> tl.tensor:
    """If so, the matrix's count is written."""
    member = tl.arange(0, PARTS.members)
    parts = tl.load(
        check.parts + problem.matrix.to(tl.int64) * group + member, member < group, 0.0, cache_modifier=".cg"
    )
    within = tl.sqrt(tl.sum(parts, 0)) <= number_of(check.tolerance, problem.sides[0])
    odd = (bound.last_row + bound.last_column - bound.lead) % 2
    tl.store(check.counts + problem.matrix, 2 * iteration - odd, within)
    return within
