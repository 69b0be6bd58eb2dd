"""A compiled kernel as a plan launches it: in clusters, and with tensor maps that were encoded beforehand.

Triton's own clusters make one program of several SMs, and it encodes each descriptor anew at every launch, which takes
as long as the launch. Neither can be switched off, so its launcher is given another description of the kernel.
"""

import copy
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from triton.experimental.gluon.nvidia.hopper import TensorDescriptor


def parameters_of(rank: int) -> list[str]:
    """For one descriptor: its map, sizes and strides."""
    return ["nvTmaDesc", *["i32"] * rank, *["i64"] * rank]


def redescribed(compiled: Any, cluster: int = 1) -> Any:
    """Triton keeps `compiled` as it is."""
    kernel, (warps, _, *rest) = copy.copy(compiled), compiled.packed_metadata
    kernel.packed_metadata = warps, cluster, *rest
    if getattr(compiled.metadata, "tensordesc_meta", None):
        maps = (parameters_of(len(it["block_size"])) for it in compiled.metadata.tensordesc_meta)
        types: list[Any] = []
        for given in compiled.src.signature.values():
            types += next(maps) if str(given).startswith("tensordesc") else [given]
        kernel.src = SimpleNamespace(signature=dict(enumerate(types)), constants={})
        kernel.metadata = compiled.metadata._replace(tensordesc_meta=None)
    return kernel


def encoded(compiled: Any, arguments: Sequence[Any]) -> list[Any]:
    """For the `redescribed` kernel."""
    layouts = iter(getattr(compiled.metadata, "tensordesc_meta", None) or ())
    results: list[Any] = []
    for argument in arguments:
        results += _encode(argument, next(layouts)) if type(argument) is TensorDescriptor else [argument]
    return results


def _encode(descriptor: TensorDescriptor, layout: dict[str, Any]) -> Any:
    from triton.backends.nvidia.driver import make_tensordesc_arg as encode

    return encode(*(descriptor, layout, None)[: encode.__code__.co_argcount])  # The last is not in Triton 3.6.
