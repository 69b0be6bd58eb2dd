"""Rules, which an Inductor `PatternMatcherPass` calls at their anchors. They only propose, and edit nothing."""

import itertools
import logging
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from torch import fx

from ... import _private
from ..._settings import Settings
from .candidate import Candidate
from .cards import Card

log = logging.getLogger("inductor_ext")

T = TypeVar("T")
_SEARCH = "search"  # key in the output node's `meta`


class NoMatch(NamedTuple):
    """Something that a user would expect to be rewritten, and why it has no candidate."""

    reason: str


class Proposal(NamedTuple):
    family: str
    node: fx.Node  # the best candidate's output, or else the anchor
    options: Iterator[Candidate] | NoMatch  # best first


@dataclass
class Search:
    """What the rules share while they go over one trace."""

    graph: fx.Graph
    settings: Settings
    card_of: Callable[[fx.Node], Card | None]  # None where there is no GPU to judge for
    claimed: set[fx.Node] = field(default_factory=set)  # by the best candidate of each proposal so far
    proposals: list[Proposal] = field(default_factory=list)
    _analyses: dict[Hashable, Any] = field(default_factory=dict)

    def once(self, analysis: Callable[..., T], *arguments: Hashable) -> T:
        """For work that several anchors need. It is done at the first of them."""
        if (key := (analysis, *arguments)) not in self._analyses:
            self._analyses[key] = analysis(*arguments)
        return self._analyses[key]  # type: ignore[no-any-return]


Rule = Callable[[Search, fx.Node], Iterator[Candidate | NoMatch]]


class RulePass(_private.PatternMatcherPass):
    """Goes over the trace from its end. `family` is the report's word for what it finds."""

    def __init__(self, name: str, family: str, afterwards: Callable[[Search], None] | None = None) -> None:
        super().__init__(pass_name=f"inductor_ext_{name}")
        self.family, self._afterwards = family, afterwards

    @property
    def anchors(self) -> list[Any]:
        return [target for _, target in self.patterns]

    def rule(self, *anchors: Any) -> Callable[[Rule], Rule]:
        """Register a generator of the candidates, best first, for a node whose target is among `anchors`.

        An anchor is an ATen overload, or a function of PyTorch's that the trace is to keep whole. It is a single node
        because the pass drops longer patterns that cross a write, which the legality rules judge more exactly.
        """

        def register(find: Rule) -> Rule:
            pattern = _private.CallFunctionVarArgs(list(anchors), users=_private.MULTIPLE)
            handler = _private.register_graph_pattern(pattern, lambda match: self._propose(find, match), pass_dict=self)
            handler(lambda *arguments, **keywords: None)
            return find

        return register

    def _propose(self, find: Rule, match: Any) -> bool:
        """Whether it counts as a match."""
        (anchor,), skipped = match.nodes, None
        search: Search = anchor.graph.output_node().meta[_SEARCH]
        for option in (options := find(search, anchor)):
            if isinstance(option, NoMatch):
                if anchor not in search.claimed:
                    search.proposals.append(Proposal(self.family, anchor, option))
                return False
            if option.output not in search.claimed:
                option.passed_over = skipped
                search.claimed |= option.region.nodes
                search.proposals.append(Proposal(self.family, option.output, itertools.chain([option], options)))  # type: ignore[arg-type]
                return True
            skipped = "it ends in another pattern"
        return False

    def propose(self, search: Search) -> list[Proposal]:
        """In the order of the graph."""
        search.graph.output_node().meta[_SEARCH], earlier = search, len(search.proposals)
        count = self.apply(search.graph)
        _private.counters["inductor_ext"][str(self.pass_name)] += count
        log.debug("%s: %d matches", self.pass_name, count)
        if self._afterwards:
            self._afterwards(search)
        own = (
            it
            for it in search.proposals[earlier:]
            if not (isinstance(it.options, NoMatch) and it.node in search.claimed)
        )
        return sorted(own, key=lambda proposal: proposal.node)
