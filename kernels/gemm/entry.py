"""How a kernel with a GEMM is defined once, for both forms of the body."""

from collections.abc import Callable
from types import FunctionType

import triton
import triton.language as tl
from triton.experimental import gluon

from .jobs import Job
from .portable import run_portable
from .specialised import run_specialised

DESCRIPTORS = 10  # that `_entry` takes


@triton.jit
def run_all(jobs: tl.tuple, COUNT: tl.constexpr, FORM: tl.constexpr) -> None:
    """One after another, with no wait between them. Triton 3.6 cannot take the length of a tuple with text in it."""
    if FORM.specialised:
        run_specialised(jobs, COUNT, FORM)
    else:
        run_portable(jobs, COUNT, FORM)


@triton.jit
def run(job: Job, FORM: tl.constexpr) -> None:
    run_all((job,), 1, FORM)


def _entry(
    map0: "tl.tensor | None",
    map1: "tl.tensor | None",
    map2: "tl.tensor | None",
    map3: "tl.tensor | None",
    map4: "tl.tensor | None",
    map5: "tl.tensor | None",
    map6: "tl.tensor | None",
    map7: "tl.tensor | None",
    map8: "tl.tensor | None",
    map9: "tl.tensor | None",
    size: "int | None",
    other_size: "int | None",
    arguments: tl.tuple,
    FORM: tl.constexpr,
) -> None:
    """A descriptor cannot be passed in a tuple, and Triton compiles anew for the sizes in one."""
    body(arguments, size, other_size, FORM)  # type: ignore[name-defined]  # noqa: F821, as `Kernel` provides it


class Kernel:
    """Makes both forms of a function that takes its arguments, two sizes and the form, and passes its jobs to `run`."""

    def __init__(self, function: Callable[..., None]) -> None:
        self.name, entry = function.__name__, FunctionType(_entry.__code__, globals() | {"body": triton.jit(function)})
        entry.__annotations__ = _entry.__annotations__
        options = {"repr": lambda _: self.name, "do_not_specialize": ["size", "other_size"]}
        self.portable, self.specialised = triton.jit(entry, **options), gluon.jit(entry, **options)
