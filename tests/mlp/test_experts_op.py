import pytest
import torch
from support import DEVICE, assert_agrees, normal, results
from support.experts import case

from inductor_ext.ops._mlp.experts.grouped import experts_up, grouped_products, grouped_weight_gradient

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


def test_no_expert_has_a_row(device):
    fused, _, inputs = case((0, 0), unused=8, biased=True, device=device)
    assert not any(tensor.any() for name, tensor in results(fused, inputs).items() if not name.startswith("input"))


def ends_at(*ends):
    return torch.tensor(ends, dtype=torch.int32, device=DEVICE)


def test_a_value_that_is_not_finite_stays_with_its_expert():
    left, right = (normal(2000, 40, dtype=torch.bfloat16, grad=False) for _ in range(2))
    left[70], right[69], right[1990] = torch.inf, torch.nan, torch.nan
    grads = grouped_weight_gradient(left, None, right, None, ends_at(69, 71, 1990))
    assert grads.isfinite().flatten(1).all(1).tolist() == [True, False, True]


def test_ends_beyond_the_rows_are_cut():
    x, weight = (normal(*shape, grad=False) for shape in ((70, 8), (3, 5, 8)))
    torch.testing.assert_close(grouped_products(x, ends_at(0, 10**6, 10**6), weight, None, None), x @ weight[1].T)


@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        ({"ends": torch.tensor([3, 6])}, TypeError, "ends must be torch.int32"),
        ({"weight": torch.ones(3, 4, 8)}, ValueError, r"weight must have shape \[2, 4, 8\]"),
        ({"index": torch.zeros(6)}, TypeError, "index must be torch.int32"),
        ({"bias": torch.ones(2, 4)}, ValueError, "a bias needs `bias_rows`"),
    ],
)
def test_bad_arguments(changes, kind, message):
    given = {"x": torch.ones(6, 8), "index": None, "ends": torch.tensor([3, 6]).int(), "weight": torch.ones(2, 4, 8)}
    given |= dict.fromkeys(["other_weight", "bias", "other_bias", "bias_rows", "vectors"])
    with pytest.raises(kind, match=message):
        experts_up(*(given | changes).values(), "packing=halves; formula=a*b", True)
