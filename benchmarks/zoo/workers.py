"""Run trials in other processes, so that one that dies takes no other trial with it."""

import multiprocessing
import threading
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from dataclasses import replace

import torch

from .defaults import defaults_of
from .specimens import specimens
from .trial import Outcome, trial


def _in_a_worker(name: str, compiler: str) -> Outcome:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    return replace(trial(name, specimens()[name], compiler), defaults=defaults_of(name))


def side_by_side(names: Sequence[str], compiler: str, jobs: int) -> Iterator[Outcome]:
    workers: dict[int, ProcessPoolExecutor] = {}

    def run(name: str) -> Outcome:
        if (thread := threading.get_ident()) not in workers:
            workers[thread] = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        try:
            return workers[thread].submit(_in_a_worker, name, compiler).result()
        except BrokenProcessPool:
            del workers[thread]
            return Outcome(name, "crashes", "the process died")

    threads = ThreadPoolExecutor(jobs)
    try:
        yield from (future.result() for future in as_completed([threads.submit(run, name) for name in names]))
    finally:
        threads.shutdown(cancel_futures=True)
        for worker in workers.values():
            worker.shutdown()
