"""The specialised form of the GEMM body against the portable one. Only the latter runs in the interpreter."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import FORCED, error, labels, normal, results
from support.experts import case

import inductor_ext
from inductor_ext import ops
from inductor_ext.kernels.launch import devices
from inductor_ext.kernels.launch.steps import Launch
from inductor_ext.kernels.mlp.spec import Spec, Up
from inductor_ext.ops._mlp.adapters import Adapter
from inductor_ext.ops._mlp.mlp import mlp
from inductor_ext.ops._mlp.projection import Layer

pytestmark = pytest.mark.gpu

BF16 = torch.bfloat16


@pytest.fixture
def compare(monkeypatch):
    """Also with an odd number of SMs, and that the specialised form gives the same bits each time."""
    card, bound, forms = devices.describe(torch.device("cuda", 0)), Launch.bound, set()
    if not card.hopper:
        pytest.skip("needs Hopper")
    monkeypatch.setattr(Launch, "bound", lambda it, buffers: forms.add(it.cluster) or bound(it, buffers))

    def on(fn, inputs, **changes):
        monkeypatch.setattr(devices, "describe", lambda _: card._replace(**changes))
        forms.clear()
        return results(fn, inputs)

    def check(fn, *inputs, allowed=0.5):
        portable = on(fn, inputs, hopper=False)
        assert forms == {1}
        specialised = on(fn, inputs)
        assert 2 in forms
        for got in (specialised, on(fn, inputs, sm_count=7)):
            errors = {name: error(got[name], want) for name, want in portable.items()}
            assert max(errors.values()) < torch.finfo(inputs[0].dtype).eps * allowed, errors
        for _ in range(10):
            torch.testing.assert_close(on(fn, inputs), specialised, rtol=0, atol=0)

    return check


@pytest.mark.parametrize(
    ("packing", "dtype", "rows", "depth", "width", "transposed"),
    [
        ("separate", BF16, 9000, 1032, 2600, False),
        ("separate", torch.float16, 4099, 64, 1160, True),  # one step for each tile
        ("interleaved", BF16, 3000, 328, 1288, False),
        ("halves", BF16, 700, 200, 1284, False),  # TMA could reach `a`, but would write over `b`'s first columns
        ("single", BF16, 129, 4104, 8, False),
    ],
    ids=str,
)
def test_an_mlp(packing, dtype, rows, depth, width, transposed, compare):
    spec = Spec(packing, "gelu(a)" + "*b" * (packing != "single"))
    columns, weight = width * (1 + spec.packed), partial(normal, std=depth**-0.5, dtype=dtype, grad=False)
    first, other = (weight(depth, columns).T if transposed else weight(columns, depth) for _ in range(2))

    def fused(x, first, bias, down, other=None):
        return mlp(Up(x, first, bias, other), Adapter(), Layer(down), spec, recompute=False, joined=False)

    inputs = (
        weight(rows, depth) * depth**0.5,
        first,
        weight(columns),
        weight(depth, width),
        *[other] * (packing == "separate"),
    )
    compare(fused, *(tensor.requires_grad_() for tensor in inputs))


@pytest.mark.parametrize(("rank", "transposed"), [(16, False), (68, True)])
def test_an_mlp_with_adapters(rank, transposed, compare):
    def fused(x, *tensors):
        first, other, down = (weight.T.contiguous().T if transposed else weight for weight in tensors[:3])
        adapter, last = Adapter(tensors[3], None, tensors[4]), Layer(down, None, tensors[5], None, tensors[6])
        return mlp(
            Up(x, first, None, other, kept=kept),
            adapter,
            last,
            Spec("separate", "silu(a)*b"),
            recompute=False,
            joined=False,
        )

    kept = torch.randint(-1 << 31, 1 << 31, (8400, 37), dtype=torch.int32, device="cuda") if transposed else None
    shapes = (1160, 504), (1160, 504), (504, 1160), (rank, 504), (2320, rank), (rank, 1160), (504, rank)
    # Beside the portable form, cuBLAS adds the products up, and rounds after each.
    weights = [normal(*shape, std=shape[1] ** -0.5, dtype=BF16) for shape in shapes]
    compare(fused, normal(8400, 504, dtype=BF16), *weights, allowed=1)


@pytest.mark.parametrize(
    "options",
    [
        {"depth": 1032, "width": 776, "masked": True},
        {"depth": 264, "width": 1160, "packing": "interleaved", "transposed": True, "biased": True},
        {"depth": 64, "width": 520, "packing": "separate", "routed": False, "dtype": torch.float16},
    ],
    ids=str,
)
def test_experts(options, compare):
    fused, _, inputs = case((0, 3, 2300, 128, 0, 0, 511, 65, 1, 900, 256, 0), unused=6, **options)
    compare(fused, *inputs)


@pytest.mark.parametrize(
    ("rows", "depth", "ignored", "options"),
    [
        (5000, 520, 0.3, {}),
        (1100, 1544, 0.2, {"softcap": 9.0}),  # cooperative, as are the next two
        (1100, 1544, 0.2, {"reduction": "none", "workspace": 128 << 20}),
        (300, 3080, 0.2, {"label_smoothing": 0.1}),
        (3000, 384, 0.0, {"workspace": 128 << 20}),  # tall tiles
        (2100, 200, 0.97, {"reduction": "none", "softcap": 9.0}),
        (9000, 264, 0.1, {"reduction": "none", "workspace": 128 << 20}),  # recomputed, in slices
    ],
    ids=str,
)
def test_a_loss(rows, depth, ignored, options, compare):
    x, w = normal(rows, depth, dtype=BF16), normal(50257, depth, std=3 / depth**0.5, dtype=BF16)
    compare(partial(ops.linear_cross_entropy, **options), x, w, labels(rows, classes=len(w), ignored=ignored))


@pytest.mark.parametrize(("depth", "rank", "reduction"), [(520, 16, "mean"), (1544, 70, "none")])
def test_a_loss_with_an_adapter(depth, rank, reduction, compare):
    def fn(x, w, a, b, y):
        return F.cross_entropy((x @ w.T + x @ a.T @ b.T).float(), y, reduction=reduction)

    weights = (normal(*it, std=2 * it[1] ** -0.5, dtype=BF16) for it in ((50257, depth), (rank, depth), (50257, rank)))
    compiled = torch.compile(fn, backend=inductor_ext.Backend(force=True, workspace=128 << 20))
    compare(compiled, normal(2100, depth, dtype=BF16), *weights, labels(2100, classes=50257, ignored=0.2))


@pytest.mark.parametrize(("vocabulary", "depth"), [(20001, 136), (20004, 136), (20001, 1544), (20008, 1544)])
def test_returned_logits_whose_rows_are_not_aligned(vocabulary, depth, compare):
    def fn(x, w, y):
        return F.cross_entropy((z := x @ w.T).float(), y), z.detach()

    x, w = normal(2100, depth, dtype=BF16), normal(vocabulary, depth, std=3.5 / depth**0.5, dtype=BF16)
    compare(torch.compile(fn, backend=FORCED), x, w, labels(2100, classes=vocabulary, ignored=0.4))
