"""Run the user's function in eager, under stock Inductor and under this backend, and measure each."""

import contextlib
import gc
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from .. import _private, _report
from . import measure
from .comparison import Comparison, Run
from .progress import progress
from .step import Results, State, Step

ROUNDS = range(5, 200)  # as many of these as fit in `PATIENCE`
PATIENCE = 3.0  # seconds


def _stock(graph: fx.GraphModule, example_inputs: Sequence[Any], options: Mapping[str, Any] | None = None) -> Any:
    """After `install`, the name "inductor" means this package."""
    return _private.stock_inductor(None, options, None)(graph, example_inputs)


def _random_state() -> list[Tensor]:
    return [torch.get_rng_state(), *(torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else ())]


def _set_random_state(state: Sequence[Tensor]) -> None:
    torch.set_rng_state(state[0])
    torch.cuda.set_rng_state_all(state[1:])


class _Contest:
    def __init__(self, fn: Callable[..., Any], step: Step) -> None:
        self._fn, self._step, self._state, self._seed = fn, step, State(), _random_state()
        self._running: dict[str, Callable[..., Any]] = {}
        self._reference: Results | None = None
        self._is_random = False
        self.runs: dict[str, Run] = {}
        if isinstance(owner := getattr(fn, "__self__", fn), nn.Module):
            self._state.note(owner)

    @property
    def device(self) -> torch.device:
        devices = (tensor.device for tensor in (*self._step.tensors, *self._state.tensors) if tensor.is_cuda)
        return next(devices, torch.device("cpu"))

    def restore(self) -> None:
        self._state.restore()
        _set_random_state(self._seed)

    @contextlib.contextmanager
    def _surviving(self, name: str) -> Iterator[None]:
        """A batch that only some contenders can hold is a result."""
        try:
            yield
        except torch.OutOfMemoryError:
            self.runs[name].failure = "out of memory"
            self._running.pop(name, None)

    def _from_the_start(self, fn: Callable[..., Any]) -> Results:
        self.restore()
        return self._step.of(fn)()

    def enter_eager(self) -> None:
        self.runs["eager"] = Run()
        with progress("running eager"), self._surviving("eager"), self._state.noting():
            outputs, gradients = self._from_the_start(self._fn)
            if not outputs:
                raise ValueError("compare needs a function that returns tensors: alone, in tuples, lists or dicts")
            self._is_random = not all(map(torch.equal, self._seed, _random_state()))
            self._reference = Results([it.cpu() for it in outputs], {key: it.cpu() for key, it in gradients.items()})
            self._running["eager"] = self._fn

    def enter(self, name: str, backend: Callable[..., Any], caches: str) -> None:
        run = self.runs[name] = Run()
        compiled = torch.compile(self._fn, backend=backend, dynamic=False)
        gc.collect()
        with progress(f"compiling with {name}"), self._surviving(name), _private.fresh_cache(dir=caches, delete=False):
            self.restore()
            run.compile_s = measure.seconds(self._step.of(compiled), self.device)
            self._running[name] = compiled

    def check(self, name: str, backend: Callable[..., Any]) -> None:
        if self._reference is None or (compiled := self._running.get(name)) is None:
            return
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._surviving(name))
            if self._is_random:  # Inductor's own random numbers are faster, and not eager's.
                stack.enter_context(progress(f"compiling with {name} and eager's random numbers, for the error"))
                compiled = torch.compile(self._fn, backend=backend, dynamic=False, options={"fallback_random": True})
            (outputs, gradients), want, run = self._from_the_start(compiled), self._reference, self.runs[name]
            pairs = [pair for pair in zip(outputs, want.outputs, strict=True) if getattr(pair[0], "has_values", True)]
            run.output_error = max((measure.relative_error([pair]) for pair in pairs), default=None)
            if gradients or want.gradients:  # Where eager has none, a compiled graph may have zeros.
                run.gradient_error = measure.relative_error(
                    tuple(side[key] if key in side else torch.zeros_like(it) for side in (gradients, want.gradients))  # type: ignore[misc]
                    for key, it in (gradients | want.gradients).items()
                )

    def measure(self) -> None:
        """A card's clock drifts as it heats, so the contenders take turns."""
        times: dict[str, list[float]] = {name: [] for name in self._running}
        device, start = self.device, time.monotonic()
        for number in range(ROUNDS.stop):
            if number >= ROUNDS.start and time.monotonic() - start > PATIENCE:
                break
            for name, fn in list(self._running.items())[:: -1 if number % 2 else 1]:
                with self._surviving(name):
                    times[name].append(measure.seconds(self._step.of(fn), device))
        for name, fn in list(self._running.items()):
            with self._surviving(name):
                self.runs[name].peak_bytes = measure.peak_bytes(self._step.of(fn), device)
                self.runs[name].step_ms = 1e3 * statistics.median(times[name])


def compare(
    fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], backend: Callable[..., Any]
) -> Comparison:
    if not callable(fn):
        raise TypeError(f"compare needs a function or a module, not {type(fn).__name__}")
    contest = _Contest(_private.uncompiled(fn), step := Step(args, kwargs))
    backends: dict[str, Callable[..., Any]] = {"stock": _stock, "inductor_ext": backend}
    try:
        contest.enter_eager()
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as caches, _private.disposable_compilation():
            with progress("starting the compiler"):  # That is nobody's compile time.
                torch.compile(lambda x: x.exp(), backend=_stock)(torch.ones(2, device=contest.device))
            with _report.collected() as reports:
                for entrant in backends.items():
                    contest.enter(*entrant, caches)
            with progress("timing"):
                contest.measure()
            for entrant in backends.items():
                contest.check(*entrant)
    finally:
        contest.restore()
    device = torch.cuda.get_device_name(contest.device) if contest.device.type == "cuda" else "the CPU"
    return Comparison(device, step.has_a_backward, **contest.runs, report=_report.joined(reports))
