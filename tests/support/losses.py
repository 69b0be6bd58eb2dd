"""A small head, and the usual loss over it."""

import torch
import torch.nn.functional as F
from support import labels, normal

V = 277
FORWARD, BACKWARD = "inductor_ext.linear_statistics.default", "inductor_ext.linear_statistics_backward.default"
SUMS = "inductor_ext.linear_row_sums.default"


def head(dtype=torch.float32):
    floats = normal(2, 19, 40, dtype=dtype), normal(V, 40, std=0.5, dtype=dtype), normal(V, dtype=dtype)
    return *floats, labels(2, 19, classes=V, ignored=0.3)


def shifted(y):
    return F.pad(y, (0, 1), value=-100)[..., 1:].reshape(-1)


def loss(z, y, **options):
    return F.cross_entropy(z.reshape(-1, z.shape[-1]), y.reshape(-1), **options)


def assert_no_logits(done, size):
    """In the graphs that Inductor would get."""
    values = [node.meta.get("val") for graph in done.graphs for node in graph.nodes]
    assert not [
        it.shape for it in values if isinstance(it, torch.Tensor) and it.shape[-1:] == (V,) and it.numel() == size
    ]
