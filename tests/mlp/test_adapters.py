"""Low-rank adapters, folded into the GEMMs of an MLP or of a lone layer."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, FORCED, Probe, Reverse, assert_agrees, each, error, normal, probe, results, up
from torch.utils.checkpoint import checkpoint

from inductor_ext.kernels.launch import devices
from inductor_ext.kernels.launch.plan import plan_for
from inductor_ext.kernels.mlp.spec import Spec, Terms, Up
from inductor_ext.ops._mlp.adapters import Adapter
from inductor_ext.ops._mlp.mlp import mlp
from inductor_ext.ops._mlp.products import SUM, sum_of_products
from inductor_ext.ops._mlp.projection import Layer

BF16, ROWS, DEPTH, WIDTH = torch.bfloat16, 38, 16, 24
every_release = pytest.mark.every_release


@pytest.fixture
def plain_path(monkeypatch):
    """The kernels have tests of their own, and the interpreter is slow."""
    monkeypatch.setattr(devices, "INTERPRETED", False)


def layer(columns, depth, rank=4, dtype=torch.float32, thin=None, frozen=False):
    """The weight, A and B."""
    weight = normal(columns, depth, std=depth**-0.5, dtype=dtype, grad=not frozen)
    return (
        weight,
        normal(rank, depth, std=depth**-0.5, dtype=thin or dtype),
        normal(columns, rank, std=0.3, dtype=thin or dtype),
    )


def block(dtype=torch.float32, **options):
    sides = (WIDTH, DEPTH), (WIDTH, DEPTH), (DEPTH, WIDTH)
    return normal(2, ROWS // 2, DEPTH, dtype=dtype), *(
        it for side in sides for it in layer(*side, dtype=dtype, **options)
    )


def as_peft(x, w, a, b):
    result = F.linear(x, w)
    return (result + F.linear(F.linear(x.to(a.dtype), a), b) * 1.5).to(result.dtype)


def plain(x, w, a, b):
    return F.linear(x, w)


def in_place(x, w, a, b):
    result = x @ w.T
    result += x @ a.T @ b.T * 0.25
    return result


def swiglu(gate, other=None, down=None):
    def fn(x, *weights):
        hidden = F.silu(gate(x, *weights[:3])) * (other or gate)(x, *weights[3:6])
        return (down or gate)(hidden, *weights[6:])

    return fn


def wide_products(done):
    """Of those left to cuBLAS in training, the ones that have a row for each token, and more columns than any rank."""
    values = (node.meta["val"] for graph in done.graphs for node in graph.nodes if "mm" in str(node.target))
    return sum(value.shape[0] == ROWS and value.shape[1] in (DEPTH, WIDTH) for value in values)


SPELLINGS = {
    "as in PEFT": as_peft,
    "in place": in_place,
    "the adapter first": lambda x, w, a, b: 3 * (x @ a.T) @ b.T + x @ w.T,
    "subtracted and divided": lambda x, w, a, b: F.linear(x, w) - F.linear(F.linear(x, a), b) / 3,
    "with alpha": lambda x, w, a, b: torch.add(x @ w.T, x @ a.T @ b.T, alpha=2),
    "transposed factors": lambda x, w, a, b: x @ w.T.contiguous() + x @ a.T.contiguous() @ b.T.contiguous(),
    "einsum": lambda x, w, a, b: torch.einsum("btd,nd->btn", x, w) + torch.einsum("btr,nr->btn", x @ a.T, b),
    "a bias before": lambda x, w, a, b: F.linear(x, w, w[:, 0]) + x @ a.T @ b.T,
    "a bias after": lambda x, w, a, b: x @ w.T + x @ a.T @ b.T + w[:, 0],
    "dropout that is off": lambda x, w, a, b: x @ w.T + F.dropout(x, 0.1, training=False) @ a.T @ b.T,
    "two adapters": lambda x, w, a, b: x @ w.T + x @ a[:1].T @ b[:, :1].T + 2 * (x @ a[1:].T @ b[:, 1:].T),
    "two, summed first": lambda x, w, a, b: x @ w.T + (x @ a[:1].T @ b[:, :1].T - x @ a[1:].T @ b[:, 1:].T) * 2,
    "a dequantised weight": lambda x, w, a, b: as_peft(x, (w.detach() * 8).to(torch.int8).to(x.dtype) / 8, a, b),
}


@every_release
@each(SPELLINGS)
@pytest.mark.parametrize(("dtype", "dynamic"), [(torch.float32, True), (BF16, False)])
def test_no_wide_tensor_is_written_for_an_adapter(fn, dtype, dynamic, plain_path):
    done = probe(swiglu(fn), *block(dtype), dynamic=dynamic)
    (rewrite,) = done.rewrites
    assert "adapters, the up projections and the down projection" in rewrite.detail
    assert dynamic or wide_products(done) == 0


@every_release
@each(SPELLINGS)
def test_a_lone_layer(fn, plain_path):
    done = probe(fn, *block(BF16)[:4])
    assert done.families == ["adapter"] and wide_products(done) == 0


@every_release
@pytest.mark.parametrize("early", [False, True], ids=["a name", "a view"])
def test_what_else_stands_for_a_sum_in_place_sees_it(early, plain_path):
    def fn(x, w, a, b):
        result = x @ w.T
        other = result[0] if early else result
        result.add_(x @ a.T @ b.T)
        return other * 2, result

    assert probe(fn, *block()[:4]).families == ["adapter"] * (not early)


@pytest.mark.parametrize("which", ["100", "010", "001", "101"])
def test_any_subset_of_the_projections(which, plain_path):
    done = probe(swiglu(*(as_peft if it == "1" else plain for it in which)), *block())
    assert f"with {which.count('1')} adapter" in done.rewrites[0].detail
    assert done.rewrites[0].detail.endswith("and the down projection")


@pytest.mark.parametrize(
    "cut", [lambda h: h.chunk(2, -1), lambda h: (h[..., ::2], h[..., 1::2])], ids=["halves", "alternate"]
)
def test_one_adapter_for_a_packed_projection(cut, plain_path):
    def fn(x, *weights):
        a, b = cut(as_peft(x, *weights[:3]))
        return as_peft(F.gelu(a) * b, *weights[3:])

    done = probe(fn, normal(ROWS, DEPTH), *layer(2 * WIDTH, DEPTH), *layer(DEPTH, WIDTH))
    assert "with 2 adapters" in done.rewrites[0].detail and wide_products(done) == 0


@pytest.mark.parametrize("trained", ["x", "a", "b", "a b", "w", "x w", "last_b", "last_a", ""])
def test_whatever_is_trained(trained, plain_path):
    names = "x", *("w", "a", "b") * 2, "last_w", "last_a", "last_b"
    given = [tensor.requires_grad_(name in trained.split()) for name, tensor in zip(names, block(), strict=True)]
    assert "with 3 adapters" in probe(swiglu(as_peft), *given).rewrites[0].detail


def watched(x, w, a, b):
    return x @ w.T + Reverse.apply(x @ a.T) @ b.T


def without_grad(x, w, a, b):
    with torch.no_grad():
        low = x @ a.T
    return x @ w.T + low @ b.T


GIVEN = {  # The thin tensor is the program's own.
    "a mask on its input": lambda x, w, a, b: x @ w.T + (x * (x > -1)) @ a.T @ b.T,
    "a detached input": lambda x, w, a, b: x @ w.T + x.detach() @ a.T @ b.T,
    "a detached base": lambda x, w, a, b: x.detach() @ w.T + x @ a.T @ b.T,
    "an activation within": lambda x, w, a, b: x @ w.T + (x @ a.T).sum(0).expand(2, -1, -1).sin() @ b.T,
    "a bias in A": lambda x, w, a, b: x @ w.T + F.linear(x, a, a[:, 0]) @ b.T,
    "a function within": watched,
    "tokens in another order": lambda x, w, a, b: x @ w.T + x.flip(1) @ a.T @ b.T,
    "read again": lambda x, w, a, b: (x @ w.T + (low := x @ a.T) @ b.T, low),
    "only one of two is given": lambda x, w, a, b: x @ w.T + x.cos() @ a.T @ b.T + x @ a.T @ b.T,
}


@every_release
@each(GIVEN)
def test_an_adapter_of_another_input(fn, plain_path):
    assert probe(fn, *block()[:4]).families == ["adapter"]


@pytest.mark.parametrize("name", ["a mask on its input", "only one of two is given"])
def test_such_an_adapter_parts_the_down_projection_from_the_gate(name, plain_path):
    done = probe(swiglu(GIVEN[name], as_peft, GIVEN[name]), *block())
    assert done.families == ["adapter", "gate"] and done.rewrites[0].detail.endswith("adapters, the up projections")


def test_dropout_draws_what_eager_draws(plain_path):
    fn, done, given = swiglu(lambda x, w, a, b: x @ w.T + F.dropout(x, 0.3) @ a.T @ b.T), Probe(), block()
    compiled = torch.compile(fn, backend=done)
    compiled(*given)
    got, want = ((torch.manual_seed(1), results(run, given))[1] for run in (compiled, fn))
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
    assert done.families == ["adapter", "gate"]


def edited_between(x, w, a, b):
    x = x.detach().clone()
    with torch.no_grad():
        base = x @ w.T
        return base + x.mul_(2) @ a.T @ b.T


LEFT = {
    "a scaled base": lambda x, w, a, b: 2 * (x @ w.T) + x @ a.T @ b.T,
    "a scale for each column": lambda x, w, a, b: x @ w.T + x @ a.T @ b.T * w[:, 0],
    "a product": lambda x, w, a, b: x @ w.T + (x @ a.T @ b.T) ** 2,
    "the base is read again": lambda x, w, a, b: ((base := x @ w.T) + x @ a.T @ b.T, base),
    "the adapter is read again": lambda x, w, a, b: (x @ w.T + (term := x @ a.T @ b.T), term),
    "a detached term": lambda x, w, a, b: x @ w.T + (x @ a.T @ b.T).detach(),
    "broadcast over the batch": lambda x, w, a, b: x @ w.T + x[:1] @ a.T @ b.T,
    "rows in another order": lambda x, w, a, b: x @ w.T + (x.transpose(0, 1) @ a.T @ b.T).transpose(0, 1),
    "two deep products": lambda x, w, a, b: x @ w.T + x.cos() @ w.T,
    "A without grad": without_grad,
    "the input edited in between": edited_between,
}


@every_release
@each(LEFT)
def test_what_is_left_alone(fn, plain_path):
    assert "adapter" not in probe(fn, *block()[:4]).families


@pytest.mark.parametrize(
    ("fn", "dtype", "thin", "words"),
    [
        (lambda x, w, a, b: x @ w.T + F.linear(x @ a.T, b, b[:, 0]), BF16, None, "a bias of its own"),
        (as_peft, torch.float16, torch.float32, "computes in float32, and its layer in float16"),
        (in_place, torch.float16, None, "scale may be below 1"),
    ],
)
def test_a_decline_has_its_reason(fn, dtype, thin, words, plain_path):
    done = probe(fn, *block(dtype, thin=thin)[:4])
    assert not done.rewrites and words in done.declined[0].reason


@every_release
def test_fp32_adapters_keep_fp32_gradients(plain_path):
    given, done = block(BF16, thin=torch.float32, frozen=True), Probe()
    got, exact = results(torch.compile(as_peft, backend=done), given[:4]), results(as_peft, given[:4], widen=True)
    assert done.families == ["adapter"]
    assert max(error(got[name], exact[name]) for name in ("gradient 2", "gradient 3")) < 1e-6
    assert "with 3 adapters" in probe(swiglu(as_peft), *given).rewrites[0].detail


def test_an_fp32_input_is_not_rounded_for_an_fp32_adapter(plain_path):
    def fn(x, w, a, b):
        with torch.autocast(DEVICE, BF16, enabled=x.dtype != torch.float64):
            base = x @ w.T
        return (up(base) + x @ a.T @ b.T).to(base.dtype)

    given, done = block()[:4], Probe()
    got, exact = results(torch.compile(fn, backend=done), given), results(fn, given, widen=True)
    assert done.families == ["adapter"] and error(got["gradient 2"], exact["gradient 2"]) < 1e-6


@every_release
@pytest.mark.parametrize("dtype", [BF16, torch.float16])
def test_autocast(dtype, plain_path):
    def mixed(fn, x, *rest):
        with torch.autocast(DEVICE, dtype, enabled=x.dtype != torch.float64):
            return fn(x, *rest)

    fn, done, given = swiglu(as_peft), Probe(), block(dtype, thin=torch.float32, frozen=True)
    assert_agrees(partial(mixed, torch.compile(fn, backend=done)), partial(mixed, fn), *given)
    assert "with 3 adapters" in done.rewrites[0].detail and wide_products(done) == 0


@every_release
def test_a_scale_that_changes_compiles_once(plain_path):
    def fn(scale, x, w, a, b):
        return x @ w.T + x @ a.T @ b.T * scale

    done, given = Probe(), block()[:4]
    compiled = torch.compile(fn, backend=done, dynamic=True)
    for scale in (0.7, 2.5, -3.0):
        assert_agrees(partial(compiled, scale), partial(fn, scale), *given)
    assert done.families == ["adapter"]


@pytest.mark.parametrize("recompute", [False, True])
def test_checkpointed_and_recomputed(recompute, plain_path):
    fn = swiglu(as_peft) if recompute else partial(checkpoint, swiglu(as_peft), use_reentrant=False)
    done = probe(lambda *given: fn(*given).cumprod(-1), *block(), recompute_mlp=recompute)
    assert done.ops.count("inductor_ext.mlp_up.default") == 2 and wide_products(done) == 0


@every_release
@pytest.mark.parametrize("thin", [BF16, torch.float32])
def test_inductor_compiles_once_for_every_length(thin):
    fn, (_, *weights) = swiglu(as_peft), block(BF16, thin=thin, frozen=True)
    compiled = torch.compile(fn, backend=FORCED, dynamic=True)
    assert_agrees(compiled, fn, normal(3, 7, DEPTH, dtype=BF16), *weights)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_agrees(compiled, fn, normal(3, 50, DEPTH, dtype=BF16), *weights)


@pytest.mark.parametrize(
    ("packing", "dtype", "rank", "transposed"),
    [
        ("separate", BF16, 16, False),
        ("interleaved", torch.float16, 3, False),
        ("halves", BF16, 70, True),
        ("single", torch.float32, 5, False),
    ],
    ids=str,
)
def test_the_kernels(packing, dtype, rank, transposed):
    spec = Spec(packing, "gelu(a)" + "*b" * (packing != "single"))

    def weights(w):
        return w.T.contiguous().T if transposed else w

    def fused(x, w, a, b, down, down_a, down_b):
        first, other = map(weights, w.chunk(2)) if packing == "separate" else (weights(w), None)
        last = Layer(weights(down), None, down_a, None, down_b)
        return mlp(Up(x, first, None, other), Adapter(a, None, b), last, spec, recompute=False, joined=False)

    def reference(x, w, a, b, down, down_a, down_b):
        first, *other = spec.unpack(x @ w.T + x @ a.T @ b.T, 1)
        hidden = F.gelu(first) * (other[0] if other else 1)
        return hidden @ down.T + hidden @ down_a.T @ down_b.T

    sides = (136 * spec.operands, 72), (72, 136)
    assert_agrees(
        fused, reference, normal(150, 72, dtype=dtype), *(it for side in sides for it in layer(*side, rank, dtype))
    )


@pytest.mark.parametrize(("rows", "columns", "own"), [(250, 248, True), (9, 8, False)])
def test_a_sum_of_products_is_one_launch_if_it_has_tiles_enough(rows, columns, own):
    rows *= max(devices.describe(torch.empty(0, device=DEVICE).device).sm_count // 2, 1) if own else 1
    factors = [normal(side, depth, dtype=BF16, grad=False) for depth in (72, 136, 5) for side in (rows, columns)]
    terms = Terms(*factors, normal(columns, dtype=BF16, grad=False))
    exact = sum(left.double() @ right.double().T for left, right in terms.pairs) + terms.bias
    assert error(sum_of_products(terms), exact) < (2e-3 if (launches := plan_for(SUM.plan, terms).launches) else 4e-3)
    assert len(launches) == (own and devices.describe(terms.x.device).hopper)
