"""A sum of products, as a job takes it."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from ..launch.arguments import ALIGNMENT
from ..launch.plan import PlanBuilder
from .config import GemmConfig, tma_can_multiply, tma_can_read
from .jobs import Addend


def like(plan: PlanBuilder, matrix: Tensor, model: Tensor) -> Tensor:
    """An addend's operand that TMA can read as it reads `model`: by rows, or by columns."""
    if tma_can_multiply(matrix) and tma_can_read(matrix) == tma_can_read(model):
        return matrix
    source = matrix if tma_can_read(model) else matrix.T
    copy = plan.padded(len(source), source.shape[1], source.dtype, ALIGNMENT // source.itemsize)
    plan.call(Tensor.copy_, copy, source)
    return copy if tma_can_read(model) else copy.T


def operands_of(
    plan: PlanBuilder, config: GemmConfig, *products: tuple[Tensor | None, Sequence[Tensor]]
) -> tuple[Any, tuple[Any, ...], tuple[Addend, ...]]:
    """Of the first product, and the others that are there as its addends."""
    (a, bs), *others = ((left, rights) for left, rights in products if left is not None)
    alike = partial(like, plan) if config.cluster > 1 else lambda matrix, _: matrix
    addends = (
        Addend(config.left(alike(left, a)), tuple(config.right(alike(b, bs[0])) for b in rights), left.shape[1])
        for left, rights in others
        if left.shape[1]
    )
    return config.left(a), tuple(map(config.right, bs)), tuple(addends)
