"""Logits that a graph only returns, and what it returns in their place."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, fx

from ...kernels.loss.spec import Head
from ...ops._loss.operands import Projection
from ...ops._loss.returned import dropped, expire_with_backward, linked
from ..core.candidate import Builder, OutputWrapper
from ..core.graph import aten, fake, is_visible, source_of
from ..core.linear import Linear
from ..core.steps import Slice
from .origins import still_requires_grad

WIDER = 8  # A head has more columns than so many times its depth. The projections of MLPs and attention have fewer.


def is_wide(columns: Any, depth: Any) -> Any:
    return columns > WIDER * depth


def _untransposed(linear: Linear) -> Linear:
    """AOTAutograd may make a returned view anew with `as_strided`, whose backward copies the whole gradient."""
    weight = linear.weight
    swaps = weight.target is aten.t.default or (weight.target is aten.permute.default and weight.args[1] == [1, 0])
    if swaps and is_visible(source_of(weight)) and not still_requires_grad(weight):
        return replace(linear, weight=source_of(weight), transposed=not linear.transposed)
    return linear


def output_wrapper(
    graph: Builder,
    returned: fx.Node,
    linear: Linear,
    bias: fx.Node | None,
    head: Head,
    transform: str,
    logits: Tensor | int,
    slices: Sequence[Slice] = (),
) -> OutputWrapper:
    """`transform` gives the logits from the product and the head's scalars, and `slices` cut the vocabulary.

    To drop the logits, give the workspace for their uses in their place.
    """
    like, shape = fake(returned), graph.numbers(fake(returned).shape)
    if not isinstance(logits, int) and not like.requires_grad:
        return OutputWrapper(logits.reshape(shape))
    linear = _untransposed(linear) if isinstance(logits, int) else linear  # A link may have been given a copy.
    operands = {"x": linear.x, "weight": linear.weight, "bias": bias}
    inputs = {name: graph.tensor(node) for name, node in operands.items() if node is not None}
    inputs |= {} if head.scalars is None else {"scalars": head.scalars}
    inputs |= {} if head.expand is None else {"x": head.x, "expand": head.expand}
    for part in (step.index(graph) for step in slices):
        cuts = {"weight": (..., part) if linear.transposed else part, "bias": (..., part), "expand": part}
        inputs |= {name: inputs[name][cut] for name, cut in cuts.items() if name in inputs}  # type: ignore[index]
    projection, values = Projection(transform, linear.dtype, linear.transposed), list(inputs.values())
    if not isinstance(logits, int):
        return OutputWrapper(logits.reshape(shape), functools.partial(linked, projection, list(inputs)), values)
    function = functools.partial(dropped, projection, list(inputs), logits, like.requires_grad)
    values = values if like.requires_grad else [value.detach() for value in values]
    blank = graph.full((), 0.0).to(like.dtype).expand(shape)  # One element carries the shape.
    return OutputWrapper(blank, function, values, expire_with_backward)
