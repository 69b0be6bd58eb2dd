"""Masks that are proved to be causal or to allow everything, masks that only look so, and repeated heads."""

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, Probe, assert_agrees, each, normal, probe, up
from support.attention import additive, attend, causal, details, operands, places, reasons, repeated
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

N = 12


def square(q, fill=1, dtype=torch.bool):
    return torch.full((q.shape[-2],) * 2, fill, dtype=dtype, device=q.device)


def documents(q, k, positions):
    """A document starts wherever the positions do not count up."""
    (i, j), batch = places(q, k), torch.arange(q.shape[0], device=q.device)[:, None, None, None]
    positions = positions[None].expand(q.shape[0], -1)
    document = (torch.diff(positions, prepend=positions[:, :1] - 1) != 1).cumsum(-1)
    is_earlier = positions[batch, j] <= positions[batch, i]
    return i.new_ones((), dtype=torch.bool) & is_earlier & (document[batch, i] == document[batch, j])


def distance(q, k):
    i, j = places(q, k)
    return i - j


def written_through_a_view(mask):
    mask[5, :2] = False
    return mask


CAUSAL = {
    "comparison": causal,
    "difference": lambda q, k: distance(q, k) > -1,
    "negation": lambda q, k: ~(distance(q, k) < 0),
    "tril": lambda q, k: square(q).tril(),
    "triu in place": lambda q, k: square(q).triu_(1).logical_not(),
    "transposed": lambda q, k: square(q).triu().T,
    "cut from a larger one": lambda q, k: q.new_ones(99, 99).tril()[3 : 3 + q.shape[2], 3 : 3 + k.shape[2]] == 1,
    "minus infinity": lambda q, k: square(q, -torch.inf, q.dtype).triu(1),
    "the lowest number": lambda q, k: additive(causal(q, k), q, torch.finfo(q.dtype).min),
    "a product": lambda q, k: (1 - causal(q, k).to(q.dtype)) * -1e9,
    "a logarithm": lambda q, k: causal(q, k).to(q.dtype).log(),
    "where": lambda q, k: torch.where(causal(q, k), torch.tensor(0.0, dtype=q.dtype, device=q.device), -torch.inf),
    "one document": lambda q, k: documents(q, k, places(q, k)[1] + 7),
}
NOT_CAUSAL = {
    "one key more": lambda q, k: distance(q, k) >= -1,
    "one key less": lambda q, k: (distance(q, k) > 0) | (places(q, k)[1] == 0),
    "the other triangle": lambda q, k: square(q).triu(),
    "a window one key short": lambda q, k: causal(q, k) & (distance(q, k) < N - 1),
    "a prefix": lambda q, k: causal(q, k) | (places(q, k)[1] < 2),
    "cut askew": lambda q, k: q.new_ones(99, 99).tril()[4 : 4 + N, 3 : 3 + N] == 1,
    "every other row": lambda q, k: q.new_ones(99, 99).tril()[: 2 * N : 2, :N] == 1,
    "one row for all": lambda q, k: causal(q, k)[4:5].expand(N, N),
    "reshaped": lambda q, k: causal(q, k).view(3, 4, N).transpose(0, 1).reshape(N, N),
    "flipped": lambda q, k: causal(q, k).flip(0),
    "counted from the end": lambda q, k: causal(q, k)[places(q, k)[1] - 1],
    "a small penalty": lambda q, k: additive(causal(q, k), q, -3.0),
    "a bias where it is allowed": lambda q, k: additive(causal(q, k), q) - distance(q, k),
    "positions that step by two": lambda q, k: documents(q, k, places(q, k)[1] * 2),
    "positions that start again": lambda q, k: documents(q, k, places(q, k)[1] % 5),
    "a first entry out of line": lambda q, k: (at := torch.cat([(j := places(q, k)[1])[:1] + 3, j[1:]])) <= at[:, None],
    "integers that wrap around": lambda q, k: (distance(q, k) * 20).to(torch.int8) >= 0,
    "integers that overflow": lambda q, k: distance(q, k).int() * (1 << 29) >= 0,
    "floats that round": lambda q, k: (places(q, k)[1] + 999).bfloat16() <= (places(q, k)[0] + 999).bfloat16(),
    "written through a view": lambda q, k: written_through_a_view(causal(q, k)),
    "a view of what is written": lambda q, k: ((mask := causal(q, k))[None], mask.logical_not_())[0],
}


def is_causal(done):
    return [detail.startswith("is_causal") for detail in details(done)]


@pytest.mark.every_release
@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@each(CAUSAL)
def test_a_causal_mask_is_dropped(fn, dynamic):
    if dynamic and fn is CAUSAL["cut from a larger one"]:
        dynamic = None
    done = probe(lambda q, k, v: attend(q, k, v, fn(q, k), scale=0.3), *operands(N), dynamic=dynamic)
    assert is_causal(done) == [True]
    assert not [op for op in done.ops if any(word in op for word in ("arange", "tril", "triu", "where", "full"))]


@each(NOT_CAUSAL)
def test_a_mask_that_only_looks_causal_is_kept(fn, unfused_flex):
    done = probe(lambda q, k, v: attend(q, k, v, fn(q, k)), *operands(N), autograd=False)
    assert all(detail.startswith("flex") for detail in details(done)) and details(done) + reasons(done)


@pytest.mark.parametrize(("queries", "keys"), [(5, N), (N, 5)])
def test_unequal_lengths(queries, keys):
    """`is_causal` aligns the triangle with the first key."""
    tensors = operands(queries, keys)
    assert is_causal(probe(lambda q, k, v: attend(q, k, v, causal(q, k)), *tensors)) == [True]
    assert True not in is_causal(probe(lambda q, k, v: attend(q, k, v, distance(q, k) >= -2), *tensors))


def test_a_window_is_causal_only_while_the_length_is_known_to_be_within_it():
    def windowed(q, k, v):
        return attend(q, k, v, causal(q, k) & (distance(q, k).abs() < N))

    assert is_causal(probe(windowed, *operands(N))) == [True]
    compiled = torch.compile(windowed, backend=(done := Probe()), dynamic=True)
    for length in (N, N + 5):
        assert_agrees(compiled, windowed, *operands(length))
    assert done.compiled == 1 and True not in is_causal(done)


@each(
    {
        "true": lambda q, k: square(q),
        "zero": lambda q, k: q.new_zeros(1, 1, 1, N),
        "loose": lambda q, k: distance(q, k) < N,
    }
)
def test_a_mask_that_allows_everything_is_dropped(fn):
    (detail,) = details(probe(lambda q, k, v: attend(q, k, v, fn(q, k)), *operands(N)))
    assert detail.startswith("no mask")


def test_changing_lengths_take_as_many_graphs_as_stock():
    def fn(q, k, v):
        return attend(q, repeated(k), repeated(v), documents(q, k, places(q, k)[1]))

    compiled = torch.compile(fn, backend=(done := Probe()))
    for length in (N, 7, 130, 64):
        assert_agrees(compiled, fn, *operands(length, shared=2))
    assert is_causal(done) == [True, True]


REPEATS = {
    "expand": (repeated, True),
    "repeat_interleave": (lambda t: t.repeat_interleave(2, 1), True),
    "before the transpose": (lambda t: t.transpose(1, 2).repeat_interleave(2, 2).transpose(1, 2).contiguous(), True),
    "one head": (lambda t: t[:, :1].expand(-1, 4, -1, -1), True),
    "tiled": (lambda t: t[:, None].expand(-1, 2, -1, -1, -1).flatten(1, 2), False),
    "repeat": (lambda t: t.repeat(1, 2, 1, 1), False),
    "cut afterwards": (lambda t: repeated(t, 3)[:, 1:5], False),
    "with the batch": (lambda t: repeated(t[:1]).expand(2, -1, -1, -1), False),
}


@pytest.mark.parametrize(("repeat", "undone"), REPEATS.values(), ids=REPEATS)
def test_repeated_heads_are_shared(repeat, undone):
    tensors = operands(N, shared=2, dtype=torch.bfloat16)
    (detail,) = details(probe(lambda q, k, v: attend(q, repeat(k), repeat(v), causal(q, k)), *tensors))
    assert ("shared by" in detail) == undone


def test_heads_are_shared_without_a_mask_too_and_other_calls_are_left_alone():
    tensors = operands(N, shared=2, dtype=torch.bfloat16)
    (detail,) = details(probe(lambda q, k, v: attend(q, repeated(k), repeated(v), is_causal=True), *tensors))
    assert detail.startswith("the same call") and "each of 2 key heads is shared by 2" in detail
    done = probe(lambda q, k, v: attend(q, k, v, is_causal=True, enable_gqa=True), *tensors)
    assert not done.rewrites and not done.declined


@pytest.mark.parametrize(("before", "after", "copies"), [(0, 8, 0), (0, 3, 3), (3, 5, 3), (8, 0, 0)])
@pytest.mark.parametrize("dynamic", [False, True])
def test_operands_whose_rows_are_not_aligned_are_copied(before, after, copies, dynamic):
    def fn(projected):
        q, k, v = projected.sin()[..., before : before + 96].unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        return (q @ k.mT).masked_fill(~causal(q, k), -torch.inf).softmax(-1) @ v

    projected = normal(2, N, before + 96 + after, std=0.5, dtype=torch.bfloat16)
    done = probe(fn, projected, dynamic=dynamic)
    assert is_causal(done) == [True]
    (call,) = (node for node in done.graphs[0].nodes if "scaled_dot_product" in str(node.target))
    given = [node.meta["val"] for node in call.args[:3]]
    assert all(it % 8 == 0 for tensor in given for it in (tensor.storage_offset(), *tensor.stride()[:-1]))
    assert sum(tensor.stride(2) == 16 for tensor in given) == copies


def test_a_key_that_changes_after_it_is_repeated():
    def fn(q, k, v):
        keys = repeated(k := k * 2)
        k.add_(1).mul_(3)
        return attend(q, keys, repeated(v), causal(q, k)), k

    (detail,) = details(probe(fn, *operands(N, shared=2, dtype=torch.bfloat16)))
    assert detail.startswith("is_causal") and "shared by" not in detail


def test_the_keys_may_be_edited_before_the_backward():
    def step(fn):
        torch.manual_seed(0)
        q, k, v = operands(N, shared=2, dtype=torch.bfloat16)
        out = fn(q, k := k.detach(), v)
        k.zero_()
        return torch.autograd.grad(out.sum(), (q, v))

    def fn(q, k, v):
        return attend(q, repeated(k), repeated(v), is_causal=True)

    torch.testing.assert_close(step(torch.compile(fn, backend=(done := Probe()))), step(fn), atol=0.05, rtol=0.02)
    assert done.families == ["attention"]


WRITTEN_OUT = {
    "added": lambda q, k, v: (q @ k.mT * 0.25 + additive(causal(q, k), q)).softmax(-1) @ v,
    "filled": lambda q, k, v: ((q @ k.mT).masked_fill(~causal(q, k), -1e9) / q.shape[-1] ** 0.5).softmax(3) @ v,
    "in place": lambda q, k, v: (q @ k.mT).div_(4).masked_fill_(~causal(q, k), -torch.inf).softmax(-1) @ v,
    "in fp32": lambda q, k, v: F.dropout(up(q @ k.mT + additive(causal(q, k), q)).softmax(-1).to(q.dtype), 0) @ v,
    "einsum": lambda q, k, v: torch.einsum(
        "bhij,bhjd->bihd", torch.einsum("bhid,bhjd->bhij", q / 4, k).where(causal(q, k), -torch.inf).softmax(-1), v
    ),
    "three axes": lambda q, k, v: (q[0] @ k[0].mT + additive(causal(q, k), q)).softmax(-1).bmm(v[0]),
}


@pytest.mark.every_release
@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@each(WRITTEN_OUT)
def test_attention_that_is_written_out(fn, dynamic):
    done = probe(fn, *operands(N, dtype=torch.bfloat16), dynamic=dynamic)
    assert is_causal(done) == [True] and not [op for op in done.ops if "bmm" in op]


def test_a_scale_that_changes_takes_as_many_graphs_as_stock():
    def fn(q, k, v, temperature):
        return (q @ k.mT * 0.25 / temperature + additive(causal(q, k), q)).softmax(-1) @ v

    compiled = torch.compile(fn, backend=(done := Probe()))
    for temperature in (0.5, 0.7, 1.3, 2.1):
        assert_agrees(compiled, fn, *operands(N), temperature)
    assert is_causal(done) == [True, True]


def test_a_result_that_was_written_out_may_be_edited_before_the_backward():
    def step(fn):
        torch.manual_seed(0)
        return torch.autograd.grad(fn(*(tensors := operands(N))).mul_(2).sum(), tensors)

    compiled = torch.compile(WRITTEN_OUT["added"], backend=(done := Probe()))
    torch.testing.assert_close(step(compiled), step(WRITTEN_OUT["added"]))
    assert is_causal(done) == [True]


def test_weights_that_are_used_elsewhere_stay():
    def fn(q, k, v):
        weights = (q @ k.mT + additive(causal(q, k), q)).softmax(-1)
        return weights @ v, weights

    done = probe(fn, *operands(N))
    assert not done.rewrites and "used for more than a product" in reasons(done)[0]


@pytest.mark.every_release
def test_autocast():
    def fn(q, k, v):
        with torch.autocast(DEVICE, torch.bfloat16):
            return attend(q, repeated(k), repeated(v), additive(causal(q, k), q))

    (detail,) = details(probe(fn, *operands(N, shared=2), precision=torch.bfloat16))
    assert detail.startswith("is_causal") and "bfloat16" in detail and "shared by" in detail


@pytest.mark.every_release
@pytest.mark.parametrize("writes", [False, True])
def test_a_mask_is_followed_into_checkpoints(writes):
    def layer(q, k, v, mask, first):
        out = attend(q, k, v, mask.clone())
        if writes and first:
            written_through_a_view(mask)
        return out

    def fn(q, k, v):
        mask = causal(q, k)
        for at in range(3):
            q = checkpoint(layer, q, k, v, mask, at == 0, use_reentrant=False)
        return q

    done = probe(fn, *operands(N, grad=not writes))
    assert is_causal(done).count(True) == (1 if writes else 3)


@pytest.mark.parametrize("written_out", [False, True])
def test_a_checkpoint_gets_no_fused_kernel_on_a_layout_that_inductor_may_change(written_out, unfused_flex):
    """On the CPU it would read the wrong entries."""

    def layer(q, k, v):
        q = q.mT.contiguous().mT
        return WRITTEN_OUT["added"](q.contiguous(), k, v) if written_out else attend(q, k, v, causal(q, k))

    (detail,) = details(probe(lambda *tensors: checkpoint(layer, *tensors, use_reentrant=False), *operands(N)))
    assert detail.startswith("flex_attention")


@pytest.mark.every_release
def test_a_chosen_kernel_stays():
    def fn(q, k, v):
        with sdpa_kernel(SDPBackend.MATH):
            q = attend(q, k, v, causal(q, k))
        return attend(q, k, v, causal(q, k))

    done = probe(fn, *operands(N))
    assert is_causal(done) == [True] and reasons(done) == ["its kernel was chosen, as with `sdpa_kernel`"]
    with sdpa_kernel(SDPBackend.MATH):
        assert not probe(lambda q, k, v: attend(q, k, v, causal(q, k)), *operands(N)).rewrites


def test_a_learned_bias_stays():
    done = probe(lambda q, k, v, b: attend(q, k, v, b + additive(causal(q, k), q)), *operands(N), normal(4, N, N))
    assert not done.rewrites and "learned bias" in reasons(done)[0]


def test_dropout_stays_as_likely():
    q, k, _ = operands(64, grad=False)
    compiled = torch.compile(lambda v: attend(q * 0, k, v, causal(q, k), 0.25), backend=(done := Probe()))
    weights = compiled(torch.eye(64, device=DEVICE).expand(2, 4, 64, 64))
    assert is_causal(done) == [True] and not weights.triu(1).any()
    assert abs((weights[..., causal(q, k)] == 0).float().mean() - 0.25) < 0.02
