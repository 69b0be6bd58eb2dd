"""`inductor_ext::scaled`: a gradient times a number. In place, and if that is 1, it takes no pass over memory."""

from typing import Any

import torch
from torch import Tensor

from ...kernels.loss import scaling
from .._donation import Donor, register_donation, run_over
from .._kernel import Kernel, define

LARGE = 64 << 20  # bytes. A pass over fewer takes the GPU less time than a call of the op takes the host.

SCALED = Kernel("scaled", [scaling.Scaled], lambda *_: None, scaling.result_buffers, scaling.scaled)


def _run(grad: Tensor, scale: Tensor, dtype: torch.dtype, donor: int) -> Tensor:
    if not donor:
        return scaling.reference(grad, scale, grad.new_empty(grad.shape, dtype=dtype))
    return run_over(grad, donor, SCALED.run, (grad, scale), dtype)[0]  # type: ignore[no-any-return]


def _is_result(node: Any) -> bool:
    """Whether the graph only returns it, or views of it."""
    return all(
        user.op == "output" or (getattr(user.target, "is_view", False) and _is_result(user)) for user in node.users
    )


def scales_in_place(count: Any, source: torch.dtype, dtype: torch.dtype) -> bool:
    """Whether that pays for a gradient of so many entries."""
    return source == dtype and isinstance(count, int) and count * dtype.itemsize >= LARGE


def donor_in_eager(grad: Tensor, dtype: torch.dtype) -> int:
    """For a gradient that the forward saved. A traced backward leaves the choice to the lowering."""
    return int(
        Donor.FORWARD if type(grad) is Tensor and scales_in_place(grad.numel(), grad.dtype, dtype) else Donor.NONE
    )


def _is_a_pass(node: Any) -> bool:
    """Inductor would fuse the product into a cast or a sum that follows, at no cost."""
    grad, dtype = node.args[0].meta["val"], node.args[2]
    return scales_in_place(grad.numel(), grad.dtype, dtype) and _is_result(node)


def _pointwise(grad: Any, scale: Any, dtype: torch.dtype) -> Any:
    from ..._private import lowerings

    product = lowerings[torch.ops.aten.mul.Tensor](grad, scale)
    return lowerings[torch.ops.prims.convert_element_type.default](product, dtype)


def _fake(grad: Tensor, scale: Tensor, dtype: torch.dtype, donor: int) -> Tensor:
    register_donation(scaled, 0, _is_a_pass, _pointwise)
    return SCALED.fake((grad, scale), dtype, launched=scales_in_place(grad.numel(), grad.dtype, dtype))[0]


scaled = define("scaled", _run, _fake)
