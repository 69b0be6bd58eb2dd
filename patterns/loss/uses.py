"""Which of a product's descendants an op can replace, which stay, and whether their gradients meet in one scalar."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import fx

from ...kernels.formula.expr import Expr
from ...kernels.formula.gradient import is_curved
from ..core import pointwise
from ..core.calls import FINAL, STALE, call_of, opaque
from ..core.graph import aten, fake, is_alias, is_spare, is_visible, known_equal
from . import sharding
from .descendants import Descendants
from .logits import ARGMAX, LOG_P, LOG_SUM, PEAK, PICKED, WEIGHTED, Group, Logits, Rows, results_in


def users_of(node: fx.Node) -> Iterator[fx.Node]:
    """Without an op's spare results, and the likes of `zeros_like`."""
    for user in node.users:
        if not is_spare(user) and not pointwise.reads_only_the_shape(user):
            yield user


def normalised(descendants: Descendants, nodes: Iterable[fx.Node]) -> list[fx.Node]:
    return list(filter(descendants.is_normalised, nodes))


def _outputs(descendants: Descendants) -> dict[Group, list[fx.Node]]:
    """The first tensors of rows that the program has and the statistics can give, for the groups with a softmax.

    One that applies a mask counts too. It may leave those before it without a user.
    """
    outputs: dict[Group, list[fx.Node]] = {}
    settled: set[fx.Node] = set()
    for node, rows in descendants.values.items():
        if not isinstance(rows, Rows):
            if descendants.is_output(node):
                outputs.setdefault(descendants.as_rows(node).group, []).append(node)
            continue
        if follows := settled.issuperset(given for given in node.all_input_nodes if given in descendants.values):
            settled.add(node)
        wanted = not follows or (descendants.applies_masks and node in descendants.masks)
        if wanted and is_visible(node) and not call_of(node).writes and rows.is_whole and sharding.is_whole(node):
            settled.add(node)
            outputs.setdefault(rows.group, []).append(node)
    return {group: nodes for group, nodes in outputs.items() if normalised(descendants, nodes)}


def _group_of(lifted: Any) -> Group | None:
    group: Group | None = (lifted[0] if isinstance(lifted, tuple) else lifted).group
    return group


@dataclass(frozen=True)
class Objective:
    node: fx.Node  # the scalar
    formula: Expr  # its gradient is that of this formula's sum over the rows
    tail: set[fx.Node]  # from the outputs to the scalar
    has_metrics: bool = False  # whether other results could pass a gradient too


class Uses:
    """The readings of one product, along its rows and along its columns, taken together."""

    def __init__(self, readings: Sequence[Descendants]) -> None:
        self.outputs = {
            (descendants, group): nodes for descendants in readings for group, nodes in _outputs(descendants).items()
        }
        self._outputs = {node for nodes in self.outputs.values() for node in nodes}
        self._known = {
            node
            for descendants in readings
            for node, lifted in descendants.values.items()
            if _group_of(lifted) is None or (descendants, _group_of(lifted)) in self.outputs
        }
        self._kept: set[fx.Node] = set()

    def only_returned(self, descendants: Descendants) -> fx.Node | None:
        """The logits that leave the graph, if there is one such tensor."""
        output = descendants.product.graph.output_node()
        found = [node for node in output.all_input_nodes if isinstance(descendants.values.get(node), Logits)]
        found = [node for node in found if node not in self._outputs]
        return found[0] if len(found) == 1 and output.meta[FINAL] and found[0] not in output.meta[STALE] else None

    def settle(self, returned: fx.Node | None) -> None:
        """Work out what is still needed once the outputs are replaced and an op writes `returned`."""
        for node in sorted(self._known, reverse=True):
            users = (user for user in users_of(node) if node is not returned or user.op != "output")
            if any(user not in self._known or (user in self._kept and user not in self._outputs) for user in users):
                self._kept.add(node)
        kept = {key: [node for node in nodes if node in self._kept] for key, nodes in self.outputs.items()}
        self.outputs = {key: nodes for key, nodes in kept.items() if normalised(key[0], nodes)}

    def stays(self, node: fx.Node) -> bool:
        return node in self._kept

    def _receives_gradient_from(self, descendants: Descendants, node: fx.Node) -> set[fx.Node]:
        found = set()
        for user in users_of(node):
            if user in self._known:
                passes = user in self._kept and user not in self._outputs and descendants.values[user].differentiable
            else:
                result = fake(user)
                passes = result is None or user.target is opaque or result.is_floating_point() or result.is_complex()
                passes &= user.op == "output" or user.target is opaque or call_of(user).modes.grad
            if passes and user.target is not aten.detach.default:
                found.add(user)
        return found

    def _scaled(self, descendants: Descendants, objective: Objective) -> Objective:
        """On to its last multiple, whose own gradient is likelier to be 1. That spares a pass over the weight's."""
        while len(users := self._receives_gradient_from(descendants, objective.node)) == 1:
            rows = descendants.values.get(node := users.pop())
            if not isinstance(rows, Rows) or not is_visible(node) or call_of(node).writes or not rows.differentiable:
                break
            if is_alias(node) or rows.formula.has(ARGMAX, PEAK) or not known_equal(fake(node).numel(), 1):
                break
            objective = Objective(node, rows.formula, objective.tail | {node})
        return objective

    def objectives(self, descendants: Descendants, outputs: Iterable[fx.Node]) -> list[Objective] | str:
        """Scalars through which every gradient of the outputs comes, the last first. Or why there is none."""
        waiting = {node for node in outputs if descendants.values[node].differentiable}
        tail: set[fx.Node] = set()
        while waiting:
            waiting.remove(node := min(waiting))
            if node not in self._known:
                through = "returned" if node.op == "output" else f"used by {getattr(node.target, '__name__', node)}"
                return f"the statistics, or several sums of them, are {through} before they meet in one scalar"
            tail.add(node)
            rows = descendants.values[node]
            if not waiting and is_visible(node) and known_equal(fake(node).numel(), 1):
                formula = descendants.total(rows).formula
                if formula.has(ARGMAX, PEAK) or not results_in(formula):
                    break
                first = Objective(node, formula, tail)
                last = self._scaled(descendants, first) if rows.layout.total else first
                return [first] if last is first else [last, first]
            waiting |= self._receives_gradient_from(descendants, node)
        return "the loss is not a sum of terms that each depend on one row"

    def _reach(self, descendants: Descendants, nodes: Iterable[fx.Node]) -> set[fx.Node]:
        """The nodes, and all that may send them a gradient."""
        found, pending = set(), list(nodes)
        while pending:
            if (node := pending.pop()) not in found and node.op != "output":
                found.add(node)
                pending += self._receives_gradient_from(descendants, node)
        return found

    def are_metrics(self, descendants: Descendants, nodes: Sequence[fx.Node], outputs: Sequence[fx.Node]) -> bool:
        """Whether some of the outputs look only logged: they never meet the others, which are returned first."""
        others = [node for node in outputs if node not in nodes and descendants.values[node].differentiable]
        own, main = self._reach(descendants, nodes), self._reach(descendants, others)
        return own.isdisjoint(main) and _first_returned(descendants, own | main) in main

    def objective_beside_metrics(self, descendants: Descendants, outputs: Sequence[fx.Node]) -> Objective | None:
        """A loss that is returned first, where the other results are its parts or look only logged.

        Should one of them get a gradient after all, the backward takes three more GEMMs. So no other log-probability
        counts as logged, nor a penalty on the logsumexp.
        """
        values = descendants.values
        reach = self._reach(descendants, sources := [node for node in outputs if values[node].differentiable])
        for node in sorted(reach & self._known):
            if not is_visible(node) or call_of(node).writes or not known_equal(fake(node).numel(), 1):
                continue
            formula, after = descendants.total(values[node]).formula, self._reach(descendants, [node])
            tail = {it for it in reach & self._known if node in self._reach(descendants, [it])}
            exits = {user for it in tail - {node} for user in self._receives_gradient_from(descendants, it)} - tail
            aside = self._reach(descendants, exits | (set(sources) - tail))
            terms = (
                source for term in descendants.terms.used_in(formula) for source in descendants.terms[term].sources
            )
            fits = (
                descendants.is_a_loss(formula) and not formula.has(ARGMAX, PEAK, WEIGHTED) and after.isdisjoint(aside)
            )
            fits = fits and not any(fake(source).requires_grad for source in terms)
            fits = fits and not any(values[it].formula.has(LOG_P, PICKED) for it in set(sources) - tail)
            fits = fits and all(it in self._known and not is_curved(values[it].formula, [LOG_SUM]) for it in aside)
            if fits and _first_returned(descendants, reach) in after:
                return Objective(node, formula, tail, has_metrics=True)
        return None


def _first_returned(descendants: Descendants, nodes: set[fx.Node]) -> fx.Node | None:
    return next((node for node in descendants.product.graph.output_node().all_input_nodes if node in nodes), None)


def ancestors(descendants: Descendants, nodes: Iterable[fx.Node]) -> set[fx.Node]:
    """The nodes, those between the product and them, and the constants that these read."""
    found, pending = set(), list(nodes)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            if node in descendants.values and node not in descendants.products:
                pending += [
                    n for n in node.all_input_nodes if n in descendants.values or pointwise.constant(n) is not None
                ]
    return found
