"""A low-rank adapter on the head of a loss."""

import pytest
import torch
import torch.nn.functional as F
from support import DTYPES, each, labels, normal, probe, up
from support.losses import FORWARD, V, loss, shifted

pytestmark = pytest.mark.every_release


def head(dtype=torch.float32, thin=None, frozen=True, depth=40, rank=6):
    weight = normal(V, depth, std=0.4, dtype=dtype, grad=not frozen)
    a, b = (normal(*shape, std=0.2, dtype=thin or dtype) for shape in ((rank, depth), (V, rank)))
    return normal(2, 19, depth, dtype=dtype), weight, a, b, labels(2, 19, classes=V, ignored=0.3)


def logits(x, w, a, b):
    result = F.linear(x, w)
    return up((result + F.linear(F.linear(x.to(a.dtype), a), b) * 2.0).to(result.dtype))


def assert_folded(fn, *inputs, rank=6, **options):
    done = probe(fn, *inputs, **options)
    (rewrite,) = done.rewrites
    assert f"an adapter of rank {rank}" in rewrite.detail and FORWARD in done.ops
    wide = [node for node in done.graphs[0].nodes if getattr(node.meta.get("val"), "shape", ())[-1:] == (V,)]
    assert all("aten.mm" not in str(node.target) for node in wide)


def mean(x, w, a, b, y):
    return loss(logits(x, w, a, b), shifted(y))


def per_token(x, w, a, b, y):
    return loss(logits(x, w, a, b), y, reduction="none")


@pytest.mark.parametrize("fn", [mean, per_token])
@pytest.mark.parametrize(("dtype", "thin"), [*((it, it) for it in DTYPES), (torch.bfloat16, torch.float32)], ids=str)
def test_dtypes(fn, dtype, thin):
    assert_folded(fn, *head(dtype, thin))


@pytest.mark.parametrize("fn", [mean, per_token])
@pytest.mark.parametrize("depth", [40, 37])
def test_a_trained_head(fn, depth, device):
    assert_folded(
        fn,
        *(
            it.detach().to(device).requires_grad_(it.requires_grad)
            for it in head(torch.bfloat16, frozen=False, depth=depth)
        ),
    )


@pytest.mark.parametrize("frozen", [(2, 3), (0,), (3,)], ids=str)
def test_frozen_parts(frozen):
    assert_folded(per_token, *(it.detach() if at in frozen else it for at, it in enumerate(head())))


def in_place(x, w, a, b, y):
    z = x @ w.T
    z -= x.sin() @ a.T @ b.T / 4
    return loss(z, y)


@pytest.mark.usefixtures("without_kernels")
@each(
    {
        "in place": in_place,
        "softcap and smoothing": lambda x, w, a, b, y: loss(
            9 * (logits(x, w, a, b) / 9).tanh(), y, label_smoothing=0.1
        ),
        "smoothing": lambda x, w, a, b, y: loss(logits(x, w, a, b), y, label_smoothing=0.1),
        "returned": lambda x, w, a, b, y: (loss(z := logits(x, w, a, b), y), z),
        "a part of the vocabulary": lambda x, w, a, b, y: logits(x, w, a, b)[..., 5:200].logsumexp(-1),
        "a bias": lambda x, w, a, b, y: loss(x @ a.T @ b.T + F.linear(x, w, b[:, 0]), y),
    }
)
def test_spellings(fn):
    assert_folded(fn, *head(frozen=False))


def test_without_gradients():
    assert_folded(torch.no_grad()(mean), *head())


def test_an_adapter_without_a_gradient_is_not_folded():
    def fn(x, w, a, b, y):
        with torch.no_grad():
            update = x @ a.T @ b.T
        return loss(x @ w.T + update, y)

    assert not any("adapter" in rewrite.detail for rewrite in probe(fn, *head()).rewrites)


def test_the_scale_of_an_addition_is_the_adapters_alone():
    assert_folded(lambda x, w, a, b, y: loss(torch.add(x @ w.T, x @ a.T @ b.T, alpha=3), y), *head())


def test_two_adapters_with_dynamic_shapes():
    def fn(x, w, a, b, y):
        return loss(x @ w.T + x @ a.T @ b.T - 0.5 * (x[..., :3] @ b[:, :3].T.square()), y)

    assert_folded(fn, *head(), rank=9, dynamic=True)


def test_the_recomputed_rows_of_a_small_workspace(monkeypatch):
    monkeypatch.setattr("inductor_ext._settings.SMALLEST_WORKSPACE", 1)
    assert_folded(per_token, *head(torch.bfloat16, frozen=False), workspace=1)


def test_a_scaled_base_is_not_an_adapted_layer():
    done = probe(lambda x, w, a, b, y: loss(2 * (x @ w.T) + x @ a.T @ b.T, y), *head())
    assert done.families == ["logsumexp"] and "adapter" not in done.rewrites[0].detail
