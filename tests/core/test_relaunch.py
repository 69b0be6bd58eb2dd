"""A bare launch must hand Triton's C function, for which a list stands here, just what Triton's Python would."""

from types import SimpleNamespace

import pytest
import torch
import triton
from triton.backends.nvidia import driver
from triton.tools.tensor_descriptor import TensorDescriptor

from inductor_ext.kernels.launch import relaunch

pytestmark = pytest.mark.skipif(not triton.__version__.startswith("3.6."), reason="other releases use their launcher")


class Calls(list):
    def __call__(self, *arguments):
        self.append(arguments)


def kernel_for(arguments, calls, scratch=0):
    signature = dict(enumerate("tensordesc<>" if isinstance(it, TensorDescriptor) else "i32" for it in arguments))
    layouts = [{"of": at} for at, kind in signature.items() if kind != "i32"]
    launcher = object.__new__(driver.CudaLauncher)
    launcher.launch = driver.wrap_handle_tensordesc(calls, signature, layouts)
    launcher.launch_cooperative_grid, launcher.launch_pdl = "cooperative", "dependent"
    launcher.global_scratch_size, launcher.profile_scratch_size = scratch, 0
    launcher.global_scratch_align = launcher.profile_scratch_align = 1
    return SimpleNamespace(run=launcher, function="function", packed_metadata="metadata")


@pytest.mark.parametrize("descriptors", [0, 2])
def test_a_bare_launch_passes_what_triton_would(descriptors, monkeypatch):
    monkeypatch.setattr(driver, "make_tensordesc_arg", lambda it, layout: [(it.base.data_ptr(), layout), *it.shape])
    shapes = [(8, 16), (2, 8, 32)][:descriptors]
    described = [TensorDescriptor.from_tensor(torch.zeros(shape), list(shape)) for shape in shapes]
    arguments, calls = [*described[:1], (), None, *described[1:], (1, 2), 3], Calls()
    kernel = kernel_for(arguments, calls)
    launches = relaunch.prepare(kernel, 5, arguments), relaunch.Launch(kernel, 5, arguments)
    assert type(launches[0]) is relaunch.BareLaunch
    for launch in launches:
        launch(7)
    for descriptor in described:
        descriptor.base = descriptor.base.clone()
    for launch in launches:
        launch.follow()
        launch(7)
    assert calls[0] == calls[1] and calls[2] == calls[3]
    assert (calls[0] != calls[2]) == bool(descriptors)


def test_a_kernel_that_needs_scratch_memory_keeps_its_launcher():
    assert type(relaunch.prepare(kernel_for([1], Calls(), scratch=64), 5, [1])) is relaunch.Launch
