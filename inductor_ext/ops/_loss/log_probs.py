"""`linear_log_probs`: what reinforcement learning and preference losses need of each token."""

import math
from typing import Any

import torch
from torch import Tensor

from ..._settings import workspace_bytes
from ...kernels.loss.spec import Extras, Head, Spec
from .._checks import check_device, check_floating, check_numbers, check_optional_tensors, check_shape, check_tensors
from .arguments import checked_head, is_integer
from .routes import in_three_gemms
from .statistics import linear_statistics

_OP = "linear_log_probs"


def _with_temperature(head: Head, spec: Spec, temperature: float | Tensor) -> tuple[Head, Spec]:
    """The kernels multiply by its reciprocal, which is an argument, so that a new value compiles nothing."""
    if isinstance(temperature, Tensor):
        check_floating(_OP, temperature=temperature)
        check_device(_OP, x=head.x, temperature=temperature)
        scale = temperature.float().reciprocal().reshape(-1)
        if temperature.ndim:
            check_shape(_OP, "a temperature for each token", temperature, head.x.shape[:-1])
            if scale.requires_grad:
                raise ValueError(f"{_OP}: a temperature for each token cannot require a gradient")
            scale = scale if head.active is None else scale.where(head.active, 1.0)
            return head._replace(by_row=scale[None]), spec._replace(transform=f"({spec.transform})*r0")
    else:
        check_numbers(_OP, temperature=temperature)
        if not 0 < temperature < math.inf:
            raise ValueError(f"{_OP}: temperature must be positive and finite, not {temperature}")
        if temperature == 1:
            return head, spec
        scale = head.x.new_ones(1, dtype=torch.float32) / temperature
    scalars = scale if head.scalars is None else torch.cat([head.scalars, scale])
    return head._replace(scalars=scalars), spec._replace(transform=f"({spec.transform})*s{len(scalars) - 1}")


def linear_log_probs(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    temperature: float | Tensor = 1.0,
    mask: Tensor | None = None,
    softcap: float | None = None,
    return_entropy: bool = False,
    return_argmax: bool = False,
    workspace: int | None = None,
) -> Any:
    """The log-probability of each target under the logits `F.linear(x, weight, bias) / temperature`, in fp32.

    Args:
        target: class indices, shaped as `x` without its last axis, as are the results.
        temperature: a positive number, a tensor without dimensions, or one shaped as `target`. It follows the softcap.
        mask: boolean, shaped as `target`. Where it is false nothing is computed or read, and the results are zeros.
        return_entropy: also return the entropy of each token's distribution, which is differentiable too.
        return_argmax: also return each token's likeliest class, last.
        softcap, workspace: as in `linear_logsumexp`.
    """
    check_tensors(_OP, target=target)
    check_optional_tensors(_OP, mask=mask)
    if not is_integer(target):
        raise TypeError(f"{_OP}: target must hold integer class indices, not {target.dtype}")
    head, spec = checked_head(_OP, x, weight, bias, softcap)
    check_device(_OP, x=x, target=target, mask=mask)
    check_shape(_OP, "target", target, x.shape[:-1])
    pick = target.long().reshape(-1)
    if mask is not None:
        if mask.dtype != torch.bool:
            raise TypeError(f"{_OP}: mask must be boolean, not {mask.dtype}. Pass mask.bool()")
        check_shape(_OP, "mask", mask, target.shape)
        head, pick = head._replace(active=mask.reshape(-1)), pick.where(mask.reshape(-1), 0)
    head, spec = _with_temperature(head._replace(pick=pick), spec, temperature)
    extras = Extras(entropy=bool(return_entropy), argmax=bool(return_argmax))
    spec, budget = spec._replace(extras=extras, guarded=extras.entropy), workspace_bytes(workspace)
    outputs = linear_statistics(head, in_three_gemms(head, spec, budget), budget)
    _, _, _, log_p, _, entropy = outputs.statistics
    wanted = [log_p, *([entropy] if return_entropy else []), *([outputs.argmax] if return_argmax else [])]
    results = [result.view(target.shape).clone() for result in wanted]  # The backward reads the op's own.
    return tuple(results) if len(results) > 1 else results[0]
