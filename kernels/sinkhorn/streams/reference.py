"""The four kernels in plain PyTorch. Each writes to its last arguments, of which None are not wanted."""

import torch
from torch import Tensor

from .spec import Combined, Projected, Sources, Upstream


def _by_token(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(0, 1).float()


def _write_streams(out: Tensor, by_token: Tensor) -> None:
    out.copy_(by_token.unflatten(0, (out.shape[0], out.shape[2])).transpose(1, 2))


def project(given: Projected, products: Tensor, squares: Tensor) -> None:
    x = _by_token(given.x)
    products.copy_(torch.einsum("nsd,skd->nsk", x, given.weight))
    squares.copy_(x.square().sum(-1))


def combine(given: Combined, out: Tensor) -> None:
    total = given.coefficients @ _by_token(given.x)
    if given.branch is not None:
        total += given.gates[:, :, None] * given.branch[:, None]
    _write_streams(out, total)


def operand_gradients(given: Upstream, coefficients: Tensor | None, branch: Tensor | None, gates: Tensor) -> None:
    grad = _by_token(given.grad)
    if coefficients is not None:
        coefficients.copy_(grad @ _by_token(given.x).mT)
    if branch is not None:
        branch.copy_((given.gates[:, :, None] * grad).sum(1))
        gates.copy_((grad * given.branch[:, None]).sum(-1))


def gradient(given: Sources, of_x: Tensor | None, of_weight: Tensor | None) -> None:
    x = _by_token(given.x)
    if of_weight is not None:
        of_weight.copy_(torch.einsum("nsk,nsd->skd", given.grad_products, x).sum_to_size(of_weight.shape))
    if of_x is not None:
        total = sum((it.mT @ _by_token(grad) for grad, it in given.combinations), torch.zeros_like(x))
        if given.weight is not None:
            total += torch.einsum("nsk,skd->nsd", given.grad_products, given.weight)
            total += 2 * given.grad_squares[:, :, None] * x
        _write_streams(of_x, total)
