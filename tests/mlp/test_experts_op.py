import pytest
import torch
from support import assert_agrees
from support.experts import case

UNEVEN = (130, 0, 1, 63, 0, 260, 0)
CASES = {
    "routed": {},
    "fp32": {"dtype": torch.float32, "width": 70},
    "fp16 rows": {"dtype": torch.float16, "routed": False, "unused": 6, "biased": True},
    "two weights": {"packing": "separate", "biased": True, "unused": 4},
    "two weights by columns": {"packing": "separate", "transposed": True, "routed": False},
    "alternate columns": {"packing": "interleaved", "transposed": True, "biased": True, "width": 136},
    "no gate": {"packing": "single", "choices": 1, "depth": 264},
    "masked rows": {"masked": True, "biased": True, "unused": 10},
    "sides that TMA cannot read": {"depth": 37, "width": 21, "packing": "interleaved", "biased": True},
    "recomputed": {"recompute": True},
}


@pytest.mark.parametrize("options", CASES.values(), ids=CASES.keys())
def test_uneven_and_empty_experts(options, device):
    fused, plain, inputs = case(UNEVEN, device=device, **options)
    assert_agrees(fused, plain, *inputs)
