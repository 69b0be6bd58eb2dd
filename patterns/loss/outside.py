"""A head whose logits a graph only returns, for a loss outside it. With `drop_logits`, their GEMM leaves the graph."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import fx

from ... import _private
from ..._report import in_units
from ..._settings import Settings, workspace_bytes
from ...kernels.formula.expr import Expr
from ...kernels.launch import devices
from ...kernels.loss import workspace
from ...kernels.loss.spec import PRODUCT, Head, Spec, Trained
from ...ops._copy import stacked
from ..core import cards
from ..core.candidate import Builder, Candidate, Replacement
from ..core.cards import Card
from ..core.cost import is_aligned, rows_of
from ..core.graph import PRODUCTS, aten, bytes_in, fake, known_equal, size_hint, size_or_one, source_of, summary
from ..core.judge import CROWDED, Estimate, Judge, Size
from ..core.low_rank import depth_of
from ..core.rule import NoMatch, RulePass, Search
from ..core.work import Kernel, Work
from . import cost, estimates, sharding
from .candidate import in_words, is_cut_off
from .descendants import Descendants
from .estimates import Loss
from .heads import Layer, layer_at, sum_after
from .logits import Logits, Varies
from .op_call import text
from .origins import still_requires_grad
from .paths import is_product, paths_to
from .returned import is_wide, output_wrapper
from .uses import Uses, ancestors

OUTSIDE = RulePass("loss_outside", family="logsumexp")

NOTABLE = 64 << 20  # bytes. The setting is suggested for logits of this size or more.
EAGER_LAUNCHES = 40  # of the checksums, and of the arithmetic on each row around the op


@dataclass
class ReturnedHead(Candidate):
    follows_grad_mode = True

    layer: Layer
    descendants: Descendants
    settings: Settings

    @property
    def logits(self) -> Logits:
        return self.descendants.values[self.output]  # type: ignore[no-any-return]

    @property
    def scalars(self) -> list[Expr]:
        return self.descendants.terms.used_in(self.logits.formula)

    @property
    def transform(self) -> str:
        return text(self.logits.formula, self.scalars, "s")

    @property
    def sources(self) -> list[fx.Node]:
        """Of the scalars."""
        return [source for term in self.scalars for source in self.descendants.terms[term].sources]

    @property
    def operands(self) -> list[list[fx.Node]]:
        """In the order of `Trained`."""
        layer, bias = self.layer, [*filter(None, [self.logits.columns.bias])]
        return [layer.lefts, layer.rights[:1], bias, self.sources, layer.rights[1:]]

    @property
    def dtype(self) -> torch.dtype:
        return self.layer.linear.dtype

    @property
    def absorbs_writes(self) -> bool:
        return True

    def unsupported(self) -> str | None:
        if _private.may_be_restored():
            return "a precompiled graph has to compute the logits that it returns"
        if _private.feeds_a_later_split():
            return "DDP has cut the graph after these logits, and its next part may read them"
        if self.needs_grad and any(map(is_cut_off, self.inputs)):
            return "the returned logits come from a view that was taken under no_grad"
        return (
            self.lossy_cast(self.dtype) if self.dtype in devices.DTYPES else f"{self.dtype} is left to stock Inductor"
        )

    def _described(self) -> tuple[Loss, int]:
        """The loss is not known. This takes it for a mean cross-entropy, which stock would compile."""
        linear, (*rows, columns), budget = self.layer.linear, fake(self.output).shape, self.settings.workspace
        trained = Trained(*(self.needs_grad and any(fake(it).requires_grad for it in of) for of in self.operands))
        columns, spec = size_or_one(columns), Spec(self.transform)
        if any(trained) and workspace.rows_can_be_stored(columns, self.dtype.itemsize, workspace_bytes(budget)):
            spec = spec._replace(objective="t0*log_p", trained=trained)
        loss = Loss(
            columns,
            depth_of(linear),
            self.dtype,
            spec,
            trained,
            bias=self.logits.columns.bias is not None,
            scalars=len(self.scalars),
            terms=int(bool(spec.objective)),
            aligned=is_aligned(fake(linear.weight)),
            rank=sum(depth_of(adapter.expand) for adapter in self.layer.adapters),
        )
        return loss, size_hint(math.prod(rows)) or rows_of(linear.x)

    def _estimate(self, card: Card, loss: Loss, rows: int) -> Estimate:
        """Stock's logits and their gradient cross from one graph to the other, so neither overwrites the other."""
        budget, crossing = workspace_bytes(self.settings.workspace), rows * loss.columns * fake(self.output).itemsize
        stock = estimates.stock(card, loss, rows)
        stock = stock._replace(peak_bytes=stock.peak_bytes + crossing * any(loss.trained))
        if loss.spec.transform != PRODUCT.label or fake(self.output).dtype != loss.dtype:
            stock = stock.then(
                Work.of_inductor(*[Kernel(loss.logits_bytes(rows) + crossing)] * (1 + any(loss.trained)))
            )
        checksum = Kernel(loss.columns * loss.depth * fake(self.layer.linear.weight).itemsize)
        around = Work.of_inductor(checksum, checksum, *[Kernel(0)] * EAGER_LAUNCHES)
        worst, usual = (
            estimates.fused(card, loss, rows, active, budget, False).then(around)
            for active in (rows, math.ceil(cost.USUAL * rows))
        )
        return Estimate(stock, worst, usual, any(loss.trained))

    def unprofitable(self, judge: Judge) -> str | None:
        (loss, rows), card, budget = self._described(), judge.card, workspace_bytes(self.settings.workspace)
        room = budget if budget < workspace.GENEROUS else card.memory // CROWDED
        size = Size(rows, "tokens", fake(self.output).numel(), room // loss.logits_bytes(1))
        changes = {}
        if loss.dtype != torch.bfloat16:
            changes["in bfloat16"] = partial(self._estimate, card, loss._replace(dtype=torch.bfloat16))
        return judge.reason_to_decline(self.region, size, partial(self._estimate, card, loss), None, changes)

    def saved_bytes(self) -> int:
        stock, ours, *_ = self._estimate(cards.named("h100"), *self._described())
        return max(stock.peak_bytes - ours.peak_bytes, 0)

    def replace(self, graph: Builder) -> Replacement:
        linear, terms, columns = self.layer.linear, self.descendants.terms, self.logits.columns
        x, expand = self.layer.widened(graph, linear.input(graph))
        scalars = stacked([terms[term].make(graph) for term in self.scalars]) if self.scalars else None
        head, budget = Head(x, x, scalars=scalars, expand=expand), workspace_bytes(self.settings.workspace)
        wrapper = output_wrapper(graph, self.output, linear, columns.bias, head, self.transform, budget, columns.slices)
        return Replacement({}, wrappers={self.output: wrapper})

    def describe(self) -> str:
        notes = [in_words(self.layer.linear)]
        notes += ["bias"] * (self.logits.columns.bias is not None) + ["an adapter"] * bool(self.layer.adapters)
        notes += [f"z = {self.transform}"] * (self.logits.formula != PRODUCT)
        return ", ".join([*notes, "logits dropped, for a loss outside the graph"])


def _is_plain(descendants: Descendants, returned: fx.Node) -> bool:
    """Whether all the product's rows are there in their order, with the vocabulary last."""
    logits, like = descendants.values[returned], fake(returned)
    whole = not logits.layout.steps and logits.axis == like.ndim - 1 and logits.group is None
    dense = bool(logits.columns.slices) or _private.known_contiguous(like)
    plain = logits.formula.has(PRODUCT) and like.dtype in devices.DTYPES and not still_requires_grad(returned)
    scaled = all(descendants.terms.varies(it) == Varies.NOT for it in logits.formula.variables - {PRODUCT})
    return whole and dense and plain and scaled and logits.picks is None and logits.columns.scale == 1


def _is_embedded(logits: fx.Node) -> bool:
    """Whether the graph looks up tokens in a table with a row for each column."""
    lookups = logits.graph.find_nodes(op="call_function", target=aten.embedding.default)
    return any(known_equal(fake(source_of(it)).shape[0], fake(logits).shape[-1]) for it in lookups)


def _returned_products(graph: fx.Graph) -> set[fx.Node]:
    outputs = graph.output_node().all_input_nodes
    return {path[0] for output in outputs for path in paths_to(output, is_product)}


def _candidate(result: fx.Node, settings: Settings) -> ReturnedHead | None:
    if isinstance(layer := layer_at(result), str) or sharding.ranks(layer.linear):
        return None
    descendants = Descendants(result, fake(result).ndim - 1, layer.linear.bias, False)
    if (returned := (uses := Uses([descendants])).only_returned(descendants)) is None or uses.outputs:
        return None
    uses.settle(returned)
    region = layer.region | descendants.region
    if uses.stays(result) or not _is_plain(descendants, returned):
        return None
    if not (_is_embedded(result) or region.assume(is_wide(fake(returned).shape[-1], fake(layer.linear.x).shape[-1]))):
        return None
    region.nodes |= ancestors(descendants, [returned])
    head = ReturnedHead(returned, (), region, layer, descendants, settings)
    head.inputs = tuple(dict.fromkeys(node for nodes in head.operands for node in nodes))
    return head


@OUTSIDE.rule(*PRODUCTS)
def find(search: Search, product: fx.Node) -> Iterator[Candidate | NoMatch]:
    if product in search.claimed or product not in search.once(_returned_products, search.graph):
        return
    if (head := search.once(_candidate, search.once(sum_after, product), search.settings)) is None:
        return
    if search.settings.drop_logits:
        yield head
    elif head.needs_grad and bytes_in(head.output) >= NOTABLE and not head.unsupported():
        search.claimed |= head.region.nodes - {product}  # An adapter's product leads here too.
        yield NoMatch(
            f"the graph returns these logits, {summary(head.output)}. If a loss follows outside it, "
            f"Backend(drop_logits=True) fuses that and saves about {in_units(head.saved_bytes())}"
        )
