"""Mixtures of experts as programs spell them."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import transformers
from support import DEVICE, FLOOR, FORCED, Probe, assert_agrees, each, error, normal, ops_run_by, probe
from support.experts import grouped
from torch.utils.checkpoint import checkpoint

import inductor_ext

pytestmark = pytest.mark.usefixtures("without_kernels")
every_release = pytest.mark.every_release

BF16, TOKENS, DEPTH, WIDTH, COUNT, CHOICES = torch.bfloat16, 21, 16, 24, 5, 3
WHOLE, GATHER, SUM, GEMMS = (
    "gather and their weighted sum",
    "and the tokens' gather",
    "experts and their weighted sum",
    "5 experts",
)


def product(x, weight, ends):
    return grouped(x, weight, ends) if x.dtype == torch.float64 else F.grouped_mm(x, weight, offs=ends)


def block(tokens=TOKENS, unused=False):
    """The fourth expert gets no token. With `unused`, some choices are of none."""
    choices = torch.tensor([0, 1, 2, 4, 5])[torch.randint(4 + unused, (tokens, CHOICES))].to(DEVICE)
    shapes = (DEPTH, 2 * WIDTH), (WIDTH, DEPTH), (2 * WIDTH,), (DEPTH,)
    weights = [normal(COUNT, *shape, std=shape[0] ** -0.5, dtype=BF16) for shape in shapes]
    return normal(tokens, DEPTH, dtype=BF16), choices, normal(tokens, CHOICES, dtype=BF16), *weights


def swiglu(both):
    a, b = both.chunk(2, -1)
    return F.silu(a) * b


def counted(order):
    return torch.arange(len(order), device=order.device)


def by_inverse(rows, order, weights):
    inverse = torch.empty_like(order)
    inverse[order] = counted(order)
    return (rows * weights.flatten()[order].unsqueeze(-1))[inverse].view(-1, CHOICES, DEPTH).sum(1)


def plain_mlp(rows, ends, ids, up, down, *biases):
    return product(swiglu(product(rows, up, ends)), down, ends)


def moe(x, choices, weights, *layers, gather=lambda x, order: x[order // CHOICES], mlp=plain_mlp, combine=by_inverse):
    ids, order = choices.flatten().sort()
    ends = (ids <= torch.arange(COUNT, device=x.device)[:, None]).sum(1, dtype=torch.int32)
    return combine(mlp(gather(x, order), ends, ids, *layers), order, weights)


def taken(fn, *inputs, **options):
    return [it.detail for it in probe(fn, *(inputs or block()), **options).rewrites if " experts" in it.detail]


def assert_taken(part, fn, *inputs, **options):
    (detail,) = taken(fn, *inputs, **options)
    assert detail.endswith(part), detail


def spread(index):
    return index[:, None].expand(-1, DEPTH)


@every_release
@each(
    {
        "index_select": lambda x, order: x.index_select(0, torch.div(order, CHOICES, rounding_mode="floor").int()),
        "gather": lambda x, order: x.gather(0, spread(order // CHOICES)),
        "repeated tokens": lambda x, order: x.repeat_interleave(CHOICES, 0)[order],
        "repeated numbers": lambda x, order: x[counted(x).repeat_interleave(CHOICES)[order]],
        "cast": lambda x, order: x.float()[order // CHOICES].to(x.dtype) if x.dtype == BF16 else x[order // CHOICES],
        "masked": lambda x, order: x[order // CHOICES].masked_fill_((order % 4 == 1)[:, None], 0),
    }
)
def test_gathers(fn):
    assert_taken(WHOLE, partial(moe, gather=fn))


def weighted(rows, order, weights):
    return rows * weights.view(-1, 1)[order]


def by_assignment(rows, order, weights):
    unsorted = rows.new_zeros(rows.shape)
    unsorted[order] = rows
    return (weights[:, None] @ unsorted.view(-1, CHOICES, DEPTH))[:, 0]


def added_in_place(rows, order, weights):
    out = weights.sum(1, keepdim=True).repeat(1, DEPTH)
    out.index_add_(0, order // CHOICES, weighted(rows, order, weights))
    return out


@every_release
@each(
    {
        "inverse": by_inverse,
        "argsort": lambda y, order, w: (y[order.argsort()].view(*w.shape, -1) * w[..., None]).sum(-2),
        "other groups": lambda y, order, w: y[order.argsort()].view(CHOICES, -1, DEPTH).sum(1),
        "no weights": lambda y, order, w: y[order.argsort()].view(*w.shape, -1).sum(1),
        "scattered inverse": lambda y, order, w: (
            weighted(y, order, w)[order.scatter(0, order, counted(order))].view(*w.shape, -1).sum(1)
        ),
        "index_copy": lambda y, order, w: (
            torch.empty_like(y).index_copy(0, order, y).view(*w.shape, -1) * w.unsqueeze(-1)
        ).sum(1),
        "bmm": by_assignment,
        "two weights": lambda y, order, w: (
            weighted(y, order, w)[order.argsort()].view(*w.shape, -1) * w[..., None]
        ).sum(1),
        "index_add": lambda y, order, w: y.new_zeros(len(w), DEPTH).index_add(
            0, order // CHOICES, weighted(y, order, w)
        ),
        "scatter_add": lambda y, order, w: (
            w[:, :1].repeat(1, DEPTH).scatter_add(0, spread(order // CHOICES), weighted(y, order, w))
        ),
        "in place": added_in_place,
        "kept rows": lambda y, order, w: by_inverse(torch.where((order % 3 > 0)[:, None], y, 0), order, w),
    }
)
def test_sums(fn):
    assert_taken(WHOLE, partial(moe, combine=fn))


def clamped(rows, ends, ids, up, down, up_bias, down_bias):
    both = product(rows, up, ends).add_(up_bias[ids])
    a, b = both[..., ::2].clamp(max=0.7), both[..., 1::2].clamp(-0.7, 0.7)
    return product((b + 1) * a * torch.sigmoid(1.702 * a), down, ends) + down_bias[ids]


def two_weights(rows, ends, ids, up, down, up_bias, _):
    (first, second), bias = (it.mT.contiguous().mT for it in up.chunk(2, -1)), up_bias[:, :WIDTH]
    return product(F.gelu(product(rows, first, ends)) * (product(rows, second, ends) + bias[ids]), down, ends)


def without_gate(rows, ends, ids, up, down, *_):
    return product(product(rows, up[..., :WIDTH], ends).relu().square(), down, ends)


def other_biases(rows, ends, ids, up, down, up_bias, down_bias):
    """They need not be each row's own expert's."""
    both = product(rows, up, ends) + up_bias[ids % 2 - 2]
    return product(swiglu(both), down, ends) + down_bias[:3][counted(ids) % 3]


@every_release
@each({fn.__name__: fn for fn in (clamped, two_weights, without_gate, other_biases)})
def test_gates_and_biases(fn):
    assert_taken(WHOLE, partial(moe, mlp=fn))


def with_unused_rows(rows, ends, ids, up, down, up_bias, down_bias, last=True):
    unused, ids = (ids >= COUNT)[:, None], ids.clamp(max=COUNT - 1)
    both = (product(rows.masked_fill(unused, 0), up, ends) + up_bias[ids]).masked_fill(unused, 0)
    result = product(swiglu(both), down, ends) + down_bias[ids]
    return result.masked_fill(unused if last else ~unused, 0)


def test_rows_that_no_expert_has():
    assert_taken(WHOLE, partial(moe, mlp=with_unused_rows), *block(unused=True))
    assert_taken(GATHER, partial(moe, mlp=with_unused_rows, combine=lambda y, *_: y.sin()), *block(unused=True))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(mode):
    inputs = [it.detach() for it in block(unused=True)]
    with mode():
        assert_taken(WHOLE, partial(moe, mlp=with_unused_rows), *inputs)


def test_a_mask_that_the_results_lack_is_kept():
    def mlp(rows, ends, ids, up, down, *_):
        return product(swiglu(product(rows, up, ends).masked_fill((ids == 1)[:, None], 0)), down, ends)

    done = probe(partial(moe, mlp=mlp), *block())
    (gate,) = done.rewrites
    assert "on its own: rows are masked within" in gate.detail


def edited_order(x, order):
    rows = x[order // CHOICES]
    order.copy_(order.flip(0))
    return rows


def edited_inverse(rows, order, weights):
    inverse = order.argsort()
    inverse[:2].zero_()
    return rows[inverse].view(-1, CHOICES, DEPTH).sum(1)


UNPROVED = {
    "another token": (SUM, {"gather": lambda x, order: x[order % TOKENS]}),
    "another divisor": (SUM, {"gather": lambda x, order: x[order // (CHOICES + 1)]}),
    "tiled tokens, which are each a row's own": (
        WHOLE,
        {"gather": lambda x, order: x.expand(CHOICES, -1, -1).flatten(0, 1)[order]},
    ),
    "weights first": (SUM, {"gather": lambda x, order: x[order // CHOICES] * (order % 2)[:, None]}),
    "another order": (SUM, {"gather": lambda x, order: x[order.flip(0).argsort() // CHOICES]}),
    "an edited order": (GEMMS, {"gather": edited_order}),
    "not the inverse": (GATHER, {"combine": lambda y, order, w: y[order].view(-1, CHOICES, DEPTH).sum(1)}),
    "written over a tensor with a gradient": (
        GATHER,
        {
            "combine": lambda y, order, w: (
                w.view(-1, 1).repeat(1, DEPTH).index_copy(0, order, y).view(-1, CHOICES, DEPTH).sum(1)
            )
        },
    ),
    "an edited inverse": (GATHER, {"combine": edited_inverse}),
    "another axis": (GATHER, {"combine": lambda y, order, w: y[order.argsort()].view(CHOICES, -1, DEPTH).sum(0)}),
    "weights by column": (GATHER, {"combine": lambda y, order, w: by_inverse(y * w[:DEPTH, 0], order, w)}),
    "weights that add an axis": (
        GATHER,
        {
            "combine": lambda y, order, w: (
                y[order.argsort()].view(*w.shape, -1) * torch.stack([w, -w])[..., None]
            ).sum(2)
        },
    ),
    "a second reader": (GATHER, {"combine": lambda y, order, w: by_inverse(y, order, w) + y.mean()}),
    "detached weights": (WHOLE, {"combine": lambda y, order, w: by_inverse(y, order, w.detach())}),
    "a scaled index_add": (
        GATHER,
        {"combine": lambda y, order, w: y.new_zeros(TOKENS, DEPTH).index_add(0, order // CHOICES, y, alpha=2)},
    ),
    "a fill other than 0": (
        GATHER,
        {"combine": lambda y, order, w: by_inverse(y.masked_fill(order[:, None] < 9, 1), order, w)},
    ),
}


@pytest.mark.parametrize(("part", "parts"), UNPROVED.values(), ids=UNPROVED.keys())
def test_routing_that_is_not_proved_stays_in_the_graph(part, parts):
    assert_taken(part, partial(moe, **parts))


def test_other_ends_for_the_down_projection():
    def mlp(rows, ends, ids, up, down, *_):
        return product(swiglu(product(rows, up, ends)), down, ends.clamp(min=40))

    assert not taken(partial(moe, mlp=mlp))


@every_release
@each(
    {
        "bmm": lambda x, up, down, *_: swiglu(x.bmm(up)).bmm(down),
        "biases": lambda x, up, down, first, last: swiglu(x @ up + first[:, None]) @ down + last[:, None],
        "baddbmm": lambda x, up, down, first, last: last[:, None].baddbmm(swiglu(first[:, None].baddbmm(x, up)), down),
        "einsum": lambda x, up, down, *_: torch.einsum(
            "ecf,edf->ecd", swiglu(torch.einsum("ecd,edf->ecf", x, up)), down.mT.contiguous()
        ),
    }
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_a_batch_of_experts(fn, dtype):
    weights = [weight.detach().to(dtype).requires_grad_() for weight in block()[3:]]
    assert_taken(GEMMS, fn, normal(COUNT, 7, DEPTH, dtype=dtype), *weights)


@pytest.mark.parametrize("frozen", [{0}, {2}, {3, 4}, {0, 3, 5}, {0, 2, 3, 4, 5, 6}], ids=str)
def test_what_is_frozen_costs_no_gemm(frozen):
    inputs = [it.detach() if at in frozen else it for at, it in enumerate(block())]
    ops = probe(partial(moe, mlp=clamped), *inputs).ops
    assert ops.count("inductor_ext.grouped_products.default") == 1 + (0 not in frozen)
    assert ops.count("inductor_ext.grouped_weight_gradient.default") == 2 - len(frozen & {3, 4})


def test_checkpoints_and_recomputation():
    assert_taken(WHOLE, partial(checkpoint, partial(moe, mlp=clamped), use_reentrant=False))
    assert probe(moe, *block(), recompute_mlp=True).ops.count("inductor_ext.experts_up.default") == 2


@every_release
def test_any_number_of_tokens_takes_one_graph():
    fn, done = partial(moe, mlp=clamped), Probe()
    compiled = torch.compile(fn, backend=done, dynamic=True)
    for tokens in (21, 8, 50):
        assert_agrees(compiled, fn, *block(tokens))
    assert done.compiled == 1 and done.rewrites[0].detail.endswith(WHOLE)


def test_the_tokens_may_be_edited_before_the_backward():
    x, *rest = block()
    grads = []
    for fn in (moe, torch.compile(moe, backend=Probe())):
        out = fn(given := x.detach().clone(), *rest)
        given.zero_()
        grads += torch.autograd.grad(out.sum(), rest[2])
    assert error(*grads) < FLOOR[BF16]


MODELS = {
    "qwen3_moe": {"num_experts": 6, "moe_intermediate_size": 24},
    "mixtral": {"num_local_experts": 6},
    "gpt_oss": {"num_local_experts": 6},
    "deepseek_v3": {
        "n_routed_experts": 6,
        "n_group": 2,
        "topk_group": 1,
        "first_k_dense_replace": 0,
        "moe_intermediate_size": 24,
    },
}


def model_block(kind, implementation):
    sizes = {"hidden_size": 32, "intermediate_size": 24, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=8, num_hidden_layers=1, num_experts_per_tok=2, **sizes, **MODELS[kind]
    )
    model = transformers.AutoModel.from_config(config, dtype=BF16, experts_implementation=implementation)
    for parameter in (layer := model.layers[0].mlp).parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    return layer.to(DEVICE)


@every_release
@pytest.mark.parametrize("kind", MODELS)
def test_the_blocks_of_transformers(kind, rewritten):
    """Through Inductor. Each of the three routes a token alike, as its scores are far apart."""
    layer, x = model_block(kind, "grouped_mm"), normal(2, 9, 32, dtype=BF16)
    exact = copy.deepcopy(layer).double()
    exact.experts.config._experts_implementation = "eager"

    def step(module, run, x):
        out = run(x)
        out = out[0] if isinstance(out, tuple) else out
        return out.detach(), *torch.autograd.grad(out.square().sum(), [x, *module.parameters()])

    compiled = torch.compile(layer, backend=FORCED)
    for got, eager, want in zip(
        step(layer, compiled, x), step(layer, layer, x), step(exact, exact, x.double()), strict=True
    ):
        assert error(got, want) <= max(FLOOR[BF16], 2 * error(eager, want))
    assert rewritten() == ["gate"]
    assert ops_run_by(step, layer, compiled, x).count("grouped_weight_gradient") == 2
    routed, *shared = FORCED.explain(layer, x).rewrites
    assert routed.detail.endswith(WHOLE) and len(shared) == (kind == "deepseek_v3")


@every_release
@pytest.mark.parametrize("kind", ["qwen3_moe", "deepseek_v3"])
def test_a_python_loop_names_the_setting(kind):
    report = inductor_ext.explain(model_block(kind, "eager"), normal(1, 9, 32, dtype=BF16))
    (declined,) = (it for it in report.declined if "loop" in it.reason)
    assert 'experts_implementation="grouped_mm"' in declined.reason and "topk" in declined.code


def test_sampling_from_a_vocabulary_is_no_loop_over_experts():
    def fn(x, w):
        return (x @ w.T).topk(2).indices.tolist()

    assert not inductor_ext.explain(fn, normal(3, 8), normal(5000, 8)).declined
