"""A hyper-connection: a tensor of streams, with all that projects and combines it."""

from dataclasses import dataclass, field

from torch import fx

from ...core.graph import aten, known_equal
from ..match import SINKHORN
from .combinations import Combination, combinations_at
from .layouts import Layout
from .projections import Projection, projection_of


@dataclass(eq=False)
class Site:
    x: fx.Node
    layout: Layout
    combinations: list[Combination] = field(default_factory=list)
    projection: Projection | None = None
    half_steps: int = 0  # of the Sinkhorn loop that has been matched on the way to its coefficients

    @property
    def is_hyper_connection(self) -> bool:
        """A weighted sum alone is not: that of a token's experts is one, and so is attention over a few keys."""
        mixes = any(it.addend and known_equal(it.outputs, self.layout.streams) for it in self.combinations)
        return mixes or (self.projection is not None and self.projection.is_normalised)


def sites_in(graph: fx.Graph, claimed: set[fx.Node]) -> list[Site]:
    """No operand is followed back into a node that is `claimed`, or into another combination."""
    sites: dict[fx.Node, Site] = {}
    ends, targets = set(claimed), (aten.bmm.default, aten.sum.dim_IntList)
    for node in sorted(node for it in targets for node in graph.find_nodes(op="call_function", target=it)):
        for found in () if node in claimed else list(combinations_at(node, ends)):
            site = sites.setdefault(found.x, Site(found.x, found.layout))
            if known_equal(site.layout, found.layout):
                site.combinations.append(found)
                ends.add(found.node)
    anchors = set(SINKHORN.anchors)
    sums = [node for node in claimed if node.target in anchors]
    for site in sites.values():
        site.projection = projection_of(site.x, site.layout)
        last = max(it.coefficients.view.base for it in site.combinations)
        site.half_steps = sum(site.x < node <= last for node in sums)
    return [site for site in sites.values() if site.is_hyper_connection]
