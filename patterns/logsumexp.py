"""Row statistics of `transform(x @ W.T + bias)`, and the losses built from them."""

import functools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from .. import _private
from .._settings import Settings
from ..kernels import evaluation, expressions, runtime, workspace
from ..kernels.expressions import Expr
from ..kernels.head import DIFFERENTIABLE, PRODUCT, Head, Recipe, numbered
from ..ops._returned import Projection
from ..ops._statistics import Outputs, linear_statistics
from . import loss_cost, pointwise
from .base import Builder, Match, NearMiss, Region, Replacement, Returned
from .calls import FINAL
from .lifting import Lifting
from .linear import PRODUCTS, Linear, match_linear
from .logits import ARGMAX, ENTROPY, LOG_P, PICKED, STATISTICS, WEIGHTED, Group, Logits, Rows
from .nodes import aten, is_cast, keeps_order, same, summary, value
from .uses import Objective, Uses, ancestors, normalised

_NORMALISERS = (aten.logsumexp.default, _private.LOG_SOFTMAX, F.cross_entropy)
_ANCHORS = (*_NORMALISERS, _private.SOFTMAX, aten.amax.default, aten.max.dim)
_EXTRAS = WEIGHTED, ENTROPY, ARGMAX


def _paths_to_products(anchor: fx.Node, limit: int = 64) -> Iterator[list[fx.Node]]:
    """Chains of views and pointwise ops from a product to `anchor`, nearest first."""
    paths, seen = [[anchor.all_input_nodes[0], anchor]], {anchor}
    while paths and len(seen) < limit:
        node = (path := paths.pop(0))[0]
        simple = is_cast(node) or keeps_order(node) or getattr(node.target, "is_view", False) or pointwise.rule_of(node)
        if node.target in PRODUCTS:
            yield path
        elif node not in seen and (simple or torch.Tag.pointwise in getattr(node.target, "tags", ())):
            seen.add(node)
            inputs = [given for given in node.all_input_nodes if value(given) is not None]
            paths += [
                [given, *path] for given in inputs if len(inputs) == 1 or same(value(given).shape, value(node).shape)
            ]


def _text(formula: Expr, terms: Sequence[Expr], prefix: str) -> str:
    return expressions.text(formula.xreplace(dict(zip(terms, numbered(prefix, len(terms)), strict=True))))


@dataclass
class LinearLogsumexp(Match):
    """One group of statistics. `inputs` has everything that the op and the arithmetic around it read."""

    family = "logsumexp"
    follows_grad_mode = True

    linear: Linear
    lifting: Lifting
    group: Group
    exits: list[fx.Node]
    objective: Objective | str  # or why there is none
    returned: fx.Node | None
    sharing: str | None  # why the product is computed more than once
    stays: bool  # whether the graph still holds the logits
    settings: Settings

    @classmethod
    def find(cls, graph: fx.Graph, settings: Settings) -> Iterator[Match | NearMiss]:
        anchors: dict[fx.Node, list[list[fx.Node]]] = {}
        for anchor in (node for node in graph.nodes if node.target in _ANCHORS):
            for path in _paths_to_products(anchor):
                anchors.setdefault(path[0], []).append(path)
        misses, explained = {}, set()
        for product, paths in anchors.items():
            region = Region()
            linear = match_linear(region, product)
            liftings = [] if isinstance(linear, str) else _liftings(product, linear)
            uses = Uses(liftings)
            if not isinstance(linear, str) and uses.exits:
                for match in cls._matches(linear, region, liftings, uses, settings):
                    explained |= match.region.nodes
                    yield match
            for path in (path for path in paths if path[-1].target in _NORMALISERS):
                misses[path[-1]] = linear if isinstance(linear, str) else _obstacle(liftings, path)
        yield from (NearMiss(anchor, reason) for anchor, reason in misses.items() if anchor not in explained)

    @classmethod
    def _matches(
        cls, linear: Linear, base: Region, liftings: list[Lifting], uses: Uses, settings: Settings
    ) -> Iterator["LinearLogsumexp"]:
        returned = uses.only_returned(liftings[0])
        writers = [key for key in uses.exits if returned and key[0] is liftings[0] and _can_write(*key, returned)]
        uses.settle(returned if writers else None)
        product = liftings[0].product
        stays = uses.stays(product)
        sharing = "the logits are used elsewhere too" if stays else None
        if not stays and len(uses.exits) > 1:
            sharing = "the logits are reduced along both axes or under several transforms"
        for (lifting, group), exits in uses.exits.items():
            objective = uses.objective(lifting, exits)
            if stays or not product.graph.output_node().meta[FINAL]:
                objective = sharing or "the loss is checkpointed"
            own = returned if [(lifting, group)] == writers[:1] and not stays else None
            main = normalised(lifting, exits)[0]
            match = cls(main, (), base, linear, lifting, group, exits, objective, own, sharing, stays, settings)
            yield match._completed()

    def _completed(self) -> "LinearLogsumexp":
        """With the inputs and the region that the other fields imply."""
        region, lifting, linear = Region(), self.lifting, self.linear
        match_linear(region, lifting.product)
        region.merge(lifting.region)
        objective = self.objective
        budget = workspace.checked(self.settings.workspace)
        if not isinstance(objective, str) and not region.assume(
            workspace.rows_can_be_kept(self.group.width, linear.dtype.itemsize, budget)
        ):
            objective = "the workspace is too small for a chunk of whole rows"
        last = [*self.exits, *filter(None, [self.returned]), *(() if isinstance(objective, str) else objective.tail)]
        region.nodes |= ancestors(lifting, last)
        rows = [lifting.values[node] for node in self.exits]
        formulas = [row.formula for row in rows] + [need for row in rows for need in row.needs]
        formulas += [
            *filter(None, self.group.shared.values()),
            *([] if isinstance(objective, str) else [objective.formula]),
        ]
        terms = [*self._scalars, *lifting.terms.used_in(*formulas)]
        sources = [source for term in terms for source in lifting.terms[term].sources]
        inputs = dict.fromkeys(filter(None, [linear.x, linear.weight, self.group.columns.bias, *sources]))
        return replace(self, inputs=tuple(inputs), region=region, objective=objective)

    def simpler(self, objection: str) -> Match | None:
        return None if isinstance(self.objective, str) else replace(self, objective=objection)._completed()

    @property
    def outputs(self) -> Sequence[fx.Node]:
        return self.exits

    @property
    def _flipped(self) -> bool:
        """Whether the reduction runs over the rows of `x`, so that the operands change places."""
        return bool(self.lifting.values[self.lifting.product].axis != value(self.lifting.product).ndim - 1)

    @property
    def _scalars(self) -> list[Expr]:
        shown = [self.lifting.values[self.returned].formula] if self.returned else []
        return self.lifting.terms.used_in(self.group.transform, *shown)

    @property
    def _rows(self) -> Any:
        shape = value(self.lifting.product).shape
        return shape[-1] if self._flipped else math.prod(shape[:-1])

    @property
    def _trained(self) -> list[str]:
        x, weight = (self.linear.weight, self.linear.x) if self._flipped else (self.linear.x, self.linear.weight)
        scalars = [source for term in self._scalars for source in self.lifting.terms[term].sources]
        tensors = [x], [weight], [*filter(None, [self.group.columns.bias])], scalars
        return [
            name
            for name, nodes in zip(DIFFERENTIABLE, tensors, strict=True)
            if self.needs_grad and any(value(node).requires_grad for node in nodes)
        ]

    def _uses(self, *symbols: Expr) -> bool:
        return any(self.lifting.values[node].formula.has(*symbols) for node in self.exits)

    def unsupported(self) -> str | None:
        if self.linear.dtype not in runtime.DTYPES:
            return f"{self.linear.dtype} is left to stock Inductor"
        return self.lossy_cast(self.linear.dtype)

    def unprofitable(self) -> str | None:
        x, weight, trained = value(self.linear.x), value(self.linear.weight), self._trained
        work = loss_cost.Work(
            weight=x if self._flipped else weight,
            dtype=self.linear.dtype,
            sizes=(self._rows, self.group.width, x.shape[-1]),
            trained=trained,
            recomputes=self.objective if trained and isinstance(self.objective, str) else None,
            dense=not isinstance(self.objective, str) and any(self.objective.formula.diff(s) != 0 for s in _EXTRAS),
            writes_logits=self.returned is not None and not self.settings.drop_logits,
            budget=self.settings.workspace,
        )
        return loss_cost.objection(work, self.region, self.sharing, frees_memory=not self.stays)

    def _head(self, graph: Builder) -> Head:
        terms, columns = self.lifting.terms, self.group.columns
        x, weight = self.linear.operands(*(graph.tensor(node) for node in (self.linear.x, self.linear.weight)))
        if self._flipped:
            x, weight = (
                weight,
                x.reshape(graph.numbers([value(self.lifting.product).shape[0], value(self.linear.x).shape[-1]])),
            )
        bias = None if columns.bias is None else graph.tensor(columns.bias)
        if bias is not None and columns.bias is not None and value(columns.bias).ndim != 1:
            bias = bias.reshape(-1)
        for span in columns.spans:
            part = slice(*(None if bound is None else graph.number(bound) for bound in span))
            weight, bias = weight[part], None if bias is None else bias[part]
        scalars = torch.stack([terms[term].make(graph) for term in self._scalars]) if self._scalars else None
        needs = {need for node in self.exits for need in self.lifting.values[node].needs}
        masks = [] if 1 in needs else [terms[need].make(graph).bool() for need in terms.used_in(*needs)]
        wanted = {"pick": self._uses(PICKED, LOG_P), "class_weight": self._uses(WEIGHTED)}
        shared = {name: terms[term].make(graph) for name, term in self.group.shared.items() if term and wanted[name]}
        return Head(x, weight, bias, scalars, functools.reduce(operator.or_, masks) if masks else None, **shared)

    def _value(self, graph: Builder, rows: Rows, outputs: Outputs) -> Tensor:
        terms = self.lifting.terms
        known = dict(zip(STATISTICS, outputs.statistics, strict=True)) | {ARGMAX: outputs.argmax}
        known |= {term: terms[term].make(graph) for term in terms.used_in(rows.formula)}
        program = expressions.flatten([rows.formula], list(known))
        (result,) = evaluation.in_torch(program, list(known.values()), outputs.statistics[0])
        if not rows.formula.has(*STATISTICS, ARGMAX):
            result = result.expand(graph.numbers([self._rows]))
        result = rows.layout.from_rows(graph, result)
        # The program may write to the result, which must then not be a view of the statistics.
        return result.clone() if rows.offset is None else result + terms[rows.offset].make(graph)

    def replace(self, graph: Builder) -> Replacement:
        head, terms, scalars = self._head(graph), self.lifting.terms, self._scalars
        recipe = Recipe(_text(self.group.transform, scalars, "s"), " ".join(s.name for s in _EXTRAS if self._uses(s)))
        objective = self.objective if self._trained and not isinstance(self.objective, str) else None
        if objective is not None:
            used = terms.used_in(objective.formula)
            recipe = recipe._replace(objective=_text(objective.formula, used, "t"), gradients=" ".join(self._trained))
            vectors = [terms[term].make(graph).detach().float().expand(graph.numbers([self._rows])) for term in used]
            head = head._replace(terms=torch.stack(vectors) if vectors else None)
        shown = _text(self.lifting.values[self.returned].formula, scalars, "s") if self.returned else ""
        if self.returned and not self.settings.drop_logits:
            recipe = recipe._replace(logits=shown, logits_dtype=str(value(self.returned).dtype).removeprefix("torch."))
        outputs = linear_statistics(head, recipe, workspace.checked(self.settings.workspace))

        returned = None
        if self.returned:
            projection = Projection(shown, self.linear.dtype, self.linear.transposed)
            operands = self.linear.x, self.linear.weight, self.group.columns.bias
            linked = bool(recipe.logits) and value(self.returned).requires_grad
            inputs = (
                [*(None if node is None else graph.tensor(node) for node in operands), head.scalars] if linked else []
            )
            returned = Returned(self.returned, outputs.logits if recipe.logits else None, projection, inputs)
        values = {node: self._value(graph, self.lifting.values[node], outputs) for node in self.exits}
        return Replacement(values, {objective.node: outputs.anchor} if objective else {}, returned)

    def describe(self) -> str:
        weight = summary(self.linear.weight) + ("" if self.linear.transposed else ".T")
        what = "cross-entropy" if self._uses(LOG_P, PICKED) else "logsumexp"
        notes = [f"{what} of {summary(self.linear.x)} @ {weight}", *(s.name for s in _EXTRAS[1:] if self._uses(s))]
        notes += ["over the rows"] * self._flipped + ["bias"] * (self.group.columns.bias is not None)
        if self.group.transform != PRODUCT:
            notes.append(f"z = {_text(self.group.transform.evalf(4), self._scalars, 's')}")
        if self.returned:
            notes.append("logits dropped" if self.settings.drop_logits else "logits written")
        if self._trained:
            recomputed = f"logits recomputed in the backward: {self.objective}"
            notes.append(recomputed if isinstance(self.objective, str) else "gradients in the forward")
        return ", ".join(notes)


def _liftings(product: fx.Node, linear: Linear) -> list[Lifting]:
    """Along the columns, and where the operands can change places also along the rows."""
    along_columns = Lifting(product, value(product).ndim - 1, linear.bias)
    return [along_columns, *([Lifting(product, 0, None)] if product.target is aten.mm.default else [])]


def _can_write(lifting: Lifting, group: Group, node: fx.Node) -> bool:
    logits: Logits = lifting.values[node]
    whole = not (logits.layout.steps or logits.columns.spans) and logits.axis == value(node).ndim - 1
    plain = logits.group is None and logits.formula.has(PRODUCT) and value(node).dtype in runtime.DTYPES
    return whole and plain and logits.columns.key == group.columns.key and _private.known_contiguous(value(node))


def _obstacle(liftings: list[Lifting], path: list[fx.Node]) -> str:
    """Why a normaliser at the end of `path` has no match."""
    lifting = max(liftings, key=lambda lifting: sum(node in lifting.values for node in path))
    refused = [node for node in path if node in lifting.refusals] or sorted(n for n in lifting.refusals if n > path[-1])
    return lifting.refusals[refused[0]] if refused else "nothing that is used reduces these logits to their rows"
