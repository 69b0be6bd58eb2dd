"""The body for Hopper, in Gluon. Some warps of a program load, and the others multiply.

Two programs form a cluster, and each loads half of the operand that their tiles share for both.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .consumers import Consumer, consume
from .producers import load_inputs, load_operands
from .ptx import declare_barriers, leave_with_cluster, meet_cluster, wait_for_stores
from .rings import initialise_barriers
from .staging import allocate

REGISTERS = 168  # for each thread at the launch. The producers then hand most of theirs to the consumers.


@gluon.jit
def _producer(jobs: gl.tuple, COUNT: gl.constexpr, barriers: gl.tensor, WARP: gl.constexpr, FORM: gl.constexpr) -> None:
    """Warps come in fours. The first loads the operands, others may help to gather one, and two load the inputs."""
    meet_cluster()
    if WARP == 0 or FORM.gatherers > WARP:
        count = 0
        for j in gl.static_range(COUNT):
            count = load_operands(jobs[j], barriers, count, WARP, FORM)
    elif WARP >= 2 and len(jobs[0].inputs) > 0:
        load_inputs(jobs[0], barriers, WARP - 2, FORM)
    leave_with_cluster()


@gluon.jit
def _consumer(jobs: gl.tuple, COUNT: gl.constexpr, me: Consumer, FORM: gl.constexpr) -> None:
    meet_cluster()
    count = 0
    for j in gl.static_range(COUNT):
        count = consume(jobs[j], me, count, FORM)
    wait_for_stores(0)
    leave_with_cluster()


@gluon.jit
def run_specialised(jobs: gl.tuple, COUNT: gl.constexpr, FORM: gl.constexpr) -> None:
    for j in gl.static_range(COUNT):  # Neither the turns nor the inputs' ring pass from one job to the next.
        gl.static_assert(FORM.block < FORM.rows or (COUNT == 1 and len(jobs[j].inputs) == 0))
        gl.static_assert((COUNT == 1 and FORM.gatherers <= 2) or len(jobs[j].inputs) == 0)
    memory, barriers = allocate(), declare_barriers()
    initialise_barriers(barriers, FORM)
    gl.warp_specialize(
        [
            (_consumer, (jobs, COUNT, Consumer(memory, barriers, 0, 0), FORM)),
            (_consumer, (jobs, COUNT, Consumer(memory, barriers, 1, FORM.rows - FORM.block), FORM)),
            (_producer, (jobs, COUNT, barriers, 0, FORM)),
            (_producer, (jobs, COUNT, barriers, 1, FORM)),
            (_producer, (jobs, COUNT, barriers, 2, FORM)),
            (_producer, (jobs, COUNT, barriers, 3, FORM)),
        ],
        [4, 1, 1, 1, 1],
        [240, 24, 24, 24, 24],
    )
