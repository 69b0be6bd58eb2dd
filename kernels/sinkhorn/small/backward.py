"""The gradient of Sinkhorn on small matrices, for which nothing but the inputs is saved.

A program reruns the forward, parks the vectors every few half-steps, and replays a segment at a time, last first.
Of a pair, the first is the side that goes next.
"""

import triton
import triton.language as tl

from .. import steps
from ..steps import has
from ..tiles import offset_of
from .forward import advance, beginning, half_step, in_form, quick_problem, scaled, strayed
from .io import logits, padded_with, prepare, read, read_vector, rule_of, write, write_vector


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
    """From STEPS half-steps after `states` back to them. A side's adjoints are its state's, and their sum so far."""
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
def parked_before(plane: int, form: str) -> int:
    """How many of a state's planes before this one later steps, or their gradients, depend on."""
    words = form.split()
    return ("log" in words or "ranged" in words, "log" not in words, "per_marginal" in words)[:plane].count(True)


@triton.constexpr_function
def is_parked(plane: int, form: str) -> bool:
    return bool(parked_before(plane + 1, form) > parked_before(plane, form))


@triton.jit
def parking(
    scratch: tl.tensor, segment: int, plane: tl.constexpr, AXIS: tl.constexpr, TILE: tl.constexpr, FORM: tl.constexpr
) -> tl.tensor:
    rows: tl.constexpr = TILE[1] * TILE[3]
    columns: tl.constexpr = TILE[2] * TILE[4] * TILE[5]
    count: tl.constexpr = rows if AXIS == 2 else columns
    scratch += (segment * parked_before(3, FORM) + parked_before(plane, FORM)) * (TILE[0] * (rows + columns))
    scratch += 0 if AXIS == 2 else TILE[0] * rows
    return scratch + tl.arange(0, TILE[0])[:, None] * count + tl.arange(0, count)[None, :]


@triton.jit
def park(
    scratch: tl.tensor, segment: int, state: tl.tuple, AXIS: tl.constexpr, TILE: tl.constexpr, FORM: tl.constexpr
) -> None:
    for plane in tl.static_range(3):
        if is_parked(plane, FORM):
            tl.store(parking(scratch, segment, plane, AXIS, TILE, FORM), tl.sum(state[plane], AXIS))


@triton.jit
def fetch_plane(
    scratch: tl.tensor, segment: int, plane: tl.constexpr, AXIS: tl.constexpr, TILE: tl.constexpr, FORM: tl.constexpr
) -> tl.tensor:
    pointers = parking(scratch, segment, plane, AXIS, TILE, FORM)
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
    elif has(FORM, "logits"):
        dx *= p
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
    AXIS: tl.constexpr,
    TILE: tl.constexpr,
    FORM: tl.constexpr,
    QUICK: tl.constexpr,
) -> None:
    """Persistent, so that the scratch does not grow with the batch."""
    given, sides, grad, out = given, sides, grad, out  # as in the forward
    parked: tl.constexpr = parked_before(3, FORM) * TILE[0] * (TILE[1] * TILE[3] + TILE[2] * TILE[4] * TILE[5])
    segments = pairs // (STEPS[0] // 2)
    scratch += tl.program_id(0).to(tl.int64) * segments * parked
    for block in range(tl.program_id(0), tl.cdiv(batch, TILE[0]), tl.num_programs(0)):
        where = tl.cast(block, tl.int32) * TILE[0], batch, inner, (sizes[0], sizes[1] * TILE[5])
        rules = rule_of(sides[0], where, AXIS, TILE, FORM), rule_of(sides[1], where, 3 - AXIS, TILE, FORM)
        begun = read_vector(start, 0.0 if has(FORM, "log") else 1.0, where, 3 - AXIS, TILE)
        x, begun, shifts = prepare(
            logits(given, rules, where, TILE, FORM), offset_of(sides, offset), begun, rules, AXIS, FORM
        )
        problem = given, sides, rules, shifts
        quick_x, quick_start, quick_rules = quick_problem(x, begun, rules, FORM)
        states = beginning(quick_start, rules, QUICK)
        states, last = rerun(quick_x, states, quick_rules, scratch, segments, STEPS, AXIS, TILE, QUICK)
        if has(QUICK, "checked") and strayed(last, FORM):
            states, last = rerun(x, beginning(begun, rules, FORM), rules, scratch, segments, STEPS, AXIS, TILE, FORM)
            seeds = seeds_of(grad, x, last, where, AXIS, TILE, FORM)
            dx, adjoints = unwind(x, states, rules, seeds, scratch, segments, STEPS, AXIS, TILE, FORM)
            deliver(out, dx, adjoints, grad, last, problem, where, AXIS, TILE, FORM)
        else:
            last = in_form(last[0], rules[0], FORM), in_form(last[1], rules[1], FORM)
            seeds = seeds_of(grad, x, last, where, AXIS, TILE, FORM if has(FORM, "log") else QUICK)
            dx, adjoints = unwind(quick_x, states, quick_rules, seeds, scratch, segments, STEPS, AXIS, TILE, QUICK)
            if has(FORM, "log"):
                dx *= quick_x
            deliver(out, dx, adjoints, grad, last, problem, where, AXIS, TILE, FORM if has(FORM, "log") else QUICK)
        tl.debug_barrier()
