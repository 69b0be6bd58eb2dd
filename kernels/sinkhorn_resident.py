"""Sinkhorn on matrices that stay in registers from the first half-step to the last.

A program first takes the steps the quick way: in the linear domain, one multiply-add an entry, with nothing to guard the
range. If a vector has strayed so far that this could be inexact, it takes them again in the form that is always right.

The backward saves nothing. It reruns the forward, parks the vectors every SEGMENT half-steps, and then replays one
segment at a time, last first.

`own` and `other`, and the two of any pair, are the side that goes next and the side that it reads.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import runtime, tape
from . import sinkhorn_steps as steps
from .numerics import INF, log
from .sinkhorn_problem import Operands, Recipe, form, numbers
from .sinkhorn_steps import has
from .sinkhorn_tiles import (
    Tile,
    addresses,
    folded,
    load_vector,
    longest_run,
    matrix_operand,
    places,
    store_tile,
    vector_operand,
)

# exp(x) is at most 1, and lost below 2**-126. Times vectors of 2**40, what is lost stays far below rounding.
LOG_STRAIN = tl.constexpr(2.0**40)
LINEAR_STRAIN = tl.constexpr(2.0**60)  # The product of two stays finite.
PLANES = tl.constexpr(3)  # of a state, that the next steps and their gradients depend on


@triton.jit
def entries(operand: tl.tuple, where: tl.tuple, TILE: tl.constexpr, FORM: tl.constexpr) -> tl.tuple:
    """Pointers, and which of them are no padding. A tile past the batch's end repeats the last matrix."""
    first, batch, inner, sizes = where
    matrix, row, column = places(TILE)
    real = (row < sizes[0]) & (column < sizes[1]) if has(FORM, "padded") else tl.full((1,), True, tl.int1)
    pointers = addresses(operand, (tl.minimum(first + matrix, batch - 1), row, column), inner)
    return pointers, real, first + matrix < batch


@triton.jit
def read(operand: tl.tuple, where: tl.tuple, TILE: tl.constexpr, FORM: tl.constexpr) -> tl.tensor:
    pointers, real, _ = entries(operand, where, TILE, FORM)
    return folded(tl.load(pointers, real, 0.0).to(tl.float32), TILE)


@triton.jit
def write(operand: tl.tuple, values: tl.tensor, where: tl.tuple, TILE: tl.constexpr, FORM: tl.constexpr) -> None:
    pointers, real, present = entries(operand, where, TILE, FORM)
    store_tile(pointers, values, real & present, TILE)


@triton.jit
def lines(where: tl.tuple, AXIS: tl.constexpr, TILE: tl.constexpr) -> tl.tuple:
    """(matrix, line, real) of the side that sums over AXIS, without that axis."""
    count: tl.constexpr = TILE[1] * TILE[3] if AXIS == 2 else TILE[2] * TILE[4] * TILE[5]
    line = tl.broadcast_to(tl.arange(0, count)[None, :], (TILE[0], count))
    return where[0] + tl.arange(0, TILE[0])[:, None], line, line < where[3][2 - AXIS]


@triton.jit
def read_vector(
    operand: "tl.tuple | None", absent: tl.constexpr, where: tl.tuple, AXIS: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    matrix, line, real = lines(where, AXIS, TILE)
    if operand is None:
        values = tl.full(line.shape, absent, tl.float32)
    else:
        values = load_vector(operand, tl.minimum(matrix, where[1] - 1), where[2], line, real)
    return tl.expand_dims(values, AXIS)


@triton.jit
def write_vector(
    out: "tl.tensor | None", values: tl.tensor, where: tl.tuple, AXIS: tl.constexpr, TILE: tl.constexpr
) -> None:
    if out is not None:
        matrix, line, real = lines(where, AXIS, TILE)
        pointers = out + matrix.to(tl.int64) * where[3][2 - AXIS] + line
        tl.store(pointers, tl.sum(values, AXIS), real & (matrix < where[1]))


@triton.jit
def rule_of(side: tl.tuple, where: tl.tuple, AXIS: tl.constexpr, TILE: tl.constexpr, FORM: tl.constexpr) -> tl.tuple:
    marginal = read_vector(side[0], 0.0 if has(FORM, "log") else 1.0, where, AXIS, TILE)
    if has(FORM, "marginal"):
        marginal = marginal + side[1] if has(FORM, "log") else marginal * side[1]
    return marginal, side[2], side[3], tl.expand_dims(lines(where, AXIS, TILE)[2], AXIS)


@triton.jit
def padded_with(x: tl.tensor, padding: tl.constexpr, rules: tl.tuple, FORM: tl.constexpr) -> tl.tensor:
    return tl.where(rules[0][3] & rules[1][3], x, padding) if has(FORM, "padded") else x


@triton.jit
def logits(given: tl.tuple, rules: tl.tuple, where: tl.tuple, TILE: tl.constexpr, FORM: tl.constexpr) -> tl.tensor:
    """`x * scale + bias`, and its softmax if there is one."""
    x = read(given[0], where, TILE, FORM)
    if given[1] is not None:
        x *= tl.load(given[1]).to(tl.float32)
    if given[2] is not None:
        x += read(given[2], where, TILE, FORM)
    if has(FORM, "softmax"):
        axis: tl.constexpr = 2 if has(FORM, "softmax_rows") else 1
        x = padded_with(x, -INF, rules, FORM)
        x = tl.exp(x - tl.max(x, axis, keep_dims=True))
        x *= 1 / tl.sum(x, axis, keep_dims=True)
    return x


@triton.jit
def prepare(
    x: tl.tensor, offset: float, start: tl.tensor, rules: tl.tuple, AXIS: tl.constexpr, FORM: tl.constexpr
) -> tl.tuple:
    """The matrix, the start that goes with it, and each side's shift. Shifted logits peak at 0 in every line."""
    x = padded_with(x + offset if has(FORM, "softmax") else x, -INF if has(FORM, "log") else 0.0, rules, FORM)
    shifts = 0.0, 0.0
    if has(FORM, "log"):
        first = steps.finite(tl.max(x + start, AXIS, keep_dims=True))
        x -= first
        second = steps.finite(tl.max(x, 3 - AXIS, keep_dims=True))
        x, start, shifts = x - second, start + second, (first, second)
    return x, start, shifts


@triton.jit
def beginning(start: tl.tensor, rules: tl.tuple, FORM: tl.constexpr) -> tl.tuple:
    neutral = tl.full(rules[0][0].shape, 0.0 if has(FORM, "log") else 1.0, tl.float32)
    return steps.initial(neutral, FORM), steps.initial(start, FORM)


@triton.jit
def quick_problem(x: tl.tensor, start: tl.tensor, rules: tl.tuple, FORM: tl.constexpr) -> tl.tuple:
    if has(FORM, "log"):
        x, start = steps.exp(x), steps.exp(start)
        rules = (
            (steps.exp(rules[0][0]), rules[0][1], rules[0][2], rules[0][3]),
            (steps.exp(rules[1][0]), rules[1][1], rules[1][2], rules[1][3]),
        )
    return x, start, rules


@triton.jit
def strayed(states: tl.tuple, FORM: tl.constexpr) -> tl.tensor:
    limit: tl.constexpr = LOG_STRAIN if has(FORM, "log") else LINEAR_STRAIN
    strain = tl.sum(tl.sum(states[0][4], 2), 1) + tl.sum(tl.sum(states[1][4], 2), 1)
    return tl.max(tl.where(strain < limit, 0, 1), 0) > 0


@triton.jit
def in_form(state: tl.tuple, rule: tl.tuple, FORM: tl.constexpr) -> tl.tuple:
    """A state of the quick form as one of FORM."""
    if has(FORM, "log"):
        state = steps.initial(steps.unpadded(rule[0] - log(state[3]), rule, FORM), FORM)
    return state


@triton.jit
def half_step(
    x: tl.tensor, own: tl.tuple, other: tl.tuple, rule: tl.tuple, AXIS: tl.constexpr, FORM: tl.constexpr
) -> tl.tuple:
    return steps.settle(steps.line_sums(x, own[0], other, AXIS, FORM), own, rule, FORM)


@triton.jit
def advance(
    x: tl.tensor,
    states: tl.tuple,
    rules: tl.tuple,
    pairs: int,
    ODD: tl.constexpr,
    AXIS: tl.constexpr,
    FORM: tl.constexpr,
) -> tl.tuple:
    own, other = states
    for _pair in range(pairs):
        own = half_step(x, own, other, rules[0], AXIS, FORM)
        other = half_step(x, other, own, rules[1], 3 - AXIS, FORM)
    if ODD:
        own = half_step(x, own, other, rules[0], AXIS, FORM)
    return own, other


@triton.jit
def scaled(x: tl.tensor, states: tl.tuple, FORM: tl.constexpr) -> tl.tensor:
    """The normalised matrix."""
    if has(FORM, "log"):
        x = x + states[0][0] + states[1][0]
        if has(FORM, "exp"):
            x = tl.exp(x)
    else:
        if has(FORM, "ranged"):
            x = steps.rescale(x, states[0][0] + states[1][0])
        x = x * states[0][1] * states[1][1]
    return x


@triton.jit(do_not_specialize=["batch", "pairs"])
def sinkhorn_forward(
    given: tl.tuple,
    sides: tl.tuple,
    start: "tl.tuple | None",
    out: tl.tuple,
    batch: int,
    inner: int,
    sizes: tl.tuple,
    pairs: int,
    offset: float,
    ODD: tl.constexpr,
    AXIS: tl.constexpr,
    TILE: tl.constexpr,
    FORM: tl.constexpr,
    QUICK: tl.constexpr,
) -> None:
    given, sides, out = (
        given,
        sides,
        out,
    )  # Else Triton 3.6 loses the constants in nested tuples when it passes them on.
    where = tl.program_id(0) * TILE[0], batch, inner, (sizes[0], sizes[1] * TILE[5])
    rules = rule_of(sides[0], where, AXIS, TILE, FORM), rule_of(sides[1], where, 3 - AXIS, TILE, FORM)
    begun = read_vector(start, 0.0 if has(FORM, "log") else 1.0, where, 3 - AXIS, TILE)
    x, begun, shifts = prepare(logits(given, rules, where, TILE, FORM), offset, begun, rules, AXIS, FORM)
    quick_x, quick_start, quick_rules = quick_problem(x, begun, rules, FORM)
    states = advance(quick_x, beginning(quick_start, rules, QUICK), quick_rules, pairs, ODD, AXIS, QUICK)
    if has(QUICK, "checked") and strayed(states, FORM):
        states = advance(x, beginning(begun, rules, FORM), rules, pairs, ODD, AXIS, FORM)
        finish(out, x, states, shifts, where, AXIS, TILE, FORM, FORM)
    else:
        states = in_form(states[0], rules[0], FORM), in_form(states[1], rules[1], FORM)
        finish(out, x, states, shifts, where, AXIS, TILE, FORM, FORM if has(FORM, "log") else QUICK)


@triton.jit
def finish(
    out: tl.tuple,
    x: tl.tensor,
    states: tl.tuple,
    shifts: tl.tuple,
    where: tl.tuple,
    AXIS: tl.constexpr,
    TILE: tl.constexpr,
    FORM: tl.constexpr,
    STATES: tl.constexpr,
) -> None:
    if has(FORM, "matrix"):
        write(out[0], scaled(x, states, STATES), where, TILE, FORM)
    else:
        plane: tl.constexpr = 0 if has(FORM, "log") else 1
        write_vector(out[0], states[0][plane] - shifts[0], where, AXIS, TILE)
        write_vector(out[1], states[1][plane] - shifts[1], where, 3 - AXIS, TILE)


@triton.jit
def pull_back(
    x: tl.tensor,
    states: tl.tuple,
    rules: tl.tuple,
    dx: tl.tensor,
    adjoints: tl.tuple,
    STEPS: tl.constexpr,
    AXIS: tl.constexpr,
    FORM: tl.constexpr,
) -> tl.tuple:
    """From STEPS half-steps after `states` back to them. A side's adjoints are its state's, and the sum of those so far."""
    if STEPS > 0:
        own, other = states
        after = half_step(x, own, other, rules[0], AXIS, FORM)
        swapped = adjoints[1], adjoints[0]
        dx, swapped = pull_back(x, (other, after), (rules[1], rules[0]), dx, swapped, STEPS - 1, 3 - AXIS, FORM)
        theirs, mine = swapped
        pulled = steps.retreat(mine[0], own, after, rules[0], FORM)
        dx += steps.pulled_entries(x, other, pulled, FORM)
        gathered = steps.gain(other, FORM) * steps.pulled_sums(x, other[0], pulled, 3 - AXIS, FORM)
        adjoints = (pulled[2], mine[1] + mine[0]), (theirs[0] + gathered, theirs[1])
    return dx, adjoints


@triton.constexpr_function
def is_parked(plane: int, form: str) -> bool:
    words = form.split()
    return ("log" in words or "ranged" in words, "log" not in words, "per_marginal" in words)[plane]


@triton.jit
def parking(scratch: tl.tensor, segment: int, plane: tl.constexpr, AXIS: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    rows: tl.constexpr = TILE[1] * TILE[3]
    columns: tl.constexpr = TILE[2] * TILE[4] * TILE[5]
    count: tl.constexpr = rows if AXIS == 2 else columns
    scratch += (segment * PLANES + plane) * (TILE[0] * (rows + columns)) + (0 if AXIS == 2 else TILE[0] * rows)
    return scratch + tl.arange(0, TILE[0])[:, None] * count + tl.arange(0, count)[None, :]


@triton.jit
def park(
    scratch: tl.tensor, segment: int, state: tl.tuple, AXIS: tl.constexpr, TILE: tl.constexpr, FORM: tl.constexpr
) -> None:
    for plane in tl.static_range(PLANES):
        if is_parked(plane, FORM):
            tl.store(parking(scratch, segment, plane, AXIS, TILE), tl.sum(state[plane], AXIS))


@triton.jit
def fetch_plane(
    scratch: tl.tensor, segment: int, plane: tl.constexpr, AXIS: tl.constexpr, TILE: tl.constexpr, FORM: tl.constexpr
) -> tl.tensor:
    pointers = parking(scratch, segment, plane, AXIS, TILE)
    return tl.expand_dims(tl.load(pointers) if is_parked(plane, FORM) else tl.zeros(pointers.shape, tl.float32), AXIS)


@triton.jit
def fetch(scratch: tl.tensor, segment: int, AXIS: tl.constexpr, TILE: tl.constexpr, FORM: tl.constexpr) -> tl.tuple:
    level = fetch_plane(scratch, segment, 0, AXIS, TILE, FORM)
    factor = fetch_plane(scratch, segment, 1, AXIS, TILE, FORM)
    ratio = fetch_plane(scratch, segment, 2, AXIS, TILE, FORM)
    return level, factor, ratio, tl.zeros_like(level), tl.zeros_like(level)


@triton.jit
def rerun(
    x: tl.tensor,
    states: tl.tuple,
    rules: tl.tuple,
    scratch: tl.tensor,
    segments: int,
    STEPS: tl.constexpr,
    AXIS: tl.constexpr,
    TILE: tl.constexpr,
    FORM: tl.constexpr,
) -> tl.tuple:
    """The states after the whole segments, and at the end. STEPS has the lengths of a whole one and of the last."""
    for segment in range(segments):
        park(scratch, segment, states[0], AXIS, TILE, FORM)
        park(scratch, segment, states[1], 3 - AXIS, TILE, FORM)
        states = advance(x, states, rules, STEPS[0] // 2, False, AXIS, FORM)
    tl.debug_barrier()  # A thread may fetch what another one parked.
    return states, advance(x, states, rules, STEPS[1] // 2, STEPS[1] % 2 == 1, AXIS, FORM)


@triton.jit
def unwind(
    x: tl.tensor,
    states: tl.tuple,
    rules: tl.tuple,
    seeds: tl.tuple,
    scratch: tl.tensor,
    segments: int,
    STEPS: tl.constexpr,
    AXIS: tl.constexpr,
    TILE: tl.constexpr,
    FORM: tl.constexpr,
) -> tl.tuple:
    """The gradient of the matrix through the half-steps, and the sides' adjoints at the start."""
    adjoints = (seeds[0], tl.zeros_like(seeds[0])), (seeds[1], tl.zeros_like(seeds[1]))
    dx, adjoints = pull_back(x, states, rules, tl.zeros_like(x), adjoints, STEPS[1], AXIS, FORM)
    for done in range(segments):
        segment = segments - 1 - done
        parked = fetch(scratch, segment, AXIS, TILE, FORM), fetch(scratch, segment, 3 - AXIS, TILE, FORM)
        dx, adjoints = pull_back(x, parked, rules, dx, adjoints, STEPS[0], AXIS, FORM)
    return dx * steps.sign(x) if has(FORM, "absolute") else dx, adjoints


@triton.jit
def seeds_of(
    grad: tl.tuple,
    x: tl.tensor,
    last: tl.tuple,
    where: tl.tuple,
    AXIS: tl.constexpr,
    TILE: tl.constexpr,
    FORM: tl.constexpr,
) -> tl.tuple:
    """The adjoints of the last states."""
    plane: tl.constexpr = 2 if has(FORM, "per_marginal") else 1
    if not has(FORM, "matrix"):
        first, second = read_vector(grad[0], 0.0, where, AXIS, TILE), read_vector(grad[1], 0.0, where, 3 - AXIS, TILE)
    elif has(FORM, "log"):
        g = direct_gradient(grad, x, last, where, TILE, FORM)
        first, second = tl.sum(g, AXIS, keep_dims=True), tl.sum(g, 3 - AXIS, keep_dims=True)
    else:
        if has(FORM, "ranged"):
            x = steps.rescale(x, last[0][0] + last[1][0])
        g = read(grad[0], where, TILE, FORM) * x
        first, second = tl.sum(g * last[1][1], AXIS, keep_dims=True), tl.sum(g * last[0][1], 3 - AXIS, keep_dims=True)
    if not has(FORM, "log"):
        first, second = first * last[0][plane], second * last[1][plane]
    return first, second


@triton.jit
def direct_gradient(
    grad: tl.tuple, x: tl.tensor, last: tl.tuple, where: tl.tuple, TILE: tl.constexpr, FORM: tl.constexpr
) -> tl.tensor:
    """The gradient of the matrix if the last states are held still."""
    g = read(grad[0], where, TILE, FORM)
    if has(FORM, "exp"):
        g *= scaled(x, last, FORM)
    elif not has(FORM, "log"):
        g = scaled(g, last, FORM)
    return g


@triton.jit
def deliver(
    out: tl.tuple,
    dx: tl.tensor,
    adjoints: tl.tuple,
    grad: tl.tuple,
    last: tl.tuple,
    problem: tl.tuple,
    where: tl.tuple,
    AXIS: tl.constexpr,
    TILE: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    """Write the gradients. The matrix is read again, to leave its registers to the loop."""
    given, sides, rules, shifts = problem
    p = logits(given, rules, where, TILE, FORM)
    if has(FORM, "matrix"):
        dx += direct_gradient(grad, p - shifts[0] - shifts[1], last, where, TILE, FORM)
    if has(FORM, "softmax"):
        axis: tl.constexpr = 2 if has(FORM, "softmax_rows") else 1
        dx = p * (dx - tl.sum(padded_with(dx * p, 0.0, rules, FORM), axis, keep_dims=True))
    write(out[0], dx, where, TILE, FORM)
    write_vector(out[1], adjoints[0][1] * (1.0 if has(FORM, "log") else sides[0][1]), where, AXIS, TILE)
    write_vector(out[2], adjoints[1][1] * (1.0 if has(FORM, "log") else sides[1][1]), where, 3 - AXIS, TILE)
    write_vector(out[3], adjoints[1][0], where, 3 - AXIS, TILE)


@triton.jit(do_not_specialize=["batch", "pairs"])
def sinkhorn_backward(
    given: tl.tuple,
    sides: tl.tuple,
    start: "tl.tuple | None",
    grad: tl.tuple,
    out: tl.tuple,
    scratch: tl.tensor,
    batch: int,
    inner: int,
    sizes: tl.tuple,
    pairs: int,
    offset: float,
    STEPS: tl.constexpr,
    SAFE_STEPS: tl.constexpr,
    AXIS: tl.constexpr,
    TILE: tl.constexpr,
    FORM: tl.constexpr,
    QUICK: tl.constexpr,
) -> None:
    """Persistent, so that the scratch does not grow with the batch."""
    given, sides, grad, out = given, sides, grad, out  # as in the forward
    parked: tl.constexpr = PLANES * TILE[0] * (TILE[1] * TILE[3] + TILE[2] * TILE[4] * TILE[5])
    scratch += tl.program_id(0).to(tl.int64) * pairs * parked
    for block in range(tl.program_id(0), tl.cdiv(batch, TILE[0]), tl.num_programs(0)):
        where = tl.cast(block, tl.int32) * TILE[0], batch, inner, (sizes[0], sizes[1] * TILE[5])
        rules = rule_of(sides[0], where, AXIS, TILE, FORM), rule_of(sides[1], where, 3 - AXIS, TILE, FORM)
        begun = read_vector(start, 0.0 if has(FORM, "log") else 1.0, where, 3 - AXIS, TILE)
        x, begun, shifts = prepare(logits(given, rules, where, TILE, FORM), offset, begun, rules, AXIS, FORM)
        problem = given, sides, rules, shifts
        quick_x, quick_start, quick_rules = quick_problem(x, begun, rules, FORM)
        segments = pairs // (STEPS[0] // 2)
        states = beginning(quick_start, rules, QUICK)
        states, last = rerun(quick_x, states, quick_rules, scratch, segments, STEPS, AXIS, TILE, QUICK)
        if has(QUICK, "checked") and strayed(last, FORM):
            states, last = rerun(x, beginning(begun, rules, FORM), rules, scratch, pairs, SAFE_STEPS, AXIS, TILE, FORM)
            seeds = seeds_of(grad, x, last, where, AXIS, TILE, FORM)
            dx, adjoints = unwind(x, states, rules, seeds, scratch, pairs, SAFE_STEPS, AXIS, TILE, FORM)
            deliver(out, dx, adjoints, grad, last, problem, where, AXIS, TILE, FORM)
        else:
            last = in_form(last[0], rules[0], FORM), in_form(last[1], rules[1], FORM)
            seeds = seeds_of(grad, x, last, where, AXIS, TILE, FORM if has(FORM, "log") else QUICK)
            dx, adjoints = unwind(quick_x, states, quick_rules, seeds, scratch, segments, STEPS, AXIS, TILE, QUICK)
            if has(FORM, "log"):
                dx *= quick_x
            deliver(out, dx, adjoints, grad, last, problem, where, AXIS, TILE, FORM if has(FORM, "log") else QUICK)
        tl.debug_barrier()


class Plan(NamedTuple):
    tile: Tile
    segment: int  # even, so that every segment starts on the same side


def plan(x: Tensor) -> Plan:
    """A thread's share of a matrix is near square, which makes for the fewest shuffles and the shortest vectors."""
    height, width = map(runtime.next_power_of_2, x.shape[-2:])
    share = min(height * width, 32 if height * width <= 1024 else 64)
    columns = min(width, max(share // height, 1 << (share.bit_length() // 2)))
    rows, run = share // columns, min(longest_run(x), columns)
    threads = height * width // share
    tile = Tile(max(32 // threads, 1), height // rows, width // columns, rows, columns // run, run)
    return Plan(tile, 4 if share <= 32 else 2)


def _launch(
    kernel: object,
    programs: int,
    operands: Operands,
    recipe: Recipe,
    tile: Tile,
    tensors: tuple[object, ...],
    per_marginal: bool = False,
    **options: object,
) -> None:
    x = operands.x
    outer, inner, rows, columns = x.shape
    words = {
        "padded": (rows, columns) != (tile.height, tile.width),
        "per_marginal": per_marginal,
        "matrix": recipe.matrix,
        "softmax": recipe.softmax != 0,
        "softmax_rows": recipe.softmax == -1,
        "exp": recipe.exp,
    }
    quick = {"log": False, "ranged": False, "checked": recipe.log or recipe.matrix}
    marginals = operands.first, operands.second
    runtime.launch(
        kernel,
        programs,
        x.device,
        (matrix_operand(x, tile), operands.scale, matrix_operand(operands.bias, tile)),
        tuple((vector_operand(m), *numbers(side)) for m, side in zip(marginals, recipe.sides, strict=True)),
        vector_operand(operands.start),
        *tensors,
        outer * inner,
        inner,
        (rows, columns // tile.run),
        recipe.half_steps // 2,
        recipe.offset,
        AXIS=3 + recipe.first_dim,
        TILE=tuple(tile),
        FORM=form(recipe, operands, **words),
        QUICK=form(recipe, operands, **words, **quick),
        num_warps=tile.warps,
        **options,
    )


def _vector(x: Tensor, dim: int) -> Tensor:
    """For the side that sums over `dim`."""
    return tape.allocate(x, (*x.shape[:2], x.shape[-3 - dim]), torch.float32)


def forward(operands: Operands, recipe: Recipe) -> list[Tensor]:
    """The matrix, or the first and the second side's vectors."""
    x, tile = operands.x, plan(operands.x).tile
    if recipe.matrix:
        results = [tape.allocate(x, x.shape, recipe.torch_dtype)]
    else:
        results = [_vector(x, recipe.dim(side)) for side in (0, 1)]
    out = (matrix_operand(results[0], tile),) if recipe.matrix else tuple(results)
    blocks = runtime.ceil_div(x.shape[0] * x.shape[1], tile.matrices)
    _launch(sinkhorn_forward, blocks, operands, recipe, tile, (out,), ODD=recipe.half_steps % 2 == 1)
    return results


def backward(grads: list[Tensor], operands: Operands, recipe: Recipe, vectors: bool) -> list[Tensor | None]:
    """The gradients of `x * scale + bias` and, with `vectors`, of the marginals and the start."""
    x = operands.x
    tile, segment = plan(x)
    affine = operands.scale is not None or operands.bias is not None
    dx = tape.allocate(x, x.shape, torch.float32 if affine else x.dtype)
    others = [
        _vector(x, recipe.dim(side)) if vectors and vector is not None else None
        for side, vector in zip((0, 1, 1), operands[1:4], strict=True)
    ]
    blocks = runtime.ceil_div(x.shape[0] * x.shape[1], tile.matrices)
    programs = min(blocks, runtime.hardware(x.device).processors * max(16 // tile.warps, 1))
    parked = max(recipe.half_steps // 2, 1) * PLANES.value * tile.matrices * (tile.height + tile.width)
    tensors = (
        (matrix_operand(grads[0], tile),) if recipe.matrix else tuple(map(vector_operand, grads)),
        (matrix_operand(dx, tile), *others),
        tape.allocate(x, (programs, parked), torch.float32),
    )
    lengths = {"STEPS": (segment, recipe.half_steps % segment), "SAFE_STEPS": (2, recipe.half_steps % 2)}
    _launch(sinkhorn_backward, programs, operands, recipe, tile, tensors, vectors and not recipe.log, **lengths)
    return [dx, *others]
