"""A process that runs cases."""

import argparse
import sys
import traceback
import warnings
from typing import Any

import torch

from .cases import SLOW_TO_COMPILE, Case
from .measure import BACKENDS, DEVICE, Race, Result, release_memory


def work(cases: list[Case | None], args: argparse.Namespace, turn: Any, together: Any, outbox: Any) -> None:
    """Workers compile side by side, then take turns on the GPU. `cases` is padded so that all keep in step."""
    torch._dynamo.config.recompile_limit = 64
    warnings.filterwarnings("ignore", r"\s*Online softmax|.*Profiler clears events")
    for backend in BACKENDS.values():  # Keep the compiler's own start-up out of the first compile time.
        torch.compile(lambda x: x + 1, backend=backend)(torch.ones(2, device=DEVICE))

    for case in cases:
        race, results = None, []
        try:
            if case is not None:
                skipped = ["stock"] if case.name in SLOW_TO_COMPILE and not args.slow else []
                outbox.put(f"compiling {case.name} ({case.mode})")
                race = Race(case, [name for name in args.contenders if name not in skipped])
        except Exception:
            results = [_failure(case)]
        together.wait()
        with turn:
            try:
                results = results if race is None else race.measure(args.rounds, args.profiles)
            except Exception:
                results = [_failure(case)]
            del race
            release_memory()
        if results:
            outbox.put(results)
        together.wait()


def _failure(case: Any) -> Result:
    traceback.print_exc()
    return Result(case.name, case.mode, "all", note=f"failed: {sys.exc_info()[1]!r:.150}")
