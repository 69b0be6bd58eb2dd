"""The rule for Sinkhorn loops. Each is proposed at its last reduction."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from torch import fx

from ..core.calls import call_of, name_of
from ..core.candidate import Candidate
from ..core.graph import aten
from ..core.rule import NoMatch, RulePass, Search
from .alternation import ANCHORS, Reduction, alternations
from .axes import Views, may_be_view
from .matrix.candidate import MatrixLoop
from .matrix.half_steps import HalfSteps
from .matrix.loops import Step, loops
from .matrix.neighbours import Neighbours
from .operations import operation_of
from .vectors.candidates import StoredLoop
from .vectors.loops import Cutter, Loop
from .vectors.matrices import Matrices
from .vectors.tiled import TiledLoop

SINKHORN = RulePass("sinkhorn", family="sinkhorn")

_WORTH_REPORTING = 4  # reductions in a row
_ARITHMETIC = ("add", "sub", "mul", "div", "exp", "log")
Options = Callable[[], Iterator[Candidate | NoMatch]]


def _on_the_matrix(steps: list[Step], views: Views) -> Iterator[Candidate]:
    yield (best := MatrixLoop.of(steps, views, with_neighbours=True))
    if best.neighbours != Neighbours(best.entrance):
        yield MatrixLoop.of(steps, views, with_neighbours=False)


def _on_vectors(loop: Loop, on_points: set[fx.Node]) -> Iterator[Candidate]:
    if loop.points:
        yield TiledLoop.of(loop, loop.points, on_points)
    if len(loop.steps) > 1:
        yield StoredLoop.of(loop) if loop.is_uniform else TiledLoop.of(loop, None)


def _missed(run: Sequence[Reduction]) -> Iterator[NoMatch]:
    """It names the first op in the last iteration that is more than arithmetic, if there is one."""
    between, pending = {run[-3].node}, [run[-3].node]
    while pending:
        pending += (new := [user for user in pending.pop().users if user < run[-1].node and user not in between])
        between.update(new)
    ordinary = {*(reduction.node for reduction in run), *filter(may_be_view, between)}
    others = (node for node in sorted(between - ordinary) if node.target not in (aten.amax.default, aten.max.dim))
    odd = next((node for node in others if operation_of(node).op not in _ARITHMETIC), None)
    cause = "a half-step does not follow from one matrix and the sums before it alone, or is also read elsewhere"
    if odd is not None:
        cause = f"the op has no half-step with this `{name_of(call_of(odd).node)}` in it"
    yield NoMatch(f"{len(run)} reductions take turns on rows and columns, but {cause}")


def _runs(chain: Sequence[Reduction], taken: set[fx.Node]) -> list[list[Reduction]]:
    return [list(run) for is_taken, run in itertools.groupby(chain, lambda it: it.node in taken) if not is_taken]


def _options_by_anchor(graph: fx.Graph) -> dict[fx.Node, Options]:
    views, found, taken = Views(), dict[fx.Node, Options](), set[fx.Node]()
    matrices, on_points = Matrices(views), set[fx.Node]()
    for steps in loops(HalfSteps(graph, views)):
        found[steps[-1].sums.anchor] = partial(_on_the_matrix, steps, views)
        taken.update(step.sums.anchor for step in steps)
    for chain in alternations(graph):
        for loop in [loop for run in _runs(chain, taken) for loop in Cutter(run, views, matrices).loops()]:
            found[loop.steps[-1].reduction.node] = partial(_on_vectors, loop, on_points)
            on_points.update((loop.region | loop.points.region).nodes if loop.points else ())
            taken.update(step.reduction.node for step in loop.steps)
        found |= {run[-1].node: partial(_missed, run) for run in _runs(chain, taken) if len(run) >= _WORTH_REPORTING}
    return found


@SINKHORN.rule(*ANCHORS)
def find(search: Search, anchor: fx.Node) -> Iterator[Candidate | NoMatch]:
    if options := search.once(_options_by_anchor, search.graph).get(anchor):
        yield from options()
