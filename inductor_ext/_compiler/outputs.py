"""Finish a compiled graph's outputs, outside it."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..ops._loss.returned import DroppedLogits, Projection, linked
from ..ops._once import tied


class Output(NamedTuple):
    """Logits that the graph returns."""

    places: list[int]  # among the graph's outputs
    dropped: bool
    projection: Projection
    inputs: list[bool]  # which of the link's inputs exist. Those were appended to the outputs.


class Ending(NamedTuple):
    logits: Sequence[Output] = ()
    saves_gradients: bool = False  # whether an op saves its gradients, in the place of the inputs that stock saves


@torch.compiler.disable  # The backward may be called from a compiled function.
def _tied(inputs: Sequence[weakref.ref[Tensor]], grads: Sequence[Tensor | None]) -> tuple[Any, ...]:
    return tuple(tied(grads, [tensor for reference in inputs if (tensor := reference()) is not None]))


def _tie(inputs: Sequence[weakref.ref[Tensor]], grads: Sequence[Tensor | None]) -> tuple[Any, ...] | None:
    """AOTAutograd refuses a second derivative if its backward reads what requires a gradient. Else it gives zero."""
    return _tied(inputs, grads) if torch.is_grad_enabled() else None


def _differentiable(values: Sequence[Any]) -> list[Tensor]:
    return [value for value in values if isinstance(value, Tensor) and value.requires_grad]


def finishing(compiled: Callable[..., Any], ending: Ending) -> Callable[..., Any]:
    def run(*args: Any) -> tuple[Any, ...]:
        results = list(compiled(*args))
        for output in reversed(ending.logits):
            logits = results[output.places[0]]
            if output.dropped:
                logits = DroppedLogits(logits)
            elif output.inputs:
                inputs = [results.pop() if present else None for present in reversed(output.inputs)]
                logits = linked(logits, output.projection, *reversed(inputs))
            for place in output.places:
                results[place] = logits
        hook = functools.partial(_tie, list(map(weakref.ref, _differentiable(args))))
        for node in filter(None, {result.grad_fn for result in _differentiable(results)}):
            node.register_prehook(hook)
        return tuple(results)

    return run if any(ending) else compiled
