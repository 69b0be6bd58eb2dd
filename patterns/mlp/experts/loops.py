"""Notice a Python loop over experts, which no rule can rewrite: it asks the GPU which tokens each one has."""

import re
from collections.abc import Iterator
from operator import getitem

from torch import fx

from .... import _private
from ...core.graph import PRODUCTS, aten, fake, size_hint
from ...core.lift import follow
from ...core.rule import NoMatch

MOST_EXPERTS = 2048  # A choice among more is from a vocabulary.
_COUNTS_TOKENS = re.compile(r"nonzero|bincount|tolist|torch\.where")
_ADVICE = (
    "the experts run in a Python loop, which waits for the GPU. In transformers, load the model in bfloat16 with "
    'experts_implementation="grouped_mm". Elsewhere, sort the tokens by expert and call F.grouped_mm'
)


def _is_router(scores: fx.Node) -> bool:
    pending, seen = [scores], set[fx.Node]()
    while pending:
        if (node := pending.pop()).target in PRODUCTS:
            return (size_hint(fake(node).shape[-1]) or 0) <= MOST_EXPERTS
        pending += set(node.all_input_nodes) - seen
        seen.update(node.all_input_nodes)
    return False


def python_loop(topk: fx.Node) -> Iterator[NoMatch]:
    reached: list[fx.Node] = []

    def visit(node: fx.Node) -> bool:
        reached.append(node)
        return fake(node) is not None and not fake(node).is_floating_point()

    follow((user for user in topk.users if user.target is getitem and user.args[1] == 1), visit)
    breaks = _COUNTS_TOKENS.search(_private.cause_of_break(topk.graph.owning_module))
    if any(it.target is aten.nonzero.default or (it.op == "output" and breaks) for it in reached) and _is_router(topk):
        yield NoMatch(_ADVICE)
