"""Compile the contenders of one case, then time them in turns."""

import random
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._inductor.utils import fresh_cache

import inductor_ext
from inductor_ext import _report
from inductor_ext._commands import measure as _measure

from .cases import Case
from .sharing import Sharing, release_memory

BACKENDS: dict[str, Any] = {
    "stock": "inductor",
    "default": inductor_ext.backend,
    "forced": inductor_ext.Backend(force=True),
}
SETTINGS: dict[str, dict[str, Any]] = {  # arguments of `torch.compile`, for the cases that name them
    "autotuned": {"mode": "max-autotune-no-cudagraphs"},
    "chunker": {"options": {"auto_chunker.enable": True}},
    "smallest": {"backend": inductor_ext.Backend(workspace=128 << 20)},
    "dropped": {"backend": inductor_ext.Backend(drop_logits=True)},
    "recomputed": {"backend": inductor_ext.Backend(recompute_mlp=True)},
}
PEERS: tuple[str, ...] = (
    "liger",
    "liger-16",
    "liger-mlp",
    "cce",
    "hyper-connections",
    "trl",
    "quack",
    "sonic",
    "torch",
)
PEERS += ("flash", "flash-tf32")
CONTENDERS = ("eager", *BACKENDS, *SETTINGS, "floor", *PEERS)
TURN_SECONDS = 0.02
CASE_SECONDS, FEWEST_ROUNDS = 3, 7  # A slow case, whose turns scatter less, gets fewer rounds and profiles.
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@dataclass
class Result:
    case: str
    mode: str
    contender: str
    wall_ms: float | None = None
    device_ms: float | None = None  # summed over kernels, so without the gaps between them
    launches: int | None = None
    peak_mib: float | None = None  # above the inputs
    held_mib: float | None = None  # between the forward and the backward, besides the inputs and the output
    compile_s: float | None = None  # the first call, with cold caches
    error: float | None = None  # the largest relative error of the output and the gradients
    note: str = ""
    rewrites: list[str] | None = None
    kernels_ms: dict[str, float] | None = None  # `device_ms` by kernel


def _seconds(step: Callable[[], object], repeats: int = 1) -> float:
    def turn() -> None:
        for _ in range(repeats):
            step()

    return _measure.seconds(turn, DEVICE) / repeats


def _kernel_times(step: Callable[[], object], repeats: int) -> tuple[float, int, dict[str, float]]:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        _seconds(step, repeats)
    events = [event for event in profile.profiler.kineto_results.events() if event.device_type().name == "CUDA"]
    times: dict[str, float] = defaultdict(float)
    for event in events:
        times[event.name()] += event.duration_ns() / 1e6 / repeats
    return sum(times.values()), len(events) // repeats, dict(times)


def _held(fn: Callable[..., Any], inputs: Sequence[Tensor]) -> int:
    before = _measure.live_bytes(DEVICE)
    out = fn(*inputs)
    results = out if isinstance(out, tuple) else (out,)
    return torch.cuda.memory_allocated() - before - sum(t.nbytes for t in results if type(t) is Tensor)


def _error(got: list[Tensor], want: list[Tensor]) -> float:
    return max(float((a.detach().to(b.dtype) - b).norm() / b.norm()) for a, b in zip(got, want, strict=True))


class Race:
    """Constructing one compiles, and tolerates other work on the GPU. `measure` takes the machine for itself."""

    def __init__(self, case: Case, contenders: Collection[str], sharing: Sharing, quick: bool) -> None:
        torch.manual_seed(0)
        self._sharing, self._quick = sharing, quick
        self._twins: dict[str, str] = {}  # contenders that run the graphs of another, and get its figures
        with DEVICE:
            self._workload = workload = sharing.patiently(case.build)
        self._train = case.mode == "train"
        self._steps: dict[str, Callable[[], Any]] = {}
        self._results: dict[str, Result] = {}
        functions = {"eager": workload.plain}
        options = {name: {"backend": backend} for name, backend in BACKENDS.items()}
        options |= {name: SETTINGS[name] for name in workload.settings}
        dynamic = None if workload.lengths else False
        functions |= {name: torch.compile(workload.plain, dynamic=dynamic, **given) for name, given in options.items()}
        self._functions = functions | workload.peers
        steps = {name: partial(workload.run, fn, self._train) for name, fn in self._functions.items()}
        if workload.floor is not None:
            steps["floor"] = partial(self._floor, workload.floor)
        for name in (name for name in CONTENDERS if name in contenders and name in steps):
            self._steps[name], self._results[name] = steps[name], Result(case.name, case.mode, name)
        overwritten = workload.inputs if workload.peers else ()
        self._inputs = sharing.patiently(lambda: [tensor.detach().clone() for tensor in overwritten])
        for name in CONTENDERS:
            if name in self._steps and name not in ("eager", "floor"):
                self._compile(name)

    def _compile(self, name: str) -> None:
        caches = nullcontext() if self._quick else fresh_cache(delete=False)
        with self._reporting_failure(name), caches, _report.collected() as reports:
            start = time.perf_counter() - self._sharing.suspended_seconds()
            _seconds(partial(self._sharing.patiently, self._steps[name]))
            self._results[name].compile_s = time.perf_counter() - self._sharing.suspended_seconds() - start
            report = _report.joined(reports)
            self._results[name].note = f"{len(report.rewrites)} rewritten" if reports else ""
            self._results[name].rewrites = done = [rewrite.detail.partition(": ")[0] for rewrite in report.rewrites]
            earlier = (other for other in BACKENDS if other in self._steps and other != name)
            twin = next((other for other in earlier if self._results[other].rewrites == done), None)
            if self._quick and name in BACKENDS and twin:
                self._twins[name] = twin
                del self._steps[name]
            if name == "default" and not self._quick and "force=True" not in repr(report) and "forced" in self._steps:
                del self._steps["forced"], self._results["forced"]
        release_memory()

    def _floor(self, floor: Callable[[bool], object]) -> None:
        with torch.device(self._workload.inputs[0].device):
            floor(self._train)

    @contextmanager
    def _reporting_failure(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self._sharing.is_crowded_out(error):
                raise
            self._results[name].note = f"failed: {type(error).__name__}: {' '.join(str(error).split())[:150]}"
            del self._steps[name]

    @torch.no_grad()
    def _restore_inputs(self) -> None:
        """Some peers overwrite theirs."""
        for tensor, original in zip(self._workload.inputs, self._inputs, strict=False):
            tensor.copy_(original)

    def _check_and_weigh(self) -> None:
        self._restore_inputs()
        reference = None if self._quick else self._workload.reference(self._train)
        for name, step in list(self._steps.items()):
            with self._reporting_failure(name):
                got = step()
                self._results[name].error = None if got is None or reference is None else _error(got, reference)
                del got
                if torch.cuda.is_available():
                    self._results[name].peak_mib = _measure.peak_bytes(step, DEVICE) / 2**20
                    if self._train and name in self._functions and not (self._quick or self._workload.autocast):
                        self._results[name].held_mib = _held(self._functions[name], self._workload.inputs) / 2**20
            self._restore_inputs()

    def measure(self, rounds: int, profiles: int) -> list[Result]:
        def attempt() -> list[Result]:
            with self._sharing.alone():
                return self._time(rounds, profiles)

        return self._sharing.patiently(attempt)

    def _time(self, rounds: int, profiles: int) -> list[Result]:
        """The card's clock drifts as it heats, so each round gives every contender a turn, in a new order."""
        self._check_and_weigh()
        seconds = {name: _seconds(step, 2) for name, step in self._steps.items()}
        repeats = {name: max(round(TURN_SECONDS / each), 2) for name, each in seconds.items()}
        affordable = int(CASE_SECONDS / sum(max(TURN_SECONDS, 2 * each) for each in seconds.values() or [0]))
        rounds = min(rounds, max(affordable, FEWEST_ROUNDS))
        profiles = profiles if affordable >= FEWEST_ROUNDS else min(profiles, 1)
        walls: dict[str, list[float]] = {name: [] for name in self._steps}
        kernels: dict[str, list[tuple[float, int, dict[str, float]]]] = {name: [] for name in self._steps}
        order = random.Random(0)
        for number in range(rounds + profiles * torch.cuda.is_available()):
            for name in order.sample(list(self._steps), len(self._steps)):
                if number < rounds:  # Profiling comes last, since it slows later launches.
                    walls[name].append(1e3 * _seconds(self._steps[name], repeats[name]))
                else:
                    kernels[name].append(_kernel_times(self._steps[name], min(repeats[name], 5)))
                self._restore_inputs()
        for name in self._steps:
            result = self._results[name]
            result.wall_ms = statistics.median(walls[name])
            if kernels[name]:
                ranked = sorted(kernels[name], key=lambda profile: profile[0])
                result.device_ms, result.launches, result.kernels_ms = ranked[(len(ranked) - 1) // 2]
        for name, twin in self._twins.items():
            self._results[name] = replace(self._results[twin], contender=name)
        return list(self._results.values())
