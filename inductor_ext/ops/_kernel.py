"""What lies behind a custom op: its checks, the shapes of its results, and the planner that computes them."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from ..kernels.launch import devices, precompile
from ..kernels.launch.plan import Buffer, PlanBuilder, Planner, Tensors, plan_for
from ._checks import check_device

_NO_FORWARD_MODE = "inductor_ext's ops do not support forward-mode AD, as in torch.func.jvp or a dual_level"


def prepare_compiler() -> None:
    """Every compiler runs an op on fake tensors first. Doing this on import would load Inductor for everyone."""
    from .. import _private

    if _private.in_dual_level():
        raise RuntimeError(_NO_FORWARD_MODE)
    _private.depend_on_sources(("inductor_ext.ops.", "inductor_ext.kernels."))


@dataclass(frozen=True, eq=False)
class Kernel:
    """The three functions take the tensors, as one named tuple for each of `groups`, and then the constants."""

    name: str  # for error messages
    groups: Sequence[Any]
    check: Callable[..., None]  # runs once for each plan, and so may read only sizes and dtypes
    results: Callable[..., Sequence[Buffer | None]]  # must take symbolic sizes too
    planner: Planner  # gets a `PlanBuilder` first

    def _checked(self, tensors: Tensors, on_devices: Sequence[Any], constants: Sequence[Any]) -> list[Any]:
        names = [name for group in self.groups for name in group._fields]
        check_device(self.name, **dict(zip(names, on_devices, strict=True)))
        rest = iter(tensors)
        arguments = [*(group(*itertools.islice(rest, len(group._fields))) for group in self.groups), *constants]
        self.check(*arguments)
        return arguments

    def plan(self, plan: PlanBuilder, tensors: Tensors, *constants: Hashable) -> Tensors:
        return self.planner(plan, *self._checked(tensors, plan.inputs, constants))

    def run(self, tensors: Sequence[Any], *constants: Hashable, out: Tensor | None = None) -> Any:
        """An op cannot return None, so a result that is not wanted is empty. `out` is as in `Plan.run`."""
        # An op cannot see the tangents of outer transforms, so it refuses to run wherever there may be any.
        if unpack_dual(first := tensors[0]).primal is not first:
            raise RuntimeError(_NO_FORWARD_MODE)
        plan = plan_for(self.plan, tensors, *constants)
        try:
            results = plan.run(tensors, out)
        except RuntimeError as error:
            if not devices.stop_cooperating(plan.device, error):
                raise
            results = plan_for(self.plan, tensors, *constants).run(tensors, out)
        return tuple([first.new_empty(0) if result is None else result for result in results])

    def fake(self, tensors: Sequence[Any], *constants: Any, launched: bool = True) -> tuple[Tensor, ...]:
        """Unless the op is `launched`, Inductor generates its code."""
        prepare_compiler()
        results, first = self.results(*self._checked(tensors, tensors, constants)), tensors[0]
        if launched:
            precompile.request(self.plan, tensors, *constants)
        return tuple(first.new_empty(0) if it is None else first.new_empty(it.shape, dtype=it.dtype) for it in results)


def define(name: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """An op with no derivative, for use within an autograd function. `custom_op` would double its cost to the host."""
    torch.library.define(qualified := f"inductor_ext::{name}", torch.library.infer_schema(run, mutates_args=()))
    torch.library.impl(qualified, "default", run)
    torch.library.register_fake(qualified, fake)
    return getattr(torch.ops.inductor_ext, name).default
