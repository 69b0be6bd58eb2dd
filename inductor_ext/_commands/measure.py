"""The time, memory and error of a step."""

import gc
import math
import time
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

_CHUNK = 1 << 24  # elements. Logits in float64 would not fit.


def seconds(step: Callable[[], object], device: torch.device) -> float:
    def now() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter()

    start = now()
    step()
    return now() - start


def live_bytes(device: torch.device) -> int:
    """What is allocated on a GPU, once the last step's leftovers are freed."""
    with torch.inference_mode(False):  # Autograd's thread may hold the last gradients until it starts another backward.
        torch.empty(0, device=device, requires_grad=True).backward(torch.empty(0, device=device))
    gc.collect()
    return torch.cuda.memory_allocated(device)


def peak_bytes(step: Callable[[], object], device: torch.device) -> int:
    """The most memory that `step` holds at once, on top of what was allocated before it."""
    if device.type == "cuda":
        before = live_bytes(device)
        torch.cuda.reset_peak_memory_stats(device)
        step()
        return torch.cuda.max_memory_allocated(device) - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        step()
    held = peak = 0
    for event in profile.kineto_results.events():
        if event.name() == "[memory]":
            held += event.nbytes()
            peak = max(peak, held)
    return peak


def relative_error(pairs: Iterable[tuple[Tensor, Tensor]]) -> float:
    """Of results against references, all taken as one vector. An infinity or a NaN is right where both have it."""
    distance = size = 0.0
    for result, reference in pairs:
        if result.shape != reference.shape:
            return math.inf
        wide = torch.promote_types(result.dtype, torch.float64)
        for parts in zip(*(it.to_dense().reshape(-1).split(_CHUNK) for it in (result, reference)), strict=True):
            got, want = (part.to(result.device).to(wide) for part in parts)
            alike = (got == want) | (got.isnan() & want.isnan())
            distance += float((got - want).abs().masked_fill(alike, 0).nan_to_num(math.inf, math.inf).square().sum())
            size += float(want.abs().nan_to_num(0, 0).square().sum())
    return math.sqrt(distance / (size or 1))
