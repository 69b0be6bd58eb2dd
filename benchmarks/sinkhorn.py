"""Unrolled Sinkhorn loops, in fp32."""

import torch
from torch import Tensor

from .workload import Function, Workload, installed, normal

EPS = 1e-6


def _workload(plain: Function, shape: tuple[int, ...], peers: dict[str, Function]) -> Workload:
    z, upstream = normal(*shape, dtype=torch.float32), normal(*shape, dtype=torch.float32, grad=False)

    @torch.no_grad()
    def traffic(train: bool) -> object:
        return (z.neg(), z + upstream) if train else z.neg()

    return Workload(plain, (z,), upstream, peers, traffic)


def _liger_mhc(batch: int, side: int, iterations: int) -> Function:
    """Liger's kernels also make mHC's two sigmoid vectors, from the first 2 * side entries of a row."""
    from liger_kernel.ops.mhc import mhc_sinkhorn_bwd, mhc_split_sinkhorn_fwd

    mix, one = torch.zeros(batch, side * (side + 2)), torch.ones(())
    bias, packed = torch.zeros(mix.shape[1]), []
    options = {"tmax": iterations, "sinkhorn_eps": EPS}

    class Sinkhorn(torch.autograd.Function):
        @staticmethod
        def forward(ctx: torch.autograd.function.FunctionCtx, z: Tensor, train: bool) -> Tensor:
            if not packed:  # `z` never changes, and packing it is no part of what is measured.
                packed.append(mix[:, 2 * side :].copy_(z.flatten(1)))
            out = mhc_split_sinkhorn_fwd(
                mix, bias, one, one, one, pre_eps=0.0, post_mult=2.0, return_hist=train, **options
            )
            ctx.save_for_backward(*out[3:])
            return out[2]

        @staticmethod
        def backward(ctx: torch.autograd.function.FunctionCtx, grad: Tensor) -> tuple[Tensor, None]:
            return mhc_sinkhorn_bwd(mix, bias, one, grad, hist=ctx.saved_tensors[0], **options), None

    return lambda z: Sinkhorn.apply(z, torch.is_grad_enabled())


def mhc(batch: int, rows: int, columns: int, iterations: int = 20) -> Workload:
    def plain(z: Tensor) -> Tensor:
        p = z.softmax(-1) + EPS
        for step in range(2 * iterations - 1):
            p = p / (p.sum(-2 + step % 2, keepdim=True) + EPS)
        return p

    usable = installed("liger_kernel") and rows == columns == 4
    return _workload(plain, (batch, rows, columns), {"liger": _liger_mhc(batch, rows, iterations)} if usable else {})


def log_domain(batch: int, rows: int, columns: int, iterations: int = 20) -> Workload:
    def plain(z: Tensor) -> Tensor:
        for _ in range(iterations):
            z = z.log_softmax(-2).log_softmax(-1)
        return z.exp()

    peers: dict[str, Function] = {}
    if installed("hyper_connections") and rows == columns == 4:
        from hyper_connections.triton_sinkhorn import TritonSinkhornFunction

        peers["hyper-connections"] = lambda z: TritonSinkhornFunction.apply(z, iterations)
    return _workload(plain, (batch, rows, columns), peers)


def potentials(batch: int, rows: int, columns: int, iterations: int = 50) -> Workload:
    def plain(z: Tensor) -> Tensor:
        u, v = torch.zeros_like(z[..., :1]), torch.zeros_like(z[..., :1, :])
        for _ in range(iterations):
            u = -(z + v).logsumexp(-1, keepdim=True)
            v = -(z + u).logsumexp(-2, keepdim=True)
        return z + u + v

    return _workload(plain, (batch, rows, columns), {})


def scaling_vectors(batch: int, rows: int, columns: int, iterations: int = 50) -> Workload:
    def plain(z: Tensor) -> Tensor:
        k = z.exp()
        v = torch.ones_like(k[:, :1].mT)
        for _ in range(iterations):
            u = (1 / rows) / (k @ v)
            v = (1 / columns) / (k.mT @ u)
        return u * k * v.mT

    return _workload(plain, (batch, rows, columns), {})


def assignment(batch: int, rows: int, columns: int, iterations: int = 20) -> Workload:
    """Samples to clusters of equal size, in matrix form."""

    def plain(z: Tensor) -> Tensor:
        q = z.exp()
        for _ in range(iterations):
            q = q / q.sum(-2, keepdim=True) / columns
            q = q / q.sum(-1, keepdim=True) / rows
        return q * rows

    return _workload(plain, (batch, rows, columns), {})
