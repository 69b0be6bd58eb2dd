"""Define an op that launches kernels."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ..kernels.launch import precompile
from ._once import NO_FORWARD_MODE, refuse_forward_mode


def prepare_compiler() -> None:
    """Every compiler runs an op on fake tensors first. Doing this on import would load Inductor for everyone."""
    from .. import _private
    from ._mlp import gate_lowering as _lowerings  # noqa: F401

    if _private.in_dual_level():
        raise RuntimeError(NO_FORWARD_MODE)
    _private.depend_on_sources(("inductor_ext.ops.", "inductor_ext.kernels."))


def define(name: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """The schema comes from the annotations of `run`."""

    @functools.wraps(run)
    def running(*arguments: Any) -> Any:
        refuse_forward_mode(arguments[0])
        return run(*arguments)

    def announcing(*arguments: Any) -> Any:
        prepare_compiler()
        results = fake(*arguments)
        precompile.request(run, arguments)
        return results

    op = torch.library.custom_op(f"inductor_ext::{name}", running, mutates_args=())
    op.register_fake(announcing)
    return op
