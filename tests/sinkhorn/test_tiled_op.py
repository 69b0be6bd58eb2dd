"""The tiled Sinkhorn op against the loop that it stands for."""

import math

import pytest
import torch
from support import assert_agrees
from support.clouds import fused, operands_for, written_out

from inductor_ext.kernels.sinkhorn.tiled.spec import Spec


def check(spec, operands):
    assert_agrees(fused(spec), written_out(spec), *operands)


@pytest.mark.parametrize(
    ("spec", "sizes"),
    [
        (Spec(4, True, "product"), (1, 70, 150, 20)),
        (Spec(3, True, "product", "clamp_min(t, 0, 1)"), (2, 9, 70, 5)),
        (Spec(2, True, "product"), (1, 9, 11, 130)),
        (Spec(3, False, "product", "exp(-t / n0)"), (1, 20, 64, 16)),
        (Spec(3, True, "product"), (2, 7, 9, 2)),
        (Spec(3, True, "distance", "sqrt(t + n1)"), (1, 9, 140, 3)),
        (Spec(2, False, "distance", "exp(-t / n0)"), (1, 5, 7, 66)),
        (Spec(1, True, "distance"), (1, 1, 1, 1)),
        (Spec(4, True, "stored"), (2, 19, 140)),
        (Spec(3, False, "stored", "exp(-t / n0)"), (1, 3, 300)),
    ],
    ids=str,
)
def test_sums_and_gradients(spec, sizes, device):
    operands = operands_for(spec, *sizes, device=device)
    operands.steps[0, :2] *= 0.7
    check(spec, operands)
