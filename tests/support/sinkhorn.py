"""What the tests of Sinkhorn's spellings build their loops from."""

import torch
from support import normal


def inputs(batch=2, rows=5, columns=7, dtype=torch.float32):
    sizes = (batch, rows, columns), (batch, rows), (batch, columns)
    z, a, b = (normal(*size, std=std, grad=False) for size, std in zip(sizes, (2, 0.3, 0.3), strict=True))
    return [t.to(dtype).requires_grad_() for t in (z, a.exp(), b.exp())]


def repeat(step, state, times=3):
    for _ in range(times):
        state = step(state)
    return state


def vectors(rows, columns, first=torch.exp, start=torch.ones_like):
    def fn(z, a, b):
        k, v = first(z), start(b)
        for _ in range(3):
            u = rows(k, v, a)
            v = columns(k, u, b)
        return u, v

    return fn


def potentials(rows, columns):
    return vectors(rows, columns, lambda z: z, torch.zeros_like)


def lengths(done):
    assert set(done.families) <= {"sinkhorn"}
    return [int(rewrite.detail.split()[0]) for rewrite in done.rewrites]
