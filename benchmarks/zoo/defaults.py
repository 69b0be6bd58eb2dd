"""What the default takes of a language model at its real sizes, by an H100's verdicts. It runs on meta tensors."""

import signal
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from inductor_ext._commands import hub
from inductor_ext._compiler.rewrite import rewrite
from inductor_ext._settings import Settings

from .specimens import AUTO_CLASSES, arguments_for, builder

TOKENS, LONGEST = 8192, 2048
PATIENCE = 90  # seconds of the processor. A scan that is unrolled over the tokens takes minutes.
Counts = dict[str, list[int]]  # by family: the lines that the default rewrites, and those that `force` does


class _TooLong(BaseException):
    """Dynamo would take an `Exception` for a graph break."""


def _give_up(*_: object) -> None:
    raise _TooLong


def defaults_of(name: str) -> Counts | None:
    """None for what is no language model, has no default sizes, cannot run without values, or takes too long."""
    group, _, model_type = name.partition("/")
    if group not in AUTO_CLASSES:
        return None
    taken, legal = set[tuple[str, str]](), set[tuple[str, str]]()

    def judge(graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        for lines, force in ((taken, False), (legal, True)):
            report, _ = rewrite(graph, Settings(force=force, gpu="h100"), dry_run=True)
            lines.update((it.family, it.source) for it in report.rewrites)
        return graph.forward

    torch.compiler.reset()
    signal.signal(signal.SIGVTALRM, _give_up)
    signal.setitimer(signal.ITIMER_VIRTUAL, PATIENCE)
    try:
        build, config = builder(AUTO_CLASSES[group], model_type, small=False)
        length = min(hub.longest_sequence(config) or LONGEST, LONGEST)
        with torch.device("meta"):
            model = build(config, dtype=torch.bfloat16).train()
            ids = torch.zeros(TOKENS // length, length, dtype=torch.long)
        torch.compile(model, backend=judge, dynamic=False)(**arguments_for(model, ids))
    except (Exception, _TooLong):
        return None
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    families = sorted({family for family, _ in legal})
    return {family: [sum(it == family for it, _ in lines) for lines in (taken, legal)] for family in families}
