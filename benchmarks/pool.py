"""Compile cases side by side, and suspend all the others while one is timed."""

import argparse
import contextlib
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Iterable, Iterator
from multiprocessing.connection import wait
from typing import Any

from .cases import Case
from .measure import Result
from .worker import CROWDED_OUT, READY, work


def _signal(workers: Iterable[Any], number: int) -> None:
    for worker in workers:
        for kill in (os.kill, os.killpg):  # One that is still starting has no group yet.
            with contextlib.suppress(ProcessLookupError):
                kill(worker.pid, number)


class Pool:
    def __init__(self, cases: list[Case], args: argparse.Namespace) -> None:
        self._context, self._args, self._waiting = multiprocessing.get_context("spawn"), args, list(cases)
        self._paused = self._context.RawValue("d")  # No lock: a suspended process might hold it.
        self._workers: dict[Any, Any] = {}  # by their pipes
        self._running: dict[Any, Case] = {}
        self._postponed: list[Case] = []  # for lack of memory, until they can have the card to themselves

    def _start_worker(self) -> None:
        pipe, far_end = self._context.Pipe()
        self._workers[pipe] = self._context.Process(target=work, args=(far_end, self._paused, self._args))
        self._workers[pipe].start()
        far_end.close()
        self._assign(pipe)

    def _dismiss(self, pipe: Any, patience: float = 10) -> None:
        pipe.close()
        (worker := self._workers.pop(pipe)).join(patience)
        _signal([worker], signal.SIGKILL)
        worker.join()

    def _assign(self, pipe: Any) -> None:
        if self._waiting:
            self._running[pipe] = case = self._waiting.pop(0)
            print(f"compiling {case.name} ({case.mode})", file=sys.stderr, flush=True)
            pipe.send(case)
        else:
            self._dismiss(pipe)

    def _give_turn(self, pipe: Any) -> None:
        others, start = [worker for key, worker in self._workers.items() if key is not pipe], time.perf_counter()
        _signal(others, signal.SIGSTOP)
        try:
            pipe.send(None)
            pipe.recv()
        finally:
            self._paused.value += time.perf_counter() - start
            _signal(others, signal.SIGCONT)

    def _serve(self, pipe: Any) -> Iterator[list[Result]]:
        case = self._running[pipe]
        try:
            message = pipe.recv()
            if message == READY:
                self._give_turn(pipe)
                return
        except (EOFError, ConnectionError):
            message = [Result(case.name, case.mode, "all", note="failed: its process died")]
        if message[0].contender != "all":
            self._assign(pipe)
        else:  # After a fault on the GPU, the process could run nothing else.
            self._dismiss(pipe)
            if self._waiting:
                self._start_worker()
        if message[0].note == CROWDED_OUT:
            self._postponed.append(case)
        else:
            yield message

    def results(self) -> Iterator[list[Result]]:
        """Of each case, as it finishes."""
        try:
            for _ in range(min(self._args.jobs, len(self._waiting))):
                self._start_worker()
            while self._workers:
                for pipe in wait(list(self._workers)):
                    yield from self._serve(pipe)
        finally:
            for pipe in list(self._workers):
                self._dismiss(pipe, patience=0)
        if self._postponed:
            yield from Pool(self._postponed, argparse.Namespace(**vars(self._args) | {"jobs": 1})).results()
