"""Which tensors the caller could edit between a graph's forward and its backward."""

from torch import fx

from .calls import FINAL
from .graph import Symbol, aten, fake, is_alias, is_cast, source_of, storage_of

_STORAGES = "exposed"  # key in the output node's `meta`
_NEUTRAL: dict[object, int] = {aten.mul: 1, aten.div: 1, aten.pow: 1, aten.add: 0, aten.sub: 0}


def _may_be_its_source(node: fx.Node) -> bool:
    """Inductor removes ops that change nothing."""
    neutral = _NEUTRAL.get(getattr(node.target, "overloadpacket", None))
    if neutral is not None:
        return not isinstance(node.args[1], fx.Node | Symbol) and bool(node.args[1] == neutral)
    return is_alias(node) or is_cast(node) or node.target is aten.clone.default


def is_exposed(node: fx.Node) -> bool:
    """Whether it shares memory with an input or an output. A checkpoint saves its inputs in any case."""
    output = node.graph.output_node()
    if _STORAGES not in output.meta:
        ends = [*node.graph.find_nodes(op="placeholder"), *output.all_input_nodes] if output.meta[FINAL] else []
        output.meta[_STORAGES] = {storage_of(fake(end)) for end in ends if fake(end) is not None}
    while fake(node) is None or storage_of(fake(node)) not in output.meta[_STORAGES]:
        if not _may_be_its_source(node):
            return False
        node = source_of(node)
    return True
