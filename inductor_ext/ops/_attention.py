"""`inductor_ext::attention_blocks`, and `inductor_ext::sparse_attention`, which traces to `flex_attention`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..kernels.attention import blocks
from ..kernels.formula.evaluation import in_torch
from ..kernels.specs import unstamped
from ._kernel import Kernel


def _check(mask: blocks.Mask) -> None:
    if mask.allowed.dtype != torch.bool:
        raise TypeError(f"attention_blocks: the mask must be {torch.bool}, not {mask.allowed.dtype}")
    if mask.allowed.ndim != 4:
        shape = list(mask.allowed.shape)
        raise ValueError(f"attention_blocks: the mask must be [batch, heads, queries, keys], not {shape}")


BLOCKS = Kernel("attention_blocks", [blocks.Mask], _check, blocks.result_buffers, blocks.find)


@torch.library.custom_op("inductor_ext::attention_blocks", mutates_args=())
def _blocks(allowed: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    return BLOCKS.run((allowed,))  # type: ignore[no-any-return]


@_blocks.register_fake
def _(allowed: Tensor) -> tuple[Tensor, ...]:
    return BLOCKS.fake((allowed,))


def attention_blocks(allowed: Tensor) -> list[Tensor]:
    """The eight tensors of a `BlockMask`, in its order. This also runs on FX proxies."""
    results = torch.ops.inductor_ext.attention_blocks.default(allowed)
    return [results[at] for at in range(8)]


def widened(tensor: Any, dtype: torch.dtype) -> Any:
    """As a formula takes a tensor of `dtype`."""
    return tensor if dtype == torch.bool else tensor.float() if dtype.is_floating_point else tensor.long()


def _entry(table: Tensor, is_broadcast: Sequence[bool], index: Sequence[Tensor]) -> Tensor:
    places = [torch.zeros_like(place) if same else place for place, same in zip(index, is_broadcast, strict=True)]
    return widened(torch.ops.aten.index.Tensor(table, places), table.dtype)  # type: ignore[no-any-return]


def _tiles(kernel: str, stages: int, warps: int, **sides: int) -> dict[str, int]:
    options = {"num_stages": stages, "num_warps": warps} | {f"BLOCK_{name}": side for name, side in sides.items()}
    return {f"{kernel}_{name}": option for name, option in options.items()}


# On Hopper, by the widest head, where they are faster under a mask than PyTorch's own. M is queries, and N is keys.
_TILES = {
    64: _tiles("fwd", 3, 4, M=128, N=64) | _tiles("bwd", 3, 4, M1=64, N1=64, M2=64, N2=64),
    128: _tiles("fwd", 2, 4, M=64, N=64),
    256: _tiles("fwd", 2, 8, M=128, N=64) | _tiles("bwd", 2, 8, M1=64, N1=64, M2=64, N2=64),
}


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    allowed: Tensor,
    lists: Sequence[Tensor],
    tables: Sequence[Tensor],
    program: str,
    scale: float,
    pipelined: bool,
) -> Tensor:
    from .. import _private

    in_mask, *in_tables = ([type(size) is int and size == 1 for size in it.shape] for it in (allowed, *tables))

    def mask_mod(*arguments: Tensor) -> Tensor:
        *index, mask = arguments
        return _entry(mask, in_mask, index)

    def score_mod(score: Tensor, *arguments: Any) -> Tensor:
        entries = [_entry(*pair, arguments[:4]) for pair in zip(arguments[4:], in_tables, strict=True)]
        return in_torch(unstamped(program), [score.float(), *entries], score)[0]

    width = max(query.shape[-1], value.shape[-1])
    tiles = next(it for widest, it in _TILES.items() if width <= widest) if pipelined else {"num_stages": 1}
    with torch.autocast("cuda" if query.is_cuda else "cpu", enabled=False):
        return _private.flex_attention(
            (query, key, value), (score_mod, tables), (mask_mod, [allowed]), lists, blocks.BLOCK, scale, tiles
        )


_library = torch.library.Library("inductor_ext", "FRAGMENT")
_library.define(
    "sparse_attention(Tensor query, Tensor key, Tensor value, Tensor allowed, Tensor[] lists, Tensor[] tables,"
    " str program, float scale, bool pipelined) -> Tensor"
)
_library.impl("sparse_attention", _attend, "CompositeImplicitAutograd")

# `program` makes a score of the scaled product and of each table's entry. The mask and the tables have four axes, which
# may be broadcast. A query with no allowed key gives 0.
sparse_attention = torch.ops.inductor_ext.sparse_attention.default
