"""A selective checkpoint's policy knows only PyTorch's products. The ops get the verdicts of those they replace."""

import functools
from collections.abc import Sequence
from typing import Any

from torch import fx
from torch.fx.node import map_arg
from torch.fx.traceback import get_current_meta
from torch.utils.checkpoint import CheckpointPolicy, SelectiveCheckpointContext

from .. import _private
from ..patterns.core.calls import SAVED
from ..patterns.core.graph import ALL_PRODUCTS, fake

_REPLACEMENT = "inductor_ext_replacement"  # key in a Dynamo node's `meta`


def _saves(policy: Any, product: fx.Node) -> bool:
    arguments: Any = map_arg(product.args, fake)
    context: Any = SelectiveCheckpointContext(is_recompute=False)
    context.op_output = fake(product)  # not in PyTorch 2.11
    verdict = policy(context, product.target, *arguments)
    return verdict not in (False, CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE)


def mark_saved(module: fx.GraphModule, trace: fx.Graph) -> None:
    """In their order, as a policy may count them."""
    contexts = module.meta.get(_private.CHECKPOINT_CONTEXTS)
    if (policy := contexts and getattr(contexts()[0], "policy_fn", None)) is not None:
        for product in (node for node in trace.nodes if node.target in ALL_PRODUCTS):
            product.meta[SAVED] = _saves(policy, product)


def follow(module: fx.GraphModule, added: Sequence[fx.Node], replaced: set[fx.Node], saved_ops: set[Any]) -> None:
    """Of the ops behind the `added` nodes, save these. The policy still hears of each product that they replace."""
    if not (products := sorted(node for node in replaced if SAVED in node.meta)):
        return
    contexts, name = module.meta[_private.CHECKPOINT_CONTEXTS], added[0].name
    for node in added:
        node.meta[_REPLACEMENT] = name

    @functools.wraps(contexts)
    def following() -> Any:
        modes, unheard = contexts(), list(products)
        policy = modes[0].policy_fn

        def decide(context: Any, op: Any, *args: Any, **kwargs: Any) -> Any:
            if get_current_meta().get(_REPLACEMENT) != name:
                return policy(context, op, *args, **kwargs)
            while unheard:
                _saves(policy, unheard.pop(0))
            return CheckpointPolicy.PREFER_SAVE if op in saved_ops else CheckpointPolicy.PREFER_RECOMPUTE

        modes[0].policy_fn = decide
        return modes

    module.meta[_private.CHECKPOINT_CONTEXTS] = following
