"""Launch a compiled kernel again and again, with arguments that change only in their addresses."""

import inspect
from collections.abc import Sequence
from typing import Any

import triton
from triton.tools.tensor_descriptor import TensorDescriptor


class Launch:
    """Through Triton's launcher, which reads the addresses anew each time."""

    def __init__(self, kernel: Any, programs: int, arguments: Sequence[Any]) -> None:
        self._kernel, self._enter, self._programs = kernel, kernel.run, programs
        self._arguments = [kernel.function, kernel.packed_metadata, None, None, None, *arguments]  # no launch hooks

    def follow(self) -> None:
        """To be called when a tensor has moved."""

    def __call__(self, stream: int) -> None:
        self._enter(self._programs, 1, 1, stream, *self._arguments)


class BareLaunch(Launch):
    """Straight into the C function of Triton 3.6's CUDA launcher, whose Python is a third of a small op's time."""

    def __init__(self, kernel: Any, programs: int, arguments: Sequence[Any]) -> None:
        from triton.backends.nvidia.driver import make_tensordesc_arg

        super().__init__(kernel, programs, arguments)
        launcher, (function, *rest) = kernel.run, self._arguments
        wrapped = inspect.getclosurevars(launcher.launch).nonlocals if inspect.isfunction(launcher.launch) else {}
        self._enter, self._encode = wrapped.get("launcher", launcher.launch), make_tensordesc_arg
        self._arguments = [function, launcher.launch_cooperative_grid, launcher.launch_pdl, None, None]  # no scratch
        self._descriptors: list[tuple[slice, TensorDescriptor, Any]] = []
        for argument in rest:
            if isinstance(argument, TensorDescriptor):
                start, layout = len(self._arguments), wrapped["tensordesc_meta"][len(self._descriptors)]
                self._arguments += self._encode(argument, layout)
                self._descriptors.append((slice(start, len(self._arguments)), argument, layout))
            else:
                self._arguments.append(argument)

    def follow(self) -> None:
        for place, descriptor, layout in self._descriptors:
            self._arguments[place] = self._encode(descriptor, layout)


def prepare(kernel: Any, programs: int, arguments: Sequence[Any]) -> Launch:
    launcher = kernel.run
    known = triton.__version__.startswith("3.6.") and type(launcher).__name__ == "CudaLauncher"
    bare = known and not (launcher.global_scratch_size or launcher.profile_scratch_size)
    return (BareLaunch if bare else Launch)(kernel, programs, arguments)
