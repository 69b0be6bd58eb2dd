"""Masks that go to `flex_attention`."""

import pytest
import torch
from support import DEVICE, FORCED, Probe, assert_agrees, each, normal, probe
from support.attention import (
    LENGTH,
    additive,
    attend,
    causal,
    details,
    operands,
    places,
    real_tokens,
    reasons,
    repeated,
)
from support.interpreted_flex import lower_as_on_a_gpu
from torch.utils.checkpoint import checkpoint

N = 12
LOWEST = torch.finfo(torch.float32).min


def padded(q, k, real):
    return causal(q, k) & real[:, None, None]


def window(q, k, size=5):
    i, j = places(q, k)
    return (j <= i) & (j > i - size)


def packed(q, k, real):
    document = real.cumsum(-1)[:, None] // 3
    return causal(q, k) & (document[..., None] == document[..., None, :])


def softcapped(q, k, v, real):
    scores = (q @ repeated(k[:, :2]).mT * 0.25 / 2).tanh() * 2
    return (scores + additive(padded(q, k, real), q, torch.finfo(q.dtype).min)).softmax(-1) @ repeated(v[:, :2])


def two_masks(q, k, v, real):
    """The rows at the padding have the lowest number once where they look ahead, and once where they do not."""
    scores = torch.where(causal(q, k), q @ k.mT / torch.full((), 4.0, device=q.device), LOWEST)
    return (scores + additive(real[:, None, None], q, LOWEST)).softmax(-1) @ v


def fixed_bias(q, k, v, real):
    return attend(q, k, v, additive(padded(q, k, real), q) + (places(q, k)[1] / 9).to(q.dtype))


def joined_bias(q, k, v, real):
    bias = torch.cat([places(q, k)[1][:3] / 2, places(q, k)[1][3:] / -9]).to(q.dtype)
    return (q @ k.mT / 4 + bias).masked_fill(~real[:, None, None], -1e9).softmax(-1) @ v


SPARSE = {
    "window": lambda q, k, v, real: attend(q, k, v, window(q, k)),
    "padded": lambda q, k, v, real: attend(q, repeated(k[:, :2]), repeated(v[:, :2]), padded(q, k, real)),
    "padded keys alone": lambda q, k, v, real: attend(q, k, v, real[:, None, None], scale=0.4),
    "packed": lambda q, k, v, real: attend(q, k, v, packed(q, k, real)),
    "after a cache": lambda q, k, v, real: attend(q[:, :, 4:], k, v, causal(q, k)[4:]),
    "a mask for each head": lambda q, k, v, real: attend(q, k, v, torch.stack([window(q, k, n) for n in (1, 2, 5, 9)])),
    "three axes": lambda q, k, v, real: attend(q[:, 0], k[:, 0], v[:, 0], padded(q, k, real)[:, 0]),
    "minus infinity": lambda q, k, v, real: attend(q, k, v, additive(padded(q, k, real), q)),
    "a fixed bias": fixed_bias,
    "softcapped": softcapped,
    "two masks": two_masks,
    "a joined bias": joined_bias,
    "filled": lambda q, k, v, real: (q @ k.mT / 4).masked_fill(~padded(q, k, real), -1e9).softmax(-1) @ v,
}


def uses_flex(done):
    return [detail.startswith("flex_attention") for detail in details(done)]


@pytest.mark.every_release
@each(SPARSE)
def test_a_sparse_mask(fn, unfused_flex, without_kernels):
    """The padding is on the left, so that the first rows of the second sequence have no key."""
    done = probe(fn, *operands(N), real_tokens(N, left=True, device=DEVICE))
    assert uses_flex(done) == [True] and "flex_attention_backward" in done.ops


@pytest.mark.parametrize(
    ("name", "length", "keys"), [("padded", 12, 16), ("padded", 32, 32), ("padded keys alone", 12, 12)]
)
def test_the_keys_are_padded_where_flex_would_read_the_mask_by_bytes(name, length, keys, unfused_flex, without_kernels):
    done = probe(SPARSE[name], *operands(length), real_tokens(length, device=DEVICE))
    (flex,) = (node for node in done.graphs[0].nodes if str(node.target) == "flex_attention")
    assert [it.meta["val"].shape[2] for it in flex.args[:3]] == [length, keys, keys]


def test_a_row_of_the_lowest_number_attends_to_all_keys(unfused_flex):
    q, k, v = operands(N, grad=False)
    mask = additive(padded(q, k, real_tokens(N, left=True, device=DEVICE)), q, LOWEST)
    out = torch.compile(lambda: attend(q, k, v, mask), backend=(done := Probe()))()
    assert uses_flex(done) == [True]
    torch.testing.assert_close(out[1, :, 0], v[1].mean(1))


def test_a_row_of_minus_infinity_stays_nan_where_it_is_written_out(unfused_flex):
    def fn(q, k, v, real):
        return (q @ k.mT + additive(padded(q, k, real), q)).softmax(-1) @ v

    tensors = *operands(N, grad=False), real_tokens(N, left=True, device=DEVICE)
    assert fn(*tensors).isnan().any() and uses_flex(probe(fn, *tensors)) == [True]


def test_a_bias_that_is_written_through_a_view_is_read(unfused_flex):
    def fn(q, k, v):
        mask = additive(window(q, k), q)
        mask[:, 3] += 2
        return attend(q, k, v, mask)

    assert uses_flex(probe(fn, *operands(N))) == [True]


@pytest.mark.every_release
@pytest.mark.parametrize("checkpointed", [False, True])
def test_layers_share_their_blocks(checkpointed, unfused_flex, without_kernels):
    def fn(q, k, v, real):
        masks = padded(q, k, real), window(q, k)
        for mask in masks * 2:
            q = (
                checkpoint(attend, q, k, v, mask, use_reentrant=False)
                if checkpointed
                else attend(q, k, v, mask[..., :N])
            )
        return q

    done = probe(fn, *operands(N), real_tokens(N, device=DEVICE))
    forward = [str(node.target) for node in done.graphs[0].nodes]
    assert forward.count("flex_attention") == 4 and forward.count("inductor_ext.attention_blocks.default") == 2


def test_a_mask_that_changes_between_layers_is_not_shared(unfused_flex):
    def fn(q, k, v):
        mask = window(q, k)
        q = attend(q, k, v, mask[None])
        mask[:, 0] = True
        return attend(q, k, v, mask[None])

    done = probe(fn, *operands(N, grad=False))
    assert done.ops.count("inductor_ext.attention_blocks.default") == 2


def test_a_mask_may_be_edited_before_the_backward(unfused_flex):
    def step(fn):
        torch.manual_seed(0)
        q, k, v = operands(N)
        out = fn(q, k, v, mask := window(q, k))
        mask.fill_(True)
        return torch.autograd.grad(out.sum(), (q, k, v))

    compiled = torch.compile(lambda *arguments: attend(*arguments), backend=(done := Probe()))
    torch.testing.assert_close(step(compiled), step(attend))
    assert uses_flex(done) == [True]


def test_a_mask_that_changes_through_data_after_its_checkpoint_is_declined(unfused_flex):
    def fn(q, k, v):
        out = checkpoint(attend, q, k, v, mask := window(q, k), use_reentrant=False)
        mask.data[:, -1] = True
        return out

    torch.compile(fn, backend=(done := Probe()))(*operands(N))
    assert not done.rewrites and "before it is computed again" in reasons(done)[0]


DECLINED = {
    "has no dropout": lambda q, k, v: attend(q, k, v, window(q, k), 1.0),
    "heads of 16 to": lambda q, k, v: attend(q[..., :8], k[..., :8], v, window(q, k)),
    "no key is masked": lambda q, k, v: attend(q, k, v, additive(window(q, k), q, -1e4)),
    "differ in their batch": lambda q, k, v: attend(q, k[:1], v[:1], window(q, k)),
}


@pytest.mark.parametrize("reason", DECLINED)
def test_what_flex_cannot_do_is_declined(reason, unfused_flex):
    done = probe(DECLINED[reason], *operands(N, grad=False))
    assert not done.rewrites and reason in reasons(done)[0]


def test_a_mask_that_the_scores_decide_is_not_taken_for_a_fixed_one(unfused_flex):
    def fn(q, k, v):
        scores = q @ k.mT + additive(window(q, k), q)
        return torch.where(scores > 0, scores, -1e9).softmax(-1) @ v

    assert not probe(fn, *operands(N)).rewrites


def test_the_cpu_is_declined():
    done = probe(lambda q, k, v: attend(q, k, v, window(q, k)), *operands(N, device="cpu"))
    assert not done.rewrites and reasons(done)[0].startswith("flex_attention needs a GPU")


@pytest.mark.every_release
def test_changing_lengths_take_as_many_graphs_as_stock(unfused_flex, without_kernels):
    compiled = torch.compile(SPARSE["padded"], backend=(done := Probe()))
    for length in (N, 140, 128, 7):
        assert_agrees(compiled, SPARSE["padded"], *operands(length), real_tokens(length, device=DEVICE))
    assert uses_flex(done) == [True, True]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "width", "mode"),
    [
        ("padded", 64, None),
        ("padded", 128, "reduce-overhead"),
        ("padded", 256, None),
        ("packed", 80, None),
        ("packed", 64, "reduce-overhead"),
        ("window", 192, "reduce-overhead"),
        ("softcapped", 256, None),
        ("softcapped", 16, "reduce-overhead"),
        ("a joined bias", 128, None),
        ("a fixed bias", 64, None),
    ],
)
def test_the_real_kernels_at_changing_lengths(name, width, mode, rewritten):
    compiled = torch.compile(fn := SPARSE[name], backend=FORCED, mode=mode)
    with torch._dynamo.config.patch(recompile_limit=2, fail_on_recompile_limit_hit=True):
        for length, left in [(LENGTH, False), (515, True), (515, False), (515, True), (384, False), (90, True)]:
            torch.compiler.cudagraph_mark_step_begin()
            tensors = operands(length, width=width, dtype=torch.bfloat16)
            assert_agrees(compiled, fn, *tensors, real_tokens(length, left, DEVICE))
    assert rewritten() == ["attention"]


@pytest.mark.gpu
def test_flex_repeats_its_gradients_bit_for_bit(rewritten):
    tensors = *operands(1000, width=64, dtype=torch.bfloat16), real_tokens(1000, device=DEVICE)
    compiled, upstream = torch.compile(SPARSE["padded"], backend=FORCED), normal(2, 4, 1000, 64, dtype=torch.bfloat16)
    first, *others = (torch.autograd.grad(compiled(*tensors), tensors[:3], upstream) for _ in range(4))
    assert rewritten() == ["attention"] and all(all(map(torch.equal, first, other)) for other in others)


@pytest.mark.slow
@pytest.mark.skipif(DEVICE == "cuda", reason="the GPU runs the real kernels")
@pytest.mark.parametrize(
    ("name", "lengths"),
    [
        ("three axes", (140, 270, 256, 20)),
        ("filled", (140,)),
        ("a joined bias", (140,)),
        pytest.param("two masks", (140,), marks=pytest.mark.every_release),
    ],
)
def test_flexs_own_triton_kernels_in_the_interpreter(name, lengths, unfused_flex, monkeypatch, rewritten):
    """Unlike the unfused function, they read the lists of blocks. The interpreter lacks a softcap's `tanh`."""
    compiled = torch.compile(SPARSE[name], backend=FORCED, options=lower_as_on_a_gpu(monkeypatch))
    with torch._dynamo.config.patch(recompile_limit=2, fail_on_recompile_limit_hit=True):
        for length in lengths:
            assert_agrees(compiled, SPARSE[name], *operands(length), real_tokens(length, left=True))
    assert rewritten() == ["attention"]
