"""Finish, outside a compiled graph, the logits that it returns."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .ops._returned import DroppedLogits, Projection, linked


class Output(NamedTuple):
    places: list[int]  # among the graph's outputs
    dropped: bool
    projection: Projection
    inputs: int  # how many outputs were appended for the link to autograd


def finishing(compiled: Callable[..., Any], outputs: Sequence[Output]) -> Callable[..., Any]:
    def run(*args: Any) -> tuple[Any, ...]:
        results = list(compiled(*args))
        for output in reversed(outputs):
            logits = results[output.places[0]]
            if output.dropped:
                logits = DroppedLogits(logits)
            elif output.inputs:
                logits = linked(logits, output.projection, *results[-output.inputs :])
                del results[-output.inputs :]
            for place in output.places:
                results[place] = logits
        return tuple(results)

    return run if outputs else compiled
