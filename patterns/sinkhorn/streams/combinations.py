"""A collapse or a mixing of streams, from its contraction to the branch that is added to it."""

from collections.abc import Container, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import fx

from ....kernels.sinkhorn.streams.spec import MOST_STREAMS
from ...core.calls import call_of
from ...core.graph import aten, fake, is_cast, is_hidden_cast, is_visible, known_equal, size_hint, source_of
from ...core.steps import Axes, Slice, coalesced, moved
from ...core.view import View, steps_of, view_of
from .contractions import Contraction, Operand, contractions_at, visible_sources
from .layouts import STREAM, Layout, joined, rearranges

ANCHORS = aten.bmm.default, aten.sum.dim_IntList, aten.slice.Tensor, aten.select.int


class Addend(NamedTuple):
    branch: Operand
    gates: Operand


@dataclass(frozen=True)
class Combination:
    """Some of a contraction's outputs, as `node` has them."""

    contraction: fx.Node
    anchor: fx.Node
    node: fx.Node
    roles: Axes
    nodes: frozenset[fx.Node]
    x: fx.Node
    layout: Layout  # of `x`
    coefficients: Operand
    outputs: Any
    first_output: int | None = None  # if they are a slice
    addend: Addend | None = None

    @property
    def inputs(self) -> list[fx.Node]:
        return [self.x, *(it.view.base for it in (self.coefficients, *(self.addend or ())))]

    def at(self, node: fx.Node, roles: Axes, **changes: Any) -> "Combination":
        return replace(self, node=node, roles=roles, nodes=self.nodes | {node}, **changes)


def _keeps_values(node: fx.Node) -> bool:
    if is_cast(node):
        return is_hidden_cast(node) or fake(node).itemsize > fake(source_of(node)).itemsize
    return rearranges(steps_of(node) or ())


def _streams_of(found: Contraction, claimed: Container[fx.Node]) -> tuple[View, Layout] | None:
    """As far back as they go, so that all their uses have the same."""
    for source in reversed(visible_sources(found.wide.node, claimed)):
        view = view_of(found.wide.node, lambda it, source=source: it is source)  # type: ignore[misc]
        if all(map(_keeps_values, view.nodes)) and fake(source).is_floating_point():
            axes = dict(zip(found.wide.labels, view.axes, strict=True))
            spans = (joined(map(axes.__getitem__, it)) for it in (found.tokens, found.summed, found.width))
            if layout := Layout.of_base(*spans):
                return view, layout
    return None


def _sliced(whole: Combination, user: fx.Node) -> Combination | None:
    step = next(iter(steps_of(user) or ()), None)
    if not isinstance(step, Slice) or not isinstance(start := step.bounds[0] or 0, int) or start < 0:
        return None
    is_outputs = [span.axis for span in coalesced(whole.roles[step.dim])] == [STREAM]
    if not (is_outputs and known_equal((step.before[step.dim], step.bounds[2]), (whole.outputs, 1))):
        return None
    roles = moved(whole.roles, steps_of(user) or ())
    return whole.at(user, roles, anchor=user, outputs=step.after[step.dim], first_output=start)


def _parts(whole: Combination) -> list[Combination]:
    """One contraction may give the collapse and the mixing together, which are then sliced apart."""
    parts = sorted(filter(None, (_sliced(whole, it) for it in whole.node.users)), key=lambda it: it.first_output or 0)
    ends = [(part.first_output or 0) + (size_hint(part.outputs) or 0) for part in parts]
    overlap = any(end > (part.first_output or 0) for end, part in zip(ends, parts[1:], strict=False))
    return [] if overlap or len(parts) < len(whole.node.users) else parts


def _with_branch(mixed: Combination, add: fx.Node, claimed: Container[fx.Node]) -> Combination | None:
    others = [it for it in add.all_input_nodes if it is not mixed.node]
    if add.target is not aten.add.Tensor or add.kwargs["alpha"] != 1 or call_of(add).writes or len(others) != 1:
        return None
    view, layout = view_of(others[0], lambda it: False), Layout.of(mixed.roles)
    alone = all(len(it.users) == 1 for it in (view.base, *view.nodes))
    alike = all(known_equal(fake(it).shape, fake(add).shape) for it in add.all_input_nodes)
    for found in contractions_at(view.base) if layout and alone and alike and rearranges(view.steps) else ():
        if not found.summed and known_equal(Layout.of(moved(found.roles, view.steps)), layout):
            branch, gates = found.rows(claimed), found.coefficients(claimed)
            if branch and gates:
                nodes = mixed.nodes.union(found.nodes, view.nodes, branch.view.nodes, gates.view.nodes)
                return replace(mixed, nodes=nodes).at(add, mixed.roles, addend=Addend(branch, gates))
    return None


def _onwards(start: Combination) -> list[Combination]:
    """Through the views and casts that are its only use."""
    chain = [start]
    while len((last := chain[-1]).node.users) == 1:
        (user,) = last.node.users
        if (steps := () if is_cast(user) else steps_of(user)) is None or not rearranges(steps):
            break
        chain.append(last.at(user, moved(last.roles, steps)))
    return chain


def _best_end(start: Combination, claimed: Container[fx.Node]) -> Combination | None:
    """Where it is narrowest, and in the streams' own order if it ever is."""
    chain = _onwards(start)
    if len(users := list(chain[-1].node.users)) == 1 and (added := _with_branch(chain[-1], users[0], claimed)):
        chain = _onwards(added)
    ends = [(it, layout) for it in chain if is_visible(it.node) and (layout := Layout.of(it.roles))]
    ends.sort(key=lambda end: (fake(end[0].node).itemsize, not end[1].orders_like(start.layout)))
    return ends[0][0] if ends else None


def combinations_at(node: fx.Node, claimed: Container[fx.Node]) -> Iterator[Combination]:
    for found in contractions_at(node):
        streams, outputs = found.size_of(found.summed), found.size_of(found.outputs)
        if not 2 <= (size_hint(streams) or 0) <= MOST_STREAMS:
            continue
        if (x := _streams_of(found, claimed)) is None or (coefficients := found.coefficients(claimed)) is None:
            continue
        nodes = frozenset([*found.nodes, *x[0].nodes, *coefficients.view.nodes])
        whole = Combination(node, node, node, found.roles, nodes, x[0].base, x[1], coefficients, outputs)
        parts = _parts(_onwards(whole)[-1]) if (size_hint(outputs) or 0) > (size_hint(streams) or 0) else []
        if all((size_hint(part.outputs) or MOST_STREAMS + 1) <= MOST_STREAMS for part in parts or [whole]):
            yield from filter(None, (_best_end(part, claimed) for part in parts or [whole]))
        return
