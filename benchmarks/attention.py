"""Attention in bf16, as a compiled Hugging Face model calls it: with a dense mask, and repeated keys and values."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .workload import Workload, normal, unpadded

# The last two are not causal. One allows everything, and the other half of each block.
MASKS = ("causal", "window", "padded", "packed", "dense", "scattered")


def _mask(form: str, sequences: int, length: int) -> Tensor:
    """A window is a quarter of the length. Seven documents are packed."""
    places = torch.arange(length)
    distance, document = places[:, None] - places, places * 7 // length
    allowed = {
        "window": distance < length // 4,
        "padded": unpadded(sequences, length)[:, None, None],
        "packed": document[:, None] == document,
    }
    others = {"dense": distance < length, "scattered": distance % 2 == 0}
    mask = others.get(form, (distance >= 0) & allowed.get(form, True))
    return mask.expand(sequences, 1, length, length).contiguous()


def attention(sequences: int, length: int, heads: int, shared: int, width: int, form: str) -> Workload:
    """The mask is an input of the graph, as for a layer that is compiled by itself."""
    if form not in MASKS:
        raise ValueError(f"the mask must be one of {', '.join(MASKS)}, not {form!r}")
    operands = [normal(sequences, length, count, width) for count in (heads, shared, shared)]

    def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
        key, value = (it.transpose(1, 2).repeat_interleave(heads // shared, 1) for it in (key, value))
        return F.scaled_dot_product_attention(query.transpose(1, 2), key, value, mask).transpose(1, 2)

    upstream = normal(sequences, length, heads, width, grad=False)
    return Workload(attend, (*operands, _mask(form, sequences, length)), upstream)
