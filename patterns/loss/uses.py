"""Which of a product's descendants an op can replace, which stay, and whether their gradients meet in one scalar."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from operator import getitem
from typing import Any

from torch import fx

from ...kernels.formula.expr import Expr
from ..core import pointwise
from ..core.calls import FINAL, STALE, call_of, opaque
from ..core.graph import aten, is_held, same, value
from . import sharding
from .logits import ARGMAX, ENTROPY, LOG_P, LOG_SUM, PEAK, STATISTICS, Group, Logits, Rows
from .values import Lifting


def users_of(node: fx.Node) -> Iterator[fx.Node]:
    """Without an op's spare results, and the likes of `zeros_like`."""
    for user in node.users:
        if (user.users or user.target is not getitem) and not pointwise.reads_only_the_shape(user):
            yield user


def normalised(lifting: Lifting, nodes: Iterable[fx.Node]) -> list[fx.Node]:
    """Those that need the sum of exponentials."""
    return [node for node in nodes if lifting.values[node].formula.has(LOG_SUM, LOG_P, ENTROPY)]


def _exits(lifting: Lifting) -> dict[Group, list[fx.Node]]:
    """The first tensors of rows that the program holds and the statistics can give, for the groups with a softmax."""
    exits: dict[Group, list[fx.Node]] = {}
    settled: set[fx.Node] = set()
    for node, rows in lifting.values.items():
        if not isinstance(rows, Rows):
            continue
        if settled.issuperset(given for given in node.all_input_nodes if given in lifting.values):
            settled.add(node)
        elif is_held(node) and not call_of(node).writes and rows.is_whole and sharding.is_whole(node):
            settled.add(node)
            exits.setdefault(rows.group, []).append(node)
    return {group: nodes for group, nodes in exits.items() if normalised(lifting, nodes)}


def _group_of(lifted: Any) -> Group | None:
    group: Group | None = (lifted[0] if isinstance(lifted, tuple) else lifted).group
    return group


@dataclass(frozen=True)
class Objective:
    node: fx.Node  # the scalar
    formula: Expr  # its gradient is that of this formula's sum over the rows
    tail: set[fx.Node]  # from the exits to the scalar


class Uses:
    """The liftings of one product, along its rows and along its columns, taken together."""

    def __init__(self, liftings: Sequence[Lifting]) -> None:
        self.exits = {(lifting, group): nodes for lifting in liftings for group, nodes in _exits(lifting).items()}
        self._exits = {node for nodes in self.exits.values() for node in nodes}
        self._known = {
            node
            for lifting in liftings
            for node, lifted in lifting.values.items()
            if _group_of(lifted) is None or (lifting, _group_of(lifted)) in self.exits
        }
        self._kept: set[fx.Node] = set()

    def only_returned(self, lifting: Lifting) -> fx.Node | None:
        """The logits that leave the graph, if there is one such tensor."""
        output = lifting.product.graph.output_node()
        found = [node for node in output.all_input_nodes if isinstance(lifting.values.get(node), Logits)]
        return found[0] if len(found) == 1 and output.meta[FINAL] and found[0] not in output.meta[STALE] else None

    def settle(self, returned: fx.Node | None) -> None:
        """Work out what is still needed once the exits are replaced and an op writes `returned`."""
        for node in sorted(self._known, reverse=True):
            users = (user for user in users_of(node) if node is not returned or user.op != "output")
            if any(user not in self._known or (user in self._kept and user not in self._exits) for user in users):
                self._kept.add(node)
        kept = {key: [node for node in nodes if node in self._kept] for key, nodes in self.exits.items()}
        self.exits = {key: nodes for key, nodes in kept.items() if normalised(key[0], nodes)}

    def stays(self, node: fx.Node) -> bool:
        return node in self._kept

    def _receives_gradient_from(self, lifting: Lifting, node: fx.Node) -> set[fx.Node]:
        found = set()
        for user in users_of(node):
            if user in self._known:
                passes = user in self._kept and user not in self._exits and lifting.values[user].live
            else:
                result = value(user)
                passes = result is None or user.target is opaque or result.is_floating_point() or result.is_complex()
                passes &= user.op == "output" or user.target is opaque or call_of(user).modes.grad
            if passes and user.target is not aten.detach.default:
                found.add(user)
        return found

    def objective(self, lifting: Lifting, exits: Iterable[fx.Node]) -> Objective | str:
        """The first scalar through which every gradient of the exits comes, or why there is none."""
        waiting = {node for node in exits if lifting.values[node].live}
        tail: set[fx.Node] = set()
        while waiting:
            waiting.remove(node := min(waiting))
            if node not in self._known:
                through = "returned" if node.op == "output" else f"used by {getattr(node.target, '__name__', node)}"
                return f"the statistics, or several sums of them, are {through} before they meet in one scalar"
            tail.add(node)
            rows = lifting.values[node]
            if not waiting and is_held(node) and same(value(node).numel(), 1):
                formula = lifting.total(rows).formula
                if formula.has(ARGMAX, PEAK) or not formula.has(*STATISTICS):
                    break
                return Objective(node, formula, tail)
            waiting |= self._receives_gradient_from(lifting, node)
        return "the loss is not a sum of terms that each depend on one row"


def ancestors(lifting: Lifting, nodes: Iterable[fx.Node]) -> set[fx.Node]:
    """The nodes, those between the product and them, and the constants that these read."""
    found, pending = set(), list(nodes)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            if node in lifting.values and node is not lifting.product:
                pending += [n for n in node.all_input_nodes if n in lifting.values or pointwise.constant(n) is not None]
    return found
