"""A process that runs cases, for `pool.py`."""

import argparse
import os
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from .cases import SLOW_TO_COMPILE
from .measure import BACKENDS, DEVICE, Race, Result
from .sharing import Sharing, release_memory

READY, DONE, CROWDED_OUT = "ready", "done", "crowded out"


def work(pipe: Any, paused: Any, args: argparse.Namespace) -> None:
    """Answer each case with its results. Between `READY`'s answer and `DONE`, the other workers are suspended."""
    os.setpgid(0, 0)  # so that one signal reaches the compiler's processes too
    torch._dynamo.config.recompile_limit = 64
    torch._functorch.config.force_non_lazy_backward_lowering = True  # or the activations are held while it compiles
    warnings.filterwarnings("ignore", r"\s*Online softmax|.*Profiler clears events")
    for backend in BACKENDS.values():  # Keep the compiler's own start-up out of the first compile time.
        torch.compile(lambda x: x + 1, backend=backend)(torch.ones(2, device=DEVICE))

    @contextmanager
    def alone() -> Iterator[None]:
        pipe.send(READY)
        pipe.recv()
        try:
            yield
        finally:
            torch.cuda.empty_cache()
            pipe.send(DONE)

    sharing = Sharing(args.jobs > 1, lambda: paused.value, alone)
    while True:
        try:
            case = pipe.recv()
        except EOFError:
            return
        skipped = ["stock"] if case.name in SLOW_TO_COMPILE and not args.slow else []
        try:
            contenders = [name for name in args.contenders if name not in skipped]
            results = Race(case, contenders, sharing, args.quick).measure(args.rounds, args.profiles)
        except Exception as error:
            traceback.print_exc()
            note = CROWDED_OUT if sharing.is_crowded_out(error) else f"failed: {error!r:.150}"
            results = [Result(case.name, case.mode, "all", note=note)]
        torch.compiler.reset()
        release_memory()
        pipe.send(results)
