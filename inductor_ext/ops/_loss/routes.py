"""What a forward keeps for the backward, where each row has a gradient of its own and no matcher has chosen."""

import math
from collections.abc import Callable

import torch

from ..._settings import DEFAULT_WORKSPACE
from ...kernels.loss.spec import Head, Keeps, Spec
from ...kernels.loss.workspace import rows_can_be_stored
from .arguments import trained_in

Route = Callable[[Head, Spec, int], Spec]  # The last is the workspace.

SHARE = 8  # All exponentials are kept only if a GPU could hold so many times as many.


def _can_keep(head: Head, spec: Spec, budget: int) -> bool:
    trained, fits = trained_in(head), rows_can_be_stored(head.weight.shape[0], head.x.element_size(), budget)
    return any(trained) and not trained.scalars and not spec.extras.weighted and head.x.dtype != torch.float16 and fits


def for_a_frozen_head(head: Head, spec: Spec, budget: int) -> Spec:
    """If only `x` is trained, the forward can do the backward's one GEMM, which then need not recompute the logits."""
    trained = trained_in(head)
    if not _can_keep(head, spec, budget) or any(trained[1:]) or spec.extras.entropy:
        return spec
    return spec._replace(trained=trained, keeps=Keeps(input_gradient=True))


def in_three_gemms(head: Head, spec: Spec, budget: int) -> Spec:
    """Speed before memory, unless the workspace is small. Rows whose entropy gets a gradient are still recomputed."""
    frozen = for_a_frozen_head(head, spec, budget)
    if frozen.keeps.input_gradient or not _can_keep(head, spec, budget):
        return frozen
    all_rows = budget >= DEFAULT_WORKSPACE
    if all_rows and head.x.is_cuda:
        from torch.fx.experimental.symbolic_shapes import guard_or_true  # It loads sympy, which is slow.

        size = math.prod(head.x.shape[:-1]) * head.weight.shape[0] * head.x.element_size()
        all_rows = guard_or_true(SHARE * size <= torch.cuda.get_device_properties(head.x.device).total_memory)
    return spec._replace(keeps=Keeps(exponentials=True, all_rows=all_rows), metrics=spec.extras.entropy)
