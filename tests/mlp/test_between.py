"""Dropout or a concatenation before the down projection, and selective checkpoints around it."""

import itertools
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from diffusers.models.transformers.transformer_flux import FluxSingleTransformerBlock
from support import DEVICE, DTYPES, FLOOR, FORCED, Probe, assert_agrees, each, error, normal, probe, results
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

pytestmark = pytest.mark.every_release

ROWS, DEPTH, WIDTH, MM = 37, 16, 72, torch.ops.aten.mm.default
JOINED = "and the down projection"


def block(dtype=torch.float32, columns=WIDTH):
    shapes = (WIDTH, DEPTH), (WIDTH, DEPTH), (DEPTH, columns), (WIDTH,)
    return normal(2, ROWS, DEPTH, dtype=dtype), *(normal(*it, std=it[-1] ** -0.5, dtype=dtype) for it in shapes)


def mlp(x, gate, up, down, bias, between=lambda hidden, x: hidden):
    return F.linear(between(F.gelu(F.linear(x, gate, bias)) * F.linear(x, up), x), down)


def seeded(fn, inputs):
    torch.manual_seed(3)
    return results(fn, inputs)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("settings", [{}, {"recompute_mlp": True}], ids=["saved", "recomputed"])
def test_dropout_draws_what_stock_draws(dtype, settings):
    fn, inputs, done = partial(mlp, between=lambda hidden, x: F.dropout(hidden, 0.3)), block(dtype), Probe(**settings)
    got, want = (seeded(torch.compile(fn, backend=it), inputs) for it in (done, "aot_eager"))
    assert "with dropout, the up" in done.rewrites[0].detail and done.rewrites[0].detail.endswith(JOINED)
    assert max(error(got[name], want[name]) for name in want) < FLOOR[dtype]
    assert error(got["output 0"], mlp(*inputs).detach()) > 0.3


@pytest.mark.usefixtures("without_kernels")
def test_dropout_with_dynamic_shapes():
    fn, inputs, done = partial(mlp, between=lambda hidden, x: F.dropout(hidden, 0.3)), block(), Probe()
    got, want = (seeded(torch.compile(fn, backend=it, dynamic=True), inputs) for it in (done, "aot_eager"))
    assert "with dropout" in done.rewrites[0].detail
    assert max(error(got[name], want[name]) for name in want) < FLOOR[torch.float32]


def test_dropout_through_inductor_and_a_checkpoint():
    def fn(*inputs):
        return checkpoint(partial(mlp, between=lambda h, x: F.dropout(h, p=0.25)), *inputs, use_reentrant=False)

    inputs = block()
    got, want = (seeded(torch.compile(fn, backend=it), inputs) for it in (FORCED, "inductor"))
    assert "dropout" in FORCED.explain(fn, *inputs).rewrites[0].detail
    assert max(error(got[name], want[name]) for name in want) < FLOOR[torch.float32]


@each(
    {
        "after": lambda hidden, x: torch.cat([x.sin(), x, hidden], -1),
        "before": lambda hidden, x: torch.cat([hidden, x.repeat(1, 1, 2)], dim=2),
        "amid": lambda hidden, x: torch.concat([x.detach(), hidden, x * 2], -1),
    }
)
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_a_concatenation(fn, dtype):
    done = probe(partial(mlp, between=fn), *block(dtype, WIDTH + 2 * DEPTH))
    assert "with a concatenation, the up" in done.rewrites[0].detail and done.rewrites[0].detail.endswith(JOINED)


STRIDES = []


@torch.library.custom_op("tests::note_strides", mutates_args=(), tags=[torch.Tag.flexible_layout])
def note_strides(x: torch.Tensor) -> torch.Tensor:
    STRIDES.append(x.stride())
    return x.clone(memory_format=torch.contiguous_format)


note_strides.register_fake(lambda x: x.new_empty(x.shape))
note_strides.register_autograd(lambda _, grad: note_strides(grad))


@pytest.mark.usefixtures("without_kernels")
@pytest.mark.parametrize("dynamic", [False, True])
def test_the_other_parts_gradients_have_stocks_strides(dynamic):
    """cuDNN's attention would misread them, if it had also run under stock or in eager."""
    fn, seen = partial(mlp, between=lambda hidden, x: torch.cat([note_strides(x.sin()), hidden], -1)), []
    for backend in (FORCED, "inductor"):
        compiled = torch.compile(fn, backend=backend, dynamic=dynamic)
        assert_agrees(compiled, fn, *(inputs := block(columns=DEPTH + WIDTH)))
        compiled(*inputs).sum().backward()
        seen.append(STRIDES[-1])
    assert "concatenation" in FORCED.explain(fn, *inputs).rewrites[0].detail
    assert seen == [(ROWS * (DEPTH + WIDTH), DEPTH + WIDTH, 1)] * 2


@each(
    {
        "twice": (lambda hidden, x: torch.cat([hidden, hidden], -1), 2 * WIDTH),
        "along the rows": (lambda hidden, x: torch.cat([hidden, x.repeat(1, 1, 5)[..., :WIDTH]], 1), WIDTH),
    }
)
def test_other_concatenations_stay(fn):
    (done,) = probe(partial(mlp, between=fn[0]), *block(columns=fn[1])).rewrites
    assert done.detail.endswith("with the up projections")


@pytest.mark.usefixtures("without_kernels")
def test_the_single_block_of_flux():
    layer = FluxSingleTransformerBlock(32, 2, 16).to(DEVICE)

    def fn(image, text, time, *parameters):
        named = dict(zip(dict(layer.named_parameters()), parameters, strict=True))
        return torch.func.functional_call(layer, named, (image, text, time))

    done = probe(fn, normal(2, 9, 32), normal(2, 3, 32), normal(2, 32), *layer.parameters())
    assert any("a concatenation, the up projection and the down" in it.detail for it in done.rewrites)


def under_policy(saves, *inputs):
    """Two layers, and then a product that stays. Returns the GEMMs that the backward runs again."""

    def contexts():
        counts = itertools.count(), itertools.count()

        def policy(context, op, *args, **kwargs):
            keeps = op in (MM, torch.ops.aten.addmm.default) and saves(next(counts[context.is_recompute]))
            return CheckpointPolicy.MUST_SAVE if keeps else CheckpointPolicy.PREFER_RECOMPUTE

        return create_selective_checkpoint_contexts(policy)

    def layers(x, *weights):
        return (mlp(mlp(x, *weights), *weights).cumsum(-1).sin() @ weights[0].T).cumsum(-1).sin()

    done = probe(lambda *given: checkpoint(layers, *given, use_reentrant=False, context_fn=contexts), *inputs)
    assert [it.detail.endswith(JOINED) for it in done.rewrites] == [True, True]
    targets = [str(node.target) for node in done.graphs[1].nodes]
    return targets.count("inductor_ext.mlp_up.default"), targets.count(str(MM)) - 8


@pytest.mark.usefixtures("without_kernels")
@pytest.mark.parametrize(
    ("saves", "again"),
    [
        (lambda number: True, (0, 0)),
        (lambda number: False, (2, 3)),
        (lambda number: number < 3, (1, 2)),
        (lambda number: number in (2, 3, 4, 6), (1, 1)),
        (lambda number: number != 1, (1, 0)),
    ],
    ids=["all", "none", "the first layer", "by their count", "one of two"],
)
def test_the_ops_follow_a_checkpoints_policy(saves, again):
    assert under_policy(saves, *block()) == again
