"""How much a program amplifies rounding, found by running it in eager with its roundings disturbed."""

import re

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# Other kernels may round these ops differently. A single sum, a comparison or a selection has one right result.
INEXACT = re.compile(
    "(mul|div|reciprocal|pow|r?sqrt|exp|expm1|log|log1p|sigmoid|tanh|erfc?|asinh|cos|sin|lerp|gelu|silu|mish|elu|glu"
    "|softplus|hardswish|hardsigmoid|leaky_relu|b?mm|addmm|mv|sum|mean|logsumexp|_softmax|_log_softmax)"
    "(_|_backward|_backward_data)?"
)


def nudged(t, step):
    """Entries with few digits, such as 0, 1 and 6, are exact. None moves from below 1 to above it."""
    mantissa = t.double().frexp().mantissa * 8
    moved = (t.double() * (1 + step * torch.randn(t.shape, dtype=torch.float64, device=t.device))).to(t.dtype)
    moved = moved.clamp(-1, 1).where(t.abs() < 1, moved)
    return t.where((mantissa == mantissa.round()) | ~moved.isfinite(), moved)


class Jitter(TorchDispatchMode):
    """Moves the result of every inexact op by about one rounding, in the backward too. `sums` count if regrouped."""

    def __init__(self, sums):
        super().__init__()
        self.also = ("add", "add_", "sub", "sub_", "rsub") if sums else ()
        self.saturating = []  # `1 + tanh` and `1 + erf` are computed in forms that keep the digits which eager loses.

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        for t in tree_leaves(result) if INEXACT.fullmatch(name) or name in self.also else ():
            if t.is_floating_point():
                t.copy_(nudged(t, torch.finfo(t.dtype).eps))
            if name == "_log_softmax":  # The sum within it was rounded near 1.
                t.add_(torch.randn_like(t) * torch.finfo(torch.float32).eps / 2).clamp_(max=0)
        if name in ("tanh", "erf"):
            self.saturating.append(result)
        elif name in ("add", "rsub") and any(args[0] is t for t in self.saturating):
            result.add_(torch.finfo(result.dtype).eps * torch.rand_like(result) ** 4)
        return result
