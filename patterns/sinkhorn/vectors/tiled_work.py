"""The work of the tiled Sinkhorn op. An entry costs instructions, and with many features the tensor cores' time too."""

from ....kernels.formula.programs import operations_in
from ....kernels.sinkhorn.tiled import tiling
from ....kernels.sinkhorn.tiled.entries import Tile
from ....kernels.sinkhorn.tiled.factors import STEPS
from ....kernels.sinkhorn.tiled.sides import Form
from ....kernels.sinkhorn.tiled.spec import Spec, T, Wanted, formula_of
from ....kernels.sizes import ceil_div, round_up
from ...core.cards import Card
from ...core.work import HOST_OP, Kernel, Work
from ..cost import UNTRIED

# For each entry, the multiply-adds that take as long.
LOG_STEP, LINEAR_STEP, UNITS, TERMS = 10, 6, 2.4, 3
FEATURE = {"product": 1, "distance": 1.6}
LOADED_FEATURE = 4  # one that does not stay in registers
CHEAP, OTHER_OPERATION = 1.5, 4  # in a formula
GRADIENT, MORE_STEPS, FAR_STEP = 70, 20, 12  # once; for each `STEPS` after the first; for each step that is not near
PULL = 3  # times a feature's

CHEAP_OPERATIONS = {"add", "sub", "mul", "div", "neg", "abs", "maximum", "minimum", "lt", "le", "eq", "ne", "where"}
DEEP = 1.37  # how much longer a product takes if its factors do not stay in registers
STREAMED = 1.16  # how much longer a stored matrix takes than its bytes
MERGE = 0.09e-6  # seconds for each part of a block
FAR_SHARE = 0.25  # of the half-steps, assumed where the scale stays
HOST_LAUNCH = 26e-6  # seconds, with a share of the kernels around the op. The launches have no tensor maps.
FORWARD_STEPS, BACKWARD_STEPS = 3, 6  # of a plan, besides its passes over the matrix


def _formula(form: Form) -> float:
    return sum(CHEAP if name in CHEAP_OPERATIONS else OTHER_OPERATION for name in operations_in(form.program))


def _features(form: Form, features: int) -> float:
    return features * (LOADED_FEATURE if form.deep else FEATURE[form.source]) if form.source in FEATURE else 0


def _products(card: Card, form: Form, depth: int) -> float:
    """As multiply-adds outside the tensor cores."""
    if form.source != "halves":
        return 0
    products = (2 * form.halves - 1) * round_up(depth, form.depth) * (DEEP if form.deep else 1)
    return products * card.profile.fp32 / card.profile.fused_half


def _pass(card: Card, tile: Tile, matrices: int, sides: tuple[int, int], each: float, traffic: float) -> Kernel:
    device, blocks = card.device, matrices * ceil_div(sides[0], tile.rows)
    parts = tiling.parts_of(device, tile, blocks, sides[1])
    tiles = tiling.rounds(device, tile, blocks, sides[1], parts) * device.sm_count * tile.resident
    slower = 1 if device.hopper else UNTRIED
    return Kernel(traffic, 2 * tiles * tile.rows * tile.width * each * slower, "fp32", waits=MERGE * parts)


def _step_cost(card: Card, form: Form, features: int) -> float:
    """The tensor cores and the threads overlap, but not quite."""
    threads = (LOG_STEP if form.log else LINEAR_STEP) + UNITS * (form.source == "halves") + TERMS * form.terms
    threads += _features(form, features) + _formula(form)
    return float((threads**3 + _products(card, form, features) ** 3) ** (1 / 3))


def _gradient_cost(card: Card, form: Form, features: int, half_steps: int, far: float) -> float:
    chunk = tiling.gradient_chunk(form, features)
    steps = MORE_STEPS * ((half_steps - 1) // STEPS.value) + FAR_STEP * far * half_steps * form.log
    points = _features(form, features) + PULL * _features(form, min(chunk, features))
    return float(GRADIENT + steps + 2 * _formula(form) + points + _products(card, form, features + chunk))


def _in_one_call(kernels: list[Kernel], others: int, peak_bytes: int) -> Work:
    return Work((*kernels, *[Kernel(0)] * others), HOST_OP + HOST_LAUNCH * (len(kernels) + others), peak_bytes)


def work(
    card: Card,
    spec: Spec,
    batch: int,
    rows: int,
    columns: int,
    features: int,
    wanted: Wanted,
    annealed: bool,
) -> Work:
    """Of the forward, and of the backward if any gradient is `wanted`. An `annealed` scale changes between steps."""
    stored, device, ways = spec.source == "stored", card.device, ((rows, columns), (columns, rows))
    numbers = max((int(name.label[1:]) + 1 for name in formula_of(spec).variables - {T}), default=0)
    features = 0 if stored else features
    form = tiling.form_of(device, spec, features, spec.source == "product", numbers)
    lines = batch * sum(round_up(side, tiling.padding(device, form)) for side in (rows, columns))
    points = lines * 4 * (round_up(features, form.depth) if form.source == "halves" else features)
    traffic, each = STREAMED * batch * rows * columns * 4 if stored else points, _step_cost(card, form, features)
    sweeps = [_pass(card, tiling.sweep_tile(device, form, at == 0), batch, ways[at], each, traffic) for at in (0, 1)]
    held = points + 4 * lines * (6 + spec.steps_of(0))  # with the tables and the sums
    forward = _in_one_call([sweeps[step % 2] for step in range(spec.half_steps)], FORWARD_STEPS, held)
    if not any(wanted):
        return forward
    kernels = [sweeps[1 - step % 2] for step in range(not wanted.start, spec.half_steps)]
    each = _gradient_cost(card, form, features, spec.half_steps, 1 if annealed else FAR_SHARE)
    for side in (0, 1):
        if wanted[side] or wanted[2 + side]:
            chunks = max(ceil_div(features, tiling.gradient_chunk(form, features)), 1) if wanted[side] else 1
            kernels.append(
                _pass(card, tiling.gradient_tile(device, form), batch * chunks, ways[side], each, 2 * traffic)
            )
    held += 4 * lines * (5 * spec.steps_of(0) + round_up(spec.half_steps, STEPS.value))
    return forward.then(_in_one_call(kernels, BACKWARD_STEPS, held))
