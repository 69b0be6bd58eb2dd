import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask

from inductor_ext.ops._attention import attention_blocks

LISTS = [f"{full}{side}_{part}" for side in ("kv", "q") for full in ("", "full_") for part in ("num_blocks", "indices")]


def patchy(*shape, device):
    """Blocks that are empty, full, and a single entry off either."""
    *leading, queries, keys = shape
    coarse = torch.rand(*leading, queries // 128 + 1, keys // 128 + 1) < 0.5
    mask = coarse.repeat_interleave(128, -1).repeat_interleave(128, -2)[..., :queries, :keys]
    return (mask ^ (torch.rand(shape) < 4e-5)).to(device)


MASKS = {
    "ragged": lambda device: patchy(2, 2, 300, 513, device=device),
    "one block": lambda device: patchy(1, 1, 128, 5, device=device),
    "transposed": lambda device: patchy(1, 1, 384, 256, device=device).mT,
    "expanded": lambda device: patchy(2, 1, 1, 400, device=device).expand(2, 1, 256, 400),
    "a long line": lambda device: patchy(1, 1, 128, 8500, device=device),
}


@pytest.mark.parametrize("make", MASKS.values(), ids=MASKS)
def test_the_lists_are_those_of_create_block_mask(make, device):
    mask = make(device)
    want, got = create_block_mask(lambda b, h, i, j: mask[b, h, i, j], *mask.shape, device), attention_blocks(mask)
    for at in range(0, 8, 2):
        (counts, numbers), (right_counts, right) = (
            got[at : at + 2],
            (getattr(want, name) for name in LISTS[at : at + 2]),
        )
        assert torch.equal(counts[..., :-1], right_counts) and not counts[..., -1].any()
        listed = torch.arange(right.shape[-1], device=device) < right_counts[..., None]
        assert torch.equal(numbers[..., :-1, :-1][listed], right[listed])
        assert torch.equal(numbers.sort().values, torch.arange(numbers.shape[-1], device=device).expand_as(numbers))


def test_bad_input():
    with pytest.raises(TypeError, match=r"must be torch\.bool, not torch\.float32"):
        attention_blocks(torch.ones(1, 1, 2, 2))
    with pytest.raises(ValueError, match=r"\[batch, heads, queries, keys\], not \[2, 2\]"):
        attention_blocks(torch.ones(2, 2, dtype=torch.bool))
