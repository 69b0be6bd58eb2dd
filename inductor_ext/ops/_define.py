"""Define an op that launches kernels."""

from collections.abc import Callable
from typing import Any

import torch

from ..kernels import rehearsal


def define(name: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """The schema comes from the annotations of `run`."""

    def announcing(*arguments: Any) -> Any:
        results = fake(*arguments)
        rehearsal.request(run, arguments)
        return results

    op = torch.library.custom_op(f"inductor_ext::{name}", run, mutates_args=())
    op.register_fake(announcing)
    return op
