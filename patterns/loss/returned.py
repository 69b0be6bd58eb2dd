"""Logits that a graph only returns, and what it returns in their place."""

import functools

from torch import Tensor, fx

from ...kernels.loss.spec import Head
from ...ops._loss.returned import DroppedLogits, Projection, linked
from ..core.candidate import Builder, OutputWrapper
from ..core.graph import fake
from ..core.linear import Linear


def output_wrapper(
    graph: Builder,
    returned: fx.Node,
    linear: Linear,
    bias: fx.Node | None,
    head: Head,
    transform: str,
    logits: Tensor | None,
) -> OutputWrapper:
    """`transform` gives the logits from the product and the head's scalars. Without `logits`, they are dropped."""
    like, shape = fake(returned), graph.numbers(fake(returned).shape)
    if logits is None:  # One element carries the shape.
        return OutputWrapper(graph.full((), 0.0).to(like.dtype).expand(shape), DroppedLogits)
    if not like.requires_grad:
        return OutputWrapper(logits.reshape(shape))
    operands = {"x": linear.x, "weight": linear.weight, "bias": bias}
    inputs = {name: graph.tensor(node) for name, node in operands.items() if node is not None}
    inputs |= {} if head.scalars is None else {"scalars": head.scalars}
    inputs |= {} if head.expand is None else {"x": head.x, "expand": head.expand}
    projection = Projection(transform, linear.dtype, linear.transposed)
    return OutputWrapper(
        logits.reshape(shape), functools.partial(linked, projection, list(inputs)), list(inputs.values())
    )
