"""Finish a compiled graph's outputs, outside it."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from torch import Tensor


class Wrapped(NamedTuple):
    """An `OutputWrapper`, once its tensors are among the graph's outputs."""

    places: list[int]
    inputs: int  # how many were appended for it
    function: Callable[..., Tensor]


class Finish(NamedTuple):
    wrapped: Sequence[Wrapped] = ()
    after_call: Collection[Callable[[Sequence[Any], Sequence[Any]], None]] = ()


def finishing(compiled: Callable[..., Any], finish: Finish) -> Callable[..., Any]:
    def run(*arguments: Any) -> tuple[Any, ...]:
        results = list(compiled(*arguments))
        for places, count, function in reversed(finish.wrapped):
            inputs = [results.pop() for _ in range(count)]
            result = function(results[places[0]], *reversed(inputs))
            for place in places:
                results[place] = result
        for after_call in finish.after_call:
            after_call(arguments, results)
        return tuple(results)

    return run if any(finish) else compiled
