"""Hyper-connections as people write them, and what only looks like one."""

import functools

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, FORCED, Probe, Reverse, assert_agrees, each, normal, probe, up
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import inductor_ext

pytestmark = pytest.mark.usefixtures("without_kernels")
WHOLE = ["norm", "collapse", "mixing with a branch"]


def passes(done):
    details = (it.detail for it in done.rewrites if it.family == "streams")
    return [it.split()[0] + " with a branch" * it.endswith("branch") for it in details]


def operands(streams=4, width=24, dtype=torch.float32, tokens=(2, 5)):
    x, gain = normal(*tokens, streams, width, dtype=dtype), normal(streams * width)
    return x, normal(streams * (streams + 2), streams * width, std=0.1), gain


def rsqrt_norm(x, w, gain):
    return F.linear(x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt(), w)


def by_broadcast(pre, x):
    return (pre[..., None] * x).sum(-2)


def by_matmul(mix, x, post, h):
    return post[..., None] * h[..., None, :] + mix.mT @ x


def layer(x, w, gain, project=rsqrt_norm, collapse=by_broadcast, mixing=by_matmul, branch=torch.sin):
    n = x.shape[-2]
    pre, post, mix = project(up(x.flatten(-2)), w, gain).split([n, n, n * n], -1)
    h = branch(collapse(pre.sigmoid(), x).to(x.dtype))
    return mixing(mix.unflatten(-1, (n, n)).softmax(-1).to(x.dtype), x, post.sigmoid().to(x.dtype), h)


@each(
    {
        "rms_norm": lambda x, w, gain: F.rms_norm(x, x.shape[-1:], gain, 1e-5) @ w.T,
        "normalize": lambda x, w, gain: torch.einsum("kd,bnd->bnk", w, F.normalize(x, dim=-1) * 9 * (gain + 1)),
        "afterwards": lambda x, w, gain: F.linear(x, w) * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6),
        "length": lambda x, w, gain: x @ w.T / (x.norm(dim=-1)[..., None] + 0.1),
        "bias": lambda x, w, gain: F.linear(gain * x / ((x * x).sum(-1).unsqueeze(-1) / 7 + 1).sqrt(), w, gain[:24]),
        "several": lambda x, w, gain: torch.cat(
            [F.rms_norm(x, x.shape[-1:], None, 0.1) @ it.T for it in w.split([4, 4, 16])], -1
        ),
    }
)
@pytest.mark.every_release
def test_projections(fn):
    done = probe(functools.partial(layer, project=fn), *operands())
    assert passes(done) == WHOLE
    assert [op.split(".")[1] for op in done.ops if "streams" in op] == [
        f"streams_{name}" for name in ("project", "combine", "combine", "dots", "dots", "gradient")
    ]
    assert not [op for op in done.ops if "mm" in op]


SPELLINGS = {
    "einsum": (
        lambda pre, x: torch.einsum("bns,bnsd->bnd", pre, x),
        lambda mix, x, post, h: torch.einsum("bnsd,bnst->bntd", x, mix) + torch.einsum("bnd,bnt->bntd", h, post),
    ),
    "matmul": (
        lambda pre, x: (pre[..., None, :] @ x).squeeze(-2),
        lambda mix, x, post, h: mix @ x + post[..., None] @ h[..., None, :],
    ),
    "broadcast": (
        lambda pre, x: torch.sum(x * pre.unsqueeze(-1), 2, keepdim=True)[:, :, 0],
        lambda mix, x, post, h: (mix[..., None] * x[..., None, :]).sum(2) + h.unsqueeze(2) * post.unsqueeze(3),
    ),
}


@pytest.mark.parametrize("name", SPELLINGS)
@pytest.mark.every_release
def test_combinations(name):
    collapse, mixing = SPELLINGS[name]
    assert passes(probe(functools.partial(layer, collapse=collapse, mixing=mixing), *operands(3))) == WHOLE


def test_streams_that_come_first_and_leave_in_another_order():
    def fn(x, w, h):
        mix = (F.normalize(x, dim=-1) @ w).softmax(-1)
        return torch.einsum("snt,snd->ntd", mix, x) + mix[0, :, :, None] * h[:, None]

    done = probe(fn, normal(3, 7, 20), normal(20, 3), normal(7, 20))
    assert passes(done) == ["norm", "mixing with a branch"]


@pytest.mark.parametrize(("streams", "dtype"), [(2, torch.float16), (8, torch.bfloat16)], ids=str)
def test_dtypes_and_stream_counts(streams, dtype):
    assert passes(probe(layer, *operands(streams, 19, dtype))) == WHOLE


@pytest.mark.every_release
def test_autocast():
    def fn(x, w, gain):
        with torch.autocast(DEVICE, torch.bfloat16):
            return layer(x, w, gain)

    assert passes(probe(fn, *operands(), precision=torch.bfloat16)) == WHOLE


@pytest.mark.parametrize("trained", [[], [0], [1]], ids=str)
def test_frozen_operands(trained):
    given = [it.detach().requires_grad_(at in trained) for at, it in enumerate(operands())]
    assert passes(probe(layer, *given)) == WHOLE


@pytest.mark.every_release
def test_one_compile_for_any_number_of_tokens():
    done = Probe()
    compiled = torch.compile(layer, backend=done, dynamic=True)
    for tokens in ((3, 5), (6, 7), (2, 2)):
        assert_agrees(compiled, layer, *operands(width=20, tokens=tokens))
    assert (passes(done), done.compiled) == (WHOLE, 1)


@pytest.mark.parametrize("wrap", [lambda fn, *given: fn(*given), functools.partial(checkpoint, use_reentrant=False)])
@pytest.mark.every_release
def test_layers_in_a_row_around_a_branch_that_is_rewritten_too(wrap):
    def fn(x, w, gain, a, b):
        def block(x):
            return layer(x, w, gain, branch=lambda h: (F.silu(h @ a.T) * (h @ b.T)) @ a)

        return wrap(block, wrap(block, x))

    done = probe(fn, *operands(), normal(32, 24, std=0.2), normal(32, 24, std=0.2))
    assert passes(done) == WHOLE * 2
    assert done.families.count("gate") == 2
    assert sum("streams_gradient" in op for op in done.ops) == 2


def test_a_row_of_zeros_has_the_gradient_that_normalize_gives_it():
    x, w, gain = operands()
    x.data[0, 1] = 0
    fn = functools.partial(layer, project=lambda x, w, gain: F.normalize(x, dim=-1, eps=0.01) @ w.T)
    assert passes(probe(fn, x, w, gain)) == WHOLE


def test_more_combinations_than_one_source_carries():
    def fn(x, w, gain):
        return layer(x, w, gain), by_broadcast(x[..., 0].cos(), x), by_broadcast(x[..., 1].sin(), x), x.exp()

    assert passes(probe(fn, *operands())) == [*WHOLE, "collapse", "collapse"]


def without_grad(fn):
    def wrapped(*given):
        with torch.no_grad():
            return fn(*given)

    return wrapped


def detached_norm(x, w, gain):
    return F.linear(x * x.square().mean(-1, keepdim=True).rsqrt().detach(), w)


def watched_norm(x, w, gain):
    normed = F.normalize(x, dim=-1)
    return normed @ w.T + Reverse.apply(normed)[..., :24]


def norm_of_other_rows(x, w, gain):
    return F.linear(x * x.square().mean(-1, keepdim=True).rsqrt().transpose(0, 1), w)


PARTS = {  # what is changed in a layer, and the passes that it still gets
    "detached norm": ({"project": detached_norm}, WHOLE[1:]),
    "watched norm": ({"project": watched_norm}, WHOLE[1:]),
    "norm of other rows": ({"project": norm_of_other_rows}, WHOLE[1:]),
    "norm over tokens": ({"project": lambda x, w, gain: F.normalize(x, dim=1) @ w.T}, WHOLE[1:]),
    "l1 norm": ({"project": lambda x, w, gain: F.normalize(x, p=1, dim=-1) @ w.T}, WHOLE[1:]),
    "layer norm": ({"project": lambda x, w, gain: F.layer_norm(x, x.shape[-1:]) @ w.T}, WHOLE[1:]),
    "shifted": ({"project": lambda x, w, gain: (F.normalize(x, dim=-1) + gain) @ w.T}, WHOLE[1:]),
    "projection without grad": ({"project": without_grad(rsqrt_norm)}, WHOLE[1:]),
    "collapse without grad": ({"collapse": without_grad(by_broadcast)}, WHOLE),
    "detached streams": ({"collapse": lambda pre, x: by_broadcast(pre, x.detach())}, [WHOLE[0], WHOLE[2]]),
    "other tokens": ({"collapse": lambda pre, x: by_broadcast(pre, x.transpose(0, 1))}, [WHOLE[0], WHOLE[2]]),
    "added in place": (
        {"mixing": lambda mix, x, post, h: (mix @ x).add_(post[..., None] * h[..., None, :])},
        ["norm", "collapse", "mixing"],
    ),
    "branch of other tokens": (
        {"mixing": lambda mix, x, post, h: mix @ x + (post[..., None] * h[..., None, :]).transpose(0, 1)},
        ["norm", "collapse", "mixing"],
    ),
    "branch in place": ({"branch": torch.relu_}, WHOLE),
}


@pytest.mark.parametrize("name", PARTS)
def test_each_pass_stands_alone(name):
    changes, expected = PARTS[name]
    assert passes(probe(functools.partial(layer, **changes), *operands(tokens=(4, 4)))) == expected


def test_streams_that_are_overwritten_in_between():
    def fn(x, w, gain):
        x = x * 2
        h = by_broadcast(rsqrt_norm(x.flatten(2).clone(), w, gain)[..., :4], x.clone())
        x[:, 0] += 1
        return by_matmul(h[..., :16].unflatten(-1, (4, 4)), x, h[..., :4], h)

    done = probe(fn, *operands())
    assert passes(done) == ["mixing with a branch"]
    assert ["later overwrites" in it.reason for it in done.declined] == [True, True]


@each(
    {
        "a norm before a narrow layer": lambda x, w, gain: rsqrt_norm(x.flatten(2), w, gain),
        "a weighted sum": lambda x, w, gain: by_broadcast(x[..., 0].softmax(-1), x),
        "attention over few keys": lambda x, w, gain: (x @ x.mT).tanh() @ x,
    }
)
def test_what_is_no_hyper_connection(fn):
    done = probe(fn, *operands())
    assert not done.rewrites + done.declined


def verdict(fn, tokens, width, trains=True):
    shapes = (1, tokens, 4, width), (24, 4 * width), (4 * width,)
    dtypes = torch.bfloat16, torch.float32, torch.bfloat16
    given = (torch.empty(a, dtype=b, device="meta", requires_grad=trains) for a, b in zip(shapes, dtypes, strict=True))
    report = inductor_ext.Backend(gpu="h100").explain(fn, *given)
    assert all("does not pay" in it.reason for it in report.declined)
    (taken,) = {it in report.rewrites for it in (*report.rewrites, *report.declined) if it.family == "streams"}
    return taken


def test_verdicts():
    def balanced(mix, x, post, h):
        mix = mix.float()
        for step in range(32):
            mix = mix / mix.sum(-1 - step % 2, keepdim=True)
        return by_matmul(mix.to(x.dtype), x, post, h)

    def by_broadcast_alone(x, w, gain):
        return SPELLINGS["broadcast"][1](x[..., :4], x, x[..., 5], x[:, :, 0])

    assert verdict(layer, 4096, 4096) and verdict(layer, 4096, 4096, trains=False)
    assert not verdict(layer, 4096, 1024)  # It waits for the host.
    assert verdict(functools.partial(layer, mixing=balanced), 4096, 1024)
    assert not verdict(functools.partial(layer, mixing=balanced), 256, 1024)
    assert not verdict(by_broadcast_alone, 4096, 4096, trains=False)


def test_a_selective_checkpoint_saves_the_ops_that_stand_for_saved_products():
    def fn(x, w, gain):
        policy = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
        return checkpoint(layer, x, w, gain, use_reentrant=False, context_fn=policy)

    done = probe(fn, *operands())
    assert [sum(f"streams_{name}" in op for op in done.ops) for name in ("project", "combine")] == [1, 3]


@pytest.mark.slow
def test_through_inductor(rewritten):
    assert_agrees(torch.compile(layer, backend=FORCED), layer, *operands(dtype=torch.bfloat16))
    assert rewritten() == ["streams"]
