"""Finish, outside a compiled graph, the logits that it returns."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .ops._returned import DroppedLogits, Projection, linked


class Output(NamedTuple):
    places: list[int]  # among the graph's outputs
    dropped: bool
    projection: Projection
    inputs: list[bool]  # which of the link's inputs exist. Those were appended to the outputs.


def finishing(compiled: Callable[..., Any], outputs: Sequence[Output]) -> Callable[..., Any]:
    def run(*args: Any) -> tuple[Any, ...]:
        results = list(compiled(*args))
        for output in reversed(outputs):
            logits = results[output.places[0]]
            if output.dropped:
                logits = DroppedLogits(logits)
            elif output.inputs:
                inputs = [results.pop() if present else None for present in reversed(output.inputs)]
                logits = linked(logits, output.projection, *reversed(inputs))
            for place in output.places:
                results[place] = logits
        return tuple(results)

    return run if outputs else compiled
